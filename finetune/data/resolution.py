"""Resolving each row's label, output and structured targets against a declared or inferred protocol."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from finetune.data.answers import LEADING_LABEL, is_free_text
from finetune.data.field_names import normalize_field_name
from finetune.data.labelled_data import LabelledData
from finetune.data.targets import (
    RawTargets,
    find_joined_labels,
    get_top_label,
    infer_question_type,
    is_distribution,
    is_missing,
    normalize_target,
    parse_target,
)
from finetune.errors import InputError, format_excerpt, format_list, suggest_match
from finetune.schema.labels import OUT_OF_SCOPE, format_unknown_label, normalize_label
from finetune.schema.protocol import BOOLEAN_LABELS, DEFAULT_QUESTION
from finetune.schema.row import Row
from finetune.utils.sanitize import convert_to_text, sanitize_text

_MAX_HINTS = 30  # each hint compares one label with every label of the question

Example = tuple[Row, RawTargets]


@dataclass(slots=True)
class _Annotation:
    """The targets and reply of one row, shared by all the rows that have the same label and output."""

    targets: dict[str, dict[str, float]] = field(default_factory=dict)
    """Empty for an out-of-scope row."""
    reply: str = ""
    label: str = ""
    error: str = ""


def resolve_rows(data: LabelledData, examples: Sequence[Example]) -> None:
    """Fill in the questions, rows and errors of `data` from `examples`."""
    resolver = _TargetResolver(data, examples)
    annotations: dict[Hashable, _Annotation] = {}
    row_annotations = []
    for index, (row, raw_targets) in enumerate(examples):
        key = index if raw_targets else (row.label, row.reply, row.error, row.out_of_scope)
        if key not in annotations:
            try:
                annotations[key] = resolver.parse_row(row, raw_targets)
            except InputError as error:
                annotations[key] = _Annotation(error=str(error))
        row_annotations.append(annotations[key])
    if not data.declared_protocol:
        resolver.infer_questions(annotations.values())
    for annotation in annotations.values():
        resolver.validate_annotation(annotation)
    for (row, _), annotation in zip(examples, row_annotations, strict=True):
        if annotation.error:
            data.errors.append(f"{row.location}: {annotation.error}")
        else:
            data.rows.append(_annotate_row(row, annotation))


def _annotate_row(row: Row, annotation: _Annotation) -> Row:
    return Row(  # several times faster than dataclasses.replace
        row.location,
        row.instruction,
        row.input,
        annotation.label,
        annotation.reply,
        row.group,
        targets=annotation.targets,
        out_of_scope=not annotation.targets,
        can_certify=row.can_certify,
    )


class _TargetResolver:
    def __init__(self, data: LabelledData, examples: Sequence[Example]) -> None:
        self.data = data
        protocol = data.declared_protocol
        self.questions = protocol.questions if protocol else {}
        data.question_types = {name: question.type for name, question in self.questions.items()}
        data.question_labels = {name: question.labels for name, question in self.questions.items()}
        self.declared_labels = set(protocol.labels if protocol else ())
        self.known_labels = self.declared_labels or _collect_labels(examples)
        target_names = dict.fromkeys(name for _, raw_targets in examples for name in raw_targets if name is not None)
        self.question_names = {normalize_field_name(name): name for name in self.questions}
        if list(self.questions) == [DEFAULT_QUESTION] and len(target_names) == 1:
            self.question_names[normalize_field_name(next(iter(target_names)))] = DEFAULT_QUESTION
        self.first_name = next(iter(self.questions or target_names), DEFAULT_QUESTION)
        self.names_with_lists: set[str] = set()
        self.joined_labels: dict[str, dict[str, str]] = {}
        self.hints: dict[tuple[str, str], str] = {}

    def parse_row(self, row: Row, raw_targets: RawTargets) -> _Annotation:
        if row.error or row.out_of_scope:
            return _Annotation(error=row.error)
        targets: dict[str, dict[str, float]] = {}
        for target_name, value in raw_targets.items():
            self.add_target(targets, self.find_question_name(target_name), value)
        # An unnamed label answers the first question, except that it never joins an inferred named question.
        name = self.first_name if self.questions or raw_targets else DEFAULT_QUESTION
        if row.label:
            self.add_target(targets, name, row.label)
        reply = ""
        if row.reply:
            stated_label, reply = _split_output(row.reply, self.known_labels, requires_label=not targets)
            if stated_label and name not in targets:
                self.add_target(targets, name, stated_label)
            elif stated_label:
                _check_agreement(targets[name], stated_label)
        if not targets:
            cause = f": {format_excerpt(row.label)} is a missing value" if row.label else ""
            raise InputError(f"the row has no label{cause}. Give it one, or remove the row.")
        if OUT_OF_SCOPE not in self.declared_labels:
            for target in targets.values():
                if OUT_OF_SCOPE in target:
                    if get_top_label(target) == OUT_OF_SCOPE:
                        return _Annotation()
                    _remove_label(target, OUT_OF_SCOPE)
        return _Annotation(targets, reply)

    def find_question_name(self, target_name: str | None) -> str:
        if target_name is None:
            return self.first_name if self.questions else DEFAULT_QUESTION
        if target_name in self.questions:
            return target_name
        return self.question_names.setdefault(normalize_field_name(target_name), target_name)

    def add_target(self, targets: dict[str, dict[str, float]], name: str, value: Any) -> None:
        if isinstance(value, list):
            self.names_with_lists.add(name)
        elif not isinstance(value, dict):
            value = convert_to_text(value)
            if is_missing(value, self.declared_labels):
                return
        if self.questions and name not in self.questions:
            names = list(self.questions)
            raise InputError(
                f"the question {format_excerpt(name)} is not one of {format_list(names)}.{suggest_match(name, names)} "
                "Correct the row, or add the question to the protocol."
            )
        targets[name] = parse_target(value, self.questions.get(name))

    def infer_questions(self, annotations: Iterable[_Annotation]) -> None:
        targets_by_name = defaultdict(list)
        for annotation in annotations:
            for name, target in annotation.targets.items():
                targets_by_name[name].append(target)
        for name in sorted(targets_by_name, key=lambda name: name != self.first_name):
            targets = targets_by_name[name]
            question_type = infer_question_type(targets, name in self.names_with_lists, name != DEFAULT_QUESTION)
            labels = {label for target in targets for label in target}
            self.joined_labels[name] = find_joined_labels(labels)
            self.data.question_types[name] = question_type
            if question_type == "score":
                self.data.question_labels[name] = sorted(labels, key=lambda label: int(label[1:-1]))
            else:
                self.data.question_labels[name] = sorted(BOOLEAN_LABELS if question_type == "boolean" else labels)
        self.first_name = next(iter(self.data.question_types), DEFAULT_QUESTION)

    def validate_annotation(self, annotation: _Annotation) -> None:
        """Normalize the targets and set the label, or set the error."""
        for name, target in annotation.targets.items():
            question_type = self.data.question_types[name]
            try:
                self.check_labels(name, target)
                annotation.targets[name] = normalize_target(target, question_type)
            except InputError as error:
                annotation.error = str(error) if name == DEFAULT_QUESTION else f"{name}: {error}"
                return
            if name == self.first_name and question_type != "multilabel":
                annotation.label = get_top_label(target)

    def check_labels(self, name: str, target: dict[str, float]) -> None:
        for label in target:
            if not self.questions:
                if label in self.joined_labels[name]:
                    raise InputError(
                        f"{label} is several labels joined by {self.joined_labels[name][label]!r}. Write them as a "
                        "list, or pass a --protocol that has `type: multilabel` or that declares this one label."
                    )
            elif label not in self.questions[name].decisions:
                if (name, label) not in self.hints and len(self.hints) < _MAX_HINTS:
                    self.hints[name, label] = format_unknown_label(label, self.questions[name].labels)
                cause = self.hints.get((name, label), f"label {label} is not in the protocol.")
                raise InputError(f"{cause} Correct the row, or add the label to the protocol.")


def _collect_labels(examples: Sequence[Example]) -> set[str]:
    labels = set()
    for name in {row.label for row, _ in examples}:
        with suppress(InputError):  # empty, or reported later with its row
            labels.add(normalize_label(name))
    return labels


def _split_output(output: str, known_labels: Collection[str], requires_label: bool) -> tuple[str, str]:
    """Return the label that `output` starts with, or "", and the reply after it."""
    match = LEADING_LABEL.match(output)
    if match:
        remainder = output[match.end() :]
        second = LEADING_LABEL.match(remainder.lstrip(" ,"))
        if second and (second[1].isupper() or normalize_label(second[1]) in known_labels or second[0] == remainder):
            raise InputError(
                f"the output starts with two labels, {match[0]} and {second[0]}. Keep one or, for a multilabel "
                "question, list them in `labels`."
            )
        return normalize_label(match[1]), remainder.strip()
    first_line, _, remainder = output.partition("\n")
    is_name = sanitize_text(first_line) and len(first_line) <= 80 and first_line.isprintable()
    if is_name and normalize_label(first_line) in known_labels:
        return first_line, remainder.strip()
    if not requires_label:
        return "", output
    if is_free_text(output):
        raise InputError(f"the output {format_excerpt(output)} has no label. Start it with one, such as [CONFIRM].")
    return output, ""


def _check_agreement(target: dict[str, float], stated_name: str) -> None:
    stated_label = normalize_label(stated_name)
    if target.get(stated_label, 0) < max(target.values(), default=1):
        label = get_top_label(target) if target else "[]"
        raise InputError(
            f"the decision_token or label {label} disagrees with the output's {stated_label}. Correct one."
        )


def _remove_label(target: dict[str, float], removed_label: str) -> None:
    """Condition a distribution on the label not being `removed_label`. Multilabel probabilities are independent."""
    is_normalized = is_distribution(target)
    remaining_mass = 1 - target.pop(removed_label)
    if is_normalized and remaining_mass:
        for label in target:
            target[label] /= remaining_mass
