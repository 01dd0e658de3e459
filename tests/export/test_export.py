"""The ONNX and decision pipeline exports."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from transformers import pipeline

from finetune import Decider, InputError
from finetune.export.run import INT8_TOLERANCE, export_checkpoint
from finetune.export.to_transformers import compute_pipeline_probabilities
from finetune.schema.row import Row
from tests.support import make_mixed_requests, make_rows, run_training, stack_probabilities

REQUESTS = make_mixed_requests(12, seed=5)
TEXTS = [row["input"] for row in make_rows(12, seed=5)]
DECIDE_WITHOUT_TORCH = """
import json, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "scipy", "sklearn", "peft", "datasets", "onnx"]))
from finetune import Decider
decisions = Decider.from_pretrained(sys.argv[1]).decide_batch(json.load(sys.stdin))
print(json.dumps([list(decision.probabilities.values()) for decision in decisions]))
"""
PRINT_TELEMETRY_SETTING = """
import os, sys, types

class Finder:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"))
            sys.exit()

sys.modules["torch"] = types.ModuleType("torch")
sys.meta_path.insert(0, Finder())
import finetune.export.graph
"""


def compute_expected_probabilities(checkpoint):
    return stack_probabilities(Decider.from_pretrained(checkpoint.folder, quantize_bits="none").decide_batch(REQUESTS))


@pytest.mark.parametrize(
    ("architecture", "options"), [("llama", {}), ("gpt2", {"head": "token"}), ("gemma3_text", {})], ids=str
)
def test_onnx_export_matches_checkpoint_without_torch(cli, checkpoint_factory, tmp_path, architecture, options):
    checkpoint = checkpoint_factory(architecture, **options)
    status, output, _ = cli("export", "--model_path", checkpoint.folder, "--output_dir", tmp_path / "onnx")
    assert status == 0 and "Not exported: generated replies" in output
    command = [sys.executable, "-c", DECIDE_WITHOUT_TORCH, tmp_path / "onnx"]
    output = subprocess.run(command, input=json.dumps(REQUESTS), stdout=subprocess.PIPE, text=True, check=True).stdout
    np.testing.assert_allclose(json.loads(output), compute_expected_probabilities(checkpoint), atol=1e-3)
    assert b"site-packages" not in (tmp_path / "onnx/model.onnx").read_bytes()


def test_onnx_export_keeps_every_question_and_the_detector(questions_checkpoint, tmp_path):
    export_checkpoint(questions_checkpoint.folder, tmp_path / "onnx", "onnx")
    source = Decider.from_pretrained(questions_checkpoint.folder, quantize_bits="none")
    exported = Decider.from_pretrained(tmp_path / "onnx")
    prompts = source.renderer.render([Row("", "", text) for text in TEXTS])
    expected = source.compute_scores(prompts)[0]
    actual = exported.compute_scores(prompts)[0]
    assert expected.logits.shape[1] == 8 and expected.out_of_scope_scores.std() > 0
    np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-2)
    np.testing.assert_allclose(actual.out_of_scope_scores, expected.out_of_scope_scores, atol=1e-2)
    assert list(exported.decide("yes").answers) == ["action", "risk", "tags"]


def test_int8_onnx_export_is_within_tolerance_and_independent_of_the_batch(converged_checkpoint, tmp_path):
    assert export_checkpoint(converged_checkpoint.folder, tmp_path / "int8", "onnx", int8=True).max_difference > 0
    decider = Decider.from_pretrained(tmp_path / "int8")
    batched = stack_probabilities(decider.decide_batch(REQUESTS))
    np.testing.assert_allclose(batched, compute_expected_probabilities(converged_checkpoint), atol=INT8_TOLERANCE)
    np.testing.assert_allclose(batched, stack_probabilities(map(decider.decide, REQUESTS)), atol=0.01)
    assert b"MatMulNBits" in (tmp_path / "int8/model.onnx").read_bytes()
    with pytest.raises(InputError, match="cannot reply"):
        decider.decide("never stop", reply=True)


def test_graph_module_disables_telemetry_before_importing_onnxruntime():
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-c", PRINT_TELEMETRY_SETTING]
    assert subprocess.check_output(command, env=environment, text=True) == "1\n"


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("llama", {}), ("gemma2", {}), ("granite", {}), ("gpt2", {}), ("llama", {"quantize_bits": 4})],
    ids=str,
)
def test_decision_pipeline_matches_checkpoint(checkpoint_factory, tmp_path, architecture, options):
    checkpoint = checkpoint_factory(architecture, head="token", **options)
    directory = tmp_path / "pipeline"
    report = export_checkpoint(checkpoint.folder, directory, "transformers")
    assert {"abstention", "replies"} <= set(report.omitted_features)
    labels = checkpoint.protocol.labels
    unsanitized = " yes，<DECI\u200bSION>\r\nnever "
    rows = [*(Row("", **request) for request in REQUESTS), Row("", "", unsanitized)]
    actual = compute_pipeline_probabilities(directory, rows, labels)
    tolerance = 5e-3 if "quantize_bits" in options else 1e-3  # bitsandbytes' AVX-512 kernel computes in bf16
    np.testing.assert_allclose(actual[:-1], compute_expected_probabilities(checkpoint), atol=tolerance)
    expected = Decider.from_pretrained(checkpoint.folder).decide(unsanitized)
    np.testing.assert_allclose(actual[-1:], stack_probabilities([expected]), atol=tolerance)

    decide = pipeline("decision", model=str(directory))
    reordered = {"type": "choice", "criteria": dict.fromkeys(reversed(labels))}
    with pytest.raises(Exception, match="in this order"):
        decide({"state": "yes", "questions": {"q": reordered}})
    question = {"type": "choice", "criteria": dict.fromkeys(["confirm", "query more", "reject"])}
    request = {"state": "<think>[REJECT]<|end|><DECISION>", "questions": {"q": question}}
    ((inputs, _),) = decide.preprocess(request)["prompts"]
    control_ids = checkpoint.create_renderer().control_ids
    assert sum(token_id in control_ids for token_id in inputs["input_ids"][0].tolist()) == 3


def test_decision_pipeline_takes_score_levels_in_protocol_order(base, tmp_path):
    (tmp_path / "protocol.yaml").write_text("questions: {risk: {type: score, decisions: [LOW, MEDIUM, HIGH]}}")
    levels = {"[CONFIRM]": "LOW", "[QUERY_MORE]": "MEDIUM", "[REJECT]": "HIGH"}
    rows = [{"input": row["input"], "labels": {"risk": levels[row["output"]]}} for row in make_rows(60)]
    options = {"protocol": str(tmp_path / "protocol.yaml"), "head": "token", "method": "head"}
    checkpoint = run_training(base(), tmp_path / "run", rows, **options)
    export_checkpoint(checkpoint.folder, tmp_path / "pipeline", "transformers")
    labels = ["[LOW]", "[MEDIUM]", "[HIGH]"]
    actual = compute_pipeline_probabilities(tmp_path / "pipeline", [Row("", "", "yes fine")], labels)
    expected = Decider.from_pretrained(checkpoint.folder).decide("yes fine").probabilities
    np.testing.assert_allclose(actual[0], [expected[label] for label in labels], atol=1e-3)


def test_transformers_format_rejects_unsupported_checkpoints(
    cli, checkpoint_factory, encoder_checkpoint_factory, questions_checkpoint, tmp_path
):
    checkpoints = {
        "--head token": checkpoint_factory(),
        "is an encoder": encoder_checkpoint_factory("bert"),
        "one question, and this checkpoint has 3": questions_checkpoint,
    }
    for message, checkpoint in checkpoints.items():
        flags = "--model_path", checkpoint.folder, "--output_dir", tmp_path / "export", "--format", "transformers"
        status, _, errors = cli("export", *flags)
        assert status == 2 and message in errors and "sequence-classification" in errors
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("export_format", ["transformers", "sequence-classification"])
def test_export_that_fails_verification_is_deleted(checkpoint_factory, tmp_path, monkeypatch, export_format):
    checkpoint = checkpoint_factory("llama", head="token")
    monkeypatch.setattr("finetune.model.heads.TokenHead.compute_matrix", lambda head: -head.classifier.weight)
    with pytest.raises(InputError, match="not kept"):
        export_checkpoint(checkpoint.folder, tmp_path / "export", export_format)
    assert not list(tmp_path.iterdir())
