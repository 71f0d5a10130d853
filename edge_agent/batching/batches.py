"""Turns a tick into batches: one for each job, and periodically one for the node itself."""

import logging
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edge_agent.batching.node_reports import NodeReports
from edge_agent.batching.thinning import thin
from edge_agent.collector import DeviceReading, GroupProgress, Membership, Rank, RankReading, Tick
from edge_agent.support.clock import NS_PER_S
from rankwatch._internal.model.batches import FORMAT_VERSION, MAX_BATCH_BYTES
from rankwatch._internal.model.columns import pack, pack_rows, unpack, unpack_all
from rankwatch._internal.model.limits import MAX_MEMBERSHIPS
from rankwatch.v1 import events_pb2 as events
from rankwatch.v1.events_pb2 import Batch, CollectorHealth, Marks, Operations, ProcessState, Progress, Samples

# Room for the fields that are set after a batch has been measured.
_STAMP_BYTES = 32
_ENDED = (events.PROCESS_STATE_EXITED, events.PROCESS_STATE_OUT_OF_MEMORY)

_log = logging.getLogger(__name__)


class Observation(NamedTuple):
    """A tick that the collectors have filled in."""

    tick: Tick
    states: Mapping[Rank, ProcessState.ValueType]
    health: Sequence[CollectorHealth]
    unwatched: Sequence[events.UnwatchedProcess] = ()


@dataclass
class _Stream:
    id: int = field(default_factory=lambda: secrets.randbits(64))
    sequence: int = 0
    has_failed: bool = False
    # Time spent in thinned operations. It is added to the next row that is kept.
    carried_ns: dict[tuple[Rank, Membership], int] = field(default_factory=dict)


class Batcher:
    """Builds and numbers the batches. A job's stream lasts while the job has a process on the node."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._node_stream = _Stream()
        self._node_reports = NodeReports()
        self._job_streams: dict[str, _Stream] = {}

    def batches(self, observation: Observation, clock: events.Clock) -> Iterator[Batch]:
        """Yield the batches of a tick. Each tick must start where the one before it ended."""
        tick = observation.tick
        jobs: dict[str, list[Rank]] = defaultdict(list)
        for rank in sorted(tick.ranks, key=lambda rank: (rank.rank, rank.incarnation)):
            jobs[rank.job.id].append(rank)
        self._job_streams = {job: self._job_streams.get(job) or _Stream() for job in jobs}

        def new_batch() -> Batch:
            return Batch(
                format_version=FORMAT_VERSION,
                node=self._node,
                clock=clock,
                start_ns=tick.start_ns,
                end_ns=tick.end_ns,
                collectors=observation.health,
            )

        for job, ranks in jobs.items():
            batch, stream = new_batch(), self._job_streams[job]
            with _isolating_errors(stream):
                _add_processes(batch, ranks, observation)
                _add_operations(batch, {rank: tick.ranks[rank] for rank in ranks}, stream)
                used = {device for rank in ranks for device in tick.ranks[rank].device_ids}
                _add_devices(batch, [tick.devices[device] for device in sorted(used & tick.devices.keys())])
                yield from _numbered(batch, stream)
        with _isolating_errors(self._node_stream):
            if ticks := self._node_reports.add(tick, observation.health):
                batch = new_batch()
                batch.start_ns = ticks.start_ns
                batch.unwatched.extend(observation.unwatched)
                _add_node_devices(batch, ticks)
                yield from _numbered(batch, self._node_stream)


@contextmanager
def _isolating_errors(stream: _Stream) -> Iterator[None]:
    """If a batch cannot be built, go on with the others. Skip its sequence number to show the loss."""
    try:
        yield
    except Exception:
        if not stream.has_failed:
            _log.exception("A batch could not be made")
        stream.has_failed = True
        stream.sequence += 1


def _add_processes(batch: Batch, ranks: Sequence[Rank], observation: Observation) -> None:
    job = ranks[0].job
    # An elastic job may have restarted with fewer ranks during this tick.
    living = [rank for rank in ranks if observation.states[rank] not in _ENDED]
    world_size = max(rank.job.world_size for rank in living or ranks)
    batch.job.CopyFrom(events.Job(id=job.id, name=job.name, world_size=world_size, labels=job.labels))
    readings = [observation.tick.ranks[rank] for rank in ranks]
    for rank, reading in zip(ranks, readings, strict=True):
        batch.layout.processes.add(
            rank=rank.rank,
            pid=rank.pid,
            incarnation=rank.incarnation,
            state=observation.states[rank],
            labels={**rank.labels, **reading.labels},
            exit=reading.exit,
            exception=reading.exception,
            stop_signal_ns=reading.stop_signal_ns,
            shutdown_ns=reading.shutdown_ns,
        )
    batch.process_samples.CopyFrom(_samples(readings))
    marks = [(index, *mark) for index, reading in enumerate(readings) for mark in reading.marks]
    batch.marks.CopyFrom(pack_rows(Marks, marks))
    batch.dropped_events = sum(reading.dropped_events for reading in readings)
    batch.partial = any(reading.partial for reading in readings)
    batch.disturbed = any(reading.disturbed for reading in readings)


def _samples(readings: Iterable[RankReading | DeviceReading]) -> Samples:
    rows = [(index, *sample) for index, reading in enumerate(readings) for sample in reading.samples.items()]
    return pack_rows(Samples, rows)


def _add_operations(batch: Batch, readings: Mapping[Rank, RankReading], stream: _Stream) -> None:
    span_s = (batch.end_ns - batch.start_ns) / NS_PER_S
    parts: list[Operations] = []
    progress: list[tuple[int, ...]] = []
    carried_ns: dict[tuple[Rank, Membership], int] = {}
    for process, (rank, reading) in enumerate(readings.items()):
        for membership in sorted(reading.progress.keys() | reading.operations.keys()):
            index = len(progress)
            operations = reading.operations.get(membership)
            if index == MAX_MEMBERSHIPS:
                batch.dropped_events += len(operations["op"]) if operations else 0
                continue
            batch.layout.memberships.add(process=process, **membership._asdict())
            progress.append((index, *reading.progress.get(membership, GroupProgress())))
            if call := reading.waiting_calls.get(membership):
                batch.waiting_calls.append(call)
                batch.waiting_calls[-1].membership = index
            left_ns = stream.carried_ns.get((rank, membership), 0)
            if operations:
                kept, left_ns = thin(membership.group, operations, span_s, left_ns)
                parts.append(pack(Operations, membership=np.full(len(kept["op"]), index), **kept))
            if left_ns:
                carried_ns[rank, membership] = left_ns
    stream.carried_ns = carried_ns
    batch.progress.CopyFrom(pack_rows(Progress, progress))
    if parts:
        given = {column.name for part in parts for column, _ in part.ListFields()}
        columns = unpack_all(Operations, parts)[0]
        batch.operations.CopyFrom(pack(Operations, **{name: columns[name] for name in given}))


def _add_devices(batch: Batch, readings: Iterable[DeviceReading]) -> None:
    for reading in readings:
        batch.layout.devices.append(reading.device)
        batch.device_events.extend(reading.events)


def _add_node_devices(batch: Batch, tick: Tick) -> None:
    readings = [reading for _, reading in sorted(tick.devices.items())]
    _add_devices(batch, readings)
    batch.device_samples.CopyFrom(_samples(readings))
    for device in batch.layout.devices:
        users = {rank.job.name for rank, reading in tick.ranks.items() if device.id in reading.device_ids}
        device.jobs[:] = sorted(users.union(device.jobs))


def _numbered(batch: Batch, stream: _Stream) -> Iterator[Batch]:
    for part in _split(batch):
        part.stream_id = stream.id
        part.sequence = stream.sequence
        stream.sequence += 1
        yield part


def _split(batch: Batch) -> Iterator[Batch]:
    """Halve the time span until each part fits. Values from the batch's end go in the last part."""
    if batch.ByteSize() + _STAMP_BYTES <= MAX_BATCH_BYTES:
        yield batch
        return
    operations, marks = unpack(batch.operations), unpack(batch.marks)
    times = np.concatenate((operations["end_ns"], marks["time_ns"]))
    if len(times) < 2:
        # The batch is too large even without rows to split. The gateway will reject it and say why.
        yield batch
        return
    order = np.argsort(times, kind="stable")
    is_early = np.zeros(len(times), bool)
    is_early[order[: len(times) // 2]] = True
    early = Batch()
    early.CopyFrom(batch)
    early.end_ns = batch.start_ns = int(np.clip(times[is_early].max(), batch.start_ns, batch.end_ns))
    for part, rows in ((early, is_early), (batch, ~is_early)):
        of_operations, of_marks = np.split(rows, [len(operations["op"])])
        part.operations.CopyFrom(pack(Operations, **{k: v[of_operations] for k, v in operations.items()}))
        part.marks.CopyFrom(pack(Marks, **{k: v[of_marks] for k, v in marks.items()}))
    for name in ("process_samples", "device_samples", "device_events", "dropped_events", "waiting_calls"):
        early.ClearField(name)
    for process in early.layout.processes:
        if process.state in _ENDED:
            process.state = events.PROCESS_STATE_RUNNING
        for ending in ("exit", "exception", "stop_signal_ns", "shutdown_ns"):
            process.ClearField(ending)
    yield from _split(early)
    yield from _split(batch)
