"""HTTP errors. All have one shape: `{"error": {"code": "not_found", "message": "…"}}`."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rankwatch._internal.captures.orders import UnwantedError
from rankwatch._internal.io.text import encodable
from rankwatch.errors import RankwatchError

# Python 3.13 renamed these, and a code must not depend on the interpreter.
_CODES = {413: "request_entity_too_large", 422: "unprocessable_entity"}
_MAX_PROBLEMS = 5


class NotFoundError(RankwatchError):
    """The request names something that does not exist."""


class ConflictError(RankwatchError):
    """The current state of a capture or a job does not allow the request."""


class TooLargeError(RankwatchError):
    """A body or a file is over its limit."""


class BusyError(RankwatchError):
    """Too much work is running. The same request will succeed later."""


# Any other `RankwatchError` is a 400.
_STATUSES: dict[type, int] = {
    NotFoundError: HTTPStatus.NOT_FOUND,
    ConflictError: HTTPStatus.CONFLICT,
    UnwantedError: HTTPStatus.GONE,
    TooLargeError: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    BusyError: HTTPStatus.TOO_MANY_REQUESTS,
}


class Problem(BaseModel):
    code: str = Field(description="The HTTP status in words, such as not_found.")
    message: str = Field(description="For people: what happened, and what to do.")


class Error(BaseModel):
    """The body of every error."""

    error: Problem


# For OpenAPI, where it also replaces FastAPI's own shape for a validation error.
RESPONSES: dict[int | str, dict[str, Any]] = {"default": {"model": Error, "description": "An error."}}


def error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    code = _CODES.get(status) or HTTPStatus(status).name.lower()
    # A message may quote input, and JSON can hold half of a surrogate pair that UTF-8 cannot.
    return JSONResponse({"error": {"code": code, "message": encodable(message)}}, status, headers)


def _describe(problem: Mapping[str, Any]) -> str:
    if problem["type"] == "json_invalid":
        return f"The body is not JSON: {problem['ctx']['error']}."
    where = ".".join(map(str, problem["loc"][1:])) or f"The {problem['loc'][0]}"
    return f"{where[:100]}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}."


def handle_errors(app: FastAPI) -> None:
    """Use the common error shape for all exceptions, and for requests that match no route."""

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> JSONResponse:
        message = str(error.detail)
        if message == HTTPStatus(error.status_code).phrase:
            message = f"{message}: {request.method} {request.url.path[:200]}. /openapi.json lists the routes."
        return error_response(error.status_code, message, error.headers)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        message = " ".join(map(_describe, error.errors()[:_MAX_PROBLEMS]))
        return error_response(HTTPStatus.UNPROCESSABLE_ENTITY, message)

    @app.exception_handler(RankwatchError)
    async def bad_input(_: Request, error: RankwatchError) -> JSONResponse:
        return error_response(_STATUSES.get(type(error), HTTPStatus.BAD_REQUEST), str(error))

    @app.exception_handler(ClientDisconnect)
    async def cut_off(_: Request, __: ClientDisconnect) -> JSONResponse:
        return error_response(HTTPStatus.BAD_REQUEST, "The body was cut off.")

    @app.exception_handler(OSError)
    async def outage(_: Request, error: OSError) -> JSONResponse:
        return error_response(HTTPStatus.SERVICE_UNAVAILABLE, str(error))

    @app.exception_handler(Exception)
    async def bug(_: Request, __: Exception) -> JSONResponse:
        message = "rankwatch failed to answer. The server's log has the cause."
        return error_response(HTTPStatus.INTERNAL_SERVER_ERROR, message)
