"""Adapts the OpenMP thread count to the cores that other processes leave idle.

OpenMP threads wait for each other after every operator. If one shares its core with another process, all of them stall
until it is scheduled again, which costs more than not using that core.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from threadpoolctl import ThreadpoolController

from finetune.model.torch_internals import set_local_mkl_thread_count

_MIN_SAMPLE_SECONDS = 0.1  # The kernel counts CPU time in ticks of 10 ms.
_MAX_SAMPLE_SECONDS = 2.0
_LOAD_AVERAGE_PATH = Path("/proc/loadavg")


class CpuSample(NamedTuple):
    """Cumulative times in seconds, over the cores on which this process may run."""

    wall_time: float
    process_time: float
    busy_time: float
    core_count: int


def read_cpu_sample() -> CpuSample:
    """Return the current counters. Time at a lowered priority, as of the background compiler, is not busy time."""
    core_times = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity") and max(cores := os.sched_getaffinity(0)) < len(core_times):
        core_times = [core_times[core] for core in cores]
    busy_time = sum(times.user + times.system for times in core_times)
    return CpuSample(time.monotonic(), time.process_time(), busy_time, len(core_times))


def count_other_runnable_threads() -> int:
    """Return how many threads besides the caller are runnable now, or 0 if the system does not report it."""
    try:
        return max(int(_LOAD_AVERAGE_PATH.read_text().split()[3].partition("/")[0]) - 1, 0)
    except OSError:
        return 0


class IdleCoreEstimator:
    """Estimates how many cores are available to this process."""

    def __init__(self) -> None:
        self._sample: CpuSample | None = None
        self._core_count = 1

    def estimate_core_count(self) -> int:
        """Return at least 1, from other processes' CPU time since the previous estimate."""
        previous = self._sample
        if previous and time.monotonic() - previous.wall_time < _MIN_SAMPLE_SECONDS:
            return self._core_count
        sample = self._sample = read_cpu_sample()
        if previous:
            elapsed_time = max(sample.wall_time - previous.wall_time, _MIN_SAMPLE_SECONDS)
            process_time = sample.process_time - previous.process_time
            # After an idle period, or a fork, the average since `previous` does not describe the present load.
            if process_time >= 0 and elapsed_time - process_time < _MAX_SAMPLE_SECONDS:
                other_load = (sample.busy_time - previous.busy_time - process_time) / elapsed_time
                self._core_count = max(round(sample.core_count - other_load), 1)
                return self._core_count
        self._core_count = max((os.cpu_count() or 1) - count_other_runnable_threads(), 1)
        return self._core_count


_ESTIMATOR = IdleCoreEstimator()


@cache
def _find_openmp_libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


@contextmanager
def limit_threads_to_idle_cores() -> Iterator[None]:
    """Inside the block, run torch on no more threads than there are idle cores. Also usable as a decorator.

    Wrap one batch or one training step: the count is chosen on entry. It affects only the calling thread, and never
    exceeds `torch.get_num_threads()`. Setting `OMP_DYNAMIC=false` disables it.
    """
    thread_count = torch.get_num_threads()
    is_enabled = thread_count > 1 and os.environ.get("OMP_DYNAMIC", "").lower() != "false"
    if not is_enabled or (core_count := _ESTIMATOR.estimate_core_count()) >= thread_count:
        yield
        return
    # `torch.set_num_threads` would also change the default of new threads, and clear oneDNN's kernel cache.
    previous_mkl_count = set_local_mkl_thread_count(core_count)
    try:
        with _find_openmp_libraries().limit(limits=core_count):
            yield
    finally:
        set_local_mkl_thread_count(previous_mkl_count)
