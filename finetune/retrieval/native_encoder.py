"""Sentence embeddings from the native `BertEncoder`."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from finetune.inference.models.bert import BertEncoder
from finetune.inference.models.registry import ENCODER_FAMILIES, find_encoder_family
from finetune.inference.runtime.layers import MergedWeights
from finetune.model.threads import limit_threads_to_idle_cores

MIN_COSINE = 0.995
_POOLED_TOKENS = {"mean": slice(None), "cls": slice(1), "lasttoken": slice(-1, None)}


def is_covered(config: dict[str, Any], pooling: str | None) -> bool:
    """Return whether `NativeEncoder` can run the model with the parsed `config.json` and this pooling mode."""
    return find_encoder_family(config) is not None and pooling in _POOLED_TOKENS


class NativeEncoder:
    """Pools and normalizes the hidden states of the model in `directory`."""

    def __init__(
        self, directory: Path, config: dict[str, Any], pooling: str, device: torch.device, compile: bool | None
    ) -> None:
        weights = MergedWeights(directory, {}, 0.0, ENCODER_FAMILIES[config["model_type"]].base_prefix)
        self._encoder = BertEncoder(weights, config, None, device, compile)
        self._pooled_tokens = _POOLED_TOKENS[pooling]
        self.precision = "full"

    def prepare_weights(self, bits: str, calibration_rows: Sequence[list[int]]) -> None:
        """Select the precision and load its weights.

        Args:
            bits: `8`, `none` or `auto`. `auto` selects int8 if it is faster on this device, and if its embeddings of
                `calibration_rows` have a mean cosine of at least `MIN_COSINE` to the full-precision ones.
            calibration_rows: Token ids on which the activation scales are measured.
        """
        if bits == "8" or (bits == "auto" and "int8" in self._encoder.precisions.estimate_costs(has_int8_kernel=True)):
            expected = self(calibration_rows) if bits == "auto" else None
            self._encoder.measure_activation_scales(calibration_rows)
            self.precision = "int8"
            if expected is not None and (expected * self(calibration_rows)).sum(1).mean() < MIN_COSINE:
                self.precision = "full"
                self._encoder.release_weights()
        self._encoder.load_weights(self.precision)

    @torch.inference_mode()
    @limit_threads_to_idle_cores()
    def __call__(self, token_id_rows: Sequence[list[int]]) -> np.ndarray:
        """Return unit vectors [sequences, hidden]."""
        hidden = self._encoder.compute_hidden_states(token_id_rows, self.precision)
        embeddings = []
        start = 0
        for length, group in groupby(map(len, token_id_rows)):
            end = start + length * len(list(group))
            embeddings.append(hidden[start:end].unflatten(0, (-1, length))[:, self._pooled_tokens].mean(1))
            start = end
        return normalize(torch.cat(embeddings)).cpu().numpy()
