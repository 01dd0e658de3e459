import json
import shutil

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

from finetune import Embedder, Index, InputError
from finetune.checkpoint.embedding_model import EmbeddingSettings, read_pooling_mode
from tests.support import ROOT

ENCODER = ROOT / "tests/stored/encoder"


def test_index_save_replaces_an_intact_index_and_no_edited_or_foreign_file(tmp_path):
    index = Index.build(Embedder.from_pretrained(ENCODER), {"1": "the order"})
    index.save(tmp_path)
    index.save(tmp_path)
    for name, content in (("passages.json", '{"1": "edited"}'), ("index.json", '{"fingerprint": "another tool"}')):
        (tmp_path / name).write_text(content)
        with pytest.raises(InputError, match="would be replaced"):
            index.save(tmp_path)
        assert (tmp_path / name).read_text() == content


def test_encode_refuses_an_unknown_kind():
    with pytest.raises(InputError, match="kind must be .* got 'passage'"):
        Embedder.from_pretrained(ENCODER).encode("the order", "passage")


def test_encode_adds_the_default_prompt_as_sentence_transformers_does(tmp_path):
    model_directory = shutil.copytree(ENCODER, tmp_path / "model")
    settings = {"prompts": {"task": "the user "}, "default_prompt_name": "task"}
    (model_directory / "config_sentence_transformers.json").write_text(json.dumps(settings))
    expected = SentenceTransformer(str(model_directory), device="cpu").encode("the order", normalize_embeddings=True)
    assert np.allclose(Embedder.from_pretrained(model_directory).encode("the order"), expected, atol=1e-5)


def test_embedder_refuses_a_model_with_an_unmerged_adapter(tmp_path):
    model_directory = shutil.copytree(ENCODER, tmp_path / "model")
    (model_directory / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="adapter_config.json"):
        Embedder.from_pretrained(model_directory)


def test_read_pooling_mode_finds_the_mode_before_a_dense_module(bert_directory, tmp_path):
    modules = [Transformer(str(bert_directory)), Pooling(64, pooling_mode="cls"), Dense(64, 8)]
    SentenceTransformer(modules=modules, device="cpu").save(str(tmp_path), create_model_card=False)
    assert read_pooling_mode(tmp_path) == "cls"
    assert EmbeddingSettings.read(tmp_path).pooling is None
    assert read_pooling_mode(bert_directory) is None


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, "mean"),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, None),
        ({"pooling_mode": ["mean", "max"]}, None),
    ],
)
def test_read_pooling_mode_returns_only_a_single_mode(tmp_path, config, expected):
    (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling", "path": ""}]')
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_pooling_mode(tmp_path) == expected


@pytest.mark.parametrize(("manifest", "message"), [('{"format_version": 2}', "too new"), ("{}", "damaged")])
def test_embedder_refuses_an_unreadable_export_manifest(tmp_path, manifest, message):
    (tmp_path / "embedding_export.json").write_text(manifest)
    with pytest.raises(InputError, match=message):
        Embedder.from_pretrained(tmp_path)
