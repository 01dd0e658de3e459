"""`Cascade`: a local model answers first, and a teacher answers where it abstains."""

import asyncio
import logging
import os
import random
import threading
import time
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from finetune.agents.log import append_row
from finetune.agents.remote import RemoteError
from finetune.data.rows import Request, parse_requests
from finetune.errors import InputError, format_list
from finetune.schema.decision import MAX_NEW_TOKENS, Decision
from finetune.schema.protocol import Protocol
from finetune.schema.protocol_file import load_protocol
from finetune.schema.row import Row
from finetune.teacher.answers import (
    answers_agree,
    build_teacher_decision,
    build_uniform_decision,
    convert_to_abstention,
    extend_labels,
    get_reply_label,
)
from finetune.teacher.base import apply_trained_instruction
from finetune.teacher.config import CASCADE_CONCURRENCY, CASCADE_TIMEOUT, DEFAULT_SAMPLE_RATE, CascadeConfig
from finetune.teacher.monitor import AgreementMonitor
from finetune.teacher.records import build_record

if TYPE_CHECKING:
    from finetune.inference.decider import Decider

logger = logging.getLogger(__name__)

_WARNING_SAMPLE_FACTOR = 10
_MAX_ROWS_PER_ROUND = 128  # so that the monitor can change the routing within a large batch
_LOG_INTERVAL_SECONDS = 60


@dataclass(frozen=True)
class CascadeStatistics:
    local_count: int
    """Decisions returned with the source `local`, including abstentions after a teacher failure."""
    teacher_count: int
    teacher_failure_count: int
    agreement: dict[str, float | None]
    """By question, over the latest sampled inputs that the local model did not abstain on."""
    is_forwarding_all: bool

    @property
    def local_rate(self) -> float | None:
        decision_count = self.local_count + self.teacher_count
        return self.local_count / decision_count if decision_count else None


class Cascade:
    """Thread-safe. Each decision's `source` is `local` or `teacher`."""

    def __init__(
        self,
        decider: Decider | None,
        teacher: str,
        teacher_model: str = "",
        *,
        teacher_api: str = "openai",
        protocol: Protocol | str | os.PathLike[str] | None = None,
        log_file: str | os.PathLike[str] | None = None,
        teacher_sample_rate: float = DEFAULT_SAMPLE_RATE,
        min_agreement: float | None = None,
        teacher_timeout: float = CASCADE_TIMEOUT,
        teacher_concurrency: int = CASCADE_CONCURRENCY,
        seed: int | None = None,
    ) -> None:
        """
        Args:
            decider: The local model. With None, every request goes to the teacher.
            teacher: The teacher's base URL. Its API key is read from `CHAT_API_KEY`.
            teacher_model: The model to request.
            teacher_api: `openai` or `systemone`.
            protocol: What to ask the teacher; by default the checkpoint's. It may add labels to the checkpoint's.
            log_file: A JSONL file to which each teacher answer is appended as a training row.
            teacher_sample_rate: The fraction of requests that go to the teacher whatever the local answer.
            min_agreement: Forward everything if agreement is significantly below this. By default the checkpoint's
                `min_precision`.
            teacher_timeout: Seconds to wait for the teacher, including retries, before returning the local decision.
            teacher_concurrency: The maximum number of concurrent requests to the teacher.
            seed: For reproducible sampling.

        Raises:
            InputError: If an argument is invalid, or `log_file` has other content.
        """
        if min_agreement is None and decider:
            min_agreement = decider.checkpoint.calibration.min_precision
        self.decider = decider
        self.protocol = _resolve_protocol(protocol, decider)
        self.labels = self.protocol.labels
        self._has_new_labels = decider is not None and decider.protocol.logit_count < self.protocol.logit_count
        config = CascadeConfig(
            teacher=teacher,
            teacher_model=teacher_model,
            teacher_api=teacher_api,
            teacher_timeout=teacher_timeout,
            teacher_concurrency=teacher_concurrency,
            log_file=None if log_file is None else os.fspath(log_file),
            teacher_sample_rate=teacher_sample_rate,
            min_agreement=min_agreement,
        )
        self.teacher = config.create_teacher(self.protocol, is_interactive=True)
        self._log_file = log_file
        self._sample_rate = teacher_sample_rate
        self._timeout = teacher_timeout
        self._concurrency = teacher_concurrency
        self._executor = ThreadPoolExecutor(teacher_concurrency, thread_name_prefix="teacher")
        self._random = random.Random(seed)
        self._monitors = {name: AgreementMonitor(min_agreement) for name in self.protocol.questions}
        self._lock = threading.Lock()
        self._counts = {"local": 0, "teacher": 0, "failure": 0}
        self._next_warning_time = 0.0

    def decide(
        self,
        text: Request,
        instruction: str | None = None,
        *,
        reply: bool = False,
        max_new_tokens: int = MAX_NEW_TOKENS,
    ) -> Decision:
        """Decide on one request. See `decide_batch`."""
        return self.decide_batch([text], instruction, reply=reply, max_new_tokens=max_new_tokens)[0]

    def decide_batch(
        self,
        requests: Iterable[Request | Row],
        instruction: str | None = None,
        *,
        reply: bool = False,
        max_new_tokens: int = MAX_NEW_TOKENS,
    ) -> list[Decision]:
        """Return one decision for each request, in order. A teacher failure gives an abstention, not an exception.

        Args:
            requests: As for `Decider.decide_batch`.
            instruction: For the requests that have none.
            reply: Add the protocol's fixed reply for the final label, or else the local model's reply to it.
            max_new_tokens: The limit on each generated reply.

        Raises:
            InputError: If a request is malformed, or the local model rejects it.
        """
        reads_objects = self.decider is not None and self.decider.checkpoint.inputs.trained_on_objects
        rows = parse_requests(requests, instruction, reads_objects)
        decisions = self.decider.decide_batch(rows) if self.decider else self.build_abstentions(len(rows))
        with closing(self._route_rows(rows, decisions)) as rounds:
            for futures in rounds:
                wait(futures, self._timeout)
        if not reply:
            return decisions
        return [self._add_reply(row, decision, max_new_tokens) for row, decision in zip(rows, decisions, strict=True)]

    async def forward_rows(self, rows: Sequence[Row], local_decisions: Sequence[Decision]) -> list[Decision]:
        """Return the final decisions for rows that have local ones already, without blocking the event loop."""
        decisions = list(local_decisions)
        with closing(self._route_rows(rows, decisions)) as rounds:
            for futures in rounds:
                await asyncio.wait([asyncio.wrap_future(future) for future in futures], timeout=self._timeout)
        return decisions

    def build_abstentions(self, row_count: int) -> list[Decision]:
        """Return the local decisions of a cascade with no local model."""
        return [build_uniform_decision(self.protocol)] * row_count

    def find_reply(self, decision: Decision) -> str | None:
        """Return the reply to `decision` if it is fixed or empty, or None if the local model must generate it."""
        label = get_reply_label(decision)
        rule = self.protocol.first_question.decisions.get(label)
        if rule and rule.reply is not None:
            return rule.reply
        return None if self.decider and label in self.decider.checkpoint.architecture.reply_labels else ""

    def get_statistics(self) -> CascadeStatistics:
        """Return the counts since construction, and the current agreement."""
        with self._lock:
            agreement = {name: monitor.agreement for name, monitor in self._monitors.items()}
            counts = self._counts
            return CascadeStatistics(
                counts["local"], counts["teacher"], counts["failure"], agreement, self._is_forwarding_all
            )

    def close(self) -> None:
        """Wait for the requests in flight, so that their answers are logged."""
        self.teacher.client.stop_retries()
        self._executor.shutdown(cancel_futures=True)
        self.teacher.client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _is_forwarding_all(self) -> bool:
        return self.decider is None or any(monitor.is_alarmed for monitor in self._monitors.values())

    def _get_sample_rate(self) -> float:
        if self._is_forwarding_all:
            return 1.0
        needs_more_samples = any(monitor.needs_more_samples for monitor in self._monitors.values())
        return self._sample_rate * (_WARNING_SAMPLE_FACTOR if needs_more_samples else 1)

    def _route_rows(self, rows: Sequence[Row], decisions: list[Decision]) -> Generator[list[Future[Decision | None]]]:
        """Replace local `decisions` with final ones. Yields each round of teacher requests for the caller to await."""
        index = 0
        is_teacher_responding = True
        while index < len(rows):
            futures: dict[int, Future[Decision | None]] = {}
            round_end = min(index + _MAX_ROWS_PER_ROUND, len(rows))
            forwarded_count = 0
            while index < round_end and len(futures) < self._concurrency:
                local = extend_labels(decisions[index], self.protocol) if self._has_new_labels else decisions[index]
                is_sampled = self._random.random() < self._get_sample_rate()
                if is_sampled or any(answer.abstained for answer in local.answers.values()):
                    forwarded_count += 1
                    if is_teacher_responding:
                        futures[index] = self._executor.submit(self._ask_teacher, rows[index], local, is_sampled)
                # Until the teacher answers, this is the result.
                if self._is_forwarding_all:
                    decisions[index] = convert_to_abstention(local, self.protocol)
                else:
                    decisions[index] = replace(local, source="local")
                index += 1
            if futures:
                try:
                    yield list(futures.values())
                finally:
                    for future in futures.values():
                        future.cancel()
                is_teacher_responding = any(future.done() and not future.cancelled() for future in futures.values())
            answered_count = self._collect_answers(futures, decisions)
            with self._lock:
                self._counts["failure"] += forwarded_count - answered_count
        with self._lock:
            for decision in decisions:
                self._counts[decision.source or "local"] += 1

    def _collect_answers(self, futures: dict[int, Future[Decision | None]], decisions: list[Decision]) -> int:
        answered_count = 0
        for index, future in futures.items():
            if future.cancelled() or not future.done():
                self._log_warning(f"The teacher did not answer within teacher_timeout, {self._timeout:g} seconds.")
            elif decision := future.result():
                decisions[index] = decision
                answered_count += 1
        return answered_count

    def _ask_teacher(self, row: Row, local: Decision, is_sampled: bool) -> Decision | None:
        row = apply_trained_instruction(row, self.decider, self.protocol)
        try:
            targets = self.teacher.label_row(row)
        except RemoteError as error:
            self._log_warning(f"The teacher is unavailable: {error}")
            return None
        except InputError as error:  # its message can quote the client's text, which must stay out of the log
            self._log_warning(f"The teacher rejected a request or returned an invalid answer ({type(error).__name__}).")
            return None
        decision = build_teacher_decision(targets, self.protocol)
        if is_sampled:
            self._record_agreement(local, decision)
        if self._log_file is not None:
            try:
                append_row(self._log_file, build_record(row, targets, self.protocol, "teacher", is_sampled))
            except OSError as error:
                self._log_warning(f"A teacher answer was not logged: {error}")
        return decision

    def _record_agreement(self, local: Decision, teacher: Decision) -> None:
        with self._lock:
            for name, monitor in self._monitors.items():
                if local.answers[name].abstained:
                    continue
                was_alarmed = monitor.is_alarmed
                monitor.add_sample(answers_agree(local.answers[name], teacher.answers[name]))
                if monitor.is_alarmed and not was_alarmed:
                    logger.warning(
                        "Agreement with the teacher on %r has fallen below %g. Forwarding every request to the "
                        "teacher until it recovers. Retrain on the logged rows.",
                        name,
                        monitor.min_agreement,
                    )
                elif was_alarmed and not monitor.is_alarmed:
                    logger.warning("Agreement with the teacher on %r has recovered.", name)

    def _add_reply(self, row: Row, decision: Decision, max_new_tokens: int) -> Decision:
        reply = self.find_reply(decision)
        if reply is None and self.decider:
            request = {"instruction": row.instruction, "input": row.input}
            reply = self.decider.reply(request, get_reply_label(decision), max_new_tokens=max_new_tokens)
        return replace(decision, reply=reply)

    def _log_warning(self, message: str) -> None:
        """An outage fails every request, so warnings are rate-limited."""
        if time.monotonic() >= self._next_warning_time:
            self._next_warning_time = time.monotonic() + _LOG_INTERVAL_SECONDS
            logger.warning(message)


def _resolve_protocol(protocol: Protocol | str | os.PathLike[str] | None, decider: Decider | None) -> Protocol:
    if protocol is None:
        if decider is None:
            raise InputError("a teacher with no checkpoint needs a protocol. Pass --protocol FILE.")
        return decider.protocol
    if not isinstance(protocol, Protocol):
        protocol = load_protocol(os.fspath(protocol))
    if decider is None:
        return protocol
    trained_questions = decider.protocol.questions
    if list(protocol.questions) != list(trained_questions):
        raise InputError(f"protocol must have the checkpoint's questions: {format_list(list(trained_questions))}.")
    for name, trained in trained_questions.items():
        question = protocol.questions[name]
        keeps_labels = set(trained.labels) <= set(question.labels)
        if trained.type == "score":  # another level would renumber the others
            keeps_labels = trained.labels == question.labels
        if question.type != trained.type or not keeps_labels:
            raise InputError(
                f"protocol's question {name!r} must be a {trained.type} with the checkpoint's labels: "
                f"{format_list(trained.labels)}."
            )
    return protocol
