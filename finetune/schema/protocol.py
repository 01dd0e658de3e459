"""A protocol: the questions that a model answers, their labels, and the guarantees requested for them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from finetune.errors import InputError
from finetune.schema.labels import ABSTAIN, MAX_LABELS, normalize_label

DEFAULT_QUESTION = "decision"
"""The name of the one question of a protocol with top-level `decisions`."""
QUESTION_TYPES = ("choice", "boolean", "score", "multilabel")
BOOLEAN_LABELS = ("[FALSE]", "[TRUE]")
MAX_QUESTIONS = 256


@dataclass(frozen=True)
class Rule:
    """What a protocol says about one label."""

    description: str = ""
    min_precision: float | None = None
    max_miss_rate: float | None = None
    reply: str | None = None
    """A fixed reply, returned in place of a generated one."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "description": self.description,
            "min_precision": self.min_precision,
            "max_miss_rate": self.max_miss_rate,
            "reply": self.reply,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Rule:
        return cls(stored["description"], stored["min_precision"], stored["max_miss_rate"], stored.get("reply"))


@dataclass(frozen=True)
class Question:
    decisions: Mapping[str, Rule]
    """By label. For a `score`, from the lowest level to the highest."""
    type: str = "choice"
    instruction: str = ""
    """The wording by which System One requests find the question. The model does not read it."""
    fallback: str | None = None

    def __post_init__(self) -> None:
        if self.type not in QUESTION_TYPES:
            raise InputError(f"type must be one of {', '.join(QUESTION_TYPES)}, got {self.type!r}.")
        min_count = 1 if self.is_multilabel else 2
        if not min_count <= len(self.decisions) <= MAX_LABELS:
            raise InputError(f"a question needs from {min_count} to {MAX_LABELS:,} labels, got {len(self.decisions)}.")
        if self.type == "boolean" and tuple(sorted(self.decisions)) != BOOLEAN_LABELS:
            raise InputError("a boolean question has the labels TRUE and FALSE. Use `type: choice` for others.")
        for label, rule in self.decisions.items():
            if rule.min_precision is not None:
                self._check_precision_rule(label, rule)

    def _check_precision_rule(self, label: str, rule: Rule) -> None:
        if self.fallback is None and not self.is_multilabel:
            raise InputError(f"{label} has min_precision, so a rejected choice needs a fallback. Add `fallback:`.")
        if label == self.fallback or rule.max_miss_rate is not None:
            role = "is the fallback" if label == self.fallback else "has max_miss_rate"
            raise InputError(f"{label} {role}, so it is returned at low confidence. Remove its min_precision.")

    @property
    def is_multilabel(self) -> bool:
        return self.type == "multilabel"

    @cached_property
    def labels(self) -> list[str]:
        """In the order of their logits: sorted, except for the levels of a `score`."""
        return list(self.decisions) if self.type == "score" else sorted(self.decisions)

    @property
    def abstention_label(self) -> str:
        return self.fallback or ABSTAIN

    @property
    def has_guarantees(self) -> bool:
        return any(rule.min_precision or rule.max_miss_rate for rule in self.decisions.values())

    @classmethod
    def from_labels(cls, names: Iterable[str], type: str = "choice") -> Question:
        return cls({normalize_label(name): Rule() for name in names}, type)

    def to_dict(self) -> dict[str, Any]:
        decisions = {label: rule.to_dict() for label, rule in self.decisions.items()}
        return {"type": self.type, "instruction": self.instruction, "fallback": self.fallback, "decisions": decisions}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Question:
        decisions = {label: Rule.from_dict(rule) for label, rule in stored["decisions"].items()}
        return cls(decisions, stored["type"], stored["instruction"], stored["fallback"])


@dataclass(frozen=True)
class Protocol:
    questions: Mapping[str, Question]
    name: str = "custom"
    instruction: str = ""
    """The instruction for rows that have none."""

    def __post_init__(self) -> None:
        if not 1 <= len(self.questions) <= MAX_QUESTIONS:
            raise InputError(f"a protocol needs from 1 to {MAX_QUESTIONS} questions, got {len(self.questions)}.")
        if self.logit_count > MAX_LABELS:
            raise InputError(f"a protocol may have {MAX_LABELS:,} labels in all, got {self.logit_count:,}.")

    @property
    def first_question(self) -> Question:
        """The question whose label a reply follows."""
        return next(iter(self.questions.values()))

    @cached_property
    def labels(self) -> list[str]:
        """The distinct labels of all the questions, sorted."""
        return sorted({label for question in self.questions.values() for label in question.decisions})

    @cached_property
    def slices(self) -> dict[str, slice]:
        """Each question's columns among the head's logits."""
        offsets = accumulate((len(question.decisions) for question in self.questions.values()), initial=0)
        return {name: slice(*bounds) for name, bounds in zip(self.questions, pairwise(offsets), strict=True)}

    @cached_property
    def logit_count(self) -> int:
        return sum(len(question.decisions) for question in self.questions.values())

    @property
    def has_guarantees(self) -> bool:
        return any(question.has_guarantees for question in self.questions.values())

    @classmethod
    def from_labels(cls, names: Iterable[str]) -> Protocol:
        return cls({DEFAULT_QUESTION: Question.from_labels(names)})

    def to_dict(self) -> dict[str, Any]:
        questions = {name: question.to_dict() for name, question in self.questions.items()}
        return {"name": self.name, "instruction": self.instruction, "questions": questions}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Protocol:
        questions = {name: Question.from_dict(question) for name, question in stored["questions"].items()}
        return cls(questions, stored["name"], stored["instruction"])
