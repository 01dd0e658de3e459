"""Files, Hub data sets and Python objects as a stream of records. The meaning of fields is left to `columns`."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

from finetune.data.delimited import parse_delimited, parse_plain_lines
from finetune.data.field_names import normalize_field_name
from finetune.data.json_files import ParsedItem, parse_json_document, parse_json_lines
from finetune.data.tables import is_table_object, parse_hub_dataset, parse_parquet, parse_table_object, parse_workbook
from finetune.errors import InputError, suggest_match
from finetune.utils.files import read_lines

_HUB_ID = re.compile(r"(?P<name>[\w-]+/[\w.-]+)(:(?P<config>[\w.-]+)(?=:))?(:(?P<split>[\w.\[\]%:-]+))?")
_FILE_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".gz", ".yml", ".yaml"}
_WORKSHEET_PATH = re.compile(r"(.+\.xlsx):(.+)", re.IGNORECASE)


class TableObject(Protocol):
    """A `pandas.DataFrame` or a `datasets.Dataset`, for annotations that must import neither."""

    @property
    def shape(self) -> tuple[int, ...]: ...


DataSource = str | os.PathLike[str] | list[str] | list[Path] | list[dict[str, Any]] | TableObject
"""A path or Hub id, a list of them, a list of dicts, a DataFrame or a Dataset."""


@dataclass(slots=True)
class Record:
    location: str
    """`FILE:LINE`. In a source without lines, the number counts rows from 1."""
    fields: dict[str, Any] = field(default_factory=dict)
    """By normalized name."""
    error: str = ""
    """Why the record could not be read. Empty for a valid record."""


def build_record(location: str, value: object) -> Record:
    """Return the record for a mapping, or for a string as its `input`. Any other type sets `Record.error`."""
    if isinstance(value, str):
        return Record(location, {"input": value})
    if not isinstance(value, (dict, Mapping)):
        return Record(location, error=f"the row is of type {type(value).__name__}. Write an object with named fields.")
    fields = {normalize_field_name(str(key)): item for key, item in value.items()}
    if len(fields) < len(value):
        return Record(location, error="two keys differ only in case or spacing. Keep one.")
    return Record(location, fields)


def list_sources(source: DataSource) -> list[Any]:
    """Split `source` into the parts that are read separately: path strings, or one Python object.

    Raises:
        InputError: If `source` has an unsupported type, or names a file twice.
    """
    if isinstance(source, str | os.PathLike):
        return [os.fspath(source)]
    if is_table_object(source):
        return [source]
    if not isinstance(source, list | tuple):
        raise InputError(
            "dataset_path must be a path, a list of paths, a list of dicts, a pandas DataFrame or a "
            f"datasets.Dataset, got {type(source).__name__}."
        )
    items: list[Any] = list(source)
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        return [items]
    if len({os.path.realpath(item) for item in items}) < len(items):
        raise InputError("--dataset_path names the same file twice. Pass each file once.")
    return [os.fspath(item) for item in items]


def get_source_name(source: object) -> str:
    """Return the prefix of a source's locations: its path, or the type of a Python object."""
    return source if isinstance(source, str) else type(source).__name__


def get_sample_size(source: object) -> int:
    """Return the number of rows that detection may read ahead. A pipe must be answered row by row."""
    return 1 if get_source_name(source) == "-" else 1000


def get_suffix(path: str) -> str:
    """Return the lower-case extension of `path`, ignoring a final `.gz`."""
    return Path(path.lower().removesuffix(".gz")).suffix


def read_records(
    source: Any,
    header_names: Iterable[str],
    *,
    split: str = "train",
    plain_lines: bool = False,
    txt_is_lines: bool = False,
) -> Iterator[Record]:
    """Stream the records of one source. A file's container is detected from its content.

    Args:
        source: One item of `list_sources`. The path `-` is standard input.
        header_names: Normalized field names that identify a table's header.
        split: The split of a Hub data set whose id names none.
        plain_lines: Read text that has no header as one record per line.
        txt_is_lines: Never read a `.txt` file as a table.

    Raises:
        InputError: If the source as a whole is unreadable. A malformed row sets `Record.error` instead.
    """
    name = get_source_name(source)
    try:
        if isinstance(source, str):
            items = _parse_path(source, set(header_names), split, plain_lines, txt_is_lines)
        elif isinstance(source, list):
            items = ((row_number, row, "") for row_number, row in enumerate(source, 1))
        else:
            items = parse_table_object(source)
        for line_number, value, message in items:
            location = f"{name}:{line_number}"
            yield Record(location, error=message) if message else build_record(location, value)
    except InputError as error:
        if str(error).startswith(f"{name}:"):
            raise
        raise InputError(f"{name}: {error}") from None


def _parse_path(
    source: str, header_names: Collection[str], split: str, plain_lines: bool, txt_is_lines: bool
) -> Iterator[ParsedItem]:
    worksheet = _WORKSHEET_PATH.fullmatch(source)
    if worksheet and os.path.isfile(worksheet[1]):
        return parse_workbook(worksheet[1], worksheet[2], header_names, get_sample_size(source))
    if os.path.isdir(source):
        raise InputError("this is a directory. Name the data file inside it.")
    if source != "-" and not os.path.exists(source):
        return _parse_missing_path(source, split)
    if source != "-" and os.path.isfile(source):
        with open(source, "rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            return parse_parquet(source)
        if magic == b"PK\3\4":
            return parse_workbook(source, "", header_names, get_sample_size(source))
        if magic == b"\xd0\xcf\x11\xe0":
            raise InputError("this is an xls or encrypted workbook. Save it as xlsx or as CSV UTF-8.")
    return _parse_text(source, header_names, plain_lines, txt_is_lines)


def _parse_missing_path(source: str, split: str) -> Iterator[ParsedItem]:
    path = Path(source)
    hub_id = _HUB_ID.fullmatch(source)
    has_parent = os.path.isdir(path.parent)
    if hub_id and path.suffix.lower() not in _FILE_SUFFIXES and not has_parent:
        return parse_hub_dataset(hub_id["name"], hub_id["config"], hub_id["split"] or split)
    sibling_names = os.listdir(path.parent) if has_parent else []
    raise InputError(f"no such file. Check the path.{suggest_match(path.name, sibling_names)}")


def _parse_text(
    path: str, header_names: Collection[str], plain_lines: bool, txt_is_lines: bool
) -> Iterator[ParsedItem]:
    remaining_lines = read_lines(path)
    head: list[str] = []
    for line in remaining_lines:
        head.append(line)
        if line.strip() not in ("", "["):
            break
    start = "".join(head).strip()
    lines = chain(head, remaining_lines)
    suffix = get_suffix(path)
    is_array = re.match(r'\[\s*(\{|\]$|"(?!\s*\]))', start)
    if is_array or start == "{" or (suffix == ".json" and start.startswith("{")):
        return parse_json_document("".join(lines))
    if re.match(r'\{\s*["\'}]', start) or suffix in (".jsonl", ".ndjson"):
        return parse_json_lines(lines)
    if txt_is_lines and suffix == ".txt":
        return parse_plain_lines(lines)
    is_table = suffix in (".csv", ".tsv")
    return parse_delimited(lines, header_names, get_sample_size(path), may_be_text=plain_lines, is_table=is_table)
