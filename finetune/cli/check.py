"""Validate a data set as `train` would, without a model, and show its first rows. Errors exit 2; warnings exit 0."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from finetune.cli.options import Parser
from finetune.data.labelled_data import LabelledData
from finetune.data.options import CheckConfig
from finetune.data.validation import check_training_data
from finetune.errors import format_excerpt, format_single_line
from finetune.schema.protocol import DEFAULT_QUESTION
from finetune.schema.protocol_file import load_declared_protocol
from finetune.utils.options import declare_option

_EXAMPLE_COUNT = 3
_EXCERPT_CHARACTERS = 300


@dataclass
class Options(CheckConfig):
    json: bool = declare_option(False, "print the counts and the first rows as JSON")


def run_command(argv: Sequence[str]) -> int:
    options = Parser("check", __doc__, Options).parse_options(argv, Options)
    options.require_data()
    protocol = load_declared_protocol(options.protocol, options.decision_token)
    data = check_training_data(options.dataset_path, options.columns, protocol)
    summary = _build_summary(data)
    print(json.dumps(summary, ensure_ascii=False) if options.json else "\n".join(_format_summary(summary)))
    data.get_valid_rows()
    return 0


def _build_summary(data: LabelledData) -> dict[str, Any]:
    summary: dict[str, Any] = {"rows": data.total}
    if len(data.question_types) <= 1:
        summary["labels"] = data.counts
    summary["questions"] = {
        name: {"type": question_type, "labels": data.question_counts[name]}
        for name, question_type in data.question_types.items()
    }
    summary["out_of_scope"] = sum(row.out_of_scope for row in data.rows)
    default_instruction = data.declared_protocol.instruction if data.declared_protocol else ""
    summary["examples"] = [
        {
            "instruction": row.instruction or default_instruction,
            "input": row.input,
            "label": row.label,
            "reply": row.reply,
            "targets": row.targets,
        }
        for row in data.rows[:_EXAMPLE_COUNT]
    ]
    return summary


def _format_summary(summary: dict[str, Any]) -> Iterator[str]:
    yield f"{summary['rows']} rows"
    for name, question in summary["questions"].items():
        if name != DEFAULT_QUESTION or question["type"] != "choice":
            yield f"{format_single_line(name)} ({question['type']})"
        for label, count in question["labels"].items():
            yield f"{count:>8}  {label}"
    if summary["out_of_scope"]:
        yield f"{summary['out_of_scope']:>8}  out of scope"
    for row_number, example in enumerate(summary["examples"], 1):
        yield f"\nrow {row_number}"
        for key in ("instruction", "input", "reply"):
            if example[key]:
                yield f"  {key}: {format_excerpt(example[key], _EXCERPT_CHARACTERS)}"
        for name, target in example["targets"].items():
            labels = [label if value == 1 else f"{label} {value:.2f}" for label, value in target.items()]
            yield f"  {format_single_line(name)}: {', '.join(labels) or 'no label applies'}"
        if not example["targets"]:
            yield "  out of scope"
