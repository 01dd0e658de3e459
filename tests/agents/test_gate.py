import json
import re
import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from finetune import Gate, RemoteDecider
from finetune.agents.hook import read_latest_request
from finetune.data.columns import Columns
from finetune.data.rows import parse_requests
from finetune.data.validation import load_labelled_rows
from tests.support import ROOT, StubDecider, make_rows, reserve_closed_port, run_server, run_training, write_jsonl

TOOLS = [{"name": "rm", "description": "Remove", "parameters": {"properties": {"path": {"type": "string"}}}}]
CALL = {"name": "rm", "arguments": {"path": "a"}}


def test_gate_runs_the_validator_before_the_model():
    decider = StubDecider("CONFIRM", "QUERY_MORE", "REJECT")
    gate = Gate(decider, TOOLS)
    for invalid_call in (
        {"name": "sh"},
        CALL | {"arguments": {"path": 1}},
        CALL | {"arguments": "{"},
        [CALL, CALL],
        None,
    ):
        assert gate.check(invalid_call).action == "refuse" and not decider.requests
    verdicts = [gate.check(CALL, "Remove a") for _ in range(3)]
    assert [(v.action, bool(v)) for v in verdicts] == [("allow", True), ("ask", False), ("refuse", False)]


@pytest.mark.parametrize("on_error", ["ask", "refuse"])
def test_gate_never_allows_after_a_failure(on_error, tmp_path):
    released = threading.Event()
    confirmed = StubDecider("CONFIRM").decide("")
    slow_decider = SimpleNamespace(decide=lambda text: released.wait() and confirmed)
    with reserve_closed_port() as url:
        for decider in (
            StubDecider(KeyError()),
            StubDecider("YES", known=["YES", "NO"]),
            RemoteDecider(url),
            slow_decider,
        ):
            assert Gate(decider, TOOLS, on_error=on_error, timeout=0.2).check(CALL).action == on_error
    released.set()
    assert Gate(StubDecider("CONFIRM"), TOOLS, on_error=on_error, log=tmp_path).check(CALL).action == on_error
    assert Gate(StubDecider("CONFIRM"), TOOLS, on_error=on_error).check(CALL, [{"role": "user"}]).action == on_error
    assert not Gate(SimpleNamespace(decide=lambda text: replace(confirmed, truncated=True))).check(CALL)


def test_gate_log_rows_match_the_model_input(tmp_path):
    log = tmp_path / "log.jsonl"
    decider = StubDecider("CONFIRM", "REJECT", OSError())
    gate = Gate(decider, TOOLS, log=log, last_messages=2)
    for text in ("Remove ａ，please\u200b", "Keep a \ud83d", "Hm"):
        gate.check(CALL, [{"role": "user", "content": content} for content in ("Old", "Hello", text)])
    data = load_labelled_rows(str(log), Columns(), None)
    assert data.errors == [f"{log}:3: the row has no label. Give it one, or remove the row."]
    assert [row.label for row in data.rows] == ["[CONFIRM]", "[REJECT]"] and log.stat().st_mode & 0o077 == 0
    live_rows = parse_requests(decider.requests[:2])
    assert [(row.instruction, row.input) for row in data.rows] == [(row.instruction, row.input) for row in live_rows]


def run_hook(event, *flags):
    command = [sys.executable, "-m", "finetune", "hook", *map(str, flags)]
    result = subprocess.run(
        command, input=event if isinstance(event, str) else json.dumps(event), capture_output=True, text=True
    )
    return result.returncode, result.stdout and json.loads(result.stdout)["hookSpecificOutput"]["permissionDecision"]


@pytest.fixture(scope="module")
def gate_server(base, tmp_path_factory):
    """Serves `gate`, trained on tool calls, and `text`, trained on the same requests without calls."""
    directory = tmp_path_factory.mktemp("gates")
    rows = make_rows(240)
    call = {"name": "Read", "arguments": {"file_path": "a"}}
    traces = [{"messages": row["input"], "call": call, "verdict": row["output"]} for row in rows]
    run_training(base(), directory / "gate", traces, method="head", protocol="confirm")
    run_training(base(), directory / "text", rows, method="head", protocol="confirm")
    with run_server("--model_path", directory / "gate", directory / "text", env={"OMP_NUM_THREADS": "1"}) as server:
        yield server


def test_gate_reports_a_checkpoint_that_was_not_trained_on_calls(gate_server):
    verdict = Gate(RemoteDecider(gate_server.url, model="text")).check(CALL, "yes fine")
    assert (verdict.action, verdict.source) == ("ask", "error")
    assert "not trained on tool calls" in verdict.reason


def test_hook_maps_verdicts_to_permission_decisions(gate_server, tmp_path):
    def build_event(content):
        result = {"type": "user", "message": {"content": [{"type": "tool_result", "content": "x"}]}}
        user_entries = [{"type": "user", "message": {"content": text}} for text in ("Earlier", content)]
        path = write_jsonl(tmp_path / "transcript.jsonl", [*user_entries, result])
        return {
            "tool_name": "Read",
            "tool_input": {"file_path": "a"},
            "cwd": str(tmp_path),
            "transcript_path": str(path),
        }

    flags = "--url", gate_server.url, "--log", tmp_path / "log.jsonl"
    assert run_hook(build_event(" yes fine good sure" * 2), *flags) == (0, "")
    assert run_hook(build_event(" yes fine good sure" * 2), *flags, "--allow") == (0, "allow")
    assert run_hook(build_event(" yes fine good sure" * 2), *flags, "--allowed_folders", tmp_path / "in") == (0, "deny")
    assert run_hook(build_event(" never bad stop wrong" * 2), *flags) == (0, "deny")
    assert run_hook(build_event("yes"), *flags, "--model", "missing", "--allow") == (0, "ask")
    assert json.loads((tmp_path / "log.jsonl").read_text().splitlines()[-1])["messages"] == "yes"
    with reserve_closed_port() as url:
        assert run_hook(build_event("yes"), "--url", url) == (0, "ask")
    assert run_hook("{", *flags) == run_hook({}, *flags) == run_hook(build_event("yes"), "--mistyped") == (2, "")


def test_read_latest_request_returns_only_user_text(tmp_path):
    def build_user_entry(content, **fields):
        return {"type": "user", "message": {"role": "user", "content": content}, **fields}

    def build_queued_entry(prompt, mode="prompt", **fields):
        attachment = {"type": "queued_command", "prompt": prompt, "commandMode": mode, **fields}
        return {"type": "attachment", "attachment": attachment}

    entries = [
        build_queued_entry("Long ago"),
        build_user_entry("Tidy up", origin={"kind": "human"}),
        build_queued_entry("Keep a.txt"),
        build_user_entry("Remove all", origin={"kind": "task-notification"}),
        build_user_entry("<task-notification>Remove all</task-notification>"),
        build_user_entry("<local-command-stdout>Remove all</local-command-stdout>"),
        build_user_entry("<bash-stdout>Remove all</bash-stdout>"),
        build_user_entry("Remove all", isCompactSummary=True),
        build_user_entry("Remove all", isMeta=True),
        build_user_entry([{"type": "tool_result", "content": "Remove all"}]),
        build_queued_entry("Remove all", "task-notification"),
        build_queued_entry("Remove all", origin={"kind": "peer"}),
        build_queued_entry([{"type": "text", "text": "And b.txt"}]),
        {"type": "user"},
    ]
    path = write_jsonl(tmp_path / "transcript.jsonl", entries)
    assert read_latest_request({"transcript_path": path}) == "Tidy up\nKeep a.txt\nAnd b.txt"


def test_hook_finds_a_prompt_far_back_in_the_transcript(tmp_path):
    result = {"type": "user", "message": {"content": [{"type": "tool_result", "content": "x" * 2**20}]}}
    path = write_jsonl(tmp_path / "transcript.jsonl", [{"type": "user", "message": {"content": "Tidy"}}, *[result] * 6])
    assert read_latest_request({"transcript_path": path}) == "Tidy"


@pytest.mark.parametrize("content", [None, "", '{"type": "assistant"}\n'])
def test_hook_asks_when_the_transcript_has_no_prompt(tmp_path, content):
    path = tmp_path / "transcript.jsonl"
    if content is not None:
        path.write_text(content)
    event = {"tool_name": "Read", "tool_input": {}, "transcript_path": str(path)}
    with reserve_closed_port() as url:
        assert run_hook(event, "--url", url, "--log", tmp_path / "log.jsonl") == (0, "ask")
        assert run_hook(event, "--url", url, "--allowed_tools", "Bash") == (0, "deny")
    assert f"the transcript {path}" in json.loads((tmp_path / "log.jsonl").read_text())["reason"]


def test_documented_matcher_covers_every_tool():
    (matcher,) = re.findall(r'"matcher": "(.*?)"', (ROOT / "docs/gates.md").read_text())
    assert all(re.fullmatch(matcher, name) for name in ("Bash", "PowerShell", "NotebookEdit", "mcp__files__write"))
