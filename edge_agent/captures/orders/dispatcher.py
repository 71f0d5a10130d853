"""Receives the orders that arrive on the agent's stream, and executes each once."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import grpc

from edge_agent.batching.batches import Observation
from edge_agent.captures.orders.matching import matching
from edge_agent.captures.orders.modes import ModeScheduler
from edge_agent.captures.orders.runner import Runner
from edge_agent.captures.orders.uploader import Uploader, reason_of
from edge_agent.captures.settings import OFF, ProfilingPolicy
from edge_agent.collector import Health, Rank
from edge_agent.kubernetes.annotations import Profiling
from edge_agent.settings import AgentSettings
from edge_agent.support.clock import GatewayClock
from rankwatch._internal.captures.model import Mode
from rankwatch._internal.captures.orders import FORMAT_VERSION, is_id
from rankwatch.errors import RankwatchError
from rankwatch.v1.capture_pb2 import Candidate, Due, Locate, Offer, Order, ReportRequest, TimeOnDevice
from rankwatch.v1.events_pb2 import COLLECTOR_STATE_DEGRADED, PROCESS_STATE_RUNNING, PROCESS_STATE_STOPPED

_log = logging.getLogger(__name__)

# This includes tasks that wait for an unreachable console.
_MAX_TASKS = 256
_ALIVE = (PROCESS_STATE_RUNNING, PROCESS_STATE_STOPPED)
_OFF_REASON = "Profiling is off for it, by its pod's annotations or the agent's --profiling flags."


def _candidate(rank: Rank, refusal: str) -> Candidate:
    return Candidate(
        pid=rank.pid,
        incarnation=rank.incarnation,
        rank=rank.rank,
        job_id=rank.job.id,
        job_name=rank.job.name,
        world_size=rank.job.world_size,
        refusal=refusal,
    )


@dataclass(eq=False)
class Dispatcher:
    """Runs on the event loop. No failure of a capture reaches the agent."""

    settings: AgentSettings
    clock: GatewayClock
    profiling: Callable[[Rank], Profiling]
    time_on_device: Callable[[Rank, float], Future[str]]

    def __post_init__(self) -> None:
        settings = self.settings
        self.node = settings.node
        self._uploader = Uploader(settings.data_dir / "outbox", settings.gateway, settings.node)
        self._modes = ModeScheduler(settings.captures, settings.data_dir)
        self._runner = Runner(settings, self.clock, self._uploader, self._modes, self._refusal)
        self._policies: dict[Rank, ProfilingPolicy] = {}
        self._detached = False
        self._has_ticked = asyncio.Event()
        # For each order that was handled, when it expires. Until then it could arrive again.
        self._seen: dict[str, int] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        for capture_id, outcomes in self._uploader.undelivered().items():
            self._runner.unfinished.add(capture_id)
            self._spawn(self._runner.deliver(capture_id, outcomes))

    def _now_ns(self) -> int:
        now_ns = time.monotonic_ns()
        return now_ns + self.clock.read(now_ns).utc_offset_ns

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _log.error("A capture order failed", exc_info=error)

    def on_tick(self, observation: Observation) -> None:
        """Update the policies from a tick's ranks, and mark the ranks that a capture disturbed."""
        self._detached = os.path.lexists(self.settings.detach_switch)
        alive = [rank for rank, state in observation.states.items() if state in _ALIVE]
        self._policies = {rank: self._policy(rank) for rank in alive}
        self._has_ticked.set()
        self._runner.on_tick(observation.tick)
        for due in self._modes.on_tick(self._policies, self._now_ns()):
            self._spawn(self._report_due(due))

    def _policy(self, rank: Rank) -> ProfilingPolicy:
        return OFF if self._detached else self.settings.captures.policy(rank, self.profiling(rank))

    def health(self) -> Health:
        """Say whether stacks are sampled and captures get through."""
        if self._modes.problem:
            return Health(COLLECTOR_STATE_DEGRADED, f"no continuous stacks: {self._modes.problem}")
        if problem := next(iter(self._uploader.problems.values()), ""):
            return Health(COLLECTOR_STATE_DEGRADED, f"keeping captures until they can be sent: {problem}")
        return Health()

    def _refusal(self, rank: Rank) -> str:
        if self._detached:
            switch = self.settings.detach_switch
            return f"The agent on {self.node} leaves all jobs alone while {switch} exists."
        return _OFF_REASON if self._policies.get(rank) == OFF else ""

    async def _report_due(self, due: Due) -> None:
        try:
            async with self._uploader.connect() as link:
                await link.report(ReportRequest(due=due))
        except (grpc.aio.AioRpcError, RankwatchError) as error:
            _log.warning("A periodic capture was skipped: %s", reason_of(error))

    def take(self, order: Order, answer: Callable[[Offer], None]) -> None:
        if order.format_version > FORMAT_VERSION:
            _log.warning("Ignored an order of format %d: upgrade this agent.", order.format_version)
        elif is_id(order.capture_id) and len(self._tasks) < _MAX_TASKS:
            self._spawn(self._handle(order, answer))

    async def _handle(self, order: Order, answer: Callable[[Offer], None]) -> None:
        await self._has_ticked.wait()
        now_ns, capture_id = self._now_ns(), order.capture_id
        self._seen = {each: until_ns for each, until_ns in self._seen.items() if until_ns > now_ns}
        if order.expires_utc_ns <= now_ns or order.id in self._seen:
            return
        # Answer a repeated `locate` too: it changes nothing, and the first answer may have been lost.
        if order.HasField("locate"):
            answer(Offer(capture_id=capture_id, node=self.node, candidates=await self._locate(order.locate)))
            return
        self._seen[order.id] = order.expires_utc_ns
        if order.HasField("time_on_device"):
            timed = await self._time(order.time_on_device)
            answer(Offer(capture_id=capture_id, node=self.node, candidates=timed))
        elif order.HasField("start") and capture_id not in self._runner.unfinished:
            await self._runner.execute(capture_id, order.start, self._policies)
        elif (assignment := self._runner.running.get(capture_id)) and order.HasField("cue"):
            assignment.cue(order.cue)
        elif assignment and order.HasField("cancel"):
            assignment.cancel()

    async def _locate(self, locate: Locate) -> list[Candidate]:
        is_past = locate.HasField("past")
        if is_past:
            ranks = await self._modes.with_stacks(lambda stacks: stacks.ranks_in(locate.past, self._now_ns()))
        else:
            policies = self._policies.items()
            ranks = [rank for rank, policy in policies if policy.mode == Mode.PERIODIC or not locate.periodic]
        found = matching(locate, ranks, self.node, self.settings.roots)
        return [_candidate(rank, "" if is_past else self._refusal(rank)) for rank in found]

    async def _time(self, order: TimeOnDevice) -> list[Candidate]:
        async def begin(rank: Rank) -> Candidate:
            if refusal := self._refusal(rank):
                return _candidate(rank, refusal)
            return _candidate(rank, await asyncio.wrap_future(self.time_on_device(rank, order.seconds)))

        return await asyncio.gather(*[begin(rank) for rank in self._policies if rank.job.id == order.job_id])

    async def aclose(self) -> None:
        """Stop all captures. The next run of the agent sends what is on disk."""
        self._runner.cancel()
        for task in self._tasks:
            task.cancel()
        closing_modes = asyncio.to_thread(self._modes.close, self._now_ns())
        # Wait here, because at interpreter exit the recorders could no longer start their clean-up threads.
        await asyncio.gather(asyncio.to_thread(self._runner.join), closing_modes)
