"""The body of a System One request, and the wording of its questions."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from finetune.schema.protocol import MAX_QUESTIONS
from finetune.utils.sanitize import convert_to_text, sanitize_text

_GENERIC_WORDING = "Which of these applies?"  # Pydantic AI's default


class Choice(BaseModel):
    type: Literal["choice"]
    instructions: Any = None
    criteria: dict[str, Any] = Field(min_length=1)


class Score(BaseModel):
    type: Literal["score"]
    instructions: Any = None
    criteria: list[Any] = Field(min_length=1)


class Noul(BaseModel):
    """A yes/no question. With `instructions.option`, it asks whether one label of a multi-label question applies."""

    type: Literal["noul"]
    instructions: Any = None
    criteria: dict[Literal["true", "false"], Any] | None = None


RequestQuestion = Annotated[Choice | Score | Noul, Field(discriminator="type")]


class SystemOneRequest(BaseModel):
    model: str | None = None
    state: str | dict[str, Any] | list[Any]
    questions: dict[str, RequestQuestion] = Field(min_length=1, max_length=MAX_QUESTIONS)
    assets: None = Field(None, description="Images are not supported.")


class Wording(NamedTuple):
    """The parts of a question's `instructions`. An absent part is empty."""

    text: str = ""
    field_name: str = ""
    """What Pydantic AI sends for an output field that has no description."""
    option: str = ""
    """`LABEL` or `LABEL: description`, where Pydantic AI expands a list field into one noul for each option."""


def parse_wording(question: RequestQuestion) -> Wording:
    """Split `question.instructions`, which is a text or Pydantic AI's object of labelled parts."""
    parts = question.instructions
    is_noul = isinstance(question, Noul)
    if not isinstance(parts, dict) or parts.keys().isdisjoint(("question", "field", "option")):
        text = _read_text(parts)
        is_field_name = text.isascii() and text.isidentifier() and not is_noul
        return Wording(field_name=text) if is_field_name else Wording(text)
    if "question" in parts:
        return Wording(_read_text(parts["question"]), option=_read_text(parts.get("option")))
    field_name = _read_text(parts.get("field"))
    if "option" in parts or not is_noul:
        return Wording(field_name=field_name, option=_read_text(parts.get("option")))
    return Wording(_read_text(parts.get("goal", parts.get("instructions"))), field_name)


def _read_text(content: Any) -> str:
    text = sanitize_text(convert_to_text(content))
    return "" if text == _GENERIC_WORDING else text
