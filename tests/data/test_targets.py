import json

import pytest

from finetune.schema.protocol import Protocol, Question
from finetune.schema.protocol_file import load_protocol
from tests.data.helpers import check_data
from tests.support import SHARED, write_jsonl

PROTOCOL = Protocol(
    {
        "intent": Question.from_labels(["refund", "other"]),
        "urgency": Question.from_labels(["low", "high"], "score"),
        "human": Question.from_labels(["true", "false"], "boolean"),
        "tags": Question.from_labels(["card", "loan"], "multilabel"),
    }
)


def build_records(key, values):
    return [{"input": f"Text {index}", key: value} for index, value in enumerate(values)]


def test_named_targets_imply_question_types_in_order_of_first_appearance(cli, tmp_path):
    labels = [
        {"intent": "refund", "level": 10, "human": True, "tags": []},
        {"tags": ["card"], "intent": {"refund": 0.2, "other": 0.8}, "level": 9},
        {"level": 8, "human": None},
    ]
    records = build_records("labels", labels)
    data = check_data(records)
    types = [(name, question.type) for name, question in data.protocol.questions.items()]
    assert types == [("intent", "choice"), ("level", "score"), ("human", "boolean"), ("tags", "multilabel")]
    assert data.protocol.questions["level"].labels == ["[8]", "[9]", "[10]"]
    assert [row.label for row in data.get_valid_rows()] == ["[REFUND]", "[OTHER]", ""]
    assert [row.targets for row in data.rows] == [
        {"intent": {"[REFUND]": 1}, "level": {"[10]": 1}, "human": {"[TRUE]": 1}, "tags": {}},
        {"intent": {"[REFUND]": 0.2, "[OTHER]": 0.8}, "level": {"[9]": 1}, "tags": {"[CARD]": 1}},
        {"level": {"[8]": 1}},
    ]
    summary = json.loads(cli("check", "--json", "--dataset_path", write_jsonl(tmp_path / "a.jsonl", records))[1])
    assert summary["questions"]["tags"] == {"type": "multilabel", "labels": {"[CARD]": 1}} and "labels" not in summary


@pytest.mark.parametrize("values", [[True, False], [1, 2, 3], [["a"], ["b"]], [{"a": 0.5, "b": 0.5}, {"a": 1.0}]])
@pytest.mark.parametrize("key", ["label", "labels"])
def test_plain_labels_are_one_choice_question(key, values):
    assert check_data(build_records(key, values)).question_types == {"decision": "choice"}


def test_declared_questions_select_columns_and_accept_table_spellings(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("text,Intent,urgency,human,tags\nOne,refund,low,yes,card; loan\nTwo,other,NaN,0.25,[]\n")
    assert [row.targets for row in check_data(path, PROTOCOL).get_valid_rows()] == [
        {
            "intent": {"[REFUND]": 1},
            "urgency": {"[LOW]": 1},
            "human": {"[TRUE]": 1},
            "tags": {"[CARD]": 1, "[LOAN]": 1},
        },
        {"intent": {"[OTHER]": 1}, "human": {"[FALSE]": 0.75, "[TRUE]": 0.25}, "tags": {}},
    ]


def test_plain_label_targets_the_only_declared_question():
    protocol = Protocol({"tags": PROTOCOL.questions["tags"]})
    rows = check_data(build_records("label", ["card#loan", "card"]), protocol).get_valid_rows()
    assert [(row.label, row.targets["tags"]) for row in rows] == [("", {"[CARD]": 1, "[LOAN]": 1}), ("", {"[CARD]": 1})]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ({"intnet": "refund"}, "Did you mean intent"),
        ({"intent": "refnud"}, "Did you mean [REFUND]"),
        ({"intent": ["refund", "other"]}, "sum of 2"),
        ({"intent": {"refund": 0.5}}, "sum of 0.5"),
        ({"intent": {"refund": "high"}}, "number from 0 to 1"),
        ({"tags": {"card": -0.1}}, "number from 0 to 1"),
        ({"tags": [0, 1, 0]}, "twice"),
        ({"human": "maybe"}, "[MAYBE]"),
        ({"intent": None}, "no label"),
    ],
)
def test_invalid_target_names_its_cause(labels, cause):
    (error,) = check_data(build_records("labels", [{"intent": "other"}, labels]), PROTOCOL).errors
    assert error.startswith("list:2: ") and cause in error


def test_reply_follows_the_first_question():
    record = {"input": "One", "labels": {"human": True, "intent": "refund"}}
    outputs = ["[REFUND]\nOn its way.", "On its way.", "[OTHER]\nNo."]
    data = check_data([record | {"output": output} for output in outputs], PROTOCOL)
    assert [(row.label, row.reply) for row in data.rows] == [("[REFUND]", "On its way.")] * 2
    assert "disagrees" in data.errors[0]


@pytest.mark.parametrize("joined", ["a#b", "a, c", "b|a", "a/b", "[a][b]"])
def test_joined_labels_are_an_error(joined):
    (error,) = check_data(build_records("label", ["a", "b", joined])).errors
    assert "multilabel" in error


def test_separators_inside_class_names_are_kept():
    names = ["c", "c#", "c++", "food#price", "food#taste", "toys, games", "n/a", "none"]
    assert len(check_data(build_records("label", names)).get_valid_rows()) == len(names)


def test_out_of_scope_rows_have_no_targets_unless_the_label_is_declared():
    records = [*build_records("label", ["a", "b", "out of scope"]), {"input": "Other", "out_of_scope": True}]
    data = check_data(records)
    assert data.protocol.labels == ["[A]", "[B]"]
    assert [(row.out_of_scope, row.label, row.targets) for row in data.get_valid_rows()[2:]] == [(True, "", {})] * 2
    rows = check_data(records, Protocol.from_labels(["a", "b", "out_of_scope"])).get_valid_rows()
    assert [row.out_of_scope for row in rows] == [False, False, False, True]


def test_generated_and_selected_rows_cannot_certify():
    metadata = [{}, {"label_source": "teacher", "random_sample": True}, {"label_source": "generated"}]
    metadata.append({"label_source": "teacher", "random_sample": False})
    records = [record | fields for record, fields in zip(build_records("label", "abab"), metadata, strict=True)]
    assert [row.can_certify for row in check_data(records).get_valid_rows()] == [True, True, False, False]


@pytest.mark.skipif(not SHARED.is_dir(), reason="the public data sets are not beside this checkout")
def test_public_multi_question_data_sets_need_no_flags():
    directory = SHARED / "typed-decisions"
    for protocol in (None, load_protocol(str(directory / "protocol.yaml"))):
        data = check_data(directory / "train.jsonl", protocol)
        assert len(data.protocol.questions) == 20 and {len(row.targets) for row in data.get_valid_rows()} == {5}
    data = check_data(SHARED / "nlupp-banking/train.jsonl")
    assert len(data.get_valid_rows()) == 1867 and data.question_types == {"intents": "multilabel"}


def test_question_names_ignore_case_and_probabilities_may_be_text():
    data = check_data(build_records("labels", [{"Team": "a"}, {"team": {"a": "0.25", "b": "0.75"}}]))
    assert [row.targets for row in data.get_valid_rows()] == [
        {"Team": {"[A]": 1}},
        {"Team": {"[A]": 0.25, "[B]": 0.75}},
    ]
    assert check_data(build_records("cats", [{"a": "1", "b": "0"}, {"a": "0", "b": "1"}])).counts == {
        "[A]": 1,
        "[B]": 1,
    }
