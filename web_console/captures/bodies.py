"""Reads request bodies, with a limit on their size."""

import dataclasses
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
from fastapi import HTTPException, Request

from web_console.http_base.errors import TooLargeError

_T = TypeVar("_T")

# Enough for a request that lists 4,096 ranks.
_MAX_JSON_BYTES = 64 << 10


async def read_body(request: Request, max_bytes: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise TooLargeError(f"The body is over the limit of {max_bytes:,} bytes.")
    return bytes(body)


async def read_json(request: Request, kind: type[_T]) -> _T:
    """Read the body as a dataclass. Refuse unknown fields, since a typo could order the wrong capture."""
    known = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    body = await read_body(request, _MAX_JSON_BYTES)
    try:
        document = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf") or b"{}", type=dict)
        for name in document.keys() - set(known):
            raise ValueError(f"there is no field {name[:100]!r}, only {', '.join(known)}")
        return msgspec.convert({name: value for name, value in document.items() if value is not None}, kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, f"The body does not fit: {error}.") from error


def documented(kind: type) -> dict[str, Any]:
    """Return the OpenAPI description of a body that `read_json` reads."""
    _, schemas = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
    return {"requestBody": {"content": {"application/json": {"schema": schemas[kind.__name__]}}}}
