"""The state that routes share, and the context of one request."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from starlette.requests import ClientDisconnect, Request

from finetune.errors import format_excerpt, format_list
from finetune.inference.decider import Decider
from finetune.retrieval.embedder import Embedder
from finetune.schema.decision import Decision
from finetune.server.access import BodyReader
from finetune.server.batcher import END_OF_STREAM, Batcher, Job
from finetune.server.errors import ApiError
from finetune.server.metrics import Metrics
from finetune.server.responses import ResponseBudget, estimate_decision_bytes
from finetune.server.system_one.matching import QuestionMatcher
from finetune.text.tokenization import Prompt

_HOSTED_MODEL_PREFIXES = ("jev-", "text-embedding-")


@dataclass(frozen=True)
class Service:
    deciders: Mapping[str, Decider]
    embedders: Mapping[str, Embedder]
    batcher: Batcher
    metrics: Metrics
    body_reader: BodyReader = field(default_factory=BodyReader)
    response_budget: ResponseBudget = field(default_factory=ResponseBudget)

    @cached_property
    def decision_bytes(self) -> dict[str, int]:
        """The estimated size of one decision's JSON, by model name."""
        return {name: estimate_decision_bytes(decider.protocol) for name, decider in self.deciders.items()}

    @cached_property
    def question_matchers(self) -> dict[str, QuestionMatcher]:
        """By model name."""
        return {
            name: QuestionMatcher(decider.checkpoint, decider.renderer.policy)
            for name, decider in self.deciders.items()
        }


@dataclass(frozen=True)
class RequestContext:
    """One HTTP request."""

    service: Service
    request: Request
    is_small_body: bool
    resources: AsyncExitStack = field(default_factory=AsyncExitStack)
    """Released after the response has been sent."""

    def reserve_response(self, byte_count: int) -> None:
        self.resources.enter_context(self.service.response_budget.reserve_bytes(byte_count))

    async def run_cpu_work[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function`, on a worker thread if the body is large enough to stall the event loop."""
        return function() if self.is_small_body else await asyncio.to_thread(function)

    async def decide_prompts(self, model_name: str, prompts: Sequence[Prompt]) -> list[Decision]:
        """Return a decision for each prompt, and record it in the metrics."""
        decider = self.service.deciders[model_name]
        token_counts = await self.run_cpu_work(lambda: decider.count_uncached_tokens(prompts))
        decisions = await self.run_job(Job(token_counts, decider.decide_prompts, prompts))
        for decision in decisions:
            self.service.metrics.record_decision(model_name, decision)
        return decisions

    async def run_job(self, job: Job, exclusive: bool = False) -> list[Any]:
        """Submit `job` and wait for all of its output.

        Args:
            job: The work for the model thread.
            exclusive: See `Batcher.submit_job`.

        Returns:
            The result of each row, or the items of the stream.

        Raises:
            ApiError: If the queue is full or inference fails.
            ClientDisconnect: If the client disconnects first.
        """
        if not job.rows and not job.stream:
            return []
        self.service.batcher.submit_job(job, exclusive)
        outputs = [output async for output in self.iterate_output(job)]
        return outputs if job.stream else outputs[0]

    async def iterate_output(self, job: Job) -> AsyncIterator[Any]:
        """Yield the output of a submitted job. The job is cancelled if the client disconnects."""

        async def wait_for_disconnect() -> None:
            await self.request.receive()  # the body has been read, so the next message is a disconnect
            job.output.put_nowait(ClientDisconnect())

        disconnect_task = asyncio.create_task(wait_for_disconnect())
        is_finished = False
        try:
            while not is_finished:
                output = await job.output.get()
                if isinstance(output, Exception):
                    raise output
                is_finished = output is END_OF_STREAM or not job.stream
                if output is not END_OF_STREAM:
                    yield output
        finally:
            disconnect_task.cancel()
            if not is_finished:
                self.service.batcher.cancel_job(job)


def select_model[Model](models: Mapping[str, Model], name: str | None) -> tuple[str, Model]:
    """Look up the model that a request names.

    Args:
        models: The route's models by name. The first is the default.
        name: None, or a hosted model's name that clients send by default, selects the default.

    Returns:
        The model's name and the model.

    Raises:
        ApiError: 400, if there is no such model.
    """
    if models and name not in models and (not name or name.startswith(_HOSTED_MODEL_PREFIXES)):
        name = next(iter(models))
    if name is None or name not in models:
        available = format_list(list(models)) or "none"
        raise ApiError(400, f"There is no model {format_excerpt(name or '')} on this route. Available: {available}.")
    return name, models[name]
