"""The formats of labelling tools and trainers. The files in `files/` are model-written."""

import json
from pathlib import Path

import datasets
import pytest
from trl import data_utils

from finetune.data.rows import parse_requests
from finetune.errors import InputError
from tests.data.helpers import check_data, read_pairs
from tests.support import write_jsonl

FILES = Path(__file__).parent / "files"
TEAM_FILES = [
    "class_files",
    "conversational_completion.jsonl",
    "fasttext.txt",
    "grouped_intents.json",
    "label_leak.csv",
    "label_studio.json",
    "list_as_text.json",
    "prodigy_rejected.jsonl",
    "rasa.yml",
    "spacy_cats.jsonl",
    "think_then_label.jsonl",
    "tool_choice.jsonl",
]
TEXTS = {path.stem: path.read_text().splitlines() for path in sorted((FILES / "class_files").iterdir())}
PAIRS = sorted((text, f"[{team.upper()}]") for team, texts in TEXTS.items() for text in texts)


@pytest.mark.parametrize("name", TEAM_FILES)
def test_each_format_gives_the_same_examples(cli, name):
    assert sorted(read_pairs(FILES / name)) == PAIRS
    status, output, _ = cli("check", "--json", "--dataset_path", FILES / name)
    summary = json.loads(output)
    assert status == 0 and summary["labels"] == {"[BILLING]": 6, "[SHIPPING]": 6}
    assert [question["type"] for question in summary["questions"].values()] == ["choice"]
    assert summary["examples"][0].items() >= {"input": TEXTS["billing"][0], "label": "[BILLING]", "reply": ""}.items()


@pytest.mark.parametrize("document", [TEXTS, {"intents": TEXTS}])
def test_intent_mapping_gives_a_row_for_each_example(tmp_path, document):
    assert sorted(read_pairs(write_jsonl(tmp_path / "intents.json", [document]))) == PAIRS


def test_row_with_its_own_text_is_not_expanded_as_an_intent():
    records = [{"text": text, "intent": label, "examples": [f"Unlike {text}"]} for text, label in PAIRS]
    assert "the field examples" in check_data(records).errors[0]
    assert read_pairs(records, text=["text"]) == PAIRS


def test_class_subdirectories_give_a_row_for_each_file(tmp_path):
    for team, texts in TEXTS.items():
        (tmp_path / team).mkdir()
        for index, text in enumerate(texts):
            (tmp_path / team / f"{index}.txt").write_text(text)
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    assert sorted(read_pairs(tmp_path)) == PAIRS
    (tmp_path / "train.txt").write_text("Some text")
    with pytest.raises(InputError, match="got train.txt"):
        check_data(tmp_path)


def test_rasa_strips_entity_markup_and_reports_lines(tmp_path):
    path = tmp_path / "nlu"
    path.write_text(
        'nlu:\n- intent: yes\n  examples: |\n    - to [Rome](city) or [Oslo]{"entity": "city"}\n'
        "- synonym: a\n  examples: |\n    - b\n- intent: no\n  examples:\n  - text: never\n"
    )
    rows = check_data(path).get_valid_rows()
    assert [(row.location, row.input, row.label) for row in rows] == [
        (f"{path}:4", "to Rome or Oslo", "[YES]"),
        (f"{path}:10", "never", "[NO]"),
    ]


def test_fasttext_line_with_two_labels_is_multilabel(tmp_path):
    path = tmp_path / "train.txt"
    path.write_text("__label__a __label__b both\n__label__a one\n")
    data = check_data(path)
    assert data.protocol.first_question.is_multilabel
    assert [row.targets["decision"] for row in data.get_valid_rows()] == [{"[A]": 1, "[B]": 1}, {"[A]": 1}]


def test_label_studio_disagreement_becomes_a_distribution():
    def build_annotation(choice, **fields):
        return {"result": [{"type": "choices", "from_name": "team", "value": {"choices": [choice]}}], **fields}

    annotations = [build_annotation("a"), build_annotation("b"), build_annotation("b", was_cancelled=True)]
    tasks = [{"id": 7, "data": {"text": "Hello"}, "annotations": annotations}]
    (row,) = check_data(tasks, text=["data.text"], group="id").get_valid_rows()
    assert (row.input, row.group, row.targets) == ("Hello", "7", {"team": {"[A]": 0.5, "[B]": 0.5}})


def test_prodigy_rejections_are_reported_or_learned(caplog):
    path = FILES / "prodigy_rejected.jsonl"
    assert check_data(path).total == 12 and "skipped 6 rows" in caplog.text
    assert check_data(path, label="answer").counts == {"[ACCEPT]": 12, "[REJECT]": 6}


def test_prodigy_answer_ignores_case_and_rejects_other_values():
    data = check_data([{"text": "Hi", "label": "a", "_input_hash": 1, "answer": text} for text in (" ACCEPT", "maybe")])
    assert [row.input for row in data.rows] == ["Hi"] and "got 'maybe'" in data.errors[0]


def test_tool_choice_rows_list_their_tools_as_requests_do():
    path = FILES / "tool_choice.jsonl"
    row = check_data(path).rows[0]
    record = json.loads(path.read_text().splitlines()[0])
    (request,) = parse_requests([{"messages": record["messages"][:-1], "tools": record["tools"]}])
    assert (request.instruction, request.input) == (row.instruction, row.input) and '"shipping"' in row.instruction


@pytest.mark.parametrize("is_conversational", [False, True])
def test_trl_unpaired_preferences_put_the_completion_in_the_input(is_conversational):
    def build_turn(role, text):
        return [{"role": role, "content": text}] if is_conversational else text

    paired = {
        "prompt": build_turn("user", "The sky is"),
        "chosen": build_turn("assistant", " blue."),
        "rejected": build_turn("assistant", " green."),
    }
    dataset = data_utils.unpair_preference_dataset(datasets.Dataset.from_list([paired]))
    assert data_utils.is_conversational(dataset[0]) == is_conversational
    template = "User: The sky is\nAssistant: {}." if is_conversational else "The sky is\n{}."
    expected = [(template.format("blue"), "[TRUE]"), (template.format("green"), "[FALSE]")]
    assert read_pairs(dataset) == expected
    for requests in (dataset, dataset.remove_columns("label"), dataset.remove_columns("label").to_list()):
        assert [row.input for row in parse_requests(requests)] == [text for text, _ in expected]


def test_trl_prompt_completion_matches_the_conversation_that_it_was_split_from():
    def build_messages(text, label):
        turns = [("system", "Pick the team."), ("user", text), ("assistant", label)]
        return data_utils.maybe_convert_to_chatml({"conversations": [{"from": a, "value": b} for a, b in turns]})

    conversations = [build_messages(*pair) for pair in PAIRS]
    records = []
    for conversation in conversations:
        rejected = [*conversation["messages"][:-1], {"role": "assistant", "content": "other"}]
        parts = data_utils.extract_prompt({"chosen": conversation["messages"], "rejected": rejected})
        records.append({"prompt": parts["prompt"], "completion": parts["chosen"]})
    assert all(map(data_utils.is_conversational, records))
    assert check_data(records).rows == check_data(conversations).rows and read_pairs(records) == PAIRS
    standard = [{"prompt": text, "completion": label} for text, label in PAIRS]
    assert not data_utils.is_conversational(standard[0]) and read_pairs(standard) == PAIRS
