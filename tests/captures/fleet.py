"""A console, gateways and agents in the test's own process, on real ports, with small processes as ranks.

Kafka and discovery are left out: orders go straight to each gateway, and the test names the ranks.
"""

import asyncio
import contextlib
import subprocess
import sys
import time
from concurrent.futures import Future
from pathlib import Path

import uvicorn
from prometheus_client import CollectorRegistry

from edge_agent.batching.batches import Observation
from edge_agent.captures.orders.dispatcher import Dispatcher
from edge_agent.captures.settings import CaptureSettings
from edge_agent.collector import JobIdentity, Rank, RankReading, Tick
from edge_agent.kubernetes.annotations import Profiling
from edge_agent.settings import AgentSettings
from edge_agent.support.clock import GatewayClock
from edge_agent.transport.sender import Sender
from edge_agent.transport.spool import Spool
from ingest_gateway.batches.service import Gateway
from ingest_gateway.relay.console import RemoteConsole
from ingest_gateway.relay.files import FileRelay
from ingest_gateway.relay.orders import Relay
from ingest_gateway.server import GrpcPort
from rankwatch._internal.net.console_api import Api
from rankwatch._internal.net.grpc_channel import Endpoint
from rankwatch._internal.security.credentials import Credentials
from rankwatch._internal.security.guard import Guard
from rankwatch.client import CaptureRequest, Client
from rankwatch.v1.events_pb2 import PROCESS_STATE_RUNNING
from sinks.store.history import open_history
from tests.ingest_gateway.serving import ListStore
from tests.jobs import DEADLINE_S, free_port
from web_console.api.routes import api_router
from web_console.captures.audit_log import open_log
from web_console.captures.device_timing_routes import device_timing_router
from web_console.captures.downloads import downloads_router
from web_console.captures.gateway_routes import internal_router
from web_console.captures.receiver import ConsoleReceiver
from web_console.captures.routes import captures_router
from web_console.captures.service import Captures
from web_console.captures.store import Limits
from web_console.http_base.access import Access
from web_console.http_base.service_routes import new_app

WORKER = Path(__file__).with_name("worker.py")


async def until(condition):
    async with asyncio.timeout(DEADLINE_S):
        while not (result := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return result


@contextlib.asynccontextmanager
async def running(work):
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


@contextlib.asynccontextmanager
async def serving(app, port, guard=None, **settings):
    server = uvicorn.Server(
        uvicorn.Config(Access(app, guard or Guard()), port=port, log_config=None, lifespan="off", **settings)
    )
    server.capture_signals = contextlib.nullcontext
    task = asyncio.create_task(server.serve())
    await until(lambda: server.started)
    try:
        yield
    finally:
        server.should_exit = server.force_exit = True
        await task


@contextlib.contextmanager
def worker():
    """Yield a process that sleeps in `wait_for_batch`."""
    with subprocess.Popen(
        [sys.executable, "-S", WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        yield process
        process.kill()


def rank_of(pid, rank, job="team/llama", world_size=2, **labels):
    identity = JobIdentity(f"id-{job}", job, world_size, {"namespace": "team"})
    return Rank(pid, pid * 1000 + rank, rank, identity, labels=labels)


class Threaded:
    """A client whose calls leave the event loop to the servers."""

    def __init__(self, client):
        self._client = client

    def __getattr__(self, name):
        def call(*arguments, **keywords):
            result = getattr(self._client, name)(*arguments, **keywords)
            return list(result) if hasattr(result, "__next__") else result

        return lambda *arguments, **keywords: asyncio.to_thread(call, *arguments, **keywords)


class Node:
    """Change `ranks` and `pod` at any time. `disturbed` has the ranks that the last tick marked."""

    def __init__(self, name, ranks):
        self.name, self.ranks, self.pod = name, ranks, Profiling()
        self.disturbed, self.ticks, self.dispatcher = set(), 0, None
        self.timed, self.timing_refusals = {}, {}

    def time_on_device(self, rank, seconds):
        self.timed[rank.rank] = seconds
        answer = Future()
        answer.set_result(self.timing_refusals.get(rank.rank, ""))
        return answer

    async def tick(self):
        start_ns = time.monotonic_ns()
        while True:
            tick = Tick(start_ns, time.monotonic_ns(), {rank: RankReading() for rank in self.ranks})
            self.dispatcher.on_tick(Observation(tick, dict.fromkeys(self.ranks, PROCESS_STATE_RUNNING), []))
            self.disturbed = {rank.rank for rank, reading in tick.ranks.items() if reading.disturbed}
            start_ns, self.ticks = tick.end_ns, self.ticks + 1
            await asyncio.sleep(0.1)

    async def ticked(self):
        wanted = self.ticks + 1
        await until(lambda: self.ticks >= wanted)


class Fleet:
    """Parts are started and stopped by name. `orders` has all that the console sent."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = Client(self.url)
        self.api = Threaded(self.client)
        self.orders, self.relays, self.addresses, self._parts = [], {}, {}, {}

    async def send(self, order):
        self.orders.append(order)
        for relay in self.relays.values():
            await relay.send(order)

    def _part(self, name):
        self._parts[name] = contextlib.AsyncExitStack()
        return self._parts[name]

    async def stop(self, name):
        self.relays.pop(name, None)
        await self._parts.pop(name).aclose()

    async def close(self):
        for name in reversed(list(self._parts)):
            await self.stop(name)
        self.client.close()

    async def console(self, guard=None, tls=None, **limits):
        part, self.registry = self._part("console"), CollectorRegistry()
        log = part.enter_context(open_log(self.folder))
        self.captures = Captures(self.folder / "captures", log, Limits(**limits), self.registry)
        self.captures.connect(self)
        app = new_app(self.registry, [], [])
        for router in (captures_router, downloads_router):
            app.include_router(router(self.captures))
        self.receiver = ConsoleReceiver(self.captures)
        app.include_router(internal_router(self.receiver))
        self.history = part.enter_context(open_history(self.folder))
        app.include_router(api_router(self.history))
        app.include_router(device_timing_router(self.captures.device_timing, self.history))
        self.app = app
        await part.enter_async_context(running(self.captures.run()))
        await part.enter_async_context(serving(app, self.port, guard, **tls or {}))

    async def gateway(self, name="gateway", console=None):
        part, port, registry = self._part(name), GrpcPort(Guard()), CollectorRegistry()
        remote = RemoteConsole(console or Api.parse(self.url, "--console", Credentials()))
        part.push_async_callback(remote.aclose)
        self.relays[name] = relay = Relay(remote, registry)
        FileRelay(port, remote, registry)
        Gateway(port, ListStore(), registry, relay)
        await part.enter_async_context(running(relay.run()))
        where = self.addresses.get(name, "127.0.0.1:0")
        self.addresses[name] = str(await part.enter_async_context(port.serving(where)))

    async def agent(self, name, ranks, gateway="gateway", **captures):
        part, node, clock = self._part(name), Node(name, ranks), GatewayClock()
        endpoint = Endpoint(self.addresses[gateway])
        settings = AgentSettings(endpoint, self.folder / name, name, captures=CaptureSettings(**captures))
        # A py-spy that is forked and has not yet started holds the lock for a moment after its agent.
        part.callback((settings.data_dir / "spool.lock").unlink)
        spool = part.enter_context(contextlib.closing(Spool(settings.data_dir, 1 << 20)))
        node.dispatcher = Dispatcher(settings, clock, lambda _: node.pod, node.time_on_device)
        part.push_async_callback(node.dispatcher.aclose)
        await part.enter_async_context(running(Sender(endpoint, spool, clock, orders=node.dispatcher).run()))
        await part.enter_async_context(running(node.tick()))
        await until(lambda: any(each.node == name for each in self.relays[gateway]._streams))
        return node

    async def order(self, target, **fields):
        return await self.api.order_capture(CaptureRequest(target, **fields))

    async def capture(self, target, **fields):
        """Order a capture, and return its outcome."""
        return await self.captures.wait((await self.order(target, **fields)).id)

    async def recording(self, target, **fields):
        """Order a long capture, and return once all its ranks record."""
        capture = self.captures.get(
            (await self.order(target, **{"types": ["cpu"], "seconds": 120} | fields)).id
        )
        await until(lambda: capture.finished or {rank.state for rank in capture.ranks} == {"recording"})
        assert not capture.finished, capture
        return capture
