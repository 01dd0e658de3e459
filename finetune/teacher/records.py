"""The JSONL files of teacher-made training rows. They are appended to, so an interruption loses no paid answer."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from finetune.errors import InputError
from finetune.schema.protocol import Protocol, Question
from finetune.schema.row import Row, Target
from finetune.teacher.base import Targets, strip_brackets

Record = dict[str, Any]

_RECORD_PREFIX = b'{"label_source": "'  # identifies a line that this module wrote, even a truncated one
_MIN_PROBABILITY = 1e-3


def build_record(row: Row, targets: Targets, protocol: Protocol, label_source: str, random_sample: bool) -> Record:
    """Return a training row. With no `targets`, it is an out-of-scope example."""
    record: Record = {"label_source": label_source, "random_sample": random_sample}
    if row.instruction:
        record["instruction"] = row.instruction
    record["input"] = row.input
    if not targets:
        return record | {"out_of_scope": True}
    labels = {name: _serialize_target(target, protocol.questions[name]) for name, target in targets.items()}
    return record | {"labels": labels}


def _serialize_target(target: Target, question: Question) -> Any:
    probabilities = {
        strip_brackets(label): round(probability, 6)
        for label, probability in sorted(target.items(), key=lambda item: -item[1])
        if probability >= min(_MIN_PROBABILITY, 1 / len(question.labels) / 2)
    }
    if question.is_multilabel:
        return list(probabilities) if all(p > 1 - _MIN_PROBABILITY for p in probabilities.values()) else probabilities
    if len(probabilities) == 1:
        (name,) = probabilities
        return name == "TRUE" if question.type == "boolean" else name
    total = sum(probabilities.values())
    return {name: round(probability / total, 6) for name, probability in probabilities.items()}


def iterate_records(path: Path, label_source: str) -> Iterator[Record]:
    """Create `path` or yield its rows, and remove a last line that an interrupted write left incomplete.

    Raises:
        InputError: If `path` has a line that is not a row with this `label_source`. It is then left unchanged.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.touch(0o600)
    expected_prefix = _RECORD_PREFIX + label_source.encode()
    with path.open("r+b") as file:
        for line_number, line in enumerate(file, 1):
            try:
                record = json.loads(line)
            except ValueError, RecursionError:
                record = None
            if isinstance(record, dict) and record.get("label_source") == label_source and "input" in record:
                yield record
                if not line.endswith(b"\n"):
                    file.write(b"\n")
            elif not line.endswith(b"\n") and line.startswith(expected_prefix):
                file.truncate(file.tell() - len(line))
            elif line.strip():
                raise InputError(
                    f'{path}:{line_number}: this is not a row with "label_source": "{label_source}", so the file is '
                    "not this command's output. Pass another path."
                )


@contextmanager
def lock_output_file(path: Path) -> Iterator[None]:
    """Prevent two runs from paying for the same rows."""
    if path.suffix.lower() in (".csv", ".tsv", ".json", ".parquet"):
        raise InputError(f"{path}: a teacher's rows are written as JSONL. Pass a path that ends in .jsonl.")
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_path = path.with_name(f".{path.name}.lock")
    try:
        lock = FileLock(lock_path).acquire(timeout=0)
    except Timeout:
        raise InputError(f"{path}: another process is writing this file. Wait for it, or pass another path.") from None
    with lock:
        try:
            yield
        finally:
            if os.name == "posix":  # Windows cannot delete an open file, and filelock does so on release
                lock_path.unlink(missing_ok=True)
