"""What to simulate."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch.errors import RankwatchError

MAX_RANKS = 16_384


class Layout(StrEnum):
    """How the work is spread over the ranks."""

    # One blocking all-reduce of the gradients.
    DATA = "data"
    # Gradient buckets, reduced while the backward pass goes on.
    DDP = "ddp"
    # Each layer gathered ahead of its use, and its gradients scattered behind it.
    FSDP = "fsdp"
    TENSOR = "tensor"
    # One forward, one backward, with tensor and data parallelism where there are ranks for them.
    PIPELINE = "pipeline"
    EXPERT = "expert"


class Schedule(StrEnum):
    """The order in which a pipeline's stages run their microbatches."""

    ONE_F_ONE_B = "1f1b"
    # All forward passes, then all backward passes.
    GPIPE = "gpipe"
    # Each rank has two parts of the model, and the last rank hands on to the first.
    INTERLEAVED = "interleaved"
    # Each rank has two parts of the model, down the ranks and back up, so the first rank computes the loss.
    V_SHAPED = "v_shaped"


class Times(StrEnum):
    """Which times the agents see."""

    BLOCKING = "blocking"
    DEVICE = "device"
    ENQUEUE = "enqueue"


class DeviceTimes(StrEnum):
    """When device times are reported in addition to enqueue times."""

    OFF = "off"
    # When a console with `--diagnose` would order them.
    LOOKS = "looks"
    ALWAYS = "always"


class HostSync(StrEnum):
    """Where a host that runs ahead waits for its GPU."""

    STEP = "step"
    # Also after the forward pass, to read the loss.
    LOSS = "loss"
    # Only rank 0 waits, to log the loss. The other hosts stay a whole step ahead.
    LOGGER = "logger"


class FaultKind(StrEnum):
    """The faults. A fault's `size` is the added time as a ratio, unless a comment says otherwise."""

    SLOW_GPU = "slow_gpu"
    # A delay before each step, as from a data loader.
    SLOW_HOST = "slow_host"
    # Transfers that cross the nodes of these ranks.
    SLOW_LINK = "slow_link"
    # Every rank.
    SLOWDOWN = "slowdown"
    # The host stops.
    HANG = "hang"
    # The GPU stops, and its host goes on queueing work.
    STUCK_GPU = "stuck_gpu"
    # `size` is in bytes a second.
    LEAK = "leak"
    FRAGMENTATION = "fragmentation"


@dataclass(frozen=True)
class Fault:
    """A fault on some ranks, from the step `onset` up to the step `until`."""

    kind: str
    ranks: tuple[int, ...] = ()
    size: float = 0.25
    onset: int = 0
    until: int | None = None
    # The chance that it is present in each of those steps.
    share: float = 1.0

    def check(self, ranks: int, steps: int) -> None:
        """Raise `RankwatchError` unless it fits a job with this many ranks and steps."""
        name = f"The fault {self.kind}"
        if self.kind not in list(FaultKind):
            raise RankwatchError(f"There is no fault {self.kind!r}. The faults are {', '.join(FaultKind)}.")
        if self.kind != FaultKind.SLOWDOWN and not self.ranks:
            raise RankwatchError(f"{name} needs a rank.")
        if not all(0 <= rank < ranks for rank in self.ranks):
            raise RankwatchError(f"{name} names a rank outside 0 to {ranks - 1}.")
        if not 0 < self.share <= 1:
            raise RankwatchError(f"{name} needs a share of the steps above 0 and up to 1.")
        if self.share < 1 and self.kind in (FaultKind.LEAK, FaultKind.FRAGMENTATION):
            raise RankwatchError(f"{name} grows with time, so it takes no share of the steps.")
        if self.until is not None and self.until <= self.onset:
            raise RankwatchError(f"{name} ends at step {self.until}, before it begins at {self.onset}.")
        if not (0 <= self.onset < steps and 0 < self.size < 1e15):
            raise RankwatchError(f"{name} needs a size above 0 and a first step from 0 to {steps - 1}.")


@dataclass(frozen=True)
class Scenario:
    """One job. The same scenario always gives the same events."""

    seed: int = 0
    name: str = "simulated"
    layout: str = Layout.DDP
    ranks: int = 8
    ranks_per_node: int = 8
    # Number the ranks at random, instead of along nodes, groups and stages.
    shuffled: bool = False
    # The sizes of a tensor or expert group and of a pipeline, where the layout has them.
    group_size: int = 2
    stages: int = 4
    schedule: str = Schedule.ONE_F_ONE_B
    # The number of layers or gradient buckets. With `tensor_groups`, DDP and FSDP also split each layer.
    layers: int = 4
    tensor_groups: bool = False
    steps: int = 100
    # The work in a step. Communication and waiting come on top.
    step_s: float = 1.0
    timing: str = Times.BLOCKING
    device_times: str = DeviceTimes.OFF
    # From this step on, each step is replayed as one CUDA graph. This needs enqueue times.
    graph_from: int | None = None
    host_sync: str = HostSync.STEP
    marks: bool = True
    faults: tuple[Fault, ...] = ()

    # Standard deviations of a rank's work, as ratios: from step to step, and constant between ranks.
    noise: float = 0.02
    spread: float = 0.005
    # Now and then, `noise` makes a step many times as late.
    heavy_tails: bool = False
    # Standard deviations of AR(1) noise, of each rank and shared by a node's ranks, and its coefficient.
    wander: float = 0.0
    node_wander: float = 0.0
    wander_coefficient: float = 0.9
    # More variation from step to step, with a long tail, as from uneven sequence lengths.
    uneven: float = 0.0
    # How much more the last stage has to do.
    last_stage: float = 0.05
    # The chance that a rank pauses for garbage collection in a step.
    gc_chance: float = 0.0
    # Rank 0 saves a checkpoint once in this many steps.
    checkpoint_every: int = 0
    # Training and evaluation take turns, for this many steps each. Evaluation makes the same calls, faster.
    phases: tuple[int, int] | None = None
    # Before each of these steps, all processes end and new ones start.
    restarts: tuple[int, ...] = ()

    # Upper limits: a node's clock error, its drift, and the time between ranks leaving one collective.
    clock_offset_s: float = 5.0
    clock_drift_ppm: float = 50.0
    end_spread_s: float = 20e-6
    # Nodes with no agent.
    uncovered_nodes: tuple[int, ...] = ()
    # Seconds between memory samples, or 0 for none.
    memory_every_s: float = 0.0
    batch_s: float = 1.0
    start_utc_s: int = 1_767_225_600

    def grid(self) -> tuple[int, int, int]:
        """Return the numbers of stages, of replicas, and of ranks in a tensor or expert group."""
        stages = self.stages if self.layout == Layout.PIPELINE else 1
        grouped = self.tensor_groups or self.layout in (Layout.TENSOR, Layout.PIPELINE, Layout.EXPERT)
        width = self.group_size if grouped else 1
        return stages, self.ranks // max(stages * width, 1), width

    def numbers(self) -> Array:
        """Return the global rank at each position. Positions run along nodes, groups and stages."""
        random = np.random.default_rng([self.seed, 3])
        return random.permutation(self.ranks) if self.shuffled else np.arange(self.ranks)

    def nodes(self) -> Array:
        """Return the node of each global rank."""
        return self.numbers().argsort() // self.ranks_per_node

    def check(self) -> None:
        """Raise `RankwatchError` if it cannot be simulated."""
        stages, replicas, width = self.grid()
        if not 2 <= self.ranks <= MAX_RANKS:
            raise RankwatchError(f"A simulated job has 2 to {MAX_RANKS:,} ranks, not {self.ranks:,}.")
        if stages * replicas * width != self.ranks:
            raise RankwatchError(
                f"The {self.layout} layout needs a multiple of {stages * width} ranks "
                f"({stages} stages, groups of {width}), not {self.ranks}."
            )
        if not all(0 < step < self.steps for step in self.restarts):
            raise RankwatchError(f"A restart comes before a step from 1 to {self.steps - 1}.")
        for fault in self.faults:
            fault.check(self.ranks, self.steps)
