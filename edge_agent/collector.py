"""The contract between the agent and its collectors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

from rankwatch._internal.model.columns import Columns
from rankwatch.v1.events_pb2 import (
    CollectorState,
    Device,
    DeviceEvent,
    DeviceQueue,
    Exit,
    Mark,
    Timing,
    UncaughtException,
    WaitingCall,
)
from rankwatch.v1.measures_pb2 import Measure


@dataclass(frozen=True)
class Roots:
    """Where /proc and /sys are mounted. The paths differ in a container or a test."""

    proc: Path = Path("/proc")
    sys: Path = Path("/sys")


@dataclass(frozen=True)
class JobIdentity:
    """The fields of the `Job` message."""

    id: str
    name: str
    world_size: int
    labels: Mapping[str, str] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Rank:
    """A process that belongs to a job. Only the PID and incarnation are compared, so it can be a dict key."""

    pid: int
    incarnation: int
    rank: int = field(compare=False)
    job: JobIdentity = field(compare=False)
    uid: int = field(default=0, compare=False)
    labels: Mapping[str, str] = field(default_factory=dict, compare=False)
    # Only the fixed list of keys that discovery keeps.
    environment: Mapping[str, str] = field(default_factory=dict, compare=False)
    # Descendants that are not ranks, such as data-loader workers.
    helper_pids: tuple[int, ...] = field(default=(), compare=False)


class Membership(NamedTuple):
    """A rank's place in a group: the fields of the `Membership` message."""

    source: str
    group: str
    counter: str
    group_rank: int
    group_size: int
    timing: Timing.ValueType


class GroupProgress(NamedTuple):
    """How far a membership has got: a row of the `Progress` message."""

    entered: int = -1
    completed: int = -1
    awaited_peer: int = -1
    device_queue: DeviceQueue.ValueType = DeviceQueue.DEVICE_QUEUE_UNSPECIFIED


@dataclass
class RankReading:
    """What the collectors saw of one rank during one tick. Times are on the agent's monotonic clock."""

    samples: dict[Measure.ValueType, float] = field(default_factory=dict)
    # The columns of the `Operations` message, except `membership`. Columns with a default are optional.
    operations: dict[Membership, Columns] = field(default_factory=dict)
    # Holds every known membership at every tick, even if it has not advanced.
    progress: dict[Membership, GroupProgress] = field(default_factory=dict)
    # Each membership must also be in `progress`. The batcher fills in the field `membership`.
    waiting_calls: dict[Membership, WaitingCall] = field(default_factory=dict)
    marks: list[tuple[Mark.ValueType, int]] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    # The devices that the rank uses. Their events go into its job's batch.
    device_ids: set[str] = field(default_factory=set)
    dropped_events: int = 0
    # The rank's operations were not watched for the whole tick.
    partial: bool = False
    out_of_memory: bool = False
    # These four are the fields of the `Process` message.
    exit: Exit | None = None
    stop_signal_ns: int | None = None
    exception: UncaughtException | None = None
    shutdown_ns: int | None = None
    # A capture slowed the rank down, or added to its memory.
    disturbed: bool = False


@dataclass
class DeviceReading:
    """What the collectors saw of one device during one tick."""

    device: Device
    samples: dict[Measure.ValueType, float] = field(default_factory=dict)
    events: list[DeviceEvent] = field(default_factory=list)


@dataclass
class Tick:
    """About a second of observation, which the collectors fill in one after another."""

    start_ns: int
    end_ns: int
    # The living ranks, and those that ended during this tick.
    ranks: Mapping[Rank, RankReading]
    # By device id.
    devices: dict[str, DeviceReading] = field(default_factory=dict)


class Health(NamedTuple):
    """Whether a collector works. If it does not, `detail` says what is missing and how to fix that."""

    state: CollectorState.ValueType = CollectorState.COLLECTOR_STATE_OK
    detail: str = ""

    @classmethod
    def degraded(cls, detail: str) -> "Health":
        return cls(CollectorState.COLLECTOR_STATE_DEGRADED, detail)

    @classmethod
    def unavailable(cls, detail: str) -> "Health":
        return cls(CollectorState.COLLECTOR_STATE_UNAVAILABLE, detail)

    @classmethod
    def failed(cls, detail: str) -> "Health":
        return cls(CollectorState.COLLECTOR_STATE_FAILED, detail)


class Collector(ABC):
    """Reads one source of data. To add a collector, add a line to `observer.COLLECTORS`.

    The observer builds it at start-up, on the observer's thread. Building must not fail or block: report what
    the node lacks in the health. All later calls come one at a time, on this collector's own thread. A
    capture builds its own instances of some collectors, and calls `collect` up to 20 times a second.
    """

    name: ClassVar[str]

    @abstractmethod
    def collect(self, tick: Tick) -> Health:
        """Add readings to the tick. Compare `tick.ranks` with the last call's to find new and ended ranks.

        Called once a tick, after the earlier collectors in the list, whose readings it may use. It may block
        briefly, which delays the tick: use `DeadlineThread.poll` for a source that can hang. If it raises or
        exceeds `isolation.DEADLINE_S`, it is reported as failed and the other collectors continue. It is
        called again at the first tick after it has returned.
        """

    def close(self) -> None:  # noqa: B027
        """Release everything that the collector holds or has attached.

        Called once, when the agent stops and the last `collect` has returned. The agent waits at most
        `isolation.DEADLINE_S` for all collectors together.
        """


class IntrusiveCollector(Collector):
    """A collector that attaches to jobs or holds a GPU. The observer sets both fields before `collect`."""

    # While this is true, the collector must remove all that it has attached, and release all GPUs.
    detached = False
    # The gateway's UTC minus the node's. With it, all nodes pause their watching at the same times.
    utc_correction_ns = 0
