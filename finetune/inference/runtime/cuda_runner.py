"""Runs packed tokens through a range of layers, as one CUDA graph where the batch is small enough to need one.

Axes: T tokens, L layers, S key slots, W hidden size, G key-value heads, D head dimension.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from finetune.inference.runtime.cuda_graphs import TOKEN_ALIGNMENT, GraphCache, round_up, select_bucket
from finetune.inference.runtime.layers import DecoderLayers
from finetune.inference.runtime.linear import ActivationObserver
from finetune.model.varlen_attention import VarlenSequence, VarlenSizes, compute_varlen_attention, pack_varlen_indices

_MAX_GRAPH_INDEX_COUNT = 1 << 20


@dataclass
class PackedTokens:
    """New tokens that run at one precision."""

    layers: DecoderLayers
    hidden_TW: Tensor
    positions: Sequence[int]
    sequences: list[VarlenSequence]


@dataclass
class _GroupBuffers:
    """The padded device tensors of one `PackedTokens`."""

    layers: DecoderLayers
    sizes: VarlenSizes
    indices: Tensor
    """The positions, followed by the result of `pack_varlen_indices`."""
    input_TW: Tensor
    output_TW: Tensor


class PackedRunner:
    """Not reentrant: all graphs share the same input and output buffers.

    Args:
        rotary_table: The cosines and the signed sines of every position, each [positions, 1, D].
        hidden_size: W.
        mlp_token_count: The most tokens in one call of the MLP stage, which bounds its temporaries.
    """

    def __init__(self, rotary_table: tuple[Tensor, Tensor], hidden_size: int, mlp_token_count: int) -> None:
        device = rotary_table[0].device
        self.graphs = GraphCache(device)
        self.max_graph_token_count = min(4096, (1 << 22) // hidden_size)
        """With more tokens, kernels run for longer than it takes to launch them."""
        self._rotary_table = rotary_table
        self._mlp_token_count = round_up(mlp_token_count, TOKEN_ALIGNMENT)
        self._static_indices = torch.zeros(_MAX_GRAPH_INDEX_COUNT, dtype=torch.int32, device=device)
        self._static_hidden = torch.zeros(2, self.max_graph_token_count, hidden_size, device=device)

    def run(self, groups: Sequence[PackedTokens], layer_range: range, kv_LSGD: Tensor, is_static: bool) -> list[Tensor]:
        """Return each group's hidden states after `layer_range`. They are valid until the next call.

        Args:
            groups: A group may attend to the tokens of those before it.
            layer_range: The layers to run.
            kv_LSGD: Holds the earlier keys and values, and receives the new ones. Its last slot is scratch space.
            is_static: Whether later calls will pass the same `kv_LSGD`, so that a graph may refer to it.
        """
        sizes = [VarlenSizes.from_sequences(group.sequences) for group in groups]
        buckets = list(map(select_bucket, sizes))
        use_graph = is_static and self._can_capture(groups, buckets)
        sizes = buckets if use_graph else [_align_tokens(*pair) for pair in zip(groups, sizes, strict=True)]
        buffers = self._fill_buffers(groups, sizes, kv_LSGD.shape[1] - 1, use_graph)
        outputs = [buffer.output_TW[: len(group.hidden_TW)] for buffer, group in zip(buffers, groups, strict=True)]
        run_layers = partial(self._run_layers, buffers, layer_range, kv_LSGD)
        if use_graph:
            key = (*(group.layers for group in groups), *sizes, layer_range, kv_LSGD.data_ptr(), kv_LSGD.shape)
            self.graphs.run(key, run_layers, outputs)
        else:
            run_layers()
        return outputs

    def _can_capture(self, groups: Sequence[PackedTokens], buckets: list[VarlenSizes]) -> bool:
        return (
            all(group.layers.is_resident and group.layers.kernel.is_compilable for group in groups)
            and sum(bucket.token_count for bucket in buckets) <= self.max_graph_token_count
            and sum(bucket.token_count + sum(bucket.array_lengths) for bucket in buckets) <= _MAX_GRAPH_INDEX_COUNT
        )

    def _fill_buffers(
        self, groups: Sequence[PackedTokens], sizes: list[VarlenSizes], scratch_slot: int, use_graph: bool
    ) -> list[_GroupBuffers]:
        arrays = []
        for group, group_sizes in zip(groups, sizes, strict=True):
            positions = np.zeros(group_sizes.token_count, dtype=np.int32)
            positions[: len(group.positions)] = group.positions
            arrays.append(np.concatenate([positions, pack_varlen_indices(group.sequences, group_sizes, scratch_slot)]))
        host_indices = torch.from_numpy(np.concatenate(arrays))
        token_counts = [group_sizes.token_count for group_sizes in sizes]
        if use_graph:
            indices = self._static_indices[: len(host_indices)]
            inputs, outputs = self._static_hidden[:, : sum(token_counts)]
        else:
            indices = self._static_indices.new_empty(len(host_indices))
            inputs = outputs = self._static_hidden.new_zeros(sum(token_counts), self._static_hidden.shape[2])
        indices.copy_(host_indices)
        parts = indices.split(list(map(len, arrays))), inputs.split(token_counts), outputs.split(token_counts)
        buffers = [
            _GroupBuffers(*fields) for fields in zip((group.layers for group in groups), sizes, *parts, strict=True)
        ]
        for buffer, group in zip(buffers, groups, strict=True):
            buffer.input_TW[: len(group.hidden_TW)] = group.hidden_TW
        return buffers

    def _run_layers(self, buffers: list[_GroupBuffers], layer_range: range, kv_LSGD: Tensor) -> None:
        """Read and write only the arguments' tensors, and never synchronize, so that this can be captured."""
        scale = kv_LSGD.shape[3] ** -0.5
        for buffer in buffers:
            layers, sizes = buffer.layers, buffer.sizes
            positions, token_slots, *attention_indices = buffer.indices.split([sizes.token_count, *sizes.array_lengths])
            key_slots, query_offsets, key_offsets = attention_indices
            token_slots = token_slots.long()
            rotary_embedding = [table.index_select(0, positions) for table in self._rotary_table]
            hidden = buffer.input_TW.clone()  # A view would compile the stages a second time.
            for layer_index, keys_values in zip(layer_range, kv_LSGD, strict=True):
                weights = layers.get_layer(layer_index)
                queries, new_keys_values = layers.project_qkv(weights.qkv, hidden, *rotary_embedding)
                keys_values.index_copy_(0, token_slots, new_keys_values)
                attended = compute_varlen_attention(
                    queries, keys_values, key_slots, query_offsets, key_offsets, sizes.max_query_length, scale
                )
                if len(hidden) <= self._mlp_token_count:
                    (hidden,) = layers.apply_output_and_mlp(weights.output, hidden, attended)
                    continue
                for chunk in zip(*(part.split(self._mlp_token_count) for part in (hidden, attended)), strict=True):
                    chunk[0].copy_(*layers.apply_output_and_mlp(weights.output, *map(torch.clone, chunk)))
            buffer.output_TW.copy_(hidden)


def _align_tokens(group: PackedTokens, sizes: VarlenSizes) -> VarlenSizes:
    if isinstance(group.layers.kernel, ActivationObserver):  # It would count the padding tokens.
        return sizes
    return replace(sizes, token_count=round_up(sizes.token_count, TOKEN_ALIGNMENT))
