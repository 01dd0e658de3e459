"""Timeouts for connections on which the server is waiting for the client. Uvicorn has only the keep-alive one."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_TIMEOUT_SECONDS = 30.0
WRITE_TIMEOUT_SECONDS = 30.0
SHUTDOWN_CLIENT_TIMEOUT_SECONDS = 5.0  # in total, for a request body or for a full write buffer
SHUTDOWN_RESPONSE_TIMEOUT_SECONDS = 60.0  # socket buffers can hide for minutes that a slow stream is not being read
MAX_HEADER_BYTES = 64 * 2**10
CHECK_INTERVAL_SECONDS = 1.0


class TimeoutProtocol(HttpToolsProtocol):
    """Aborts a connection whose client is idle, does not finish its headers or does not read its response.

    Each duration is counted in checks, so that a stalled event loop does not count toward a client's timeout.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._header_seconds = 0.0
        self._write_seconds = 0.0
        self._shutdown_client_seconds = 0.0
        self._shutdown_response_seconds = 0.0
        self._header_bytes = 0
        self._unsent_bytes = 0
        self._is_reading_headers = True
        self._is_shutting_down = False
        self._timer = self.loop.call_later(CHECK_INTERVAL_SECONDS, self._check_timeouts)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        if self._is_reading_headers:
            self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are over {MAX_HEADER_BYTES >> 10} KiB.")

    def on_headers_complete(self) -> None:
        self._is_reading_headers = False
        self._header_bytes = 0
        self._header_seconds = 0.0
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_reading_headers = True
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._write_seconds = 0.0
        super().resume_writing()

    def shutdown(self) -> None:
        self._is_shutting_down = True
        super().shutdown()

    def _check_timeouts(self) -> None:
        unsent_bytes = self.transport.get_write_buffer_size()
        is_write_stalled = 0 < self._unsent_bytes <= unsent_bytes
        self._unsent_bytes = unsent_bytes
        self._write_seconds = self._write_seconds + CHECK_INTERVAL_SECONDS if is_write_stalled else 0.0
        has_open_request = self.cycle is not None and not self.cycle.response_complete
        # Any byte cancels the keep-alive timeout: the start of a header, or the rest of a refused request's body.
        if not has_open_request and not unsent_bytes and self.timeout_keep_alive_task is None:
            self._header_seconds += CHECK_INTERVAL_SECONDS
        if self._is_shutting_down and (unsent_bytes or not self._is_reading_headers):
            self._shutdown_client_seconds += CHECK_INTERVAL_SECONDS
        if self._is_shutting_down and has_open_request and self.cycle.response_started:
            self._shutdown_response_seconds += CHECK_INTERVAL_SECONDS
        if (
            self._header_seconds >= HEADER_TIMEOUT_SECONDS
            or self._write_seconds >= WRITE_TIMEOUT_SECONDS
            or self._shutdown_client_seconds >= SHUTDOWN_CLIENT_TIMEOUT_SECONDS
            or self._shutdown_response_seconds >= SHUTDOWN_RESPONSE_TIMEOUT_SECONDS
        ):
            self.transport.abort()  # `close` would wait for the write buffer to drain
        else:
            self._timer = self.loop.call_later(CHECK_INTERVAL_SECONDS, self._check_timeouts)
