"""Runs the live detectors on a recording."""

from dataclasses import dataclass, field, replace

import numpy as np

from rankwatch._internal.formatting import duration
from rankwatch._internal.model.columns import Array
from rankwatch._internal.model.thresholds import ThresholdPolicy, Thresholds
from rankwatch.anomalies import Anomaly
from rankwatch.v1.summary_pb2 import NodeClock
from stream_processors.engine.evaluators.base import Result
from stream_processors.engine.evaluators.job import JobEvaluator
from stream_processors.engine.offline.batching import Sending, to_batches
from stream_processors.engine.offline.initial_offsets import initial_offsets
from stream_processors.engine.offline.layout import RecordingLayout, node_name
from stream_processors.engine.offline.recording import Recording
from stream_processors.engine.results import summaries
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.steps.baseline import BASELINE_STEPS

# A recording is cut into about this many batches at most. Longer batches cost only the precision of times.
_MAX_BATCHES = 300_000
# A profile of a few seconds is evaluated this many times, and a fault must last for this share of it.
_MIN_EVALUATIONS = 32
_PERSIST_RATIO = 0.125
# Six whole buckets of a minute.
_MIN_MEMORY_S = 420.0


@dataclass(frozen=True)
class RecordingResult:
    """What the engine found in a recording."""

    # The last record of each id.
    anomalies: list[Anomaly] = field(default_factory=list)
    clocks: list[NodeClock] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unmatched_groups: list[str] = field(default_factory=list)
    _recording: Recording | None = None
    _state: JobState | None = None

    def align(self, rank: int, times_ns: Array) -> Array:
        """Map times on a rank's clock to the clock of the lowest rank's node."""
        state = self._state
        name = node_name(self._recording, rank) if self._recording else ""
        if state is None or name not in state.topology.table.nodes:
            return times_ns
        node, base_ns, clocks = (
            state.topology.table.nodes.index(name),
            state.coverage.base_ns,
            state.clocks,
        )
        job_time = clocks.to_job_time((times_ns + base_ns[node]) / 1e9, node)
        return np.asarray(
            np.round((job_time - clocks.shift[clocks.root]) * 1e9).astype(np.int64) - base_ns[clocks.root]
        )


def evaluate_recording(recording: Recording, policy: ThresholdPolicy | None = None) -> RecordingResult:
    """Run the detectors on a recording. Its unfinished operations count as never finished."""
    layout = RecordingLayout(recording)
    clocks = initial_offsets(layout)
    offsets = np.array([clocks[node].utc_offset_ns if clocks else 0 for node in layout.nodes], np.int64)
    times_ns = layout.operations["start_ns"] + offsets[layout.node_of(layout.operations["rank"])]
    thresholds = _fitted((policy or ThresholdPolicy()).for_job(recording.name), times_ns, len(layout.nodes))

    evaluator: JobEvaluator | None = None
    results: list[Result] = []
    for batch in to_batches(recording, Sending(round(thresholds.interval_s * 1e9), clocks), layout):
        time_ns = batch.end_ns + batch.clock.utc_offset_ns
        evaluator = evaluator or JobEvaluator(
            batch.job, thresholds, time_ns // 10**9 * 10**9, summarise=False
        )
        evaluator.buffer.add(batch, time_ns)
        results += evaluator.run()
    if evaluator is None:
        return RecordingResult(warnings=["The recording holds no events."])
    results += evaluator.finish(recording_ended=True)

    state = evaluator.state
    warnings = summaries.warnings(state)
    steps = len(state.steps.window)
    if len(times_ns) and steps < BASELINE_STEPS and not recording.progress:
        warnings.append(
            f"The recording is too short to rule out a slow rank: that takes over {BASELINE_STEPS} steps."
        )
    if recording.memory and len(memory_ns := recording.memory.time_ns):
        span_s, readings = np.ptp(memory_ns) / 1e9, len(memory_ns) / len(np.unique(recording.memory.rank))
        if span_s < _MIN_MEMORY_S or readings < 7:
            warnings.append(
                f"{readings:,.0f} memory readings over {duration(span_s)} are too few to "
                "rule out a slow leak: that takes seven minutes and seven readings."
            )
    last = {result.id: result for result in results if isinstance(result, Anomaly)}
    return RecordingResult(
        list(last.values()),
        summaries.clocks(state),
        warnings,
        state.unmatched_groups(),
        recording,
        state,
    )


def _fitted(thresholds: Thresholds, times_ns: Array, nodes: int) -> Thresholds:
    """Scale the times in the thresholds to a recording that is very short, or very long for its nodes."""
    if not len(times_ns):
        return thresholds
    span_s = float(np.ptp(times_ns)) / 1e9
    busy_s = min(span_s, len(np.unique(times_ns // (60 * 10**9))) * 60.0)
    interval_s = max(thresholds.interval_s, float(np.ceil(busy_s * nodes / _MAX_BATCHES)))
    if span_s < _MIN_EVALUATIONS * thresholds.interval_s:
        interval_s = max(
            0.001, thresholds.interval_s / 2 ** np.ceil(np.log2(_MIN_EVALUATIONS / max(span_s, 0.001)))
        )
    longest_s = _PERSIST_RATIO * span_s
    return replace(
        thresholds,
        interval_s=interval_s,
        lateness_s=interval_s,
        silent_after_s=max(thresholds.silent_after_s, interval_s),
        resolve_after_s=min(thresholds.resolve_after_s, longest_s),
        straggler_persist_s=min(thresholds.straggler_persist_s, longest_s),
        slowdown_persist_s=min(thresholds.slowdown_persist_s, 2 * longest_s),
    )
