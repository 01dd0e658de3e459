"""The native engine for BERT-style encoders: no padding, and only the layers up to the decision layer."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from finetune.checkpoint.format import ACTIVATION_SCALES, Checkpoint
from finetune.data.batching import batch_by_length
from finetune.errors import InputError
from finetune.inference.engines.base import PRECISION_CONFIGS, Engine, GenerationState, PrecisionConfig, PrefillState
from finetune.inference.models.bert import BertEncoder
from finetune.inference.runtime.layers import MergedWeights
from finetune.model.device import get_token_budget
from finetune.model.heads import PoolingIndices, load_head
from finetune.model.threads import limit_threads_to_idle_cores
from finetune.text.tokenization import Prompt
from finetune.utils.forking import create_fork_safe_lock


class NativeEncoderEngine(Engine):
    """Every token runs at the precision of `PrecisionConfig.prompt`, since an encoder has no decision token."""

    precision_configs = tuple(PRECISION_CONFIGS.values())

    def __init__(
        self,
        checkpoint: Checkpoint,
        weights: MergedWeights,
        config: dict[str, Any],
        device: torch.device,
        compile: bool | None,
    ) -> None:
        self.device_type = device.type
        self._encoder = BertEncoder(weights, config, checkpoint.architecture.decision_layer, device, compile)
        if ACTIVATION_SCALES in checkpoint.files:
            self._encoder.activation_scales = load_file(checkpoint.get_file_path(ACTIVATION_SCALES))
        self.costs = self._encoder.precisions.estimate_costs(has_int8_kernel=True)
        self._head = load_head(checkpoint.architecture.head, weights.trained).to(device)
        self._output_count = checkpoint.output_count
        self._token_budget = get_token_budget(device)
        self._loads_eagerly = bool(compile)
        self._lock = create_fork_safe_lock()

    def prepare_weights(self, precision: PrecisionConfig) -> None:
        self._encoder.release_weights()
        if self._loads_eagerly:
            self._encoder.load_weights(precision.prompt)
            self._encoder.load_weights("full")

    @torch.inference_mode()
    def compute_head_logits(
        self, prompts: Sequence[Prompt], precision: PrecisionConfig, states: Sequence[PrefillState] = ()
    ) -> np.ndarray:
        outputs = np.empty((len(prompts), self._output_count), dtype=np.float32)
        for indices in batch_by_length(prompts, self._token_budget):
            rows = [prompts[index].ids for index in indices]
            ranges = [[bounds] for bounds in pairwise(accumulate(map(len, rows), initial=0))]
            with self._lock, limit_threads_to_idle_cores():
                hidden = self._encoder.compute_hidden_states(rows, precision.prompt)
                features = self._head.compute_features(
                    hidden[:0], hidden, PoolingIndices.from_ranges(ranges, hidden.device)
                )
                outputs[indices] = self._head(features).cpu().numpy()
        return outputs

    def compute_next_token_logits(self, generations: Sequence[GenerationState], precision: PrecisionConfig) -> Any:
        raise InputError("an encoder cannot generate replies. Give each label a fixed `reply` in the protocol.")

    def measure_activation_scales(self, prompts: Sequence[Prompt]) -> dict[str, np.ndarray]:
        scales = self._encoder.measure_activation_scales([prompt.ids for prompt in prompts])
        return {name: values.numpy() for name, values in scales.items()}
