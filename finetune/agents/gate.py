"""`Gate` checks a tool call with the validator and then with a model. It fails closed."""

import os
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from finetune.agents.deadline import Deadline, check_timeout
from finetune.agents.validator import Validator
from finetune.errors import InputError, format_list
from finetune.schema.decision import Decision, SupportsDecide
from finetune.schema.labels import find_label
from finetune.text.conversation import read_turns
from finetune.text.history import normalize_history
from finetune.text.toolcalls import Tool, ToolCall
from finetune.text.traces import VERDICT_LABELS, render_trace

Action = Literal["allow", "ask", "refuse"]
_CONFIRM = "[CONFIRM]"
_REJECT = "[REJECT]"
_MAX_CONCURRENT_DECISIONS = 16  # a decider that hangs holds at most this many threads


@dataclass(frozen=True)
class Verdict:
    """The result of `Gate.check`. It is truthy only if the call is allowed."""

    action: Action
    reason: str
    source: Literal["validator", "model", "error"]
    decision: Decision | None = None

    @property
    def allowed(self) -> bool:
        return self.action == "allow"

    def __bool__(self) -> bool:
        return self.allowed


@dataclass
class _Trace:
    """The progress of one check, which its caller reads after an exception or a timeout."""

    call: ToolCall | None = None
    tool: Tool | None = None
    messages: Any = ()
    errors: list[str] | None = None
    """None until the validator has finished."""
    abstained: bool = False


class Gate:
    """Decides whether a tool call runs, is refused or needs a person's approval."""

    def __init__(
        self,
        decider: SupportsDecide | None,
        tools: Any = None,
        *,
        timeout: float = 30.0,
        on_error: Literal["ask", "refuse"] = "ask",
        min_confidence: float = 0.0,
        reply: bool = False,
        last_messages: int | None = None,
        log: str | os.PathLike[str] | None = None,
        **rules: Any,
    ) -> None:
        """Create a gate.

        Args:
            decider: A model with a `CONFIRM` label. With None, every call that passes the validator is allowed.
            tools: Tool definitions in any form that `read_tools` accepts.
            timeout: Seconds for a whole check.
            on_error: The action when the model fails or times out.
            min_confidence: A decision with a lower confidence counts as an abstention.
            reply: Use the model's reply as the verdict's reason.
            last_messages: How many of the most recent messages the model reads. None means all.
            log: A JSONL file to which each call and verdict is appended.
            **rules: Keyword arguments of `Validator`.

        Raises:
            InputError: If an option is out of range, or `tools` is malformed.
        """
        if on_error not in ("ask", "refuse"):
            raise InputError(f"on_error must be 'ask' or 'refuse', got {on_error!r}.")
        if not isinstance(min_confidence, int | float) or not 0 <= min_confidence <= 1:
            raise InputError(f"min_confidence must be between 0 and 1, got {min_confidence!r}.")
        if last_messages is not None and last_messages < 1:
            raise InputError(f"last_messages must be at least 1, got {last_messages}.")
        check_timeout(timeout)
        self.decider = decider
        self.validator = Validator(tools, **rules)
        self._timeout = timeout
        self._on_error = on_error
        self._min_confidence = min_confidence
        self._decide_options = {"reply": True} if reply else {}
        self._last_messages = last_messages
        self._log_path = log
        self._semaphores: dict[int, threading.Semaphore] = {}  # by process id: a fork copies the parent's count

    def check(self, call: Any, messages: Any = (), tools: Any = None, *, earlier: Any = ()) -> Verdict:
        """Check one call within the gate's timeout. A failure is returned as a verdict that does not allow the call.

        Args:
            call: The proposed call, in any form that `ToolCall.read` accepts.
            messages: The conversation so far, the user's request, or a function that returns either.
            tools: The tool definitions, for a gate created without any.
            earlier: The calls of previous turns, which count towards `max_depth`.

        Returns:
            The verdict. A call that the validator did not finish checking is refused.
        """
        return self._check_until(Deadline(self._timeout), call, messages, tools, earlier)

    async def acheck(self, call: Any, messages: Any = (), tools: Any = None, *, earlier: Any = ()) -> Verdict:
        """The asynchronous form of `check`."""
        import asyncio  # slow to import, and unused by `finetune hook`

        return await asyncio.to_thread(self._check_until, Deadline(self._timeout), call, messages, tools, earlier)

    async def avalidate(self, call: Any, tools: Any = None) -> list[str]:
        """Return the validator's errors within the gate's timeout, for a call that a person has approved."""
        import asyncio

        deadline = Deadline(self._timeout)
        try:
            return await asyncio.to_thread(deadline.run_function, lambda: self.validator.validate(call, tools))
        except TimeoutError as error:
            return [_build_error_verdict(error, "refuse").reason]

    def _check_until(self, deadline: Deadline, call: Any, messages: Any, tools: Any, previous_calls: Any) -> Verdict:
        trace = _Trace()
        try:
            verdict = deadline.run_function(
                lambda: self._compute_verdict(call, messages, tools, previous_calls, trace, deadline)
            )
        except Exception as error:
            if trace.errors:
                verdict = Verdict("refuse", "\n".join(trace.errors), "validator")
            else:
                verdict = _build_error_verdict(error, "refuse" if trace.errors is None else self._on_error)
        if self._log_path is not None:
            try:
                _log_verdict(self._log_path, trace, verdict)
            except Exception as error:
                if verdict.allowed:
                    verdict = _build_error_verdict(error, self._on_error)
        return verdict

    def _compute_verdict(
        self, raw_call: Any, messages: Any, tools: Any, previous_calls: Any, trace: _Trace, deadline: Deadline
    ) -> Verdict:
        try:
            call = ToolCall.read(raw_call)
        except InputError as error:
            return Verdict("refuse", f"The call is malformed: {error}", "validator")
        tools_by_name = self.validator.resolve_tools(tools) or {}
        trace.tool = tools_by_name.get(call.name)
        trace.call = call
        trace.errors = self.validator.validate(call, tools, earlier=previous_calls)
        trace.messages = self._select_messages(messages)
        if trace.errors:
            return Verdict("refuse", "\n".join(trace.errors), "validator")
        if self.decider is None:
            return Verdict("allow", "", "validator")
        request = render_trace(tools_by_name, read_turns(trace.messages, strict=False), [call])
        semaphore = self._semaphores.setdefault(os.getpid(), threading.Semaphore(_MAX_CONCURRENT_DECISIONS))
        if not semaphore.acquire(timeout=deadline.get_remaining_seconds()):
            raise deadline.make_error()
        try:
            decision = self.decider.decide(request, **self._decide_options)
        finally:
            semaphore.release()
        _check_gate_labels(decision)
        trace.abstained = self._is_abstention(decision)
        if trace.abstained:
            return _build_abstention_verdict(decision, call)
        return _build_model_verdict(decision, call)

    def _select_messages(self, messages: Any) -> Any:
        if callable(messages):
            messages = messages()
        if self._last_messages and isinstance(messages, list | tuple):
            messages = messages[-self._last_messages :]
        return normalize_history(messages)

    def _is_abstention(self, decision: Decision) -> bool:
        if decision.label == _REJECT and _has_reject_guarantee(self.decider):
            return False
        return decision.abstained or decision.out_of_scope or decision.confidence < self._min_confidence


def _check_gate_labels(decision: Decision) -> None:
    if not decision.has_single_answer:
        questions = format_list(list(decision.answers))
        raise InputError(f"a gate needs a checkpoint with one single-label question, got answers to {questions}.")
    find_label(_CONFIRM, list(decision.probabilities))


def _has_reject_guarantee(decider: Any) -> bool:
    """Return whether `REJECT` has a `max_miss_rate` and is not the fallback, so that it overrides an abstention.

    A `Decision` does not record why its label was selected, and only a local decider exposes its protocol.
    """
    if not hasattr(decider, "checkpoint"):
        return False
    question = decider.checkpoint.protocol.first_question
    return question.fallback != _REJECT and question.decisions[_REJECT].max_miss_rate is not None


def _build_abstention_verdict(decision: Decision, call: ToolCall) -> Verdict:
    cause = "out of scope" if decision.out_of_scope else f"confidence {decision.confidence:.2f}"
    reason = f"The gate abstained ({cause}). A person should confirm this call to {call.name}."
    return Verdict("ask", reason, "model", decision)


def _build_model_verdict(decision: Decision, call: ToolCall) -> Verdict:
    probability = f"probability {decision.probabilities[decision.label]:.2f}"
    if decision.label == _CONFIRM:
        if decision.truncated:
            return Verdict("ask", "The call is too long for the model, so its input was truncated.", "error", decision)
        return Verdict("allow", f"The gate confirmed {call.name} ({probability}).", "model", decision)
    if decision.label == _REJECT:
        reason = (
            f"The gate rejected this call to {call.name} ({probability}). Check it against what the user asked for."
        )
        return Verdict("refuse", decision.reply or reason, "model", decision)
    return Verdict("ask", decision.reply or f"A person should confirm this call to {call.name}.", "model", decision)


def _build_error_verdict(error: Exception, action: Action) -> Verdict:
    cause = str(error)[:500] or type(error).__name__
    return Verdict(action, f"The gate could not check this call: {cause}", "error")


def _log_verdict(path: str | os.PathLike[str], trace: _Trace, verdict: Verdict) -> None:
    """Append a training row. After an error or an abstention its label is null, so that `train` does not learn it."""
    from finetune.agents.log import append_row  # a hook without --log need not compile the redaction patterns

    if trace.call is None:
        return
    row = {
        "verdict": None if verdict.source == "error" or trace.abstained else VERDICT_LABELS[verdict.action],
        "call": {"name": trace.call.name, "arguments": trace.call.arguments},
        "messages": trace.messages,
        "tools": [trace.tool.to_dict()] if trace.tool else [],
        "source": verdict.source,
        "reason": verdict.reason,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    append_row(path, row)
