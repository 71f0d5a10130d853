import asyncio

import grpc
import pytest
from aiokafka.partitioner import DefaultPartitioner
from prometheus_client import CollectorRegistry

from ingest_gateway.batches import ack_writer, service
from ingest_gateway.batches.rates import RateLimiter
from ingest_gateway.batches.stores import partition_of
from rankwatch._internal.model import limits
from rankwatch._internal.model.batches import (
    MAX_BATCH_BYTES,
    MAX_RANKS,
    all_valid,
    decode_batch,
    decode_envelope,
    encode_envelopes,
)
from rankwatch._internal.model.columns import pack
from rankwatch._internal.model.limits import LimitError
from rankwatch.v1.events_pb2 import Batch, Marks
from rankwatch.v1.ingest_pb2 import ACK_STATUS_REJECTED, ACK_STATUS_STORED, ConnectRequest, Upload
from rankwatch.v1.ingest_pb2_grpc import IngestServiceStub
from tests.ingest_gateway.serving import ListStore, gateway, upload
from tests.servers import start_up


def batch(**fields):
    return Batch(**{"format_version": 1, "node": "a", "job": {"id": "j", "name": "j"}} | fields)


def labelled(labels):
    return batch(job={"id": "j", "name": "j", "labels": labels})


def with_membership(count=1, **fields):
    return batch(layout={"processes": [{}], "memberships": [fields] * count})


# Each makes a batch of a size, with the name of its limit and the largest size that passes.
SIZES = [
    ("ranks", MAX_RANKS, lambda n: batch(job={"id": "j", "name": "j", "world_size": n})),
    ("ranks", MAX_RANKS, lambda n: batch(layout={"processes": [{"rank": n - 1}]})),
    ("processes", limits.MAX_PROCESSES, lambda n: batch(layout={"processes": [{}] * n})),
    ("memberships", limits.MAX_MEMBERSHIPS, with_membership),
    ("devices", limits.MAX_DEVICES, lambda n: batch(layout={"devices": [{}] * n})),
    ("device_events", limits.MAX_DEVICE_EVENTS, lambda n: batch(device_events=[{}] * n)),
    ("collectors", limits.MAX_COLLECTORS, lambda n: batch(collectors=[{}] * n)),
    ("labels", limits.MAX_LABELS, lambda n: labelled({str(key): "" for key in range(n)})),
    ("label_length", limits.MAX_LABEL_KEY_LENGTH, lambda n: labelled({"k" * n: ""})),
    (
        "label_length",
        limits.MAX_LABEL_VALUE_LENGTH,
        lambda n: batch(layout={"processes": [{"labels": {"pod": "é" * n}}]}),
    ),
    ("name_length", 256, lambda n: batch(node="n" * n)),
    ("name_length", 256, lambda n: with_membership(group="g" * n)),
    ("name_length", 256, lambda n: batch(layout={"devices": [{"id": "d" * n}]})),
    ("name_length", 256, lambda n: batch(job=None, collectors=[{"name": "c" * n}])),
]


@pytest.mark.parametrize(("limit", "most", "make"), SIZES)
def test_a_batch_passes_at_each_limit_and_not_beyond(limit, most, make):
    decode_batch(make(most).SerializeToString())
    # Twice, since what has passed is remembered.
    for _ in range(2):
        with pytest.raises(LimitError, match=f"{most:,}") as refusal:
            decode_batch(make(most + 1).SerializeToString())
        assert refusal.value.limit == limit


def test_an_allowance_takes_a_burst_and_then_the_rate():
    now_s = 0.0
    limiter = RateLimiter(lambda: now_s)
    for _ in range(3):
        limiter.spend(limits.MAX_BYTES_PER_S)
    for now_s in range(1, 100):  # noqa: B007
        limiter.spend(limits.MAX_BYTES_PER_S)
    with pytest.raises(LimitError, match="32 MiB a second"):
        limiter.spend(2 * limits.MAX_BYTES_PER_S)


async def test_a_stream_past_its_rate_is_answered_for_what_was_taken_and_then_ended(monkeypatch):
    monkeypatch.setattr(limits, "MAX_MESSAGES_PER_S", 0.01)
    monkeypatch.setattr(limits, "BURST_S", 1050)
    store, registry = ListStore(), CollectorRegistry()
    requests = [ConnectRequest(upload=Upload(batch=batch().SerializeToString()))] * 11
    async with gateway(store, registry=registry) as address, grpc.aio.insecure_channel(address) as channel:
        call = IngestServiceStub(channel).Connect()
        for request in requests:
            await call.write(request)
        acks = [(await call.read()).ack.status for _ in range(10)]
        assert await call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "a second" in await call.details()
        assert acks == [ACK_STATUS_STORED] * len(store.batches)
        assert [ack.status for ack in await upload(address, [batch()])] == [ACK_STATUS_STORED]
    assert registry.get_sample_value("rankwatch_gateway_limited_total", {"limit": "rate"}) == 1


@pytest.mark.live
async def test_oversize_input_is_refused_under_a_memory_cap(tmp_path):
    # Two bytes on the wire for each row, and forty times that once parsed: 1.4 GB for all of these together.
    swelling = [with_membership(MAX_BATCH_BYTES // 2 - 100).SerializeToString()] * 40
    oversize = [bytes(4_000_000)] * 5 + [make(most + 1) for _, most, make in SIZES]
    cap = ("prlimit", f"--data={768 << 20}")
    with start_up(tmp_path, "--no-agent", prefix=cap) as up:
        address = (await asyncio.to_thread(up.ready)).grpc
        *refused, last = await upload(address, [*swelling, *oversize, batch()])
        assert {ack.status for ack in refused} == {ACK_STATUS_REJECTED}
        assert all("limit is" in ack.reason or "1 to 256" in ack.reason for ack in refused)
        assert last.status == ACK_STATUS_STORED
        with pytest.raises(grpc.aio.AioRpcError) as failure:
            await upload(address, [bytes(64 << 20)])
        assert failure.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        metrics = up.metrics()
    assert 'rankwatch_gateway_limited_total{limit="memberships"} 41' in metrics
    assert 'rankwatch_gateway_limited_total{limit="bytes"} 5' in metrics


def test_envelopes_keep_their_batches_in_order_and_within_the_limit():
    sizes = [0, 100, 120, 20_000, 500_000, 500_000, MAX_BATCH_BYTES - 100, 1]
    batches = [batch(collectors=[{"detail": "x" * size}]) for size in sizes]
    envelopes = list(encode_envelopes(batches, 7))
    assert [len(decode_envelope(data).batches) for data in envelopes] == [5, 1, 2]
    assert [each for data in envelopes for each in decode_envelope(data).batches] == batches
    assert max(map(len, envelopes)) <= 900_000


def test_keys_are_packed_by_the_partition_that_kafka_gives_them():
    for number in range(200):
        key, partitions = f"job/é-{number}", list(range(number % 13 + 1))
        assert partition_of(key, len(partitions)) == DefaultPartitioner()(
            key.encode(), partitions, partitions
        )


def test_many_batches_are_valid_only_if_each_is():
    def marked(processes, process):
        marks = pack(Marks, process=[process], mark=[1], time_ns=[0])
        return batch(layout={"processes": [{}] * processes}, marks=marks)

    assert all_valid([marked(1, 0), batch(), marked(4, 3)])
    assert not all_valid([marked(1, 1), batch(), marked(4, 3)])
    assert not all_valid([marked(1, 0), batch(node="")])


def together(*ids, data=None):
    data = data or batch().SerializeToString()
    return ConnectRequest(uploads={"uploads": [{"id": number, "batch": data} for number in ids]})


async def test_the_uploads_of_a_message_are_answered_together_and_rejected_alone():
    request = together(1, 2, 3)
    request.uploads.uploads[1].batch = b"\xff"
    async with gateway(ListStore()) as address, grpc.aio.insecure_channel(address) as channel:
        call = IngestServiceStub(channel).Connect(iter([request, together(*range(65))]))
        acks = [(ack.id, ack.status) for ack in (await call.read()).acks.acks]
        assert acks == [(1, ACK_STATUS_STORED), (2, ACK_STATUS_REJECTED), (3, ACK_STATUS_STORED)]
        assert await call.details() == "a message has 65 uploads and the limit is 64"


@pytest.mark.parametrize(("messages", "held_s"), [(4, 600), (1, 0.01)])
async def test_a_busy_gateway_holds_answers_until_there_are_enough_or_time_is_up(
    monkeypatch, messages, held_s
):
    monkeypatch.setattr(service, "BUSY_STREAMS", 0)
    monkeypatch.setattr(ack_writer, "_HELD_S", held_s)
    requests = [together(2 * number, 2 * number + 1) for number in range(messages)]
    registry = CollectorRegistry()
    async with (
        gateway(ListStore(), registry=registry) as address,
        grpc.aio.insecure_channel(address) as channel,
    ):
        [response] = [response async for response in IngestServiceStub(channel).Connect(iter(requests))]
    assert sorted(ack.id for ack in response.acks.acks) == list(range(2 * messages))
    assert registry.get_sample_value("rankwatch_gateway_pending_bytes") == 0
