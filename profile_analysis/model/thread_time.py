"""Time by stack, for the thread that runs a program or for all data-loader workers of a rank."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from profile_analysis.model.frames import Stack, StackFrame, is_user_code
from profile_analysis.model.samples import Samples
from profile_analysis.model.waits import in_worker


@dataclass
class ThreadTime:
    seconds: defaultdict[Stack, float] = field(default_factory=lambda: defaultdict(float))
    # The part of `seconds` in which the thread ran or was ready to, for the stacks where that is known.
    running_seconds: defaultdict[Stack, float] = field(default_factory=lambda: defaultdict(float))
    sample_count: float = 0.0
    # The highest `Samples.contention` of these threads, or None if it was not recorded.
    contention: float | None = None

    @staticmethod
    def of_main(recordings: Iterable[Samples]) -> "ThreadTime":
        return _summed(recordings, workers=False)

    @staticmethod
    def of_workers(recordings: Iterable[Samples]) -> "ThreadTime":
        return _summed((each for one in recordings for each in (one, *one.workers)), workers=True)

    @property
    def total_s(self) -> float:
        return sum(self.seconds.values())


def _summed(recordings: Iterable[Samples], *, workers: bool) -> ThreadTime:
    time = ThreadTime()
    for samples in recordings:
        if samples.gil_only or samples.instant:
            continue
        for thread, *_ in samples.threads.values():
            if any(in_worker(sampled.stack) for sampled in thread) != workers:
                continue
            for sampled in thread:
                # A worker that is starting is not in its loop yet.
                if stack := in_worker(sampled.stack) if workers else sampled.stack:
                    time.seconds[stack] += samples.seconds[sampled]
                    time.sample_count += samples.seconds[sampled] / samples.period_s
                    if sampled in samples.running_seconds:
                        time.running_seconds[stack] += samples.running_seconds[sampled]
            if contention := samples.contention.get(thread[0].thread):
                time.contention = max(contention, time.contention or 0)
    return time


def heaviest(seconds: dict[Stack, float]) -> tuple[Stack, float]:
    """Find the user's line with the most time. Return its most common stack, and the line's total time.

    With `--nonblocking`, py-spy loses the outer frames of some samples. Stacks without user code come last.
    """
    by_line: defaultdict[StackFrame | None, dict[Stack, float]] = defaultdict(dict)
    for stack, weight in seconds.items():
        by_line[next(filter(is_user_code, stack), None)][stack] = weight
    stacks = by_line[max(by_line, key=lambda line: (line is not None, sum(by_line[line].values())))]
    return max(stacks, key=lambda stack: stacks[stack]), sum(stacks.values())
