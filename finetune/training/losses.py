"""The label loss, for hard, soft and multi-label targets."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from finetune.model.device import copy_to_device
from finetune.stats.targets import TargetTable


class LabelLoss:
    """The loss of the rows at `indices`, summed over rows and over the questions that each answers."""

    def __init__(self, table: TargetTable, indices: Sequence[int] | np.ndarray, device: torch.device) -> None:
        self._protocol = table.protocol
        self._targets = copy_to_device(torch.from_numpy(table.get_values(indices)), device)
        self._masks = {
            name: copy_to_device(torch.from_numpy(mask), device)
            for name, is_present in table.is_present.items()
            if (mask := is_present[np.asarray(indices, dtype=int)]).any()
        }

    def __call__(self, logits: Tensor, label_smoothing: float = 0.0) -> Tensor:
        total = logits[:, :0].sum()
        for name, mask in self._masks.items():
            columns = self._protocol.slices[name]
            values, targets = logits[:, columns], self._targets[:, columns]
            if self._protocol.questions[name].is_multilabel:
                losses = binary_cross_entropy_with_logits(values, targets, reduction="none").sum(1)
            else:
                losses = cross_entropy(values, targets, reduction="none", label_smoothing=label_smoothing)
            total = total + (losses * mask).sum()
        return total
