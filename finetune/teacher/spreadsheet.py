"""Files of rows for a person to label or review."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from finetune.errors import InputError
from finetune.schema.protocol import DEFAULT_QUESTION, Protocol
from finetune.schema.row import Row

_TEXT_MARKER = "\u2060"  # invisible in a spreadsheet; the data reader removes it, which it would not an apostrophe
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def require_new_file(path: Path) -> None:
    """An existing file may hold a person's labels, so it is never replaced."""
    if path.exists():
        raise InputError(f"{path} already exists. Move it, or pass another --output_file.")


def write_new_file(path: Path, text: str, encoding: str = "utf-8") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding=encoding, errors="backslashreplace", newline="") as file:
        file.write(text)


def get_label_columns(protocol: Protocol) -> dict[str, str]:
    """Return the column name of each question."""
    return {name: "label" if name == DEFAULT_QUESTION else name for name in protocol.questions}


def write_rows_as_csv(
    path: Path, rows: Sequence[Row], cells: Sequence[Mapping[str, str]], columns: Sequence[str], random_sample: bool
) -> None:
    """Write a new CSV file with each row's text, followed by its `cells` under `columns`."""
    has_instructions = any(row.instruction for row in rows)
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_ALL)
    header = [*(["instruction"] if has_instructions else []), "input", *columns, "random_sample", "location"]
    writer.writerow(map(_escape_cell, header))
    for row, row_cells in zip(rows, cells, strict=True):
        texts = [row.instruction, row.input] if has_instructions else [row.input]
        values = [*texts, *(row_cells.get(column, "") for column in columns), str(random_sample).lower(), row.location]
        writer.writerow(map(_escape_cell, values))
    write_new_file(path, buffer.getvalue(), "utf-8-sig")  # Excel needs the byte-order mark to read UTF-8


def _escape_cell(text: str) -> str:
    """Prevent a spreadsheet from evaluating a formula, or from reformatting a number or a date."""
    is_numeric = bool(text) and not any(character.isalpha() for character in text)
    return _TEXT_MARKER + text if is_numeric or text.startswith(_FORMULA_PREFIXES) else text
