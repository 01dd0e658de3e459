"""JSONL logs that several processes can append to."""

import json
import os
import stat
from collections.abc import Mapping
from typing import Any

from finetune.agents.redaction import redact_row

_OWNER_ONLY = 0o600


def append_row(path: str | os.PathLike[str], row: Mapping[str, Any]) -> None:
    """Append `row` with its secrets redacted, in one write so that lines do not interleave. Set the mode to 0600."""
    redacted_row = redact_row(json.loads(json.dumps(row, default=str)))
    line = (json.dumps(redacted_row, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
    with open(path, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags, _OWNER_ONLY)) as file:
        mode = os.fstat(file.fileno()).st_mode
        # A device or a pipe keeps its mode. Windows reports these bits for every file, and uses ACLs instead.
        if os.name == "posix" and stat.S_ISREG(mode) and mode & (stat.S_IRWXG | stat.S_IRWXO):
            try:
                os.fchmod(file.fileno(), _OWNER_ONLY)
            except OSError as error:
                message = f"{path} has mode {stat.S_IMODE(mode):o}, which cannot be set to 600. Use a log that you own."
                raise PermissionError(message) from error
        if file.write(line) != len(line):
            raise OSError(f"{path}: the row was only partly written. Check the free disk space.")
