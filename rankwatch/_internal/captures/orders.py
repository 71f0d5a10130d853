"""The routes, errors and protocols that carry a capture's orders, reports and files."""

import re
from collections.abc import AsyncIterable
from datetime import UTC, datetime
from typing import Protocol

from rankwatch._internal.captures.model import CaptureType, RankCapture, RankState
from rankwatch.errors import RankwatchError
from rankwatch.v1.capture_pb2 import FileHead, Order, ReportRequest, ReportResponse, Status

FORMAT_VERSION = 1
REPORTS_ROUTE = "/internal/captures/reports"
FILE_ROUTE = "/internal/captures/{capture_id}/files/{label}/{name}"

_ID = re.compile(r"[0-9a-f]{16}")
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,127}")
_MAX_MESSAGE_LENGTH = 2000
_MAX_NOTES = 16


class UnwantedError(RankwatchError):
    """The capture was cancelled or deleted, or never existed."""


class DamagedError(OSError):
    """A file did not arrive as it was sent. Sending it again may work."""


class OrderBus(Protocol):
    """Sends an order to every gateway. The console awaits `send` on its event loop."""

    async def send(self, order: Order) -> None:
        """Send the order, or raise `OSError`. It may wait for the network, but must not block the loop."""


class CaptureDestination(Protocol):
    """The console, as a gateway sees it: in the same process, or over HTTP.

    The gateway awaits these methods on its event loop, for several agents at once. They may wait for the
    network or the disk. After `OSError` the call can be retried, and after `RankwatchError` it cannot.
    """

    async def report(self, report: ReportRequest) -> ReportResponse:
        """Deliver the offers, progress or outcomes that agents have reported."""

    async def receive(self, head: FileHead, content: AsyncIterable[bytes]) -> None:
        """Deliver a file that an agent uploads. Return once all of it is stored."""


def asks_for_offers(order: Order) -> bool:
    """Tell whether each agent answers the order with an `Offer`."""
    return order.WhichOneof("kind") in ("locate", "time_on_device")


def is_id(text: str) -> bool:
    return bool(_ID.fullmatch(text))


def is_name(text: str) -> bool:
    """Tell whether the text is safe as one part of a path or a URL."""
    return bool(_NAME.fullmatch(text))


def apply_status(rank: RankCapture, status: Status) -> None:
    """Apply an agent's status to a rank. Only another final state can replace a final state."""
    if status.state not in set(RankState):
        return
    state = RankState(status.state)
    if rank.finished and not state.is_outcome:
        return
    rank.state, rank.steps, rank.message = state, status.steps, status.message[:_MAX_MESSAGE_LENGTH]
    rank.progress_ratio = min(1.0, status.progress_ratio) if status.progress_ratio > 0 else 0.0
    rank.notes = [note[:_MAX_MESSAGE_LENGTH] for note in status.notes[:_MAX_NOTES]]
    rank.failed_types = [kind for kind in CaptureType if kind in status.failed_types]
    rank.started_at, rank.ended_at = (
        datetime.fromtimestamp(time_ns / 1e9, UTC) if time_ns > 0 else None
        for time_ns in (status.started_utc_ns, status.ended_utc_ns)
    )
