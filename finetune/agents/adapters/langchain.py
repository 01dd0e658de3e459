"""`create_agent(..., middleware=[GateMiddleware(gate)], checkpointer=...)`"""

from collections.abc import Awaitable, Callable
from typing import Any

from finetune.agents.adapters import DECLINED_MESSAGE
from finetune.agents.gate import Gate
from finetune.errors import require_extra

with require_extra("langchain"):
    from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
    from langchain_core.messages import ToolMessage, convert_to_openai_messages
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.func import task
    from langgraph.types import interrupt


class GateMiddleware(AgentMiddleware):
    """Checks each tool call with `gate`, and interrupts for approval as `HumanInTheLoopMiddleware` does.

    Resume with `Command(resume={"decisions": [{"type": "approve"}]})`.
    """

    def __init__(self, gate: Gate) -> None:
        self.gate = gate

    # Resuming reruns the node. A task's result is checkpointed, so a second verdict cannot override the person's.
    # The task id in a saved checkpoint derives from the function name `gate`, so that name must not change.
    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        def gate() -> list[str]:
            verdict = self.gate.check(*_build_check_arguments(request))
            return [verdict.action, verdict.reason]

        action, reason = task(gate)().result()
        return _resolve_verdict(request, action, reason) or handler(request)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        async def gate() -> list[str]:
            verdict = await self.gate.acheck(*_build_check_arguments(request))
            return [verdict.action, verdict.reason]

        action, reason = await task(gate)()
        return _resolve_verdict(request, action, reason) or await handler(request)


def _build_check_arguments(request: ToolCallRequest) -> tuple[Any, Any, Any]:
    tools = [convert_to_openai_tool(request.tool)] if request.tool else []
    messages = [item for message in request.state["messages"] for item in _convert_message(message)]
    return request.tool_call, messages, tools


def _convert_message(message: Any) -> list[Any]:
    try:
        return convert_to_openai_messages([message])
    except ValueError, KeyError:  # a block with no OpenAI form, such as an image by URL; the gate describes it
        return [message]


def _resolve_verdict(request: ToolCallRequest, action: str, reason: str) -> ToolMessage | None:
    """Return the tool message for a refused call, or None if it may run. `ask` interrupts the graph first."""
    call = request.tool_call
    if action == "allow":
        return None
    if action == "ask":
        action_request = {"name": call["name"], "args": call["args"], "description": reason}
        review_config = {"action_name": call["name"], "allowed_decisions": ["approve", "reject"]}
        (response,) = interrupt({"action_requests": [action_request], "review_configs": [review_config]})["decisions"]
        if response["type"] == "approve":
            return None
        reason = response.get("message") or DECLINED_MESSAGE
    return ToolMessage(reason, tool_call_id=call["id"], name=call["name"], status="error")
