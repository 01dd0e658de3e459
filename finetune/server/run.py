"""Server startup and shutdown. Models run on the main thread, which owns torch's thread pool; HTTP runs on another."""

import gc
import logging
import signal
import socket
import threading
from collections.abc import Mapping

import uvicorn

from finetune.inference.decider import Decider
from finetune.retrieval.embedder import Embedder
from finetune.server.app import create_app
from finetune.server.batcher import Batcher
from finetune.server.connections import TimeoutProtocol
from finetune.server.metrics import Metrics
from finetune.server.service import Service

logger = logging.getLogger(__name__)


def run_server(
    deciders: Mapping[str, Decider],
    embedders: Mapping[str, Embedder],
    sockets: list[socket.socket],
    api_key: str | None,
    batcher: Batcher,
) -> None:
    """Serve until SIGTERM or SIGINT, then finish the accepted requests and return.

    Args:
        deciders: Checkpoints by model name. The first is the default.
        embedders: Embedding models by model name.
        sockets: The API's bound socket, optionally followed by the one for metrics.
        api_key: The bearer key that clients must send, if any.
        batcher: The queue that the calling thread will run.
    """
    for decider in deciders.values():
        decider.warm_up()
    for embedder in embedders.values():
        _ = embedder.dimension  # the first access runs the model, which the HTTP thread must not do
    host, port = sockets[0].getsockname()[:2]
    monitoring_port = sockets[1].getsockname()[1] if len(sockets) > 1 else None
    service = Service(deciders, embedders, batcher, Metrics(deciders, batcher))
    app = create_app(service, api_key, monitoring_port)
    # The keep-alive timeout exceeds those of clients, so that a request cannot race with the server's close.
    options = {"timeout_keep_alive": 75, "access_log": False, "proxy_headers": False, "server_header": False}
    config = uvicorn.Config(app, http=TimeoutProtocol, lifespan="off", ws="none", log_level="warning", **options)  # type: ignore[arg-type]
    server = uvicorn.Server(config)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, server.handle_exit)

    def run_http() -> None:
        try:
            server.run(sockets)
        finally:
            batcher.close()

    gc.freeze()  # otherwise each full collection traverses torch's objects and stalls requests for about 0.1 s
    for bound_socket in sockets:
        bound_socket.listen(server.config.backlog)
    threading.Thread(target=run_http, daemon=True).start()
    origin = f"http://[{host}]" if ":" in host else f"http://{host}"
    if monitoring_port is not None:
        logger.info("Metrics are at %s:%d/metrics", origin, monitoring_port)
    logger.info("Serving %s at %s:%d", ", ".join([*deciders, *embedders]), origin, port)
    batcher.run_until_closed()
