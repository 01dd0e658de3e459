"""The report's charts, as SVG in data URLs. Inside an image, a label's text cannot become markup."""

import base64
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from finetune.evaluation.scoring import Evaluation, QuestionEvaluation, list_confidences
from finetune.stats.metrics import compute_reliability

MAX_MATRIX_LABELS = 80
_SIZE_INCHES = (4.8, 3.4)
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_BLUE = "#2166ac"
_RED = "#b2182b"
_GREY = "#999999"


@dataclass(frozen=True)
class Chart:
    title: str
    url: str
    caption: str


def draw_confidence_charts(part: QuestionEvaluation) -> list[Chart]:
    return [
        _render_chart("Reliability", _plot_reliability, part),
        _render_chart("Accuracy by coverage", _plot_coverage, part),
    ]


def draw_confusion_matrix(part: QuestionEvaluation) -> Chart:
    side = 4.5 + 0.115 * min(len(part.question.labels), MAX_MATRIX_LABELS)
    return _render_chart("Confusion matrix", _plot_confusion_matrix, part, (side, side))


def draw_training_charts(evaluation: Evaluation) -> list[Chart]:
    """Return the charts for which the checkpoint has data. A head that was fitted directly has no loss curve."""
    record = evaluation.checkpoint.training
    charts = []
    if record.get("accuracy_by_layer"):
        charts.append(_render_chart("Accuracy by layer", _plot_layer_accuracy, evaluation))
    if record.get("curve"):
        charts.append(_render_chart("Loss", plot_loss_curves, record["curve"]))
    return charts


def _render_chart[Data](
    title: str, plot: Callable[[Axes, Data], str], data: Data, size: tuple[float, float] = _SIZE_INCHES
) -> Chart:
    """`plot` draws `data` and returns the caption."""
    svg = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        figure = Figure(size, layout="constrained")
        caption = plot(figure.subplots(), data)
        figure.savefig(svg, format="svg")
    return Chart(title, "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode(), caption)


def _plot_reliability(axes: Axes, part: QuestionEvaluation) -> str:
    bins = compute_reliability(*list_confidences(part))
    axes.plot([0, 1], [0, 1], "--", color=_GREY)
    axes.scatter(bins.confidence, bins.accuracy, 12 + 300 * bins.counts / bins.counts.sum(), _BLUE)
    axes.set(xlabel="Confidence", ylabel="Accuracy")
    note = " Each label of each row counts as one prediction." if part.question.is_multilabel else ""
    return (
        "Predictions in bins of confidence, with an area that grows with their count. A calibrated model is on the "
        f"diagonal, and an overconfident one below it.{note}"
    )


def _plot_coverage(axes: Axes, part: QuestionEvaluation) -> str:
    is_correct = part.is_correct[np.argsort(-part.predictions.confidence, kind="stable")]
    row_count = len(is_correct)
    counts = np.unique(np.linspace(max(1, row_count // 50), row_count, 300).astype(int))
    axes.plot(counts / row_count, is_correct.cumsum()[counts - 1] / counts, color=_BLUE)
    axes.set(xlabel="Coverage", ylabel="Accuracy", xlim=(0, 1))
    axes.set_ylim(top=1.005)
    return "Accuracy on the most confident fraction of the rows. It shows what abstaining on the others would gain."


def _plot_layer_accuracy(axes: Axes, evaluation: Evaluation) -> str:
    checkpoint = evaluation.checkpoint
    accuracies = checkpoint.training["accuracy_by_layer"]
    layer = checkpoint.architecture.decision_layer
    axes.plot(list(map(int, accuracies)), list(accuracies.values()), "o-", color=_BLUE, label="linear probe")
    axes.axvline(layer, linestyle="--", color=_RED, label="decision layer")
    axes.set(xlabel="Layer", ylabel="Accuracy", xlim=(0, checkpoint.training["model_layers"] + 1), ylim=(0, 1.05))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return f"Linear probes on the frozen base model, on a sample of the training rows. The head reads layer {layer}."


def plot_loss_curves(axes: Axes, curve: list[dict[str, float]]) -> str:
    """Plot the training objective on both splits. `eval_loss` is calibrated and unsmoothed, so it is left out."""
    for key, name, style, color in (("loss", "training", "-", _BLUE), ("eval_objective", "held out", "o-", _RED)):
        if entries := [entry for entry in curve if key in entry]:
            steps = [entry["step"] for entry in entries]
            axes.plot(steps, [entry[key] for entry in entries], style, color=color, label=name)
    axes.set(xlabel="Step", ylabel="Loss", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if axes.lines:
        axes.legend(frameon=False)
    if not any("eval_objective" in entry for entry in curve):
        return "The loss on the training rows. This checkpoint did not record the same loss on held-out rows."
    return (
        "The same loss on the training and the held-out rows. A held-out curve that rises while the other falls "
        "indicates overfitting. Label smoothing keeps both above 0."
    )


def _plot_confusion_matrix(axes: Axes, part: QuestionEvaluation) -> str:
    labels = part.question.labels
    targets = part.targets
    predicted = part.predictions.predicted
    is_wrong = ~part.is_correct
    error_counts = np.bincount(np.concatenate([targets[is_wrong], predicted[is_wrong]]), minlength=len(labels))
    shown = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_MATRIX_LABELS])
    is_shown = np.isin(targets, shown) & np.isin(predicted, shown)
    counts = np.zeros((len(shown), len(shown)), dtype=int)
    np.add.at(counts, (shown.searchsorted(targets[is_shown]), shown.searchsorted(predicted[is_shown])), 1)
    font_size = 10 if len(shown) <= 20 else 7
    diagonal = np.eye(len(shown), dtype=bool)
    for mask, colors in ((~diagonal, "Blues"), (diagonal, "Reds")):
        scale = LogNorm(0.4, 8 * counts[~mask].max(initial=1))  # light enough for black text
        axes.imshow(np.ma.masked_where(mask | (counts == 0), counts), cmap=colors, norm=scale, interpolation="none")
    for row, column in np.argwhere(counts).tolist():
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", size=font_size - 1)
    names = [labels[index] if len(labels[index]) <= 34 else labels[index][:32] + "…]" for index in shown]
    axes.set_xticks(range(len(shown)), names, rotation=90, size=font_size)
    axes.set_yticks(range(len(shown)), names, size=font_size)
    axes.set(xlabel="Predicted", ylabel="Labelled")
    note = f" It shows the {len(shown)} of {len(labels):,} labels with most errors." if len(shown) < len(labels) else ""
    return f"Row counts by label and prediction: correct in blue, errors in red.{note}"
