"""The chat client, against the responses and errors that providers send."""

import time
from email.utils import formatdate

import pytest

from finetune import InputError, RemoteError
from finetune.agents.chat import ChatModel, IncompleteResponseError, extract_text, take_turn
from tests.teacher.provider import HttpResponse, build_completion, build_error, respond_in_order, run_provider

MESSAGES = [{"role": "user", "content": "hello"}]
CALL = '<tool_call>{"name": "delete", "arguments": {}}</tool_call>'


@pytest.mark.parametrize(
    ("suffix", "expected_path"),
    [
        ("", "/v1/chat/completions"),
        ("/", "/v1/chat/completions"),
        ("/v1/", "/v1/chat/completions"),
        ("/v1beta/openai/", "/v1beta/openai/chat/completions"),
        ("/api/paas/v4/chat/completions", "/api/paas/v4/chat/completions"),
        ("/deployments/a?api-version=1", "/deployments/a/chat/completions?api-version=1"),
    ],
)
def test_base_url_keeps_its_path_and_empty_model_is_omitted(suffix, expected_path):
    with run_provider(lambda _: "hi") as provider:
        assert extract_text(ChatModel(provider.url + suffix)(MESSAGES)) == "hi"
    assert provider.paths == [expected_path]
    assert provider.bodies == [{"messages": MESSAGES}]


@pytest.mark.parametrize("header", [{"retry_after": "0.6"}, {"retry_after_ms": "600"}])
def test_rate_limit_is_retried_after_the_requested_delay(header):
    with run_provider(respond_in_order(build_error(429, **header), "hi")) as provider:
        start_time = time.monotonic()
        assert extract_text(ChatModel(provider.url)(MESSAGES)) == "hi"
    assert time.monotonic() - start_time >= 0.6
    assert len(provider.bodies) == 2


@pytest.mark.parametrize(
    ("response", "expected_request_count", "expected_message"),
    [
        (build_error(503, retry_after="0"), 3, "HTTP 503"),
        (build_error(429, retry_after=formatdate(time.time() + 36_000, usegmt=True)), 1, "rate-limiting"),
        (build_error(429, "insufficient_quota"), 1, "quota"),
        (build_error(401), 1, "CHAT_API_KEY"),
        (HttpResponse({"error": "overloaded"}), 1, "overloaded"),
    ],
)
def test_unavailable_provider_raises_remote_error(response, expected_request_count, expected_message):
    with run_provider(lambda _: response) as provider, pytest.raises(RemoteError, match=expected_message):
        ChatModel(provider.url, max_retries=2)(MESSAGES)
    assert len(provider.bodies) == expected_request_count


def test_rejected_parameters_are_replaced_once_for_all_requests():
    def respond(body):
        if "max_tokens" in body:
            return build_error(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
        if "temperature" in body:
            return build_error(400, "'temperature' does not support 0 with this model.")
        return "hi"

    with run_provider(respond) as provider:
        model = ChatModel(provider.url, "large", temperature=0, max_tokens=9)
        model(MESSAGES)
        model(MESSAGES)
    assert provider.bodies[2:] == [{"model": "large", "messages": MESSAGES, "max_completion_tokens": 9}] * 2
    assert (model.client.input_token_count, model.client.output_token_count) == (20, 4)


def test_unrelated_rejection_keeps_the_parameters():
    too_long = build_error(400, "the prompt about temperature is too long")
    with run_provider(respond_in_order(too_long, too_long, "hi")) as provider:
        model = ChatModel(provider.url, temperature=0)
        with pytest.raises(InputError, match="too long"):
            model(MESSAGES)
        model(MESSAGES)
    assert provider.bodies[-1]["temperature"] == 0


@pytest.mark.parametrize(
    "response",
    [build_completion(CALL, "length"), build_completion(CALL, "content_filter"), build_completion(None, refusal="no")],
)
def test_incomplete_response_raises_and_runs_no_tool(response):
    with run_provider(lambda _: response) as provider:
        model = ChatModel(provider.url)
        with pytest.raises(IncompleteResponseError):
            model(MESSAGES)
        (step,) = take_turn(model, list(MESSAGES), [], pytest.fail)
    assert step.result.startswith("Error:")
    assert not step.is_answer


@pytest.mark.parametrize(
    "response",
    [
        f"<think>I could run {CALL}, but no.</think>\nDone.",
        f'The 5" disk: {CALL}\n</think>\n\nDone.',
        f"Done. <think>{CALL}",
        {"role": "assistant", "content": f"<think>```\n{CALL}</think>Done."},
        {"role": "assistant", "content": [{"type": "thinking", "text": CALL}, {"type": "text", "text": "Done."}]},
        {"role": "assistant", "content": [{"type": "text", "text": f"<think>{CALL}</think>Done."}]},
    ],
)
def test_tool_call_in_reasoning_is_not_run(response):
    (step,) = take_turn(lambda *_: response, list(MESSAGES), [], pytest.fail)
    assert step.is_answer
    assert step.text == "Done."


@pytest.mark.parametrize("text", ["```html\n<think>\n</think>\n```", '{"text": "a </think> b"}', "Use `<think>`."])
def test_quoted_reasoning_tag_is_kept(text):
    assert extract_text(text) == text


def test_replayed_message_keeps_reasoning_and_signature():
    function = {"name": "list", "arguments": "{}"}
    call = {"id": "1", "type": "function", "function": function, "extra_content": {"google": {"signature": "s"}}}
    response = build_completion("", "tool_calls", tool_calls=[call], reasoning_content="")
    messages = list(MESSAGES)
    with run_provider(lambda _: response) as provider:
        list(take_turn(ChatModel(provider.url), messages, [], lambda _: "ok"))
    assert messages[1] == {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": [call]}
