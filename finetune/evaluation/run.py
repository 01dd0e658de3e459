"""`finetune.evaluate`, which the command of the same name calls."""

import os
from pathlib import Path
from typing import Any

from finetune.checkpoint.format import Checkpoint
from finetune.data.options import DataConfig
from finetune.data.readers import DataSource
from finetune.data.validation import load_labelled_rows
from finetune.errors import InputError, format_list
from finetune.evaluation.comparison import compare_decisions
from finetune.evaluation.scoring import evaluate_rows
from finetune.inference.decider import Decider

Model = str | os.PathLike[str] | Decider


def evaluate(
    model: Model,
    data: DataSource,
    *,
    text_column: list[str] | str | None = None,
    label_column: list[str] | str | None = None,
    reply_column: str | None = None,
    group_column: str | None = None,
    compare_to: Model | None = None,
    report: str | os.PathLike[str] | None = None,
    **load_options: Any,
) -> dict[str, Any]:
    """Score a model on labelled rows.

    Args:
        model: A `Decider`, or a checkpoint's directory or Hub id.
        data: A path, a list of paths, a list of dicts, a pandas DataFrame or a `datasets.Dataset`.
        text_column: The input columns. By default they are detected, like the other columns.
        label_column: The label column, or one column for each question.
        reply_column: A column of replies, which is not scored.
        group_column: Rows with the same value here count as one in the interval and the p-value.
        compare_to: Another model, for a paired test on the same rows. Its labels may differ.
        report: The path of an HTML report to write.
        **load_options: Keywords of `Decider.from_pretrained`, for the models that are not loaded yet.

    Returns:
        The summary that `finetune evaluate --json` prints.

    Raises:
        InputError: If a model, a row or an option is invalid, or `report` exists and is not an earlier report.
    """
    config = DataConfig(data, text_column, label_column, reply_column, group_column)
    config.require_data()
    if load_options and isinstance(model, Decider) and isinstance(compare_to, Decider | None):
        raise InputError(
            f"{format_list(list(load_options))} cannot be applied to a loaded Decider. "
            "Pass it to Decider.from_pretrained, or pass the checkpoint's path as model."
        )
    if report:
        from finetune.evaluation.report import check_report_path, write_report  # matplotlib is slow to import

        check_report_path(Path(report))
    protocol = _load_checkpoint("model", model).protocol
    if compare_to is not None:
        _load_checkpoint("compare_to", compare_to)  # fail before the slow work
    rows = load_labelled_rows(config.dataset_path, config.columns, protocol, split="test").get_valid_rows()
    evaluation = evaluate_rows(_load_decider(model, load_options), rows)
    summary = evaluation.summarize()
    if compare_to is not None:
        other_decisions = _load_decider(compare_to, load_options).decide_batch(rows)
        summary["comparison"] = compare_decisions(evaluation, other_decisions)
    if report:
        write_report(evaluation, summary, Path(report))
    return summary


def _load_checkpoint(parameter: str, model: Model) -> Checkpoint:
    if isinstance(model, Decider):
        return model.checkpoint
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"{parameter} must be a Decider or a checkpoint's path, got {type(model).__name__}.")
    return Checkpoint.load(model)


def _load_decider(model: Model, load_options: dict[str, Any]) -> Decider:
    return model if isinstance(model, Decider) else Decider.from_pretrained(model, **load_options)
