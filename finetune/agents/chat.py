"""Chat models, as callables or OpenAI-compatible URLs, and the loop in which one calls tools."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from finetune.agents.api_client import (
    DEFAULT_MAX_RETRIES,
    MAX_RETRY_DELAY,
    ApiClient,
    RequestRejectedError,
    parse_api_url,
)
from finetune.agents.remote import RemoteError
from finetune.errors import InputError, format_excerpt
from finetune.text.toolcalls import Tool, ToolCall, dump_pydantic_model, read_calls, split_hermes

logger = logging.getLogger(__name__)

Message = dict[str, Any]
Model = Callable[[list[Message], list[dict[str, Any]]], Any]
"""From messages and tools in OpenAI's format to the assistant's next message: text, a message or tool calls."""

_HERMES_PROMPT = """You can call these tools:
<tools>
{}
</tools>
To call one, write <tool_call>{{"name": "TOOL", "arguments": {{"NAME": "VALUE"}}}}</tool_call> and wait."""

_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
_REASONING_PART_TYPES = ("thinking", "reasoning", "reasoning_text")
# A tag inside a code block, inline code or a JSON string is content, so those are matched first and kept.
_REASONING_PATTERN = re.compile(
    r"""(?P<literal>^(?P<fence>`{3,}+).*?^(?P=fence)|`[^`\n]++`|"(?:[^"\\\n]|\\[^\n])*+")
    |<(?P<tag>think|thinking|thought)>.*?(?:</(?P=tag)>|\Z)
    |(?P<closing_tag></think>)""",
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
# By parameter, the pattern that identifies it in a provider's error message.
_OPTIONAL_PARAMETERS = {
    "max_tokens": r"max_completion_tokens",
    "temperature": r"temperature",
    "top_p": r"top_p",
    "logprobs": r"log_?prob",
    "json_schema": r"response_format|schema",
    "response_format": r"response_format|json_object",
}


class IncompleteResponseError(InputError):
    """The model refused, or its response was truncated or filtered. The partial content must not be used."""


class ChatModel:
    """A client for an OpenAI-compatible chat completions API. Thread-safe."""

    def __init__(
        self,
        url: str,
        model: str = "",
        *,
        api_key: str | None = None,
        timeout: float = 300.0,
        max_retries: int = DEFAULT_MAX_RETRIES,
        max_retry_delay: float = MAX_RETRY_DELAY,
        tools_in_prompt: bool = False,
        **settings: Any,
    ) -> None:
        """
        Args:
            url: The API's base URL. `/v1` is appended only if it has no path.
            model: The model's name. If empty, the server selects one.
            api_key: By default, the value of `CHAT_API_KEY`.
            timeout: Seconds to wait for each response.
            max_retries: Retries after a rate limit or a server error. A timeout is retried once.
            max_retry_delay: The longest `Retry-After` to wait for, in seconds.
            tools_in_prompt: Describe the tools in the system prompt, for a chat template that ignores tools.
            settings: Parameters for every request, such as `temperature`. If the model rejects an optional one, the
                request is repeated without it.
        """
        base_url = parse_api_url(url)
        base_path = "/v1" if base_url.path == "/" else base_url.path.removesuffix("/chat/completions")
        self.client = ApiClient(str(base_url.copy_with(path=base_path)), api_key, timeout, max_retries, max_retry_delay)
        self.url = self.client.url
        self.model = model
        self._tools_in_prompt = tools_in_prompt
        self._settings = settings
        self._unsupported_parameters: frozenset[str] = frozenset()

    def __call__(self, messages: list[Message], tools: Sequence[dict[str, Any]] = ()) -> Message:
        """Return the assistant's next message. See `create_completion` for the errors."""
        if self._tools_in_prompt and tools:
            messages = _convert_to_hermes(messages, tools)
            tools = ()
        parameters = {"tools": tools} if tools else {}
        return dict(self.create_completion(messages, **parameters)["message"])

    def create_completion(self, messages: list[Message], **parameters: Any) -> dict[str, Any]:
        """Return the response's first choice, with any inline reasoning removed from its `message`.

        Raises:
            IncompleteResponseError: If the model refused, or did not finish.
            InputError: If the provider rejects the request.
            RemoteError: If the provider is unavailable after the retries.
        """
        body = ({"model": self.model} if self.model else {}) | {"messages": messages} | self._settings | parameters
        response = self._post_supported_parameters(body)
        try:
            choice = dict(response["choices"][0])
            message = dict(choice["message"])
        except LookupError, TypeError, ValueError:
            excerpt = format_excerpt(json.dumps(response), 200)
            raise RemoteError(f"{self.url} returned {excerpt}, not a chat completion. Check the URL.") from None
        _check_finished(message, choice.get("finish_reason"))
        return choice | {"message": _remove_reasoning(message)}

    def is_up(self) -> bool:
        """Return whether the server lists its models within two seconds."""
        return self.client.is_reachable("/models")

    def _post_supported_parameters(self, body: dict[str, Any]) -> Any:
        """Providers do not publish which parameters a model accepts, so this learns it from their errors."""
        unsupported = self._unsupported_parameters
        while True:
            request = _omit_parameters(body, unsupported)
            try:
                response = self.client.post_json("/chat/completions", request)
            except RequestRejectedError as error:
                rejected = _find_rejected_parameter(request, str(error))
                if rejected is None:
                    raise
                unsupported |= {rejected}
                continue
            # Stored only after a success, since the error may have had another cause.
            for name in sorted(unsupported - self._unsupported_parameters):
                logger.info("%s does not support %s, so requests no longer use it.", self.model or self.url, name)
            self._unsupported_parameters |= unsupported
            return response


def _omit_parameters(body: dict[str, Any], unsupported: frozenset[str]) -> dict[str, Any]:
    request = {name: value for name, value in body.items() if name not in unsupported}
    if "max_tokens" in unsupported and "max_tokens" in body:
        request["max_completion_tokens"] = body["max_tokens"]
    if "logprobs" in unsupported:
        request.pop("top_logprobs", None)
    if "json_schema" in unsupported and "response_format" in request:
        request["response_format"] = {"type": "json_object"}
    return request


def _find_rejected_parameter(request: dict[str, Any], error_message: str) -> str | None:
    sent = {*request, *request.get("response_format", ())}
    for name, pattern in _OPTIONAL_PARAMETERS.items():
        if name in sent and re.search(pattern, error_message, re.IGNORECASE):
            return name
    return None


def _check_finished(message: Message, finish_reason: Any) -> None:
    if refusal := message.get("refusal"):
        raise IncompleteResponseError(f"the model refused: {format_excerpt(str(refusal), 200)}")
    if finish_reason == "length":
        raise IncompleteResponseError("the response was truncated at the token limit (finish_reason: length).")
    if finish_reason in ("content_filter", "refusal"):
        raise IncompleteResponseError(f"the provider blocked the response (finish_reason: {finish_reason}).")
    if finish_reason in ("error", "abort", "insufficient_system_resource"):
        raise RemoteError(f"the provider aborted the response (finish_reason: {finish_reason}).")


def _remove_reasoning(response: Any) -> Any:
    """Return text, a message or a list of content parts without its inline reasoning."""
    response = dump_pydantic_model(response)
    if isinstance(response, str):
        return _remove_reasoning_tags(response)
    if isinstance(response, list | tuple):
        parts = map(_remove_reasoning, response)
        return [part for part in parts if not (isinstance(part, dict) and part.get("type") in _REASONING_PART_TYPES)]
    if isinstance(response, Mapping):
        keys = ("text",) if response.get("type") == "text" else ("content",) if "name" not in response else ()
        return dict(response) | {key: _remove_reasoning(response[key]) for key in keys if key in response}
    return response


def _remove_reasoning_tags(text: str) -> str:
    segments: list[str] = []
    offset = 0
    for match in _REASONING_PATTERN.finditer(text):
        if match["literal"]:
            continue
        if match["closing_tag"]:  # the chat template wrote the opening tag, so all the text so far is reasoning
            segments.clear()
        else:
            segments.append(text[offset : match.start()])
        offset = match.end()
    return "".join(segments) + text[offset:]


def _convert_to_hermes(messages: list[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    tool_list = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    system_prompts = [message["content"] for message in messages if message["role"] == "system"]
    converted = [{"role": "system", "content": "\n\n".join([*system_prompts, _HERMES_PROMPT.format(tool_list)])}]
    for message in messages:
        role = message["role"]
        text = message.get("content") or ""
        if role == "tool":
            role = "user"
            text = "<tool_response>\n" + text.replace("</tool_response>", r"<\/tool_response>") + "\n</tool_response>"
        if role != "system":
            calls = "".join(call.to_hermes() for call in read_calls(message.get("tool_calls") or []))
            converted.append({"role": role, "content": text + calls})
    return converted


def resolve_chat_model(model: Model | str, name: str = "", **options: Any) -> Model:
    """Return the chat model that a callable, a URL or `module:function` specifies.

    Raises:
        InputError: If the URL is malformed, or the function cannot be imported.
    """
    if not isinstance(model, str):
        return model
    if "://" in model:
        return ChatModel(model, name, **options)
    module, _, attribute = model.partition(":")
    try:
        function: Model = getattr(import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(f"{model} did not load ({error}). Pass an http:// URL, or module:function.") from None
    return function


def extract_text(response: Any) -> str:
    """Return the text of a model's response, without its reasoning."""
    response = _remove_reasoning(response)
    content = response.get("content") if isinstance(response, dict) else response
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content if isinstance(part, dict) and "text" in part)
    return content.strip() if isinstance(content, str) else ""


@dataclass(frozen=True)
class Step:
    """A tool call and its result, or else the model's text and any error that was reported to the model."""

    call: ToolCall | None
    text: str
    result: str = ""

    @property
    def is_answer(self) -> bool:
        return self.call is None and not self.result


def take_turn(
    model: Model, messages: list[Message], tools: Sequence[Tool], run_tool: Callable[[ToolCall], str]
) -> Iterator[Step]:
    """Call the model once and run its tool calls in order, appending the messages to `messages`.

    A malformed, truncated or refused response runs no tool. It yields one step whose `result` is the error.
    """
    try:
        response = _remove_reasoning(model(list(messages), [tool.to_openai() for tool in tools]))
    except IncompleteResponseError as error:
        yield _report_error(messages, "", f"Error: {error}")
        return
    text = extract_text(response)
    try:
        calls = read_calls(response or [])
        text = "".join(part for part in split_hermes(text) if isinstance(part, str)).strip()
    except InputError as error:
        yield _report_error(messages, text, f"Error: your tool call is malformed: {error}")
        return
    calls = [replace(call, id=call.id or f"call_{len(messages)}_{index}") for index, call in enumerate(calls)]
    messages.append(_build_assistant_message(response, text, calls))
    if not calls:
        yield Step(None, text)
    for call in calls:
        result = run_tool(call)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        yield Step(call, text, result)


def _report_error(messages: list[Message], text: str, error_message: str) -> Step:
    # Some providers reject an assistant message that is empty.
    messages += [{"role": "assistant", "content": text or "(no response)"}, {"role": "user", "content": error_message}]
    return Step(None, text, error_message)


def _build_assistant_message(response: Any, text: str, calls: list[ToolCall]) -> Message:
    """DeepSeek rejects a replayed tool call without its reasoning, and Gemini one without its `extra_content`."""
    fields = response if isinstance(response, dict) else {}
    message: Message = {"role": "assistant", "content": text}
    message |= {name: fields[name] for name in _REASONING_FIELDS if fields.get(name) is not None}
    provider_fields = {
        call.get("id"): {"extra_content": call["extra_content"]}
        for call in fields.get("tool_calls") or ()
        if isinstance(call, dict) and "extra_content" in call
    }
    if calls:
        message["tool_calls"] = [call.to_openai() | provider_fields.get(call.id, {}) for call in calls]
    return message
