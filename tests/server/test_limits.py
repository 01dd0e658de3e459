"""Response sizes and connection timeouts, on an in-process server whose models are fakes."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import uvicorn

from finetune import Decider, Decision, RemoteDecider
from finetune.schema.protocol import Protocol
from finetune.server import connections, errors, responses
from finetune.server.app import create_app
from finetune.server.batcher import Batcher
from finetune.server.metrics import Metrics
from finetune.server.service import Service
from tests.support import ROOT
from tests.waiting import wait_until


@pytest.fixture(scope="module")
def checkpoint_decider():
    return Decider.from_pretrained(ROOT / "tests/stored/checkpoint-1-onnx")


class ManyLabelDecider:
    """A real decider's renderer, with uniform probabilities. A decision's label number is its prompt's text."""

    def __init__(self, decider, label_count):
        self._decider = decider
        self.labels = [f"[LABEL_{number}]" for number in range(label_count)]
        self.protocol = Protocol.from_labels(self.labels)
        self.batch_sizes = []
        self._probabilities = dict.fromkeys(self.labels, 1 / label_count)

    def __getattr__(self, name):
        return getattr(self._decider, name)

    def decide_prompts(self, prompts):
        self.batch_sizes.append(len(prompts))
        labels = [self.labels[int(prompt.texts[1])] for prompt in prompts]
        return [Decision(label, label, self._probabilities) for label in labels]

    def stream_prompts(self, prompts, _max_new_tokens):
        return enumerate(self.decide_prompts(prompts))


class WideEmbedder:
    dimension = 4096
    tokenizer = SimpleNamespace(encode_texts=lambda texts, _kind: [[int(text)] for text in texts])

    def encode_ids(self, rows):
        return np.array(rows, dtype=np.float32).repeat(self.dimension, axis=1)


@contextmanager
def run_server_in_process(decider):
    batcher = Batcher(4096, 1024)
    deciders = {"many": decider}
    service = Service(deciders, {"wide": WideEmbedder()}, batcher, Metrics(deciders, batcher))
    app = create_app(service, None, None)
    server = uvicorn.Server(uvicorn.Config(app, http=connections.TimeoutProtocol, lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server.address = listener.getsockname()
        server.url = f"http://127.0.0.1:{server.address[1]}"
        server.thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        server.thread.start()
        threading.Thread(target=batcher.run_until_closed, daemon=True).start()
        try:
            wait_until(lambda: server.started)
            yield server
        finally:
            server.should_exit = True
            server.thread.join(10)
            batcher.close()


@pytest.fixture
def decider(checkpoint_decider):
    return ManyLabelDecider(checkpoint_decider, 2000)


@pytest.fixture
def server(decider, monkeypatch):
    monkeypatch.setattr(connections, "CHECK_INTERVAL_SECONDS", 0.02)
    with run_server_in_process(decider) as running_server:
        yield running_server


def post_json(server, path, **body):
    return httpx.post(server.url + path, json=body, trust_env=False, timeout=60)


def format_request(**body):
    content = json.dumps(body)
    return f"POST /v1/decide HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()


@contextmanager
def send_without_reading(server, data):
    with socket.create_connection(server.address, timeout=30) as client:
        client.sendall(data)
        yield client


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"reply": True}])
def test_decide_refuses_an_oversized_response_before_any_work(server, decider, options):
    response = post_json(server, "/v1/decide", rows=["1"] * 4096, **options)
    assert response.status_code == 413 and "Send at most" in response.text and not decider.batch_sizes


def test_the_remote_decider_gets_256_rows_that_exceed_the_response_limit(server, decider, monkeypatch):
    monkeypatch.setattr(responses, "MAX_RESPONSE_BYTES", 2**20)
    decisions = RemoteDecider(server.url).decide_batch(map(str, range(300)))
    assert [decision.label for decision in decisions] == decider.labels[:300]
    assert len(decisions[255].probabilities) == 2000 and max(decider.batch_sizes) < 100


def test_a_large_response_is_serialized_in_chunks_off_the_event_loop(server, monkeypatch):
    calls = []
    to_json = errors.to_json

    def record_call(content):
        calls.append((threading.current_thread(), len(encoded := to_json(content))))
        return encoded

    monkeypatch.setattr(errors, "to_json", record_call)
    assert len(post_json(server, "/v1/decide", rows=["1"] * 256).content) > 8 * 2**20
    assert len(post_json(server, "/v1/embeddings", input=["1"] * 600).content) > 8 * 2**20
    assert all(byte_count <= (1000 if thread is server.thread else 4 * 2**20) for thread, byte_count in calls)


def test_embeddings_keep_their_order_across_chunks_and_have_a_size_limit(server):
    texts = list(map(str, range(2000)))
    data = post_json(server, "/v1/embeddings", input=texts[:100]).json()["data"]
    assert [(item["index"], item["embedding"][-1]) for item in data] == [(number, number) for number in range(100)]
    assert post_json(server, "/v1/embeddings", input=texts).status_code == 413


def test_an_unread_response_holds_its_budget_until_the_write_timeout(server, monkeypatch):
    monkeypatch.setattr(responses, "MAX_RESERVED_BYTES", 2**20)
    with send_without_reading(server, format_request(rows=["1"] * 800)) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        assert post_json(server, "/v1/decide", rows=["1"] * 10).status_code == 429
        assert post_json(server, "/v1/decide", input="1").status_code == 200
        monkeypatch.setattr(connections, "WRITE_TIMEOUT_SECONDS", 0.2)
        wait_until(lambda: post_json(server, "/v1/decide", rows=["1"] * 10).status_code == 200)


UNREAD_STREAM = format_request(rows=["1"] * 800, stream=True)


@pytest.mark.parametrize(
    ("data", "timeout_name"),
    [
        (UNREAD_STREAM, "SHUTDOWN_CLIENT_TIMEOUT_SECONDS"),
        (UNREAD_STREAM, "SHUTDOWN_RESPONSE_TIMEOUT_SECONDS"),
        (format_request(rows=["1"] * 800), "SHUTDOWN_CLIENT_TIMEOUT_SECONDS"),
        (format_request(input="1")[:-3], "SHUTDOWN_CLIENT_TIMEOUT_SECONDS"),
    ],
    ids=["unread stream", "long stream", "unread response", "incomplete body"],
)
def test_a_stalled_client_does_not_block_shutdown(server, monkeypatch, data, timeout_name):
    monkeypatch.setattr(connections, "SHUTDOWN_CLIENT_TIMEOUT_SECONDS", 1000)
    monkeypatch.setattr(connections, timeout_name, 0.2)
    with send_without_reading(server, data):
        wait_until(lambda: server.server_state.tasks)
        server.should_exit = True
        wait_until(lambda: not server.thread.is_alive(), 20)


HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
REFUSED_REQUEST = b"POST /v1/decide HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999\r\n\r\n"


@pytest.mark.parametrize(
    ("first_request", "data"),
    [(b"", b""), (b"", HEALTH_REQUEST[:-4]), (HEALTH_REQUEST, HEALTH_REQUEST[:-4]), (REFUSED_REQUEST, b"{")],
    ids=["idle", "incomplete headers", "incomplete second request", "body after a refusal"],
)
def test_an_idle_or_half_sent_connection_is_closed(server, monkeypatch, first_request, data):
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_SECONDS", 0.5)
    with send_without_reading(server, first_request) as client:
        received = b""
        while first_request and not received.endswith(b"}"):
            received += client.recv(4096)
        client.sendall(data)
        assert client.recv(1) == b""


def test_a_slow_model_and_a_kept_alive_connection_outlast_the_header_timeout(server, decider, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_SECONDS", 0.3)
    decide_prompts = decider.decide_prompts
    decider.decide_prompts = lambda prompts: time.sleep(0.6) or decide_prompts(prompts)
    with RemoteDecider(server.url) as remote:
        assert remote.decide("7").label == "[LABEL_7]"
        time.sleep(0.6)
        assert len(server.server_state.connections) == 1


def test_oversized_headers_are_refused(server):
    with send_without_reading(server, b"GET /health HTTP/1.1\r\nName: " + b"a" * 2**16) as client:
        assert client.recv(12) == b"HTTP/1.1 400"


@pytest.mark.parametrize("empty_input", ["", " ", None, {}])
@pytest.mark.parametrize("path", ["/v1/decide", "/v1/reply"])
def test_an_empty_input_is_refused_beside_an_instruction(server, path, empty_input):
    label = {"label": "LABEL_1"} if path == "/v1/reply" else {}
    assert post_json(server, path, input=empty_input, instruction="1", **label).status_code == 422
