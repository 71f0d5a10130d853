import asyncio
import socket
from contextlib import suppress

import grpc
import pytest

from rankwatch._internal.net.grpc_channel import Endpoint, once_admitted
from rankwatch.v1.capture_pb2 import ReportRequest
from rankwatch.v1.capture_pb2_grpc import CaptureServiceStub
from rankwatch.v1.ingest_pb2 import ConnectRequest
from rankwatch.v1.ingest_pb2_grpc import IngestServiceStub


@pytest.fixture
def absent_gateway():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield Endpoint(f"127.0.0.1:{deaf.getsockname()[1]}")


async def requests():
    yield ConnectRequest()


async def connect(channel):
    await once_admitted(IngestServiceStub(channel).Connect, requests()).read()


async def report(channel):
    await CaptureServiceStub(channel).Report(ReportRequest())


@pytest.mark.parametrize("call", [connect, report])
async def test_a_cancellation_at_any_moment_of_a_failing_call_is_kept(absent_gateway, call):
    async def attempt():
        async with absent_gateway.channel() as channel:
            await call(channel)

    # The moment that matters comes within a few dozen turns of the loop, and not in every call.
    for turns in [*range(60)] * 5:
        task = asyncio.create_task(attempt())
        for _ in range(turns):
            await asyncio.sleep(0)
        was_running = task.cancel()
        with pytest.raises(asyncio.CancelledError if was_running else grpc.aio.AioRpcError):
            await task


async def test_a_swallowed_cancellation_comes_out_when_the_channel_closes(absent_gateway):
    async def attempt():
        async with absent_gateway.channel() as channel:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0)
            await report(channel)

    task = asyncio.create_task(attempt())
    await asyncio.wait([task])
    assert task.cancelled()


async def test_a_deadline_around_a_channel_is_still_a_timeout(absent_gateway):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0), absent_gateway.channel():
            await asyncio.Event().wait()
