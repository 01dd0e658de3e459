"""Training, validation and calibration splits, with groups kept whole."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

MAX_HELD_OUT_ROWS = 2000
MAX_CALIBRATION_ROWS = 5000
_MAX_DRAWN_FRACTION = 0.6


@dataclass(frozen=True)
class Splits:
    """Row indices."""

    train: list[int]
    held_out: list[int]
    """The validation rows, which select the best weights and fit the temperature."""
    certifying: list[int]
    """The calibration rows, which certify guarantees and do not affect the weights."""


def make_splits(
    labels: Sequence[int],
    groups: Sequence[int],
    held_out_fraction: float | None,
    calibration_fraction: float,
    seed: int,
    can_certify: Sequence[bool] = (),
) -> Splits:
    row_count = len(labels)
    rng = random.Random(seed)
    if held_out_fraction is None:
        # Enough to fit a temperature and measure a margin, and little more: each held-out row costs accuracy.
        held_out_count = max(min(0.2 * row_count, 100), min(0.12 * row_count, 500), 0.05 * row_count)
        held_out_count = min(held_out_count, MAX_HELD_OUT_ROWS)
    else:
        held_out_count = held_out_fraction * row_count
    # Guarantees hold only for a random sample, so these rows are drawn first and without stratification.
    biased_groups = {group for group, is_random in zip(groups, can_certify, strict=False) if not is_random}
    eligible = [index for index in range(row_count) if groups[index] not in biased_groups]
    calibration_count = min(calibration_fraction * row_count, MAX_CALIBRATION_ROWS)
    certifying = _draw_groups(eligible, calibration_count, labels, groups, rng, stratify=False)
    remaining = [index for index in range(row_count) if index not in certifying]
    held_out = _draw_groups(remaining, held_out_count, labels, groups, rng, stratify=True)
    return Splits([index for index in remaining if index not in held_out], sorted(held_out), sorted(certifying))


def _draw_groups(
    indices: Sequence[int],
    target_count: float,
    labels: Sequence[int],
    groups: Sequence[int],
    rng: random.Random,
    stratify: bool,
) -> set[int]:
    """Draw about `target_count` of `indices`. A label's last row is never drawn."""
    members: defaultdict[int, list[int]] = defaultdict(list)
    for index in indices:
        members[groups[index]].append(index)
    totals = Counter(labels[index] for index in indices)
    candidates = list(members.values())
    rng.shuffle(candidates)
    drawn_counts: Counter[int] = Counter()
    drawn: set[int] = set()
    # The first pass keeps each label within its quota; the later ones fill up what rounding and groups left.
    for slack in (0, 1, len(indices)) if stratify else (len(indices),):
        for group in candidates:
            if group[0] in drawn or len(drawn) + (len(group) / 2 if drawn or not target_count else 0) >= target_count:
                continue
            counts = Counter(labels[index] for index in group)
            is_within_quotas = all(
                drawn_counts[label] + count
                <= min(totals[label] * target_count / len(indices) + slack, totals[label] - 1)
                for label, count in counts.items()
            )
            if is_within_quotas and len(drawn) + len(group) <= _MAX_DRAWN_FRACTION * len(indices):
                drawn_counts.update(counts)
                drawn.update(group)
    return drawn
