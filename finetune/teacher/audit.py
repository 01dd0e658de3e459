"""Finding probable label errors, from out-of-fold predictions on sentence embeddings."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold

from finetune.data.targets import get_top_label
from finetune.schema.protocol import Protocol, Question
from finetune.schema.row import Row

if TYPE_CHECKING:
    from finetune.retrieval.embedder import Embedder

logger = logging.getLogger(__name__)

FOLD_COUNT = 5
_L2_PENALTY = 1 / 30
_MAX_ITERATIONS = 100
_MIN_TRAINING_ROWS = 2
_EMBEDDING_BATCH_SIZE = 2048


@dataclass(frozen=True)
class Suspect:
    """A row whose label differs from the prediction of a model that was not trained on it."""

    row: Row
    question_name: str
    label: str | list[str]
    suggested: str | list[str]
    """A list for a `multilabel` question, as `label` is."""
    confidence: float
    """The probability of `suggested`."""
    log_odds: float
    """The log of the ratio of the probabilities of `suggested` and `label`."""


def embed_rows(rows: Sequence[Row], embedder: Embedder) -> np.ndarray:
    """Return [rows, features]. Instructions are embedded too if they differ between rows."""
    features = _embed_texts([row.input for row in rows], embedder)
    instructions = sorted({row.instruction for row in rows})
    if len(instructions) > 1:
        embeddings = dict(zip(instructions, _embed_texts(instructions, embedder), strict=True))
        features = np.hstack([features, np.stack([embeddings[row.instruction] for row in rows])])
    return features - features.mean(0)


def _embed_texts(texts: Sequence[str], embedder: Embedder) -> np.ndarray:
    """A text over the model's length limit gets the mean of its chunks' embeddings."""
    batches = []
    for batch in batched(texts, _EMBEDDING_BATCH_SIZE, strict=False):
        chunks_by_text = embedder.tokenizer.encode_chunks(batch)
        embeddings = embedder.encode_ids([chunk for chunks in chunks_by_text for chunk in chunks])
        offsets = np.cumsum([0, *map(len, chunks_by_text[:-1])])
        sums = np.add.reduceat(embeddings, offsets)
        batches.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
    return np.concatenate(batches)


def find_suspects(rows: Sequence[Row], features: np.ndarray, protocol: Protocol) -> list[Suspect]:
    """Return the probable label errors of every question, most probable first."""
    suspects = []
    for name, question in protocol.questions.items():
        indices = [index for index, row in enumerate(rows) if name in row.targets]
        question_rows = [rows[index] for index in indices]
        # Duplicates share a fold, or each would confirm the other's label.
        groups = np.unique([row.group or str(row.digest) for row in question_rows], return_inverse=True)[1]
        if len(set(groups)) < FOLD_COUNT:
            logger.warning("The question %r has fewer than %d distinct rows, and was not audited.", name, FOLD_COUNT)
            continue
        folds = list(GroupKFold(FOLD_COUNT, shuffle=True, random_state=0).split(groups, groups=groups))
        audit_question = _audit_multilabel if question.is_multilabel else _audit_single_label
        suspects += audit_question(question_rows, features[indices], folds, name, question)
    return sorted(suspects, key=lambda suspect: -suspect.log_odds)


def _audit_single_label(
    rows: Sequence[Row], features: np.ndarray, folds: Sequence[tuple], name: str, question: Question
) -> list[Suspect]:
    label_indices = {label: index for index, label in enumerate(question.labels)}
    targets = np.array([label_indices[get_top_label(row.targets[name])] for row in rows])
    probabilities = _predict_out_of_fold(features, targets, folds, len(label_indices))
    if skipped_count := int(np.isnan(probabilities[:, 0]).sum()):
        logger.warning("%d rows were not audited for %r, because their labels are too rare.", skipped_count, name)
    suspects = []
    for row, target, row_probabilities in zip(rows, targets, probabilities, strict=True):
        predicted = row_probabilities.argmax()
        if row_probabilities[predicted] > row_probabilities[target]:
            confidence = float(row_probabilities[predicted])
            log_odds = float(np.log(confidence / max(row_probabilities[target], 1e-12)))
            suspects.append(
                Suspect(row, name, question.labels[target], question.labels[predicted], confidence, log_odds)
            )
    return suspects


def _audit_multilabel(
    rows: Sequence[Row], features: np.ndarray, folds: Sequence[tuple], name: str, question: Question
) -> list[Suspect]:
    labels = np.array(question.labels)
    targets = np.array([[row.targets[name].get(label, 0) > 0.5 for label in question.labels] for row in rows])
    columns = [_predict_out_of_fold(features, column.astype(int), folds, 2)[:, 1] for column in targets.T]
    probabilities = np.stack(columns, axis=1)
    probabilities = np.where(np.isnan(probabilities), targets, probabilities).clip(1e-12, 1 - 1e-12)
    suspects = []
    for row, target, row_probabilities in zip(rows, targets, probabilities, strict=True):
        predicted = row_probabilities > 0.5
        if (predicted != target).any():
            confidence = float(np.maximum(row_probabilities, 1 - row_probabilities)[predicted != target].max())
            log_odds = float(np.log(confidence / (1 - confidence)))
            suspects.append(
                Suspect(row, name, labels[target].tolist(), labels[predicted].tolist(), confidence, log_odds)
            )
    return suspects


def _predict_out_of_fold(
    features: np.ndarray, targets: np.ndarray, folds: Sequence[tuple], class_count: int
) -> np.ndarray:
    """Return [rows, classes], with NaN for a row whose own class is too rare in the other folds to be predicted."""
    probabilities = np.zeros((len(targets), class_count))
    for train_indices, test_indices in folds:
        counts = np.bincount(targets[train_indices], minlength=class_count)
        classes = np.flatnonzero(counts)
        if len(classes) == 1:
            probabilities[test_indices, classes[0]] = 1
        else:
            classifier = LogisticRegression(alpha=_L2_PENALTY, max_iter=_MAX_ITERATIONS)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                classifier.fit(features[train_indices], targets[train_indices])
            probabilities[np.ix_(test_indices, classes)] = classifier.predict_proba(features[test_indices])
        probabilities[test_indices[counts[targets[test_indices]] < _MIN_TRAINING_ROWS]] = np.nan
    return probabilities
