"""LoRA through peft, and fused forward and backward passes for the two modules that dominate a CPU training step."""

from functools import partial
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_RMS_NORM_CLASSES = ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm")


def add_lora(model: nn.Module, layers: nn.Module, rank: int, alpha: float) -> None:
    """Add an fp32 LoRA adapter to every linear module in `layers`, which belong to `model`."""
    linears = {module for module in layers.modules() if isinstance(module, nn.Linear | Conv1D)}
    config = LoraConfig(
        r=rank,
        lora_alpha=alpha,  # type: ignore[arg-type]  # annotated as int, used as a float
        target_modules=[name for name, module in model.named_modules() if module in linears],
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linears),
    )
    inject_adapter_in_model(config, model)
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            parameter.data = parameter.data.float()


def merge_lora(layers: nn.Module) -> None:
    """Replace each LoRA module in `layers`, which must not be quantized, by its base module with merged weights."""
    for name, module in list(layers.named_modules()):
        if isinstance(module, lora.Linear):
            weight: Any = module.get_base_layer().weight
            weight.data = weight.data + module.get_delta_weight("default")
            layers.set_submodule(name, module.get_base_layer())


def disable_inference_only_kernel(model: nn.Module) -> None:
    """Disable the AVX-512 bf16 inference kernel in the bitsandbytes modules of `model`.

    bitsandbytes selects that kernel after a forward pass under `torch.no_grad()`. The kernel has no backward pass, so
    later training steps would propagate no gradient through the quantized layers.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def patch_fused_cpu_modules(layers: nn.Module) -> None:
    """Replace the LoRA and RMSNorm forward passes, whose fp32 casts take as much CPU time as the matmuls."""
    for module in layers.modules():
        if type(module) is lora.Linear and type(module.base_layer) is nn.Linear:
            module.forward = partial(_apply_lora, module)  # type: ignore[method-assign]
        elif type(module).__name__ in _RMS_NORM_CLASSES and not module.weight.requires_grad:
            module.forward = partial(_apply_rms_norm, module)


def _apply_lora(module: Any, inputs: Tensor) -> Tensor:
    base_layer = module.base_layer
    down = (module.lora_A["default"].weight * module.scaling["default"]).to(inputs.dtype)
    up = module.lora_B["default"].weight.to(inputs.dtype)
    outputs = _Lora.apply(inputs.flatten(0, -2), base_layer.weight, base_layer.bias, down, up)
    return outputs.unflatten(0, inputs.shape[:-1])


def _apply_rms_norm(module: Any, inputs: Tensor) -> Tensor:
    return _FrozenRmsNorm.apply(inputs, module.weight, module.variance_epsilon)


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor) -> Tensor:
        projected = inputs @ down.T
        ctx.save_for_backward(inputs, weight, down, up, projected)
        return nn.functional.linear(inputs, weight, bias).addmm_(projected, up.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, down, up, projected = ctx.saved_tensors
        grad_projected = grad @ up
        grad_inputs = (grad @ weight).addmm_(grad_projected, down) if ctx.needs_input_grad[0] else None
        return grad_inputs, None, None, grad_projected.T @ inputs, (projected.T @ grad).T


class _FrozenRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        mean_square = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).float().square() / inputs.shape[-1]
        scale = (mean_square + epsilon).rsqrt().to(inputs.dtype)
        normed = inputs * scale
        ctx.save_for_backward(normed, scale, weight)
        return normed * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        normed, scale, weight = ctx.saved_tensors
        grad = grad * weight
        return grad.addcmul_(normed, (grad * normed).mean(-1, keepdim=True), value=-1).mul_(scale), None, None
