"""The contract between the agent and its collectors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

from rankwatch._internal.model.columns import Columns
from rankwatch.v1.events_pb2 import CollectorState, Device, DeviceEvent, DeviceQueue, Mark, Timing
from rankwatch.v1.measures_pb2 import Measure


@dataclass(frozen=True)
class Roots:
    """Where the system's trees are mounted: elsewhere in a container, or in a test."""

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
    """A process that discovery recognised as part of a job. Equal only to itself, so it serves as a key."""

    pid: int
    incarnation: int
    rank: int = field(compare=False)
    job: JobIdentity = field(compare=False)
    uid: int = field(default=0, compare=False)
    labels: Mapping[str, str] = field(default_factory=dict, compare=False)
    # Only the fixed list of keys that discovery keeps.
    environment: Mapping[str, str] = field(default_factory=dict, compare=False)
    # Descendants that are no ranks, such as data-loader workers.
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
    """Where a membership stands: a row of the `Progress` message."""

    entered: int = -1
    completed: int = -1
    awaited_peer: int = -1
    device_queue: DeviceQueue.ValueType = DeviceQueue.DEVICE_QUEUE_UNSPECIFIED


@dataclass
class RankReading:
    """What the collectors saw of one rank during one tick. Times are on the agent's monotonic clock."""

    samples: dict[Measure.ValueType, float] = field(default_factory=dict)
    # The columns of the `Operations` message, less `membership`. Those with a default may be left out.
    operations: dict[Membership, Columns] = field(default_factory=dict)
    # Every known membership at every tick, whether or not it moved.
    progress: dict[Membership, GroupProgress] = field(default_factory=dict)
    marks: list[tuple[Mark.ValueType, int]] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    # The devices that it uses: their events go into its job's batch.
    device_ids: set[str] = field(default_factory=set)
    dropped_events: int = 0
    # Its operations were not watched for all of the tick.
    partial: bool = False
    out_of_memory: bool = False
    # A capture slowed it, or added to its memory.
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
    """Whether a collector works, and if not, what is missing and how to mend it."""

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
    """One source of data. To add one, give it a line in `observer.COLLECTORS`.

    The observer builds it at start-up, on its own thread. Building must not fail or block: what is missing
    on the node is told in the health. All later calls come on a thread that belongs to this collector, one
    call at a time. A capture builds its own instances of some, and calls `collect` up to 20 times a second.
    """

    name: ClassVar[str]

    @abstractmethod
    def collect(self, tick: Tick) -> Health:
        """Add readings to the tick. Ranks that were absent before are new; those now absent are gone.

        Called once a tick, after the collectors before it in the list, whose readings it may use. It may
        block briefly, and delays the tick by as much: use `DeadlineThread.poll` for a source that can hang.
        If it raises, or takes over `isolation.DEADLINE_S`, it is reported as failed and the others go on.
        It is called again at the first tick after it has returned.
        """

    def close(self) -> None:  # noqa: B027
        """Let go of everything that it holds or has attached.

        Called once, when the agent stops and the last `collect` has returned. The agent waits at most
        `isolation.DEADLINE_S` for all collectors together.
        """


class IntrusiveCollector(Collector):
    """A collector that puts something into jobs or holds a GPU.

    The observer sets both fields from its own thread, before each `collect`.
    """

    # While true, it takes out all that it has put in, and holds nothing.
    detached = False
    # The gateway's UTC less the node's, so that all nodes shed detail at the same times.
    utc_correction_ns = 0
