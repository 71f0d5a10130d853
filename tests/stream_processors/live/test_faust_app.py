"""The adapter and its start-up check, with the real Faust and aiokafka on a real Kafka."""

import asyncio
import secrets
from unittest import mock

import pytest
from aiokafka import TopicPartition
from aiokafka.admin import NewTopic
from faust.transport.drivers.aiokafka import AIOKafkaConsumerThread

from rankwatch._internal.kafka import topics
from rankwatch._internal.kafka.brokers import Brokers
from rankwatch._internal.kafka.consumer import open_consumer
from rankwatch._internal.kafka.private_api import producer_check
from rankwatch.errors import RankwatchError
from stream_processors.live.faust_app import faust_group
from tests.jobs import soon
from tests.sinks.kafka import kafka_admin

pytestmark = pytest.mark.live


async def test_it_joins_delivers_and_commits(stack):
    brokers, name = Brokers.parse(stack.kafka), f"test.faust.{secrets.token_hex(4)}"
    host = mock.Mock(deliver=mock.AsyncMock(), revoke=mock.AsyncMock())
    async with (
        kafka_admin(stack) as admin,
        topics.connected(topics.new_producer(brokers)) as producer,
        open_consumer(brokers) as reader,
        faust_group(brokers, name, name, reader) as group,
    ):
        await admin.create_topics([NewTopic(name, 1, 1)])
        await producer.send_and_wait(name, b"hello")
        assert group.is_rebalancing()
        running = asyncio.create_task(group.run(host))
        try:
            await soon(lambda: host.deliver.called and not group.is_rebalancing(), "the message")
            host.assign.assert_called_with([0], 1)
            [message] = host.deliver.call_args.args[0]
            assert (message.partition, message.offset, message.value) == (0, 0, b"hello")
            await group.commit({TopicPartition(name, 0): 1})
            assert [each.offset for each in (await admin.list_consumer_group_offsets(name)).values()] == [1]
        finally:
            running.cancel()


@pytest.mark.parametrize("name", ["_ensure_consumer", "_prefetch_backoff"])
async def test_it_does_not_start_without_a_private_attribute(stack, monkeypatch, name):
    brokers = Brokers.parse(stack.kafka)
    async with open_consumer(brokers) as reader:
        monkeypatch.delattr(
            AIOKafkaConsumerThread if name == "_ensure_consumer" else reader.client._fetcher, name
        )
        with pytest.raises(RankwatchError, match=f"{name}, which the installed aiokafka or Faust lacks"):
            async with faust_group(brokers, "test-unfit", topics.EVENTS, reader):
                pass


async def test_a_producer_that_has_stopped_fails_its_check(stack):
    async with topics.connected(topics.new_producer(Brokers.parse(stack.kafka))) as producer:
        check = producer_check(producer)
        assert check() is None
    assert check() == "the Kafka producer has failed"
