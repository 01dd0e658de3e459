"""The sequence-classification export, run through transformers' text-classification pipeline."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, pipeline

from finetune import Decider, InputError
from finetune.checkpoint.seen_rows import find_seen_rows
from finetune.data.rows import parse_requests
from finetune.export.distillation import fit_linear_layer, measure_agreement, split_rows
from finetune.export.run import export_checkpoint
from finetune.schema.row import Row
from tests.support import ENCODERS, make_mixed_requests, make_rows, stack_probabilities, write_jsonl

FORMAT = "sequence-classification"
TEXTS = [row["input"] for row in make_rows(100, seed=7)]


def run_pipeline(directory, inputs, labels):
    classify = pipeline("text-classification", model=str(directory), device="cpu")
    results = classify(inputs, top_k=None, batch_size=8)
    scores = [{item["label"]: item["score"] for item in result} for result in results]
    return np.array([[score[label] for label in labels] for score in scores])


@pytest.mark.parametrize(
    ("architecture", "options"), [("llama", {}), ("gemma2", {}), ("gpt2", {}), ("llama", {"quantize_bits": 4})], ids=str
)
def test_token_head_export_matches_checkpoint(checkpoint_factory, tmp_path, architecture, options):
    checkpoint = checkpoint_factory(architecture, head="token", **options)
    export_checkpoint(checkpoint.folder, tmp_path / "export", FORMAT)
    classifier, loading_info = AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "export", output_loading_info=True
    )
    assert classifier.config.num_hidden_layers == 2 and not any(loading_info.values())
    requests = [*make_mixed_requests(12, seed=5), {"instruction": "", "input": "<think>[REJECT]<|end|>，<DECISION>"}]
    inputs = [
        {"text": request["instruction"].strip() + "\n", "text_pair": request["input"]}
        if request["instruction"]
        else request["input"]
        for request in requests
    ]
    expected = Decider.from_pretrained(checkpoint.folder, quantize_bits="none").decide_batch(requests)
    actual = run_pipeline(tmp_path / "export", inputs, checkpoint.protocol.labels)
    tolerance = 5e-3 if "quantize_bits" in options else 1e-3  # bitsandbytes' AVX-512 kernel computes in bf16
    np.testing.assert_allclose(actual, stack_probabilities(expected), atol=tolerance)


@pytest.mark.parametrize("question", ["risk", "tags"])
def test_selected_question_matches_checkpoint(questions_checkpoint, tmp_path, question):
    report = export_checkpoint(questions_checkpoint.folder, tmp_path / "export", FORMAT, question=question)
    assert "out-of-scope detection" in report.omitted_features
    decisions = Decider.from_pretrained(questions_checkpoint.folder, quantize_bits="none").decide_batch(TEXTS[:8])
    actual = run_pipeline(tmp_path / "export", TEXTS[:8], questions_checkpoint.protocol.questions[question].labels)
    np.testing.assert_allclose(actual, stack_probabilities(item.answers[question] for item in decisions), atol=1e-3)


@pytest.mark.parametrize("architecture", [*ENCODERS, "decoder"])
def test_fitted_head_has_the_reported_agreement(cli, request, encoder_checkpoint_factory, tmp_path, architecture):
    is_decoder = architecture == "decoder"
    checkpoint = (
        request.getfixturevalue("converged_checkpoint") if is_decoder else encoder_checkpoint_factory(architecture)
    )
    requests = [{"input": row["input"]} for row in make_rows(400, seed=8)]
    dataset_path = write_jsonl(tmp_path / "texts.jsonl", requests)
    flags = "--output_dir", tmp_path / "export", "--format", FORMAT, "--dataset_path", dataset_path
    status, output, errors = cli("export", "--model_path", checkpoint.folder, *flags)
    assert status == 0, errors
    assert "Not exported: abstention" in output
    _, loading_info = AutoModelForSequenceClassification.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(loading_info.values())

    _, test_rows = split_rows(parse_requests(requests), checkpoint)
    decisions = Decider.from_pretrained(checkpoint.folder, quantize_bits="none").decide_batch(test_rows)
    actual = run_pipeline(tmp_path / "export", [row.input for row in test_rows], checkpoint.protocol.labels)
    agreement = (actual.argmax(1) == stack_probabilities(decisions).argmax(1)).mean()
    assert f"{agreement:.1%} of {len(test_rows)} rows" in output
    assert agreement > 0.8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Pass --question with one of action, risk, tags"),
        (["--question", "size"], "got 'size'"),
        (["--quantize_bits", 8], "needs --format onnx"),
        (["--format", "onnx", "--question", "risk"], "need --format sequence-classification"),
    ],
)
def test_invalid_option_is_reported(cli, questions_checkpoint, tmp_path, flags, message):
    paths = "--model_path", questions_checkpoint.folder, "--output_dir", tmp_path / "export"
    status, _, errors = cli("export", *paths, "--format", FORMAT, *flags)
    assert status == 2 and message in errors
    assert not list(tmp_path.iterdir())


def test_pooled_head_requires_enough_rows(checkpoint_factory, tmp_path):
    with pytest.raises(InputError, match="Pass --dataset_path"):
        export_checkpoint(checkpoint_factory().folder, tmp_path / "export", FORMAT)
    with pytest.raises(InputError, match="at least 50 distinct texts, got 10"):
        export_checkpoint(checkpoint_factory().folder, tmp_path / "export", FORMAT, rows=parse_requests(TEXTS[:10] * 9))


def test_split_rows_tests_on_whole_groups_that_were_not_trained_on(checkpoint_factory):
    training_rows = [Row("", row["instruction"], row["input"]) for row in make_rows(60, replies=True, instructions=3)]
    new_rows = [Row("", "", f"text {index}", group=f"group {index // 4}") for index in range(40)]
    checkpoint = checkpoint_factory()
    fit_rows, test_rows = split_rows(training_rows + new_rows * 2, checkpoint)
    assert len(fit_rows) + len(test_rows) == len({row.digest for row in training_rows}) + 40
    assert len(test_rows) >= 19 and not find_seen_rows(test_rows, checkpoint, ["trained"]).any()
    assert {row.group for row in fit_rows} & {row.group for row in test_rows} <= {""}


@pytest.mark.parametrize("has_bias", [True, False])
def test_fit_linear_layer_recovers_a_linear_function(has_bias):
    torch.manual_seed(0)
    expected = torch.nn.Linear(8, 3, bias=has_bias).requires_grad_(False)
    actual = torch.nn.Linear(8, 3, bias=has_bias).requires_grad_(False)
    inputs = torch.randn(300, 8) + 3
    fit_linear_layer(actual, inputs[:200], expected(inputs[:200]))
    torch.testing.assert_close(actual(inputs[200:]), expected(inputs[200:]), atol=1e-2, rtol=0)


def test_multilabel_agreement_requires_the_same_label_set():
    actual = np.array([[0.9, 0.6], [0.9, 0.1]])
    expected = np.array([[0.9, 0.4], [0.8, 0.1]])
    agreement = measure_agreement(actual, expected, is_multilabel=True)
    assert agreement.rate == 0.5 and agreement.mean_difference == pytest.approx(0.15)
