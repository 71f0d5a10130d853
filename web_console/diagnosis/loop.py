"""Orders a capture for each anomaly that the policy covers, and sends the diagnosis to the engine.

The loop has no files of its own. The anomaly records show what was diagnosed, and the stored captures show
what was ordered.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import InitVar, dataclass
from datetime import UTC
from functools import partial
from typing import Any

from google.protobuf import json_format
from prometheus_client import CollectorRegistry

from rankwatch._internal.backoff import retry
from rankwatch._internal.captures.model import Capture, Origin
from rankwatch._internal.io.text import encodable
from rankwatch._internal.metrics import anomaly_response as metrics
from rankwatch._internal.model.kinds import Method, traits
from rankwatch.anomalies import Anomaly, DiagnosisState, Kind, Severity, State, to_dict
from rankwatch.errors import RankwatchError
from rankwatch.v1.anomaly_pb2 import Diagnosis
from rankwatch.v1.events_pb2 import DiagnosisNote, Note
from sinks.delivery.encoding import key_of_anomaly
from sinks.store.history import History
from web_console.captures.service import Captures
from web_console.control_events import Publish, publish_events
from web_console.diagnosis.examine import examine
from web_console.diagnosis.plan import plan_capture, plan_resampling
from web_console.diagnosis.policy import DiagnosisPolicy, needs_resampling
from web_console.diagnosis.timing_windows import TimingWindows
from web_console.http_base.errors import BusyError

_log = logging.getLogger(__name__)

_POLL_S = 1.0
_HOUR_S = 3600.0
_MAX_OPEN = 10_000
# This leaves room in the console's limit on running captures for people's own orders.
_MAX_AT_ONCE = 8
# Agents and gateways reconnect to a restarted console within this time.
_SETTLING_S = 10.0
# How long to remember a published diagnosis. The engine's record shows it much sooner.
_REMEMBER_S = _HOUR_S
_MAX_TEXT_LENGTH = 2000


@dataclass
class DiagnosisLoop:
    """Runs one capture at a time for each job, so that none distorts another. A stack dump does not wait."""

    history: History
    captures: Captures
    publish: Publish
    policy: DiagnosisPolicy
    console_url: str
    registry: InitVar[CollectorRegistry]
    clock: Callable[[], float] = time.time

    def __post_init__(self, registry: CollectorRegistry) -> None:
        self._outcomes = metrics.DIAGNOSES.counter(registry)
        self._waiting = metrics.DIAGNOSES_WAITING.gauge(registry)
        self._tasks = asyncio.TaskGroup()
        self._windows = TimingWindows(self.history, self.captures.device_timing, self.policy, self.clock)
        # By anomaly id: the records being diagnosed, and the last diagnosis published for each.
        self._running: dict[str, Anomaly] = {}
        self._announced: dict[str, Diagnosis] = {}
        # The time and the job of each attempt of the last hour.
        self._attempts: deque[tuple[float, str]] = deque()

    async def run(self) -> None:
        """Resume the diagnoses from before a restart, then poll until cancelled."""
        async with self._tasks:
            self._resume()
            await asyncio.sleep(_SETTLING_S)
            while self.policy.rules:
                started_s = time.monotonic()
                await self._poll()
                # Wait longer after a slow poll, so that thousands of open anomalies use little CPU.
                await asyncio.sleep(max(_POLL_S, min(20 * (time.monotonic() - started_s), 10 * _POLL_S)))

    def _resume(self) -> None:
        ours = [each for each in self.captures.all() if each.origin == Origin.ANOMALY]
        newest: dict[str, Capture] = {}
        for capture in sorted(ours, key=lambda capture: capture.created_at):
            newest[capture.request.anomaly_id] = capture
            job_id = capture.request.target.removeprefix("job=")
            self._attempts.append((capture.created_at.timestamp(), job_id))
        for anomaly_id, capture in newest.items():
            if not (record := self.history.anomaly(anomaly_id)):
                continue
            last = record.diagnosis
            if last.capture_id == capture.id and last.state == DiagnosisState.RUNNING:
                self._start(record, self._conclude(record, capture, last.attempt))
            elif last.capture_id != capture.id and last.updated_at.ToDatetime(UTC) < capture.created_at:
                self._start(record, self._conclude(record, capture, last.attempt + 1))

    async def _poll(self) -> None:
        now_s = self.clock()
        while self._attempts and self._attempts[0][0] < now_s - _HOUR_S:
            self._attempts.popleft()
        oldest_s = now_s - _REMEMBER_S
        self._announced = {key: d for key, d in self._announced.items() if d.updated_at.seconds > oldest_s}
        records = self.history.anomalies(_MAX_OPEN, state=State.OPEN)
        self._windows.order_due(records, {each.job_id for each in self._running.values()}, self._tasks)
        hung = {record.job_id for record in records if record.kind == Kind.HANG}
        # A capture of a hung job cannot show a slow function or a leak.
        useful = [each for each in records if each.kind == Kind.HANG or each.job_id not in hung]
        idle = [each for each in useful if each.id not in self._running]
        due = [each for each in idle if self.policy.is_due(each, self._last(each), now_s)]
        due.sort(
            key=lambda each: (
                each.kind != Kind.HANG,
                self._last(each).attempt,
                each.severity != Severity.CRITICAL,
                each.detected_at.seconds,
            )
        )
        self._waiting.set(sum([not (self._has_room(record) and await self._begin(record)) for record in due]))

    def _last(self, record: Anomaly) -> Diagnosis:
        announced = self._announced.get(record.id)
        return announced if announced and announced.attempt >= record.diagnosis.attempt else record.diagnosis

    def _has_room(self, record: Anomaly) -> bool:
        # A stack dump disturbs nothing. It must not wait for another capture, which the hang may block.
        in_use = traits(record.kind).diagnosis is not Method.STACK_DUMP and any(
            each.job_id == record.job_id for each in self._running.values()
        )
        return not (
            in_use
            or self._windows.holds_back(record)
            or len(self._running) >= _MAX_AT_ONCE
            or len(self._attempts) >= self.policy.per_hour
            or sum(job_id == record.job_id for _, job_id in self._attempts) >= self.policy.per_job_hour
        )

    def _step_time_s(self, record: Anomaly) -> float:
        summary = self.history.job(record.job_id)
        return summary.job.step_time_s if summary else 0.0

    async def _begin(self, record: Anomaly) -> bool:
        step_time_s = self._step_time_s(record)
        last, ranks = self._last(record), self.history.placement(record.job_id)
        again, attempt = needs_resampling(record, last), last.attempt + 1
        request = plan_resampling(record, ranks) if again else plan_capture(record, ranks, step_time_s)
        try:
            capture = await self.captures.order(request, by="diagnosis", origin=Origin.ANOMALY)
        except BusyError:
            return False
        except (RankwatchError, OSError) as error:
            failure = _failed(f"No capture could be ordered: {error}", attempt)
            self._start(record, self._finish(record, failure))
        else:
            self._start(record, self._conclude(record, capture, attempt))
        self._attempts.append((self.clock(), record.job_id))
        return True

    def _start(self, record: Anomaly, work: Coroutine[Any, Any, None]) -> None:
        self._running[record.id] = record
        self._tasks.create_task(work).add_done_callback(lambda _: self._running.pop(record.id))

    async def _conclude(self, record: Anomaly, capture: Capture, attempt: int) -> None:
        running = Diagnosis(state=DiagnosisState.RUNNING, attempt=attempt, summary="A capture is under way.")
        running.capture_id = capture.id
        anomaly = to_dict(record)
        # Use the step time from before the capture, because the capture may slow the job.
        anomaly["evidence"].setdefault("step_time_s", self._step_time_s(record))
        await self._announce(record, running)
        try:
            capture = await self.captures.wait(capture.id)
            if not capture.has_files:
                outcome = capture.state.replace("cancelled", "was cancelled")
                raise RankwatchError(f"The capture {outcome}. {capture.message}")
            folder = str(self.captures.folder(capture.id))
            document = await self.captures.reports.run(examine, folder, anomaly)
            diagnosis = json_format.ParseDict(document, Diagnosis(attempt=attempt))
        except (RankwatchError, OSError) as error:
            diagnosis = _failed(str(error).strip(), attempt)
        except Exception:
            # One job's malformed files must not stop the console.
            _log.exception("Diagnosing anomaly %s failed.", record.id)
            diagnosis = _failed("The capture could not be read. The console's log has the cause.", attempt)
        diagnosis.capture_id = capture.id
        if capture.has_files:
            diagnosis.report_url = f"{self.console_url}/api/v1/captures/{capture.id}/report"
        await self._finish(record, diagnosis)

    async def _finish(self, record: Anomaly, diagnosis: Diagnosis) -> None:
        await self._announce(record, diagnosis)
        self._outcomes.labels(record.kind, diagnosis.state).inc()

    async def _announce(self, record: Anomaly, diagnosis: Diagnosis) -> None:
        diagnosis.summary = diagnosis.summary[:_MAX_TEXT_LENGTH]
        diagnosis.advice[:] = [advice[:_MAX_TEXT_LENGTH] for advice in diagnosis.advice]
        diagnosis.updated_at.FromMilliseconds(int(self.clock() * 1000))
        self._announced[record.id] = diagnosis
        key = key_of_anomaly(record)
        note = Note(diagnosis=DiagnosisNote(key=key, anomaly_id=record.id, diagnosis=diagnosis))
        send = partial(publish_events, self.publish, [note], key)
        await retry(send, "Diagnoses are kept until it is back.")


def _failed(summary: str, attempt: int) -> Diagnosis:
    # The summary may quote a job's file, and protobuf accepts only valid UTF-8.
    return Diagnosis(state=DiagnosisState.FAILED, summary=encodable(summary), attempt=attempt)
