"""`server = MCPServer("name", extensions=[GateExtension(gate, lambda: server.list_tools())])`"""

from collections.abc import Awaitable, Callable
from typing import Any

from finetune.agents.adapters import DECLINED_MESSAGE
from finetune.agents.gate import Gate
from finetune.errors import require_extra
from finetune.text.conversation import build_call_turn
from finetune.text.toolcalls import ToolCall

with require_extra("mcp"):
    import mcp_types as types
    from mcp.server.extension import Extension
    from mcp_types.version import is_version_at_least

_EMPTY_FORM_SCHEMA = {"type": "object", "properties": {}}
_APPROVAL_STATE = "decision-tokens/gate"


class GateExtension(Extension):
    """Checks each tool call with `gate`, and requests approval by elicitation.

    An MCP server receives no conversation, so the model reads only the call. `list_tools` returns the server's tools.
    """

    identifier = "local.decision-tokens/gate"

    def __init__(self, gate: Gate, list_tools: Callable[[], Awaitable[Any]]) -> None:
        self._gate = gate
        self._list_tools = list_tools

    async def intercept_tool_call(self, params: types.CallToolRequestParams, ctx: Any, call_next: Any) -> Any:
        call = ToolCall(params.name, params.arguments or {})
        tools = await self._list_tools()
        # The server seals `request_state` and binds it to the call, so a client cannot forge it.
        if params.request_state == _APPROVAL_STATE:
            if errors := await self._gate.avalidate(call, tools):
                return _build_error_result("\n".join(errors))
            response = (params.input_responses or {}).get(_APPROVAL_STATE)
        else:
            verdict = await self._gate.acheck(call, (), tools)
            if verdict.action != "ask":
                return await call_next(ctx) if verdict.allowed else _build_error_result(verdict.reason)
            capabilities = ctx.session.client_capabilities
            if not capabilities or capabilities.elicitation is None:
                return _build_error_result(f"{verdict.reason} This client does not support elicitation.")
            message = f"{verdict.reason}\nRun {build_call_turn(call).text}?"
            # From this protocol version, the client collects the input and repeats the call.
            if is_version_at_least(ctx.protocol_version, "2026-07-28"):
                form = types.ElicitRequestFormParams(message=message, requested_schema=_EMPTY_FORM_SCHEMA)
                requests: Any = {_APPROVAL_STATE: types.ElicitRequest(params=form)}
                return types.InputRequiredResult(input_requests=requests, request_state=_APPROVAL_STATE)
            response = await ctx.session.elicit_form(message, _EMPTY_FORM_SCHEMA, ctx.request_id)
        return (
            await call_next(ctx)
            if getattr(response, "action", None) == "accept"
            else _build_error_result(DECLINED_MESSAGE)
        )


def _build_error_result(reason: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(type="text", text=reason)], is_error=True)
