"""Tables: separator detection for delimited text, and header detection for text and worksheets."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice, repeat

from finetune.data.field_names import normalize_field_name
from finetune.data.json_files import ParsedItem
from finetune.errors import InputError, format_excerpt

MAX_TITLE_ROWS = 20
MAX_CELL_CHARACTERS = 16_000_000
_SEPARATORS = "\t;|,"  # a tie selects the earlier, which is rarer in prose
_RARE_VALUE_COUNT = 5

Cells = list[str]


def parse_plain_lines(lines: Iterable[str]) -> Iterator[ParsedItem]:
    """Yield each non-blank line as the field `input`."""
    return ((line_number, {"input": line}, "") for line_number, line in enumerate(lines, 1) if line.strip())


def parse_delimited(
    lines: Iterator[str], header_names: Collection[str], sample_size: int, *, may_be_text: bool, is_table: bool
) -> Iterator[ParsedItem]:
    """Yield the cells of each data row by column name. Without a header, the names are "0", "1" and so on.

    Args:
        lines: The file's lines.
        header_names: Normalized names that identify a header row.
        sample_size: Number of lines from which the separator and the header are detected.
        may_be_text: True if one text per line is a valid reading of the file.
        is_table: True if the file's extension denotes a table.

    Raises:
        InputError: If the separator or the header is ambiguous.
    """
    head = list(islice(lines, sample_size))
    if head and re.fullmatch(r'"?sep=."?', head[0].rstrip("\n")):  # Excel's separator declaration
        head[0] = "\n"
    samples = {separator: [cells for _, cells in _split_rows(head, separator) if cells] for separator in _SEPARATORS}
    scores = {separator: _score_separator(sample, header_names) for separator, sample in samples.items()}
    separator = max(scores, key=scores.__getitem__)
    sample = samples[separator]
    header_index = _find_named_header(sample, header_names)
    is_punctuation = all(line.count(separator) == line.count(f"{separator} ") for line in head)
    if may_be_text and header_index is not None and _count_names(sample[header_index], header_names) == 1:
        is_sentence = is_punctuation and len(sample[header_index]) > 1  # such as "Hi, question"
        if is_sentence or (header_index > 0 and not is_table):
            header_index = None
    if header_index is None and ((may_be_text and not is_table) or scores[separator] < 0.5):
        if not (is_table and sample and all(len(cells) == 1 for cells in samples[","])):
            return parse_plain_lines(chain(head, lines))
        separator = ","  # a single column, whose cells may be quoted
        sample = samples[separator]
    elif header_index is None and may_be_text and is_punctuation:
        raise InputError(
            f"there is no header, and {separator!r} may be punctuation or a separator. "
            "Pass --text_column to read columns, or rename the file to .txt to read one text per line."
        )
    return parse_table(_split_rows(chain(head, lines), separator), sample, header_names, separator)


def parse_table(
    rows: Iterable[tuple[int, Cells | None]], sample: list[Cells], header_names: Collection[str], separator: str = ""
) -> Iterator[ParsedItem]:
    """Yield the cells of each data row by column name.

    Args:
        rows: Non-blank rows with their line numbers. None stands for a row with invalid quoting.
        sample: The first valid rows, from which the header is detected.
        header_names: Normalized names that identify a header row.
        separator: Named in error messages.
    """
    width = _find_modal_width(sample)
    header_index = _find_named_header(sample, header_names)
    if header_index is None and sample:
        header_index = _find_unnamed_header(sample, width, header_names)
    header = None if header_index is None else sample[header_index]
    names = [normalize_field_name(title) or str(index) for index, title in enumerate(header or [""] * width)]
    min_width = min(width, len(names))
    skip_count = 0 if header_index is None else header_index + 1
    for line_number, cells in rows:
        if cells is None:
            yield line_number, None, 'a quote is not closed, or is inside a quoted cell. Write quotes in a cell as "".'
        elif skip_count:
            skip_count -= 1
            if not skip_count and len(set(names)) < len(names):
                yield line_number, None, "two columns have the same name. Rename one."
        elif len(cells) < min_width or "".join(cells[len(names) :]).strip():
            fix = f"Put cells that contain {separator!r} in double quotes, and fill in missing ones."
            yield line_number, None, f"the row has {len(cells)} columns where the others have {len(names)}. {fix}"
        elif cells != header:  # concatenated files repeat their header
            yield line_number, dict(zip(names, chain(cells, repeat("")), strict=False)), ""


def _split_rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, Cells | None]]:
    """Yield each non-blank row with its first line number. A row with invalid quoting is None."""
    row_lines: list[str] = []

    def record_lines() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    reader = csv.reader(record_lines(), delimiter=separator, strict=True, skipinitialspace=True)
    line_number = 1
    while True:
        previous_limit = csv.field_size_limit(MAX_CELL_CHARACTERS)  # process-wide, so it is restored after each row
        try:
            rows: list[Cells | None] = [next(reader)]
        except StopIteration:
            return
        except csv.Error:
            rows = [None]
        finally:
            csv.field_size_limit(previous_limit)
        # TSV files are rarely quoted, so there an unbalanced quote is text and must not consume the following rows.
        if separator == "\t" and (rows == [None] or _are_separate_rows(row_lines)):
            rows = [line.rstrip("\n").split("\t") for line in row_lines]
        for offset, cells in enumerate(rows):
            if cells is None or "".join(cells).strip():
                yield line_number + offset, cells
        line_number += len(row_lines)
        row_lines.clear()


def _are_separate_rows(lines: list[str]) -> bool:
    return len(lines) > 1 and len({line.count("\t") for line in lines}) == 1


def _find_modal_width(rows: list[Cells]) -> int:
    width_counts = Counter(map(len, rows))
    return max(width_counts, key=lambda width: (width_counts[width], width), default=0)


def _score_separator(rows: list[Cells], header_names: Collection[str]) -> float:
    """Return the fraction of `rows` that have the modal width, plus 1 if they include a header."""
    width = _find_modal_width(rows)
    has_header = any(len(cells) > 1 and _count_names(cells, header_names) for cells in rows[:MAX_TITLE_ROWS])
    consistency = sum(len(cells) == width for cells in rows) / len(rows) if width > 1 else 0
    return has_header + consistency


def _find_named_header(rows: list[Cells], header_names: Collection[str]) -> int | None:
    """Return the index of the first row that has two of `header_names`, or one and only titles above it."""
    name_counts = [_count_names(cells, header_names) for cells in rows[:MAX_TITLE_ROWS]]
    for index, name_count in enumerate(name_counts):
        if name_count > 1:
            return index
        cells = rows[index]
        follows_titles = all(_count_filled(previous) < _count_filled(cells) for previous in rows[:index])
        may_be_title = len(cells) == 1 and max(name_counts) > 1
        if name_count and follows_titles and not may_be_title and not _has_repeated_value(cells, rows):
            return index
    return None


def _find_unnamed_header(rows: list[Cells], width: int, header_names: Collection[str]) -> int | None:
    """Return the index of the first full row, if its cells are short phrases that no other row repeats."""
    index = next((index for index, cells in enumerate(rows) if _count_filled(cells) > 1), 0)
    cells = rows[index]
    titles = [cell.strip() for cell in cells if cell.strip()]
    are_phrases = _are_short(cells) and all(title[0].isalpha() and title[-1] not in ".?!。" for title in titles)
    if len(cells) != width or not are_phrases or _has_repeated_value(cells, rows):
        return None
    if width == 1:
        is_ambiguous = len(rows) > 1 and " " not in titles[0] and all(" " in row[0].strip() for row in rows[1:])
        if not is_ambiguous or "0" in header_names:
            return None
    elif len(rows) <= 3:
        return None
    elif not _resembles_data(cells, rows[index + 1 :], header_names):
        return index
    raise InputError(
        f"{format_excerpt(', '.join(titles))} may be a header or a data row. If it is a header, pass its names to "
        "--text_column and --label_column. Otherwise add a header above it, such as `text` or `text,label`."
    )


def _resembles_data(cells: Cells, rows: list[Cells], header_names: Collection[str]) -> bool:
    """Return whether a header candidate could equally be a short text with a label that occurs once."""
    words = [word for cell in cells for word in cell.lower().split()]
    if len(words) <= _count_filled(cells) or any(word in header_names for word in words):
        return False
    columns = list(zip(*(row for row in rows if len(row) == len(cells)), strict=True))
    for cell, column in zip(cells, columns, strict=False):
        if not any(value[:1].isalpha() and value[:1].isupper() == cell[:1].isupper() for value in column):
            return False
    return all(min(Counter(column).values()) < _RARE_VALUE_COUNT for column in columns)


def _has_repeated_value(cells: Cells, rows: list[Cells]) -> bool:
    """Return whether another row has one of `cells` in the same column, as labels do and column names do not."""
    return any(
        cell.strip() and cell.strip().lower() == other_cell.strip().lower()
        for row in rows
        if row != cells
        for cell, other_cell in zip(cells, row, strict=False)
    )


def _count_names(cells: Cells, header_names: Collection[str]) -> int:
    if not _are_short(cells):
        return 0
    return sum(normalize_field_name(cell) in header_names for cell in cells if not cell.strip().isdigit())


def _are_short(cells: Cells) -> bool:
    return all(len(cell) <= 40 and len(cell.split()) <= 3 for cell in cells)


def _count_filled(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)
