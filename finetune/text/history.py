"""Rewrites the items of a live conversation that `read_turns` rejects, so that one image does not disable the gate.

A message that `read_turns` accepts is never changed. Training data does not pass through here: there, such an item
is an error. The gate logs the rewritten messages, so its log trains on the text that it read.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from finetune.errors import InputError
from finetune.text.conversation import RESULT_TYPES, read_turns
from finetune.text.toolcalls import CALL_TYPES, dump_pydantic_model, read_calls

MAX_DESCRIPTION_CHARACTERS = 500
_MEDIA_TYPES = ("image", "audio", "video", "file", "document", "binary", "screenshot")
_OTHER_CALL_TYPES = ("tool_call", "invalid_tool_call", "server_tool_use", "server_tool_call", "mcp_tool_use")
_LANGCHAIN_MESSAGE_TYPES = ("human", "ai", "system", "tool")
_OMITTED_KEYS = ("id", "call_id", "tool_use_id", "signature", "encrypted_content", "encrypted_index", "base64")


def normalize_history(messages: Any) -> Any:
    """Return `messages` with each unreadable item replaced by a description.

    A value that is not a conversation, or a message with neither a role nor a type, is left for `read_turns` to reject.
    """
    if not isinstance(messages, list | tuple):
        return messages
    return [
        message if _is_readable(message) else _rewrite_message(message)
        for message in map(dump_pydantic_model, messages)
    ]


def _is_readable(message: Any) -> bool:
    try:
        read_turns([message], strict=False)
    except InputError:
        return False
    return True


def _rewrite_message(message: Any) -> Any:
    if not isinstance(message, Mapping):
        return message
    item_type = message.get("type")
    role = message.get("role") or (item_type if item_type in _LANGCHAIN_MESSAGE_TYPES else None)
    if not role:
        return {"role": "assistant", "content": list(_rewrite_parts([message]))} if item_type else message
    content = message.get("content") or message.get("parts") or message.get("refusal")
    calls = message.get("tool_calls") or message.get("function_call") or []
    calls = [dump_pydantic_model(call) for call in (calls if isinstance(calls, list | tuple) else [calls])]
    if not content and not calls and role == "user":
        return message  # left for `read_turns` to reject: a verdict needs the user's request
    call_ids = [call["id"] for call in calls if isinstance(call, Mapping) and call.get("id")]
    # LangChain lists a call both as a content block and under `tool_calls`.
    parts = [
        part
        for part in map(dump_pydantic_model, content if isinstance(content, list | tuple) else [content or ""])
        if not (isinstance(part, Mapping) and part.get("type") in _OTHER_CALL_TYPES and part.get("id") in call_ids)
    ]
    return {"role": role, "content": [*_rewrite_parts(parts), *map(_rewrite_call, calls)]}


def _rewrite_parts(parts: list[Any]) -> Iterator[Any]:
    for part in map(dump_pydantic_model, parts):
        if _is_readable({"role": "user", "content": [part]}):
            yield part
            continue
        fields = part if isinstance(part, Mapping) else {"type": type(part).__name__, "value": part}
        part_type = str(fields.get("type"))
        media_type = next((name for name in _MEDIA_TYPES if name in part_type.lower()), None)
        if part_type in (*CALL_TYPES, *_OTHER_CALL_TYPES):
            yield _rewrite_call(fields)
        elif part_type in RESULT_TYPES:
            content: Any = fields.get("content", fields.get("output"))
            yield {"type": "tool_result", "content": list(_rewrite_parts(content))}
        elif media_type and not part_type.endswith(("_call", "_result")):
            yield f"[{media_type}]"
        else:  # its origin is unknown, so it must not be attributed to the user
            yield {"type": "tool_result", "content": _describe_value(fields)}


def _rewrite_call(value: Any) -> dict[str, Any]:
    try:
        (call,) = read_calls([value], strict=False)
    except ValueError:
        function = value.get("function", value) if isinstance(value, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        return {"type": "tool_use", "name": str(name or "unknown"), "input": {"unparsed": _describe_value(value)}}
    return call.to_anthropic()


def _describe_value(value: Any) -> str:
    text = json.dumps(_remove_opaque_fields(value), ensure_ascii=False, sort_keys=True, default=str)
    omitted_count = len(text) - MAX_DESCRIPTION_CHARACTERS
    return text if omitted_count <= 0 else f"{text[:MAX_DESCRIPTION_CHARACTERS]} [{omitted_count} more characters]"


def _remove_opaque_fields(value: Any, depth: int = 8) -> Any:
    """Remove ids, signatures and encoded data, which mean nothing to the model."""
    if isinstance(value, Mapping | list) and depth == 0:
        return "[nested]"
    if isinstance(value, Mapping):
        return {str(k): _remove_opaque_fields(item, depth - 1) for k, item in value.items() if k not in _OMITTED_KEYS}
    if isinstance(value, list):
        return [_remove_opaque_fields(item, depth - 1) for item in value]
    is_encoded = isinstance(value, bytes) or (isinstance(value, str) and ";base64," in value[:100])
    return "[data]" if is_encoded else value
