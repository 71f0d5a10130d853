"""Finds the stack of any thread at any moment of a trace.

Stacks come from recorded Python calls (`with_stack=True`), from the text that traces of 2021 and 2022 keep on
each operator, or from a capture's samples. Without any of these, the nesting of operators is used.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, reduce
from itertools import count
from typing import NamedTuple

import numpy as np

from profile_analysis.model.calls import MAX_DEPTH, Calls, group_rows, pick
from profile_analysis.model.frames import Stack, StackFrame, parse_frame
from profile_analysis.model.stack_spans import StackSpans
from profile_analysis.model.thread_time import heaviest
from profile_analysis.model.trace import Trace
from profile_analysis.support.intervals import Intervals
from rankwatch._internal.model.columns import Array

ROOT = 0
_VARYING = re.compile(r" at 0x[0-9a-f]+(?=>)|(?<=^ProfilerStep)#\d+$")
_BLOCKING_BUILT_IN = (
    r"^<built-in (function (sleep|select|waitpid)|method (acquire|poll|_accept|recv\w*) of "
    r"|method get of _queue)"
)


class CallTree:
    """A tree with one node for each distinct stack. A node's number is higher than its parent's."""

    def __init__(self) -> None:
        self.parent = [-1]
        self.frame = [StackFrame("", 0, "all")]
        self._children: dict[tuple[int, StackFrame], int] = {}

    def child(self, parent: int, frame: StackFrame) -> int:
        node = self._children.setdefault((parent, frame), len(self.parent))
        if node == len(self.parent):
            self.parent.append(parent)
            self.frame.append(frame)
        return node

    def node(self, frames: Iterable[StackFrame]) -> int:
        """Return the node of a stack whose frames are given outermost first."""
        return reduce(self.child, frames, ROOT)

    def stack(self, node: int) -> Stack:
        """Return the node's frames that have a file, or all of them if none has."""
        frames = []
        while node > ROOT:
            frames.append(self.frame[node])
            node = self.parent[node]
        return tuple([frame for frame in frames if frame.file] or frames)


class ThreadStacks(NamedTuple):
    """The best source of one thread's stacks: its `rows` in `calls`, and the tree node of each row."""

    name: str
    calls: Calls
    thread: int
    rows: Array
    nodes: Array


class TraceStacks:
    def __init__(self, trace: Trace, samples: Sequence[StackSpans] = ()) -> None:
        self.trace = trace
        self.tree = CallTree()
        self._frame = cache(lambda name: parse_frame(_VARYING.sub("", trace.names[name])))
        self._sampled = cache(self._from_spans)
        # Keyed by track number. Threads that are not in the trace, such as workers, get new numbers.
        self.spans = {} if len(trace.python) else _by_track(trace, samples)

    @cached_property
    def traces_python(self) -> bool:
        """Whether Python calls were traced, which slows them down."""
        in_trace = len(self.trace.python) > 0 or any(self.trace.call_stacks)
        return in_trace or any(spans.is_exact.any() for spans in self.spans.values())

    @property
    def has_python(self) -> bool:
        return self.traces_python or bool(self.spans)

    def nodes_at(self, thread: Array | int, times: Array, *, exact: bool = False) -> Array:
        """Return the node of `tree` for each time. It is `ROOT` where nothing was running.

        A sample can be some milliseconds old. For shorter events, pass `exact` to ignore samples.
        """
        threads = np.broadcast_to(thread, times.shape)
        nodes = pick(self._python_nodes, self.trace.python.at(threads, times), ROOT)
        for track in self.spans.keys() & set(np.unique(threads).tolist()):
            sampled, chosen = self._sampled(track), threads == track
            known = np.where(self.spans[track].is_exact | (not exact), sampled.nodes, ROOT)
            nodes[chosen] = pick(known, sampled.calls.at(track, times[chosen]), ROOT)
        if (missing := nodes == ROOT).any():
            calls = self.trace.host.at(threads[missing], times[missing])
            nodes[missing] = pick(self._host_nodes, calls, ROOT)
        return nodes

    def stacks_at(self, thread: Array, times: Array, *, exact: bool) -> tuple[Array, list[Stack]]:
        """Return an index for each time, and the list of stacks. The first stack is the empty one."""
        nodes, inverse = np.unique(self.nodes_at(thread, times, exact=exact), return_inverse=True)
        numbers: dict[Stack, int] = {(): 0}
        found = [numbers.setdefault(self.tree.stack(node), len(numbers)) for node in nodes.tolist()]
        return np.array(found, np.int64)[inverse], list(numbers)

    def stack_during(self, thread: int, times: Intervals) -> Stack:
        """Return the stack that best represents these times.

        With samples, use the line that has the most time, because a single sample may just miss the interval.
        Otherwise use the stack in the middle of the longest interval.
        """
        if by_stack := self.time_by_stack([thread], times):
            return heaviest(by_stack)[0]
        return self.tree.stack(int(self.nodes_at(thread, times.longest_middle())[0]))

    def time_by_stack(self, threads: Iterable[int], times: Intervals) -> dict[Stack, float]:
        """Return how much of these times the sampled threads spent in each stack."""
        totals: defaultdict[Stack, float] = defaultdict(float)
        for spans in (self.spans[thread] for thread in threads if thread in self.spans):
            inside = np.bincount(spans.stack, times.within(*self.edges(spans)))
            for number in np.flatnonzero(inside > 0).tolist():
                totals[spans.stacks[number]] += float(inside[number])
        return totals

    def waiting(self, thread: int) -> Intervals:
        """Return when a thread is known to have waited in Python: for a queue, a lock, I/O or a timer."""
        if spans := self.spans.get(thread):
            return Intervals.of(*self.edges(spans.rows(spans.is_waiting)))
        python = self.trace.python
        return python.cover((python.thread == thread) & self.trace.named(_BLOCKING_BUILT_IN)[python.name])

    def edges(self, spans: StackSpans) -> tuple[Array, Array]:
        return self.trace.local_time(spans.start_ns), self.trace.local_time(spans.end_ns)

    def of_thread(self, thread: int) -> ThreadStacks:
        if thread in self.spans:
            return self._sampled(thread)
        trace = self.trace
        in_python = thread in trace.python.thread
        calls, nodes = (trace.python, self._python_nodes) if in_python else (trace.host, self._host_nodes)
        rows = np.flatnonzero(calls.thread == thread)
        name = "main thread" if thread == trace.main_thread else f"thread {trace.tracks[thread]}"
        return ThreadStacks(name, calls, thread, rows, nodes[rows])

    def _from_spans(self, thread: int) -> ThreadStacks:
        spans = self.spans[thread]
        used, inverse = np.unique(spans.stack, return_inverse=True)
        nodes = [self.tree.node(reversed(spans.stacks[number])) for number in used.tolist()]
        flat = np.full(len(inverse), thread), np.full(len(inverse), -1), np.zeros(len(inverse), np.int16)
        name = "main thread" if thread == self.trace.main_thread else f"thread {spans.name}"
        name = f"worker {spans.pid}" if spans.is_worker else name
        calls = Calls(*self.edges(spans), spans.stack, *flat)
        return ThreadStacks(name, calls, thread, np.arange(len(inverse)), np.array(nodes, np.int64)[inverse])

    @cached_property
    def _python_nodes(self) -> Array:
        return self._nodes(self.trace.python, np.zeros(len(self.trace.python), np.int64))

    @cached_property
    def _host_nodes(self) -> Array:
        recorded = (reversed(text.split(";")[:MAX_DEPTH]) for text in self.trace.call_stacks)
        bases = [self.tree.node(parse_frame(line) for line in lines if line) for lines in recorded]
        return self._nodes(self.trace.host, np.array(bases, np.int64)[self.trace.host_call_stack])

    def _nodes(self, calls: Calls, base: Array) -> Array:
        """Return each call's node. Its parent is the caller's node, or its recorded stack if that differs."""
        nodes = np.zeros(len(calls), np.int64)
        width = len(self.trace.names)
        for rows in group_rows(np.arange(len(calls)), calls.depth):
            parent = calls.parent[rows]
            own_stack = (base[rows] != ROOT) & (base[rows] != pick(base, parent, ROOT))
            above = np.where(own_stack, base[rows], pick(nodes, parent, ROOT))
            keys, inverse = np.unique(above * width + calls.name[rows], return_inverse=True)
            found = [self.tree.child(key // width, self._frame(key % width)) for key in keys.tolist()]
            nodes[rows] = np.array(found, np.int64)[inverse]
        return nodes


def _by_track(trace: Trace, samples: Sequence[StackSpans]) -> dict[int, StackSpans]:
    """Return the spans within the trace, with traced calls in place of samples where there are both."""
    start_ns, end_ns = trace.unix_ns(np.append(trace.extent.start, trace.extent.end)).tolist()
    tracks = {trace.tracks[track]: track for track in np.unique(trace.host.thread).tolist()}
    extra_tracks: defaultdict[tuple[int, int, str], int] = defaultdict(count(len(trace.tracks)).__next__)
    found: dict[int, StackSpans] = {}
    for whole in sorted(samples, key=lambda spans: bool(spans.is_exact[0])):
        spans = whole.within(start_ns, end_ns)
        if not len(spans.stack) or (spans.is_worker and not spans.is_main):
            continue
        track = trace.main_thread if spans.is_main and not spans.tid else tracks.get(str(spans.tid), -1)
        if spans.is_worker or track < 0:
            track = extra_tracks[spans.pid, spans.tid, "" if spans.tid else spans.name]
        found[track] = found[track].with_calls(spans) if track in found and spans.is_exact[0] else spans
    return found
