"""A delegated task: the worker edits, the user's command checks, and a second failure rolls the edits back."""

import logging
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from finetune.agents.chat import ChatModel, Model, extract_text
from finetune.agents.delegation.approval import Attempt
from finetune.agents.delegation.backup import BACKUP_PREFIX, Backup, find_modified_paths, read_snapshot
from finetune.agents.delegation.policy import WORKER_VARIABLE
from finetune.agents.log import append_row
from finetune.agents.remote import RemoteError
from finetune.errors import InputError
from finetune.utils.atomic_io import write_file_atomically
from finetune.utils.processes import kill_child, start_module

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 2
_MAX_OUTPUT_BYTES = 4000
_MODIFIED_DURING_EDIT = "A file was modified while the worker ran, so the worker's output was discarded."


@dataclass(frozen=True)
class Assignment:
    """The task that a worker receives."""

    task: str
    files: list[Path]
    error: str = ""
    """The previous attempt's error. Its edits are still in the files."""


Worker = Callable[[Assignment], float | None]
"""Edits only the assignment's files. Returns its cost, or None to use the elapsed seconds."""


@dataclass(frozen=True)
class Handover:
    """The result of `Delegator.delegate`. `tries` is the attempt count, and `error` is from the last attempt."""

    passed: bool
    tries: int
    error: str
    backup_directory: Path | None = None
    """After a failure, the copies that were kept because a user's content may exist nowhere else."""


class Delegator:
    """Runs a worker on a task, verifies its edits with a command, and rolls them back on failure."""

    def __init__(
        self,
        worker: Worker | str,
        model: str,
        check: str | Sequence[str],
        *,
        log: str | os.PathLike[str],
        folder: str | os.PathLike[str] = ".",
        check_timeout: float = 600.0,
    ) -> None:
        """Create a delegator.

        Args:
            worker: A `Worker`, or the URL of an OpenAI-compatible server.
            model: The worker model's name, for the server and the log.
            check: A shell command or an argument list. Exit status 0 accepts the edits.
            log: The JSONL file to which each attempt is appended, in the format of `finetune approve`.
            folder: The project directory.
            check_timeout: Seconds after which `check` is killed.
        """
        self._worker = file_editor(ChatModel(worker, model, temperature=0)) if isinstance(worker, str) else worker
        self._model_name = model
        self._check_command = check
        self._log_path = log
        self._check_timeout = check_timeout
        self.directory = Path(folder).resolve()

    def delegate(
        self,
        task: str,
        files: Iterable[str | os.PathLike[str]],
        task_type: str = "edit",
        *,
        task_id: str | None = None,
        baseline_cost: float | None = None,
    ) -> Handover:
        """Have the worker edit `files`, and keep its edits only if the check passes.

        Args:
            task: The change, in full.
            files: The files to change or create, inside `folder`.
            task_type: The type to log the attempts under.
            task_id: The ID to log them under. By default, a hash of `task` and `files`.
            baseline_cost: What the main agent would spend on the task.

        Returns:
            The outcome. After a failure the files are restored, except those that another program has modified.

        Raises:
            InputError: `files` is empty, or names a directory or a path outside `folder`.
        """
        paths = list(dict.fromkeys((self.directory / name).resolve() for name in files))
        if not paths or not all(path.is_relative_to(self.directory) and not path.is_dir() for path in paths):
            raise InputError(f"files must name one or more files inside {self.directory}, got {list(map(str, paths))}.")
        task_id = task_id or sha256(repr((task, sorted(paths))).encode()).hexdigest()[:16]
        for directory in self.directory.glob(f"{BACKUP_PREFIX}*/"):
            logger.warning("%s holds another delegated task's backup. Delete it once it is not needed.", directory)
        backup = Backup.create(self.directory, paths)
        error = ""
        passed = False
        watchdog = start_module(f"{__package__}.watchdog", [str(backup.directory)])
        try:
            for attempt_count in range(1, MAX_ATTEMPTS + 1):
                cost, error = self._run_attempt(Assignment(task, paths, error), backup)
                # The main agent would have done the task once, so a retry adds to the worker's cost alone.
                baseline = baseline_cost if attempt_count == 1 or baseline_cost is None else 0.0
                attempt = Attempt(self._model_name, task_type, task_id, not error, cost, baseline)
                append_row(self._log_path, attempt.to_dict())
                passed = attempt.passed
                if passed or find_modified_paths(backup.snapshots[-1]):  # a retry would overwrite the modification
                    break
        except RemoteError as exception:  # an outage says nothing about the model, so it is not logged
            error = f"The worker is unavailable: {exception}"
        finally:
            conflicts = [] if passed else backup.roll_back()
            kill_child(watchdog)
        if passed:
            backup.delete()
        if conflicts:
            error += f"\nModified by another program, and not restored: {', '.join(map(str, conflicts))}."
        return Handover(passed, attempt_count, error, backup.directory if backup.directory.exists() else None)

    def _run_attempt(self, assignment: Assignment, backup: Backup) -> tuple[float, str]:
        start_time = time.perf_counter()
        cost = None
        error = ""
        try:
            if isinstance(self._worker, FileEditor):
                backup.write_files(self._worker.generate_contents(assignment))
            else:
                with backup.record_untracked_writes():
                    cost = self._worker(assignment)
        except RemoteError:
            raise
        except Exception as exception:
            error = f"The worker failed: {exception}"
        if cost is None or type(cost) not in (int, float):
            cost = time.perf_counter() - start_time
        if not error and find_modified_paths(backup.snapshots[-1]):
            error = _MODIFIED_DURING_EDIT
        if not error and backup.snapshots[-1] == backup.snapshots[0]:
            error = "No file was changed."
        return cost, error or self._run_check(backup)

    def _run_check(self, backup: Backup) -> str:
        # A .pyc file is validated by size and mtime in seconds, so it could hide a quick retry of the same size.
        environment = os.environ | {WORKER_VARIABLE: "1", "PYTHONDONTWRITEBYTECODE": "1"}
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                self._check_command,
                shell=isinstance(self._check_command, str),
                cwd=self.directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                backup.record_check_process(process.pid)
                if process.wait(self._check_timeout) == 0:
                    return ""
            except subprocess.TimeoutExpired:
                return f"The check did not end in {self._check_timeout:g} seconds."
            finally:
                kill_child(process)
            output_size = output.seek(0, os.SEEK_END)
            output.seek(max(0, output_size - _MAX_OUTPUT_BYTES))
            return f"The check failed. Its output ends:\n{output.read().decode(errors='replace')}"


@dataclass(frozen=True)
class FileEditor:
    """A worker that has a chat model rewrite one whole file at a time, which small models do best."""

    model: Model

    def __call__(self, assignment: Assignment) -> None:
        snapshot = read_snapshot(assignment.files)
        contents = self.generate_contents(assignment)
        if find_modified_paths(snapshot):
            raise InputError(_MODIFIED_DURING_EDIT)
        for path, content in contents.items():
            write_file_atomically(path, content)

    def generate_contents(self, assignment: Assignment) -> dict[Path, bytes]:
        """Return each file's new content, and write nothing."""
        return {path: self._generate_content(path, assignment) for path in assignment.files}

    def _generate_content(self, path: Path, assignment: Assignment) -> bytes:
        content = path.read_bytes().decode() if path.exists() else ""
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
        feedback = f"\n\nThe last try failed:\n{assignment.error}" if assignment.error else ""
        prompt = (
            f"{path.name}:\n{fence}\n{content.rstrip()}\n{fence}\n\n{assignment.task}{feedback}\n\n"
            f"Answer with the whole of {path.name} after the change, in one code block."
        )
        response = extract_text(self.model([{"role": "user", "content": prompt}], [])).replace("\r\n", "\n")
        if not (block := re.search(r"^(`{3,})[^`\n]*\n(.*?)^\1[ \t]*$", response, re.DOTALL | re.MULTILINE)):
            raise InputError(f"the answer for {path.name} holds no whole code block.")
        if "\n```" in response[block.end() :]:  # the first block may be an excerpt, or end at a fence inside the file
            raise InputError(
                f"the answer for {path.name} holds several code blocks. Write one, "
                "with a longer fence than any inside the file."
            )
        return (block[2].replace("\n", "\r\n") if "\r\n" in content else block[2]).encode()


def file_editor(model: Model) -> Worker:
    """Create a worker from a chat model.

    Args:
        model: A `ChatModel`, or a callable from messages and tools to the next message.

    Returns:
        A worker that asks `model` for the new content of each file.
    """
    return FileEditor(model)
