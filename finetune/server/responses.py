"""Limits on the size of responses, and large JSON responses that do not block the event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from finetune.schema.protocol import DEFAULT_QUESTION, Protocol
from finetune.server.errors import ApiError, encode_json

MAX_RESPONSE_BYTES = 64 * 2**20
MAX_RESERVED_BYTES = 2**30
CLIENT_BATCH_ROWS = 256  # `RemoteDecider` sends this many rows, whatever the number of labels
NUMBER_BYTES = 24  # a float in JSON, with its separator
_ANSWER_FIELD_BYTES = 200  # an answer's JSON without its probabilities
_CHUNK_BYTES = 4 * 2**20  # the serializer holds the GIL for a whole call, even on another thread
_INLINE_BYTES = 256 * 2**10  # takes about a millisecond to serialize


class ResponseBudget:
    """Bounds the estimated bytes of the large responses being built or sent. Only the event loop uses it."""

    def __init__(self) -> None:
        self._reserved_bytes = 0

    @contextmanager
    def reserve_bytes(self, byte_count: int) -> Iterator[None]:
        if byte_count <= _INLINE_BYTES:
            byte_count = 0
        elif self._reserved_bytes >= MAX_RESERVED_BYTES:
            raise ApiError(429, "Too many large responses are in progress. Retry in a second.")
        self._reserved_bytes += byte_count
        try:
            yield
        finally:
            self._reserved_bytes -= byte_count


def estimate_probabilities_bytes(names: Iterable[str]) -> int:
    """Return the size of a JSON object that has a number for each name."""
    return sum(len(name.encode(errors="replace")) + len('"":') + NUMBER_BYTES for name in names)


def estimate_decision_bytes(protocol: Protocol) -> int:
    """Return the approximate size of a decision's JSON, without its reply."""
    questions = protocol.questions
    byte_count = sum(_ANSWER_FIELD_BYTES + estimate_probabilities_bytes(item.labels) for item in questions.values())
    repeats_single_answer = len(questions) == 1 and DEFAULT_QUESTION not in questions  # also under `answers`
    return 2 * byte_count if repeats_single_answer else byte_count


def check_response_size(item_count: int, item_bytes: int, field_name: str, min_item_limit: int = 1) -> None:
    """Check the estimated size of a response before any work is done.

    Args:
        item_count: The number of items in the request field `field_name`.
        item_bytes: The estimated response size for one item.
        field_name: Named in the error.
        min_item_limit: This many items are accepted whatever their size.

    Raises:
        ApiError: 413, if the response would exceed `MAX_RESPONSE_BYTES`.
    """
    item_limit = max(min_item_limit, MAX_RESPONSE_BYTES // item_bytes)
    if item_count > item_limit:
        raise ApiError(
            413,
            f"`{field_name}` has {item_count:,} items, whose response would be about {item_count * item_bytes >> 20:,} "
            f"MiB against a limit of {MAX_RESPONSE_BYTES >> 20} MiB. Send at most {item_limit:,} at a time.",
        )


async def run_serializer[Result](serialize: Callable[[], Result], byte_count: int) -> Result:
    """Call `serialize`, on another thread if its output of about `byte_count` bytes is large."""
    return serialize() if byte_count <= _INLINE_BYTES else await asyncio.to_thread(serialize)


async def build_list_response[Item](
    list_name: str,
    item_count: int,
    item_bytes: int,
    get_items: Callable[[slice], Awaitable[Sequence[Item]]],
    to_content: Callable[[Item], Any],
    other_fields: Mapping[str, Any] | None = None,
) -> Response:
    """Build a JSON list response with only one chunk of its items in memory as Python objects.

    Args:
        list_name: The key of the list.
        item_count: The length of the list.
        item_bytes: The estimated size of one serialized item, which sets the chunk size.
        get_items: Computes the items of an index range.
        to_content: Converts an item to a JSON value.
        other_fields: Fields that precede the list.

    Returns:
        A response with the body `{**other_fields, list_name: [...]}`.
    """

    def encode_items(items: Sequence[Item]) -> bytes:
        return encode_json([to_content(item) for item in items])[1:-1]

    chunks = [encode_json({**(other_fields or {}), list_name: []}).removesuffix(b"]}")]
    chunk_size = max(1, _CHUNK_BYTES // item_bytes)
    for start in range(0, item_count, chunk_size):
        items = await get_items(slice(start, start + chunk_size))
        encoded = await run_serializer(partial(encode_items, items), len(items) * item_bytes)
        chunks += [b",", encoded] if start else [encoded]
    chunks.append(b"]}")
    if item_count <= chunk_size:
        return Response(b"".join(chunks), media_type="application/json")
    return BodyStream(chunks, headers={"content-length": str(sum(map(len, chunks)))}, media_type="application/json")


class BodyStream(StreamingResponse):
    """Sends each chunk after the previous one has drained. `RequestContext.iterate_output` owns `receive`."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)
