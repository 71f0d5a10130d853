"""Runs device-timing windows, and attaches the probe to ranks that do not have it."""

import socket
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue

from edge_agent.captures.recorder.in_process.connection import connect_to_probe
from edge_agent.captures.recorder.processes import ProcessInfo, ProcessRef
from edge_agent.collector import Rank, RankReading, Roots, Tick
from edge_agent.collectors.collectives.probe_link import Link
from edge_agent.probe import wire
from rankwatch.errors import RankwatchError

# A rank loads the probe only when its main thread next runs Python, so attach to all ranks in parallel.
_MAX_ATTACHING = 16
# A probe answers within a second, and sends its last times within a second of the window's end.
_ANSWER_S = 5.0
_NO_ANSWER = (
    "its probe does not answer, and may be of an older release: remove it with `rankwatch probe remove`"
)
_NO_NCCL = "it has no NCCL group that `torch.distributed` knows"
_DETACHED = "the agent leaves all jobs alone while its detach switch is on"


@dataclass
class _Request:
    seconds: float
    # The futures of the callers that are waiting for the timing to start.
    answers: list[Future[str]] = field(default_factory=list)
    # Set if the agent connected to the probe, not the reverse. Such a probe unloads when this closes.
    own_link: Link | None = None
    connecting: Future[socket.socket] | None = None
    sent_s: float | None = None

    @property
    def seconds_left(self) -> float:
        return self.seconds - (0 if self.sent_s is None else time.monotonic() - self.sent_s)

    def answer(self, failure: str) -> None:
        while self.answers:
            self.answers.pop().set_result(failure)


class DeviceTiming:
    """Any thread may call `request`. Only the probe collector's thread may call the other methods."""

    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._incoming: SimpleQueue[tuple[Rank, float, Future[str]]] = SimpleQueue()
        self._requests: dict[Rank, _Request] = {}
        self._failures: dict[Rank, str] = {}
        self._threads = ThreadPoolExecutor(_MAX_ATTACHING, "attach")

    def request(self, rank: Rank, seconds: float) -> Future[str]:
        """Time a rank for `seconds`. The result is empty once timing has begun, or else an error message."""
        answer: Future[str] = Future()
        answer.set_running_or_notify_cancel()
        self._incoming.put((rank, seconds, answer))
        return answer

    def collect(self, tick: Tick, links: Mapping[Rank, Link], *, detached: bool) -> list[str]:
        """Advance each request, and return the failures. The caller reads from `links` itself."""
        while not self._incoming.empty():
            rank, seconds, answer = self._incoming.get()
            request = self._requests.setdefault(rank, _Request(seconds))
            request.seconds, request.sent_s = max(seconds, request.seconds_left), None
            request.answers.append(answer)
        self._failures = {rank: why for rank, why in self._failures.items() if rank in tick.ranks}
        for rank, request in list(self._requests.items()):
            try:
                if detached or rank not in tick.ranks:
                    raise RankwatchError(_DETACHED if detached else "its process has ended")
                if not self._advance(rank, request, links.get(rank), tick.ranks[rank]):
                    self._end(rank, "")
            except (RankwatchError, OSError, ValueError) as error:
                self._end(rank, str(error))
        return [
            f"rank {rank.rank} could not be timed on the GPU: {why}" for rank, why in self._failures.items()
        ]

    def close(self) -> None:
        """End all timing. Probes that were attached only for timing unload."""
        for rank in list(self._requests):
            self._end(rank, "the agent has stopped")
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _advance(self, rank: Rank, request: _Request, link: Link | None, reading: RankReading) -> bool:
        """Take the request's next step, and return whether more steps remain."""
        if request.connecting:
            if not request.connecting.done():
                return True
            connecting, request.connecting = request.connecting, None
            request.own_link = Link(connecting.result(), rank, self._roots)
        if request.own_link:
            link, is_open = request.own_link, request.own_link.read(reading)
            link.reports.finish(reading, time.monotonic_ns())
            if not is_open:
                raise RankwatchError("its probe has left")
        if link is None:
            request.connecting, request.sent_s = self._threads.submit(_connect, rank.pid), None
        elif request.sent_s is None:
            link.reports.device_times = None
            if link.order(wire.MessageKind.TIME_ON_DEVICE, wire.TimeOnDevice(seconds=request.seconds)):
                request.sent_s = time.monotonic()
        elif (times := link.reports.device_times) is None:
            if time.monotonic() > request.sent_s + _ANSWER_S:
                raise RankwatchError(_NO_ANSWER)
        elif times["fault"] or not times["groups"]:
            raise RankwatchError(link.reports.device_fault or _NO_NCCL)
        else:
            self._failures.pop(rank, None)
            request.answer("")
        return request.seconds_left > -_ANSWER_S

    def _end(self, rank: Rank, failure: str) -> None:
        request = self._requests.pop(rank)
        if request.own_link:
            request.own_link.connection.close()
        if request.connecting:
            request.connecting.add_done_callback(_close_connection)
        if failure and failure != _DETACHED:
            self._failures[rank] = failure
        request.answer(failure)


def _connect(pid: int) -> socket.socket:
    return connect_to_probe(ProcessInfo(ProcessRef(pid)), may_attach=True, remedy="").sock


def _close_connection(connecting: Future[socket.socket]) -> None:
    if not connecting.cancelled() and not connecting.exception():
        connecting.result().close()
