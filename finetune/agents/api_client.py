"""JSON requests to a model provider, with retries that honour its rate limits."""

import os
import random
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from finetune.agents.remote import RemoteError, build_client_settings, translate_http_errors
from finetune.errors import InputError, format_single_line

CHAT_KEY_VARIABLE = "CHAT_API_KEY"  # not OPENAI_API_KEY, which must not be sent to an arbitrary URL
DEFAULT_MAX_RETRIES = 5
MAX_RETRY_DELAY = 120.0
_INITIAL_BACKOFF = 0.25
_MAX_ERROR_CHARACTERS = 500


class RequestRejectedError(InputError):
    """The provider rejected the request's content, so repeating the request cannot succeed."""


class ApiClient:
    """Thread-safe. One thread's `Retry-After` delays the requests of all threads."""

    def __init__(
        self, url: str, api_key: str | None, timeout: float, max_retries: int, max_retry_delay: float = MAX_RETRY_DELAY
    ) -> None:
        parsed_url = httpx.URL(url)
        self.url = str(parsed_url.copy_with(query=None, userinfo=b"")).rstrip("/")  # both may hold credentials
        self._max_retries = max_retries
        self._max_retry_delay = max_retry_delay
        self._rate_limited_until = 0.0
        self._stopped = threading.Event()
        self._usage_lock = threading.Lock()
        self.input_token_count = 0
        self.output_token_count = 0
        base_url = str(parsed_url.copy_with(query=None))
        settings = build_client_settings(base_url, api_key or os.environ.get(CHAT_KEY_VARIABLE), timeout)
        self._client = httpx.Client(**settings, params=parsed_url.params, limits=httpx.Limits(max_connections=None))

    def is_reachable(self, path: str) -> bool:
        try:
            return self._client.get(path, timeout=2).is_success
        except httpx.HTTPError:
            return False

    def post_json(self, path: str, body: Mapping[str, Any]) -> Any:
        """Send `body`, and return the response's JSON. Rate limits, server errors and timeouts are retried.

        Raises:
            RequestRejectedError: If the provider rejects `body`.
            RemoteError: If the provider is unavailable, or rejects the API key.
        """
        with translate_http_errors(self.url):
            response = self._post_with_retries(path, body)
        if not response.is_success:
            raise self._build_error(response)
        try:
            content = response.json()
        except ValueError, RecursionError:
            raise RemoteError(f"{self.url} returned a response that is not JSON. Check the URL.") from None
        self._record_usage(content)
        return content

    def stop_retries(self) -> None:
        """Make every thread that waits to retry raise `RemoteError`. Requests in flight complete."""
        self._stopped.set()

    def close(self) -> None:
        self.stop_retries()
        self._client.close()

    def _post_with_retries(self, path: str, body: Mapping[str, Any]) -> httpx.Response:
        attempt = 0
        has_timed_out = False
        backoff = 0.0
        while True:
            self._wait_before_request(backoff)
            is_last_attempt = attempt >= self._max_retries
            backoff = min(_INITIAL_BACKOFF * 2**attempt * random.uniform(1, 1.5), self._max_retry_delay)
            attempt += 1
            try:
                response = self._client.post(path, json=body)
            except httpx.TimeoutException:
                if is_last_attempt or has_timed_out:  # each attempt takes the whole timeout, and may be billed
                    raise
                has_timed_out = True
                continue
            except httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError:
                if is_last_attempt:
                    raise
                continue
            if not _is_retryable(response):
                return response
            if (retry_after := _parse_retry_after(response.headers)) is not None:
                self._rate_limited_until = time.monotonic() + retry_after
                backoff = 0.0
            if is_last_attempt:
                return response

    def _wait_before_request(self, backoff: float) -> None:
        delay = max(backoff, self._rate_limited_until - time.monotonic())
        if delay > self._max_retry_delay:
            raise RemoteError(f"{self.url} is rate-limiting requests for another {delay:.0f} seconds.")
        if delay > 0 and self._stopped.wait(delay):
            raise RemoteError(f"the request to {self.url} was cancelled before its retry.")

    def _build_error(self, response: httpx.Response) -> Exception:
        status = response.status_code
        message = f"{self.url} returned HTTP {status}: {_read_error_message(response)}"
        # OpenAI returns 403 for a model that does not provide logprobs.
        if status in (400, 413, 422) or (status == 403 and "logprobs" in message):
            return RequestRejectedError(message)
        return RemoteError(message + (f" Check {CHAT_KEY_VARIABLE}." if status in (401, 403) else ""))

    def _record_usage(self, content: Any) -> None:
        with self._usage_lock, suppress(AttributeError, LookupError, TypeError, ValueError):  # usage is optional
            usage = content["usage"]
            self.input_token_count += int(usage.get("prompt_tokens") or usage.get("input_tokens") or 0)
            self.output_token_count += int(usage.get("completion_tokens") or usage.get("output_tokens") or 0)


def parse_api_url(url: str) -> httpx.URL:
    """Return `url` without a trailing slash, or raise `InputError` if it is not an HTTP URL."""
    with suppress(httpx.InvalidURL):
        parsed_url = httpx.URL(url.strip())
        if parsed_url.scheme in ("http", "https") and parsed_url.host:
            return parsed_url.copy_with(path=parsed_url.path.rstrip("/"))
    raise InputError(f"{url!r} is not an HTTP URL. Write it like http://127.0.0.1:8080/v1.")


def _is_retryable(response: httpx.Response) -> bool:
    if response.status_code == 429:
        return "insufficient_quota" not in response.text
    return response.status_code == 408 or response.status_code >= 500


def _parse_retry_after(headers: httpx.Headers) -> float | None:
    """Return the requested delay in seconds, from a number or an HTTP date."""
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def _read_error_message(response: httpx.Response) -> str:
    """Read OpenAI's `error` or FastAPI's `detail`, leaving out any copy of the request."""
    try:
        content = response.json()
        content = content[0] if isinstance(content, list) else content  # Gemini wraps the error in a list
        error = content.get("error") or content.get("detail") or content["message"]
        if isinstance(error, list):
            message = "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error)
        elif isinstance(error, dict):
            message = error["message"] + (f" (parameter: {error['param']})" if error.get("param") else "")
        else:
            message = str(error)
    except AttributeError, LookupError, TypeError, ValueError:
        message = response.text
    return format_single_line(message[:_MAX_ERROR_CHARACTERS])
