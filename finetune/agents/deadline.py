"""A deadline for blocking code that has no timeout of its own, or only one for each read."""

import contextvars
import os
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from finetune.errors import InputError

# Threads are reused, because torch keeps thread-local caches. They are daemons, unlike a ThreadPoolExecutor's, so that
# a call that outlives its deadline cannot delay the process's exit.
_idle_threads: list[SimpleQueue[Any]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_threads.clear)  # a forked child has none of its parent's threads


def check_timeout(timeout: float) -> None:
    """Raise `InputError` unless `timeout` is a positive number."""
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise InputError(f"timeout is {timeout!r}. Give a positive number of seconds.")


class Deadline:
    """The time `timeout` seconds from now."""

    def __init__(self, timeout: float) -> None:
        self._timeout = min(timeout, threading.TIMEOUT_MAX / 2)
        self.restart()

    def restart(self) -> None:
        self._end_time = time.monotonic() + self._timeout

    def get_remaining_seconds(self) -> float:
        """Return the time left, or raise `TimeoutError` if there is none."""
        remaining_seconds = self._end_time - time.monotonic()
        if remaining_seconds <= 0:
            raise self.make_error()
        return remaining_seconds

    def make_error(self) -> TimeoutError:
        return TimeoutError(f"no answer in {self._timeout:g} seconds")

    def run_function[Result](self, function: Callable[[], Result]) -> Result:
        """Return `function()`, or raise `TimeoutError` at the deadline and leave it running in its thread."""
        remaining_seconds = self.get_remaining_seconds()
        try:
            tasks = _idle_threads.pop()
        except IndexError:
            tasks = SimpleQueue()
            threading.Thread(target=_run_tasks, args=(tasks,), name="deadline", daemon=True).start()
        task = _Task(function)
        tasks.put(task)
        if not task.finished.wait(remaining_seconds):
            raise self.make_error()
        if task.error is not None:
            raise task.error
        return task.result


class _Task[Result]:
    result: Result

    def __init__(self, function: Callable[[], Result]) -> None:
        self.function = function
        self.context = contextvars.copy_context()
        self.finished = threading.Event()
        self.error: BaseException | None = None


def _run_tasks(tasks: SimpleQueue[Any]) -> None:
    while True:
        task = tasks.get()
        try:
            task.result = task.context.run(task.function)
        except BaseException as error:
            task.error = error
        finished = task.finished
        del task  # an idle thread must not keep a decider or an open response alive
        _idle_threads.append(tasks)
        finished.set()
