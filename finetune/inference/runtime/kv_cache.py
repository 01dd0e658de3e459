"""Decoding in the native engine: sequences share each matmul, and each attends to its own KV cache in place.

Axes: T tokens, W hidden size, L layers, S slots, G key and value heads, D head dimension.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from finetune.inference.runtime.layers import PackedLayers
from finetune.model.attention import compute_fused_attention

_CAPACITY_INCREMENT = 64

KVCacheViews = Sequence[tuple[Tensor, Tensor, Tensor]]
"""For one token and each layer: the slot for its key and value, then the keys and the values that it attends to."""


class SequenceKVCache:
    """The keys and values of one sequence, initialized from its prompt's [tokens, G, D] tensor for each layer."""

    def __init__(self, keys_values: Sequence[Tensor]) -> None:
        self._states_LGSD = torch.stack(list(keys_values)).transpose(1, 2)
        self._grow_capacity()

    def _grow_capacity(self) -> None:
        self._states_LGSD = torch.nn.functional.pad(self._states_LGSD, (0, 0, 0, _CAPACITY_INCREMENT)).contiguous()

    def get_views(self, positions: range) -> list[KVCacheViews]:
        """Return the views for the token at each of `positions`, growing the cache if necessary."""
        while positions.stop > self._states_LGSD.shape[2]:
            self._grow_capacity()
        views: list[KVCacheViews] = []
        for position in positions:
            slots = self._states_LGSD[:, :, position]
            keys, values = self._states_LGSD[:, None, :, : position + 1].chunk(2, dim=2)
            views.append(list(zip(slots, keys, values, strict=True)))
        return views


def decode_tokens(
    layers: PackedLayers, hidden_TW: Tensor, rotary_embedding: Sequence[Tensor], token_views: Sequence[KVCacheViews]
) -> Tensor:
    """Run `hidden_TW` through all layers and update the KV caches. Each sequence's tokens must be in order."""
    for layer_index, layer_views in enumerate(zip(*token_views, strict=True)):
        weights = layers.get_layer(layer_index)
        queries, keys_values = layers.project_qkv(weights.qkv, hidden_TW, *rotary_embedding)
        # Grouped-query attention: move the query heads of each KV head to the sequence axis, so K and V are read once.
        grouped_queries = queries.view(len(queries), 1, keys_values.shape[1] // 2, -1, queries.shape[2])
        outputs = []
        for query, key_value, (slot, keys, values) in zip(grouped_queries, keys_values, layer_views, strict=True):
            slot.copy_(key_value)
            outputs.append(compute_fused_attention(query, keys, values, None))
        attended = torch.cat(outputs).reshape(queries.shape)
        (hidden_TW,) = layers.apply_output_and_mlp(weights.output, hidden_TW, attended)
    return hidden_TW
