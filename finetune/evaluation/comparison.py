"""Comparing two checkpoints on the same rows. Their labels may differ."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from finetune.errors import InputError
from finetune.evaluation.scoring import Evaluation
from finetune.schema.decision import Answer, Decision
from finetune.stats.metrics import compute_paired_p_value


def compare_decisions(evaluation: Evaluation, other_decisions: Sequence[Decision]) -> dict[str, Any]:
    """Compare with another model's decisions on the evaluation's rows. A label that it lacks counts as its error.

    Returns:
        The other model's `accuracy`, the `difference` and its `p_value`, and the answers that are `fixed` and `broken`.
    """
    is_correct = []
    is_other_correct = []
    groups = []
    changes: dict[str, list[dict[str, Any]]] = {"fixed": [], "broken": []}
    for name, part in evaluation.questions.items():
        labels = part.question.labels
        for index, target, predicted in zip(part.row_indices, part.targets, part.predictions.predicted, strict=True):
            expected = _name_labels(target, labels)
            actual = _name_labels(predicted, labels)
            other_answer = _find_answer(other_decisions[index], name, len(evaluation.checkpoint.protocol.questions))
            other = _get_prediction(other_answer)
            is_correct.append(actual == expected)
            is_other_correct.append(other == expected)
            groups.append(evaluation.groups[index])
            if is_correct[-1] != is_other_correct[-1]:
                row = evaluation.rows[index]
                change = {"row": row.location, "question": name, "label": expected, "predicted": actual, "other": other}
                changes["fixed" if is_correct[-1] else "broken"].append(change)
    return {
        "accuracy": float(np.mean(is_other_correct)),
        "difference": float(np.mean(is_correct) - np.mean(is_other_correct)),
        "p_value": compute_paired_p_value(np.array(is_correct), np.array(is_other_correct), np.array(groups)),
    } | changes


def _name_labels(value: Any, labels: list[str]) -> str | list[str]:
    return list(compress(labels, value)) if np.ndim(value) else labels[value]


def _find_answer(decision: Decision, name: str, question_count: int) -> Answer:
    if question_count == len(decision.answers) == 1:
        return next(iter(decision.answers.values()))
    if name not in decision.answers:
        raise InputError(f"--compare_to: that checkpoint has no question {name!r}. Use rows that both can answer.")
    return decision.answers[name]


def _get_prediction(answer: Answer) -> str | list[str]:
    if answer.labels is None:
        return str(answer.predicted)
    return [label for label, probability in answer.probabilities.items() if probability > 0.5]
