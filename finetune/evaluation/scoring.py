"""Scoring a checkpoint on labelled rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from finetune.calibration.calibrate import assign_row_groups
from finetune.checkpoint.format import Checkpoint
from finetune.checkpoint.seen_rows import find_seen_rows
from finetune.errors import InputError
from finetune.inference.decider import Decider
from finetune.schema.protocol import Question
from finetune.schema.row import Row
from finetune.stats.bounds import compute_effective_sample_size, compute_interval
from finetune.stats.certification import format_guarantee_name, mask_label
from finetune.stats.metrics import compute_macro_f1, compute_micro_f1, compute_per_label_metrics, compute_reliability
from finetune.stats.targets import TargetTable, compare_labels
from finetune.stats.thresholds import Guarantee, ModelScores, Predictions

logger = logging.getLogger(__name__)

_BATCH_ROWS = 4096


@dataclass(frozen=True)
class QuestionEvaluation:
    """One question's results on the rows that have a target for it."""

    question: Question
    row_indices: np.ndarray
    targets: np.ndarray
    predictions: Predictions

    @property
    def is_correct(self) -> np.ndarray:
        return compare_labels(self.predictions.predicted, self.targets)

    @property
    def is_label_correct(self) -> np.ndarray:
        return compare_labels(self.predictions.selected, self.targets)

    @property
    def is_overridden(self) -> np.ndarray:
        return ~compare_labels(self.predictions.selected, self.predictions.predicted)

    @property
    def became_fallback(self) -> np.ndarray:
        if self.question.fallback is None:
            return np.zeros(len(self.targets), dtype=bool)
        index = self.question.labels.index(self.question.fallback)
        return mask_label(self.predictions.selected, index) & ~mask_label(self.predictions.predicted, index)

    def summarize_labels(self) -> dict[str, Any]:
        per_label = compute_per_label_metrics(self.predictions.predicted, self.targets, self.question.labels)
        return {
            "macro_f1": compute_macro_f1(per_label),
            "micro_f1": compute_micro_f1(per_label),
            "per_label": per_label,
        }

    def summarize_guarantee(self, guarantee: Guarantee) -> dict[str, Any]:
        if guarantee.label is None:
            is_selected = ~self.predictions.abstained & ~self.is_overridden
            hit_count = int((is_selected & self.is_correct).sum())
            positive_count = len(self.targets)
        else:
            index = self.question.labels.index(guarantee.label)
            is_selected = mask_label(self.predictions.selected, index)
            is_positive = mask_label(self.targets, index)
            hit_count = int((is_selected & is_positive).sum())
            positive_count = int(is_positive.sum())
        if guarantee.kind == "min_precision":
            observed = hit_count / int(is_selected.sum()) if is_selected.any() else None
            is_met = observed is not None and observed >= guarantee.target
        else:
            observed = (positive_count - hit_count) / positive_count if positive_count else None
            is_met = observed is not None and observed <= guarantee.target
        return {
            "question": guarantee.question,
            "label": guarantee.label,
            "kind": guarantee.kind,
            "target": guarantee.target,
            "certified": guarantee.threshold is not None,
            "observed": observed,
            "met": is_met and guarantee.threshold is not None,
            "coverage": hit_count / positive_count if positive_count else None,
        }


def _summarize_answers(parts: Sequence[QuestionEvaluation]) -> dict[str, Any]:
    """Return the rates over all the answers of `parts`."""
    is_correct = np.concatenate([part.is_correct for part in parts])
    is_label_correct = np.concatenate([part.is_label_correct for part in parts])
    abstained = np.concatenate([part.predictions.abstained for part in parts])
    confidence, is_prediction_correct = map(np.concatenate, zip(*map(list_confidences, parts), strict=True))
    return {
        "accuracy": float(is_correct.mean()),
        "label_accuracy": float(is_label_correct.mean()),
        "abstention_rate": float(abstained.mean()),
        "selective_accuracy": None if abstained.all() else float(is_label_correct[~abstained].mean()),
        "ece": compute_reliability(confidence, is_prediction_correct).error,
        "fallback_share": float(np.concatenate([part.became_fallback for part in parts]).mean()),
        "override_share": float(np.concatenate([part.is_overridden for part in parts]).mean()),
    }


def list_confidences(part: QuestionEvaluation) -> tuple[np.ndarray, np.ndarray]:
    """Return each prediction's confidence and correctness. For `multilabel`, each label is a prediction."""
    if not part.question.is_multilabel:
        return part.predictions.confidence, part.is_correct
    probabilities = part.predictions.probabilities.ravel()
    return np.maximum(probabilities, 1 - probabilities), (part.predictions.predicted == part.targets).ravel()


@dataclass(frozen=True)
class Evaluation:
    checkpoint: Checkpoint
    rows: Sequence[Row]
    questions: dict[str, QuestionEvaluation]
    """The questions that at least one row answers."""
    groups: np.ndarray
    is_rerun: np.ndarray
    is_out_of_scope: np.ndarray

    def summarize(self) -> dict[str, Any]:
        """Return the JSON of `finetune evaluate --json`."""
        parts = list(self.questions.values())
        questions = {
            name: {"type": part.question.type, "rows": len(part.targets)}
            | _summarize_answers([part])
            | part.summarize_labels()
            for name, part in self.questions.items()
        }
        summary: dict[str, Any] = {"rows": len(self.rows)} | _summarize_answers(parts)
        sample_size = compute_effective_sample_size(np.concatenate([self.groups[part.row_indices] for part in parts]))
        is_outlier = np.array([row.out_of_scope for row in self.rows])
        summary |= {
            "accuracy_interval": compute_interval(summary["accuracy"], sample_size),
            "macro_f1": float(np.mean([question["macro_f1"] for question in questions.values()])),
            "rerun_share": float(self.is_rerun.mean()),
            "out_of_scope_recall": float(self.is_out_of_scope[is_outlier].mean()) if is_outlier.any() else None,
            "promises": [
                self.questions[guarantee.question].summarize_guarantee(guarantee)
                for guarantee in self.checkpoint.calibration.guarantees
                if guarantee.question in self.questions
            ],
            "questions": questions,
        }
        if len(self.checkpoint.protocol.questions) == 1:
            summary |= parts[0].summarize_labels()
        return summary


def evaluate_rows(decider: Decider, rows: Sequence[Row]) -> Evaluation:
    """Score `rows`, whose targets must be valid for the decider's protocol."""
    checkpoint = decider.checkpoint
    table = TargetTable(rows, checkpoint.protocol)
    if not any(mask.any() for mask in table.is_present.values()):
        raise InputError(f"{rows[0].location}: every row is out of scope. Add labelled rows.")
    prompts = decider.renderer.render(rows)
    if (is_seen := find_seen_rows(rows, checkpoint, ["trained"])) is not None and is_seen.any():
        logger.warning(
            "The model was trained on %d of these %d rows, which inflates its score.", is_seen.sum(), len(rows)
        )
    if truncated_count := sum(prompt.truncated for prompt in prompts):
        logger.warning("Truncated %d prompts to %d tokens.", truncated_count, decider.renderer.format.max_length)
    batches = [
        decider.compute_scores(prompts[start : start + _BATCH_ROWS]) for start in range(0, len(rows), _BATCH_ROWS)
    ]
    scores = ModelScores(*map(np.concatenate, zip(*(scores for scores, _ in batches), strict=True)))
    is_rerun = np.concatenate([is_rerun for _, is_rerun in batches])
    del batches
    questions = {}
    for name, predictions in decider.policy.predict_labels(scores).items():
        indices = np.flatnonzero(table.is_present[name])
        if len(indices) < len(rows):
            predictions = Predictions(*(array[indices] for array in predictions))
        if len(indices):
            question = checkpoint.protocol.questions[name]
            questions[name] = QuestionEvaluation(question, indices, table.get_labels(name, indices), predictions)
    groups = np.array(assign_row_groups(rows, checkpoint))
    return Evaluation(checkpoint, rows, questions, groups, is_rerun, scores.out_of_scope_scores > 0)


def format_summary(summary: dict[str, Any]) -> list[str]:
    low, high = summary["accuracy_interval"]
    selective = (
        "" if summary["selective_accuracy"] is None else f", accuracy of the rest {summary['selective_accuracy']:.1%}"
    )
    lines = [
        f"Accuracy {summary['accuracy']:.1%} on {summary['rows']:,} rows (95% interval {low:.1%} to {high:.1%})",
        f"Accuracy of the returned label {summary['label_accuracy']:.1%}",
        f"Abstentions {summary['abstention_rate']:.1%}{selective}",
        f"Macro F1 {summary['macro_f1']:.3f}, calibration error {summary['ece']:.3f}",
        f"Fallbacks {summary['fallback_share']:.1%}, reruns at full precision {summary['rerun_share']:.1%}",
    ]
    if summary["out_of_scope_recall"] is not None:
        lines.append(f"Out-of-scope rows detected {summary['out_of_scope_recall']:.1%}")
    lines += map(format_guarantee_outcome, summary["promises"])
    if other := summary.get("comparison"):
        difference = f"{100 * other['difference']:+.1f} points, paired p = {other['p_value']:.3g}"
        lines.append(f"Against the other checkpoint's {other['accuracy']:.1%}: {difference}")
    return lines


def format_guarantee_outcome(outcome: dict[str, Any]) -> str:
    name = format_guarantee_name(outcome["question"], outcome["label"], outcome["kind"], outcome["target"])
    observed = "no row tests it" if outcome["observed"] is None else f"observed {outcome['observed']:.3f}"
    coverage = "" if outcome["coverage"] is None else f", coverage {outcome['coverage']:.1%}"
    status = ("met" if outcome["met"] else "NOT MET") + ("" if outcome["certified"] else ", not certified")
    return f"{name}: {status} ({observed}{coverage})"
