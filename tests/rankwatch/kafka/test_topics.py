import asyncio

from rankwatch._internal.kafka import topics
from rankwatch._internal.kafka.brokers import Brokers
from tests.faults.cable import reserved_port
from tests.jobs import soon


async def test_a_kafka_that_is_down_at_the_start_is_waited_for(caplog):
    with reserved_port() as port:
        creating = asyncio.create_task(topics.create_topics(Brokers.parse(f"127.0.0.1:{port}")))
        await soon(lambda: creating.done() or caplog.text.count("Cannot reach Kafka") > 1, "a second attempt")
        assert not creating.done()
        creating.cancel()
        await asyncio.wait([creating])
