"""From logits to probabilities and the label to act on. It runs at inference, so it needs only numpy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from finetune.schema.protocol import Protocol, Question

LOWEST = -1e9  # a threshold that every score passes; JSON has no infinity
ABSTAIN_INDEX = -1


@dataclass(frozen=True)
class Guarantee:
    question: str
    label: str | None
    """None for `--min_precision`, which covers every label of the question."""
    kind: Literal["min_precision", "max_miss_rate"]
    target: float
    threshold: float | None = None
    """On the label's log-odds or, without a label, on the confidence. None if the guarantee is not certified."""
    effective_sample_size: float = 0.0
    additional_example_count: int | None = None
    """If not certified: about how many more calibration rows are needed, or None if more would not help."""
    override_rate: float = 1.0
    """The fraction of calibration rows whose result this guarantee changes."""

    @property
    def effective_threshold(self) -> float:
        """The conservative default of an uncertified guarantee never rules its label out, or never accepts it."""
        if self.threshold is not None:
            return self.threshold
        return LOWEST if self.kind == "max_miss_rate" else np.inf

    def to_dict(self) -> dict[str, Any]:
        return {
            "question": self.question,
            "label": self.label,
            "kind": self.kind,
            "target": self.target,
            "threshold": self.threshold,
            "evidence": self.effective_sample_size,
            "more_rows": self.additional_example_count,
            "overrides": self.override_rate,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Guarantee:
        keys = ("question", "label", "kind", "target", "threshold", "evidence", "more_rows", "overrides")
        return cls(*(stored[key] for key in keys))


@dataclass(frozen=True)
class Calibration:
    temperatures: dict[str, list[float]] = field(default_factory=dict)
    """By question: one value, or one for each label of a `multilabel` question. The default is 1."""
    row_count: int = 0
    guarantees: list[Guarantee] = field(default_factory=list)

    @property
    def min_precision(self) -> float | None:
        """The target of `--min_precision`, if there is one."""
        return next((guarantee.target for guarantee in self.guarantees if guarantee.label is None), None)

    def to_dict(self) -> dict[str, Any]:
        guarantees = [guarantee.to_dict() for guarantee in self.guarantees]
        return {"temperatures": self.temperatures, "rows": self.row_count, "promises": guarantees}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Calibration:
        return cls(stored["temperatures"], stored["rows"], [Guarantee.from_dict(item) for item in stored["promises"]])


def list_uncertified_guarantees(protocol: Protocol, min_precision: float | None = None) -> list[Guarantee]:
    """Return each question's guarantees in order of precedence: miss rates from the strictest, then precisions."""
    guarantees: list[Guarantee] = []
    for name, question in protocol.questions.items():
        rules = sorted(question.decisions.items())
        miss_rates = sorted((rule.max_miss_rate, label) for label, rule in rules if rule.max_miss_rate)
        guarantees += [Guarantee(name, label, "max_miss_rate", target) for target, label in miss_rates]
        if min_precision:
            guarantees.append(Guarantee(name, None, "min_precision", min_precision))
        precisions = [(rule.min_precision, label) for label, rule in rules if rule.min_precision]
        guarantees += [Guarantee(name, label, "min_precision", target) for target, label in precisions]
    return guarantees


def compute_softmax(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    weights = np.subtract(logits, logits.max(1, keepdims=True), dtype=np.float64)
    weights /= temperature  # in place, since 100,000 rows of 1,000 labels take 800 MB
    np.exp(weights, out=weights)
    weights /= weights.sum(1, keepdims=True)
    return weights


class Predictions(NamedTuple):
    """One question's results. Labels are indices [rows], or for `multilabel` a boolean mask [rows, labels]."""

    probabilities: np.ndarray
    predicted: np.ndarray
    selected: np.ndarray
    """The label to act on. `ABSTAIN_INDEX` is an abstention without a fallback."""
    confidence: np.ndarray
    abstained: np.ndarray


class QuestionPolicy:
    """Applies one question's temperature, guarantees and abstention rules to its logits [rows, labels]."""

    def __init__(
        self,
        question: Question,
        temperatures: Sequence[float] = (1.0,),
        guarantees: Sequence[Guarantee] = (),
        min_confidence: float = 0.0,
    ) -> None:
        self.question = question
        self._temperatures = np.array(temperatures)
        self._guarantees = [(question.labels.index(item.label), item) for item in guarantees if item.label]
        self._fallback_index = question.labels.index(question.fallback) if question.fallback else ABSTAIN_INDEX
        certified = [np.nextafter(item.effective_threshold, np.inf) for item in guarantees if item.label is None]
        self._min_confidence = max([min_confidence, *certified])

    def compute_log_odds(self, logits: np.ndarray, label_index: int) -> np.ndarray:
        """One label against the rest, before the temperature, so that fitting that cannot bias a threshold."""
        logits = logits.astype(np.float64)
        if self.question.is_multilabel:
            return logits[:, label_index]
        return logits[:, label_index] - np.logaddexp.reduce(np.delete(logits, label_index, axis=1), axis=1)

    def predict_labels(self, logits: np.ndarray, is_out_of_scope: np.ndarray) -> Predictions:
        probabilities, confidence = self._compute_probabilities(logits)
        abstained = is_out_of_scope | (confidence < self._min_confidence)
        predicted: np.ndarray
        if self.question.is_multilabel:
            predicted = logits > 0
            selected = self._select_label_set(logits, predicted, abstained)
        else:
            predicted = logits.argmax(1)
            selected = self._select_label(logits, predicted, abstained)
        return Predictions(probabilities, predicted, selected, confidence, abstained)

    def _compute_probabilities(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.question.is_multilabel:
            probabilities = 0.5 + 0.5 * np.tanh(logits / (2 * self._temperatures))
            return probabilities, np.maximum(probabilities, 1 - probabilities).min(1)
        probabilities = compute_softmax(logits, self._temperatures[0])
        return probabilities, probabilities.max(1)

    def _select_label(self, logits: np.ndarray, predicted: np.ndarray, abstained: np.ndarray) -> np.ndarray:
        selected = np.where(abstained, self._fallback_index, predicted)
        for index, guarantee in reversed(self._guarantees):  # the first has the highest precedence
            log_odds = self.compute_log_odds(logits, index)
            if guarantee.kind == "max_miss_rate":
                selected[log_odds >= guarantee.effective_threshold] = index
            else:
                selected[(predicted == index) & (log_odds <= guarantee.effective_threshold)] = self._fallback_index
        return selected

    def _select_label_set(self, logits: np.ndarray, predicted: np.ndarray, abstained: np.ndarray) -> np.ndarray:
        selected = predicted & ~abstained[:, None]
        if self._fallback_index != ABSTAIN_INDEX:
            selected[:, self._fallback_index] |= abstained
        for index, guarantee in self._guarantees:
            if guarantee.kind == "max_miss_rate":
                selected[:, index] |= logits[:, index] >= guarantee.effective_threshold
            else:
                selected[:, index] &= logits[:, index] > guarantee.effective_threshold
        return selected

    def compute_boundary_distances(self, logits: np.ndarray, reference_logits: np.ndarray) -> Iterator[np.ndarray]:
        """Yield signed distances in logit units to each tie and threshold. `reference_logits` picks the top two."""
        if self.question.is_multilabel:
            yield from logits.T
        else:
            top_two = np.take_along_axis(logits, np.argpartition(-reference_logits, 1, axis=1)[:, :2], axis=1)
            yield top_two[:, 0] - top_two[:, 1]
        for index, guarantee in self._guarantees:
            if guarantee.threshold not in (None, LOWEST):
                yield self.compute_log_odds(logits, index) - guarantee.threshold
        if 0 < self._min_confidence < 1:
            confidence = self._compute_probabilities(logits)[1]
            yield self._temperatures.min() * (_compute_logit(confidence) - _compute_logit(self._min_confidence))


def _compute_logit(probability: np.ndarray | float) -> np.ndarray:
    probability = np.clip(probability, 1e-6, 1 - 1e-6)
    return np.log(probability / (1 - probability))


class ModelScores(NamedTuple):
    logits: np.ndarray
    """[rows, labels of all the questions]"""
    out_of_scope_scores: np.ndarray
    """[rows]. Above 0 is out of scope."""


class DecisionPolicy:
    """A `QuestionPolicy` for each question of a protocol."""

    def __init__(self, protocol: Protocol, calibration: Calibration, min_confidence: float = 0.0) -> None:
        self._slices = protocol.slices
        self._policies = {
            name: QuestionPolicy(
                question,
                calibration.temperatures.get(name, [1.0]),
                [guarantee for guarantee in calibration.guarantees if guarantee.question == name],
                min_confidence,
            )
            for name, question in protocol.questions.items()
        }

    def predict_labels(self, scores: ModelScores) -> dict[str, Predictions]:
        is_out_of_scope = scores.out_of_scope_scores > 0
        return {
            name: policy.predict_labels(scores.logits[:, self._slices[name]], is_out_of_scope)
            for name, policy in self._policies.items()
        }

    def compute_boundary_distances(self, scores: ModelScores, reference: ModelScores) -> np.ndarray:
        """Return [rows, boundaries]: the signed distance to every boundary at which a result changes."""
        distances = [scores.out_of_scope_scores]
        for name, columns in self._slices.items():
            policy = self._policies[name]
            distances += policy.compute_boundary_distances(scores.logits[:, columns], reference.logits[:, columns])
        return np.stack(distances, axis=1)
