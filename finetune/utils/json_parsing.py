"""Strict JSON parsing, which rejects input that parsers interpret differently."""

import json
import math
from collections import Counter
from typing import Any

from finetune.errors import InputError, format_excerpt

MAX_NESTING = 64


def parse_json(text: str | bytes) -> Any:
    """Parse `text`, which is UTF-8 if it is bytes.

    Raises:
        InputError: For invalid JSON, a duplicate key, a non-finite number or nesting beyond `MAX_NESTING`.
    """
    try:
        value = DECODER.decode(text if isinstance(text, str) else text.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise convert_json_error(error) from None
    check_nesting(value)
    return value


def convert_json_error(error: Exception) -> InputError:
    """Return the `InputError` for an exception raised by `DECODER`."""
    if isinstance(error, InputError):
        return error
    if isinstance(error, RecursionError):
        return InputError(_NESTING_MESSAGE)
    return InputError(f"this is not valid JSON ({error}).")


def check_nesting(value: Any) -> None:
    """Raise `InputError` if `value` has more than `MAX_NESTING` levels of containers."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = (item for item in level if isinstance(item, dict | list | tuple))
        nested = [item.values() if isinstance(item, dict) else item for item in containers]
        if not nested:
            return
        level = [item for items in nested for item in items]
    raise InputError(_NESTING_MESSAGE)


def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. Parsers disagree on which duplicate wins, so the validated value might not run."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the key {format_excerpt(key)} is given twice. Keep one.")
    return fields


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise InputError(f"{format_excerpt(text)} is not a finite number. Replace it with a finite one.")
    return number


_NESTING_MESSAGE = f"the JSON has more than {MAX_NESTING} levels of nesting. Flatten it."
DECODER = json.JSONDecoder(
    object_pairs_hook=reject_duplicate_keys,
    parse_constant=_parse_finite_float,
    parse_float=_parse_finite_float,
    strict=False,
)
