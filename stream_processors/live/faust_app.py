"""Faust as the consumer group of a `PartitionHost`.

Faust provides the group membership and the stream. We keep offsets and state ourselves: Faust would commit
a message whose handler raised, and its tables hold no value over 1 MB.
"""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator
from typing import Any

import faust
from aiokafka import TopicPartition

from rankwatch._internal.kafka.brokers import Brokers
from rankwatch._internal.kafka.consumer import SESSION_TIMEOUT_S, Consumer
from rankwatch._internal.kafka.partition_host import PartitionHost
from rankwatch._internal.kafka.private_api import private_attribute
from rankwatch.errors import RankwatchError
from stream_processors.live.kafka_log import FETCH_BYTES

# An envelope can have 900 KB, so Faust's default of 4,096 could hold gigabytes.
_BUFFERED_MESSAGES = 256
# If fetched messages wait this long, aiokafka fetches only the other partitions. Quiet partitions then
# block the busy one for 1.5 s. aiokafka's default of 0.1 s is less than a large job's evaluation takes.
_PREFETCH_BACKOFF_S = 5.0
_STOP_TIMEOUT_S = 5.0


class FaustGroup:
    """A `ConsumerGroup`. Heartbeats run on Faust's own thread, so a busy engine stays a member."""

    def __init__(self, app: Any, topic: str, reader: Consumer) -> None:
        self._app = app
        self._topic = topic
        self._starting: asyncio.Task[None] | None = None
        self._client = private_attribute(app, "consumer._thread._ensure_consumer")
        self._call_on_thread = private_attribute(app, "consumer._thread.call_thread")
        # Faust has not made its client yet, but the reader's is of the same class.
        private_attribute(reader.client, "_fetcher._prefetch_backoff")

    async def run(self, host: PartitionHost[Any]) -> None:
        async def consume(stream: Any) -> None:
            async for event in stream.noack().events():
                await host.deliver((event.message,))

        async def on_revoked(*_: Any, **__: Any) -> None:
            await host.revoke()

        async def on_assigned(app: Any, assigned: set[Any], **_: Any) -> None:
            self._client()._fetcher._prefetch_backoff = _PREFETCH_BACKOFF_S
            numbers = [each.partition for each in assigned if each.topic == self._topic]
            host.assign(numbers, app.consumer_generation_id)

        app = self._app
        topic = app.topic(self._topic, key_serializer="raw", value_serializer="raw", acks=False)
        app.agent(topic, name="judge")(consume)
        app.on_partitions_revoked.connect(on_revoked)
        app.on_partitions_assigned.connect(on_assigned)
        self._starting = asyncio.create_task(app.start())
        while not app.crashed:
            if self._starting.done():
                self._starting.result()
            await asyncio.sleep(0.5)
        raise RankwatchError(f"The Kafka consumer failed: {app.crash_reason!r}.")

    async def commit(self, offsets: dict[TopicPartition, int]) -> None:
        # Faust's own commit would end the app at any error.
        await self._call_on_thread(self._client().commit, offsets)

    def is_rebalancing(self) -> bool:
        return bool(self._app.rebalancing or not self._app.rebalancing_count)

    async def aclose(self) -> None:
        """Leave the group, without waiting long for a Kafka that is down."""
        if self._starting:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._app.stop(), _STOP_TIMEOUT_S)
            self._starting.cancel()


def _credentials(brokers: Brokers) -> Any:
    if login := brokers.login:
        return faust.SASLCredentials(
            username=login.user, password=login.password, mechanism=login.mechanism, ssl_context=brokers.tls
        )
    return faust.SSLCredentials(brokers.tls) if brokers.tls else None


@contextlib.asynccontextmanager
async def faust_group(brokers: Brokers, name: str, topic: str, reader: Consumer) -> AsyncIterator[FaustGroup]:
    """Yield a member that has not joined yet. Raise `RankwatchError` if a private attribute is missing."""
    # Faust insists on a folder, although nothing is kept in it.
    with tempfile.TemporaryDirectory(prefix="rankwatch-faust-") as folder:
        app = faust.App(
            name,
            broker=[f"kafka://{server}" for server in brokers.servers],
            broker_credentials=_credentials(brokers),
            datadir=folder,
            loop=asyncio.get_running_loop(),
            web_enabled=False,
            topic_disable_leader=True,
            topic_allow_declare=False,
            table_standby_replicas=0,
            stream_wait_empty=False,
            stream_buffer_maxsize=_BUFFERED_MESSAGES,
            broker_session_timeout=SESSION_TIMEOUT_S,
            broker_heartbeat_interval=1.0,
            consumer_max_fetch_size=FETCH_BYTES,
            consumer_auto_offset_reset="earliest",
        )
        async with contextlib.aclosing(FaustGroup(app, topic, reader)) as group:
            yield group
