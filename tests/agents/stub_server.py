"""A loopback server that returns a fixed decision from `/v1/decide`."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serve_decisions(decision, slow_part=None):
    """Yield a server with `url`, `client_ports` and `requests`.

    `slow_part`, "headers" or "body", is sent a byte at a time and never ends.
    """
    stopped = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
            server.requests.append(request | {"authorization": self.headers["authorization"]})
            server.client_ports.append(self.client_address[1])
            response = decision.to_dict()
            if "rows" in request:
                response = {"decisions": [response] * len(request["rows"])}
            body = json.dumps(response).encode()
            with suppress(OSError):
                if slow_part is None:
                    self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
                    return
                self.close_connection = True
                self.wfile.write(b"HTTP/1.1 200 OK\r\n" + (b"\r\n" if slow_part == "body" else b"X-Padding: "))
                while not stopped.wait(0.02):
                    self.wfile.write(b" ")

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.client_ports = []
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            stopped.set()
            server.shutdown()
