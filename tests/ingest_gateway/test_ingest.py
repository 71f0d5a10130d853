import asyncio
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client import CollectorRegistry

from ingest_gateway.batches import service
from rankwatch.errors import RankwatchError
from rankwatch.v1.events_pb2 import Batch, Job, Operations
from rankwatch.v1.ingest_pb2 import ACK_STATUS_REJECTED, ACK_STATUS_STORED, ClockProbe, ConnectRequest
from rankwatch.v1.ingest_pb2_grpc import IngestServiceStub
from tests.ingest_gateway.serving import ListStore, gateway, upload
from tests.jobs import wait_until


def batch(sequence=0, **fields):
    return Batch(
        **{"format_version": 1, "node": "a", "job": Job(id="j", name="j")} | fields, sequence=sequence
    )


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (b"\xff\xff\xff", "not a protobuf"),
        (batch(format_version=99), "format 99"),
        (batch(node=""), "node name"),
        (batch(operations=Operations(membership=b"\0\0", op=b"\1\1\1")), "Operations.op"),
        (bytes(1_000_000), "limit"),
    ],
    ids=["noise", "newer", "nameless", "ragged", "huge"],
)
async def test_a_malformed_batch_is_rejected_alone(bad, reason, caplog):
    store = ListStore()
    async with gateway(store) as address:
        acks = await upload(address, [batch(0), bad, batch(1)])
    assert [ack.status for ack in acks] == [ACK_STATUS_STORED, ACK_STATUS_REJECTED, ACK_STATUS_STORED]
    assert reason in acks[1].reason
    assert [stored.sequence for stored in store.batches] == [0, 1]
    assert len(store.rejected) == len(caplog.records) == 1


async def test_a_clock_probe_gets_the_gateways_time():
    async with gateway(ListStore()) as address, grpc.aio.insecure_channel(address) as channel:
        before = time.time_ns()
        call = IngestServiceStub(channel).Connect(iter([ConnectRequest(clock_probe=ClockProbe(sent_ns=7))]))
        [reply] = [response.clock_reply async for response in call]
    assert reply.sent_ns == 7
    assert before <= reply.gateway_utc_ns <= time.time_ns()


async def test_a_store_that_is_down_acknowledges_nothing_and_shows_in_health(monkeypatch):
    monkeypatch.setattr(service, "_CHECK_INTERVAL_S", 0.05)
    store = ListStore()
    answers = health_pb2.HealthCheckResponse
    async with gateway(store) as address, grpc.aio.insecure_channel(address) as channel:
        statuses = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert (await statuses.read()).status == answers.SERVING
        store.down = True
        with pytest.raises(grpc.aio.AioRpcError) as failure:
            await upload(address, [batch()])
        assert failure.value.code() == grpc.StatusCode.UNAVAILABLE
        assert "the store is down" in failure.value.details()
        assert (await statuses.read()).status == answers.NOT_SERVING
        store.down = False
        assert (await statuses.read()).status == answers.SERVING


@pytest.mark.parametrize("limit", ["MAX_PENDING_BYTES", "MAX_PENDING_PER_STREAM"])
async def test_a_slow_store_holds_back_the_agent_and_loses_nothing(limit, monkeypatch):
    batches = [batch(sequence) for sequence in range(1, 101)]
    held = 10 * batches[0].ByteSize()
    monkeypatch.setattr(service, limit, held if limit == "MAX_PENDING_BYTES" else 10)
    store, registry = ListStore(), CollectorRegistry()
    store.flowing.clear()

    def pending():
        return registry.get_sample_value("rankwatch_gateway_pending_bytes")

    async with gateway(store, registry=registry) as address:
        sending = asyncio.create_task(upload(address, batches))
        await asyncio.to_thread(wait_until, lambda: pending() >= held, "the gateway to fill")
        done, _ = await asyncio.wait([sending], timeout=0.3)
        assert not done
        assert pending() == held
        store.flowing.set()
        assert [ack.status for ack in await sending] == [ACK_STATUS_STORED] * 100
    assert pending() == 0


async def test_an_agent_that_vanishes_frees_what_it_held():
    store, registry = ListStore(), CollectorRegistry()
    store.flowing.clear()
    async with gateway(store, registry=registry) as address:
        sending = asyncio.create_task(upload(address, [batch()]))
        await asyncio.to_thread(
            wait_until, lambda: registry.get_sample_value("rankwatch_gateway_pending_bytes"), "the batch"
        )
        sending.cancel()
        await asyncio.to_thread(
            wait_until,
            lambda: not registry.get_sample_value("rankwatch_gateway_streams"),
            "the stream to end",
        )
        assert registry.get_sample_value("rankwatch_gateway_pending_bytes") == 0


async def test_a_port_in_use_and_an_open_address_are_refused():
    async with gateway(ListStore()) as address:
        for where, message in [(address, "in use"), ("0.0.0.0:0", "--insecure"), ("7417", "HOST:PORT")]:
            with pytest.raises(RankwatchError, match=message):
                async with gateway(ListStore(), where):
                    pass
