"""Parses OpenAI, Anthropic, ShareGPT and Hermes messages into turns, and formats them as model input."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from finetune.errors import InputError
from finetune.text.toolcalls import CALL_TYPES, ToolCall, dump_pydantic_model, read_calls, split_hermes
from finetune.utils.sanitize import convert_to_text

_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "ai": "assistant",
          "developer": "system", "function": "tool"}  # fmt: skip
RESULT_TYPES = ("tool_result", "function_call_output")
_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning")


@dataclass(frozen=True)
class Turn:
    role: str
    """`call` for a tool call, and `tool` for its result."""
    text: str


def read_turns(messages: Any, *, strict: bool = True) -> list[Turn]:
    """Parse a conversation.

    Args:
        messages: A list of messages, or a string that is the user's only message.
        strict: Reject a call that has arguments under an unknown key.

    Returns:
        The non-empty turns in order, without reasoning blocks.

    Raises:
        InputError: If a message is malformed or has a part that is not text.
    """
    if isinstance(messages, str):
        return [Turn("user", convert_to_text(messages))] if messages else []
    if not isinstance(messages, list | tuple) or not all(
        isinstance(dump_pydantic_model(item), Mapping) for item in messages
    ):
        raise InputError('the conversation is not a list of messages. Write [{"role": "user", "content": "..."}].')
    items: list[Turn | ToolCall] = []
    for message in map(dump_pydantic_model, messages):
        items += _read_message({str(key).strip().lower(): value for key, value in message.items()})
    for item in items:
        if strict and isinstance(item, ToolCall):
            item.check_unread_keys()
    turns = (build_call_turn(item) if isinstance(item, ToolCall) else item for item in items)
    return [turn for turn in turns if turn.text]


def build_call_turn(call: ToolCall) -> Turn:
    return Turn("call", f"{call.name} {json.dumps(call.arguments, ensure_ascii=False, sort_keys=True, default=str)}")


def format_transcript(turns: list[Turn]) -> str:
    """Return `Role: text` lines. Continuation lines are indented, so a tool result cannot forge a user turn."""
    return "\n".join(f"{turn.role.capitalize()}: " + "\n ".join(turn.text.splitlines()) for turn in turns)


def _read_message(message: dict[str, Any]) -> Iterator[Turn | ToolCall]:
    role = convert_to_text(message.get("role") or message.get("from")).lower()
    # Items of the Responses API have a type and no role.
    if not role and message.get("type") in (*CALL_TYPES, *_REASONING_TYPES, "function_call_output"):
        yield from _read_content("assistant", [message])
        return
    if not role or not message.keys() & {"content", "value", "tool_calls"}:
        raise InputError("a message lacks its role or content. Give it `role` and `content`, or `from` and `value`.")
    yield from _read_content(_ROLE_ALIASES.get(role, role), message.get("content") or message.get("value"))
    yield from read_calls(message.get("tool_calls") or [], strict=False)


def _read_content(role: str, content: Any) -> Iterator[Turn | ToolCall]:
    texts: list[str] = []
    calls: list[ToolCall] = []
    part: Any
    for part in content if isinstance(content, list) else [convert_to_text(content)]:
        part_type = part.get("type") if isinstance(part, Mapping) else None
        if part_type in CALL_TYPES:
            calls.append(ToolCall.read(part, strict=False))
        elif part_type in RESULT_TYPES:
            yield from _read_content("tool", part.get("content", part.get("output")))
        elif isinstance(text := part.get("text") if isinstance(part, Mapping) else part, str):
            texts.append(text)
        elif part_type not in _REASONING_TYPES:
            raise InputError("a message has a part that is not text. Remove it, or describe it in words.")
    try:
        parts = list(split_hermes("\n".join(texts))) if role == "assistant" else ["\n".join(texts)]
    except InputError:  # a malformed call stays in the history as text
        parts = ["\n".join(texts)]
    yield from (part if isinstance(part, ToolCall) else Turn(role, convert_to_text(part)) for part in parts)
    yield from calls
