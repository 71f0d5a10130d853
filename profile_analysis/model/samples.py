"""Stacks with weights, from a sampling profiler."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from profile_analysis.model.frames import Stack, is_user_code, parse_frame
from profile_analysis.model.waits import in_worker, surely_waits
from profile_analysis.support.rank_from_path import owner_label, rank_in_name

# py-spy's default of 100 samples a second. Collapsed stacks and SVG do not state the rate.
DEFAULT_PERIOD_S = 0.01
_THREAD_START = re.compile(r"\b_bootstrap(_inner)? \((.*[/\\])?threading\.py")


def is_helper_thread(frames: tuple[str, ...]) -> bool:
    """Return whether the stack is on a thread that the `threading` module started."""
    return any(map(_THREAD_START.search, frames))


class SampledStack(NamedTuple):
    """A stack on a thread. The process and thread are empty where the recording does not name them."""

    process: str
    thread: str
    # Outermost first.
    frames: tuple[str, ...]

    @property
    def stack(self) -> Stack:
        return tuple(map(parse_frame, reversed(self.frames)))


@dataclass(frozen=True)
class Samples:
    path: Path
    seconds: dict[SampledStack, float]
    # The part of `seconds` during which the thread held the GIL, where that was recorded.
    gil_seconds: dict[SampledStack, float] | None = None
    # Only stacks that held the GIL were recorded, so its share of the time is unknown.
    gil_only: bool = False
    # True for `py-spy dump`: one stack for each thread. It shows where threads are, not what takes time.
    instant: bool = False
    # The part of `seconds` during which the thread ran or was ready to, for the stacks where that is known.
    running_seconds: dict[SampledStack, float] = field(default_factory=dict)
    period_s: float = DEFAULT_PERIOD_S
    # By thread: (CPU time + time waiting for a core) / CPU time. It is 1 for a thread with its own core.
    contention: dict[str, float] = field(default_factory=dict)
    # The child processes of a captured rank.
    workers: tuple["Samples", ...] = ()
    worker_pid: int | None = None
    # For a dump of several processes, the parent of each that has one.
    parents: dict[str, str] = field(default_factory=dict)

    @property
    def rank(self) -> int | None:
        return rank_in_name(self.path)

    @property
    def label(self) -> str:
        return owner_label(self.path) + f", worker {self.worker_pid}" * bool(self.worker_pid)

    @property
    def total_s(self) -> float:
        return sum(self.seconds.values())

    @property
    def elapsed_s(self) -> float:
        """The time of each process's busiest thread, summed, because each process has its own GIL."""
        threads: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        for stack, seconds in self.seconds.items():
            threads[stack.process][stack.thread] += seconds
        return sum(max(process.values()) for process in threads.values())

    @property
    def gil_ratio(self) -> float | None:
        """The share of the time during which some thread held the GIL."""
        if self.gil_seconds is None or self.gil_only or self.instant:
            return None
        return min(sum(self.gil_seconds.values()) / self.elapsed_s, 1.0)

    @cached_property
    def working_seconds(self) -> dict[SampledStack, float]:
        """The part of `seconds` that is not known to be a wait."""
        return {
            sampled: 0.0 if surely_waits(sampled.stack) else self.running_seconds.get(sampled, seconds)
            for sampled, seconds in self.seconds.items()
        }

    @cached_property
    def threads(self) -> dict[str, list[list[SampledStack]]]:
        """By process, the stacks of each thread. The thread that runs the program comes first."""
        by_thread: defaultdict[tuple[str, str], list[SampledStack]] = defaultdict(list)
        for sampled in self.seconds:
            if any(frame.file for frame in sampled.stack):
                by_thread[sampled[:2]].append(sampled)
        by_process: defaultdict[str, list[list[SampledStack]]] = defaultdict(list)
        for thread in sorted(by_thread.values(), key=self._priority, reverse=True):
            by_process[thread[0].process].append(thread)
        return dict(by_process)

    def _priority(self, thread: list[SampledStack]) -> tuple[float, ...]:
        """Rank a thread by how likely it is to run the program. Under Ray, the main thread does not."""
        stacks = [sampled.stack for sampled in thread]
        return (
            any(map(in_worker, stacks)),
            any(is_user_code(frame) for stack in stacks for frame in stack),
            "MainThread" in thread[0].thread,
            not any(is_helper_thread(sampled.frames) for sampled in thread),
            sum(self.seconds[sampled] for sampled in thread),
        )
