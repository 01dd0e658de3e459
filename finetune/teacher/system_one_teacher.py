"""A teacher behind the System One API, which returns a probability for every label."""

import json
from contextlib import suppress
from typing import Any

from finetune.agents.api_client import ApiClient, parse_api_url
from finetune.errors import InputError, format_excerpt
from finetune.schema.protocol import Protocol, Question
from finetune.schema.row import Row, Target
from finetune.teacher.base import Targets, Teacher, strip_brackets
from finetune.text.traces import is_call_prompt
from finetune.utils.json_parsing import parse_json

_DEFAULT_MODEL = "jev-latest"  # the API requires a model, and this is the default of its clients
_SUM_TOLERANCE_PER_LABEL = 0.005


class SystemOneTeacher(Teacher):
    """The API has no multi-label type, so each label of such a question is asked as a `noul`."""

    def __init__(self, protocol: Protocol, client: ApiClient, model: str = "") -> None:
        super().__init__(protocol, client)
        self._model = model or _DEFAULT_MODEL

    def label_row(self, row: Row) -> Targets:
        body = self._build_request(row)
        response = self.client.post_json("/v1/systemone", body)
        try:
            answers = response["answers"]
            return {name: _parse_target(answers, name, question) for name, question in self.protocol.questions.items()}
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            excerpt = format_excerpt(json.dumps(response), 100)
            raise InputError(f"the teacher answered {excerpt}, which is not a valid answer ({error!r}).") from None

    def _build_request(self, row: Row) -> dict[str, Any]:
        protocol = self.protocol
        state: Any = row.input
        if row.input.startswith(("{", "[")):
            with suppress(InputError):
                state = parse_json(row.input)
        instruction = row.instruction or protocol.instruction
        # A lone question with no wording of its own is worded by the instruction. Otherwise that is context.
        is_wording = len(protocol.questions) == 1 and not protocol.first_question.instruction
        if is_call_prompt(row.instruction, row.input) or (not is_wording and instruction != protocol.instruction):
            state = {"instruction": row.instruction, "input": state}
            instruction = protocol.instruction
        questions: dict[str, Any] = {}
        for name, question in protocol.questions.items():
            questions |= _build_questions(name, question, instruction if is_wording else question.instruction or name)
        return {"model": self._model, "state": state, "questions": questions}


def parse_system_one_url(url: str) -> str:
    """Return the base URL, from one with or without `/v1` or `/v1/systemone`."""
    parsed_url = parse_api_url(url)
    return str(parsed_url.copy_with(path=parsed_url.path.removesuffix("/systemone").removesuffix("/v1")))


def _get_label_key(name: str, label: str) -> str:
    return f"{name}.{strip_brackets(label)}"


def _build_questions(name: str, question: Question, wording: str) -> dict[str, Any]:
    descriptions = {label: rule.description or None for label, rule in question.decisions.items()}
    if question.is_multilabel:
        return {
            _get_label_key(name, label): {
                "type": "noul",
                "instructions": {
                    "question": wording or name,
                    "option": strip_brackets(label) + (f": {description}" if description else ""),
                },
            }
            for label, description in descriptions.items()
        }
    criteria: Any
    if question.type == "boolean":
        criteria = {"true": descriptions["[TRUE]"], "false": descriptions["[FALSE]"]}
    elif question.type == "score":
        criteria = [
            {"label": strip_brackets(label), "description": description} if description else strip_brackets(label)
            for label, description in descriptions.items()
        ]
    else:
        criteria = {strip_brackets(label): description for label, description in descriptions.items()}
    api_type = "noul" if question.type == "boolean" else question.type
    return {name: {"type": api_type, "instructions": wording or None, "criteria": criteria}}


def _parse_target(answers: dict[str, Any], name: str, question: Question) -> Target:
    if question.is_multilabel:
        return {label: _read_noul(answers[_get_label_key(name, label)]) for label in question.labels}
    if question.type == "boolean":
        probability = _read_noul(answers[name])
        return {"[TRUE]": probability, "[FALSE]": 1 - probability}
    labels_by_key = {
        str(index) if question.type == "score" else strip_brackets(label): label
        for index, label in enumerate(question.labels)
    }
    probabilities = _reject_abstention(answers[name])["probabilities"]
    target = {labels_by_key[key]: _parse_probability(value) for key, value in probabilities.items()}
    total = sum(target.values())
    if abs(total - 1) > min(0.5, _SUM_TOLERANCE_PER_LABEL * len(question.labels) + 1e-9):
        raise ValueError(f"the probabilities sum to {total:.3f}")
    return {label: probability / total for label, probability in target.items()}


def _read_noul(answer: dict[str, Any]) -> float:
    return _parse_probability(_reject_abstention(answer)["noul"])


def _reject_abstention(answer: dict[str, Any]) -> dict[str, Any]:
    """`finetune serve` can be the teacher, and its abstention is not a label."""
    if answer.get("x_abstained"):
        raise ValueError("the teacher abstained")
    return answer


def _parse_probability(value: Any) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{value} is not a probability")
    return float(value)
