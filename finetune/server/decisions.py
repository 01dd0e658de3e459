"""`/v1/decide` and `/v1/reply`."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from finetune.data.rows import Request, parse_requests
from finetune.inference.decider import Decider, Event, collect_replies
from finetune.schema.decision import MAX_NEW_TOKENS, Decision
from finetune.schema.labels import find_label
from finetune.server.batcher import Job
from finetune.server.errors import ApiError, build_json_response
from finetune.server.responses import (
    CLIENT_BATCH_ROWS,
    BodyStream,
    build_list_response,
    check_response_size,
    run_serializer,
)
from finetune.server.service import RequestContext, select_model
from finetune.server.states import convert_input
from finetune.text.tokenization import Prompt
from finetune.utils.urls import MAX_ROWS

_REPLY_TOKEN_BYTES = 8  # about twice the mean in English


class _InputRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")
    model: str | None = Field(None, description="Defaults to the first checkpoint")
    input: str | dict[str, Any] | None = Field(
        None,
        description="A text, a JSON object, or a row in any format that training reads",
        validation_alias=AliasChoices("input", "text"),
    )
    instruction: str | None = Field(None, description="Used for rows that have no instruction")
    max_new_tokens: int = Field(MAX_NEW_TOKENS, ge=1, le=8192)

    def render_prompts(self, decider: Decider) -> list[Prompt]:
        if self.input:
            return _render_requests(decider, [self.input], self.instruction)
        if "input" in self.model_fields_set:
            raise ApiError(422, f"`input` must be a non-empty text or object, got {json.dumps(self.input)}.", "input")
        return _render_requests(decider, [{"instruction": self.instruction}], None)  # it holds the whole prompt


class DecideRequest(_InputRequest):
    rows: list[str | dict[str, Any]] | None = Field(None, max_length=MAX_ROWS, description="In place of `input`")
    reply: bool = False
    stream: bool = Field(False, description="Send server-sent events: each row's decision, then its reply's deltas")

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if self.rows is not None and self.input is not None:
            raise ValueError("give `input` or `rows`, not both")
        return self

    def render_prompts(self, decider: Decider) -> list[Prompt]:
        if self.rows is None:
            return super().render_prompts(decider)
        return _render_requests(decider, self.rows, self.instruction)


class ReplyRequest(_InputRequest):
    label: str


def _render_requests(decider: Decider, requests: Sequence[Request], instruction: str | None) -> list[Prompt]:
    converted_requests = [convert_input(request, decider.checkpoint) for request in requests]
    return decider.renderer.render(parse_requests(converted_requests, instruction))


async def handle_decide(context: RequestContext, body: DecideRequest) -> Response:
    """Return a decision for `input`, or `{"decisions": [...]}` in the order of `rows`."""
    service = context.service
    model_name, decider = select_model(service.deciders, body.model)
    includes_replies = (body.reply or body.stream) and decider.has_replies
    reply_bytes = body.max_new_tokens * _REPLY_TOKEN_BYTES if includes_replies else 0
    row_bytes = service.decision_bytes[model_name] + reply_bytes
    row_count = 1 if body.rows is None else len(body.rows)
    check_response_size(row_count, row_bytes, "rows", CLIENT_BATCH_ROWS)
    context.reserve_response(row_count * row_bytes)
    prompts = await context.run_cpu_work(lambda: body.render_prompts(decider))

    def create_stream_job(job_prompts: Sequence[Prompt], events: Iterator[Event]) -> Job:
        return Job([len(prompt) for prompt in job_prompts], stream=record_decisions(events))

    def record_decisions(events: Iterator[Event]) -> Iterator[Event]:
        for index, item in events:
            if isinstance(item, Decision):
                service.metrics.record_decision(model_name, item)
            yield index, item

    def stream_rows_sequentially() -> Iterator[Event]:
        for index, prompt in enumerate(prompts):
            for _, item in decider.stream_prompts([prompt], body.max_new_tokens):
                yield index, item

    async def get_decisions(row_range: slice) -> list[Decision]:
        if includes_replies:
            events = decider.stream_prompts(prompts[row_range], body.max_new_tokens)
            return collect_replies(await context.run_job(create_stream_job(prompts[row_range], events)))
        decisions = await context.decide_prompts(model_name, prompts[row_range])
        return [replace(decision, reply="") for decision in decisions] if body.reply else decisions

    if body.stream:
        job = create_stream_job(prompts, stream_rows_sequentially())
        service.batcher.submit_job(job)
        return BodyStream(_format_events(context.iterate_output(job), row_bytes), media_type="text/event-stream")
    if body.rows is not None:
        return await build_list_response("decisions", row_count, row_bytes, get_decisions, Decision.to_dict)
    (decision,) = await get_decisions(slice(1))
    return await run_serializer(lambda: build_json_response(decision.to_dict()), row_bytes)


async def _format_events(events: AsyncIterator[Event], decision_bytes: int) -> AsyncIterator[str]:
    """Yield `events` as server-sent events."""
    try:
        async for index, item in events:
            content = {"text": item} if isinstance(item, str) else {"decision": item.to_dict()}
            byte_count = len(item) if isinstance(item, str) else decision_bytes
            data = await run_serializer(partial(json.dumps, {"index": index} | content), byte_count)
            yield f"data: {data}\n\n"
            await asyncio.sleep(0)  # a backlog of events is otherwise sent without yielding to the event loop
        yield "data: [DONE]\n\n"
    except ApiError as error:
        yield f"data: {json.dumps({'error': str(error)})}\n\n"
    except ClientDisconnect:
        return


async def handle_reply(context: RequestContext, body: ReplyRequest) -> Response:
    """Return the reply to `input` for a `label` that the caller selects."""
    _, decider = select_model(context.service.deciders, body.model)
    label = find_label(body.label, decider.protocol.first_question.labels)
    (prompt,) = await context.run_cpu_work(lambda: body.render_prompts(decider))
    job = Job([len(prompt)], stream=decider.reply_to_prompt(prompt, label, body.max_new_tokens))
    text_deltas = await context.run_job(job)
    return build_json_response({"reply": "".join(text_deltas).strip()})
