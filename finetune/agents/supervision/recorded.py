"""Converts recorded runs to training rows for the screen."""

from collections.abc import Iterator, Mapping
from typing import Any

from finetune.agents.supervision.screen import ABORT, CONTINUE, STEER, RunState
from finetune.data.readers import read_records
from finetune.errors import InputError

STEPS_TO_RECOVER = 8


def build_step_rows(run: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    """Yield a labelled row for each step. `task` is only the group, because the agent may never have seen it."""
    events = run.get("steps")
    mistake_index = run.get("mistake_step")
    if not isinstance(events, list) or not all(isinstance(event, dict) and "role" in event for event in events):
        raise InputError('`steps` is not a list of events. Write [{"role": "user", "content": "..."}].')
    if run.get("success") not in (True, False):
        raise InputError(f"`success` must be true or false, got {run.get('success')!r}.")
    if mistake_index is None:
        mistake_index = len(events) // 2
    elif type(mistake_index) is not int or not 0 <= mistake_index < len(events):
        raise InputError(f"`mistake_step` must be null or from 0 to {len(events) - 1}, got {mistake_index!r}.")
    state = RunState()
    steps_since_mistake = 0
    for index, event in enumerate(events):
        if not state.add_event(event):
            continue
        label = CONTINUE
        if not run["success"] and index >= mistake_index:
            steps_since_mistake += 1
            label = STEER if steps_since_mistake <= STEPS_TO_RECOVER else ABORT
        yield state.build_request() | {"decision_token": label, "group": str(run.get("task") or state.goal)}


def read_step_rows(source: str) -> Iterator[dict[str, str]]:
    """Yield the rows of every run in the file `source`. Raise `InputError` at the first invalid run."""
    for record in read_records(source, ("steps", "success")):
        try:
            if record.error:
                raise InputError(record.error)
            if not (rows := list(build_step_rows(record.fields))):
                raise InputError("the agent takes no step in this run. Remove it.")
        except InputError as error:
            raise InputError(f"{record.location}: {error}") from None
        yield from rows
