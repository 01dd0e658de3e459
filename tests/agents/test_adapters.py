"""Each framework with a scripted model. A runner returns whether approval was requested, and the tool result."""

import asyncio
from functools import partial

import pytest

from finetune import Gate, RemoteDecider
from tests.support import StubDecider, reserve_closed_port


def create_recording_tool(removed_paths):
    def remove(path: str, force: bool = False) -> str:
        """Remove a file."""
        removed_paths.append(path)
        return "removed"

    return remove


async def run_langchain(gate, remove, arguments, approve, synchronous=False):
    from langchain.agents import create_agent
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.types import Command

    from finetune.agents.adapters.langchain import GateMiddleware

    class Model(GenericFakeChatModel):
        def bind_tools(self, *_, **__):
            return self

    model = Model(messages=iter([AIMessage("", tool_calls=[{"name": "remove", "args": arguments, "id": "1"}]), "done"]))
    agent = create_agent(model, [remove], middleware=[GateMiddleware(gate)], checkpointer=InMemorySaver())
    invoke = partial(asyncio.to_thread, agent.invoke) if synchronous else agent.ainvoke
    config = {"configurable": {"thread_id": "1"}}
    state = await invoke({"messages": "Remove a"}, config)
    if was_asked := "__interrupt__" in state:
        state = await invoke(Command(resume={"decisions": [{"type": "approve" if approve else "reject"}]}), config)
    return was_asked, state["messages"][-2].content


async def run_pydantic_ai(gate, remove, arguments, approve):
    from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from finetune.agents.adapters.pydantic_ai import GateCapability

    def model(messages, _):
        return ModelResponse([ToolCallPart("remove", arguments, "1") if len(messages) == 1 else TextPart("done")])

    outputs = [str, DeferredToolRequests]
    agent = Agent(FunctionModel(model), tools=[remove], capabilities=[GateCapability(gate)], output_type=outputs)
    result = await agent.run("Remove a")
    if was_asked := isinstance(result.output, DeferredToolRequests):
        answers = DeferredToolResults(approvals={"1": approve})
        result = await agent.run(message_history=result.all_messages(), deferred_tool_results=answers)
    return was_asked, str(result.all_messages()[-2].parts[0].content)


async def run_openai_agents(gate, remove, arguments, approve):
    from agents import Agent, Runner, function_tool, set_tracing_disabled
    from agents.testing import ScriptedModel, assistant_message, function_call

    from finetune.agents.adapters.openai_agents import gated

    set_tracing_disabled(True)
    model = ScriptedModel([[function_call("remove", arguments, call_id="1")], [assistant_message("done")]])
    agent = Agent("a", model=model, tools=[gated(function_tool(remove), gate)])
    result = await Runner.run(agent, "Remove a")
    if was_asked := bool(result.interruptions):
        state = result.to_state()
        (state.approve if approve else state.reject)(result.interruptions[0])
        result = await Runner.run(agent, state)
    return was_asked, result.to_input_list()[-2]["output"]


async def run_mcp(gate, remove, arguments, approve, **options):
    from mcp import Client
    from mcp.server import MCPServer
    from mcp_types import ElicitResult

    from finetune.agents.adapters.mcp import GateExtension

    was_asked = []

    async def respond_to_elicitation(_, params):
        was_asked.append(params.message)
        return ElicitResult(action="accept" if approve else "decline")

    server = MCPServer("files", extensions=[GateExtension(gate, lambda: server.list_tools())])
    server.add_tool(remove)
    async with Client(server, elicitation_callback=respond_to_elicitation, **options) as client:
        result = await client.call_tool("remove", arguments)
    return bool(was_asked), result.content[0].text


RUNNERS = {
    "langchain": run_langchain,
    "langchain, synchronous": partial(run_langchain, synchronous=True),
    "pydantic_ai": run_pydantic_ai,
    "openai_agents": run_openai_agents,
    "mcp": run_mcp,
    "mcp, earlier protocol": partial(run_mcp, mode="legacy"),
}


@pytest.fixture(params=RUNNERS)
def run_framework(request):
    def run_framework(decider, approve=False, path="a", force=False, **rules):
        removed_paths = []
        arguments = {"path": path, "force": force}
        return removed_paths, *asyncio.run(
            RUNNERS[request.param](Gate(decider, **rules), create_recording_tool(removed_paths), arguments, approve)
        )

    run_framework.sees_conversation = "mcp" not in request.param
    return run_framework


def test_adapter_runs_a_confirmed_call(run_framework):
    decider = StubDecider("CONFIRM")
    assert run_framework(decider) == (["a"], False, "removed")
    (request,) = decider.requests
    assert (
        request["input"]
        == "User: Remove a\n" * run_framework.sees_conversation + 'Proposed call: remove {"force": false, "path": "a"}'
    )
    assert "Remove a file." in request["instruction"]


def test_adapter_returns_a_refusal_as_the_tool_result(run_framework):
    removed_paths, was_asked, tool_result = run_framework(StubDecider("REJECT"))
    assert not removed_paths and not was_asked and "rejected" in tool_result
    removed_paths, was_asked, tool_result = run_framework(StubDecider("CONFIRM"), path="../a", allowed_folders=["."])
    assert not removed_paths and not was_asked and "argument path" in tool_result


def test_adapter_validates_arguments_before_framework_coercion(run_framework):
    removed_paths, _, tool_result = run_framework(StubDecider("CONFIRM"), approve=True, force="yes")
    assert not removed_paths and "not of type boolean" in tool_result


def test_adapter_resumes_with_the_approval_decision(run_framework):
    assert run_framework(StubDecider("QUERY_MORE"), approve=True) == (["a"], True, "removed")
    assert run_framework(StubDecider("QUERY_MORE", "CONFIRM"), approve=False)[:2] == ([], True)


def test_adapter_asks_when_the_server_is_unreachable(run_framework):
    with reserve_closed_port() as url:
        assert run_framework(RemoteDecider(url))[:2] == ([], True)
        assert run_framework(RemoteDecider(url), on_error="refuse")[:2] == ([], False)


@pytest.mark.parametrize("streamed", [False, True])
def test_openai_agents_shows_earlier_calls_and_results(streamed):
    from agents import Agent, AgentHooks, Runner, function_tool, set_tracing_disabled
    from agents.testing import ScriptedModel, assistant_message, function_call

    from finetune.agents.adapters.openai_agents import gated

    class RecordingHooks(AgentHooks):
        async def on_llm_start(self, *_):
            events.append("model")

        async def on_tool_end(self, *_):
            events.append("tool")

    @function_tool
    def read() -> str:
        return "a is stale"

    async def run_agent(agent_input):
        if not streamed:
            return await Runner.run(agent, agent_input)
        result = Runner.run_streamed(agent, agent_input)
        async for _ in result.stream_events():
            pass
        return result

    async def run_and_approve():
        result = await run_agent("Tidy up")
        state = result.to_state()
        state.approve(result.interruptions[0])
        await run_agent(state)

    set_tracing_disabled(True)
    events = []
    removed_paths = []
    decider = StubDecider("QUERY_MORE")
    remove_call = function_call("remove", {"path": "a", "force": False}, call_id="2")
    model = ScriptedModel([[function_call("read", {}, call_id="1")], [remove_call], [assistant_message("done")]])
    tools = [read, gated(function_tool(create_recording_tool(removed_paths)), Gate(decider))]
    agent = Agent("a", model=model, tools=tools, hooks=RecordingHooks())
    asyncio.run(run_and_approve())
    assert removed_paths == ["a"]
    assert events == ["model", "tool", "model", "tool", "model"]
    assert {request["input"] for request in decider.requests} == {
        'User: Tidy up\nCall: read {}\nTool: a is stale\nProposed call: remove {"force": false, "path": "a"}'
    }


def test_langchain_reads_a_block_that_has_no_openai_form():
    from types import SimpleNamespace

    from langchain_core.messages import HumanMessage

    from finetune.agents.adapters.langchain import _build_check_arguments

    image = {"type": "image", "source": {"type": "url", "url": "a.png"}}
    state = {"messages": [HumanMessage([{"type": "text", "text": "Remove it"}, image])]}
    call, messages, _ = _build_check_arguments(SimpleNamespace(tool=None, tool_call={"name": "remove"}, state=state))
    decider = StubDecider("CONFIRM")
    assert Gate(decider).check(call, messages)
    assert decider.requests[0]["input"].startswith("User: Remove it\n [image]\n")
