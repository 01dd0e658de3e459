"""Reading a protocol from YAML or from `--decision_token`."""

import re
from collections.abc import Sequence
from pathlib import Path

from finetune.errors import InputError
from finetune.schema.labels import find_label, normalize_label
from finetune.schema.protocol import BOOLEAN_LABELS, DEFAULT_QUESTION, Protocol, Question, Rule
from finetune.utils.files import YamlNode, resolve_packaged_file
from finetune.utils.sanitize import normalize_text, sanitize_text


def load_protocol(name_or_path: str) -> Protocol:
    """Read a YAML file, or the packaged protocol of that name.

    Raises:
        InputError: With the file and line, if the protocol is malformed.
    """
    root = YamlNode.load(resolve_packaged_file("protocols", name_or_path))
    fields = root.read_fields(("name", "description", "instruction", "fallback", "decisions", "questions"))
    name = fields["name"].get_text() if "name" in fields else Path(root.path).stem
    instruction = _read_instruction(fields)
    if "questions" not in fields:
        return Protocol({DEFAULT_QUESTION: _read_question(root, fields)}, name, instruction)
    if misplaced := fields.keys() & {"decisions", "fallback"}:
        raise root.create_error(f"`{min(misplaced)}:` cannot stand beside `questions:`. Move it into a question.")
    questions: dict[str, Question] = {}
    for key, node in fields["questions"].list_pairs():
        question_name = key.get_text().strip()
        if question_name in questions:
            raise key.create_error(f"the question {question_name!r} is listed twice. Keep one.")
        question_fields = node.read_fields(("type", "description", "instruction", "fallback", "decisions"))
        questions[question_name] = _read_question(node, question_fields)
    try:
        return Protocol(questions, name, instruction)
    except InputError as error:
        raise fields["questions"].create_error(str(error)) from None


def load_declared_protocol(name_or_path: str | None, typed_labels: Sequence[str] | None) -> Protocol | None:
    """Return the protocol that `--protocol` or `--decision_token` declares, or None if neither was passed."""
    protocol = load_protocol(name_or_path) if name_or_path else None
    if not typed_labels:
        return protocol
    names = [name for typed in typed_labels for name in re.split(r",|(?<=\])\s+(?=\[)", typed) if name.strip()]
    globbed = [name for name in names if len(name) == 1 and Path(name).exists()]
    if globbed and any(name.startswith("[") for name in names):
        raise InputError(f"--decision_token: the shell replaced a label with the file name {globbed[0]}. Quote labels.")
    typed_protocol = Protocol.from_labels(names)
    if protocol and protocol.labels != typed_protocol.labels:
        raise InputError("--protocol and --decision_token name different labels. Pass one of the two.")
    return protocol or typed_protocol


def _read_instruction(fields: dict[str, YamlNode]) -> str:
    return sanitize_text(fields["instruction"].get_text()) if "instruction" in fields else ""


def _read_question(node: YamlNode, fields: dict[str, YamlNode]) -> Question:
    question_type = fields["type"].get_text().strip().lower() if "type" in fields else "choice"
    if "decisions" not in fields and question_type != "boolean":
        raise node.create_error("there is no `decisions:` key. List the labels under it.")
    decisions = _read_decisions(fields["decisions"]) if "decisions" in fields else {}
    if question_type == "boolean":
        decisions = dict.fromkeys(BOOLEAN_LABELS, Rule()) | decisions
    fallback = _read_label(fields["fallback"], list(decisions)) if "fallback" in fields else None
    instruction = _read_instruction(fields)
    try:
        return Question(decisions, question_type, instruction, fallback)
    except InputError as error:
        raise fields.get("decisions", node).create_error(str(error)) from None


def _read_decisions(node: YamlNode) -> dict[str, Rule]:
    decisions: dict[str, Rule] = {}
    for item in node.list_items():
        entries: Sequence[tuple[YamlNode, YamlNode | None]] = item.list_pairs() if item.is_mapping else [(item, None)]
        for key, value in entries:
            label = _read_label(key)
            if label in decisions:
                raise key.create_error(f"{label} is listed twice. Keep one.")
            decisions[label] = Rule() if value is None or value.is_null else _read_rule(value)
    return decisions


def _read_label(node: YamlNode, known_labels: Sequence[str] = ()) -> str:
    name = node.get_text()
    try:
        return find_label(name, known_labels) if known_labels else normalize_label(name)
    except InputError as error:
        raise node.create_error(str(error)) from None


def _read_rule(node: YamlNode) -> Rule:
    if not node.is_mapping:
        return Rule(node.get_text())
    fields = node.read_fields(("description", "min_precision", "max_miss_rate", "reply"))
    description = fields.pop("description").get_text() if "description" in fields else ""
    reply = normalize_text(fields.pop("reply").get_text()) if "reply" in fields else None
    rates = {name: _read_fraction(name, value) for name, value in fields.items()}
    return Rule(description, rates.get("min_precision"), rates.get("max_miss_rate"), reply)


def _read_fraction(name: str, node: YamlNode) -> float:
    text = node.get_text().strip()
    try:
        fraction = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        fraction = 0.0
    if not 0 < fraction < 1:
        raise node.create_error(f"{name} must be a fraction above 0 and below 1, such as 0.95 or 0.05, got {text!r}.")
    return fraction
