"""The processor with Kafka: a `Partition` for each of this process's partitions of the events topic."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from aiokafka import AIOKafkaProducer

from rankwatch._internal.kafka import topics
from rankwatch._internal.kafka.consumer import Consumer
from rankwatch._internal.kafka.partition_host import ConsumerGroup, PartitionHost
from rankwatch._internal.model.thresholds import ThresholdPolicy
from rankwatch.anomalies import Anomaly
from rankwatch.errors import NewerFormatError
from sinks.base import Result, Sink
from sinks.delivery.encoding import encode
from sinks.kafka.results import TopicSink
from sinks.prometheus.sink import exposition
from stream_processors.live.kafka_log import KafkaLog
from stream_processors.live.meters import Meters
from stream_processors.live.partition import TICK_S, Partition

GROUP = "rankwatch-processor"
# Faust can stall with no error. Waiting messages and no progress for this long fail the liveness check.
_STALL_S = 120.0
# Faust skips messages around a rebalance. Messages not delivered after this time are fetched directly.
_OVERDUE_NS = 5 * 10**9
_MAX_OVERDUE_MESSAGES = 1000


class _End(NamedTuple):
    """A partition's end offset at `utc_ns`, and the read position, which last moved at `moved_ns`."""

    offset: int
    utc_ns: int
    next_offset: int
    moved_ns: int


@dataclass
class _FencedSink:
    """Checks that this process still owns the partition before it publishes an anomaly.

    A processor that was frozen or cut off does not know that it has lost its partitions. It would reopen
    anomalies that the new owner has resolved.
    """

    _sink: Sink
    _confirm: Callable[[], Awaitable[None]]

    async def write(self, results: Sequence[Result]) -> None:
        if any(isinstance(result, Anomaly) for result in results):
            await self._confirm()
        await self._sink.write(results)


class _KafkaPartition(Partition):
    """A `PartitionHandler`. The engine's time advances only as far as the messages have been read."""

    _end: _End | None = None
    lag_ns = 0

    async def tick(self, end_offset: int, now_ns: int) -> int:
        # A busy partition is never at its end, so wait until it passes the end that was seen earlier.
        end = self._end = self._end or _End(end_offset, now_ns, self.next_offset, now_ns)
        if self.next_offset != end.next_offset:
            self._end = end._replace(next_offset=self.next_offset, moved_ns=now_ns)
        elif now_ns - end.moved_ns > _OVERDUE_NS:
            await self.catch_up(min(end_offset, end.next_offset + _MAX_OVERDUE_MESSAGES))
            self._end = None
        if self.next_offset >= end.offset:
            self.advance(end.utc_ns)
            self._end = None
        lag = max(0, end_offset - self.next_offset)
        self.lag_ns = now_ns - (self.reached_ns or now_ns) if lag else 0
        return lag


@dataclass
class KafkaProcessor:
    """Restores each partition that the group assigns, and reports the health of them all."""

    _group: ConsumerGroup
    _reader: Consumer
    _producer: AIOKafkaProducer
    _policy: ThresholdPolicy
    _meters: Meters

    def __post_init__(self) -> None:
        meters = self._meters
        self.host = PartitionHost(topics.EVENTS, self._group, self._reader, self._restore, TICK_S, meters.lag)
        meters.partitions.set_function(lambda: len(self.host.handlers()))
        meters.lag_s.set_function(lambda: max([0, *(each.lag_ns for each in self.host.handlers())]) / 1e9)

    def exposition(self) -> bytes:
        # During a rebalance, keep showing the old series. If they vanished, their alerts would end.
        partitions = self.host.handlers() or filter(None, self.host.former.values())
        return exposition(partition.metrics for partition in partitions)

    def stalled(self) -> str | None:
        """The liveness check: return why the process should be restarted, or None."""
        stalled_s = time.monotonic() - max(self._meters.progress_s, self.host.last_idle_at_s)
        return f"no message was processed for {stalled_s:.0f} s" if stalled_s > _STALL_S else None

    def unready(self) -> str | None:
        """The readiness check: return why it is not processing, or None."""
        return self.host.outage or (None if self.host.joined else "joining the consumer group")

    async def _restore(self, number: int) -> _KafkaPartition:
        async def commit(offset: int) -> None:
            await self.host.commit(number, partition, offset)

        log = KafkaLog(number, self._reader, self._producer, commit, self._meters.uncopied)
        results = TopicSink(self._producer, encode, self._meters.oversize)
        sink = _FencedSink(results, lambda: commit(partition.next_offset))
        partition: _KafkaPartition = _KafkaPartition(log, sink, self._policy, self._meters)
        try:
            await partition.restore()
        except NewerFormatError as error:
            raise NewerFormatError(f"Cannot take over {topics.EVENTS}-{number}: {error}") from error
        self._meters.progress_s = time.monotonic()
        return partition
