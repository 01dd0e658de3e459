"""Base models that cannot be trained get an error that names the fix, before their weights are downloaded."""

import json
import shutil
from fnmatch import fnmatch
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file

from finetune import InputError
from finetune.checkpoint.base_model import BaseModelReference
from finetune.model.decision_model import load_language_model, load_model_config
from tests.support import make_rows, run_training

AUTO_MAP = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
UNSUPPORTED_CONFIGS = {
    "quantized with gptq.*--quantize_bits": {"quantization_config": {"quant_method": "gptq", "bits": 4}},
    "quantized with awq.*--quantize_bits": {"quantization_config": {"quant_method": "awq", "bits": 4}},
    "quantized with fp8.*--quantize_bits": {"quantization_config": {"quant_method": "fp8"}},
    "needs custom code": {"model_type": "custom_decoder", "auto_map": AUTO_MAP},
    "--upgrade transformers": {"model_type": "future_decoder"},
    "vit is not supported": {"model_type": "vit", "rope_parameters": None},
}


@pytest.fixture(autouse=True)
def forbid_prompts(monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it prompted on stdin"))


def copy_model(source, directory, overrides):
    shutil.copytree(source, directory)
    config_path = directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | overrides))
    return directory


@pytest.mark.parametrize("message", UNSUPPORTED_CONFIGS)
def test_training_rejects_an_unsupported_local_model(base, tmp_path, message):
    directory = copy_model(base(), tmp_path / "base", UNSUPPORTED_CONFIGS[message])
    with pytest.raises(InputError, match=message):
        run_training(directory, tmp_path / "run", make_rows(30))


@pytest.mark.parametrize("message", UNSUPPORTED_CONFIGS)
def test_find_rejects_an_unsupported_hub_model_before_its_weights_download(base, tmp_path, monkeypatch, message):
    repository = copy_model(base(), tmp_path / "repository", UNSUPPORTED_CONFIGS[message])
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()

    def download_snapshot(_name, allow_patterns, **_):
        for path in repository.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.model_info", Mock())
    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    with pytest.raises(InputError, match=message):
        BaseModelReference.resolve_name("owner/model", None, None, load_model_config)
    assert [path.name for path in snapshot.iterdir()] == ["config.json"]


def test_find_explains_how_to_access_a_gated_repository(monkeypatch):
    error = GatedRepoError("401 Client Error.", response=Mock(headers={}))
    monkeypatch.setattr("huggingface_hub.model_info", Mock())
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=error))
    with pytest.raises(InputError, match=r"gated repository.*owner/model.*hf auth login"):
        BaseModelReference.resolve_name("owner/model", None, None)


def test_auto_map_is_ignored_unless_the_standard_class_misses_weights(base, tmp_path):
    directory = copy_model(base(), tmp_path / "base", {"auto_map": AUTO_MAP})
    assert type(load_language_model(directory, torch.float32, None)).__name__ == "LlamaForCausalLM"
    weights = load_file(base() / "model.safetensors")
    renamed = {name.replace(".mlp.", ".feed_forward."): value for name, value in weights.items()}
    save_file(renamed, directory / "model.safetensors")
    with pytest.raises(InputError, match="needs custom code"):
        load_language_model(directory, torch.float32, None)
