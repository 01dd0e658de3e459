"""Mapping the options of a request's question to the labels of a trained question."""

from collections import Counter
from functools import cached_property
from typing import Any, NamedTuple

from finetune.errors import InputError
from finetune.schema.labels import normalize_label
from finetune.schema.protocol import Question
from finetune.server.system_one.request import Choice, RequestQuestion, Score
from finetune.text.instructions import normalize_instruction
from finetune.utils.sanitize import convert_to_text

YES_NO_PAIRS = (("[YES]", "[NO]"), ("[TRUE]", "[FALSE]"), ("[1]", "[0]"))


class OptionMapping(NamedTuple):
    labels: dict[str, str]
    """By option key. An option that names no label of the question has a value that is not one of its labels."""
    is_explicit: bool
    """False if a convention supplied the labels: yes and no for a noul, or the level numbers for a score."""


class OptionMapper:
    """Finds the labels of one trained question by name or by description."""

    def __init__(self, question: Question) -> None:
        self.question = question

    @cached_property
    def _labels_by_description(self) -> dict[str, str]:
        descriptions = {
            label: normalize_instruction(rule.description) for label, rule in self.question.decisions.items()
        }
        counts = Counter(descriptions.values())
        return {text: label for label, text in descriptions.items() if text and counts[text] == 1}

    def map_options(self, requested: RequestQuestion) -> OptionMapping:
        """Return the label that each option of `requested` stands for."""
        if isinstance(requested, Choice):
            return OptionMapping({option: _parse_label(option) for option in requested.criteria}, is_explicit=True)
        if isinstance(requested, Score):
            return self._map_levels(requested.criteria)
        criteria = requested.criteria or {}
        named_pair = self._find_label(criteria.get("true")), self._find_label(criteria.get("false"))
        known_pairs = (pair for pair in (named_pair, *YES_NO_PAIRS) if set(pair) <= self.question.decisions.keys())
        yes_label, no_label = next(known_pairs, YES_NO_PAIRS[0])
        return OptionMapping({"true": yes_label, "false": no_label}, is_explicit=(yes_label, no_label) == named_pair)

    def find_list_option(self, option: str) -> str | None:
        """Return the label that `LABEL` or `LABEL: description` names, if any. A label may contain `: ` itself."""
        parts = option.split(": ", maxsplit=8)
        candidates = (_parse_label(": ".join(parts[:end])) for end in range(len(parts), 0, -1))
        return next((label for label in candidates if label in self.question.decisions), None)

    def _map_levels(self, levels: list[Any]) -> OptionMapping:
        known_labels = self.question.decisions
        named = {str(index): self._find_label(level) for index, level in enumerate(levels)}
        numbered = {index: f"[{index}]" for index in named}
        is_all_named = all(label in known_labels for label in named.values())
        contradicts_numbers = any(label in known_labels and label != numbered[index] for index, label in named.items())
        if is_all_named or contradicts_numbers or f"[{len(levels)}]" in known_labels:
            return OptionMapping(named, is_explicit=True)
        return OptionMapping(numbered, is_explicit=False)

    def _find_label(self, option: Any) -> str:
        label = _parse_label(option)
        if label in self.question.decisions:
            return label
        description = convert_to_text(option.get("description") if isinstance(option, dict) else option)
        return self._labels_by_description.get(normalize_instruction(description), label)


def _parse_label(option: Any) -> str:
    """Return the normalized label that `option` spells, or an empty string if it is not a valid label."""
    name = option.get("label", option.get("name")) if isinstance(option, dict) else option
    try:
        return normalize_label(convert_to_text(name))
    except InputError:
        return ""
