"""Containers, Python objects and requests."""

import gzip
import json
import subprocess
import sys
from itertools import count

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finetune.data.batching import batch_rows
from finetune.data.options import DataConfig
from finetune.data.rows import build_row, parse_requests
from finetune.errors import InputError
from tests.data.helpers import check_data, format_table, read_pairs
from tests.support import write_jsonl

TEXTS = st.text('ab ,;"\n\t|é你', min_size=1).map(lambda text: f"so {text} it")
TARGETS = [
    st.sampled_from(["billing", "late parcel", None]),
    st.sampled_from([1, 2, 3, None]),
    st.sampled_from([True, False, None]),
    st.lists(st.sampled_from(["card", "loan"]), unique=True),
]


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append([json.dumps(cell) if isinstance(cell, list) else cell for cell in row])
    workbook.save(path)
    return path


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.tuples(TEXTS, *TARGETS), max_size=6), st.booleans())
def test_one_table_gives_the_same_examples_from_every_source(tmp_path_factory, extra_rows, has_one_question):
    header = ["text", "team", "level", "urgent", "tags"]
    rows = [("First text", "billing", 1, True, ["card"]), ("Second text", "late parcel", 2, False, []), *extra_rows]
    label_columns = header[1:2] if has_one_question else header[1:]
    records = [dict(zip(header, row, strict=True)) for row in rows]
    frame = pd.DataFrame(records)
    dataset = datasets.Dataset.from_list(records)
    directory = tmp_path_factory.mktemp("sources")
    write_jsonl(directory / "a.jsonl", records)
    write_workbook(directory / "a.xlsx", data=[["Export"], [], header, *rows])
    dataset.to_parquet(directory / "a.parquet")
    frame.to_csv(directory / "a.csv")
    (directory / "a.json").write_text(json.dumps(records, indent=1))
    (directory / "a.csv.gz").write_bytes(gzip.compress(format_table([header, *rows], ";").encode()))
    (directory / "a.jsonl.gz").write_bytes(gzip.compress((directory / "a.jsonl").read_bytes()))

    def read_examples(source):
        data = check_data(source, label=label_columns)
        return [(row.input, row.label, row.targets) for row in data.rows], len(data.errors), data.protocol

    expected = read_examples(records)
    assert [text for text, _, _ in expected[0]] == [row[0] for row in rows if row[1] or not has_one_question]
    for source in [*directory.iterdir(), frame, frame.convert_dtypes(), dataset, dataset.to_pandas()]:
        assert read_examples(source) == expected, source


def test_several_files_each_use_their_own_columns(cli, tmp_path):
    (tmp_path / "a.csv").write_text("sentence,class\nOne,a\n")
    paths = [tmp_path / "a.csv", write_jsonl(tmp_path / "b.jsonl", [{"input": "Two", "output": "[B]"}])]
    assert read_pairs(paths) == [("One", "[A]"), ("Two", "[B]")]
    assert json.loads(cli("check", "--json", "--dataset_path", *paths)[1])["labels"] == {"[A]": 1, "[B]": 1}
    assert "twice" in cli("check", "--dataset_path", paths[0], paths[0])[2]


def test_workbook_with_several_sheets_requires_a_name(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", notes=[["Hello"]], data=[["text", "label"], ["One", 1], ["Two", 2]])
    with pytest.raises(InputError, match="notes, data"):
        check_data(path)
    assert read_pairs(f"{path}:data") == [("One", "[1]"), ("Two", "[2]")]


@pytest.mark.parametrize("content", [gzip.compress(b"text,label\n" * 100)[:-9], b"PK\3\4 and no archive"])
def test_corrupt_archive_is_an_input_error(tmp_path, content):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(InputError, match="data: .*(gzip|xlsx)"):
        check_data(tmp_path / "data")


@pytest.mark.parametrize("source", [{"text": ["a"]}, {"a"}, b"a.csv", 3, datasets.DatasetDict(), np.zeros((2, 2))])
def test_unsupported_source_type_is_an_error(source):
    with pytest.raises(InputError, match=f"got {type(source).__name__}"):
        check_data(source)
    with pytest.raises(InputError):
        parse_requests(source)


def test_parse_requests_accepts_tables_sequences_and_messages(tmp_path):
    texts = ["Where is it", "Cancel it"]
    frame = pd.DataFrame({"id": [1, 2], "text": texts, "label": ["a", None]})
    dataset = datasets.Dataset.from_pandas(frame)
    chats = [[{"role": "user", "content": text}] for text in texts]
    path = write_jsonl(tmp_path / "a.jsonl", dataset.to_list())
    sources = [frame, frame["text"], np.array(texts), dataset, dataset["text"], dataset.to_list(), iter(texts), chats]
    for requests in [*sources, path]:
        assert [(row.instruction, row.input) for row in parse_requests(requests, "Sort.")] == [
            ("Sort.", text) for text in texts
        ]


def test_parse_requests_imports_no_table_library():
    code = "import sys; from finetune.data.rows import parse_requests; parse_requests(('a', {'text': 'b'}));"
    code += "print(*sys.modules.keys() & {'pandas', 'datasets', 'torch', 'openpyxl', 'pyarrow'})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_data_config_requires_data_only_on_request():
    assert DataConfig(pd.DataFrame()).has_data and not DataConfig().has_data
    with pytest.raises(InputError, match="--dataset_path"):
        DataConfig().require_data()


@pytest.mark.parametrize(("max_rows", "max_characters", "expected"), [(1, 100, 1), (3, 100, 3), (9, 7, 2)])
def test_batch_rows_reads_no_row_past_a_full_batch(max_rows, max_characters, expected):
    indices = count()
    batches = batch_rows((build_row(str(index), "ab", "cd") for index in indices), max_rows, max_characters)
    assert len(next(batches)) == next(indices) == expected
