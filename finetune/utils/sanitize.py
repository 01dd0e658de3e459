"""Text normalization shared by training and inference."""

import json
import math
import re
import unicodedata
from typing import Any

_INVISIBLE = dict.fromkeys("\u200b\u2060\ufeff", "")
# NFKC would do this too, but it also turns 10⁹ into 109.
_FULL_WIDTH = {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F) if not chr(code).isalnum()}
REPLACEMENTS = _INVISIBLE | _FULL_WIDTH | {"\u3000": " "}

# Truncated UTF-16 text can hold a lone surrogate, which tokenizers reject.
_NORMALIZE = str.maketrans(_INVISIBLE | dict.fromkeys(map(chr, range(0xD800, 0xE000)), "\ufffd"))
_SANITIZE = str.maketrans(REPLACEMENTS)
_LONG_MARK_RUN = re.compile(r"([^\w\x00-\x7f]{256})")  # NFC is quadratic in a run of combining marks
_LINE_BREAK = re.compile(r"\r\n?")


def normalize_text(text: str) -> str:
    """Return `text` in NFC with LF line breaks, without zero-width spaces, byte-order marks or outer whitespace.

    Zero-width joiners are kept, because they change the meaning of emoji and Persian text.
    """
    if not text.isascii():
        parts = _LONG_MARK_RUN.split(text.translate(_NORMALIZE))
        text = "".join(unicodedata.normalize("NFC", part) for part in parts)
    if "\r" in text:
        text = _LINE_BREAK.sub("\n", text)
    return text.strip()


def sanitize_text(text: str) -> str:
    """Apply `normalize_text` to a prompt, and convert its full-width punctuation to ASCII."""
    return normalize_text(text if text.isascii() else text.translate(_SANITIZE))


def convert_to_text(value: Any) -> str:
    """Return a field's value as normalized text: JSON for a list, array or dict, and "" for None or NaN."""
    if isinstance(value, str):
        return normalize_text(value)
    if getattr(value, "ndim", 0):  # str() would abbreviate a NumPy array
        value = value.tolist()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict):
        return normalize_text(json.dumps(value, ensure_ascii=False, default=str))
    return normalize_text(str(value))
