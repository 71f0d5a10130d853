"""Starts device-timing windows when a console with `--diagnose` would, using only the engine's results."""

from rankwatch._internal.model.device_timing import STEPS_BEFORE_FIRST_WINDOW, VERDICT_S, window_seconds
from rankwatch._internal.model.kinds import traits
from rankwatch.anomalies import Anomaly, Cause, Kind, State
from rankwatch.v1.summary_pb2 import JobSummary, Summary

# The delay from a result until the first rank is timed: sending the batch, then the order, then attaching.
_ORDER_S = 4.0
# The console lists jobs every 5 s.
_LISTED_S = 2.5
_AGAIN_AFTER_S = 600.0


class TimingWindows:
    def __init__(self, start_utc_s: int) -> None:
        # When each begins and ends, in seconds from the job's start.
        self.spans: list[tuple[float, float]] = []
        self._start_utc_s = start_utc_s
        # For each open slowdown of unknown cause: whether a window was started for it.
        self._slowdowns: dict[str, bool] = {}
        # The open anomalies that device times revealed.
        self._found: set[str] = set()
        # The last rise of the step time that got a window: when it began, and when it got the window.
        self._rise = (0, -_AGAIN_AFTER_S)

    def follow(self, result: Anomaly | Summary) -> None:
        if not isinstance(result, Anomaly):
            if result.HasField("job"):
                self._order(result.job, result.time_utc_ns / 1e9 - self._start_utc_s)
        elif result.state != State.OPEN:
            self._slowdowns.pop(result.id, None)
            self._found.discard(result.id)
        elif (result.kind, result.cause) == (Kind.SLOWDOWN, Cause.UNKNOWN):
            self._slowdowns.setdefault(result.id, False)
        elif traits(result.kind).found_by_device_times and result.evidence["timing"] == "device_duration":
            self._found.add(result.id)

    def _order(self, job: JobSummary, now: float) -> None:
        if job.timing != "enqueue" or job.replays_graphs:
            return
        if self.spans and now < self.spans[-1][1] + VERDICT_S:
            return
        if not all(self._slowdowns.values()) or (self._found and now >= self.spans[-1][0] + _AGAIN_AFTER_S):
            begin = now + _ORDER_S
        elif job.slower_since_utc_ns not in (0, self._rise[0]) and now >= self._rise[1] + _AGAIN_AFTER_S:
            begin, self._rise = now + _ORDER_S + _LISTED_S, (job.slower_since_utc_ns, now)
        elif not self.spans and job.steps >= STEPS_BEFORE_FIRST_WINDOW and job.state != "unmeasured":
            begin = now + _ORDER_S + _LISTED_S
        else:
            return
        self._slowdowns = dict.fromkeys(self._slowdowns, True)
        self.spans.append((begin, begin + window_seconds(job.step_time_s)))
