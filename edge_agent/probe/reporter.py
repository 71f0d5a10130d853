"""The probe's thread, which sends reports, handles requests and removes the probe at the end.

`attach/bootstrap.py` of other releases uses `start`, `stop` and `_current.has_ended`: keep these names.
"""

from __future__ import annotations

import _thread
import atexit
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from . import wire
from .always_on.device_timing import DeviceTiming
from .always_on.event_queue import EventQueue
from .always_on.exceptions import ExceptionWatch
from .always_on.flight_recorder import FlightRecorder
from .always_on.gc_pauses import GcPauses
from .always_on.hooks import Hooks
from .capture import stacks
from .capture.session import CaptureSession, is_record
from .channel import ProbeSockets, Request, send_once
from .memory import allocations
from .memory.history import History, HistorySettings
from .support.jax_place import JaxPlace
from .support.patches import Patches, on_module_call

# Each report takes the GIL from the job for a moment, and delays events by up to this much.
REPORT_INTERVAL_NS = 250_000_000
# The agent accepts connections once a second, and rejects processes that it does not know as ranks.
_CONNECT_INTERVAL_NS = 500_000_000
# At exit, wait for the thread to leave torch's C++ code. Otherwise the process aborts when Python ends.
_EXIT_WAIT_S = 2.0
# A probe attached for a capture waits this long for its caller, which may have given up on a hung rank.
_FIRST_CALLER_WAIT_NS = 5 * 10**9
# A device-timing window ends by itself, even if the client that opened it has died.
_MAX_DEVICE_TIMING_S = 3600

_current: _Probe | None = None
_lock = _thread.allocate_lock()


def start(
    sockets: Sequence[str], device_timing: bool, torch: Any = None, history: HistorySettings | None = None
) -> None:
    """Start the probe, unless it is running. With no sockets, it stops when its local callers have left.

    Pass `torch` when calling from within the import of torch.
    """
    global _current  # noqa: PLW0603
    with _lock:
        if _current is None or _current.has_ended:
            _current = _Probe(sockets, device_timing, history)
        _current.hook_torch(torch)
        _current.ensure_thread()


def stop() -> None:
    if _current is not None:
        _current.stop()


def _after_fork() -> None:
    global _current, _lock  # noqa: PLW0603
    _lock = _thread.allocate_lock()
    allocations.after_fork()
    if _current is not None and not _current.has_ended:
        with suppress(Exception):
            _current = _current.successor()


atexit.register(stop)
os.register_at_fork(after_in_child=_after_fork)


class _DeviceTimingWindow:
    """Keeps device timing on for as long as it is wanted, and sends the times to whoever asked for them."""

    def __init__(self, is_permanent: bool) -> None:
        self._is_permanent = is_permanent
        self._timer: DeviceTiming | None = None
        # When the window ends (0 if none is open), and the local caller that opened it (None for the agent).
        self._until_ns = 0
        self._caller: socket.socket | None = None

    def open(self, seconds: float, caller: socket.socket | None) -> None:
        self._until_ns = time.monotonic_ns() + int(min(seconds, _MAX_DEVICE_TIMING_S) * 1e9)
        self._caller = caller

    def report(self, channel: ProbeSockets, recorder: FlightRecorder | None) -> None:
        until_ns, caller = self._until_ns, self._caller
        is_last = 0 < until_ns <= time.monotonic_ns()
        if is_last or (caller and caller.fileno() < 0):
            self._until_ns, self._caller = 0, None
        if recorder is None or not (until_ns or self._is_permanent):
            self._timer = None
            return
        self._timer = self._timer or DeviceTiming(recorder, is_permanent=self._is_permanent)
        if message := self._timer.poll(has_reader=bool(caller) or channel.connected, is_last=is_last):
            if caller:
                channel.answer(caller, message)
            else:
                channel.send(message)


class _Probe:
    def __init__(self, sockets: Sequence[str], device_timing: bool, history: HistorySettings | None) -> None:
        self.has_ended = False
        self._sockets = sockets
        self._device_timing = device_timing
        self._events = EventQueue()
        self._pauses: GcPauses | None = None
        self._jax_place = JaxPlace()
        self._channel: ProbeSockets | None = None
        self._hooks: Hooks | None = None
        self._recorder: FlightRecorder | None = None
        self._device_window = _DeviceTimingWindow(device_timing)
        self._watch: wire.Watch | None = None
        self._session: CaptureSession | None = None
        self._history_settings = history
        self._history = History(*history) if history else None
        self._wake_hook: Patches | None = None
        self._hook_lock = _thread.allocate_lock()
        self._is_timing = False
        self._is_stopping = False
        self._started = _thread.allocate_lock()
        self._running = _thread.allocate_lock()
        self._exceptions = ExceptionWatch(self._send_now) if sockets else None
        self._pid = os.getpid()

    def ensure_thread(self) -> None:
        if not self._started.locked() and self._started.acquire(False):
            self._running.acquire()
            try:
                # `threading` does not know this thread, so a job that counts or joins threads misses it.
                _thread.start_new_thread(self._run, ())
            except RuntimeError:
                self._end()

    def stop(self) -> None:
        if self._exceptions:
            self._exceptions.check_program()
        if self._session:
            self._session.cut_short("The process exited, or its probe was removed.")
        if self._history:
            self._history.finish()
        self._is_stopping = True
        if self._channel:
            self._channel.wake()
        if self._running.acquire(timeout=_EXIT_WAIT_S):
            self._running.release()

    def successor(self) -> _Probe | None:
        """In a forked child, return a new probe, which sleeps until the child runs a model or communicates.

        Most children are data-loader workers, so they never get a thread or a socket.
        """
        if self._session:
            self._session.after_fork()
        if self._history:
            self._history.abandon()
        self._release()
        if not self._sockets:
            return None
        child = _Probe(self._sockets, self._device_timing, self._history_settings)
        child.hook_torch()
        if child._hooks:
            child._wake_hook = on_module_call(child._hooks.torch, child._wake)
        return child

    def _send_now(self, message: bytes) -> None:
        """Send a message from any thread, even if the probe's thread has no connection or does not run."""
        # A fork from C code runs no Python handler, and leaves the child with its parent's connection.
        if self._pid == os.getpid() and not (self._channel and self._channel.send(message)):
            send_once(self._sockets, message)

    def _wake(self) -> None:
        if self._wake_hook and self._hooks:
            self._wake_hook.discard()
            if self._hooks.torch.utils.data.get_worker_info() is None:
                self.ensure_thread()

    def hook_torch(self, torch: Any = None, *, for_capture: bool = False) -> None:
        """Install the hooks once torch is imported. With no agent, install them only for a capture."""
        loaded = sys.modules.get("torch")
        if loaded and not getattr(loaded.__spec__, "_initializing", False):
            torch = loaded
        with self._hook_lock:
            if self._recorder is None and torch:
                self._recorder = FlightRecorder(torch)
            if self._hooks is None and self._recorder and torch and (self._sockets or for_capture):
                self._hooks = Hooks(torch, self._events, self._recorder, self.ensure_thread)

    def _run(self) -> None:
        try:
            # Signals are for the job's own threads.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            self._pauses = GcPauses()
            self._channel = ProbeSockets(self._sockets)
            wire.name_thread(wire.THREAD_NAME)
            if self._history:
                self._history.start()
            self._serve(self._channel)
        except Exception as error:
            print(f"rankwatch: the probe has stopped, and the job goes on: {error!r}", file=sys.stderr)
        finally:
            self._end()

    def _end(self) -> None:
        with suppress(Exception):
            if self._history:
                self._history.close()
            self._release()
        self.has_ended = True
        self._running.release()

    def _release(self) -> None:
        if self._wake_hook:
            self._wake_hook.discard()
        if self._hooks:
            self._hooks.remove()
            self._hooks = None
        for part in (self._exceptions, self._recorder, self._pauses, self._jax_place, self._channel):
            if part:
                part.close()

    def _serve(self, channel: ProbeSockets) -> None:
        report_due_ns = connect_due_ns = 0
        leave_ns = time.monotonic_ns() + _FIRST_CALLER_WAIT_NS
        while not self._is_stopping:
            now_ns = time.monotonic_ns()
            if not channel.connected:
                self._watch = None
                if now_ns >= connect_due_ns:
                    connect_due_ns = now_ns + _CONNECT_INTERVAL_NS
                    channel.connect()
            if now_ns >= report_due_ns:
                self.hook_torch()
                self._jax_place.update()
                self._report(channel)
                self._device_window.report(channel, self._recorder)
                report_due_ns = time.monotonic_ns() + self._follow_window()
            for request in channel.wait_for_requests((report_due_ns - time.monotonic_ns()) / 1e9):
                self._handle(request, channel)
            if channel.callers or self._is_capturing():
                leave_ns = 0
            elif not self._sockets and time.monotonic_ns() > leave_ns:
                break
        self._report(channel)

    def _is_capturing(self) -> bool:
        if self._session and self._session.has_ended:
            self._session = None
        return self._session is not None

    def _handle(self, request: Request, channel: ProbeSockets) -> None:
        kind, body, caller = request
        if kind == wire.MessageKind.REMOVE:
            if self._session:
                self._session.cut_short("The probe was removed.")
            self._is_stopping = True
        elif kind == wire.MessageKind.WATCH and _is_watch(body):
            self._watch = body
        elif kind == wire.MessageKind.TIME_ON_DEVICE and _is_timing_request(body):
            self._device_window.open(body["seconds"], caller)
        elif kind == wire.MessageKind.STACKS and caller:
            channel.answer(caller, stacks.answer())
        elif kind == wire.MessageKind.RECORD and caller and is_record(body):
            if self._is_capturing():
                channel.answer(caller, wire.encode(wire.MessageKind.BUSY, {}))
            else:
                self.hook_torch(for_capture=True)
                self._session = CaptureSession(caller, body, self._hooks)
                channel.callers.remove(caller)
                self._follow_window()

    def _follow_window(self) -> int:
        """Time calls only inside the window that all ranks share. Return the time until the next report."""
        utc_ns = time.time_ns()
        watch = self._watch
        self._is_timing = False
        if watch:
            utc_ns += watch["utc_correction_ns"]
            self._is_timing = utc_ns % watch["period_ns"] < watch["open_ns"]
        self._is_timing |= bool(self._session and self._session.wants_reports)
        if self._hooks:
            self._hooks.time_calls(self._is_timing)
        # Reports are aligned to UTC, so that all ranks pause together and open their windows together.
        return REPORT_INTERVAL_NS - utc_ns % REPORT_INTERVAL_NS

    def _report(self, channel: ProbeSockets) -> None:
        hooks = self._hooks
        capture = self._session if self._session and self._session.wants_reports else None
        is_heard = self._watch is not None or capture is not None
        # Before the marks are taken, because reading the losses can add one.
        gauges = hooks.gauges() if hooks and is_heard else {}
        rows, marks = self._events.take()
        # Call this even if nobody listens, because it also clears finished work from the groups' tables.
        groups = hooks.groups() if hooks else []
        now_ns = time.monotonic_ns()
        phases = hooks.phases(now_ns) if hooks else {}
        if self._pauses:
            phases["gc_pause"] = self._pauses.total_ns(), now_ns
        faults = hooks.faults() if hooks else []
        if self._exceptions:
            faults += filter(None, [self._exceptions.fault])
            if failure := self._exceptions.poll(hooks.trained_ns if hooks else 0):
                channel.send(failure)
        if not is_heard:
            return
        report: wire.Report = {
            "time_ns": now_ns,
            "watched": self._is_timing,
            "calls": hooks.calls if hooks else 0,
            "messages": hooks.messages if hooks else 0,
            "dropped": self._events.dropped,
            "phases": phases,
            "gauges": gauges,
            "marks": marks,
            "groups": groups,
            "faults": [fault[:300] for fault in faults],
        }
        if hooks and (calls := hooks.waiting_calls()):
            report["waiting_calls"] = calls
        message = wire.encode(wire.MessageKind.REPORT, report, b"".join(rows))
        if capture:
            capture.reports.append(message)
        if self._watch is not None and not channel.send(message):
            self._events.dropped += len(rows) + len(marks)


def _is_timing_request(body: Any) -> bool:
    return isinstance(body, dict) and type(body.get("seconds")) in (int, float) and body["seconds"] > 0


def _is_watch(body: Any) -> bool:
    return wire.has_integers(body, *wire.Watch.__annotations__) and body["period_ns"] > 0
