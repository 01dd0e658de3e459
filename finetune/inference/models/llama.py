"""The decoder layer of Llama, Mistral, Qwen2 and Qwen3. The residual stream stays in fp32.

Axes: T tokens, W hidden size, H query heads, G key-value heads, D head dimension.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from finetune.inference.runtime.layers import StageWeights, WeightSpec


@dataclass(frozen=True)
class LlamaLayerConfig:
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    has_qkv_bias: bool
    has_qk_norm: bool

    layer_prefix = "model.layers"

    @classmethod
    def from_hf_config(
        cls,
        config: dict[str, Any],
        max_length: int,
        *,
        defaults: dict[str, Any] | None = None,
        has_qkv_bias: bool = False,
        has_qk_norm: bool = False,
    ) -> LlamaLayerConfig | None:
        """Read a Hugging Face `config.json`.

        Args:
            config: The parsed file.
            max_length: The longest sequence that will run. A sliding window of at least this length has no effect.
            defaults: The family's values for keys that `config` omits.
            has_qkv_bias: Whether the family's query, key and value projections have a bias.
            has_qk_norm: Whether the family applies RMSNorm to each query and key head.

        Returns:
            The layer config, or None if `config` uses a feature that this layer does not implement.
        """
        config = (defaults or {}) | config
        window = config.get("sliding_window") if config.get("use_sliding_window") else None
        if window and window < max_length:
            return None
        if config.get("hidden_act", "silu") != "silu":
            return None
        if any(config.get(key) for key in ("attention_bias", "mlp_bias", "quantization_config")):
            return None
        return cls(
            hidden_size=config["hidden_size"],
            intermediate_size=config["intermediate_size"],
            num_attention_heads=config["num_attention_heads"],
            num_key_value_heads=config.get("num_key_value_heads") or config["num_attention_heads"],
            head_dim=config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
            rms_norm_eps=config.get("rms_norm_eps", 1e-6),
            has_qkv_bias=has_qkv_bias,
            has_qk_norm=has_qk_norm,
        )

    def get_weight_specs(self, stage: str) -> dict[str, WeightSpec]:
        query_size = self.num_attention_heads * self.head_dim
        if stage == "apply_output_and_mlp":
            gate_up_sources = ("mlp.gate_proj.weight", "mlp.up_proj.weight")
            return {
                "output": WeightSpec((self.hidden_size, query_size), ("self_attn.o_proj.weight",)),
                "norm": WeightSpec((self.hidden_size,), ("post_attention_layernorm.weight",)),
                "gate_up": WeightSpec((2 * self.intermediate_size, self.hidden_size), gate_up_sources),
                "down": WeightSpec((self.hidden_size, self.intermediate_size), ("mlp.down_proj.weight",)),
            }
        qkv_size = query_size + 2 * self.num_key_value_heads * self.head_dim
        specs = {
            "norm": WeightSpec((self.hidden_size,), ("input_layernorm.weight",)),
            "qkv": WeightSpec((qkv_size, self.hidden_size), tuple(f"self_attn.{name}_proj.weight" for name in "qkv")),
        }
        if self.has_qkv_bias:
            specs["qkv_bias"] = WeightSpec((qkv_size,), tuple(f"self_attn.{name}_proj.bias" for name in "qkv"))
        if self.has_qk_norm:  # Repeated for each head, so that one call normalizes queries and keys.
            sources = ("self_attn.q_norm.weight",) * self.num_attention_heads
            sources += ("self_attn.k_norm.weight",) * self.num_key_value_heads
            specs["qk_norm"] = WeightSpec((len(sources) * self.head_dim,), sources)
        return specs

    def project_qkv(self, weights: StageWeights, hidden_TW: Tensor, cos_T1D: Tensor, sin_T1D: Tensor) -> list[Tensor]:
        """Return queries [T, H, D], and keys followed by values [T, 2G, D]. `sin_T1D` is negated in its first half."""
        head_count = self.num_attention_heads
        qkv = weights.apply_linear("qkv", self.apply_norm(hidden_TW, weights.vectors["norm"]))
        if self.has_qkv_bias:
            qkv = qkv.add_(weights.vectors["qkv_bias"])
        qkv = qkv.unflatten(1, (-1, self.head_dim))
        query_key, values = qkv.split([head_count + self.num_key_value_heads, self.num_key_value_heads], dim=1)
        if self.has_qk_norm:
            query_key = self.apply_norm(query_key, weights.vectors["qk_norm"].view(-1, self.head_dim))
        halves_swapped = query_key.unflatten(2, (2, -1)).flip(2).flatten(2)
        query_key = (query_key * cos_T1D + halves_swapped * sin_T1D).to(weights.kernel.dtype)
        keys_values = torch.cat([query_key[:, head_count:], values.to(weights.kernel.dtype)], dim=1)
        return [query_key[:, :head_count].contiguous(), keys_values]

    def apply_output_and_mlp(self, weights: StageWeights, hidden_TW: Tensor, attended_THD: Tensor) -> list[Tensor]:
        """Return the layer's output [T, W]."""
        hidden_TW = weights.apply_linear("output", attended_THD.flatten(1)).add_(hidden_TW)
        gate_up = weights.apply_linear("gate_up", self.apply_norm(hidden_TW, weights.vectors["norm"]))
        gate, up = gate_up.chunk(2, dim=1)
        return [weights.apply_linear("down", torch.nn.functional.silu(gate).mul_(up)).add_(hidden_TW)]

    def apply_norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """Apply RMSNorm over the last axis."""
        return (hidden * (hidden.square().mean(-1, keepdim=True) + self.rms_norm_eps).rsqrt()).mul_(weight)

    def create_example_inputs(self, stage: str, token_count: int, dtype: torch.dtype) -> list[Tensor]:
        hidden_TW = torch.randn(token_count, self.hidden_size)
        if stage == "apply_output_and_mlp":
            return [hidden_TW, torch.randn(token_count, self.num_attention_heads, self.head_dim, dtype=dtype)]
        return [hidden_TW, torch.randn(token_count, 1, self.head_dim), torch.randn(token_count, 1, self.head_dim)]
