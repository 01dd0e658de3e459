"""List the rows whose labels are probably wrong, worst first, each with a suggested label."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.cli.options import Parser
from finetune.data.options import CheckConfig
from finetune.data.validation import load_labelled_rows
from finetune.errors import InputError, format_excerpt
from finetune.schema.protocol import Protocol
from finetune.schema.protocol_file import load_declared_protocol
from finetune.teacher.spreadsheet import get_label_columns, require_new_file, write_new_file, write_rows_as_csv
from finetune.utils.options import declare_option

if TYPE_CHECKING:
    from finetune.teacher.audit import Suspect

logger = logging.getLogger(__name__)


@dataclass
class Options(CheckConfig):
    model_name_or_path: str = declare_option("sentence-transformers/all-MiniLM-L6-v2", "the embedding model")
    device: str = declare_option("auto", "auto, cpu, cuda or cuda:N")
    max_rows: int | None = declare_option(None, "list at most this many rows")
    output_file: str | None = declare_option(None, "also write the list to this new file, as CSV or else JSONL")
    json: bool = declare_option(False, "print one JSON object for each suspect row")


def run_command(argv: Sequence[str]) -> int:
    options = Parser("audit", __doc__, Options).parse_options(argv, Options)
    options.require_data()
    if options.max_rows is not None and options.max_rows < 1:
        raise InputError(f"--max_rows must be at least 1, got {options.max_rows}.")
    if options.output_file:
        require_new_file(Path(options.output_file))
    declared_protocol = load_declared_protocol(options.protocol, options.decision_token)
    data = load_labelled_rows(options.dataset_path, options.columns, declared_protocol)
    rows = [row for row in data.get_valid_rows() if row.targets]
    from finetune.retrieval.embedder import Embedder
    from finetune.teacher.audit import FOLD_COUNT, embed_rows, find_suspects

    if len(rows) < FOLD_COUNT:
        raise InputError(f"an audit needs at least {FOLD_COUNT} labelled rows, got {len(rows)}.")
    embedder = Embedder.from_pretrained(options.model_name_or_path, device=options.device, compile=False)
    suspects = find_suspects(rows, embed_rows(rows, embedder), data.protocol)
    logger.info(f"{len(suspects):,} labels in {len(rows):,} rows differ from their out-of-fold predictions.")
    suspects = suspects[: options.max_rows]
    has_several_files = len({row.location.rpartition(":")[0] for row in rows}) > 1
    entries = [_describe_suspect(suspect, data.protocol, has_several_files) for suspect in suspects]
    if options.output_file:
        _write_suspects(Path(options.output_file), suspects, entries, data.protocol)
    for suspect, entry in zip(suspects, entries, strict=True):
        print(json.dumps(entry, ensure_ascii=False) if options.json else _format_suspect(suspect, data.protocol))
    return 0


def _describe_suspect(suspect: Suspect, protocol: Protocol, has_several_files: bool) -> dict[str, Any]:
    path, _, line = suspect.row.location.rpartition(":")
    entry = {
        "line": int(line) if line.isdigit() else None,
        "label": suspect.label,
        "suggested": suspect.suggested,
        "confidence": suspect.confidence,
    }
    if len(protocol.questions) > 1:
        entry["question"] = suspect.question_name
    if has_several_files:
        entry["file"] = path
    return entry


def _format_labels(labels: str | list[str]) -> str:
    return labels if isinstance(labels, str) else json.dumps(labels, ensure_ascii=False)


def _format_suspect(suspect: Suspect, protocol: Protocol) -> str:
    question = f"{suspect.question_name} " if len(protocol.questions) > 1 else ""
    change = f"{_format_labels(suspect.label)} -> {_format_labels(suspect.suggested)}"
    return f"{suspect.row.location}: {question}{change} ({suspect.confidence:.2f}) {format_excerpt(suspect.row.input)}"


def _write_suspects(
    path: Path, suspects: Sequence[Suspect], entries: Sequence[dict[str, Any]], protocol: Protocol
) -> None:
    rows = [suspect.row for suspect in suspects]
    if path.suffix.lower() != ".csv":
        records = (entry | {"input": row.input} for entry, row in zip(entries, rows, strict=True))
        write_new_file(path, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
        return
    label_columns = get_label_columns(protocol)
    cells = [
        {
            label_columns[suspect.question_name]: _format_labels(suspect.label),
            "suggested": _format_labels(suspect.suggested),
            "confidence": f"{suspect.confidence:.0%}",
        }
        for suspect in suspects
    ]
    write_rows_as_csv(path, rows, cells, [*label_columns.values(), "suggested", "confidence"], random_sample=False)
