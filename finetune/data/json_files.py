"""Parsing JSONL and JSON files into values, each with its line number."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from finetune.errors import InputError
from finetune.utils.json_parsing import reject_duplicate_keys

_ARRAY_START = re.compile(r'\s*(\{\s*"(?:data|rows|records|examples|items|train)"\s*:\s*)?\[')
_ITEM_START = re.compile(r"[^\s,]|\Z")
_MAX_INVALID_ITEMS = 100  # each JSONDecodeError counts lines from the start of the text
_DECODER = json.JSONDecoder(object_pairs_hook=reject_duplicate_keys, strict=False)

ParsedItem = tuple[int, Any, str]
"""A line number, the value that starts there, and an error message that is empty if parsing succeeded."""


def parse_json_lines(lines: Iterable[str]) -> Iterator[ParsedItem]:
    """Yield an item for each non-blank line."""
    for line_number, line in enumerate(lines, 1):
        text = line.strip().strip("\ufeff")
        if not text:
            continue
        try:
            yield line_number, _DECODER.decode(text.removesuffix(",")), ""
        except (ValueError, RecursionError) as error:
            yield line_number, None, _format_json_error(error)


def parse_json_document(text: str) -> Iterator[ParsedItem]:
    """Yield the items of an array, of an array wrapped as `{"data": [...]}`, or of concatenated objects."""
    array_start = _ARRAY_START.match(text)
    offset = array_start.end() if array_start else 0
    counted_offset = 0
    line_number = 1
    invalid_count = 0
    while invalid_count < _MAX_INVALID_ITEMS:
        offset = next(_ITEM_START.finditer(text, offset)).start()
        line_number += text.count("\n", counted_offset, offset)
        counted_offset = offset
        if array_start and text.startswith("]", offset):
            expected_end = "}" if array_start[1] else ""
            if text[offset + 1 :].strip() != expected_end:
                yield line_number, None, "more content follows the array. Keep one array of rows in the file."
            return
        if offset == len(text) and not array_start:
            return
        try:
            value, offset = _DECODER.raw_decode(text, offset)
        except (ValueError, RecursionError) as error:
            yield getattr(error, "lineno", line_number), None, _format_json_error(error)
            if array_start or text.startswith("{\n", offset):
                return  # the start of the next item is unknown
            offset = text.find("\n", offset) + 1 or len(text)
            invalid_count += 1
        else:
            yield line_number, value, ""


def _format_json_error(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep or too large"
    return f'this is not valid JSON ({cause}). Write each row on a line of its own, as {{"name": "value"}}.'
