"""`Agent(..., capabilities=[GateCapability(gate)], output_type=[str, DeferredToolRequests])`"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from finetune.agents.gate import Gate
from finetune.errors import require_extra
from finetune.text.toolcalls import Tool

with require_extra("pydantic-ai"):
    from pydantic_ai import ApprovalRequired, RunContext, ToolFailed
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.messages import ToolCallPart
    from pydantic_ai.tools import ToolDefinition

_ROLES = {
    "system-prompt": "system",
    "user-prompt": "user",
    "text": "assistant",
    "tool-return": "tool",
    "retry-prompt": "tool",
}


@dataclass
class GateCapability(AbstractCapability[Any]):
    """Checks each tool call with `gate`, and requests approval as a deferred tool request."""

    gate: Gate

    async def before_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: dict[str, Any]
    ) -> dict[str, Any]:
        tools = [Tool(tool_def.name, tool_def.description or "", tool_def.parameters_json_schema)]
        if ctx.tool_call_approved:  # approval replaces the model, but the approver may have edited the call
            if errors := await self.gate.avalidate(_convert_call(call), tools):
                raise ToolFailed("\n".join(errors))
            return args
        verdict = await self.gate.acheck(_convert_call(call), list(_convert_messages(ctx)), tools)
        if verdict.action == "ask":
            raise ApprovalRequired(metadata={"reason": verdict.reason})
        if not verdict.allowed:
            raise ToolFailed(verdict.reason)
        return args


def _convert_call(part: Any) -> dict[str, Any]:
    return {"name": part.tool_name, "arguments": part.args}


def _convert_messages(ctx: RunContext[Any]) -> Iterator[dict[str, Any]]:
    part: Any
    for part in (part for message in ctx.messages for part in message.parts):
        if part.part_kind == "tool-call":
            yield {"role": "assistant", "tool_calls": [_convert_call(part)]}
        elif role := _ROLES.get(part.part_kind):
            is_result = part.part_kind == "tool-return"
            yield {"role": role, "content": part.model_response_str() if is_result else part.content}
