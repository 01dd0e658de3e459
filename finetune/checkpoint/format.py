"""The checkpoint directory: versioned JSON, safetensors and a tokenizer. It holds no pickle."""

import json
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

from safetensors import safe_open

from finetune.checkpoint.base_model import BaseModelReference, fetch_files
from finetune.checkpoint.migrations import migrate_manifest
from finetune.errors import InputError, suggest_match
from finetune.schema.protocol import Protocol
from finetune.stats.quantization_margin import QuantizationMargin
from finetune.stats.thresholds import Calibration
from finetune.text.instructions import InstructionPolicy
from finetune.text.tokenization import PromptFormat, Renderer
from finetune.utils.atomic_io import resolve_file, write_files_atomically
from finetune.utils.versioned_json import read_versioned_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 4
MANIFEST = "checkpoint.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
WEIGHTS = "weights.safetensors"
ACTIVATION_SCALES = "activation_scales.safetensors"
TFIDF_WEIGHTS = "word_scores.safetensors"
DETECTOR_WEIGHTS = "out_of_scope.safetensors"
SEEN_ROWS = "seen_rows.safetensors"
ONNX_MODEL = "model.onnx"
MODEL_CARD = "README.md"
DATA_FILES = (TOKENIZER, TOKENIZER_CONFIG, WEIGHTS, ACTIVATION_SCALES, TFIDF_WEIGHTS, DETECTOR_WEIGHTS, SEEN_ROWS)


@dataclass(frozen=True)
class Architecture:
    method: str
    head: str
    """`pooled` or `token` on a decoder; on an encoder, its pooling: `mean`, `cls` or `lasttoken`."""
    decision_layer: int
    lora_rank: int
    lora_alpha: float
    reply_labels: list[str]
    """The labels that had replies in training. Without any, the layers above `decision_layer` are never loaded."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "method": self.method,
            "head": self.head,
            "decision_layer": self.decision_layer,
            "lora_rank": self.lora_rank,
            "lora_alpha": self.lora_alpha,
            "reply_labels": self.reply_labels,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Architecture:
        keys = ("method", "head", "decision_layer", "lora_rank", "lora_alpha", "reply_labels")
        return cls(*(stored[key] for key in keys))


@dataclass(frozen=True)
class InputProfile:
    """What kind of prompts the model was trained on. It is stored among the `training` keys."""

    instruction_count: int
    labels_by_instruction: dict[str, list[str]]
    """For a few short instructions with labels of their own; otherwise empty."""
    grouped_by_instruction: bool
    trained_on_calls: bool
    trained_on_objects: bool
    """Most inputs were JSON objects."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "instructions": self.instruction_count,
            "labels_by_instruction": self.labels_by_instruction,
            "grouped_by_instruction": self.grouped_by_instruction,
            "trained_on_calls": self.trained_on_calls,
            "trained_on_objects": self.trained_on_objects,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> InputProfile:
        keys = ("instructions", "labels_by_instruction", "grouped_by_instruction")
        return cls(*(stored[key] for key in (*keys, "trained_on_calls", "trained_on_objects")))


@dataclass(frozen=True)
class Checkpoint:
    base: BaseModelReference
    protocol: Protocol
    prompt_format: PromptFormat
    architecture: Architecture
    inputs: InputProfile
    calibration: Calibration
    margins: dict[str, QuantizationMargin] = field(default_factory=dict)
    """By precision name, prefixed with `DEVICE_TYPE:` if it was not measured on a CPU."""
    training: dict[str, Any] = field(default_factory=dict)
    """The run's settings, curves and scores."""
    files: dict[str, str] = field(default_factory=dict)
    """SHA-256 by file name."""
    folder: Path = Path()

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "base": self.base.to_dict(),
            "protocol": self.protocol.to_dict(),
            "prompt_format": self.prompt_format.to_dict(),
            "architecture": self.architecture.to_dict(),
            "calibration": self.calibration.to_dict(),
            "guards": {name: margin.to_dict() for name, margin in self.margins.items()},
            "training": self.training | self.inputs.to_dict(),
            "files": self.files,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any], directory: Path) -> Checkpoint:
        stored = migrate_manifest(stored)
        return cls(
            BaseModelReference.from_dict(stored["base"]),
            Protocol.from_dict(stored["protocol"]),
            PromptFormat.from_dict(stored["prompt_format"]),
            Architecture.from_dict(stored["architecture"]),
            InputProfile.from_dict(stored["training"]),
            Calibration.from_dict(stored["calibration"]),
            {name: QuantizationMargin.from_dict(margin) for name, margin in stored["guards"].items()},
            stored["training"],
            stored["files"],
            directory,
        )

    @classmethod
    def load(cls, name_or_path: str | os.PathLike[str]) -> Checkpoint:
        """Read the manifest of a local directory or a Hub repository.

        Raises:
            InputError: If there is no checkpoint there, or it is damaged or from a later release.
        """
        path = Path(name_or_path)
        if len(path.parts) > 1 and path.parent.is_dir() and not path.exists():
            # A mistyped out/model must not load whatever someone else keeps on the Hub under that name.
            suggestion = suggest_match(str(path), map(str, path.parent.iterdir()))
            raise InputError(f"{name_or_path}: no such directory. Check the path.{suggestion}")
        directory = fetch_files(os.fspath(name_or_path), None, [MANIFEST, *DATA_FILES, f"{ONNX_MODEL}*"])
        manifest = resolve_file(directory, MANIFEST)
        if not manifest.is_file():
            raise InputError(f"{directory}: no {MANIFEST} here. Name the --output_dir of a finished training run.")
        parse = partial(cls.from_dict, directory=directory)
        return read_versioned_json(manifest, FORMAT_VERSION, parse, "Copy the checkpoint again.")

    def get_file_path(self, name: str) -> Path:
        """Return the path of one of the checkpoint's files, after checking its hash."""
        path = resolve_file(self.folder, name)
        if path.is_file() and self.may_replace(name):
            return path
        raise InputError(f"{path}: missing, truncated or from another checkpoint. Copy the whole directory again.")

    def may_replace(self, name: str) -> bool:
        """Return whether the file `name` is absent, or exactly as this checkpoint wrote it."""
        path = resolve_file(self.folder, name)
        if not path.is_file():
            return not path.exists()
        with path.open("rb") as file:
            return file_digest(file, "sha256").hexdigest() == self.files.get(name)

    @cached_property
    def hidden_size(self) -> int:
        with safe_open(resolve_file(self.folder, WEIGHTS), "np") as file:
            return int(file.get_slice("token_rows").get_shape()[1])

    @property
    def output_count(self) -> int:
        """The number of columns that the head returns: the label logits, then the out-of-scope detector's features."""
        return self.protocol.logit_count + self.hidden_size

    def get_margins(self, device_type: str) -> dict[str, QuantizationMargin]:
        """Return the margins that were measured on `device_type`, by precision name."""
        return {
            name.rpartition(":")[2]: margin
            for name, margin in self.margins.items()
            if name == format_margin_key(device_type, name.rpartition(":")[2])
        }

    def create_renderer(self, truncate: bool | None = None, instruction_aliases: Iterable[str] = ()) -> Renderer:
        if not self.prompt_format.is_encoder and sorted(self.prompt_format.labels) != self.protocol.labels:
            raise InputError(f"{self.folder / MANIFEST}: the labels and their tokens disagree. Restore the file.")
        prompt_format = self.prompt_format if truncate is None else replace(self.prompt_format, truncate=truncate)
        accepts_any = self.inputs.instruction_count > 1
        trained = list(self.inputs.labels_by_instruction) if accepts_any else [prompt_format.instruction]
        wordings = [question.instruction for question in self.protocol.questions.values()]
        policy = InstructionPolicy(trained, accepts_any, self.inputs.trained_on_calls, instruction_aliases, wordings)
        return Renderer(self.get_file_path(TOKENIZER).read_text(encoding="utf-8"), prompt_format, policy)

    def save(self, files: Mapping[str, bytes], directory: Path) -> Checkpoint:
        """Atomically write the manifest and `files`. Earlier files that it lists and an edited model card stay."""
        previous = Checkpoint.load(directory) if is_checkpoint(directory) else None
        if MODEL_CARD in files and previous and not previous.may_replace(MODEL_CARD):
            logger.warning("%s may hold your edits, so it was not updated. Delete it to get a new one.", MODEL_CARD)
            files = {name: content for name, content in files.items() if name != MODEL_CARD}
        hashes = {name: sha256(content).hexdigest() for name, content in files.items()}
        saved = replace(self, files=self.files | hashes, folder=directory)
        manifest = json.dumps(saved.to_dict(), indent=1, ensure_ascii=False, allow_nan=False).encode()
        write_files_atomically(directory, {**files, MANIFEST: manifest})
        for name in set(DATA_FILES) - saved.files.keys():
            if previous and previous.may_replace(name):
                (directory / name).unlink(missing_ok=True)
        return saved


def format_margin_key(device_type: str, precision_name: str) -> str:
    return precision_name if device_type == "cpu" else f"{device_type}:{precision_name}"


def is_checkpoint(directory: Path) -> bool:
    return resolve_file(directory, MANIFEST).is_file()
