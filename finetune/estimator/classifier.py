"""`DecisionClassifier`: training and inference behind scikit-learn's interface."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from finetune.checkpoint.format import MANIFEST
from finetune.checkpoint.in_memory import read_shareable_files
from finetune.data.options import CheckConfig
from finetune.data.tables import is_instance_of
from finetune.errors import InputError, format_list, suggest_match
from finetune.estimator.inputs import parse_inputs
from finetune.estimator.targets import TargetColumns, TargetEncoder, format_predictions, parse_targets
from finetune.inference.decider import Decider
from finetune.inference.pickling import load_decider_from_memory
from finetune.schema.decision import Answer
from finetune.schema.protocol import Protocol
from finetune.schema.row import Row
from finetune.training.config import TrainConfig
from finetune.training.output import check_output_directory
from finetune.utils.atomic_io import lock_directory

# These would replace X, y or the temporary output directory.
_UNSUPPORTED_OPTIONS = {item.name for item in fields(CheckConfig)} | {"output_dir", "overwrite_output_dir", "init_from"}
_CONFIG_FIELDS = {item.name for item in fields(TrainConfig)}


class DecisionClassifier(ClassifierMixin, BaseEstimator):
    """A text classifier with calibrated probabilities. A fitted one holds its checkpoint in memory.

    Args:
        model_name_or_path: The base model. `auto` selects one from the rows.
        method: What is trained beside the head: `auto`, `lora`, `head` or `full`.
        decision_layer: The layer that the head reads, counted from 1, or `auto`.
        max_length: The maximum prompt length in tokens. By default the model's context length.
        truncate: Whether to cut the middle out of a longer prompt, which is otherwise an error.
        out_of_scope: Whether the model abstains on input that is unlike the training rows.
        min_precision: Abstain as needed to certify this accuracy on the other answers.
        min_confidence: Abstain if the probability of the predicted class is below this.
        abstention_label: What `predict` returns on abstention. If None, it returns the most probable class.
        random_state: The seed of the splits and of training.
        train_options: Further fields of `TrainConfig`.
        trainer: Any of transformers' `TrainingArguments`, such as `{"learning_rate": 1e-4}`.
        load_options: Further keywords of `Decider.from_pretrained`, such as `{"device": "cpu"}`.

    Attributes:
        classes_: The sorted classes as `y` spells them. For several targets, a list with an array for each.
        decider_: The fitted `Decider`.
    """

    def __init__(
        self,
        model_name_or_path: str | os.PathLike[str] = "auto",
        *,
        method: str = "auto",
        decision_layer: str | int = "auto",
        max_length: int | None = None,
        truncate: bool = False,
        out_of_scope: bool = True,
        min_precision: float | None = None,
        min_confidence: float | None = None,
        abstention_label: Any = None,
        random_state: int | np.random.RandomState | None = 42,
        train_options: dict[str, Any] | None = None,
        trainer: dict[str, Any] | None = None,
        load_options: dict[str, Any] | None = None,
    ) -> None:
        self.model_name_or_path = model_name_or_path
        self.method = method
        self.decision_layer = decision_layer
        self.max_length = max_length
        self.truncate = truncate
        self.out_of_scope = out_of_scope
        self.min_precision = min_precision
        self.min_confidence = min_confidence
        self.abstention_label = abstention_label
        self.random_state = random_state
        self.train_options = train_options
        self.trainer = trainer
        self.load_options = load_options

    def fit(self, X: Any, y: Any) -> Self:
        """Train and calibrate a model.

        Args:
            X: Texts, chats or dicts in a list, Series or array; or a table, of which every column is read.
            y: A class or a list of classes for each row; an indicator matrix; or, for several targets, a DataFrame,
                a 2-D array or a list of dicts, in which a missing value leaves that target out.

        Raises:
            InputError: If `X`, `y` or a parameter is invalid.
        """
        targets = parse_targets(y)
        rows = parse_inputs(X)
        if not rows or len(rows) != targets.row_count:
            raise InputError(
                f"X and y must have the same number of rows, above 0, got {len(rows)} and {targets.row_count}."
            )
        encoders = [TargetEncoder(name, cells, targets.indicator_width) for name, cells in targets.columns.items()]
        protocol = Protocol({encoder.question_name: encoder.build_question() for encoder in encoders})
        rows = _attach_targets(rows, targets, encoders)
        load_options = self._build_load_options(targets)
        with TemporaryDirectory(prefix="decision-tokens-") as output_directory:
            config = self._build_config(output_directory)
            from finetune.training.pipeline import TrainingPipeline

            checkpoint = TrainingPipeline(config, rows, protocol, None).run_training()
            if checkpoint is None:
                raise InputError("DecisionClassifier trains in one process. Under torchrun, use finetune.train.")
            files = read_shareable_files(checkpoint)
        self.decider_ = load_decider_from_memory(Decider, files, load_options)
        self._encoders = encoders
        self._target_form = targets.form
        self.classes_ = self._select_outputs([encoder.classes for encoder in encoders])
        self.__dict__.pop("n_features_in_", None)
        self.__dict__.pop("feature_names_in_", None)
        if getattr(X, "ndim", 1) == 2:
            validate_data(self, X, skip_check_array=True)
        return self

    def predict(self, X: Any) -> Any:
        """Return the most probable class of each row, or `abstention_label` if it is set and the model abstains.

        Returns:
            The form of the `y` that was passed to `fit`: an array, a DataFrame or a list of dicts.

        Raises:
            InputError: If a row is empty or too long.
        """
        columns = self._predict_columns(X)
        is_pandas = is_instance_of(X, "pandas", "DataFrame") or is_instance_of(X, "pandas", "Series")
        return format_predictions(self._target_form, self._encoders, columns, X.index if is_pandas else None)

    def predict_proba(self, X: Any) -> Any:
        """Return calibrated probabilities [rows, classes] in the order of `classes_`; for several targets, a list."""
        return self._select_outputs([encoder.stack_probabilities(answers) for encoder, answers in self._decide(X)])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of `predict` over all the targets in `y`. A list of classes must match as a whole.

        Raises:
            InputError: If `y` has another length than `X`, or a target that `fit` did not have.
        """
        targets = parse_targets(y)
        columns = self._predict_columns(X)
        predictions = {encoder.name: column for encoder, column in zip(self._encoders, columns, strict=True)}
        if len(predictions) == len(targets.columns) == 1:
            predictions = dict.fromkeys(targets.columns, columns[0])
        if unknown := [repr(name) for name in targets.columns if name not in predictions]:
            raise InputError(f"y has {format_list(unknown)}, but fit had {format_list(list(map(repr, predictions)))}.")
        weights = np.ones(targets.row_count) if sample_weight is None else np.asarray(sample_weight)
        if not len(columns[0]) == targets.row_count == len(weights):
            raise InputError(
                "X, y and sample_weight must have the same number of rows, "
                f"got {len(columns[0])}, {targets.row_count} and {len(weights)}."
            )
        results = [
            (_convert_to_set(expected) == _convert_to_set(actual), weight)
            for name, cells in targets.columns.items()
            for expected, actual, weight in zip(cells, predictions[name].tolist(), weights, strict=True)
            if expected is not None
        ]
        if not results:
            raise InputError("y has no class to score. Pass labelled rows.")
        is_correct, answer_weights = zip(*results, strict=True)
        return float(np.average(is_correct, weights=answer_weights))

    def save_pretrained(self, output_dir: str | os.PathLike[str], *, overwrite_output_dir: bool = False) -> None:
        """Write an ordinary checkpoint, for `Decider.from_pretrained` and the commands. It holds no pickle.

        Args:
            output_dir: The directory for the checkpoint.
            overwrite_output_dir: Whether to replace an earlier checkpoint there.

        Raises:
            InputError: If `output_dir` holds other work.
        """
        check_is_fitted(self)
        directory = Path(output_dir)
        files = read_shareable_files(self.decider_.checkpoint)
        del files[MANIFEST]
        with lock_directory(directory):
            check_output_directory(directory, overwrite_output_dir, resume=None)
            self.decider_.checkpoint.save(files, directory)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array = True
        tags.input_tags.two_d_array = False
        tags.input_tags.string = True
        tags.input_tags.dict = True
        tags.target_tags.multi_output = True
        tags.classifier_tags.multi_label = True
        return tags

    def _build_config(self, output_directory: str) -> TrainConfig:
        parameters = {name: _convert_scalar(value) for name, value in self.get_params(deep=False).items()}
        options = {name: _convert_scalar(value) for name, value in (self.train_options or {}).items()}
        allowed = sorted(_CONFIG_FIELDS - _UNSUPPORTED_OPTIONS - parameters.keys())
        for name in options.keys() - set(allowed):
            raise InputError(f"train_options takes {', '.join(allowed)}, got {name!r}.{suggest_match(name, allowed)}")
        trainer = {name: _convert_scalar(value) for name, value in (self.trainer or {}).items()}
        for name in ("push_to_hub", "resume_from_checkpoint"):
            if trainer.get(name):
                raise InputError(f"trainer[{name!r}] needs an output directory. Use finetune.train.")
        seed = parameters["random_state"]
        if not isinstance(seed, int):
            seed = int(check_random_state(seed).randint(2**31 - 1))
        options |= {name: value for name, value in parameters.items() if name in _CONFIG_FIELDS}
        options["trainer"] = {"seed": seed} | trainer
        return TrainConfig(output_dir=output_directory, **options)

    def _build_load_options(self, targets: TargetColumns) -> dict[str, Any]:
        """Validate the inference parameters, which would otherwise fail only after training."""
        options = {"min_confidence": self.min_confidence} | (self.load_options or {})
        _, *allowed = inspect.signature(Decider.from_pretrained).parameters
        for name in options.keys() - set(allowed):
            raise InputError(f"load_options takes {', '.join(allowed)}, got {name!r}.")
        if not 0 <= (self.min_confidence or 0) <= 1:
            raise InputError(f"min_confidence must be a fraction from 0 to 1, got {self.min_confidence}.")
        if self.abstention_label is not None and targets.form == "indicator":
            raise InputError("an indicator matrix cannot hold abstention_label. Pass y as lists of classes.")
        return options

    def _decide(self, X: Any) -> list[tuple[TargetEncoder, list[Answer]]]:
        check_is_fitted(self)
        if getattr(X, "ndim", 1) == 2:
            validate_data(self, X, reset=False, skip_check_array=True)
        elif getattr(self, "n_features_in_", 1) > 1 and any(isinstance(sample, str) for sample in X):
            raise InputError(f"X must have the {self.n_features_in_} columns that fit had, got plain texts.")
        rows = parse_inputs(X)
        decisions = self.decider_.decide_batch(rows) if rows else []
        return [
            (encoder, [decision.answers[encoder.question_name] for decision in decisions]) for encoder in self._encoders
        ]

    def _predict_columns(self, X: Any) -> list[np.ndarray]:
        return [encoder.decode_answers(answers, self.abstention_label) for encoder, answers in self._decide(X)]

    def _select_outputs(self, arrays: list[np.ndarray]) -> Any:
        return arrays[0] if len(arrays) == 1 else arrays


def _attach_targets(rows: Sequence[Row], targets: TargetColumns, encoders: Sequence[TargetEncoder]) -> list[Row]:
    labelled_rows = []
    first = encoders[0]
    for index, row in enumerate(rows):
        row_targets = {
            encoder.question_name: encoder.encode_cell(cell)
            for encoder in encoders
            if (cell := targets.columns[encoder.name][index]) is not None
        }
        if not row_targets:
            raise InputError(f"y is None or NaN at index {index}. Give the row a class, or remove it.")
        label = "" if first.is_multilabel else next(iter(row_targets.get(first.question_name, ())), "")
        labelled_rows.append(replace(row, label=label, targets=row_targets))
    return labelled_rows


def _convert_scalar(value: Any) -> Any:
    """A parameter search passes NumPy scalars, which the manifest's JSON cannot hold."""
    return value.item() if isinstance(value, np.generic) else value


def _convert_to_set(cell: Any) -> set[Any]:
    return set(cell) if isinstance(cell, list) else {cell}
