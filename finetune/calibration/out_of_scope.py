"""Fitting the out-of-scope detector and its threshold."""

import math
from dataclasses import replace

import numpy as np
from scipy.special import stdtrit

from finetune.stats.out_of_scope import OutOfScopeDetector

FALSE_POSITIVE_RATE = 0.03
MIN_VALIDATION_ROWS = 10
# A mean of fewer rows, or a covariance of higher rank, would let someone recognize a training row's vector.
_MIN_CLASS_ROWS = 3
_MIN_ROWS_PER_DIRECTION = 4
_MAX_RANK = 96
_LINEAR_PENALTY = 0.3


def fit_detector(features: np.ndarray, classes: np.ndarray, outlier_features: np.ndarray) -> OutOfScopeDetector:
    """Return a detector without thresholds, from in-scope `features` [rows, width] and any out-of-scope ones."""
    width = features.shape[1]
    deviations = features.std(0)
    min_deviation = max(0.1 * np.median(deviations), 0.02 * np.median(np.abs(features))) + 1e-6
    empty = np.zeros((width, 0), dtype=np.float32)
    detector = OutOfScopeDetector(
        features.mean(0), 1 / np.maximum(deviations, min_deviation), empty, empty.T, empty, np.zeros(1), np.ones(1)
    )
    vectors = detector.normalize_features(features)
    class_means, class_indices = _compute_class_means(vectors, classes)
    residuals = vectors - class_means[class_indices]
    eigenvalues, eigenvectors = np.linalg.eigh(residuals.T.astype(np.float64) @ residuals / len(residuals))
    rank = min(_MAX_RANK, len(features) // _MIN_ROWS_PER_DIRECTION, width // 2)
    # The covariance is shrunk by its mean variance, and is isotropic outside the `rank` largest directions.
    shrinkage = eigenvalues.mean() + 1e-9
    largest = np.maximum(eigenvalues[width - rank :], 0)
    gains = np.sqrt((eigenvalues[: width - rank].mean() + shrinkage) / (largest + shrinkage))
    directions = eigenvectors[:, width - rank :] * np.sqrt(np.maximum(1 - gains, 0))
    detector = replace(detector, directions=directions.astype(np.float32))
    detector = replace(detector, class_means=detector.whiten_vectors(class_means))
    if len(outlier_features) < _MIN_CLASS_ROWS:
        return detector
    return replace(detector, linear_weights=_fit_linear_weights(vectors, detector.normalize_features(outlier_features)))


def _compute_class_means(vectors: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and each row's index among them. Small classes share a mean."""
    is_small = np.bincount(classes)[classes] < _MIN_CLASS_ROWS
    merged_class = -1 if is_small.sum() >= _MIN_CLASS_ROWS else np.bincount(classes).argmax()
    _, class_indices, counts = np.unique(
        np.where(is_small, merged_class, classes), return_inverse=True, return_counts=True
    )
    sums = np.zeros((len(counts), vectors.shape[1]), dtype=np.float32)
    np.add.at(sums, class_indices, vectors)
    return sums / counts[:, None].astype(np.float32), class_indices


def _fit_linear_weights(vectors: np.ndarray, outlier_vectors: np.ndarray) -> np.ndarray:
    from sklearn.svm import LinearSVC

    is_outlier = np.arange(len(vectors) + len(outlier_vectors)) >= len(vectors)
    classifier = LinearSVC(C=_LINEAR_PENALTY, class_weight="balanced", random_state=0)
    return classifier.fit(np.concatenate([vectors, outlier_vectors]), is_outlier).coef_.T.astype(np.float32)


def add_classes(detector: OutOfScopeDetector, features: np.ndarray, classes: np.ndarray) -> OutOfScopeDetector:
    """Return a copy of `detector` that also accepts input near the class means of `features`."""
    if len(features) < _MIN_CLASS_ROWS:
        return detector
    class_means, _ = _compute_class_means(detector.normalize_features(features), classes)
    return replace(detector, class_means=np.concatenate([detector.class_means, detector.whiten_vectors(class_means)]))


def set_thresholds(detector: OutOfScopeDetector, statistics: np.ndarray) -> OutOfScopeDetector:
    """Set thresholds that flag about `FALSE_POSITIVE_RATE` of new rows like those of `statistics` [rows, S]."""
    row_count, statistic_count = statistics.shape
    quantile = 1 - FALSE_POSITIVE_RATE / statistic_count
    deviations = statistics.std(0, ddof=1) + 1e-2
    rank = math.ceil(quantile * (row_count + 1))
    thresholds = np.sort(statistics, axis=0)[min(rank, row_count) - 1]
    if rank > row_count:  # too few rows for that quantile, so extrapolate with a normal prediction bound
        normal_bound = stdtrit(row_count - 1, quantile) * deviations * math.sqrt(1 + 1 / row_count)
        thresholds = np.maximum(thresholds, statistics.mean(0) + normal_bound)
    return replace(detector, thresholds=thresholds + 0.01 * deviations, deviations=deviations)
