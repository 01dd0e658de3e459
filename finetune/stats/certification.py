"""Turning guarantees into thresholds that hold at 95% confidence."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from finetune.schema.protocol import DEFAULT_QUESTION, Question
from finetune.stats.bounds import ALPHA, compute_effective_sample_size, compute_upper_bound, count_required_trials
from finetune.stats.targets import compare_labels
from finetune.stats.thresholds import LOWEST, Guarantee, QuestionPolicy

_COVERAGE_PERCENTS = range(1, 101)
_START_PERCENTS = (15, 45, 80)


def certify_guarantees(
    question: Question,
    temperatures: Sequence[float],
    guarantees: Sequence[Guarantee],
    logits: np.ndarray,
    targets: np.ndarray,
    is_out_of_scope: np.ndarray,
    groups: np.ndarray,
) -> list[Guarantee]:
    """Certify one question's `guarantees`, each with abstention and the ones before it in force."""
    certified: list[Guarantee] = []
    policy = QuestionPolicy(question, temperatures)
    current = policy.predict_labels(logits, is_out_of_scope)
    is_forced = np.zeros(len(logits), dtype=bool)  # taken by a miss rate of higher precedence
    for guarantee in guarantees:
        if guarantee.label is None:
            scores = current.confidence
            is_candidate = ~current.abstained & ~is_forced
            is_error = ~compare_labels(current.predicted, targets)
        else:
            index = question.labels.index(guarantee.label)
            scores = policy.compute_log_odds(logits, index)
            is_candidate = mask_label(current.selected, index)
            is_error = ~mask_label(targets, index)
        if guarantee.kind == "max_miss_rate":
            positive_scores = np.where(is_forced, -np.inf, scores)[~is_error]
            guarantee = _certify_miss_rate(guarantee, positive_scores, groups[~is_error], len(logits))
            if not question.is_multilabel:
                is_forced |= scores >= guarantee.effective_threshold
        else:
            candidates = scores[is_candidate], is_error[is_candidate], groups[is_candidate]
            guarantee = _certify_precision(guarantee, *candidates, len(logits))
        previous = current
        policy = QuestionPolicy(question, temperatures, [*certified, guarantee])
        current = policy.predict_labels(logits, is_out_of_scope)
        is_changed = ~compare_labels(current.selected, previous.selected) | (current.abstained != previous.abstained)
        certified.append(replace(guarantee, override_rate=float(is_changed.mean()) if len(logits) else 1.0))
    return certified


def mask_label(labels: np.ndarray, label_index: int) -> np.ndarray:
    """Return True for each row that has the label, from indices [rows] or a mask [rows, labels]."""
    return labels == label_index if labels.ndim == 1 else labels[:, label_index]


def _certify_miss_rate(guarantee: Guarantee, scores: np.ndarray, groups: np.ndarray, row_count: int) -> Guarantee:
    """Misses only grow with the threshold, so the highest one that passes needs no multiplicity correction."""
    sample_size = compute_effective_sample_size(groups)
    miss_counts = np.arange(len(scores))
    bounds = compute_upper_bound(miss_counts * sample_size / max(len(scores), 1), sample_size)
    passing = miss_counts[bounds <= guarantee.target]
    threshold = np.sort(scores)[passing[-1]] if len(passing) else -np.inf
    if np.isfinite(threshold):
        return replace(guarantee, threshold=float(threshold), effective_sample_size=sample_size)
    required = count_required_trials(float(np.isinf(scores).mean()) if len(scores) else 0.0, guarantee.target)
    additional = _count_additional_rows(required, sample_size, row_count)
    return replace(guarantee, effective_sample_size=sample_size, additional_example_count=additional)


def _certify_precision(
    guarantee: Guarantee, scores: np.ndarray, is_error: np.ndarray, groups: np.ndarray, row_count: int
) -> Guarantee:
    """Fixed-sequence testing (Learn then Test) from low to high coverage, with a few starting points.

    Each start receives an equal part of `ALPHA`. A threshold that passes hands its part on to the next, and one that
    fails forfeits it (Wiens' fallback procedure), so one confident error does not end the search.
    """
    max_error_rate = 1 - guarantee.target
    total_size = compute_effective_sample_size(groups)
    starts = _select_start_percents(total_size, max_error_rate)
    ranked_scores = np.sort(scores)[::-1]
    result = replace(guarantee, effective_sample_size=total_size)
    shortfalls = []
    alpha = 0.0
    for percent in _COVERAGE_PERCENTS:
        alpha += ALPHA / len(starts) * (percent in starts)
        if not alpha and percent not in _START_PERCENTS:
            continue
        kept_count = round(percent * len(scores) / 100)
        threshold = float(ranked_scores[kept_count]) if kept_count < len(scores) else LOWEST
        is_kept = scores > threshold
        sample_size = compute_effective_sample_size(groups[is_kept])
        error_rate = float(is_error[is_kept].mean()) if is_kept.any() else 0.0
        if alpha and compute_upper_bound(error_rate * sample_size, sample_size, alpha) <= max_error_rate:
            result = replace(guarantee, threshold=threshold, effective_sample_size=sample_size)
            continue
        alpha = 0.0
        if result.threshold is None and (is_kept.any() or not len(scores)):
            required = count_required_trials(error_rate, max_error_rate, ALPHA / len(starts))
            shortfalls.append(_count_additional_rows(required, sample_size, row_count))
    if result.threshold is not None:
        return result
    return replace(result, additional_example_count=min(filter(None, shortfalls), default=None))


def _select_start_percents(sample_size: float, max_error_rate: float) -> tuple[int, ...]:
    """Skip the starts that would fail even without an error. The choice does not look at the labels."""
    for skipped_count, percent in enumerate(_START_PERCENTS):
        starts = _START_PERCENTS[skipped_count:]
        if compute_upper_bound(0, sample_size * percent / 100, ALPHA / len(starts)) <= max_error_rate:
            return starts
    return (100,)


def _count_additional_rows(required: int | None, sample_size: float, row_count: int) -> int | None:
    """Return how many calibration rows of the same distribution would bring `sample_size` up to `required`."""
    if required is None:
        return None
    return max(1, math.ceil((required - sample_size) * max(row_count, 1) / max(sample_size, 1)))


def format_guarantee_name(question: str, label: str | None, kind: str, target: float) -> str:
    prefix = "" if question == DEFAULT_QUESTION else f"{question} "
    return f"{prefix}{label + ' ' if label else ''}{kind} {target:g}"


def format_guarantee(guarantee: Guarantee) -> str:
    name = format_guarantee_name(guarantee.question, guarantee.label, guarantee.kind, guarantee.target)
    override_text = f"overrides {guarantee.override_rate:.0%} of the calibration rows"
    sample_size_text = f"{guarantee.effective_sample_size:.0f} independent rows"
    if guarantee.threshold is not None:
        return f"{name}: certified on {sample_size_text}; it {override_text}."
    if guarantee.label is None:
        default = "the model always abstains"
    else:
        default = f"{guarantee.label} is never " + ("ruled out" if guarantee.kind == "max_miss_rate" else "returned")
    if guarantee.additional_example_count:
        fix = f"About {guarantee.additional_example_count:,} more rows are needed: run `finetune calibrate` on them."
    else:
        fix = "More rows would not help at this error rate: train a better model, or relax the target."
    outcome = f"As the conservative default, {default}, which {override_text}."
    return f"{name}: cannot certify on {sample_size_text}. {outcome} {fix}"
