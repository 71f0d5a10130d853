"""Orders captures and runs them to the end. Also cancels them, deletes them and marks baselines."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from prometheus_client import CollectorRegistry

from rankwatch._internal.captures.model import (
    Capture,
    CaptureRequest,
    CaptureState,
    CaptureType,
    Origin,
    RankState,
    checked,
    conclude,
    describe_file,
)
from rankwatch._internal.captures.orders import OrderBus
from rankwatch._internal.captures.targets import target_of
from rankwatch._internal.metrics import captures as metrics
from rankwatch.errors import RankwatchError
from rankwatch.v1.capture_pb2 import Due
from web_console.captures.audit_log import ActionLog
from web_console.captures.capture_run import CaptureRun
from web_console.captures.device_timing import DeviceTiming
from web_console.captures.reports import Reports
from web_console.captures.store import CaptureStore, Limits
from web_console.http_base.errors import BusyError, ConflictError

_log = logging.getLogger(__name__)

_HOOK_TIMEOUT_S = 30.0
_CLEANUP_INTERVAL_S = 60.0


class Captures:
    """Runs on the event loop. Call `connect` before ordering."""

    def __init__(self, root: Path, log: ActionLog, limits: Limits, registry: CollectorRegistry) -> None:
        self.store = CaptureStore(root, limits)
        self.reports = Reports(self.store)
        self.log = log
        self.device_timing = DeviceTiming(log)
        self.get, self.all, self.folder = self.store.get, self.store.all, self.store.folder
        self._limits = limits
        self._bus: OrderBus | None = None
        self._sole_gateway = False
        self._runs: dict[str, tuple[CaptureRun, asyncio.Task[None]]] = {}
        self._hooks: list[Callable[[Capture], Awaitable[None]]] = []
        self._outcomes = metrics.CAPTURES.counter(registry)
        self._rank_outcomes = metrics.CAPTURE_RANKS.counter(registry)
        metrics.CAPTURES_RUNNING.gauge(registry).set_function(lambda: len(self._runs))
        metrics.CAPTURES_STORED.gauge(registry).set_function(lambda: self.store.used_bytes)

    def connect(self, bus: OrderBus, *, sole_gateway: bool = False) -> None:
        """Set the bus for orders, and resume the captures that were running before a restart."""
        self._bus, self._sole_gateway = bus, sole_gateway
        self.device_timing.bus = bus
        for capture in self.all():
            if capture.state == CaptureState.LOCATING:
                capture.state, capture.message = CaptureState.FAILED, "The console restarted: order it again."
                self.finish(capture)
            elif not capture.finished and capture.origin != Origin.UPLOAD:
                self._launch(capture)

    def on_finished(self, hook: Callable[[Capture], Awaitable[None]]) -> None:
        """Add a hook that is awaited with each ordered capture's outcome, before clients can see it."""
        self._hooks.append(hook)

    async def run(self) -> None:
        """Delete expired captures until cancelled. Then save the running ones for the next start."""
        try:
            while True:
                self.store.remove_abandoned_uploads()
                self.store.expire()
                await asyncio.sleep(_CLEANUP_INTERVAL_S)
        finally:
            for run, task in list(self._runs.values()):
                task.cancel()
                self.save(run.capture)

    async def order(self, request: CaptureRequest, by: str, origin: Origin = Origin.USER) -> Capture:
        """Start a capture, and return at once."""
        request = checked(request)
        target_of(request)
        if len(self._runs) >= self._limits.running:
            raise BusyError(
                f"{len(self._runs)} captures are under way, which is the limit: try again when one has ended."
            )
        capture = Capture(request=request, origin=origin, ordered_by=by)
        self.log.add(by, "order", capture.id, _describe(request))
        self.store.add(capture)
        self._launch(capture)
        return capture

    def _launch(self, capture: Capture) -> None:
        assert self._bus
        run = CaptureRun(capture, self._bus, sole_gateway=self._sole_gateway)
        task = asyncio.create_task(self._complete(run))
        task.add_done_callback(lambda _: self._runs.pop(capture.id))
        self._runs[capture.id] = run, task

    async def _complete(self, run: CaptureRun) -> None:
        capture = run.capture
        try:
            if capture.state == CaptureState.LOCATING:
                await run.start()
                self.save(capture)
                await run.cue()
        except Exception as error:
            is_refusal = isinstance(error, RankwatchError)
            reason = str(error) if is_refusal else f"The order could not be sent: {error}."
            if not isinstance(error, RankwatchError | OSError):
                _log.exception("Capture %s failed", capture.id)
            if not capture.ranks:
                capture.state, capture.message = CaptureState.FAILED, reason
                self.finish(capture)
                return
            capture.warnings.append(reason)
        await run.follow()
        conclude(outcome := dataclasses.replace(capture))
        for hook in self._hooks:
            try:
                await asyncio.wait_for(hook(outcome), _HOOK_TIMEOUT_S)
            except Exception:
                _log.exception("Something that follows capture %s failed", capture.id)
        with contextlib.suppress(OSError):
            added = [path for path in self.store.files(capture.id) if path.parent == self.folder(capture.id)]
            capture.files = [await asyncio.to_thread(describe_file, path) for path in added]
        self.finish(capture)

    def finish(self, capture: Capture) -> None:
        """Give a capture its outcome, and count it."""
        conclude(capture)
        self._outcomes.labels(capture.origin, capture.state).inc()
        for rank in capture.ranks:
            self._rank_outcomes.labels(rank.state).inc()
        self.save(capture)

    def save(self, capture: Capture) -> None:
        """Write the manifest. If that fails, the capture continues in memory."""
        try:
            self.store.save(capture)
        except OSError as error:
            _log.warning("Cannot write the manifest of capture %s: %s", capture.id, error)

    async def wait(self, capture_id: str) -> Capture:
        """Return an ordered capture once it has its outcome."""
        capture = self.get(capture_id)
        if capture_id in self._runs:
            await asyncio.wait([self._runs[capture_id][1]])
        return capture

    async def cancel(self, capture_id: str, by: str) -> Capture:
        """Stop a capture. The files of the ranks that have finished are kept."""
        capture = self.get(capture_id)
        if capture.finished:
            return capture
        self.log.add(by, "cancel", capture_id)
        capture.state, capture.message = CaptureState.CANCELLED, f"Cancelled by {by}."
        busy = [rank for rank in capture.ranks if not rank.finished]
        for rank in busy:
            rank.state = RankState.CANCELLED
        self.finish(capture)
        if capture_id in self._runs:
            run, task = self._runs[capture_id]
            task.cancel()
            if busy:
                await run.cancel({rank.node for rank in busy})
        return capture

    async def delete(self, capture_id: str, by: str) -> None:
        """Remove a capture, stopping it if it is under way."""
        await self.cancel(capture_id, by)
        self.log.add(by, "delete", self.get(capture_id).id)
        self.store.remove(capture_id)

    def mark_baseline(self, capture_id: str, by: str, *, on: bool) -> Capture:
        """Mark or unmark a baseline. A job has at most one, and it does not expire."""
        capture = self.get(capture_id)
        if on:
            self.reports.check(capture)
        self.log.add(by, "mark_baseline" if on else "unmark_baseline", capture_id)
        for each in self.all():
            if each is capture or (on and each.baseline and each.job == capture.job):
                each.baseline = on and each is capture
                self.store.save(each)
        return capture

    def baseline_for(self, capture_id: str) -> Capture:
        """Return the job's baseline, or else the newest of any job, since a job's name changes each run."""
        capture = self.get(capture_id)
        baselines = [each for each in self.all() if each.baseline and each is not capture]
        if not baselines:
            raise ConflictError("No other capture is marked as a baseline: mark one, or name one as `base`.")
        return next((each for each in baselines if each.job == capture.job), baselines[0])

    def run_of(self, capture_id: str) -> CaptureRun | None:
        return self._runs[capture_id][0] if capture_id in self._runs else None

    async def order_periodic(self, due: Due) -> None:
        """Order a job's periodic capture, unless another node of the job has already asked for it."""
        target, now_s = f"job={due.job_id}", time.time()
        for capture in self.all():
            if capture.origin == Origin.PERIODIC and capture.request.target == target:
                if not (capture.finished and now_s > capture.created_at.timestamp() + due.interval_s / 2):
                    return
                break
        # Keep half of the slots free for people and for anomalies.
        if 2 * len(self._runs) >= self._limits.running:
            _log.warning("Left out a periodic capture of %s: raise --max-captures-running.", target)
            return
        types = [kind for kind in CaptureType if kind in due.types]
        await self.order(CaptureRequest(target, types=types), "periodic", Origin.PERIODIC)


def _describe(request: CaptureRequest) -> str:
    return " ".join(
        f"{name}={','.join(map(str, value[:64])) if isinstance(value, list) else value}"
        for name, value in vars(request).items()
        if value
    )
