import asyncio
import contextlib
import time

import pytest

from edge_agent.support.clock import GatewayClock, node_utc_offset_ns
from edge_agent.transport.sender import Sender
from edge_agent.transport.spool import Spool
from rankwatch._internal.net.grpc_channel import Endpoint
from rankwatch.v1.events_pb2 import COLLECTOR_STATE_DEGRADED, COLLECTOR_STATE_OK, Batch
from tests.ingest_gateway.serving import ListStore, gateway
from tests.jobs import free_port, soon


@pytest.fixture
def spool(tmp_path):
    with contextlib.closing(Spool(tmp_path, 1 << 20)) as opened:
        yield opened


@contextlib.asynccontextmanager
async def sending(address, spool, clock=None, **settings):
    sender = Sender(Endpoint(address), spool, clock or GatewayClock(), **settings)
    task = asyncio.create_task(sender.run())
    yield sender
    assert not task.done()
    task.cancel()
    await asyncio.wait([task])


def add(spool, *sequences):
    for sequence in sequences:
        spool.append(Batch(format_version=1, node="n1", sequence=sequence).SerializeToString())


def stored(store):
    return {batch.sequence for batch in store.batches}


async def test_a_backlog_waits_for_the_gateway_and_survives_its_restart(spool):
    address, store = f"127.0.0.1:{free_port()}", ListStore()
    add(spool, *range(300))
    async with sending(address, spool) as sender:
        await soon(lambda: address in sender.health().detail, "the outage to be reported")
        async with gateway(store, address):
            await soon(lambda: not len(spool), "the backlog")
            assert sender.health().state == COLLECTOR_STATE_OK
        add(spool, 300)
        sender.wake()
        async with gateway(store, address):
            await soon(lambda: not len(spool), "the batch made during the restart")
    assert stored(store) == set(range(301))


async def test_nothing_is_forgotten_while_the_gateways_store_is_down(spool):
    store = ListStore()
    store.down = True
    add(spool, 0, 1)
    async with gateway(store) as address, sending(address, spool) as sender:
        await soon(lambda: sender.health().state == COLLECTOR_STATE_DEGRADED, "the failure")
        assert len(spool) == 2
        store.down = False
        await soon(lambda: not len(spool), "delivery")
    assert stored(store) == {0, 1}


async def test_a_stream_that_breaks_leaves_no_writer_waiting(spool):
    def writers():
        return [task for task in asyncio.all_tasks() if "_consume_request_iterator" in repr(task)]

    address = f"127.0.0.1:{free_port()}"
    add(spool, 0)
    async with sending(address, spool):
        async with gateway(ListStore(), address):
            await soon(lambda: not len(spool), "delivery")
            [writer] = writers()
        await soon(writer.done, "the writer to end")


async def test_a_gateway_that_stops_answering_is_dialled_again(spool):
    store = ListStore()
    store.flowing.clear()
    add(spool, 0)
    async with gateway(store) as address, sending(address, spool, answer_timeout_s=0.5) as sender:
        await soon(lambda: "no answer" in sender.health().detail, "the timeout")
        store.flowing.set()
        await soon(lambda: not len(spool), "delivery")
    assert stored(store) == {0}


async def test_a_rejected_batch_is_counted_and_holds_up_no_other(spool):
    store = ListStore()
    add(spool, 0)
    spool.append(b"\xff not a batch")
    add(spool, 1)
    async with gateway(store) as address, sending(address, spool) as sender:
        await sender.flush(60)
        assert "rejected 1 batches" in sender.health().detail
    assert (stored(store), len(store.rejected), len(spool)) == ({0, 1}, 1, 0)


async def test_round_trips_measure_the_gateways_clock(spool):
    clock = GatewayClock()
    async with gateway(ListStore()) as address, sending(address, spool, clock):
        await soon(lambda: clock.read(0).HasField("error_ns"), "a round trip")
    # Each reading of both clocks can only be early, by however long the thread was held between the two.
    true_offset_ns = max(node_utc_offset_ns() for _ in range(10))
    mapping = clock.read(time.monotonic_ns())
    assert abs(mapping.utc_offset_ns - true_offset_ns) <= mapping.error_ns + 10_000
