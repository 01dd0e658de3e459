"""Between a `DecisionModel` and the tensors that a checkpoint stores: only what the base model does not have."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.checkpoint.format import Checkpoint
from finetune.errors import InputError
from finetune.model.added_tokens import install_added_embeddings
from finetune.model.decision_model import DecisionModel, load_language_model
from finetune.model.encoder_model import EncoderModel
from finetune.model.heads import load_head
from finetune.model.lora import add_lora
from finetune.text.tokenization import PromptFormat


def collect_stored_weights(model: DecisionModel, prompt_format: PromptFormat) -> dict[str, Tensor]:
    weights = {f"head.{name}": value for name, value in model.head.state_dict().items()}
    weights["token_rows"] = model.lm.get_input_embeddings().weight[prompt_format.new_ids].float()
    for name, value in model.lm.named_parameters():
        if value.requires_grad:
            weights[_stored_name(name)] = value.half() if ".lora_" in name else value
    # With these the fast engine need not import transformers, nor repeat its many kinds of position scaling.
    rotary = None if model.is_encoder else getattr(model.lm.get_decoder(), "rotary_emb", None)
    if rotary is not None and hasattr(rotary, "inv_freq"):
        weights["rope.frequencies"] = rotary.inv_freq.float()
        weights["rope.scale"] = torch.tensor(float(getattr(rotary, "attention_scaling", 1)))
    return {name: value.detach().cpu().contiguous() for name, value in weights.items()}


def restore_model(
    checkpoint: Checkpoint,
    base: Path,
    weights: dict[str, Tensor],
    dtype: torch.dtype,
    device_map: Any,
    bits: int | None,
) -> DecisionModel:
    architecture = checkpoint.architecture
    replaced = _select_layer_weights(weights) if architecture.method == "full" else {}
    model_class = EncoderModel if checkpoint.prompt_format.is_encoder else DecisionModel
    model = model_class(load_language_model(base, dtype, device_map, bits, replaced))
    model.decision_layer = architecture.decision_layer
    if not model.is_encoder:
        install_added_embeddings(model.lm, checkpoint.prompt_format.new_ids, weights["token_rows"])
    if not architecture.reply_labels:
        model.drop_layers_above_decision()
    if architecture.method == "lora":
        load_trained_layers(model, checkpoint, weights, dtype)
    model.head = load_head(architecture.head, weights).to(model.lm.get_input_embeddings().weight.device)
    return model.eval().requires_grad_(False)


def load_trained_layers(
    model: DecisionModel, checkpoint: Checkpoint, weights: dict[str, Tensor], dtype: torch.dtype = torch.float32
) -> None:
    """Load the checkpoint's adapters or tuned weights into `model` as `dtype`, and mark them as trainable."""
    architecture = checkpoint.architecture
    trained = _select_layer_weights(weights)
    if architecture.method == "lora":
        with torch.random.fork_rng(devices=[]):
            add_lora(model.lm, model.layers, architecture.lora_rank, architecture.lora_alpha)
    elif trained:
        model.lm.to(dtype)
    parameters = {_stored_name(name): value for name, value in model.lm.named_parameters()}
    if trained.keys() - parameters.keys() or any(".lora_" in name for name in parameters.keys() - trained.keys()):
        raise InputError(f"{checkpoint.folder}: its weights do not fit the base model's modules. Train again.")
    for name, value in trained.items():
        parameters[name].data = value.to(parameters[name].device, dtype)
        parameters[name].requires_grad_(True)


def _select_layer_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value for name, value in weights.items() if not name.startswith(("head.", "rope.", "token_rows"))}


def _stored_name(name: str) -> str:
    return name.replace(".default.", ".")
