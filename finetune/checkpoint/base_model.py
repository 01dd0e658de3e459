"""A checkpoint's base model: locating or downloading its files, and verifying them by fingerprint."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from finetune.errors import InputError
from finetune.utils.hub import cap_hub_timeout

HUB_SECONDS = 10
_MODEL_FILE_PATTERNS = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]
_FINGERPRINT_SAMPLE_COUNT = 512
_FINGERPRINT_SAMPLE_BYTES = 1024
_TRAINABLE_QUANTIZATION_METHODS = ("bitsandbytes", "mxfp4")  # mxfp4 leaves the linear layers unquantized

ConfigCheck = Callable[[Path], object]
"""Receives a directory that may hold only `config.json`, and raises `InputError` to reject the model."""


@dataclass(frozen=True)
class BaseModelReference:
    name_or_path: str
    revision: str | None
    """The Hub commit. A local directory has none."""
    fingerprint: str
    bits: int | None = None
    """The quantization under which it was trained (QLoRA)."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "name_or_path": self.name_or_path,
            "revision": self.revision,
            "fingerprint": self.fingerprint,
            "bits": self.bits,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> BaseModelReference:
        return cls(stored["name_or_path"], stored["revision"], stored["fingerprint"], stored["bits"])

    @classmethod
    def resolve_name(
        cls, name_or_path: str, revision: str | None, bits: int | None, check_config: ConfigCheck | None = None
    ) -> BaseModelReference:
        """Locate or download a model to train on, and pin it.

        Args:
            name_or_path: A directory or a Hub id.
            revision: A Hub branch, tag or commit.
            bits: The quantization to train under.
            check_config: Called before the weights are downloaded.

        Raises:
            InputError: If the model is missing, gated or already quantized, or has an unmerged adapter.
        """

        def check_model(directory: Path) -> None:
            _check_not_quantized(name_or_path, read_config(directory))
            if check_config:
                check_config(directory)

        directory = _fetch_model(name_or_path, revision, check_model)
        check_model(directory)  # A local or cached model involves no download.
        check_no_adapter(directory)
        fingerprint = compute_fingerprint(directory)
        if Path(name_or_path).is_dir():
            return cls(str(directory.resolve()), None, fingerprint, bits)
        return cls(name_or_path, directory.name, fingerprint, bits)

    def get_directory(self, moved_to: str | None = None) -> Path:
        """Return the model's directory, after downloading it if necessary. `moved_to` overrides `name_or_path`.

        Raises:
            InputError: If the model is missing, or its weights have another fingerprint.
        """
        name = moved_to or self.name_or_path
        if not moved_to and self.revision is None and not Path(name).is_dir():
            raise InputError(f"the base model is no longer at {name}. Pass --base_model with its new path.")
        directory = _fetch_model(name, None if moved_to else self.revision)
        if compute_fingerprint(directory) != self.fingerprint:
            raise InputError(
                f"{name}: these are not the base model weights that the checkpoint was trained on. "
                "Pass --base_model with the original, or train again."
            )
        return directory


def _check_not_quantized(name_or_path: str, config: dict[str, Any]) -> None:
    quantization = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not quantization:
        return
    method = quantization.get("quant_method", "an unnamed method")
    if method not in _TRAINABLE_QUANTIZATION_METHODS:
        raise InputError(
            f"{name_or_path}: its weights are quantized with {method} (quantization_config in config.json), and "
            "cannot be trained. Name the unquantized model that it was made from, and pass --quantize_bits 4 or 8 "
            "to save memory."
        )


def check_no_adapter(directory: Path) -> None:
    """Raise `InputError` if `directory` has a peft adapter, which transformers applies but native engines ignore."""
    if (directory / "adapter_config.json").exists():
        raise InputError(
            f"{directory} has an adapter_config.json beside its weights. Merge the adapter into the model "
            "(peft's merge_and_unload) and name the result, or move the adapter's files away."
        )


def fetch_files(
    name_or_path: str, revision: str | None, patterns: list[str], check_config: ConfigCheck | None = None
) -> Path:
    """Return a local directory, or the snapshot of a Hub repository. If the Hub is unreachable, its cache is used.

    Args:
        name_or_path: A directory or a Hub id.
        revision: A Hub branch, tag or commit.
        patterns: Glob patterns of the files to download.
        check_config: Called after `config.json` is downloaded, and before the other files are.

    Raises:
        InputError: If the directory does not exist, the repository is gated, or the download fails.
    """
    if Path(name_or_path).is_dir():
        return Path(name_or_path)
    if name_or_path.startswith((".", "/")) or Path(name_or_path).exists():
        raise InputError(f"{name_or_path}: no such directory. Check the path.")
    from huggingface_hub import model_info

    cap_hub_timeout()
    hub_error: Exception | None = None
    try:
        # snapshot_download hangs on a network that drops packets, and ignores the cache if a proxy is down.
        model_info(name_or_path, revision=revision, timeout=HUB_SECONDS)
    except Exception as error:
        hub_error = error
    download_files = partial(_download_snapshot, name_or_path, revision, hub_error)
    if check_config:
        directory = download_files(["config.json"])
        if (directory / "config.json").is_file():
            check_config(directory)
    return download_files(patterns)


def _download_snapshot(name: str, revision: str | None, hub_error: Exception | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError

    is_offline = hub_error is not None
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=is_offline))
    except Exception as error:
        cause = hub_error or error
    if isinstance(cause, GatedRepoError):
        raise InputError(
            f"{name} is a gated repository. Request access at https://huggingface.co/{name}, then run "
            "`hf auth login` or set HF_TOKEN to a token of that account."
        )
    summary = (str(cause).strip() or "no response").splitlines()[0]
    raise InputError(
        f"{name}: not a local directory, and it did not load from the Hub or its cache ({summary}). "
        "Check the name, the network and the free disk space. A private repository needs `hf auth login`."
    )


def _fetch_model(name_or_path: str, revision: str | None, check_config: ConfigCheck | None = None) -> Path:
    directory = _find_cached_commit(name_or_path, revision)
    if directory is None:
        directory = fetch_files(name_or_path, revision, _MODEL_FILE_PATTERNS, check_config)
    has_config = (directory / "config.json").is_file()
    if has_config and list_weight_files(directory):
        return directory
    if has_config and check_config:  # Quantized weights often have other file names, and that is the clearer error.
        check_config(directory)
    raise InputError(f"{name_or_path}: no config.json and model.safetensors here. Name a transformers model.")


def _find_cached_commit(name: str, revision: str | None) -> Path | None:
    """Return the snapshot if `revision` is a commit whose weights are all cached, which needs no request."""
    if revision is None or len(revision) != 40 or Path(name).is_dir():
        return None
    from huggingface_hub import try_to_load_from_cache

    config_path = try_to_load_from_cache(name, "config.json", revision=revision)
    if not isinstance(config_path, str):
        return None
    directory = Path(config_path).parent
    return directory if list_weight_files(directory) else None


def list_weight_files(directory: Path) -> list[Path]:
    """Return the model's safetensors files, or an empty list if any is missing."""
    index_path = directory / "model.safetensors.index.json"
    names = {"model.safetensors"}
    if index_path.is_file():
        names = set(json.loads(index_path.read_text())["weight_map"].values())
    paths = [directory / name for name in sorted(names)]
    return paths if all(path.is_file() for path in paths) else []


def read_config(directory: Path) -> dict[str, Any]:
    """Return the contents of `config.json` in `directory`."""
    config: dict[str, Any] = json.loads((directory / "config.json").read_text(encoding="utf-8"))
    return config


def compute_fingerprint(directory: Path) -> str:
    """Hash evenly spaced samples of the weights, which distinguishes fine-tunes without reading whole files."""
    digest = sha256()
    for path in list_weight_files(directory):
        file_size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            data_start = 8 + int.from_bytes(file.read(8), "little")  # The header varies with the library that saved it.
            data_size = file_size - data_start
            digest.update(str(data_size).encode())
            stride = max(_FINGERPRINT_SAMPLE_BYTES, data_size // _FINGERPRINT_SAMPLE_COUNT)
            for offset in range(data_start, file_size, stride):
                file.seek(offset)
                digest.update(file.read(_FINGERPRINT_SAMPLE_BYTES))
    return digest.hexdigest()
