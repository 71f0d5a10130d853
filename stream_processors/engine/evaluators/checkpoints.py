"""The schemas of the checkpoints of a node and of a job. `Saved` says how they may change."""

from typing import Any

import msgspec
import numpy as np

from rankwatch.v1.events_pb2 import Job
from stream_processors.engine.detectors import gpu_faults
from stream_processors.engine.detectors.crash.detector import Crashes
from stream_processors.engine.ingest.reorder_buffer import Deliveries
from stream_processors.engine.ingest.topology import RankTable
from stream_processors.engine.results.incidents import Incident
from stream_processors.engine.state.stall_snapshot import StallSnapshot
from stream_processors.engine.steps.baseline import StepBaseline
from stream_processors.engine.support.state_codec import Saved


class Checkpoint(Saved):
    """What a replay cannot rebuild of a job or a node."""

    epoch_ns: int
    evaluated_ns: int = msgspec.field(name="judged_ns")
    last_arrival_ns: int = msgspec.field(name="heard_ns")
    deliveries: Deliveries
    incidents: list[Incident]
    faults: gpu_faults.GpuFaults


class Lifecycle(Saved):
    """Restarts and the end of a job."""

    restarts: int = 0
    # In job time.
    restarted: float = -np.inf
    # Ranks with a new process that the detectors have not been told of. They do not run during a crash.
    replaced: list[int] = msgspec.field(default_factory=list)
    ended: bool = False
    dropped_events: int = 0
    # A detector has asked that the next evaluation not be postponed.
    needs_evaluation: bool = msgspec.field(default=False, name="restless")


class JobCheckpoint(Checkpoint):
    """What a replay cannot rebuild of a job, besides what every key has."""

    job: Job
    members: RankTable
    baseline: StepBaseline = msgspec.field(name="pace")
    life: Lifecycle
    # By name: each detector's `Saved` state, which is checked against that detector's own schema.
    detectors: dict[str, Any]
    reference_rank: int | None = msgspec.field(default=None, name="pacer")
    stall: StallSnapshot | None = msgspec.field(default=None, name="standstill")
    crashes: Crashes = msgspec.field(default_factory=Crashes)
