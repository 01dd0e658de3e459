"""Conversion of records to rows, by the layout of their fields."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from finetune.data.answers import LEADING_LABEL, starts_with_label, strip_reasoning
from finetune.data.columns import Columns, Layout, build_layout
from finetune.data.field_names import ANSWER, LABEL, ROW_FLAGS, normalize_field_name
from finetune.data.readers import Record
from finetune.data.sample import Sample
from finetune.data.targets import RawTargets, parse_boolean, parse_cell
from finetune.errors import InputError
from finetune.schema.row import Row
from finetune.text.conversation import Turn, format_transcript, read_turns
from finetune.text.toolcalls import read_tools
from finetune.text.traces import CALL_KEYS, VERDICT_LABELS, is_trace, read_trace, render_trace
from finetune.utils.sanitize import convert_to_text, sanitize_text

logger = logging.getLogger(__name__)

_PROMPT_SUFFIX = re.compile(r"(\s->|\n###)\Z")  # added by prompt/completion files, and absent from live requests
_NATIVE_FIELDS = {"instruction", "input", "output", "decision_token", "label", "labels", *ROW_FLAGS}
_TRACE_FIELDS = frozenset((*CALL_KEYS, "tools"))
_ROW_FLAGS = frozenset(ROW_FLAGS)


def build_row(location: str, instruction: str, text: str, label: str = "", reply: str = "", group: str = "") -> Row:
    """Return a row with sanitized `instruction` and `text`. If both are empty, its `error` is set."""
    instruction = sanitize_text(instruction)
    text = sanitize_text(text)
    if not text:  # a prompt given wholly as the instruction must render as the same words in `input` do
        text = instruction
        instruction = ""
    error = "" if text else "there is no text to decide on. Fill in the text, or remove the row."
    return Row(location, instruction, text, label, reply, group, error)


class RowConverter:
    """Converts the records of one source, with one layout for each set of field names."""

    def __init__(
        self,
        sampled_records: Sequence[Record],
        columns: Columns,
        labelled: bool,
        question_names: Sequence[str] = (),
        quiet: bool = True,
    ) -> None:
        self.sample = Sample([record.fields for record in sampled_records])
        self.columns = columns
        self.labelled = labelled
        self.question_names = question_names
        self.quiet = quiet
        key_counts = Counter(tuple(record.fields) for record in sampled_records)
        self.modal_keys = max(key_counts, key=key_counts.__getitem__, default=())
        self.modal_key_set = set(self.modal_keys)
        self.layouts: dict[tuple[str, ...], Layout | str] = {}

    def convert_record(self, record: Record) -> tuple[Row, RawTargets]:
        if record.error:
            return Row(record.location, error=record.error), {}
        fields = record.fields
        try:
            if not _TRACE_FIELDS.isdisjoint(fields) and not self.columns.text and is_trace(fields):
                row, targets = self.convert_trace(record)
            else:
                row, targets = self.apply_layout(record, self.get_layout(fields))
            if self.labelled and not _ROW_FLAGS.isdisjoint(fields):
                row = _apply_row_flags(row, fields)
        except InputError as error:
            return Row(record.location, error=str(error)), {}
        return row, targets

    def get_layout(self, fields: dict[str, Any]) -> Layout:
        # A record that lacks one of the source's usual fields has it empty, and is not read from another field.
        keys = self.modal_keys if fields.keys() <= self.modal_key_set else tuple(fields)
        if keys not in self.layouts:
            if len(self.layouts) >= 1024:
                self.layouts.clear()
            self.sample.add_missing_fields(fields)
            try:
                self.layouts[keys] = build_layout(keys, self.sample, self.columns, self.labelled, self.question_names)
            except InputError as error:
                self.layouts[keys] = str(error)
        layout = self.layouts[keys]
        if isinstance(layout, str):
            raise InputError(layout)
        if not self.quiet and not _NATIVE_FIELDS.issuperset(keys):
            self.quiet = True
            logger.info(layout.format_summary())
        return layout

    def apply_layout(self, record: Record, layout: Layout) -> tuple[Row, RawTargets]:
        fields = record.fields
        instruction = _join_fields(fields, layout.instruction)
        text = _join_fields(fields, layout.text)
        if layout.text == ["prompt"]:
            text = _PROMPT_SUFFIX.sub("", text)
        output = convert_to_text(fields.get(layout.output)) if layout.output else ""
        if layout.conversation:
            system_prompt, transcript, answer = self.read_conversation(fields, layout)
            instruction = _join_lines(instruction, system_prompt)
            text = _join_lines(transcript, text)
            output = answer if layout.output == layout.conversation else output or answer
        elif layout.history and fields.get(layout.history):
            if not text:  # Alpaca puts the last user turn in `instruction` when `input` is empty
                text = convert_to_text(fields.get("instruction"))
                instruction = _join_fields(fields, [key for key in layout.instruction if key != "instruction"])
            text = _format_turns([*_read_history(fields[layout.history]), Turn("user", text)])
        label, targets = _read_targets(fields, layout) if self.labelled else ("", {})
        group = _read_group(fields, layout.group)
        return build_row(record.location, instruction, text, label, strip_reasoning(output), group), targets

    def read_conversation(self, fields: dict[str, Any], layout: Layout) -> tuple[str, str, str]:
        """Return the system prompt with any tools, the input turns, and the assistant's answer if it is a target."""
        turns = read_turns(fields.get(str(layout.conversation)))
        system_prompt = "\n".join(turn.text for turn in turns if turn.role == "system")
        if layout.tools and fields.get(layout.tools):
            tools = read_tools(parse_cell(fields[layout.tools]))
            system_prompt = _join_lines(system_prompt, render_trace(tools, [], [])["instruction"])
        turns = [turn for turn in turns if turn.role != "system"]
        end = len(turns)
        while end and turns[end - 1].role == "call":
            end -= 1
        tool_names = dict.fromkeys(turn.text.partition(" {")[0] for turn in turns[end:])
        answer = "".join(f"[{name}]" for name in tool_names)
        if end and turns[end - 1].role == "assistant":
            end -= 1
            answer = answer or turns[end].text
        is_judged_call = tool_names and (layout.label_fields or layout.output)
        if not answer or is_judged_call or not self.is_target(answer, fields, layout):
            return system_prompt, _format_turns(turns), ""
        return system_prompt, _format_turns(turns[:end]), answer

    def is_target(self, answer: str, fields: dict[str, Any], layout: Layout) -> bool:
        """Return whether a final assistant turn is a label or reply, as opposed to an answer that is judged."""
        if layout.output == layout.conversation or layout.label == "decision_token":
            return True
        if not layout.label_fields:
            return self.labelled or starts_with_label(answer)
        answer = strip_reasoning(answer)
        label = convert_to_text(fields.get(layout.label_fields[0]))
        return answer.partition("\n")[0].lower() == label.lower() or LEADING_LABEL.match(answer) is not None

    def convert_trace(self, record: Record) -> tuple[Row, RawTargets]:
        fields = record.fields
        columns = self.columns
        label_keys = {name: normalize_field_name(name) for name in columns.label_names}
        if len(label_keys) > 1:
            layout = Layout(questions=label_keys)
        else:
            candidates = list(label_keys.values()) or [*LABEL, "verdict"]
            key = next((key for key in candidates if convert_to_text(fields.get(key))), None)
            layout = Layout(label=key, has_named_targets=key == "labels" and isinstance(fields[key], dict))
        label, targets = _read_targets(fields, layout)
        output_keys = [normalize_field_name(columns.reply)] if columns.reply else ANSWER
        output = next((convert_to_text(fields[key]) for key in output_keys if key in fields), "")
        group = _read_group(fields, normalize_field_name(columns.group or ""))
        trace = read_trace(fields)
        label = VERDICT_LABELS.get(label.lower(), label)
        return build_row(record.location, trace["instruction"], trace["input"], label, output, group), targets


def _read_targets(fields: dict[str, Any], layout: Layout) -> tuple[str, RawTargets]:
    """Return a scalar label as text, or else the structured targets."""
    if layout.questions:
        return "", {name: parse_cell(fields.get(key)) for name, key in layout.questions.items()}
    value = parse_cell(fields.get(layout.label)) if layout.label else None
    if not isinstance(value, (list, dict)):
        return convert_to_text(value), {}
    if layout.has_named_targets and isinstance(value, dict):
        return "", {convert_to_text(name): parse_cell(target) for name, target in value.items()}
    if isinstance(value, list) and len(value) == 1 and not isinstance(value[0], list | dict):
        return convert_to_text(value[0]), {}
    return "", {None: value}


def _read_group(fields: dict[str, Any], key: str | None) -> str:
    if not key:
        return ""
    group = convert_to_text(fields.get(key))
    if not group:
        raise InputError(f"the group column {key} is empty. Fill it in.")
    return group


def _read_history(history: Any) -> list[Turn]:
    """Read earlier turns from `[user, assistant]` pairs, or from messages."""
    history = parse_cell(history)
    if not isinstance(history, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        return read_turns(history)
    roles = ("user", "assistant")
    return [Turn(role, convert_to_text(text)) for pair in history for role, text in zip(roles, pair, strict=True)]


def _apply_row_flags(row: Row, fields: dict[str, Any]) -> Row:
    out_of_scope = parse_boolean("out_of_scope", fields.get("out_of_scope"), default=False)
    is_random_sample = parse_boolean("random_sample", fields.get("random_sample"), default=True)
    is_generated = convert_to_text(fields.get("label_source")).lower() == "generated"
    return replace(row, out_of_scope=out_of_scope, can_certify=is_random_sample and not is_generated)


def _format_turns(turns: list[Turn]) -> str:
    return turns[0].text if len(turns) == 1 else format_transcript(turns)


def _join_fields(fields: dict[str, Any], keys: Sequence[str]) -> str:
    if not keys:
        return ""
    if len(keys) == 1:
        return convert_to_text(fields.get(keys[0]))
    return _join_lines(*[convert_to_text(fields.get(key)) for key in keys])


def _join_lines(*parts: str) -> str:
    return "\n".join(filter(None, parts))
