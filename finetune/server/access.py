"""Authentication, origin checks and limits on request bodies."""

import asyncio
import gzip
import hmac
import io
import uuid
import zlib
from collections.abc import AsyncIterator, Callable
from compression import zstd
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from finetune.server.errors import ApiError
from finetune.utils.json_parsing import parse_json
from finetune.utils.urls import is_loopback

MAX_BODY_BYTES = 16 * 2**20  # as sent, and again after decompression
MAX_RESERVED_BODY_BYTES = 128 * 2**20
BODY_TIMEOUT_SECONDS = 30
SMALL_BODY_BYTES = 20_000  # a larger body is parsed and tokenized off the event loop
_PUBLIC_PATHS = ("/health", "/docs", "/openapi.json")
_DECOMPRESSORS: dict[str, Any] = {"zstd": zstd.open, "gzip": gzip.open}


class AuthMiddleware:
    """Checks the origin and the API key. It also adds a request ID, without which typesafe-sdk raises."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key.encode() if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_request_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-typesafe-request-id", uuid.uuid4().hex.encode())]
            await send(message)

        try:
            self._check_access(scope)
        except ApiError as error:
            await error.to_response()(scope, receive, send_with_request_id)
        else:
            await self._app(scope, receive, send_with_request_id)

    def _check_access(self, scope: Scope) -> None:
        headers = dict(scope["headers"])
        host = headers.get(b"host", b"localhost")
        origin = headers.get(b"origin")
        is_cross_origin = origin is not None and origin.partition(b"://")[2] != host
        is_cross_site = headers.get(b"sec-fetch-site", b"none") not in (b"none", b"same-origin")
        if is_cross_origin or (is_cross_site and scope["path"] != "/docs"):
            raise ApiError(403, "Cross-origin browser requests are not allowed. Call this server from a back end.")
        if self._api_key is None:
            # DNS rebinding: a page whose host name resolves to 127.0.0.1 passes the origin check.
            if not is_loopback("//" + host.decode("latin-1")):
                raise ApiError(
                    403, "Without an API key, the Host header must be loopback. Use localhost, or set a key."
                )
        elif scope["path"] not in _PUBLIC_PATHS:
            scheme, _, provided_key = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(provided_key.strip(), self._api_key):
                raise ApiError(401, "The API key is missing or invalid. Send `Authorization: Bearer KEY`.")


class JsonBody(NamedTuple):
    content: Any
    is_small: bool
    """True if the body can be processed on the event loop."""


class BodyReader:
    """Reads request bodies, and bounds the total size of the large ones in progress. Only the event loop uses it."""

    def __init__(self) -> None:
        self._reserved_bytes = 0

    @asynccontextmanager
    async def read_json(self, request: Request) -> AsyncIterator[JsonBody]:
        """Yield the parsed body of `request`. Its size stays reserved until the context exits.

        Raises:
            ApiError: If the body exceeds a size or time limit, or its encoding is unsupported or invalid.
            InputError: If the body is not valid JSON.
        """
        request_bytes = 0

        def reserve_bytes(byte_count: int) -> None:
            nonlocal request_bytes
            _check_body_size(byte_count)
            if byte_count <= max(request_bytes, SMALL_BODY_BYTES):
                return
            added_bytes = byte_count - request_bytes
            if self._reserved_bytes + added_bytes > MAX_RESERVED_BODY_BYTES:
                raise ApiError(429, "Too many large requests are in progress. Retry in a second.")
            self._reserved_bytes += added_bytes
            request_bytes = byte_count

        try:
            data = await _receive_body(request, reserve_bytes)
            is_small = len(data) <= SMALL_BODY_BYTES
            content = parse_json(data) if is_small else await asyncio.to_thread(parse_json, data)
            yield JsonBody(content, is_small)
        finally:
            self._reserved_bytes -= request_bytes


async def _receive_body(request: Request, reserve_bytes: Callable[[int], None]) -> bytes:
    headers = request.headers
    encoding = headers.get("content-encoding", "identity").strip().lower()
    if encoding not in ("identity", *_DECOMPRESSORS) or headers.get("content-type", "").startswith("multipart/"):
        raise ApiError(415, "The body must be JSON, uncompressed or with zstd or gzip. Images are not supported.")
    _check_body_size(int(headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                reserve_bytes(len(body))
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_TIMEOUT_SECONDS} seconds.") from None
    data = bytes(body) if encoding == "identity" else await asyncio.to_thread(_decompress_body, body, encoding)
    reserve_bytes(len(data))
    return data


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise ApiError(413, f"The body exceeds {MAX_BODY_BYTES >> 20} MiB. Send fewer rows per request.")


def _decompress_body(body: bytearray, encoding: str) -> bytes:
    try:
        with _DECOMPRESSORS[encoding](io.BytesIO(body)) as file:
            data: bytes = file.read(MAX_BODY_BYTES + 1)
    except OSError, EOFError, zlib.error, zstd.ZstdError:
        raise ApiError(400, f"The body is not valid {encoding} data. Check Content-Encoding.") from None
    return data
