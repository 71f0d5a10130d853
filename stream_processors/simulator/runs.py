"""Runs a scenario, and returns both the batches that agents would send and the ground truth."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from rankwatch._internal.model.columns import Array, Columns
from rankwatch.v1.events_pb2 import Batch, Clock, Mark, Timing
from stream_processors.engine import Engine
from stream_processors.engine.evaluators.base import Result
from stream_processors.engine.offline.batching import Sending, to_batches
from stream_processors.engine.offline.recording import MemoryTable, OperationTable, Recording
from stream_processors.engine.support.arrays import append, select
from stream_processors.simulator.attempts import in_attempts
from stream_processors.simulator.gpu_reports import GpuReports
from stream_processors.simulator.machine import STAGE, Machine, check_size
from stream_processors.simulator.programs import PROGRAMS
from stream_processors.simulator.scenario import DeviceTimes, FaultKind, HostSync, Layout, Scenario, Times
from stream_processors.simulator.timing_windows import TimingWindows

# How long a hung job is watched.
_HUNG_S = 240.0
_ROUND_TRIP_ERROR_S = 200e-6
_GPU_BYTES = 80e9
# A restart takes this long, and at least this many batches.
_RESTART_S, _RESTART_BATCHES = 20.0, 4


@dataclass(frozen=True)
class NodeClocks:
    """By node: the clock reads true time plus offset plus drift times the time since the start."""

    start_utc_s: int
    offset_s: Array
    drift: Array

    def error_s(self, node: Array | int, elapsed: Array | float) -> Array:
        """Return how far a node's clock is ahead, some seconds after the start."""
        return np.asarray(self.offset_s[node] + self.drift[node] * elapsed)

    def read_ns(self, node: Array, elapsed: Array) -> Array:
        """Return what the nodes' clocks show."""
        shown_s = elapsed + self.error_s(node, elapsed)
        return np.asarray((shown_s * 1e9).astype(np.int64) + self.start_utc_s * 10**9)


@dataclass(frozen=True)
class SimulatedJob:
    """`recording` uses each node's own clock. The rest is ground truth, in seconds from the start."""

    scenario: Scenario
    recording: Recording
    clocks: NodeClocks
    # When each step began. The last element is when the last step ended.
    step_starts: Array
    # By step and rank: the time spent on its own work.
    work: Array
    # How long the job is watched. For a hung job this goes past the last step.
    seconds: float
    _marks: Columns
    # With enqueue times: each operation's times on its GPU.
    _gpu_rows: Columns

    def batches(
        self, *, start_utc_s: int | None = None, ended: bool = False, windows: TimingWindows | None = None
    ) -> Iterator[Batch]:
        """Yield what the agents send, each with the offset that a round trip would have measured.

        `start_utc_s` moves the job in time. With `ended`, its processes exit after the last batch.
        `windows` is read again for each batch, so a window that is added meanwhile takes effect.
        """
        start = self.scenario.start_utc_s if start_utc_s is None else start_utc_s
        resumed = [start + self.step_starts[step] for step in self.scenario.restarts]
        gaps_ns = [(round((at - _restart_s(self.scenario)) * 1e9), round((at - 1) * 1e9)) for at in resumed]
        return in_attempts(self._batches(start_utc_s, windows), gaps_ns, ended=ended)

    def _batches(self, start_utc_s: int | None, windows: TimingWindows | None) -> Iterator[Batch]:
        scenario, clocks = self.scenario, self.clocks
        index = {node_name(node): node for node in range(len(clocks.offset_s))}
        offsets_ns = {name: -round(clocks.offset_s[node] * 1e9) for name, node in index.items()}
        sending = Sending(
            span_ns=round(scenario.batch_s * 1e9),
            clocks={name: Clock(utc_offset_ns=offset_ns) for name, offset_ns in offsets_ns.items()},
            world_size=scenario.ranks,
            marks=self._marks,
            without_agent=frozenset(range(scenario.ranks)).difference(self.recording.nodes),
            until_ns=round(self.seconds * 1e9) + scenario.start_utc_s * 10**9,
        )
        random = np.random.default_rng([scenario.seed, 1])
        asymmetry = random.uniform(-_ROUND_TRIP_ERROR_S, _ROUND_TRIP_ERROR_S, len(index))
        start = scenario.start_utc_s if start_utc_s is None else start_utc_s
        gpus = GpuReports(scenario, self._gpu_rows, windows) if self._gpu_rows else None
        for batch in to_batches(self.recording, sending):
            node = index[batch.node]
            elapsed = (batch.end_ns + batch.clock.utc_offset_ns) / 1e9 - scenario.start_utc_s
            if gpus:
                gpus.add_to(batch, node, elapsed)
            measured_s = asymmetry[node] - float(clocks.error_s(node, elapsed))
            batch.clock.utc_offset_ns = round(measured_s * 1e9) + (start - scenario.start_utc_s) * 10**9
            batch.clock.error_ns = round(_ROUND_TRIP_ERROR_S * 1e9)
            if start_utc_s is not None:
                # The same scenario at another time is another job.
                batch.job.id = f"{scenario.name}-{start}"
            yield batch


def _restart_s(scenario: Scenario) -> float:
    return max(_RESTART_S, _RESTART_BATCHES * scenario.batch_s)


def node_name(node: int) -> str:
    return f"sim-{node:04d}"


def watch(job: SimulatedJob) -> list[Result]:
    """Run an engine on a job and return its results."""
    return list(follow(job))


def follow(job: SimulatedJob) -> Iterator[Result]:
    """Yield an engine's results as they come. Each batch arrives soon after it ends."""
    scenario, engine = job.scenario, Engine()
    windows = TimingWindows(scenario.start_utc_s) if scenario.device_times == DeviceTimes.LOOKS else None
    for batch in job.batches(windows=windows):
        new = engine.ingest(batch, batch.end_ns + batch.clock.utc_offset_ns + round(scenario.batch_s * 1e8))
        if windows:
            for result in new:
                windows.follow(result)
        yield from new
    yield from engine.finish()


def simulate(scenario: Scenario) -> Iterator[Batch]:
    """Yield a scenario's batches in the order of time."""
    return run(scenario).batches()


def run(scenario: Scenario) -> SimulatedJob:
    scenario.check()
    random = np.random.default_rng(scenario.seed)
    machine = Machine(scenario, random)
    PROGRAMS[scenario.layout](machine)
    lengths = machine.gpu.reshape(scenario.steps, -1).max(axis=1)
    lengths[[step - 1 for step in scenario.restarts]] += _restart_s(scenario)
    starts = np.concatenate([[0.0], np.cumsum(lengths)])
    end_s = float(starts[-1] if np.isfinite(starts[-1]) else starts[np.isfinite(starts)][-1] + _HUNG_S)
    nodes = int(machine.node.max()) + 1
    clocks = NodeClocks(
        scenario.start_utc_s,
        random.uniform(-1, 1, nodes) * scenario.clock_offset_s,
        random.uniform(-1, 1, nodes) * scenario.clock_drift_ppm * 1e-6,
    )
    node_of = scenario.nodes()
    ranks = np.flatnonzero(~np.isin(node_of, scenario.uncovered_nodes))

    rows, groups = rows_of(machine, starts)
    graph_from = scenario.steps if scenario.graph_from is None else scenario.graph_from
    visible = np.isfinite(rows["start"]) & np.isin(rows["rank"], ranks) & (rows["step"] < graph_from)
    rows = select(rows, visible)
    node = node_of[rows["rank"]]
    finished = np.isfinite(rows["end"])
    start_ns = clocks.read_ns(node, rows["start"])
    table = OperationTable(
        rank=rows["rank"],
        op=rows["op"],
        start_ns=start_ns,
        end_ns=clocks.read_ns(node, np.where(finished, rows["end"], rows["start"])),
        finished=finished,
        timing=np.full(len(node), Timing.Value(f"TIMING_{scenario.timing.upper()}")),
        group=rows["group"],
        groups=tuple(map(str, range(len(groups)))),
        seq=rows["seq"],
        step=rows["step"] if scenario.marks else np.full(len(node), -1),
        peer=rows["peer"],
        size_bytes=rows["size"],
    )
    recording = Recording(
        name=scenario.name,
        operations=table,
        memory=_memory(scenario, ranks, starts, end_s, clocks, random),
        nodes={rank: node_name(node_of[rank]) for rank in ranks.tolist()},
        members={str(number): tuple(members.tolist()) for number, members in enumerate(groups)},
    )
    marks = _marks(machine, rows, starts, graph_from)
    marks = select(marks, np.isfinite(marks["time"]) & np.isin(marks["rank"], ranks))
    marks["time_ns"] = clocks.read_ns(node_of[marks["rank"]], marks.pop("time"))
    gpu_rows = {**rows, "start_ns": start_ns} if scenario.timing == Times.ENQUEUE else {}
    work = machine.work.reshape(scenario.steps, -1)[:, machine.rank.ravel().argsort()]
    return SimulatedJob(scenario, recording, clocks, starts, work, end_s, marks, gpu_rows)


def _marks(machine: Machine, rows: Columns, starts: Array, graph_from: int) -> Columns:
    """Return each rank's marks. Uprobes see the backward passes of every job, but the steps only of DDP."""
    scenario = machine.scenario
    is_ddp, enqueued = scenario.layout == Layout.DDP, scenario.timing == Times.ENQUEUE
    marked = scenario.marks and (is_ddp or not enqueued or scenario.device_times == DeviceTimes.ALWAYS)
    last = select(rows, (rows["call"] == len(machine.calls) - 1) & marked)
    mark = Mark.MARK_GRADIENTS_QUEUED if is_ddp else Mark.MARK_STEP
    marks = {"rank": last["rank"], "mark": np.full(len(last["rank"]), mark), "time": last["start"]}
    if not enqueued:
        return marks
    begins = _host_begins(machine, starts)
    rank = np.broadcast_to(machine.rank, machine.shape)
    eager, replayed = slice(graph_from), slice(graph_from, None)
    for mark, steps, stages, times in (
        *((Mark.MARK_BACKWARD, eager, *backward) for backward in machine.backward_passes),
        (Mark.MARK_GRAPH_LAUNCH, replayed, slice(None), machine.delay),
    ):
        time = (begins[:, stages] + times)[steps].ravel()
        more = {"rank": rank[steps, stages].ravel(), "mark": np.full(len(time), mark), "time": time}
        marks = append(marks, more)
    return marks


def _host_begins(machine: Machine, starts: Array) -> Array:
    """Return when each host begins to queue each step."""
    scenario = machine.scenario
    begins = np.broadcast_to(starts[:-1].reshape(-1, 1, 1, 1), machine.shape)
    if scenario.host_sync != HostSync.LOGGER:
        return begins
    ahead = (machine.rank > 0) & (machine.delay == 0)
    return np.where(ahead, np.concatenate([[-scenario.step_s], starts[:-2]]).reshape(-1, 1, 1, 1), begins)


def rows_of(machine: Machine, starts: Array) -> tuple[Columns, list[Array]]:
    """Return every call on every rank as a table, and the ranks of each group."""
    scenario, rank = machine.scenario, machine.rank
    # A group's members are in the order of their global ranks.
    place_in_pipeline = rank.argsort(STAGE).argsort(STAGE)
    step = np.arange(scenario.steps).reshape(-1, 1, 1, 1)
    # Groups are numbered as in PyTorch, so that their names do not reveal the layout.
    groups: list[Array] = []
    group_of: dict[tuple[int, ...], Array] = {}
    for axes in dict.fromkeys(call.axes for call in machine.calls):
        one_each = rank.min(axes, keepdims=True)
        index = np.arange(one_each.size).reshape(one_each.shape)
        group_of[axes] = np.broadcast_to(len(groups) + index, rank.shape)
        groups += list(np.sort(np.moveaxis(rank, axes, range(-len(axes), 0)).reshape(index.size, -1)))

    def counter(number: int) -> object:
        call = machine.calls[number]
        return call.axes, call.stages.start, call.peer_stage, call.op if call.peer_stage >= 0 else 0

    per_step, done = Counter(map(counter, range(len(machine.calls)))), Counter[object]()
    begins = np.broadcast_to(starts[:-1].reshape(-1, 1, 1, 1), machine.shape)
    host_begins = _host_begins(machine, starts)
    parts: list[Columns] = []
    for number, call in enumerate(machine.calls):
        own = rank[:, call.stages]
        start, end = begins[:, call.stages] + call.start, begins[:, call.stages] + call.end
        on_gpu: dict[str, Array | int] = {}
        is_p2p = call.peer_stage >= 0
        if scenario.timing == Times.ENQUEUE:
            group_peer = place_in_pipeline[:, call.peer_stage] if is_p2p else -1
            on_gpu = {"gpu_start": start, "gpu_end": end, "group_peer": group_peer}
            start = end = host_begins[:, call.stages] + call.queued
        columns: dict[str, Array | int] = {
            "call": number,
            "rank": own,
            "step": step,
            "op": call.op,
            "group": group_of[call.axes][:, call.stages],
            "seq": step * per_step[counter(number)] + done[counter(number)],
            "peer": rank[:, call.peer_stage] if is_p2p else -1,
            "size": call.size_bytes,
            "start": start,
            "end": end,
            **on_gpu,
        }
        done[counter(number)] += 1
        parts.append({name: np.broadcast_to(each, start.shape).ravel() for name, each in columns.items()})
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, groups


def _memory(
    scenario: Scenario, ranks: Array, starts: Array, end_s: float, clocks: NodeClocks, random: Generator
) -> MemoryTable | None:
    """Return GPU memory that swings within each step, under an allocator that reserves it in blocks."""
    if not scenario.memory_every_s:
        return None
    check_size(int(end_s / scenario.memory_every_s) * len(ranks) * 3)
    elapsed = np.arange(0, end_s, scenario.memory_every_s)[:, None] + np.zeros(len(ranks))
    grown = {FaultKind.LEAK: np.zeros(elapsed.shape), FaultKind.FRAGMENTATION: np.zeros(elapsed.shape)}
    for fault in scenario.faults:
        if fault.kind in grown:
            since, until = starts[fault.onset], starts[min(fault.until or scenario.steps, scenario.steps)]
            lasted = np.clip(np.minimum(elapsed, until) - since, 0, None)
            grown[FaultKind(fault.kind)] += fault.size * lasted * np.isin(ranks, fault.ranks)
    floor, swing, block = 0.3 * _GPU_BYTES + grown[FaultKind.LEAK], 0.2 * _GPU_BYTES, 20 << 20
    allocated = floor + swing * np.maximum(random.uniform(-1, 1, elapsed.shape), 0)
    used = np.ceil((floor + swing + grown[FaultKind.FRAGMENTATION]) / block) * block
    rank = np.broadcast_to(ranks, elapsed.shape).ravel()
    time_ns = clocks.read_ns(scenario.nodes()[rank], elapsed.ravel())
    return MemoryTable(rank, time_ns, used.ravel(), np.full(len(rank), _GPU_BYTES), allocated.ravel())
