"""The sequence-classification export: a directory for `AutoModelForSequenceClassification`, vLLM or TEI."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from finetune.checkpoint.format import TFIDF_WEIGHTS, Checkpoint
from finetune.data.batching import batch_by_length
from finetune.errors import InputError
from finetune.export.distillation import fit_linear_layer
from finetune.export.tokenizer import save_classifier_tokenizer
from finetune.inference.decider import Decider
from finetune.model.decision_model import DecisionModel
from finetune.model.device import get_token_budget, select_device
from finetune.model.heads import Standardize, TokenHead
from finetune.schema.row import Row

_STANDARDIZATION_ROW_COUNT = 256
# An encoder's head has a dense layer and an activation before its classifier. Standardized inputs of this scale stay
# where the activation is almost linear: around 0 for tanh, and around 1 for these types' ReLU or GELU.
_ACTIVATION_INPUT_SCALE = 0.2
_RECTIFIER_TYPES = ("distilbert", "electra", "modernbert")


def has_exact_linear_head(checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint's logits are a linear function of its decision token's hidden state."""
    return checkpoint.architecture.head == "token" and TFIDF_WEIGHTS not in checkpoint.files


def _list_head_layers(classifier: Any) -> list[nn.Linear]:
    """Return the linear layers that follow the last hidden state, in order. BERT keeps the first in its backbone."""
    backbone = classifier.base_model
    parts = [getattr(backbone, "pooler", None), *(child for child in classifier.children() if child is not backbone)]
    return [module for part in parts if part is not None for module in part.modules() if isinstance(module, nn.Linear)]


class ClassifierExport:
    """Writes one question of the checkpoint that `source` has loaded to `directory`, and runs the result."""

    def __init__(self, source: Decider, question_name: str, directory: Path, device: str) -> None:
        self._source = source
        self._checkpoint = source.checkpoint
        self._question = source.protocol.questions[question_name]
        self._columns = source.protocol.slices[question_name]
        self._temperatures = torch.tensor(source.checkpoint.calibration.temperatures.get(question_name, [1.0]))
        self._directory = directory
        self._device = select_device(device)

    @torch.no_grad()
    def write_model(self, model: DecisionModel, fit_rows: Sequence[Row]) -> None:
        """Save the merged `model` with a head that includes the temperature. It is fitted to `fit_rows`, if any."""
        classifier = self._build_classifier(model)
        save_classifier_tokenizer(self._checkpoint, classifier.config.pad_token_id, self._directory)
        classifier.config.save_pretrained(self._directory)  # AutoTokenizer reads it.
        *dense_layers, output_layer = _list_head_layers(classifier)
        if fit_rows:
            sequences = self._tokenize_rows(fit_rows)
            for dense in dense_layers:
                self._initialize_dense_layer(classifier, dense, sequences)
            inputs = self._collect_layer_inputs(classifier, output_layer, sequences)
            fit_linear_layer(output_layer, inputs, self._compute_target_logits(fit_rows))
        else:
            assert isinstance(model.head, TokenHead)
            output_layer.weight.copy_(model.head.compute_matrix()[self._columns] / self._temperatures[:, None])
        classifier.save_pretrained(self._directory)

    def _build_classifier(self, model: DecisionModel) -> Any:
        """Return transformers' classifier around the backbone of `model`, whose weights are not copied."""
        config = copy.deepcopy(model.config)
        labels = self._question.labels
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
        config.problem_type = f"{'multi' if self._question.is_multilabel else 'single'}_label_classification"
        config.use_cache = False
        if not model.is_encoder:  # The head reads the last token that is not padding, which is the decision token.
            config.pad_token_id = self._checkpoint.prompt_format.eos
        if config.model_type == "modernbert":
            config.classifier_bias = True
            config.classifier_pooling = "cls" if self._checkpoint.architecture.head == "cls" else "mean"
        with torch.device("meta"):
            classifier = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
        if hasattr(model.backbone, "pooler") and classifier.base_model.pooler is None:
            model.backbone.pooler = None
        setattr(classifier, classifier.base_model_prefix, model.backbone)
        for module in classifier.modules():
            if isinstance(module, nn.Linear | nn.LayerNorm) and module.weight.is_meta:
                module.to_empty(device="cpu").reset_parameters()
        return classifier.eval()

    def _initialize_dense_layer(self, classifier: Any, dense: nn.Linear, sequences: list[list[int]]) -> None:
        sample = sequences[:: 1 + len(sequences) // _STANDARDIZATION_ROW_COUNT]
        standardize = Standardize(dense.in_features)
        standardize.fit(self._collect_layer_inputs(classifier, dense, sample))
        scale = _ACTIVATION_INPUT_SCALE * standardize.scale
        offset = 1 if classifier.config.model_type in _RECTIFIER_TYPES else 0
        dense.weight.copy_(scale.diag())
        dense.bias.copy_(offset - scale * standardize.mean)

    def _compute_target_logits(self, rows: Sequence[Row]) -> Tensor:
        scores, _ = self._source.compute_scores(self._source.renderer.render(rows))
        logits = torch.from_numpy(scores.logits[:, self._columns]) / self._temperatures
        return logits if self._question.is_multilabel else logits - logits.mean(1, keepdim=True)

    def _tokenize_rows(self, rows: Sequence[Row]) -> list[list[int]]:
        """Tokenize as users of the export do."""
        tokenizer: Any = AutoTokenizer.from_pretrained(self._directory)
        reads_instructions = self._checkpoint.inputs.instruction_count > 1
        sequences = []
        for row in rows:
            texts = (f"{row.instruction}\n", row.input) if reads_instructions and row.instruction else (row.input,)
            sequences.append(tokenizer(*texts, truncation=True)["input_ids"])
        return sequences

    def _collect_layer_inputs(self, classifier: Any, layer: nn.Module, sequences: list[list[int]]) -> Tensor:
        """Return the input [sequences, hidden_size] of `layer`, which is in the head of `classifier`."""
        recorded: list[Tensor] = []
        inputs: dict[int, Tensor] = {}
        with layer.register_forward_pre_hook(lambda _module, arguments: recorded.append(arguments[0].cpu())):
            for indices in batch_by_length(sequences, get_token_budget(self._device)):
                batch = [sequences[index] for index in indices]
                self._compute_logits(classifier, batch)
                values = recorded.pop()
                if values.ndim == 3:  # A decoder's head scores every token.
                    values = values[range(len(batch)), [len(sequence) - 1 for sequence in batch]]
                inputs.update(zip(indices, values, strict=True))
        classifier.cpu()
        return torch.stack([inputs[index] for index in range(len(sequences))])

    def _compute_logits(self, classifier: Any, batch: list[list[int]]) -> Tensor:
        sequences = [torch.tensor(sequence, device=self._device) for sequence in batch]
        input_ids = nn.utils.rnn.pad_sequence(sequences, True, classifier.config.pad_token_id)
        attention_mask = nn.utils.rnn.pad_sequence(list(map(torch.ones_like, sequences)), True)
        logits: Tensor = classifier.to(self._device)(input_ids, attention_mask=attention_mask).logits
        return logits.cpu()

    def verify_tokenizer(self, rows: Sequence[Row]) -> None:
        """Raise `InputError` unless the saved tokenizer gives each of `rows` the token ids that `Decider` does."""
        prompts = self._source.renderer.render(rows)
        for row, prompt, token_ids in zip(rows, prompts, self._tokenize_rows(rows), strict=True):
            if tuple(token_ids) != prompt.ids:
                raise InputError(
                    f"the export tokenizes {row.input!r} differently from the checkpoint, so it was not kept. "
                    "Use --format onnx."
                )

    @torch.no_grad()
    def compute_probabilities(self, rows: Sequence[Row]) -> np.ndarray:
        """Load the saved directory with transformers alone, and return its probabilities [rows, labels]."""
        classifier = AutoModelForSequenceClassification.from_pretrained(self._directory, use_kernels=False)
        sequences = self._tokenize_rows(rows)
        logits = torch.empty(len(rows), len(self._question.labels))
        for indices in batch_by_length(sequences, get_token_budget(self._device)):
            logits[indices] = self._compute_logits(classifier, [sequences[index] for index in indices])
        return (logits.sigmoid() if self._question.is_multilabel else logits.softmax(1)).numpy()
