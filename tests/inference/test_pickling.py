"""Pickling a `Decider` for a worker that does not have the checkpoint's directory."""

import gc
import pickle
import shutil
import tempfile

import pytest

from finetune import Decider, InputError, evaluate
from tests.support import ROOT, make_rows

STORED = ROOT / "tests" / "stored"


@pytest.mark.parametrize("name", ["checkpoint-1", "checkpoint-1-onnx", "checkpoint-3"])
def test_unpickled_decider_needs_no_directory_and_keeps_its_options(name, tmp_path, monkeypatch):
    directory = shutil.copytree(STORED / name, tmp_path / "checkpoint")
    (directory / "notes.txt").write_text("not part of the checkpoint")
    options = {"base_model": str(STORED / "decoder"), "min_confidence": 1.0, "compile": False}
    decider = Decider.from_pretrained(directory, instruction_aliases=iter([]), **options)
    rows = [{"input": row["input"], "label": decider.labels[0]} for row in make_rows(4)]
    reply = "onnx" not in name
    expected = decider.decide_batch(rows, reply=reply, max_new_tokens=2)
    expected_summary = evaluate(decider, rows)
    content = pickle.dumps(decider)
    assert b"not part of the checkpoint" not in content
    shutil.rmtree(directory)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    restored = pickle.loads(pickle.dumps(pickle.loads(content)))
    assert restored.decide_batch(rows, reply=reply, max_new_tokens=2) == expected
    assert all(decision.abstained for decision in expected)
    assert list(tmp_path.glob("decision-tokens-*")) == []
    assert evaluate(restored, rows) == expected_summary
    del restored
    gc.collect()
    assert list(tmp_path.glob("decision-tokens-*")) == []


def test_pickling_fails_if_the_checkpoint_changed_after_loading(tmp_path):
    directory = shutil.copytree(STORED / "checkpoint-1-onnx", tmp_path / "checkpoint")
    decider = Decider.from_pretrained(directory)
    (directory / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match="tokenizer.json"):
        pickle.dumps(decider)
