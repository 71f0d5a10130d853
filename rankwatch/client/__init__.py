"""A typed client for the HTTP API, and for the anomaly topic. `docs/reference/client.md` has examples."""

import contextlib
import hashlib
import itertools
import logging
import os
import time
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from rankwatch._internal.captures.model import (
    Capture,
    CaptureFile,
    CaptureRequest,
    CaptureState,
    CaptureType,
    Origin,
    RankCapture,
    RankState,
    capture_from,
    write_manifest,
)
from rankwatch._internal.captures.orders import is_name
from rankwatch._internal.io.atomic_write import atomic_write
from rankwatch._internal.net.console_api import Api
from rankwatch._internal.security.credentials import Credentials
from rankwatch._internal.security.secrets import Secret
from rankwatch.anomalies import Anomaly, State, from_dict
from rankwatch.client._kafka import anomalies_from_kafka
from rankwatch.client._models import Job, Node, RankReading, Silence
from rankwatch.client._session import ApiError, ApiSession, UnreachableError
from rankwatch.errors import FormatError, RankwatchError

__all__ = [
    "ApiError",
    "Capture",
    "CaptureFile",
    "CaptureRequest",
    "CaptureState",
    "CaptureType",
    "Client",
    "Job",
    "Node",
    "Origin",
    "RankCapture",
    "RankReading",
    "RankState",
    "Silence",
    "UnreachableError",
    "anomalies_from_kafka",
]

_T = TypeVar("_T")
_Path = str | os.PathLike[str]
_log = logging.getLogger(__name__)

# A little longer than the console's own time limit for analysing a capture.
_TIMEOUT_S = 330.0
_PROGRESS_INTERVAL_S = 0.25
# A console restarts within this time, and its captures continue meanwhile.
_MAX_OUTAGE_S = 60.0
# An anomaly that opens and ends between two polls is found among this many of the latest resolved ones.
_RECENT = 200


@dataclass(frozen=True)
class _LiteralSecret(Secret):
    value: str = field(default="", repr=False)

    @property
    def origin(self) -> str:
        return "The token"

    def read_text(self) -> str:
        return self.value


class Client(ApiSession):
    """Calls `rankwatch up` or a console, at HOST:PORT or a URL.

    The token is `token`, or what `token_file` holds, or `RANKWATCH_TOKEN`. It leaves the machine unencrypted
    only with `insecure`. `ca` turns TLS on. Every error is a `RankwatchError`. The keyword `filters` of a
    method are the query parameters of its HTTP route.
    """

    def __init__(
        self,
        server: str = "127.0.0.1:7418",
        *,
        token: str | None = None,
        token_file: _Path | None = None,
        tls: bool = False,
        ca: _Path | None = None,
        insecure: bool = False,
        timeout_s: float = _TIMEOUT_S,
    ) -> None:
        file = Path(token_file) if token_file else None
        secret = _LiteralSecret("token", value=token) if token else Secret("token", file)
        credentials = Credentials(tls or bool(ca), Path(ca) if ca else None, None, secret, insecure)
        super().__init__(Api.parse(server, "--http", credentials), timeout_s)

    def jobs(self, **filters: Any) -> Iterator[Job]:
        """Yield running and recent jobs."""
        return (_typed(entry, Job) for entry in self.pages("jobs", **filters))

    def ranks(self, job_id: str, **filters: Any) -> Iterator[RankReading]:
        """Yield the latest reading of each rank of a job."""
        entries = self.pages(f"jobs/{_quoted(job_id)}/ranks", **filters)
        return (_typed(entry, RankReading) for entry in entries)

    def nodes(self, **filters: Any) -> Iterator[Node]:
        """Yield the nodes that have harmed jobs, the worst first."""
        return (_typed(entry, Node) for entry in self.pages("nodes", **filters))

    def anomalies(self, **filters: Any) -> Iterator[Anomaly]:
        """Yield the latest record of each anomaly, open ones first."""
        return map(from_dict, self.pages("anomalies", **filters))

    def anomaly(self, anomaly_id: str) -> Anomaly:
        """Return the latest record of one anomaly."""
        return from_dict(self.request("GET", f"anomalies/{_quoted(anomaly_id)}"))

    def follow_anomalies(self, *, interval_s: float = 1.0, **filters: Any) -> Iterator[Anomaly]:
        """Yield the open anomalies, then each change, forever. It logs an outage and keeps trying."""
        known = {anomaly.id: anomaly for anomaly in self._recently_resolved(filters)}
        reachable = True
        while True:
            try:
                latest = self._latest(known, filters)
            except RankwatchError as error:
                if not _is_temporary(error):
                    raise
                if reachable:
                    _log.warning("Lost %s; trying until it is back.", self._api)
                reachable = False
            else:
                for anomaly in reversed(latest.values()):
                    if anomaly.id not in known or anomaly.revision > known[anomaly.id].revision:
                        yield anomaly
                known, reachable = latest, True
            time.sleep(interval_s)

    def _recently_resolved(self, filters: dict[str, Any]) -> Iterator[Anomaly]:
        return itertools.islice(self.anomalies(**filters, state=State.RESOLVED, limit=_RECENT), _RECENT)

    def _latest(self, known: dict[str, Anomaly], filters: dict[str, Any]) -> dict[str, Anomaly]:
        found = [*self.anomalies(**filters, state=State.OPEN), *self._recently_resolved(filters)]
        latest = {anomaly.id: anomaly for anomaly in found}
        for anomaly in known.values():
            if anomaly.state == State.OPEN and anomaly.id not in latest:
                try:
                    latest[anomaly.id] = self.anomaly(anomaly.id)
                except ApiError as error:
                    if error.code != "not_found":
                        raise
        return latest

    def silences(self, **filters: Any) -> Iterator[Silence]:
        """Yield the silences, the newest first."""
        return (_typed(entry, Silence) for entry in self.pages("silences", **filters))

    def silence(self, reason: str, duration_s: float, **matchers: str) -> Silence:
        """Mute the anomalies of a `job`, `node`, `kind` or `anomaly_id`."""
        body = {"reason": reason, "duration_s": duration_s, **matchers}
        return _typed(self.request("POST", "silences", json=body), Silence)

    def end_silence(self, silence_id: str) -> Silence:
        """End a silence early."""
        return _typed(self.request("DELETE", f"silences/{_quoted(silence_id)}"), Silence)

    def order_capture(self, request: CaptureRequest) -> Capture:
        """Order a capture, and return at once."""
        return self._capture("POST", "captures", msgspec.to_builtins(request))

    def captures(self, **filters: Any) -> Iterator[Capture]:
        """Yield the captures, the newest first."""
        return (capture_from(entry, self._api) for entry in self.pages("captures", **filters))

    def capture(self, capture_id: str) -> Capture:
        """Return the current state of a capture."""
        return self._capture("GET", _route(capture_id))

    def wait_for_capture(
        self, capture_id: str, on_progress: Callable[[Capture], None] | None = None
    ) -> Capture:
        """Wait for a capture's final state, which may be `failed`. Every capture ends by itself."""
        answered_s = time.monotonic()
        while True:
            try:
                capture = self.capture(capture_id)
            except RankwatchError as error:
                if not _is_temporary(error) or time.monotonic() > answered_s + _MAX_OUTAGE_S:
                    raise
            else:
                answered_s = time.monotonic()
                if on_progress:
                    on_progress(capture)
                if capture.finished:
                    return capture
            time.sleep(_PROGRESS_INTERVAL_S)

    def cancel_capture(self, capture_id: str) -> Capture:
        """Stop a capture that is under way."""
        return self._capture("POST", f"{_route(capture_id)}/cancel")

    def delete_capture(self, capture_id: str) -> None:
        """Delete a capture and its files."""
        self.request("DELETE", _route(capture_id))

    def mark_baseline(self, capture_id: str) -> Capture:
        """Make a capture the one that others of its job are compared with."""
        return self._capture("PUT", f"{_route(capture_id)}/baseline")

    def analysis(self, capture_id: str) -> dict[str, Any]:
        """Return the `rankwatch analyze --json` document of a capture."""
        return dict(self.request("GET", f"{_route(capture_id)}/analysis"))

    def comparison(self, capture_id: str, base_id: str | None = None) -> dict[str, Any]:
        """Compare a capture with another, or with the baseline, as `rankwatch diff --json` does."""
        return dict(self.request("GET", f"{_route(capture_id)}/comparison", params={"base": base_id}))

    def download_capture(self, capture_id: str, folder: _Path) -> Capture:
        """Download a capture into a folder, and verify each file's checksum."""
        capture = self.capture(capture_id)
        files = [([file.name], file) for file in capture.files]
        files += [([rank.folder, file.name], file) for rank in capture.ranks for file in rank.files]
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            for parts, file in files:
                if not all(map(is_name, parts)):
                    raise FormatError(f"Capture {capture.id} names a file outside its folder.")
                route = f"{_route(capture_id)}/files/{'/'.join(parts)}"
                with atomic_write(Path(folder), "".join(parts[:-1]), file.name) as draft:
                    if self._download(route, draft) != file.sha256:
                        raise FormatError(f"{file.name} does not match its checksum: download it again.")
            write_manifest(capture, Path(folder))
        except OSError as error:
            raise RankwatchError(f"Cannot write to {folder}: {error.strerror}.") from error
        return capture

    def upload_capture(self, files: Iterable[_Path], *, job: str = "", note: str = "") -> Capture:
        """Upload existing traces, snapshots or recordings as one capture."""
        paths = [Path(file).absolute() for file in files]
        # Each rank's file may have the same name, in a folder of its own.
        depth = 1 if len({path.name for path in paths}) == len(paths) else 2
        capture = self._capture("POST", "captures/uploads", {"job": job, "note": note})
        try:
            for path in paths:
                name = "/".join(map(_quoted, path.parts[-depth:]))
                self._upload(f"{_route(capture.id)}/files/{name}", path)
            return self._capture("POST", f"{_route(capture.id)}/finish")
        except RankwatchError:
            with contextlib.suppress(RankwatchError):
                self.delete_capture(capture.id)
            raise

    def _upload(self, route: str, path: Path) -> None:
        try:
            with path.open("rb") as file, self._call("PUT", route, content=file) as answer:
                answer.read()
        except OSError as error:
            raise RankwatchError(f"Cannot read {path}: {error.strerror}.") from error

    def _capture(self, method: str, route: str, body: Any = None) -> Capture:
        return capture_from(self.request(method, route, json=body), self._api)

    def _download(self, route: str, file: BinaryIO) -> str:
        """Return the checksum of what was written."""
        digest = hashlib.sha256()
        with self._call("GET", route) as answer:
            for chunk in answer.iter_bytes():
                digest.update(chunk)
                file.write(chunk)
        return digest.hexdigest()


def _is_temporary(error: RankwatchError) -> bool:
    return isinstance(error, UnreachableError) or (isinstance(error, ApiError) and error.status >= 500)


def _quoted(text: str) -> str:
    return urllib.parse.quote(text, safe="", errors="replace")


def _route(capture_id: str) -> str:
    return f"captures/{_quoted(capture_id)}"


def _typed(entry: object, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(entry, kind)
    except msgspec.ValidationError as error:
        raise FormatError(f"The API's answer is no {kind.__name__}: {error}.") from error
