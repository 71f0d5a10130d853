"""A processor on a real Kafka. Its group delivers nothing and reports no error, as Faust sometimes does."""

import asyncio
from unittest import mock

import pytest
from aiokafka.admin import NewTopic
from aiokafka.errors import CommitFailedError
from prometheus_client import CollectorRegistry

from rankwatch._internal.kafka import topics
from rankwatch._internal.kafka.brokers import Brokers
from rankwatch._internal.kafka.consumer import open_consumer
from rankwatch._internal.model.batches import encode_envelopes
from rankwatch._internal.model.thresholds import ThresholdPolicy
from stream_processors.live import kafka_processor
from stream_processors.live.meters import Meters
from tests.jobs import soon
from tests.sinks.kafka import kafka_admin, messages_of
from tests.stream_processors.engine.feeding import utc_ns
from tests.stream_processors.live.events import halves

pytestmark = pytest.mark.live


async def test_it_reads_past_a_silent_faust_publishes_only_as_the_owner_and_reports_a_stall(
    stack, monkeypatch
):
    names = ("EVENTS", "CHECKPOINTS", "ANOMALIES", "SUMMARIES")
    for name in names:
        monkeypatch.setattr(topics, name, f"test.silent.{name.lower()}")
    async with kafka_admin(stack) as admin:
        await admin.create_topics([NewTopic(getattr(topics, name), 1, 1) for name in names])
    monkeypatch.setattr(kafka_processor, "_OVERDUE_NS", 0)
    monkeypatch.setattr(kafka_processor, "TICK_S", 0.05)
    commit = mock.AsyncMock(side_effect=CommitFailedError)
    group = mock.Mock(run=lambda _: asyncio.Event().wait(), commit=commit, is_rebalancing=lambda: False)
    brokers, registry = Brokers.parse(stack.kafka), CollectorRegistry()

    async def published():
        return await asyncio.to_thread(messages_of, stack, topics.ANOMALIES)

    async with (
        topics.connected(topics.new_producer(brokers)) as producer,
        open_consumer(brokers) as reader,
    ):
        for name in names[1:]:
            await producer.partitions_for(getattr(topics, name))
        for batch in halves("silent")[0]:
            await producer.send(topics.EVENTS, next(encode_envelopes([batch], utc_ns(batch))))
        await producer.flush()
        processor = kafka_processor.KafkaProcessor(
            group, reader, producer, ThresholdPolicy(), Meters(registry)
        )
        processor.host.assign([0], 1)
        running = asyncio.create_task(processor.host.run())
        try:
            await soon(lambda: "gone to another" in (processor.unready() or ""), "the group's refusal")
            assert await published() == []
            commit.side_effect = None
            await soon(lambda: not processor.unready(), "readiness")
            assert await published()
            assert b"rankwatch_anomaly_open" in processor.exposition()
            await soon(lambda: registry.get_sample_value("rankwatch_processor_lag_messages") == 0, "no lag")
            assert processor.stalled() is None
            monkeypatch.setattr(kafka_processor, "_STALL_S", 0.2)
            async with processor.host._lock:
                assert "no message was processed" in await soon(processor.stalled, "the stall")
        finally:
            running.cancel()
            await asyncio.wait([running])
