"""Converting a decision's answers to System One answers.

Those have only probabilities, so a guarantee's override and an abstention are expressed by adjusting them.
"""

import math
from typing import Any, NamedTuple

from finetune.schema.decision import Answer
from finetune.server.errors import ApiError
from finetune.server.system_one.matching import QuestionMatch
from finetune.server.system_one.request import Choice, Noul

_MIN_PROBABILITY = 1e-300  # keeps the sum over a subset of the labels above 0
_OVERRIDE_LEAD = 0.01


class _Outcome(NamedTuple):
    probabilities: dict[str, float]
    """The model's own, by option key."""
    selected_option: str | None
    """None if the label to act on is not among the options."""
    is_overridden: bool


def build_answer(name: str, match: QuestionMatch, answer: Answer) -> dict[str, Any]:
    """Return the JSON answer to one question of a request.

    Args:
        name: The request's name for the question.
        match: The question, with its options mapped to labels.
        answer: The checkpoint's answer to the matched question.

    Raises:
        ApiError: 422, if a guarantee requires a label that is not among the options.
    """
    requested = match.requested
    read_outcome = _read_label_outcome if match.trained.is_multilabel else _read_choice_outcome
    outcome = read_outcome(match, answer)
    probabilities = outcome.probabilities
    option = max(probabilities, key=probabilities.__getitem__)
    fields: dict[str, Any] = {"type": requested.type}
    if answer.abstained:
        fields |= {"x_abstained": True, "x_probabilities": outcome.probabilities}
        probabilities = dict.fromkeys(probabilities, 1 / len(probabilities))
        option = outcome.selected_option or option
    if outcome.is_overridden:
        if outcome.selected_option is None:
            message = f"A guarantee requires {answer.label} for this input, but it is not among the options. Add it."
            raise ApiError(422, message, "questions", name)
        fields |= {"x_overridden": True, "x_probabilities": outcome.probabilities}
        option = outcome.selected_option
        probabilities = _shift_probability(probabilities, option, shift_all=not isinstance(requested, Choice))
    is_uniform = answer.abstained and not outcome.is_overridden
    if isinstance(requested, Noul):
        # Clients read exactly 0.5 as yes, which would contradict an abstention whose fallback is no.
        falls_back_to_no = is_uniform and outcome.selected_option == "false"
        return fields | {"noul": math.nextafter(0.5, 0) if falls_back_to_no else probabilities["true"]}
    if isinstance(requested, Choice):
        fields["choice"] = option
        confidence = _compute_choice_confidence(probabilities[option], len(probabilities))
    else:
        levels = list(probabilities.values())
        expected_level = sum(level * probability for level, probability in enumerate(levels))
        fields["score"] = min(len(levels) - 1, expected_level)
        fields["legend"] = dict(zip(probabilities, requested.criteria, strict=True))
        confidence = _compute_score_confidence(levels, int(option))
    return fields | {"confidence": 0.0 if is_uniform else confidence, "probabilities": probabilities}


def _read_choice_outcome(match: QuestionMatch, answer: Answer) -> _Outcome:
    weights = {option: answer.probabilities[label] + _MIN_PROBABILITY for option, label in match.labels.items()}
    total_weight = sum(weights.values())
    probabilities = {option: weight / total_weight for option, weight in weights.items()}
    options_by_label = {label: option for option, label in match.labels.items()}
    label = answer.label or ""
    is_overridden = _has_miss_rate(match, label) if answer.abstained else label != answer.predicted
    return _Outcome(probabilities, options_by_label.get(label), is_overridden)


def _read_label_outcome(match: QuestionMatch, answer: Answer) -> _Outcome:
    """One label of a `multilabel` question, as a yes/no question."""
    label = match.labels["true"]
    probability = answer.probabilities[label]
    is_selected = answer.matches(label)
    if answer.abstained:
        is_overridden = is_selected and _has_miss_rate(match, label)
    else:
        is_overridden = is_selected != (probability > 0.5)
    return _Outcome({"true": probability, "false": 1 - probability}, "true" if is_selected else "false", is_overridden)


def _has_miss_rate(match: QuestionMatch, label: str) -> bool:
    rule = match.trained.decisions.get(label)
    return rule is not None and rule.max_miss_rate is not None


def _shift_probability(probabilities: dict[str, float], option: str, shift_all: bool) -> dict[str, float]:
    """Make `option` the most probable. A client may threshold a score or noul anywhere, so those use `shift_all`."""
    deficit = max(probabilities.values()) - probabilities[option] + _OVERRIDE_LEAD
    fraction = 1.0 if shift_all else deficit / (1 + deficit)
    shifted = {key: (1 - fraction) * probability for key, probability in probabilities.items()}
    shifted[option] += fraction
    return shifted


def _compute_choice_confidence(probability: float, option_count: int) -> float:
    """The contract's definition: 0 for a uniform distribution and 1 for certainty."""
    chance = 1 / option_count
    return min(1, max(0, (probability - chance) / (1 - chance)))


def _compute_score_confidence(probabilities: list[float], mode: int) -> float:
    """The contract's definition: 1 minus the mean distance from the mode, relative to a uniform distribution's."""
    level_count = len(probabilities)
    deviation = sum(probability * abs(level - mode) for level, probability in enumerate(probabilities))
    uniform_deviation = sum(abs(level - (level_count - 1) / 2) for level in range(level_count)) / level_count
    return max(0, 1 - deviation / uniform_deviation)
