"""Targets: labels, lists and distributions as probabilities by label, and the question type that they imply."""

import ast
import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from finetune.errors import InputError, format_excerpt
from finetune.schema.labels import normalize_label
from finetune.schema.protocol import BOOLEAN_LABELS, Question
from finetune.utils.sanitize import convert_to_text

RawTargets = dict[str | None, Any]
"""Unvalidated targets by question name. None is the key of a target that names no question."""

FALSE, TRUE = BOOLEAN_LABELS
SUM_TOLERANCE = 0.025
"""Maximum deviation from 1 of a distribution's sum, which allows for probabilities rounded to two decimals."""

_MAX_LITERAL_CHARACTERS = 100_000
_LITERAL_START = re.compile(r"""\s*(\[\s*(["'\[{\]]|-?\d+\s*,)|\{\s*["'}])""")
_BOOLEANS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}
_MISSING_VALUES = {"nan", "null", "#n/a", "<na>"}
_LIST_SEPARATOR = re.compile(r"[,;|#\n]|(?<=\])\s*(?=\[)")
_INDICATOR_LABELS = ("[0]", "[1]", FALSE, TRUE)  # repeated in a multi-hot vector, which is not a list of names
_INTEGER_LABEL = re.compile(r"\[-?[0-9]{1,9}\]")


def parse_cell(value: Any) -> Any:
    """Return a list or dict for a collection, or for its JSON or Python literal. Other values are unchanged."""
    if isinstance(value, str):
        if _LITERAL_START.match(value) and len(value) <= _MAX_LITERAL_CHARACTERS:
            for parse in (json.loads, ast.literal_eval):
                with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                    return parse_cell(parse(value.strip()))
        return value
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return value.tolist() if hasattr(value, "tolist") else value


def parse_boolean(name: str, value: Any, default: bool) -> bool:
    """Return the boolean in the field `name`, or `default` if `value` is empty."""
    text = convert_to_text(value).lower()
    if text and text not in _BOOLEANS:
        raise InputError(f"{name} must be true or false, got {format_excerpt(text)}.")
    return _BOOLEANS.get(text, default)


def is_missing(text: str, declared_labels: Collection[str] = ()) -> bool:
    """Return whether `text` is empty, or is a placeholder such as NaN that no protocol declares as a label."""
    return not text or (text.lower() in _MISSING_VALUES and normalize_label(text) not in declared_labels)


def is_distribution(probabilities: Mapping[str, Any]) -> bool:
    """Return whether the values are numbers that sum to 1. None counts as 0."""
    values = [parse_probability(value) for value in probabilities.values() if value is not None]
    return None not in values and abs(sum(filter(None, values)) - 1) <= SUM_TOLERANCE


def parse_target(value: Any, question: Question | None) -> dict[str, float]:
    """Return probabilities by normalized label, including any zeros that `value` lists.

    Args:
        value: A label as text, a list of labels, or a mapping from labels to probabilities.
        question: The declared question, whose type permits further spellings.

    Raises:
        InputError: If a label is invalid or repeated, or a probability is outside [0, 1].
    """
    if isinstance(value, str):
        if question is None or question.type in ("choice", "score"):
            return {normalize_label(value): 1.0}
        if question.type == "boolean":
            return _parse_boolean_target(value)
        is_one_label = len(value) <= 200 and value.isprintable() and normalize_label(value) in question.decisions
        value = [value] if is_one_label else [part for part in _LIST_SEPARATOR.split(value) if part.strip()]
    pairs = value.items() if isinstance(value, dict) else [(name, 1.0) for name in value]
    target = {}
    for name, raw_probability in pairs:
        if isinstance(name, list | dict):
            raise InputError(f"a list of labels must hold names, got {format_excerpt(convert_to_text(name))}.")
        label = normalize_label(convert_to_text(name))
        if label in target and (isinstance(value, dict) or label in _INDICATOR_LABELS):
            raise InputError(f"the label {label} is listed twice. List the names of the labels that apply, once each.")
        if raw_probability is None:  # Arrow gives every row the keys of all rows
            continue
        probability = parse_probability(raw_probability)
        if probability is None:
            raise InputError(f"the probability of {label} must be a number from 0 to 1, got {raw_probability!r:.60}.")
        target[label] = probability
    return target


def normalize_target(target: dict[str, float], question_type: str) -> dict[str, float]:
    """Drop zeros and, unless `question_type` is multilabel, rescale the probabilities to sum to 1.

    Raises:
        InputError: If the sum is further than `SUM_TOLERANCE` from 1.
    """
    total = 1.0 if question_type == "multilabel" else sum(target.values())
    if abs(total - 1) > SUM_TOLERANCE:
        raise InputError(
            f"a {question_type} question takes one label or probabilities that sum to 1, got a sum of {total:g}. "
            "If any number of labels can apply, declare `type: multilabel` in a protocol."
        )
    return {label: probability / total for label, probability in target.items() if probability}


def infer_question_type(targets: Sequence[dict[str, float]], has_lists: bool, is_named: bool) -> str:
    """Return the type that a question's parsed `targets` imply. Only a named question is a boolean or a score."""
    unnormalized = [target for target in targets if abs(sum(target.values()) - 1) > SUM_TOLERANCE]
    are_indicators = all(value in (0, 1) for target in unnormalized for value in target.values())
    if has_lists or (unnormalized and are_indicators) or len(unnormalized) > len(targets) / 4:
        return "multilabel"
    if not is_named:
        return "choice"
    labels = {label for target in targets for label in target}
    if labels <= {FALSE, TRUE}:
        return "boolean"
    if len(labels) > 2 and all(_INTEGER_LABEL.fullmatch(label) for label in labels):
        levels = sorted(int(label[1:-1]) for label in labels)
        if len(levels) <= 11 and levels == list(range(levels[0], levels[-1] + 1)):  # more are likely class ids
            return "score"
    return "choice"


def find_joined_labels(labels: Collection[str]) -> dict[str, str]:
    """Return the separator of each of `labels` that joins several labels, such as `[BILLING#SHIPPING]`.

    `[FOOD#PRICE]` is one class as long as neither part occurs alone or in another position.
    """
    joined = {label: "][" for label in labels if re.search(r"\][,_]*\[", label)}
    for separator in "#|;,+/&":
        parts_by_label = {
            label: [f"[{part.strip('_')}]" for part in label[1:-1].split(separator)]
            for label in labels
            if separator in label
        }
        first_parts = {parts[0] for parts in parts_by_label.values()}
        for label, parts in parts_by_label.items():
            standalone_count = sum(part in labels for part in parts)
            if separator in "+/&":  # common inside names
                is_joined = standalone_count == len(parts)
            else:
                is_joined = standalone_count > 0 or any(part in first_parts and part != parts[0] for part in parts)
            if is_joined and "[]" not in parts:
                joined[label] = separator
    return joined


def _parse_boolean_target(text: str) -> dict[str, float]:
    if text.lower() in _BOOLEANS:
        return {TRUE if _BOOLEANS[text.lower()] else FALSE: 1.0}
    probability = parse_probability(text)
    if probability is not None:
        return {FALSE: 1 - probability, TRUE: probability}
    return {normalize_label(text): 1.0}


def parse_probability(value: Any) -> float | None:
    """Return `value` as a float if it is a number from 0 to 1 or the text of one, else None."""
    try:
        probability = float(value)
    except ValueError, TypeError, OverflowError:
        return None
    return probability if 0 <= probability <= 1 else None


def get_top_label(target: Mapping[str, float]) -> str:
    """Return the most probable label. A tie selects the first in sorted order, whatever the order of the keys."""
    return next(iter(target)) if len(target) == 1 else max(sorted(target), key=target.__getitem__)
