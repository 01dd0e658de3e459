"""The result of reading labelled data."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from finetune.data.targets import get_top_label
from finetune.errors import InputError
from finetune.schema.protocol import Protocol, Question
from finetune.schema.row import Row

logger = logging.getLogger(__name__)


@dataclass
class LabelledData:
    """The valid rows of a data set, and messages about the others."""

    rows: list[Row] = field(default_factory=list)
    total: int = 0
    """The number of rows read, valid or not."""
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    declared_protocol: Protocol | None = None
    question_types: dict[str, str] = field(default_factory=dict)
    """By question name: in the protocol's order, or else in order of first appearance."""
    question_labels: dict[str, list[str]] = field(default_factory=dict)

    @cached_property
    def protocol(self) -> Protocol:
        """The declared protocol, or else the one that the targets imply."""
        if self.declared_protocol:
            return self.declared_protocol
        types = self.question_types
        return Protocol({name: Question.from_labels(self.question_labels[name], types[name]) for name in types})

    @cached_property
    def question_counts(self) -> dict[str, dict[str, int]]:
        """For each question, the number of rows in which each label is the most probable, or applies."""
        counters: dict[str, Counter[str]] = {name: Counter() for name in self.question_types}
        for row in self.rows:
            for name, target in row.targets.items():
                if self.question_types[name] == "multilabel":
                    counters[name].update(label for label, probability in target.items() if probability >= 0.5)
                else:
                    counters[name][get_top_label(target)] += 1
        return {name: dict(sorted(counter.items())) for name, counter in counters.items()}

    @property
    def counts(self) -> dict[str, int]:
        """The label counts of the first question."""
        return next(iter(self.question_counts.values()), {})

    def get_valid_rows(self) -> list[Row]:
        """Log the warnings and return the rows.

        Raises:
            InputError: With every error, one per line, if there is any.
        """
        for warning in self.warnings:
            logger.warning(warning)
        if self.errors:
            raise InputError("\n".join(self.errors))
        return self.rows
