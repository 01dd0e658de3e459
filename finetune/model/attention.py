"""Attention over packed sequences, which share one copy of each common prefix and have no padding.

Queries are split into tiles of consecutive tokens, and each tile gathers only the keys that its tokens attend to.
A slot is an index into the batch's key-value tensor.
Axes: T tokens, N tiles, Q queries of a tile, S keys of a tile, H query heads, G key-value heads, D head dimension.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from finetune.model.device import disable_cudnn_attention
from finetune.utils.preemption import is_preemptible, yield_to_scheduler

TILE_SIZE = 32
_LONG_TILE_SIZE = 128
_MIN_CAUSAL_SPAN_LENGTH = 512
_MAX_GROUP_KEY_COUNT = 16_384  # Bounds the copy of keys that one attention call gathers.
_MASK_VALUE = -1e30  # Finite, so that a fully masked query gives no NaN.
_CAUSAL_MASK = np.tri(_LONG_TILE_SIZE, dtype=bool)

Range = tuple[int, int]
"""Start slot and exclusive end slot."""


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive new tokens, which attend causally to each other and to all slots in `context`."""

    length: int
    context: tuple[Range, ...] = ()


@dataclass(frozen=True)
class AttentionGroup:
    """The inputs of one attention call: consecutive tiles of one shape, or one long span."""

    token_count: int
    keys_NS: Tensor
    """The slots that each tile attends to."""
    mask_N1QS: Tensor | None
    """Additive mask. None for a long span, which is causal and has its own keys last."""
    key_slice: slice | None
    """Equal to `keys_NS` if those slots are contiguous, so that they need no copy."""


class _Segment(NamedTuple):
    """The part of `span` that lies in one tile, in slots."""

    span: Span
    span_start: int
    start: int
    end: int


class _Tile(NamedTuple):
    slots_S: np.ndarray
    visible_QS: np.ndarray


def append_range(ranges: tuple[Range, ...], start: int, end: int) -> tuple[Range, ...]:
    """Append (`start`, `end`) to `ranges`, merging it with an adjacent last range."""
    if ranges and ranges[-1][1] == start:
        return (*ranges[:-1], (ranges[-1][0], end))
    return (*ranges, (start, end))


def plan_attention(
    spans: Sequence[Span], first_slot: int, dtype: torch.dtype, device: torch.device
) -> list[AttentionGroup]:
    """Return the attention plan, valid for every layer, for `spans` that occupy consecutive slots from `first_slot`."""
    plan: list[AttentionGroup] = []
    slots = accumulate((span.length for span in spans), initial=first_slot)
    for is_causal, pairs in groupby(zip(spans, slots, strict=False), lambda pair: _uses_causal_kernel(pair[0])):
        if is_causal:
            plan += [_plan_causal_span(span, slot, device) for span, slot in pairs]
        else:
            short_spans, starts = zip(*pairs, strict=True)
            plan += _plan_tiles(short_spans, starts[0], dtype, device)
    return plan


def _uses_causal_kernel(span: Span) -> bool:
    """The causal kernel needs no mask and is twice as fast, but computes a padding query for each context slot."""
    return span.length >= _MIN_CAUSAL_SPAN_LENGTH and span.length >= sum(end - start for start, end in span.context)


def _plan_causal_span(span: Span, slot: int, device: torch.device) -> AttentionGroup:
    ranges = append_range(span.context, slot, slot + span.length)
    keys_S = torch.cat([torch.arange(start, end, device=device) for start, end in ranges])
    return AttentionGroup(span.length, keys_S[None], None, slice(*ranges[0]) if len(ranges) == 1 else None)


def _plan_tiles(
    spans: Sequence[Span], first_slot: int, dtype: torch.dtype, device: torch.device
) -> list[AttentionGroup]:
    """Group consecutive tiles that have the same query count and similar key counts."""
    groups: list[list[_Tile]] = []
    min_key_count = max_key_count = 0
    for tile in map(_build_tile, _split_into_tiles(spans, first_slot)):
        key_count = len(tile.slots_S)
        min_key_count = min(min_key_count, key_count)
        max_key_count = max(max_key_count, key_count)
        fits_last_group = (
            groups
            and len(tile.visible_QS) == len(groups[-1][0].visible_QS)
            and max_key_count <= 1.25 * min_key_count + 2 * TILE_SIZE
            and max_key_count * len(groups[-1]) <= _MAX_GROUP_KEY_COUNT
        )
        if not fits_last_group:
            groups.append([])
            min_key_count = max_key_count = key_count
        groups[-1].append(tile)
    return [_stack_tiles(tiles, dtype, device) for tiles in groups]


def _split_into_tiles(spans: Sequence[Span], slot: int) -> Iterator[list[_Segment]]:
    segments: list[_Segment] = []
    capacity = TILE_SIZE
    for span in spans:
        span_start = slot
        span_end = slot + span.length
        while slot < span_end:
            if not segments and span_end - slot > 2 * TILE_SIZE:
                capacity = _LONG_TILE_SIZE
            length = min(capacity, span_end - slot)
            segments.append(_Segment(span, span_start, slot, slot + length))
            slot += length
            capacity -= length
            if not capacity:
                yield segments
                segments = []
                capacity = TILE_SIZE
    if segments:
        yield segments


def _build_tile(segments: list[_Segment]) -> _Tile:
    tile_start = segments[0].start
    tile_end = segments[-1].end
    ranges = {(segments[0].span_start, tile_end)}.union(*(segment.span.context for segment in segments))
    merged_ranges: list[list[int]] = []
    for start, end in sorted(ranges):
        if merged_ranges and start <= merged_ranges[-1][1]:
            merged_ranges[-1][1] = max(merged_ranges[-1][1], end)
        else:
            merged_ranges.append([start, end])
    slots_S = np.concatenate([np.arange(start, end) for start, end in merged_ranges])
    visible_QS = np.zeros((tile_end - tile_start, len(slots_S)), dtype=bool)
    offset = len(slots_S) - tile_end  # The tile's own slots come last, so their column is slot + offset.
    for span, span_start, start, end in segments:
        visible = visible_QS[start - tile_start : end - tile_start]
        for context_start, context_end in span.context:
            column = slots_S.searchsorted(context_start)
            visible[:, column : column + context_end - context_start] = True
        visible[:, span_start + offset : start + offset] = True
        visible[:, start + offset : end + offset] = _CAUSAL_MASK[: end - start, : end - start]
    return _Tile(slots_S, visible_QS)


def _stack_tiles(tiles: list[_Tile], dtype: torch.dtype, device: torch.device) -> AttentionGroup:
    key_count = max(len(tile.slots_S) for tile in tiles)
    query_count = len(tiles[0].visible_QS)
    first_slots = tiles[0].slots_S
    key_slice = None
    if len(tiles) == 1 and first_slots[-1] - first_slots[0] == key_count - 1:
        key_slice = slice(first_slots[0], first_slots[-1] + 1)
    else:
        key_count += -key_count % 16  # Full SIMD vectors, and fewer shapes in the kernel cache.
    keys_NS = np.zeros((len(tiles), key_count), dtype=np.int64)
    mask_NQS = np.full((len(tiles), query_count, key_count), _MASK_VALUE, dtype=np.float32)
    for index, (slots_S, visible_QS) in enumerate(tiles):
        keys_NS[index, : len(slots_S)] = slots_S
        np.copyto(mask_NQS[index, :, : len(slots_S)], 0, where=visible_QS)
    mask_N1QS = torch.from_numpy(mask_NQS)[:, None].clamp_(min=torch.finfo(dtype).min).to(device, dtype)
    return AttentionGroup(len(tiles) * query_count, torch.from_numpy(keys_NS).to(device), mask_N1QS, key_slice)


def apply_sliding_window(
    plan: list[AttentionGroup], positions_T: Tensor, window: int, dtype: torch.dtype
) -> list[AttentionGroup]:
    """Return `plan`, which must start at slot 0, with keys `window` or more positions before their query masked."""
    windowed_plan = []
    for group, positions in zip(plan, positions_T.split([group.token_count for group in plan]), strict=True):
        query_positions = positions.view(len(group.keys_NS), 1, -1, 1)
        key_positions = positions_T[group.keys_NS][:, None, None]
        mask = positions.new_zeros((), dtype=dtype) if group.mask_N1QS is None else group.mask_N1QS
        is_masked = (key_positions <= query_positions - window) | (key_positions > query_positions)
        windowed_plan.append(replace(group, mask_N1QS=mask.masked_fill(is_masked, torch.finfo(mask.dtype).min)))
    return windowed_plan


def compute_attention(query_THD: Tensor, keys_values: Tensor, plan: list[AttentionGroup], scale: float) -> Tensor:
    """Return the attention output [T, H, D]. `keys_values` is [slots, 2G, D], with the key heads first."""
    outputs = []
    for group, queries in zip(plan, query_THD.split([group.token_count for group in plan]), strict=True):
        yield_to_scheduler()
        if group.key_slice:
            gathered_kv = keys_values[None, group.key_slice]
        else:
            slots = group.keys_NS.flatten().to(queries.device)
            gathered_kv = keys_values.index_select(0, slots).unflatten(0, group.keys_NS.shape)
        if not gathered_kv.is_cpu:  # Grouped-query attention with a mask or fp32 selects the quadratic-memory kernel.
            gathered_kv = gathered_kv.repeat_interleave(2 * queries.shape[1] // gathered_kv.shape[2], dim=2)
        key_NGSD, value_NGSD = gathered_kv.transpose(1, 2).chunk(2, dim=1)
        query_NHQD = queries.unflatten(0, (len(gathered_kv), -1)).transpose(1, 2)
        if group.mask_N1QS is None:
            output = _attend_causal_span(query_NHQD, key_NGSD, value_NGSD, scale)
        else:
            output = _attend_tiles(query_NHQD, key_NGSD, value_NGSD, group.mask_N1QS.to(queries), scale)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def compute_fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """Call `scaled_dot_product_attention` with any back end but cuDNN."""
    if query.is_cpu:
        return scaled_dot_product_attention(query, key, value, mask, **options)
    with disable_cudnn_attention():
        return scaled_dot_product_attention(query, key, value, mask, **options)


def compute_unfused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Compute attention as two matmuls, which in bf16 on a CPU take under half the time of the fused kernel.

    `query` and the result are [N, H, Q, D], and `key` and `value` are [N, G, S, D]. `mask` is additive.
    """
    tile_count, kv_head_count, key_count, head_dim = key.shape
    grouped_query = (query * scale).reshape(tile_count, kv_head_count, -1, head_dim)
    logits = (grouped_query @ key.mT).view(*query.shape[:3], key_count)
    if mask is not None:
        logits = logits + mask if logits.requires_grad else logits.add_(mask)
    probabilities = logits.softmax(-1).view(tile_count, kv_head_count, -1, key_count)
    return (probabilities @ value).view(query.shape)


def _attend_causal_span(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    padding_length = key.shape[2] - query.shape[2]
    padded_query = torch.nn.functional.pad(query, (0, 0, padding_length, 0))
    call_count = key.shape[1] if is_preemptible() else 1  # One call for each KV head adds preemption points.
    chunks = [states.chunk(call_count, dim=1) for states in (padded_query, key, value)]
    outputs = []
    for query_chunk, key_chunk, value_chunk in zip(*chunks, strict=True):
        output = compute_fused_attention(
            query_chunk, key_chunk, value_chunk, None, is_causal=True, scale=scale, enable_gqa=True
        )
        outputs.append(output[:, :, padding_length:])
        yield_to_scheduler()
    return torch.cat(outputs, dim=1)


def _attend_tiles(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    tile_count, kv_head_count, key_count, head_dim = key.shape
    query_count = query.shape[2]
    if query_count == 1:
        # Grouped-query attention: move the query heads of each KV head to the sequence axis, so K and V are read once.
        grouped_query = query.reshape(tile_count, kv_head_count, -1, head_dim)
        return compute_fused_attention(grouped_query, key, value, mask, scale=scale).reshape(query.shape)
    # Unfused attention is slower if its logits are tiny or exceed the CPU cache. Autograd retains those logits, so
    # training uses it only for short sequences.
    logit_count = tile_count * query_count * key_count
    suits_unfused = key_count <= 512 if query.requires_grad else 2**12 <= logit_count <= 2**19
    if query.is_cpu and query.dtype == torch.bfloat16 and suits_unfused:
        return compute_unfused_attention(query, key, value, mask, scale)
    return compute_fused_attention(query, key, value, mask, scale=scale, enable_gqa=True)
