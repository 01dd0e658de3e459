"""Recorded runs replayed through three screens. Each run is scored by a model that never saw its task.

A screen's alarm level is the lowest at which at most 10% of the successful runs escalate, so each is a point on its
ROC curve. Who&When has no successes, and a model would learn only to recognise it, so it is never trained on.
"""

from hashlib import sha256
from itertools import count

import numpy as np
from common import read, run_parts, show, train, write

from finetune import Decider
from finetune.agents.supervision.recorded import build_step_rows
from finetune.agents.supervision.screen import CONTINUE, RunState, Screen
from finetune.agents.supervision.supervisor import COOLDOWN_STEPS

FLAGS = "--protocol", "supervise", "--group_column", "group", "--method", "head", "--decision_layer", 6


def get_fold(run):
    return sha256(run["task"].encode()).digest()[0] % 2


def compute_rule_scores(run):
    state = RunState()
    scores = [
        (max(state.error_count, state.repeat_count), state.step_count)
        for event in run["steps"]
        if state.add_event(event)
    ]
    return dict(zip(("rules", "step count"), np.array(scores).T, strict=True))


def count_supervisor_calls(alarms):
    call_count = 0
    cooldown_end_step = 0
    for step in np.flatnonzero(alarms):
        if step >= cooldown_end_step:
            call_count += 1
            cooldown_end_step = step + COOLDOWN_STEPS
    return call_count


def report_alarms(screen, runs, alarms):
    for name in ("tau", "tau_airline", "tau_retail", "who_and_when"):
        selected = [
            (run["success"], run_alarms)
            for run, run_alarms in zip(runs, alarms, strict=True)
            if run["file"].startswith(name)
        ]
        failed, passed = (
            [run_alarms for success, run_alarms in selected if success == expected] for expected in (False, True)
        )
        remaining_fractions = [
            1 - (run_alarms.argmax() + 1) / len(run_alarms) for run_alarms in failed if run_alarms.any()
        ]
        show(
            f"{screen}, {name}",
            caught=f"{len(remaining_fractions)}/{len(failed)}",
            false_alarms=f"{sum(map(np.any, passed))}/{len(passed)}",
            share_of_run_left=np.median(remaining_fractions or [0.0]),
            steps_consulting=sum(count_supervisor_calls(run_alarms) for _, run_alarms in selected)
            / sum(len(run_alarms) for _, run_alarms in selected),
        )


def read_runs(data):
    return [run | {"file": path.stem} for path in sorted((data / "trajectories").glob("*.jsonl")) for run in read(path)]


def combined(data, work):
    """The rules, and a review at an interval that is chosen on the other fold."""

    def compute_alarms(run, interval):
        state = RunState()
        return np.array(
            [Screen(review_every=interval)(state) != CONTINUE for event in run["steps"] if state.add_event(event)]
        )

    runs, intervals = read_runs(data), []
    for test_fold in (0, 1):
        passed = [run for run in runs if run["success"] and get_fold(run) != test_fold]
        intervals.append(next(n for n in count(1) if np.mean([compute_alarms(run, n).any() for run in passed]) <= 0.1))
    report_alarms(
        f"rules, and a review every {intervals} steps",
        runs,
        [compute_alarms(run, intervals[get_fold(run)]) for run in runs],
    )


def replay(data, work):
    runs = read_runs(data)
    tau = [run for run in runs if run["file"] != "who_and_when"]
    for test_fold in (0, 1):
        rows = [row for run in tau if get_fold(run) != test_fold for row in build_step_rows(run)]
        train(write(work / "steps.jsonl", rows), work / f"screen{test_fold}", *FLAGS)
        decider = Decider.from_pretrained(work / f"screen{test_fold}", compile=False)
        for run in (run for run in runs if get_fold(run) == test_fold):
            decisions = decider.decide_batch(
                {key: row[key] for key in ("instruction", "input")} for row in build_step_rows(run)
            )
            run["scores"] = compute_rule_scores(run) | {
                "trained": np.array([1 - d.probabilities[CONTINUE] for d in decisions])
            }
    for screen in ("rules", "step count", "trained"):
        max_scores = [run["scores"][screen].max() for run in tau if run["success"]]
        threshold = np.quantile(max_scores, 0.9, method="higher")
        report_alarms(f"{screen} over {threshold:.3g}", runs, [run["scores"][screen] > threshold for run in runs])


if __name__ == "__main__":
    run_parts(__doc__, [replay, combined])
