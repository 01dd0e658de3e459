"""The result of inference: a decision, with an answer for each question."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from finetune.errors import InputError, format_list
from finetune.schema.labels import ABSTAIN, Label, Probabilities, find_label, normalize_label
from finetune.schema.protocol import DEFAULT_QUESTION

MAX_NEW_TOKENS = 256


class NoSingleAnswerError(InputError, AttributeError):
    """A decision's `label` or the like was read, but it has several answers or a multi-label one."""


@dataclass(frozen=True)
class Answer:
    """The answer to one question."""

    label: str | None
    """What to act on: `predicted`, unless a guarantee overrides it or the model abstains."""
    predicted: str | None
    """The most probable label. For a `multilabel` question, this and `label` are None unless the model abstains."""
    probabilities: dict[str, float]
    confidence: float
    """The probability of `predicted`; for a `multilabel` question, of the least certain label's prediction."""
    abstained: bool = False
    score: float | None = None
    """For a `score` question, the expected level, from 0."""
    labels: list[str] | None = None
    """For a `multilabel` question, every label that applies."""

    def __post_init__(self) -> None:
        vars(self).update(
            label=self.label and Label(self.label),
            predicted=self.predicted and Label(self.predicted),
            probabilities=Probabilities(self.probabilities),
            labels=self.labels and [Label(label) for label in self.labels],
        )

    def matches(self, name: str) -> bool:
        """Return whether `name`, with or without brackets, is `label` or is among `labels`.

        Raises:
            InputError: If `name` is neither one of the question's labels nor `ABSTAIN`.
        """
        if normalize_label(name) == ABSTAIN:
            return self.label == ABSTAIN
        label = find_label(name, list(self.probabilities))
        return self.label == label if self.labels is None else label in self.labels

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "label": self.label,
            "predicted": self.predicted,
            "probabilities": self.probabilities,
            "confidence": self.confidence,
            "abstained": self.abstained,
        }
        if self.score is not None:
            fields["score"] = self.score
        if self.labels is not None:
            fields["labels"] = self.labels
        return fields

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Answer:
        probabilities = fields["probabilities"]
        confidence = fields["confidence"] if "confidence" in fields else probabilities[fields["predicted"]]
        optional = fields.get("abstained", False), fields.get("score"), fields.get("labels")
        return cls(fields["label"], fields["predicted"], probabilities, confidence, *optional)


@dataclass(frozen=True, init=False)
class Decision:
    """With one `choice`, `boolean` or `score` question, `label` and the other fields of its answer are here too."""

    answers: dict[str, Answer]
    """By question name."""
    reply: str | None
    rerun: bool
    """The quantized logits were within the margin of a decision boundary, so these are from full precision."""
    truncated: bool
    out_of_scope: bool
    """The input is unlike the training data, so every answer abstains."""
    source: str | None
    """`local` or `teacher`, if a teacher was configured."""

    def __init__(
        self,
        label: str | None = None,
        predicted: str | None = None,
        probabilities: dict[str, float] | None = None,
        reply: str | None = None,
        rerun: bool = False,
        truncated: bool = False,
        *,
        answers: dict[str, Answer] | None = None,
        out_of_scope: bool = False,
        source: str | None = None,
    ) -> None:
        """Pass either `answers`, or the `label`, `predicted` and `probabilities` of a single choice."""
        if answers is None:
            fields = {"label": label, "predicted": predicted, "probabilities": Probabilities(probabilities or {})}
            answers = {DEFAULT_QUESTION: Answer.from_dict(fields)}
        vars(self).update(
            answers=answers, reply=reply, rerun=rerun, truncated=truncated, out_of_scope=out_of_scope, source=source
        )

    @property
    def has_single_answer(self) -> bool:
        return len(self.answers) == 1 and next(iter(self.answers.values())).labels is None

    def _get_single_answer(self) -> Answer:
        if not self.has_single_answer:
            raise NoSingleAnswerError(
                f"this decision has no single label. Read decision.answers[NAME] for {format_list(list(self.answers))}."
            )
        return next(iter(self.answers.values()))

    @property
    def label(self) -> str:
        return self._get_single_answer().label or ""

    @property
    def predicted(self) -> str:
        return self._get_single_answer().predicted or ""

    @property
    def probabilities(self) -> dict[str, float]:
        return self._get_single_answer().probabilities

    @property
    def confidence(self) -> float:
        return self._get_single_answer().confidence

    @property
    def abstained(self) -> bool:
        return self._get_single_answer().abstained

    @property
    def score(self) -> float | None:
        return self._get_single_answer().score

    def matches(self, name: str) -> bool:
        """See `Answer.matches`."""
        return self._get_single_answer().matches(name)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON of `finetune decide --json` and `/v1/decide`."""
        fields = self._get_single_answer().to_dict() if self.has_single_answer else {}
        fields |= {
            "reply": self.reply,
            "rerun": self.rerun,
            "truncated": self.truncated,
            "out_of_scope": self.out_of_scope,
        }
        if not self.has_single_answer or DEFAULT_QUESTION not in self.answers:
            fields["answers"] = {name: answer.to_dict() for name, answer in self.answers.items()}
        if self.source is not None:
            fields["source"] = self.source
        return fields

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Decision:
        """Read the JSON of `to_dict`. Keys that a later release has added are ignored."""
        answers = fields.get("answers") or {DEFAULT_QUESTION: fields}
        return cls(
            answers={name: Answer.from_dict(answer) for name, answer in answers.items()},
            reply=fields.get("reply"),
            rerun=fields.get("rerun", False),
            truncated=fields.get("truncated", False),
            out_of_scope=fields.get("out_of_scope", False),
            source=fields.get("source"),
        )


class SupportsDecide(Protocol):
    """A `Decider`, a `RemoteDecider`, or any other object with their `decide`."""

    def decide(self, text: Any, *, reply: bool = False) -> Decision: ...
