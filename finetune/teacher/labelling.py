"""Labelling rows with a teacher, resumably."""

import json
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from finetune.agents.log import append_row
from finetune.agents.remote import RemoteError
from finetune.errors import InputError
from finetune.schema.labels import normalize_label
from finetune.schema.protocol import Protocol
from finetune.schema.row import Row
from finetune.teacher.base import Targets, Teacher
from finetune.teacher.chat_teacher import InvalidAnswerError
from finetune.teacher.records import Record, build_record, iterate_records, lock_output_file
from finetune.teacher.workers import create_progress_bar, start_workers, update_progress_bar
from finetune.utils.atomic_io import write_file_atomically

MAX_CONSECUTIVE_OUTAGES = 10
MAX_INITIAL_FAILURES = 50
_QUEUED_JOBS_PER_WORKER = 64

_PromptKey = tuple[str, str]


@dataclass(frozen=True)
class LabellingResult:
    labelled_count: int
    """Rows that this run added."""
    reused_count: int
    """Rows that the output file already had."""
    errors: list[str]
    """The location and cause of each row that is still unlabelled."""


def label_rows(
    rows: Sequence[Row], teacher: Teacher, output_file: Path, *, random_sample: bool, concurrency: int
) -> LabellingResult:
    """Append the teacher's labels for the rows that `output_file` lacks. Identical prompts share one request.

    Args:
        rows: The rows to label.
        teacher: Its protocol determines the questions.
        output_file: A new file, or the output of an earlier run.
        random_sample: True if `rows` were selected independently of their content.
        concurrency: The maximum number of concurrent requests.

    Raises:
        InputError: If `output_file` has other content, or the teacher answers none of the first rows.
        RemoteError: If the teacher is unavailable. The rows labelled so far are in `output_file`.
    """
    rows_by_prompt: defaultdict[_PromptKey, list[Row]] = defaultdict(list)
    for row in rows:
        rows_by_prompt[row.instruction, row.input].append(row)
    with lock_output_file(output_file):
        stored = _read_stored_records(output_file, teacher.protocol)
        reused_count = sum(min(len(stored.get(key, ())), len(group)) for key, group in rows_by_prompt.items())
        pending = [key for key, group in rows_by_prompt.items() if len(stored.get(key, ())) < len(group)]
        random.shuffle(pending)  # so that an interrupted run's output is a random sample too

        def label_prompt(key: _PromptKey) -> Exception | None:
            group = rows_by_prompt[key]
            previous = stored.get(key, [])
            try:
                record = previous[0] if previous else _request_record(teacher, group[0], random_sample)
            except (InputError, RemoteError) as error:
                return error
            for row in group[len(previous) :]:
                metadata = {"location": row.location} | ({"group": row.group} if row.group else {})
                append_row(output_file, record | metadata)
            return None

        errors: dict[_PromptKey, Exception] = {}
        outage_count = 0
        with start_workers(teacher, concurrency) as executor, create_progress_bar(len(pending)) as progress:
            outcomes = executor.map(label_prompt, pending, buffersize=concurrency * _QUEUED_JOBS_PER_WORKER)
            for request_count, (key, error) in enumerate(zip(pending, outcomes, strict=True), 1):
                update_progress_bar(progress, teacher, 1)
                if error:
                    errors[key] = error
                outage_count = outage_count + 1 if isinstance(error, RemoteError) else 0
                if outage_count == MAX_CONSECUTIVE_OUTAGES:
                    raise RemoteError(f"{error} Stopped after {outage_count} failures. Run the command again to resume")
                if len(errors) == request_count == MAX_INITIAL_FAILURES and not stored:
                    raise InputError(f"none of the first {request_count} rows was labelled. The last error: {error}")
        _finalize_output(output_file, list(rows_by_prompt), random_sample)
    messages = [f"{row.location}: {errors[key]}" for row in rows if (key := (row.instruction, row.input)) in errors]
    return LabellingResult(len(rows) - reused_count - len(messages), reused_count, messages)


def _request_record(teacher: Teacher, row: Row, random_sample: bool) -> Record:
    targets: Targets
    try:
        targets = teacher.label_row(row)
    except InvalidAnswerError:
        targets = teacher.label_row(row)
    return build_record(row, targets, teacher.protocol, "teacher", random_sample)


def _get_prompt_key(record: Record) -> _PromptKey:
    return str(record.get("instruction", "")), str(record["input"])


def _read_stored_records(path: Path, protocol: Protocol) -> dict[_PromptKey, list[Record]]:
    stored: dict[_PromptKey, list[Record]] = {}
    for record in iterate_records(path, "teacher"):
        if not _matches_protocol(record, protocol):
            raise InputError(f"{path} was labelled with other questions or labels. Pass another --output_file.")
        stored.setdefault(_get_prompt_key(record), []).append(record)
    return stored


def _matches_protocol(record: Record, protocol: Protocol) -> bool:
    labels = record.get("labels")
    if not isinstance(labels, dict) or labels.keys() != protocol.questions.keys():
        return False
    return all(
        normalize_label(str(label)) in protocol.questions[name].decisions
        for name, target in labels.items()
        for label in (target if isinstance(target, list | dict) else [target])
    )


def _finalize_output(path: Path, keys: Sequence[_PromptKey], random_sample: bool) -> None:
    """Sort this run's rows into input order, after any others."""
    indices = {key: index for index, key in enumerate(keys)}
    records = sorted(iterate_records(path, "teacher"), key=lambda record: indices.get(_get_prompt_key(record), -1))
    for record in records:
        # Leaving out the rows that an earlier run selected as difficult would bias the sample towards easy ones.
        if random_sample and _get_prompt_key(record) in indices:
            record["random_sample"] = True
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    write_file_atomically(path.resolve(), lines.encode(errors="backslashreplace"))
