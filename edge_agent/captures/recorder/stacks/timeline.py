"""Sampled stacks in the order of time, for each thread of a rank and of its workers."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from edge_agent.captures.recorder.stacks import collapsed
from edge_agent.captures.recorder.stacks.collapsed import StackFrame
from edge_agent.captures.recorder.stacks.py_spy import Output
from edge_agent.captures.recorder.stacks.threads import ThreadClock, ThreadClocks
from edge_agent.probe.capture_wire import SAMPLES_FORMAT
from edge_agent.support.clock import NS_PER_S
from rankwatch.errors import RankwatchError

# The most memory that one rank can make the agent use: about 10,000 different stacks of a deep model.
_MAX_BYTES = 48 << 20
_SPAN_BYTES, _FRAME_BYTES, _THREAD_BYTES = 24, 200, 1000


@dataclass
class Track:
    """One thread. `tid` is the id that its process knows it by, or 0."""

    pid: int
    label: str
    tid: int
    is_main: bool
    period_ns: int
    start_ns: "array[int]" = field(default_factory=lambda: array("q"))
    end_ns: "array[int]" = field(default_factory=lambda: array("q"))
    stack: "array[int]" = field(default_factory=lambda: array("q"))


class _Place(msgspec.Struct, frozen=True, gc=False):
    filename: str
    line: int | None = None


class _Edge(msgspec.Struct, gc=False):
    ph: str
    name: str
    tid: int
    ts: int
    args: _Place


class Timeline:
    """Ignores new samples once it `is_full`."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._tracks: dict[tuple[int, str], Track] = {}
        self._frames: dict[StackFrame, int] = {}
        self._files: list[str] = []
        # From frame numbers, outermost first, to the stack's number. A stack of the probe itself is -1.
        self._numbers: dict[tuple[int, ...], int] = {}
        self._stacks: dict[tuple[int, ...], int] = {}
        self._used_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._used_bytes > _MAX_BYTES

    def track(self, pid: int, label: str, tid: int, is_main: bool, period_ns: int) -> Track:
        """Return a thread's track. Its period is the longest that it was sampled at."""
        if (pid, label) not in self._tracks:
            self._used_bytes += _THREAD_BYTES + len(label)
        track = self._tracks.setdefault((pid, label), Track(pid, label, tid, is_main, period_ns))
        track.period_ns = max(track.period_ns, period_ns)
        return track

    def add(self, track: Track, start_ns: int, end_ns: int, frames: Sequence[StackFrame]) -> None:
        """Add a span. Its innermost frame is first."""
        if not self.is_full:
            self._add(track, start_ns, end_ns, tuple(map(self._frame_number, reversed(frames))))

    def add_chrome_trace(self, output: Output, track_of: Callable[[str, int], tuple[Track, int]]) -> None:
        """Add a run of py-spy. `track_of` maps a label and a `pthread_t` to a track and the thread's end.

        py-spy records only changes, so a thread that has ended would seem to stay in its last stack.
        """
        known: dict[tuple[str, int], tuple[Track, int]] = {}
        for label, pthread, start_us, end_us, frames in self._spans(output.contents):
            if (label, pthread) not in known:
                known[label, pthread] = track_of(label, pthread)
            track, ended_ns = known[label, pthread]
            start_ns, end_ns = output.origin_ns + start_us * 1000, output.origin_ns + end_us * 1000
            self._add(track, start_ns, min(end_ns, max(ended_ns, start_ns + track.period_ns)), frames)

    def seconds(self) -> collapsed.Seconds:
        """Return the time in each stack of the rank's own process."""
        frames, stacks = list(self._frames), list(self._stacks)
        totals: defaultdict[tuple[str, int], int] = defaultdict(int)
        for track in self._tracks.values():
            if track.pid == self._pid:
                for start_ns, end_ns, number in zip(track.start_ns, track.end_ns, track.stack, strict=True):
                    totals[track.label, number] += end_ns - start_ns
        return {
            collapsed.format_stack(label, [frames[each] for each in stacks[number]]): total_ns / NS_PER_S
            for (label, number), total_ns in totals.items()
        }

    def contents(self, clocks: Mapping[int, ThreadClocks]) -> bytes:
        """Return the file, given the clocks of each process."""
        tracks = sorted(self._tracks.values(), key=lambda each: (each.pid != self._pid, not each.is_main))
        threads = [self._entry(each, clocks[each.pid].by_tid.get(each.tid)) for each in tracks if each.stack]
        tables = {"frames": list(self._frames), "stacks": list(self._stacks), "threads": threads}
        return msgspec.json.encode({"format": SAMPLES_FORMAT, "version": 1, **tables})

    def _entry(self, track: Track, clock: ThreadClock | None) -> dict[str, Any]:
        entry = {
            "pid": track.pid,
            "role": "rank" if track.pid == self._pid else "worker",
            "name": track.label.partition("): ")[2],
            "label": track.label,
            "tid": track.tid,
            "is_main": track.is_main,
            "period_ns": track.period_ns,
            "start_ns": track.start_ns.tolist(),
            "end_ns": track.end_ns.tolist(),
            "stack": track.stack.tolist(),
            "running_ratio": None,
        }
        if clock and len(clock.time_ns) > 1:
            ratios = clock.running_ratio(np.array(track.start_ns), np.array(track.end_ns))
            entry["running_ratio"] = ratios.round(2).tolist()
            names = "observed_ns", "cpu_ns", "run_queue_ns"
            entry |= {name: column[-1] - column[0] for name, column in zip(names, clock, strict=True)}
        return entry

    def _spans(self, contents: bytes) -> Iterator[tuple[str, int, int, int, tuple[int, ...]]]:
        try:
            edges = msgspec.json.decode(contents, type=list[_Edge])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise RankwatchError("py-spy wrote a damaged file.") from error
        # For each thread: its label, which py-spy gives as the outermost frame, and the frames below that.
        labels: dict[int, str] = {}
        stacks: defaultdict[int, list[int]] = defaultdict(list)
        changed: dict[int, int] = {}
        for edge in edges:
            if self.is_full:
                return
            stack = stacks[edge.tid]
            if stack and edge.ts > changed[edge.tid]:
                yield labels[edge.tid], edge.tid, changed[edge.tid], edge.ts, tuple(stack)
            changed[edge.tid] = edge.ts
            if edge.ph == "B" and edge.tid in labels:
                frame = StackFrame(edge.args.filename, edge.args.line or 0, edge.name)
                stack.append(self._frame_number(frame))
            elif edge.ph == "B":
                labels[edge.tid] = edge.name
            elif stack:
                stack.pop()
            else:
                labels.pop(edge.tid, None)

    def _frame_number(self, frame: StackFrame) -> int:
        if (number := self._frames.get(frame)) is None:
            number = self._frames[frame] = len(self._files)
            self._files.append(frame.file)
            self._used_bytes += _FRAME_BYTES + len(frame.file) + len(frame.function)
        return number

    def _add(self, track: Track, start_ns: int, end_ns: int, frames: tuple[int, ...]) -> None:
        if (number := self._numbers.get(frames)) is None:
            kept = collapsed.job_frames([self._files[each] for each in frames])
            stack = tuple(frames[index] for index in reversed(kept))
            number = self._numbers[frames] = self._stacks.setdefault(stack, len(self._stacks)) if kept else -1
            # Count the stack's numbers, and also the line of text that it will become.
            self._used_bytes += _FRAME_BYTES + sum(16 + len(self._files[each]) for each in frames)
        start_ns = max([start_ns, *track.end_ns[-1:]])
        if number < 0 or end_ns <= start_ns:
            return
        if track.stack and (track.stack[-1], track.end_ns[-1]) == (number, start_ns):
            track.end_ns[-1] = end_ns
        else:
            self._used_bytes += _SPAN_BYTES
            track.start_ns.append(start_ns)
            track.end_ns.append(end_ns)
            track.stack.append(number)
