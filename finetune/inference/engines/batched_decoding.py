"""Decoding in the transformers engine. Generations that start together share a left-padded KV cache and each step."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from finetune.data.batching import batch_by_length
from finetune.inference.engines.base import GenerationState
from finetune.inference.engines.prefill_reuse import replay_lower_layers
from finetune.model.decision_model import DecisionModel


@dataclass(eq=False)
class _DecodeBatch:
    cache: Any
    attention_mask: Tensor
    """[sequences, tokens], with 0 for padding."""

    def select_sequences(self, indices: list[int]) -> _DecodeBatch:
        """Return a copy unless `indices` are all sequences, because a generation that skips a step may resume."""
        if indices == list(range(len(self.attention_mask))):
            return self
        cache = copy.deepcopy(self.cache)
        cache.reorder_cache(torch.tensor(indices))
        return _DecodeBatch(cache, self.attention_mask[indices])

    def append_tokens(self, token_id_rows: Sequence[Sequence[int]]) -> dict[str, Any]:
        """Extend `attention_mask` by the left-padded `token_id_rows`, and return the model's arguments for them."""
        sequences = [torch.tensor(token_ids, device=self.attention_mask.device) for token_ids in token_id_rows]
        input_ids = pad_sequence(sequences, batch_first=True, padding_side="left")
        new_mask = pad_sequence(list(map(torch.ones_like, sequences)), batch_first=True, padding_side="left")
        mask = self.attention_mask = torch.cat([self.attention_mask, new_mask], dim=1)
        inputs = {"input_ids": input_ids, "cache": self.cache, "use_cache": True}
        if not mask.all():
            inputs["attention_mask"] = mask
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
        return inputs


class _BatchEntry(NamedTuple):
    """The `kv_cache` of a generation."""

    batch: _DecodeBatch
    sequence_index: int


def compute_next_token_logits(
    model: DecisionModel, generations: Sequence[GenerationState], token_budget: int, context_length: int
) -> list[np.ndarray]:
    """Return the vocabulary logits of the next token of each generation. `token_budget` limits a padded prefill."""
    logits: dict[GenerationState, np.ndarray] = {}
    waiting = [generation for generation in generations if not generation.kv_cache]
    if waiting and not _supports_padding(model.lm):
        token_budget = 0
    for members in _split_batches(waiting, token_budget, context_length):
        batch = _DecodeBatch(None, torch.ones(len(members), 0, dtype=torch.long, device=model.lm.device))
        if all(member.prefill_state.blocks for member in members):
            _continue_prefill(model, batch, members)
        else:
            token_id_rows = [[*member.prompt.ids, *member.token_ids] for member in members]
            logits |= _run_step(model.lm, batch, members, token_id_rows)
        for member in members:
            member.prefill_state.blocks.clear()
    running: defaultdict[tuple[_DecodeBatch, int], list[GenerationState]] = defaultdict(list)
    for generation in generations:
        if generation not in logits:
            new_token_count = len(generation.token_ids) - generation.computed_token_count
            running[generation.kv_cache.batch, new_token_count].append(generation)
    for (batch, _), members in running.items():
        batch = batch.select_sequences([member.kv_cache.sequence_index for member in members])
        new_ids = [member.token_ids[member.computed_token_count :] for member in members]
        logits |= _run_step(model.lm, batch, members, new_ids)
    return [logits[generation] for generation in generations]


def _supports_padding(model: Any) -> bool:
    """Left padding changes a recurrent state, and shifts positions unless the model accepts `position_ids`."""
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or getattr(config, "block_types", ()))
    has_only_attention = layer_types <= {"full_attention", "sliding_attention"}
    return has_only_attention and "position_ids" in signature(model.forward).parameters


def _split_batches(
    generations: list[GenerationState], token_budget: int, context_length: int
) -> Iterator[list[GenerationState]]:
    for indices in batch_by_length([generation.prompt for generation in generations], token_budget):
        members = [generations[index] for index in sorted(indices)]
        max_length = max(len(member.prompt) + len(member.token_ids) for member in members)
        if max_length + max(member.remaining_token_count for member in members) <= context_length:
            yield members
        else:  # Some models' causal masks end at `context_length`, and padding counts towards it.
            yield from ([member] for member in members)


def _continue_prefill(model: DecisionModel, batch: _DecodeBatch, members: list[GenerationState]) -> None:
    """Fill the KV cache of `batch` with the prompts, computing only the layers above the decision layer."""
    batch.cache = DynamicCache(config=model.lm.config)
    inputs = batch.append_tokens([member.prompt.ids for member in members])
    with replay_lower_layers(model.layers, batch.cache, [member.prefill_state.blocks[0] for member in members]):
        model.lm.get_decoder()(**inputs)
    for index, member in enumerate(members):
        member.kv_cache = _BatchEntry(batch, index)


def _run_step(
    model: Any, batch: _DecodeBatch, members: list[GenerationState], token_id_rows: list[list[int]]
) -> dict[GenerationState, np.ndarray]:
    output = model(**batch.append_tokens(token_id_rows), logits_to_keep=1)
    batch.cache = output.get("cache")
    if batch.cache is not None:  # A model that returns no cache recomputes the whole sequence at each step.
        for index, member in enumerate(members):
            member.kv_cache = _BatchEntry(batch, index)
            member.computed_token_count = len(member.token_ids)
    return dict(zip(members, output.logits[:, -1].float().cpu().numpy(), strict=True))
