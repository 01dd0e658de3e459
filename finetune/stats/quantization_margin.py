"""The margin check: how near to a decision boundary quantized scores may be before they are recomputed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from finetune.stats.thresholds import DecisionPolicy, ModelScores
from finetune.text.tokenization import Prompt

MIN_ROWS = 100
_MIN_AGREEMENT = 0.998
_QUANTILE = 0.99  # a flip also needs the shift to point at the boundary, and the row to lie within its reach
_FEW_ROWS_FACTOR = 3


@dataclass(frozen=True)
class QuantizationMargin:
    """The measurements of one precision on validation rows."""

    margin: float
    row_count: int
    rerun_rate: float
    """The fraction of rows within the margin."""
    agreement: float
    """With full precision, after those rows are recomputed."""
    unchecked_agreement: float
    rerun_work: float
    """The fraction of tokens that are recomputed. One low-margin row on a long document recomputes all of it."""

    @property
    def passed(self) -> bool:
        return self.row_count >= MIN_ROWS and self.agreement >= _MIN_AGREEMENT

    def to_dict(self) -> dict[str, Any]:
        return {
            "margin": self.margin,
            "rows": self.row_count,
            "rerun": self.rerun_rate,
            "agreement": self.agreement,
            "unguarded_agreement": self.unchecked_agreement,
            "rerun_work": self.rerun_work,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> QuantizationMargin:
        keys = ("margin", "rows", "rerun", "agreement", "unguarded_agreement", "rerun_work")
        return cls(*(stored[key] for key in keys))


def find_low_margin_examples(scores: ModelScores, margin: float, policy: DecisionPolicy) -> np.ndarray:
    """Return True for each row to recompute. A score that is NaN counts as within the margin."""
    return ~(np.abs(policy.compute_boundary_distances(scores, scores)).min(1) > margin)


def measure_margin(
    prompts: Sequence[Prompt], quantized: ModelScores, exact: ModelScores, policy: DecisionPolicy
) -> QuantizationMargin:
    quantized_distances = policy.compute_boundary_distances(quantized, quantized)
    exact_distances = policy.compute_boundary_distances(exact, quantized)
    shifts = np.nan_to_num(np.abs(quantized_distances - exact_distances).max(1), nan=1e9)
    if len(shifts) >= MIN_ROWS:
        margin = float(np.quantile(shifts, _QUANTILE, method="higher"))
    else:
        margin = _FEW_ROWS_FACTOR * float(shifts.max())
    is_same = np.ones(len(shifts), dtype=bool)
    for left, right in zip(
        policy.predict_labels(quantized).values(), policy.predict_labels(exact).values(), strict=True
    ):
        has_same_labels = (left.predicted == right.predicted) & (left.selected == right.selected)
        is_same &= has_same_labels.reshape(len(shifts), -1).all(1) & (left.abstained == right.abstained)
    margin = max(margin, float(shifts[~is_same].max(initial=0)))  # cover every flip that was observed, however rare
    is_rerun = find_low_margin_examples(quantized, margin, policy)
    return QuantizationMargin(
        margin=margin,
        row_count=len(shifts),
        rerun_rate=float(is_rerun.mean()),
        agreement=float((is_same | is_rerun).mean()),
        unchecked_agreement=float(is_same.mean()),
        rerun_work=count_computed_tokens(list(compress(prompts, is_rerun))) / count_computed_tokens(prompts),
    )


def count_computed_tokens(prompts: Sequence[Prompt]) -> int:
    """Count the tokens of the inputs, and of each distinct instruction once."""
    return sum(len(prompt.input_ids) for prompt in prompts) + sum(map(len, {prompt.instruction for prompt in prompts}))
