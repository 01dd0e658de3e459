"""A store of skills and memories as Markdown files, updated only between rounds."""

import json
import ntpath
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from finetune.agents.versions import keep_previous_version
from finetune.errors import InputError, format_excerpt
from finetune.utils.atomic_io import apply_journal, lock_directory, write_files_atomically
from finetune.utils.files import read_lines
from finetune.utils.versioned_json import read_versioned_json

FORMAT_VERSION = 1
MEMORY_FILE = "memory.md"
MAX_SKILL_CHARACTERS = 20_000
_MAX_NAME_BYTES = 100
_VERSION_FILE = "library.json"
_CONFLICT_INFIX = ".clash-"
_LOCK_TIMEOUT_SECONDS = 30


@dataclass
class Notes:
    """One run's snapshot of the library, and its pending updates.

    Attributes:
        files: The library's content by file name, at the start of the round.
        skills: New or replaced skills by file name.
        memories: Lines to append to `memory.md`.
    """

    files: Mapping[str, str] = field(default_factory=dict)
    skills: dict[str, str] = field(default_factory=dict)
    memories: list[str] = field(default_factory=list)

    def write_skill(self, name: str, text: str) -> None:
        """Add or replace the skill `name` with the Markdown `text`.

        Raises:
            InputError: If `name` is empty, too long or reserved, or `text` is empty or too long.
        """
        stem = "-".join(re.findall(r"[^\W_]+", name.lower().removesuffix(".md")))
        file_name = f"{stem}.md"
        is_reserved = file_name == MEMORY_FILE or ntpath.isreserved(file_name)  # `nul.md` is a device on Windows
        if is_reserved or not 0 < len(stem.encode()) <= _MAX_NAME_BYTES:
            raise InputError(
                f"name must have 1 to {_MAX_NAME_BYTES} bytes and not be `memory` or a Windows device name, "
                f"got {format_excerpt(name)}."
            )
        text = text.strip()
        if not 0 < len(text) <= MAX_SKILL_CHARACTERS:
            raise InputError(f"text must have 1 to {MAX_SKILL_CHARACTERS:,} characters, got {len(text):,}.")
        self.skills[file_name] = text + "\n"

    def remember(self, text: str) -> None:
        """Add `text` to the memories as one line."""
        self.memories.append(f"- {' '.join(text.split())}")

    def format_prompt(self) -> str:
        """Return the snapshot as a section of a system prompt."""
        return "\n\n".join(f"## {name.removesuffix('.md')}\n{text.strip()}" for name, text in self.files.items())


class Library:
    """A directory with a Markdown file for each skill, and `memory.md`."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)

    def read(self) -> dict[str, str]:
        """Return the content of the skills and the memory by file name.

        Raises:
            InputError: If the directory is locked or unwritable, or `library.json` is damaged or too new.
        """
        with lock_directory(self.directory, _LOCK_TIMEOUT_SECONDS):
            return self._read_files()

    def merge(self, updates: Sequence[Notes]) -> list[str]:
        """Apply the updates of several runs atomically.

        Args:
            updates: In order of precedence. A skill that has changed since a run's snapshot is kept, and the run's
                version is saved as `NAME.clash-HASH.md`.

        Returns:
            A message for each conflict.

        Raises:
            InputError: As `read` does.
        """
        with lock_directory(self.directory, _LOCK_TIMEOUT_SECONDS):
            files = self._read_files()
            changed_names: list[str] = []
            conflicts = []
            for notes in updates:
                for name, text in notes.skills.items():
                    if text == notes.files.get(name):
                        continue
                    target_name = _choose_file_name(name, text, notes.files, files)
                    if target_name != name:
                        conflicts.append(f"{name} was changed twice. Merge it by hand with {target_name}.")
                    files[target_name] = text
                    changed_names.append(target_name)
                lines = files.get(MEMORY_FILE, "").splitlines()
                if new_lines := [line for line in dict.fromkeys(notes.memories) if line not in lines]:
                    files[MEMORY_FILE] = "\n".join([*lines, *new_lines, ""])
                    changed_names.append(MEMORY_FILE)
            if changed_names:
                self._write_files({name: files[name].encode(errors="replace") for name in changed_names})
        return conflicts

    def _write_files(self, contents: dict[str, bytes]) -> None:
        for name, content in contents.items():
            path = self.directory / name
            if name != MEMORY_FILE and path.exists() and path.read_bytes() != content:
                keep_previous_version(path)
        version = json.dumps({"format_version": FORMAT_VERSION}).encode()
        write_files_atomically(self.directory, contents | {_VERSION_FILE: version})

    def _read_files(self) -> dict[str, str]:
        apply_journal(self.directory)
        version_path = self.directory / _VERSION_FILE
        if version_path.exists():
            read_versioned_json(version_path, FORMAT_VERSION, dict, "Move it elsewhere; it holds no skills.")
        paths = sorted(path for path in self.directory.glob("*.md") if _CONFLICT_INFIX not in path.name)
        return {path.name: "".join(read_lines(str(path))) for path in paths}


def _choose_file_name(name: str, text: str, snapshot: Mapping[str, str], files: Mapping[str, str]) -> str:
    """Return `name`, or a conflict file's name if writing `text` would replace a change made since `snapshot`."""
    # On macOS and Windows, writing deploy.md would replace Deploy.md.
    differs_in_case = name not in files and name in map(str.lower, files)
    if not differs_in_case and files.get(name) in (snapshot.get(name), text):
        return name
    digest = sha256(text.encode(errors="replace")).hexdigest()[:8]
    return f"{name.removesuffix('.md')}{_CONFLICT_INFIX}{digest}.md"
