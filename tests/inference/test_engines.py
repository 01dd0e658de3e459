"""Every engine and precision config against a plain transformers forward pass."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from finetune import Decider
from finetune.checkpoint.format import ACTIVATION_SCALES
from finetune.data.rows import parse_requests
from finetune.inference.engines.base import FULL_PRECISION, PRECISION_CONFIGS, GenerationState
from finetune.inference.engines.native import NativeEngine
from finetune.inference.models.llama import LlamaLayerConfig
from finetune.inference.runtime.linear import Avx2Int8, BitsAndBytesInt8, Int8, Nf4, create_kernel
from finetune.model import torch_internals
from finetune.model.device import has_cpu_feature
from finetune.model.quantizer import load_bitsandbytes
from tests.support import (
    ARCHITECTURES,
    Reference,
    compute_logits,
    compute_relative_error,
    create_base_model,
    make_mixed_requests,
    make_rows,
    run_training,
)

CPU = torch.device("cpu")
# The largest error in a logit, divided by the standard deviation of the logits.
TOLERANCES = {"full": 1e-3, "bf16": 0.1, "int8-prefill": 0.15, "int8": 0.2}
# NF4 error is large in tiny random models, so this bounds the root mean square error instead.
NF4_RMS_TOLERANCE = 0.35
COMPARED_VOCABULARY_SIZE = 300


def load_decider(checkpoint, **options):
    decider = Decider.from_pretrained(checkpoint.folder, **{"device": "cpu"} | options)
    return decider, decider.renderer.render(parse_requests([*make_mixed_requests(16), "the order " * 200]))


def start_generations(decider, prompts, token_ids=None):
    token_ids = token_ids or decider.renderer.get_reply_prefix_ids("[REJECT]")
    generations = [GenerationState(prompt, list(token_ids), 9) for prompt in prompts]
    decider.engine.compute_head_logits(
        prompts, FULL_PRECISION, [generation.prefill_state for generation in generations]
    )
    return generations


def assert_next_token_logits_match(decider, reference, generations):
    all_logits = decider.engine.compute_next_token_logits(generations, FULL_PRECISION)
    for generation, actual in zip(generations, all_logits, strict=True):
        expected = reference.compute_next_token_logits([*generation.prompt.ids, *generation.token_ids])
        error = compute_relative_error(actual[:COMPARED_VOCABULARY_SIZE], expected[:COMPARED_VOCABULARY_SIZE])
        assert error < TOLERANCES["full"]


@pytest.fixture
def layer_calls(monkeypatch):
    """The precision and the token count of each uncompiled call to a native decoder layer."""
    calls = []
    project_qkv = LlamaLayerConfig.project_qkv

    def record_call(config, weights, hidden, *rotary_embedding):
        calls.append((weights.kernel.precision, len(hidden)))
        return project_qkv(config, weights, hidden, *rotary_embedding)

    monkeypatch.setattr(LlamaLayerConfig, "project_qkv", record_call)
    return calls


@pytest.fixture
def packed_matrix_counts(monkeypatch):
    """How many weight matrices have been packed, by precision."""
    counts = Counter()
    for kernel_class in {type(create_kernel(precision, torch.float32, CPU)) for precision in ("full", "int8")}:

        def count_matrix(kernel, *arguments, pack_weight=kernel_class.pack_weight):
            counts[kernel.precision] += 1
            return pack_weight(kernel, *arguments)

        monkeypatch.setattr(kernel_class, "pack_weight", count_matrix)
    return counts


@pytest.mark.parametrize(
    ("architecture", "options"),
    [(name, {}) for name in ARCHITECTURES]
    + [
        ("llama", {"head": "token"}),
        ("llama", {"decision_layer": 4}),
        ("qwen2", {"method": "full"}),
        ("gpt2", {"method": "full"}),
    ],
    ids=str,
)
def test_label_and_reply_logits_match_transformers(checkpoint_factory, architecture, options):
    checkpoint = checkpoint_factory(architecture, **options)
    decider, prompts = load_decider(checkpoint)
    reference = Reference(checkpoint)
    assert isinstance(decider.engine, NativeEngine) == (architecture in ("llama", "qwen2", "qwen3"))
    logits = compute_logits(decider, prompts, FULL_PRECISION)
    assert compute_relative_error(logits, reference.compute_label_logits(prompts)) < TOLERANCES["full"]
    longest = max(prompts, key=len)
    generations = []
    for new_prompts in ([min(prompts, key=len), longest, prompts[3]], [longest], []):  # The second is a cache hit.
        generations += start_generations(decider, new_prompts)
        assert_next_token_logits_match(decider, reference, generations)
        for index, generation in enumerate(generations):
            generation.token_ids += [20 + index] * 70  # Exceeds the initial capacity of the KV cache.


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_generations_can_join_skip_and_leave_any_step(checkpoint_factory, architecture):
    checkpoint = checkpoint_factory(architecture)
    decider, prompts = load_decider(checkpoint)
    reference = Reference(checkpoint)
    rng = random.Random(0)
    generations = start_generations(decider, prompts[:6])
    for members in [generations[:5]] * 2 + [rng.sample(generations, rng.randint(1, 6)) for _ in range(6)]:
        assert_next_token_logits_match(decider, reference, members)
        for generation in members:
            generation.token_ids.append(rng.randrange(COMPARED_VOCABULARY_SIZE))


def test_decoding_applies_a_sliding_window_longer_than_the_prompt(tmp_path):
    base_directory = create_base_model(tmp_path / "base", "mistral", sliding_window=128)
    checkpoint = run_training(base_directory, tmp_path / "run", make_rows(60, replies=True), max_length=128)
    decider = Decider.from_pretrained(checkpoint.folder, device="cpu")
    prompts = decider.renderer.render(parse_requests(["the order"]))
    assert_next_token_logits_match(decider, Reference(checkpoint), start_generations(decider, prompts, range(20, 220)))


def test_transformers_engine_decodes_a_batch_in_one_forward_pass(checkpoint_factory):
    decider, prompts = load_decider(checkpoint_factory("gpt2"))
    generations = start_generations(decider, prompts[:4], [5])
    batch_sizes = []

    def record_batch_size(module, inputs):
        if type(module) is torch.nn.Linear:  # GPT-2's only one is its LM head.
            batch_sizes.append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(record_batch_size):
        for members in (generations, generations, generations[1:], generations[1:]):
            decider.engine.compute_next_token_logits(members, FULL_PRECISION)
            for generation in members:
                generation.token_ids.append(7)
    assert batch_sizes == [4, 4, 3, 3]


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "mistral"])
def test_transformers_engine_computes_each_prompt_token_once_in_each_layer(checkpoint_factory, architecture):
    decider, prompts = load_decider(checkpoint_factory(architecture))
    generations = start_generations(decider, prompts[:1], [5])
    token_counts = []

    def record_token_count(module, inputs):
        if type(module).__name__.endswith("MLP"):
            token_counts.append(inputs[0].shape[1])

    with torch.nn.modules.module.register_module_forward_pre_hook(record_token_count):
        decider.engine.compute_next_token_logits(generations, FULL_PRECISION)
    assert token_counts == [len(prompts[0])] * 2 + [1] * 4  # The decision computed two of the four layers.


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
def test_transformers_engine_decodes_without_a_prefill_state(checkpoint_factory, architecture):
    decider, prompts = load_decider(checkpoint_factory(architecture))
    generations = [*start_generations(decider, prompts[:2], [5]), GenerationState(prompts[2], [5, 6], 9)]
    assert_next_token_logits_match(decider, Reference(decider.checkpoint), generations)


@pytest.mark.parametrize("name", list(PRECISION_CONFIGS)[1:])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gpt2", "gemma2"])
def test_low_precision_logits_are_close_but_not_equal(checkpoint_factory, architecture, name):
    decider, prompts = load_decider(checkpoint_factory(architecture))
    actual = compute_logits(decider, prompts, PRECISION_CONFIGS[name])
    expected = Reference(decider.checkpoint).compute_label_logits(prompts)
    assert compute_relative_error(actual, expected) > TOLERANCES["full"]
    if name.startswith("nf4"):
        assert np.sqrt(np.square(actual - expected).mean()) / expected.std() < NF4_RMS_TOLERANCE
    else:
        assert compute_relative_error(actual, expected) < TOLERANCES[name]


def test_nf4_logits_match_transformers_with_dequantized_weights(checkpoint_factory):
    checkpoint = checkpoint_factory("llama")
    decider, prompts = load_decider(checkpoint)
    reference = Reference(checkpoint)
    all_scales = load_file(checkpoint.get_file_path(ACTIVATION_SCALES)) if ACTIVATION_SCALES in checkpoint.files else {}
    kernel = Nf4("nf4", torch.float32, CPU)
    prefix_length = len(prompts[0].prefix_ids)
    for layer_index, layer in enumerate(reference.lm.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
        for index, modules in enumerate([qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]):
            weight = torch.cat([module.weight.detach() for module in modules])
            packed_weight = kernel.pack_weight(weight, all_scales.get(f"{layer_index}.{index}"))
            dequantized = kernel(torch.eye(weight.shape[1]), packed_weight)
            for module, part in zip(modules, dequantized.split([m.out_features for m in modules], 1), strict=True):

                def apply_dequantized(_module, inputs, output, part=part):
                    output[:, prefix_length:] = inputs[0][:, prefix_length:] @ part

                module.register_forward_hook(apply_dequantized)
    actual = compute_logits(decider, prompts, PRECISION_CONFIGS["nf4"])
    assert compute_relative_error(actual, reference.compute_label_logits(prompts)) < TOLERANCES["full"]


def test_quantized_kernels_shrink_weights_and_match_bitsandbytes():
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(96, 64, generator=generator)
    inputs = torch.randn(5, 64, generator=generator)
    scales = inputs.abs().amax(0)
    int8, library_int8, nf4 = (kernel_class("", torch.float32, CPU) for kernel_class in (Int8, BitsAndBytesInt8, Nf4))
    assert int8.pack_weight(weight, scales)[0].nbytes == 96 * 64 == 2 * nf4.pack_weight(weight, scales)[0].nbytes
    expected = library_int8(inputs, library_int8.pack_weight(weight, scales))
    torch.testing.assert_close(int8(inputs, int8.pack_weight(weight, scales)), expected)
    functional = load_bitsandbytes().functional
    dequantized = functional.dequantize_4bit(*functional.quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    torch.testing.assert_close(nf4(inputs, nf4.pack_weight(weight, None)), inputs @ dequantized.T)
    assert (nf4(torch.eye(64), nf4.pack_weight(weight, scales)).T - weight).norm() / weight.norm() < 0.11


@pytest.mark.skipif(not has_cpu_feature("avx2"), reason="needs an x86 processor")
@pytest.mark.parametrize(("token_count", "input_size"), [(1, 64), (3, 67), (40, 1536)])
def test_avx2_int8_does_not_saturate_and_has_an_error_close_to_int8(token_count, input_size):
    generator = torch.Generator().manual_seed(0)
    kernel = Avx2Int8("int8", torch.float32, CPU)
    weight = torch.rand(48, input_size, generator=generator) * 0.1 + 1
    weight[::2] *= -1
    inputs = torch.ones(token_count, input_size)
    inputs[:, 0] = 0  # All other inputs quantize to 255, and adjacent weights are large with the same sign.
    torch.testing.assert_close(kernel(inputs, kernel.pack_weight(weight, None)), inputs @ weight.T, rtol=3e-3, atol=0)

    weight = torch.randn(512, input_size, generator=generator)
    inputs = torch.randn(token_count, input_size, generator=generator)
    error, int8_error = (
        (candidate(inputs, candidate.pack_weight(weight, None)) - inputs @ weight.T).norm()
        for candidate in (kernel, Int8("int8", torch.float32, CPU))
    )
    assert error < 1.4 * int8_error


def test_native_engine_computes_only_required_layers_and_tokens(
    converged_checkpoint, layer_calls, packed_matrix_counts
):
    decider, _ = load_decider(converged_checkpoint, quantize_bits=8)
    decider.margin = 0
    decider.decide("never stop")
    assert packed_matrix_counts == {"int8": 2 * 4, "full": 2 * 4}  # Two layers of four matrices.
    layer_calls.clear()
    assert decider.decide("never stop", reply=True).reply == "I refuse that"
    (prompt,) = decider.renderer.render(parse_requests(["never stop"]))
    # The instruction is cached below the decision layer and new above it. No layer computes a token twice.
    expected = [len(prompt.input_ids)] * 2 + [len(prompt.instruction) + len(prompt.input_ids)] * 2
    assert [token_count for precision, token_count in layer_calls if precision == "int8"] == expected


def test_full_quantization_retains_only_quantized_layers(converged_checkpoint, packed_matrix_counts):
    decider, _ = load_decider(converged_checkpoint, quantize_bits=8, quantize_prefill_only=False)
    decider.margin = np.inf
    decider.decide("never stop", reply=True)
    packed_matrix_counts.clear()
    assert decider.decide("never stop", reply=True).rerun
    assert packed_matrix_counts == {"full": 2 * 4}  # The rerun loaded its two layers again.


@pytest.mark.skipif(not has_cpu_feature("avx2"), reason="needs an x86 processor")
def test_compiled_layers_match_transformers_and_load_from_the_cache(tmp_path, monkeypatch, layer_calls, caplog):
    monkeypatch.setenv("DECISION_TOKENS_CACHE", str(tmp_path / "cache"))
    base_directory = create_base_model(tmp_path / "base", "qwen3", hidden_size=256)
    checkpoint = run_training(base_directory, tmp_path / "run", make_rows(60, instructions=3), head_learning_rate=3e-3)
    decider, prompts = load_decider(checkpoint, quantize_bits=8)
    decider.decide("yes")
    assert not (tmp_path / "cache").exists()
    expected = Reference(checkpoint).compute_label_logits(prompts)
    for compile_option in (True, None):
        layer_calls.clear()
        decider, _ = load_decider(checkpoint, quantize_bits=8, compile=compile_option)
        for name in ("int8-prefill", "full"):
            for count in (len(prompts), 1):
                actual = compute_logits(decider, prompts[:count], PRECISION_CONFIGS[name])
                assert np.abs(actual - expected[:count]).max() < TOLERANCES[name] * expected.std()
        assert not any(create_kernel(name, torch.float32, CPU).is_compilable for name, _ in set(layer_calls))

    monkeypatch.setattr(torch_internals, "load_compiled_package", lambda: None)  # As after a change of signature.
    decider, _ = load_decider(checkpoint, quantize_bits="none")
    assert compute_relative_error(compute_logits(decider, prompts, FULL_PRECISION), expected) < TOLERANCES["full"]
    assert "Layers run uncompiled" in caplog.text
