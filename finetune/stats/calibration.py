"""Temperature scaling. Targets are label indices [rows], or for a `multilabel` question a mask [rows, labels]."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from finetune.stats.targets import TargetTable

_MIN_EXAMPLES_FOR_LABEL_TEMPERATURE = 20


def _convert_to_binary(logits: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Express each entry of a `multilabel` question as a choice between two labels."""
    return np.stack([np.zeros(logits.size), logits.ravel()], axis=1), targets.ravel().astype(int)


def fit_temperature(logits: np.ndarray, targets: np.ndarray) -> float:
    """Targets are smoothed by one example's weight (Platt), so that a few correct rows do not imply certainty."""
    if targets.ndim == 2:
        logits, targets = _convert_to_binary(logits, targets)
    example_count, label_count = logits.shape
    if not example_count:
        return 1.0
    smoothing = label_count / (label_count - 1) / (example_count + 2)

    def compute_loss(log_temperature: float) -> float:
        log_probabilities = log_softmax(logits.astype(np.float64) / math.exp(log_temperature), axis=1)
        target_term = log_probabilities[np.arange(example_count), targets].mean()
        return -float((1 - smoothing) * target_term + smoothing * log_probabilities.mean())

    return math.exp(minimize_scalar(compute_loss, bounds=(-4, 5), method="bounded", options={"xatol": 1e-3}).x)


def fit_question_temperatures(logits: np.ndarray, targets: np.ndarray) -> list[float]:
    """A label of a `multilabel` question gets its own temperature if enough rows have it, and enough do not."""
    shared = fit_temperature(logits, targets)
    if targets.ndim == 1:
        return [shared]
    minority_counts = np.minimum(targets.sum(0), (~targets).sum(0))
    return [
        fit_temperature(logits[:, [index]], targets[:, [index]])
        if count >= _MIN_EXAMPLES_FOR_LABEL_TEMPERATURE
        else shared
        for index, count in enumerate(minority_counts)
    ]


def compute_calibrated_losses(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return each row's cross-entropy at the best temperature, since calibration removes plain overconfidence."""
    if targets.ndim == 2:
        return compute_calibrated_losses(*_convert_to_binary(logits, targets)).reshape(targets.shape).sum(1)
    return -log_softmax(logits / fit_temperature(logits, targets), axis=1)[np.arange(len(targets)), targets]


def compute_total_losses(logits: np.ndarray, table: TargetTable, indices: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return each row's calibrated loss, summed over its questions."""
    losses = np.zeros(len(logits))
    for mask, question_logits, labels in table.split_by_question(logits, indices).values():
        losses[mask] += compute_calibrated_losses(question_logits, labels)
    return losses


def exceeds_standard_error(differences: np.ndarray) -> bool:
    """Return whether the mean of paired `differences` is above zero by more than its standard error."""
    return bool(differences.mean() > differences.std() / math.sqrt(len(differences)))
