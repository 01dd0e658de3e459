"""Batch layouts: one packed sequence that contains each shared instruction once, or right-padded sequences."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from finetune.data.batching import batch_by_length
from finetune.model.attention import TILE_SIZE, Range, Span, plan_attention
from finetune.model.early_exit import ReplyTokenPlan
from finetune.text.tokenization import Prompt, TokenIds


@dataclass(frozen=True, slots=True)
class Example:
    prompt: Prompt
    row_index: int = 0
    """The example's row in the table of targets."""
    reply: TokenIds = ()
    """The label token, the reply and EOS, as returned by `Renderer.render_reply`."""


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]
    """Keyword arguments for the transformers model."""
    input_ranges: list[tuple[int, int]]
    """The range of each example's input among the flattened tokens. The end index is that of its decision token."""
    prefix_starts: Sequence[int] = ()
    """Where each example's template prefix and instruction start among the flattened tokens."""


def pack_examples(
    examples: Sequence[Example],
    dtype: torch.dtype,
    device: torch.device,
    first_upper_layer: int | None,
    plan_attention: Callable[[Sequence[Span], int, torch.dtype, torch.device], list[Any]] = plan_attention,
) -> Batch:
    """Pack `examples` into one sequence. Those with a reply come first, and only they reach `first_upper_layer`."""
    token_ids: list[int] = []
    positions: list[int] = []
    spans: list[Span] = []
    prefix_ranges: dict[TokenIds, Range] = {}
    input_ranges = [(0, 0)] * len(examples)

    def append_span(span_ids: TokenIds, context: tuple[Range, ...] = (), position: int = 0) -> Range:
        start = len(token_ids)
        spans.append(Span(len(span_ids), context))
        token_ids.extend(span_ids)
        positions.extend(range(position, position + len(span_ids)))
        return start, len(token_ids)

    def append_examples(has_reply: bool) -> None:
        for index, example in enumerate(examples):
            if bool(example.reply) != has_reply:
                continue
            prompt = example.prompt
            prefix_ids = prompt.prefix_ids + prompt.instruction
            if prefix_ids not in prefix_ranges:
                prefix_ranges[prefix_ids] = append_span(prefix_ids)
            suffix_ids = (*prompt.input_ids, prompt.decision, *example.reply[:-1])
            start, _ = append_span(suffix_ids, (prefix_ranges[prefix_ids],), len(prefix_ids))
            input_ranges[index] = start, start + len(prompt.input_ids)
        for _ in range(-len(token_ids) % TILE_SIZE):  # Pad, because oneDNN builds and caches a kernel for each shape.
            append_span((token_ids[0],))

    append_examples(has_reply=True)
    reply_spans = list(spans)
    append_examples(has_reply=False)
    position_ids = torch.tensor([positions], device=device)
    inputs: dict[str, Any] = {
        "input_ids": torch.tensor([token_ids], device=device),
        "position_ids": position_ids,
        "packed_positions": position_ids,
        "attention_plan": plan_attention(spans, 0, dtype, device),
    }
    if first_upper_layer is not None and len(reply_spans) < len(spans):
        reply_plan = plan_attention(reply_spans or [Span(1)], 0, dtype, device)
        inputs["reply_token_plan"] = ReplyTokenPlan(first_upper_layer, reply_plan)
    prefix_starts = [prefix_ranges[example.prompt.prefix_ids + example.prompt.instruction][0] for example in examples]
    return Batch(inputs, input_ranges, prefix_starts)


def pad_examples(examples: Sequence[Example], device: torch.device) -> Batch:
    """Right-pad `examples`. A causal model needs no mask, since no token attends to the padding after it."""
    sequences = [torch.tensor(example.prompt.ids + example.reply[:-1]) for example in examples]
    input_ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    row_starts = list(range(0, input_ids.numel(), input_ids.shape[1]))
    input_ranges = []
    for row_start, example in zip(row_starts, examples, strict=True):
        decision_index = row_start + len(example.prompt) - 1
        input_ranges.append((decision_index - len(example.prompt.input_ids), decision_index))
    return Batch({"input_ids": input_ids.to(device)}, input_ranges, row_starts)


def split_by_tokens(examples: Sequence[Example], budget: int, shared: bool) -> Iterator[list[int]]:
    """Yield the indices of `examples` in batches of about `budget` tokens.

    With `shared`, the batches are for packing: common prefixes are adjacent, and an instruction is counted once.
    Otherwise padding is counted.
    """
    lengths = [len(example.prompt) + len(example.reply) for example in examples]
    if not shared:
        yield from batch_by_length([range(length) for length in lengths], budget)
        return
    prompts = [example.prompt for example in examples]
    batch: list[int] = []
    token_count = max_length = 0
    for index in sorted(range(len(prompts)), key=lambda index: (prompts[index].instruction, prompts[index].input_ids)):
        prompt = prompts[index]
        token_count += lengths[index]
        limit: float = budget
        if batch and prompts[batch[-1]].instruction == prompt.instruction:
            token_count -= len(prompt.prefix_ids) + len(prompt.instruction)
            limit = max(budget, 1.5 * max_length)  # A new batch would recompute a long instruction.
        if batch and token_count > limit:
            yield batch
            batch = []
            token_count = lengths[index]
            max_length = 0
        batch.append(index)
        max_length = max(max_length, lengths[index])
    if batch:
        yield batch


def collect_reply_targets(examples: Sequence[Example], batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the flat indices that predict reply tokens, and those tokens. The label and its newline are inputs."""
    indices: list[int] = []
    targets: list[int] = []
    for example, (_, decision_index) in zip(examples, batch.input_ranges, strict=True):
        indices += range(decision_index + 2, decision_index + len(example.reply))
        targets += example.reply[2:]
    return torch.tensor(indices, dtype=torch.long), torch.tensor(targets, dtype=torch.long)
