"""Reading rows from a data source or from the requests of the Python API."""

import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from finetune.data.columns import Columns, extract_paths
from finetune.data.conversion import RowConverter, build_row
from finetune.data.field_names import HEADER_NAMES, normalize_field_name
from finetune.data.formats import convert_records, read_file_format
from finetune.data.readers import DataSource, Record, build_record, get_sample_size, list_sources, read_records
from finetune.data.tables import is_instance_of, is_table_object
from finetune.data.targets import RawTargets
from finetune.errors import InputError
from finetune.schema.row import Row
from finetune.utils.sanitize import convert_to_text, sanitize_text

Request = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""A text, a mapping with the fields of a data row, or a list of chat messages."""


def read_rows(
    source: DataSource, columns: Columns, *, labelled: bool, split: str = "train", quiet: bool = False
) -> Iterator[Row]:
    """Yield the rows of `source` without validating labels. An unreadable row is yielded with its `error`.

    Args:
        source: A path, a list of paths or a Python object.
        columns: The columns that flags select.
        labelled: If False, the source is streamed, label fields are ignored, and a `.txt` file is one text per line.
        split: The split of a Hub data set whose id names none.
        quiet: Do not log the detected columns.

    Raises:
        InputError: If a source as a whole is unreadable.
    """
    return (row for row, _ in read_examples(source, columns, labelled=labelled, split=split, quiet=quiet))


def read_examples(
    source: DataSource,
    columns: Columns,
    *,
    labelled: bool,
    split: str = "train",
    quiet: bool = False,
    question_names: Sequence[str] = (),
) -> Iterator[tuple[Row, RawTargets]]:
    """`read_rows`, with each row's unvalidated targets. `question_names` select columns of the same name."""
    for part in list_sources(source):
        records = _read_converted_records(part, columns, labelled, split)
        sample_size = get_sample_size(part)
        if labelled:  # a file may be sorted by label, so its first rows are not representative
            records = list(records)
            indices = random.Random(0).sample(range(len(records)), min(sample_size, len(records)))
            sampled_records = [records[index] for index in sorted(indices)]
        else:
            sampled_records = list(islice(records, sample_size))
            records = chain(sampled_records, records)
        converter = RowConverter(sampled_records, columns, labelled, question_names, quiet)
        yield from map(converter.convert_record, records)


def parse_requests(requests: Iterable[Request | Row] | DataSource, instruction: str | None = None) -> list[Row]:
    """Convert the requests of the Python API to rows. Label fields are ignored.

    Args:
        requests: A sequence, iterator, Series or 1-D array of requests; a DataFrame; a Dataset; or a `pathlib.Path`.
        instruction: Used for each request that has none.

    Raises:
        InputError: If `requests` has another type, or a request is invalid.
    """
    rows = []
    default_instruction = sanitize_text(instruction or "")
    for row in _convert_requests(requests):
        if row.error:
            raise InputError(f"{row.location}: {row.error}")
        needs_instruction = default_instruction and not row.instruction
        rows.append(replace(row, instruction=default_instruction) if needs_instruction else row)
    return rows


def _convert_requests(requests: Any) -> Iterator[Row]:
    if not isinstance(requests, list):
        if isinstance(requests, os.PathLike) or is_table_object(requests):
            return read_rows(requests, Columns(), labelled=False, split="test", quiet=True)
        if isinstance(requests, str | Mapping):
            raise InputError("decide_batch takes a list of requests. For a single one, call decide.")
        is_sequence = isinstance(requests, Sequence | Iterator) and not isinstance(requests, bytes | bytearray)
        is_array = is_instance_of(requests, "pandas", "Series") or is_instance_of(requests, "numpy", "ndarray")
        if not is_sequence and not is_array:
            raise InputError(
                f"requests must be a list, a pandas DataFrame or a datasets.Dataset, got {type(requests).__name__}."
            )
    return (_convert_request(f"request {number}", request) for number, request in enumerate(requests, 1))


def _convert_request(location: str, request: Any) -> Row:
    if isinstance(request, str):
        return build_row(location, "", request)
    if isinstance(request, Row):
        return request
    if isinstance(request, list | tuple):
        request = {"messages": list(request)}
    if not isinstance(request, Mapping):
        type_name = type(request).__name__
        return Row(location, error=f"a request must be a string, a dict or a list of messages, got {type_name}.")
    if request.keys() <= {"instruction", "input"}:  # the common case needs no layout
        return build_row(location, convert_to_text(request.get("instruction")), convert_to_text(request.get("input")))
    if request.keys() == {"text"}:
        return build_row(location, "", convert_to_text(request["text"]))
    records = list(convert_records([build_record(location, request)], ()))
    if len(records) != 1:
        return Row(location, error=f"a request must hold one text, got {len(records)}.")
    row, _ = RowConverter(records, Columns(), labelled=False).convert_record(records[0])
    return row


def _read_converted_records(source: Any, columns: Columns, labelled: bool, split: str) -> Iterable[Record]:
    records = read_file_format(source) if isinstance(source, str) else None
    if records is None:
        header_names = [*HEADER_NAMES, *map(normalize_field_name, columns.names)]
        plain_lines = not labelled and not columns.names
        records = read_records(source, header_names, split=split, plain_lines=plain_lines, txt_is_lines=plain_lines)
        records = convert_records(records, [normalize_field_name(name) for name in columns.label_names])
    paths = columns.names
    for record in records:
        if paths:
            extract_paths(record.fields, paths)
        yield record
