"""Loading a checkpoint as an fp32 model without adapters that ends at the decision layer."""

import torch
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight
from safetensors.torch import load_file
from torch import nn

from finetune.checkpoint.format import WEIGHTS, Checkpoint
from finetune.model.decision_model import DecisionModel
from finetune.model.weights import restore_model


@torch.no_grad()
def load_merged_model(checkpoint: Checkpoint, base_model: str | None) -> DecisionModel:
    """Return the model of `checkpoint` on the CPU. `base_model` is the base model's directory, if it has moved."""
    base_directory = checkpoint.base.get_directory(base_model)
    bits = checkpoint.base.bits
    weights = load_file(checkpoint.get_file_path(WEIGHTS))
    model = restore_model(checkpoint, base_directory, weights, torch.float32, {"": "cpu"}, bits)
    model.drop_layers_above_decision()
    for name, module in list(model.layers.named_modules()):
        if isinstance(module, LoraLayer):
            linear = _dequantize_linear(module.get_base_layer()) if bits else module.get_base_layer()
            linear.weight.data = linear.weight + module.get_delta_weight("default")  # type: ignore[attr-defined]
            model.layers.set_submodule(name, linear)
    for name, module in list(model.lm.named_modules()):
        if type(module).__module__.startswith("bitsandbytes"):  # one without an adapter, such as BERT's pooler
            model.lm.set_submodule(name, _dequantize_linear(module))
    # With these attributes, save_pretrained would still treat the model as adapted or quantized.
    vars(model.lm).pop("peft_config", None)
    vars(model.lm).pop("hf_quantizer", None)
    vars(model.lm.config).pop("quantization_config", None)
    return model


def _dequantize_linear(quantized: nn.Module) -> nn.Module:
    """Return an fp32 copy. Merging an adapter into quantized weights would lose most of it to rounding."""
    weight = dequantize_module_weight(quantized).float()
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    linear.weight.data = weight
    linear.register_parameter("bias", quantized.get_parameter("bias") if quantized.bias is not None else None)
    return linear
