"""One rank's Flight Recorder dump, from its pickle or JSON, as `FlightRecorderDetail.hpp` writes them."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rankwatch._internal.formats.readers import Match, Source
from rankwatch._internal.io.pickles import is_pickle, load_pickle
from rankwatch._internal.io.text import encodable, open_text
from rankwatch._internal.model.batches import MAX_NAME_LENGTH, MAX_RANKS, MAX_SEQ, MAX_TIME_NS
from rankwatch._internal.model.limits import MAX_TEXT_LENGTH
from rankwatch.errors import FormatError
from rankwatch.v1 import events_pb2 as events
from rankwatch.v1.anomaly_pb2 import Frame
from stream_processors.readers.memory import stem

# A full ring of 2,000 entries with stack frames is a few MB.
MAX_DUMP_BYTES = 256 << 20
# PyTorch raises the minor version when it adds a field, and the major one when it changes any.
_MAJOR_VERSION = 2
_KEYS = ("collective_seq_id", "pg_config")
# Searched in this order, in the name without its underscores. So `all_reduce_barrier` is a barrier.
_OPS = {
    "barrier": events.OP_BARRIER,
    "allreduce": events.OP_ALL_REDUCE,
    "allgather": events.OP_ALL_GATHER,
    "reducescatter": events.OP_REDUCE_SCATTER,
    "alltoall": events.OP_ALL_TO_ALL,
    "broadcast": events.OP_BROADCAST,
    "reduce": events.OP_REDUCE,
    "gather": events.OP_GATHER,
    "scatter": events.OP_SCATTER,
    "send": events.OP_SEND,
    "recv": events.OP_RECV,
}
_ELEMENT_BYTES = {
    **dict.fromkeys(("Byte", "Char", "Bool", "Float8_e4m3fn", "Float8_e5m2"), 1),
    **dict.fromkeys(("Half", "BFloat16", "Short"), 2),
    **dict.fromkeys(("Float", "Int"), 4),
    **dict.fromkeys(("Double", "Long", "ComplexFloat"), 8),
    "ComplexDouble": 16,
}
# Far more than any tensor has.
_MAX_DIMENSIONS = 64
_TORCH_OR_NATIVE = re.compile(r"(^|/)torch/|(?<!\.py)$")
_INSTALLED = re.compile(r"/(site-packages|dist-packages|lib/python[\d.]+)/")


@dataclass(frozen=True, slots=True)
class Entry:
    """One operation that the rank queued."""

    record_id: int
    # Counts the groups that this rank created, so it differs between ranks.
    pg_id: int
    group: str
    # Unspecified for what has no `Op`, such as the split of a communicator.
    op: int
    # The entry that closes a batch of operations.
    closes_batch: bool
    # The group's count of collectives, equal on all members. A send or recv leaves it as it was.
    seq: int
    p2p_seq: int
    is_p2p: bool
    # The other side's rank in the group, or -1.
    peer: int
    created_ns: int
    # Only with `TORCH_NCCL_ENABLE_TIMING=1`, else -1.
    duration_ns: int
    timeout_ns: int
    size_bytes: int
    on_gloo: bool
    retired: bool
    finished: bool
    # The line that called it, if it may not have finished and the dump has stack traces.
    location: Frame | None = None


@dataclass(frozen=True)
class Status:
    """A group's entry in `pg_status`: the numbers of its latest operations, including sends and recvs."""

    enqueued: int
    completed: int


@dataclass(frozen=True)
class Dump:
    """What one rank recorded."""

    path: Path = field(compare=False)
    # A dump does not say when it was taken. This is the file's time, which a copy may have changed.
    written_ns: int = field(compare=False)
    rank: int
    # Global ranks by group name, in the order of their ranks in the group.
    members: dict[str, tuple[int, ...]]
    # By `pg_id`.
    statuses: dict[int, Status]
    entries: list[Entry]


def match_dump(source: Source) -> Match:
    if is_pickle(source.start):
        return Match.MARKER.when(any(key.encode() in source.start for key in _KEYS))
    # A profiler trace has a `pg_config` too.
    is_json = source.head.lstrip().startswith("{") and "distributedInfo" not in source.head
    return Match.PROGRAM.when(is_json and any(key in source.head for key in _KEYS))


def read_dump(path: Path, data: bytes) -> Dump:
    """Parse a dump. Only its file's name says which rank wrote it."""
    document = load_pickle(data, str(path)) if is_pickle(data) else _load_json(path, data)
    if not isinstance(document, dict) or not isinstance(document.get("version"), str):
        raise FormatError(f"{path}: this is not a Flight Recorder dump, since it has no `version`")
    if document["version"].partition(".")[0] != str(_MAJOR_VERSION):
        version = document["version"][:20]
        raise FormatError(f"{path}: the dump has format {version!r}; this release reads {_MAJOR_VERSION}.x")
    part = "`pg_config`"
    entries = []
    try:
        members = {_name(name): _ranks(group["ranks"]) for name, group in document["pg_config"].items()}
        part = "`pg_status`"
        statuses = {int(pg_id): _status(status) for pg_id, status in document.get("pg_status", {}).items()}
        part = "`entries`"
        # The JSON form leaves the key out when there are none.
        for number, entry in enumerate(document.get("entries", ())):
            part = f"entry {number}"
            entries.append(_entry(entry))
    except KeyError as error:
        raise FormatError(f"{path}: {part} is incomplete: the dump lacks {error}") from error
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise FormatError(f"{path}: {part} is not as PyTorch writes it: {str(error)[:80]}") from error
    rank = _rank_in_name(path)
    members = {name: ranks for name, ranks in members.items() if ranks}
    for name, ranks in members.items():
        if rank not in ranks:
            raise FormatError(
                f"{path}: its name says rank {rank}, but it holds group {name!r}, which that rank is not in: "
                "end each dump's name with its global rank"
            )
    entries.sort(key=lambda entry: entry.record_id)
    entries = _apply_batch_outcomes(entries, statuses)
    return Dump(path, path.stat().st_mtime_ns, rank, members, statuses, entries)


def _load_json(path: Path, data: bytes) -> Any:
    try:
        return json.load(open_text(data))
    except json.JSONDecodeError as error:
        where = f"{path}, line {error.lineno}"
        raise FormatError(f"{where}: the JSON is damaged or cut off: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: the JSON cannot be read: {error}") from error


def _rank_in_name(path: Path) -> int:
    name = stem(path)
    found = re.search(r"rank[-_]?(\d+)", name, re.IGNORECASE) or re.search(r"(\d+)$", name)
    if not found or int(found[1]) >= MAX_RANKS:
        raise FormatError(f"{path}: a dump's name must end with its rank, as in nccl_trace_rank_3")
    return int(found[1])


def _bounded_int(value: Any, limit: int, lowest: int = 0) -> int:
    # The JSON form has some numbers as text.
    number = int(value)
    if not lowest <= number < limit:
        raise ValueError(f"{number} is out of range")
    return number


def _name(value: Any) -> str:
    if not isinstance(value, str) or len(value) > MAX_NAME_LENGTH:
        raise ValueError(f"a name is not text of at most {MAX_NAME_LENGTH} characters")
    return encodable(value)


def _ranks(value: Any) -> tuple[int, ...]:
    listed = value.strip("[] ").replace(",", " ").split() if isinstance(value, str) else value
    return tuple(dict.fromkeys(_bounded_int(rank, MAX_RANKS) for rank in listed))


def _status(status: Any) -> Status:
    enqueued, completed = (status[f"last_{stage}_collective"] for stage in ("enqueued", "completed"))
    return Status(max(_bounded_int(enqueued, MAX_SEQ, -1), 0), max(_bounded_int(completed, MAX_SEQ, -1), 0))


def _entry(entry: Any) -> Entry:
    backend, _, title = _name(entry["profiling_name"]).rpartition(":")
    letters = title.lower().replace("_", "")
    op = next((op for word, op in _OPS.items() if word in letters), events.OP_UNSPECIFIED)
    # `send 0->1` and `recv 1<-0` both put the other side last.
    peer = re.search(r"(?:->|<-)(\d+)$", title)
    duration_ms = entry.get("duration_ms")
    retired, on_gloo = entry["retired"], backend == "gloo"
    if not isinstance(retired, bool):
        raise ValueError("`retired` is neither true nor false")
    # Gloo never sets `state`. NCCL also retires operations that it gave up on.
    finished = retired if on_gloo else entry["state"] == "completed"
    return Entry(
        record_id=_bounded_int(entry["record_id"], MAX_SEQ),
        pg_id=_bounded_int(entry["pg_id"], MAX_SEQ),
        group=_name(entry["process_group"][0]),
        op=op,
        closes_batch=title == "coalesced",
        seq=_bounded_int(entry["collective_seq_id"], MAX_SEQ),
        p2p_seq=_bounded_int(entry["p2p_seq_id"], MAX_SEQ),
        is_p2p=op in (events.OP_SEND, events.OP_RECV) or entry.get("is_p2p") is True,
        peer=_bounded_int(peer[1], MAX_RANKS) if peer else -1,
        created_ns=_bounded_int(entry["time_created_ns"], MAX_TIME_NS),
        duration_ns=-1 if duration_ms is None else _bounded_int(round(float(duration_ms) * 1e6), MAX_TIME_NS),
        timeout_ns=int(entry.get("timeout_ms", 0)) * 10**6,
        size_bytes=_size_bytes(entry),
        on_gloo=on_gloo,
        retired=retired,
        finished=finished,
        # Gloo also retires an operation that has timed out.
        location=_location(entry.get("frames") or ()) if on_gloo or not finished else None,
    )


def _location(frames: Any) -> Frame | None:
    """Return the innermost frame of the job's own code, or else the innermost outside torch."""
    # The line is only a detail, so frames in another form do not spoil the dump.
    with suppress(KeyError, TypeError, ValueError, AttributeError, OverflowError):
        outside = (each for each in frames if not _TORCH_OR_NATIVE.search(each["filename"]))
        if frame := min(outside, key=lambda each: bool(_INSTALLED.search(each["filename"])), default=None):
            file, function = (encodable(frame[key])[-MAX_TEXT_LENGTH:] for key in ("filename", "name"))
            return Frame(file=file, line=_bounded_int(frame["line"], 2**31), function=function)
    return None


def _size_bytes(entry: Any) -> int:
    total = 0
    for shape, dtype in zip(entry.get("input_sizes", ()), entry.get("input_dtypes", ()), strict=False):
        total += math.prod(map(int, shape[:_MAX_DIMENSIONS])) * _ELEMENT_BYTES.get(dtype, 0)
    return _bounded_int(total, 2**63)


def _apply_batch_outcomes(entries: list[Entry], statuses: dict[int, Status]) -> list[Entry]:
    """Give batched operations their batch's outcome. Their own entries stay `scheduled` for ever."""

    def batch(entry: Entry) -> tuple[int, int, int]:
        return entry.pg_id, entry.seq, entry.p2p_seq

    closers = {batch(entry): entry for entry in entries if entry.closes_batch}
    last_ids = {batch(entry): entry.record_id for entry in entries if not entry.closes_batch}
    present = {entry.record_id for entry in entries}
    settled = []
    for entry in entries:
        key, outcome = batch(entry), entry
        if entry.closes_batch and key in last_ids:
            continue
        if key in closers:
            outcome = replace(entry, finished=closers[key].finished, duration_ns=closers[key].duration_ns)
        elif not (entry.on_gloo or entry.retired or last_ids[key] + 1 in present) and entry.pg_id in statuses:
            # A dump of pending entries leaves out the entry that closed a finished batch.
            completed = statuses[entry.pg_id].completed
            if entry.p2p_seq <= completed if entry.is_p2p else not entry.p2p_seq and entry.seq <= completed:
                outcome = replace(entry, finished=True)
        # A batch of collectives has one number, so it is one operation.
        if entry.is_p2p or entry.record_id == last_ids.get(key, entry.record_id):
            settled.append(outcome)
    return settled
