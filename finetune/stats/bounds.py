"""Exact binomial (Clopper-Pearson) bounds, and the effective sample size of grouped rows."""

import math

import numpy as np
from scipy.special import betaincinv

ALPHA = 0.05  # one minus the confidence


def compute_upper_bound(failures: np.ndarray | float, trials: float, alpha: float = ALPHA) -> np.ndarray:
    """The one-sided upper bound on a failure rate. Counts may be fractional, as those of grouped rows are."""
    failures = np.asarray(failures, dtype=np.float64)
    bound = betaincinv(failures + 1, np.maximum(trials - failures, 1e-12), 1 - alpha)
    return np.where(failures < trials, bound, 1.0)


def compute_interval(success_rate: float, trials: float) -> tuple[float, float]:
    """The two-sided 95% interval for a share of successes."""
    low = 1 - compute_upper_bound((1 - success_rate) * trials, trials, ALPHA / 2)
    return float(low), float(compute_upper_bound(success_rate * trials, trials, ALPHA / 2))


def compute_effective_sample_size(groups: np.ndarray) -> float:
    """Kish's effective sample size, taking the worst case: the rows of a group are all correct or all incorrect."""
    sizes = np.unique(groups, return_counts=True)[1].astype(np.float64)
    return float(sizes.sum() ** 2 / (sizes**2).sum()) if len(sizes) else 0.0


def count_required_trials(rate: float, limit: float, alpha: float = ALPHA) -> int | None:
    """The fewest trials at which an observed failure rate bounds the true one by `limit`, if any number does."""
    if rate >= limit:
        return None
    low, high = 1, math.ceil(math.log(alpha) / math.log1p(-limit))
    while compute_upper_bound(rate * high, high, alpha) > limit:
        low, high = high, 2 * high
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if compute_upper_bound(rate * middle, middle, alpha) <= limit else (middle + 1, high)
    return high
