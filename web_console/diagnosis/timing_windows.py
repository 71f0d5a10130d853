"""Decides when an NCCL job gets an automatic device-timing window.

Uprobes see only when such a job's hosts queue work, and that cannot show a slow GPU or link. A job gets one
window soon after it starts, one whenever its steps get slower for no known reason, and more while an open
anomaly depends on device times.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from rankwatch._internal.model.device_timing import STEPS_BEFORE_FIRST_WINDOW, VERDICT_S, window_seconds
from rankwatch._internal.model.kinds import traits
from rankwatch.anomalies import Anomaly, Cause, Kind
from rankwatch.errors import RankwatchError
from rankwatch.v1.summary_pb2 import JobSummary
from sinks.store.history import History
from web_console.captures.device_timing import DeviceTiming
from web_console.diagnosis.policy import DiagnosisPolicy

_log = logging.getLogger(__name__)

_BY = "diagnosis"
# Starting with --diagnose on a full fleet must not attach to every job in the same minute.
_MAX_FIRST_WINDOWS_AT_ONCE = 8
_MAX_WINDOWS_AT_ONCE = 32
_MAX_WINDOWS_PER_SLOWDOWN = 3
_MAX_JOBS = 10_000
_LIST_JOBS_EVERY_S = 5.0


@dataclass
class _JobWindows:
    """What has been ordered for one run of a job."""

    restarts: int | None
    last_s: float
    is_under_way: bool = False
    # The slowdown that the latest windows were ordered for, and how many windows it has had.
    slowdown: tuple[str, float] = ("", 0.0)
    count: int = 0
    # The last rise in step time that got a window, and the time of that window.
    slower_since_ns: int = 0
    slower_window_s: float = -math.inf


@dataclass
class TimingWindows:
    """Called by the diagnosis loop, on the event loop."""

    history: History
    timing: DeviceTiming
    policy: DiagnosisPolicy
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        # Read the action log, so that a restarted console does not time every job again.
        ordered = self.timing.last_ordered(_BY, _MAX_JOBS)
        self._jobs = {job_id: _JobWindows(None, at_s) for job_id, at_s in ordered.items()}
        self._listed_s = -_LIST_JOBS_EVERY_S
        self._under_way = 0

    def holds_back(self, record: Anomaly) -> bool:
        """Return whether a capture must wait for a window. Steps that a capture disturbs are not judged."""
        windows = self._jobs.get(record.job_id)
        return record.kind == Kind.SLOWDOWN and windows is not None and windows.is_under_way

    def order_due(self, records: Sequence[Anomaly], busy: Collection[str], tasks: asyncio.TaskGroup) -> None:
        """Order the windows that are due. `records` are the open anomalies, and `busy` the captured jobs."""
        left_alone = {*busy, *(record.job_id for record in records if record.kind == Kind.HANG)}
        for record in records:
            if record.job_id not in left_alone and self._under_way < _MAX_WINDOWS_AT_ONCE:
                self._consider(record, tasks)
        if self.clock() >= self._listed_s + _LIST_JOBS_EVERY_S:
            self._listed_s = self.clock()
            jobs = {each.job.job.id: each.job for each in self.history.jobs(_MAX_JOBS, running=True)}
            self._jobs = {key: each for key, each in self._jobs.items() if key in jobs or each.is_under_way}
            for key, job in jobs.items():
                if key not in left_alone:
                    self._consider_job(job, tasks)

    def _may_time(self, job: JobSummary, name: str, kind: str) -> bool:
        is_useful = job.timing == "enqueue" and job.step_time_s > 0 and not job.replays_graphs
        return is_useful and self.policy.covers(name, kind)

    def _consider_job(self, job: JobSummary, tasks: asyncio.TaskGroup) -> None:
        if not self._may_time(job, job.job.name, Kind.STRAGGLER):
            return
        if self._under_way < _MAX_WINDOWS_AT_ONCE and self._has_become_slower(job):
            self._begin(job, tasks).slower_window_s = self.clock()
        elif self._under_way < _MAX_FIRST_WINDOWS_AT_ONCE and self._is_new(job):
            self._begin(job, tasks)

    def _has_become_slower(self, job: JobSummary) -> bool:
        """Return whether a new rise in step time needs a window. It may be too small for a `slowdown`."""
        windows = self._jobs.get(job.job.id) or _JobWindows(job.restarts, 0.0)
        is_new = job.slower_since_utc_ns not in (0, windows.slower_since_ns) and not windows.is_under_way
        return is_new and self.clock() >= windows.slower_window_s + self.policy.cooldown_s

    def _is_new(self, job: JobSummary) -> bool:
        if windows := self._jobs.get(job.job.id):
            if windows.restarts is None:
                windows.restarts = job.restarts
            if windows.restarts == job.restarts or windows.is_under_way:
                return False
        return job.state in ("healthy", "anomalous", "partial") and job.steps >= STEPS_BEFORE_FIRST_WINDOW

    def _consider(self, record: Anomaly, tasks: asyncio.TaskGroup) -> None:
        is_slowdown = record.kind == Kind.SLOWDOWN and record.cause == Cause.UNKNOWN
        timing = record.evidence.fields["timing"].string_value if "timing" in record.evidence.fields else ""
        rests_on_window = traits(record.kind).found_by_device_times and timing == "device_duration"
        if not (is_slowdown or rests_on_window) or record.HasField("silence"):
            return
        windows, summary = self._jobs.get(record.job_id), self.history.job(record.job_id)
        if not (summary and self._may_time(summary.job, record.job, record.kind)):
            return
        slowdown = (record.id, record.started_at.seconds)
        is_first = is_slowdown and (windows is None or windows.slowdown != slowdown)
        if windows and windows.is_under_way:
            return
        if windows and not is_first:
            has_had_enough = is_slowdown and windows.count >= _MAX_WINDOWS_PER_SLOWDOWN
            if has_had_enough or self.clock() < windows.last_s + self.policy.cooldown_s:
                return
        windows = self._begin(summary.job, tasks)
        if is_slowdown:
            windows.slowdown, windows.count = slowdown, 1 if is_first else windows.count + 1

    def _begin(self, job: JobSummary, tasks: asyncio.TaskGroup) -> _JobWindows:
        windows = self._jobs.setdefault(job.job.id, _JobWindows(job.restarts, 0.0))
        windows.restarts, windows.last_s, windows.is_under_way = job.restarts, self.clock(), True
        windows.slower_since_ns = job.slower_since_utc_ns
        self._under_way += 1
        tasks.create_task(self._run_window(job, windows))
        return windows

    async def _run_window(self, job: JobSummary, windows: _JobWindows) -> None:
        seconds = window_seconds(job.step_time_s)
        try:
            outcome = await self.timing.order(job, seconds, _BY)
            for refusal in outcome.refusals[:1]:
                _log.warning("%s, ranks %s: no device times: %s", job.job.name, refusal.ranks, refusal.reason)
            if outcome.ranks_timed:
                await asyncio.sleep(seconds + VERDICT_S)
        except (RankwatchError, OSError) as error:
            _log.warning("Device timing of %s could not be ordered: %s", job.job.name, error)
        finally:
            windows.is_under_way = False
            self._under_way -= 1
