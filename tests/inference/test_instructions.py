"""A checkpoint answers only what it was trained on, and its labels compare as users write them."""

import json
import pickle

import pytest

from finetune import Decider, Decision, Gate, InputError
from tests.support import ROOT, make_rows, run_training

CALL = {"name": "run", "arguments": {"command": "yes fine"}}


def test_a_label_equals_its_name_in_any_spelling():
    decision = pickle.loads(pickle.dumps(Decision("[REJECT]", "[REJECT]", {"[REJECT]": 0.75, "[QUERY_MORE]": 0.25})))
    for name in ("REJECT", "[REJECT]", "reject"):
        assert decision.label == name and name == decision.predicted and not decision.label != name  # noqa: SIM202
        assert decision.probabilities[name] == decision.probabilities.get(name) == 0.75
    assert decision.label not in ("QUERY_MORE", "", None) and "query more" in decision.probabilities
    assert {"[REJECT]": 1}[decision.label] == 1 and decision.probabilities.get("other") is None
    assert (
        json.dumps([decision.label, decision.probabilities]) == '["[REJECT]", {"[REJECT]": 0.75, "[QUERY_MORE]": 0.25}]'
    )


def test_another_instruction_is_refused_unless_it_is_declared(base, tmp_path):
    directory = run_training(base(), tmp_path / "run", make_rows(30), method="head").folder
    decider = Decider.from_pretrained(directory, instruction_aliases=["May I?", "decide on rule 0=Go ahead?"])
    expected = decider.decide("yes")
    assert decider.decide({"instruction": "yes"}) == expected
    for wording in ("Decide on rule 0.", "decide  on RULE 0", "may i", "Go ahead?"):
        assert decider.decide("yes", wording) == expected
    with pytest.raises(InputError, match="trained with 'Decide on rule 0.', and cannot answer 'Is it bad.'"):
        decider.decide("yes", "Is it bad?")


def test_only_a_checkpoint_trained_on_calls_allows_one(converged_checkpoint, base, tmp_path):
    for decider in (
        Decider.from_pretrained(converged_checkpoint.folder),
        Decider.from_pretrained(run_training(base(), tmp_path / "rules", make_rows(30)).folder),
    ):
        verdict = Gate(decider).check(CALL, "yes fine good sure")
        assert verdict.action == "ask" and "not trained on tool calls" in verdict.reason
    tools = [{"name": "run", "parameters": {}}]
    traces = [
        {"tools": tools, "messages": row["input"], "call": CALL, "verdict": row["output"]} for row in make_rows(150)
    ]
    directory = run_training(base(), tmp_path / "gate", traces, method="head").folder
    assert Gate(Decider.from_pretrained(directory), tools).check(CALL, "yes fine good sure").allowed


def test_an_old_checkpoint_with_several_instructions_may_still_judge_calls():
    stored = ROOT / "tests/stored"
    decider = Decider.from_pretrained(stored / "checkpoint-3", base_model=str(stored / "decoder"))
    assert Gate(decider).check(CALL, "yes").source == "model"


def test_an_old_checkpoint_whose_instruction_is_not_a_tool_list_never_allows():
    stored = ROOT / "tests/stored"
    decider = Decider.from_pretrained(stored / "checkpoint-1", base_model=str(stored / "decoder"))
    assert "not trained on tool calls" in Gate(decider).check(CALL, "yes").reason
