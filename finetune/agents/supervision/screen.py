"""A run's state, and the low-cost check that decides at each step whether to call the supervisor."""

import logging
import re
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from finetune.schema.decision import SupportsDecide
from finetune.text.conversation import Turn, build_call_turn, format_transcript
from finetune.text.toolcalls import ToolCall
from finetune.utils.sanitize import convert_to_text

logger = logging.getLogger(__name__)

CONTINUE = "[CONTINUE]"
STEER = "[STEER]"
ABORT = "[ABORT]"
_ERROR_PATTERN = re.compile(
    r'\W*(\w*error\b|exception\b|traceback\b|fatal\b|exitcode: [1-9])(?!"?: (null|false))', re.IGNORECASE
)
_RECENT_EVENT_COUNT = 3
_MAX_EVENT_CHARACTERS = 160
_MAX_GOAL_CHARACTERS = 300
_USER_ROLES = ("user", "human")


class RunState:
    """Counters and recent events of one run. Its formatted text is model input, so checkpoints depend on it."""

    def __init__(self) -> None:
        self.goal = ""
        self.step_count = 0
        self.error_count = 0
        self.repeat_count = 0
        self._action_counts: Counter[str] = Counter()
        self._recent_turns: deque[Turn] = deque(maxlen=_RECENT_EVENT_COUNT)

    def add_event(self, event: Mapping[str, Any]) -> bool:
        """Record an event, and return whether it completes one of the agent's steps.

        Args:
            event: `role` and `content`, plus `tool` and `arguments` for a call.
        """
        turn = convert_event(event)
        if turn.role == "system":
            return False
        if not self.goal:
            self.goal = turn.text
            return False
        self._recent_turns.append(Turn(turn.role, truncate_text(turn.text, _MAX_EVENT_CHARACTERS)))
        if turn.role not in (*_USER_ROLES, "tool"):
            self.step_count += 1
            self.repeat_count = self._action_counts[turn.text]
            self._action_counts[turn.text] += 1
        if turn.role not in (*_USER_ROLES, "assistant", "call") and _ERROR_PATTERN.match(turn.text[:200]):
            self.error_count += 1
        return turn.role not in (*_USER_ROLES, "call")

    @property
    def status_line(self) -> str:
        return (
            f"Step {self.step_count}. Errors so far: {self.error_count}. "
            f"This action was made {self.repeat_count} times before."
        )

    def build_request(self) -> dict[str, str]:
        """Return the input of the screen's model, for training and inference. Its length is bounded."""
        return {
            "instruction": f"Goal: {truncate_text(self.goal, _MAX_GOAL_CHARACTERS)}",
            "input": f"{format_transcript(list(self._recent_turns))}\n{self.status_line}",
        }


def convert_event(event: Mapping[str, Any]) -> Turn:
    role = convert_to_text(event.get("role")).lower()
    if event.get("tool") and role != "tool":
        arguments: Any = event.get("arguments")
        return build_call_turn(ToolCall(event["tool"], arguments))
    return Turn(role, convert_to_text(event.get("content")))


def truncate_text(text: str, max_characters: int) -> str:
    return text if len(text) <= max_characters else f"{text[:max_characters]} [...]"


@dataclass(frozen=True)
class Screen:
    """The escalation policy. Each criterion that is not None can call the supervisor, which alone ends a run.

    Attributes:
        decider: A model trained with the `supervise` protocol. An error or an abstention escalates.
        max_errors: Escalate when the run has more error results than this.
        max_repeats: Escalate when the current action has occurred more often than this before.
        max_steps: Escalate at every step past this count.
        alarm_level: The decider's label applies only if 1 - P(CONTINUE) exceeds this threshold.
        review_every: Escalate at this interval in steps. Most failed runs are long but have no error or repeat.
    """

    decider: SupportsDecide | None = None
    max_errors: int | None = 1
    max_repeats: int | None = 1
    max_steps: int | None = None
    alarm_level: float = 0.0
    review_every: int | None = None

    def __call__(self, state: RunState) -> str:
        """Return `CONTINUE`, or the label with which to call the supervisor."""
        rule_label = STEER if self._exceeds_limit(state) or self._is_review_due(state) else CONTINUE
        if self.decider is None:
            return rule_label
        try:
            decision = self.decider.decide(state.build_request())
        except (OSError, ValueError) as error:
            logger.warning("The screen's decider failed, so the supervisor is called: %s", error)
            return STEER
        if decision.abstained:
            return STEER
        if decision.matches(CONTINUE) or 1 - decision.probabilities[CONTINUE] <= self.alarm_level:
            return rule_label
        return decision.label

    def _exceeds_limit(self, state: RunState) -> bool:
        counts_and_limits = [
            (state.error_count, self.max_errors),
            (state.repeat_count, self.max_repeats),
            (state.step_count, self.max_steps),
        ]
        return any(limit is not None and count > limit for count, limit in counts_and_limits)

    def _is_review_due(self, state: RunState) -> bool:
        return bool(self.review_every and state.step_count and state.step_count % self.review_every == 0)
