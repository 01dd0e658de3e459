"""The ASGI application. FastAPI documents the routes; `BodyReader` reads their bodies under its limits."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import cache
from typing import Any, NamedTuple

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from prometheus_client.exposition import choose_encoder
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from finetune.errors import InputError
from finetune.server.access import AuthMiddleware
from finetune.server.batcher import Job
from finetune.server.decisions import DecideRequest, ReplyRequest, handle_decide, handle_reply
from finetune.server.embeddings import EmbeddingRequest, handle_embeddings
from finetune.server.errors import ApiError, build_json_response, encode_json
from finetune.server.model_list import build_model_list
from finetune.server.service import RequestContext, Service
from finetune.server.system_one.request import SystemOneRequest
from finetune.server.system_one.route import handle_system_one

_MAX_VALIDATION_ERRORS = 20


class PostRoute(NamedTuple):
    path: str
    name: str
    body_type: type[BaseModel]
    handler: Callable[[RequestContext, Any], Awaitable[Response]]
    """Its docstring is the route's OpenAPI description."""


_POST_ROUTES = (
    PostRoute("/v1/decide", "decide", DecideRequest, handle_decide),
    PostRoute("/v1/systemone", "system_one", SystemOneRequest, handle_system_one),
    PostRoute("/v1/reply", "reply", ReplyRequest, handle_reply),
    PostRoute("/v1/embeddings", "embeddings", EmbeddingRequest, handle_embeddings),
)


def create_app(service: Service, api_key: str | None, monitoring_port: int | None) -> ASGIApp:
    """Build the application that serves both the API and the metrics.

    Args:
        service: The loaded models and their queue.
        api_key: The bearer key that clients must send, or None to accept loopback requests without one.
        monitoring_port: Requests that arrive on this port get the Prometheus metrics.

    Returns:
        The ASGI application, behind `AuthMiddleware`.
    """
    routes: Any = [Route(route.path, _Endpoint(service, route), methods=["POST"]) for route in _POST_ROUTES]
    app = FastAPI(routes=routes, redoc_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
    models_json = encode_json(build_model_list(service))

    @app.get("/health", name="health")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/v1/models", name="models", response_model=dict[str, Any])
    async def list_models() -> Response:
        """List the served models, in System One's form under `models` and in OpenAI's under `data`."""
        return Response(models_json, media_type="application/json")

    @app.post("/clear_cache", name="clear_cache")
    async def clear_cache(request: Request) -> dict[str, str]:
        """Clear every checkpoint's prefix cache, between two batches."""

        def clear_all_caches(rows: list[Any]) -> list[Any]:
            for decider in service.deciders.values():
                decider.clear_cache()
            return rows

        async for _ in request.stream():  # `run_job` takes any later message for a disconnect
            pass
        context = RequestContext(service, request, is_small_body=True)
        await context.run_job(Job([0], clear_all_caches, [None]), exclusive=True)
        return {"status": "cleared"}

    for error_type in (HTTPException, ApiError, ClientDisconnect):
        app.add_exception_handler(error_type, _handle_error)
    app.openapi = cache(lambda: _build_openapi_schema(app))  # type: ignore[method-assign]

    async def send_metrics(scope: Scope, receive: Receive, send: Send) -> None:
        encode_metrics, content_type = choose_encoder(Request(scope).headers.get("accept", ""))
        body = await asyncio.to_thread(encode_metrics, service.metrics.registry)  # one series for each label
        await Response(body, headers={"content-type": content_type})(scope, receive, send)

    async def dispatch_by_port(scope: Scope, receive: Receive, send: Send) -> None:
        _, port = scope["server"]
        target = send_metrics if port == monitoring_port else app
        await target(scope, receive, send)

    return AuthMiddleware(dispatch_by_port, api_key)


class _Endpoint:
    """The ASGI application of a POST route. The request's memory stays reserved until the response is sent."""

    def __init__(self, service: Service, route: PostRoute) -> None:
        self._service = service
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        start_time = time.perf_counter()
        async with AsyncExitStack() as resources:
            try:
                json_body = await resources.enter_async_context(self._service.body_reader.read_json(request))
                context = RequestContext(self._service, request, json_body.is_small, resources)
                body = await context.run_cpu_work(lambda: self._route.body_type.model_validate(json_body.content))
                response = await self._route.handler(context, body)
            except ValidationError as error:
                response = await asyncio.to_thread(_build_validation_response, error)
            except (ApiError, InputError, ClientDisconnect) as error:
                response = await _handle_error(request, error)
            latency = self._service.metrics.latency.labels(self._route.path, response.status_code)
            latency.observe(time.perf_counter() - start_time)
            await response(scope, receive, send)


def _build_validation_response(error: ValidationError) -> Response:
    errors = error.errors(include_input=False, include_url=False)[:_MAX_VALIDATION_ERRORS]
    detail = [{"loc": ["body", *item["loc"]], "msg": item["msg"], "type": item["type"]} for item in errors]
    return build_json_response({"detail": detail}, 422)


async def _handle_error(_request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}. See /docs.")
    if not isinstance(error, ApiError):
        error = ApiError(499 if isinstance(error, ClientDisconnect) else 422, str(error))
    return error.to_response()


def _build_openapi_schema(app: FastAPI) -> dict[str, Any]:
    """The POST routes are plain Starlette routes for speed, so typed placeholders supply their schemas."""
    placeholder_app = FastAPI()
    for route in _POST_ROUTES:

        def accept_body(body: Any) -> None: ...

        accept_body.__annotations__["body"] = route.body_type
        placeholder_app.post(route.path, name=route.name, description=route.handler.__doc__)(accept_body)
    schema = get_openapi(title="Decision tokens", version="1", routes=[*placeholder_app.routes, *app.routes])
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return schema | {"security": [{"key": []}, {}]}
