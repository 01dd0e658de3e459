import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from finetune import Decider
from finetune.checkpoint.format import MANIFEST, SEEN_ROWS, WEIGHTS, Checkpoint
from finetune.checkpoint.seen_rows import find_seen_rows
from finetune.data.rows import parse_requests
from tests.support import make_rows, run_training, write_jsonl

GUARANTEES = (
    "fallback: QUERY_MORE\ndecisions:\n  CONFIRM: {min_precision: 0.9}\n  REJECT: {max_miss_rate: 0.1}\n  QUERY_MORE:\n"
)


@pytest.fixture
def protocol(tmp_path):
    (tmp_path / "guarantees.yaml").write_text(GUARANTEES)
    return str(tmp_path / "guarantees.yaml")


def test_new_guarantees_hold_at_every_precision(cli, converged_checkpoint, copy_checkpoint, protocol, tmp_path):
    directory, rows = (
        copy_checkpoint(converged_checkpoint).folder,
        write_jsonl(tmp_path / "new.jsonl", make_rows(900, seed=1)),
    )
    status, output, errors = cli("calibrate", "--model_path", directory, "--dataset_path", rows, "--protocol", protocol)
    assert status == 0 and output.count(": certified on") == 2 and "saw in training" in errors
    assert Checkpoint.load(directory).files[WEIGHTS] == converged_checkpoint.files[WEIGHTS]
    test = write_jsonl(tmp_path / "test.jsonl", make_rows(900, seed=2))
    for bits in ("none", 8, 4):
        flags = "--quantize_bits", bits, "--require_promises", "--json"
        status, output, _ = cli("evaluate", "--model_path", directory, "--dataset_path", test, *flags)
        assert status == 0 and all(
            promise["met"] and promise["coverage"] > 0.8 for promise in json.loads(output)["promises"]
        )


def test_training_rows_cannot_calibrate(cli, converged_checkpoint, copy_checkpoint, protocol):
    directory = copy_checkpoint(converged_checkpoint).folder
    status, _, errors = cli(
        "calibrate",
        "--model_path",
        directory,
        "--dataset_path",
        f"{converged_checkpoint.folder}.jsonl",
        "--protocol",
        protocol,
    )
    assert status == 2 and "saw all of these rows" in errors
    assert (directory / MANIFEST).read_bytes() == (converged_checkpoint.folder / MANIFEST).read_bytes()


def test_thirty_rows_cannot_certify_and_the_conservative_default_applies(base, tmp_path, protocol):
    checkpoint = run_training(base(), tmp_path / "run", make_rows(30), protocol=protocol)
    counts, miss = checkpoint.training["rows"], checkpoint.calibration.guarantees[0]
    assert sum(counts.values()) == 30 and min(counts.values()) > 0
    assert (
        miss.threshold is None
        and miss.additional_example_count > 30
        and miss.effective_sample_size <= counts["certifying"]
    )
    assert "cannot certify" in (checkpoint.folder / "README.md").read_text()
    assert {decision.label for decision in Decider.from_pretrained(checkpoint.folder).decide_batch(make_rows(9))} == {
        "[REJECT]"
    }


def test_an_uncertifiable_guarantee_neither_replaces_a_checkpoint_unasked_nor_passes(
    cli, converged_checkpoint, copy_checkpoint, protocol, tmp_path
):
    directory, rows = (
        copy_checkpoint(converged_checkpoint).folder,
        write_jsonl(tmp_path / "new.jsonl", make_rows(30, seed=1)),
    )
    flags = "--model_path", directory, "--dataset_path", rows
    status, _, errors = cli("calibrate", *flags, "--protocol", protocol)
    assert status == 2 and "--allow_uncertified" in errors
    assert (directory / MANIFEST).read_bytes() == (converged_checkpoint.folder / MANIFEST).read_bytes()
    assert cli("calibrate", *flags, "--protocol", protocol, "--allow_uncertified")[0] == 0
    status, output, errors = cli("evaluate", *flags, "--min_accuracy", 0.9, "--json")
    summary = json.loads(output)
    assert status == 1 and summary["accuracy"] > 0.9 and summary["label_accuracy"] == pytest.approx(1 / 3)
    assert not any(promise["met"] for promise in summary["promises"])


def test_without_its_key_a_checkpoint_confirms_no_prompt(
    cli, converged_checkpoint, copy_checkpoint, monkeypatch, tmp_path
):
    rows = parse_requests(make_rows(900, instructions=2))
    assert find_seen_rows(rows, converged_checkpoint, ["trained", "held_out"]).all()
    stored = np.concatenate(list(load_file(converged_checkpoint.get_file_path(SEEN_ROWS)).values()))
    assert not np.isin([row.digest for row in rows], stored).any()
    monkeypatch.setenv("DECISION_TOKENS_KEY_FILE", str(tmp_path / "another.key"))
    assert find_seen_rows(rows, converged_checkpoint, ["trained"]) is None
    flags = (
        "--model_path",
        copy_checkpoint(converged_checkpoint).folder,
        "--dataset_path",
        write_jsonl(tmp_path / "new.jsonl", make_rows(30, 1)),
    )
    status, _, errors = cli("calibrate", *flags)
    assert status == 2 and "DECISION_TOKENS_KEY_FILE" in errors
    assert cli("calibrate", *flags, "--assume_unseen")[0] == 0


def test_macro_f1_skips_labels_without_test_rows_and_a_report_replaces_only_a_report(
    cli, converged_checkpoint, tmp_path
):
    rows = [{"input": "yes fine", "output": "CONFIRM"}] * 3 + [{"input": "never bad", "output": "CONFIRM"}]
    flags = "--model_path", converged_checkpoint.folder, "--dataset_path", write_jsonl(tmp_path / "test.jsonl", rows)
    assert json.loads(cli("evaluate", *flags, "--json")[1])["macro_f1"] == pytest.approx(6 / 7)
    (tmp_path / "index.html").write_text("the user's")
    assert cli("evaluate", *flags, "--report", tmp_path / "index.html")[0] == 2
    assert [cli("evaluate", *flags, "--report", tmp_path / "report.html")[0] for _ in range(2)] == [0, 0]
