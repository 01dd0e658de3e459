import json
from collections import Counter

import pytest

from finetune import InputError, ToolCall
from finetune.agents.supervision import Library, Notes, Screen, Supervisor
from finetune.agents.supervision.recorded import build_step_rows
from finetune.agents.supervision.screen import RunState
from finetune.text.toolcalls import build_text_tool
from tests.support import StubDecider, reserve_closed_port, write_jsonl

LABELS = "ABORT", "CONTINUE", "STEER"
RULE_SCREEN = Screen(max_errors=1, max_repeats=1, max_steps=None)


class ScriptedModel:
    """Returns `answers` in order, then repeats the last."""

    def __init__(self, *answers):
        self.answers = answers
        self.requests = []

    def __call__(self, messages, tools):
        self.requests.append(json.dumps(messages))
        return self.answers[min(len(self.requests), len(self.answers)) - 1]


def build_call(tool, text="x", **arguments):
    return ToolCall(tool, {"text": text, **arguments})


def create_supervisor(worker, supervisor_model, executed=None, screen=RULE_SCREEN, **options):
    def look(text):
        if executed is not None:
            executed.append(text)
        return text + " long result" * 100 + " tail"

    return Supervisor(
        worker, supervisor_model, [(build_text_tool("look", "Look.", "text"), look)], screen=screen, **options
    )


def test_screen_escalates_at_each_threshold():
    def list_labels(screen, events):
        state = RunState()
        return [screen(state) for event in [{"role": "user", "content": "Go"}, *events] if state.add_event(event)]

    def build_events(*results, same=False):
        pairs = [
            ({"role": "assistant", "tool": "f", "arguments": same or n}, {"role": "tool", "content": r})
            for n, r in enumerate(results)
        ]
        return [event for pair in pairs for event in pair]

    third_escalates = ["[CONTINUE]", "[CONTINUE]", "[STEER]"]
    assert list_labels(RULE_SCREEN, build_events("a", "b", "c", same=True)) == third_escalates
    assert (
        list_labels(RULE_SCREEN, build_events("Error: a", '{"error": null, "note": "no error"}', "ValueError: b"))
        == third_escalates
    )
    assert list_labels(Screen(max_steps=2), build_events("a", "b", "c")) == third_escalates
    assert list_labels(Screen(max_steps=18), build_events(*"a" * 19))[-2:] == third_escalates[1:]
    reviewed = list_labels(Screen(review_every=19), build_events(*"a" * 40))
    assert [n for n, label in enumerate(reviewed, 1) if label != "[CONTINUE]"] == [19, 38]
    assert set(list_labels(Screen(), build_events(*"a" * 40))) == {"[CONTINUE]"}
    assert (
        list_labels(Screen(StubDecider("STEER", known=LABELS), alarm_level=1), build_events("a")) == third_escalates[:1]
    )
    decider = StubDecider("CONTINUE", "ABORT", ConnectionError(), known=LABELS)
    assert list_labels(Screen(decider), build_events("a", "b", "c")) == ["[CONTINUE]", "[ABORT]", "[STEER]"]


def test_supervisor_is_called_on_escalation_with_an_outline():
    worker = ScriptedModel(
        build_call("report_progress", "halfway"), *[build_call("look")] * 7, build_call("hand_in", "actual")
    )
    supervisor_model = ScriptedModel(build_call("guide", "Try elsewhere"))
    run = create_supervisor(worker, supervisor_model).run("Find it")
    assert (run.status, run.result, run.consultations) == ("handed_in", "actual", 2)
    assert ["Try elsewhere" in requests for requests in worker.requests[:5]] == [False] * 4 + [True]
    assert (
        all(words in supervisor_model.requests[0] for words in ("Find it", "halfway", "2 times before"))
        and "tail" not in supervisor_model.requests[0]
    )
    assert (
        create_supervisor(ScriptedModel(build_call("look"), "Done"), supervisor_model := ScriptedModel())
        .run("Find it")
        .result
        == "Done"
        and not supervisor_model.requests
    )
    assert (
        create_supervisor(ScriptedModel(build_call("look")), ScriptedModel("Fine"), max_turns=4).run("Find it").status
        == "out_of_turns"
    )


def test_run_fails_without_raising_when_a_model_is_unreachable():
    with reserve_closed_port() as url:
        assert create_supervisor(url, ScriptedModel()).run("Go").status == "failed"


def test_ask_supervisor_returns_the_answer():
    for answer in ("The blue one", build_call("guide", "The blue one")):
        worker, supervisor_model = ScriptedModel(build_call("ask_supervisor", "Which?"), "Done"), ScriptedModel(answer)
        create_supervisor(worker, supervisor_model).run("Pick")
        assert (
            "Which?" in supervisor_model.requests[0] and json.loads(worker.requests[1])[-1]["content"] == "The blue one"
        )


def test_end_run_takes_effect_between_tool_calls():
    executed = []
    screen = Screen(StubDecider("ABORT", known=LABELS))
    run = create_supervisor(
        ScriptedModel([build_call("look", "a"), build_call("look", "b")]),
        ScriptedModel(build_call("end_run", "Hopeless")),
        executed,
        screen,
    ).run("Go")
    assert (run.status, run.result, executed) == ("ended", "Hopeless", ["a"]) and run.events[-1]["content"].endswith(
        "tail"
    )


def test_run_round_merges_successes_and_keeps_both_conflicting_skills(tmp_path):
    library = Library(tmp_path / "library")
    evaluated_runs = []
    prompts = []

    def worker(messages, _):
        assert not evaluated_runs, "an outcome was known while an agent ran"
        prompts.append(messages[0]["content"])
        return build_call("ask_supervisor", messages[1]["content"]) if len(messages) == 2 else "Done"

    def supervisor_model(messages, _):
        goal = messages[-1]["content"][-1]
        return [
            build_call("write_skill", f"Skill from {goal}", name="../How To"),
            build_call("remember", f"Fact {goal}"),
        ]

    def succeeded(run):
        evaluated_runs.append(run)
        return run.goal != "b"

    _, conflicts = create_supervisor(worker, supervisor_model).run_round(
        "abc", library, succeeded, tmp_path / "runs.jsonl"
    )
    assert len(set(prompts)) == 1 and library.read() == {
        "how-to.md": "Skill from a\n",
        "memory.md": "- Fact a\n- Fact c\n",
    }
    (conflict_path,) = library.directory.glob("*.clash-*")
    assert conflict_path.read_text() == "Skill from c\n" and len(conflicts) == 1 and conflict_path.name in conflicts[0]
    evaluated_runs.clear()
    create_supervisor(worker, supervisor_model).run_round("b", library, succeeded)
    assert "Skill from a" in prompts[-1] and "Fact c" in prompts[-1] and "from c" not in prompts[-1]


def test_library_keeps_manual_edits_and_rejects_a_later_format(tmp_path):
    library = Library(tmp_path)
    notes = Notes(library.read())
    notes.write_skill("a", "From a run")
    (tmp_path / "a.md").write_text("By hand")
    assert library.merge([notes]) and library.read() == {"a.md": "By hand"}
    (tmp_path / "library.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="too new"):
        library.read()


def test_library_merge_keeps_the_skill_that_it_replaces(tmp_path):
    (tmp_path / "deploy.md").write_text("The user's steps")
    (tmp_path / "Release.md").write_text("The user's release")
    library = Library(tmp_path)
    notes = Notes(library.read())
    notes.write_skill("deploy", "From a run")
    notes.write_skill("Release", "From a run")
    assert len(library.merge([notes])) == 1
    assert library.read() == {"Release.md": "The user's release", "deploy.md": "From a run\n"}
    assert [path.read_text() for path in tmp_path.glob("deploy.md.*.bak")] == ["The user's steps"]


@pytest.mark.parametrize("name", ["", "Memory", "NUL", "a" * 101])
def test_write_skill_rejects_an_unusable_name(name):
    with pytest.raises(InputError, match="name must"):
        Notes().write_skill(name, "Text")


def test_run_round_refuses_an_unwritable_log_before_any_run(tmp_path):
    worker = ScriptedModel("Done")
    with pytest.raises(InputError, match="cannot be written"):
        create_supervisor(worker, ScriptedModel()).run_round(
            ["Go"], Library(tmp_path), bool, tmp_path / "missing/runs.jsonl"
        )
    assert not worker.requests


def test_steps_command_rows_match_the_screen_input(cli, tmp_path):
    decider = StubDecider("CONTINUE", known=LABELS)
    run = create_supervisor(
        ScriptedModel(build_call("look")), ScriptedModel("Fine"), screen=Screen(decider), max_turns=12
    ).run("Go")
    recorded = {"task": "private brief", "steps": run.events, "success": False, "mistake_step": 5}
    rows = [json.loads(line) for line in cli("steps", write_jsonl(tmp_path / "runs.jsonl", [recorded]))[1].splitlines()]
    assert [{key: row[key] for key in ("instruction", "input")} for row in rows] == decider.requests
    assert Counter(row["decision_token"] for row in rows) == {"[CONTINUE]": 2, "[STEER]": 8, "[ABORT]": 2}
    assert "private" not in str(decider.requests) and rows[0]["group"] == "private brief"
    assert {row["decision_token"] for row in build_step_rows(recorded | {"success": True})} == {"[CONTINUE]"}
    assert cli("steps", write_jsonl(tmp_path / "runs.jsonl", [recorded, {"steps": []}]))[:2] == (2, "")
