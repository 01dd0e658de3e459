"""`ToolCall` and `Tool`, with conversions from and to the OpenAI, Anthropic and Hermes formats."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from finetune.errors import InputError, format_excerpt
from finetune.utils.json_parsing import DECODER, check_nesting, convert_json_error, parse_json

_OPEN_TAG, _CLOSE_TAG = "<tool_call>", "</tool_call>"
_WHITESPACE = re.compile(r"\s*")
_ARGUMENT_KEYS = ("arguments", "input", "args", "parameters")
# Keys that SDKs and providers add to a call. Any other key might hold arguments that an executor would use.
_METADATA_KEYS = {
    "name", "function", "type", "id", "call_id", "tool_call_id", "tool_use_id", "index", "status", "depends_on",
    "caller", "cache_control", "namespace", "server_name", "server_label", "toolset_name", "created_by", "extras",
    "extra_content", "provider_data", "provider_specific_fields", "parsed_arguments", "thought_signature", "metadata",
    "_meta",
}  # fmt: skip
_ARGUMENT_LIKE_KEY = re.compile(r"param|arg|input|payload", re.IGNORECASE)
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "inputschema")  # data readers lowercase keys
_MAX_PYTHON_CHARACTERS = 100_000
_CALL_TEMPLATE = '{"name": "...", "arguments": {...}}'
_TOOL_TEMPLATE = '{"name": "...", "parameters": {...}}'
CALL_TYPES = ("tool_use", "function_call")


@dataclass(frozen=True)
class ToolCall:
    """A call to a tool, independent of any provider format."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str | None = None
    depends_on: tuple[str | int, ...] = ()
    """The earlier calls whose results this one uses, by id or by position from 0."""
    unread_keys: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """Keys of the source object that may hold arguments. Only a non-strict read returns a call that has any."""

    def check_unread_keys(self) -> None:
        """Raise `InputError` if the source object had a key that may hold arguments and was not read."""
        if self.unread_keys:
            key = format_excerpt(self.unread_keys[0])
            name = format_excerpt(self.name)
            raise InputError(f"the call to {name} has the unknown key {key}. Write {_CALL_TEMPLATE}.")

    @classmethod
    def read(cls, value: Any, *, strict: bool = True) -> ToolCall:
        """Parse exactly one call. The arguments are those of `read_calls`.

        Raises:
            InputError: If `value` is malformed, or holds no call or several.
        """
        calls = read_calls(value, strict=strict)
        if len(calls) != 1:
            raise InputError(f"expected one tool call, and found {len(calls)}. Write {_CALL_TEMPLATE}.")
        return calls[0]

    def to_openai(self) -> dict[str, Any]:
        """Return the call as an item of OpenAI's `tool_calls`."""
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return self._get_id_field() | {"type": "function", "function": function}

    def to_anthropic(self) -> dict[str, Any]:
        """Return the call as an Anthropic `tool_use` block."""
        return self._get_id_field() | {"type": "tool_use", "name": self.name, "input": self.arguments}

    def to_hermes(self) -> str:
        """Return the call in Hermes tags, without its id. Tags inside arguments are escaped."""
        text = json.dumps({"name": self.name, "arguments": self.arguments}, ensure_ascii=False)
        return "\n".join([_OPEN_TAG, re.sub(r"<(?=/?tool_call>)", r"\\u003c", text), _CLOSE_TAG])

    def _get_id_field(self) -> dict[str, Any]:
        return {} if self.id is None else {"id": self.id}


@dataclass(frozen=True)
class Tool:
    """A tool's definition."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    """A JSON Schema."""

    def to_openai(self) -> dict[str, Any]:
        """Return the definition as an item of OpenAI's `tools`."""
        return {"type": "function", "function": self.to_dict()}

    def to_dict(self) -> dict[str, Any]:
        """Return the definition as JSON. It is part of a gate's prompt, so trained checkpoints depend on these keys."""
        return {"name": self.name, "description": self.description, "parameters": self.parameters}


def build_text_tool(name: str, description: str, *arguments: str) -> Tool:
    """Return a tool whose `arguments` are all required strings."""
    properties = {argument: {"type": "string"} for argument in arguments}
    return Tool(name, description, {"type": "object", "properties": properties, "required": list(arguments)})


def read_calls(value: Any, *, strict: bool = True) -> list[ToolCall]:
    """Parse tool calls.

    Args:
        value: A call in the OpenAI, Anthropic or Hermes format, a list of them, an assistant message, or text with
            `<tool_call>` tags.
        strict: Reject a call with an unknown key that may hold arguments, such as `params`.

    Returns:
        The calls in order. Empty for a text or message that has none.

    Raises:
        InputError: If a call is malformed.
    """
    calls = _read_items(value)
    if strict:
        for call in calls:
            call.check_unread_keys()
    return calls


def _read_items(value: Any) -> list[ToolCall]:
    if isinstance(value, str):
        return [part for part in split_hermes(value) if isinstance(part, ToolCall)]
    if isinstance(value, list | tuple):
        return [call for item in value for call in _read_item(item)]
    return _read_item(value)


def _read_item(value: Any) -> list[ToolCall]:
    value = dump_pydantic_model(value)
    if isinstance(value, ToolCall):
        return [value]
    if isinstance(value, str):
        return _read_items(value) or [_read_call(value)]
    if isinstance(value, Mapping) and ("role" in value or "tool_calls" in value):
        keys = ("content", "tool_calls", "function_call")
        return [call for key in keys for call in _read_items(value.get(key) or [])]
    if isinstance(value, Mapping) and "name" not in value and str(value.get("type")).endswith(("text", "thinking")):
        return _read_items(str(value.get("text", "")))
    return [_read_call(value)]


def dump_pydantic_model(value: Any) -> Any:
    """Convert an SDK's pydantic model to its JSON form. Return any other value unchanged."""
    return value.model_dump(exclude_none=True) if hasattr(value, "model_dump") else value


def _read_call(value: Any) -> ToolCall:
    definition = value.get("function", value) if isinstance(value, Mapping) else None
    if not isinstance(definition, Mapping) or not isinstance(definition.get("name"), str) or not definition["name"]:
        raise InputError(f"{format_excerpt(str(value))} is not a tool call. Write {_CALL_TEMPLATE}.")
    name = definition["name"]
    argument_values = [definition[key] for key in _ARGUMENT_KEYS if definition.get(key) is not None]
    try:
        if len(argument_values) > 1:
            raise InputError("they are given under two keys. Keep `arguments` alone.")
        arguments = argument_values[0] if argument_values else None
        if isinstance(arguments, str):
            arguments = parse_json(arguments) if arguments.strip() else None
        if not isinstance(arguments, dict | None):
            raise InputError(f"{format_excerpt(str(arguments))} is not an object. Give each argument by name.")
        check_nesting(arguments)
    except InputError as error:
        raise InputError(f"the arguments of {format_excerpt(name)}: {error}") from None
    dependencies = value.get("depends_on")
    if not isinstance(dependencies, list | tuple):
        dependencies = [] if dependencies is None else [dependencies]
    if not all(type(dependency) in (str, int) for dependency in dependencies):
        raise InputError(f"depends_on of {format_excerpt(name)} is not a list of ids or positions. Name earlier calls.")
    call_id = value.get("call_id", value.get("id"))
    unread_keys = _find_unread_keys(value, definition, has_arguments=bool(arguments))
    return ToolCall(name, arguments or {}, None if call_id is None else str(call_id), tuple(dependencies), unread_keys)


def _find_unread_keys(
    wrapper: Mapping[Any, Any], definition: Mapping[Any, Any], has_arguments: bool
) -> tuple[str, ...]:
    """If the call has no arguments, any unknown key with a value may hold them. Otherwise its name must suggest it."""
    fields = [(key, item) for key, item in definition.items() if key not in _ARGUMENT_KEYS]
    if wrapper is not definition:
        fields += wrapper.items()
    keys = [str(key) for key, item in fields if key not in _METADATA_KEYS and item not in (None, "", [], {})]
    return tuple(key for key in keys if not has_arguments or _ARGUMENT_LIKE_KEY.search(key))


def split_hermes(text: str) -> Iterator[str | ToolCall]:
    """Yield text and calls in order. A malformed tag raises `InputError`, because another parser might run it."""
    position = 0
    while (start := text.find(_OPEN_TAG, position)) >= 0:
        yield text[position:start]
        start = _skip_whitespace(text, start + len(_OPEN_TAG))
        value, end = _parse_tag_content(text, start)
        position = _skip_whitespace(text, end)
        # A stop sequence may have removed the last closing tag.
        if position < len(text) and not text.startswith(_CLOSE_TAG, position):
            excerpt = format_excerpt(text[position : position + 80])
            raise InputError(f"{excerpt} follows a call inside its tag. End it with {_CLOSE_TAG}.")
        yield _read_call(value)
        position += len(_CLOSE_TAG)
    yield text[position:]


def _skip_whitespace(text: str, position: int) -> int:
    return _WHITESPACE.match(text, position).end()  # type: ignore[union-attr]  # it always matches


def _parse_tag_content(text: str, start: int) -> tuple[Any, int]:
    close_index = text.find(_CLOSE_TAG, start)
    close_index = len(text) if close_index < 0 else close_index
    # The Hermes system prompt shows calls as Python literals.
    if text.startswith("{'", start) and close_index - start <= _MAX_PYTHON_CHARACTERS:
        try:
            return parse_json(json.dumps(ast.literal_eval(text[start:close_index]))), close_index
        except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
            excerpt = format_excerpt(text[start:close_index])
            raise InputError(f"{excerpt} is not a tool call. Write {_CALL_TEMPLATE}.") from None
    try:
        value, end = DECODER.raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        raise InputError(f"in {_OPEN_TAG}, {convert_json_error(error)} Write {_CALL_TEMPLATE}.") from None
    check_nesting(value)
    return value, end


def read_tools(values: Any) -> dict[str, Tool]:
    """Parse tool definitions.

    Args:
        values: A list in the OpenAI, Anthropic, Hermes or MCP format, or its JSON text.

    Returns:
        The tools by name.

    Raises:
        InputError: If a definition is malformed, or two different tools have the same name.
    """
    if isinstance(values, str):
        values = parse_json(values)
    if not isinstance(values, list | tuple):
        raise InputError(f"tools must be a list, got {type(values).__name__}. Write [{_TOOL_TEMPLATE}].")
    tools: dict[str, Tool] = {}
    for tool in map(_read_tool, values):
        if tools.setdefault(tool.name, tool) != tool:
            raise InputError(f"two tools are named {format_excerpt(tool.name)}. Rename one.")
    return tools


def _read_tool(value: Any) -> Tool:
    if isinstance(value := dump_pydantic_model(value), Tool):
        return value
    definition = value.get("function", value) if isinstance(value, Mapping) else None
    if not isinstance(definition, Mapping) or not isinstance(definition.get("name"), str):
        raise InputError(f"{format_excerpt(str(value))} is not a tool. Write {_TOOL_TEMPLATE}.")
    name = definition["name"]
    schemas = [definition[key] for key in _SCHEMA_KEYS if definition.get(key) is not None]
    if schemas and not isinstance(schemas[0], dict):
        raise InputError(f"the parameters of {format_excerpt(name)} are not a JSON Schema. Give an object.")
    check_nesting(schemas)
    return Tool(name, str(definition.get("description") or ""), *schemas[:1])
