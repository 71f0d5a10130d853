"""Uploads captures to the console, and keeps them on disk until then, also across restarts."""

import asyncio
import contextlib
import logging
import shutil
import time
import zlib
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

import grpc
from google.protobuf.message import DecodeError

from rankwatch._internal.backoff import Backoff
from rankwatch._internal.captures.model import RankState, describe_file
from rankwatch._internal.captures.orders import FORMAT_VERSION, UnwantedError, is_id, is_name
from rankwatch._internal.io.atomic_write import atomic_write
from rankwatch._internal.net.grpc_channel import Endpoint, once_admitted
from rankwatch.errors import RankwatchError
from rankwatch.v1.capture_pb2 import Chunk, FileHead, ReportRequest, SendFileRequest, Status, Statuses
from rankwatch.v1.capture_pb2_grpc import CaptureServiceStub

_log = logging.getLogger(__name__)

_OUTCOMES = "outcomes.pb"
_CHUNK_BYTES = 512 << 10
_REPORT_TIMEOUT_S = 40.0
# If a file is sent more slowly than this, the connection is taken to be dead.
_MIN_BYTES_PER_S = 200_000
_KEEP_S = 86_400


class CaptureChannel:
    """A separate gRPC channel to the gateway. Calls raise `AioRpcError` or `UnwantedError`."""

    def __init__(self, channel: grpc.aio.Channel, gateway: Endpoint) -> None:
        self._stub = CaptureServiceStub(channel)
        self._metadata = gateway.metadata()

    async def report(self, report: ReportRequest) -> None:
        report.format_version = FORMAT_VERSION
        answer = await self._stub.Report(report, timeout=_REPORT_TIMEOUT_S, metadata=self._metadata)
        if answer.unwanted:
            raise UnwantedError

    async def send(self, capture_id: str, path: Path) -> None:
        entry = await asyncio.to_thread(describe_file, path)
        head = FileHead(capture_id=capture_id, label=path.parent.name, **vars(entry))
        with path.open("rb") as file:

            async def requests() -> AsyncIterator[SendFileRequest]:
                yield SendFileRequest(head=head)
                # The call may end, and close the file, before all of it is read.
                with contextlib.suppress(ValueError, OSError):
                    while data := await asyncio.to_thread(file.read, _CHUNK_BYTES):
                        yield SendFileRequest(chunk=Chunk(data=data, crc32=zlib.crc32(data)))

            timeout_s = _REPORT_TIMEOUT_S + head.size_bytes / _MIN_BYTES_PER_S
            await once_admitted(self._stub.SendFile, requests(), timeout=timeout_s, metadata=self._metadata)


class Uploader:
    """Keeps a folder for each capture, which holds the outcomes and a subfolder for each rank."""

    def __init__(self, root: Path, gateway: Endpoint, node: str) -> None:
        self._root = root
        self._gateway = gateway
        self._node = node
        # By capture id, why it could not be sent yet.
        self.problems: dict[str, str] = {}

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[CaptureChannel]:
        async with self._gateway.channel() as channel:
            yield CaptureChannel(channel, self._gateway)

    def folder(self, capture_id: str) -> Path:
        return self._root / capture_id

    def used_bytes(self) -> int:
        used = 0
        for path in self._root.glob("*/*/*"):
            with contextlib.suppress(OSError):
                used += path.stat().st_size
        return used

    def keep(self, capture_id: str, outcomes: Iterable[Status]) -> None:
        """Save the outcomes to report. Raises `OSError`."""
        self._root.mkdir(0o700, exist_ok=True)
        report = ReportRequest(format_version=FORMAT_VERSION, statuses=Statuses(statuses=outcomes))
        with atomic_write(self._root, capture_id, _OUTCOMES) as file:
            file.write(report.SerializeToString())

    def undelivered(self) -> dict[str, list[Status]]:
        """Return what an earlier run did not deliver."""
        found = {}
        for folder in filter(lambda folder: is_id(folder.name), self._root.glob("*")):
            try:
                report = ReportRequest.FromString((folder / _OUTCOMES).read_bytes())
            except (OSError, DecodeError):
                self.drop(folder.name)
                continue
            if report.format_version > FORMAT_VERSION:
                _log.warning("Left %s alone: a newer release of rankwatch wrote it.", folder)
            else:
                found[folder.name] = [status for status in report.statuses.statuses if is_name(status.label)]
        return found

    def drop(self, capture_id: str) -> None:
        self.problems.pop(capture_id, None)
        shutil.rmtree(self.folder(capture_id), ignore_errors=True)

    def report_of(self, capture_id: str, statuses: Iterable[Status]) -> ReportRequest:
        return ReportRequest(capture_id=capture_id, statuses=Statuses(node=self._node, statuses=statuses))

    async def deliver(self, capture_id: str, outcomes: list[Status]) -> None:
        """Send each rank's files and then its outcome, trying for a day."""
        backoff, until_s = Backoff(0.5, 15.0), time.monotonic() + _KEEP_S
        while outcomes and time.monotonic() < until_s:
            try:
                async with self.connect() as link:
                    await self._send_all(link, capture_id, outcomes)
            except UnwantedError:
                break
            except (grpc.aio.AioRpcError, RankwatchError, OSError) as error:
                self.problems[capture_id] = reason_of(error)
                await backoff.wait()
        self.drop(capture_id)

    async def _send_all(self, link: CaptureChannel, capture_id: str, outcomes: list[Status]) -> None:
        uploading = [Status(label=s.label, state=RankState.UPLOADING, progress_ratio=1) for s in outcomes]
        await link.report(self.report_of(capture_id, uploading))
        while outcomes:
            outcome = outcomes[0]
            for path in files_in(self.folder(capture_id) / outcome.label):
                try:
                    await link.send(capture_id, path)
                except grpc.aio.AioRpcError as error:
                    if error.code() == grpc.StatusCode.NOT_FOUND:
                        raise UnwantedError from error
                    if error.code() != grpc.StatusCode.FAILED_PRECONDITION:
                        raise
                    outcome.state = RankState.PARTIAL if outcome.state == RankState.DONE else outcome.state
                    outcome.message = f"{path.name} was not stored. {error.details()}"
                path.unlink()
            await link.report(self.report_of(capture_id, [outcome]))
            del outcomes[0]


def files_in(folder: Path) -> list[Path]:
    """Return the finished files of a rank."""
    named = (path for path in folder.glob("*") if is_name(path.name))
    return sorted(path for path in named if path.is_file() and not path.is_symlink())


def reason_of(error: Exception) -> str:
    return (error.details() or error.code().name) if isinstance(error, grpc.aio.AioRpcError) else str(error)
