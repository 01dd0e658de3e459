"""The CUDA engine on a CPU, with the reference attention, against a plain transformers forward pass."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from finetune.checkpoint.base_model import read_config
from finetune.checkpoint.format import WEIGHTS
from finetune.data.rows import parse_requests
from finetune.inference.engines.base import FULL_PRECISION, PRECISION_CONFIGS, GenerationState
from finetune.inference.engines.cuda import CudaEngine
from finetune.inference.engines.cuda_check import load_checked_engine
from finetune.inference.engines.transformers import TransformersEngine
from finetune.inference.loading import load_engine
from finetune.inference.models.llama import LlamaLayerConfig
from finetune.inference.models.registry import create_decoder_config
from finetune.inference.runtime import cuda_runner
from finetune.inference.runtime.cuda_memory import plan_memory
from finetune.inference.runtime.layers import MergedWeights
from finetune.model import device as device_module
from finetune.model import torch_internals
from finetune.utils.preemption import set_preemption_callback
from tests.inference.test_cuda_training import record_compiled_graphs
from tests.support import TOLERANCES, WORDS, Reference, compute_relative_error, make_mixed_requests

CPU = torch.device("cpu")


def create_engine(checkpoint, free_bytes=2**30, cache_bytes=2**24, compile=False):
    directory = checkpoint.base.get_directory()
    weights = MergedWeights(directory, load_file(checkpoint.get_file_path(WEIGHTS)), 2.0)
    config = create_decoder_config(read_config(directory), 1024)
    return CudaEngine(checkpoint, weights, config, CPU, cache_bytes, compile, free_bytes)


def compute_logits(engine, prompts, precision):
    return engine.compute_head_logits(prompts, precision, ())[:, : len(WORDS)]


def render_prompts(checkpoint, count=12, seed=0):
    return checkpoint.create_renderer().render(parse_requests(make_mixed_requests(count, seed)))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("llama", {}), ("qwen2", {}), ("qwen3", {}), ("llama", {"decision_layer": 4}), ("qwen2", {"method": "full"})],
    ids=str,
)
def test_decisions_and_replies_match_the_reference(checkpoint_factory, architecture, options):
    checkpoint, rng = checkpoint_factory(architecture, **options), random.Random(0)
    engine, prompts, reference = create_engine(checkpoint), render_prompts(checkpoint), Reference(checkpoint)
    expected = reference.compute_label_logits(prompts)
    for _ in ("cold", "cached"):
        assert compute_relative_error(compute_logits(engine, prompts, FULL_PRECISION), expected) < TOLERANCES["full"]

    generations = [GenerationState(prompt, [5, 6], 9) for prompt in prompts[:6]]
    engine.compute_head_logits(prompts[:6], FULL_PRECISION, [generation.prefill_state for generation in generations])
    for members in [generations[:2]] * 4 + [rng.sample(generations, rng.randint(1, 6)) for _ in range(4)]:
        for generation, logits in zip(members, engine.compute_next_token_logits(members, FULL_PRECISION), strict=True):
            expected = reference.compute_next_token_logits([*generation.prompt.ids, *generation.token_ids])
            assert compute_relative_error(logits[:300], expected[:300]) < TOLERANCES["full"]
            generation.token_ids += rng.choices(range(300), k=1 if len(members) == 2 else 70)
    assert engine._runner.graphs.replay_count > 0


@pytest.mark.parametrize("cache_bytes", [0, 2**17, 2**24])
def test_graph_replays_match_the_reference_as_requests_and_the_cache_change(checkpoint_factory, cache_bytes):
    checkpoint = checkpoint_factory("llama")
    engine, prompts = create_engine(checkpoint, cache_bytes=cache_bytes), render_prompts(checkpoint, 40)
    actual = np.concatenate([compute_logits(engine, [prompt], FULL_PRECISION) for prompt in prompts])
    assert compute_relative_error(actual, Reference(checkpoint).compute_label_logits(prompts)) < TOLERANCES["full"]
    assert engine._runner.graphs.replay_count >= 10


@pytest.mark.parametrize("free_bytes", [0, 2**30], ids=["unmerged", "merged"])
@pytest.mark.parametrize("name", list(PRECISION_CONFIGS)[1:])
def test_reduced_precision_is_near_the_reference_and_not_equal(checkpoint_factory, name, free_bytes):
    checkpoint, precision = checkpoint_factory("qwen2"), PRECISION_CONFIGS[name]
    engine, prompts = create_engine(checkpoint, free_bytes), render_prompts(checkpoint)
    engine.measure_activation_scales(prompts[:4])
    engine.prepare_weights(precision)
    expected = Reference(checkpoint).compute_label_logits(prompts)
    for _ in range(4):
        assert 1e-3 < compute_relative_error(compute_logits(engine, prompts, precision), expected) < TOLERANCES[name]
    assert compute_relative_error(compute_logits(engine, prompts, FULL_PRECISION), expected) < TOLERANCES["full"]
    assert bool(engine._device_weights._resident) != precision.saves_memory


def test_activation_scales_match_those_of_the_native_engine(checkpoint_factory):
    checkpoint = checkpoint_factory("llama")
    prompts = render_prompts(checkpoint, 4)
    actual = create_engine(checkpoint).measure_activation_scales(prompts)
    torch.testing.assert_close(actual, load_engine(checkpoint, "cpu").measure_activation_scales(prompts))


def test_a_prompt_above_the_token_budget_and_the_static_buffers_matches_the_reference(checkpoint_factory):
    checkpoint = checkpoint_factory("llama")
    engine, prompts = create_engine(checkpoint), render_prompts(checkpoint)
    engine._runner._mlp_token_count = 64
    engine._static_kv_bytes = engine._static_kv_bytes[:4096]
    actual = compute_logits(engine, prompts, FULL_PRECISION)
    assert compute_relative_error(actual, Reference(checkpoint).compute_label_logits(prompts)) < TOLERANCES["full"]


def test_preemption_between_batches_leaves_both_results_correct(checkpoint_factory):
    checkpoint, nested = checkpoint_factory("llama"), []
    engine, prompts = create_engine(checkpoint, free_bytes=0), render_prompts(checkpoint, 30)
    with set_preemption_callback(lambda: nested.append(compute_logits(engine, prompts[:1], FULL_PRECISION)[0])):
        actual = compute_logits(engine, prompts, FULL_PRECISION)
    expected = Reference(checkpoint).compute_label_logits(prompts)
    assert len(nested) > 1
    assert compute_relative_error(actual, expected) < TOLERANCES["full"]
    assert np.abs(np.array(nested) - expected[0]).max() < TOLERANCES["full"] * expected.std()


def test_batches_bound_the_keys_gathered_for_a_long_shared_instruction(checkpoint_factory):
    checkpoint = checkpoint_factory("llama")
    prompts = checkpoint.create_renderer().render(parse_requests(["yes"] * 100, "the order " * 200))
    batches = list(create_engine(checkpoint, free_bytes=0)._split_batches(prompts))
    assert sorted(index for batch in batches for index in batch) == list(range(100))
    assert max(map(len, batches)) == 8 * 1024 // len(prompts[0])


@pytest.mark.parametrize("precision_name", ["full", "int8-prefill"])
def test_each_stage_compiles_once_for_all_layers_and_token_counts(checkpoint_factory, monkeypatch, precision_name):
    graphs = record_compiled_graphs(monkeypatch)
    checkpoint, precision = checkpoint_factory("qwen2"), PRECISION_CONFIGS[precision_name]
    engine, prompts = create_engine(checkpoint, compile=True), render_prompts(checkpoint)
    engine.prepare_weights(precision)
    actual = np.concatenate([compute_logits(engine, batch, precision) for batch in (prompts[:1], prompts[1:])])
    assert (
        compute_relative_error(actual, Reference(checkpoint).compute_label_logits(prompts)) < TOLERANCES[precision_name]
    )
    # The template prefix and the decision token run unquantized, which takes a second kernel.
    assert len(graphs) == 2 * len({precision.prompt, "full"})


def test_a_wrong_compiled_stage_is_logged_and_not_used(checkpoint_factory, monkeypatch, caplog):
    monkeypatch.setattr(
        torch_internals, "compile_function", lambda stage: lambda *inputs: [-tensor for tensor in stage(*inputs)]
    )
    checkpoint = checkpoint_factory("llama")
    engine, prompts = create_engine(checkpoint, compile=True), render_prompts(checkpoint, 4)
    engine.prepare_weights(FULL_PRECISION)
    actual = compute_logits(engine, prompts, FULL_PRECISION)
    assert "run uncompiled" in caplog.text
    assert compute_relative_error(actual, Reference(checkpoint).compute_label_logits(prompts)) < TOLERANCES["full"]


def raise_kernel_error(*_):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("attention", "message"),
    [(None, None), (lambda queries, *_: torch.zeros_like(queries), "RMS error"), (raise_kernel_error, "kernel image")],
    ids=["correct", "mismatch", "error"],
)
def test_self_check_accepts_only_a_correct_engine(converged_checkpoint, monkeypatch, caplog, attention, message):
    checkpoint = converged_checkpoint
    if attention:
        monkeypatch.setattr(cuda_runner, "compute_varlen_attention", attention)
    arguments = checkpoint, checkpoint.base.get_directory(), load_file(checkpoint.get_file_path(WEIGHTS)), CPU, False
    engine = load_checked_engine(checkpoint, lambda: create_engine(checkpoint), lambda: TransformersEngine(*arguments))
    if message:
        assert engine is None
        assert message in caplog.text
    else:
        assert (type(engine), len(engine.prefix_cache), engine.prefix_cache.hits) == (CudaEngine, 0, 0)


@pytest.mark.parametrize(("free_gigabytes", "fits_merged_copy"), [(23, False), (78, True)])
def test_plan_memory_for_a_7b_model(free_gigabytes, fits_merged_copy):
    config = LlamaLayerConfig(3584, 18944, 28, 4, 128, 1e-6, has_qkv_bias=False, has_qk_norm=False)
    row_counts = {"embed_tokens": 152_064, "q_proj": 3584, "o_proj": 3584, "k_proj": 512, "v_proj": 512}
    row_counts |= dict.fromkeys(("gate_proj", "up_proj", "down_proj"), 18944)

    def get_host_tensor(name):
        return torch.empty(row_counts.get(name.split(".")[-2], 1), 3584, dtype=torch.bfloat16, device="meta")

    plan = plan_memory(SimpleNamespace(get_host_tensor=get_host_tensor), config, 28, free_gigabytes * 2**30)
    assert plan.fits_merged_copy == fits_merged_copy
    assert (plan.token_budget > 32 * 513) == fits_merged_copy


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float16)], ids=str)
def test_gpu_precisions_are_fp32_and_a_checked_16_bit_format(monkeypatch, has_bf16, dtype):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bf16)
    precisions = device_module.DevicePrecisions(torch.device("cuda"), 1024)
    assert (precisions.get_dtype("full"), precisions.get_dtype("bf16"), precisions.get_dtype("int8")) == (
        torch.float32,
        dtype,
        dtype,
    )
    assert "bf16" in precisions.estimate_costs(has_int8_kernel=False)
    assert device_module.DevicePrecisions(torch.device("cuda"), 1024, fits_fp32=False).get_dtype("full") == dtype
