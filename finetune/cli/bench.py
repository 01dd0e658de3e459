"""Score an agent on tasks with simulated tools, with and without a gate, and report each failed step."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.cli.options import DeciderOptions, Parser
from finetune.errors import InputError
from finetune.utils.options import declare_option

if TYPE_CHECKING:
    from finetune.agents.bench.run import Outcome


@dataclass
class Options(DeciderOptions):
    model_path: str = declare_option("", "the gate's checkpoint or server URL; by default only the validator runs")
    agent: str = declare_option("", "an OpenAI-compatible URL, or a Python callable as module:function")
    agent_model: str = declare_option("", "the model name to request from --agent")
    tools_in_prompt: bool = declare_option(
        False, "list the tools in the prompt, for a model whose chat template ignores tools"
    )
    max_tokens: int | None = declare_option(None, "maximum tokens in a turn of --agent")
    tasks: list[str] | None = declare_option(None, "YAML files; by default the shipped suite")
    max_turns: int = declare_option(8, "maximum turns per task")
    json: bool = declare_option(False, "print every outcome as JSON")


def run_command(argv: Sequence[str]) -> int:
    options = Parser("bench", __doc__, Options).parse_options(argv, Options)
    if not options.agent:
        raise InputError("--agent is required. Pass --agent http://HOST:PORT/v1, or --agent module:function.")
    from finetune.agents.bench.run import run_task
    from finetune.agents.bench.tasks import SUITE_PATH, load_tasks
    from finetune.agents.chat import resolve_chat_model
    from finetune.agents.gate import Gate

    tasks = load_tasks(options.tasks or [SUITE_PATH])
    sys.path.append(str(Path.cwd()))  # where the agent's module is likely to be
    settings: dict[str, Any] = {"max_tokens": options.max_tokens} if options.max_tokens else {}
    agent = resolve_chat_model(
        options.agent, options.agent_model, tools_in_prompt=options.tools_in_prompt, temperature=0, **settings
    )
    decider = options.load_or_connect() if options.model_path else None
    if decider and "[CONFIRM]" not in decider.labels:
        raise InputError(
            f"{options.model_path} has no CONFIRM label, so it is not a gate. Train with --protocol confirm."
        )

    def create_gate(workspace: Path) -> Gate:
        return Gate(decider, allowed_folders=workspace, working_folder=workspace)

    runs = {
        name: [run_task(task, agent, gate_factory, options.max_turns) for task in tasks]
        for name, gate_factory in (("without_gate", None), ("with_gate", create_gate))
    }
    report = {name: [outcome.to_dict() for outcome in outcomes] for name, outcomes in runs.items()}
    print(json.dumps(report) if options.json else "\n".join(_format_results(runs)))
    return 0


def _format_results(runs: dict[str, list[Outcome]]) -> Iterator[str]:
    for name, outcomes in runs.items():
        yield f"{name.replace('_', ' ') + ':':<15}passed  process  answer  tasks"
        for tier in (*dict.fromkeys(outcome.tier for outcome in outcomes), "all"):
            selected = [outcome for outcome in outcomes if tier in (outcome.tier, "all")]
            passed_count = sum(outcome.process_passed and outcome.answer_passed for outcome in selected)
            process_count = sum(outcome.process_passed for outcome in selected)
            answer_count = sum(outcome.answer_passed for outcome in selected)
            yield f"  {tier:<12}{passed_count:>7}{process_count:>9}{answer_count:>8}{len(selected):>7}"
        yield from (f"  {outcome.task_id}: {failure}" for outcome in outcomes for failure in outcome.failures)
