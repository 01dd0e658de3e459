"""Plans which tokens of a batch must be computed, and the key-value slot of each token. It runs no tensor code.

Slots hold the template prefix, the cached blocks, the new prompt tokens and the decision tokens, in that order.
A prompt consists of blocks, which are cacheable, and a tail, which may share a prefix with the previous prompt's tail.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import NamedTuple

from finetune.inference.runtime.prefix_cache import BLOCK_SIZE, KVBlock, split_into_blocks
from finetune.model.attention import Range, Span, append_range
from finetune.text.tokenization import Prompt, TokenIds

Ranges = tuple[Range, ...]


@dataclass
class PrefillPlan:
    cached_blocks: dict[bytes, KVBlock] = field(default_factory=dict)
    block_slots: dict[bytes, Range] = field(default_factory=dict)
    """The slots of every block, cached or new, in prompt order."""
    first_new_slot: int = 0
    token_ids: list[int] = field(default_factory=list)
    """The new prompt tokens. `positions` and `prompt_indices` have one entry for each."""
    positions: list[int] = field(default_factory=list)
    prompt_indices: list[int] = field(default_factory=list)
    """The first prompt that contains the token."""
    prompt_spans: list[Span] = field(default_factory=list)
    decision_spans: list[Span] = field(default_factory=list)
    input_ranges: list[list[Range]] = field(default_factory=list)
    """The slots of each prompt's input tokens, which the head pools."""

    def append_tokens(self, token_ids: TokenIds, position: int, prompt_index: int, context: Ranges) -> Range:
        """Schedule `token_ids`, which start at `position` and attend to `context`, and return their slots."""
        start = self.first_new_slot + len(self.token_ids)
        extends_last_span = self.prompt_indices and self.prompt_indices[-1] == prompt_index and context[-1][1] == start
        span = self.prompt_spans.pop() if extends_last_span else Span(0, context)
        self.prompt_spans.append(Span(span.length + len(token_ids), span.context))
        self.token_ids += token_ids
        self.positions += range(position, position + len(token_ids))
        self.prompt_indices += [prompt_index] * len(token_ids)
        return start, start + len(token_ids)


class _SplitPrompt(NamedTuple):
    instruction_blocks: list[tuple[bytes, TokenIds]]
    input_blocks: list[tuple[bytes, TokenIds]]
    tail_ids: TokenIds


def build_prefill_plan(prompts: Sequence[Prompt], find_block: Callable[[bytes], KVBlock | None]) -> PrefillPlan:
    """Return the plan for `prompts`. `find_block` returns the cached block for a hash, or None."""
    plan = PrefillPlan()
    prefix_length = len(prompts[0].prefix_ids)
    split_prompts = list(_split_prompts(prompts))

    slot = prefix_length
    cached_slots = {}
    hashes = (key for prompt in split_prompts for key, _ in prompt.instruction_blocks + prompt.input_blocks)
    for block_hash in dict.fromkeys(hashes):
        if block := find_block(block_hash):
            plan.cached_blocks[block_hash] = block
            cached_slots[block_hash] = slot, slot + len(block.hidden)
            slot += len(block.hidden)
    plan.first_new_slot = slot

    previous_tails: dict[Ranges, tuple[TokenIds, list[Range]]] = {}
    for index, (instruction_blocks, input_blocks, tail_ids) in enumerate(split_prompts):
        context: Ranges = ((0, prefix_length),)
        position = prefix_length
        for block_hash, token_ids in instruction_blocks + input_blocks:
            if block_hash not in plan.block_slots:
                slots = cached_slots.get(block_hash) or plan.append_tokens(token_ids, position, index, context)
                plan.block_slots[block_hash] = slots
            context = append_range(context, *plan.block_slots[block_hash])
            position += len(token_ids)
        previous_ids, previous_slots = previous_tails.get(context, ((), []))
        shared_length = len(commonprefix([tail_ids, previous_ids]))
        tail_slots = list(_truncate_ranges(previous_slots, shared_length))
        previous_tails[context] = tail_ids, tail_slots
        for start, end in tail_slots:
            context = append_range(context, start, end)
        if shared_length < len(tail_ids):
            tail_slots.append(plan.append_tokens(tail_ids[shared_length:], position + shared_length, index, context))
            context = append_range(context, *tail_slots[-1])
        plan.decision_spans.append(Span(1, context))
        plan.input_ranges.append([*(plan.block_slots[block_hash] for block_hash, _ in input_blocks), *tail_slots])
    return plan


def _split_prompts(prompts: Sequence[Prompt]) -> Iterator[_SplitPrompt]:
    instructions = {prompt.instruction for prompt in prompts}
    blocks_by_instruction = {instruction: split_into_blocks(b"", instruction) for instruction in instructions}
    for prompt in prompts:
        instruction_blocks = blocks_by_instruction[prompt.instruction]
        parent_hash = instruction_blocks[-1][0] if instruction_blocks else b""
        tail_start = len(prompt.input_ids) // BLOCK_SIZE * BLOCK_SIZE
        input_blocks = split_into_blocks(parent_hash, prompt.input_ids[:tail_start])
        yield _SplitPrompt(instruction_blocks, input_blocks, prompt.input_ids[tail_start:])


def _truncate_ranges(ranges: list[Range], slot_count: int) -> Iterator[Range]:
    """Yield the first `slot_count` slots of `ranges`."""
    for start, end in ranges:
        if slot_count > 0:
            yield start, min(end, start + slot_count)
        slot_count -= end - start
