"""Fitting the sparse classifier: the baseline that a model must beat, and an ensemble member where it helps."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import chain

import numpy as np
from scipy.sparse import csr_matrix, hstack

from finetune.stats.calibration import compute_calibrated_losses, exceeds_standard_error
from finetune.stats.targets import TargetTable
from finetune.stats.tfidf import (
    FIRST_FIELD_KEY,
    INSTRUCTION,
    OVERLAP_KEY,
    TfidfClassifier,
    Vocabulary,
    compute_overlap,
    count_terms,
    hash_field_terms,
)
from finetune.text.tokenization import Prompt

MIN_DOCUMENT_COUNT = 10
# Past these limits a subsample keeps the fit to seconds.
_MAX_ROWS_TIMES_LABELS = 2_000_000
_MAX_CHARACTERS = 50_000_000
_MAX_KEYS = 50_000
_MAX_WEIGHTS = 4_000_000
_ENSEMBLE_WEIGHTS = (0.5, 1, 2, 4, 8, 16)
_MIN_EXAMPLE_COUNT = 30
_MIN_LOSS_REDUCTION = 0.005
_OVERLAP_SCALE = 3  # against the unit length of a text's terms, so that the L2 penalty does not suppress it
_FIELD_SCALE = 0.35
_RIDGE_PENALTY = 0.4
_PROBABILITY_FLOOR = 0.1


def subsample_examples(prompts: Sequence[Prompt], indices: np.ndarray, label_count: int) -> np.ndarray:
    character_count = sum(len(text) for index in indices for text in prompts[index].texts)
    return indices[:: max(1, len(indices) * label_count // _MAX_ROWS_TIMES_LABELS, character_count // _MAX_CHARACTERS)]


def fit_tfidf_classifier(
    prompts: Sequence[Prompt], table: TargetTable, indices: np.ndarray, shareable: bool = True
) -> TfidfClassifier | None:
    """Fit a linear model to the rows at `indices`, or return None if they share no term.

    A `shareable` one omits rare terms and numbers, which could be looked up in a checkpoint.
    """
    texts = [prompts[index].texts for index in indices]
    term_counts = {(text, part): count_terms(text, part, shareable) for pair in texts for part, text in enumerate(pair)}
    field_values = {text: hash_field_terms(text) for _, text in texts}
    document_counts = Counter(chain(*term_counts.values(), *field_values.values()))
    min_count = MIN_DOCUMENT_COUNT if shareable else 2
    common = sorted((-count, key) for key, count in document_counts.items() if count >= min_count)
    keys = [key for _, key in common[: min(_MAX_KEYS, _MAX_WEIGHTS // table.protocol.logit_count)]]
    compares_texts = len({pair[INSTRUCTION] for pair in texts}) > 1
    if not keys:
        return None
    idf = [1 + math.log((1 + len(term_counts)) / (1 + document_counts[key])) for key in keys]
    vocabulary = Vocabulary({key: column for column, key in enumerate(keys)}, idf)
    vectorize_text = cache(lambda text, part: vocabulary.vectorize_terms(term_counts[text, part]))
    columns, values, row_ends = [], [], [0]
    for instruction, text in texts:
        for part in (
            vectorize_text(instruction, 0),
            vectorize_text(text, 1),
            vocabulary.vectorize_fields(field_values[text]),
        ):
            columns += part[0]
            values += part[1]
        row_ends.append(len(columns))
    features = csr_matrix((values, columns, row_ends), shape=(len(texts), len(keys)))
    features.sum_duplicates()
    scales = [_FIELD_SCALE if key >= FIRST_FIELD_KEY else 1.0 for key in keys]
    if compares_texts:  # no weight on a single word can say whether a request is about this tool or this rule
        features = hstack([features, csr_matrix([[compute_overlap(*pair)] for pair in texts])])
        keys.append(OVERLAP_KEY)
        idf.append(1)
        scales.append(_OVERLAP_SCALE)
    features = csr_matrix(features.multiply(np.array(scales)))
    weights = np.zeros((len(keys), table.protocol.logit_count), dtype=np.float32)
    bias = np.zeros(table.protocol.logit_count, dtype=np.float32)
    for name, label_columns in table.protocol.slices.items():
        mask = table.is_present[name][indices]
        if mask.any():
            weights[:, label_columns], bias[label_columns] = _fit_question(features[mask], table, name, indices[mask])
    weights *= np.array(scales)[:, None]
    return TfidfClassifier(np.array(keys, dtype=np.int32), np.array(idf, dtype=np.float32), weights, bias)


def _fit_question(
    features: csr_matrix, table: TargetTable, name: str, indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return weights [features, labels] and bias: a linear SVM for hard labels, and else ridge regression."""
    from sklearn.linear_model import Ridge
    from sklearn.svm import LinearSVC

    labels = table.get_labels(name, indices)
    if labels.ndim == 2 or table.has_soft_values(name) or len(set(labels.tolist())) < 2:
        # Log-probabilities suit an additive model. They are scaled to the range -1 to 1 of an SVM's margins.
        probabilities = table.get_values(indices)[:, table.protocol.slices[name]]
        signed_targets = 2 * np.log1p(probabilities / _PROBABILITY_FLOOR) / math.log1p(1 / _PROBABILITY_FLOOR) - 1
        ridge = Ridge(alpha=_RIDGE_PENALTY, tol=1e-3).fit(features, signed_targets)
        return np.atleast_2d(ridge.coef_).T, ridge.intercept_
    svm = LinearSVC(tol=1e-2, random_state=0).fit(features, labels)
    signs = np.array([-1, 1]) if len(svm.classes_) == 2 else 1  # for two labels it has the second's weights alone
    label_count = len(table.protocol.questions[name].labels)
    weights = np.zeros((features.shape[1], label_count))
    bias = np.full(label_count, -1.0)
    weights[:, svm.classes_] = svm.coef_.T * signs
    bias[svm.classes_] = svm.intercept_ * signs
    return weights, bias


def select_ensemble_weight(model_logits: np.ndarray, tfidf_logits: np.ndarray, targets: np.ndarray) -> float:
    """Return the weight for `tfidf_logits` that minimizes validation loss, or 0 to disable the ensemble.

    The mean loss reduction must exceed `_MIN_LOSS_REDUCTION`. It must also exceed one standard error, unless
    `model_logits` fail to beat the label prior by one standard error.
    """
    if len(targets) < _MIN_EXAMPLE_COUNT:
        return 0
    model_losses = compute_calibrated_losses(model_logits, targets)
    reductions = {
        weight: model_losses - compute_calibrated_losses(model_logits + weight * tfidf_logits, targets)
        for weight in _ENSEMBLE_WEIGHTS
    }
    weight = max(reductions, key=lambda weight: reductions[weight].mean())
    beats_prior = targets.ndim == 2 or exceeds_standard_error(
        -np.log(np.bincount(targets)[targets] / len(targets)) - model_losses
    )
    is_useful = exceeds_standard_error(reductions[weight]) or not beats_prior
    return weight if is_useful and reductions[weight].mean() > _MIN_LOSS_REDUCTION else 0
