"""scikit-learn's `y` as a protocol's questions, and predictions in the same form as `y`."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from sklearn.utils.validation import column_or_1d

from finetune.data.tables import is_instance_of
from finetune.errors import InputError, format_list
from finetune.schema.decision import Answer
from finetune.schema.labels import MAX_LABEL_CHARACTERS, normalize_label
from finetune.schema.protocol import BOOLEAN_LABELS, DEFAULT_QUESTION, Question

_COLLECTIONS = (list, tuple, set, frozenset, np.ndarray)


@dataclass(frozen=True)
class TargetColumns:
    """`y` by column. A cell is a class, a list of classes, or None if it is missing."""

    form: str
    """`vector`, `indicator`, `matrix`, `frame` or `dicts`."""
    columns: dict[Any, list[Any]]
    indicator_width: int = 0

    @property
    def row_count(self) -> int:
        return len(next(iter(self.columns.values()), ()))


def parse_targets(y: Any) -> TargetColumns:
    """Split `y` into columns.

    Raises:
        InputError: If `y` is not a sequence, an array or a DataFrame.
    """
    if y is None:
        raise InputError("DecisionClassifier requires y to be passed, but the target y is None.")
    if is_instance_of(y, "pandas", "DataFrame"):
        if not y.columns.is_unique:
            raise InputError("two columns of y have the same name. Rename one.")
        return TargetColumns("frame", {name: _parse_cells(y[name]) for name in y.columns})
    if hasattr(y, "toarray"):
        y = y.toarray()
    if hasattr(y, "__array__") and not is_instance_of(y, "pandas", "Series") or _is_indicator_list(y):
        y = np.asarray(y)
    if isinstance(y, np.ndarray) and y.ndim == 2:
        return _parse_matrix(y)
    if getattr(y, "ndim", 0) != 1 and (not isinstance(y, Sequence) or isinstance(y, str | bytes)):
        raise InputError(f"y must be a list, an array, a Series or a DataFrame, got {type(y).__name__}.")
    if len(y) and all(isinstance(row, Mapping) for row in y):
        names = dict.fromkeys(name for row in y for name in row)
        return TargetColumns("dicts", {name: _parse_cells(row.get(name) for row in y) for name in names})
    return TargetColumns("vector", {DEFAULT_QUESTION: _parse_cells(y)})


def _is_indicator_list(y: Any) -> bool:
    """Lists of equal length that hold only 0 and 1 are the rows of an indicator matrix, and not lists of classes."""
    if not isinstance(y, list) or not all(isinstance(row, list | np.ndarray) for row in y):
        return False
    return all(len(row) == len(y[0]) > 1 and all(value in (0, 1) for value in row) for row in y)


def _parse_matrix(y: np.ndarray) -> TargetColumns:
    if y.shape[1] == 1:
        return parse_targets(column_or_1d(y, warn=True))
    if y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all():
        return TargetColumns("indicator", {DEFAULT_QUESTION: [np.flatnonzero(row).tolist() for row in y]}, y.shape[1])
    return TargetColumns("matrix", {index: _parse_cells(column) for index, column in enumerate(y.T)})


def _parse_cells(values: Iterable[Any]) -> list[Any]:
    return [
        [_parse_class(item) for item in value] if isinstance(value, _COLLECTIONS) else _parse_class(value)
        for value in values
    ]


def _parse_class(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    is_missing = value is getattr(sys.modules.get("pandas"), "NA", None) or value != value
    return None if is_missing else value


class TargetEncoder:
    """Maps one column's classes to a question's labels, which are upper case and so may collide."""

    def __init__(self, name: Any, cells: Sequence[Any], indicator_width: int = 0) -> None:
        """Raise `InputError` if `cells` are not the classes of a classification task."""
        self.name = name
        self.question_name = str(name)
        description = "y" if name == DEFAULT_QUESTION else f"y[{name!r}]"
        present = [cell for cell in cells if cell is not None]
        self.is_multilabel = any(isinstance(cell, list) for cell in present)
        if self.is_multilabel and not all(isinstance(cell, list) for cell in present):
            raise InputError(f"{description} mixes lists with single classes. Put each single class in a list.")
        values = [value for cell in present for value in cell] if self.is_multilabel else present
        self.classes = _sort_classes(description, range(indicator_width) or values)
        if len(self.classes) < (1 if self.is_multilabel else 2):
            raise InputError(f"{description} has only {len(self.classes)} class. Add rows of another.")
        self.labels = dict(zip(self.classes.tolist(), _assign_labels(self.classes.tolist()), strict=True))

    def build_question(self) -> Question:
        question_type = "boolean" if tuple(self.labels.values()) == BOOLEAN_LABELS else "choice"
        return Question.from_labels(self.labels.values(), "multilabel" if self.is_multilabel else question_type)

    def encode_cell(self, cell: Any) -> dict[str, float]:
        return {self.labels[value]: 1.0 for value in (cell if self.is_multilabel else [cell])}

    def stack_probabilities(self, answers: Sequence[Answer]) -> np.ndarray:
        """Return [rows, classes], in the order of `classes`."""
        rows = [[answer.probabilities[label] for label in self.labels.values()] for answer in answers]
        probabilities = np.array(rows, dtype=np.float64).reshape(len(answers), len(self.classes))
        return probabilities if self.is_multilabel else probabilities / probabilities.sum(1, keepdims=True)

    def decode_answers(self, answers: Sequence[Answer], abstention_label: Any) -> np.ndarray:
        """Return the most probable class of each answer, or `abstention_label` where it applies and is not None."""
        probabilities = self.stack_probabilities(answers)
        if self.is_multilabel:
            class_lists = (list(compress(self.labels, row)) for row in probabilities > 0.5)
            predicted = np.fromiter(class_lists, dtype=object)
        else:
            predicted = self.classes[probabilities.argmax(1)]
        if abstention_label is None:
            return predicted
        cells = predicted.tolist()
        for index, answer in enumerate(answers):
            if answer.abstained:
                cells[index] = [abstention_label] if self.is_multilabel else abstention_label
        has_same_type = not self.is_multilabel and type(abstention_label) is type(next(iter(self.labels)))
        return np.array(cells) if has_same_type else np.fromiter(cells, dtype=object)


def _sort_classes(description: str, values: Iterable[Any]) -> np.ndarray:
    try:
        classes = sorted(set(values))
    except TypeError:
        type_names = format_list(sorted({type(value).__name__ for value in values}))
        raise InputError(
            f"the classes in {description} must be all strings or all numbers, got {type_names}."
        ) from None
    if classes and isinstance(classes[0], str):
        return np.array(classes, dtype=object)
    if any(isinstance(value, float) and not value.is_integer() for value in classes):
        raise InputError(
            f"Unknown label type: continuous. {description} must hold classes, such as strings or integers."
        )
    if not all(isinstance(value, int | float) for value in classes):
        raise InputError(f"the classes in {description} must be strings or numbers, got {type(classes[0]).__name__}.")
    return np.array(classes)


def _assign_labels(classes: Sequence[Any]) -> list[str]:
    """Return a distinct label for each class: its own name where possible, since the model reads the names."""
    names = []
    for value in classes:
        try:
            names.append(normalize_label(str(value)))
        except InputError:  # empty, too long or unprintable
            names.append("[CLASS]")
    reserved = set(names)
    labels: dict[str, None] = {}
    for name in names:
        label = name
        number = 1
        while label in labels or (label != name and label in reserved):
            number += 1
            label = f"[{name[1:-1][: MAX_LABEL_CHARACTERS - 10]}_{number}]"
        labels[label] = None
    return list(labels)


def format_predictions(form: str, encoders: Sequence[TargetEncoder], columns: Sequence[np.ndarray], index: Any) -> Any:
    """Join the decoded `columns` into the `form` of the training targets. `index` is that of a resulting DataFrame."""
    if form == "vector":
        return columns[0]
    if form == "indicator":
        rows = [[value in cell for value in encoders[0].labels] for cell in columns[0]]
        return np.array(rows, dtype=int).reshape(len(rows), len(encoders[0].labels))
    if form == "matrix":
        return np.column_stack(columns)
    names = [encoder.name for encoder in encoders]
    if form == "frame":
        import pandas

        return pandas.DataFrame(dict(zip(names, columns, strict=True)), index=index)
    cells_by_row = zip(*(column.tolist() for column in columns), strict=True)
    return [dict(zip(names, cells, strict=True)) for cells in cells_by_row]
