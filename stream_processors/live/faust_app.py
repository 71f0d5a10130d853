"""The Faust app that shares the events topic among processors.

Faust brings the consumer group and the stream. Offsets and state are ours: it would commit a message whose
handler raised, and its tables hold no value over 1 MB.
"""

import asyncio
import contextlib
import logging
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import faust
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.errors import CommitFailedError
from faust.types import TP
from prometheus_client import CollectorRegistry

from rankwatch import _topics
from rankwatch._brokers import Brokers
from rankwatch._thresholds import Policy
from rankwatch.anomalies import Anomaly
from rankwatch.errors import NewerFormatError, RankwatchError
from sinks.prometheus import exposition
from sinks.sink import Result, Sink
from sinks.topics import TopicSink
from stream_processors.live.kafka_log import FETCH_BYTES, KafkaLog, new_reader
from stream_processors.live.meters import Meters
from stream_processors.live.partition import TICK_S, Partition

_log = logging.getLogger(__name__)

GROUP = "rankwatch-processor"
# A processor that was killed holds its partitions for this long. Heartbeats run on a thread of their own.
_SESSION_TIMEOUT_S = 10.0
# Faust can stall without a word. Waiting messages and no progress for this long fail the liveness check.
_STALL_S = 120.0
# An envelope can have 900 KB, so Faust's default of 4,096 could hold gigabytes.
_BUFFERED_MESSAGES = 256
# When fetched messages have waited this long, aiokafka asks for the other partitions alone, and quiet ones
# hold up the busy one for 1.5 s. Its default of 0.1 s is less than a large job's evaluation takes.
_PREFETCH_BACKOFF_S = 5.0
_STOP_TIMEOUT_S = 5.0
# An anomaly brings the next tick forward. Each costs round trips to Kafka, so a storm of them shares some.
_SHORTEST_TICK_S = 0.1
# Faust passes over messages around a rebalance. Those that it has not delivered by then are fetched directly.
_OVERDUE_NS = 5 * 10**9
_MAX_OVERDUE_MESSAGES = 1000
# Ticks this far apart mean that Kafka hung or the process was frozen, and agents may have been cut off too.
_INTERRUPTION_S = 5.0


class _End(NamedTuple):
    """Where a partition ended at some time, and how far it has been read since when."""

    offset: int
    utc_ns: int
    next_offset: int
    moved_ns: int


class _OwnersSink:
    """Asks the group before it publishes an anomaly.

    A processor that was frozen or cut off does not know that its partitions have moved on, and would reopen
    on the topic what their new owner has resolved.
    """

    def __init__(self, sink: Sink, confirm: Callable[[], Awaitable[None]]) -> None:
        self._sink = sink
        self._confirm = confirm

    async def write(self, results: Sequence[Result]) -> None:
        if any(isinstance(result, Anomaly) for result in results):
            await self._confirm()
        await self._sink.write(results)


class KafkaProcessor:
    """Keeps a `Partition` for each partition that the group gives to this process."""

    def __init__(
        self,
        app: Any,
        reader: AIOKafkaConsumer,
        producer: AIOKafkaProducer,
        policy: Policy,
        registry: CollectorRegistry,
    ) -> None:
        self._app = app
        self._reader = reader
        self._producer = producer
        self._policy = policy
        self._meters = Meters(registry)
        self._turn = asyncio.Lock()
        self._ticked = asyncio.Event()
        self._news = asyncio.Event()
        # Replaced at each rebalance, so that work begun before it cannot bring a partition back.
        self._owned: dict[int, Partition | None] = {}
        # What it held in the group's last generation. A partition that comes straight back needs no replay.
        self._former: dict[int, Partition | None] = {}
        self._generation = 0
        self._ends: dict[int, _End] = {}
        self._answered_s = time.monotonic()
        self._outage: str | None = None
        self._joined = False
        self._meters.partitions.set_function(lambda: len(self._held()))
        events = app.topic(_topics.EVENTS, key_serializer="raw", value_serializer="raw", acks=False)
        app.agent(events, name="judge")(self._consume)
        app.on_partitions_revoked.connect(self._on_revoked)
        app.on_partitions_assigned.connect(self._on_assigned)

    def _held(self) -> list[Partition]:
        return [partition for partition in self._owned.values() if partition]

    def exposition(self) -> bytes:
        """Return the results of its partitions as Prometheus series."""
        # Series that vanished for the seconds of a rebalance would end their alerts.
        partitions = self._held() or filter(None, self._former.values())
        return exposition(partition.metrics for partition in partitions)

    def stalled(self) -> str | None:
        """Say why the process should be restarted, if it should."""
        idle_s = time.monotonic() - self._meters.progress_s
        return f"no message was processed for {idle_s:.0f} s" if idle_s > _STALL_S else None

    def unready(self) -> str | None:
        """Say why it is not processing, if it is not."""
        return self._outage or (None if self._joined else "joining the consumer group")

    async def _on_revoked(self, *_: Any, **__: Any) -> None:
        await self._hand_over()
        self._former = self._owned or self._former
        self._owned, self._ends, self._joined = {}, {}, False

    async def _on_assigned(self, _: Any, assigned: set[TP], **__: Any) -> None:
        consumer = self._app.consumer._thread._ensure_consumer()
        consumer._fetcher._prefetch_backoff = _PREFETCH_BACKOFF_S
        generation = consumer._coordinator.generation
        former = self._former if generation == self._generation + 1 else {}
        numbers = [each.partition for each in assigned if each.topic == _topics.EVENTS]
        self._owned = {number: former.get(number) for number in numbers}
        self._former, self._generation = {}, generation

    async def _hand_over(self) -> None:
        """Leave the next owner nothing to repeat, if that can be done soon."""
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_STOP_TIMEOUT_S), self._turn:
                await self._flush(final=True)

    async def _consume(self, stream: Any) -> None:
        async for event in stream.noack().events():
            message = event.message
            while not await self._take(message.partition, message.offset, message.value or b""):
                self._ticked.clear()
                await self._ticked.wait()

    async def _take(self, number: int, offset: int, data: bytes) -> bool:
        """Return whether the message is dealt with. It must wait while its partition is being restored."""
        async with self._turn:
            if number not in self._owned:
                return True
            if (partition := self._owned[number]) is None:
                return False
            try:
                await partition.take(offset, data)
            except OSError:
                return False
            if partition.has_news:
                self._news.set()
            return True

    async def run(self) -> None:
        """Process until cancelled. Raise if Faust gives up, so that a supervisor starts afresh."""
        starting = asyncio.create_task(self._app.start())
        try:
            while not self._app.crashed:
                if starting.done():
                    starting.result()
                await self._until_tick()
                async with self._turn:
                    self._news.clear()
                    try:
                        await self._tick()
                        self._outage = None
                    except OSError as error:
                        _log.warning("%s. Processing waits.", error)
                        self._outage, self._meters.progress_s = str(error), time.monotonic()
                self._ticked.set()
            raise RankwatchError(f"The Kafka consumer failed: {self._app.crash_reason!r}.")
        finally:
            await self._stop()
            starting.cancel()

    async def _until_tick(self) -> None:
        await asyncio.sleep(_SHORTEST_TICK_S)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TICK_S - _SHORTEST_TICK_S):
                await self._news.wait()

    async def _tick(self) -> None:
        owned, now_ns = self._owned, time.time_ns()
        # Asked of the broker each time, so that its outage is never taken for silent nodes.
        async with _topics.answering():
            ends = await self._reader.end_offsets(
                [TopicPartition(_topics.EVENTS, number) for number in owned]
            )
        if self._outage or time.monotonic() - self._answered_s > _INTERRUPTION_S:
            for held in self._held():
                held.interrupt()
        self._answered_s = time.monotonic()
        lag = lag_ns = 0
        for (_, number), end in ends.items():
            partition = owned[number] or await self._restore(number)
            if owned is not self._owned:
                return
            owned[number] = partition
            await self._pass_time(number, partition, _End(end, now_ns, partition.next_offset, now_ns))
            if partition.next_offset < end:
                lag += end - partition.next_offset
                lag_ns = max(lag_ns, now_ns - (partition.reached_ns or now_ns))
        await self._flush(final=False)
        self._meters.lag_messages.set(lag)
        self._meters.lag_s.set(lag_ns / 1e9)
        self._joined = self._app.rebalancing_count > 0 and not self._app.rebalancing
        if self._joined and not lag:
            self._meters.progress_s = time.monotonic()

    async def _pass_time(self, number: int, partition: Partition, latest: _End) -> None:
        # A busy partition is never at its end, but it soon passes where the end was.
        end = self._ends.setdefault(number, latest)
        if partition.next_offset != end.next_offset:
            self._ends[number] = end._replace(next_offset=partition.next_offset, moved_ns=latest.utc_ns)
        elif latest.utc_ns - end.moved_ns > _OVERDUE_NS:
            await partition.catch_up(min(latest.offset, end.next_offset + _MAX_OVERDUE_MESSAGES))
            self._ends.pop(number, None)
        if partition.next_offset >= end.offset:
            partition.advance(end.utc_ns)
            self._ends.pop(number, None)

    async def _flush(self, *, final: bool) -> None:
        flushes = [partition.flush(final=final) for partition in self._held()]
        for outcome in await asyncio.gather(*flushes, return_exceptions=True):
            if outcome:
                raise outcome

    async def _restore(self, number: int) -> Partition:
        place = TopicPartition(_topics.EVENTS, number)

        async def commit(offset: int) -> None:
            gone = ConnectionError(f"Partition {number} has gone to another processor")
            if self._owned.get(number) is not partition:
                raise gone
            # Faust's own commit would end the app at any error.
            thread = self._app.consumer._thread
            async with _topics.answering():
                try:
                    await thread.call_thread(thread._ensure_consumer().commit, {place: offset})
                except CommitFailedError as error:
                    raise gone from error

        async def confirm() -> None:
            await commit(partition.next_offset)

        log = KafkaLog(number, self._reader, self._producer, commit, self._meters.uncopied)
        sink = _OwnersSink(TopicSink(self._producer, self._meters.oversize), confirm)
        partition = Partition(log, sink, self._policy, self._meters)
        try:
            await partition.restore()
        except NewerFormatError as error:
            raise NewerFormatError(f"Cannot take over {place.topic}-{number}: {error}") from error
        self._meters.progress_s = time.monotonic()
        return partition

    async def _stop(self) -> None:
        await self._hand_over()
        self._owned, self._former = {}, {}
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._app.stop(), _STOP_TIMEOUT_S)


def _credentials(brokers: Brokers) -> Any:
    if login := brokers.login:
        return faust.SASLCredentials(
            username=login.user, password=login.password, mechanism=login.mechanism, ssl_context=brokers.tls
        )
    return faust.SSLCredentials(brokers.tls) if brokers.tls else None


@contextlib.asynccontextmanager
async def kafka_processor(
    brokers: Brokers, producer: AIOKafkaProducer, policy: Policy, registry: CollectorRegistry
) -> AsyncIterator[KafkaProcessor]:
    """Yield a processor that is ready to run."""
    # Faust insists on a folder, although nothing is kept in it.
    with tempfile.TemporaryDirectory(prefix="rankwatch-faust-") as folder:
        app = faust.App(
            GROUP,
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
            broker_session_timeout=_SESSION_TIMEOUT_S,
            broker_heartbeat_interval=1.0,
            consumer_max_fetch_size=FETCH_BYTES,
            consumer_auto_offset_reset="earliest",
        )
        async with _topics.connected(new_reader(brokers)) as reader:
            yield KafkaProcessor(app, reader, producer, policy, registry)
