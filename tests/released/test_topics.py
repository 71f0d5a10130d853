"""The messages that a release left on each Kafka topic are read whole.

They come from one partition, with a job whose rank 1 is slow and an idle node with a GPU fault.
"""

import json
from collections import Counter
from types import SimpleNamespace
from unittest import mock

from aiokafka import TopicPartition
from prometheus_client import CollectorRegistry

from rankwatch._internal.kafka import topics as _topics
from rankwatch._internal.model.batches import decode_envelope, key_of, validate
from rankwatch._internal.model.thresholds import ThresholdPolicy
from rankwatch._internal.spans.messages import decode_group, decode_window
from rankwatch.anomalies import Anomaly, to_dict
from rankwatch.v1.capture_pb2 import Order
from sinks.delivery.encoding import decode, encode
from sinks.influx.line_protocol import lines_of
from stream_processors.live.kafka_log import KafkaLog
from stream_processors.live.meters import Meters
from stream_processors.live.partition import Partition
from stream_processors.spans.counting import SpanCounter
from tests.released.stored import assert_same, missing_points, read_json

MESSAGES = read_json("topics/messages.json.xz")


def messages_of(*topics):
    return [
        SimpleNamespace(
            topic=each["topic"],
            offset=offset,
            key=each["key"] and each["key"].encode(),
            value=each["value"] and bytes.fromhex(each["value"]),
            headers=each["headers"],
        )
        for offset, each in enumerate(each for each in MESSAGES if each["topic"] in topics)
    ]


class StoredTopics:
    """Stands in for a Kafka consumer."""

    async def end_offsets(self, topic, numbers):
        return {TopicPartition(topic, number): len(messages_of(topic)) for number in numbers}

    async def read_range(self, partition, start, stop):
        yield messages_of(partition.topic)[start:stop]


def test_events_are_valid_batches_under_their_key():
    nodes = Counter()
    for message in messages_of("rankwatch.events"):
        for batch in decode_envelope(message.value).batches:
            validate(batch)
            assert key_of(batch).encode() == message.key
            nodes[batch.node] += 1
    assert (sorted(nodes), nodes.total()) == (["idle", "sim-0000", "sim-0001"], 162)


async def test_a_processor_takes_over_from_the_last_checkpoint_and_the_events():
    sink, registry = mock.AsyncMock(), CollectorRegistry()
    log = KafkaLog(0, StoredTopics(), mock.AsyncMock(), mock.AsyncMock(), mock.Mock())
    log.save_checkpoint = mock.AsyncMock()
    partition = Partition(log, sink, ThresholdPolicy(), Meters(registry))
    await partition.restore()
    assert partition.next_offset == 153
    await partition.catch_up(162)
    for later_s in (1, 900):
        partition.advance(partition.reached_ns + later_s * 10**9)
    await partition.flush()

    results = [result for call in sink.write.call_args_list for result in call.args[0]]
    last = {each.id: each for each in results if isinstance(each, Anomaly)}
    opened = [json.loads(message.value) for message in messages_of("rankwatch.anomalies")]
    assert {each.id: (each.kind, each.state) for each in last.values()} == {
        each["id"]: (each["kind"], "resolved") for each in opened
    }
    assert all(each.revision > 1 for each in results if isinstance(each, Anomaly))
    # An incident whose state had been lost would be closed at the time of its last record.
    assert all(
        each.resolved_at.ToNanoseconds() > partition.reached_ns - 900 * 10**9 for each in last.values()
    )
    assert registry.get_sample_value("rankwatch_processor_checkpoints_total", {"outcome": "damaged"}) == 0


def test_anomalies_keep_every_field():
    messages = messages_of("rankwatch.anomalies")
    found = [to_dict(decode(message.topic, message.value)) for message in messages]
    assert [(each["kind"], each["ranks"]) for each in found] == [("gpu_fault", []), ("straggler", [1])]
    assert_same(found, [json.loads(message.value) for message in messages])


def test_results_keep_their_keys_and_give_the_same_influxdb_points():
    messages = messages_of("rankwatch.anomalies", "rankwatch.summaries")
    results = [decode(message.topic, message.value) for message in messages]
    assert len(results) == 86
    assert [(each.topic, each.key) for each in map(encode, results)] == [(m.topic, m.key) for m in messages]
    lines = [line for result in results for line in lines_of(result)]
    assert missing_points(read_json("topics/influx.json.xz"), lines) == []


def test_spans_are_counted_into_the_windows_that_the_release_made_of_them():
    counter = SpanCounter("partition-0")
    for message in messages_of("rankwatch.spans"):
        counter.take(message.offset, message.value, decode_group(message.value).received_utc_ns)
    counter.settle_all()
    released = [decode_window(message.value) for message in messages_of("rankwatch.services")]
    assert [(each.service, each.requests.count) for each in released] == [("worker", 12), ("api", 12)]
    assert {each.service: each for each in counter.results()} == {each.service: each for each in released}


def test_an_order_says_what_to_capture_and_where_to_deliver_it():
    [order] = [Order.FromString(message.value) for message in messages_of("rankwatch.orders")]
    assert (order.format_version, order.capture_id, order.console_url) == (1, "c1", "http://console")
    assert (order.locate.kind, order.locate.name) == ("job", "team/llama")


async def test_a_rejected_message_has_the_same_headers():
    """Only people read this topic, so what must hold is how it is written."""
    [released], producer = messages_of("rankwatch.rejected"), mock.AsyncMock()
    await _topics.send_rejected(producer, released.value, released.headers["reason"], "gateway")
    call = producer.send_and_wait.call_args
    assert call.args == (released.topic, released.value)
    assert_same({name: value.decode() for name, value in call.kwargs["headers"]}, released.headers)
