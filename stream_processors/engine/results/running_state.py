"""The state of a running job that has no open anomaly."""

from rankwatch._internal.model.thresholds import Thresholds
from stream_processors.engine.detectors.hang.detector import HangDetector
from stream_processors.engine.results.summaries import measured_ranks
from stream_processors.engine.state.job_state import JobState


def running_state(job: JobState, hang: HangDetector, thresholds: Thresholds, now: float) -> str:
    """Return one of the states that `JobSummary` lists."""
    if hang.warning:
        return "stalled"
    last, measured = job.last_steps, measured_ranks(job)
    # Uprobes may be detached for most of a minute at a time.
    if not measured or hang.state.stands_still or now - last.start > max(120.0, 5 * last.length):
        return "unmeasured"
    return "partial" if measured < job.size else "healthy"
