"""Heads: hidden states at the decision layer in, a logit for each label out.

Axes: T tokens, B rows, S tokens of a row, W hidden size, F features, L labels.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from finetune.model.device import copy_to_device

PROJECTION_WIDTH = 1024
ENCODER_POOLINGS = ("mean", "cls", "lasttoken")
_MAX_POOLING_WEIGHT = 0.7


@dataclass(frozen=True)
class PoolingIndices:
    """The tokens that a head pools. They are explicit, since padding cannot be told from EOS by its id."""

    tokens_BS: Tensor
    """Each row's token indices, with the last repeated to fill the row."""
    weights_BS: Tensor
    """One over the row's length, and zero on the repeats."""

    @classmethod
    def from_ranges(cls, ranges_by_row: list[list[tuple[int, int]]], device: torch.device) -> PoolingIndices:
        rows = [[token for start, end in ranges for token in range(start, end)] for ranges in ranges_by_row]
        lengths = np.array([len(row) for row in rows])[:, None]
        max_length = int(lengths.max())
        tokens = np.array([row + row[-1:] * (max_length - len(row)) for row in rows])
        weights = ((np.arange(max_length) < lengths) / lengths).astype(np.float32)
        return cls(*(copy_to_device(torch.from_numpy(array), device) for array in (tokens, weights)))

    def gather_tokens(self, values_TW: Tensor) -> Tensor:
        """Return [B, S, W]."""
        return values_TW.index_select(0, self.tokens_BS.flatten()).unflatten(0, self.tokens_BS.shape)

    def average_tokens(self, values_BSW: Tensor) -> Tensor:
        return (self.weights_BS[:, None].to(values_BSW.dtype) @ values_BSW)[:, 0]


class Standardize(nn.Module):
    """Hidden states have a few outlier channels, which would otherwise dominate the head."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, values: Tensor) -> None:
        deviations = values.std(0, correction=0)
        self.mean.copy_(values.mean(0))
        # The second bound keeps rounding noise from being scaled up where the rows are all alike.
        min_deviation = max(0.1 * float(deviations.median()), 0.02 * float(values.abs().median())) + 1e-6
        self.scale.copy_(1 / deviations.clamp(min=min_deviation))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) * self.scale


class Head(nn.Module):
    """One classifier matrix, with a slice of its rows for each question. Attribute names are stored tensor names."""

    def __init__(self, feature_count: int, label_count: int, detector_columns: slice) -> None:
        super().__init__()
        self.detector_columns = detector_columns
        """The features that the out-of-scope detector reads."""
        self.standardize = Standardize(feature_count)
        self.classifier = nn.Linear(feature_count, label_count)
        nn.init.zeros_(self.classifier.weight)
        nn.init.zeros_(self.classifier.bias)

    def compute_features(self, decision_BW: Tensor, hidden_TW: Tensor, indices: PoolingIndices) -> Tensor:
        raise NotImplementedError

    def fit_standardization(self, features_BF: Tensor) -> None:
        self.standardize.fit(features_BF)

    def build_design_matrix(self, features_BF: Tensor) -> tuple[Tensor, Tensor]:
        """Return what the classifier's weights multiply [B, F], and what its bias multiplies [B, 1]."""
        return self.standardize(features_BF), torch.ones_like(features_BF[:, :1])

    def compute_logits(self, features_BF: Tensor) -> Tensor:
        with torch.autocast(features_BF.device.type, enabled=False):  # 16-bit rounding can tie close labels
            inputs_BF, bias_scale_B1 = self.build_design_matrix(features_BF)
            return inputs_BF @ self.classifier.weight.T + bias_scale_B1 * self.classifier.bias

    def forward(self, features_BF: Tensor) -> Tensor:
        """Return [B, L + W]: the logits, then the features for the out-of-scope detector."""
        return torch.cat([self.compute_logits(features_BF), features_BF[:, self.detector_columns]], dim=1)

    def compute_cosines(self, features_BF: Tensor) -> Tensor:
        """Return each row's cosine with each label's weights [B, L]. The gradient reaches only the features."""
        inputs_BF = nn.functional.normalize(self.build_design_matrix(features_BF)[0])
        return inputs_BF @ nn.functional.normalize(self.classifier.weight.detach()).T


class PooledHead(Head):
    """Reads the decision token, the mean of the input, and the maximum of a projection over the input."""

    def __init__(self, hidden_size: int, label_count: int) -> None:
        projected_size = min(PROJECTION_WIDTH, 2 * hidden_size)
        super().__init__(2 * hidden_size + projected_size, label_count, slice(hidden_size, 2 * hidden_size))
        self.standardize_tokens = Standardize(hidden_size)
        self.projection = nn.Parameter(torch.randn(hidden_size, projected_size) / hidden_size**0.5)

    def compute_features(self, decision_BW: Tensor, hidden_TW: Tensor, indices: PoolingIndices) -> Tensor:
        standardized_TW = self.standardize_tokens(hidden_TW).to(hidden_TW.dtype)
        mean_BW = indices.average_tokens(indices.gather_tokens(standardized_TW))
        max_BF = indices.gather_tokens(standardized_TW @ self.projection.to(hidden_TW.dtype)).amax(1)
        return torch.cat([decision_BW, mean_BW, max_BF], dim=1).float()


class TokenHead(Head):
    """Reads the decision token alone, and amounts to one matrix with no bias, which fits in a model's LM head.

    The decision token's state has a nearly constant component along its mean. That component replaces the constant 1
    that centring and a bias need.
    """

    def __init__(self, hidden_size: int, label_count: int) -> None:
        super().__init__(hidden_size, label_count, slice(hidden_size))

    def compute_features(self, decision_BW: Tensor, hidden_TW: Tensor, indices: PoolingIndices) -> Tensor:
        return decision_BW.float()

    def build_design_matrix(self, features_BF: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.standardize.mean
        bias_scale_B1 = (features_BF @ mean)[:, None] / mean.square().sum().clamp(min=1e-12)
        return (features_BF - bias_scale_B1 * mean) * self.standardize.scale, bias_scale_B1

    def compute_matrix(self) -> Tensor:
        """Return [L, W]."""
        return self.compute_logits(torch.eye(len(self.standardize.mean), device=self.standardize.mean.device)).T


class EncoderHead(Head):
    """Reads an encoder's own pooling and the maximum over its tokens, centred and scaled to a fixed norm."""

    def __init__(self, hidden_size: int, label_count: int, pooling: str) -> None:
        super().__init__(2 * hidden_size, label_count, slice(hidden_size))
        self._pooling = pooling

    def compute_features(self, decision_BW: Tensor, hidden_TW: Tensor, indices: PoolingIndices) -> Tensor:
        hidden_BSW = indices.gather_tokens(hidden_TW).float()
        if self._pooling == "mean":
            pooled_BW = indices.average_tokens(hidden_BSW)
        else:
            pooled_BW = hidden_BSW[:, 0 if self._pooling == "cls" else -1]
        return torch.cat([pooled_BW, hidden_BSW.amax(1)], dim=1).float()

    def fit_standardization(self, features_BF: Tensor) -> None:
        """Each half gets one scale, which preserves the geometry that the encoder was trained for."""
        super().fit_standardization(features_BF)
        deviations = self.standardize.scale.reciprocal().view(2, -1)
        half_scales = deviations.norm(dim=1, keepdim=True).reciprocal()
        half_scales[1] *= _MAX_POOLING_WEIGHT
        self.standardize.scale.copy_(half_scales.expand_as(deviations).flatten())

    def build_design_matrix(self, features_BF: Tensor) -> tuple[Tensor, Tensor]:
        inputs_BF = nn.functional.normalize(self.standardize(features_BF), eps=0.05)
        return inputs_BF * len(self.standardize.mean) ** 0.5, torch.ones_like(features_BF[:, :1])


def create_head(kind: str, hidden_size: int, label_count: int) -> Head:
    if kind in ENCODER_POOLINGS:
        return EncoderHead(hidden_size, label_count, kind)
    return PooledHead(hidden_size, label_count) if kind == "pooled" else TokenHead(hidden_size, label_count)


def load_head(kind: str, weights: dict[str, Tensor]) -> Head:
    """Build a frozen head from a checkpoint's tensors."""
    state = {name.removeprefix("head."): value for name, value in weights.items() if name.startswith("head.")}
    with torch.device("meta"):  # loading must not advance the caller's random number generator
        head = create_head(kind, weights["token_rows"].shape[1], len(state["classifier.bias"]))
    head.load_state_dict(state, assign=True)
    return head.requires_grad_(False)
