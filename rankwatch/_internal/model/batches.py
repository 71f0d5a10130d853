"""Validates batches, and gives them their Kafka keys and envelopes."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from rankwatch._internal.model import limits
from rankwatch._internal.model.columns import Array, Columns, unpack_all
from rankwatch._internal.model.limits import LimitError, check_limit
from rankwatch._internal.versions import check_version, parse_message
from rankwatch.errors import FormatError
from rankwatch.v1.anomaly_pb2 import Frame
from rankwatch.v1.events_pb2 import Batch, Envelope, Job, Layout

FORMAT_VERSION = 1

# Kafka's default limit is 1 MB a message.
MAX_ENVELOPE_BYTES = 900_000
MAX_BATCH_BYTES = MAX_ENVELOPE_BYTES - 100
# Twice the largest jobs run so far. It also bounds the engine's arrays.
MAX_RANKS = 1 << 18
# A DNS name fits.
MAX_NAME_LENGTH = 256
# Unix time in the year 2116. The sum of any two times still fits 64 bits.
MAX_TIME_NS = 1 << 62
# The engine packs a sequence number and a group into one 64-bit key.
MAX_SEQ = 1 << 40

# The longest time between a node's own batches. Devices' figures are stored every ten seconds, and a batch
# each second would cost a processor a third of a core for every 2,048 nodes.
NODE_BATCH_PERIOD_S = 5

_JOB_PREFIX = "job/"
# Protobuf's wire type for a message inside another.
_LENGTH_DELIMITED = 2

# For each table: its index column, and which element of `_Sizes` bounds that column.
_INDEXES: dict[Any, tuple[str, int]] = {
    "operations": ("membership", 1),
    "marks": ("process", 0),
    "progress": ("membership", 1),
    "process_samples": ("subject", 0),
    "device_samples": ("subject", 2),
}

# How many processes, memberships and devices a batch has.
_Sizes: TypeAlias = tuple[int, int, int]
# A cache of validated nodes, jobs and layouts, by hash. It holds every stream of the largest fleet in 20 MB.
_validated: dict[int, _Sizes] = {}
_MAX_VALIDATED = 1 << 17


def key_of(batch: Batch) -> str:
    """Return the Kafka key, which is also the engine's key for the batch's job or node."""
    return job_key(batch.job.id) if batch.HasField("job") else node_key(batch.node)


def job_key(job_id: str) -> str:
    return _JOB_PREFIX + job_id


def node_key(node: str) -> str:
    return f"node/{node}"


def is_job_key(key: str) -> bool:
    return key.startswith(_JOB_PREFIX)


def decode_batch(data: bytes) -> Batch:
    """Parse and validate a batch. `FormatError` says what is wrong with it."""
    check_limit("bytes", "the batch", len(data), MAX_BATCH_BYTES)
    [batch] = _parse([data])
    validate(batch)
    return batch


def decode_batches(uploads: Sequence[bytes]) -> Iterator[Batch | FormatError]:
    """Yield what `decode_batch` would return or raise for each. Valid ones are checked together."""
    sizes = list(map(len, uploads))
    # A parsed batch can take fifty times its size, so larger uploads are parsed one by one.
    if len(sizes) > 1 and sum(sizes) <= 2 * MAX_BATCH_BYTES and max(sizes) <= MAX_BATCH_BYTES:
        with contextlib.suppress(FormatError):
            if all_valid(batches := _parse(uploads)):
                return iter(batches)
    return map(_batch_or_error, uploads)


def _batch_or_error(data: bytes) -> Batch | FormatError:
    try:
        return decode_batch(data)
    except FormatError as error:
        # The traceback would keep the parsed batch in memory.
        return error.with_traceback(None)


def _parse(uploads: Sequence[bytes]) -> list[Batch]:
    # Parse inside an envelope, as a processor will. A batch that fails only there loses the whole envelope.
    try:
        return list(Envelope.FromString(b"".join(map(_as_envelope_field, uploads))).batches)
    except DecodeError as error:
        raise FormatError("the batch is not a protobuf Batch message") from error


def validate(batch: Batch) -> None:
    """Raise `FormatError` unless the engine can rely on the batch."""
    _check_columns([batch], [_check_tables(batch)])


def all_valid(batches: Sequence[Batch]) -> bool:
    """Tell whether every batch is valid. This takes half the time of calling `validate` on each."""
    try:
        _check_columns(batches, [_check_tables(batch) for batch in batches])
    except FormatError:
        return False
    return True


def _check_tables(batch: Batch) -> _Sizes:
    """Check everything except the columns."""
    check_version("batch", batch.format_version, FORMAT_VERSION)
    job, layout, end_ns = batch.job if batch.HasField("job") else None, batch.layout, batch.end_ns
    # A stream repeats these in every batch.
    digest = hash((batch.node, None if job is None else job.SerializeToString(), layout.SerializeToString()))
    if (sizes := _validated.get(digest)) is None:
        sizes = _check_identities(batch.node, job, layout)
        if len(_validated) >= _MAX_VALIDATED:
            _validated.clear()
        _validated[digest] = sizes
    if not -MAX_TIME_NS < batch.start_ns <= end_ns < MAX_TIME_NS:
        raise FormatError("the batch ends before it starts, or its times are out of range")
    if not 0 <= end_ns + batch.clock.utc_offset_ns < MAX_TIME_NS:
        raise FormatError("the batch's clock puts it before 1970 or after 2116")
    _check_reports(batch, is_own=job is None)
    return sizes


def _check_identities(node: str, job: Job | None, layout: Layout) -> _Sizes:
    _check_name("node name", node)
    if job is not None:
        _check_job(job)
    processes, memberships, devices = len(layout.processes), len(layout.memberships), len(layout.devices)
    check_limit("processes", "the batch", processes, limits.MAX_PROCESSES)
    check_limit("memberships", "the batch", memberships, limits.MAX_MEMBERSHIPS)
    check_limit("devices", "the batch", devices, limits.MAX_DEVICES)
    _check_layout(layout)
    return processes, memberships, devices


def _check_name(what: str, name: str) -> None:
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        problem = f"the {what} must have 1 to {MAX_NAME_LENGTH} characters, and has {len(name)}"
        raise LimitError("name_length", problem) if name else FormatError(problem)


def _check_lengths(what: str, *names: str) -> None:
    check_limit("name_length", what, max(map(len, names), default=0), MAX_NAME_LENGTH, "characters")


def _check_texts(what: str, *texts: str, location: Frame = Frame()) -> None:  # noqa: B008
    longest = max(map(len, (*texts, location.file, location.function)))
    check_limit("text_length", what, longest, limits.MAX_TEXT_LENGTH, "characters")


def _check_labels(holder: str, labels: Mapping[str, str]) -> None:
    check_limit("labels", holder, len(labels), limits.MAX_LABELS)
    for key, value in labels.items():
        check_limit("label_length", "a label's key", len(key), limits.MAX_LABEL_KEY_LENGTH, "characters")
        check_limit("label_length", f"label {key!r}", len(value), limits.MAX_LABEL_VALUE_LENGTH, "characters")


def _check_job(job: Job) -> None:
    _check_name("job id", job.id)
    _check_name("job name", job.name)
    check_limit("ranks", "the job", job.world_size, MAX_RANKS)
    _check_labels("the job", job.labels)


def _check_layout(layout: Layout) -> None:
    processes = len(layout.processes)
    for process in layout.processes:
        check_limit("ranks", "the job", process.rank + 1, MAX_RANKS)
        _check_labels(f"rank {process.rank}", process.labels)
        if process.HasField("exception"):
            raised = process.exception
            _check_texts("an exception", raised.type, raised.message, location=raised.location)
    for membership in layout.memberships:
        if membership.process >= processes:
            raise FormatError(f"a membership names process {membership.process} of {processes}")
        rank, size = membership.group_rank, membership.group_size
        if rank >= (size or MAX_RANKS) or size > MAX_RANKS:
            raise FormatError(f"a membership has rank {rank} in a group of {size}")
        _check_lengths("a membership's name", membership.source, membership.group, membership.counter)
    for device in layout.devices:
        check_limit("processes", "a device", len(device.jobs), limits.MAX_PROCESSES, "jobs")
        _check_lengths("a device's name", device.id, device.kind, device.model, *device.jobs)


def _check_reports(batch: Batch, *, is_own: bool) -> None:
    check_limit("collectors", "the batch", len(batch.collectors), limits.MAX_COLLECTORS)
    if is_own:
        # The collector names in a node's own batch become metric labels.
        _check_lengths("a collector's name", *[collector.name for collector in batch.collectors])
    if unwatched := batch.unwatched:
        check_limit("processes", "the batch", len(unwatched), limits.MAX_UNWATCHED, "unwatched processes")
        for process in unwatched:
            _check_texts("an unwatched process", process.name, process.user, process.reason)
    if calls := batch.waiting_calls:
        memberships = len(batch.layout.memberships)
        check_limit("memberships", "the batch", len(calls), memberships, "waiting calls")
        for call in calls:
            if call.membership >= memberships or not -1 <= call.seq < MAX_SEQ:
                raise FormatError(f"a waiting call has number {call.seq} in membership {call.membership}")
            _check_texts("a waiting call", location=call.location)
    if events := batch.device_events:
        check_limit("device_events", "the batch", len(events), limits.MAX_DEVICE_EVENTS, "device events")
        for event in events:
            _check_lengths("a device event's name", event.device_id, event.kind)


def _check_columns(batches: Sequence[Batch], sizes: list[_Sizes]) -> None:
    for table, (column, points_into) in _INDEXES.items():
        held = [batch.HasField(table) for batch in batches]
        if not any(held):
            continue
        messages = list(map(attrgetter(table), compress(batches, held)))
        columns, rows = unpack_all(type(messages[0]), messages)
        indexes, counts = columns[column], [each[points_into] for each in compress(sizes, held)]
        # Most batches have layouts of the same size, and then one comparison covers them all.
        if len(indexes) and indexes.item(indexes.argmax()) >= min(counts):
            ends = np.repeat(counts, rows)
            if len(exceeded := ends[indexes >= ends]):
                raise FormatError(f"column {table}.{column} holds a value outside 0 to {exceeded[0] - 1}")
        if table == "operations":
            _check_operations(columns)
        elif table == "marks":
            _check_range("marks.time_ns", columns["time_ns"], -MAX_TIME_NS, MAX_TIME_NS)


def _check_operations(columns: Columns) -> None:
    _check_range("operations.seq", columns["seq"], -1, MAX_SEQ)
    _check_range("operations.peer", columns["peer"], -1, MAX_RANKS)
    _check_range("operations.start_ns", columns["start_ns"], -MAX_TIME_NS, MAX_TIME_NS)
    _check_range("operations.end_ns", columns["end_ns"], -MAX_TIME_NS, MAX_TIME_NS)
    if np.count_nonzero(columns["end_ns"] < columns["start_ns"]):
        raise FormatError("an operation ends before it starts")


def _check_range(name: str, values: Array, low: int, high: int) -> None:
    # On short arrays, `argmax` takes a fraction of the time of `max`.
    if len(values) and not (low <= values.item(values.argmin()) and values.item(values.argmax()) < high):
        raise FormatError(f"column {name} holds a value outside {low} to {high - 1}")


def encode_envelopes(batches: Iterable[Batch], received_utc_ns: int) -> Iterator[bytes]:
    """Pack batches of one partition, in order, into as few Kafka messages as hold them."""
    return join_envelopes((batch.SerializeToString() for batch in batches), received_utc_ns)


def _as_envelope_field(data: bytes) -> bytes:
    """Return a batch as a field of an `Envelope`. Protobuf reads such fields, end to end, as one message."""
    head, size = bytearray([Envelope.BATCHES_FIELD_NUMBER << 3 | _LENGTH_DELIMITED]), len(data)
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return b"".join((head, bytes([size]), data))


def join_envelopes(serialized: Iterable[bytes], received_utc_ns: int) -> Iterator[bytes]:
    """Like `encode_envelopes`, for batches that are already serialized."""
    head = Envelope(format_version=FORMAT_VERSION, received_utc_ns=received_utc_ns).SerializeToString()
    held: list[bytes] = []
    size = len(head)
    for field in map(_as_envelope_field, serialized):
        if held and size + len(field) > MAX_ENVELOPE_BYTES:
            yield b"".join((head, *held))
            held, size = [], len(head)
        held.append(field)
        size += len(field)
    if held:
        yield b"".join((head, *held))


def decode_envelope(data: bytes) -> Envelope:
    """Parse a Kafka message. Its batches are not validated here."""
    return parse_message(data, Envelope, FORMAT_VERSION)
