"""One ordered log of envelopes and its engine. The same code runs with Kafka and in `rankwatch up`."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from typing import Protocol

from rankwatch._internal.model.batches import all_valid, decode_envelope, key_of, validate
from rankwatch._internal.model.thresholds import ThresholdPolicy
from rankwatch.anomalies import Anomaly, Change, Reason, State
from rankwatch.errors import FormatError, NewerFormatError
from rankwatch.v1.events_pb2 import Batch, Envelope
from sinks.base import Result, Sink
from sinks.delivery.encoding import key_of_anomaly
from sinks.prometheus.sink import PrometheusSink
from stream_processors.engine import Engine
from stream_processors.live.checkpoint import Checkpoint, DamagedCheckpointError
from stream_processors.live.meters import Meters
from stream_processors.live.schedule import CheckpointSchedule

_log = logging.getLogger(__name__)

# How often results go out and the engine learns that time has passed.
TICK_S = 0.5
# Agents take up to 10 s to notice that an outage is over. During this time, a silent job is not suspicious.
_RECONNECT_NS = 30 * 10**9
_RECENT_DATA_NS = 2 * 10**9
# The offset to replay from is found to within this much arrival time.
_INDEX_STEP_NS = 10**9
# With more unsent results than this, reading waits until they are sent.
_MAX_UNSENT = 1000


class PartitionLog(Protocol):
    """Holds a partition's envelopes and checkpoints. Its `Partition` calls it on the event loop.

    Methods may wait for Kafka or the disk, and raise `OSError` while the log is down.
    """

    def read(self, start: int, stop: int) -> AsyncGenerator[tuple[int, bytes], None]:
        """Yield the offset and content of each envelope of the range that is still kept."""

    async def end_offset(self) -> int:
        """Return the offset that the next envelope will get."""

    async def load_checkpoint(self) -> bytes | None:
        """Return the last checkpoint that was saved whole."""

    async def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Store the checkpoint. Called only after the results that it covers have been sent."""

    def reject(self, data: bytes, reason: str) -> None:
        """Try to keep an unusable message for debugging. This method never waits or raises."""


class Partition:
    """Gives each envelope to the engine once, and saves a checkpoint only after its results are sent.

    Calls must not overlap. After an `OSError` a call can be made again, and nothing is lost.
    """

    def __init__(self, log: PartitionLog, sink: Sink, policy: ThresholdPolicy, meters: Meters) -> None:
        self._log = log
        self._sink = sink
        self._engine = Engine(policy, on_error=_log_failure)
        self._meters = meters
        self._unsent: list[Result] = []
        self._open: dict[str, Anomaly] = {}
        # Arrival times in rising order, each with the first offset that may have arrived then or later.
        self._index: deque[tuple[int, int]] = deque()
        self._schedule = CheckpointSchedule()
        self._advanced_ns = 0
        self._resumed_ns: int | None = None
        # The series of this partition's jobs. A processor that loses the partition stops exposing them.
        self.metrics = PrometheusSink()
        self.next_offset = 0
        # Every envelope that arrived before this time has been taken.
        self.reached_ns = 0
        # Whether an anomaly waits for the next flush.
        self.has_urgent_result = False

    async def restore(self) -> None:
        """Resume from the last checkpoint. If this fails, discard the partition and make a new one.

        A checkpoint with any part from a newer release raises `NewerFormatError`, and stays as it is.
        """
        try:
            if (data := await self._log.load_checkpoint()) is None:
                return
            checkpoint = Checkpoint.decode(data)
        except DamagedCheckpointError as error:
            _log.warning("Starting afresh with the next events, because %s.", error)
            self._meters.damaged.inc()
            self.next_offset = await self._log.end_offset()
            return
        replay_from_ns = {}
        # Ask for the end only now: a former owner may have read on while the checkpoint was fetched.
        if checkpoint.next_offset > await self._log.end_offset():
            _log.warning("Starting afresh, because the events that the checkpoint rests on were deleted.")
            self._schedule.changed(urgent=True)
        else:
            replay_from_ns = self._restore_states(checkpoint.states)
            self.metrics.nodes.load(checkpoint.nodes)
            async for offset, data in self._log.read(checkpoint.replay_offset, checkpoint.next_offset):
                self._ingest(offset, data, replay_from_ns)
            self.next_offset = checkpoint.next_offset
        for anomaly in checkpoint.open_anomalies:
            if key_of_anomaly(anomaly) in replay_from_ns:
                self._open.setdefault(anomaly.id, anomaly)
            else:
                self._collect([_abandoned(anomaly)])
        await self.metrics.write(list(self._open.values()))

    def _restore_states(self, states: dict[str, tuple[bytes, int]]) -> dict[str, int]:
        replay_from_ns = {}
        for key, (state, from_ns) in states.items():
            try:
                self._engine.restore(key, state)
            except NewerFormatError:
                raise
            except Exception as error:
                _log.warning("Judging %s afresh: %s.", key, error)
                self._meters.damaged.inc()
            else:
                replay_from_ns[key] = from_ns
        return replay_from_ns

    async def make_room(self) -> None:
        """Send the results if too many are waiting. If this raises, do not call `take` yet."""
        if len(self._unsent) > _MAX_UNSENT:
            await self.flush()

    async def take(self, offset: int, data: bytes) -> None:
        """Process the next envelope. Ignore a repeat, and first fetch any envelopes that were skipped."""
        await self.catch_up(offset)
        if offset == self.next_offset:
            await self.make_room()
            self._process(offset, data)

    async def catch_up(self, end_offset: int) -> None:
        """Fetch and process the envelopes below an offset that have not been taken."""
        if self.next_offset < end_offset:
            flush_at_s = time.monotonic() + TICK_S
            async with contextlib.aclosing(self._log.read(self.next_offset, end_offset)) as envelopes:
                async for offset, data in envelopes:
                    self._skip_to(offset)
                    await self.make_room()
                    self._process(offset, data)
                    if time.monotonic() > flush_at_s:
                        await self.flush()
                        flush_at_s = time.monotonic() + TICK_S
            self._skip_to(end_offset)

    def _skip_to(self, offset: int) -> None:
        # A partition that starts afresh has missed nothing.
        if 0 < self.next_offset < offset:
            _log.warning("Kafka deleted %d messages before they were read.", offset - self.next_offset)
            self._meters.expired.inc(offset - self.next_offset)
        self.next_offset = offset

    def _process(self, offset: int, data: bytes) -> None:
        before_ns = self.reached_ns
        problems = self._ingest(offset, data)
        self.next_offset = offset + 1
        # While a backlog is read nobody calls `advance`, so jobs that ended long ago would pile up.
        if self.reached_ns - before_ns > _RECONNECT_NS:
            self.interrupt()
        if self.reached_ns - self._advanced_ns > 2 * _RECONNECT_NS:
            self._pass_time(self.reached_ns - _RECONNECT_NS, resuming_ns=self.reached_ns)
        self._schedule.changed()
        if problems:
            _log.warning("Rejected a message at offset %d: %s.", offset, problems[0])
            self._meters.rejected.inc(len(problems))
            self._log.reject(data, problems[0])

    def _ingest(self, offset: int, data: bytes, replay_from_ns: dict[str, int] | None = None) -> list[str]:
        """Feed the engine, and return what was wrong with the parts that it could not take."""
        self._meters.progress_s = time.monotonic()
        try:
            envelope = decode_envelope(data)
        except FormatError as error:
            return [str(error)]
        received_ns = envelope.received_utc_ns
        self.reached_ns = received_ns
        if not self._index or received_ns >= self._index[-1][0] + _INDEX_STEP_NS:
            self._index.append((received_ns, offset))
        # Validating all batches together is cheaper. They are validated one by one only if that fails.
        valid = all_valid(envelope.batches)
        if replay_from_ns is not None:
            for batch in envelope.batches:
                if received_ns >= replay_from_ns.get(key_of(batch), received_ns + 1):
                    self._ingest_batch(batch, received_ns, valid)
            return []
        problems = []
        for batch in envelope.batches:
            if problem := self._ingest_batch(batch, received_ns, valid):
                problems.append(problem)
            elif not batch.HasField("job"):
                self.metrics.nodes.add(batch, received_ns)
        self._meters.processed.inc(len(envelope.batches) - len(problems))
        return problems + self._ingest_control_events(envelope) if envelope.notes else problems

    def _ingest_batch(self, batch: Batch, received_ns: int, valid: bool) -> str:
        try:
            if not valid:
                validate(batch)
            if results := self._engine.ingest(batch, received_ns):
                self._collect(results)
        except FormatError as error:
            return str(error)
        except Exception as error:
            _log_failure(key_of(batch), error)
            return f"the engine failed on it ({type(error).__name__})"
        return ""

    def _ingest_control_events(self, envelope: Envelope) -> list[str]:
        try:
            for note in envelope.notes:
                self._collect(self._engine.apply_control_event(note, envelope.received_utc_ns))
        except Exception as error:
            _log_failure("a note", error)
            return [f"the engine failed on a control event ({type(error).__name__})"]
        return []

    def interrupt(self) -> None:
        """Note that nothing could arrive for a while, so that no job is blamed for the silence."""
        self._resumed_ns = None

    def advance(self, now_utc_ns: int) -> None:
        """Note that every envelope that arrived before this time has been taken."""
        self.reached_ns = now_utc_ns
        self._pass_time(now_utc_ns, resuming_ns=now_utc_ns)

    def _pass_time(self, now_utc_ns: int, resuming_ns: int) -> None:
        self._advanced_ns = now_utc_ns
        if self._resumed_ns is None:
            self._resumed_ns = resuming_ns
        awaited_before_ns = 0
        if abs(now_utc_ns - self._resumed_ns) <= _RECONNECT_NS:
            # Do not wait for a job that sent data just before the outage ended: it was not cut off.
            awaited_before_ns = self._resumed_ns - _RECENT_DATA_NS
        self._collect(self._engine.advance(now_utc_ns, awaited_before_ns=awaited_before_ns))

    def _collect(self, results: Sequence[Result]) -> None:
        self._unsent += results
        for result in results:
            if not isinstance(result, Anomaly):
                self._schedule.changed()
                continue
            self.has_urgent_result = True
            self._schedule.changed(urgent=Change.STATE in result.changes)
            self._open[result.id] = result
            if result.state != State.OPEN:
                del self._open[result.id]

    async def flush(self, *, final: bool = False) -> None:
        """Send the results, and then save a checkpoint if one is due."""
        if self._unsent:
            await self._sink.write(self._unsent)
            await self.metrics.write(self._unsent)
            for result in self._unsent:
                if isinstance(result, Anomaly):
                    delay_ns = time.time_ns() - result.updated_at.ToNanoseconds()
                    self._meters.anomaly_delay.observe(max(0, delay_ns) / 1e9)
            self._unsent, self.has_urgent_result = [], False
        if self._schedule.is_due(final=final):
            started_s = time.thread_time()
            checkpoint = self._checkpoint()
            cost_s = time.thread_time() - started_s
            await self._log.save_checkpoint(checkpoint)
            self._schedule.saved(cost_s)
            self._meters.saved.inc()

    def _checkpoint(self) -> Checkpoint:
        states = {}
        keys = self._engine.keys()
        for key in keys:
            try:
                states[key] = self._engine.checkpoint(key), self._engine.replay_from_ns(key)
            except Exception:
                _log.exception("The engine failed to save %s, which a restart would judge afresh.", key)
        needed_ns = min((from_ns for _, from_ns in states.values()), default=None)
        while self._index and (needed_ns is None or self._index[0][0] + _INDEX_STEP_NS <= needed_ns):
            self._index.popleft()
        replay_offset = self._index[0][1] if self._index else self.next_offset
        open_anomalies = list(self._open.values())
        return Checkpoint(self.next_offset, replay_offset, states, open_anomalies, self.metrics.nodes.save())


def _log_failure(key: str, error: Exception) -> None:
    # Log it and go on. After a crash the same batch would fail again, and no other job would be watched.
    _log.error("The engine failed on %s.", key, exc_info=error)


def _abandoned(anomaly: Anomaly) -> Anomaly:
    """Return a revision that resolves an incident whose state is lost. The engine would never resolve it."""
    closed = Anomaly()
    closed.CopyFrom(anomaly)
    closed.revision += 1
    closed.state, closed.reason = State.RESOLVED, Reason.DATA_LOST
    closed.changes[:] = [Change.STATE]
    closed.resolved_at.CopyFrom(anomaly.updated_at)
    return closed
