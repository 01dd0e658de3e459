"""A passage index with exact search, and decisions that cite its passages."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from finetune.data.rows import Request, parse_requests
from finetune.errors import InputError
from finetune.retrieval.data import Query
from finetune.retrieval.embedder import Embedder
from finetune.schema.decision import Decision, SupportsDecide
from finetune.utils.atomic_io import lock_directory, resolve_file, write_files_atomically
from finetune.utils.versioned_json import read_versioned_json

FORMAT_VERSION = 1
MANIFEST = "index.json"
MRR_DEPTH = 100
_PASSAGES = "passages.json"
_VECTORS = "vectors.safetensors"
_TOKENIZE_BATCH_SIZE = 8192
_DAMAGED_FIX = "Copy or build the index again."

RankingMetrics = dict[str, float]
"""`recall_at_1`, `recall_at_5` and `mrr`."""


@dataclass(frozen=True)
class Passage:
    id: str
    text: str
    score: float
    """The highest cosine similarity between the query and any chunk of the passage."""

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON of `finetune embed search --json`."""
        return {"id": self.id, "text": self.text, "score": self.score}


@dataclass(frozen=True)
class CitedDecision:
    decision: Decision
    passages: list[Passage]

    @property
    def label(self) -> str:
        return self.decision.label

    @property
    def ids(self) -> list[str]:
        return [passage.id for passage in self.passages]


@dataclass(frozen=True)
class _Manifest:
    model: str
    fingerprint: str
    file_hashes: dict[str, str]

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "fingerprint": self.fingerprint,
            "files": self.file_hashes,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> _Manifest:
        return cls(stored["model"], stored["fingerprint"], dict(stored["files"]))


class Index:
    """Passages and their embeddings, in memory. Create one with `build` or `load`."""

    def __init__(
        self, embedder: Embedder, corpus: Mapping[str, str], vectors: np.ndarray, passage_indices: np.ndarray
    ) -> None:
        """`vectors` has a row for each chunk, and `passage_indices` gives the index in `corpus` of its passage."""
        from sklearn.neighbors import NearestNeighbors

        self.embedder = embedder
        self._passages = list(corpus.items())
        self._vectors = vectors
        self._passage_indices = passage_indices
        # On unit vectors, Euclidean distance and cosine similarity give the same ranking.
        self._nearest_neighbors = NearestNeighbors(algorithm="brute").fit(vectors)

    @classmethod
    def build(cls, embedder: Embedder, corpus: Mapping[str, str]) -> Index:
        """Embed `corpus`, which maps passage ids to texts. A long passage is split into overlapping chunks.

        Raises:
            InputError: If `corpus` is empty.
        """
        texts = list(corpus.values())
        if not texts:
            raise InputError("there are no passages to index.")
        vector_batches = []
        chunk_counts: list[int] = []
        for start in range(0, len(texts), _TOKENIZE_BATCH_SIZE):
            chunks_by_passage = embedder.tokenizer.encode_chunks(texts[start : start + _TOKENIZE_BATCH_SIZE])
            vector_batches.append(embedder.encode_ids([chunk for chunks in chunks_by_passage for chunk in chunks]))
            chunk_counts += map(len, chunks_by_passage)
        passage_indices = np.repeat(np.arange(len(texts)), chunk_counts)
        return cls(embedder, corpus, np.concatenate(vector_batches), passage_indices)

    @classmethod
    def load(cls, folder: str | os.PathLike[str], model_path: str | Embedder | None = None, **options: Any) -> Index:
        """Load a saved index.

        Args:
            folder: The index's directory.
            model_path: The model that built the index, if it is no longer at the recorded path.
            **options: Passed to `Embedder.from_pretrained`.

        Raises:
            InputError: If the index is missing, damaged or from a later release, or the model is a different one.
        """
        directory = Path(folder)
        manifest = _read_manifest(directory)
        files = _read_data_files(directory)
        if files.keys() != {_PASSAGES, _VECTORS} or _hash_files(files) != manifest.file_hashes:
            raise InputError(f"{directory}: the index is damaged or incomplete. {_DAMAGED_FIX}")
        model = model_path or manifest.model
        embedder = model if isinstance(model, Embedder) else Embedder.from_pretrained(model, **options)
        if embedder.settings.fingerprint != manifest.fingerprint:
            raise InputError(
                f"{directory} was built with another model, or another version of {manifest.model}. "
                "Pass that model as --model_path, or build the index again."
            )
        tensors = safetensors.numpy.load(files.pop(_VECTORS))
        return cls(embedder, json.loads(files[_PASSAGES]), tensors["vectors"], tensors["owners"])

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the index atomically to the directory `folder`.

        Raises:
            InputError: If that would replace files other than those of an unmodified index.
        """
        directory = Path(folder)
        files = {
            _PASSAGES: json.dumps(dict(self._passages)).encode(),
            _VECTORS: safetensors.numpy.save({"vectors": self._vectors, "owners": self._passage_indices}),
        }
        manifest = _Manifest(self.embedder.source, self.embedder.settings.fingerprint, _hash_files(files))
        files[MANIFEST] = json.dumps(manifest.to_dict(), indent=1).encode()
        with lock_directory(directory):
            check_destination(directory)
            write_files_atomically(directory, files)

    def search(self, query: str, k: int = 5) -> list[Passage]:
        """Return the `k` passages most similar to `query`, best first. See `search_batch`."""
        return self.search_batch([query], k)[0]

    def search_batch(self, queries: Sequence[str], k: int = 5, locations: Sequence[str] = ()) -> list[list[Passage]]:
        """Search for several queries at once.

        Args:
            queries: The query texts.
            k: The maximum number of passages for each query.
            locations: Identifies each query in errors.

        Returns:
            For each query, its passages in order of decreasing similarity.

        Raises:
            InputError: If `k` is below 1, or a query is empty or longer than the model's maximum length.
        """
        if k < 1:
            raise InputError(f"k (--top_k) must be at least 1, got {k}.")
        query_vectors = self.embedder.encode_ids(self.embedder.tokenizer.encode_texts(queries, "query", locations))
        results: list[list[Passage]] = [[] for _ in queries]
        pending_indices = list(range(len(queries)))
        neighbor_count = 2 * k
        passage_count = min(k, len(self._passages))
        while pending_indices:  # the chunks of one long passage can fill the neighbors, so retry with more
            neighbor_count = min(neighbor_count, len(self._vectors))
            neighbors = self._nearest_neighbors.kneighbors(query_vectors[pending_indices], neighbor_count)
            for query_index, distances, chunk_indices in zip(pending_indices, *neighbors, strict=True):
                results[query_index] = self._collect_passages(distances, chunk_indices, passage_count)
            pending_indices = [index for index in pending_indices if len(results[index]) < passage_count]
            neighbor_count *= 4
        return results

    def _collect_passages(self, distances: np.ndarray, chunk_indices: np.ndarray, max_count: int) -> list[Passage]:
        """Convert chunks, nearest first, to distinct passages that are scored by their nearest chunk."""
        passage_indices = self._passage_indices[chunk_indices]
        _, first_positions = np.unique(passage_indices, return_index=True)
        positions = np.sort(first_positions)[:max_count]
        similarities = (1 - distances[positions] ** 2 / 2).tolist()
        passages = [self._passages[index] for index in passage_indices[positions]]
        return [
            Passage(passage_id, text, score) for (passage_id, text), score in zip(passages, similarities, strict=True)
        ]

    def cite(
        self, decider: SupportsDecide, text: Request, when: str | None = "REFER_TO_REGULATION", k: int = 3
    ) -> CitedDecision:
        """Decide on `text`, then search with the same text.

        Args:
            decider: A `Decider` or `RemoteDecider`.
            text: The request.
            when: Search only if the decision has this label. None always searches.
            k: The maximum number of passages.

        Returns:
            The decision, with the passages if there was a search.

        Raises:
            InputError: If `text` is invalid, or `when` is not one of the decider's labels.
        """
        decision = decider.decide(text)
        if when is not None and not decision.matches(when):
            return CitedDecision(decision, [])
        (row,) = parse_requests([text])
        return CitedDecision(decision, self.search(row.input, k))

    def evaluate(self, queries: Sequence[Query]) -> RankingMetrics:
        """Return recall at 1, recall at 5, and MRR over the first `MRR_DEPTH` results."""
        results = self.search_batch([query.text for query in queries], MRR_DEPTH, [query.location for query in queries])
        return compute_ranking_metrics(queries, ([passage.id for passage in passages] for passages in results))


def compute_ranking_metrics(queries: Sequence[Query], rankings: Iterable[Sequence[str]]) -> RankingMetrics:
    """Score a ranking of passage ids for each query. A query's rank is that of its first positive passage."""
    ranks = np.array([_find_positive_rank(query, ranking) for query, ranking in zip(queries, rankings, strict=True)])
    return {
        "recall_at_1": float(np.mean(ranks <= 1)),
        "recall_at_5": float(np.mean(ranks <= 5)),
        "mrr": float(np.mean(1 / ranks)),
    }


def _find_positive_rank(query: Query, ranking: Sequence[str]) -> float:
    return next((rank for rank, passage_id in enumerate(ranking, 1) if passage_id in query.positive_ids), np.inf)


def check_destination(directory: Path) -> None:
    """Check that saving an index in `directory` would replace nothing but an unmodified index.

    Raises:
        InputError: If a file there has an index's file name but does not match the manifest's hashes.
    """
    existing_names = [name for name in (MANIFEST, _PASSAGES, _VECTORS) if resolve_file(directory, name).exists()]
    if not existing_names:
        return
    try:
        recorded_hashes = _read_manifest(directory).file_hashes
        actual_hashes = _hash_files(_read_data_files(directory))
        is_intact = recorded_hashes.keys() == {_PASSAGES, _VECTORS} and actual_hashes.items() <= recorded_hashes.items()
    except OSError, InputError:
        is_intact = False
    if not is_intact:
        raise InputError(
            f"{directory}: {', '.join(existing_names)} would be replaced, but the content is not from an index or has "
            "been modified. Move the files away, or use another --output_dir."
        )


def _read_manifest(directory: Path) -> _Manifest:
    path = resolve_file(directory, MANIFEST)
    if not path.is_file():
        raise InputError(f"{directory}: no {MANIFEST} here. Name the --output_dir of `finetune embed index`.")
    return read_versioned_json(path, FORMAT_VERSION, _Manifest.from_dict, _DAMAGED_FIX)


def _read_data_files(directory: Path) -> dict[str, bytes]:
    """Return the content of those that exist, by name."""
    paths = {name: resolve_file(directory, name) for name in (_PASSAGES, _VECTORS)}
    return {name: path.read_bytes() for name, path in paths.items() if path.exists()}


def _hash_files(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: sha256(content).hexdigest() for name, content in files.items()}
