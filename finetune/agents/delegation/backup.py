"""On-disk copies of a delegated task's files, and a rollback that reverts only the worker's writes."""

import json
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from finetune.utils.atomic_io import apply_journal, write_file_atomically, write_files_atomically

BACKUP_PREFIX = ".delegation-"
_STATE_FILE = "state.json"

Snapshot = dict[Path, bytes | None]
"""Each file's content, or None if it does not exist."""


def read_snapshot(paths: Iterable[Path]) -> Snapshot:
    return {path: path.read_bytes() if path.is_file() else None for path in paths}


def find_modified_paths(snapshot: Snapshot) -> list[Path]:
    return [path for path, content in read_snapshot(snapshot).items() if content != snapshot[path]]


@dataclass
class Backup:
    """Every change is saved to `directory`, so that another process can roll back if this one dies."""

    directory: Path
    snapshots: list[Snapshot]
    """The original files, then the files after each attempt."""
    file_modes: dict[str, int] = field(default_factory=dict)
    has_untracked_writes: bool = False
    """A callable worker has run. Its writes cannot be told from a user's, so the rollback keeps their copies."""
    is_worker_writing: bool = False
    check_process: tuple[int, float] | None = None
    """The PID and creation time of the most recent check."""

    @classmethod
    def create(cls, project_directory: Path, paths: Iterable[Path]) -> Backup:
        original = read_snapshot(paths)
        file_modes = {str(path): stat.S_IMODE(path.stat().st_mode) for path in original if path.is_file()}
        project_directory.mkdir(parents=True, exist_ok=True)
        backup = cls(Path(tempfile.mkdtemp(prefix=BACKUP_PREFIX, dir=project_directory)), [original], file_modes)
        backup._save_state()
        return backup

    @classmethod
    def load(cls, directory: Path) -> Backup:
        apply_journal(directory)
        state = json.loads((directory / _STATE_FILE).read_bytes())
        snapshots: list[Snapshot] = [
            {Path(path): (directory / name).read_bytes() if name else None for path, name in copy_names.items()}
            for copy_names in state["snapshots"]
        ]
        return cls(
            directory,
            snapshots,
            file_modes=state["file_modes"],
            has_untracked_writes=state["has_untracked_writes"],
            is_worker_writing=state["is_worker_writing"],
            check_process=state["check_process"],
        )

    def write_files(self, contents: Mapping[Path, bytes]) -> None:
        """Record the worker's output, then write it, unless a file was modified while the worker ran."""
        if find_modified_paths(self.snapshots[-1]):
            return
        self.snapshots.append(dict(contents))
        self._save_state()
        for path, content in contents.items():
            if not find_modified_paths({path: self.snapshots[-2][path]}):  # the save above takes an fsync
                write_file_atomically(path, content)

    @contextmanager
    def record_untracked_writes(self) -> Iterator[None]:
        """Take a snapshot after a block in which a worker writes the files itself."""
        self.has_untracked_writes = True
        self.is_worker_writing = True
        self._save_state()
        try:
            yield
        finally:
            self._record_current_files()

    def record_check_process(self, pid: int) -> None:
        self.check_process = pid, psutil.Process(pid).create_time()
        self._save_state()

    def roll_back(self) -> list[Path]:
        """Restore the files that hold a worker's output. Return those that hold anything else, which are kept.

        The directory is deleted only if it cannot hold the last copy of something that a user wrote.
        """
        if self.is_worker_writing:
            self._record_current_files()
        original, *worker_snapshots = self.snapshots
        conflicts = []
        for path in original:
            content = read_snapshot([path])[path]
            if content == original[path]:
                continue
            if any(content == snapshot[path] for snapshot in worker_snapshots):
                self._restore_file(path)
            else:
                conflicts.append(path)
        was_written = any(snapshot != original for snapshot in worker_snapshots)
        if was_written and (conflicts or self.has_untracked_writes):
            self._save_state()  # the check may have cleaned the project
        else:
            self.delete()
        return conflicts

    def delete(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)

    def _restore_file(self, path: Path) -> None:
        if (content := self.snapshots[0][path]) is None:
            path.unlink()
        else:
            write_file_atomically(path, content)
            path.chmod(self.file_modes[str(path)])

    def _record_current_files(self) -> None:
        self.snapshots.append(read_snapshot(self.snapshots[0]))
        self.is_worker_writing = False
        self._save_state()

    def _save_state(self) -> None:
        files = {".gitignore": b"*\n"}
        copy_names: list[dict[str, str | None]] = []
        for attempt_number, snapshot in enumerate(self.snapshots):
            suffix = f"try{attempt_number}" if attempt_number else "orig"
            copy_names.append(dict.fromkeys(map(str, snapshot)))
            for index, (path, content) in enumerate(snapshot.items()):
                if content is not None:
                    name = f"{index}-{path.name[-50:]}.{suffix}"
                    copy_names[-1][str(path)] = name
                    files[name] = content
        state = {
            "snapshots": copy_names,
            "file_modes": self.file_modes,
            "has_untracked_writes": self.has_untracked_writes,
            "is_worker_writing": self.is_worker_writing,
            "check_process": self.check_process,
        }
        new_files = {name: content for name, content in files.items() if not (self.directory / name).exists()}
        self.directory.mkdir(mode=0o700, exist_ok=True)
        write_files_atomically(self.directory, new_files | {_STATE_FILE: json.dumps(state, indent=1).encode()})
