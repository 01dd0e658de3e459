"""Classification metrics. Labels are indices [rows], or for a `multilabel` question a mask [rows, labels]."""

from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr

CALIBRATION_BINS = 15
PerLabelMetrics = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Reliability:
    """One entry for each confidence bin that has predictions."""

    counts: np.ndarray
    confidence: np.ndarray
    accuracy: np.ndarray

    @property
    def error(self) -> float:
        """The expected calibration error."""
        return float(np.average(np.abs(self.confidence - self.accuracy), weights=self.counts))


def compute_reliability(confidence: np.ndarray, is_correct: np.ndarray) -> Reliability:
    bins = np.clip(np.ceil(confidence * CALIBRATION_BINS).astype(int) - 1, 0, CALIBRATION_BINS - 1)
    counts = np.bincount(bins)
    is_used = counts > 0
    means = (np.bincount(bins, values)[is_used] / counts[is_used] for values in (confidence, is_correct))
    return Reliability(counts[is_used], *means)


def compute_per_label_metrics(predicted: np.ndarray, targets: np.ndarray, labels: list[str]) -> PerLabelMetrics:
    from sklearn.metrics import multilabel_confusion_matrix

    if targets.ndim == 2 and len(labels) == 1:  # scikit-learn reads one column as a binary task
        matrices = multilabel_confusion_matrix(targets[:, 0], predicted[:, 0], labels=[True])
    else:
        matrices = multilabel_confusion_matrix(targets, predicted, labels=range(len(labels)))
    metrics = {}
    for label, ((_, false_positives), (false_negatives, hits)) in zip(
        labels, matrices.astype(int).tolist(), strict=True
    ):
        predicted_count = hits + false_positives
        support = hits + false_negatives
        metrics[label] = {
            "precision": hits / max(predicted_count, 1),
            "recall": hits / max(support, 1),
            "f1": 2 * hits / max(predicted_count + support, 1),
            "support": support,
            "predicted": predicted_count,
        }
    return metrics


def compute_macro_f1(per_label: PerLabelMetrics) -> float:
    """Average over the labels that have test rows. Predicting any other label counts against recall."""
    return float(np.mean([metrics["f1"] for metrics in per_label.values() if metrics["support"]] or 0))


def compute_micro_f1(per_label: PerLabelMetrics) -> float:
    weights = [metrics["support"] + metrics["predicted"] for metrics in per_label.values()]
    return float(np.dot([metrics["f1"] for metrics in per_label.values()], weights) / max(sum(weights), 1))


def compute_paired_p_value(is_first_correct: np.ndarray, is_second_correct: np.ndarray, groups: np.ndarray) -> float:
    """Return the two-sided p-value of an exact sign test over groups. With one row a group it is McNemar's test."""
    leads = np.bincount(np.unique(groups, return_inverse=True)[1], is_first_correct.astype(int) - is_second_correct)
    win_count = int((leads > 0).sum())
    loss_count = int((leads < 0).sum())
    if not win_count + loss_count:
        return 1.0
    return min(1.0, 2 * float(bdtr(min(win_count, loss_count), win_count + loss_count, 0.5)))
