"""The rules that give each field of a record its role: instruction, input, label, reply or none."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from finetune.data.answers import LEADING_LABEL, starts_with_label
from finetune.data.field_names import (
    ANSWER,
    CONTEXT,
    CONVERSATION,
    INSTRUCTION,
    LABEL,
    ROW_FLAGS,
    SECONDARY_LABEL,
    TEXT,
    is_metadata_name,
    normalize_field_name,
)
from finetune.data.sample import Sample
from finetune.errors import InputError, format_list, suggest_match


@dataclass(frozen=True)
class Columns:
    """The columns that flags select, each a name, a dotted path or an index from 0. The others are detected."""

    text: Sequence[str] = ()
    label: Sequence[str] | str | None = ()
    group: str | None = None
    reply: str | None = None

    @property
    def label_names(self) -> Sequence[str]:
        return [self.label] if isinstance(self.label, str) else self.label or ()

    @property
    def names(self) -> list[str]:
        """Every selected column, as the user spelled it."""
        return [name for name in (*self.text, *self.label_names, self.group, self.reply) if name]


@dataclass
class Layout:
    """The role of each field, for records that have the same field names."""

    conversation: str | None = None
    tools: str | None = None
    history: str | None = None
    instruction: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    label: str | None = None
    """The field of a single target, or of targets by question name if `has_named_targets`."""
    has_named_targets: bool = False
    questions: dict[str, str] = field(default_factory=dict)
    """Target fields by question name, for a table that has a column for each question."""
    output: str | None = None
    """The field of a reply, which may start with the label."""
    group: str | None = None
    unused: list[str] = field(default_factory=list)

    @property
    def input_fields(self) -> list[str]:
        names = (self.conversation, *self.instruction, self.tools, self.history, *self.text)
        return [name for name in names if name]

    @property
    def label_fields(self) -> list[str]:
        return [self.label] if self.label else list(self.questions.values())

    @property
    def has_native_label(self) -> bool:
        """True for this package's own label fields, beside which an answer is always a reply."""
        return self.label == "decision_token" or self.has_named_targets

    def format_summary(self) -> str:
        summary = f"Reading text from {format_list(self.input_fields)}"
        label_source = format_list(self.label_fields) or self.output or self.conversation
        if label_source:
            summary += f" and labels from {label_source}"
        if self.label_fields and self.output:
            summary += f", with replies from {self.output}"
        return summary + (f"; not using {format_list(self.unused)}." if self.unused else ".")


def build_layout(
    keys: Sequence[str], sample: Sample, columns: Columns, labelled: bool, question_names: Sequence[str] = ()
) -> Layout:
    """Assign roles by flag, then by field name, then by the sampled values.

    Args:
        keys: A record's normalized field names, in order.
        sample: Records of the same source.
        columns: The flags.
        labelled: True if the records must have labels.
        question_names: The questions of a declared protocol, which select columns of the same name.

    Raises:
        InputError: If a flag names no field, a role is ambiguous, or a field of input would be dropped.
    """
    builder = _LayoutBuilder(keys, sample, columns, labelled)
    builder.apply_flags()
    builder.assign_named_fields(question_names)
    builder.detect_label()
    builder.detect_text()
    builder.assign_answer()
    builder.exclude_label_descriptions()
    builder.check_unused_fields()
    return builder.layout


class _LayoutBuilder:
    def __init__(self, keys: Sequence[str], sample: Sample, columns: Columns, labelled: bool) -> None:
        self.keys = keys
        self.sample = sample
        self.columns = columns
        self.labelled = labelled
        self.layout = Layout()

    def list_unassigned(self, names: Sequence[str]) -> list[str]:
        layout = self.layout
        assigned = {*layout.input_fields, *layout.label_fields, layout.output, layout.group, *ROW_FLAGS}
        unassigned = set(self.keys) - assigned
        return [name for name in names if name in unassigned]

    def find_unassigned(self, names: Sequence[str]) -> str | None:
        return next(iter(self.list_unassigned(names)), None)

    def find_column(self, name: str, flag: str) -> str:
        key = normalize_field_name(name)
        if key in self.keys or self.sample.get_values(key):
            return key
        if name.isdecimal() and int(name) < len(self.keys):
            return self.keys[int(name)]
        hint = suggest_match(name, self.keys)
        raise InputError(f"{flag} {name} is not among the columns ({format_list(self.keys)}).{hint}")

    def apply_flags(self) -> None:
        columns = self.columns
        layout = self.layout
        layout.text = [self.find_column(name, "--text_column") for name in columns.text]
        for name in columns.label_names:
            key = self.find_column(name, "--label_column")
            question_name = key if name.isdecimal() else name.rpartition(".")[2]
            layout.questions[name if question_name in layout.questions else question_name] = key
        if columns.group:
            layout.group = self.find_column(columns.group, "--group_column")
        if columns.reply:
            layout.output = self.find_column(columns.reply, "--reply_column")
        for flag, keys in (("--label_column", layout.label_fields), ("--reply_column", [layout.output])):
            if not set(layout.text).isdisjoint(keys):
                raise InputError(f"--text_column and {flag} name the same column. Change one.")

    def assign_named_fields(self, question_names: Sequence[str]) -> None:
        layout = self.layout
        self.assign_label_fields(question_names)
        if not layout.text:
            conversations = [key for key in CONVERSATION if key in self.keys and self.sample.holds_lists(key)]
            layout.conversation = next(iter(conversations), None)
            layout.tools = self.find_unassigned(["tools"]) if layout.conversation else None
            layout.history = None if layout.conversation else self.find_unassigned(["history"])
        layout.output = layout.output or self.find_unassigned(ANSWER)
        layout.instruction = self.list_unassigned(INSTRUCTION)[::-1]
        if not layout.text and not layout.conversation:
            candidates = self.list_unassigned(TEXT)
            texts = [key for key in candidates if not self.sample.holds_labels(key)] or candidates
            selected = {*self.list_unassigned(CONTEXT), *(["input"] if "input" in candidates else texts)}
            layout.text = [key for key in self.keys if key in selected]

    def assign_label_fields(self, question_names: Sequence[str]) -> None:
        layout = self.layout
        declared = {normalize_field_name(name): name for name in question_names}
        if not layout.questions:
            layout.label = self.find_unassigned(LABEL)
            has_named_targets = "labels" in self.keys and self.sample.holds_named_targets("labels")
            if has_named_targets:
                layout.label = "labels"
            elif len(declared) > 1 or not layout.label:
                layout.questions = {declared[key]: key for key in self.list_unassigned(list(declared))}
                layout.label = None if layout.questions else layout.label
        elif len(layout.questions) == 1:
            [(name, key)] = layout.questions.items()
            if normalize_field_name(name) not in declared:
                layout.label = key
                layout.questions = {}
        layout.has_named_targets = layout.label is not None and self.sample.holds_named_targets(layout.label)

    def has_label_in_output(self) -> bool:
        return self.layout.output is not None and self.sample.holds_outputs(self.layout.output)

    def detect_label(self) -> None:
        layout = self.layout
        if layout.label_fields or layout.conversation or self.has_label_in_output():
            return
        candidates = self.list_unassigned(SECONDARY_LABEL)
        if not candidates and (not layout.output or self.columns.reply or layout.output == "reply"):
            candidates = _prefer_content(
                [key for key in self.list_unassigned(self.keys) if self.sample.holds_labels(key)]
            )
        if len(candidates) == 1:
            layout.label = candidates[0]
        elif candidates and self.labelled:
            raise InputError(
                f"the labels could be in any of the columns {format_list(candidates)}. Pass --label_column."
            )

    def detect_text(self) -> None:
        layout = self.layout
        for name, other_name in (("input", "instruction"), ("instruction", "input")):
            if other_name in self.keys and name not in self.keys:
                for typo in get_close_matches(name, self.list_unassigned(self.keys), n=1, cutoff=0.8):
                    raise InputError(f"the field {typo!r} would be ignored. Rename it to {name!r}.")
        if layout.text or layout.conversation or "instruction" in self.keys:
            return
        candidates = self.list_unassigned(self.keys)
        layout.text = _prefer_content([key for key in candidates if self.sample.holds_prose(key)])
        if not layout.text and len(candidates) == 1:
            layout.text = candidates
        if not layout.text:
            raise InputError(
                f"none of the fields ({format_list(self.keys)}) holds text. Add `input`, or pass --text_column."
            )

    def assign_answer(self) -> None:
        """Move an answer that the label judges from the output to the input."""
        layout = self.layout
        answer = layout.output
        if not answer or self.columns.reply or not self.is_judged(answer):
            return
        if answer == "output" and not self.columns.text:
            raise InputError(
                "`output` may be a reply to train on, or an answer that the label judges. Pass --reply_column "
                f"output, or --text_column {' '.join(layout.text)} output."
            )
        if answer == "output":
            return
        layout.output = self.find_unassigned(["reply"])
        if not self.columns.text:
            layout.text.append(answer)

    def is_judged(self, answer: str) -> bool:
        layout = self.layout
        texts = self.sample.get_texts(answer)
        if answer == "reply" or not texts or any(LEADING_LABEL.match(text) for text in texts[: len(texts) // 2 + 1]):
            return False
        if layout.label_fields:
            if layout.label == "decision_token" or (answer == "output" and layout.has_native_label):
                return False
            return not self.sample.repeats_label(answer, layout.label_fields[0])
        if self.labelled or answer == "output" or self.sample.holds_labels(answer):
            return False
        max_words = 5 if answer == "completion" else 1
        return not all(starts_with_label(text, max_words) for text in texts)

    def is_determined_by_label(self, key: str) -> bool:
        label_fields = self.layout.label_fields or filter(None, [self.layout.output])
        return any(self.sample.is_function_of(key, label) for label in label_fields)

    def exclude_label_descriptions(self) -> None:
        layout = self.layout
        if len(layout.text) > 1 and not self.columns.text:
            independent = [key for key in layout.text if key == "input" or not self.is_determined_by_label(key)]
            layout.text = independent or layout.text

    def check_unused_fields(self) -> None:
        layout = self.layout
        path_roots = {normalize_field_name(name).partition(".")[0] for name in self.columns.names}
        layout.unused = [key for key in self.list_unassigned(self.keys) if key not in (*path_roots, "_original")]
        has_labels = layout.label_fields or layout.conversation or self.has_label_in_output()
        if self.columns.text or (self.labelled and not has_labels):
            return
        dropped = [key for key in layout.unused if self.holds_input(key)]
        if dropped:
            raise InputError(
                f"the field {format_list(dropped)} holds input that would not be read. List every input column "
                f"with --text_column (now {format_list(layout.text or layout.input_fields)}), or remove the field."
            )

    def holds_input(self, key: str) -> bool:
        """Return whether an unused field has free text, or separates rows of equal text and different labels."""
        layout = self.layout
        if is_metadata_name(key) or key in (*LABEL, *SECONDARY_LABEL, "reply") or self.sample.is_constant(key):
            return False
        if self.sample.holds_sentences(key):
            return not self.is_determined_by_label(key)
        if not self.labelled or not layout.label or not self.sample.holds_labels(key):
            return False
        return self.sample.resolves_conflicts(key, layout.input_fields, layout.label)


def _prefer_content(keys: list[str]) -> list[str]:
    return [key for key in keys if not is_metadata_name(key)] or keys


def extract_paths(fields: dict[str, Any], paths: Sequence[str]) -> None:
    """Copy the value at each dotted path, such as `data.text` or `turns.-1.content`, to a field of that name.

    A path that `fields` lacks is looked up in `_original`, the record as it was before format conversion.
    """
    for path in paths:
        key = normalize_field_name(path)
        for root in (fields, fields.get("_original")):
            if key not in fields:
                value = _follow_path(root, path.split("."))
                if value is not None:
                    fields[key] = value


def _follow_path(value: Any, steps: list[str]) -> Any:
    for step in steps:
        if isinstance(value, dict):
            name = normalize_field_name(step)
            value = next((item for key, item in value.items() if normalize_field_name(str(key)) == name), None)
        elif isinstance(value, list) and step.removeprefix("-").isdecimal() and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value
