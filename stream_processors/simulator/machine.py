"""Hosts, GPUs and links that carry out one step's program, for all steps and ranks at once.

Arrays are by step, stage, replica and place in the tensor group, and hold seconds from the step's start.
A hung rank's times are infinite, and so are the times of every rank that waits for it.
"""

from dataclasses import dataclass

import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch.errors import RankwatchError
from rankwatch.v1.events_pb2 import Op
from stream_processors.simulator.noise import work_factors
from stream_processors.simulator.scenario import FaultKind, HostSync, Scenario, Schedule

STAGE, REPLICA, PLACE = 1, 2, 3
_ALL = slice(None)
# About 6 GB while they are cut into batches.
_MAX_ROWS = 20_000_000
# A host queues work in this share of the time that its GPU takes to do it.
_HOST_RATIO = 0.4
_GC_PAUSE_RATIO = 0.3
_CHECKPOINT_STEPS = 5
_TRANSFER_NOISE = 0.05
# Evaluation has no backward pass.
_EVALUATION_RATIO = 0.35


@dataclass(frozen=True)
class Call:
    """One operation of the program, on the ranks of some stages."""

    op: Op.ValueType
    stages: slice
    # The axes that its groups run along.
    axes: tuple[int, ...]
    queued: Array
    start: Array
    end: Array
    size_bytes: int
    peer_stage: int = -1


class Machine:
    """Each method advances the times of the ranks in the given pipeline stages."""

    def __init__(self, scenario: Scenario, random: np.random.Generator) -> None:
        self.scenario, self._random = scenario, random
        self.shape = shape = (scenario.steps, *scenario.grid())
        self.calls: list[Call] = []
        self._rows = 0
        check_size(scenario.steps * scenario.ranks)
        self.rank = scenario.numbers().reshape(1, *shape[1:])
        self.node = scenario.nodes()[self.rank]
        # By step: the time that its work takes, without transfers.
        self._step_s = np.full((scenario.steps, 1, 1, 1), scenario.step_s)
        if scenario.phases:
            evaluates = np.arange(scenario.steps) % sum(scenario.phases) >= scenario.phases[0]
            self._step_s[evaluates] *= _EVALUATION_RATIO

        self._loss_stage = 0 if scenario.schedule == Schedule.V_SHAPED else -1
        load = work_factors(scenario, self.node[0], random)
        if shape[STAGE] > 1:
            load[:, self._loss_stage] *= 1 + scenario.last_stage
        self._load = load * (1 + self.planted(FaultKind.SLOW_GPU) + self.planted(FaultKind.SLOWDOWN))
        self.delay = self.planted(FaultKind.SLOW_HOST) * load
        self.delay += _GC_PAUSE_RATIO * (random.random(shape) < scenario.gc_chance)
        if every := scenario.checkpoint_every:
            self.delay[every - 1 :: every] += _CHECKPOINT_STEPS * (self.rank == 0)
        self.delay = np.where(self.planted(FaultKind.HANG) > 0, np.inf, self.delay * self._step_s)
        self._link = self.planted(FaultKind.SLOW_LINK)
        self.host, self.gpu, self.work = self.delay.copy(), self.delay.copy(), self.delay.copy()
        self.gpu[self.planted(FaultKind.STUCK_GPU) > 0] = np.inf
        # Each group's collectives run on a stream of their own.
        self._streams: dict[tuple[int, ...], Array] = {}
        # The stages that began a backward pass, and when their hosts did.
        self.backward_passes: list[tuple[slice, Array]] = []

    def planted(self, kind: FaultKind) -> Array:
        """Return the size of one kind of fault at each step and rank."""
        sizes = np.zeros((self.scenario.steps, self.scenario.ranks))
        for number, fault in enumerate(self.scenario.faults):
            if fault.kind == kind:
                ranks = np.array(fault.ranks or range(self.scenario.ranks))
                if kind == FaultKind.SLOW_LINK:
                    nodes = self.scenario.nodes()
                    ranks = np.flatnonzero(np.isin(nodes, nodes[ranks]))
                present = (
                    np.random.default_rng([self.scenario.seed, 4, number]).random(len(sizes)) < fault.share
                )
                sizes[fault.onset : fault.until, ranks] += (
                    fault.size * present[fault.onset : fault.until, None]
                )
        return np.asarray(sizes.take(self.rank[0], 1))

    def compute(self, share: float, stages: slice = _ALL) -> None:
        """Do this share of a step's work."""
        work = share * self._step_s * self._load[:, stages]
        self.work[:, stages] += work
        self.gpu[:, stages] = np.maximum(self.gpu[:, stages], self.host[:, stages]) + work
        self.host[:, stages] += share * self._step_s * _HOST_RATIO

    def begin_backward(self, stages: slice = _ALL) -> None:
        """Note that hosts call the autograd engine."""
        self.backward_passes.append((stages, self.host[:, stages].copy()))

    def read_loss(self) -> None:
        """Make the hosts that compute the loss wait for their GPUs, if the scenario says so."""
        if self.scenario.host_sync == HostSync.LOSS:
            stage = self._loss_stage
            self.host[:, stage] = np.maximum(self.host[:, stage], self.gpu[:, stage])

    def collective(
        self, op: Op.ValueType, axes: tuple[int, ...], share: float, stages: slice = _ALL, wait: bool = True
    ) -> Array:
        """Run a collective whose transfer takes this share of a step. Return its end, to wait for later."""
        arrival: Array = np.maximum(self.gpu[:, stages], self.host[:, stages])
        if all(self.shape[axis] == 1 for axis in axes):
            return arrival
        stream = self._streams.setdefault(axes, np.zeros(self.shape))
        ready = np.maximum(arrival, stream[:, stages])
        node = self.node[:, stages]
        crosses = node.max(axes, keepdims=True) > node.min(axes, keepdims=True)
        last = ready.max(axes, keepdims=True)
        transfer = share * self.scenario.step_s * np.exp(self._random.normal(0, _TRANSFER_NOISE, last.shape))
        transfer *= 1 + crosses * self._link[:, stages].max(axes, keepdims=True)
        end: Array = last + transfer + self._random.uniform(0, self.scenario.end_spread_s, arrival.shape)
        stream[:, stages] = end
        # Blocking times start when the host arrives. Device times start when the stream reaches the call.
        start = arrival if self.scenario.timing == "blocking" else ready
        self._record(Call(op, stages, axes, self.host[:, stages].copy(), start, end, int(share * 4e9)))
        if wait:
            self.wait(end, stages)
        return end

    def wait(self, end: Array, stages: slice = _ALL) -> None:
        """Hold the GPUs until an operation has ended."""
        self.gpu[:, stages] = np.maximum(self.gpu[:, stages], end)

    def send(self, stage: int, to: int, share: float) -> Array:
        """Hand a buffer to another stage, and return when it gets there."""
        own = slice(stage, stage + 1)
        start = np.maximum(self.gpu[:, own], self.host[:, own])
        end: Array = start + share * self.scenario.step_s
        self._record(Call(Op.OP_SEND, own, (STAGE,), self.host[:, own].copy(), start, end, 1 << 24, to))
        self.wait(end, own)
        return end

    def receive(self, stage: int, source: int, arrives: Array) -> None:
        """Wait for a buffer from another stage."""
        own = slice(stage, stage + 1)
        start = np.maximum(self.gpu[:, own], self.host[:, own])
        end = np.maximum(start, arrives) + 1e-5
        self._record(Call(Op.OP_RECV, own, (STAGE,), self.host[:, own].copy(), start, end, 1 << 24, source))
        self.wait(end, own)

    def _record(self, call: Call) -> None:
        self._rows += call.start.size
        check_size(self._rows)
        self.calls.append(call)


def check_size(rows: int) -> None:
    """Refuse a job that would not fit in memory."""
    if rows > _MAX_ROWS:
        raise RankwatchError(f"The job would have over {_MAX_ROWS:,} events: use fewer steps or ranks.")
