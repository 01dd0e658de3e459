"""The queue between HTTP handlers and models. One thread runs every model, so models never compete for cores.

Short jobs have priority and run in batches of whatever has arrived. Long jobs and streams alternate with those
batches, and also run one at each preemption point inside a forward pass.
"""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from finetune.server.errors import ApiError
from finetune.utils.preemption import set_preemption_callback

logger = logging.getLogger(__name__)

SHORT_JOB_TOKENS = 512
MAX_QUEUED_TOKENS = 2_000_000
END_OF_STREAM = object()
_MAX_ACTIVE_STREAMS = 16  # each holds its prompt's KV cache for every layer
_IDLE_LOOP_ITERATIONS = 8  # more than the event loop needs to send a response and receive the next request


@dataclass(eq=False)
class Job:
    """Either `rows` for a `batch_function` that jobs can share, or a `stream` to iterate on the model thread."""

    token_counts: Sequence[int]
    """The number of tokens to compute for each row."""
    batch_function: Callable[[list[Any]], Any] | None = None
    rows: Sequence[Any] = ()
    stream: Iterator[Any] | None = None
    output: asyncio.Queue[Any] = field(default_factory=asyncio.Queue)
    """Receives the rows' results as one list, or the stream's items and `END_OF_STREAM`, or an `ApiError`."""
    results: list[Any] = field(default_factory=list)
    is_cancelled: bool = False
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    def __post_init__(self) -> None:
        self.total_token_count = sum(self.token_counts)

    @property
    def has_all_results(self) -> bool:
        return len(self.results) == len(self.rows)


class _BatchCancelled(Exception):
    """Aborts a forward pass when all of its jobs have been cancelled."""


class Batcher:
    """Schedules jobs. `run_until_closed` occupies the model thread; the other methods are thread-safe."""

    def __init__(self, max_total_tokens: int, max_queue: int) -> None:
        self._max_total_tokens = max_total_tokens
        self._max_queue = max_queue
        self._short_jobs: deque[Job] = deque()
        self._long_jobs: deque[Job] = deque()
        self._stream_jobs: deque[Job] = deque()
        self._condition = threading.Condition()
        self._is_closed = False

    @property
    def queue_depth(self) -> int:
        return len(self._short_jobs) + len(self._long_jobs) + len(self._stream_jobs)

    def submit_job(self, job: Job, exclusive: bool = False) -> None:
        """Enqueue `job`.

        Args:
            job: Its results arrive in `job.output`.
            exclusive: Never run the job at a preemption point of another job.

        Raises:
            ApiError: 429, if the job's queue is full.
        """
        if job.stream:
            queue = self._stream_jobs
        elif exclusive or job.total_token_count > SHORT_JOB_TOKENS:
            queue = self._long_jobs
        else:
            queue = self._short_jobs
        with self._condition:
            token_count = 0 if queue is self._short_jobs else sum(queued.total_token_count for queued in queue)
            if token_count > MAX_QUEUED_TOKENS or len(queue) >= self._max_queue:
                raise ApiError(429, "The queue is full. Retry in a second.")
            queue.append(job)
            self._condition.notify()

    def cancel_job(self, job: Job) -> None:
        """Dequeue `job`. If it is running, it stops at the next preemption point."""
        job.is_cancelled = True
        with self._condition:
            for queue in (self._short_jobs, self._long_jobs, self._stream_jobs):
                with suppress(ValueError):
                    queue.remove(job)

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()

    def run_until_closed(self) -> None:
        """Run jobs on the calling thread until `close` is called."""
        while True:
            with self._condition:
                # The timeout lets signal handlers run: a signal delivered to another thread does not end the wait.
                self._condition.wait_for(lambda: self.queue_depth or self._is_closed, timeout=0.2)
                if self._is_closed:
                    return
            self._run_batch(self._short_jobs)
            self._run_batch(self._long_jobs)
            self._advance_streams()

    def _dequeue_batch(self, queue: deque[Job]) -> list[tuple[Job, slice]]:
        """Select rows for one batch function, oldest first. A row that exceeds the token budget runs alone."""
        batch: list[tuple[Job, slice]] = []
        remaining_tokens = self._max_total_tokens
        with self._condition:
            compatible_jobs = [job for job in queue if job.batch_function == queue[0].batch_function]
            for job in compatible_jobs:
                start = end = len(job.results)
                while end < len(job.rows):
                    is_first_row = not batch and end == start
                    if job.token_counts[end] > remaining_tokens and not is_first_row:
                        break
                    remaining_tokens -= job.token_counts[end]
                    end += 1
                if end == start:
                    break
                queue.remove(job)
                batch.append((job, slice(start, end)))
        return batch

    def _run_batch(self, queue: deque[Job]) -> None:
        batch = self._dequeue_batch(queue) if queue else []
        if not batch:
            return
        jobs = [job for job, _ in batch]
        batch_function = jobs[0].batch_function
        assert batch_function
        rows = [row for job, row_range in batch for row in job.rows[row_range]]
        start_time = time.perf_counter()
        results = self._run_step(partial(batch_function, rows), jobs, preemptible=queue is self._long_jobs)
        if results is None:
            return
        result_iterator = iter(results)
        for job, row_range in batch:
            job.results += [next(result_iterator) for _ in job.rows[row_range]]
        with self._condition:  # requeue at the back, so that a large job does not starve the others
            queue.extend(job for job in jobs if not job.has_all_results and not job.is_cancelled)
        _deliver_outputs([(job, job.results) for job in jobs if job.has_all_results])
        if len(jobs) > 1:
            self._wait_for_idle_loop(jobs[0].loop, timeout=(time.perf_counter() - start_time) / 2)

    def _wait_for_idle_loop(self, loop: asyncio.AbstractEventLoop, timeout: float) -> None:
        """During a forward pass, a busy event loop takes a core from torch and stalls all of its worker threads."""
        is_idle = threading.Event()

        def poll_queue(previous_depth: int, idle_iterations: int) -> None:
            if idle_iterations == _IDLE_LOOP_ITERATIONS:
                is_idle.set()
                return
            has_new_jobs = self.queue_depth > previous_depth
            loop.call_soon(poll_queue, self.queue_depth, 0 if has_new_jobs else idle_iterations + 1)

        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(poll_queue, self.queue_depth, 0)
            is_idle.wait(timeout)

    def _advance_streams(self) -> None:
        with self._condition:
            active_jobs = list(self._stream_jobs)[:_MAX_ACTIVE_STREAMS]
        for job in active_jobs:
            assert job.stream
            item = self._run_step(partial(next, job.stream, END_OF_STREAM), [job], preemptible=True)
            if item is None or item is END_OF_STREAM:
                self.cancel_job(job)
            if item is not None:
                _deliver_outputs([(job, item)])

    def _run_step(self, step: Callable[[], Any], jobs: list[Job], preemptible: bool) -> Any:
        """Return the result of `step`, or None if it failed or all of its `jobs` were cancelled."""

        def run_short_jobs() -> None:
            if all(job.is_cancelled for job in jobs):
                raise _BatchCancelled
            self._run_batch(self._short_jobs)

        try:
            with set_preemption_callback(run_short_jobs if preemptible else None):
                return step()
        except _BatchCancelled:
            return None
        except Exception:
            logger.exception("Inference failed.")
            _deliver_outputs([(job, ApiError(500, "Inference failed. See the server's log.")) for job in jobs])
            return None


def _deliver_outputs(outputs: list[tuple[Job, Any]]) -> None:
    def put_outputs() -> None:
        for job, output in outputs:
            job.output.put_nowait(output)

    if outputs:
        first_job, _ = outputs[0]
        with suppress(RuntimeError):  # a second interrupt has closed the loop
            first_job.loop.call_soon_threadsafe(put_outputs)
