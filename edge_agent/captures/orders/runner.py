"""Runs the captures that were ordered on this node, within its limits, and uploads their files."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from edge_agent.captures.orders.assignment import Assignment
from edge_agent.captures.orders.disturbance import Disturbances
from edge_agent.captures.orders.modes import ModeScheduler
from edge_agent.captures.orders.statuses import failure
from edge_agent.captures.orders.uploader import Uploader
from edge_agent.collector import Rank, Tick
from edge_agent.settings import AgentSettings
from edge_agent.support.clock import GatewayClock, node_utc_offset_ns
from rankwatch._internal.captures.model import spare_bytes
from rankwatch._internal.captures.orders import is_name
from rankwatch.errors import RankwatchError
from rankwatch.v1.capture_pb2 import Start, Status, Subject

_log = logging.getLogger(__name__)

_MAX_RUNNING = 4
_MAX_RANK_BYTES = 512 << 20
_MIN_RANK_BYTES = 1 << 20


@dataclass
class Runner:
    """Runs on the event loop, and records on threads. `refusal` says why a rank may not be captured."""

    settings: AgentSettings
    clock: GatewayClock
    uploader: Uploader
    modes: ModeScheduler
    refusal: Callable[[Rank], str]

    def __post_init__(self) -> None:
        # Both hold capture ids. A capture is unfinished until it has been recorded and delivered.
        self.running: dict[str, Assignment] = {}
        self.unfinished: set[str] = set()
        self._reserved_bytes = 0
        self._disturbances = Disturbances()
        self._threads = ThreadPoolExecutor(_MAX_RUNNING, "capture")

    def on_tick(self, tick: Tick) -> None:
        """Stop the captures that are no longer allowed, and mark the ranks that any has disturbed."""
        for assignment in self.running.values():
            if reason := next(filter(None, map(self.refusal, assignment.ranks.values())), ""):
                assignment.stop(reason)
            if assignment.disturbing:
                self._disturbances.note(assignment.ranks.values())
        self._disturbances.mark(tick)

    async def execute(self, capture_id: str, start: Start, alive: Iterable[Rank]) -> None:
        """Record this node's part of a capture, and deliver it. Failures become outcomes."""
        node = self.settings.node
        subjects = [each for each in start.subjects if each.node == node and is_name(each.label)]
        if not subjects:
            return
        self.unfinished.add(capture_id)
        try:
            # If the agent stops before the end, its next run reports this outcome.
            stopped = f"The agent on {node} was stopped during the capture."
            self.uploader.keep(capture_id, [failure(each.label, stopped) for each in subjects])
            outcomes = await self._outcomes(capture_id, start, subjects, alive)
        except Exception as error:
            if not isinstance(error, RankwatchError | OSError):
                _log.exception("Capture %s failed", capture_id)
            outcomes = [failure(each.label, f"The agent on {node}: {error}") for each in subjects]
        with contextlib.suppress(OSError):
            self.uploader.keep(capture_id, outcomes)
        await self.deliver(capture_id, outcomes)

    async def deliver(self, capture_id: str, outcomes: list[Status]) -> None:
        """Send a recorded capture to the console, and then stop tracking it."""
        await self.uploader.deliver(capture_id, outcomes)
        self.unfinished.remove(capture_id)

    async def _outcomes(
        self, capture_id: str, start: Start, subjects: list[Subject], alive: Iterable[Rank]
    ) -> list[Status]:
        if start.HasField("past"):
            folder = self.uploader.folder(capture_id)
            return await self.modes.with_stacks(
                lambda store: [store.write(s.incarnation, start.past, folder / s.label) for s in subjects]
            )
        known = {(rank.pid, rank.incarnation): rank for rank in alive}
        ranks, refused = {}, []
        for subject in subjects:
            if (rank := known.get((subject.pid, subject.incarnation))) is None:
                refused.append(failure(subject.label, f"Process {subject.pid} has ended."))
            elif reason := self.refusal(rank):
                refused.append(failure(subject.label, reason))
            else:
                ranks[subject.label] = rank
        return refused + (await self._record(Assignment(capture_id, start, ranks)) if ranks else [])

    async def _record(self, assignment: Assignment) -> list[Status]:
        capture_id, ranks = assignment.capture_id, assignment.ranks.values()
        if len(self.running) >= _MAX_RUNNING:
            raise RankwatchError(f"{_MAX_RUNNING} captures are under way there: try again when one ends.")
        allowed = self.settings.captures.disk_bytes - self.uploader.used_bytes()
        spare = spare_bytes(self.settings.data_dir)
        free = min(allowed, spare) - self._reserved_bytes
        # Leave half of the free space for a capture that is ordered meanwhile.
        rank_bytes = min(_MAX_RANK_BYTES, free // (2 * len(ranks)))
        if rank_bytes < _MIN_RANK_BYTES:
            advice = "Raise --agent-captures-mb" if allowed <= spare else "Make room under its --data-dir"
            raise RankwatchError(f"its disk for captures is full. {advice}.")
        _log.info("capture %s: %s", capture_id, ", ".join(f"PID {rank.pid}" for rank in ranks))
        self.running[capture_id] = assignment
        self._reserved_bytes += rank_bytes * len(ranks)
        reporting = asyncio.create_task(assignment.keep_reporting(self.uploader))
        correction_ns = self.clock.read(time.monotonic_ns()).utc_offset_ns - node_utc_offset_ns()
        arguments = self.uploader.folder(capture_id), rank_bytes, self.settings.roots, correction_ns
        try:
            outcomes = await asyncio.wrap_future(self._threads.submit(assignment.run, *arguments))
        finally:
            reporting.cancel()
            del self.running[capture_id]
            self._reserved_bytes -= rank_bytes * len(ranks)
            if assignment.disturbing:
                self._disturbances.note(ranks)
        return [] if assignment.cancelled else outcomes

    def cancel(self) -> None:
        """Stop every capture, without waiting."""
        for assignment in self.running.values():
            assignment.cancel()
        self._disturbances.close()

    def join(self) -> None:
        """Block until the captures have cleaned up. Do not call it on the event loop."""
        self._threads.shutdown()
