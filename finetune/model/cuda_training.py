"""Faster training steps on CUDA: one varlen attention call per layer, 16-bit LoRA matmuls and compiled layers."""

import inspect
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass, replace
from functools import partial
from types import MethodType
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from finetune.model import torch_internals
from finetune.model.attention import Span
from finetune.model.decision_model import DecisionModel
from finetune.model.device import copy_to_device
from finetune.model.packing import Batch, Example, pack_examples
from finetune.model.transformers_internals import set_attention_implementation
from finetune.model.varlen_attention import (
    VarlenSizes,
    compute_differentiable_attention,
    convert_spans,
    has_flash_attention,
    pack_varlen_indices,
)

logger = logging.getLogger(__name__)

MIN_STEPS_FOR_COMPILING = 300
_VARLEN_ATTENTION = "decision_tokens_varlen"
_UNUSED_LAYER_ARGUMENTS = ("position_ids", "packed_positions", "reply_token_plan")
_MAX_GATHERED_KEY_COUNT = 65_536
_CHECK_EXAMPLE_COUNT = 4
_GRADIENT_TOLERANCE = 0.25  # Rounding differs between two 16-bit implementations. A wrong kernel gives about 1.


@dataclass(frozen=True)
class _VarlenPlan:
    """Takes the role of an `AttentionGroup` that covers the whole batch."""

    token_count: int
    indices: Tensor
    host_sizes: Tensor


def enable_cuda_training(
    model: DecisionModel, examples: Sequence[Example], step_count: int, autocast_dtype: torch.dtype | None = None
) -> list[str]:
    """Switch `model` to the fastest training step that reproduces its current gradients on this device.

    An optimization that raises or changes the gradients is logged and undone. Parameters, their gradients and the
    random state are unchanged.

    Args:
        model: With its head, its decision layer and its trainable parameters set.
        examples: The training examples. The start of a few of them is used for the check.
        step_count: The number of steps that will run. Compiling takes longer than it saves in a short run.
        autocast_dtype: The trainer's mixed-precision dtype, if it uses autocast.

    Returns:
        The names of the optimizations in use.
    """
    table = model.lm.get_input_embeddings().weight
    dtype = autocast_dtype or table.dtype
    sample = list(map(_shorten_example, examples[:_CHECK_EXAMPLE_COUNT]))
    if not model.packs_sequences or not _fits_varlen_attention(model, sample):
        return []
    if table.is_cuda and not has_flash_attention(table.device, dtype):
        return []
    optimizations = {"varlen attention": _enable_varlen_attention}
    if step_count >= MIN_STEPS_FOR_COMPILING and not getattr(model.lm, "is_quantized", False):
        optimizations["compiled layers"] = _compile_layers

    compute_gradients = partial(_compute_gradients, model, sample, autocast_dtype)
    enabled: list[str] = []
    expected = None
    for name, enable in optimizations.items():
        with ExitStack() as undo:
            try:
                expected = compute_gradients() if expected is None else expected
                enable(model, undo)
                error = float((compute_gradients() - expected).norm() / expected.norm())
                if not error < _GRADIENT_TOLERANCE:
                    raise RuntimeError(f"the gradients have a relative error of {error:.2g}")
            except Exception as exception:  # Any failure has the same remedy.
                logger.warning("Training continues without %s, which failed on this device: %s", name, exception)
                break
            undo.pop_all()
        enabled.append(name)
    return enabled


def _shorten_example(example: Example) -> Example:
    """The check runs before activation checkpointing is enabled, so a long example might not fit in memory."""
    prompt = replace(
        example.prompt, instruction=example.prompt.instruction[:48], input_ids=example.prompt.input_ids[:48]
    )
    return replace(example, prompt=prompt, reply=example.reply[:16])


def _fits_varlen_attention(model: DecisionModel, examples: Sequence[Example]) -> bool:
    """Varlen attention has no sliding window here, and it gathers a copy of a shared instruction for each example."""
    lengths = [len(example.prompt) + len(example.reply) for example in examples]
    window = getattr(model.config, "sliding_window", None)
    return sum(lengths) <= _MAX_GATHERED_KEY_COUNT and (not window or max(lengths) <= window)


def _compute_gradients(model: DecisionModel, examples: list[Example], autocast_dtype: torch.dtype | None) -> Tensor:
    """Return a sample of each layer parameter's gradient, for a fixed random projection of the hidden states."""
    parameters = [parameter for parameter in model.layers.parameters() if parameter.requires_grad]
    was_training = model.training
    model.train()
    try:
        with torch.autocast(parameters[0].device.type, autocast_dtype, enabled=autocast_dtype is not None):
            (hidden,), _ = model.run_layers(model.build_batch(examples), [model.decision_layer])
        projection = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden.device)
        # The factor keeps fp16 gradients finite without loss scaling.
        gradients = torch.autograd.grad((hidden * projection).sum() / 256, parameters, materialize_grads=True)
    finally:
        model.train(was_training)
    return torch.cat([gradient.flatten()[:4096].float() for gradient in gradients])


def _patch_method(module: nn.Module, name: str, function: Callable[..., Any], undo: ExitStack) -> None:
    setattr(module, name, MethodType(function, module))
    undo.callback(delattr, module, name)


def _enable_varlen_attention(model: DecisionModel, undo: ExitStack) -> None:
    AttentionInterface.register(_VARLEN_ATTENTION, _compute_attention)
    _patch_method(model, "build_batch", _pack_batch, undo)
    for module in model.layers.modules():
        if isinstance(module, lora.LoraLayer):
            _patch_method(module, "forward", _apply_lora, undo)


def _pack_batch(model: DecisionModel, examples: Sequence[Example]) -> Batch:
    if not torch.is_grad_enabled() or not _fits_varlen_attention(model, examples):
        return type(model).build_batch(model, examples)
    table = model.lm.get_input_embeddings().weight
    set_attention_implementation(model.lm, _VARLEN_ATTENTION)
    first_upper_layer = model.decision_layer if model.decision_layer < len(model.layers) else None

    def plan_attention(spans: Sequence[Span], first_slot: int, *_: Any) -> list[_VarlenPlan]:
        sequences = convert_spans(spans, first_slot)
        sizes = VarlenSizes.from_sequences(sequences)
        indices = copy_to_device(torch.from_numpy(pack_varlen_indices(sequences, sizes)), table.device)
        return [_VarlenPlan(sizes.token_count, indices, torch.tensor(astuple(sizes)))]

    batch = pack_examples(examples, table.dtype, torch.device("cpu"), first_upper_layer, plan_attention)
    tensors = {name: value for name, value in batch.inputs.items() if isinstance(value, Tensor)}
    batch.inputs.update({name: copy_to_device(tensor, table.device) for name, tensor in tensors.items()})
    return batch


def _compute_attention(
    _module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    (plan,) = kwargs["attention_plan"]
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    scale = scaling or query.shape[-1] ** -0.5
    keys_values = torch.cat([key, value], dim=1)
    return compute_differentiable_attention(query.contiguous(), keys_values, plan.indices, plan.host_sizes, scale)[
        None
    ], None


def _apply_lora(module: Any, inputs: Tensor) -> Tensor:
    """peft casts the inputs to the adapter's fp32, which does not run on tensor cores. This casts the adapter."""
    outputs = module.base_layer(inputs)
    down = (module.lora_A["default"].weight * module.scaling["default"]).to(outputs.dtype)
    up = module.lora_B["default"].weight.to(outputs.dtype)
    return outputs + linear(linear(inputs.to(outputs.dtype), down), up)


def _compile_layers(model: DecisionModel, undo: ExitStack) -> None:
    """The layer is an argument of the compiled function, so one compilation serves all layers."""
    logger.info("Compiling the layers for this GPU.")
    forward = type(model.layers[0]).forward
    # transformers wraps `forward` in activation checkpointing, which the compiler cannot trace.
    compiled_forward = torch_internals.compile_function(inspect.unwrap(forward))

    def run_layer(layer: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        plan = kwargs.get("attention_plan", [None])[0]
        if not isinstance(plan, _VarlenPlan) or plan.token_count == 1:  # One token is an early exit's placeholder.
            return forward(layer, hidden, *args, **kwargs)
        # Each of these would otherwise be a reason to compile again: an input without a gradient, a view, an
        # unused argument that varies, and a new token count.
        hidden = hidden.clone(memory_format=torch.contiguous_format).requires_grad_()
        kwargs = {name: value for name, value in kwargs.items() if name not in _UNUSED_LAYER_ARGUMENTS}
        rotary_embedding = [
            tensor.clone(memory_format=torch.contiguous_format) for tensor in kwargs.get("position_embeddings") or ()
        ]
        if rotary_embedding:
            kwargs["position_embeddings"] = tuple(rotary_embedding)
        for tensor in (hidden, *rotary_embedding):
            torch_internals.mark_dynamic(tensor, 1)
        torch_internals.mark_dynamic(plan.indices, 0)
        if layer.gradient_checkpointing and layer.training:
            return checkpoint(partial(compiled_forward, layer, **kwargs), hidden, *args, use_reentrant=False)
        return compiled_forward(layer, hidden, *args, **kwargs)

    for layer in model.layers:
        _patch_method(layer, "forward", run_layer, undo)
