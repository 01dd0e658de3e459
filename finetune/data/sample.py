"""Statistics of a sample of records, from which the roles of fields are detected."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from finetune.data.answers import strip_reasoning
from finetune.data.targets import is_distribution, parse_cell, parse_probability
from finetune.utils.sanitize import convert_to_text

_MIN_REPEATED_ROWS = 3
"""Repetitions of a label that are required before a field counts as determined by it."""


class Sample:
    """The fields of some records, and tests on the non-empty values of each field."""

    def __init__(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self._rows = rows
        self._values: dict[str, list[Any]] = {}
        self._texts: dict[str, list[str]] = {}
        for row in rows:
            for key, value in row.items():
                if not _is_empty(value):
                    self._values.setdefault(key, []).append(value)

    def add_missing_fields(self, row: Mapping[str, Any]) -> None:
        """Add the values of `row` for the fields that no sampled record fills."""
        for key, value in row.items():
            if key not in self._values and not _is_empty(value):
                self._values[key] = [value]
                self._texts.pop(key, None)

    def get_values(self, key: str) -> list[Any]:
        return self._values.get(key, [])

    def get_texts(self, key: str) -> list[str]:
        if key not in self._texts:
            self._texts[key] = [text for text in map(convert_to_text, self.get_values(key)) if text]
        return self._texts[key]

    def holds_lists(self, key: str) -> bool:
        return any(isinstance(value, list) for value in self.get_values(key))

    def holds_named_targets(self, key: str) -> bool:
        """Return whether `key` holds targets by question name, and not probabilities by label."""
        mappings = [value for value in map(parse_cell, self.get_values(key)) if isinstance(value, Mapping)]
        items = [item for mapping in mappings for item in mapping.values() if item is not None]
        if key != "labels":
            non_numeric = [
                item for item in items if not isinstance(item, int | float) and parse_probability(item) is None
            ]
            return len(non_numeric) > len(mappings) / 4
        are_distributions = any(isinstance(item, float) for item in items) and all(map(is_distribution, mappings))
        return bool(mappings) and not are_distributions

    def holds_labels(self, key: str) -> bool:
        """Return whether `key` has a few short values that repeat."""
        texts = self.get_texts(key)
        distinct = {text.lower() for text in texts}
        are_short = all(len(text) <= 80 and len(text.split()) <= 5 for text in distinct)
        max_distinct = max(len(texts) * 0.7, min(len(texts) - 1, 3))
        return are_short and 2 <= len(distinct) <= max_distinct

    def holds_outputs(self, key: str) -> bool:
        """Return whether `key` holds labels, or text that starts with a bracketed label or with reasoning."""
        return self.holds_labels(key) or any(text.startswith(("[", "<think>")) for text in self.get_texts(key))

    def holds_prose(self, key: str) -> bool:
        """Return whether `key` holds strings of several words, as opposed to labels, identifiers or dates."""
        texts = [value.strip() for value in self.get_values(key) if isinstance(value, str) and value.strip()]
        if not texts or self.holds_labels(key):
            return False
        return fmean(" " in text or not text.isascii() for text in texts) > 0.5 and _are_mostly_letters(texts)

    def holds_sentences(self, key: str) -> bool:
        """Return whether `key` holds text, nested or not, that is longer than a name or a category."""
        texts = self.get_texts(key)
        if not texts or self.holds_labels(key):
            return False
        return fmean(map(_estimate_word_count, texts)) >= 3 and _are_mostly_letters(texts)

    def is_constant(self, key: str) -> bool:
        texts = self.get_texts(key)
        return len(texts) == len(self._rows) > 1 and len(set(texts)) == 1

    def repeats_label(self, key: str, label_key: str) -> bool:
        """Return whether the first line of `key` is the value of `label_key` in most rows."""
        pairs = [(text, label) for text, label in self._zip_texts([key, label_key]) if text]
        match_count = sum(strip_reasoning(text).partition("\n")[0].lower() == label.lower() for text, label in pairs)
        return match_count > len(pairs) / 2

    def is_function_of(self, key: str, label_key: str) -> bool:
        """Return whether `key` varies, but never between rows that have the same `label_key`."""
        pairs = [(text, label.lower()) for text, label in self._zip_texts([key, label_key]) if text and label]
        label_count = len({label for _, label in pairs})
        varies = len({text for text, _ in pairs}) > 1
        return varies and len(set(pairs)) == label_count <= len(pairs) - _MIN_REPEATED_ROWS

    def resolves_conflicts(self, key: str, input_keys: Sequence[str], label_key: str) -> bool:
        """Return whether equal inputs often have different labels, and adding `key` to the input separates them."""
        conflict_count = self._count_conflicts(input_keys, label_key)
        if conflict_count < max(_MIN_REPEATED_ROWS, len(self._rows) / 20) or self.is_function_of(key, label_key):
            return False
        return self._count_conflicts([*input_keys, key], label_key) == 0

    def _count_conflicts(self, input_keys: Sequence[str], label_key: str) -> int:
        return len(set(self._zip_texts([*input_keys, label_key]))) - len(set(self._zip_texts(input_keys)))

    def _zip_texts(self, keys: Sequence[str]) -> list[tuple[str, ...]]:
        return [tuple(convert_to_text(row.get(key)) for key in keys) for row in self._rows]


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _are_mostly_letters(texts: Sequence[str]) -> bool:
    prefixes = [text[:200] for text in texts]
    return fmean(sum(map(str.isalpha, prefix)) / len(prefix) for prefix in prefixes) > 0.4


def _estimate_word_count(text: str) -> float:
    prefix = text[:200]
    unspaced_count = sum(character >= "\u0e00" for character in prefix)  # Thai and CJK have no spaces
    return max(len(prefix.split()), unspaced_count / 2)
