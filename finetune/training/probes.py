"""Linear probes on the frozen model. They select the decision layer and, for `auto`, the base model."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from finetune.model.decision_model import DecisionModel
from finetune.model.device import disable_cudnn_attention, get_token_budget
from finetune.model.heads import Head, PooledHead, create_head
from finetune.model.packing import Batch, Example, split_by_tokens
from finetune.model.threads import limit_threads_to_idle_cores
from finetune.stats.folds import split_folds
from finetune.training.data import TrainingData
from finetune.training.hyperparameters import find_lowest_adequate_layer, is_lexical_task, select_tuning_layer

PROBE_ROWS = 1200
_PROBE_TOKENS = 30_000
_MIN_PROBE_ROWS = 64
_STANDARDIZATION_TOKENS = 1500
_RIDGE_PENALTY = 0.3


@dataclass(frozen=True)
class LayerSelection:
    layer: int
    is_lexical: bool
    accuracy_by_layer: dict[int, float]
    squared_error: float
    """The best probe's cross-validated error, which compares models more finely than accuracy does."""
    sample_size: int

    @property
    def accuracy(self) -> float:
        return max(self.accuracy_by_layer.values())


class FeatureExtractor:
    """Forward passes without gradients over rows of `data`, which are named by their indices."""

    def __init__(self, model: DecisionModel, head_kind: str, data: TrainingData) -> None:
        self._model = model
        self._head_kind = head_kind
        self._data = data
        self._cache: dict[tuple[Head, int], Tensor] = {}

    def _iterate_states(
        self, indices: Sequence[int], layers: Sequence[int]
    ) -> Iterator[tuple[list[int], Batch, list[Tensor]]]:
        examples = [Example(self._data.examples[index].prompt) for index in indices]
        for positions in split_by_tokens(examples, get_token_budget(self._model.device), self._model.packs_sequences):
            batch = self._model.build_batch([examples[position] for position in positions])
            with limit_threads_to_idle_cores(), disable_cudnn_attention():
                states = self._model.run_layers(batch, layers)[0]
            yield [indices[position] for position in positions], batch, states

    @torch.no_grad()
    def extract_features(self, indices: Sequence[int], heads: dict[int, Head]) -> dict[int, Tensor]:
        """Return features [indices, features] by layer. They are cached until `clear_cache`."""
        missing = [index for index in indices if any((head, index) not in self._cache for head in heads.values())]
        for batch_indices, batch, states in self._iterate_states(missing, list(heads)):
            for hidden, head in zip(states, heads.values(), strict=True):
                features = self._model.compute_features(hidden, batch, head)
                self._cache.update(zip(((head, index) for index in batch_indices), features, strict=True))
        return {layer: torch.stack([self._cache[head, index] for index in indices]) for layer, head in heads.items()}

    def clear_cache(self) -> None:
        self._cache.clear()

    @torch.no_grad()
    def _create_heads(self, indices: Sequence[int], layers: Sequence[int]) -> dict[int, Head]:
        """Return an untrained head for each layer, standardized on these rows."""
        sizes = self._model.hidden_size, self._data.protocol.logit_count
        heads = {layer: create_head(self._head_kind, *sizes).to(self._model.device) for layer in layers}
        if self._head_kind == "pooled":
            token_count = sum(len(self._data.examples[index].prompt.input_ids) for index in indices)
            sample = indices[:: max(1, token_count // _STANDARDIZATION_TOKENS)]
            states_by_batch = [
                [torch.cat([hidden[start:end] for start, end in batch.input_ranges]) for hidden in states]
                for _, batch, states in self._iterate_states(sample, layers)
            ]
            for head, states in zip(heads.values(), zip(*states_by_batch, strict=True), strict=True):
                assert isinstance(head, PooledHead)
                head.standardize_tokens.fit(torch.cat(states).float())
        for layer, features in self.extract_features(indices, heads).items():
            heads[layer].fit_standardization(features)
        return heads

    def select_layer(self, requested_layer: int | None, stays_frozen: bool, seed: int) -> tuple[LayerSelection, Head]:
        """Return the decision layer and an untrained head for it, by cross-validation on training rows."""
        data = self._data
        layer_count = len(self._model.layers)
        if self._model.is_encoder:
            requested_layer = requested_layer or layer_count
        candidates, label_by_index = data.get_probe_labels()
        max_rows = PROBE_ROWS // 2 if requested_layer and not self._model.is_encoder else PROBE_ROWS
        sample = _sample_groups(data, candidates, max_rows, seed)
        labels = np.array([label_by_index[index] for index in sample])
        folds = split_folds(labels, data.groups[sample], seed)
        heads: dict[int, Head] = {}
        results: dict[int, tuple[float, float]] = {}

        def probe_layers(fractions: Sequence[float], top_layer: int = layer_count) -> dict[int, float]:
            if layers := sorted({math.ceil(fraction * top_layer) for fraction in fractions} - heads.keys()):
                new_heads = self._create_heads(sample, layers)
                heads.update(new_heads)
                for layer, features in self.extract_features(sample, new_heads).items():
                    inputs = heads[layer].build_design_matrix(features)[0]
                    results[layer] = _cross_validate_ridge(inputs.cpu(), torch.from_numpy(labels), folds)
            return {layer: accuracy for layer, (accuracy, _) in sorted(results.items())}

        if requested_layer:
            accuracies = probe_layers((1,) if self._model.is_encoder else (0.5, 1), requested_layer)
        else:
            accuracies = probe_layers((2 / 15, 1 / 5, 4 / 15))
        is_lexical = is_lexical_task(max(accuracies.values()), labels.tolist(), list(label_by_index.values()))
        layer = requested_layer or find_lowest_adequate_layer(accuracies, len(sample))
        if not requested_layer:
            if not is_lexical or layer == max(heads):
                accuracies = probe_layers((2 / 5, 8 / 15, 2 / 3))
                layer = find_lowest_adequate_layer(accuracies, len(sample))
            if not stays_frozen:
                layer = select_tuning_layer(layer, max(heads), layer_count, len(data.splits.train), is_lexical)
        squared_error = min(error for _, error in results.values())
        return LayerSelection(layer, is_lexical, accuracies, squared_error, len(sample)), heads[layer]


def _sample_groups(data: TrainingData, indices: Sequence[int], max_rows: int, seed: int) -> list[int]:
    """Sample whole groups in random order, which lets their rows share an instruction."""
    rng = random.Random(seed)
    ranks = {group: rng.random() for group in dict.fromkeys(data.groups[indices].tolist())}
    sample: list[int] = []
    token_count = 0
    previous_instruction = None
    for index in sorted(indices, key=lambda index: (ranks[data.groups[index]], rng.random())):
        prompt = data.examples[index].prompt
        token_count += len(prompt.input_ids) + (
            len(prompt.instruction) if prompt.instruction != previous_instruction else 0
        )
        if len(sample) >= max_rows or (token_count > _PROBE_TOKENS and len(sample) >= _MIN_PROBE_ROWS):
            break
        sample.append(index)
        previous_instruction = prompt.instruction
    return sample


def _cross_validate_ridge(features: Tensor, labels: Tensor, folds: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return the accuracy and mean squared error of ridge regression, which has a closed form."""
    kernel = features @ features.T / features.shape[1] + 1
    targets = nn.functional.one_hot(labels.unique(return_inverse=True)[1]).float()
    correct_count = 0
    squared_error = 0.0
    for fold in folds:
        others = torch.from_numpy(np.delete(np.arange(len(labels)), fold))
        weights = torch.linalg.solve(
            kernel[others][:, others] + _RIDGE_PENALTY * torch.eye(len(others)), targets[others]
        )
        predictions = kernel[fold][:, others] @ weights
        correct_count += int((predictions.argmax(1) == targets[fold].argmax(1)).sum())
        squared_error += float((predictions - targets[fold]).square().sum())
    return correct_count / len(labels), squared_error / len(labels)
