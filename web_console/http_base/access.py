"""Lets an HTTP request through only if its caller has the right that its route needs."""

import logging
import urllib.parse
from http import HTTPStatus

from fastapi import Request, Response
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rankwatch._internal.addresses import Address
from rankwatch._internal.security.guard import Guard, RefusedError
from rankwatch._internal.security.rights import Right
from web_console.http_base.errors import error_response

_log = logging.getLogger(__name__)

# Liveness and readiness checks carry no token.
_OPEN_PATHS = ("/healthz", "/readyz")
_READING = ("GET", "HEAD")
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="rankwatch: enter any name, and your token as the password"'}
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "SAMEORIGIN",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
}


def caller_name(request: Request) -> str:
    """Return who is calling: the name of their token, their user on this machine, or their address."""
    return str(request.scope.get("user", ""))


def _needed_right(method: str, path: str) -> Right:
    if path.startswith("/v1/"):
        return Right.OTLP
    if path.startswith("/internal/"):
        return Right.AGENT
    if method in _READING:
        return Right.READ
    return Right.SILENCE if path.startswith("/api/v1/silences") else Right.CAPTURE


def _names_loopback(host: str) -> bool:
    try:
        return Address(urllib.parse.urlsplit(f"//{host}").hostname or "", 0).is_loopback
    except ValueError:
        return False


def _is_cross_site(headers: Headers) -> bool:
    # A browser sends at least one of these with each request that changes something. Other clients send none.
    if site := headers.get("sec-fetch-site"):
        return site != "same-origin"
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


class Access:
    """ASGI middleware. It never reads the body, so an unauthorised upload costs nothing."""

    def __init__(self, app: ASGIApp, guard: Guard) -> None:
        self._app = app
        self._guard = guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        if scope["type"] == "http":
            await (self._refusal(scope) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> Response | None:
        if scope["path"] in _OPEN_PATHS:
            return None
        headers, peer, own = Headers(scope=scope), Address(*scope["client"]), Address(*scope["server"])
        if not (self._guard.takes_any_name(own.port) or _names_loopback(headers.get("host", ""))):
            message = "On loopback and without --tokens-file, this answers only to localhost and 127.0.0.1."
            return error_response(HTTPStatus.FORBIDDEN, message)
        if scope["method"] not in _READING and _is_cross_site(headers):
            return error_response(HTTPStatus.FORBIDDEN, "A page of another site may change nothing here.")
        right = _needed_right(scope["method"], scope["path"])
        try:
            caller = self._guard.admit(right, headers.get("authorization", ""), peer, own)
        except RefusedError as error:
            _log.warning("Refused an HTTP request from %s. %s", peer.host, error)
            if error.known:
                return error_response(HTTPStatus.FORBIDDEN, str(error))
            return error_response(HTTPStatus.UNAUTHORIZED, str(error), _CHALLENGE)
        scope["user"] = caller.name
        return None
