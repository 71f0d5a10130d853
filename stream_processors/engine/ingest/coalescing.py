"""Merges several boundaries of a healthy job into one evaluation, when the engine has many jobs.

A small job costs about the same for any amount of data, because the time goes into NumPy's call overhead.
"""

import zlib
from collections.abc import Callable, Iterator
from struct import iter_unpack
from typing import NamedTuple

from rankwatch._internal.model.thresholds import Thresholds
from rankwatch.v1.events_pb2 import Batch, Mark
from stream_processors.engine.ingest.topology import is_ending

# A partition with more jobs than this is overloaded. With fewer, evaluating each every second is cheap.
OVERLOAD_JOBS = 16
# A job on more nodes than this gains nothing, because its cost depends on its rows.
MAX_NODES = 64
# Evaluate at once if this many steps, over this long, have become longer. A verdict needs more of both.
_WATCHED_STEPS = 3
_WATCHED_S = 3.0


class LastEvaluation(NamedTuple):
    """How a job went at its last evaluation."""

    # NaN before its first step.
    step_s: float
    # The mark that ends each of its steps, if it has one.
    mark: int | None


class Coalescer:
    """Holds the postponed batches. No checkpoint covers them, so a replay brings them back."""

    def __init__(self, job_id: str, thresholds: Thresholds) -> None:
        self._interval_ns = round(thresholds.interval_s * 1e9)
        self.longest_ns = max(round(thresholds.calm_interval_s * 1e9), self._interval_ns)
        # Spread the jobs' evaluations over different seconds.
        self._phase_ns = zlib.crc32(job_id.encode()) * self._interval_ns
        self._batches: list[Batch] = []
        self._boundary_ns = 0
        self._moving = False
        # A straggler lengthens the step by about its excess, and in a pipeline by half of that.
        self._least_rise = 1 + thresholds.straggler_excess_ratio / 2
        # When one rank ended each of the postponed steps.
        self._step_ends_ns: list[int] = []

    def add(
        self, boundary_ns: int, batches: list[Batch], last_evaluation: Callable[[], LastEvaluation | None]
    ) -> Iterator[tuple[int, list[Batch]]]:
        """Take a boundary's batches, and yield each evaluation that can wait no longer."""
        urgent = moving = False
        for batch in batches:
            urgent = urgent or bool(batch.device_events) or batch.disturbed or batch.partial
            # Each mark is one byte.
            urgent = urgent or Mark.MARK_LOSS_NOT_FINITE in batch.marks.mark
            moving = moving or bool(batch.operations.op)
        turn = self._turn(boundary_ns)
        # Seconds with and without operations are kept apart, so that a stall's start is known exactly.
        if urgent or moving != self._moving or turn != self._turn(self._boundary_ns):
            yield from self.release()
        self._batches += batches
        self._boundary_ns, self._moving = boundary_ns, moving
        last_of_turn = turn != self._turn(boundary_ns + self._interval_ns)
        if (
            urgent
            or last_of_turn
            or not (before := last_evaluation())
            or self._lengthened(batches[0], before)
            or any(is_ending(process) for batch in batches for process in batch.layout.processes)
        ):
            yield from self.release()

    def release(self) -> Iterator[tuple[int, list[Batch]]]:
        """Yield all postponed batches as one evaluation."""
        batches, self._batches = self._batches, []
        self._step_ends_ns = []
        if batches:
            yield self._boundary_ns, batches

    def _lengthened(self, batch: Batch, before: LastEvaluation) -> bool:
        marks, ends_ns = batch.marks, self._step_ends_ns
        if before.mark is None or not before.step_s > 0 or batch.node != self._batches[0].node:
            return False
        # A second has few marks, and NumPy would take several times as long over them.
        rows = zip(
            iter_unpack("<H", marks.process), marks.mark, iter_unpack("<q", marks.time_ns), strict=True
        )
        ends_ns += [time_ns for (process,), mark, (time_ns,) in rows if not process and mark == before.mark]
        steps = max(_WATCHED_STEPS, round(_WATCHED_S / before.step_s))
        usual_ns = steps * before.step_s * 1e9
        return len(ends_ns) > steps and ends_ns[-1] - ends_ns[-steps - 1] > self._least_rise * usual_ns

    def _turn(self, boundary_ns: int) -> int:
        return (boundary_ns + self._phase_ns) // self.longest_ns
