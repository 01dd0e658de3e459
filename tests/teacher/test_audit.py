"""`finetune audit`."""

import json

import numpy as np

from finetune.data.columns import Columns
from finetune.data.validation import load_labelled_rows
from finetune.schema.row import Row
from finetune.teacher.audit import find_suspects
from tests.support import ROOT, write_jsonl

ENCODER = ROOT / "tests" / "stored" / "encoder"


def test_flipped_labels_of_every_question_type_rank_first(protocol):
    rng = np.random.default_rng(0)
    classes = np.arange(120) % 2
    features = np.eye(8)[classes] + rng.normal(0, 0.05, (120, 8))
    labels = {
        "intent": ({"[REFUND]": 1}, {"[OTHER]": 0.8, "[REFUND]": 0.2}),
        "urgency": ({"[LOW]": 1}, {"[HIGH]": 1}),
        "needs_human": ({"[TRUE]": 1}, {"[FALSE]": 1}),
        "tags": ({}, {"[CARD]": 1}),
    }
    targets = [{name: pair[index] for name, pair in labels.items()} for index in classes]
    for index, name in enumerate(labels):
        targets[index][name] = labels[name][1 - classes[index]]
    targets[10]["intent"] = {"[REFUSAL]": 1}  # the label's only row, which no other row can contradict
    del targets[11]["tags"]
    rows = [Row(str(index), input=str(index), targets=row_targets) for index, row_targets in enumerate(targets)]
    suspects = find_suspects(rows, features, protocol)
    assert sorted((suspect.row.location, suspect.question_name, suspect.suggested) for suspect in suspects) == [
        ("0", "intent", "[REFUND]"),
        ("1", "urgency", "[HIGH]"),
        ("2", "needs_human", "[TRUE]"),
        ("3", "tags", ["[CARD]"]),
    ]


def test_command_reports_the_line_and_accepts_long_text(cli, tmp_path):
    texts = {"YES": "a b c " * 200, "NO": "x y z " * 200}
    rows = [{"input": f"{texts[label]}{index}", "label": label} for index in range(20) for label in texts]
    rows[6]["label"] = "NO"
    path = tmp_path / "suspects.csv"
    flags = "--dataset_path", write_jsonl(tmp_path / "rows.jsonl", rows), "--model_name_or_path", ENCODER
    status, output, _ = cli("audit", *flags, "--max_rows", 1, "--json", "--output_file", path)
    entry = json.loads(output)
    assert status == 0
    assert 0.5 < entry.pop("confidence") <= 1
    assert entry == {"line": 7, "label": "[NO]", "suggested": "[YES]"}
    (row,) = load_labelled_rows(str(path), Columns(), None).get_valid_rows()
    assert (row.input, row.label, row.can_certify) == (rows[6]["input"], "[NO]", False)
    assert cli("audit", *flags, "--output_file", path)[0] == 2
