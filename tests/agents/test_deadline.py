"""Each slow operation here outlasts its test unless a deadline stops it, so no test measures time."""

import asyncio
import json
import multiprocessing
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from finetune import Gate, RemoteDecider, RemoteError
from tests.agents.stub_server import serve_decisions
from tests.support import StubDecider

CONFIRMED = StubDecider("CONFIRM").decide("")
TOOLS = [{"name": "f", "parameters": {"properties": {"a": {"pattern": "(?=.*x)a"}}}}]
CALL = {"name": "f", "arguments": {"a": "ax"}}


@pytest.mark.parametrize("slow_part", ["headers", "body"])
def test_remote_decider_times_out_on_a_slow_response(slow_part):
    with serve_decisions(CONFIRMED, slow_part) as server:
        decider = RemoteDecider(server.url, timeout=0.2)
        for request in (
            lambda: decider.decide("a"),
            lambda: decider.labels,
            lambda: decider.decide_stream("a"),
            lambda: asyncio.run(decider.adecide("a")),
            lambda: asyncio.run(decider.adecide_stream("a")),
        ):
            with pytest.raises(RemoteError, match="Timeout"):
                request()


@pytest.mark.parametrize("slow_part", ["headers", "body"])
def test_hook_asks_and_exits_on_a_slow_response(slow_part):
    with serve_decisions(CONFIRMED, slow_part) as server:
        command = [sys.executable, "-m", "finetune", "hook", "--url", server.url, "--timeout", "0.5"]
        event = json.dumps({"tool_name": "f", "tool_input": {}})
        output = subprocess.run(command, input=event, capture_output=True, text=True, timeout=20).stdout
    assert json.loads(output)["hookSpecificOutput"]["permissionDecision"] == "ask"


def test_gate_refuses_when_the_validator_exceeds_the_timeout():
    gate = Gate(StubDecider("CONFIRM"), TOOLS, timeout=0.2)
    verdict = gate.check({"name": "f", "arguments": {"a": "a" * 400_000}})
    assert (verdict.action, verdict.source) == ("refuse", "error")
    assert "0.2 seconds" in verdict.reason


def test_gate_still_validates_while_its_decider_hangs():
    released = threading.Event()
    requests = []
    decider = SimpleNamespace(decide=lambda request: requests.append(request) or released.wait())
    gate = Gate(decider, allowed_tools=["f"], timeout=0.05)
    try:
        assert not any(gate.check(CALL) for _ in range(20))
        assert len(requests) <= 16
        assert gate.check({"name": "g"}).source == "validator"
    finally:
        released.set()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_gate_works_after_a_fork_on_its_own_connection():
    with serve_decisions(CONFIRMED) as server:
        gate = Gate(RemoteDecider(server.url), TOOLS, timeout=10)
        assert gate.check(CALL)
        child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not gate.check(CALL)))
        child.start()
        child.join()
        assert child.exitcode == 0
        assert gate.check(CALL)
        assert server.client_ports[0] == server.client_ports[2] != server.client_ports[1]
