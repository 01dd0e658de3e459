"""Fitting a linear layer to a checkpoint's predictions, and measuring its agreement on other rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from finetune.checkpoint.format import Checkpoint
from finetune.checkpoint.seen_rows import find_seen_rows
from finetune.data.groups import assign_group_ids
from finetune.errors import InputError
from finetune.model.heads import Head, TokenHead
from finetune.schema.row import Row

logger = logging.getLogger(__name__)

MIN_ROW_COUNT = 50
MAX_ROW_COUNT = 20_000
_TEST_FRACTION = 0.2
_RIDGE_PENALTIES = np.logspace(-3, 3, 13)


@dataclass(frozen=True)
class Agreement:
    """A comparison of an export with `Decider`, on rows that the export's head was not fitted to."""

    rate: float
    """The fraction of rows with the same most probable label, or the same label set."""
    mean_difference: float
    """The mean over rows of the largest difference in a probability."""
    row_count: int


def split_rows(rows: Sequence[Row], checkpoint: Checkpoint) -> tuple[list[Row], list[Row]]:
    """Return distinct rows to fit to and to test on. No group is in both, and training rows are the last to be tested.

    Raises:
        InputError: If there are fewer than `MIN_ROW_COUNT` distinct rows, or too few groups.
    """
    rows = list({row.digest: row for row in rows}.values())
    if len(rows) < MIN_ROW_COUNT:
        raise InputError(f"--dataset_path must have at least {MIN_ROW_COUNT} distinct texts, got {len(rows)}.")
    rng = np.random.default_rng(0)
    if len(rows) > MAX_ROW_COUNT:
        logger.info("Using a random %d of the %d rows.", MAX_ROW_COUNT, len(rows))
        rows = [rows[index] for index in rng.choice(len(rows), MAX_ROW_COUNT, replace=False)]
    groups = np.array(assign_group_ids(rows, checkpoint.inputs.grouped_by_instruction))
    is_trained = find_seen_rows(rows, checkpoint, ["trained"])
    if is_trained is None:
        is_trained = np.zeros(len(rows), dtype=bool)
    group_has_trained_row = np.bincount(groups, is_trained) > 0
    group_ranks = group_has_trained_row + rng.random(len(group_has_trained_row))
    test_groups = groups[np.argsort(group_ranks[groups])[: int(_TEST_FRACTION * len(rows))]]
    is_test = np.isin(groups, test_groups)
    if is_test.mean() > 0.5:
        raise InputError(
            f"--dataset_path has too few groups to set aside {_TEST_FRACTION:.0%} of its rows, got "
            f"{len(group_ranks)}. Add rows with other instructions or --group_column values."
        )
    if trained_count := int(is_trained[is_test].sum()):
        logger.warning(
            "The checkpoint was trained on %d of the %d rows that measure the agreement, which may overstate it.",
            trained_count,
            is_test.sum(),
        )
    return [rows[index] for index in np.flatnonzero(~is_test)], [rows[index] for index in np.flatnonzero(is_test)]


@torch.no_grad()
def fit_linear_layer(layer: nn.Linear, inputs: Tensor, target_logits: Tensor) -> None:
    """Fit `layer` to `target_logits` by ridge regression, with the penalty selected by leave-one-out error."""
    from sklearn.linear_model import RidgeCV

    sizes = layer.in_features, layer.out_features
    head = TokenHead(*sizes) if layer.bias is None else Head(*sizes, slice(0))
    head.fit_standardization(inputs)
    standardized, bias_scale = head.build_design_matrix(inputs)
    bias_gain = layer.in_features**0.5  # A large bias column leaves the bias almost unpenalized.
    design_matrix = torch.cat([standardized, bias_gain * bias_scale], dim=1).double().numpy()
    ridge = RidgeCV(_RIDGE_PENALTIES * layer.in_features, fit_intercept=False)
    ridge.fit(design_matrix, target_logits.double().numpy())
    coefficients = torch.from_numpy(ridge.coef_).reshape(layer.out_features, -1)
    head.classifier.weight.copy_(coefficients[:, :-1])
    head.classifier.bias.copy_(coefficients[:, -1] * bias_gain)
    bias = head.compute_logits(torch.zeros(1, layer.in_features))
    layer.weight.copy_((head.compute_logits(torch.eye(layer.in_features)) - bias).T)
    if layer.bias is not None:
        layer.bias.copy_(bias[0])


def measure_agreement(actual: np.ndarray, expected: np.ndarray, is_multilabel: bool) -> Agreement:
    """Compare two arrays of probabilities [rows, labels]."""
    has_same_label_set = ((actual > 0.5) == (expected > 0.5)).all(1)
    has_same_top_label = actual.argmax(1) == expected.argmax(1)
    is_same = has_same_label_set if is_multilabel else has_same_top_label
    return Agreement(float(is_same.mean()), float(np.abs(actual - expected).max(1).mean()), len(actual))
