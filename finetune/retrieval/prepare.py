"""Changes to a `SentenceTransformer` before contrastive training: its pooling, and domain terms as added tokens."""

import logging
import random
from collections.abc import Sequence
from typing import Any

import torch
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling
from tokenizers import AddedToken, processors
from torch import nn

from finetune.data.batching import pad_token_ids
from finetune.errors import InputError

logger = logging.getLogger(__name__)

_MASK_RATE = 0.15
_TERM_MASK_RATE = 0.5
_MLM_BATCH_SIZE = 8
_MLM_LEARNING_RATE = 1e-3


def set_pooling(model: Any, pooling: str) -> None:
    """Configure `model` so that plain sentence-transformers computes the same unit vectors as `Embedder`.

    Args:
        model: Modified in place.
        pooling: `mean`, `eos`, or `auto` to keep the model's own.

    Raises:
        InputError: If last-token pooling is selected and the tokenizer has no EOS token.
    """
    pooling_module = next((module for module in model if isinstance(module, Pooling)), None)
    if pooling_module is not None and pooling != "auto":
        pooling_module.pooling_mode = "lasttoken" if pooling == "eos" else "mean"
    model[0].modality_config.pop("message", None)  # otherwise each text is wrapped in the chat template
    tokenizer = model.tokenizer
    tokenizer.chat_template = None
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right"
    tokenizer.backend_tokenizer.no_padding()
    if pooling_module is not None and pooling_module.pooling_mode == "lasttoken":
        _ensure_closing_token(tokenizer)
    if not isinstance(model[-1], Normalize):
        model.append(Normalize())


def _ensure_closing_token(tokenizer: Any) -> None:
    """Make `tokenizer` append EOS, unless it already ends each sequence with a special token."""
    backend = tokenizer.backend_tokenizer
    encoding = backend.encode("a")
    if encoding.special_tokens_mask[-1]:
        return
    if tokenizer.eos_token is None:
        raise InputError("this model has no EOS token for last-token pooling. Use --pooling mean.")
    prefix_tokens = encoding.tokens[: encoding.special_tokens_mask.index(0)]
    special_tokens = [(token, backend.token_to_id(token)) for token in {*prefix_tokens, tokenizer.eos_token}]
    template = [*prefix_tokens, "$A", tokenizer.eos_token]
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=special_tokens)


@torch.no_grad()
def add_terms(model: Any, terms: Sequence[str]) -> list[int]:
    """Add each term of several subwords as one token, initialized to the mean of their embeddings.

    Returns:
        The ids of the added tokens.
    """
    tokenizer = model.tokenizer
    transformer = model[0].auto_model
    normalizer = tokenizer.backend_tokenizer.normalizer
    terms = list(dict.fromkeys(normalizer.normalize_str(term) if normalizer else term for term in terms))
    subword_ids = {term: tokenizer.encode(f" {term}", add_special_tokens=False) for term in terms}
    new_terms = [term for term in terms if len(subword_ids[term]) > 1]
    logger.info("Adding %d terms; %d are already single tokens.", len(new_terms), len(terms) - len(new_terms))
    tokenizer.add_tokens(
        [AddedToken(term, single_word=term.isascii(), lstrip=True, normalized=True) for term in new_terms]
    )
    vocabulary_size = max(len(tokenizer), transformer.get_input_embeddings().num_embeddings)
    embeddings = transformer.resize_token_embeddings(vocabulary_size, mean_resizing=False).weight
    term_ids = tokenizer.convert_tokens_to_ids(new_terms)
    for term_id, term in zip(term_ids, new_terms, strict=True):
        embeddings[term_id] = embeddings[subword_ids[term]].mean(0)
    return list(term_ids)


def pretrain_term_embeddings(
    model: Any, term_ids: list[int], sequences: list[list[int]], step_count: int, rng: random.Random
) -> None:
    """Train the embeddings of added terms by masked language modelling, with a temporary head.

    Args:
        model: Only the embeddings of `term_ids` change.
        term_ids: The result of `add_terms`.
        sequences: Token ids of the training texts. Only those that contain a term are used.
        step_count: The number of optimizer steps.
        rng: Samples the batches.

    Raises:
        InputError: If the model has no mask token, or no sequence contains a term.
    """
    transformer = model[0].auto_model
    mask_token_id = model.tokenizer.mask_token_id
    if mask_token_id is None:
        raise InputError("--mlm_steps requires a model with a mask token. Omit it for this model.")
    term_id_set = set(term_ids)
    sequences = [token_ids for token_ids in sequences if not term_id_set.isdisjoint(token_ids)]
    if not sequences:
        raise InputError("--mlm_steps has no training text: no query or passage contains any of --domain_terms.")
    embeddings = transformer.get_input_embeddings().weight
    device = embeddings.device
    embedding_size = embeddings.shape[1]
    term_id_tensor = torch.tensor(term_ids, device=device)
    special_ids = torch.tensor(model.tokenizer.all_special_ids, device=device)
    projection = nn.Linear(transformer.config.hidden_size, embedding_size)
    head = nn.Sequential(projection, nn.GELU(), nn.LayerNorm(embedding_size)).to(device)
    transformer.requires_grad_(False)
    term_embeddings = nn.Parameter(embeddings[term_id_tensor].clone())
    optimizer = torch.optim.AdamW([term_embeddings, *head.parameters()], lr=_MLM_LEARNING_RATE, weight_decay=0)
    for _ in range(step_count):
        batch = rng.sample(sequences, min(_MLM_BATCH_SIZE, len(sequences)))
        input_ids, attention_mask = (torch.from_numpy(array).to(device) for array in pad_token_ids(batch))
        mask_rates = torch.where(torch.isin(input_ids, term_id_tensor), _TERM_MASK_RATE, _MASK_RATE)
        is_masked = torch.bernoulli(mask_rates * attention_mask * ~torch.isin(input_ids, special_ids)).bool()
        current_embeddings = embeddings.index_put((term_id_tensor,), term_embeddings)
        input_embeddings = current_embeddings[input_ids.masked_fill(is_masked, mask_token_id)]
        hidden_states = transformer(inputs_embeds=input_embeddings, attention_mask=attention_mask).last_hidden_state
        logits = head(hidden_states[is_masked]) @ current_embeddings.T
        nn.functional.cross_entropy(logits, input_ids[is_masked], reduction="sum").backward()
        optimizer.step()
        optimizer.zero_grad()
    embeddings[term_id_tensor] = term_embeddings.detach()
    transformer.requires_grad_(True)
