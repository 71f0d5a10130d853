"""Sends simulated batches to a gateway, as agents would."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable

import grpc

from rankwatch._internal.net.grpc_channel import Endpoint, once_admitted
from rankwatch.errors import RankwatchError
from rankwatch.v1.events_pb2 import Batch
from rankwatch.v1.ingest_pb2 import AckStatus, ConnectRequest, Upload
from rankwatch.v1.ingest_pb2_grpc import IngestServiceStub


async def send(batches: Iterable[Batch], gateway: Endpoint) -> int:
    """Send each batch once its time has come, and return how many were stored."""
    sent = stored = 0

    async def uploads() -> AsyncIterator[ConnectRequest]:
        nonlocal sent
        for batch in batches:
            await asyncio.sleep(max((batch.end_ns + batch.clock.utc_offset_ns - time.time_ns()) / 1e9, 0))
            sent += 1
            yield ConnectRequest(upload=Upload(id=sent, batch=batch.SerializeToString()))

    async with gateway.channel() as channel:
        connect = IngestServiceStub(channel).Connect
        try:
            async for response in once_admitted(connect, uploads(), metadata=gateway.metadata()):
                if response.ack.status == AckStatus.ACK_STATUS_REJECTED:
                    raise RankwatchError(f"The gateway at {gateway} rejected a batch: {response.ack.reason}")
                stored += response.HasField("ack")
        except grpc.aio.AioRpcError as error:
            if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
                raise RankwatchError(f"The gateway at {gateway} refused. {error.details()}") from error
            raise RankwatchError(
                f"The gateway at {gateway} failed or cannot be reached, after {stored:,} batches "
                f"({error.code().name.lower()}). Is `rankwatch up` or `rankwatch gateway` running there?"
            ) from error
    if stored < sent:
        raise RankwatchError(f"The gateway at {gateway} stored only {stored:,} of {sent:,} batches.")
    return stored
