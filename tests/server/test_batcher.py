import asyncio
import threading

import numpy as np
import pytest

from finetune import Decider
from finetune.server.batcher import END_OF_STREAM, Batcher, Job
from finetune.server.errors import ApiError
from finetune.utils.preemption import set_preemption_callback, yield_to_scheduler
from tests.support import make_mixed_requests, stack_probabilities


def run_with_batcher(scenario, max_total_tokens=1000, max_queue=8):
    """`scenario` fills the queue before it calls `start_worker`, so that batches do not depend on timing."""
    batcher = Batcher(max_total_tokens, max_queue)
    thread = threading.Thread(target=batcher.run_until_closed)
    try:
        asyncio.run(asyncio.wait_for(scenario(batcher, thread.start), 20))
    finally:
        batcher.close()


def test_batcher_merges_jobs_within_the_token_budget_and_rejects_when_full():
    batches = []

    def uppercase_rows(rows):
        batches.append(rows)
        return [row.upper() for row in rows]

    async def scenario(batcher, start_worker):
        jobs = [Job([40] * len(rows), uppercase_rows, list(rows)) for rows in ("a", "bcd", "x", "e")]
        for job in jobs:
            batcher.submit_job(job)
        with pytest.raises(ApiError) as raised:
            batcher.submit_job(Job([1], uppercase_rows, ["f"]))
        assert (
            raised.value.to_response().status_code == 429 and raised.value.to_response().headers["retry-after"] == "1"
        )
        batcher.cancel_job(jobs.pop(2))
        start_worker()
        assert [await job.output.get() for job in jobs] == [["A"], ["B", "C", "D"], ["E"]]

    run_with_batcher(scenario, max_total_tokens=120, max_queue=4)
    assert batches == [["a", "b", "c"], ["e", "d"]]


def test_short_job_preempts_a_long_job_and_a_stream_which_stop_when_cancelled():
    is_running = threading.Event()

    def run_forever(rows):
        while True:
            is_running.set()
            yield_to_scheduler()

    async def scenario(batcher, start_worker):
        long_job = Job([5000], run_forever, ["long"])
        short_job = Job([5], list, ["short"])
        reply = Job([5], stream=iter(lambda: "word", None))
        batcher.submit_job(long_job)
        start_worker()
        await asyncio.to_thread(is_running.wait)
        batcher.submit_job(short_job)
        assert await short_job.output.get() == ["short"]
        batcher.cancel_job(long_job)
        batcher.submit_job(reply)
        assert await reply.output.get() == "word"
        short_job = Job([5], list, ["again"])
        batcher.submit_job(short_job)
        assert await short_job.output.get() == ["again"]
        batcher.cancel_job(reply)
        assert batcher.queue_depth == 0 and long_job.output.empty()

    run_with_batcher(scenario)


def test_batcher_reports_a_failure_only_to_the_failed_job():
    async def scenario(batcher, start_worker):
        failing = Job([1], lambda rows: 1 / 0, ["a"])
        stream = Job([1], stream=iter("a"))
        batcher.submit_job(failing)
        batcher.submit_job(stream)
        start_worker()
        assert (await failing.output.get()).status == 500
        assert [await stream.output.get(), await stream.output.get()] == ["a", END_OF_STREAM]

    run_with_batcher(scenario)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_inference_at_preemption_points_changes_no_result(checkpoint_factory, architecture):
    decider = Decider.from_pretrained(checkpoint_factory(architecture).folder, cache_mb=0.5)
    rows = make_mixed_requests(12)
    nested_decisions = []
    expected = decider.decide_batch(rows)
    reply = decider.reply(rows[0], "REJECT", max_new_tokens=4)
    with set_preemption_callback(lambda: nested_decisions.append(decider.decide(rows[1]))):
        assert np.allclose(stack_probabilities(decider.decide_batch(rows)), stack_probabilities(expected), atol=1e-4)
        assert decider.reply(rows[0], "REJECT", max_new_tokens=4) == reply
    assert nested_decisions and np.allclose(
        stack_probabilities(nested_decisions), stack_probabilities(expected[1:2]), atol=1e-4
    )
