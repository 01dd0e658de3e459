"""Serve checkpoints and embedding models over HTTP."""

import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

from finetune.cli.options import DeciderOptions, Parser
from finetune.errors import InputError, format_excerpt
from finetune.teacher.config import CascadeConfig
from finetune.utils.options import declare_option
from finetune.utils.urls import API_KEY_VARIABLE

DEFAULT_MONITORING_PORT = 9090


@dataclass
class ServeOptions(CascadeConfig, DeciderOptions):
    model_path: list[str] | None = declare_option(
        None, "checkpoints, each as DIRECTORY or NAME=DIRECTORY; the first is the default model"
    )  # type: ignore[assignment]
    embedding_model: list[str] | None = declare_option(
        None, "models for /v1/embeddings, each a directory or Hub id, optionally with NAME= before it"
    )
    host: str = declare_option("127.0.0.1", "the address to bind; any but loopback requires an API key")
    port: int = declare_option(8000, "the port to bind; 0 selects a free one")
    api_key: str | None = declare_option(
        None, f"the bearer key; flags are visible to other local users, so prefer {API_KEY_VARIABLE}"
    )
    max_total_tokens: int = declare_option(4096, "maximum number of uncached tokens in one batch")
    max_queue: int = declare_option(1024, "maximum queued requests of each kind (short, long, reply) before HTTP 429")
    enable_monitoring: bool | None = declare_option(None, "serve Prometheus metrics; implied by --monitoring_port")
    monitoring_port: int | None = declare_option(None, f"the port for metrics (default: {DEFAULT_MONITORING_PORT})")


def run_command(argv: Sequence[str]) -> int:
    options = Parser("serve", __doc__, ServeOptions).parse_options(argv, ServeOptions)
    protocol = options.load_teacher_protocol(has_checkpoint=bool(options.model_path))
    if not options.embedding_model and not options.teacher:
        options.require_model_path()
    for flag, value in (("--max_total_tokens", options.max_total_tokens), ("--max_queue", options.max_queue)):
        if value < 1:
            raise InputError(f"{flag} must be at least 1, got {value}.")
    paths = _parse_model_paths([*(options.model_path or ()), *(options.embedding_model or ())])
    api_key = (options.api_key or os.environ.get(API_KEY_VARIABLE, "")).strip() or None
    with ExitStack() as stack:
        # Binding now reports a port in use before the slow model loading. The sockets do not listen yet.
        sockets = [stack.enter_context(_bind_socket(options.host, port, api_key)) for port in _select_ports(options)]
        from finetune.checkpoint.embedding_model import is_embedding_model

        declared_embedders = _parse_model_paths(options.embedding_model or [])
        checkpoint_paths = {
            name: path
            for name, path in paths.items()
            if name not in declared_embedders and not is_embedding_model(path)
        }
        if len(checkpoint_paths) > 1:
            _check_aliases_are_qualified(options.instruction_aliases or [])
        from finetune.retrieval.embedder import Embedder
        from finetune.server.batcher import Batcher
        from finetune.server.run import run_server

        bits = "auto" if options.quantize_bits == "4" else options.quantize_bits  # embedders have no 4-bit kernel
        embedders = {
            name: Embedder.from_pretrained(path, quantize_bits=bits, device=options.device, compile=options.compile)
            for name, path in paths.items()
            if name not in checkpoint_paths
        }
        deciders = {name: options.load_decider(path) for name, path in checkpoint_paths.items()}
        cascades = {}
        if options.teacher:
            cascade = stack.enter_context(options.create_cascade(next(iter(deciders.values()), None), protocol))
            cascades[next(iter(deciders), cascade.protocol.name)] = cascade
        batcher = Batcher(options.max_total_tokens, options.max_queue)
        run_server(deciders, embedders, sockets, api_key, batcher, cascades)
    return 0


def _select_ports(options: ServeOptions) -> list[int]:
    """Return the API's port, followed by the metrics port if monitoring is enabled."""
    has_port = options.monitoring_port is not None
    is_enabled = has_port if options.enable_monitoring is None else options.enable_monitoring
    if not is_enabled:
        return [options.port]
    monitoring_port = DEFAULT_MONITORING_PORT if options.monitoring_port is None else options.monitoring_port
    if options.port == monitoring_port != 0:
        raise InputError(f"--port and --monitoring_port must differ, got {monitoring_port} for both.")
    return [options.port, monitoring_port]


def _check_aliases_are_qualified(aliases: Sequence[str]) -> None:
    """A bare alias would apply to every checkpoint, including those trained on the opposite question."""
    for alias in aliases:
        if "=" not in alias:
            raise InputError(
                f"with several checkpoints, --instruction_aliases must be TRAINED=WORDING, got {format_excerpt(alias)}."
            )


def _parse_model_paths(arguments: Sequence[str]) -> dict[str, str]:
    """Return paths by model name. An argument without `NAME=` is named after its last path component."""
    paths: dict[str, str] = {}
    for argument in arguments:
        name, separator, path = argument.partition("=")
        if not separator or Path(argument).exists():
            name = Path(os.path.abspath(argument)).name
            path = argument
        if name in paths:
            raise InputError(f"two models would be named {name}. Name them: --model_path a=DIRECTORY b=DIRECTORY.")
        paths[name] = path
    return paths


def _bind_socket(host: str, port: int, api_key: str | None) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, socket_type, protocol, _, address = min(addresses, key=lambda entry: entry[0])  # prefer IPv4
        if not api_key and not ip_address(address[0]).is_loopback:
            raise InputError(
                f"--host {host} is reachable from other machines, so it needs a key. Set {API_KEY_VARIABLE}."
            )
        bound_socket = socket.socket(family, socket_type, protocol)
        bound_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound_socket.bind((address[0], port))
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}:{port} ({error}). Use another --host or --port.") from None
    return bound_socket
