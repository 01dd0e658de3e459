"""Lets the transformers engine continue a prompt from the decision layer, so that a reply recomputes no layer."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from finetune.inference.engines.base import PrefillState
from finetune.inference.runtime.prefix_cache import KVBlock
from finetune.model.decision_model import DecisionModel
from finetune.model.packing import Batch
from finetune.text.tokenization import Prompt


def supports_prefill_reuse(model: DecisionModel) -> bool:
    """Return whether the model's layers are known to pass on nothing but hidden states and their own KV cache."""
    return model.packs_sequences or model.config.model_type == "gemma2"


@contextmanager
def record_lower_layers(
    model: DecisionModel, batch: Batch, prompts: Sequence[Prompt], states: Sequence[PrefillState]
) -> Iterator[None]:
    """Store in `states` what the forward pass of `batch` inside the block computes up to the decision layer."""
    cache = batch.inputs["cache"] = DynamicCache()  # Without a config, it retains keys outside a sliding window.
    outputs: list[Tensor] = []
    last_layer = model.layers[model.decision_layer - 1]
    with last_layer.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
        yield
    hidden = outputs[0].flatten(0, 1)
    keys_values = [torch.cat([keys, values], dim=1).transpose(1, 2).flatten(0, 1) for keys, values, _ in cache]
    for prompt, state, prefix_start, (start, end) in zip(
        prompts, states, batch.prefix_starts, batch.input_ranges, strict=True
    ):
        prefix_end = prefix_start + len(prompt.prefix_ids) + len(prompt.instruction)
        slots = torch.cat([torch.arange(prefix_start, prefix_end), torch.arange(start, end + 1)]).to(hidden.device)
        state.blocks[0] = KVBlock(tuple(tensor[slots] for tensor in keys_values), hidden[slots])


@contextmanager
def replay_lower_layers(layers: nn.ModuleList, cache: DynamicCache, blocks: Sequence[KVBlock]) -> Iterator[None]:
    """Inside the block, the recorded layers compute nothing: they write `blocks`, left-padded, to `cache`."""
    pad_left = partial(pad_sequence, batch_first=True, padding_side="left")
    hidden = pad_left([block.hidden for block in blocks])

    def replay_layer(index: int, *_args: Any, **_kwargs: Any) -> Tensor:
        keys, values = pad_left([block.keys_values[index] for block in blocks]).transpose(1, 2).chunk(2, dim=1)
        cache.update(keys, values, index)
        return hidden

    with ExitStack() as stack:
        for index in range(len(blocks[0].keys_values)):
            vars(layers[index])["forward"] = partial(replay_layer, index)
            stack.callback(delattr, layers[index], "forward")
        yield
