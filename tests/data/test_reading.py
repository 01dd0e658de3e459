import json
import os
import subprocess
import sys

import datasets
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from finetune.data.columns import Columns
from finetune.data.rows import parse_requests, read_rows
from finetune.errors import InputError
from finetune.schema.labels import normalize_label
from finetune.schema.protocol_file import load_protocol
from tests.data.helpers import check_data, format_table, read_pairs
from tests.support import SHARED, reserve_closed_port, write_jsonl

PAIRS = [(f'Is order {n}, the "big" one; late?', "question" if n % 2 else "bug") for n in range(12)]
EXPECTED = [(text, normalize_label(label)) for text, label in PAIRS]


SHAPES = {
    "row": lambda text, label: {"instruction": "Sort.", "input": text, "output": f"[{label}]", "decision_token": label},
    "alpaca": lambda text, label: {"instruction": text, "input": "", "output": label},
    "messages": lambda text, label: {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": text}]},
            {"role": "assistant", "content": [{"type": "text", "text": label}]},
        ]
    },
    "sharegpt": lambda text, label: {
        "conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": label}]
    },
    "completion": lambda text, label: {"prompt": f"{text}\n\n###\n\n", "completion": f" {label}\n"},
    "columns": lambda text, label: {"Text": text, "LABEL": [label]},
    "unknown names": lambda text, label: {"frage": text, "art": label, "quelle": "web"},
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("container", ["jsonl", "array", "wrapped", "pretty", "parquet"])
def test_each_schema_reads_the_same_in_each_container(tmp_path, shape, container):
    rows, path = [SHAPES[shape](*pair) for pair in PAIRS], tmp_path / "data"
    if container == "parquet":
        datasets.Dataset.from_list(rows).to_parquet(path)
    elif container == "jsonl":
        write_jsonl(path, rows)
    else:
        values = {"array": [rows], "wrapped": [{"data": rows}], "pretty": rows}[container]
        path.write_text("\n".join(json.dumps(value, indent=1) for value in values))
    assert read_pairs(path) == EXPECTED


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "leading_rows",
    [
        [],
        [["text", "label"]],
        [[" Text ", " LABEL"]],
        [["Frage", "Art"]],
        [["sep=;"]],
        [["Tickets, March"], [], ["text", "label"]],
        [["Export", ""], ["Frage", "Art"]],
    ],
    ids=["no header", "header", "spaced header", "unknown header", "hint", "title", "title and unknown header"],
)
def test_table_ignores_titles_blank_rows_and_separator_choice(tmp_path, separator, leading_rows):
    path = tmp_path / "data.dat"
    path.write_bytes(format_table([*leading_rows, *PAIRS[:4], [], ["", ""], *PAIRS[4:]], separator).encode("utf-8-sig"))
    assert read_pairs(path) == EXPECTED


@given(
    st.lists(st.text('ab ,;"\n\t|é', min_size=1).map(lambda text: f"so {text} it"), min_size=2, max_size=8),
    st.sampled_from(",;\t|"),
)
def test_table_round_trips_any_cell(tmp_path_factory, texts, separator):
    # In a TSV file, a quoted cell with both a tab and a line break cannot be told from rows with unbalanced quotes.
    assume(separator != "\t" or not any("\t" in text and "\n" in text for text in texts))
    path = tmp_path_factory.getbasetemp() / "property.csv"
    path.write_text(
        format_table([("text", "label"), *((text, "ab"[n % 2]) for n, text in enumerate(texts))], separator), newline=""
    )
    assert [text for text, _ in read_pairs(path)] == texts


@given(st.text('{}[]",:\n\t\\ab1 ', max_size=60))
def test_arbitrary_text_gives_rows_or_errors(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "property.txt"
    path.write_text(text)
    data = check_data(path)
    assert data.errors or len(data.rows) == data.total > 0


def test_tsv_keeps_unbalanced_quotes_as_text(tmp_path):
    path = tmp_path / "data.tsv"
    path.write_text('text\tlabel\n"so he said\ta\nplain\tb\nabout 5"\ta\n"well" then\tb\n')
    assert [text for text, _ in read_pairs(path)] == ['"so he said', "plain", 'about 5"', '"well" then']


def test_column_flags_resolve_an_ambiguous_label(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text(format_table([("team", "text", "kind"), *(("ab"[n // 6], *pair) for n, pair in enumerate(PAIRS))]))
    assert "--label_column" in check_data(path).errors[0]
    assert read_pairs(path, label="Kind") == read_pairs(path, label="2", text=["1"]) == EXPECTED
    assert "Did you mean kind" in check_data(path, label="knid").errors[0]


def test_hub_dataset_decodes_class_names(monkeypatch):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bug", "question"]))
    rows = datasets.Dataset.from_list([{"text": text, "label": n % 2} for n, (text, _) in enumerate(PAIRS)], features)
    monkeypatch.setattr(datasets, "load_dataset", lambda *name, split: {("owner/set", "en", "dev"): rows}[*name, split])
    assert read_pairs("owner/set:en:dev") == EXPECTED


def test_unreachable_hub_reports_an_error_with_a_huge_timeout():
    command = [sys.executable, "-m", "finetune", "check", "--dataset_path", "owner/set"]
    with reserve_closed_port() as url:
        environment = os.environ | {"HF_ENDPOINT": url, "HF_HUB_ETAG_TIMEOUT": str(10**9)}
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "did not load from the Hub" in result.stdout + result.stderr and "Traceback" not in result.stderr


def test_every_bad_row_is_reported_with_its_line(tmp_path):
    path = tmp_path / "data.jsonl"
    lines = [
        '{"input": "a", "output": "[CONFIRM]\\nFine."}',
        "",
        '{"input": "b", "output": "[CONFRIM]"}',
        '{"input": "c", "output": "[REJECT]", "decision_token": "[CONFIRM]"}',
        '{"input": "d", "output": ',
        '{"input": " ", "output": "[REJECT]"}',
        '{"input": "e", "output": ""}',
        '{"instruction": "f", "inptu": "g", "output": "[REJECT]"}',
        "[" * 100_000,
        '{"input": "h", "output": "[REJECT]", "output": "[CONFIRM]"}',
    ]
    path.write_text("\n".join(lines))
    data = check_data(path, load_protocol("confirm"))
    causes = {
        3: "Did you mean [CONFIRM]",
        4: "disagrees",
        5: "not valid JSON",
        6: "no text",
        7: "no label",
        8: "Rename",
        9: "too deep",
        10: "'output' is given twice",
    }
    assert [(row.label, row.reply) for row in data.rows] == [("[CONFIRM]", "Fine.")]
    for error, (line, cause) in zip(data.errors, causes.items(), strict=True):
        assert error.startswith(f"{path}:{line}: ") and cause in error


def test_error_and_hint_counts_are_bounded(tmp_path):
    (tmp_path / "a.json").write_text("{\n}\n" + '{"input": oops}\n' * 1000)
    assert len(check_data(tmp_path / "a.json").errors) == 101
    path = write_jsonl(tmp_path / "a.jsonl", [{"input": "a", "output": f"[CONFIRM{n}]"} for n in range(20_001)])
    assert check_data(path).errors == [f"{path}:1: there are over 20,000 labels. Merge some, or pass --label_column."]
    errors = check_data(path, load_protocol("confirm")).errors
    assert len(errors) == 20_001 and sum("Did you mean" in error for error in errors) == 30


def test_locations_count_lines_in_arrays_and_quoted_cells(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "a", "label": "x"}, {"text": "", "label": "y"}], indent=1))
    (tmp_path / "a.csv").write_text('text,label\n"a\nb",x\nc,y\nd,e,y\n')
    assert check_data(tmp_path / "a.json").errors[0].startswith(f"{tmp_path}/a.json:6: ")
    assert check_data(tmp_path / "a.csv").errors[0].startswith(f"{tmp_path}/a.csv:5: ")


def test_missing_field_is_not_read_from_another(tmp_path):
    rows = [{"input": text, "output": label, "answer": "x"} for text, label in PAIRS]
    (error,) = check_data(write_jsonl(tmp_path / "data.jsonl", [*rows, {"input": "a", "answer": "x"}])).errors
    assert ":13: the row has no label" in error


def test_similar_rare_and_conflicting_labels_only_warn(tmp_path):
    rows = [{"text": f"text {n}", "label": ["refund", "level1", "level2"][n % 3]} for n in range(18)]
    data = check_data(write_jsonl(tmp_path / "data.jsonl", [*rows, {"text": "Text 1", "label": "refnud"}]))
    assert not data.errors and len(data.rows) == 19
    similar, rare, conflict = data.warnings
    assert "If you meant [REFUND]" in similar and "[REFNUD] (1)" in rare and ":19: conflicting" in conflict


def test_other_encodings_are_refused_by_line(tmp_path):
    (tmp_path / "data.csv").write_bytes("text,label\ncafé,a\n".encode("cp1252"))
    with pytest.raises(InputError, match="data.csv:2: .*UTF-8"):
        check_data(tmp_path / "data.csv")


def test_plain_lines_keep_their_commas(tmp_path):
    (tmp_path / "texts.txt").write_text("Hello, you\n\nWell, then\n")
    assert [row.input for row in read_rows(str(tmp_path / "texts.txt"), Columns(), labelled=False)] == [
        "Hello, you",
        "Well, then",
    ]


def test_instruction_without_input_becomes_the_input():
    first, second = parse_requests([{"instruction": "Is it hot?", "input": ""}, "Is it hot?"])
    assert (first.instruction, first.input) == (second.instruction, second.input) == ("", "Is it hot?")


@pytest.mark.skipif(not SHARED.is_dir(), reason="the public data sets are not beside this checkout")
def test_user_files_give_the_expected_label_counts():
    for name, expected in json.loads((SHARED / "user-files/expected.json").read_text()).items():
        data = check_data(SHARED / "user-files" / name)
        assert data.total == expected["rows"], name
        if expected["label_counts"] is None:
            assert "has no labels" in data.errors[0], name
        else:
            assert data.counts == {
                normalize_label(label): count for label, count in expected["label_counts"].items()
            }, name
            assert [int(error.split(":")[1]) - 1 for error in data.errors] == expected["malformed_rows"], name
