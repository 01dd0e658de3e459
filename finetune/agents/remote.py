"""`RemoteDecider`: the methods of `Decider` over HTTP. Each has an asynchronous form with the prefix `a`."""

import asyncio
import json
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from contextlib import aclosing, contextmanager
from functools import cached_property, partial
from typing import Any, Self

import httpx

from finetune.agents.deadline import Deadline, check_timeout
from finetune.data.batching import batch_rows
from finetune.data.rows import Request, parse_requests
from finetune.errors import InputError
from finetune.schema.decision import MAX_NEW_TOKENS, Decision
from finetune.schema.row import Row
from finetune.utils.urls import API_KEY_VARIABLE, DEFAULT_URL, is_loopback, parse_server_url

# Small enough that each batch is answered within the timeout.
_MAX_BATCH_ROWS = 256
_MAX_BATCH_CHARACTERS = 200_000
_REPLY_BATCH_DIVISOR = 16

_DONE_EVENT = "data: [DONE]"
_INCOMPLETE_STREAM_MESSAGE = "the server closed the stream before the end of the reply."


class RemoteError(ConnectionError):
    """The server is unreachable, timed out, is overloaded or rejected the API key."""


class RemoteDecider:
    """A client of `finetune serve`. It is picklable, and safe to use after a fork."""

    def __init__(
        self, url: str = DEFAULT_URL, *, model: str | None = None, api_key: str | None = None, timeout: float = 30.0
    ) -> None:
        """Create a client. No connection is opened until the first request.

        Args:
            url: The server's URL, with or without `/v1`.
            model: The name of a served checkpoint. By default, the first.
            api_key: By default, the value of `DECISION_TOKENS_API_KEY`.
            timeout: Seconds for a request, or for each reply that it generates.

        Raises:
            InputError: If `url` is not an HTTP URL, or `timeout` is not positive.
        """
        check_timeout(timeout)
        self.url = parse_server_url(url)
        self.model = model
        self._api_key = api_key
        self._settings = build_client_settings(self.url, api_key or os.environ.get(API_KEY_VARIABLE), timeout)
        self._clients = {os.getpid(): httpx.Client(**self._settings)}
        self._async_clients: dict[asyncio.AbstractEventLoop, httpx.AsyncClient] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the constructor's arguments. Connections, and a key from the environment, are left out."""
        constructor = partial(type(self), model=self.model, api_key=self._api_key, timeout=self._settings["timeout"])
        return constructor, (self.url,)

    @cached_property
    def labels(self) -> list[str]:
        """The checkpoint's labels, fetched on first use."""
        models = self._fetch_json("GET", "/v1/models", {"timeout": self._settings["timeout"]})["models"]
        for entry in models:
            if "x_labels" in entry and self.model in (None, entry["name"]):
                return list(entry["x_labels"])
        raise InputError(f"{self.url} has no checkpoint named {self.model}. See /v1/models.")

    def decide(
        self,
        text: Request,
        instruction: str | None = None,
        *,
        reply: bool = False,
        max_new_tokens: int = MAX_NEW_TOKENS,
    ) -> Decision:
        """Classify one request.

        Args:
            text: A string, a mapping with the fields of a data row, or a list of chat messages.
            instruction: Used when `text` has no instruction.
            reply: Also generate a reply.
            max_new_tokens: Maximum reply length in tokens.

        Returns:
            The decision, with an answer for each of the checkpoint's questions.

        Raises:
            InputError: If the input is invalid.
            RemoteError: If the server is unreachable, times out or returns an error.
        """
        return self.decide_batch([text], instruction, reply=reply, max_new_tokens=max_new_tokens)[0]

    async def adecide(
        self,
        text: Request,
        instruction: str | None = None,
        *,
        reply: bool = False,
        max_new_tokens: int = MAX_NEW_TOKENS,
    ) -> Decision:
        return (await self.adecide_batch([text], instruction, reply=reply, max_new_tokens=max_new_tokens))[0]

    def decide_batch(
        self,
        requests: Iterable[Request | Row],
        instruction: str | None = None,
        *,
        reply: bool = False,
        max_new_tokens: int = MAX_NEW_TOKENS,
    ) -> list[Decision]:
        """Return a decision for each of `requests`, in order. The other arguments and the errors are as in `decide`."""
        bodies = _build_batch_bodies(requests, instruction, reply, max_new_tokens)
        return _parse_decisions([self._post_json("/v1/decide", body) for body in bodies])

    async def adecide_batch(
        self,
        requests: Iterable[Request | Row],
        instruction: str | None = None,
        *,
        reply: bool = False,
        max_new_tokens: int = MAX_NEW_TOKENS,
    ) -> list[Decision]:
        bodies = _build_batch_bodies(requests, instruction, reply, max_new_tokens)
        return _parse_decisions([await self._apost_json("/v1/decide", body) for body in bodies])

    def decide_stream(
        self, text: Request, instruction: str | None = None, *, max_new_tokens: int = MAX_NEW_TOKENS
    ) -> tuple[Decision, Iterator[str]]:
        """Classify `text` and stream its reply. The arguments and the errors are as in `decide`.

        Returns:
            The decision, and an iterator of text deltas. The timeout applies to each delta. Dropping the iterator
            closes the connection, which stops generation.
        """
        request = self._build_request(_build_single_body(text, instruction, max_new_tokens) | {"stream": True})
        deadline = Deadline(request["timeout"])

        def read_events() -> Iterator[Any]:
            with self._open_response("POST", "/v1/decide", request, deadline) as response:
                if not response.is_success:
                    response.read()
                for line in raise_for_status(response).iter_lines():
                    if line == _DONE_EVENT:
                        return
                    yield from _parse_event(line)
            raise RemoteError(_INCOMPLETE_STREAM_MESSAGE)

        def apply_timeout(items: Iterator[Any]) -> Iterator[Any]:
            with translate_http_errors(self.url):
                while (item := deadline.run_function(lambda: next(items, None))) is not None:
                    yield item
                    deadline.restart()

        stream = apply_timeout(read_events())
        return next(stream), stream

    async def adecide_stream(
        self, text: Request, instruction: str | None = None, *, max_new_tokens: int = MAX_NEW_TOKENS
    ) -> tuple[Decision, AsyncIterator[str]]:
        request = self._build_request(_build_single_body(text, instruction, max_new_tokens) | {"stream": True})

        async def read_events() -> AsyncGenerator[Any]:
            async with self._get_async_client().stream("POST", "/v1/decide", **request) as response:
                if not response.is_success:
                    await response.aread()
                async for line in raise_for_status(response).aiter_lines():
                    if line == _DONE_EVENT:
                        return
                    for item in _parse_event(line):
                        yield item
            raise RemoteError(_INCOMPLETE_STREAM_MESSAGE)

        async def apply_timeout() -> AsyncIterator[Any]:
            with translate_http_errors(self.url):
                async with aclosing(read_events()) as items:
                    while (item := await asyncio.wait_for(anext(items, None), request["timeout"])) is not None:
                        yield item

        stream = apply_timeout()
        return await anext(stream), stream

    def reply(
        self, text: Request, label: str, instruction: str | None = None, *, max_new_tokens: int = MAX_NEW_TOKENS
    ) -> str:
        """Return the reply to `text` under `label`. The other arguments and the errors are as in `decide`."""
        return str(
            self._post_json("/v1/reply", _build_single_body(text, instruction, max_new_tokens) | {"label": label})[
                "reply"
            ]
        )

    async def areply(
        self, text: Request, label: str, instruction: str | None = None, *, max_new_tokens: int = MAX_NEW_TOKENS
    ) -> str:
        body = _build_single_body(text, instruction, max_new_tokens) | {"label": label}
        return str((await self._apost_json("/v1/reply", body))["reply"])

    def clear_cache(self) -> None:
        """Empty the server's prefix cache."""
        self._post_json("/clear_cache", {})

    async def aclear_cache(self) -> None:
        await self._apost_json("/clear_cache", {})

    def close(self) -> None:
        """Close this process's synchronous connections."""
        self._get_client().close()

    async def aclose(self) -> None:
        await self._get_async_client().aclose()
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _build_request(self, body: dict[str, Any]) -> dict[str, Any]:
        """Return httpx's arguments, with the timeout multiplied by the number of replies."""
        reply_count = len(body["rows"]) if body.get("reply") else 1
        return {"json": body | {"model": self.model}, "timeout": reply_count * self._settings["timeout"]}

    def _post_json(self, path: str, body: dict[str, Any]) -> Any:
        return self._fetch_json("POST", path, self._build_request(body))

    async def _apost_json(self, path: str, body: dict[str, Any]) -> Any:
        request = self._build_request(body)
        with translate_http_errors(self.url):
            async with asyncio.timeout(request["timeout"]):
                return raise_for_status(await self._get_async_client().post(path, **request)).json()

    def _fetch_json(self, method: str, path: str, request: dict[str, Any]) -> Any:
        """httpx's timeout is for each read, so a server that sends slowly would never exceed it."""
        deadline = Deadline(request["timeout"])

        def read_response() -> httpx.Response:
            with self._open_response(method, path, request, deadline) as response:
                response.read()
                return response

        with translate_http_errors(self.url):
            return raise_for_status(deadline.run_function(read_response)).json()

    @contextmanager
    def _open_response(
        self, method: str, path: str, request: dict[str, Any], deadline: Deadline
    ) -> Iterator[httpx.Response]:
        with self._get_client().stream(method, path, **request) as response:
            assert isinstance(response.stream, httpx.SyncByteStream)
            response.stream = _DeadlineStream(response.stream, deadline)
            yield response

    def _get_client(self) -> httpx.Client:
        """Return this process's client. A connection shared across a fork could deliver another process's response."""
        if (process_id := os.getpid()) not in self._clients:
            self._clients[process_id] = httpx.Client(**self._settings)
        return self._clients[process_id]

    def _get_async_client(self) -> httpx.AsyncClient:
        """Return the running event loop's client. Connections are bound to the loop that opened them."""
        if (loop := asyncio.get_running_loop()) not in self._async_clients:
            open_clients = {
                client_loop: client
                for client_loop, client in self._async_clients.items()
                if not client_loop.is_closed()
            }
            self._async_clients = open_clients | {loop: httpx.AsyncClient(**self._settings)}
        return self._async_clients[loop]


class _DeadlineStream(httpx.SyncByteStream):
    """Stops reading a body after the deadline, which releases the connection and the thread."""

    def __init__(self, stream: httpx.SyncByteStream, deadline: Deadline) -> None:
        self._stream = stream
        self._deadline = deadline

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._stream:
            self._deadline.get_remaining_seconds()
            yield chunk

    def close(self) -> None:
        self._stream.close()


def build_client_settings(url: str, api_key: str | None, timeout: float) -> dict[str, Any]:
    """Return httpx's client arguments. Proxy variables are ignored for loopback URLs, so prompts stay on the host."""
    headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
    return {"base_url": url, "headers": headers, "timeout": timeout, "trust_env": not is_loopback(url)}


@contextmanager
def translate_http_errors(url: str) -> Iterator[None]:
    """Convert transport, decoding and timeout errors to `RemoteError`."""
    try:
        yield
    except (httpx.HTTPError, json.JSONDecodeError, TimeoutError) as error:
        raise RemoteError(f"{url} did not respond ({type(error).__name__}: {error}). Is its server running?") from error


def raise_for_status(response: httpx.Response) -> httpx.Response:
    """Return a successful `response`. Raise `InputError` for HTTP 400, 413 or 422, and `RemoteError` otherwise."""
    if response.is_success:
        return response
    try:
        detail = response.json()["detail"]
        message = detail["message"] if isinstance(detail, dict) else "\n".join(item["msg"] for item in detail)
    except ValueError, KeyError, TypeError:
        message = response.text[:300]
    if response.status_code in (400, 413, 422):
        raise InputError(message)
    raise RemoteError(f"{response.url} returned HTTP {response.status_code}: {message}")


def _parse_event(line: str) -> Iterator[Decision | str]:
    if line.startswith("data: "):
        event = json.loads(line.removeprefix("data: "))
        if "error" in event:
            raise RemoteError(event["error"])
        yield Decision.from_dict(event["decision"]) if "decision" in event else event["text"]


def _build_single_body(text: Request, instruction: str | None, max_new_tokens: int) -> dict[str, Any]:
    (row,) = parse_requests([text], instruction, reads_objects=True)
    fields = _serialize_row(row)
    if row.is_bare_object:
        fields = {"instruction": instruction, "input": fields}
    return fields | {"max_new_tokens": max_new_tokens}


def _build_batch_bodies(
    requests: Iterable[Request | Row], instruction: str | None, reply: bool, max_new_tokens: int
) -> list[dict[str, Any]]:
    divisor = _REPLY_BATCH_DIVISOR if reply else 1
    rows = parse_requests(requests, instruction, reads_objects=True)
    options = {"instruction": instruction, "reply": reply, "max_new_tokens": max_new_tokens}
    return [
        {"rows": [_serialize_row(row) for row in batch], **options}
        for batch in batch_rows(rows, _MAX_BATCH_ROWS // divisor, _MAX_BATCH_CHARACTERS // divisor)
    ]


def _serialize_row(row: Row) -> dict[str, Any]:
    """A bare object is sent unchanged, since only the server knows whether its model was trained on objects."""
    return json.loads(row.input) if row.is_bare_object else {"instruction": row.instruction, "input": row.input}


def _parse_decisions(responses: list[Any]) -> list[Decision]:
    return [Decision.from_dict(fields) for response in responses for fields in response["decisions"]]
