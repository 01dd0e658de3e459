"""Label logits from sparse features: TF-IDF and one matrix. It runs at inference, so it needs only numpy."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from zlib import crc32

import numpy as np

from finetune.stats.field_terms import extract_field_terms
from finetune.text.structured import parse_json_object
from finetune.text.tokenization import Prompt

# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+|\S")
_NUMBER = re.compile(r"\d[^\s\d]*\d[^\s\d]*\d")  # three digits in one word: a PIN, an order number or a key
_KEY_MASK = 2**20 - 1  # a checkpoint stores hashed keys, never the terms
_STEM_LENGTH = 5
INSTRUCTION, INPUT = 0, 1
OVERLAP_KEY = _KEY_MASK + 1
FIRST_FIELD_KEY = 2**21


def count_terms(text: str, part: int, skip_numbers: bool = False) -> Counter[int]:
    """Count unigrams and bigrams by key. A term has one key in the instruction and another in the input."""
    words = _WORD.findall(text.lower())
    terms = [*words, *map(" ".join, pairwise(words))]
    if skip_numbers:
        terms = [term for term in terms if not _NUMBER.search(term)]
    return Counter([crc32(term.encode(), part) & _KEY_MASK for term in terms])


def hash_field_terms(text: str) -> dict[int, float]:
    """Return the field features of an input that is a JSON object, by key."""
    terms = extract_field_terms(parse_json_object(text) or {})
    return {FIRST_FIELD_KEY + (crc32(term.encode(errors="replace")) >> 4): value for term, value in terms.items()}


def compute_overlap(instruction: str, text: str) -> float:
    """Return the fraction of the stems of `text` that are in `instruction`, weighted by their length."""
    stems = _extract_stems(text)
    return sum(map(len, stems & _extract_cached_stems(instruction))) / max(1, sum(map(len, stems)))


def _extract_stems(text: str) -> frozenset[str]:
    return frozenset(word[:_STEM_LENGTH] for word in _WORD.findall(text.lower().replace("_", " ")) if word.isalnum())


_extract_cached_stems = lru_cache(maxsize=256)(_extract_stems)


@dataclass(frozen=True)
class Vocabulary:
    column_by_key: dict[int, int]
    idf: list[float]

    def vectorize_terms(self, term_counts: Mapping[int, int]) -> tuple[list[int], list[float]]:
        """Return the columns of the known terms, and their TF-IDF values at unit length."""
        counts = {self.column_by_key[key]: count for key, count in term_counts.items() if key in self.column_by_key}
        values = [(1 + math.log(count)) * self.idf[column] for column, count in counts.items()]
        norm = math.hypot(*values)
        return list(counts), [value / norm for value in values]

    def vectorize_fields(self, field_values: Mapping[int, float]) -> tuple[list[int], list[float]]:
        keys = [key for key in field_values if key in self.column_by_key]
        return [self.column_by_key[key] for key in keys], [field_values[key] for key in keys]


@dataclass(eq=False)
class TfidfClassifier:
    keys: np.ndarray
    idf: np.ndarray
    weights: np.ndarray
    """[keys, labels]"""
    bias: np.ndarray

    def __post_init__(self) -> None:
        self._vocabulary = Vocabulary({key: column for column, key in enumerate(self.keys.tolist())}, self.idf.tolist())
        self._has_fields = bool(self.keys.max() >= FIRST_FIELD_KEY)
        self.weights = self.weights.astype(np.float32)
        self._score_instruction = lru_cache(maxsize=256)(lambda text: self._score_text(text, INSTRUCTION) + self.bias)

    def __call__(self, prompts: Sequence[Prompt]) -> np.ndarray:
        """Return logits [prompts, labels]."""
        logits = np.empty((len(prompts), len(self.bias)), dtype=np.float32)
        overlap_column = self._vocabulary.column_by_key.get(OVERLAP_KEY)
        for row, (instruction, text) in zip(logits, (prompt.texts for prompt in prompts), strict=True):
            row[:] = self._score_instruction(instruction) + self._score_text(text, INPUT)
            if self._has_fields:
                row += self._score_columns(*self._vocabulary.vectorize_fields(hash_field_terms(text)))
            if overlap_column is not None:
                row += compute_overlap(instruction, text) * self.weights[overlap_column]
        return logits

    def _score_text(self, text: str, part: int) -> np.ndarray:
        return self._score_columns(*self._vocabulary.vectorize_terms(count_terms(text, part)))

    def _score_columns(self, columns: list[int], values: list[float]) -> np.ndarray:
        return np.einsum("k,kl->l", np.array(values, dtype=np.float32), self.weights[columns])

    def scale_logits(self, factors: np.ndarray) -> TfidfClassifier:
        """Return a copy with each label's logit multiplied by its entry of `factors`."""
        return TfidfClassifier(self.keys, self.idf, self.weights * factors, (self.bias * factors).astype(np.float32))

    def to_tensors(self) -> dict[str, np.ndarray]:
        return {"keys": self.keys, "rarity": self.idf, "weights": self.weights.astype(np.float16), "bias": self.bias}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, np.ndarray]) -> TfidfClassifier:
        return cls(tensors["keys"], tensors["rarity"], tensors["weights"], tensors["bias"])
