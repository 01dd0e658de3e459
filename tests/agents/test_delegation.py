import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scipy.stats import binomtest

from finetune import InputError
from finetune.agents.delegation import Delegator, Edit, Manifest, Policy
from finetune.agents.delegation.opencode import parse_edits
from tests.support import ROOT, StubDecider, reserve_closed_port, run_chat_server, write_jsonl


def build_runs(tasks, failed=0, repeats=1, cost=1, task_type="edit"):
    row = {"model": "small", "task_type": task_type, "cost": cost, "baseline_cost": 1}
    return [
        row | {"task_id": n, "passed": n >= failed or repeat > 0} for n in range(tasks) for repeat in range(repeats)
    ]


@pytest.mark.parametrize(
    ("rows", "passed", "tasks", "approved", "additional_count"),
    [
        (build_runs(13), 13, 13, False, 16),
        (build_runs(28), 28, 28, False, 1),
        (build_runs(29), 29, 29, True, 0),
        (build_runs(5, repeats=20), 5, 5, False, 24),
        (build_runs(45, failed=1, repeats=3), 44, 45, False, 1),
        (build_runs(46, failed=1), 45, 46, True, 0),
        (build_runs(99, cost=1.28), 99, 99, False, 0),
        (build_runs(99, cost=1.001), 99, 99, False, 0),
        (build_runs(200, failed=200), 0, 200, False, None),
    ],
)
def test_approve_bound_matches_the_binomial_test(cli, tmp_path, rows, passed, tasks, approved, additional_count):
    approval = json.loads(cli("approve", write_jsonl(tmp_path / "runs.jsonl", rows), "--json")[1])["small"]["edit"]

    def compute_lower_bound(extra):
        return binomtest(passed + extra, tasks + extra, alternative="greater").proportion_ci(0.95).low

    assert approval["lower_bound"] == pytest.approx(compute_lower_bound(0), abs=1e-9) and approval[
        "cost_ratio"
    ] == pytest.approx(rows[0]["cost"])
    assert approval["approved"] == approved != bool(approval["reasons"]) and additional_count in (
        None,
        approval["more_runs"],
    )
    assert compute_lower_bound(approval["more_runs"]) >= 0.9 and (
        additional_count == 0 or compute_lower_bound(approval["more_runs"] - 1) < 0.9
    )


@pytest.mark.parametrize(
    ("priced_count", "unpriced_count", "unpriced_cost", "approved"),
    [(1, 28, 500, False), (1, 28, 1, False), (28, 1, 1, False), (29, 100, 500, False), (29, 100, 1, True)],
)
def test_approval_needs_29_priced_tasks_and_counts_every_cost(
    cli, tmp_path, priced_count, unpriced_count, unpriced_cost, approved
):
    rows = build_runs(priced_count + unpriced_count)
    for row in rows[priced_count:]:
        row |= {"cost": unpriced_cost, "baseline_cost": None}
    approval = json.loads(cli("approve", write_jsonl(tmp_path / "runs.jsonl", rows), "--json")[1])["small"]["edit"]
    assert approval["approved"] == approved != any("baseline" in reason for reason in approval["reasons"])


def test_approval_does_not_let_cheap_unpriced_runs_hide_expensive_priced_ones(tmp_path):
    rows = build_runs(29, cost=2) + [row | {"baseline_cost": None} for row in build_runs(200, cost=0)]
    assert Manifest.from_runs(write_jsonl(tmp_path / "runs.jsonl", rows)).models["small"]["edit"].cost_ratio == 2


def test_approve_reads_a_spreadsheet_and_reports_invalid_rows(cli, tmp_path):
    path = tmp_path / "runs.csv"
    path.write_text("Model;Task Type;Task ID;Passed;Cost;Baseline Cost\nsmall;Edit;1;FALSE;3;1\nSMALL;edit;2;Yes;1;7\n")
    approval = Manifest.from_runs(path).models["small"]["edit"]
    assert (approval.passed_count, approval.task_count, approval.cost_ratio) == (1, 2, 0.5)
    assert cli("approve", path, "--output_file", path)[0] == 2 and path.read_text().startswith("Model")
    path.write_text(path.read_text() + "small;edit;3;maybe;1;1\nsmall;edit;4;yes;-1;1\nsmall;edit;5;yes;1;\n")
    assert [line.split(":")[2] for line in cli("approve", path)[2].splitlines()] == ["4", "5", "6"]


@pytest.fixture
def create_policy(tmp_path):
    def create(level="aggressive", types=("edit",), model="small", **options):
        path = write_jsonl(
            tmp_path / "runs.jsonl", [row for task_type in types for row in build_runs(29, task_type=task_type)]
        )
        return Policy(Manifest.from_runs(path), model, level=level, **options)

    return create


def list_blocked_edits(policy, names):
    return [number for number, name in enumerate(names, 1) if policy.check(Edit(name))]


def test_policy_off_and_conservative_never_block(create_policy):
    assert (
        create_policy("off").start_turn() == ""
        and "10 files or 20 edit calls" in create_policy("conservative").start_turn()
    )
    assert (
        list_blocked_edits(create_policy("off"), "abcdefghijkl" * 2)
        == list_blocked_edits(create_policy("conservative"), "abcdefghijkl" * 2)
        == []
    )


def test_policy_balanced_blocks_once_per_turn(create_policy):
    balanced = create_policy("balanced")
    assert list_blocked_edits(balanced, "abcdeefgh") == [5]
    balanced.start_turn()
    assert list_blocked_edits(balanced, "a" * 15) == [10]
    assert not create_policy("balanced").check(Edit("a", places=9)) and create_policy("balanced").check(
        Edit("a", places=10)
    )
    assert not create_policy("balanced", types=["edit", "new_file"]).check(Edit("a", creates=True))


def test_policy_aggressive_blocks_a_file_until_it_is_delegated(create_policy):
    aggressive = create_policy()
    assert list_blocked_edits(aggressive, ["a", "b", "c", "d", "e", "./e", "a", "f"]) == [5, 6, 8]
    aggressive.note_delegated(["e"])
    assert list_blocked_edits(aggressive, "ef") == [2]
    aggressive.start_turn()
    assert list_blocked_edits(aggressive, "ef") == [2]
    assert not create_policy().check(Edit("a", places=99, creates=True))
    assert create_policy(types=["new_file"]).check(Edit("a", creates=True))


def test_policy_blocks_nothing_without_approval_or_a_worker(create_policy, monkeypatch):
    file_names = "abcdefg"
    names = ["EDIT", "DESIGN"]
    for policy in (
        create_policy(model="other"),
        create_policy(task_type="design"),
        create_policy(worker_is_up=lambda: False),
    ):
        assert policy.start_turn() == "" and list_blocked_edits(policy, file_names) == []
    classifying_policy = create_policy(task_type=StubDecider("EDIT", "DESIGN", ConnectionError(), known=names))
    assert [
        bool(classifying_policy.start_turn("Rename it")) + len(list_blocked_edits(classifying_policy, file_names))
        for _ in range(3)
    ] == [4, 0, 0]
    for variable, value in (("DECISION_TOKENS_WORKER", "1"), ("DECISION_TOKENS_DELEGATION", "OFF")):
        with monkeypatch.context() as patch:
            patch.setenv(variable, value)
            assert list_blocked_edits(create_policy(), file_names) == []


def test_parse_edits_counts_replacements(tmp_path):
    (path := tmp_path / "a").write_text("x x x")
    assert parse_edits({"path": str(path), "oldString": "x", "replaceAll": True}) == [Edit(str(path), 3)]
    assert parse_edits({"path": str(path), "oldString": "x"}) == [Edit(str(path), 1)]
    assert parse_edits({"filePath": str(path), "oldString": "x"}) == [Edit(str(path), 1)]
    patch = "*** Begin Patch\n*** Update File: a\n@@\n-x\n@@\n-y\n*** Add File: b\n+z\n*** End Patch"
    assert parse_edits({"patchText": patch}) == [Edit("a", 2), Edit("b", 1, True)]


def test_manifest_round_trips_the_stored_format():
    path = ROOT / "tests/stored/manifest-1.json"
    assert Manifest.load(path).to_dict() == json.loads(path.read_text())


CHECK = [sys.executable, "-c", "text = open('a').read(); assert 'right' in text, text"]


@pytest.mark.parametrize(
    ("answers", "passed"), [(["right"], [True]), (["wrong", "right"], [False, True]), (["wrong"] * 2, [False] * 2)]
)
def test_delegator_retries_once_with_the_check_output(tmp_path, answers, passed):
    (tmp_path / "a").write_bytes(b"old\r\n")
    (tmp_path / "a").chmod(0o755)
    prompts = []
    log = tmp_path / "log.jsonl"

    def model(messages, _):
        prompts.append(messages[0]["content"])
        return f"Here:\n```text\n{answers[(len(prompts) - 1) // 2]}\n```"

    with run_chat_server(model) as url:
        result = Delegator(url, "small", CHECK, log=log, folder=tmp_path).delegate(
            "Fix it", ["a", "new"], baseline_cost=9
        )
    assert (result.passed, result.tries) == (passed[-1], len(passed)) and (tmp_path / "new").exists() == passed[-1]
    assert (tmp_path / "a").read_bytes() == (b"right\r\n" if passed[-1] else b"old\r\n")
    assert ("AssertionError: wrong" in prompts[-1]) == (len(passed) == 2) and (tmp_path / "a").stat().st_mode & 0o100
    logged = [json.loads(line) for line in log.read_text().splitlines()]
    assert [row["passed"] for row in logged] == passed and sum(row["baseline_cost"] for row in logged) == 9
    assert Manifest.from_runs(log).models["small"]["edit"].task_count == 1


def test_delegator_fails_on_no_change_timeout_or_outside_path(tmp_path):
    def create_delegator(worker, check):
        return Delegator(worker, "small", check, log=tmp_path / "log", folder=tmp_path, check_timeout=0.2)

    assert create_delegator(lambda _: None, "true").delegate("Fix", ["a"]).error == "No file was changed."
    assert (
        "did not end"
        in create_delegator(lambda assignment: assignment.files[0].touch(), "sleep 9").delegate("Fix", ["a"]).error
    )
    with pytest.raises(InputError, match="files inside"):
        create_delegator(lambda _: None, "true").delegate("Fix", ["../a"])
    with reserve_closed_port() as url:
        assert "The worker is unavailable" in create_delegator(url, "true").delegate("Fix", ["a"]).error


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_opencode_plugin_blocks_edits_and_delegates(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config_directory = tmp_path / ".opencode"
    config_directory.mkdir()
    assert (
        cli("approve", write_jsonl(tmp_path / "runs.jsonl", build_runs(29)), "--output_file", "manifest.json")[0] == 0
    )
    with run_chat_server(lambda *_: "```\nright\n```") as url:
        (config_directory / "delegation.yaml").write_text(
            f"worker: {url}\nmodel: small\nmanifest: manifest.json\ncheck: grep right e"
        )
        assert cli("opencode", "--install")[0] == 0
        subprocess.run(["node", Path(__file__).with_name("opencode_session.mjs")], check=True)
    assert json.loads((config_directory / "delegation.jsonl").read_text())["passed"]
    Manifest({}).save("manifest.json")  # the Node script has deleted it
    plugin = config_directory / "plugins/delegation.js"
    plugin.write_text(edited := plugin.read_text() + "// Edited by the user.\n")
    assert cli("opencode", "--install")[0] == 0
    assert [path.read_text() for path in plugin.parent.glob("*.bak")] == [edited] != [plugin.read_text()]
