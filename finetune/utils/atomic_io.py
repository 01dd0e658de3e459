"""Atomic writes of files and directories, and an exclusive lock on a directory."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from finetune.errors import InputError

JOURNAL_NAME = ".journal"
LOCK_NAME = ".decision-tokens.lock"
_STAGING_NAME = ".decision-tokens-staging"


def resolve_file(directory: Path, name: str) -> Path:
    """Return the path of the latest committed version of `name`, which may still be in the journal."""
    return directory / JOURNAL_NAME / name if (directory / JOURNAL_NAME / name).is_file() else directory / name


def write_files_atomically(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, a mapping from name to content, to `directory` as one transaction.

    A single rename commits them to a journal. `resolve_file` reads from it until they have all been moved.
    """
    staging_directory = directory / _STAGING_NAME
    remove_staging_directories(directory)
    staging_directory.mkdir(parents=True)
    try:
        for name, content in files.items():
            with (staging_directory / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        staging_directory.rename(directory / JOURNAL_NAME)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    apply_journal(directory)


def remove_staging_directories(directory: Path) -> None:
    """Finish a write that was committed, and discard one that was not."""
    apply_journal(directory)
    shutil.rmtree(directory / _STAGING_NAME, ignore_errors=True)


def apply_journal(directory: Path) -> None:
    """Move the files of a committed transaction into `directory`."""
    if (directory / JOURNAL_NAME).is_dir():
        for path in list((directory / JOURNAL_NAME).iterdir()):
            path.replace(directory / path.name)
        (directory / JOURNAL_NAME).rmdir()


@contextmanager
def lock_directory(directory: Path, timeout: float = 0) -> Iterator[None]:
    """Create `directory` and hold its lock.

    Raises:
        InputError: If the lock is not acquired within `timeout` seconds, or `directory` is not writable.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / LOCK_NAME).acquire(timeout=timeout)
    except Timeout:
        raise InputError(f"{directory}: another run is writing here. Wait for it, or use another directory.") from None
    except OSError as error:
        raise InputError(f"{directory}: cannot write here ({error.strerror}). Use another directory.") from None
    with lock:
        yield


def write_file_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content` by a rename, keeping its permissions."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=path.parent) as temporary_directory:
        staged_path = Path(temporary_directory) / path.name
        staged_path.write_bytes(content)
        if path.exists():
            shutil.copymode(path, staged_path)
        staged_path.replace(path)


@contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory that is renamed to `directory` if the block succeeds.

    Raises:
        InputError: If `directory` is a file or is not empty.
    """
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} is not empty. Remove it, or use another --output_dir.")
    directory = directory.resolve()
    directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".staging-", dir=directory.parent) as temporary_directory:
        staged_path = Path(temporary_directory) / directory.name
        staged_path.mkdir()
        yield staged_path
        if directory.is_dir():
            directory.rmdir()  # Windows cannot rename onto an existing directory, even an empty one
        staged_path.rename(directory)
