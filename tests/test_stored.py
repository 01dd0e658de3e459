"""Specimens of each stored format, made from our own tiny random models. Add to them, and never rewrite them."""

import json
import shutil

import pytest

from finetune import Decider, Decision, Index
from finetune.agents.delegation import Manifest
from finetune.agents.supervision import Library
from tests.support import ROOT

STORED = ROOT / "tests/stored"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.mark.parametrize("name", ["checkpoint-1", "checkpoint-1-onnx"])
def test_format_1_checkpoints_give_the_stored_decision(name):
    decider = Decider.from_pretrained(STORED / name, base_model=str(STORED / "decoder"))
    decision = decider.decide(EXPECTED["text"], reply="onnx" not in name, max_new_tokens=4)
    assert decision.probabilities == pytest.approx(EXPECTED["probabilities"], abs=1e-4)
    assert decision.label == EXPECTED["label"] and decision.reply in (None, EXPECTED["reply"])


@pytest.mark.parametrize("version", [2, 3])
def test_checkpoints_with_tfidf_give_the_stored_probabilities(version):
    expected = json.loads((STORED / f"expected-{version}.json").read_text())
    decider = Decider.from_pretrained(STORED / f"checkpoint-{version}", base_model=str(STORED / "decoder"))
    decision = decider.decide(expected["request"])
    assert decision.probabilities == pytest.approx(expected["probabilities"], abs=1e-4)


@pytest.mark.parametrize("name", ["checkpoint-4", "checkpoint-4-encoder", "checkpoint-4-onnx"])
def test_format_4_checkpoints_give_the_stored_decisions(name):
    expected = json.loads((STORED / "expected-4.json").read_text())[name]
    decider = Decider.from_pretrained(STORED / name, base_model=str(STORED / expected["base"]), quantize_bits="none")
    decisions = decider.decide_batch(expected["requests"], reply=True, max_new_tokens=4)
    for actual, stored in zip(decisions, map(Decision.from_dict, expected["decisions"]), strict=True):
        assert (actual.reply, actual.out_of_scope) == (stored.reply, stored.out_of_scope)
        assert list(actual.answers) == list(stored.answers)
        for answer, stored_answer in zip(actual.answers.values(), stored.answers.values(), strict=True):
            assert (answer.label, answer.labels) == (stored_answer.label, stored_answer.labels)
            assert answer.probabilities == pytest.approx(stored_answer.probabilities, abs=1e-4)


@pytest.mark.parametrize("model", ["encoder", "encoder-1-onnx"])
def test_indexes_give_the_stored_scores(model):
    actual = Index.load(STORED / "index-1", str(STORED / model)).search(EXPECTED["text"])
    assert {passage.id: passage.score for passage in actual} == pytest.approx(EXPECTED["passages"], abs=1e-4)


def test_manifests_and_libraries_load(tmp_path):
    assert Manifest.load(STORED / "manifest-1.json").approves("small", "edit")
    library = Library(shutil.copytree(STORED / "library-1", tmp_path / "library"))
    assert library.read() == {"memory.md": "- A fact\n", "search.md": "Look twice.\n"}
