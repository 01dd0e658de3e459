"""Rows' targets as arrays."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from finetune.schema.protocol import Protocol
from finetune.schema.row import Row


class TargetTable:
    """The targets of `rows`, in the column order of the head's logits."""

    def __init__(self, rows: Sequence[Row], protocol: Protocol) -> None:
        self.protocol = protocol
        self.is_present = {name: np.zeros(len(rows), dtype=bool) for name in protocol.questions}
        """By question: True for each row that has a target for it."""
        column_by_label = {
            name: {label: protocol.slices[name].start + index for index, label in enumerate(question.labels)}
            for name, question in protocol.questions.items()
        }
        row_indices: list[int] = []
        columns: list[int] = []
        values: list[float] = []
        for row_index, row in enumerate(rows):
            for name, target in row.targets.items():
                self.is_present[name][row_index] = True
                row_indices += [row_index] * len(target)
                columns += [column_by_label[name][label] for label in target]
                values += target.values()
        shape = len(rows), protocol.logit_count
        self._values = csr_array((values, (row_indices, columns)), shape=shape, dtype=np.float32)

    def get_values(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the dense target probabilities [indices, labels]."""
        return self._values[np.asarray(indices, dtype=int)].toarray()

    def get_labels(self, name: str, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return a question's top label indices [indices], or for `multilabel` a boolean mask [indices, labels]."""
        values = self._values[np.asarray(indices, dtype=int)][:, self.protocol.slices[name]]
        if self.protocol.questions[name].is_multilabel:
            return values.toarray() >= 0.5
        return values.argmax(axis=1) if len(indices) else np.zeros(0, dtype=int)

    def compute_majority_logits(self, indices: np.ndarray) -> np.ndarray:
        """Return logits [labels] that predict each question's most frequent answer among `indices`."""
        logits = np.zeros(self.protocol.logit_count)
        for name, columns in self.protocol.slices.items():
            labels = self.get_labels(name, indices[self.is_present[name][indices]])
            counts = labels.sum(0) if labels.ndim == 2 else np.bincount(labels, minlength=len(logits[columns]))
            logits[columns] = counts - len(labels) / 2
        return logits

    def has_soft_values(self, name: str) -> bool:
        values = self._values[:, self.protocol.slices[name]].data
        return bool(((values > 0) & (values < 1)).any())

    def assign_strata(self) -> np.ndarray:
        """Return each row's rarest top label as a column index, or `logit_count` if it has none."""
        strata = np.full(self._values.shape[0], self.protocol.logit_count)
        rarest_counts = np.full(len(strata), np.inf)
        for name, columns in self.protocol.slices.items():
            indices = np.flatnonzero(self.is_present[name])
            labels = self.get_labels(name, indices)
            if labels.ndim == 1:
                counts = np.bincount(labels)[labels].astype(float)
            else:
                counts_by_label = np.where(labels, labels.sum(0), np.inf)
                labels = counts_by_label.argmin(1)
                counts = counts_by_label.min(1)
            is_rarer = counts < rarest_counts[indices]
            strata[indices[is_rarer]] = columns.start + labels[is_rarer]
            rarest_counts[indices[is_rarer]] = counts[is_rarer]
        return strata

    def split_by_question(
        self, logits: np.ndarray, indices: Sequence[int] | np.ndarray
    ) -> dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each question: a mask of the `indices` that have it, their slice of `logits`, and their labels."""
        indices = np.asarray(indices, dtype=int)
        parts = {}
        for name, columns in self.protocol.slices.items():
            mask = self.is_present[name][indices]
            parts[name] = mask, logits[mask, columns], self.get_labels(name, indices[mask])
        return parts

    def compute_accuracy(self, logits: np.ndarray, indices: Sequence[int] | np.ndarray) -> float:
        """Return the fraction of answers that are correct. A `multilabel` answer must match in every label."""
        is_correct = [
            compare_labels(values.argmax(1) if labels.ndim == 1 else values > 0, labels)
            for _, values, labels in self.split_by_question(logits, indices).values()
        ]
        answers = np.concatenate(is_correct)
        return float(answers.mean()) if len(answers) else 0.0


def compare_labels(predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return True for each row whose label index, or whole label mask, equals its target."""
    return predicted == targets if targets.ndim == 1 else (predicted == targets).all(1)
