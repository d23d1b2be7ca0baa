"""Errors in the shape that OpenAI's clients read."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

KINDS = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        self.status = status
        kind = KINDS.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.content = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        headers = {"Retry-After": "1"} if self.status in (429, 503) else {}
        return Response(json.dumps(self.content), self.status, headers, "application/json")


def event(content: Mapping[str, Any]) -> bytes:
    """One of a stream's."""
    return f"data: {json.dumps(content)}\n\n".encode()


async def _answer(request: Request, cause: Exception) -> Response:
    if isinstance(cause, HTTPException):
        cause = ApiError(cause.status_code, f"{cause.detail}: {request.method} {request.url.path}")
    return (cause if isinstance(cause, ApiError) else ApiError(500, f"{type(cause).__name__}: {cause}")).response()


HANDLERS: Mapping[Any, Any] = dict.fromkeys((ApiError, HTTPException, Exception), _answer)
