"""A capture's request and record. The record is both its manifest file and its JSON in the API."""

import dataclasses
import hashlib
import secrets
import shutil
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path

import msgspec

from rankwatch._internal.formatting import first_few
from rankwatch._internal.io.atomic_write import atomic_write
from rankwatch._internal.io.files import read_bytes
from rankwatch.errors import FormatError, NewerFormatError, RankwatchError

FORMAT = "rankwatch.capture"
FORMAT_VERSION = 1
MANIFEST = "capture.json"

MAX_STEPS = 1000
MAX_SECONDS = 300
MAX_PAST_S = 86_400
# The job needs 6 GB of memory to write a trace with this many events.
MAX_EVENTS = 2_000_000
# With more traces than this, the report is too large for a browser.
MAX_RANKS = 64
# A dump is a few kilobytes, and a hang needs to know where every rank is.
MAX_DUMPED_RANKS = 4096
MAX_TEXT_LENGTH = 512
# With neither steps nor seconds, a capture ends with whichever of these comes first.
DEFAULT_STEPS = 10
DEFAULT_SECONDS = 10.0

_MAX_MANIFEST_BYTES = 64 << 20
# Disk that captures leave free. Jobs, the spool and the history share the volume, and matter more.
_RESERVE_BYTES = 256 << 20


class CaptureType(StrEnum):
    """What to record."""

    # Each member has a name, then a label and a hint for the pages.
    # `edge_agent/captures/recorder/types/` has a file for each.
    CPU = "cpu", "CPU", "Python stacks and the GIL"
    GPU = "gpu", "GPU", "Utilisation, clocks and power"
    GPU_KERNEL = "gpu_kernel", "GPU kernels", "Kernels, operators and idle gaps"
    MEMORY = "memory", "Memory", "Allocations, by line"
    NETWORK = "network", "Network", "Collectives and counters"

    label: str
    hint: str

    def __new__(cls, name: str, label: str = "", hint: str = "") -> "CaptureType":
        member = str.__new__(cls, name)
        member._value_, member.label, member.hint = name, label, hint
        return member


DEFAULT_TYPES = (CaptureType.CPU, CaptureType.GPU_KERNEL)


class Mode(StrEnum):
    """When an agent profiles a workload."""

    # Never, even if a capture is ordered.
    OFF = "off"
    ONDEMAND = "ondemand"
    PERIODIC = "periodic"
    CONTINUOUS = "continuous"


class CaptureState(StrEnum):
    """The state of a whole capture."""

    LOCATING = "locating"
    RUNNING = "running"
    DONE = "done"
    # Some ranks or types failed. The others gave results.
    PARTIAL = "partial"
    FAILED = "failed"
    CANCELLED = "cancelled"


class RankState(StrEnum):
    """The state of one process in a capture."""

    WAITING = "waiting"
    RECORDING = "recording"
    UPLOADING = "uploading"
    DONE = "done"
    PARTIAL = "partial"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_outcome(self) -> bool:
        """Whether this is a final state."""
        return self not in (RankState.WAITING, RankState.RECORDING, RankState.UPLOADING)


class Origin(StrEnum):
    """What started a capture."""

    USER = "user"
    ANOMALY = "anomaly"
    PERIODIC = "periodic"
    UPLOAD = "upload"
    LOCAL = "local"


@dataclass
class CaptureRequest:
    """What to capture. `docs/reference/api.md` lists the fields."""

    target: str
    node: str = ""
    ranks: list[int] = field(default_factory=list)
    types: list[CaptureType] = field(default_factory=list)
    steps: int | None = None
    seconds: float | None = None
    native: bool = False
    dump: bool = False
    past_s: float | None = None
    until: datetime | None = None
    note: str = ""
    anomaly_id: str = ""
    max_events: int | None = None
    python_calls: bool = False


@dataclass
class CaptureFile:
    """One of a capture's files."""

    name: str
    size_bytes: int
    sha256: str


@dataclass
class RankCapture:
    """One process of a capture. `folder` holds its files, and `notes` has remarks from each type."""

    folder: str
    rank: int | None = None
    node: str = ""
    pid: int | None = None
    job: str = ""
    state: RankState = RankState.WAITING
    message: str = ""
    progress_ratio: float = 0.0
    steps: int = 0
    started_at: datetime | None = None
    ended_at: datetime | None = None
    notes: list[str] = field(default_factory=list)
    files: list[CaptureFile] = field(default_factory=list)
    # The types that gave no result. A type that only ended early is not listed.
    failed_types: list[CaptureType] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return self.state.is_outcome


@dataclass(kw_only=True)
class Capture:
    """A capture that is marked as a baseline never expires. `files` are those that belong to no rank."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    state: CaptureState = CaptureState.LOCATING
    message: str = ""
    request: CaptureRequest
    origin: Origin = Origin.USER
    ordered_by: str = ""
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    finished_at: datetime | None = None
    expires_at: datetime | None = None
    job: str = ""
    job_id: str = ""
    baseline: bool = False
    size_bytes: int = 0
    warnings: list[str] = field(default_factory=list)
    ranks: list[RankCapture] = field(default_factory=list)
    files: list[CaptureFile] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return self.state not in (CaptureState.LOCATING, CaptureState.RUNNING)

    @property
    def has_files(self) -> bool:
        return any(rank.files for rank in self.ranks)


def parse_types(text: str, flag: str) -> list[CaptureType]:
    """Parse a list such as `cpu,gpu_kernel`."""
    words = text.lower().replace("-", "_").replace(",", " ").split()
    if not words or set(words) - set(CaptureType):
        raise RankwatchError(f"{flag} takes some of {', '.join(CaptureType)}, and is {text[:100]!r}.")
    return [kind for kind in CaptureType if kind in words]


def checked(request: CaptureRequest) -> CaptureRequest:
    """Validate a request, and return it with its defaults filled in."""
    for name in ("target", "node", "note", "anomaly_id"):
        if len(text := getattr(request, name)) > MAX_TEXT_LENGTH or not text.isprintable():
            raise RankwatchError(f"`{name}` must be at most {MAX_TEXT_LENGTH} printable characters.")
    limits = {"steps": MAX_STEPS, "seconds": MAX_SECONDS, "past_s": MAX_PAST_S, "max_events": MAX_EVENTS}
    for name, limit in limits.items():
        if (value := getattr(request, name)) is not None and not 0 < value <= limit:
            raise RankwatchError(f"`{name}` must be above 0 and at most {limit:,}.")
    if unknown := set(request.types) - set(CaptureType):
        raise RankwatchError(f"There is no type {min(unknown)!r}. They are: {', '.join(CaptureType)}.")
    if request.until and not (request.past_s and request.until.tzinfo):
        raise RankwatchError("`until` goes with a past window, and needs a time zone.")
    types = [kind for kind in CaptureType if kind in (request.types or DEFAULT_TYPES)]
    only_stacks = request.dump or request.past_s
    if (request.max_events or request.python_calls) and (only_stacks or CaptureType.GPU_KERNEL not in types):
        raise RankwatchError("`max_events` and `python_calls` belong to a capture of the type `gpu_kernel`.")
    if only_stacks:
        records = request.steps or request.seconds or request.native or set(request.types) - {CaptureType.CPU}
        if records or (request.dump and request.past_s):
            raise RankwatchError("A dump or a past window stands alone: give no types, steps or seconds.")
        return dataclasses.replace(request, types=[CaptureType.CPU])
    if request.native and CaptureType.CPU not in types:
        raise RankwatchError("Native stacks belong to the type `cpu`: add it.")
    if request.steps is None and request.seconds is None:
        return dataclasses.replace(request, types=types, steps=DEFAULT_STEPS, seconds=DEFAULT_SECONDS)
    return dataclasses.replace(request, types=types)


def conclude(capture: Capture) -> None:
    """Set a capture's final state, message and size from its ranks."""
    ranks = capture.ranks
    not_done = [rank for rank in ranks if rank.state != RankState.DONE]
    capture.finished_at = capture.finished_at or datetime.now(UTC)
    files = capture.files + [file for rank in ranks for file in rank.files]
    capture.size_bytes = sum(file.size_bytes for file in files)
    if capture.state == CaptureState.CANCELLED or not ranks:
        return
    if not not_done:
        capture.state, capture.message = CaptureState.DONE, ""
        return
    usable = any(rank.state in (RankState.DONE, RankState.PARTIAL) for rank in ranks)
    capture.state = CaptureState.PARTIAL if usable else CaptureState.FAILED
    capture.message = f"{first_few([rank.folder for rank in not_done])}: {not_done[0].message}"


def spare_bytes(folder: Path) -> int:
    """Return how many more bytes captures may use on the folder's volume. Raises `OSError`."""
    return shutil.disk_usage(folder).free - _RESERVE_BYTES


def describe_file(path: Path) -> CaptureFile:
    """Return a file's entry in a manifest. Raises `OSError`."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
        return CaptureFile(path.name, file.tell(), digest.hexdigest())


def write_manifest(capture: Capture, folder: Path) -> None:
    """Replace the folder's manifest atomically. Raises `OSError`."""
    with atomic_write(folder, "", MANIFEST) as file:
        file.write(msgspec.json.format(msgspec.json.encode(capture), indent=1))


def capture_from(document: object, source: object) -> Capture:
    """Convert parsed JSON to a record. Fields that a later release added are ignored."""
    try:
        version = msgspec.convert(msgspec.convert(document, dict).get("format_version"), int)
        if version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{source} has a capture of format {version} and this release reads up to {FORMAT_VERSION}: "
                "upgrade rankwatch."
            )
        return msgspec.convert(document, Capture)
    except msgspec.ValidationError as error:
        raise FormatError(f"{source} does not describe a capture: {error}.") from error


def read_manifest(folder: Path) -> Capture:
    path = folder / MANIFEST
    try:
        return capture_from(msgspec.json.decode(read_bytes(path, _MAX_MANIFEST_BYTES)), path)
    except (msgspec.DecodeError, RecursionError) as error:
        raise FormatError(f"{path} is damaged: {error}.") from error
