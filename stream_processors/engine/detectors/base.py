"""The contract between the engine and its detectors."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Protocol

import msgspec
import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from rankwatch._internal.model.thresholds import Thresholds
from rankwatch.anomalies import Cause, Reason, Severity
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine.ingest.topology import Topology
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.steps.baseline import StepBaseline
from stream_processors.engine.steps.roles import Roles
from stream_processors.engine.steps.step_window import StepWindow
from stream_processors.engine.support.arrays import median_of_all
from stream_processors.engine.support.state_codec import Saved

Evidence = Mapping[str, float | str | bool | None]
# The three detectors that name slow ranks. Each reads the others' incidents, whose subjects are node names.
STRAGGLER, DEVICE_STRAGGLER, LATE_CALLS = "straggler", "device_straggler", "late_calls"
# A model server replays a graph for each token, in less than this. Its step time varies with its load.
_LONGEST_TOKEN_S = 0.1
# A job that trains keeps its GPU busy for at least this share of its usual step.
_BUSY_RATIO = 0.5


class Finding(Saved):
    """Something that is wrong now. It opens or updates the detector's incident with the same `subject`."""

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
    # If None, the severity follows from the cost.
    severity: Severity | None = None
    # Global ranks.
    ranks: tuple[int, ...] = ()
    victims: tuple[int, ...] = ()
    nodes: tuple[str, ...] = ()
    # The share of step time that it costs.
    cost: float | None = None
    pool: str | None = None
    labels: Mapping[str, str] = msgspec.field(default_factory=dict)
    # Memory is so near its limit that a crash now means that it ran out.
    near_limit: bool = False


@dataclass
class Verdict:
    """The result of one evaluation. An open subject that appears nowhere here was not judged."""

    findings: list[Finding] = field(default_factory=list)
    # Open subjects that have not changed, and open subjects that are healthy again.
    unchanged: set[str] = field(default_factory=set)
    cleared: set[str] = field(default_factory=set)
    # Open subjects that another detector's incident now explains.
    superseded: set[str] = field(default_factory=set)
    # Open subjects that have ended for another reason than recovery.
    ended: dict[str, Reason] = field(default_factory=dict)


@dataclass
class View:
    """What a detector gets: one job at one evaluation. The last fields carry hints to later detectors."""

    # In job time, and the same moment in Unix seconds.
    now: float
    utc_s: float
    thresholds: Thresholds
    job: JobState
    baseline: StepBaseline
    samples: Columns
    # Ranks whose process was replaced in this evaluation.
    replaced: list[int]
    # A recording has ended, so its unfinished operations will never finish.
    recording_ended: bool
    # Open subjects with their global ranks: of any detector by name, and of the detector that is running.
    open_subjects_of: Callable[[str], Mapping[str, tuple[int, ...]]]
    open_subjects: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # The share of step time that earlier detectors have explained.
    explained: float = 0.0
    # Ranks that look slow, whether or not they have been named yet.
    suspects: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    # Hosts that queue their collectives late but are not blamed: they may be waiting for a GPU.
    late_hosts: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    # An incident may be about to open, so the next evaluation must not be postponed.
    needs_evaluation: bool = False
    job_name: str = ""

    @property
    def topology(self) -> Topology:
        return self.job.topology

    @property
    def roles(self) -> Roles:
        return self.job.steps.roles

    @property
    def window(self) -> StepWindow:
        return self.job.steps.window

    def of_steps(self, chosen: Array) -> "View":
        """Return the job as if it had only the chosen steps of its window, after a baseline of the others."""
        job, usual_s = copy(self.job), median_of_all(self.window["length"][~chosen])
        job.steps = copy(job.steps)
        job.steps.window = self.window.of_steps(chosen)
        baseline = msgspec.structs.replace(self.baseline, usual_s=usual_s, taken=-np.inf)
        return replace(self, job=job, baseline=baseline)

    def culprits_of(self, detector: str) -> set[int]:
        """Return the global ranks in a detector's open incidents."""
        return {rank for ranks in self.open_subjects_of(detector).values() for rank in ranks}

    def has_steady_steps(self) -> bool:
        """Tell whether a longer step means a fault. False for fixed slices of time, and for model servers."""
        basis, baseline = self.job.steps.basis, self.baseline
        if basis == "graphs" and not self.job.graphs.trains:
            # A server with few requests has long gaps between its graphs, in which its GPU is idle.
            used = median_of_all(self.job.gauges.smoothed(Measure.MEASURE_GPU_UTILIZATION_RATIO))
            is_idle = used * self.window.step_time() < _BUSY_RATIO * baseline.usual_s
            return baseline.usual_s >= _LONGEST_TOKEN_S * baseline.operations and not is_idle
        return basis != "slices"


class Detector(Protocol):
    """Finds one type of fault in one job. Each job gets its own instance, built with no arguments.

    The job's evaluator calls `evaluate` about once a second of event time, on the engine's thread. It must
    not block, do I/O or read a clock. If it raises, the job's incidents are closed and its state is dropped.
    """

    # Stored in checkpoints, and part of each incident's id. Never change it.
    name: str

    @property
    def state(self) -> Saved:
        """All that the detector must remember. Checkpoints save and restore it between evaluations."""

    def evaluate(self, view: View) -> Verdict | None:
        """Return what is wrong now, or None if nothing new can be judged."""
