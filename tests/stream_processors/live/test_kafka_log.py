import json
import random

import pytest
from aiokafka.admin import NewTopic
from prometheus_client import CollectorRegistry, Counter

from rankwatch._internal.kafka import topics
from rankwatch._internal.kafka.brokers import Brokers
from rankwatch._internal.kafka.consumer import open_consumer
from rankwatch.errors import NewerFormatError
from stream_processors.live.checkpoint import Checkpoint
from stream_processors.live.kafka_log import KafkaLog
from tests.sinks.kafka import kafka_admin

pytestmark = pytest.mark.live


@pytest.fixture
async def producer(stack, monkeypatch, request):
    """Checkpoints go to a topic of this test's own."""
    monkeypatch.setattr(topics, "CHECKPOINTS", f"test.{request.node.name}")
    async with kafka_admin(stack) as admin:
        await admin.create_topics([NewTopic(topics.CHECKPOINTS, 1, 1)])
    async with topics.connected(topics.new_producer(Brokers.parse(stack.kafka))) as producer:
        await producer.send_and_wait(topics.CHECKPOINTS, None, b"proves that the topic is ready")
        yield producer


@pytest.fixture
async def take_over(stack, producer):
    """Return a new owner's log, and the checkpoint that it finds."""

    async def commit(_):
        pass

    async def take_over():
        log = KafkaLog(0, reader, producer, commit, Counter("uncopied", "", registry=CollectorRegistry()))
        data = await log.load_checkpoint()
        return log, data and Checkpoint.decode(data)

    async with open_consumer(Brokers.parse(stack.kafka)) as reader:
        yield take_over


def checkpoint(number, size=100):
    return Checkpoint(number, 0, {"job/large": (random.Random(number).randbytes(size), 0)}, [])


def before_the_manifest(patch, producer, action):
    send = producer.send

    async def interrupted(topic, value, key, partition):
        if key.startswith(b"manifest"):
            patch.setattr(producer, "send", send)
            await action()
        return await send(topic, value, key, partition)

    patch.setattr(producer, "send", interrupted)


async def test_a_checkpoint_of_many_chunks_survives_a_later_one_that_is_cut_short(
    take_over, producer, monkeypatch
):
    async def die():
        raise ConnectionError

    log, found = await take_over()
    assert found is None
    await log.save_checkpoint(checkpoint(1, 1_200_000))
    await log.save_checkpoint(checkpoint(2, 1_200_000))
    before_the_manifest(monkeypatch, producer, die)
    with pytest.raises(ConnectionError):
        await log.save_checkpoint(checkpoint(3, 1_200_000))
    successor, found = await take_over()
    assert found == checkpoint(2, 1_200_000)
    await successor.save_checkpoint(checkpoint(4))
    assert len((await take_over())[0]._stored) == 2


async def test_a_former_owner_that_still_writes_spoils_nothing(take_over, producer, monkeypatch):
    async def lose_the_partition():
        successor, _ = await take_over()
        await successor.save_checkpoint(checkpoint(9))

    former, _ = await take_over()
    await former.save_checkpoint(checkpoint(1))
    before_the_manifest(monkeypatch, producer, lose_the_partition)
    for number in (2, 3):
        await former.save_checkpoint(checkpoint(number))
        assert (await take_over())[1] == checkpoint(9)


async def test_a_newer_manifest_is_refused(take_over, producer):
    await producer.send_and_wait(
        topics.CHECKPOINTS, json.dumps({"format_version": 2}).encode(), b"manifest/x"
    )
    with pytest.raises(NewerFormatError, match="format 2"):
        await take_over()
