"""Starts the parts of `rankwatch up` on a data folder at a given time, and prints what they say as JSON.

    python restart.py DATA_DIR UTC_NS [ROUTE...]

It is a process of its own because the clock must be set before rankwatch is imported. It serves nothing:
requests go straight to the app. `scripts/freeze_release.py` runs it with a release's code, and the tests
run it with today's.
"""

# ruff: noqa: E402
import asyncio
import contextlib
import json
import os
import re
import sys
import time
from unittest import mock

now_ns = int(sys.argv[2])
time.time_ns, time.time = lambda: now_ns, lambda: now_ns / 1e9

import httpx
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from fastapi.routing import iter_route_contexts

from rankwatch_cli.commands import up
from rankwatch_cli.main import run
from rankwatch_cli.service import Service

said = {"answers": {}, "influx": [], "webhook": []}


async def receive(request):
    """Stand in for InfluxDB and for a webhook's receiver."""
    if request.path == "/write":
        said["influx"] += (await request.text()).splitlines()
    elif request.path == "/hook":
        said["webhook"].append(await request.json())
    return web.Response(status=204)


async def until(condition):
    for _ in range(400):
        if await condition():
            return
        await asyncio.sleep(0.05)
    raise TimeoutError(condition.__name__)


async def question(client):
    global now_ns  # noqa: PLW0603

    async def outboxes_are_empty():
        said["metrics"] = (await client.get("/metrics")).text.splitlines()
        lags = [line for line in said["metrics"] if line.startswith("rankwatch_follower_lag_messages")]
        return all(line.endswith(" 0.0") for line in lags)

    async def nothing_is_open():
        said["later"] = (await client.get("/api/v1/anomalies")).json()["anomalies"]
        return all(record["state"] != "open" for record in said["later"])

    await until(outboxes_are_empty)
    for route in sys.argv[3:]:
        said["answers"][route] = (await client.get(route)).raise_for_status().json()
    # The processor must tick once before the time jumps, or it takes the jump for an outage of its own.
    await asyncio.sleep(0.7)
    at_start = {"influx_at_start": list(said["influx"]), "metrics": said["metrics"]}
    now_ns += 900 * 10**9
    await until(nothing_is_open)
    await until(outboxes_are_empty)
    said.update(at_start)


def routes_of(app):
    """Yield each method and path, and each parameter of its query. Names inside a path are private."""
    documented = app.openapi()["paths"]
    for route in iter_route_contexts(app.routes):
        for method in route.methods:
            line = f"{method} {re.sub(r'{[^}]*}', '{}', route.path)}"
            parameters = documented.get(route.path_format, {}).get(method.lower(), {}).get("parameters", ())
            yield line
            yield from (f"{line} ?{each['name']}" for each in parameters if each["in"] == "query")


async def main():
    async with RawTestServer(receive) as other, contextlib.AsyncExitStack() as parts:
        os.environ["RANKWATCH_WEBHOOK_URL"] = str(other.make_url("/hook"))
        flags = [f"--data-dir={sys.argv[1]}", f"--influx={other.make_url('')}", "--public-url=http://console"]
        with mock.patch.object(up, "run_service") as run_service:
            assert run(["up", "--no-agent", *flags]) == 0
        name, _, guard, assemble = run_service.call_args.args
        service = Service(name, "127.0.0.1:0", guard, parts)
        port = mock.MagicMock(set_health=mock.AsyncMock())
        with mock.patch.multiple(up, GrpcPort=lambda _: port, open_port=mock.AsyncMock()):
            await assemble(service)
        said["routes"] = sorted(routes_of(service.app))
        transport = httpx.ASGITransport(service.app)
        async with httpx.AsyncClient(transport=transport, base_url="http://console") as client:
            await question(client)


asyncio.run(main())
print(json.dumps(said))
