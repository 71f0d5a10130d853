"""Receives what agents send: offers, progress, outcomes and files."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator

from rankwatch._internal.captures.model import MAX_RANKS, Capture, CaptureState, Origin, RankState, conclude
from rankwatch._internal.captures.orders import FORMAT_VERSION, UnwantedError, apply_status, is_name
from rankwatch._internal.versions import check_version
from rankwatch.errors import RankwatchError
from rankwatch.v1.capture_pb2 import FileHead, ReportRequest, ReportResponse, Statuses
from web_console.captures.service import Captures
from web_console.http_base.errors import NotFoundError

_LARGE_SAVE_DELAY_S = 5.0


class ConsoleReceiver:
    """Handles what gateways relay. Data that arrives after a capture has finished updates its outcome."""

    def __init__(self, captures: Captures) -> None:
        self._captures = captures
        self._unsaved: set[str] = set()

    async def report(self, report: ReportRequest) -> ReportResponse:
        check_version("report", report.format_version, FORMAT_VERSION)
        if report.HasField("due"):
            await self._captures.order_periodic(report.due)
            return ReportResponse()
        if self._captures.device_timing.add_offers(report.capture_id, report.located):
            return ReportResponse()
        try:
            capture = self._wanted(report.capture_id)
        except UnwantedError:
            return ReportResponse(unwanted=True)
        if report.HasField("statuses"):
            return ReportResponse(unwanted=not self._take_statuses(capture, report.statuses))
        if capture.state == CaptureState.LOCATING and (run := self._captures.run_of(capture.id)):
            run.search.add(report.located)
        return ReportResponse()

    async def receive(self, head: FileHead, content: AsyncIterable[bytes]) -> None:
        capture = self._wanted(head.capture_id)
        rank = next((rank for rank in capture.ranks if rank.folder == head.label), None)
        if not (rank and is_name(head.name) and head.sha256):
            raise RankwatchError(f"Capture {capture.id} has no place for {head.label!r}/{head.name!r}.")

        async def tracked() -> AsyncIterator[bytes]:
            async for chunk in content:
                if run := self._captures.run_of(self._wanted(capture.id).id):
                    run.note_activity(rank.node)
                yield chunk

        await self._captures.store.receive(capture, rank, head.name, tracked(), head.size_bytes, head.sha256)
        self._persist(capture)

    def _wanted(self, capture_id: str) -> Capture:
        try:
            capture = self._captures.get(capture_id)
        except NotFoundError as error:
            raise UnwantedError(str(error)) from error
        if capture.state == CaptureState.CANCELLED or capture.origin == Origin.UPLOAD:
            raise UnwantedError(f"Capture {capture_id} takes no more files.")
        return capture

    def _take_statuses(self, capture: Capture, statuses: Statuses) -> bool:
        """Apply a node's statuses. Return False if its ranks were already complete.

        That happens when an agent restarts and carries out the order again.
        """
        node = statuses.node
        ranks = {rank.folder: rank for rank in capture.ranks if rank.node == node}
        if all(rank.state in (RankState.DONE, RankState.PARTIAL) for rank in ranks.values()):
            return False
        if run := self._captures.run_of(capture.id):
            run.note_activity(node, statuses)
        known = [status for status in statuses.statuses if status.label in ranks]
        for status in known:
            apply_status(ranks[status.label], status)
        if any(ranks[status.label].finished for status in known):
            self._persist(capture)
        return True

    def _persist(self, capture: Capture) -> None:
        """Write the manifest now, because the agent deletes its copy once it has our answer.

        A stack dump of thousands of ranks is saved after a delay instead. Otherwise its large manifest would
        be written thousands of times, and a lost dump is cheap to repeat.
        """
        if len(capture.ranks) <= MAX_RANKS:
            self._captures.store.save(_revised(capture))
        elif capture.id not in self._unsaved:
            self._unsaved.add(capture.id)
            asyncio.get_running_loop().call_later(_LARGE_SAVE_DELAY_S, self._save_large, capture)

    def _save_large(self, capture: Capture) -> None:
        self._unsaved.remove(capture.id)
        self._captures.save(_revised(capture))


def _revised(capture: Capture) -> Capture:
    if capture.finished:
        conclude(capture)
    return capture
