"""A checkpoint as bytes, for a process that does not have its directory."""

import json
import shutil
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from pathlib import Path
from tempfile import mkdtemp

from safetensors import safe_open

from finetune.checkpoint.format import FORMAT_VERSION, MANIFEST, MODEL_CARD, WEIGHTS, Checkpoint
from finetune.errors import InputError
from finetune.utils.atomic_io import resolve_file
from finetune.utils.forking import create_fork_safe_lock
from finetune.utils.versioned_json import read_versioned_json


class FileStore:
    """Files in memory. One is written to a temporary directory only when its path is requested."""

    def __init__(self, contents: Mapping[str, bytes]) -> None:
        self.contents = contents
        self._directory: Path | None = None
        self._lock = create_fork_safe_lock()

    def extract_file(self, name: str) -> Path:
        """Return a path that is valid until `remove_directory` is called or this object is collected."""
        if name not in self.contents or Path(name).name != name:
            raise InputError(f"the checkpoint has no file {name!r}.")
        with self._lock:
            if self._directory is None or not self._directory.is_dir():
                self._directory = Path(mkdtemp(prefix="decision-tokens-"))
                self._finalizer = weakref.finalize(self, shutil.rmtree, self._directory, ignore_errors=True)
            path = self._directory / name
            if not path.exists():
                path.write_bytes(self.contents[name])
            return path

    def remove_directory(self) -> None:
        with self._lock:
            if self._directory is not None:
                self._finalizer()
                self._directory = None


@dataclass(frozen=True)
class InMemoryCheckpoint(Checkpoint):
    """A checkpoint whose files are in `store`. Its `folder` is only a name for messages."""

    store: FileStore = field(kw_only=True, repr=False, compare=False)

    @classmethod
    def from_store(cls, store: FileStore) -> InMemoryCheckpoint:
        """Parse the manifest in `store`, which may be of any supported format."""
        parse = partial(Checkpoint.from_dict, directory=Path("in-memory checkpoint"))
        checkpoint = read_versioned_json(store.extract_file(MANIFEST), FORMAT_VERSION, parse, "Pickle it again.")
        return cls(**{item.name: getattr(checkpoint, item.name) for item in fields(checkpoint)}, store=store)

    def get_file_path(self, name: str) -> Path:
        return self.store.extract_file(name)

    @cached_property
    def hidden_size(self) -> int:
        with safe_open(self.get_file_path(WEIGHTS), "np") as file:
            return int(file.get_slice("token_rows").get_shape()[1])


def read_shareable_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Return the manifest and the files that it lists, which exclude saved steps and anything that a user added.

    Raises:
        InputError: If a file is missing or has changed. The model card is left out instead.
    """
    if isinstance(checkpoint, InMemoryCheckpoint):
        return dict(checkpoint.store.contents)
    has_model_card = resolve_file(checkpoint.folder, MODEL_CARD).is_file() and checkpoint.may_replace(MODEL_CARD)
    names = [name for name in checkpoint.files if name != MODEL_CARD or has_model_card]
    manifest = json.dumps(checkpoint.to_dict(), indent=1, ensure_ascii=False).encode()
    return {name: checkpoint.get_file_path(name).read_bytes() for name in names} | {MANIFEST: manifest}
