"""JSON responses, and errors in the shape that System One clients expect."""

import json
from typing import Any

from pydantic_core import PydanticSerializationError, to_json
from starlette.responses import Response

_ERROR_TYPES = {401: "authentication_error", 403: "authentication_error", 429: "rate_limit_error", 500: "api_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def encode_json(content: Any) -> bytes:
    try:
        return to_json(content)  # several times faster than `json.dumps` on floats
    except PydanticSerializationError:  # a lone surrogate in a name that is echoed to the client
        return json.dumps(content).encode()


def build_json_response(content: Any, status: int = 200) -> Response:
    return Response(encode_json(content), status, _ERROR_HEADERS.get(status), "application/json")


class ApiError(Exception):
    """An error response. For status 422, `location` is the path of the invalid field in the request body."""

    def __init__(self, status: int, message: str, *location: str) -> None:
        super().__init__(message)
        self.status = status
        self._location = location

    def to_response(self) -> Response:
        if self.status == 422:
            detail: Any = [{"loc": ["body", *self._location], "msg": str(self), "type": "value_error"}]
        else:
            detail = {"error_type": _ERROR_TYPES.get(self.status, "api_usage_error"), "message": str(self)}
        return build_json_response({"detail": detail}, self.status)
