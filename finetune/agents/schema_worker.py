"""A time limit for schema validation.

A lookahead or `uniqueItems` on large integers takes quadratic time in native code, which no thread can interrupt.
Schemas that can be that slow are therefore validated in a worker process, which exits at the time limit.
"""

import atexit
import faulthandler
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from finetune.agents.path_validation import SchemaResult

TIMEOUT_SECONDS = 5.0
_MAX_WORKER_COUNT = 8
# Without these, the time is at most proportional to the schema's size times the arguments' size.
_SUPERLINEAR_KEYWORDS = re.compile(r'"(pattern\w*|uniqueItems|\$\w*[rR]ef|unevaluated\w+)":|"regex"')
_SURROGATE = re.compile("[\ud800-\udfff]")
_WORKER_SCRIPT = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve_requests; serve_requests()"


def check_with_timeout(schema: dict[str, Any], arguments: dict[str, Any]) -> SchemaResult:
    """Validate `arguments` against `schema`. Exceeding `TIMEOUT_SECONDS` is reported as a violation."""
    schema_json = _encode_json(schema)
    arguments_json = _encode_json(arguments)
    if not _SUPERLINEAR_KEYWORDS.search(schema_json):
        from finetune.agents.schema_validation import check_arguments

        return check_arguments(schema_json, arguments_json)
    response = _pool.send_request(f"{TIMEOUT_SECONDS}\t{schema_json}\t{arguments_json}\n".encode())
    if not response.endswith(b"\n"):
        message = (
            f"schema validation did not finish (the limit is {TIMEOUT_SECONDS:g} seconds). "
            "Use smaller arguments, or simplify the schema's patterns."
        )
        return SchemaResult([((), message)], {})
    violations, formats = json.loads(response)
    return SchemaResult(
        [(tuple(location), message) for location, message in violations],
        {tuple(location): set(names) for location, names in formats},
    )


def _encode_json(value: Any) -> str:
    """The library rejects lone surrogates. U+FFFD has the same length."""
    return _SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False))


def serve_requests() -> None:
    """Run in the worker: answer each line of standard input until it closes."""
    from finetune.agents.schema_validation import check_arguments

    for line in sys.stdin.buffer:
        timeout, schema_json, arguments_json = line.decode().split("\t")
        faulthandler.dump_traceback_later(float(timeout), exit=True)  # its watchdog thread does not need the GIL
        result = check_arguments(schema_json, arguments_json)
        faulthandler.cancel_dump_traceback_later()
        formats = [(location, sorted(names)) for location, names in result.formats.items()]
        print(json.dumps([result.violations, formats]), flush=True)


class _WorkerPool:
    def __init__(self) -> None:
        self._idle_workers: list[subprocess.Popen[bytes]] = []
        self._semaphore = threading.Semaphore(_MAX_WORKER_COUNT)

    def send_request(self, request: bytes) -> bytes:
        """Return the response line, which is incomplete if the worker exited."""
        with self._semaphore:
            worker = self._acquire_worker()
            assert worker.stdin and worker.stdout
            response = b""
            try:
                with suppress(OSError):  # a closed pipe is EPIPE on POSIX and EINVAL on Windows
                    worker.stdin.write(request)
                    worker.stdin.flush()
                    response = worker.stdout.readline()
            finally:
                if response.endswith(b"\n"):
                    self._idle_workers.append(worker)
                else:
                    _stop_worker(worker)
            return response

    def _acquire_worker(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            while (worker := self._idle_workers.pop()).poll() is not None:
                _stop_worker(worker)
            return worker
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _WORKER_SCRIPT, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def stop_workers(self) -> None:
        while self._idle_workers:
            _stop_worker(self._idle_workers.pop())

    def reset_after_fork(self) -> None:
        """A forked child must not read the responses of its parent's workers."""
        for worker in self._idle_workers:
            worker.returncode = 0  # it is not this process's child, so it must not be signalled or waited for
        self.stop_workers()
        self._semaphore = threading.Semaphore(_MAX_WORKER_COUNT)


def _stop_worker(worker: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), worker:  # leaving the block closes the pipes and waits
        worker.kill()


_pool = _WorkerPool()
atexit.register(_pool.stop_workers)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset_after_fork)
