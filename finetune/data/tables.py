"""Tables that a library reads: Parquet, xlsx, Hub data sets, `datasets.Dataset` and `pandas.DataFrame`."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import repeat
from typing import Any

from finetune.data.delimited import Cells, parse_table
from finetune.data.json_files import ParsedItem
from finetune.errors import InputError, format_list
from finetune.utils.hub import cap_hub_timeout

_MAX_WORKBOOK_BYTES = 2**31


def is_table_object(value: object) -> bool:
    """Return whether `value` is a DataFrame or a Dataset, without importing either library."""
    return is_instance_of(value, "pandas", "DataFrame") or is_instance_of(value, "datasets", "Dataset")


def is_instance_of(value: object, module_name: str, class_name: str) -> bool:
    """`isinstance` for a class of a module that may not be imported, in which case it has no instances."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def parse_table_object(table: Any) -> Iterator[ParsedItem]:
    """Yield the rows of a DataFrame or a Dataset, numbered from 1, with None for a missing value."""
    if is_instance_of(table, "datasets", "Dataset"):
        rows = (row for batch in table.with_format("arrow").iter(1024) for row in batch.to_pylist())
        return _decode_class_labels(rows, table.features)
    if not table.columns.is_unique:
        raise InputError("two columns have the same name. Rename one.")
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    return ((row_number, _convert_arrays(row), "") for row_number, row in enumerate(rows, 1))


def parse_parquet(path: str) -> Iterator[ParsedItem]:
    """Yield the rows of a Parquet file, numbered from 1."""
    from datasets import Features
    from pyarrow import ArrowException, parquet

    try:
        file = parquet.ParquetFile(path)
        rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
        yield from _decode_class_labels(rows, Features.from_arrow_schema(file.schema_arrow))
    except ArrowException as error:
        raise InputError(f"the Parquet file is corrupt ({error}). Write it again.") from None


def parse_hub_dataset(name: str, config: str | None, split: str) -> Iterator[ParsedItem]:
    """Download one split of a Hub data set and yield its rows, numbered from 1."""
    from datasets import load_dataset

    cap_hub_timeout()
    try:
        dataset = load_dataset(name, config, split=split)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"no such file, and it did not load from the Hub either: {error}") from None
    return parse_table_object(dataset)


def parse_workbook(path: str, sheet_name: str, header_names: Collection[str], sample_size: int) -> Iterator[ParsedItem]:
    """Yield the rows of the worksheet `sheet_name` or, if it is empty, of the only worksheet that has cells."""
    sheets = _load_worksheets(path)
    if not sheet_name and len(sheets) <= 1:
        rows = next(iter(sheets.values()), [])
    elif sheet_name in sheets:
        rows = sheets[sheet_name]
    else:
        raise InputError(f"the worksheets with data are {format_list(list(sheets))}. Select one as {path}:SHEET.")
    width = max((len(cells) for _, cells in rows), default=0)
    for _, cells in rows:
        cells.extend(repeat("", width - len(cells)))
    return parse_table(rows, [cells for _, cells in rows[:sample_size]], header_names)


def _load_worksheets(path: str) -> dict[str, list[tuple[int, Cells]]]:
    from zipfile import BadZipFile, ZipFile
    from zlib import error as ZlibError

    from openpyxl import load_workbook

    try:
        with open(path, "rb") as file:  # given a path, openpyxl would require the extension .xlsx
            if sum(member.file_size for member in ZipFile(file).infolist()) > _MAX_WORKBOOK_BYTES:
                raise ValueError(f"it expands to over {_MAX_WORKBOOK_BYTES:,} bytes")
            workbook = load_workbook(file, read_only=True, data_only=True)
            sheets = {sheet.title: list(_read_worksheet(sheet)) for sheet in workbook.worksheets}
    except (BadZipFile, ZlibError, KeyError, OSError, SyntaxError, ValueError) as error:
        raise InputError(f"this is not a readable xlsx workbook ({error}). Unpack it, or save it as CSV.") from None
    return {title: rows for title, rows in sheets.items() if rows}


def _read_worksheet(sheet: Any) -> Iterator[tuple[int, Cells]]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs store wrong dimensions, which would drop rows
    for row_number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = ["" if value is None else unescape(str(value)) for value in values]
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield row_number, cells


def _convert_arrays(row: dict[Any, Any]) -> dict[Any, Any]:
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()}


def _decode_class_labels(rows: Iterable[dict[str, Any]], features: Mapping[str, Any]) -> Iterator[ParsedItem]:
    """Replace the indices that `ClassLabel` columns store by their names. The index -1 is a missing label."""
    class_names = {}
    for name, feature in features.items():
        element_feature = getattr(feature, "feature", feature)
        if hasattr(element_feature, "names"):
            class_names[name] = dict(enumerate(element_feature.names))
    for row_number, row in enumerate(rows, 1):
        for name, names in class_names.items():
            value = row[name]
            row[name] = [names.get(index) for index in value] if isinstance(value, list) else names.get(value)
        yield row_number, row, ""
