"""Label rows with a teacher model. Without --teacher, write the rows as a CSV file for a person to label."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from finetune.cli.options import DeciderOptions, Parser
from finetune.data.columns import Columns
from finetune.data.options import DataConfig
from finetune.data.rows import read_rows
from finetune.errors import InputError
from finetune.schema.protocol import Protocol
from finetune.schema.protocol_file import load_declared_protocol
from finetune.schema.row import Row
from finetune.teacher.base import apply_trained_instruction
from finetune.teacher.config import TeacherConfig
from finetune.teacher.selection import sample_rows, select_uncertain_rows
from finetune.teacher.spreadsheet import get_label_columns, require_new_file, write_rows_as_csv
from finetune.utils.options import declare_option

logger = logging.getLogger(__name__)


@dataclass
class Options(DeciderOptions, TeacherConfig):
    dataset_path: str = declare_option("", "the rows to label, in any format that train reads, or one text per line")
    text_column: list[str] | None = declare_option(None, "the input columns, each a name or an index from 0")
    group_column: str | None = declare_option(None, "a column to copy to each teacher row, as `group`")
    protocol: str | None = declare_option(None, "the questions to ask; by default those of --model_path")
    decision_token: list[str] | None = declare_option(None, "the labels, in place of --protocol")
    output_file: str = declare_option("", "a JSONL file, which a later run resumes; without --teacher, a new CSV file")
    max_rows: int | None = declare_option(
        None, "label only this many rows: those that --model_path is least certain of, or else a random sample"
    )


def run_command(argv: Sequence[str]) -> int:
    options = Parser("label", __doc__, Options).parse_options(argv, Options)
    output_file = _validate_options(options)
    protocol = load_declared_protocol(options.protocol, options.decision_token)
    if protocol is None and not options.model_path:
        raise InputError("no labels were specified. Pass --protocol FILE, or --model_path to use a checkpoint's.")
    config = DataConfig(options.dataset_path, options.text_column, group_column=options.group_column)
    config.require_data()
    rows = _read_unlabelled_rows(options.dataset_path, config.columns)
    exceeds_budget = options.max_rows is not None and options.max_rows < len(rows)
    is_random_sample = not (exceeds_budget and options.model_path)
    if options.model_path:
        decider = options.load_decider()
        protocol = protocol or decider.protocol
        rows = [apply_trained_instruction(row, decider, protocol) for row in rows]
    if options.max_rows is not None and is_random_sample:
        rows = sample_rows(rows, options.max_rows)
    elif options.max_rows is not None:
        rows = select_uncertain_rows(rows, decider, options.max_rows)
    assert protocol
    if not options.teacher:
        _write_spreadsheet(rows, protocol, output_file, is_random_sample)
        return 0
    return _label_with_teacher(rows, protocol, options, is_random_sample)


def _validate_options(options: Options) -> Path:
    if not options.output_file:
        raise InputError("no output file was specified. Pass --output_file FILE.")
    if options.max_rows is not None and options.max_rows < 1:
        raise InputError(f"--max_rows must be at least 1, got {options.max_rows}.")
    output_file = Path(options.output_file)
    if output_file.resolve() == Path(options.dataset_path).resolve():
        raise InputError("--output_file is the same file as --dataset_path. Pass another path.")
    if options.teacher:
        options.validate_teacher_options()
    elif output_file.suffix.lower() != ".csv":
        raise InputError(f"pass --teacher URL, or an --output_file ending in .csv to label by hand, got {output_file}.")
    else:
        require_new_file(output_file)
    return output_file


def _read_unlabelled_rows(dataset_path: str, columns: Columns) -> list[Row]:
    rows = list(read_rows(dataset_path, columns, labelled=False))
    if errors := [f"{row.location}: {row.error}" for row in rows if row.error]:
        raise InputError("\n".join(errors))
    if not rows:
        raise InputError(f"{dataset_path}:1: there are no rows. Check the path.")
    return rows


def _write_spreadsheet(rows: Sequence[Row], protocol: Protocol, output_file: Path, is_random_sample: bool) -> None:
    columns = list(get_label_columns(protocol).values())
    write_rows_as_csv(output_file, rows, [{}] * len(rows), columns, is_random_sample)
    print(f"Wrote {len(rows):,} rows to {output_file}. Fill in: {', '.join(columns)}. Save it as CSV UTF-8.")


def _label_with_teacher(rows: Sequence[Row], protocol: Protocol, options: Options, is_random_sample: bool) -> int:
    from finetune.teacher.labelling import label_rows
    from finetune.teacher.workers import format_token_usage

    teacher = options.create_teacher(protocol)
    output_file = Path(options.output_file)
    result = label_rows(
        rows, teacher, output_file, random_sample=is_random_sample, concurrency=options.teacher_concurrency
    )
    for error in result.errors:
        logger.error(error)
    print(
        f"Labelled {result.labelled_count:,} rows with {format_token_usage(teacher)}. "
        f"{output_file} already had {result.reused_count:,}."
    )
    if result.errors:
        logger.error(f"{len(result.errors):,} rows were not labelled. Run the command again to retry only those.")
    return 1 if result.errors else 0
