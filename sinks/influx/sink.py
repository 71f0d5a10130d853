"""Writing points to InfluxDB 1.x, 2.x or 3.x."""

import asyncio
import contextlib
import itertools
import logging
import re
import ssl
from collections.abc import AsyncIterator, Iterable, Sequence
from http import HTTPStatus
from typing import Any

import httpx
from prometheus_client import Counter

from sinks.base import Result
from sinks.influx.line_protocol import lines_of
from sinks.influx.server import InfluxServer

_log = logging.getLogger(__name__)

# The batch size that InfluxDB's documentation recommends.
_LINES_PER_REQUEST = 5000
_TIMEOUT_S = 30.0
# InfluxDB has stored the good lines and will never accept the others. A retry would block later points.
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
_DENIALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_PLAIN_TEXT = {"Content-Type": "text/plain; charset=utf-8"}
_DROPPED = re.compile(r"dropped=(\d+)")


class InfluxSink:
    """Writes results as points. It creates the database, with its retention, if the database is missing."""

    def __init__(self, client: httpx.AsyncClient, server: InfluxServer, refused: Counter) -> None:
        self._client = client
        self._server = server
        self._refused = refused
        # 3.x creates a missing database at the first write, but with no retention limit.
        self._create_first = server.release == 3

    async def write(self, results: Sequence[Result]) -> None:
        await self.write_lines(itertools.chain.from_iterable(map(lines_of, results)))

    async def write_lines(self, lines: Iterable[str]) -> None:
        """Store points. Raise `OSError` if trying again later may work."""
        lines, url = filter(None, lines), self._server.url
        self._client.headers.update(self._server.headers())
        while chunk := list(itertools.islice(lines, _LINES_PER_REQUEST)):
            try:
                await self._store(chunk)
            except httpx.HTTPStatusError as error:
                raise ConnectionError(self._explain(error.response.status_code)) from error
            except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OSError) as error:
                if "[SSL" in str(error):
                    raise ConnectionError(f"Cannot trust InfluxDB at {url}: check --influx-ca") from error
                raise ConnectionError(f"Cannot reach InfluxDB at {url}") from error

    def _explain(self, status: int) -> str:
        problem = f"InfluxDB answered {status} {httpx.codes.get_reason_phrase(status)}"
        if status == HTTPStatus.NOT_FOUND and self._server.release == 2:
            bucket = self._server.database
            return f"{problem}: check --influx-org, and create the bucket {bucket} if the token may not"
        return f"{problem}: check its credentials and their rights" if status in _DENIALS else problem

    async def _store(self, lines: list[str], *, may_create: bool = True) -> None:
        if self._create_first:
            # This fails if the database exists, the token may only write, or the edition lacks the route.
            with contextlib.suppress(httpx.HTTPStatusError):
                await self._create()
            self._create_first = False
        server = self._server
        path, place = "/write", {"db": server.database}
        if server.release > 1:
            path = "/api/v2/write"
            place = {"bucket": server.database} | ({"org": server.org} if server.org else {})
        try:
            query = {"precision": "ns"} | place
            await self._call("POST", path, params=query, content="\n".join(lines), headers=_PLAIN_TEXT)
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            if status == HTTPStatus.NOT_FOUND and may_create:
                await self._create()
                await self._store(lines, may_create=False)
            elif status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE and len(lines) > 1:
                await self._store(lines[: len(lines) // 2])
                await self._store(lines[len(lines) // 2 :])
            elif status in _REFUSALS:
                _log.warning("InfluxDB refused some points: %.300s", error.response.text)
                dropped = _DROPPED.search(error.response.text)
                self._refused.inc(max(1, int(dropped[1])) if dropped else 1)
            else:
                raise

    async def _create(self) -> None:
        name, days = self._server.database, self._server.retention_days
        if self._server.release == 1:
            statement = f'CREATE DATABASE "{name}" WITH DURATION ' + (f"{days}d" if days else "INF")
            await self._call("POST", "/query", params={"q": statement})
        elif self._server.release == 2:
            found = await self._call("GET", "/api/v2/orgs", params={"org": self._server.org})
            try:
                bucket = {"orgID": found.json()["orgs"][0]["id"], "name": name}
            except (ValueError, LookupError, TypeError):
                # A token that may only write cannot see the organisation. The next write reports the 404.
                return
            rules = [{"type": "expire", "everySeconds": days * 86_400}]
            await self._call("POST", "/api/v2/buckets", json=bucket | {"retentionRules": rules})
        else:
            retention = {"retention_period": f"{days}d"} if days else {}
            await self._call("POST", "/api/v3/configure/database", json={"db": name} | retention)

    async def _call(self, method: str, path: str, **request: Any) -> httpx.Response:
        async with asyncio.timeout(_TIMEOUT_S):
            response = await self._client.request(method, self._server.url.rstrip("/") + path, **request)
        return response.raise_for_status()


@contextlib.asynccontextmanager
async def influx_sink(server: InfluxServer, refused: Counter) -> AsyncIterator[InfluxSink]:
    """Yield a sink for the server, which need not be up yet."""
    tls = server.tls or ssl.create_default_context()
    # A machine's http_proxy is meant for the internet, not for the cluster's own database.
    async with httpx.AsyncClient(verify=tls, trust_env=False, timeout=None) as client:
        yield InfluxSink(client, server, refused)
