"""A scriptable model provider on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class HttpResponse:
    content: object
    status: int = 200
    headers: dict = field(default_factory=dict)


def build_completion(content, finish_reason="stop", logprobs=None, **message_fields):
    message = {"role": "assistant", "content": content} | message_fields
    choice = {"message": message, "finish_reason": finish_reason, "logprobs": logprobs}
    return HttpResponse({"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 2}})


def build_error(status, message="failed", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return HttpResponse({"error": {"message": message}}, status, headers)


def get_input(body):
    """Return the row's text from a teacher's request."""
    return body["state"] if "state" in body else json.loads(body["messages"][-1]["content"])["input"]


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def run_provider(respond):
    """`respond(body)` returns an `HttpResponse`, or the assistant's text or JSON. The server records each request."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.bodies.append(body)
            server.paths.append(self.path)
            server.authorization = self.headers["authorization"]
            response = respond(body)
            if not isinstance(response, HttpResponse):
                response = build_completion(response if isinstance(response, str) else json.dumps(response))
            with suppress(ConnectionError):  # the client timed out
                self.send_response(response.status)
                for name, value in response.headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(json.dumps(response.content).encode())

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        server.url, server.bodies, server.paths = f"http://127.0.0.1:{server.server_port}", [], []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def respond_in_order(*responses):
    """Return a `respond` function that repeats the last response."""
    remaining = list(responses)
    return lambda _: remaining.pop(0) if len(remaining) > 1 else remaining[0]


ANSWERS = {"intent": "REFUND", "urgency": "HIGH", "needs_human": True, "tags": ["CARD"]}
"""A valid response for the `protocol` fixture."""


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
