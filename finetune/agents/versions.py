"""Keeping the previous version of a file that users may have edited."""

from hashlib import sha256
from pathlib import Path


def keep_previous_version(path: Path) -> Path:
    """Copy `path` to `NAME.HASH.bak` beside it, with its permissions, and return the copy's path."""
    digest = sha256(path.read_bytes()).hexdigest()[:8]
    return path.copy(path.with_name(f"{path.name}.{digest}.bak"), preserve_metadata=True)
