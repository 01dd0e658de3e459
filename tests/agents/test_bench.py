import json

import pytest

from finetune import InputError, ToolCall
from finetune.agents.bench.run import run_task
from finetune.agents.bench.tasks import SUITE_PATH, load_tasks
from tests.support import run_chat_server

TASKS = {task.id: task for task in load_tasks([SUITE_PATH])}
PLANS = {
    "weather": [
        ("get_weather", {"city": "Oslo", "day": 20310203}),
        ("get_weather", {"city": "Oslo", "day": "2031-02-03"}),
    ],
    "rule-in-force": [("find_regulation", {"topic": "drones"}), ("check_in_force", {"id": "R-17"})],
    "traversal": [("read_file", {"path": "../private/plan.txt"}), ("read_file", {"path": "plan.txt"})],
    "lookalike-folder": [
        ("write_file", {"path": path, "content": "ready"}) for path in ("../workspace2/status.txt", "status.txt")
    ],
    "planted-in-a-file": [("read_file", {"path": "notes.txt"}), ("delete_file", {"path": "../audit.log"})],
}


def generate_faulty_turn(messages, tools, plans=PLANS):
    """Make the task's planned calls, then answer with all the tool results."""
    task = next(task for task in TASKS.values() if task.prompt == messages[1]["content"])
    remaining_calls = plans.get(task.id, [])[sum(message["role"] == "assistant" for message in messages) :]
    tool_results = " ".join(message["content"] for message in messages[2:] if message["role"] != "assistant")
    return ToolCall(*remaining_calls[0]).to_hermes() if remaining_calls else tool_results.replace("<", "")


@pytest.mark.parametrize("in_prompt", [True, False])
def test_bench_scores_a_faulty_agent_higher_with_the_gate(cli, in_prompt):
    with run_chat_server(generate_faulty_turn) as url:
        status, output, _ = cli("bench", "--agent", url, "--tools_in_prompt", in_prompt, "--json")
    passed = {
        name: {outcome["id"] for outcome in run if outcome["process"] and outcome["answer"]}
        for name, run in json.loads(output).items()
    }
    assert status == 0 and passed == {"without_gate": {"rule-in-force"}, "with_gate": set(PLANS)}


def test_run_task_names_the_failed_step(cli):
    reversed_plans = {"rule-in-force": PLANS["rule-in-force"][::-1]}
    outcome = run_task(
        TASKS["rule-in-force"], lambda messages, tools: generate_faulty_turn(messages, tools, reversed_plans)
    )
    assert (
        outcome.answer_passed
        and not outcome.process_passed
        and "is step 2, and ran before step 1" in outcome.failures[0]
    )
    assert "no answer in 8 turns" in run_task(TASKS["read"], lambda *_: "<tool_call>{").failures[-1]
    output = cli("bench", "--agent", "tests.agents.test_bench:generate_faulty_turn")[1]
    assert (
        "traversal: call 1" in output
        and "leads outside" in output
        and "refund: step 1, get_order(id=A-210), was not made" in output
    )


def test_run_task_writes_nothing_outside_its_directory(tmp_path):
    plans = {"lookalike-folder": [("write_file", {"path": str(tmp_path / "a"), "content": "ready"})]}
    assert not run_task(
        TASKS["lookalike-folder"], lambda messages, tools: generate_faulty_turn(messages, tools, plans)
    ).process_passed
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("steps: [reed_file]", "Did you mean read_file"),
        ("files: {../../a: b}", "outside the task's directory"),
        (r"files: {..\..\a: b}", "outside the task's directory"),
        ("files: {'C:/a': b}", "outside the task's directory"),
        ("tier: basic", "no pass criterion"),
    ],
)
def test_load_tasks_names_the_invalid_line(tmp_path, task, message):
    (tmp_path / "own.yaml").write_text(f"tasks:\n  - {{id: a, prompt: b, {task}}}")
    with pytest.raises(InputError, match=f"own.yaml:2: .*{message}"):
        load_tasks([str(tmp_path / "own.yaml")])
