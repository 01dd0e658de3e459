"""Detecting that a local model no longer agrees with its teacher as often as it should."""

import math
from collections import deque

from finetune.stats.bounds import ALPHA, compute_upper_bound

WINDOW_SIZE = 1000
_ALARM_ALPHA = 1e-4  # small, because the test is repeated after every sample
_ALARM_THRESHOLD = -math.log(_ALARM_ALPHA)
_WARNING_THRESHOLD = 2.5
_DEGRADATION_FACTOR = 3


class AgreementMonitor:
    """Monitors one question, on a random sample of the inputs that the local model does not abstain on.

    A CUSUM test detects a sudden threefold rise in the disagreement rate. A binomial bound over the last
    `WINDOW_SIZE` samples detects a smaller, lasting one. Not thread-safe.
    """

    def __init__(self, min_agreement: float | None) -> None:
        """With `min_agreement` None, agreement is measured and never raises the alarm."""
        self.min_agreement = min_agreement
        self.is_alarmed = False
        self._window: deque[bool] = deque(maxlen=WINDOW_SIZE)
        self._cusum = 0.0
        self._samples_since_alarm: deque[bool] = deque(maxlen=WINDOW_SIZE)

    @property
    def agreement(self) -> float | None:
        """Over the window, or None before the first sample."""
        return sum(self._window) / len(self._window) if self._window else None

    @property
    def needs_more_samples(self) -> bool:
        """True while the evidence suggests a fall in agreement, but is not yet enough for the alarm."""
        return self._cusum >= _WARNING_THRESHOLD

    def add_sample(self, agrees: bool) -> None:
        self._window.append(agrees)
        if self.min_agreement is None:
            return
        max_error_rate = 1 - self.min_agreement
        if self.is_alarmed:
            self._update_recovery(agrees, max_error_rate)
            return
        degraded_error_rate = min(_DEGRADATION_FACTOR * max_error_rate, (1 + max_error_rate) / 2)
        likelihood_ratio = (
            (1 - degraded_error_rate) / self.min_agreement if agrees else degraded_error_rate / max_error_rate
        )
        self._cusum = max(0.0, self._cusum + math.log(likelihood_ratio))
        agreement_bound = compute_upper_bound(sum(self._window), len(self._window), _ALARM_ALPHA)
        self.is_alarmed = bool(self._cusum >= _ALARM_THRESHOLD or agreement_bound < self.min_agreement)

    def _update_recovery(self, agrees: bool, max_error_rate: float) -> None:
        """The alarm ends once the samples since it began certify the target again."""
        samples = self._samples_since_alarm
        samples.append(agrees)
        if compute_upper_bound(len(samples) - sum(samples), len(samples), ALPHA / 10) <= max_error_rate:
            self.is_alarmed = False
            self._cusum = 0.0
            self._window = samples.copy()
            samples.clear()
