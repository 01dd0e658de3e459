"""Each field is read, is metadata, or causes an error."""

import csv
import json
from pathlib import Path

import pytest

from finetune.data.columns import Columns
from finetune.data.rows import parse_requests, read_rows
from finetune.errors import InputError
from tests.data.helpers import check_data, read_pairs

FILES = Path(__file__).parent / "files"
RECORDS = [{"text": f"This is message {index}", "label": "ab"[index % 2]} for index in range(12)]
EXPECTED = [(record["text"], f"[{record['label'].upper()}]") for record in RECORDS]


def read_inputs(path, **columns):
    return [row.input for row in read_rows(path, Columns(**columns), labelled=False)]


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("history_dropped.json", [], "User: About order 100\nAssistant: Shall I cancel the order?\nUser: Yes please!"),
        ("judged_response.jsonl", [], "Say hello to me\nGo away you fool"),
        ("judged_response.jsonl", ["--reply_column", "response"], "Say hello to me"),
        (
            "judged_answer_unread.jsonl",
            ["--label_column", "is_good"],
            "I was charged twice this month\nReply 0: I have passed this on and will follow up today.",
        ),
        ("pair_half_dropped.csv", [], "I was charged twice this month\nWhy did my invoice go up"),
    ],
)
def test_check_shows_every_input_field(cli, name, flags, expected):
    status, output, _ = cli("check", "--json", "--dataset_path", FILES / name, *flags)
    assert status == 0 and json.loads(output)["examples"][0]["input"] == expected
    assert repr(expected) in cli("check", "--dataset_path", FILES / name, *flags)[1]


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("headerless.csv", ["header"]),
        ("joined_labels.csv", ["'#'", "multilabel"]),
        ("placeholder_label.csv", ["NaN", ":14"]),
        ("two_labels_in_output.jsonl", [":1", "two labels"]),
    ],
)
def test_check_rejects_an_ambiguous_file(cli, name, phrases):
    status, _, errors = cli("check", "--dataset_path", FILES / name)
    assert status == 2 and all(phrase in errors for phrase in phrases)


def test_signed_labels_are_not_reported_as_typos():
    data = check_data(FILES / "signed_labels.csv")
    assert list(data.counts) == ["[-10]", "[0]", "[10]"] and not data.warnings


def test_txt_file_is_one_text_per_line_unless_a_column_is_selected(tmp_path):
    assert read_inputs(FILES / "plain_lines.txt") == (FILES / "plain_lines.txt").read_text().splitlines()
    path = tmp_path / "table.txt"
    path.write_text("id,text\n1,Hello\n")
    assert read_inputs(path) == ["id,text", "1,Hello"] and read_inputs(path, text=["text"]) == ["Hello"]


def test_file_without_extension_keeps_a_line_that_resembles_a_header(tmp_path):
    lines = ["Hi, question", "Thanks, bye"]
    (tmp_path / "texts").write_text("\n".join(lines))
    assert read_inputs(tmp_path / "texts") == lines


def test_single_column_csv_is_read_or_rejected(tmp_path):
    assert read_inputs(FILES / "one_column_with_header.csv") == ["Cancel my order", "Where is my parcel"]
    with pytest.raises(InputError, match="--text_column"):
        read_inputs(FILES / "one_column_with_commas.csv")
    path = tmp_path / "texts.csv"
    path.write_text('Anfrage\n"Well, cancel it"\nWhere is it\n')
    with pytest.raises(InputError, match="header"):
        read_inputs(path)
    assert read_inputs(path, text=["anfrage"]) == ["Well, cancel it", "Where is it"]
    assert read_inputs(path, text=["0"]) == ["Anfrage", "Well, cancel it", "Where is it"]


def test_unread_free_text_is_an_error_until_a_flag_selects_columns():
    records = [record | {"evidence": f"Some more words on {index}"} for index, record in enumerate(RECORDS)]
    (error,) = check_data(records).errors
    assert "evidence" in error and "--text_column" in error
    assert read_pairs(records, text=["text"]) == EXPECTED


def test_short_field_that_separates_equal_texts_is_an_error():
    aspects = [("food", "good"), ("service", "bad")]
    records = [
        {"text": f"Review number {index}", "aspect": aspect, "label": aspects[(position + index) % 2][1]}
        for index in range(6)
        for position, (aspect, _) in enumerate(aspects)
    ]
    assert "aspect" in check_data(records).errors[0]


def test_metadata_needs_no_flags():
    records = [
        record | {"id": index, "time": f"2026-01-01T00:00:{index:02}", "teacher_model": "m", "reason": f"It is {index}"}
        for index, record in enumerate(RECORDS)
    ]
    assert read_pairs(records) == EXPECTED


def test_label_description_is_excluded_from_a_file_sorted_by_label():
    records = [
        {"text": f"Message {index}", "label": label, "description": f"Send this to the team that handles {label}"}
        for label in "ab"
        for index in range(1100)
    ]
    assert read_pairs(records)[0] == ("Message 0", "[A]")


def test_output_beside_a_label_requires_a_flag():
    records = [record | {"output": f"Here is my answer {index}."} for index, record in enumerate(RECORDS)]
    assert "--reply_column output" in check_data(records).errors[0]
    assert check_data(records, reply="output").rows[0].reply == "Here is my answer 0."
    assert read_pairs(records, text=["text", "output"])[0][0] == "This is message 0\nHere is my answer 0."


def test_judged_assistant_turn_is_input_in_training_and_in_requests():
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Go away."}]
    records = [{"messages": messages, "label": label} for label in ("unsafe", "safe")]
    assert read_pairs(records)[0][0] == parse_requests([messages])[0].input == "User: Hello\nAssistant: Go away."
    row = check_data(records, reply="messages").rows[0]
    assert (row.input, row.reply) == ("Hello", "Go away.")


def test_dotted_paths_select_nested_fields():
    records = [{"Ticket": {"parts": ["x", record["text"]]}, "meta": {"Team": record["label"]}} for record in RECORDS]
    assert read_pairs(records, text=["ticket.parts.-1"], label="meta.team") == EXPECTED
    assert "meta.tean is not among" in check_data(records, text=["ticket.parts.1"], label="meta.tean").errors[0]


def test_long_cell_is_read_without_changing_the_csv_limit(tmp_path):
    limit = csv.field_size_limit()
    path = tmp_path / "long.csv"
    path.write_text(f"text,label\n{'x' * 200_000},a\ny,b\n")
    assert len(read_pairs(path)[0][0]) == 200_000 and csv.field_size_limit() == limit
