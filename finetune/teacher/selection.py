"""Selecting the rows to label within a budget."""

import random
from collections import Counter
from collections.abc import Sequence
from heapq import nlargest
from itertools import batched
from typing import TYPE_CHECKING

from finetune.schema.decision import Answer
from finetune.schema.row import Row

if TYPE_CHECKING:
    from finetune.inference.decider import Decider

_BATCH_SIZE = 1024
_REPEAT_PENALTY = 0.1

Boundary = tuple[str, ...]
"""Identifies the decision boundary that a row is closest to."""


def sample_rows(rows: Sequence[Row], max_rows: int) -> list[Row]:
    """Return a reproducible random sample. A larger `max_rows` gives a superset."""
    indices = list(range(len(rows)))
    random.Random(0).shuffle(indices)
    return [rows[index] for index in sorted(indices[:max_rows])]


def select_uncertain_rows(rows: Sequence[Row], decider: Decider, max_rows: int) -> list[Row]:
    """Return the rows nearest to `decider`'s decision boundaries, without duplicates or its own training rows."""
    from finetune.checkpoint.seen_rows import find_seen_rows

    rows = list({row.digest: row for row in rows}.values())
    is_seen = find_seen_rows(rows, decider.checkpoint, ["trained", "held_out"])
    if is_seen is not None:
        rows = [row for row, was_seen in zip(rows, is_seen, strict=True) if not was_seen]
    margins = [
        min(_compute_margin(name, answer) for name, answer in decision.answers.items())
        for batch in batched(rows, _BATCH_SIZE, strict=False)
        for decision in decider.decide_batch(batch)
    ]
    return [rows[index] for index in rank_by_margin(margins)[:max_rows]]


def rank_by_margin(margins: Sequence[tuple[float, Boundary]]) -> list[int]:
    """Return indices by ascending margin, with a penalty for each earlier row at the same boundary.

    Without the penalty, one pair of similar labels can take most of the budget.
    """
    counts: Counter[Boundary] = Counter()
    priorities: dict[int, float] = {}
    for index in sorted(range(len(margins)), key=lambda index: margins[index][0]):
        margin, boundary = margins[index]
        priorities[index] = margin + _REPEAT_PENALTY * counts[boundary] / (1 + counts[boundary])
        counts[boundary] += 1
    return sorted(priorities, key=priorities.__getitem__)


def _compute_margin(name: str, answer: Answer) -> tuple[float, Boundary]:
    probabilities = answer.probabilities
    if answer.labels is not None:
        return min((abs(2 * probability - 1), (name, label)) for label, probability in probabilities.items())
    first, second = nlargest(2, probabilities, key=probabilities.__getitem__)
    return probabilities[first] - probabilities[second], (name, *sorted((first, second)))
