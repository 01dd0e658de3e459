"""Adding the decision token and the labels to a base model's vocabulary."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AddedToken, AutoTokenizer

from finetune.errors import InputError
from finetune.schema.labels import format_label_words
from finetune.text.tokenization import DECISION_TOKEN, PromptFormat, Renderer


def load_tokenizer(directory: Path) -> Any:
    fix = "Save the model's tokenizer there, as tokenizer.json."
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{directory}: the tokenizer did not load ({error}). {fix}") from None
    # Without tokenizer files, transformers builds an empty tokenizer that gives every text the same ids.
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.encode("the order") == tokenizer.encode("a file"):
        raise InputError(f"{directory}: the tokenizer files are missing or empty. {fix}")
    return tokenizer


def extend_tokenizer(folder: Path, labels: list[str], **format_options: Any) -> tuple[str, PromptFormat]:
    """Return the tokenizer as JSON, with the new special tokens, and the prompt format that goes with it."""
    tokenizer = load_tokenizer(folder)
    if tokenizer.eos_token_id is None:
        raise InputError(f"{folder}: the tokenizer has no EOS token. Use a causal language model.")
    opening = _opening(tokenizer)
    backend = tokenizer.backend_tokenizer
    backend.add_special_tokens([AddedToken(name, special=True, normalized=False) for name in (DECISION_TOKEN, *labels)])
    ids = {label: backend.token_to_id(label) for label in labels}
    if taken := [label for label in labels if ids[label] in (tokenizer.unk_token_id, tokenizer.eos_token_id, *opening)]:
        raise InputError(f"{taken[0]} is already one of this model's control tokens. Rename the label.")
    decision = backend.token_to_id(DECISION_TOKEN)
    return backend.to_str(), PromptFormat(opening, tokenizer.eos_token_id, decision, ids, **format_options)


def _opening(tokenizer: Any) -> list[int]:
    """BOS and the start of a user turn.

    The turn is taken from the middle of a conversation, which leaves out default system prompts and dates.
    """
    ids: list[int] = tokenizer("")["input_ids"][:1]
    if tokenizer.chat_template:
        turns = [{"role": role, "content": f"@{index}@"} for index, role in enumerate(("user", "assistant", "user"))]
        two, three = (tokenizer.apply_chat_template(turns[:count], tokenize=False) for count in (2, 3))
        closing, between = two.partition("@1@")[2], three.partition("@1@")[2].partition("@2@")[0]
        turn = tokenizer(between.removeprefix(closing), add_special_tokens=False)["input_ids"]
        if not ids and tokenizer.bos_token and three.startswith(tokenizer.bos_token):
            ids = [tokenizer.bos_token_id]
        ids = turn if turn[:1] == ids else ids + turn
    # The first position gathers outsized activations, so it must hold a fixed token and never the user's.
    return ids or [tokenizer.eos_token_id]


def initialize_added_embeddings(lm: Any, renderer: Renderer) -> Tensor:
    """Embeddings for `PromptFormat.new_ids`: each is the mean of its name's sub-words."""
    names = ["decision", *map(format_label_words, sorted(renderer.format.labels))]
    table = lm.get_input_embeddings().weight
    pieces = renderer.encode([f" {name}" for name in names])
    return torch.stack([table[list(ids) or [renderer.format.eos]].float().mean(0) for ids in pieces]).to(table.dtype)


@torch.no_grad()
def install_added_embeddings(lm: Any, ids: list[int], rows: Tensor) -> None:
    old_size = len(lm.get_input_embeddings().weight)
    if max(ids) >= old_size:  # a model with spare rows must not shrink
        lm.resize_token_embeddings(max(ids) + 1, mean_resizing=False)
    output = lm.get_output_embeddings().weight
    output[old_size:] = 0  # resizing draws these at random, differently at every load
    table = lm.get_input_embeddings().weight
    table[ids] = rows.to(table)
