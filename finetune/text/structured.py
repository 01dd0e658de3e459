"""Inputs that are JSON objects, rendered one way whatever their key order and spacing."""

import json
from typing import Any

from finetune.errors import InputError
from finetune.utils.json_parsing import parse_json
from finetune.utils.sanitize import sanitize_text


def parse_json_object(text: str) -> dict[str, Any] | None:
    """Return the object that `text` spells, or None if it is any other text."""
    if not (text.startswith("{") and text.endswith("}")):
        return None
    try:
        return dict(parse_json(text))
    except InputError:
        return None


def canonicalize_input(text: str) -> str:
    """Return a JSON object with sorted keys, and any other text unchanged."""
    state = parse_json_object(text)
    return text if state is None else sanitize_text(json.dumps(state, ensure_ascii=False, sort_keys=True))


def flatten_input(text: str) -> str:
    """Drop a JSON object's quotes and underscores, each of which is a token of an encoder's short context."""
    state = parse_json_object(text)
    return sanitize_text(_format_value(state)[1:-1]) if state else text


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return "(" + ", ".join(f"{key.replace('_', ' ')}: {_format_value(item)}" for key, item in value.items()) + ")"
    if isinstance(value, list):
        return "(" + "; ".join(map(_format_value, value)) + ")"
    return value if isinstance(value, str) else json.dumps(value)
