"""Sparse features of a JSON object: its values, the sizes of its numbers, and relations between its fields."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import Any

_MAX_VALUE_CHARACTERS = 80
_MAX_COMPARED_NUMBERS = 64
_MAX_EQUAL_FIELDS = 8
_SIZE_WEIGHT = 0.5  # one number sets several size terms
_POSITIVE_EDGES = [0.1, 0.5, *(step * 10.0**power for power in range(10) for step in (1, 2, 3, 5))]
_LONG_NUMBER = re.compile(r"\d{3}")


def _iterate_leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key in sorted(value):
            yield from _iterate_leaves(value[key], f"{path}.{key}")
    elif isinstance(value, list):
        yield f"{path}#", len(value)
        for item in value:
            yield from _iterate_leaves(item, f"{path}[]")
    else:
        yield path, value


def extract_field_terms(state: dict[str, Any]) -> dict[str, float]:
    """Return feature values by term. No term holds an exact number, which could be a secret."""
    terms: dict[str, float] = {}
    totals: defaultdict[str, float] = defaultdict(float)
    paths_by_value: defaultdict[Any, dict[str, None]] = defaultdict(dict)
    for path, value in _iterate_leaves(state, ""):
        if type(value) in (int, float):
            totals[path] += max(-1e300, min(value, 1e300))
        elif len(text := str(value)) <= _MAX_VALUE_CHARACTERS and not _LONG_NUMBER.search(text):
            terms[f"{path}={text.casefold()}"] = 1.0
        if value not in (None, "", 0, 1, 2, 3):  # small counts and booleans are equal by chance
            paths_by_value[value][path] = None
    for path, total in totals.items():
        sign = "-" if total < 0 else "+"
        terms |= {f"{path}{sign}{edge:g}": _SIZE_WEIGHT for edge in _POSITIVE_EDGES if abs(total) >= edge}
    for paths in paths_by_value.values():
        terms |= {f"{left}=={right}": 1.0 for left, right in combinations(list(paths)[:_MAX_EQUAL_FIELDS], 2)}
    return terms | _compare_numbers(totals)


def _compare_numbers(totals: dict[str, float]) -> dict[str, float]:
    """Order the numbers whose names share a word, such as `ordered_quantity` and `received_quantity`."""
    words = {path: set(re.findall(r"[^\W\d_]+", path.rpartition(".")[2])) for path in totals}
    return {
        f"{left}{'<' if totals[left] < totals[right] else '>'}{right}": 1.0
        for left, right in combinations(list(totals)[:_MAX_COMPARED_NUMBERS], 2)
        if totals[left] != totals[right] and words[left] & words[right]
    }
