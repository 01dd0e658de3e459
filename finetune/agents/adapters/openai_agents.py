"""`Agent(..., tools=[gated(tool, gate) for tool in tools])`"""

import copy
import inspect
from dataclasses import dataclass, field
from typing import Any

from finetune.agents.gate import Gate, Verdict
from finetune.errors import require_extra
from finetune.text.toolcalls import Tool, ToolCall

with require_extra("openai-agents"):
    from agents import AgentHooks, FunctionTool, RunContextWrapper, ToolGuardrailFunctionOutput, ToolInputGuardrail

_STATE_ATTRIBUTE = "_decision_tokens_state"
_HISTORY_ATTRIBUTE = "_decision_tokens_history"


@dataclass
class _RunState:
    """What is known about the pending calls of one run, by call id."""

    histories: dict[str, list[Any]] = field(default_factory=dict)
    verdicts: dict[str, tuple[dict[str, Any], Verdict]] = field(default_factory=dict)


def _get_run_state(context: RunContextWrapper[Any]) -> _RunState:
    """`usage` is the only public object that a run shares with its tools' contexts and copies into `to_state()`."""
    state: _RunState = vars(context.usage).setdefault(_STATE_ATTRIBUTE, _RunState())
    return state


class _HistoryHooks(AgentHooks[Any]):
    """Records the model's input and output, and forwards every event to the agent's own hooks.

    A tool's context holds only the run's initial input. The SDK gives later calls and results to hooks alone.
    """

    def __init__(self, hooks: Any) -> None:
        self._hooks = hooks or AgentHooks()
        for name in dir(AgentHooks):
            if name.startswith("on_") and name not in vars(_HistoryHooks):
                setattr(self, name, getattr(self._hooks, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_hooks"), name)

    async def on_llm_start(self, context: Any, agent: Any, system_prompt: str | None, input_items: list[Any]) -> None:
        previous_items = vars(context).get(_HISTORY_ATTRIBUTE, context.turn_input)
        for item in previous_items:
            _get_run_state(context).histories.pop(item.get("call_id"), None)
        history = list(input_items)
        if not any(item.get("role") == "user" for item in history):  # a server-side conversation sends only new items
            history = previous_items + [item for item in history if item not in previous_items]
        setattr(context, _HISTORY_ATTRIBUTE, history)
        await self._hooks.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        output_items = response.to_input_items()
        history = vars(context).get(_HISTORY_ATTRIBUTE, context.turn_input) + output_items
        setattr(context, _HISTORY_ATTRIBUTE, history)
        for item in output_items:
            if item.get("type") == "function_call":
                _get_run_state(context).histories[item["call_id"]] = history
        await self._hooks.on_llm_end(context, agent, response)


async def _evaluate_setting(setting: Any, *arguments: Any) -> bool:
    """Evaluate a tool setting that is a boolean, a function or a coroutine function."""
    result = setting(*arguments) if callable(setting) else setting
    return bool(await result if inspect.isawaitable(result) else result)


def gated(tool: FunctionTool, gate: Gate) -> FunctionTool:
    """Wrap a function tool with a gate.

    The agent's `hooks` are wrapped at run time, so that the gate receives the run's earlier calls and results.

    Args:
        tool: The tool, which is not modified. Its own guardrails and approval rule still apply.
        gate: Checks each call.

    Returns:
        A copy of `tool`.
    """
    tools = [Tool(tool.name, tool.description, tool.params_json_schema)]

    async def is_enabled(context: RunContextWrapper[Any], agent: Any) -> bool:
        """The only callback of a tool that gets the agent before the model is called."""
        if hasattr(agent, "hooks") and not isinstance(agent.hooks, _HistoryHooks):
            agent.hooks = _HistoryHooks(agent.hooks)
        return await _evaluate_setting(tool.is_enabled, context, agent)

    async def check_call(context: RunContextWrapper[Any], arguments: Any, call_id: str) -> Verdict:
        history = _get_run_state(context).histories.get(call_id, context.turn_input)
        return await gate.acheck({"name": tool.name, "arguments": arguments}, history, tools)

    async def needs_approval(context: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str) -> bool:
        verdict = await check_call(context, arguments, call_id)
        if verdict.action == "ask":
            return True
        if verdict.allowed and await _evaluate_setting(tool.needs_approval, context, arguments, call_id):
            return True
        _get_run_state(context).verdicts[call_id] = arguments, verdict
        return False

    async def run_guardrail(data: Any) -> ToolGuardrailFunctionOutput:
        """Runs after approval, and sees the arguments as they were written."""
        context = data.context
        call = {"name": tool.name, "arguments": context.tool_arguments}
        checked_arguments, verdict = _get_run_state(context).verdicts.pop(context.tool_call_id, (None, None))
        reason = "\n".join(await gate.avalidate(call, tools))
        if not reason:
            if verdict is None or checked_arguments != ToolCall.read(call).arguments:
                verdict = await check_call(context, context.tool_arguments, context.tool_call_id)
            approved = verdict.action == "ask" and context.is_tool_approved(tool.name, context.tool_call_id)
            reason = "" if verdict.allowed or approved else verdict.reason
        return ToolGuardrailFunctionOutput.reject_content(reason) if reason else ToolGuardrailFunctionOutput.allow()

    gated_tool = copy.copy(tool)
    gated_tool.is_enabled = is_enabled
    gated_tool.needs_approval = needs_approval
    gated_tool.tool_input_guardrails = [ToolInputGuardrail(run_guardrail, "gate"), *(tool.tool_input_guardrails or ())]
    return gated_tool
