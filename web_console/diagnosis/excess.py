"""Finds where a rank's thread spends more time than its peer's, and whether its code is at fault."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from profile_analysis.findings.python import is_blocking_io
from profile_analysis.model.frames import Stack, StackFrame, brief, code_location, is_user_code, portable
from profile_analysis.model.thread_time import ThreadTime
from profile_analysis.model.waits import Wait, wait_of

# With some tens of functions, chance alone exceeds this in about one capture of a hundred.
_STANDARD_ERRORS = 3.5
# If one line has this share of its function's extra time, name the line and not the function.
_ONE_LINE_RATIO = 0.75
# A core that shares its caches, or runs on a lowered clock, is up to this many times slower.
_SLOW_CORE_FACTOR = 3
# A bad disk or link can be much slower. So code that waits is blamed only if the peer almost never runs it.
_SLOW_DEVICE_FACTOR = 50
# Below this many expected samples, the peer may show only a third of them by chance, and so seem faster.
_MIN_EXPECTED_SAMPLES = 12


class _Key(NamedTuple):
    """The wait is part of the key: under `trainer.train()`, all kinds of wait share one user line."""

    wait: Wait | None
    # Line 0 stands for the whole function, whose time may be spread over many lines.
    frame: StackFrame


def external_wait(stack: Stack) -> Wait | None:
    """Return what the stack waits for, or None. Blocking on a lock or a file is the rank's own work."""
    wait = wait_of(stack)
    return None if wait == Wait.BLOCKED else wait


def _own_frame(stack: Stack) -> StackFrame:
    return next(filter(is_user_code, stack), stack[0])


def _keys(stack: Stack) -> tuple[_Key, _Key]:
    line = portable(_own_frame(stack))
    return _Key(external_wait(stack), line), _Key(external_wait(stack), line._replace(line=0))


def _shares(time: ThreadTime, keys_of: Callable[[Stack], set[_Key]]) -> defaultdict[_Key, float]:
    shares: defaultdict[_Key, float] = defaultdict(float)
    total_s = time.total_s
    for stack, seconds in time.seconds.items():
        for key in keys_of(stack):
            shares[key] += seconds / total_s
    return shares


def _keys_of_all_frames(stack: Stack) -> set[_Key]:
    wait = external_wait(stack)
    return {_Key(wait, each) for frame in map(portable, stack) for each in (frame, frame._replace(line=0))}


@dataclass(frozen=True)
class Excess:
    """A line or function, with its share of each rank's time."""

    ours: ThreadTime
    theirs: ThreadTime
    stack: Stack
    words: str
    our_share: float
    their_share: float

    @staticmethod
    def largest(ours: ThreadTime, theirs: ThreadTime, wanted: Callable[[Stack], bool]) -> "Excess | None":
        """Return the line or function of the wanted stacks whose share most exceeds the other rank's."""
        here, there = (_shares(time, lambda s: set(_keys(s) if wanted(s) else ())) for time in (ours, theirs))
        if not here:
            return None
        worst = max(
            here, key=lambda key: (here[key] - there[key]) * (1 if key.frame.line else _ONE_LINE_RATIO)
        )
        our_s, their_s = ours.total_s, theirs.total_s or 1
        stack = max(
            (each for each in ours.seconds if wanted(each) and worst in _keys(each)),
            key=lambda each: ours.seconds[each] / our_s - theirs.seconds.get(each, 0) / their_s,
        )
        words = code_location(stack)
        if worst != _keys(stack)[0]:
            words = f"{brief(_own_frame(stack)._replace(line=0))}, most of all in {words}"
        return Excess(ours, theirs, stack, words, here[worst], there[worst])

    @property
    def share(self) -> float:
        return self.our_share - self.their_share

    @property
    def noise(self) -> float:
        """The largest difference in share that sampling noise could explain."""
        sides = (self.our_share, self.ours.sample_count), (self.their_share, self.theirs.sample_count)
        variance = sum(max(share * (1 - share), 1 / count) / count for share, count in sides if count)
        return _STANDARD_ERRORS * math.sqrt(variance)

    @property
    def is_running(self) -> bool | None:
        """Whether the thread mostly ran there, or mostly slept. None if that was not recorded."""
        if wait_of(self.stack) == Wait.BLOCKED:
            return False
        running_s = self.ours.running_seconds.get(self.stack)
        return None if running_s is None else running_s >= self.ours.seconds[self.stack] / 2

    @property
    def is_starvation(self) -> bool:
        """Whether waiting longer for a CPU core explains most of the excess."""
        if self.is_running is False or not (self.ours.contention and self.theirs.contention):
            return False
        unhindered = self.our_share * self.theirs.contention / self.ours.contention
        return self.their_share > 0 and unhindered - self.their_share < self.share / 2

    def is_from_code(self, starved_ratio: float, *, may_wait_for_gpu: bool) -> bool:
        """Return whether a frame of the stack takes longer than a slow machine could explain.

        A rank that is starved of CPU spends longer in all its functions, so its wait for a core is subtracted
        first. If the capture did not record that wait, all of `starved_ratio` is subtracted from each frame.
        That is the share which the agent measured.
        """
        if external_wait(self.stack) or not self.theirs.sample_count or is_blocking_io(self.stack):
            return False
        here, there = (_shares(time, _keys_of_all_frames) for time in (self.ours, self.theirs))
        factor = _SLOW_CORE_FACTOR if self.is_running and not may_wait_for_gpu else _SLOW_DEVICE_FACTOR
        for key in _keys_of_all_frames(self.stack):
            own = self._without_starvation(here[key], starved_ratio)
            if (
                here[key] - there[key] >= self.share / 2
                and own >= factor * there[key]
                and own * self.theirs.sample_count >= _MIN_EXPECTED_SAMPLES
            ):
                return True
        return False

    def _without_starvation(self, share: float, starved_ratio: float) -> float:
        if self.is_running is False:
            # Waiting for a core counts as running, so what is left is sleep.
            return share * (1 - self.ours.running_seconds.get(self.stack, 0) / self.ours.seconds[self.stack])
        return share / self.ours.contention if self.ours.contention else share - starved_ratio
