"""A console in another process, reached over HTTP."""

import contextlib
from collections.abc import AsyncIterable
from http import HTTPStatus
from typing import Any

import httpx
from google.protobuf.message import DecodeError

from rankwatch._internal.addresses import Address
from rankwatch._internal.captures.orders import FILE_ROUTE, REPORTS_ROUTE, UnwantedError
from rankwatch._internal.net.console_api import Api, problem_in
from rankwatch._internal.security.credentials import Credentials
from rankwatch.errors import RankwatchError
from rankwatch.v1.capture_pb2 import FileHead, ReportRequest, ReportResponse

# For each read and write, so a large file may take longer.
_TIMEOUT_S = 30.0
# A retry cannot fix these. It can fix a refused token, once someone has replaced the token.
_FINAL = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


class RemoteConsole:
    """Passes reports and files to the console. Without --console, takes a local address from the orders."""

    def __init__(self, console: Api | None) -> None:
        self._console = console
        self._given = console is not None
        options = console.client_options() if console else {"trust_env": False}
        self._http = httpx.AsyncClient(**options, timeout=_TIMEOUT_S)

    def use_announced_url(self, url: str) -> None:
        """Use the URL from an order. It is not trusted: it gets no token, and must be on this machine."""
        if not self._given and url.startswith("http://"):
            with contextlib.suppress(RankwatchError):
                if (address := Address.parse(url.removeprefix("http://"), "console_url")).is_loopback:
                    self._console = Api(address, False, Credentials())

    async def aclose(self) -> None:
        await self._http.aclose()

    async def report(self, report: ReportRequest) -> ReportResponse:
        answer = await self._call("POST", REPORTS_ROUTE, content=report.SerializeToString())
        try:
            return ReportResponse.FromString(answer.content)
        except DecodeError as error:
            raise ConnectionError(f"{self._console} is no rankwatch console. Check --console.") from error

    async def receive(self, head: FileHead, content: AsyncIterable[bytes]) -> None:
        route = FILE_ROUTE.format(capture_id=head.capture_id, label=head.label, name=head.name)
        params = {"size_bytes": head.size_bytes, "sha256": head.sha256}
        await self._call("PUT", route, content=content, params=params)

    async def _call(self, method: str, route: str, **parts: Any) -> httpx.Response:
        if self._console is None:
            raise ConnectionError("The gateway knows of no console. Give it --console.")
        try:
            headers = self._console.headers() if self._given else {}
            answer = await self._http.request(method, self._console.url + route, headers=headers, **parts)
        except (httpx.HTTPError, RankwatchError) as error:
            reason = str(error) or type(error).__name__
            raise ConnectionError(
                f"The gateway cannot reach the console at {self._console} ({reason}). Check its --console."
            ) from error
        if answer.is_success:
            return answer
        _, message = problem_in(answer)
        if answer.status_code == HTTPStatus.GONE:
            raise UnwantedError(message)
        if answer.status_code in _FINAL:
            raise RankwatchError(message)
        raise ConnectionError(f"The console at {self._console} refused the gateway: {message}")
