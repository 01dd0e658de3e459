"""Tests that need a GPU. With one present, most other tests also use it, but their models are too narrow for bf16."""

import logging
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from finetune import Decider
from finetune.data.rows import parse_requests
from finetune.inference.engines.base import FULL_PRECISION, PRECISION_CONFIGS, GenerationState
from finetune.inference.engines.cuda import CudaEngine
from finetune.inference.runtime import cuda_runner
from finetune.inference.runtime.cuda_graphs import select_bucket
from finetune.inference.runtime.cuda_linear import SplitBf16, TensorCoreInt8, select_8bit_kernel, select_exact_kernel
from finetune.model.attention import Span, compute_attention, plan_attention
from finetune.model.cuda_training import MIN_STEPS_FOR_COMPILING, enable_cuda_training
from finetune.model.device import has_fast_bf16
from finetune.model.varlen_attention import VarlenSizes, compute_varlen_attention, convert_spans, pack_varlen_indices
from tests.inference.test_cuda_training import compute_gradients, load_model_and_examples
from tests.support import (
    ARCHITECTURES,
    TOLERANCES,
    Reference,
    compute_logits,
    compute_relative_error,
    create_base_model,
    make_mixed_requests,
    make_rows,
    run_training,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda")
CUDA_ENGINE_ARCHITECTURES = ("llama", "qwen2", "qwen3")
WIDE = {"hidden_size": 256, "initializer_range": 0.04}
SPANS = [Span(600), Span(5, ((0, 600),)), Span(200, ((0, 600),)), Span(1, ((0, 605),))]


@pytest.fixture(scope="module")
def wide_checkpoint_factory(tmp_path_factory):
    """A checkpoint that is wide enough for 16-bit paths, on a base model that is stored in bf16."""

    @cache
    def create_checkpoint(architecture):
        directory = tmp_path_factory.mktemp(architecture)
        base = create_base_model(directory / "base", architecture, dtype="bfloat16", **WIDE)
        rows = make_rows(60, replies=True, instructions=3)
        return run_training(base, directory / "run", rows, head_learning_rate=1e-3)

    return create_checkpoint


def load_decider(checkpoint, **options):
    decider = Decider.from_pretrained(checkpoint.folder, **{"device": "cuda", "compile": False} | options)
    return decider, decider.renderer.render(parse_requests([*make_mixed_requests(16), "the order " * 300]))


def check_replies(decider, prompts, precision, tolerance):
    engine, reference, generations = decider.engine, Reference(decider.checkpoint), []
    reply_prefix = decider.renderer.get_reply_prefix_ids("[REJECT]")
    for joining in ([prompts[0], prompts[-1]], prompts[1:4], [], [], [], []):
        new = [GenerationState(prompt, list(reply_prefix), 9) for prompt in joining]
        engine.compute_head_logits(joining, precision, [generation.prefill_state for generation in new])
        generations = [*generations[1:], *new] if new else generations
        all_logits = engine.compute_next_token_logits(generations, precision)
        for generation, logits in zip(generations, all_logits, strict=True):
            expected = reference.compute_next_token_logits([*generation.prompt.ids, *generation.token_ids])
            assert compute_relative_error(logits[:300], expected[:300]) < tolerance
            generation.token_ids.append(int(logits[:300].argmax()))


def list_warnings(caplog):
    records = [record for record in caplog.records if record.levelno >= logging.WARNING]
    return [
        record.getMessage() for record in records if record.name.startswith(("finetune.inference", "finetune.model"))
    ]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_decisions_and_replies_match_the_reference_in_fp32(checkpoint_factory, architecture):
    decider, prompts = load_decider(checkpoint_factory(architecture))
    assert isinstance(decider.engine, CudaEngine) == (architecture in CUDA_ENGINE_ARCHITECTURES)
    expected = Reference(decider.checkpoint).compute_label_logits(prompts)
    assert compute_relative_error(compute_logits(decider, prompts, FULL_PRECISION), expected) < TOLERANCES["full"]
    check_replies(decider, prompts, FULL_PRECISION, TOLERANCES["full"])


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "mistral", "gpt2", "gemma2"])
def test_every_precision_is_within_its_tolerance(wide_checkpoint_factory, architecture):
    checkpoint = wide_checkpoint_factory(architecture)
    decider, prompts = load_decider(checkpoint)
    expected = Reference(checkpoint).compute_label_logits(prompts)
    for name, precision in PRECISION_CONFIGS.items():
        tolerance = TOLERANCES[name] + (0 if name == "full" else 2 * TOLERANCES["bf16"])
        for _ in ("cold", "cached"):
            assert compute_relative_error(compute_logits(decider, prompts, precision), expected) < tolerance, name
    check_replies(decider, prompts, PRECISION_CONFIGS["bf16"], 2 * TOLERANCES["bf16"])


@pytest.mark.parametrize("name", ["full", "bf16", "int8-prefill"])
def test_compiled_graphs_are_used_and_within_tolerance(wide_checkpoint_factory, caplog, name):
    checkpoint, precision = wide_checkpoint_factory("qwen2"), PRECISION_CONFIGS[name]
    decider, prompts = load_decider(checkpoint, compile=True, quantize_bits="none")
    engine, expected = decider.engine, Reference(checkpoint).compute_label_logits(prompts)
    engine.prepare_weights(precision)
    tolerance = TOLERANCES[name] + (0 if name == "full" else 2 * TOLERANCES["bf16"])
    for _ in range(3):
        actual = np.concatenate([compute_logits(decider, [prompt], precision) for prompt in prompts])
        assert compute_relative_error(actual, expected) < tolerance
    assert engine._get_layers(precision.prompt).is_compiled
    assert engine._runner.graphs.replay_count > len(prompts)
    assert list_warnings(caplog) == []


def test_a_failed_self_check_selects_the_transformers_engine(converged_checkpoint, monkeypatch, caplog):
    monkeypatch.setattr(cuda_runner, "compute_varlen_attention", lambda queries, *_: torch.zeros_like(queries))
    decider, prompts = load_decider(converged_checkpoint)
    assert type(decider.engine).__name__ == "TransformersEngine"
    assert "failed its self-check" in caplog.text
    expected = Reference(converged_checkpoint).compute_label_logits(prompts)
    assert compute_relative_error(compute_logits(decider, prompts, FULL_PRECISION), expected) < TOLERANCES["full"]


def test_tensor_core_kernels_pass_their_checks(caplog):
    assert isinstance(select_8bit_kernel(torch.float16, CUDA, [256]), TensorCoreInt8)
    assert isinstance(select_exact_kernel(CUDA), SplitBf16) == has_fast_bf16(CUDA)
    assert list_warnings(caplog) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_varlen_attention_matches_the_cpu_reference_in_a_padded_bucket(dtype):
    if dtype == torch.bfloat16 and not has_fast_bf16(CUDA):
        pytest.skip("needs bf16")
    sequences = convert_spans(SPANS, 0)
    bucket = select_bucket(VarlenSizes.from_sequences(sequences))
    states = torch.randn(2, bucket.token_count, 4, 16, generator=torch.Generator().manual_seed(0))
    _, *indices = torch.from_numpy(pack_varlen_indices(sequences, bucket)).split(bucket.array_lengths)
    expected = compute_varlen_attention(*states, *indices, bucket.max_query_length, 0.25)[:806]
    arguments = *states.to(CUDA, dtype), *(tensor.to(CUDA) for tensor in indices)
    actual = compute_varlen_attention(*arguments, bucket.max_query_length, 0.25)[:806].float().cpu()
    assert (actual - expected).norm() / expected.norm() < (1e-4 if dtype == torch.float32 else 0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_tiled_attention_needs_no_kernel_with_quadratic_memory(dtype):
    inputs, results = torch.randn(2, 806, 4, 16, generator=torch.Generator().manual_seed(0)), []
    for device, device_dtype in ((torch.device("cpu"), torch.float32), (CUDA, dtype)):
        states = inputs.to(device, device_dtype, copy=True).requires_grad_()
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
            output = compute_attention(*states, plan_attention(SPANS, 0, device_dtype, device), 0.25)
        output.square().sum().backward()
        results.append(torch.cat([output.detach()[None], states.grad]).float().cpu())
    assert (results[1] - results[0]).norm() / results[0].norm() < (1e-4 if dtype == torch.float32 else 0.02)


def test_compiled_varlen_step_has_the_default_gradients(wide_checkpoint_factory, caplog):
    if not has_fast_bf16(CUDA):
        pytest.skip("needs flash attention")
    model, examples = load_model_and_examples(wide_checkpoint_factory("llama"), torch.bfloat16, CUDA)
    expected = compute_gradients(model, examples).float()
    assert enable_cuda_training(model, examples, MIN_STEPS_FOR_COMPILING) == ["varlen attention", "compiled layers"]
    assert (compute_gradients(model, examples) - expected).norm() < 0.1 * expected.norm()
    assert list_warnings(caplog) == []


@pytest.mark.parametrize("precision", [{}, {"fp16": True}], ids=["default", "fp16"])
@pytest.mark.parametrize(
    "options", [{}, {"method": "full"}, {"method": "head"}, {"quantize_bits": 4}, {"quantize_bits": 8}], ids=str
)
def test_each_training_method_learns_and_also_decides_on_a_cpu(tmp_path, precision, options):
    base = create_base_model(tmp_path / "base", "llama", **WIDE)
    rows = make_rows(300, replies=options != {"method": "head"})
    trainer = precision | {
        "max_steps": 100,
        "learning_rate": 3e-4 if options == {"method": "full"} else 3e-3,
        "activation_checkpointing": "quantize_bits" in options,
    }
    checkpoint, test_rows = run_training(base, tmp_path / "run", rows, trainer, **options), make_rows(60, seed=1)
    for device in ("cuda", "cpu"):
        decisions = Decider.from_pretrained(checkpoint.folder, device=device, compile=False).decide_batch(test_rows)
        assert sum(decision.label == row["output"] for decision, row in zip(decisions, test_rows, strict=True)) > 48


def test_a_resumed_fp16_run_matches_an_uninterrupted_one(tmp_path):
    base, rows = create_base_model(tmp_path / "base", "llama", **WIDE), make_rows(70, replies=True, instructions=3)
    trainer = {"max_steps": 10, "save_steps": 5, "fp16": True}
    uninterrupted = run_training(base, tmp_path / "uninterrupted", rows, trainer)
    shutil.copytree(uninterrupted.folder / "checkpoint-5", tmp_path / "run/checkpoint-5")
    resumed = run_training(base, tmp_path / "run", rows, trainer | {"resume_from_checkpoint": True})
    actual, expected = (
        compute_logits(decider, prompts, FULL_PRECISION)
        for decider, prompts in map(load_decider, (resumed, uninterrupted))
    )
    assert compute_relative_error(actual, expected) < TOLERANCES["bf16"]


def test_a_model_that_does_not_fit_is_placed_by_accelerate(checkpoint_factory, monkeypatch):
    checkpoint, get_memory_info = checkpoint_factory("llama"), torch.cuda.mem_get_info
    responses = iter([(1, 1)])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *device: next(responses, None) or get_memory_info(*device))
    decider, prompts = load_decider(checkpoint, device="auto")
    assert type(decider.engine).__name__ == "TransformersEngine"
    expected = Reference(checkpoint).compute_label_logits(prompts)
    assert compute_relative_error(compute_logits(decider, prompts, FULL_PRECISION), expected) < TOLERANCES["full"]
