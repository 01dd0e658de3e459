"""How the gate, the hook, the screen and the delegation policy act on a decision that abstains."""

import io
import json
from types import SimpleNamespace

import pytest

from finetune import Decision, Gate, InputError
from finetune.agents.delegation import Edit, Manifest, Policy
from finetune.agents.supervision import Screen
from finetune.agents.supervision.screen import RunState
from finetune.schema.decision import Answer
from finetune.schema.protocol import Protocol, Question, Rule
from tests.agents.stub_server import serve_decisions
from tests.support import ROOT

CALL = {"name": "rm", "arguments": {"path": "a"}}
GATE_PROBABILITIES = {"[CONFIRM]": 0.6, "[QUERY_MORE]": 0.1, "[REJECT]": 0.3}


def build_decision(label, probabilities=GATE_PROBABILITIES, abstained=False, **fields):
    predicted = max(probabilities, key=probabilities.get)
    answer = Answer(label, predicted, probabilities, probabilities[predicted], abstained)
    return Decision(answers={"decision": answer}, **fields)


def create_decider(decision, **attributes):
    return SimpleNamespace(decide=lambda request: decision, **attributes)


@pytest.mark.parametrize("fallback", ["[ABSTAIN]", *GATE_PROBABILITIES])
@pytest.mark.parametrize("out_of_scope", [False, True])
def test_gate_asks_on_an_abstention_and_logs_no_label(tmp_path, fallback, out_of_scope):
    decision = build_decision(fallback, abstained=True, out_of_scope=out_of_scope)
    verdict = Gate(create_decider(decision), on_error="refuse", log=tmp_path / "log").check(CALL)
    assert (verdict.action, verdict.source) == ("ask", "model")
    assert ("out of scope" if out_of_scope else "confidence 0.60") in verdict.reason
    assert json.loads((tmp_path / "log").read_text())["verdict"] is None


@pytest.mark.parametrize(
    ("fallback", "max_miss_rate", "expected"),
    [(None, 0.01, "refuse"), ("[QUERY_MORE]", 0.01, "refuse"), ("[REJECT]", 0.01, "ask"), ("[REJECT]", None, "ask")],
)
def test_gate_refuses_on_an_abstention_only_for_a_miss_rate_guarantee(fallback, max_miss_rate, expected):
    rules = {"[CONFIRM]": Rule(), "[QUERY_MORE]": Rule(), "[REJECT]": Rule(max_miss_rate=max_miss_rate)}
    checkpoint = SimpleNamespace(protocol=Protocol({"decision": Question(rules, fallback=fallback)}))
    decider = create_decider(build_decision("[REJECT]", abstained=True), checkpoint=checkpoint)
    assert Gate(decider, min_confidence=0.9).check(CALL).action == expected


@pytest.mark.parametrize(("min_confidence", "expected"), [(0, "allow"), (0.6, "allow"), (0.61, "ask"), (1, "ask")])
def test_gate_asks_below_min_confidence(min_confidence, expected):
    gate = Gate(create_decider(build_decision("[CONFIRM]")), min_confidence=min_confidence)
    assert gate.check(CALL).action == expected


@pytest.mark.parametrize("min_confidence", [-0.1, 90, float("nan"), "0.9"])
def test_gate_rejects_an_invalid_min_confidence(min_confidence):
    with pytest.raises(InputError, match="min_confidence must be between 0 and 1"):
        Gate(None, min_confidence=min_confidence)


def test_gate_reports_several_answers_as_an_error():
    answer = build_decision("[CONFIRM]").answers["decision"]
    verdict = Gate(create_decider(Decision(answers={"safe": answer, "useful": answer}))).check(CALL)
    assert (verdict.action, verdict.source) == ("ask", "error")
    assert "safe, useful" in verdict.reason


@pytest.mark.parametrize(
    ("abstained", "min_confidence", "expected"), [(False, 0.5, "allow"), (False, 0.7, "ask"), (True, 0, "ask")]
)
def test_hook_asks_on_an_abstention_or_low_confidence(cli, monkeypatch, abstained, min_confidence, expected):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b'{"tool_name": "f", "tool_input": {}}')))
    with serve_decisions(build_decision("[CONFIRM]", abstained=abstained)) as server:
        _, output, _ = cli("hook", "--url", server.url, "--allow", "--min_confidence", min_confidence)
    assert json.loads(output)["hookSpecificOutput"]["permissionDecision"] == expected


@pytest.mark.parametrize("fallback", ["[ABSTAIN]", "[CONTINUE]", "[ABORT]"])
def test_screen_escalates_on_an_abstention(fallback):
    decision = build_decision(fallback, {"[CONTINUE]": 0.6, "[STEER]": 0.3, "[ABORT]": 0.1}, abstained=True)
    assert Screen(create_decider(decision), alarm_level=0.9)(RunState()) == "[STEER]"


@pytest.mark.parametrize(("label", "abstained"), [("[EDIT]", False), ("[EDIT]", True), ("[ABSTAIN]", True)])
def test_policy_delegates_nothing_on_an_abstention(label, abstained):
    decider = create_decider(build_decision(label, {"[EDIT]": 0.6, "[DESIGN]": 0.4}, abstained))
    policy = Policy(Manifest.load(ROOT / "tests/stored/manifest-1.json"), "small", task_type=decider)
    assert bool(policy.start_turn("Rename it")) == (not abstained)
    assert bool(policy.check(Edit("a", places=12))) == (not abstained)
