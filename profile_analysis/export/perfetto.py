"""All ranks in one Chrome trace on the common clock, for Perfetto.

The files are read a second time, so that every event keeps all its arguments and its flow arrows.
"""

import gzip
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path

import msgspec
import numpy as np

from profile_analysis.analysis import Analysis
from profile_analysis.cross_rank.alignment import Cohort
from profile_analysis.export.outputs import replacing
from profile_analysis.model.frames import brief
from profile_analysis.per_rank.rank import RankProfile
from profile_analysis.per_rank.request_lanes import request_lanes
from profile_analysis.readers.event_stream import EventStream
from profile_analysis.readers.kineto import MERGED_KEY
from profile_analysis.readers.otlp import Requests
from rankwatch.errors import RankwatchError

FORMAT_VERSION = 1
_FLOWS = ("s", "t", "f")
_LANES = {"python_function": "Python", "gpu_user_annotation": "annotations", "cuda_sync": "waits"}
# As many requests as a large server has in flight, and as many spans as a capture keeps.
_MAX_REQUEST_LANES, _MAX_REQUEST_SPANS = 256, 100_000


class _Event(msgspec.Struct, gc=False, omit_defaults=True):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = ""
    tid: int | str = ""
    ts: float = math.nan
    dur: float | None = None
    id: int | str | None = None
    bp: str = ""
    s: str = ""
    args: msgspec.Raw = msgspec.Raw(b"{}")


def write_merged(analysis: Analysis, path: Path) -> None:
    """Write the trace, gzipped if the name ends in `.gz`. Its times count from the earliest event."""
    if not analysis.profiles:
        raise RankwatchError("--perfetto merges profiler traces, and there is none among the inputs")
    origin_ns = min(cohort.origin_ns for cohort in analysis.cohorts)
    # Perfetto wants whole numbers for processes and threads, and takes a thread's id to be unique.
    numbers = count(1)
    with (
        replacing(path) as file,
        gzip.GzipFile("", "wb", 1, file) if path.suffix == ".gz" else nullcontext(file) as out,
    ):
        opening = f'{{"{MERGED_KEY}":{FORMAT_VERSION},"baseTimeNanoseconds":{origin_ns},"traceEvents":[\n'
        out.write(opening.encode())
        separator = b""
        for cohort in analysis.cohorts:
            for profile in cohort.profiles:
                converter = _TraceConverter(cohort, profile, origin_ns, numbers)
                for events in filter(None, converter.pieces(analysis.requests)):
                    out.write(separator + msgspec.json.encode(events)[1:-1].decode(errors="replace").encode())
                    separator = b",\n"
        out.write(b"\n]}\n")


class _TraceConverter:
    """Moves one trace's events to the common clock, and to processes and threads of their own."""

    def __init__(self, cohort: Cohort, profile: RankProfile, origin_ns: int, numbers: Iterator[int]) -> None:
        self._profile = profile
        self._common_us = partial(cohort.common_us, profile, origin_ns)
        self._processes: defaultdict[str, int] = defaultdict(numbers.__next__)
        self._threads: defaultdict[tuple[int, int | str], int] = defaultdict(numbers.__next__)
        self._flow_prefix = next(numbers) << 36
        self._flows: dict[tuple[str, int | str | None], int] = {}

    def pieces(self, requests: Requests) -> Iterator[list[_Event]]:
        trace = self._profile.trace
        first, last = trace.extent.start[0] - 1, trace.extent.end[0] + 1
        on_gpu: set[str] = set()
        thread_names: dict[tuple[str, int | str], msgspec.Raw] = {}
        for events in EventStream(trace.path, _Event):
            timed = []
            for event in events:
                if event.ph == "M":
                    if event.name == "thread_name":
                        thread_names[str(event.pid), str(event.tid)] = event.args
                # The profiler's own span and marks, and events with broken times, would stretch the view.
                elif event.cat != "Trace" and event.s != "g" and first <= event.ts - trace.origin_ts <= last:
                    timed.append(event)
                    if event.cat.lower().startswith(("kernel", "gpu_", "mem")):
                        on_gpu.add(str(event.pid))
            yield self._converted(timed)
        yield self._counters()
        yield from map(self._python, self._profile.stacks.spans)
        yield self._requests(requests)
        for key, pid in self._processes.items():
            kind = "" if key in ("samples", "requests", "Python") else "GPU " if key in on_gpu else "host "
            name = f"{self._profile.label} {kind}{key}"
            yield [
                _Event("M", "", "process_name", pid, 0, 0, args=_args({"name": name})),
                _Event("M", "", "process_sort_index", pid, 0, 0, args=_args({"sort_index": pid})),
            ]
        keys = {pid: key for key, pid in self._processes.items()}
        names = []
        for (pid, old_tid), tid in self._threads.items():
            args = thread_names.get((keys[pid], str(old_tid))) or _args({"name": str(old_tid)})
            names.append(_Event("M", "", "thread_name", pid, tid, 0, args=args))
        yield names

    def _converted(self, events: list[_Event]) -> list[_Event]:
        start = np.array([event.ts for event in events], float) - self._profile.trace.origin_ts
        lengths = np.nan_to_num(np.array([event.dur or 0 for event in events], float)).clip(0, 1e12)
        # Both ends are moved, so that a drifting clock cannot push a call out of its caller.
        starts, ends = self._common_us(start).tolist(), self._common_us(start + lengths).tolist()
        for event, start_us, end_us in zip(events, starts, ends, strict=True):
            event.ts = start_us
            if event.dur is not None:
                event.dur = round(end_us - start_us, 3)
            event.pid = pid = self._processes[str(event.pid)]
            # These events overlap other slices, and Perfetto drops what does not nest, so they get a lane.
            lane = f"{event.tid} {_LANES[event.cat]}" if event.cat in _LANES else event.tid
            event.tid = self._threads[pid, lane]
            if event.ph in _FLOWS:
                event.id = self._flow_prefix + self._flows.setdefault((event.cat, event.id), len(self._flows))
        return events

    def _requests(self, requests: Requests) -> list[_Event]:
        trace, events = self._profile.trace, []
        lanes, _ = request_lanes(requests.traces, trace, _MAX_REQUEST_LANES, _MAX_REQUEST_SPANS)
        for number, spans in enumerate(lanes, 1):
            for span in sorted(spans, key=lambda span: span.row):
                node, thread = span.node, f"requests {number}.{span.row}"
                known = {"service": node.service, "trace_id": span.trace_id.hex(), "error": node.error}
                times = span.start_us + trace.origin_ts, span.end_us - span.start_us
                args = _args({**node.span.attributes, **known})
                events.append(_Event("X", "request", node.name, "requests", thread, *times, args=args))
        return self._converted(events)

    def _python(self, thread: int) -> list[_Event]:
        """Return a thread's sampled stacks as calls, each for as long as it stays on the stack."""
        stacks, origin_ts = self._profile.stacks, self._profile.trace.origin_ts
        spans, name = stacks.spans[thread], stacks.of_thread(thread).name
        events: list[_Event] = []
        running: list[_Event] = []
        last_end = None
        for start, end, number in zip(*stacks.edges(spans), spans.stack, strict=True):
            frames = [brief(frame) for frame in reversed(spans.stacks[number])]
            same = [call.name == f and start == last_end for call, f in zip(running, frames, strict=False)]
            del running[[*same, False].index(False) :]
            begun = [_Event("X", "sample", f, "Python", name, float(start)) for f in frames[len(running) :]]
            running += begun
            events += begun
            for call in running:
                call.dur = float(end) - call.ts
            last_end = end
        for event in events:
            event.ts += origin_ts
        return self._converted(events)

    def _counters(self) -> list[_Event]:
        trace, events = self._profile.trace, []
        for series in self._profile.series[len(trace.series) :]:
            times, values = self._profile.during_trace(series)
            name = f"{series.label} {series.name}".strip()
            events += [
                _Event("C", "", name, self._processes["samples"], 0, time, args=_args({"value": value}))
                for time, value in zip(self._common_us(times).tolist(), values.tolist(), strict=True)
            ]
        return events


def _args(values: dict[str, object]) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(values))
