"""Computes a manifest, the task types approved for each model, from measured runs."""

import json
import math
import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from finetune.data.readers import read_records
from finetune.errors import InputError, format_excerpt
from finetune.utils.atomic_io import write_file_atomically
from finetune.utils.sanitize import convert_to_text
from finetune.utils.versioned_json import read_versioned_json

FORMAT_VERSION = 1
MIN_PASS_RATE = 0.9
MIN_PRICED_TASKS = 29  # the fewest tasks that can establish MIN_PASS_RATE
FIELDS = ("model", "task_type", "task_id", "passed", "cost", "baseline_cost")
_BOOLEAN_WORDS = dict.fromkeys(("true", "yes", "pass", "passed", "1", "1.0"), True)
_BOOLEAN_WORDS |= dict.fromkeys(("false", "no", "fail", "failed", "0", "0.0"), False)
_MAX_COST = 1e100


@dataclass(frozen=True)
class Attempt:
    """One run of a worker on a task."""

    model: str
    task_type: str
    task_id: str
    passed: bool
    cost: float
    baseline_cost: float | None
    """None if the main agent's cost for the task is unknown."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "task_type": self.task_type,
            "task_id": self.task_id,
            "passed": self.passed,
            "cost": self.cost,
            "baseline_cost": self.baseline_cost,
        }

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Attempt:
        """Parse a row of a log or a spreadsheet. Raise `InputError` for a missing or invalid field."""
        cells = {name: convert_to_text(fields.get(name)) for name in FIELDS}
        is_unpriced = "baseline_cost" in fields and fields["baseline_cost"] is None
        if is_unpriced:
            del cells["baseline_cost"]
        if missing_names := [name for name, text in cells.items() if not text]:
            raise InputError(f"the run has no {', '.join(missing_names)}. Each run needs {', '.join(FIELDS)}.")
        if cells["passed"].lower() not in _BOOLEAN_WORDS:
            raise InputError(f"passed must be true or false, got {format_excerpt(cells['passed'])}.")
        return cls(
            model=cells["model"],
            task_type=normalize_task_type(cells["task_type"]),
            task_id=cells["task_id"].casefold(),
            passed=_BOOLEAN_WORDS[cells["passed"].lower()],
            cost=_parse_cost("cost", cells["cost"]),
            baseline_cost=None if is_unpriced else _parse_cost("baseline_cost", cells["baseline_cost"]),
        )


@dataclass(frozen=True)
class Approval:
    """The evidence for one model on one task type."""

    approved: bool
    lower_bound: float
    cost_ratio: float | None
    task_count: int
    passed_count: int
    additional_task_count: int
    """How many new tasks must all pass for `lower_bound` to reach `MIN_PASS_RATE`."""
    reasons: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {
            "approved": self.approved,
            "lower_bound": self.lower_bound,
            "cost_ratio": self.cost_ratio,
            "tasks": self.task_count,
            "passed": self.passed_count,
            "more_runs": self.additional_task_count,
            "reasons": self.reasons,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Approval:
        return cls(
            approved=stored["approved"],
            lower_bound=stored["lower_bound"],
            cost_ratio=stored["cost_ratio"],
            task_count=stored["tasks"],
            passed_count=stored["passed"],
            additional_task_count=stored["more_runs"],
            reasons=stored["reasons"],
        )


@dataclass(frozen=True)
class Manifest:
    """Approvals by model name and task type."""

    models: dict[str, dict[str, Approval]]

    def approves(self, model: str, task_type: str) -> bool:
        """Return whether `model`, in any letter case, is approved for `task_type`."""
        for name, approvals in self.models.items():
            if name.casefold() == model.casefold():
                approval = approvals.get(normalize_task_type(task_type))
                return approval is not None and approval.approved is True
        return False

    @classmethod
    def from_runs(cls, source: str | os.PathLike[str]) -> Manifest:
        """Compute a manifest from measured runs.

        Args:
            source: A data file with the columns in `FIELDS`.

        Raises:
            InputError: If the file is unreadable or empty, or has invalid rows.
        """
        runs: defaultdict[tuple[str, str], list[Attempt]] = defaultdict(list)
        model_names: dict[str, str] = {}  # a failure logged under another letter case must still count
        for attempt in _read_attempts(os.fspath(source)):
            model = model_names.setdefault(attempt.model.casefold(), attempt.model)
            runs[model, attempt.task_type].append(attempt)
        models: dict[str, dict[str, Approval]] = {}
        for (model, task_type), attempts in runs.items():
            models.setdefault(model, {})[task_type] = _compute_approval(attempts)
        return cls(models)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Manifest:
        """Read the manifest at `path`.

        Raises:
            InputError: If the file is unreadable, is not a manifest or is from a later release.
        """
        fix = "Write a manifest with `finetune approve --output_file` to a new path."
        return read_versioned_json(Path(path), FORMAT_VERSION, cls.from_dict, fix)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the manifest to `path` atomically.

        Raises:
            InputError: If `path` exists and is not a manifest. It is left unchanged.
        """
        path = Path(path)
        if path.exists():
            self.load(path)
        write_file_atomically(path, json.dumps(self.to_dict(), indent=1).encode())

    def to_dict(self) -> dict[str, Any]:
        models = {
            model: {task_type: approval.to_dict() for task_type, approval in approvals.items()}
            for model, approvals in self.models.items()
        }
        return {"format_version": FORMAT_VERSION, "models": models}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Manifest:
        models = {
            model: {task_type: Approval.from_dict(approval) for task_type, approval in approvals.items()}
            for model, approvals in stored["models"].items()
        }
        return cls(models)


def normalize_task_type(text: str) -> str:
    """Return `rename_symbol` for both a decider's `[RENAME_SYMBOL]` and a log's `rename symbol`."""
    return "_".join(text.strip("[] ").lower().split())


def _compute_approval(runs: list[Attempt]) -> Approval:
    from finetune.stats.bounds import compute_upper_bound  # imports scipy, which `Manifest.load` does not need

    # Repeats of a task are not independent, so each task counts once, and passes only if all of its runs did.
    task_count = len({run.task_id for run in runs})
    failed_count = len({run.task_id for run in runs if not run.passed})
    passed_count = task_count - failed_count

    def compute_lower_bound(additional_count: int) -> float:
        return 1 - float(compute_upper_bound(failed_count, task_count + additional_count))

    lower_bound = compute_lower_bound(0)
    additional_count = bisect_left(range(30 * (failed_count + 1)), MIN_PASS_RATE, key=compute_lower_bound)
    priced_task_count = len({run.task_id for run in runs if run.baseline_cost})
    cost_ratio = _compute_cost_ratio(runs) if priced_task_count else None
    reasons = []
    if additional_count:
        reasons.append(
            f"{passed_count} of {task_count} distinct tasks passed, which bounds the pass rate at {lower_bound:.3f}, "
            f"under {MIN_PASS_RATE}. It needs {additional_count} more runs on new tasks, all passing."
        )
    if priced_task_count < min(task_count, MIN_PRICED_TASKS):
        reasons.append(
            f"{priced_task_count} of {task_count} distinct tasks have a baseline_cost above 0, and {MIN_PRICED_TASKS} "
            "must. Measure the main agent on the same tasks."
        )
    if cost_ratio and cost_ratio > 1 and not math.isclose(cost_ratio, 1):
        reasons.append(f"It cost {cost_ratio:.4g} times the baseline. More runs like these will not help.")
    return Approval(not reasons, lower_bound, cost_ratio, task_count, passed_count, additional_count, reasons)


def _compute_cost_ratio(runs: list[Attempt]) -> float:
    """Mean cost over mean baseline. Runs with no `baseline_cost` can raise the ratio, and never lower it."""
    priced_runs = [run for run in runs if run.baseline_cost is not None]
    mean_cost = max(fmean(run.cost for run in priced_runs), fmean(run.cost for run in runs))
    return mean_cost / fmean(run.baseline_cost or 0 for run in priced_runs)


def _read_attempts(source: str) -> Iterator[Attempt]:
    errors = []
    row_count = 0
    for record in read_records(source, FIELDS):
        row_count += 1
        try:
            if record.error:
                raise InputError(record.error)
            yield Attempt.from_dict(record.fields)
        except InputError as error:
            errors.append(f"{record.location}: {error}")
    if errors:
        raise InputError("\n".join(errors))
    if not row_count:
        raise InputError(f"{source}:1: there are no runs. Check that this is the right file.")


def _parse_cost(name: str, text: str) -> float:
    with suppress(ValueError):
        if 0 <= (cost := float(text)) < _MAX_COST:
            return cost
    raise InputError(
        f"{name} must be a non-negative number, got {format_excerpt(text)}. Use a decimal point and no unit."
    )
