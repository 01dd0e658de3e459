"""Encoder backbones, the choice of a base model, and training from a protocol alone."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel

from finetune import Decider, InputError, TrainConfig, train
from finetune.checkpoint.format import WEIGHTS
from finetune.data.rows import parse_requests
from finetune.training import base_selection
from tests.support import ENCODERS, compute_logits, compute_relative_error, make_rows, run_training, stack_probabilities

TEXTS = [row["input"] * (1 + index % 4) for index, row in enumerate(make_rows(9, seed=3))]


@torch.no_grad()
def compute_reference_logits(checkpoint, prompts):
    """Stock transformers, one row at a time, with the adapters and the head's formulas applied by hand."""
    weights = load_file(checkpoint.get_file_path(WEIGHTS))
    model = AutoModel.from_pretrained(checkpoint.base.get_directory(), attn_implementation="eager")
    for name, parameter in model.named_parameters():
        parameter.copy_(weights.get(name, parameter))
        if name.endswith(".weight") and (down := name.replace(".weight", ".lora_A.weight")) in weights:
            parameter += 2 * weights[down.replace("lora_A", "lora_B")].float() @ weights[down].float()
    rows = []
    for prompt in prompts:
        states = model(torch.tensor([prompt.ids]), output_hidden_states=True).hidden_states
        hidden = getattr(model, "final_norm", lambda x: x)(states[checkpoint.architecture.decision_layer])[0]
        pooled = hidden[0] if checkpoint.architecture.head == "cls" else hidden.mean(0)
        features = (torch.cat([pooled, hidden.amax(0)]) - weights["head.standardize.mean"]) * weights[
            "head.standardize.scale"
        ]
        features *= len(features) ** 0.5 / features.norm()
        rows.append(weights["head.classifier.weight"] @ features + weights["head.classifier.bias"])
    return torch.stack(rows).numpy()


@pytest.mark.parametrize(("architecture", "method"), [*((name, "lora") for name in ENCODERS), ("bert", "full")])
def test_encoder_logits_match_a_plain_forward_pass(encoder_factory, tmp_path, architecture, method):
    steps = {"learning_rate": 5e-3 if method == "lora" else 1e-3}
    checkpoint = run_training(encoder_factory(architecture), tmp_path / "run", make_rows(60), steps, method=method)
    decider = Decider.from_pretrained(checkpoint.folder, device="cpu")
    prompts = decider.renderer.render(parse_requests(TEXTS))
    assert not prompts[0].instruction and checkpoint.architecture.method == method
    assert (
        compute_relative_error(compute_logits(decider, prompts), compute_reference_logits(checkpoint, prompts)) < 1e-3
    )
    assert [decision.label for decision in decider.decide_batch(["yes fine", "never bad"])] == ["CONFIRM", "REJECT"]


@pytest.fixture(scope="module")
def sentence_checkpoint(encoder_factory, tmp_path_factory):
    directory = shutil.copytree(encoder_factory(), tmp_path_factory.mktemp("sentence") / "base")
    (directory / "pool").mkdir()
    (directory / "modules.json").write_text(json.dumps([{"type": "models.Pooling", "path": "pool"}]))
    (directory / "pool/config.json").write_text('{"pooling_mode_cls_token": true}')
    (directory / "config_sentence_transformers.json").write_text('{"prompts": {"query": "query "}}')
    return run_training(directory, directory.parent / "run", make_rows(300), method="head", out_of_scope=True)


def test_an_encoder_keeps_its_own_pooling_and_prompt_and_refuses_long_text(sentence_checkpoint):
    decider = Decider.from_pretrained(sentence_checkpoint.folder)
    prompts = decider.renderer.render(parse_requests(TEXTS))
    assert sentence_checkpoint.architecture.head == "cls" and len(prompts[0].prefix_ids) == 2
    expected = compute_reference_logits(sentence_checkpoint, prompts)
    assert compute_relative_error(compute_logits(decider, prompts), expected) < 1e-3
    with pytest.raises(InputError, match="too long"):
        decider.decide("yes " * 200)
    assert Decider.from_pretrained(sentence_checkpoint.folder, truncate=True).decide("yes " * 200).truncated


def test_an_onnx_export_of_an_encoder_matches_and_abstains(sentence_checkpoint, cli, tmp_path):
    assert cli("export", "--model_path", sentence_checkpoint.folder, "--output_dir", tmp_path / "onnx")[0] == 0
    texts = [*TEXTS, "zebra " * 40]
    expected, actual = (
        Decider.from_pretrained(path).decide_batch(texts) for path in (sentence_checkpoint.folder, tmp_path / "onnx")
    )
    np.testing.assert_allclose(stack_probabilities(actual), stack_probabilities(expected), atol=1e-3)
    assert [decision.label for decision in actual] == [decision.label for decision in expected]
    assert actual[-1].out_of_scope


def test_an_encoder_run_resumes_to_the_same_weights(encoder_factory, tmp_path):
    steps = {"max_steps": 8, "save_steps": 4}
    whole = run_training(encoder_factory(), tmp_path / "whole", make_rows(60), steps)
    shutil.copytree(whole.folder / "checkpoint-4", tmp_path / "run/checkpoint-4")
    resumed = run_training(encoder_factory(), tmp_path / "run", make_rows(60), steps | {"resume_from_checkpoint": True})
    assert resumed.files[WEIGHTS] == whole.files[WEIGHTS]


def test_a_protocol_alone_gives_an_uncalibrated_model_with_fixed_replies(encoder_factory, cli, tmp_path):
    protocol = tmp_path / "protocol.yaml"
    protocol.write_text("decisions:\n  GO: {description: yes fine good, reply: On it.}\n  HALT: never bad stop\n")
    flags = "--protocol", protocol, "--model_name_or_path", encoder_factory(), "--output_dir", tmp_path / "run"
    status, output, _ = cli("train", *flags)
    assert status == 0 and "uncalibrated" in output
    decisions = Decider.from_pretrained(tmp_path / "run").decide_batch(["good fine yes", "stop bad never"], reply=True)
    assert [(decision.label, decision.reply) for decision in decisions] == [("[GO]", "On it."), ("[HALT]", "")]


NOISE = [row | {"output": "AB"[index // 3 % 2]} for index, row in enumerate(make_rows(300))]
CHINESE = [{"input": f"{'退款发货'[index % 2 :: 2]}{'吗' * index}", "output": "AB"[index % 2]} for index in range(12)]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (make_rows(120), "ENGLISH_ENCODER"),
        (CHINESE, "MULTILINGUAL_ENCODER"),
        (make_rows(12, replies=True), "DECODER"),
        ([*make_rows(12), {"input": "yes " * 200, "output": "CONFIRM"}], "DECODER"),
        (NOISE, "DECODER"),
    ],
    ids=["wording", "another script", "replies", "a long row", "no signal in the wording"],
)
def test_auto_selects_the_base_model_from_the_rows(encoder_factory, base, tmp_path, monkeypatch, rows, expected):
    candidates = {
        "ENGLISH_ENCODER": encoder_factory(),
        "LARGE_ENGLISH_ENCODER": tmp_path / "unavailable",
        "MULTILINGUAL_ENCODER": encoder_factory("xlm-roberta"),
        "DECODER": base(),
    }
    for name, directory in candidates.items():
        monkeypatch.setattr(base_selection, name, str(directory))
    checkpoint = train(TrainConfig(rows, output_dir=str(tmp_path / "run"), trainer={"max_steps": 1}))
    assert checkpoint.base.name_or_path == str(candidates[expected])
