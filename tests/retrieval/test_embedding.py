import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from openai import OpenAI, UnprocessableEntityError
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer

from finetune import Embedder, InputError
from finetune.retrieval.training import compute_contrastive_loss
from tests.support import run_server

TEXTS = ["the order", "b", "please file this request now", "c d", "the zebra order", "a tool for the user"]


def encode_reference(directory):
    return SentenceTransformer(str(directory), device="cpu").encode(TEXTS)


def load_token_embeddings(directory):
    suffixes = ("word_embeddings.weight", "embed_tokens.weight", "wte.weight")
    return next(
        tensor for name, tensor in load_file(directory / "model.safetensors").items() if name.endswith(suffixes)
    )


def test_embed_train_improves_mrr(cli, bert_directory, trained_directory, data_flags):
    before, after = (
        json.loads(cli("embed", "evaluate", "--model_path", path, *data_flags, "--json")[1])
        for path in (bert_directory, trained_directory)
    )
    assert set(after) == {"recall_at_1", "recall_at_5", "mrr"} and after["mrr"] > max(0.7, before["mrr"] + 0.3)


def test_native_encoder_matches_sentence_transformers_at_any_batch_size(trained_directory):
    exact, int8 = (Embedder.from_pretrained(trained_directory, quantize_bits=bits) for bits in ("none", 8))
    assert (exact.backend, int8.backend) == ("full", "int8") and np.allclose(
        exact.encode(TEXTS), encode_reference(trained_directory), atol=1e-5
    )
    assert 0.995 < (int8.encode(TEXTS) * encode_reference(trained_directory)).sum(1).min() < 1 - 1e-6
    assert np.allclose(int8.encode(TEXTS), [int8.encode(text) for text in TEXTS], atol=5e-3)
    assert exact.tokenizer.encode_texts(["a [SEP] b"], "")[0].count(3) == 1
    with pytest.raises(InputError, match="text 2: .* over the model's 48 tokens"):
        exact.encode(["a", "the " * 47])


@pytest.mark.parametrize("architecture", ["bert", "llama", "qwen2", "gpt2"])
def test_embed_train_with_all_options_saves_a_sentence_transformers_model(
    cli, bert_directory, base, data_flags, tmp_path, architecture
):
    (tmp_path / "terms.txt").write_text("Zebra\n\nzebra\nthe\nuser request\n")
    source = bert_directory if architecture == "bert" else base(architecture)
    directory = tmp_path / "out"
    flags = "--pooling", "eos", "--adaptive_temperature", "--freeze_embeds", "--domain_terms", tmp_path / "terms.txt"
    flags += ("--mlm_steps", 3) * (architecture == "bert") + ("--num_train_epochs", 1, "--held_out_share", 0)
    assert cli("embed", "train", "--model_name_or_path", source, "--output_dir", directory, *data_flags, *flags)[0] == 0
    embedder = Embedder.from_pretrained(directory)
    assert np.allclose(embedder.encode(TEXTS), encode_reference(directory), atol=1e-5)
    base_ids, (*start, term, end) = embedder.tokenizer.encode_texts(["the", "the zebra"], "")
    assert end == base_ids[-1] == (3 if architecture == "bert" else 1) and start == base_ids[:-1]
    assert torch.equal(load_token_embeddings(directory)[: term - 2], load_token_embeddings(source)[: term - 2])
    assert (
        "is not empty"
        in cli("embed", "train", "--model_name_or_path", source, "--output_dir", directory, *data_flags)[2]
    )


def test_contrastive_loss_accepts_several_positives_and_adapts_to_scale():
    similarities = torch.tensor([[0.9, 0.9, 0.0]])
    is_positive = torch.tensor([[True, True, False]])
    assert compute_contrastive_loss(similarities, is_positive, 0.05) < 1e-6
    low_variance_similarities = torch.tensor([[0.5, 0.4, 0.3]])
    is_first = torch.tensor([[True, False, False]])
    assert torch.isclose(
        compute_contrastive_loss(low_variance_similarities, is_first, None),
        compute_contrastive_loss(2 * low_variance_similarities, is_first, None),
    )


def test_onnx_export_matches_its_source_and_respects_the_arena_limit(cli, trained_directory, data_flags, tmp_path):
    assert cli("embed", "export", "--model_path", trained_directory, "--output_dir", tmp_path / "float")[0] == 0
    assert np.allclose(
        Embedder.from_pretrained(tmp_path / "float").encode(TEXTS), encode_reference(trained_directory), atol=1e-4
    )
    flags = (
        "embed",
        "export",
        "--model_path",
        trained_directory,
        "--output_dir",
        tmp_path / "int8",
        "--quantize_bits",
        8,
    )
    assert "--dataset_path" in cli(*flags)[2] and cli(*flags, *data_flags)[0] == 0
    assert (Embedder.from_pretrained(tmp_path / "int8").encode(TEXTS) * encode_reference(trained_directory)).sum(
        1
    ).min() > 0.995
    script = (
        "import sys, finetune; model = finetune.Embedder.from_pretrained(sys.argv[1], arena_mb=1); model.encode('a');"
        "assert 'torch' not in sys.modules; print('small'); model.encode(['the ' * 46] * 21)"
    )
    result = subprocess.run([sys.executable, "-c", script, tmp_path / "float"], capture_output=True, text=True)
    assert result.stdout == "small\n" and "Available memory" in result.stderr


def test_openai_client_gets_embeddings_and_the_model_list(trained_directory):
    with run_server("--model_path", trained_directory) as process:
        client = OpenAI(base_url=f"{process.url}/v1", api_key="x", max_retries=0)
        assert [model.id for model in client.models.list()] == ["rules"]
        create = client.embeddings.create
        for options in ({}, {"encoding_format": "float"}):  # by default it asks for base64, and decodes that
            answer = create(model="rules", input=TEXTS, **options)
            assert np.allclose([item.embedding for item in answer.data], encode_reference(trained_directory), atol=1e-5)
        assert isinstance(create(model="rules", input="a", encoding_format="base64").data[0].embedding, str)
        assert answer.usage.prompt_tokens > len(TEXTS)
        for invalid_fields in (
            {"input": "the " * 99},
            {"input": [[1, 2]]},
            {"input": [""]},
            {"input": "a", "dimensions": 8},
        ):
            with pytest.raises(UnprocessableEntityError):
                create(model="rules", **invalid_fields)
