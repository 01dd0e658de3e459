"""Fitting all that surrounds a trained model: TF-IDF ensemble, out-of-scope detector, temperatures and thresholds."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from safetensors.numpy import save

from finetune.calibration.margins import measure_margins, sample_prompts
from finetune.calibration.out_of_scope import MIN_VALIDATION_ROWS, fit_detector, set_thresholds
from finetune.calibration.tfidf import fit_tfidf_classifier, select_ensemble_weight, subsample_examples
from finetune.checkpoint.format import ACTIVATION_SCALES, DETECTOR_WEIGHTS, TFIDF_WEIGHTS, Checkpoint
from finetune.inference.engines.base import FULL_PRECISION
from finetune.inference.loading import load_engine
from finetune.inference.scorer import Scorer
from finetune.stats.calibration import fit_question_temperatures
from finetune.stats.certification import certify_guarantees
from finetune.stats.targets import TargetTable
from finetune.stats.tfidf import TfidfClassifier
from finetune.stats.thresholds import LOWEST, Calibration, DecisionPolicy, ModelScores, list_uncertified_guarantees
from finetune.text.tokenization import Prompt

logger = logging.getLogger(__name__)

_DETECTOR_ROWS = 2000
_DETECTOR_TOKENS = 40_000
_ACTIVATION_TOKENS = 2000
_ENGINE_BATCH_ROWS = 4096


@dataclass(frozen=True)
class CalibrationData:
    """Index arrays refer to `prompts`, `table` and `groups`."""

    prompts: Sequence[Prompt]
    table: TargetTable
    groups: np.ndarray
    train: np.ndarray
    """The rows to fit the TF-IDF classifier and the detector to."""
    folds: list[np.ndarray]
    """The validation rows. Whatever scores a fold is fitted to `train` without that fold."""
    certifying: np.ndarray
    """The rows that certify guarantees. The model has not been fitted to them."""
    outlier_prompts: Sequence[Prompt] = ()

    @property
    def validation(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, dtype=int), *self.folds])


class Calibrator:
    """Runs the model as users will load it. Call the `fit_` methods that apply, then `finish_calibration`."""

    def __init__(
        self, checkpoint: Checkpoint, data: CalibrationData, device: str, base_model: str | None = None
    ) -> None:
        self._checkpoint = checkpoint
        self._data = data
        self._logit_count = checkpoint.protocol.logit_count
        self._engine = load_engine(checkpoint, device, cache_mb=64, base_model=base_model, compile=False)
        self.scorer = Scorer.from_checkpoint(checkpoint, self._engine)
        self._outputs: dict[int, np.ndarray] = {}
        self._validation_logits: np.ndarray | None = None
        self._validation_scope_scores: np.ndarray | None = None

    def set_cross_validation(self, indices: np.ndarray, head_outputs: np.ndarray, fold_logits: np.ndarray) -> None:
        """Adopt a frozen model's outputs for `indices`, and its out-of-fold logits for the validation rows."""
        self._outputs.update(zip(indices.tolist(), head_outputs, strict=True))
        self._validation_logits = fold_logits

    def _select_prompts(self, indices: np.ndarray) -> list[Prompt]:
        return [self._data.prompts[index] for index in indices]

    def _get_outputs(self, indices: np.ndarray) -> np.ndarray:
        missing = np.array([index for index in indices.tolist() if index not in self._outputs], dtype=int)
        for start in range(0, len(missing), _ENGINE_BATCH_ROWS):
            batch = missing[start : start + _ENGINE_BATCH_ROWS]
            outputs = self._engine.compute_head_logits(self._select_prompts(batch), FULL_PRECISION, ())
            self._outputs.update(zip(batch.tolist(), outputs, strict=True))
        return np.stack([self._outputs[index] for index in indices.tolist()])

    def get_features(self, indices: np.ndarray) -> np.ndarray:
        return self._get_outputs(indices)[:, self._logit_count :]

    def _compute_scores(self, indices: np.ndarray) -> ModelScores:
        if not len(indices):
            return self.scorer.compute_scores([], FULL_PRECISION)
        return self.scorer.convert_outputs(self._select_prompts(indices), self._get_outputs(indices))

    def get_validation_logits(self) -> np.ndarray:
        if self._validation_logits is None:
            self._validation_logits = self._compute_scores(self._data.validation).logits
        return self._validation_logits

    def cross_validate_tfidf(self, shareable: bool) -> np.ndarray:
        """Return the TF-IDF classifier's out-of-fold logits for the validation rows."""
        parts = []
        for fold in self._data.folds:
            classifier = self._fit_tfidf(np.setdiff1d(self._data.train, fold), shareable)
            prompts = self._select_prompts(fold)
            parts.append(classifier(prompts) if classifier else np.zeros((len(fold), self._logit_count)))
        return np.concatenate(parts)

    def _fit_tfidf(self, indices: np.ndarray, shareable: bool) -> TfidfClassifier | None:
        sample = subsample_examples(self._data.prompts, indices, self._logit_count)
        return fit_tfidf_classifier(self._data.prompts, self._data.table, sample, shareable)

    def fit_tfidf_ensemble(self) -> None:
        """Add TF-IDF logits to the questions whose validation loss they lower."""
        data = self._data
        model_logits = self.get_validation_logits()
        tfidf_logits = self.cross_validate_tfidf(shareable=True)
        weights = np.zeros(self._logit_count, dtype=np.float32)
        for name, (mask, logits, labels) in data.table.split_by_question(model_logits, data.validation).items():
            columns = data.table.protocol.slices[name]
            weights[columns] = select_ensemble_weight(logits, tfidf_logits[mask, columns], labels)
        if weights.any() and (classifier := self._fit_tfidf(data.train, shareable=True)):
            self.scorer.tfidf = TfidfClassifier.from_tensors(classifier.scale_logits(weights).to_tensors())
            self._validation_logits = model_logits + weights * tfidf_logits

    def fit_detector(self) -> None:
        """Fit the out-of-scope detector to `train`, with its threshold from the validation rows."""
        data = self._data
        if len(data.validation) < MIN_VALIDATION_ROWS or not self.get_features(data.validation[:1]).size:
            return
        rows = data.train
        if not self._outputs.keys() >= set(rows.tolist()):
            min_count = 10 * self._logit_count
            rows = rows[sample_prompts(self._select_prompts(rows), min_count, _DETECTOR_ROWS, _DETECTOR_TOKENS)]
        classes = data.table.assign_strata()
        outliers = self.get_features(rows[:1])[:0]
        if data.outlier_prompts:
            outliers = self._engine.compute_head_logits(data.outlier_prompts, FULL_PRECISION, ())
            outliers = outliers[:, self._logit_count :]
        detector = fit_detector(self.get_features(rows), classes[rows], outliers)
        statistics = []
        for fold in data.folds:
            others = np.setdiff1d(rows, fold)
            is_disjoint = len(others) == len(rows)
            fitted = detector if is_disjoint else fit_detector(self.get_features(others), classes[others], outliers)
            statistics.append(fitted.compute_statistics(self.get_features(fold)))
        self.scorer.detector = set_thresholds(detector, np.concatenate(statistics))
        self._validation_scope_scores = self.scorer.detector.convert_statistics(np.concatenate(statistics))

    def refit_detector_threshold(self) -> None:
        if self.scorer.detector and len(self._data.validation) >= MIN_VALIDATION_ROWS:
            statistics = self.scorer.detector.compute_statistics(self.get_features(self._data.validation))
            self.scorer.detector = set_thresholds(self.scorer.detector, statistics)

    def finish_calibration(
        self, min_precision: float | None, measure_all_precisions: bool
    ) -> tuple[Checkpoint, dict[str, bytes]]:
        """Return the calibrated checkpoint, and the files to save with it."""
        data = self._data
        calibration = self._fit_calibration(min_precision)
        files = {}
        if self.scorer.tfidf:
            files[TFIDF_WEIGHTS] = save(self.scorer.tfidf.to_tensors())
        if self.scorer.detector:
            files[DETECTOR_WEIGHTS] = save(self.scorer.detector.to_tensors())
        hashes = {name: value for name, value in self._checkpoint.files.items() if name != DETECTOR_WEIGHTS}
        checkpoint = replace(self._checkpoint, calibration=calibration, margins={}, files=hashes)
        if not len(rows := np.union1d(data.validation, data.certifying)):
            return checkpoint, files
        prompts = self._select_prompts(rows)
        sample = self._select_prompts(rows[sample_prompts(prompts, 1, len(prompts), _ACTIVATION_TOKENS)])
        if scales := self._engine.measure_activation_scales(sample):
            files[ACTIVATION_SCALES] = save(scales)
        policy = DecisionPolicy(checkpoint.protocol, calibration)
        margins = measure_margins(
            checkpoint,
            self.scorer,
            policy,
            prompts,
            lambda indices: self._compute_scores(rows[indices]),
            measure_all_precisions,
        )
        return replace(checkpoint, margins=margins), files

    def _fit_calibration(self, min_precision: float | None) -> Calibration:
        data = self._data
        protocol = self._checkpoint.protocol
        extra_rows = np.setdiff1d(data.certifying, data.validation)
        extra = self._compute_scores(extra_rows)
        scope_scores = self._validation_scope_scores
        if scope_scores is None:
            scope_scores = np.full(len(data.validation), LOWEST)
            if self.scorer.detector and len(data.validation):
                scope_scores = self.scorer.detector.compute_scores(self.get_features(data.validation))
        rows = np.concatenate([data.validation, extra_rows])
        logits = np.concatenate([self.get_validation_logits(), extra.logits])
        is_out_of_scope = np.concatenate([scope_scores, extra.out_of_scope_scores]) > 0
        requested = list_uncertified_guarantees(protocol, min_precision)
        temperatures = {}
        guarantees = []
        for name, (mask, question_logits, labels) in data.table.split_by_question(logits, rows).items():
            temperatures[name] = fit_question_temperatures(question_logits, labels)
            certifies = np.isin(rows[mask], data.certifying)
            guarantees += certify_guarantees(
                protocol.questions[name],
                temperatures[name],
                [guarantee for guarantee in requested if guarantee.question == name],
                question_logits[certifies],
                labels[certifies],
                is_out_of_scope[mask][certifies],
                data.groups[rows[mask]][certifies],
            )
        return Calibration(temperatures, len(rows), guarantees)
