"""The CUDA engine's index arrays, buckets, graph cache, paged KV cache and kernels, on a CPU."""

import logging
from dataclasses import astuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune.inference.runtime import cuda_graphs
from finetune.inference.runtime.cuda_graphs import GraphCache, select_bucket
from finetune.inference.runtime.cuda_linear import (
    Fp8,
    SplitBf16,
    TensorCoreInt8,
    compute_relative_error,
    select_8bit_kernel,
)
from finetune.inference.runtime.linear import BitsAndBytesInt8
from finetune.inference.runtime.paged_kv_cache import PagedKVCache
from finetune.model import torch_internals
from finetune.model.attention import Span, compute_attention, plan_attention
from finetune.model.varlen_attention import (
    VarlenSizes,
    compute_varlen_attention,
    convert_spans,
    expand_ranges,
    pack_varlen_indices,
)

CPU = torch.device("cpu")
CACHED_SLOT_COUNT = 20


@st.composite
def draw_spans(draw):
    spans = []
    slot_count = CACHED_SLOT_COUNT
    for length in draw(st.lists(st.integers(1, 40), min_size=1, max_size=6)):
        bounds = sorted(draw(st.sets(st.integers(0, slot_count), max_size=4)))
        spans.append(Span(length, tuple(zip(bounds[::2], bounds[1::2], strict=False))))
        slot_count += length
    return spans


@given(draw_spans())
def test_varlen_attention_in_a_padded_bucket_matches_tiled_attention(spans):
    sequences = convert_spans(spans, CACHED_SLOT_COUNT)
    token_count = sum(span.length for span in spans)
    bucket = select_bucket(VarlenSizes.from_sequences(sequences))
    generator = torch.Generator().manual_seed(0)
    queries = torch.randn(bucket.token_count, 4, 8, generator=generator)
    keys_values = torch.randn(CACHED_SLOT_COUNT + token_count, 4, 8, generator=generator)
    indices = torch.from_numpy(pack_varlen_indices(sequences, bucket, scratch_slot=999))
    token_slots, *attention_indices = indices.split(bucket.array_lengths)

    actual = compute_varlen_attention(queries, keys_values, *attention_indices, bucket.max_query_length, 0.3)

    plan = plan_attention(spans, CACHED_SLOT_COUNT, torch.float32, CPU)
    torch.testing.assert_close(actual[:token_count], compute_attention(queries[:token_count], keys_values, plan, 0.3))
    padding_slots = [999] * (bucket.token_count - token_count)
    assert token_slots.tolist() == [*range(CACHED_SLOT_COUNT, len(keys_values)), *padding_slots]


@given(st.builds(VarlenSizes, *[st.integers(1, 5000)] * 4))
def test_select_bucket_covers_the_batch_with_bounded_padding(sizes):
    bucket = select_bucket(sizes)
    assert all(padded >= exact for padded, exact in zip(astuple(bucket), astuple(sizes), strict=True))
    assert bucket.token_count % 32 == 0
    assert bucket.token_count <= max(1.25 * sizes.token_count, sizes.token_count + 31)


def test_graph_cache_captures_on_the_second_call_up_to_its_limit(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPH_COUNT", 1)
    cache, output, results = GraphCache(CPU), torch.zeros(1), []
    for value, key in enumerate("aaabbb"):
        cache.run(key, lambda value=value: output.fill_(value), [output])
        results.append(int(output))
    assert results == [0, 1, 1, 3, 4, 5]


def test_graph_cache_discards_a_graph_whose_replay_differs(monkeypatch, caplog):
    cache, output = GraphCache(CPU), torch.zeros(1)
    monkeypatch.setattr(cache, "_capture_graph", lambda function: lambda: None)
    for value in (1, 2, 3):
        cache.run("key", lambda value=value: output.fill_(value), [output])
        assert int(output) == value
    assert len(cache) == 0
    assert caplog.text.count("differs from eager execution") == 1


def test_paged_kv_cache_keeps_sequences_apart_and_reuses_freed_pages():
    cache = PagedKVCache(1, (2, 1), torch.float32, CPU)
    tables = [cache.create_page_table() for _ in range(3)]
    previous_count = 0
    for token_count in (1, 64, 65, 700):
        for index, table in enumerate(tables):
            slots = expand_ranges(cache.reserve_slots(table, token_count))
            cache.keys_values[0, slots[previous_count:], 0, 0] = 1000.0 * index + torch.arange(
                previous_count, token_count
            )
        previous_count = token_count
    cache.keys_values[:, -1] = -1
    for index, table in enumerate(tables):
        slots = expand_ranges(cache.reserve_slots(table, 700))
        np.testing.assert_array_equal(cache.keys_values[0, slots, 0, 0], 1000 * index + np.arange(700))
    shape = cache.keys_values.shape
    del tables, table
    cache.reserve_slots(cache.create_page_table(), 2100)
    assert cache.keys_values.shape == shape


@pytest.mark.parametrize(
    ("kernel_type", "weight_dtype", "tolerance"),
    [(SplitBf16, torch.bfloat16, 2e-5), (TensorCoreInt8, torch.float32, 0.02), (Fp8, torch.float32, 0.06)],
)
def test_kernel_scales_each_token_independently(kernel_type, weight_dtype, tolerance):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(96, 64, generator=generator).to(weight_dtype)
    inputs = torch.randn(32, 64, generator=generator) * torch.logspace(-4, 4, 32)[:, None]
    kernel = kernel_type("", torch.float32, CPU)
    outputs = kernel(inputs, kernel.pack_weight(weight, None))
    expected = inputs @ weight.float().T
    assert all(compute_relative_error(*rows) < tolerance for rows in zip(outputs, expected, strict=True))


def test_select_8bit_kernel_rejects_unaligned_shapes_and_wrong_results(monkeypatch, caplog):
    assert type(select_8bit_kernel(torch.float32, CPU, [64, 96])) is TensorCoreInt8
    assert type(select_8bit_kernel(torch.float32, CPU, [64, 100])) is BitsAndBytesInt8
    monkeypatch.setattr(torch_internals, "multiply_int8", lambda left, right: torch.ones(len(left), right.shape[1]))
    with caplog.at_level(logging.WARNING):
        assert type(select_8bit_kernel(torch.float32, CPU, [64, 96])) is BitsAndBytesInt8
    assert "TensorCoreInt8 kernel does not work" in caplog.text
