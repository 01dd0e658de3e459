import asyncio
import gzip
import json
import signal
import socket
import subprocess
import sys
from compression import zstd
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from finetune import Decider, InputError, RemoteDecider, RemoteError
from finetune.server.access import MAX_BODY_BYTES
from tests.server.conftest import read_metrics
from tests.support import make_mixed_requests, reserve_closed_port, run_server, stack_probabilities


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        yield client


def test_remote_decider_matches_the_local_decider(server, converged_checkpoint):
    local = Decider.from_pretrained(converged_checkpoint.folder)
    remote = RemoteDecider(server.url + "/v1/")
    rows = make_mixed_requests(300)
    assert remote.labels == local.labels and remote.decide_batch([]) == []
    assert np.allclose(
        stack_probabilities(remote.decide_batch(rows)), stack_probabilities(local.decide_batch(rows)), atol=1e-4
    )
    text = "never bad the order"
    expected = local.decide(text, reply=True)
    assert expected.reply and remote.decide(text, reply=True).reply == expected.reply
    decision, deltas = remote.decide_stream(text)
    assert (decision.label, "".join(deltas).strip()) == (expected.label, expected.reply)
    assert remote.reply(text, "query more") == local.reply(text, "query more") != expected.reply
    assert RemoteDecider(server.url, model="yes_no").decide("yes fine it").matches("yes")

    async def collect_async_replies():
        decision, deltas = await remote.adecide_stream(text)
        await remote.aclear_cache()
        replies = (await remote.adecide(text, reply=True)).reply, await remote.areply(text, decision.label)
        return {"".join([delta async for delta in deltas]).strip(), *replies}

    assert asyncio.run(collect_async_replies()) == asyncio.run(collect_async_replies()) == {expected.reply}


def test_remote_decider_raises_typed_errors_and_does_not_import_torch(server):
    for call in (RemoteDecider(server.url).decide, RemoteDecider(server.url).decide_stream):
        with pytest.raises(InputError, match="too long"):
            call("the order " * 2000)
    with reserve_closed_port() as url, pytest.raises(RemoteError, match="gave no answer"):
        RemoteDecider(url).decide("yes")
    with socket.create_server(("127.0.0.1", 0)) as silent_socket, pytest.raises(RemoteError, match="Timeout"):
        RemoteDecider(f"http://127.0.0.1:{silent_socket.getsockname()[1]}", timeout=0.1).decide("yes")
    script = (
        f"import sys, finetune; finetune.RemoteDecider({server.url!r}).decide('yes'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_concurrent_requests_get_their_own_decisions_while_the_cache_is_cleared(server, converged_checkpoint):
    rows = make_mixed_requests(200, seed=1)
    remote = RemoteDecider(server.url)

    def send_request(number):
        if number % 10 == 0:
            remote.clear_cache()
        return remote.decide_batch(rows[number : number + 1 + number % 7], reply=number % 25 == 0, max_new_tokens=3)[0]

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(send_request, range(len(rows))))
    expected = Decider.from_pretrained(converged_checkpoint.folder).decide_batch(rows)
    assert np.allclose(stack_probabilities(answers), stack_probabilities(expected), atol=1e-4)


OVERSIZED_BODY = b'{"input": "' + b"a" * MAX_BODY_BYTES + b'"}'
INVALID_REQUESTS = {
    "empty": (b"", {}, 422),
    "truncated": (b'{"input": "a', {}, 422),
    "not UTF-8": (b'{"input": "\xff"}', {}, 422),
    "a list": (b"[]", {}, 422),
    "no text": (b'{"input": " "}', {}, 422),
    "a typo": (b'{"input": "a", "repyl": true}', {}, 422),
    "both": (b'{"input": "a", "rows": ["b"]}', {}, 422),
    "a bad row": (b'{"rows": ["a", {"messages": [1]}]}', {}, 422),
    "many rows": (json.dumps({"rows": ["a"] * 5000}).encode(), {}, 422),
    "deep": (b'{"input": ' + b'{"a":' * 70 + b"1" + b"}" * 71, {}, 422),
    "very deep": (b"[" * 200_000, {}, 422),
    "no such model": (b'{"input": "a", "model": "\\ud83d"}', {}, (400, 422)),
    "large": (OVERSIZED_BODY, {}, 413),
    "zstd bomb": (zstd.compress(OVERSIZED_BODY), {"content-encoding": "zstd"}, 413),
    "gzip bomb": (gzip.compress(OVERSIZED_BODY), {"content-encoding": "gzip"}, 413),
    "not zstd": (b"{}", {"content-encoding": "zstd"}, 400),
    "brotli": (b"{}", {"content-encoding": "br"}, 415),
    "multipart": (b"--", {"content-type": "multipart/form-data; boundary=x"}, 415),
    "a web page": (b'{"input": "a"}', {"origin": "https://example.com", "content-type": "text/plain"}, 403),
    "a local page": (b'{"input": "a"}', {"origin": "http://127.0.0.1:1"}, 403),
    "a sandboxed page": (b'{"input": "a"}', {"origin": "null"}, 403),
    "a rebound name": (b'{"input": "a"}', {"host": "example.com", "origin": "http://example.com"}, 403),
}


@pytest.mark.parametrize("name", INVALID_REQUESTS)
def test_decide_rejects_an_invalid_request_with_its_status(http, name):
    body, headers, status = INVALID_REQUESTS[name]
    response = http.post("/v1/decide", content=body, headers=headers)
    assert response.status_code in np.atleast_1d(status) and response.json()["detail"]
    assert response.headers["x-typesafe-request-id"]


def test_decide_gives_one_result_for_equivalent_input_forms(http):
    bodies = [{"input": "yes fine"}, {"text": "yes fine"}, {"instruction": "yes fine"}]
    bodies.append({"input": {"messages": [{"role": "user", "content": "yes fine"}]}})
    answers = [http.post("/v1/decide", content=json.dumps(body)).json() for body in bodies]
    assert all(answer == answers[0] for answer in answers) and answers[0]["label"] == "[CONFIRM]"
    assert http.post("/v1/decide", content=b'{"input": "half an emoji \\ud83d"}').status_code == 200


def test_server_reports_health_schema_and_metrics_and_logs_no_input(http, server):
    assert http.get("/health").json() == {"status": "ok"} and http.get("/docs").status_code == 200
    assert "requestBody" in http.get("/openapi.json").json()["paths"]["/v1/decide"]["post"]
    assert http.get("/metrics").status_code == 404
    assert http.post("/clear_cache").is_success
    initial_values = read_metrics(server)
    for model in ("gate", "gate", "wary"):
        http.post("/v1/decide", json={"input": "never bad secretword", "model": model})
    increases = {key: value - initial_values.get(key, 0) for key, value in read_metrics(server).items()}
    assert increases["finetune_decisions_total", "[REJECT]", "gate"] == 2
    assert increases["finetune_fallbacks_total", "wary"] == increases["finetune_cache_hits_total", "gate"] == 1
    assert increases["finetune_request_latency_seconds_count", "/v1/decide", "200"] == 3
    assert 0.5 < increases["finetune_cache_fragmentation", "gate"] < 1 and increases["finetune_queue_depth",] == 0
    assert "secretword" not in server.log() and "Traceback" not in server.log()


def test_server_requires_its_api_key_and_finishes_accepted_requests_on_sigterm(converged_checkpoint):
    with run_server(
        "--model_path", converged_checkpoint.folder, "--monitoring_port", 0, env={"DECISION_TOKENS_API_KEY": "k"}
    ) as process:
        for key in (None, "wrong"):
            with pytest.raises(RemoteError, match="401"):
                RemoteDecider(process.url, api_key=key).decide("yes")
        with httpx.Client(base_url=process.url, trust_env=False) as http:
            assert http.get(process.metrics_url).status_code == 401 and http.get("/health").is_success
            body = {"rows": ["never bad"] * 150, "stream": True}
            with http.stream("POST", "/v1/decide", json=body, headers={"authorization": "bearer k"}) as response:
                process.send_signal(signal.SIGTERM)
                events = response.read().decode()
        assert events.count('"decision"') == 150 and events.endswith("data: [DONE]\n\n")
        assert process.wait(20) == 0


def test_serve_rejects_invalid_options_before_loading_a_model(cli):
    flags = "--model_path", "a", "b", "--port", 0, "--instruction_aliases", "All well?"
    assert "must be TRAINED=WORDING" in cli("serve", *flags)[2]
    assert "needs a key" in cli("serve", "--model_path", "missing", "--host", "0.0.0.0")[2]
    assert "two models would be named" in cli("serve", "--model_path", "a/run", "--model_path", "b/run")[2]
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        assert "cannot listen" in cli("serve", "--model_path", "missing", "--port", occupied_socket.getsockname()[1])[2]
