"""Have a teacher model write training examples for every label of a protocol."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from finetune.cli.options import Parser
from finetune.errors import InputError
from finetune.schema.protocol_file import load_declared_protocol
from finetune.teacher.config import TeacherConfig
from finetune.utils.options import declare_option

logger = logging.getLogger(__name__)

MAX_ROWS_PER_LABEL = 10_000


@dataclass
class Options(TeacherConfig):
    protocol: str | None = declare_option(None, "a protocol file, or confirm, triage, route or supervise")
    decision_token: list[str] | None = declare_option(None, "the labels, in place of --protocol")
    rows_per_label: int = declare_option(20, "the number of examples for each label")
    out_of_scope: bool = declare_option(True, "also generate that many out-of-scope examples")
    output_file: str = declare_option("", "a JSONL file, which a later run resumes")


def run_command(argv: Sequence[str]) -> int:
    options = Parser("generate", __doc__, Options).parse_options(argv, Options)
    protocol = load_declared_protocol(options.protocol, options.decision_token)
    if protocol is None:
        raise InputError("no labels were specified. Pass --protocol FILE.")
    if not options.output_file:
        raise InputError("no output file was specified. Pass --output_file FILE.")
    if not 1 <= options.rows_per_label <= MAX_ROWS_PER_LABEL:
        raise InputError(f"--rows_per_label must be from 1 to {MAX_ROWS_PER_LABEL:,}, got {options.rows_per_label}.")
    from finetune.teacher.chat_teacher import ChatTeacher
    from finetune.teacher.generation import generate_rows
    from finetune.teacher.workers import format_token_usage

    teacher = options.create_teacher(protocol)
    if not isinstance(teacher, ChatTeacher):
        raise InputError("--teacher_api systemone cannot generate text. Use an OpenAI-compatible teacher.")
    result = generate_rows(
        teacher,
        Path(options.output_file),
        rows_per_label=options.rows_per_label,
        out_of_scope=options.out_of_scope,
        concurrency=options.teacher_concurrency,
    )
    for error in result.errors:
        logger.error(error)
    print(f"Added {result.generated_count:,} rows to {options.output_file} with {format_token_usage(teacher)}.")
    return 1 if result.errors else 0
