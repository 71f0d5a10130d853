"""A capture's Python stacks over time, and the pauses that the capture itself caused."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np

from profile_analysis.model.calls import MAX_DEPTH
from profile_analysis.model.frames import Stack, StackFrame
from profile_analysis.model.samples import SampledStack, Samples
from profile_analysis.model.stack_spans import StackSpans
from profile_analysis.model.waits import in_worker
from profile_analysis.readers.otlp import Pause
from profile_analysis.readers.source import ProfileSource, Unsigned, own_json_reader, parse_versioned
from rankwatch.errors import FormatError

FORMAT, PAUSES_FORMAT = "rankwatch.samples", "rankwatch.pauses"
FORMAT_VERSION = 1
# A capture writes the same samples as collapsed stacks too, for other tools.
FILE, COLLAPSED_COPY = "samples.json", "cpu.txt"

_Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Thread(msgspec.Struct):
    pid: _Index
    role: Literal["rank", "worker"]
    label: str
    period_ns: Unsigned
    start_ns: list[Unsigned]
    end_ns: list[Unsigned]
    stack: list[_Index]
    name: str = ""
    tid: int = 0
    is_main: bool = False
    running_ratio: list[Annotated[float, msgspec.Meta(ge=0)] | None] | None = None
    cpu_ns: Unsigned | None = None
    run_queue_ns: Unsigned | None = None


class _Document(msgspec.Struct):
    frames: list[tuple[str, int, str]]
    stacks: list[list[_Index]]
    threads: list[_Thread]


class _Pause(msgspec.Struct):
    start_ns: Unsigned
    end_ns: Unsigned


class _Pauses(msgspec.Struct):
    pauses: Annotated[list[_Pause], msgspec.Meta(max_length=10_000)]


def _read_pauses(document: object, source: ProfileSource) -> list[Pause]:
    pauses = parse_versioned(document, _Pauses, FORMAT_VERSION, source.path, "pauses").pauses
    return [Pause(source.path, pause.start_ns, pause.end_ns) for pause in pauses]


def _read_samples(document: object, source: ProfileSource) -> list[object]:
    """Return each thread's `StackSpans`, and `Samples` with the totals of the sampled threads."""
    path = source.path
    parsed = parse_versioned(document, _Document, FORMAT_VERSION, path, "samples")
    frames = list(map(StackFrame._make, parsed.frames))
    try:
        stacks = [tuple(frames[number] for number in stack[:MAX_DEPTH]) for stack in parsed.stacks]
        by_role = {"rank": stacks, "worker": [in_worker(stack) or stack for stack in stacks]}
        threads = [(each, _spans(each, by_role[each.role], path)) for each in parsed.threads if each.stack]
    except (LookupError, ValueError) as error:
        raise FormatError(f"{path} has malformed samples ({error}): record it again") from error
    by_process: defaultdict[int | None, list[tuple[_Thread, StackSpans]]] = defaultdict(list)
    for thread, spans in threads:
        if thread.period_ns and len(spans.stack):
            by_process[thread.pid if spans.is_worker else None].append((thread, spans))
    workers = tuple(_summed(its, pid) for pid, its in by_process.items() if pid is not None)
    samples = [_summed(by_process[None], None, workers)] if None in by_process else []
    return [*(spans for _, spans in threads if len(spans.stack)), *samples]


PAUSES_READER = own_json_reader("a capture's pauses", PAUSES_FORMAT, _read_pauses)
SAMPLES_READER = own_json_reader("a capture's samples", FORMAT, _read_samples)


def _spans(thread: _Thread, stacks: list[Stack], path: Path) -> StackSpans:
    start, end, stack = (np.array(each, np.int64) for each in (thread.start_ns, thread.end_ns, thread.stack))
    running = np.array(thread.running_ratio or [None] * len(stack), float).clip(max=1)
    if not len(start) == len(end) == len(stack) == len(running) or (np.diff(start) < 0).any():
        raise ValueError("a thread's columns differ in length, or are out of order")
    end[:-1] = np.minimum(end[:-1], start[1:])
    spans = StackSpans(
        path=path,
        pid=thread.pid,
        tid=thread.tid,
        name=thread.name or thread.label,
        is_main=thread.is_main,
        is_worker=thread.role == "worker",
        stacks=stacks,
        start_ns=start,
        end_ns=end,
        stack=stack,
        running_ratio=running,
        is_exact=np.full(len(stack), not thread.period_ns),
    )
    return spans.rows((end > start) & np.array([bool(stacks[number]) for number in thread.stack]))


def _summed(
    threads: list[tuple[_Thread, StackSpans]], pid: int | None, workers: tuple[Samples, ...] = ()
) -> Samples:
    seconds: defaultdict[SampledStack, float] = defaultdict(float)
    running: defaultdict[SampledStack, float] = defaultdict(float)
    threads = sorted(threads, key=lambda pair: not pair[0].is_main)
    for thread, spans in threads:
        lengths_s = (spans.end_ns - spans.start_ns) / 1e9
        known = np.isfinite(spans.running_ratio)
        used, inverse = np.unique(spans.stack, return_inverse=True)
        sums = (
            np.bincount(inverse, weights).tolist()
            for weights in (lengths_s, lengths_s * known, lengths_s * np.nan_to_num(spans.running_ratio))
        )
        for number, total_s, known_s, running_s in zip(used.tolist(), *sums, strict=True):
            sampled = SampledStack("", thread.label, tuple(map(str, reversed(spans.stacks[number]))))
            seconds[sampled] += total_s
            if known_s:
                running[sampled] += total_s * running_s / known_s
    first, spans = threads[0]
    return Samples(
        spans.path,
        dict(seconds),
        running_seconds=dict(running),
        period_s=first.period_ns / 1e9,
        contention={
            thread.label: 1 + thread.run_queue_ns / thread.cpu_ns
            for thread, _ in threads
            if thread.cpu_ns and thread.run_queue_ns is not None
        },
        workers=workers,
        worker_pid=pid,
    )
