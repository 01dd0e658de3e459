from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from finetune.model import threads
from finetune.model.threads import CpuSample, IdleCoreEstimator, limit_threads_to_idle_cores


@pytest.mark.parametrize(
    ("elapsed_time", "process_time", "busy_time", "expected"),
    [
        (1, 8, 8, 8),  # Only this process ran.
        (1, 4, 8, 4),
        (1, 5, 7.7, 5),
        (1, 0.1, 8, 1),
        (30, 200, 240, 7),  # A long training step.
        (0.01, 0, 0.08, 6),  # Too short to measure, so the first estimate stays.
        (600, 1, 2, 6),  # After an idle period, the runnable threads are counted.
    ],
)
def test_estimator_subtracts_the_load_of_other_processes(monkeypatch, elapsed_time, process_time, busy_time, expected):
    samples = [CpuSample(0, 0, 0, 8)]
    monkeypatch.setattr(threads, "read_cpu_sample", lambda: samples[-1])
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: samples[-1].wall_time))
    monkeypatch.setattr(threads, "count_other_runnable_threads", lambda: 2)
    monkeypatch.setattr(threads.os, "cpu_count", lambda: 8)
    estimator = IdleCoreEstimator()
    assert estimator.estimate_core_count() == 6
    samples.append(CpuSample(elapsed_time, process_time, busy_time, 8))
    assert estimator.estimate_core_count() == expected


def test_system_counters_are_readable():
    sample = threads.read_cpu_sample()
    assert sample.busy_time > 0
    assert sample.core_count >= 1
    assert threads.count_other_runnable_threads() >= 0


@pytest.mark.parametrize(("idle_core_count", "omp_dynamic", "expected"), [(2, "", 2), (16, "", 3), (2, "FALSE", 3)])
def test_thread_limit_applies_only_to_the_block_and_its_thread(monkeypatch, idle_core_count, omp_dynamic, expected):
    monkeypatch.setattr(IdleCoreEstimator, "estimate_core_count", lambda _: idle_core_count)
    monkeypatch.setenv("OMP_DYNAMIC", omp_dynamic)
    original_count = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with limit_threads_to_idle_cores(), ThreadPoolExecutor(1) as executor:
            assert torch.get_num_threads() == expected
            assert executor.submit(torch.get_num_threads).result() == 3
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(original_count)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")
def test_thread_limit_applies_to_mkl_after_set_num_threads(monkeypatch):
    monkeypatch.setattr(IdleCoreEstimator, "estimate_core_count", lambda _: 1)
    monkeypatch.delenv("OMP_DYNAMIC", raising=False)
    original_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with limit_threads_to_idle_cores():
            assert "mkl_get_max_threads() : 1\n" in torch.__config__.parallel_info()
        assert "mkl_get_max_threads() : 2\n" in torch.__config__.parallel_info()
    finally:
        torch.set_num_threads(original_count)
