"""Orders a device-timing window for a job, and collects which of its ranks take part."""

import asyncio
import contextlib
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from rankwatch._internal.captures.orders import OrderBus
from rankwatch._internal.formatting import rank_ranges
from rankwatch.v1.capture_pb2 import Located, Offer, TimeOnDevice
from rankwatch.v1.summary_pb2 import JobSummary
from web_console.captures.audit_log import ActionLog
from web_console.captures.capture_run import new_order
from web_console.http_base.errors import BusyError, ConflictError

ACTION = "time_on_device"
# Attaching waits for a rank's main thread, and the probe then answers within a tick or two.
_ANSWER_S = 25.0
# Every gateway keeps state for each order that is waiting, so their number is limited.
_MAX_WAITING = 64
_MAX_REASONS = 8
_MAX_REASON_LENGTH = 500


@dataclass(frozen=True)
class Refusal:
    """Why some ranks are not timed. `ranks` is a list such as `0,4-7`."""

    ranks: str
    reason: str


@dataclass(frozen=True)
class DeviceTimingOutcome:
    """Which ranks are being timed, and until when. The verdict comes as an anomaly of the job."""

    job: str
    job_id: str
    ends_at: datetime
    ranks_timed: int
    refusals: list[Refusal] = field(default_factory=list)
    # Nodes of the job whose agent did not answer: it is unreachable, or of an older release.
    silent_nodes: list[str] = field(default_factory=list)


class _Waiting(NamedTuple):
    nodes: set[str]
    offers: dict[str, Offer]
    has_all: asyncio.Event


class DeviceTiming:
    """Runs on the event loop. Set `bus` before ordering."""

    def __init__(self, log: ActionLog) -> None:
        self.bus: OrderBus | None = None
        self._log = log
        self._waiting: dict[str, _Waiting] = {}

    async def order(self, job: JobSummary, seconds: int, by: str) -> DeviceTimingOutcome:
        """Return once each of the job's agents has answered. Raises `RankwatchError` or `OSError`."""
        assert self.bus
        if not (nodes := {clock.node for clock in job.clocks}):
            raise ConflictError(f"No node reports on {job.job.name}.")
        if len(self._waiting) >= _MAX_WAITING:
            raise BusyError(f"{_MAX_WAITING} jobs are being asked for device times: try again in 30 s.")
        timing = TimeOnDevice(job_id=job.job.id, seconds=seconds)
        order = new_order(secrets.token_hex(8), sorted(nodes), _ANSWER_S, time_on_device=timing)
        self._log.add(by, ACTION, order.capture_id, f"seconds={seconds} job={job.job.id}")
        waiting = self._waiting[order.capture_id] = _Waiting(nodes, {}, asyncio.Event())
        try:
            await self.bus.send(order)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(waiting.has_all.wait(), _ANSWER_S)
        finally:
            del self._waiting[order.capture_id]
        return _outcome(job, seconds, waiting)

    def add_offers(self, order_id: str, located: Located) -> bool:
        """Add a gateway's offers. Return False if they do not answer a device-timing order."""
        if waiting := self._waiting.get(order_id):
            waiting.offers.update((offer.node, offer) for offer in located.offers)
            if waiting.nodes <= waiting.offers.keys():
                waiting.has_all.set()
        return waiting is not None

    def last_ordered(self, by: str, limit: int) -> dict[str, float]:
        """Return when `by` last ordered a window for each job, as Unix time. Read only `limit` actions."""
        return {
            action.detail.partition(" job=")[2]: action.time.timestamp()
            for action in reversed(self._log.latest(by, None, limit, 0))
            if action.action == ACTION
        }


def _outcome(job: JobSummary, seconds: int, waiting: _Waiting) -> DeviceTimingOutcome:
    by_reason: dict[str, list[int]] = defaultdict(list)
    for offer in waiting.offers.values():
        for process in offer.candidates:
            by_reason[process.refusal[:_MAX_REASON_LENGTH]].append(process.rank)
    timed = by_reason.pop("", [])
    commonest = sorted(by_reason.items(), key=lambda item: -len(item[1]))[:_MAX_REASONS]
    return DeviceTimingOutcome(
        job=job.job.name,
        job_id=job.job.id,
        ends_at=datetime.now(UTC) + timedelta(seconds=seconds if timed else 0),
        ranks_timed=len(timed),
        refusals=[Refusal(rank_ranges(sorted(ranks)), reason) for reason, ranks in commonest],
        silent_nodes=sorted(waiting.nodes - waiting.offers.keys()),
    )
