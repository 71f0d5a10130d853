import asyncio
import contextlib
import json

import pytest
from aiokafka import TopicPartition
from aiokafka.admin import NewTopic, RecordsToDelete
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Counter

from rankwatch._internal.kafka import topics
from rankwatch._internal.kafka.brokers import Brokers
from rankwatch.anomalies import Anomaly
from rankwatch.errors import FormatError, NewerFormatError
from rankwatch.v1.services_pb2 import ServiceWindow
from sinks.delivery.encoding import decode, encode
from sinks.delivery.retry import FollowerMeters
from sinks.kafka.results import RESULT_TOPICS, TopicSink, follow
from sinks.kafka.services import encode_window
from tests.jobs import DEADLINE_S, soon
from tests.sinks.kafka import kafka_admin
from tests.sinks.results import AWKWARD_NAME, ListSink, anomaly, job_summary, rank_summaries

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


@given(st.just(AWKWARD_NAME) | st.text())
def test_any_name_comes_back_from_one_line_of_json(name):
    record = anomaly(job=name, summary=name, labels={name: name})
    message = encode(record)
    assert json.loads(message.value)["job"] == name
    assert message.value.decode().isprintable()
    assert decode(message.topic, message.value) == record


@given(
    st.sampled_from([anomaly(), job_summary(), rank_summaries()]), st.integers(0, 200), st.binary(max_size=4)
)
def test_a_spoilt_result_is_read_or_refused(result, at, noise):
    topic, value, _ = encode(result)
    with contextlib.suppress(FormatError):
        assert decode(topic, value[:at] + noise + value[at + 1 :]).format_version == 1


@settings(max_examples=300)
@given(st.sampled_from(list(Anomaly.DESCRIPTOR.fields_by_name)), JSON_VALUES)
def test_an_anomaly_with_any_value_in_a_field_is_read_or_refused(field, value):
    document = json.loads(encode(anomaly()).value) | {field: value}
    with contextlib.suppress(FormatError):
        assert decode(topics.ANOMALIES, json.dumps(document).encode()).format_version == 1


def test_unknown_fields_pass_and_a_newer_format_is_refused():
    document = json.loads(encode(anomaly()).value)
    assert decode(topics.ANOMALIES, json.dumps(document | {"later": {"x": 1}}).encode()) == anomaly()
    assert decode(topics.SUMMARIES, encode(job_summary()).value + b"\xf8\x3f\x01").job == job_summary().job
    for result in (anomaly(), job_summary()):
        result.format_version = 2
        with pytest.raises(NewerFormatError, match="format 2"):
            decode(*encode(result)[:2])


@pytest.fixture
async def producer(stack):
    await topics.create_topics(Brokers.parse(stack.kafka))
    async with topics.connected(topics.new_producer(Brokers.parse(stack.kafka))) as producer:
        yield producer


@contextlib.asynccontextmanager
async def following(stack, sink, group, registry=None, **options):
    meters = FollowerMeters(registry or CollectorRegistry(), group)
    task = asyncio.create_task(follow(Brokers.parse(stack.kafka), f"test-{group}", sink, meters, **options))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


@pytest.mark.live
async def test_a_follower_skips_junk_and_commits_only_what_its_sink_has(stack, producer, monkeypatch):
    monkeypatch.setattr("rankwatch._internal.kafka.consumer._LAG_INTERVAL_S", 0.1)
    results = [anomaly(job_id="followed", state="resolved"), job_summary("ended", job_id="followed")]
    for junk in (b"\xff", b"", b"[1]", b"7", b"{}", b'{"format_version": 99}'):
        for topic in RESULT_TOPICS:
            await producer.send_and_wait(topic, junk, b"job/followed")
    oversize = Counter("oversize", "", registry=CollectorRegistry())
    await TopicSink(producer, encode, oversize).write(
        [anomaly(job_id="followed", summary="x" * 2_000_000), *results]
    )
    assert oversize._value.get() == 1
    sink, registry = ListSink(), CollectorRegistry()

    def lag():
        return registry.get_sample_value("rankwatch_follower_lag_messages", {"follower": "junk"})

    sink.down = True
    async with following(stack, sink, "junk", registry=registry):
        await soon(lambda: sink.failures and lag() >= 14, "a failed write, and its lag")
    sink.down, registry = False, CollectorRegistry()
    async with following(stack, sink, "junk", registry=registry):
        await soon(lambda: all(each in sink.results for each in results), "results")
    assert all(result.format_version == 1 for result in sink.results)
    labels = {"follower": "junk", "reason": "unreadable"}
    assert registry.get_sample_value("rankwatch_follower_dropped_total", labels) >= 12


@pytest.mark.live
async def test_a_follower_that_begins_at_the_end_misses_nothing_later_and_counts_what_expired(
    stack, producer
):
    # A topic of its own, since records get deleted. Any but the anomalies' is read as summaries.
    topic, sink, registry = "test.expiring", ListSink(), CollectorRegistry()
    place, options = TopicPartition(topic, 0), {"topics": [topic], "from_start": False}

    async def send(job_id):
        await producer.send_and_wait(topic, encode(job_summary(job_id=job_id)).value)

    async with kafka_admin(stack) as admin:
        await admin.create_topics([NewTopic(topic, 1, 1)])
        await send("before its time")
        async with following(stack, sink, "late", **options), asyncio.timeout(DEADLINE_S):
            while not await admin.list_consumer_group_offsets("test-late"):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        for job_id in ("deleted", "deleted too", "kept"):
            await send(job_id)
        await admin.delete_records({place: RecordsToDelete(3)})
    labels = {"follower": "late", "reason": "expired"}
    async with following(stack, sink, "late", registry=registry, **options):
        await soon(
            lambda: registry.get_sample_value("rankwatch_follower_dropped_total", labels) == 2, "the count"
        )
    assert [result.job.job.id for result in sink.results] == ["kept"]


@pytest.mark.live
async def test_a_window_that_is_too_large_is_counted(producer):
    oversize = Counter("oversize", "", registry=CollectorRegistry())
    await TopicSink(producer, encode_window, oversize).write([ServiceWindow(service="x", source="x" * 10**6)])
    assert oversize._value.get() == 1
