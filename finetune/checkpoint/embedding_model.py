"""Reading a sentence-transformers directory without importing that library, which takes seconds."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from finetune.checkpoint.base_model import check_no_adapter, compute_fingerprint, fetch_files, list_weight_files
from finetune.checkpoint.format import ONNX_MODEL, TOKENIZER
from finetune.errors import InputError
from finetune.utils.versioned_json import read_versioned_json

EXPORT_MANIFEST = "embedding_export.json"
FORMAT_VERSION = 1
_DEFAULT_MAX_LENGTH = 512
_MODEL_FILE_PATTERNS = ["*.json", "*.txt", "*.model", "model*.safetensors", "*/model.safetensors", "model.onnx"]
_LEGACY_POOLING_PREFIX = "pooling_mode_"
_LEGACY_POOLING_NAMES = {"cls_token": "cls", "mean_tokens": "mean"}


def find_model(name_or_path: str) -> Path:
    """Return the directory of an embedding model or ONNX export, downloading a Hub repository if necessary.

    Raises:
        InputError: If there is no model there, or it has an unmerged adapter.
    """
    directory = fetch_files(name_or_path, None, _MODEL_FILE_PATTERNS)
    if (directory / EXPORT_MANIFEST).is_file():
        return directory
    check_no_adapter(directory)
    if not (directory / "config.json").is_file() or not list_weight_files(directory):
        raise InputError(f"{name_or_path}: no config.json and model.safetensors here. Name an embedding model.")
    return directory


def is_embedding_model(name_or_path: str) -> bool:
    return any((Path(name_or_path) / name).is_file() for name in ("modules.json", EXPORT_MANIFEST))


def read_json(path: Path) -> Any:
    """Return the content of an optional JSON file, or an empty dict if it is absent.

    Raises:
        InputError: If the file is not valid JSON.
    """
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError:
        raise InputError(f"{path}: the file is damaged. Copy the directory again.") from None


def read_pooling_mode(directory: Path) -> str | None:
    """Return the mode of the model's Pooling module, such as `mean`, `cls` or `lasttoken`.

    Unlike `EmbeddingSettings.pooling`, it is also known when Dense modules follow the pooling.

    Returns:
        None if the model has no Pooling module, or concatenates several modes.
    """
    config = _read_pooling_config(_list_modules(directory))
    modes = _list_legacy_pooling_modes(config) or config.get("pooling_mode") or []
    if isinstance(modes, str):
        return modes
    return modes[0] if len(modes) == 1 else None


@dataclass(frozen=True)
class EmbeddingSettings:
    """What an `Embedder` needs besides the weights and the tokenizer. An export stores them."""

    fingerprint: str
    max_length: int
    prompts: dict[str, str]
    """The prefix for a `query` and for a `document`. The key "" has the default prompt, for a text of neither kind."""
    lower_case: bool
    pooling: str | None
    """None unless a single-mode Pooling module is the only one between the transformer and normalization."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "fingerprint": self.fingerprint,
            "max_length": self.max_length,
            "prompts": self.prompts,
            "lower_case": self.lower_case,
            "pooling": self.pooling,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> EmbeddingSettings:
        return cls(
            stored["fingerprint"], stored["max_length"], stored["prompts"], stored["lower_case"], stored["pooling"]
        )

    @classmethod
    def read(cls, directory: Path) -> EmbeddingSettings:
        """Read the settings of a sentence-transformers model, a plain transformers model or an ONNX export.

        Raises:
            InputError: If a file is missing or damaged, or the model needs a feature that is not supported.
        """
        if (directory / EXPORT_MANIFEST).is_file():
            return _read_export_manifest(directory)
        if not (directory / TOKENIZER).is_file():
            raise InputError(f"{directory}: no {TOKENIZER} here. Load and save the model with sentence-transformers.")
        modules = _list_modules(directory)
        transformer_config = read_json(directory / "sentence_bert_config.json")
        prompts = _read_prompts(directory)
        pools_without_prompt = any(prompts.values()) and _read_pooling_config(modules).get("include_prompt") is False
        if "message" in transformer_config.get("modality_config", ()) or pools_without_prompt:
            raise InputError(
                f"{directory}: models that embed through a chat template, or that set include_prompt to false, are "
                "not supported. Use another model."
            )
        module_types = [module.type for module in modules if module.type != "Normalize"]
        return cls(
            fingerprint=_compute_model_fingerprint(directory, modules, prompts),
            max_length=int(transformer_config.get("max_seq_length") or _read_max_length(directory)),
            prompts=prompts,
            lower_case=bool(transformer_config.get("do_lower_case")),
            pooling=read_pooling_mode(directory) if module_types == ["Transformer", "Pooling"] else None,
        )


def write_export_manifest(directory: Path, settings: EmbeddingSettings) -> None:
    """Write the manifest of the ONNX model in `directory`."""
    stored = {"format_version": FORMAT_VERSION, "sha256": _hash_onnx_model(directory), "settings": settings.to_dict()}
    (directory / EXPORT_MANIFEST).write_text(json.dumps(stored, indent=1))


def _read_export_manifest(directory: Path) -> EmbeddingSettings:
    fix = "Copy the directory again."

    def parse_manifest(stored: dict[str, Any]) -> EmbeddingSettings:
        if not (directory / ONNX_MODEL).is_file() or _hash_onnx_model(directory) != stored["sha256"]:
            raise InputError(f"{directory / ONNX_MODEL}: missing, truncated or from another export. {fix}")
        return EmbeddingSettings.from_dict(stored["settings"])

    return read_versioned_json(directory / EXPORT_MANIFEST, FORMAT_VERSION, parse_manifest, fix)


def _hash_onnx_model(directory: Path) -> str:
    return sha256((directory / ONNX_MODEL).read_bytes()).hexdigest()


class _Module(NamedTuple):
    type: str
    directory: Path


def _list_modules(directory: Path) -> list[_Module]:
    entries = read_json(directory / "modules.json")
    return [_Module(entry["type"].rpartition(".")[2], directory / entry["path"]) for entry in entries]


def _read_pooling_config(modules: list[_Module]) -> Any:
    return next((read_json(module.directory / "config.json") for module in modules if module.type == "Pooling"), {})


def _list_legacy_pooling_modes(config: Mapping[str, Any]) -> list[str]:
    """Older releases of sentence-transformers store a flag for each mode."""
    flags = [key for key, is_enabled in config.items() if is_enabled and key.startswith(_LEGACY_POOLING_PREFIX)]
    names = [flag.removeprefix(_LEGACY_POOLING_PREFIX) for flag in flags]
    return [_LEGACY_POOLING_NAMES.get(name, name) for name in names]


def _read_prompts(directory: Path) -> dict[str, str]:
    config = read_json(directory / "config_sentence_transformers.json")
    named_prompts = {name: text for name, text in (config.get("prompts") or {}).items() if text}
    default_prompt = named_prompts.get(config.get("default_prompt_name"), "")
    prompts = {
        "query": named_prompts.get("query", default_prompt),
        "document": named_prompts.get("document", named_prompts.get("passage", default_prompt)),
    }
    return prompts | {"": default_prompt} if default_prompt else prompts


def _read_max_length(directory: Path) -> float:
    position_count = read_json(directory / "config.json").get("max_position_embeddings", _DEFAULT_MAX_LENGTH)
    tokenizer_limit = read_json(directory / "tokenizer_config.json").get("model_max_length", _DEFAULT_MAX_LENGTH)
    return min(tokenizer_limit, position_count)


def _compute_model_fingerprint(directory: Path, modules: list[_Module], prompts: Mapping[str, str]) -> str:
    """Indexes store this hash, so the hashed text must stay exactly as it is."""
    module_directories = dict.fromkeys([directory, *(module.directory for module in modules)])
    weight_fingerprints = [compute_fingerprint(path) for path in module_directories]
    pooling_config = _read_pooling_config(modules)
    modes = _list_legacy_pooling_modes(pooling_config) or [str(pooling_config.get("pooling_mode"))]
    search_prompts = {"query": prompts["query"], "document": prompts["document"]}
    description = repr((weight_fingerprints, modes, search_prompts))
    return sha256(description.encode() + (directory / TOKENIZER).read_bytes()).hexdigest()
