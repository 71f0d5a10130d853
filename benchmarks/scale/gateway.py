"""Holds a stream to a real `rankwatch gateway` for each node, with TLS and a token, as agents do."""

import asyncio
import itertools
import resource
import secrets
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import grpc
import trustme

from benchmarks.scale.load import Fleet, sent_with
from benchmarks.scale.servers import cpu_s, peak_bytes
from rankwatch.v1.events_pb2 import Batch
from rankwatch.v1.ingest_pb2 import ACK_STATUS_STORED, ClockProbe, ConnectRequest, ConnectResponse
from tests.servers import Running

# Whole rounds of acknowledgements, and of the nodes' own batches.
_WARM_UP_S = 5
_MEASURED_S = 15
_DEADLINE_S = 60
# An agent sends this many clock pings this often, unless the gateway asks for a longer pause.
_PROBES, _PROBES_EVERY_S = 3, 4
_TOKEN = secrets.token_hex(16)
_SERVICE = "rankwatch.v1.IngestService"
_PROBE = ConnectRequest(clock_probe=ClockProbe(sent_ns=1)).SerializeToString()


@dataclass
class Outcome:
    """Rates are for each second of the fleet's time."""

    cpu_s_per_s: float = 0.0
    bytes_per_s: float = 0.0
    peak_bytes: int = 0
    streams: int = 0
    stored: int = 0
    # How far the senders were behind at the end.
    lag_s: float = 0.0


def measure(stack: SimpleNamespace, fleet: Fleet) -> tuple[Outcome, Outcome]:
    """Send each node's batches every second, and its clock pings: to a gateway, and to bare gRPC."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    seconds = itertools.islice(fleet.read(time.time_ns()), 2, 2 + _WARM_UP_S + _MEASURED_S)
    requests = [[_request(sent_with(batch)) for batch in second] for second in seconds]
    authority, pem = trustme.CA(), stack.folder.with_name("gateway.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    trusting = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    flags = ["--kafka", stack.kafka, "--grpc", "127.0.0.1:0", "--tls-cert", pem, "--tls-key", pem]
    with Running(stack.folder, "gateway", *flags, RANKWATCH_TOKENS=f"agents agent {_TOKEN}") as gateway:
        # The gateway logs this once it has started.
        gateway.said("(serving) ")
        outcome, pause_s = asyncio.run(_run(gateway.grpc, trusting, gateway.process.pid, requests))
        outcome.peak_bytes = peak_bytes(gateway.process.pid)
        if outcome.stored != _batches_in(requests):
            raise SystemExit(f"The gateway stored only {outcome.stored:,} batches.\n{gateway.log()}")
    with subprocess.Popen([sys.executable, "-m", __name__, pem], stdout=subprocess.PIPE, text=True) as bare:
        try:
            address, fewer = bare.stdout.readline().strip(), requests[: _WARM_UP_S + 5]
            return outcome, asyncio.run(_run(address, trusting, bare.pid, fewer, pause_s))[0]
        finally:
            bare.kill()


class _Request(NamedTuple):
    data: bytes
    batches: int


def _request(batches: Sequence[Batch]) -> _Request:
    uploads = [{"batch": batch.SerializeToString()} for batch in batches]
    return _Request(ConnectRequest(uploads={"uploads": uploads}).SerializeToString(), len(batches))


def _batches_in(requests: list[list[_Request]]) -> int:
    return sum(request.batches for second in requests for request in second)


async def _run(
    address: str,
    trusting: grpc.ChannelCredentials,
    pid: int,
    requests: list[list[_Request]],
    pause_s: int = _PROBES_EVERY_S,
) -> tuple[Outcome, int]:
    nodes, outcome = len(requests[0]), Outcome()
    channels = [
        grpc.aio.secure_channel(address, trusting, [("grpc.use_local_subchannel_pool", 1)])
        for _ in range(nodes)
    ]
    calls = []
    for channel in channels:
        connect = channel.stream_stream(f"/{_SERVICE}/Connect", None, ConnectResponse.FromString)
        calls.append(connect(metadata=[("authorization", f"Bearer {_TOKEN}")]))
        await calls[-1].write(_PROBE)
        pause_s = max(pause_s, (await calls[-1].read()).clock_reply.pause_ns // 10**9)

    async def send(node: int, seconds: range, start_s: float) -> None:
        for number, second in enumerate(seconds):
            await asyncio.sleep(start_s + number + node / nodes - time.monotonic())
            for _ in range(_PROBES * ((second + node) % pause_s == 0)):
                await calls[node].write(_PROBE)
                await replied[node].acquire()
            await calls[node].write(requests[second][node].data)

    async def receive(node: int) -> None:
        while (response := await calls[node].read()) is not grpc.aio.EOF:
            outcome.stored += sum(ack.status == ACK_STATUS_STORED for ack in response.acks.acks)
            if response.HasField("clock_reply"):
                replied[node].release()

    replied = [asyncio.Semaphore(0) for _ in calls]
    receiving = [asyncio.create_task(receive(node)) for node in range(nodes)]
    for seconds in (range(_WARM_UP_S), range(_WARM_UP_S, len(requests))):
        before_s, start_s = cpu_s(pid), time.monotonic()
        await asyncio.gather(*(send(node, seconds, start_s) for node in range(nodes)))
        outcome.lag_s = time.monotonic() - start_s - len(seconds)
        # Wait until every batch is stored, both after the warm-up and after the measured part.
        sent, deadline_s = _batches_in(requests[: seconds.stop]), time.monotonic() + _DEADLINE_S
        while outcome.stored < sent and time.monotonic() < deadline_s:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    outcome.cpu_s_per_s = (cpu_s(pid) - before_s) / len(seconds)
    outcome.bytes_per_s = sum(len(request.data) for request in requests[-1])
    outcome.streams = sum(not call.done() for call in calls)
    for task in receiving:
        task.cancel()
    await asyncio.gather(*(channel.close() for channel in channels))
    return outcome, pause_s


async def _serve_bare(pem: bytes) -> None:
    """Answer each message at once, unread."""
    reply = ConnectResponse(clock_reply={}).SerializeToString()
    stored = ConnectResponse(acks={"acks": [{"status": ACK_STATUS_STORED}] * 2}).SerializeToString()

    async def connect(_: Any, context: Any) -> None:
        while (request := await context.read()) is not grpc.aio.EOF:
            await context.write(reply if request == _PROBE else stored)

    server = grpc.aio.server()
    methods = {"Connect": grpc.stream_stream_rpc_method_handler(connect)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, methods)])
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(pem, pem)]))
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(_serve_bare(Path(sys.argv[1]).read_bytes()))
