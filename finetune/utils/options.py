"""Dataclass fields that are also command-line flags."""

from dataclasses import field
from typing import Any


def declare_option(default: Any, help_text: str, *choices: str) -> Any:
    """Return a dataclass field with the help text and the allowed values of its flag."""
    return field(default=default, metadata={"help": help_text, "choices": choices or None})
