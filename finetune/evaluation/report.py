"""An evaluation as one self-contained HTML page."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from finetune.errors import InputError
from finetune.evaluation.charts import draw_confidence_charts, draw_confusion_matrix, draw_training_charts
from finetune.evaluation.comparison import format_labels, get_label_names
from finetune.evaluation.scoring import Evaluation, QuestionEvaluation, format_summary
from finetune.utils.atomic_io import write_file_atomically

MAX_LISTED_ROWS = 30
MAX_CONFUSIONS = 10
CONFIDENCE_THRESHOLDS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def check_report_path(path: Path) -> None:
    """Raise `InputError` unless `path` is an HTML file that is new, empty or an earlier report."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"--report must name an .html file, got {path}.")
    if path.exists():
        with path.open("rb") as file:
            head = file.read(1000)
        if head and not (b"img-src data:; style-src" in head and b"<title>Evaluation of " in head):
            raise InputError(f"--report {path} exists and is not an earlier report. Name another file.")


def write_report(evaluation: Evaluation, summary: dict[str, Any], path: Path) -> None:
    """Write the page for `evaluation`. `summary` is its summary, with or without a `comparison`."""
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.filters["labels"] = format_labels
    environment.filters["basename"] = lambda location: Path(location).name
    template = environment.from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8"))
    html = template.render(
        name=evaluation.checkpoint.folder.resolve().name,
        summary_lines=format_summary(summary),
        rows=evaluation.rows,
        sections={
            name: summary["questions"][name] | _build_section(evaluation, part)
            for name, part in evaluation.questions.items()
        },
        has_several_questions=len(evaluation.checkpoint.protocol.questions) > 1,
        comparison=summary.get("comparison"),
        training_charts=draw_training_charts(evaluation),
        max_rows=MAX_LISTED_ROWS,
    )
    write_file_atomically(path, html.encode())


def tabulate_thresholds(part: QuestionEvaluation, is_out_of_scope: np.ndarray) -> list[dict[str, Any]]:
    """Return the coverage and accuracy that each `min_confidence` would give. `is_out_of_scope` is by row of `part`."""
    is_correct = part.is_correct
    table = []
    for threshold in CONFIDENCE_THRESHOLDS:
        is_answered = (part.predictions.confidence >= threshold) & ~is_out_of_scope
        table.append(
            {
                "threshold": threshold,
                "rows": int(is_answered.sum()),
                "coverage": float(is_answered.mean()),
                "accuracy": float(is_correct[is_answered].mean()) if is_answered.any() else None,
            }
        )
    return table


def _build_section(evaluation: Evaluation, part: QuestionEvaluation) -> dict[str, Any]:
    is_multilabel = part.question.is_multilabel
    errors = _list_errors(part)
    confusions = Counter((error["label"], error["predicted"]) for error in errors if not is_multilabel)
    return {
        "charts": draw_confidence_charts(part),
        "matrix": None if is_multilabel else draw_confusion_matrix(part),
        "thresholds": tabulate_thresholds(part, evaluation.is_out_of_scope[part.row_indices]),
        "confusions": confusions.most_common(MAX_CONFUSIONS),
        "errors": errors[:MAX_LISTED_ROWS],
    }


def _list_errors(part: QuestionEvaluation) -> list[dict[str, Any]]:
    """Return the wrong predictions, most confident first."""
    labels = part.question.labels
    predictions = part.predictions
    indices = np.flatnonzero(~part.is_correct)
    return [
        {
            "index": int(part.row_indices[index]),
            "label": get_label_names(part.targets[index], labels),
            "predicted": get_label_names(predictions.predicted[index], labels),
            "confidence": predictions.confidence[index],
            "abstained": predictions.abstained[index],
        }
        for index in indices[np.argsort(-predictions.confidence[indices], kind="stable")]
    ]
