"""`BertEncoder` against the transformers forward pass."""

import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForMaskedLM

from finetune.inference.models.bert import BertEncoder
from finetune.inference.models.registry import ENCODER_FAMILIES, find_encoder_family
from finetune.inference.runtime.layers import MergedWeights

# Relative error of the hidden states, in the Frobenius norm.
TOLERANCES = {"full": 1e-5, "bf16": 0.02, "int8": 0.04}
SIZES = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}


def create_encoder(directory, model_type, layer_count=None):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES, max_position_embeddings=202, initializer_range=0.1)
    model = AutoModelForMaskedLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "relative" in name:  # Default values would hide an omitted bias or norm.
            parameter += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    weights = MergedWeights(directory, {}, 0.0, find_encoder_family(config.to_dict()).base_prefix)
    return BertEncoder(weights, config.to_dict(), layer_count, torch.device("cpu"), False), model.base_model


def create_token_id_rows():
    rng = random.Random(0)
    return [rng.choices(range(50), k=length) for length in (5, 5, 1, 200, 17, 5)]  # Includes the padding id.


@pytest.mark.parametrize("layer_count", [2, None])
@pytest.mark.parametrize("model_type", ENCODER_FAMILIES)
def test_hidden_states_match_transformers(tmp_path, model_type, layer_count):
    encoder, model = create_encoder(tmp_path, model_type, layer_count)
    rows = create_token_id_rows()
    outputs = [model(torch.tensor([row]), output_hidden_states=True) for row in rows]
    expected = torch.cat([output.hidden_states[layer_count or -1][0] for output in outputs])
    encoder.measure_activation_scales(rows)
    for precision, tolerance in TOLERANCES.items():
        error = (encoder.compute_hidden_states(rows, precision) - expected).norm() / expected.norm()
        assert error < tolerance, precision
        assert precision == "full" or error > TOLERANCES["full"]


def test_assigned_activation_scales_reproduce_measured_ones(tmp_path):
    rows = create_token_id_rows()
    measured, _ = create_encoder(tmp_path / "measured", "bert")
    assigned, _ = create_encoder(tmp_path / "assigned", "bert")
    unscaled_hidden = assigned.compute_hidden_states(rows, "int8")
    assigned.activation_scales = measured.measure_activation_scales(rows)
    assert torch.equal(assigned.compute_hidden_states(rows, "int8"), measured.compute_hidden_states(rows, "int8"))
    assert not torch.equal(assigned.compute_hidden_states(rows, "int8"), unscaled_hidden)


@pytest.mark.parametrize(
    "override", [{"hidden_act": "relu"}, {"is_decoder": True}, {"position_embedding_type": "relative_key"}]
)
def test_find_encoder_family_rejects_unsupported_features(override):
    assert find_encoder_family({"model_type": "bert", "hidden_act": "gelu"} | override) is None
