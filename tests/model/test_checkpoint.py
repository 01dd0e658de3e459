import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from finetune import Decider, InputError
from finetune.checkpoint.format import FORMAT_VERSION, MANIFEST, TOKENIZER, WEIGHTS, Checkpoint
from finetune.utils.atomic_io import lock_directory
from tests.support import create_base_model


def test_a_checkpoint_has_only_json_safetensors_and_a_model_card(converged_checkpoint):
    assert {path.suffix for path in converged_checkpoint.folder.iterdir() if path.suffix != ".lock"} == {
        ".json",
        ".safetensors",
        ".md",
    }
    assert "TF-IDF" in (converged_checkpoint.folder / "README.md").read_text()


def test_labels_are_single_tokens_in_auto_tokenizer(converged_checkpoint):
    tokenizer = AutoTokenizer.from_pretrained(converged_checkpoint.folder)
    ids = [
        tokenizer.encode(token, add_special_tokens=False)
        for token in ("<DECISION>", *converged_checkpoint.protocol.labels)
    ]
    assert ids == [[token] for token in converged_checkpoint.prompt_format.new_ids]


@pytest.mark.parametrize("name", [WEIGHTS, TOKENIZER, MANIFEST])
def test_load_names_a_truncated_file(converged_checkpoint, copy_checkpoint, name):
    path = copy_checkpoint(converged_checkpoint).folder / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=name):
        Decider.from_pretrained(path.parent)


def test_a_newer_format_is_refused(converged_checkpoint, copy_checkpoint):
    path = copy_checkpoint(converged_checkpoint).folder / MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(InputError, match="Upgrade"):
        Checkpoint.load(path.parent)


def test_the_base_model_may_move_but_not_change(converged_checkpoint, base, tmp_path):
    moved = Decider.from_pretrained(
        converged_checkpoint.folder, base_model=str(shutil.copytree(base(), tmp_path / "moved"))
    )
    assert moved.decide("yes sure") == Decider.from_pretrained(converged_checkpoint.folder).decide("yes sure")
    with pytest.raises(InputError, match="not the base model"):
        Decider.from_pretrained(
            converged_checkpoint.folder, base_model=str(create_base_model(tmp_path / "other", "llama", seed=1))
        )


@pytest.mark.parametrize(
    ("owner", "step", "calls", "expected"),
    [(os, "fsync", 1, b"old"), (Path, "replace", 0, b"new"), (Path, "replace", 1, b"new")],
)
def test_an_interrupted_save_leaves_the_old_or_the_new_checkpoint(
    converged_checkpoint, copy_checkpoint, monkeypatch, owner, step, calls, expected
):
    old = copy_checkpoint(converged_checkpoint)
    old = replace(old, training={"mark": "old"}).save({WEIGHTS: b"old"}, old.folder)
    real, allowed = getattr(owner, step), iter(range(calls))

    def fail_on_call(*arguments):
        if next(allowed, None) is None:
            raise OSError("No space left on device")
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(owner, step, fail_on_call)
        replace(old, training={"mark": "new"}).save({WEIGHTS: b"new"}, old.folder)
    actual = Checkpoint.load(old.folder)
    assert actual.get_file_path(WEIGHTS).read_bytes() == actual.training["mark"].encode() == expected
    assert actual.save({}, actual.folder).get_file_path(WEIGHTS) == actual.folder / WEIGHTS


def test_lock_directory_refuses_a_second_writer(tmp_path):
    with lock_directory(tmp_path), pytest.raises(InputError, match="another run"), lock_directory(tmp_path):
        pass
