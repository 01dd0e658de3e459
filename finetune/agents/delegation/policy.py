"""Decides when to block the main agent's edits. It is a cost control, not a safeguard, so it fails open."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from finetune.agents.delegation.approval import Manifest, normalize_task_type
from finetune.errors import InputError
from finetune.schema.decision import SupportsDecide

logger = logging.getLogger(__name__)

LEVELS = ("off", "conservative", "balanced", "aggressive")
FILE_THRESHOLD = 5
EDIT_THRESHOLD = 10
_CONSERVATIVE_MULTIPLIER = 2
NEW_FILE = "new_file"
LEVEL_VARIABLE = "DECISION_TOKENS_DELEGATION"
WORKER_VARIABLE = "DECISION_TOKENS_WORKER"


@dataclass(frozen=True)
class Edit:
    """A proposed change to one file.

    Attributes:
        path: The file.
        places: The replacement count of a search and replace.
        creates: Whether the file is new.
    """

    path: str
    places: int = 1
    creates: bool = False


@dataclass
class DelegationState:
    """A session's counters. Only `blocked_paths` persists across turns."""

    task_type: str = ""
    edited_paths: list[str] = field(default_factory=list)
    edit_count: int = 0
    block_count: int = 0
    delegated_paths: list[str] = field(default_factory=list)
    blocked_paths: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {
            "task_type": self.task_type,
            "files": self.edited_paths,
            "edits": self.edit_count,
            "stops": self.block_count,
            "delegated": self.delegated_paths,
            "stopped": self.blocked_paths,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> DelegationState:
        return cls(
            task_type=stored["task_type"],
            edited_paths=stored["files"],
            edit_count=stored["edits"],
            block_count=stored["stops"],
            delegated_paths=stored["delegated"],
            blocked_paths=stored["stopped"],
        )


@dataclass
class Policy:
    """Counts the main agent's edits, and blocks those that an approved worker should make.

    Attributes:
        manifest: The approved task types of each model.
        model: The worker model's name in `manifest`.
        task_type: A task type, or a decider that classifies the user's request as one.
        level: One of `LEVELS`. `DECISION_TOKENS_DELEGATION` overrides it.
        worker_is_up: Returns whether the worker is reachable.
        state: The session's counters.
    """

    manifest: Manifest
    model: str
    task_type: str | SupportsDecide = "edit"
    level: str = "aggressive"
    worker_is_up: Callable[[], bool] = lambda: True
    state: DelegationState = field(default_factory=DelegationState)

    def __post_init__(self) -> None:
        self.level = (os.environ.get(LEVEL_VARIABLE) or self.level).lower()
        if self.level not in LEVELS:
            raise InputError(f"level (or {LEVEL_VARIABLE}) must be one of {', '.join(LEVELS)}, got {self.level!r}.")
        if isinstance(self.task_type, str):
            self.state.task_type = normalize_task_type(self.task_type)

    def start_turn(self, request: str = "") -> str:
        """Reset the counters for a new turn.

        Args:
            request: The user's message, which a decider classifies.

        Returns:
            An instruction for the main agent's prompt, or "" if nothing can be delegated.
        """
        self.state = DelegationState(self._classify_request(request), blocked_paths=self.state.blocked_paths)
        if not (self._is_enabled and self.approves(self.state.task_type) and self.worker_is_up()):
            return ""
        multiplier = _CONSERVATIVE_MULTIPLIER if self.level == "conservative" else 1
        file_count = FILE_THRESHOLD * multiplier
        edit_count = EDIT_THRESHOLD * multiplier
        return (
            f"Hand mechanical changes of at least {file_count} files or {edit_count} edit calls to the `delegate` tool."
        )

    def check(self, edits: Sequence[Edit] | Edit) -> str:
        """Check a tool call before it runs, and count its edits unless it is blocked.

        Args:
            edits: The changes that the call would make.

        Returns:
            The reason for blocking the call, or "" if it may run.
        """
        if not self._is_enabled or self.level == "conservative":
            return ""
        state = self.state
        edits = [edits] if isinstance(edits, Edit) else edits
        task_types = {os.path.abspath(edit.path): NEW_FILE if edit.creates else state.task_type for edit in edits}
        paths = [path for path in task_types if self.approves(task_types[path]) and path not in state.delegated_paths]
        edited_paths = sorted({*state.edited_paths, *paths})
        edit_count = state.edit_count + sum(edit.places for edit in edits if os.path.abspath(edit.path) in paths)
        is_large = len(edited_paths) >= FILE_THRESHOLD or edit_count >= EDIT_THRESHOLD
        if self.level == "balanced":
            blocked = paths if is_large and not state.block_count else []
            advice = "If it needs your judgement, make the edit again"
        else:
            blocked = [
                path for path in paths if is_large or path in state.blocked_paths or task_types[path] == NEW_FILE
            ]
            advice = "You may edit it after that"
        if not blocked or not self.worker_is_up():
            state.edited_paths = edited_paths
            state.edit_count = edit_count
            return ""
        state.block_count += 1
        state.blocked_paths = sorted({*state.blocked_paths, *blocked})
        return f"Stopped: hand the change to {', '.join(blocked)} to the `delegate` tool. {advice}."

    def note_delegated(self, paths: Iterable[str]) -> None:
        """Mark `paths` as delegated, which unblocks them. Call it after a failed delegation too."""
        absolute_paths = {os.path.abspath(path) for path in paths}
        self.state.delegated_paths = sorted({*self.state.delegated_paths, *absolute_paths})
        self.state.blocked_paths = sorted(set(self.state.blocked_paths) - absolute_paths)

    def approves(self, task_type: str) -> bool:
        """Return whether the manifest approves the worker model for `task_type`."""
        return self.manifest.approves(self.model, task_type)

    def _classify_request(self, request: str) -> str:
        """Return the turn's task type, or "" if the decider fails or abstains."""
        if isinstance(self.task_type, str):
            return normalize_task_type(self.task_type)
        if not self._is_enabled:
            return ""
        try:
            decision = self.task_type.decide(request)
            return "" if decision.abstained else normalize_task_type(decision.label)
        except (OSError, ValueError) as error:
            logger.warning("The task_type decider failed, so this turn's edits are not delegated: %s", error)
            return ""

    @property
    def _is_enabled(self) -> bool:
        return self.level != "off" and not os.environ.get(WORKER_VARIABLE)
