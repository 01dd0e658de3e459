"""How the CUDA engine divides a GPU's memory between weights and activations."""

from dataclasses import dataclass

from finetune.inference.models.registry import DecoderLayerConfig
from finetune.inference.runtime.cuda_layers import DeviceWeights
from finetune.inference.runtime.layers import STAGES

_MIN_TOKEN_BUDGET, _MAX_TOKEN_BUDGET = 1024, 32_768
_MAX_STATIC_KV_BYTES = 512 << 20
_STATIC_SLOT_COUNT = 8192
_MIN_TOKEN_BUDGET_FOR_MERGING = 4096
_FP32_BYTES = 4
_MLP_TEMPORARY_COUNT = 4


@dataclass(frozen=True)
class MemoryPlan:
    fits_merged_copy: bool
    """Whether the 16-bit path gets its own merged weights. Otherwise it shares the base weights."""
    token_budget: int
    """The target number of tokens in one pass."""
    static_kv_bytes: int
    """The size of the key and value buffer that prefill graphs share."""


def plan_memory(weights: DeviceWeights, config: DecoderLayerConfig, layer_count: int, free_bytes: int) -> MemoryPlan:
    """Plan for the first `layer_count` layers, leaving room for an 8-bit copy of them."""
    specs = [spec for stage in STAGES for spec in config.get_weight_specs(stage).values()]
    sources = {source for spec in specs for source in spec.sources}
    layer = [weights.get_host_tensor(f"{config.layer_prefix}.0.{source}") for source in sources]
    parameter_count = layer_count * sum(tensor.numel() for tensor in layer)
    base_bytes = layer_count * sum(tensor.nbytes for tensor in layer)
    vocabulary_bytes = 2 * weights.get_host_tensor("model.embed_tokens.weight").nbytes
    slot_bytes = _FP32_BYTES * layer_count * 2 * config.num_key_value_heads * config.head_dim
    static_kv_bytes = min(_STATIC_SLOT_COUNT * slot_bytes, _MAX_STATIC_KV_BYTES)
    spare_bytes = free_bytes - base_bytes - parameter_count - vocabulary_bytes - static_kv_bytes

    # Half of the spare memory is left for gathered keys, replies and fragmentation.
    token_bytes = 2 * (slot_bytes + _MLP_TEMPORARY_COUNT * _FP32_BYTES * max(spec.shape[0] for spec in specs))
    merged_bytes = 2 * parameter_count
    fits_merged_copy = spare_bytes - merged_bytes >= _MIN_TOKEN_BUDGET_FOR_MERGING * token_bytes
    token_budget = (spare_bytes - (merged_bytes if fits_merged_copy else 0)) // token_bytes
    return MemoryPlan(fits_merged_copy, min(max(token_budget, _MIN_TOKEN_BUDGET), _MAX_TOKEN_BUDGET), static_kv_bytes)
