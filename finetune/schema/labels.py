"""The one spelling of a label: upper case, underscores for spaces, in brackets."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from finetune.errors import InputError, format_excerpt, format_list, suggest_match
from finetune.utils.sanitize import sanitize_text

MAX_LABEL_CHARACTERS = 200
MAX_LABELS = 20_000
ABSTAIN = "[ABSTAIN]"
OUT_OF_SCOPE = "[OUT_OF_SCOPE]"
"""Marks an out-of-scope example, unless a protocol declares it as an ordinary label."""
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # in a name, letters and digits too


@lru_cache(maxsize=4096)
def normalize_label(name: str) -> str:
    """`" refer to doctor"` and `"[REFER_TO_DOCTOR] "` both give `"[REFER_TO_DOCTOR]"`."""
    bare = sanitize_text(name).translate(_FULL_WIDTH)
    if bare.startswith("[") and bare.endswith("]"):
        bare = bare[1:-1]
    bare = "_".join(bare.upper().split())
    if not bare:
        raise InputError("the label is empty. Give it a name.")
    if len(bare) > MAX_LABEL_CHARACTERS or not bare.replace("\u200c", "").replace("\u200d", "").isprintable():
        raise InputError(
            f"{format_excerpt(name)} is not a label. Use at most {MAX_LABEL_CHARACTERS} printable characters."
        )
    # Spreadsheets and data frames save the class 1 as 1.0.
    return f"[{bare[:-2] if re.fullmatch(r'-?[0-9]+[.]0', bare) else bare}]"


def find_label(name: str, labels: Sequence[str]) -> str:
    """The label that `name` spells, which must be one of `labels`."""
    label = normalize_label(name)
    if label not in labels:
        raise InputError(format_unknown_label(label, labels))
    return label


def format_unknown_label(label: str, labels: Sequence[str]) -> str:
    return f"label {label} is not one of {format_list(labels)}.{suggest_match(label, labels)}"


def format_label_words(label: str) -> str:
    """`"[CARD_ARRIVAL]"` as the words `"card arrival"`."""
    return label[1:-1].replace("_", " ").lower()


class Label(str):
    """A label that equals its name in any spelling: `Label("[REJECT]") == "reject"`.

    It hashes as its bracketed text, so a dict or set that is searched for one needs bracketed keys.
    """

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        if str.__eq__(self, other) is True:
            return True
        return isinstance(other, str) and str.__eq__(self, _normalize_key(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class Probabilities(dict[str, float]):
    """Probabilities by label, which a name in any spelling indexes."""

    def __missing__(self, name: str) -> float:
        if name not in self:
            raise KeyError(name)
        return self[_normalize_key(name)]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or super().__contains__(_normalize_key(name))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def _normalize_key(name: Any) -> Any:
    try:
        return normalize_label(str(name)) if isinstance(name, str) else name
    except InputError:
        return name
