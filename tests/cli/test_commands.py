import json
import subprocess
import sys

import pytest

from finetune.checkpoint.format import Checkpoint
from finetune.cli.main import COMMANDS
from tests.support import ROOT, make_rows, write_jsonl

SLOW = "{'torch', 'transformers', 'peft', 'datasets', 'sklearn', 'scipy'}"


def list_slow_imports(code):
    code += f"\nimport sys; print('imported:', *sorted({SLOW} & set(sys.modules)))"
    return (
        subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=True)
        .stdout.split("imported:")[1]
        .split()
    )


def test_help_and_check_import_nothing_slow():
    calls = [[name, "--help"] for name in COMMANDS] + [["check", "--dataset_path", str(ROOT / "data/support.jsonl")]]
    code = f"from finetune.cli.main import main\nfor words in {calls}:\n try: main(words)\n except SystemExit: pass"
    assert list_slow_imports(code) == []


def test_deciding_on_the_native_engine_imports_only_torch(converged_checkpoint):
    assert list_slow_imports(
        f"from finetune import Decider; Decider.from_pretrained('{converged_checkpoint.folder}').decide('a')"
    ) == ["torch"]


def test_check_counts_labels_and_names_a_bad_row(cli, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", make_rows(4))
    status, output, errors = cli("check", "--dataset-path", path, "--json")
    summary = json.loads(output)
    assert (status, summary["rows"], summary["labels"]) == (0, 4, {"[CONFIRM]": 2, "[QUERY_MORE]": 1, "[REJECT]": 1})
    assert "warning:" in errors
    status, _, errors = cli("check", "--dataset_path", path, "--decision_token", "confirm", "[REJECT]")
    assert status == 2 and f"{path}:3: label [QUERY_MORE]" in errors


def test_flags_override_a_config(cli, base, tmp_path):
    rows = [{"text": row["input"], "label": ["yes", "no", "no"][n % 3]} for n, row in enumerate(make_rows(30))]
    (tmp_path / "run.yaml").write_text(
        f"model_name_or_path: {base()}\ndataset_path: {write_jsonl(tmp_path / 'rows.jsonl', rows)}\n"
        "decision_token: [YES, NO]\nlearning_rate: 1e-3\nmax_steps: 50\nuse_cpu: true\nreport_to: none\n"
    )
    status, output, _ = cli("train", tmp_path / "run.yaml", "--output-dir", tmp_path / "run", "--max-steps=2")
    arguments = Checkpoint.load(tmp_path / "run").training["arguments"]
    assert status == 0 and (arguments["max_steps"], arguments["learning_rate"]) == (2, 1e-3)
    assert output.startswith("Held-out accuracy") and "majority label" in output and "TF-IDF" in output


@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_run(cli, base, tmp_path, config):
    flags = "--model_name_or_path", base(), "--max_length", 512, "--max_steps", 2, "--output_dir", tmp_path / "run"
    rows = write_jsonl(tmp_path / "rows.jsonl", make_rows(30, replies=True))
    assert cli("train", config.stem, "--dataset_path", rows, "--protocol", "confirm", *flags)[0] == 0


def test_decide_prints_a_line_for_each_row(cli, converged_checkpoint, tmp_path):
    status, output, _ = cli(
        "decide", "--model_path", converged_checkpoint.folder, "--reply", "True", "--json", "never stop"
    )
    decision = json.loads(output)
    assert (status, decision["label"], decision["predicted"], decision["reply"]) == (
        0,
        "[REJECT]",
        "[REJECT]",
        "I refuse that",
    )
    assert sum(decision["probabilities"].values()) == pytest.approx(1)
    rows = make_rows(1100, seed=3)
    output = cli(
        "decide",
        "--model_path",
        converged_checkpoint.folder,
        "--input_file",
        write_jsonl(tmp_path / "rows.jsonl", rows),
    )[1]
    assert sum(line.split()[0] == row["output"] for line, row in zip(output.splitlines(), rows, strict=True)) > 1050
    status, output, errors = cli(
        "decide",
        "--model_path",
        converged_checkpoint.folder,
        "--input_file",
        write_jsonl(tmp_path / "bad.jsonl", [*rows, {"input": ""}]),
    )
    assert (status, output) == (2, "") and "bad.jsonl:1101" in errors


@pytest.mark.parametrize("line", ['{"input": "never stop"}', "never, stop"])
def test_a_pipe_is_answered_row_by_row(converged_checkpoint, line):
    command = [
        sys.executable,
        "-m",
        "finetune",
        "decide",
        "--model_path",
        converged_checkpoint.folder,
        "--input_file",
        "-",
    ]
    with subprocess.Popen(
        ["timeout", "60", *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        print(line, file=process.stdin, flush=True)
        assert process.stdout.readline().startswith("[REJECT]")


def test_a_long_row_late_in_a_file_is_refused_before_any_is_decided(cli, converged_checkpoint, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"input": "yes"}] * 1100 + [{"input": "z" * 2000}])
    status, output, errors = cli("decide", "--model_path", converged_checkpoint.folder, "--input_file", path)
    assert (status, output) == (2, "") and f"{path}:1101: the prompt is too long" in errors


def test_evaluate_prints_scores_and_applies_thresholds(cli, converged_checkpoint, checkpoint_factory, tmp_path):
    flags = (
        "--dataset_path",
        write_jsonl(tmp_path / "test.jsonl", make_rows(300, seed=4)),
        "--min_accuracy",
        0.95,
        "--json",
    )
    status, output, _ = cli(
        "evaluate", "--model_path", converged_checkpoint.folder, "--compare_to", checkpoint_factory().folder, *flags
    )
    scores = json.loads(output)
    assert status == 0 and scores["rows"] == 300 and scores["per_label"]["[REJECT]"]["support"] == 100
    assert scores["accuracy_interval"][0] < scores["accuracy"] and scores["macro_f1"] > 0.95 and scores["ece"] < 0.05
    assert scores["comparison"]["difference"] > 0 and scores["comparison"]["p_value"] < 0.01
    assert cli("evaluate", "--model_path", checkpoint_factory().folder, *flags)[0] == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian", "Did you mean train"),
        ("train --learning_rte 1", "Did you mean --learning_rate"),
        ("train --max_steps many", "invalid int"),
        ("train --dataset_path rows.jsonl", "--output_dir"),
        ("train --dataset_path row.jsonl --output_dir x", "Did you mean rows.jsonl"),
        ("train --dataset_path rows.jsonl --output_dir x --model_name_or_path ./gone", "./gone"),
        ("train --dataset_path rows.jsonl --output_dir x --protocol confrim", "Did you mean confirm"),
        ("train bad.yaml", "bad.yaml:2: there is no option --metod"),
        ("decide --model_path ./gone hello", "./gone"),
        ("decide --model_path . hello", "no checkpoint.json"),
        ("decide --model_path . hello there", "in quotes"),
        ("decide --quantize_bits 3", "invalid choice"),
        ("evaluate --model_path . --dataset_path rows.jsonl --report rows.jsonl", ".html"),
    ],
)
def test_invalid_input_exits_with_status_2_and_its_cause(cli, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", make_rows(30))
    (tmp_path / "bad.yaml").write_text("head: token\nmetod: head\n")
    status, output, errors = cli(*words.split())
    assert (status, output) == (2, "") and message in errors
