import pytest

from finetune import Gate, InputError
from finetune.data.columns import Columns
from finetune.data.rows import parse_requests, read_rows
from tests.support import StubDecider

CALL = {"name": "rm", "arguments": {"path": "a"}}
REQUEST = {"role": "user", "content": "Remove a"}
IMAGE = {"type": "image", "source": {"type": "base64", "data": "QUJD" * 10_000}}
LANGCHAIN_CALL = {"type": "tool_call", "id": "1", "name": "ls", "args": {}}


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ({"role": "user", "content": [{"type": "text", "text": "See"}, IMAGE]}, "User: See\n [image]"),
        ({"role": "user", "content": [{"type": "tool_result", "content": [IMAGE]}]}, "Tool: [image]"),
        ({"role": "user", "content": [{"type": "new", "data": "Yes"}]}, 'Tool: {"data": "Yes", "type": "new"}'),
        (
            {"role": "assistant", "content": [{"type": "server_tool_use", "name": "search", "input": {"q": "a"}}]},
            'Call: search {"q": "a"}',
        ),
        ({"type": "web_search_call", "id": "1", "status": "ok"}, 'Tool: {"status": "ok", "type": "web_search_call"}'),
        ({"role": "assistant", "content": [LANGCHAIN_CALL], "tool_calls": [LANGCHAIN_CALL]}, "Call: ls {}"),
        ({"role": "assistant", "refusal": "No"}, "Assistant: No"),
        (
            {"role": "assistant", "tool_calls": [{"name": "ls", "arguments": "{"}]},
            r'Call: ls {"unparsed": "{\"arguments\": \"{\", \"name\": \"ls\"}"}',
        ),
    ],
)
def test_gate_describes_an_unfamiliar_item_and_logs_what_it_read(tmp_path, item, expected):
    path = tmp_path / "log.jsonl"
    decider = StubDecider("CONFIRM")
    assert Gate(decider, log=path).check(CALL, [item, REQUEST])
    expected_input = f'{expected}\nUser: Remove a\nProposed call: rm {{"path": "a"}}'
    assert decider.requests[0]["input"] == expected_input
    assert [row.input for row in read_rows(str(path), Columns(), labelled=True)] == [expected_input]


def test_gate_marks_a_shortened_description():
    decider = StubDecider("CONFIRM")
    assert Gate(decider).check(CALL, [REQUEST, {"type": "image_generation_call", "result": "A" * 100_000}])
    assert "more characters]" in decider.requests[0]["input"] and len(decider.requests[0]["input"]) < 700


def test_unknown_key_in_an_earlier_call_renders_unchanged_for_the_gate():
    decider = StubDecider("CONFIRM")
    assert Gate(decider).check(CALL, [{"role": "assistant", "tool_calls": [{"name": "ls", "params": "a"}]}, REQUEST])
    assert decider.requests[0]["input"].startswith("Call: ls {}\nUser: Remove a")


@pytest.mark.parametrize("part", [IMAGE, {"type": "tool_use", "name": "ls", "params": {"path": "a"}}])
def test_trace_that_would_lose_content_is_an_error(part):
    with pytest.raises(InputError):
        parse_requests([{"messages": [{"role": "assistant", "content": [part]}, REQUEST], "call": CALL}])
