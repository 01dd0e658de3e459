"""Score a checkpoint on labelled rows. Exits 1 if a score that you set is not reached."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

from finetune.cli.options import DeciderOptions, Parser
from finetune.data.options import DataConfig
from finetune.errors import InputError
from finetune.utils.options import declare_option

logger = logging.getLogger(__name__)

_MAX_LISTED_CHANGES = 20


@dataclass
class Options(DataConfig, DeciderOptions):
    compare_to: str | None = declare_option(None, "another checkpoint, for a paired test on the same rows")
    report: str | None = declare_option(None, "write a self-contained page to this .html file")
    min_accuracy: float = declare_option(0.0, "fail if accuracy or label_accuracy is below this fraction")
    min_macro_f1: float = declare_option(0.0, "fail below this fraction")
    require_promises: bool = declare_option(False, "fail if a promise is not met on these rows")
    json: bool = declare_option(False, "print the scores as JSON")


def run_command(argv: Sequence[str]) -> int:
    options = Parser("evaluate", __doc__, Options).parse_options(argv, Options)
    options.require_data()
    floors = {
        "accuracy": options.min_accuracy,
        "label_accuracy": options.min_accuracy,
        "macro_f1": options.min_macro_f1,
    }
    if not all(0 <= floor <= 1 for floor in floors.values()):
        raise InputError("--min_accuracy and --min_macro_f1 are fractions. Give 0.9 for 90%.")
    from finetune.evaluation.run import evaluate
    from finetune.evaluation.scoring import format_guarantee_outcome

    arguments = {field.name: getattr(options, field.name) for field in fields(DataConfig) + fields(DeciderOptions)}
    del arguments["model_path"], arguments["dataset_path"]
    summary = evaluate(
        options.require_model_path(),
        options.dataset_path,
        compare_to=options.compare_to or None,
        report=options.report,
        **arguments,
    )
    print(json.dumps(summary, ensure_ascii=False) if options.json else "\n".join(_format_lines(summary)))
    failures = [
        f"{name} {summary[name]:.4f} is below {floor}." for name, floor in floors.items() if summary[name] < floor
    ]
    if options.require_promises:
        failures += [format_guarantee_outcome(outcome) for outcome in summary["promises"] if not outcome["met"]]
    for failure in failures:
        logger.error(failure)
    return 1 if failures else 0


def _format_lines(summary: dict[str, Any]) -> Iterator[str]:
    from finetune.evaluation.scoring import format_summary

    yield from format_summary(summary)
    for name, question in summary["questions"].items():
        if len(summary["questions"]) > 1 or question["type"] == "multilabel":
            yield f"\n{name}: accuracy {question['accuracy']:.1%}, micro F1 {question['micro_f1']:.3f}"
        yield "\nprecision  recall   rows"
        for label, metrics in question["per_label"].items():
            yield f"{metrics['precision']:>9.3f}{metrics['recall']:>8.3f}{metrics['support']:>7}  {label}"
    if "comparison" in summary:
        for kind in ("fixed", "broken"):
            yield from _format_changes(kind, summary["comparison"][kind], len(summary["questions"]) > 1)


def _format_changes(kind: str, changes: list[dict[str, Any]], has_several_questions: bool) -> Iterator[str]:
    from finetune.evaluation.comparison import format_labels

    yield f"\n{kind.capitalize()}: {len(changes):,}"
    for change in changes[:_MAX_LISTED_CHANGES]:
        question = f" {change['question']}:" if has_several_questions else ""
        label, other, predicted = (format_labels(change[key]) for key in ("label", "other", "predicted"))
        yield f"  {change['row']}:{question} {other} -> {predicted}, labelled {label}"
    if len(changes) > _MAX_LISTED_CHANGES:
        yield f"  and {len(changes) - _MAX_LISTED_CHANGES:,} more, which --json lists"
