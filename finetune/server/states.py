"""Converting the objects that clients send into the requests that training would have made of them."""

from collections.abc import Mapping
from typing import Any

from finetune.checkpoint.format import Checkpoint
from finetune.data.field_names import CONVERSATION, INSTRUCTION, TEXT, normalize_field_name
from finetune.data.rows import Request
from finetune.text.traces import is_trace
from finetune.utils.sanitize import convert_to_text

_ROW_KEYS = {"instruction", "input"}
_TEXT_FIELDS = frozenset((*TEXT, *CONVERSATION, *INSTRUCTION))


def convert_input(request: Request, checkpoint: Checkpoint) -> Request:
    """Return an input of `/v1/decide` as JSON text if it is an object state, and unchanged if it is a text or a row."""
    if isinstance(request, dict) and _is_object_state(request, checkpoint):
        return convert_to_text(request)
    return request


def convert_state(state: str | dict[str, Any] | list[Any], checkpoint: Checkpoint) -> Request:
    """Return a System One state as a row if it has a shape that agent frameworks send, and otherwise as text."""
    if isinstance(state, list) and state and all(isinstance(item, dict) and "role" in item for item in state):
        return {"messages": state}
    if isinstance(state, dict) and state and not _is_object_state(state, checkpoint):
        return _convert_agent_state(state) or convert_to_text(state)
    return convert_to_text(state)


def _is_object_state(fields: Mapping[str, Any], checkpoint: Checkpoint) -> bool:
    """An object with no text field is the input itself. Formats 1 to 3 read every object as a row."""
    if not checkpoint.prompt_format.sort_keys or not fields or is_trace(fields):
        return False
    return _TEXT_FIELDS.isdisjoint(map(normalize_field_name, fields))


def _convert_agent_state(state: dict[str, Any]) -> dict[str, Any] | None:
    keys = state.keys()
    if keys <= _ROW_KEYS or (keys == {"messages"} and isinstance(state["messages"], list)):
        return state
    if keys == {"role", "content"}:
        # A single turn renders without its role. As an assistant or system turn it would not be read as the input.
        return {"messages": [state | {"role": "user"}]}
    if keys <= {"messages", "tool_call", "tool_description"} and isinstance(state.get("tool_call"), dict):  # LangChain
        tool = {"name": state["tool_call"].get("name"), "description": state.get("tool_description")}
        return {"tools": [tool], "messages": state.get("messages"), "call": state["tool_call"]}
    if "text" in keys and keys <= {"history", "text", "done"}:
        return _convert_pydantic_ai_state(state)
    return None


def _convert_pydantic_ai_state(state: dict[str, Any]) -> dict[str, Any] | None:
    """`history` precedes the user's `text` and `done` follows it. Each of their entries is `{kind: content}`."""
    history = state.get("history", [])
    done = state.get("done", [])
    if not isinstance(history, list) or not isinstance(done, list):
        return None
    entries = [*history, {"user": state["text"]}, *done]
    if not all(isinstance(entry, dict) and len(entry) == 1 for entry in entries):
        return None
    return {"messages": [_convert_entry(kind, content) for entry in entries for kind, content in entry.items()]}


def _convert_entry(kind: str, content: Any) -> dict[str, Any]:
    if kind == "tool_call" and isinstance(content, dict):
        return {"role": "assistant", "tool_calls": [content]}
    if kind == "tool_return" and isinstance(content, dict):
        return {"role": "tool", "content": convert_to_text(content.get("content", content))}
    if kind == "thinking":
        return {"role": "assistant", "content": [{"type": "thinking"}]}
    return {"role": kind, "content": convert_to_text(content)}
