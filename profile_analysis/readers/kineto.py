"""PyTorch profiler traces, from the autograd profiler of 2019 to today's Kineto, NVIDIA or AMD."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from profile_analysis.model.calls import Calls
from profile_analysis.model.trace import (
    CollectiveInfo,
    GpuEvents,
    Host,
    MemoryEvents,
    OperatorInputs,
    Trace,
    Work,
    element_bytes,
)
from profile_analysis.readers.event_stream import EventStream
from profile_analysis.readers.source import ProfileSource
from profile_analysis.readers.trace_metadata import read_metadata, recorded_series
from rankwatch._internal.formats.readers import ForeignFileError, Match, Reader
from rankwatch._internal.formatting import counted
from rankwatch._internal.io.text import open_text
from rankwatch._internal.model.columns import Array, Columns
from rankwatch.errors import FormatError

# The first key of a trace that `--perfetto` wrote. Such a trace is refused: it would count every rank twice.
MERGED_KEY = "rankwatchMergedVersion"

_MARKER = re.compile(
    r'\A\s*(\{.*"(traceEvents|schemaVersion|deviceProperties|distributedInfo)"|\[.*"ph")', re.DOTALL
)
_NO_LIST = msgspec.Raw(b"[]")
# A trace lasts minutes. An event further than a day from the others has a broken timestamp, mostly 0.
_MAX_DISTANCE_US = 86_400e6
# Unix nanoseconds must fit 64 bits.
_MAX_TIME_US = 4e15


class _Args(msgspec.Struct, gc=False):
    correlation: int = -1
    device: int | str = 0
    size_bytes: float = msgspec.field(default=0, name="bytes")
    occupancy_pct: float = msgspec.field(default=math.nan, name="est. achieved occupancy %")
    shapes: msgspec.Raw = msgspec.field(default=_NO_LIST, name="Input Dims")
    types: msgspec.Raw = msgspec.field(default=_NO_LIST, name="Input type")
    call_stack: str = msgspec.field(default="", name="Call stack")
    collective: str = msgspec.field(default="", name="Collective name")
    group: str | int = msgspec.field(default="", name="Process Group Name")
    elements: int = msgspec.field(default=0, name="In msg nelems")
    dtype: str = ""
    change_bytes: float = msgspec.field(default=0, name="Bytes")
    address: float = msgspec.field(default=math.nan, name="Addr")
    device_type: int = msgspec.field(default=0, name="Device Type")
    device_id: int = msgspec.field(default=-1, name="Device Id")
    allocated_bytes: float = msgspec.field(default=math.nan, name="Total Allocated")
    reserved_bytes: float = msgspec.field(default=math.nan, name="Total Reserved")
    # Only counter events have these.
    value: Any = None
    loss: Any = None
    grad_norm: Any = None


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = math.nan
    dur: float = 0.0
    args: _Args = msgspec.field(default_factory=_Args)


# Maps a category to its table and its kind. Synchronisations and annotations on GPU tracks are left out.
_CATEGORIES: dict[str, tuple[str, int]] = {
    category: (table, kind)
    for table, kind, categories in (
        ("host", Host.OPERATOR, ("cpu_op", "Operator", "operator", "CPU functions")),
        ("host", Host.ANNOTATION, ("user_annotation",)),
        ("host", Host.RUNTIME, ("cuda_runtime", "cuda_driver", "Runtime", "runtime")),
        ("python", 0, ("python_function",)),
        ("gpu", Work.COMPUTE, ("kernel", "Kernel", "CUDA functions")),
        ("gpu", Work.COPY, ("gpu_memcpy", "Memcpy", "memcpy")),
        ("gpu", Work.FILL, ("gpu_memset", "Memset", "memset")),
    )
    for category in categories
}
# Before 2022, annotations were filed under operators.
_ANNOTATION_NAME = ("ProfilerStep#", "enumerate(", "Optimizer.", "nccl:", "gloo:", "## ", "DistributedData")


class _Index(defaultdict[Any, int]):
    """Gives each key a number, in order of first use."""

    def __init__(self) -> None:
        super().__init__(count().__next__)

    def of(self, keys: Iterable[Hashable]) -> Array:
        return np.fromiter(map(self.__getitem__, keys), np.int32)


class _TableBuilder:
    """Gathers events as columns, a piece of the file at a time."""

    def __init__(self) -> None:
        self.names, self.tracks, self.inputs, self.call_stacks, self.notes = (_Index() for _ in range(5))
        self.counters: defaultdict[str, list[tuple[float, Any]]] = defaultdict(list)
        self._pieces: defaultdict[str, defaultdict[str, list[Array]]] = defaultdict(lambda: defaultdict(list))
        for table in ("host", "python", "gpu", "memory"):
            self._append(table, 0, [])

    def add(self, events: list[_Event]) -> None:
        by_category: defaultdict[Any, list[_Event]] = defaultdict(list)
        memory = []
        for event in events:
            if event.ph == "X":
                # The autograd profiler wrote no categories, and named its two processes instead.
                by_category[event.cat or event.pid].append(event)
            elif event.name == "[memory]":
                memory.append(event)
            elif event.ph == "C":
                for key in ("value", "loss", "grad_norm"):
                    if (value := getattr(event.args, key)) is not None:
                        self.counters[event.name if key == "value" else key].append((event.ts, value))
        self._append("memory", 0, memory)
        for category, members in by_category.items():
            if category in _CATEGORIES:
                self._append(*_CATEGORIES[category], members)

    def _append(self, table: str, kind: int, events: list[_Event]) -> None:
        columns = {
            "start": np.array([event.ts for event in events], float),
            "duration": np.array([event.dur for event in events], float),
            "name": self.names.of([event.name for event in events]),
            "track": self.tracks.of([(event.pid, event.tid) for event in events]),
            "kind": np.full(len(events), kind, np.int8),
        }
        args = [event.args for event in events]
        if table in ("host", "gpu"):
            columns["correlation"] = np.array([arg.correlation for arg in args], np.int64)
        if table == "host":
            columns["inputs"] = self.inputs.of([(bytes(arg.shapes), bytes(arg.types)) for arg in args])
            columns["call_stack"] = self.call_stacks.of([arg.call_stack for arg in args])
        elif table == "gpu":
            columns["device"] = np.array([a.device if type(a.device) is int else 0 for a in args], np.int32)
            columns["size_bytes"] = np.array([arg.size_bytes for arg in args], float)
            columns["occupancy_pct"] = np.array([arg.occupancy_pct for arg in args], np.float32)
            columns["note"] = np.array([self._note(arg) if arg.collective else -1 for arg in args], np.int32)
        elif table == "memory":
            columns["device"] = np.array([arg.device_id if arg.device_type else -1 for arg in args], np.int32)
            for column in ("change_bytes", "address", "allocated_bytes", "reserved_bytes"):
                columns[column] = np.array([getattr(arg, column) for arg in args], float)
        for column, values in columns.items():
            self._pieces[table][column].append(values)

    def _note(self, args: _Args) -> int:
        size_bytes = args.elements * element_bytes(args.dtype)
        return self.notes[CollectiveInfo(args.collective, str(args.group), size_bytes)]

    def finish(self) -> dict[str, Columns]:
        return {
            table: {column: np.concatenate(pieces.pop(column)) for column in list(pieces)}
            for table, pieces in self._pieces.items()
        }


def _read(source: ProfileSource) -> list[Trace]:
    path, warnings = source.path, source.warnings
    if f'"{MERGED_KEY}"' in source.head:
        raise ForeignFileError(
            f"{path} is a merged trace, made for Perfetto: analyse the traces that it was made from"
        )
    # The events are streamed as bytes, which the JSON parser takes only in UTF-8.
    if not (encoding := open_text(source.start).encoding).lower().startswith(("ascii", "utf-8")):
        raise FormatError(f"{path} is saved as {encoding.upper()}: save it as UTF-8")
    stream, builder = EventStream(path, _Event, source.progress), _TableBuilder()
    try:
        for events in stream:
            builder.add(events)
    except OverflowError as error:
        raise FormatError(f"{path} is not a profiler trace: an id in it is too large") from error
    tables = builder.finish()
    origin_us = _rebase(tables, path, warnings)
    metadata = read_metadata(stream.metadata, path)
    names: list[str] = list(builder.names)

    host, order = _calls(tables["host"])
    kind = tables["host"]["kind"][order]
    kind[np.array([name.startswith(_ANNOTATION_NAME) for name in names], bool)[host.name]] = Host.ANNOTATION
    correlation = np.where(kind == Host.RUNTIME, tables["host"]["correlation"][order], -1)
    gpu = _gpu_events(tables["gpu"], correlation, names)
    trace = Trace(
        path=path,
        origin_ns=metadata.base_time_ns + origin_us * 1000,
        origin_ts=origin_us,
        rank=metadata.rank,
        world_size=metadata.world_size,
        node=metadata.node,
        gpu_name=metadata.gpu_names.get(int(gpu.device[0]), "") if len(gpu) else "",
        batch_size=metadata.batch_size,
        groups=metadata.groups,
        names=names,
        tracks=[str(thread).removeprefix("stream ") for _, thread in builder.tracks],
        inputs=[_inputs(*raw) for raw in builder.inputs],
        call_stacks=list(builder.call_stacks),
        notes=list(builder.notes),
        host=host,
        host_kind=kind,
        host_inputs=tables["host"]["inputs"][order],
        host_call_stack=tables["host"]["call_stack"][order],
        python=_calls(tables["python"])[0],
        gpu=gpu,
        memory=_memory_events(tables["memory"]),
        series=recorded_series(stream.metadata, builder.counters, metadata.base_time_ns, path, warnings),
    )
    return [trace]


READER = Reader("a PyTorch profiler trace", lambda file: Match.FAMILY.when(_MARKER.search(file.head)), _read)


def _rebase(tables: dict[str, Columns], path: Path, warnings: list[str]) -> int:
    """Drop events with broken times, make all times relative to the first event, and return its time."""
    starts = np.concatenate([table["start"] for table in tables.values()])
    starts = starts[np.abs(starts) < _MAX_TIME_US]
    if not len(starts):
        raise FormatError(
            f"{path} holds no operators, kernels or memory events: it is not a PyTorch profiler trace, or "
            "nothing ran while it was recorded"
        )
    known = starts[starts != 0] if starts.any() else starts
    middle = np.partition(known, len(known) // 2)[len(known) // 2]
    origin_us = math.floor(starts[np.abs(starts - middle) < _MAX_DISTANCE_US].min())
    dropped = kept = 0
    for table in tables.values():
        valid = np.abs(table["start"] - middle) < _MAX_DISTANCE_US
        valid &= (table["duration"] >= 0) & (table["duration"] < _MAX_DISTANCE_US)
        kept += int(valid.sum())
        if not valid.all():
            dropped += int((~valid).sum())
            table.update({column: values[valid] for column, values in table.items()})
        table["start"] -= origin_us
        table["end"] = table["start"] + table.pop("duration")
    if not kept:
        raise FormatError(f"{path} has no event with a valid time: record it again")
    if dropped:
        warnings.append(f"{path}: left out {counted(dropped, 'event')} with a zero or impossible time.")
    return int(origin_us)


def _calls(table: Columns) -> tuple[Calls, Array]:
    return Calls.nest(table["start"], table["end"], table["name"], table["track"])


def _gpu_events(table: Columns, host_correlation: Array, names: list[str]) -> GpuEvents:
    order = np.argsort(table["start"], kind="stable")
    table = {column: values[order] for column, values in table.items()}
    communicates = np.array(["nccl" in name.lower() or "rccl" in name.lower() for name in names], bool)
    table["kind"][communicates[table["name"]] & (table["kind"] == Work.COMPUTE)] = Work.COMM
    launches = np.flatnonzero(host_correlation >= 0)
    launches = launches[np.argsort(host_correlation[launches], kind="stable")]
    launch = np.full(len(order), -1, np.int64)
    if len(launches):
        nearest = np.searchsorted(host_correlation[launches], table["correlation"]).clip(
            max=len(launches) - 1
        )
        launch = np.where(host_correlation[launches[nearest]] == table["correlation"], launches[nearest], -1)
    return GpuEvents(
        start=table["start"],
        end=table["end"],
        name=table["name"],
        work=table["kind"],
        stream=table["track"],
        device=table["device"],
        launch=launch,
        size_bytes=np.nan_to_num(table["size_bytes"], posinf=0, neginf=0),
        occupancy_ratio=np.where(np.isfinite(table["occupancy_pct"]), table["occupancy_pct"] / 100, np.nan),
        note=table["note"],
    )


def _memory_events(table: Columns) -> MemoryEvents:
    order = np.argsort(table["start"], kind="stable")
    order = order[np.abs(table["change_bytes"][order]) < 2**53]
    columns = ("start", "track", "device", "change_bytes", "address", "allocated_bytes", "reserved_bytes")
    return MemoryEvents(*(table[column][order] for column in columns))


_SHAPES = msgspec.json.Decoder(list[list[Any]])
_TYPES = msgspec.json.Decoder(list[str])


def _inputs(shapes: bytes, types: bytes) -> OperatorInputs:
    try:
        # A list of tensors has a list of shapes, and counts as no tensor.
        flat = [
            shape if all(type(n) is int and 0 <= n < 2**40 for n in shape) else []
            for shape in _SHAPES.decode(shapes)
        ]
        return OperatorInputs(tuple(tuple(shape[:16]) for shape in flat), tuple(_TYPES.decode(types)))
    except (msgspec.DecodeError, UnicodeDecodeError):
        return OperatorInputs((), ())
