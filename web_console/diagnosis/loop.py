"""Orders a capture for each anomaly that the policy covers, and tells the engine what it shows.

It keeps nothing of its own on disk: the records say what has been diagnosed, and the stored captures what
has been ordered.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Coroutine
from datetime import UTC
from typing import Any

from google.protobuf import json_format
from prometheus_client import CollectorRegistry

from rankwatch._internal.backoff import Backoff
from rankwatch._internal.captures.model import Capture, Origin
from rankwatch._internal.io.text import encodable
from rankwatch._internal.metrics import response as metrics
from rankwatch._internal.model.diagnoses import is_about_others
from rankwatch._internal.model.kinds import Method, traits
from rankwatch.anomalies import Anomaly, Change, DiagnosisState, Kind, Severity, State, to_dict
from rankwatch.errors import RankwatchError
from rankwatch.v1.anomaly_pb2 import Diagnosis
from rankwatch.v1.events_pb2 import DiagnosisNote, Note
from sinks.delivery.encoding import key_of_anomaly
from sinks.store.history import History
from web_console.base.errors import BusyError
from web_console.captures.service import Captures
from web_console.control_events import Publish, publish_events
from web_console.diagnosis.examine import examine
from web_console.diagnosis.plan import plan_capture, plan_resampling
from web_console.diagnosis.policy import DiagnosisPolicy
from web_console.diagnosis.timing_windows import TimingWindows

_log = logging.getLogger(__name__)

_POLL_S = 1.0
_HOUR_S = 3600.0
_MAX_OPEN = 10_000
# It leaves most of the console's captures to people.
_MAX_AT_ONCE = 8
# An open anomaly is revised each minute. An older record is a backlog being read, or of a silent job.
_STALE_S = 300.0
# A capture that met another, or an agent's restart, works a moment later. A lack of privileges stays.
_FIRST_RETRY_S = 30.0
_MAX_FAILED_ATTEMPTS = 3
# Agents and gateways find a restarted console within this.
_SETTLING_S = 10.0
# The record that shows a diagnosis is back from the engine long before this.
_REMEMBER_S = _HOUR_S
_MAX_TEXT_LENGTH = 2000
# A revision for one of these has a new time and old figures.
_AMENDMENTS = {Change.DIAGNOSIS, Change.SILENCE}


class DiagnosisLoop:
    """One diagnosis at a time for each job, since one capture would distort another."""

    def __init__(
        self,
        history: History,
        captures: Captures,
        publish: Publish,
        policy: DiagnosisPolicy,
        console_url: str,
        registry: CollectorRegistry,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._history = history
        self._captures = captures
        self._publish = publish
        self._policy = policy
        self._console_url = console_url
        self._clock = clock
        self._outcomes = metrics.DIAGNOSES.counter(registry)
        self._waiting = metrics.DIAGNOSES_WAITING.gauge(registry)
        self._tasks = asyncio.TaskGroup()
        self._timing_windows = TimingWindows(history, captures.device_timing, policy, clock)
        # By id: the anomalies being diagnosed, and the last that was announced of each.
        self._running: dict[str, Anomaly] = {}
        self._announced: dict[str, Diagnosis] = {}
        # The time and the job of each attempt of the last hour.
        self._attempts: deque[tuple[float, str]] = deque()

    async def run(self) -> None:
        """Finish what the last run left, and go on until cancelled."""
        async with self._tasks:
            self._resume()
            await asyncio.sleep(_SETTLING_S)
            while self._policy.rules:
                started_s = time.monotonic()
                await self._poll()
                # With thousands of open anomalies, looking must not take much of a core.
                await asyncio.sleep(max(_POLL_S, min(20 * (time.monotonic() - started_s), 10 * _POLL_S)))

    def _resume(self) -> None:
        ours = [each for each in self._captures.all() if each.origin == Origin.ANOMALY]
        newest: dict[str, Capture] = {}
        for capture in sorted(ours, key=lambda capture: capture.created_at):
            newest[capture.request.anomaly_id] = capture
            self._attempts.append(
                (capture.created_at.timestamp(), capture.request.target.removeprefix("job="))
            )
        for anomaly_id, capture in newest.items():
            if not (record := self._history.anomaly(anomaly_id)):
                continue
            last = record.diagnosis
            if last.capture_id == capture.id and last.state == DiagnosisState.RUNNING:
                self._start(record, self._conclude(record, capture, last.attempt))
            elif last.capture_id != capture.id and last.updated_at.ToDatetime(UTC) < capture.created_at:
                self._start(record, self._conclude(record, capture, last.attempt + 1))

    async def _poll(self) -> None:
        now_s = self._clock()
        while self._attempts and self._attempts[0][0] < now_s - _HOUR_S:
            self._attempts.popleft()
        self._announced = {
            key: announced
            for key, announced in self._announced.items()
            if announced.updated_at.seconds > now_s - _REMEMBER_S
        }
        records = self._history.anomalies(_MAX_OPEN, State.OPEN)
        self._timing_windows.order_due(records, {each.job_id for each in self._running.values()}, self._tasks)
        hung = {record.job_id for record in records if record.kind == Kind.HANG}
        # A job that stands still shows no slow function and no leak.
        due = [
            record
            for record in records
            if (record.kind == Kind.HANG or record.job_id not in hung) and self._is_due(record, now_s)
        ]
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

    def _is_due(self, record: Anomaly, now_s: float) -> bool:
        if record.id in self._running or record.HasField("silence") or not self._policy.allows(record):
            return False
        if record.updated_at.seconds < now_s - _STALE_S:
            return False
        last = self._last(record)
        if not last.attempt:
            return True
        if "stalled_s" in record.evidence.fields and not _AMENDMENTS.intersection(record.changes):
            # A job that moved and hung again keeps the id, and may be stuck somewhere else.
            stalled_s = record.evidence.fields["stalled_s"].number_value
            if record.updated_at.seconds - stalled_s > last.updated_at.seconds:
                return True
        wait_s = 0 if _needs_resampling(record, last) else self._policy.cooldown_s
        if (last.state, last.attempt) == (DiagnosisState.FAILED, 1):
            wait_s = min(wait_s, _FIRST_RETRY_S)
        if now_s < last.updated_at.seconds + wait_s:
            return False
        if is_about_others(last, record):
            return True
        if last.state == DiagnosisState.DONE:
            return False
        if last.state == DiagnosisState.INCONCLUSIVE and not _may_show_a_cause(record):
            return False
        return last.attempt < _MAX_FAILED_ATTEMPTS or last.state == DiagnosisState.RUNNING

    def _has_room(self, record: Anomaly) -> bool:
        # A dump only looks, and cannot wait for a capture that the hang itself is holding up.
        in_use = traits(record.kind).diagnosis is not Method.STACK_DUMP and any(
            each.job_id == record.job_id for each in self._running.values()
        )
        return not (
            in_use
            or self._timing_windows.holds_back(record)
            or len(self._running) >= _MAX_AT_ONCE
            or len(self._attempts) >= self._policy.per_hour
            or sum(job_id == record.job_id for _, job_id in self._attempts) >= self._policy.per_job_hour
        )

    def _step_time_s(self, record: Anomaly) -> float:
        summary = self._history.job(record.job_id)
        return summary.job.step_time_s if summary else 0.0

    async def _begin(self, record: Anomaly) -> bool:
        step_time_s = self._step_time_s(record)
        last, ranks = self._last(record), self._history.placement(record.job_id)
        again, attempt = _needs_resampling(record, last), last.attempt + 1
        request = plan_resampling(record, ranks) if again else plan_capture(record, ranks, step_time_s)
        try:
            capture = await self._captures.order(request, by="diagnosis", origin=Origin.ANOMALY)
        except BusyError:
            return False
        except (RankwatchError, OSError) as error:
            self._start(
                record, self._finish(record, _failed(f"No capture could be ordered: {error}", attempt))
            )
        else:
            self._start(record, self._conclude(record, capture, attempt))
        self._attempts.append((self._clock(), record.job_id))
        return True

    def _start(self, record: Anomaly, work: Coroutine[Any, Any, None]) -> None:
        self._running[record.id] = record
        self._tasks.create_task(work).add_done_callback(lambda _: self._running.pop(record.id))

    async def _conclude(self, record: Anomaly, capture: Capture, attempt: int) -> None:
        running = Diagnosis(
            state=DiagnosisState.RUNNING,
            attempt=attempt,
            capture_id=capture.id,
            summary="A capture is under way.",
        )
        anomaly = to_dict(record)
        # The pace from before the capture, which may slow the job.
        anomaly["evidence"].setdefault("step_time_s", self._step_time_s(record))
        await self._announce(record, running)
        try:
            capture = await self._captures.wait(capture.id)
            if not capture.has_files:
                raise RankwatchError(
                    f"The capture {capture.state.replace('cancelled', 'was cancelled')}. {capture.message}"
                )
            folder = str(self._captures.folder(capture.id))
            document = await self._captures.reports.run(examine, folder, anomaly)
            diagnosis = json_format.ParseDict(document, Diagnosis(attempt=attempt))
        except (RankwatchError, OSError) as error:
            diagnosis = _failed(str(error).strip(), attempt)
        except Exception:
            # One job's odd files must not stop the console.
            _log.exception("Diagnosing anomaly %s failed.", record.id)
            diagnosis = _failed(
                "rankwatch could not read the capture. The console's log has the cause.", attempt
            )
        diagnosis.capture_id = capture.id
        if capture.has_files:
            diagnosis.report_url = f"{self._console_url}/api/v1/captures/{capture.id}/report"
        await self._finish(record, diagnosis)

    async def _finish(self, record: Anomaly, diagnosis: Diagnosis) -> None:
        await self._announce(record, diagnosis)
        self._outcomes.labels(record.kind, diagnosis.state).inc()

    async def _announce(self, record: Anomaly, diagnosis: Diagnosis) -> None:
        diagnosis.summary = diagnosis.summary[:_MAX_TEXT_LENGTH]
        diagnosis.advice[:] = [advice[:_MAX_TEXT_LENGTH] for advice in diagnosis.advice]
        diagnosis.updated_at.FromMilliseconds(int(self._clock() * 1000))
        self._announced[record.id] = diagnosis
        key, backoff = key_of_anomaly(record), Backoff(0.5, 10.0)
        note = Note(diagnosis=DiagnosisNote(key=key, anomaly_id=record.id, diagnosis=diagnosis))
        while True:
            try:
                return await publish_events(self._publish, [note], key)
            except OSError as error:
                _log.warning("%s. Diagnoses are kept until it is back.", error)
            await backoff.wait()


def _needs_resampling(record: Anomaly, last: Diagnosis) -> bool:
    """More samples may show what few could not, and taking them does not disturb the job."""
    is_first_miss = (last.state, last.attempt) == (DiagnosisState.INCONCLUSIVE, 1)
    return is_first_miss and record.kind == Kind.STRAGGLER and not is_about_others(last, record)


def _may_show_a_cause(record: Anomaly) -> bool:
    """With no rank to compare with, a capture gives a lead, and another would only disturb the job again."""
    method = traits(record.kind).diagnosis
    if method is Method.NETWORK or "stage" in record.evidence.fields:
        return False
    return method is Method.STACK_DUMP or bool(record.ranks)


def _failed(summary: str, attempt: int) -> Diagnosis:
    # It may quote a job's file, and protobuf refuses what is not UTF-8.
    text = encodable(summary)
    return Diagnosis(state=DiagnosisState.FAILED, summary=text, attempt=attempt)
