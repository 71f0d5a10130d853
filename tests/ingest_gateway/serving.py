"""A real gateway for tests, in front of a list."""

import asyncio
import contextlib
from unittest import mock

import grpc
from prometheus_client import CollectorRegistry

from ingest_gateway.batches.service import Gateway
from ingest_gateway.relay.orders import Relay
from ingest_gateway.server import GrpcPort
from rankwatch._internal.security.guard import Guard
from rankwatch.v1.events_pb2 import Batch
from rankwatch.v1.ingest_pb2 import ConnectRequest, Upload
from rankwatch.v1.ingest_pb2_grpc import IngestServiceStub


class ListStore:
    """Set `down` to make it fail, or clear `flowing` to make it wait."""

    def __init__(self):
        self.batches = []
        self.rejected = []
        self.down = False
        self.flowing = asyncio.Event()
        self.flowing.set()

    async def store(self, key, data):
        await self.check()
        await self.flowing.wait()
        self.batches.append(Batch.FromString(data))

    async def reject(self, data, reason):
        self.rejected.append((data, reason))

    async def check(self):
        if self.down:
            raise ConnectionError("the store is down")


@contextlib.asynccontextmanager
async def gateway(store, where="127.0.0.1:0", registry=None):
    """Yield the HOST:PORT of a gateway."""
    port = GrpcPort(Guard())
    registry = registry or CollectorRegistry()
    gateway = Gateway(port, store, registry, Relay(mock.AsyncMock(), registry))
    watching = asyncio.create_task(gateway.watch_store())
    try:
        async with port.serving(where) as address:
            yield str(address)
    finally:
        watching.cancel()


async def upload(address, batches):
    """Send batches, or raw bytes, on one stream, and return their answers in order."""
    payloads = [batch if isinstance(batch, bytes) else batch.SerializeToString() for batch in batches]
    requests = [ConnectRequest(upload=Upload(id=index, batch=data)) for index, data in enumerate(payloads)]
    async with grpc.aio.insecure_channel(address) as channel:
        acks = [response.ack async for response in IngestServiceStub(channel).Connect(iter(requests))]
    return sorted(acks, key=lambda ack: ack.id)
