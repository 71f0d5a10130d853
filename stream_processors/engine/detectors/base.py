"""The contract between the engine and its detectors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import msgspec
import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from rankwatch._internal.model.thresholds import Thresholds
from rankwatch.anomalies import Cause, Severity
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.steps.baseline import StepBaseline
from stream_processors.engine.support.arrays import typical
from stream_processors.engine.support.state_codec import Saved

Evidence = Mapping[str, float | str | bool | None]
# The names of the detectors that name slow ranks, each by node. They look at each other's incidents.
STRAGGLER, DEVICE_STRAGGLER, LATE_CALLS = "straggler", "device_straggler", "late_calls"
# A server replays a graph for each token, in less than this, and takes longer whenever its batch grows.
_LONGEST_TOKEN_S = 0.1
# A job that trains keeps its GPU busy for at least this share of its usual step.
_BUSY_RATIO = 0.5


class Finding(Saved):
    """Something that is wrong now. It becomes, or updates, the detector's incident for its subject."""

    subject: str
    # `kind` and `cause` are text, so that a checkpoint from a release with more of them still opens.
    kind: str
    # In job time.
    started: float
    summary: str
    # Figures that are None or not finite are left out of the record.
    evidence: Evidence
    advice: tuple[str, ...]
    cause: str = Cause.UNKNOWN
    # Without one, the cost decides.
    severity: Severity | None = None
    # Global ranks.
    ranks: tuple[int, ...] = ()
    victims: tuple[int, ...] = ()
    nodes: tuple[str, ...] = ()
    # The share of step time that it costs.
    cost: float | None = None
    pool: str | None = None
    labels: Mapping[str, str] = msgspec.field(default_factory=dict)


@dataclass
class Verdict:
    """What a detector saw. An open subject that is not mentioned could not be judged."""

    findings: list[Finding] = field(default_factory=list)
    # Subjects that are as they were, and those that are well again.
    unchanged: set[str] = field(default_factory=set)
    cleared: set[str] = field(default_factory=set)
    # Those that another detector's incident now explains.
    superseded: set[str] = field(default_factory=set)


@dataclass
class View:
    """One job at one evaluation. Detectors run in order, and may leave notes for later ones."""

    # In job time, and the same moment in Unix seconds.
    now: float
    utc_s: float
    thresholds: Thresholds
    job: JobState
    baseline: StepBaseline
    samples: Columns
    # Ranks whose process was replaced in this evaluation.
    replaced: list[int]
    # A recording has ended, and what is unfinished in it never finished.
    stalled: bool
    # Any detector's open subjects, with their global ranks; and those of the one that is running.
    open_of: Callable[[str], Mapping[str, tuple[int, ...]]]
    open: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # The share of step time that the detectors so far account for.
    explained: float = 0.0
    # Ranks that look slow, whether or not they have been named yet.
    suspects: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    # Hosts that queue their collectives late, which their GPUs or other ranks may be behind.
    late_hosts: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    # Something may be about to become an incident, so the next evaluation must not be put off.
    needs_evaluation: bool = False
    # The job's name for people.
    job_name: str = ""

    def named_by(self, detector: str) -> set[int]:
        """Return the global ranks in a detector's open incidents."""
        return {rank for ranks in self.open_of(detector).values() for rank in ranks}

    def has_steady_steps(self) -> bool:
        """Tell whether a longer step means trouble. It does not for slices of time, nor for a server."""
        basis, baseline = self.job.steps.basis, self.baseline
        if basis == "graphs" and not self.job.graphs.trains:
            # A server with few requests has long gaps between its graphs, in which its GPU is idle.
            used = typical(self.job.gauges.smoothed(Measure.MEASURE_GPU_UTILIZATION_RATIO))
            is_idle = used * self.job.steps.window.step_time() < _BUSY_RATIO * baseline.usual_s
            return baseline.usual_s >= _LONGEST_TOKEN_S * baseline.operations and not is_idle
        return basis != "slices"


class Detector(Protocol):
    """Finds one kind of trouble in one job."""

    # Stored with its incidents and its state: never rename one.
    name: str

    @property
    def state(self) -> Saved:
        """All that it must remember. It is checkpointed."""

    def evaluate(self, view: View) -> Verdict | None:
        """Judge the job, or return None if there is nothing new to judge it by."""
