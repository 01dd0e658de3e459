"""Calibrations drawn from a population so large that its rates are the true ones."""

import numpy as np

from finetune.schema.protocol import Protocol, Question, Rule
from finetune.stats.calibration import fit_question_temperatures
from finetune.stats.certification import certify_guarantees, mask_label
from finetune.stats.targets import compare_labels
from finetune.stats.thresholds import QuestionPolicy, list_uncertified_guarantees

RULES = {
    "[A]": Rule(min_precision=0.95),
    "[B]": Rule(max_miss_rate=0.05),
    "[C]": Rule(max_miss_rate=0.1),
    "[D]": Rule(),
}
QUESTIONS = {
    "choice": Question(RULES, fallback="[D]"),
    "score": Question(dict(reversed(RULES.items())), "score", fallback="[D]"),
    "boolean": Question({"[TRUE]": Rule(min_precision=0.95), "[FALSE]": Rule()}, "boolean", fallback="[FALSE]"),
    "multilabel": Question(RULES, "multilabel"),
}


def draw_rows(rng, question, group_count, max_group_size, skill):
    """The rows of a group share their target and most of their error. Larger groups are harder."""
    label_count = len(question.labels)
    sizes = rng.integers(1, max_group_size + 1, group_count)
    groups = np.repeat(np.arange(group_count), sizes)
    noise = 0.95 * rng.normal(size=(group_count, label_count))[groups] + 0.3 * rng.normal(
        size=(len(groups), label_count)
    )
    signal = (skill - 0.3 * sizes[groups] / max_group_size)[:, None]
    if question.is_multilabel:
        targets = (rng.random((group_count, label_count)) < 0.3)[groups]
        logits = noise + 1.3 * signal * (targets - 0.5)
    else:
        targets = rng.integers(label_count, size=group_count)[groups]
        logits = noise + np.eye(label_count)[targets] * signal
    return logits, targets, rng.random(len(groups)) < 0.03, groups


def certify(question, logits, targets, is_out_of_scope, groups, min_precision=None):
    requested = list_uncertified_guarantees(Protocol({"q": question}), min_precision)
    temperatures = fit_question_temperatures(logits, targets) if min_precision else [1.0]
    return temperatures, certify_guarantees(question, temperatures, requested, logits, targets, is_out_of_scope, groups)


def simulate_calibrations(
    question, draw_count, group_count, max_group_size, skill, min_precision=None, trust_rows=False
):
    """Return how often each guarantee breaks, and the last one's mean coverage relative to the best in hindsight."""
    rng = np.random.default_rng(0)
    logits, targets, is_out_of_scope, _ = draw_rows(
        rng, question, 24_000 // max_group_size + 6000, max_group_size, skill
    )
    breaks, coverages = [], []
    for _ in range(draw_count):
        *sample, groups = draw_rows(rng, question, group_count, max_group_size, skill)
        groups = np.arange(len(groups)) if trust_rows else groups
        temperatures, guarantees = certify(question, *sample, groups, min_precision)
        result = QuestionPolicy(question, temperatures, guarantees).predict_labels(logits, is_out_of_scope)
        breaks.append([])
        for guarantee in guarantees:
            if guarantee.label is None:
                is_kept, is_right = ~result.abstained, compare_labels(result.predicted, targets)
            else:
                index = question.labels.index(guarantee.label)
                is_kept, is_right = mask_label(result.selected, index), mask_label(targets, index)
            if guarantee.kind == "max_miss_rate":
                breaks[-1].append((~is_kept[is_right]).mean() > guarantee.target)
            else:
                breaks[-1].append((~is_right[is_kept]).sum() > (1 - guarantee.target) * is_kept.sum())
        coverages.append(is_kept.sum())
    policy = QuestionPolicy(question, temperatures, guarantees[:-1])
    before = policy.predict_labels(logits, is_out_of_scope)
    if guarantee.label is None:
        is_candidate, scores = ~before.abstained, before.confidence
    else:
        is_candidate, scores = mask_label(before.selected, index), policy.compute_log_odds(logits, index)
    ranked = is_right[is_candidate][np.argsort(-scores[is_candidate])]
    best_count = np.flatnonzero(ranked.cumsum() >= guarantee.target * np.arange(1, len(ranked) + 1)).max() + 1
    return np.mean(breaks, axis=0), np.mean(coverages) / best_count
