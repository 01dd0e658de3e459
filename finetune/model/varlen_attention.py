"""Causal attention over packed sequences of different lengths, in one kernel call.

CUDA's attention kernels can align the causal mask to a sequence's last key. So each sequence gathers its keys as its
prefix followed by its own tokens, and one call serves shared prefixes, cached prefixes and decoding steps.

Axes: T query tokens, S key slots, K gathered keys, B sequences, H query heads, G key heads, D head size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.model import torch_internals
from finetune.model.attention import Range, Span, append_range

# With `max_query_length == 1`, flash attention assumes as many tokens as sequences, which padding violates.
_MIN_QUERY_LENGTH_BOUND = 128


class VarlenSequence(NamedTuple):
    """The key slots of one sequence, in order. Its queries are the tokens in the last `query_count` of them."""

    query_count: int
    key_ranges: tuple[Range, ...]


@dataclass(frozen=True)
class VarlenSizes:
    """The sizes of a batch's index arrays. They may exceed what the batch needs; the rest is padding."""

    token_count: int
    sequence_count: int
    key_count: int
    max_query_length: int

    @classmethod
    def from_sequences(cls, sequences: Sequence[VarlenSequence]) -> VarlenSizes:
        """Return the sizes without padding."""
        query_counts = [sequence.query_count for sequence in sequences]
        key_count = sum(end - start for sequence in sequences for start, end in sequence.key_ranges)
        return cls(sum(query_counts), len(sequences), key_count, max(*query_counts, _MIN_QUERY_LENGTH_BOUND))

    @property
    def array_lengths(self) -> list[int]:
        """Lengths of the parts of `pack_varlen_indices`."""
        return [self.token_count, self.key_count, self.sequence_count + 1, self.sequence_count + 1]


def convert_spans(spans: Sequence[Span], first_slot: int) -> list[VarlenSequence]:
    """Return one sequence for each span, where the spans fill the key slots from `first_slot` on."""
    bounds = pairwise(accumulate((span.length for span in spans), initial=first_slot))
    return [
        VarlenSequence(span.length, append_range(span.context, start, end))
        for span, (start, end) in zip(spans, bounds, strict=True)
    ]


def expand_ranges(ranges: Sequence[Range] | np.ndarray) -> np.ndarray:
    """Concatenate `arange(start, end)` over `ranges`."""
    starts, ends = np.asarray(ranges, dtype=np.int64).reshape(-1, 2).T
    lengths = ends - starts
    return np.arange(lengths.sum()) + np.repeat(ends - lengths.cumsum(), lengths)


def pack_varlen_indices(sequences: Sequence[VarlenSequence], sizes: VarlenSizes, scratch_slot: int = 0) -> np.ndarray:
    """Pack a batch's index arrays into one int32 buffer, which takes one copy to the device.

    Args:
        sequences: The batch.
        sizes: The padded sizes. Padding sequences are empty, and padding tokens belong to no sequence.
        scratch_slot: The slot of the padding tokens.

    Returns:
        Each token's own slot [T], the slots to gather [K], the query offsets [B + 1] and the key offsets [B + 1].
    """
    query_counts = np.array([sequence.query_count for sequence in sequences])
    key_ends = np.cumsum([sum(end - start for start, end in sequence.key_ranges) for sequence in sequences])
    key_slots = expand_ranges([bounds for sequence in sequences for bounds in sequence.key_ranges])
    token_slots = key_slots[expand_ranges(np.stack([key_ends - query_counts, key_ends], axis=1))]
    query_ends = query_counts.cumsum()

    buffer = np.zeros(sum(sizes.array_lengths), dtype=np.int32)
    padded_token_slots, padded_key_slots, *offsets = np.split(buffer, np.cumsum(sizes.array_lengths)[:-1])
    padded_token_slots[:] = scratch_slot
    padded_token_slots[: len(token_slots)] = token_slots
    padded_key_slots[: len(key_slots)] = key_slots
    for padded_offsets, ends in zip(offsets, (query_ends, key_ends), strict=True):
        padded_offsets[1:] = ends[-1]
        padded_offsets[1 : len(ends) + 1] = ends
    return buffer


@cache
def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """Flash attention needs a 16-bit dtype and compute capability 8.0."""
    if device.type != "cuda" or dtype == torch.float32 or not torch.backends.cuda.is_flash_attention_available():
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def compute_varlen_attention(
    query_THD: Tensor,
    keys_values: Tensor,
    key_slots_K: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    max_query_length: int,
    scale: float,
) -> Tensor:
    """Compute attention without gradients, with no host synchronization on a GPU.

    Args:
        query_THD: The packed queries.
        keys_values: [S, 2G, D], with the key heads first.
        key_slots_K: From `pack_varlen_indices`, like `query_offsets` and `key_offsets`.
        max_query_length: An upper bound on a sequence's query count.
        scale: The factor on the attention scores.

    Returns:
        [T, H, D]. The rows of padding tokens are uninitialized.
    """
    key, value = keys_values.index_select(0, key_slots_K).chunk(2, dim=1)
    layout = query_offsets, key_offsets, max_query_length, len(key_slots_K)
    if has_flash_attention(query_THD.device, query_THD.dtype):
        return torch_internals.run_flash_attention(query_THD, key, value, layout, scale)
    if not query_THD.is_cuda:
        return _run_reference_attention(query_THD, key, value, query_offsets, key_offsets, scale)
    # The memory-efficient kernel takes fp32 and older GPUs, but no grouped-query attention.
    key, value = (states.repeat_interleave(query_THD.shape[1] // key.shape[1], dim=1) for states in (key, value))
    return torch_internals.run_efficient_attention(query_THD, key, value, layout, scale)


def _run_reference_attention(
    query: Tensor, key: Tensor, value: Tensor, query_offsets: Tensor, key_offsets: Tensor, scale: float
) -> Tensor:
    """The CUDA kernels' contract in plain operators. NaN stands for the memory that they leave uninitialized."""
    outputs = []
    for query_bounds, key_bounds in zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
        queries = query[slice(*query_bounds)].float().unflatten(1, (key.shape[1], query.shape[1] // key.shape[1]))
        keys, values = key[slice(*key_bounds)].float(), value[slice(*key_bounds)].float()
        is_future = torch.ones(len(queries), len(keys), dtype=torch.bool).triu(len(keys) - len(queries) + 1)
        scores = scale * torch.einsum("tgrd,kgd->grtk", queries, keys)
        weights = scores.masked_fill(is_future, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("grtk,kgd->tgrd", weights, values).flatten(1, 2).to(query.dtype))
    return torch.cat([*outputs, torch.full_like(query[int(query_offsets[-1]) :], torch.nan)])


@torch.library.custom_op("decision_tokens::varlen_attention", mutates_args=())
def compute_differentiable_attention(
    query_THD: Tensor, keys_values: Tensor, indices: Tensor, host_sizes: Tensor, scale: float
) -> Tensor:
    """`compute_varlen_attention` with gradients, for flash attention or a CPU, as one operator of a compiled layer.

    Args:
        query_THD: The packed queries, without padding.
        keys_values: [S, 2G, D], with the key heads first.
        indices: From `pack_varlen_indices`, on the device.
        host_sizes: The fields of `VarlenSizes`, on the CPU. As integers they would specialize the compiled layer.
        scale: The factor on the attention scores.
    """
    sizes = VarlenSizes(*host_sizes.tolist())
    _, key_slots, query_offsets, key_offsets = indices.split(sizes.array_lengths)
    return compute_varlen_attention(
        query_THD, keys_values, key_slots, query_offsets, key_offsets, sizes.max_query_length, scale
    ).contiguous()


@torch.library.custom_op("decision_tokens::varlen_attention_backward", mutates_args=())
def _compute_attention_gradients(
    output_gradient: Tensor, query: Tensor, keys_values: Tensor, indices: Tensor, host_sizes: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Recompute the forward pass: saving the gathered keys would keep a copy of a shared prefix for each row."""
    sizes = VarlenSizes(*host_sizes.tolist())
    _, key_slots, query_offsets, key_offsets = indices.split(sizes.array_lengths)
    key, value = keys_values.index_select(0, key_slots).chunk(2, dim=1)
    if query.is_cuda:
        layout = query_offsets, key_offsets, sizes.max_query_length, sizes.key_count
        gradients = torch_internals.compute_flash_gradients(output_gradient, query, key, value, layout, scale)
    else:
        _, backward, *_ = torch.func.vjp(
            partial(_run_reference_attention, query_offsets=query_offsets, key_offsets=key_offsets, scale=scale),
            query,
            key,
            value,
        )
        gradients = backward(output_gradient)
    query_gradient, *gathered_gradients = gradients
    slot_gradient = keys_values.new_zeros(keys_values.shape, dtype=torch.float32)  # a prefix sums over many rows
    slot_gradient.index_add_(0, key_slots, torch.cat(gathered_gradients, dim=1).float())
    return query_gradient.contiguous(), slot_gradient.to(keys_values.dtype)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors)


def _run_backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *_compute_attention_gradients(output_gradient, *ctx.saved_tensors, ctx.scale), None, None, None


compute_differentiable_attention.register_autograd(_run_backward, setup_context=_save_inputs)
compute_differentiable_attention.register_fake(lambda query, *_: query.new_empty(query.shape))
_compute_attention_gradients.register_fake(
    lambda _, query, keys_values, *__: (query.new_empty(query.shape), keys_values.new_empty(keys_values.shape))
)
