"""Faust agents that do the least: decode the processor's own messages, or take one message for each event."""

import asyncio
import itertools
import os
import subprocess
import sys
import tempfile
import time

import faust
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from benchmarks.scale.load import Fleet
from rankwatch._internal.kafka import topics
from rankwatch._internal.model.batches import decode_envelope
from rankwatch._internal.model.columns import pack, unpack, unpack_all
from rankwatch.v1.events_pb2 import Operations
from stream_processors.engine.support.arrays import select

_SINGLE_EVENTS = "bench.single-events"
_EVENTS = {topics.EVENTS: 3_000_000, _SINGLE_EVENTS: 20_000}


def decoding_only(kafka: str) -> float:
    """Return the events per CPU-second of an agent that decodes what is on the events topic."""
    return _in_a_process(kafka, topics.EVENTS)


def message_per_event(kafka: str, fleet: Fleet) -> float:
    """Return the events per CPU-second of an agent that gets each in a message of its own."""

    async def produce() -> None:
        columns = unpack(next(itertools.islice(fleet.read(0), 3, None))[0].operations)
        rows = range(len(columns["op"]))
        events = [
            pack(Operations, **select(columns, slice(row, row + 1))).SerializeToString() for row in rows
        ]
        admin = AIOKafkaAdminClient(bootstrap_servers=kafka)
        await admin.start()
        await admin.create_topics([NewTopic(_SINGLE_EVENTS, 1, 1)])
        await admin.close()
        async with AIOKafkaProducer(bootstrap_servers=kafka) as producer:
            for number in range(_EVENTS[_SINGLE_EVENTS] + 1):
                await producer.send(_SINGLE_EVENTS, events[number % len(events)], partition=0)

    asyncio.run(produce())
    return _in_a_process(kafka, _SINGLE_EVENTS)


def _in_a_process(kafka: str, topic: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __name__, kafka, topic, folder]
        return float(subprocess.run(command, stdout=subprocess.PIPE, timeout=600, check=True).stdout)


def _events_in(topic: str, data: bytes) -> int:
    if topic == _SINGLE_EVENTS:
        return len(Operations.FromString(data).op)
    return len(unpack_all(Operations, [batch.operations for batch in decode_envelope(data).batches])[0]["op"])


async def _consume(kafka: str, topic: str, folder: str) -> None:
    app = faust.App(
        f"bench-{topic}",
        broker=f"kafka://{kafka}",
        datadir=folder,
        loop=asyncio.get_running_loop(),
        web_enabled=False,
        topic_disable_leader=True,
        topic_allow_declare=False,
        stream_buffer_maxsize=4096 if topic == _SINGLE_EVENTS else 64,
        consumer_auto_offset_reset="earliest",
    )

    @app.agent(app.topic(topic, key_serializer="raw", value_serializer="raw"))
    async def count(stream: faust.StreamT) -> None:
        events, started_s = 0, None
        async for data in stream:
            if started_s is None:
                started_s = time.process_time()
            elif (events := events + _events_in(topic, data)) >= _EVENTS[topic]:
                print(events / (time.process_time() - started_s), flush=True)
                # Faust takes longer to stop than this took to measure.
                os._exit(0)

    await app.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_consume(*sys.argv[1:]))
