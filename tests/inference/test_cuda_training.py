"""The CUDA training step on a CPU, with the reference attention, against the default step."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from finetune.checkpoint.format import WEIGHTS
from finetune.data.rows import parse_requests
from finetune.model import cuda_training
from finetune.model.cuda_training import MIN_STEPS_FOR_COMPILING, enable_cuda_training
from finetune.model.packing import Example
from finetune.model.weights import restore_model
from tests.support import make_mixed_requests


def load_model_and_examples(checkpoint, dtype=torch.float32, device="cpu"):
    weights = load_file(checkpoint.get_file_path(WEIGHTS))
    model = restore_model(checkpoint, checkpoint.base.get_directory(), weights, dtype, {"": device}, None).train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".lora_" in name)
    prompts = checkpoint.create_renderer().render(parse_requests(make_mixed_requests(8)))
    return model, [Example(prompt, reply=(5, 6, 7, 8) * (index % 2)) for index, prompt in enumerate(prompts)]


def compute_gradients(model, examples):
    logits, reply_losses, *_ = model(examples)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(logits.square().sum() + reply_losses.sum(), parameters, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def record_compiled_graphs(monkeypatch):
    """Make `torch.compile` trace without generating code, and return the list to which it appends its graphs."""
    graphs = []

    def record_graph(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph))
    return graphs


def assert_gradients_match(actual, expected):
    assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2", "granite"])
def test_varlen_step_has_the_default_gradients(checkpoint_factory, architecture):
    model, examples = load_model_and_examples(checkpoint_factory(architecture))
    expected, random_state = compute_gradients(model, examples), torch.get_rng_state()
    assert enable_cuda_training(model, examples, step_count=1) == ["varlen attention"]
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_gradients_match(compute_gradients(model, examples), expected)


@pytest.mark.parametrize("architecture", ["mistral", "gemma2"])
def test_sliding_windows_and_unpacked_models_keep_the_default_step(checkpoint_factory, architecture):
    assert enable_cuda_training(*load_model_and_examples(checkpoint_factory(architecture)), step_count=1000) == []


def test_one_compilation_serves_all_layers_and_batches(checkpoint_factory, monkeypatch):
    graphs = record_compiled_graphs(monkeypatch)
    model, examples = load_model_and_examples(checkpoint_factory("llama"))
    batches = [examples, examples[:1], examples[1:2]]
    expected = [compute_gradients(model, batch) for batch in batches]
    assert enable_cuda_training(model, examples, MIN_STEPS_FOR_COMPILING) == ["varlen attention", "compiled layers"]
    model.lm.activation_checkpointing_enable()
    for batch, expected_gradients in zip(batches, expected, strict=True):
        assert_gradients_match(compute_gradients(model, batch), expected_gradients)
    assert len(graphs) == 1


def test_a_batch_with_too_many_keys_takes_the_default_step(checkpoint_factory, monkeypatch):
    model, examples = load_model_and_examples(checkpoint_factory("llama"))
    expected = compute_gradients(model, examples)
    assert enable_cuda_training(model, examples, step_count=1) == ["varlen attention"]
    monkeypatch.setattr(cuda_training, "_MAX_GATHERED_KEY_COUNT", 100)
    monkeypatch.setattr(cuda_training, "compute_differentiable_attention", None)
    assert_gradients_match(compute_gradients(model, examples), expected)


@pytest.mark.parametrize("attention", [lambda query, *_: query, None], ids=["mismatch", "error"])
def test_a_failed_optimization_is_logged_and_undone(checkpoint_factory, monkeypatch, caplog, attention):
    model, examples = load_model_and_examples(checkpoint_factory("llama"))
    expected = compute_gradients(model, examples)
    monkeypatch.setattr(cuda_training, "compute_differentiable_attention", attention)
    assert enable_cuda_training(model, examples, step_count=1000) == []
    assert "without varlen attention" in caplog.text
    assert_gradients_match(compute_gradients(model, examples), expected)
