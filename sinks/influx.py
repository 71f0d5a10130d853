"""Writing points to InfluxDB 1.x, 2.x or 3.x."""

import contextlib
import itertools
import json
import logging
import re
from collections.abc import AsyncIterator, Iterable, Sequence
from http import HTTPStatus
from typing import Any

import aiohttp
from influxdb_client.client.influxdb_client_async import InfluxDBClientAsync
from influxdb_client.rest import ApiException
from prometheus_client import Counter

from sinks.influx_server import InfluxServer
from sinks.line_protocol import lines_of
from sinks.sink import Result

_log = logging.getLogger(__name__)

# The batch size that InfluxDB's documentation recommends.
_LINES_PER_REQUEST = 5000
_TIMEOUT_MS = 30_000
# It has stored the good lines, or will never take these: sending them again would hold up all the rest.
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
_DENIALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_DROPPED = re.compile(r"dropped=(\d+)")


class InfluxSink:
    """Creates the database, with its retention, if that is missing."""

    def __init__(self, client: InfluxDBClientAsync, server: InfluxServer, refused: Counter) -> None:
        self._api: Any = client.api_client
        self._server = server
        self._refused = refused
        self._login: dict[str, str] = {}
        # 3.x makes a database at the first write, and one that keeps its points for ever.
        self._create_first = server.release == 3

    async def write(self, results: Sequence[Result]) -> None:
        await self.write_lines(itertools.chain.from_iterable(map(lines_of, results)))

    async def write_lines(self, lines: Iterable[str]) -> None:
        """Store points. Raise `OSError` if trying again later may work."""
        lines, self._login = filter(None, lines), self._server.headers()
        while chunk := list(itertools.islice(lines, _LINES_PER_REQUEST)):
            try:
                await self._store(chunk)
            except ApiException as error:
                advice = self._advice(error.status)
                raise ConnectionError(f"InfluxDB answered {error.status} {error.reason}{advice}") from error
            except aiohttp.ClientSSLError as error:
                raise ConnectionError(
                    f"Cannot trust InfluxDB at {self._server.url}: check --influx-ca"
                ) from error
            except (aiohttp.ClientError, OSError) as error:
                raise ConnectionError(f"Cannot reach InfluxDB at {self._server.url}") from error

    def _advice(self, status: int) -> str:
        if status == HTTPStatus.NOT_FOUND and self._server.release == 2:
            return f": check --influx-org, and create the bucket {self._server.database} if the token may not"
        return ": check its credentials and their rights" if status in _DENIALS else ""

    async def _store(self, lines: list[str], *, may_create: bool = True) -> None:
        if self._create_first:
            # It exists already, the token may only write, or a hosted edition has no such route.
            with contextlib.suppress(ApiException):
                await self._create()
            self._create_first = False
        server = self._server
        path, place = "/write", {"db": server.database}
        if server.release > 1:
            path, place = (
                "/api/v2/write",
                {"bucket": server.database} | ({"org": server.org} if server.org else {}),
            )
        try:
            await self._call("POST", path, "\n".join(lines).encode(), precision="ns", **place)
        except ApiException as error:
            if error.status == HTTPStatus.NOT_FOUND and may_create:
                await self._create()
                await self._store(lines, may_create=False)
            elif error.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE and len(lines) > 1:
                await self._store(lines[: len(lines) // 2])
                await self._store(lines[len(lines) // 2 :])
            elif error.status in _REFUSALS:
                _log.warning("InfluxDB refused some points: %.300s", error.body)
                told = _DROPPED.search(str(error.body))
                self._refused.inc(max(1, int(told[1])) if told else 1)
            else:
                raise

    async def _create(self) -> None:
        name, days = self._server.database, self._server.retention_days
        if self._server.release == 1:
            duration = f"{days}d" if days else "INF"
            await self._call("POST", "/query", b"", q=f'CREATE DATABASE "{name}" WITH DURATION {duration}')
        elif self._server.release == 2:
            found = await self._call("GET", "/api/v2/orgs", None, org=self._server.org)
            try:
                org_id = json.loads(found)["orgs"][0]["id"]
            except (ValueError, LookupError, TypeError) as error:
                raise ApiException(HTTPStatus.NOT_FOUND.value, "Not Found") from error  # type: ignore[no-untyped-call]
            rules = [{"type": "expire", "everySeconds": days * 86_400}]
            await self._call(
                "POST", "/api/v2/buckets", {"orgID": org_id, "name": name, "retentionRules": rules}
            )
        else:
            retention = {"retention_period": f"{days}d"} if days else {}
            await self._call("POST", "/api/v3/configure/database", {"db": name} | retention)

    async def _call(self, method: str, path: str, body: object, **query: str) -> bytes:
        kind = "text/plain; charset=utf-8" if isinstance(body, bytes) else "application/json"
        headers = {"Content-Type": kind} | self._login
        response = await self._api.request(
            method, self._server.url.rstrip("/") + path, list(query.items()), headers, body=body
        )
        return bytes(response.data)


@contextlib.asynccontextmanager
async def influx_sink(server: InfluxServer, refused: Counter) -> AsyncIterator[InfluxSink]:
    """Yield a sink for the server, which need not be up yet."""
    async with InfluxDBClientAsync(
        server.url, timeout=_TIMEOUT_MS, ssl_context=server.tls, allow_redirects=False
    ) as client:
        yield InfluxSink(client, server, refused)
