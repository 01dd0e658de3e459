import random

import pytest
import torch

from finetune.model.attention import Span, append_range, compute_attention, compute_unfused_attention, plan_attention
from finetune.utils.preemption import set_preemption_callback


@pytest.mark.parametrize("seed", range(12))
def test_compute_attention_matches_dense_masked_attention(seed):
    rng = random.Random(seed)
    spans = []
    contexts = [()]
    slot_count = 0
    for _ in range(6):
        span = Span(rng.choice([1, 5, 31, 70, 511, 512, 700]), rng.choice(contexts))
        spans.append(span)
        contexts.append(append_range(span.context, slot_count, slot_count + span.length))
        slot_count += span.length
    visible = torch.zeros(slot_count, slot_count, dtype=torch.bool)
    span_start = 0
    for span, ranges in zip(spans, contexts[1:], strict=True):
        for start, end in ranges:
            visible[span_start : span_start + span.length, start:end] = True
        span_start += span.length
    query, keys_values = torch.randn(2, slot_count, 4, 8, generator=torch.Generator().manual_seed(seed))
    key, value = keys_values.repeat_interleave(2, dim=1).transpose(0, 1).chunk(2)
    probabilities = (0.3 * query.transpose(0, 1) @ key.mT).masked_fill(~visible.tril(), -torch.inf).softmax(-1)
    with set_preemption_callback((lambda: None) if seed % 2 else None):
        actual = compute_attention(query, keys_values, plan_attention(spans, 0, torch.float32, query.device), 0.3)
    torch.testing.assert_close(actual, (probabilities @ value).transpose(0, 1))


def test_unfused_attention_matches_the_fused_kernel():
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(3, 4, 5, 8, generator=generator)
    key, value = torch.randn(2, 3, 2, 7, 8, generator=generator)
    mask = torch.randn(3, 1, 5, 7, generator=generator)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(compute_unfused_attention(query, key, value, mask, 0.3), expected)


def test_plan_attention_allocates_no_mask_for_a_long_span():
    (group,) = plan_attention([Span(100_000, ((0, 3),))], 3, torch.float32, torch.device("cpu"))
    assert group.mask_N1QS is None
    assert group.key_slice == slice(0, 100_003)
