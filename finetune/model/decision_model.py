"""A transformers language model with a head on one of its layers."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AttentionInterface,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
)

from finetune.checkpoint.base_model import read_config
from finetune.checkpoint.encoder_types import ENCODER_TYPES, is_encoder_config
from finetune.errors import InputError
from finetune.model.attention import apply_sliding_window, compute_attention
from finetune.model.device import copy_to_device
from finetune.model.early_exit import register_early_exit_hooks
from finetune.model.heads import Head, PoolingIndices
from finetune.model.lora import disable_inference_only_kernel
from finetune.model.packing import Batch, Example, collect_reply_targets, pack_examples, pad_examples
from finetune.model.quantizer import load_bitsandbytes
from finetune.model.transformers_internals import get_attention_implementation, set_attention_implementation

# In these, tokens interact only through standard attention, so sequences can be packed. Other types are padded.
PACKABLE_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text", "gpt2", "granite")
MAX_CONTEXT_LENGTH = 131_072
_PACKED_ATTENTION = "decision_tokens_packed"
_FINAL_NORM_NAMES = (
    "norm",
    "ln_f",
    "final_layernorm",
    "final_layer_norm",
    "final_norm",
    "embedding_norm",
    "norm_f",
    "hyper_connection_mixer",  # Qwen4 normalizes and merges its residual streams in one module.
)
_SUPPORTED_MODELS = f"Use a causal language model, or an encoder of type {', '.join(ENCODER_TYPES)}."
_CUSTOM_CODE_ERROR = (
    "{directory}: this model needs custom code from its repository (auto_map in config.json), which is never run. "
    "Use a version that transformers implements itself (often named with -hf), or upgrade transformers."
)


class _StopForward(Exception):
    """Ends a forward pass after the last requested layer."""


def load_model_config(directory: Path) -> Any:
    """Return the transformers config in `directory`. It reads only `config.json`, and runs no custom code.

    Raises:
        InputError: If the model needs custom code, or is neither a causal language model nor a supported encoder.
    """
    stored = read_config(directory)
    model_type = stored.get("model_type")
    if model_type not in CONFIG_MAPPING:
        if "auto_map" in stored:
            raise InputError(_CUSTOM_CODE_ERROR.format(directory=directory))
        raise InputError(
            f"{directory}: the installed transformers has no model_type {model_type!r}. "
            "Run `pip install --upgrade transformers`, or use another model."
        )
    config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    if _find_auto_class(config) is None:
        raise InputError(f"{directory}: model_type {model_type} is not supported. {_SUPPORTED_MODELS}")
    return config


def _find_auto_class(config: Any) -> Any:
    if is_encoder_config(config.to_dict()):
        return AutoModel
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        return AutoModelForImageTextToText
    return None


def load_language_model(
    directory: Path,
    dtype: torch.dtype,
    device_map: Any,
    bits: int | None = None,
    tuned_weights: dict[str, Tensor] | None = None,
) -> Any:
    """Load a frozen transformers model in evaluation mode.

    Args:
        directory: The base model's files.
        dtype: The dtype of the weights that are not quantized.
        device_map: Passed to `from_pretrained`.
        bits: 4 or 8 to quantize the linear layers with bitsandbytes.
        tuned_weights: Tensors that replace those of the same name in `directory`.

    Raises:
        InputError: If the model is not supported, or `tuned_weights` has a name that the model lacks.
    """
    load_bitsandbytes()  # peft imports it even for a model that is not quantized
    config = load_model_config(directory)
    if config.model_type == "gemma3n":  # Its image encoder needs timm, and transformers can load the decoder alone.
        config = config.get_text_config()
    # With `use_kernels`, transformers would download code from the Hub on a GPU, and fail without a network.
    options: dict[str, Any] = {"dtype": dtype, "device_map": device_map, "use_kernels": False}
    if bits:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=bits == 4,
            load_in_8bit=bits == 8,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
            llm_int8_threshold=0.0,  # Above 0, a sequence's result depends on outliers in the rest of the batch.
        )
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA silently ignores the soft cap.
    if tuned_weights:  # Quantization and device placement happen during loading, so the weights are replaced first.
        source = _load_pretrained(directory, config, dtype=dtype, use_kernels=False)
        if unexpected_keys := source.load_state_dict(tuned_weights, strict=False).unexpected_keys:
            raise InputError(f"{directory} has no tensor {unexpected_keys[0]}, which was trained. Train again.")
        lm = type(source).from_pretrained(None, config=source.config, state_dict=source.state_dict(), **options)
    else:
        lm = _load_pretrained(directory, config, **options)
    for module in lm.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0  # Sequences that share a packed prefix cannot have separate dropout masks.
        elif bits == 4 and isinstance(module, nn.Linear) and (module.out_features % 32 or module.in_features % 64):
            disable_inference_only_kernel(module)  # It fails on other shapes, such as Gemma 3n's and Qwen4's gates.
    if config.model_type == "gemma3n_text":
        _disable_altup_clipping(lm)
    return lm.eval().requires_grad_(False)


def _disable_altup_clipping(lm: Any) -> None:
    """In training mode only, Gemma 3n clips two weights by direct access, which bypasses adapters and quantization."""
    config = copy.copy(lm.config)  # The model's own config is saved by exports, and None is not a valid value in it.
    vars(config)["altup_coef_clip"] = None
    for layer in lm.get_decoder().layers:
        layer.altup.config = config


def _load_pretrained(directory: Path, config: Any, **options: Any) -> Any:
    lm, loading_info = _find_auto_class(config).from_pretrained(
        directory, config=config, trust_remote_code=False, output_loading_info=True, **options
    )
    # Custom code can reuse a standard model_type. transformers then initializes the tensors it misses at random.
    has_missing_weights = any(not name.startswith("pooler.") for name in loading_info["missing_keys"])
    if has_missing_weights and getattr(config, "auto_map", None):
        raise InputError(_CUSTOM_CODE_ERROR.format(directory=directory))
    return lm


def get_context_length(directory: Path) -> int:
    """Return the maximum sequence length at which the position encoding does not depend on the batch."""
    config = load_model_config(directory).get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return min(getattr(config, "max_position_embeddings", MAX_CONTEXT_LENGTH), MAX_CONTEXT_LENGTH)


def has_per_layer_embeddings(text_config: Any) -> bool:
    """Return whether each layer has token embeddings of its own, as in Gemma 3n and Gemma 4 E2B and E4B."""
    return bool(getattr(text_config, "hidden_size_per_layer_input", 0))


class DecisionModel(nn.Module):
    """A causal language model `lm`, and a `head` that reads the output of its `decision_layer`, counted from 1."""

    head: Head
    is_encoder = False
    is_unpadded = False

    def __init__(self, lm: Any) -> None:
        super().__init__()
        self.lm = lm
        self.config = lm.config.get_text_config()
        self.decision_layer: int = self.config.num_hidden_layers
        self.packs_sequences = lm.config.model_type in PACKABLE_MODEL_TYPES
        self._default_attention = get_attention_implementation(lm)
        # A tuple, since modules that are attributes would be registered and saved twice.
        self._layers_and_norm = self._find_layers()
        if self.packs_sequences:
            register_early_exit_hooks(self.layers)

    def _find_layers(self) -> tuple[nn.ModuleList, nn.Module]:
        """Return the layers and the final norm."""
        AttentionInterface.register(_PACKED_ATTENTION, _compute_packed_attention)
        decoder = self.lm.get_decoder()
        module_lists = [module for module in decoder.children() if isinstance(module, nn.ModuleList)]
        layers = next((modules for modules in module_lists if len(modules) == self.decision_layer), None)
        norm = next(filter(None, (getattr(decoder, name, None) for name in _FINAL_NORM_NAMES)), None)
        if layers is None or norm is None:
            raise InputError(f"model_type {self.lm.config.model_type} is not supported. {_SUPPORTED_MODELS}")
        return layers, norm

    def _call_backbone(self, inputs: dict[str, Any]) -> None:
        self.lm.get_decoder()(**inputs, use_cache=False)

    @property
    def device(self) -> torch.device:
        return torch.device(self.lm.get_input_embeddings().weight.device)

    @property
    def backbone(self) -> Any:
        """The transformers module that maps token ids to the last layer's hidden states."""
        return self.lm if self.is_encoder else self.lm.get_decoder()

    @property
    def layers(self) -> nn.ModuleList:
        return self._layers_and_norm[0]

    @property
    def hidden_size(self) -> int:
        return int(self.config.hidden_size)

    def drop_layers_above_decision(self) -> None:
        """Delete the layers above `decision_layer`, and update the config where the model allows it."""
        del self.layers[self.decision_layer :]
        if has_per_layer_embeddings(self.config):  # Their forward pass reshapes by the original num_hidden_layers.
            return
        self.config.num_hidden_layers = self.decision_layer
        for name in ("layer_types", "mlp_layer_types"):
            if values := getattr(self.config, name, None):
                setattr(self.config, name, values[: self.decision_layer])

    def restore_default_attention(self) -> None:
        """Restore transformers' attention, to call `lm` directly. The next call to `build_batch` undoes this."""
        set_attention_implementation(self.lm, self._default_attention)

    def build_batch(self, examples: Sequence[Example]) -> Batch:
        """Pack or pad `examples`, and select the attention implementation that the layout needs."""
        embeddings = self.lm.get_input_embeddings().weight
        if not self.packs_sequences:
            return pad_examples(examples, embeddings.device)
        set_attention_implementation(self.lm, _PACKED_ATTENTION)
        first_upper_layer = self.decision_layer if self.decision_layer < len(self.layers) else None
        return pack_examples(examples, embeddings.dtype, embeddings.device, first_upper_layer)

    def run_layers(
        self, batch: Batch, layers: Sequence[int], logit_indices: Tensor | None = None
    ) -> tuple[list[Tensor], Tensor | None]:
        """Run a forward pass.

        Args:
            batch: The result of `build_batch`.
            layers: The layers whose outputs to return, counted from 1.
            logit_indices: Indices of the flattened tokens at which to compute vocabulary logits.

        Returns:
            The hidden states [tokens, hidden_size] of each of `layers` after the final norm, and the logits
            [logit_indices, vocabulary] or None.
        """
        states: dict[int, Tensor] = {}
        logits = None
        can_stop_early = logit_indices is None and max(layers) < len(self.layers) and not torch.is_grad_enabled()

        def record_output(layer: int, _module: nn.Module, _inputs: Any, output: Any) -> None:
            states[layer] = output[0] if isinstance(output, tuple) else output
            if can_stop_early and layer == max(layers):
                raise _StopForward

        with ExitStack() as hooks, suppress(_StopForward):
            for layer in layers:
                hooks.enter_context(self.layers[layer - 1].register_forward_hook(partial(record_output, layer)))
            if logit_indices is None:
                self._call_backbone(batch.inputs)
            else:
                # Some models scale or cap the output of their LM head, so the logits come from their own forward pass.
                select_tokens = partial(_select_tokens, logit_indices)
                hooks.enter_context(self.lm.get_output_embeddings().register_forward_pre_hook(select_tokens))
                logits = self.lm(**batch.inputs, use_cache=False).logits[0]
        return [self._normalize_output(states[layer]).flatten(0, 1) for layer in layers], logits

    def _normalize_output(self, hidden: Tensor) -> Tensor:
        """Apply to a layer's output what the model applies to that of its last layer."""
        if self.config.model_type == "gemma3n_text":
            hidden = _merge_altup_streams(hidden, self.backbone.altup_unembed_projections)
        normalized: Tensor = self._layers_and_norm[1](hidden)
        return normalized

    def compute_features(self, hidden: Tensor, batch: Batch, head: Head) -> Tensor:
        """Return the input of the classifier of `head` [examples, features], from `hidden` [tokens, hidden_size]."""
        hidden = hidden.to(head.classifier.weight.device)
        indices = PoolingIndices.from_ranges([[input_range] for input_range in batch.input_ranges], hidden.device)
        decision_indices = torch.tensor([decision_index for _, decision_index in batch.input_ranges])
        decision_states = hidden[copy_to_device(decision_indices, hidden.device)]
        return head.compute_features(decision_states, hidden, indices)

    def forward(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the label logits [examples, labels], each example's summed reply loss, and the head's features."""
        batch = self.build_batch(examples)
        reply_indices, targets = collect_reply_targets(examples, batch)
        (hidden,), reply_logits = self.run_layers(batch, [self.decision_layer], reply_indices if len(targets) else None)
        features = self.compute_features(hidden, batch, self.head)
        label_logits = self.head.compute_logits(features)
        device = label_logits.device
        reply_losses = label_logits.new_zeros(len(examples))
        if reply_logits is not None:
            targets = copy_to_device(targets, reply_logits.device)
            token_losses = nn.functional.cross_entropy(reply_logits.float(), targets, reduction="none")
            token_counts = torch.tensor([max(len(example.reply) - 2, 0) for example in examples])
            example_indices = copy_to_device(torch.repeat_interleave(token_counts), device)
            reply_losses = reply_losses.index_add(0, example_indices, token_losses.to(device))
        return label_logits, reply_losses, features


def _merge_altup_streams(streams: Tensor, projections: nn.ModuleList) -> Tensor:
    """Average Gemma 3n's residual streams [streams, B, S, W], each projected and scaled to the RMS of the first."""
    target_rms = streams[0].square().mean(-1, keepdim=True).sqrt()
    outputs = [streams[0]]
    for stream, projection in zip(streams[1:], projections, strict=True):
        projected = projection(stream).to(streams)
        rms = projected.square().mean(-1, keepdim=True).clamp(min=1e-5).sqrt()
        outputs.append(projected * target_rms / rms)
    return torch.stack(outputs).mean(0)


def _select_tokens(indices: Tensor, _module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].flatten(0, 1)[None, indices]


def _compute_packed_attention(
    _module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    attention_plan = kwargs["attention_plan"]
    window = kwargs.get("sliding_window")
    token_count = query.shape[2]
    if window and window < token_count:
        positions = kwargs["packed_positions"][0, :token_count].to(attention_plan[0].keys_NS.device)
        attention_plan = apply_sliding_window(attention_plan, positions, window, value.dtype)
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    key_value = torch.cat([key, value], dim=1)
    output = compute_attention(query, key_value, attention_plan, scaling or query.shape[-1] ** -0.5)
    return output[None], None
