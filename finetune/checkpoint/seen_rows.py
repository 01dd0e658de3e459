"""Keyed hashes of a checkpoint's training prompts. The key stays with its owner, so a copy confirms no prompt."""

import logging
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from itertools import chain
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
from platformdirs import user_data_path
from safetensors.numpy import load_file, save

from finetune.checkpoint.format import SEEN_ROWS, Checkpoint
from finetune.schema.row import Row
from finetune.text.structured import canonicalize_input

logger = logging.getLogger(__name__)

KEY_FILE_VARIABLE = "DECISION_TOKENS_KEY_FILE"
_SPLITS = ("trained", "held_out")
_KEY_CHECK_DIGEST = 2**48  # above every row digest


def get_key_path() -> Path:
    return Path(os.environ.get(KEY_FILE_VARIABLE) or user_data_path("decision-tokens") / "seen_rows.key")


def _read_key() -> bytes | None:
    try:
        return blake2b(get_key_path().read_bytes().strip()).digest()
    except OSError:
        return None


def _read_or_create_key() -> bytes:
    path = get_key_path()
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile("w", dir=path.parent, delete_on_close=False) as file:  # mode 0600
                file.write(secrets.token_hex(32))
                file.close()
                os.link(file.name, path)  # fails if a concurrent run has just created its own
        except FileExistsError:
            pass
        except OSError as error:
            logger.warning("No key was saved (%s). Set %s to a writable path.", error, KEY_FILE_VARIABLE)
    return _read_key() or secrets.token_bytes(64)


def _hash_digests(digests: Iterable[int], key: bytes, salt: bytes) -> np.ndarray:
    hashes = (blake2b(digest.to_bytes(8), digest_size=6, key=key, salt=salt).digest() for digest in digests)
    return np.array([int.from_bytes(value) for value in hashes], dtype=np.int64)


def _load_keyed_tensors(checkpoint: Checkpoint | None, key: bytes) -> dict[str, np.ndarray]:
    """Return the tensors of `checkpoint` under `key`, or empty ones if it has none or has another key."""
    tensors = load_file(checkpoint.get_file_path(SEEN_ROWS)) if checkpoint else {}
    if "salt" in tensors and _has_key(tensors, key):
        return tensors
    unkeyed = {} if "salt" in tensors else tensors  # formats 1 to 3
    salt = secrets.token_bytes(16)  # so that two checkpoints do not show which rows they share
    keyed = {split: _hash_digests(unkeyed[split].tolist() if unkeyed else [], key, salt) for split in _SPLITS}
    return keyed | {"salt": np.frombuffer(salt, np.uint8), "key_check": _hash_digests([_KEY_CHECK_DIGEST], key, salt)}


def _has_key(tensors: Mapping[str, np.ndarray], key: bytes) -> bool:
    return bool(_hash_digests([_KEY_CHECK_DIGEST], key, tensors["salt"].tobytes())[0] == tensors["key_check"][0])


def serialize_seen_rows(trained: Sequence[Row], held_out: Sequence[Row], previous: Checkpoint | None = None) -> bytes:
    """Hash the rows, together with those of the checkpoint `previous` that this one continues."""
    key = _read_or_create_key()
    tensors = _load_keyed_tensors(previous, key)
    for split, rows in zip(_SPLITS, (trained, held_out), strict=True):
        digests = (Row("", row.instruction, canonicalize_input(row.input)).digest for row in rows)
        hashes = _hash_digests(digests, key, tensors["salt"].tobytes())
        tensors[split] = np.union1d(tensors[split], hashes)
    return save(tensors)


def copy_seen_rows(checkpoint: Checkpoint) -> bytes:
    """Return the checkpoint's file for saving again. The unkeyed hashes of formats 1 to 3 get a key."""
    path = checkpoint.get_file_path(SEEN_ROWS)
    return path.read_bytes() if "salt" in load_file(path) else serialize_seen_rows([], [], checkpoint)


def find_seen_rows(rows: Sequence[Row], checkpoint: Checkpoint, splits: Sequence[str]) -> np.ndarray | None:
    """Return True for each row in `splits` (`trained`, `held_out`), or None without the checkpoint's key."""
    tensors = load_file(checkpoint.get_file_path(SEEN_ROWS))
    spellings = [_list_equivalent_digests(row, checkpoint) for row in rows]
    digests: Sequence[int] | np.ndarray = list(chain.from_iterable(spellings))
    if "salt" in tensors:
        key = _read_key()
        if key is None or not _has_key(tensors, key):
            return None
        digests = _hash_digests(digests, key, tensors["salt"].tobytes())
    is_stored = np.isin(digests, np.concatenate([tensors[split] for split in splits]))
    row_indices = np.repeat(np.arange(len(rows)), list(map(len, spellings)))
    return np.isin(np.arange(len(rows)), row_indices[is_stored])


def _list_equivalent_digests(row: Row, checkpoint: Checkpoint) -> set[int]:
    """The default instruction may be written or left out, and an object's keys may be in any order."""
    default = checkpoint.prompt_format.instruction
    has_default = checkpoint.inputs.instruction_count == 1 or row.instruction in ("", default)
    instructions = {row.instruction, "", default} if has_default else {row.instruction}
    inputs = {row.input, canonicalize_input(row.input)}
    return {Row("", instruction, text).digest for instruction in instructions for text in inputs}
