"""Several typed questions, soft targets, structured input, abstention and `--init_from`."""

import json
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from finetune import Decider, Decision, InputError, TrainConfig, train
from finetune.checkpoint.format import DETECTOR_WEIGHTS
from finetune.checkpoint.seen_rows import find_seen_rows
from finetune.data.rows import parse_requests
from finetune.schema.protocol_file import load_protocol
from tests.support import ROOT, make_rows, run_training, write_jsonl

PROTOCOL = """
questions:
  action: {fallback: QUERY_MORE, decisions: {CONFIRM: {reply: Done.}, REJECT: , QUERY_MORE: }}
  risk: {type: score, decisions: [LOW, MEDIUM, HIGH]}
  is_bad: {type: boolean}
  tags: {type: multilabel, decisions: [FILE, ORDER]}
"""
RISKS = {"[CONFIRM]": {"LOW": 0.9, "MEDIUM": 0.1}, "[QUERY_MORE]": "MEDIUM", "[REJECT]": {"HIGH": 0.8, "LOW": 0.2}}


def make_typed_rows(count, seed=0):
    rows = []
    for index, row in enumerate(make_rows(count, seed)):
        tags = [tag for tag in ("file", "order") if tag in row["input"].split()]
        labels = {
            "action": row["output"],
            "risk": RISKS[row["output"]],
            "is_bad": "REJECT" in row["output"],
            "tags": tags,
        }
        rows.append({"input": row["input"], "labels": {k: v for k, v in labels.items() if index % 7 or k != "risk"}})
    return rows


@pytest.mark.parametrize("backbone", ["encoder", "decoder"])
def test_one_pass_answers_every_question_type(encoder_factory, base, cli, tmp_path, backbone):
    (tmp_path / "protocol.yaml").write_text(PROTOCOL)
    directory = encoder_factory() if backbone == "encoder" else base()
    steps = {"max_steps": 60, "per_device_train_batch_size": 16, "learning_rate": 5e-3}
    options = {"protocol": str(tmp_path / "protocol.yaml"), "word_scores": True, "head_learning_rate": 5e-3}
    checkpoint = run_training(directory, tmp_path / "run", make_typed_rows(500), steps, **options)
    good, bad = Decider.from_pretrained(checkpoint.folder).decide_batch(
        ["yes the file sure", "never it bad"], reply=True
    )
    assert good.answers["action"].matches("confirm") and good.reply == "Done."
    assert good.answers["risk"].score < 0.5 < 1.5 < bad.answers["risk"].score
    assert (good.answers["is_bad"].label, bad.answers["is_bad"].label) == ("FALSE", "TRUE")
    assert (good.answers["tags"].labels, bad.answers["tags"].labels) == (["FILE"], [])
    assert "label" not in good.to_dict() and Decision.from_dict(json.loads(json.dumps(good.to_dict()))) == good
    with pytest.raises(InputError, match="answers"):
        _ = good.label
    flags = (
        "--model_path",
        checkpoint.folder,
        "--dataset_path",
        write_jsonl(tmp_path / "new.jsonl", make_typed_rows(140, 1)),
    )
    summary = json.loads(cli("evaluate", *flags, "--json")[1])
    assert summary["accuracy"] > 0.9 and summary["questions"]["risk"]["rows"] == 120
    assert summary["questions"]["tags"]["micro_f1"] > 0.9
    assert cli("calibrate", *flags)[0] == 0


def test_relations_between_json_fields_are_learned_whatever_the_key_order(encoder_factory, tmp_path):
    def make_state(rng):
        return {
            "ordered_count": rng.randint(5, 9) * 111,
            "received_count": rng.randint(5, 9) * 111,
            "note": "the order",
        }

    rng = random.Random(0)
    states = [make_state(rng) | {"note": f"the {'order ' * (index % 9)}"} for index in range(260)]
    rows = [{"input": state, "label": state["received_count"] < state["ordered_count"]} for state in states]
    checkpoint = run_training(encoder_factory(), tmp_path / "run", rows, method="head", word_scores=True)
    decider = Decider.from_pretrained(checkpoint.folder)
    short = {"ordered_count": 640, "received_count": 630, "note": "the order"}
    assert decider.decide({"input": short}).label == "TRUE"
    assert decider.decide({"input": short | {"received_count": 650}}).label == "FALSE"
    assert decider.decide({"input": dict(reversed(short.items()))}) == decider.decide(json.dumps(short, indent=2))


@pytest.fixture(scope="module")
def abstaining_checkpoint(encoder_factory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("abstaining") / "run"
    return run_training(encoder_factory(), directory, make_rows(600), method="head", out_of_scope=True)


@pytest.mark.parametrize("bits", ["none", 8])
def test_unfamiliar_input_abstains_and_few_familiar_rows_do(abstaining_checkpoint, bits):
    decider = Decider.from_pretrained(abstaining_checkpoint.folder, quantize_bits=bits)
    decision = decider.decide("zebra quantum soup " * 3)
    assert decision.out_of_scope and decision.abstained and decision.matches("ABSTAIN")
    assert decision.confidence == decision.probabilities[decision.predicted]
    assert 0 < np.mean([decision.abstained for decision in decider.decide_batch(make_rows(900, seed=1))]) < 0.07


def test_min_confidence_abstains_below_it_alone(abstaining_checkpoint):
    confidence = Decider.from_pretrained(abstaining_checkpoint.folder).decide("yes the bad order").confidence
    for offset in (-1e-3, 1e-4):
        decider = Decider.from_pretrained(abstaining_checkpoint.folder, min_confidence=confidence + offset)
        decision = decider.decide("yes the bad order")
        assert decision.abstained == (offset > 0 or decision.out_of_scope)
    with pytest.raises(InputError, match="min_confidence"):
        Decider.from_pretrained(abstaining_checkpoint.folder, min_confidence=90)


def test_out_of_scope_rows_teach_the_detector_and_no_vector_is_stored(encoder_factory, abstaining_checkpoint, tmp_path):
    outliers = [{"input": row["input"] + " query", "output": "OUT_OF_SCOPE"} for row in make_rows(120, seed=2)]
    checkpoint = run_training(
        encoder_factory(), tmp_path / "run", make_rows(600) + outliers, method="head", out_of_scope=True
    )
    texts = [row["input"] + " query" for row in make_rows(90, seed=3)]
    without, taught = (
        np.mean([decision.out_of_scope for decision in Decider.from_pretrained(item.folder).decide_batch(texts)])
        for item in (abstaining_checkpoint, checkpoint)
    )
    assert taught > max(without, 0.9) and "[OUT_OF_SCOPE]" not in checkpoint.protocol.labels
    assert len(load_file(checkpoint.get_file_path(DETECTOR_WEIGHTS))["class_means"]) == 3


def test_calibrate_adds_abstention_and_min_precision_to_an_older_checkpoint(cli, tmp_path):
    stored = ROOT / "tests/stored"
    directory = shutil.copytree(stored / "checkpoint-3", tmp_path / "old")
    flags = "--model_path", directory, "--base_model", stored / "decoder"
    rows = write_jsonl(tmp_path / "new.jsonl", make_rows(300, seed=9))

    def compute_out_of_scope_rate():
        lines = cli("decide", *flags, "--json", "--input_file", rows)[1].splitlines()
        return np.mean([json.loads(line)["out_of_scope"] for line in lines])

    assert compute_out_of_scope_rate() == 0
    assert cli("calibrate", *flags, "--dataset_path", rows, "--min_precision", 0.8)[0] == 0
    assert 0.01 < compute_out_of_scope_rate() < 0.06
    summary = json.loads(cli("evaluate", *flags, "--dataset_path", rows, "--json")[1])
    assert summary["promises"][0]["met"] and summary["selective_accuracy"] >= 0.8


@pytest.mark.parametrize("has_old_rows", [True, False])
@pytest.mark.parametrize("backbone", ["encoder", "decoder"])
def test_init_from_learns_a_new_label_and_keeps_the_old_ones(encoder_factory, base, tmp_path, backbone, has_old_rows):
    old_rows = [row for row in make_rows(450) if row["output"] != "[QUERY_MORE]"]
    steps = {"max_steps": 30, "per_device_train_batch_size": 16, "learning_rate": 2e-3}
    directory = encoder_factory() if backbone == "encoder" else base()
    old = run_training(directory, tmp_path / "old", old_rows, steps, out_of_scope=True, head_learning_rate=5e-3)
    new_rows = [row for row in make_rows(150, seed=1) if row["output"] == "[QUERY_MORE]"]
    config = TrainConfig(
        new_rows + old_rows * has_old_rows, output_dir=str(tmp_path / "new"), init_from=str(old.folder)
    )
    comparison = train(config).training["previous_checkpoint"]
    assert comparison["accuracy"] > comparison["previous_accuracy"] + 0.2
    tests = make_rows(300, seed=2)
    is_correct = {
        name: np.array(
            [
                d.predicted == row["output"]
                for d, row in zip(Decider.from_pretrained(tmp_path / name).decide_batch(tests), tests, strict=True)
            ]
        )
        for name in ("old", "new")
    }
    is_new = np.array([row["output"] == "[QUERY_MORE]" for row in tests])
    assert is_correct["new"][is_new].mean() > 0.75
    assert is_correct["new"][~is_new].mean() > is_correct["old"][~is_new].mean() - (0.1 if has_old_rows else 0.2)


def test_init_from_refuses_to_forget_labels_that_it_cannot_synthesize(converged_checkpoint, tmp_path):
    rows = [row for row in make_rows(60) if row["output"] == "[REJECT]"]
    with pytest.raises(InputError, match="would be forgotten"):
        train(TrainConfig(rows, output_dir=str(tmp_path / "new"), init_from=str(converged_checkpoint.folder)))


@pytest.mark.parametrize("trained_with_instruction", [True, False])
def test_find_seen_rows_ignores_the_default_instruction_and_key_order(base, tmp_path, trained_with_instruction):
    instruction = load_protocol("confirm").instruction
    trained, requested = (instruction, "") if trained_with_instruction else ("", instruction)
    rows = [
        {"instruction": trained, "input": {"text": row["input"], "rank": index}, "output": row["output"]}
        for index, row in enumerate(make_rows(30))
    ]
    checkpoint = run_training(base(), tmp_path / "run", rows, method="head", protocol="confirm")
    text = rows[0]["input"]["text"]
    requests = parse_requests([{"input": {"rank": rank, "text": text}} for rank in (0, 99)], requested)
    assert find_seen_rows(requests, checkpoint, ["trained"]).tolist() == [True, False]
