"""Exporting a checkpoint. An export is compared with the checkpoint, and kept only if it passes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from finetune.checkpoint.format import DETECTOR_WEIGHTS, TFIDF_WEIGHTS, WEIGHTS, Checkpoint
from finetune.data.rows import build_row
from finetune.errors import InputError, format_list
from finetune.export.distillation import Agreement, measure_agreement, split_rows
from finetune.export.merged import load_merged_model
from finetune.export.to_sequence_classification import ClassifierExport, has_exact_linear_head
from finetune.inference.decider import Decider
from finetune.inference.engines.base import FULL_PRECISION
from finetune.model.decision_model import has_per_layer_embeddings, load_model_config
from finetune.schema.labels import format_label_words
from finetune.schema.row import Row
from finetune.utils.atomic_io import stage_directory

logger = logging.getLogger(__name__)

FLOAT_TOLERANCE = 1e-3
INT8_TOLERANCE = 0.1


@dataclass(frozen=True)
class ExportReport:
    omitted_features: list[str]
    """What the checkpoint does and the export does not."""
    max_difference: float | None = None
    """The largest difference in a probability on the verification texts. None if the head was fitted."""
    agreement: Agreement | None = None
    """None if no rows were provided."""


def export_checkpoint(
    model_path: str,
    output_dir: str,
    export_format: str,
    *,
    int8: bool = False,
    base_model: str | None = None,
    rows: Sequence[Row] | None = None,
    question: str | None = None,
    device: str = "cpu",
) -> ExportReport:
    """Export a checkpoint and verify the result.

    Args:
        model_path: The checkpoint's directory or Hub id.
        output_dir: A new or empty directory.
        export_format: `onnx`, `transformers` or `sequence-classification`.
        int8: Whether to quantize an ONNX export.
        base_model: The base model's directory, if it has moved.
        rows: For `sequence-classification`, the texts to fit its head to and to measure its agreement on.
        question: For `sequence-classification`, the question to export if there are several.
        device: For `sequence-classification`, where the export runs on `rows`.

    Returns:
        How closely the export matches the checkpoint, and what it omits.

    Raises:
        InputError: If the format does not support the checkpoint or an option, or the export fails verification.
    """
    checkpoint = Checkpoint.load(model_path)
    if WEIGHTS not in checkpoint.files:
        raise InputError(f"{checkpoint.folder} is already an export. Name the checkpoint that it came from.")
    if int8 and export_format != "onnx":
        raise InputError(f"--quantize_bits 8 needs --format onnx, got {export_format}.")
    if export_format != "sequence-classification" and (rows is not None or question):
        raise InputError(f"--dataset_path and --question need --format sequence-classification, got {export_format}.")
    with stage_directory(Path(output_dir)) as directory:
        if export_format == "onnx":
            return _export_onnx(checkpoint, base_model, directory, int8)
        if export_format == "transformers":
            return _export_transformers(checkpoint, base_model, directory)
        return _export_classifier(checkpoint, base_model, directory, rows, question, device)


def _export_onnx(checkpoint: Checkpoint, base_model: str | None, directory: Path, int8: bool) -> ExportReport:
    from finetune.export.to_onnx import write_onnx

    source = _load_source(checkpoint, base_model)
    write_onnx(checkpoint, load_merged_model(checkpoint, base_model), directory, int8)
    exported = Decider.from_pretrained(directory, device="cpu")
    rows = _create_verification_rows(source)
    tolerance = INT8_TOLERANCE if int8 else FLOAT_TOLERANCE
    difference = _verify_probabilities(_compute_probabilities(exported, rows), source, rows, tolerance)
    expected_features = _compute_detector_features(source, rows)
    feature_errors = _compute_detector_features(exported, rows) - expected_features
    relative_error = np.linalg.norm(feature_errors) / np.linalg.norm(expected_features)
    _check_tolerance("out-of-scope features", float(relative_error), tolerance)
    if int8 and checkpoint.calibration.guarantees:
        logger.warning("An int8 export's guarantees are uncertified until you run `finetune calibrate` on it.")
    if TFIDF_WEIGHTS in checkpoint.files:
        logger.warning("Decider adds TF-IDF logits to the graph's. To run it alone, train with --word_scores False.")
    return ExportReport(["generated replies"] if checkpoint.architecture.reply_labels else [], difference)


def _export_transformers(checkpoint: Checkpoint, base_model: str | None, directory: Path) -> ExportReport:
    from finetune.export.to_transformers import compute_pipeline_probabilities, write_transformers

    _check_decision_pipeline_support(checkpoint, base_model)
    source = _load_source(checkpoint, base_model)
    write_transformers(checkpoint, load_merged_model(checkpoint, base_model), directory)
    rows = _create_verification_rows(source)
    actual = compute_pipeline_probabilities(directory, rows, checkpoint.protocol.first_question.labels)
    return ExportReport(_list_omitted_features(source), _verify_probabilities(actual, source, rows, FLOAT_TOLERANCE))


def _check_decision_pipeline_support(checkpoint: Checkpoint, base_model: str | None) -> None:
    question_count = len(checkpoint.protocol.questions)
    requirements = {
        "a decoder, and this checkpoint is an encoder": not checkpoint.prompt_format.is_encoder,
        f"one question, and this checkpoint has {question_count}": question_count == 1,
        "a single-label question, and this one is multilabel": not checkpoint.protocol.first_question.is_multilabel,
        "a checkpoint trained with --head token, and this one has a pooled head": has_exact_linear_head(checkpoint),
    }
    for requirement, is_met in requirements.items():
        if not is_met:
            raise InputError(
                f"--format transformers needs {requirement}. Use --format sequence-classification or --format onnx."
            )
    config = load_model_config(checkpoint.base.get_directory(base_model)).get_text_config()
    if has_per_layer_embeddings(config) and checkpoint.architecture.decision_layer < config.num_hidden_layers:
        raise InputError(
            f"--format transformers cannot remove layers from model_type {config.model_type}, which has per-layer "
            f"embeddings. Train with --decision_layer {config.num_hidden_layers}, or use --format onnx."
        )


def _export_classifier(
    checkpoint: Checkpoint,
    base_model: str | None,
    directory: Path,
    rows: Sequence[Row] | None,
    question_name: str | None,
    device: str,
) -> ExportReport:
    question_name = _select_question(checkpoint, question_name)
    config = load_model_config(checkpoint.base.get_directory(base_model)).get_text_config()
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(
            f"transformers has no sequence classifier for model_type {config.model_type}. Use another --format."
        )
    checkpoint.create_renderer(truncate=True).render(
        rows or []
    )  # Report an unsupported instruction before the model loads.
    fit_rows: Sequence[Row] = []
    test_rows = rows or []
    if not has_exact_linear_head(checkpoint):
        if rows is None:
            raise InputError(
                "this checkpoint's head pools all the input tokens, so the classifier's own head must be fitted to it. "
                "Pass --dataset_path FILE with typical inputs, which need no labels."
            )
        fit_rows, test_rows = split_rows(rows, checkpoint)
    source = _load_source(checkpoint, base_model, device if rows else "cpu")
    export = ClassifierExport(source, question_name, directory, device)
    export.write_model(load_merged_model(checkpoint, base_model), fit_rows)
    verification_rows = _create_verification_rows(source)
    export.verify_tokenizer(verification_rows)
    difference = None
    if not fit_rows:
        actual = export.compute_probabilities(verification_rows)
        cpu_source = source if source.engine.device_type == "cpu" else _load_source(checkpoint, base_model)
        difference = _verify_probabilities(actual, cpu_source, verification_rows, FLOAT_TOLERANCE, question_name)
    agreement = None
    if test_rows:
        expected = _compute_probabilities(source, test_rows, question_name)
        is_multilabel = checkpoint.protocol.questions[question_name].is_multilabel
        agreement = measure_agreement(export.compute_probabilities(test_rows), expected, is_multilabel)
    return ExportReport(_list_omitted_features(source), difference, agreement)


def _select_question(checkpoint: Checkpoint, name: str | None) -> str:
    names = list(checkpoint.protocol.questions)
    if name is None and len(names) == 1:
        return names[0]
    if name is None:
        raise InputError(
            f"a sequence classifier answers one question. Pass --question with one of {format_list(names)}."
        )
    if name not in names:
        raise InputError(f"--question must be one of {format_list(names)}, got {name!r}.")
    return name


def _list_omitted_features(source: Decider) -> list[str]:
    """List what a format that runs without `Decider` omits."""
    checkpoint = source.checkpoint
    has_feature = {
        "abstention": True,
        "out-of-scope detection": DETECTOR_WEIGHTS in checkpoint.files,
        "guarantees": bool(checkpoint.calibration.guarantees),
        "TF-IDF logits": TFIDF_WEIGHTS in checkpoint.files,
        "replies": source.has_replies,
        "the length check": True,
    }
    return [feature for feature, is_present in has_feature.items() if is_present]


def _load_source(checkpoint: Checkpoint, base_model: str | None, device: str = "cpu") -> Decider:
    return Decider.from_pretrained(
        checkpoint.folder, quantize_bits="none", device=device, compile=False, truncate=True, base_model=base_model
    )


def _create_verification_rows(source: Decider) -> list[Row]:
    """Return texts of many lengths, since a traced graph can be correct at one shape and wrong at another."""
    words = [format_label_words(label) for label in source.labels[:8]]
    texts = [*words, "Can you help me?", "你好，世界！ 10⁹ café", "Line one.\nLine two."]
    texts += [" and then ".join((words * count)[:count]) for count in (5, 20, 90)]
    reads_instructions = source.checkpoint.inputs.instruction_count > 1
    rows = [
        build_row("a verification text", "Read this first." if reads_instructions and index % 2 else "", text)
        for index, text in enumerate(texts)
    ]
    prompts = source.renderer.render(rows)
    return [row for row, prompt in zip(rows, prompts, strict=True) if not prompt.truncated]


def _compute_probabilities(decider: Decider, rows: Sequence[Row], question_name: str | None = None) -> np.ndarray:
    """Return [rows, labels] for one question, or by default for all of them side by side."""
    names = [question_name] if question_name else list(decider.protocol.questions)
    decisions = decider.decide_batch(rows)
    return np.hstack([[list(item.answers[name].probabilities.values()) for item in decisions] for name in names])


def _compute_detector_features(decider: Decider, rows: Sequence[Row]) -> np.ndarray:
    outputs = decider.engine.compute_head_logits(decider.renderer.render(rows), FULL_PRECISION, ())
    return outputs[:, decider.protocol.logit_count :]


def _verify_probabilities(
    actual: np.ndarray, source: Decider, rows: Sequence[Row], tolerance: float, question_name: str | None = None
) -> float:
    """Return the largest difference between `actual` and the probabilities of `source`, if within `tolerance`."""
    difference = float(np.abs(actual - _compute_probabilities(source, rows, question_name)).max())
    _check_tolerance("probabilities", difference, tolerance)
    return difference


def _check_tolerance(output_name: str, difference: float, tolerance: float) -> None:
    if not difference <= tolerance:  # also true for NaN
        raise InputError(
            f"the export's {output_name} differ from the checkpoint's by {difference:.2g}, above the tolerance of "
            f"{tolerance}, so it was not kept. Try --format onnx without --quantize_bits."
        )
