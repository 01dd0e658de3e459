"""The model families that run natively, with one entry for each Hugging Face `model_type`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from finetune.inference.models.llama import LlamaLayerConfig
from finetune.inference.runtime.layers import LayerConfig


class DecoderLayerConfig(LayerConfig, Protocol):
    """The layer of a decoder with rotary embeddings and full causal attention."""

    @property
    def num_key_value_heads(self) -> int: ...

    @property
    def head_dim(self) -> int: ...

    def apply_norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """Apply the family's normalization. The engine calls this with `model.norm.weight`."""


@dataclass(frozen=True)
class EncoderFamily:
    """How a family differs from BERT."""

    base_prefix: str
    """Precedes the tensor names in a model that was saved with a task head."""
    qkv_modules: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output_module: str = "attention.output.dense"
    attention_norm_module: str = "attention.output.LayerNorm"
    has_token_types: bool = True
    has_relative_bias: bool = False


DECODER_FAMILIES: dict[str, Callable[[dict[str, Any], int], DecoderLayerConfig | None]] = {
    "llama": LlamaLayerConfig.from_hf_config,
    "mistral": partial(LlamaLayerConfig.from_hf_config, defaults={"use_sliding_window": True, "sliding_window": 4096}),
    "qwen2": partial(LlamaLayerConfig.from_hf_config, has_qkv_bias=True),
    "qwen3": partial(LlamaLayerConfig.from_hf_config, defaults={"head_dim": 128}, has_qk_norm=True),
}

ENCODER_FAMILIES = {
    "bert": EncoderFamily("bert."),
    "roberta": EncoderFamily("roberta."),
    "xlm-roberta": EncoderFamily("roberta."),
    "mpnet": EncoderFamily(
        "mpnet.",
        qkv_modules=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        output_module="attention.attn.o",
        attention_norm_module="attention.LayerNorm",
        has_token_types=False,
        has_relative_bias=True,
    ),
}


def create_decoder_config(config: dict[str, Any], max_length: int) -> DecoderLayerConfig | None:
    """Return the layer config for a parsed `config.json`, or None if the native engine cannot run that model."""
    create_config = DECODER_FAMILIES.get(config["model_type"])
    return create_config(config, max_length) if create_config else None


def find_encoder_family(config: dict[str, Any]) -> EncoderFamily | None:
    """Return the family for a parsed `config.json`, or None if `BertEncoder` cannot run that model."""
    is_supported = (
        config.get("hidden_act") == "gelu"
        and config.get("position_embedding_type", "absolute") == "absolute"
        and not config.get("is_decoder")
        and not config.get("quantization_config")
    )
    return ENCODER_FAMILIES.get(config.get("model_type", "")) if is_supported else None
