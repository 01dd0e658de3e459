"""Contrastive training with in-batch negatives.

`SentenceTransformerTrainer` is not used: chunk selection, several positives for a query and length-grouped
micro-batches would need a custom collator and loss, which are most of this module.
"""

import logging
import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from finetune.checkpoint.embedding_model import EmbeddingSettings, find_model
from finetune.checkpoint.format import TOKENIZER
from finetune.data.batching import batch_by_length
from finetune.errors import InputError
from finetune.model.device import DevicePrecisions, get_token_budget
from finetune.retrieval.config import EmbedConfig
from finetune.retrieval.data import Corpus, Query, read_terms
from finetune.retrieval.embedder import Embedder
from finetune.retrieval.index import Index, RankingMetrics
from finetune.retrieval.sentence_transformers_encoder import SentenceTransformersEncoder
from finetune.retrieval.tokenization import EmbeddingTokenizer
from finetune.utils.atomic_io import stage_directory

logger = logging.getLogger(__name__)

_MIN_HELD_OUT_QUERIES = 30
_MAX_HELD_OUT_QUERIES = 2000
_MAX_DISTRACTORS = 5000
_TEMPERATURE_PER_STD = 0.4
_MIN_TEMPERATURE = 0.01
_MAX_TEMPERATURE = 0.2
_MAX_GRADIENT_NORM = 1.0


def train_embedder(config: EmbedConfig, queries: list[Query], corpus: Corpus) -> list[RankingMetrics]:
    """Train an embedding model and save it in `config.output_dir`.

    Args:
        config: The training options.
        queries: Training and held-out queries.
        corpus: Contains the positive passages of `queries`.

    Returns:
        The held-out metrics before training and after each epoch, or an empty list if no queries were held out.

    Raises:
        InputError: If the data has no negatives, a query is too long, or the gradients diverge. Nothing is saved.
    """
    # Imported after `SentenceTransformersEncoder`, which reports a missing extra.
    from finetune.retrieval.prepare import add_terms, pretrain_term_embeddings, set_pooling

    terms = read_terms(config.domain_terms) if config.domain_terms else []
    rng = random.Random(config.seed)
    train_queries, held_out_queries = split_by_passage(queries, config.held_out_share, rng)
    if len({query.positive_ids for query in train_queries}) < 2:
        raise InputError(
            f"{train_queries[0].location}: every query has the same passage, so there are no negatives. Add others."
        )
    with stage_directory(Path(config.output_dir)) as staging_directory:
        torch.manual_seed(config.seed)
        encoder = SentenceTransformersEncoder(find_model(config.model_name_or_path), config.device)
        set_pooling(encoder.model, config.pooling)
        term_ids = add_terms(encoder.model, terms) if terms else []
        # Training uses the saved tokenizer, so that its token ids equal those at inference.
        encoder.model.save(str(staging_directory), create_model_card=False)
        settings = EmbeddingSettings.read(staging_directory)
        tokenizer = EmbeddingTokenizer((staging_directory / TOKENIZER).read_text(encoding="utf-8"), settings)
        # Rejects every query that is too long, held-out ones included, before training starts.
        tokenizer.encode_texts([query.text for query in queries], "query", [query.location for query in queries])
        embedder = Embedder("", settings, tokenizer, encoder.encode_batch, "stock")
        pairs = _build_training_pairs(embedder, train_queries, corpus)
        if config.mlm_steps:
            sequences = [pair.query_tokens for pair in pairs] + [list(pair.passage_tokens) for pair in pairs]
            pretrain_term_embeddings(encoder.model, term_ids, sequences, config.mlm_steps, rng)
        history = _ContrastiveTrainer(config, encoder, embedder, rng).train_model(pairs, held_out_queries, corpus)
        encoder.model.save(str(staging_directory), create_model_card=False)
    return history


def split_by_passage(queries: list[Query], fraction: float, rng: random.Random) -> tuple[list[Query], list[Query]]:
    """Hold out the queries of randomly selected passages, so that validation measures retrieval of unseen passages.

    Returns:
        The training queries and the held-out queries. The latter are empty if they would be too few, or over half.
    """
    queries_by_passage = defaultdict(list)
    for query in queries:
        queries_by_passage[query.positive_ids[0]].append(query)
    remaining_ids = rng.sample(list(queries_by_passage), len(queries_by_passage))
    target_count = min(fraction * len(queries), _MAX_HELD_OUT_QUERIES)
    held_out_ids = set()
    held_out_count = 0
    while len(remaining_ids) > 2 and held_out_count < target_count:
        passage_id = remaining_ids.pop()
        held_out_ids.add(passage_id)
        held_out_count += len(queries_by_passage[passage_id])
    held_out_queries = [query for query in queries if not held_out_ids.isdisjoint(query.positive_ids)]
    if not _MIN_HELD_OUT_QUERIES <= len(held_out_queries) <= len(queries) / 2:
        return queries, []
    return [query for query in queries if held_out_ids.isdisjoint(query.positive_ids)], held_out_queries


def compute_contrastive_loss(similarities: Tensor, is_positive: Tensor, temperature: float | None) -> Tensor:
    """Return the mean InfoNCE loss, with the probabilities of a query's positives summed.

    Args:
        similarities: Cosine similarities [queries, passages].
        is_positive: A mask of the same shape, so that a duplicate of a positive is never a negative.
        temperature: None derives it from the standard deviation of `similarities`.
    """
    if temperature is None:
        deviation = float(similarities.detach().std(correction=0))
        temperature = min(_MAX_TEMPERATURE, max(_MIN_TEMPERATURE, _TEMPERATURE_PER_STD * deviation))
    logits = similarities / temperature
    positive_logits = logits.masked_fill(~is_positive, -torch.inf)
    return (logits.logsumexp(1) - positive_logits.logsumexp(1)).mean()


@dataclass(frozen=True)
class _TrainingPair:
    query_tokens: list[int]
    passage_tokens: tuple[int, ...]
    passage_id: str
    positive_ids: set[str]
    """Of every query with the same text."""


def _build_training_pairs(embedder: Embedder, queries: list[Query], corpus: Corpus) -> list[_TrainingPair]:
    """Return a pair for each query and each of its distinct passage texts."""
    positive_ids_by_text: dict[str, set[str]] = defaultdict(set)
    query_texts = []
    passage_ids: list[str] = []
    for query in queries:
        positive_ids_by_text[query.text.casefold()].update(query.positive_ids)
        ids_by_passage_text = {corpus[passage_id]: passage_id for passage_id in query.positive_ids}
        query_texts += [query.text] * len(ids_by_passage_text)
        passage_ids += ids_by_passage_text.values()
    query_sequences = embedder.tokenizer.encode_texts(query_texts, "query")
    passage_chunks = embedder.tokenizer.encode_chunks([corpus[passage_id] for passage_id in passage_ids])
    pairs = []
    for text, tokens, passage_id, chunks in zip(query_texts, query_sequences, passage_ids, passage_chunks, strict=True):
        chunk = _select_nearest_chunk(embedder, tokens, chunks)
        pairs.append(_TrainingPair(tokens, tuple(chunk), passage_id, positive_ids_by_text[text.casefold()]))
    return pairs


def _select_nearest_chunk(embedder: Embedder, query_tokens: list[int], chunks: list[list[int]]) -> list[int]:
    if len(chunks) == 1:
        return chunks[0]
    vectors = embedder.encode_ids([query_tokens, *chunks])
    similarities = vectors[1:] @ vectors[0]
    return chunks[int(similarities.argmax())]


class _ContrastiveTrainer:
    def __init__(
        self, config: EmbedConfig, encoder: SentenceTransformersEncoder, embedder: Embedder, rng: random.Random
    ) -> None:
        """`embedder` wraps `encoder`, and is used for evaluation."""
        self._config = config
        self._encoder = encoder
        self._transformer = encoder.model[0].auto_model
        self._embedder = embedder
        self._rng = rng

    def train_model(self, pairs: list[_TrainingPair], held_out: list[Query], corpus: Corpus) -> list[RankingMetrics]:
        """Return the metrics of each epoch, and restore the weights with the best MRR. Epoch 0 only evaluates."""
        from transformers import get_linear_schedule_with_warmup

        config = self._config
        encoder = self._encoder
        batch_size = config.per_device_train_batch_size
        self._configure_transformer()
        parameters = [parameter for parameter in encoder.parameters() if parameter.requires_grad]
        step_count = config.num_train_epochs * math.ceil(len(pairs) / batch_size)
        optimizer = torch.optim.AdamW(parameters, lr=config.learning_rate, fused=True)
        scheduler = get_linear_schedule_with_warmup(optimizer, step_count // 10, step_count)
        evaluation_corpus = self._sample_evaluation_corpus(held_out, corpus)
        history: list[RankingMetrics] = []
        best_weights = None
        with tqdm(total=step_count, desc="Training", disable=None) as progress:
            for epoch in range(config.num_train_epochs + 1):
                shuffled_pairs = self._rng.sample(pairs, len(pairs))
                encoder.train()
                for start in range(0, len(pairs) if epoch else 0, batch_size):
                    self._compute_loss(shuffled_pairs[start : start + batch_size]).backward()
                    gradient_norm = torch.nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM)
                    if not gradient_norm.isfinite():
                        raise InputError("the gradients are not finite, so nothing was saved. Lower --learning_rate.")
                    optimizer.step()
                    optimizer.zero_grad()
                    scheduler.step()
                    progress.update()
                encoder.eval()
                if not held_out:
                    continue
                history.append(Index.build(self._embedder, evaluation_corpus).evaluate(held_out))
                if history[-1]["mrr"] >= max(metrics["mrr"] for metrics in history):
                    best_weights = {name: value.to("cpu", copy=True) for name, value in encoder.state_dict().items()}
        if best_weights is not None:
            encoder.load_state_dict(best_weights)
        return history

    def _configure_transformer(self) -> None:
        self._transformer.get_input_embeddings().requires_grad_(not self._config.freeze_embeds)
        if self._encoder.model.device.type == "cpu":  # on a CPU, the backward pass of SDPA is slower
            self._transformer.set_attn_implementation("eager")
        for name, module in self._encoder.named_modules():
            if name.endswith("attention.self.dropout"):  # sampling its mask takes half of a step's time
                module.p = 0.0

    def _sample_evaluation_corpus(self, held_out: list[Query], corpus: Corpus) -> Corpus:
        distractor_ids = self._rng.sample(list(corpus), min(len(corpus), _MAX_DISTRACTORS))
        positive_ids = [passage_id for query in held_out for passage_id in query.positive_ids]
        return {passage_id: corpus[passage_id] for passage_id in positive_ids + distractor_ids}

    def _compute_loss(self, batch: list[_TrainingPair]) -> Tensor:
        ids_by_tokens = {pair.passage_tokens: pair.passage_id for pair in batch}
        is_positive = [
            [
                passage_id in pair.positive_ids or tokens == pair.passage_tokens
                for tokens, passage_id in ids_by_tokens.items()
            ]
            for pair in batch
        ]
        vectors = self._compute_embeddings([*(pair.query_tokens for pair in batch), *map(list, ids_by_tokens)])
        similarities = vectors[: len(batch)] @ vectors[len(batch) :].T
        temperature = None if self._config.adaptive_temperature else self._config.temperature
        return compute_contrastive_loss(similarities, torch.tensor(is_positive, device=vectors.device), temperature)

    def _compute_embeddings(self, sequences: Sequence[list[int]]) -> Tensor:
        """Embed in micro-batches of similar length, since half of a single batch would be padding."""
        device = self._encoder.model.device
        precisions = DevicePrecisions(device, self._transformer.config.hidden_size)
        batches = list(batch_by_length(sequences, get_token_budget(device)))
        with torch.autocast(device.type, torch.bfloat16, enabled=precisions.fast_float == torch.bfloat16):
            outputs = [self._encoder.compute_embeddings([sequences[index] for index in batch]) for batch in batches]
        original_indices = torch.tensor([index for batch in batches for index in batch])
        return torch.cat(outputs)[original_indices.argsort()]
