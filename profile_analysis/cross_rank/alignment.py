"""Puts the ranks of one recording on a common clock, and asks the engine which rank delays the others."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from profile_analysis.cross_rank.collectives import Collective, Matching, match
from profile_analysis.model.trace import Work
from profile_analysis.per_rank.rank import RankProfile
from rankwatch._internal.formatting import counted
from rankwatch._internal.model.columns import Array
from rankwatch.anomalies import Anomaly
from rankwatch.v1.events_pb2 import Timing
from rankwatch.v1.summary_pb2 import NodeClock

# The first and last steps may lack some collectives. If half are unmatched, the ranks did different work.
_MIN_MATCHED_RATIO = 0.5


@dataclass
class Cohort:
    """Traces that were recorded together, one for each rank. A trace without peers forms its own cohort."""

    profiles: list[RankProfile]
    anomalies: list[Anomaly] = field(default_factory=list)
    clocks: list[NodeClock] = field(default_factory=list)
    # For each collective, what each rank saw. Empty unless the matching passed the engine's check.
    matched: list[dict[int, Collective]] = field(default_factory=list)
    # Converts a rank's Unix nanoseconds to the lowest rank's clock. None if the clocks are not aligned.
    align: Callable[[int, Array], Array] | None = None

    def common_ns(self, profile: RankProfile, times_us: Array) -> Array:
        """Return a trace's times as Unix nanoseconds on the common clock."""
        times_ns, rank = profile.trace.unix_ns(times_us), profile.trace.rank
        return times_ns if self.align is None or rank is None else self.align(rank, times_ns)

    def common_us(self, profile: RankProfile, origin_ns: int, times_us: Array) -> Array:
        """Return a trace's times as microseconds since `origin_ns` on the common clock."""
        return np.asarray((self.common_ns(profile, times_us) - origin_ns) / 1e3)

    @property
    def origin_ns(self) -> int:
        return min(int(self.common_ns(profile, profile.trace.extent.start)[0]) for profile in self.profiles)


def form_cohorts(profiles: list[RankProfile], warnings: list[str]) -> list[Cohort]:
    """Group the traces, and align each group. A rank's second trace goes with its peers' second traces."""
    cohorts: defaultdict[Any, list[RankProfile]] = defaultdict(list)
    seen: defaultdict[tuple[int | None, int], int] = defaultdict(int)
    for profile in sorted(profiles, key=lambda profile: profile.trace.origin_ns):
        rank, world_size = profile.trace.rank, profile.trace.world_size
        if rank is None:
            cohorts[profile.trace.path].append(profile)
        else:
            cohorts[world_size, seen[world_size, rank]].append(profile)
            seen[world_size, rank] += 1
    return [_aligned({p.trace.rank or 0: p for p in members}, warnings) for members in cohorts.values()]


def _aligned(by_rank: dict[int, RankProfile], warnings: list[str]) -> Cohort:
    by_rank = dict(sorted(by_rank.items()))
    cohort = Cohort(list(by_rank.values()))
    first = cohort.profiles[0].trace
    if (first.world_size or 0) > len(by_rank):
        warnings.append(
            f"{first.path}: the traces cover {len(by_rank):,} of {first.world_size:,} ranks, and time in "
            "collectives includes waiting for the others."
        )
    if len(by_rank) == 1:
        return cohort
    matching = match(by_rank)
    if len(matching.matched) <= _MIN_MATCHED_RATIO * (len(matching.matched) + matching.missed):
        reason = "differ in their steps, operations or sizes" if matching.missed else "are not in the traces"
        warnings.append(_no_verdict(by_rank, reason))
        return cohort

    # The engine takes longer to import than a small trace takes to analyse.
    from stream_processors.engine.offline.run import evaluate_recording

    result = evaluate_recording(_recording(by_rank, matching), None)
    warnings += result.warnings
    if result.unmatched_groups:
        warnings.append(_no_verdict(by_rank, "do not fit together in time, whatever the clocks"))
        return cohort
    if matching.missed:
        missed = counted(matching.missed, "collective")
        warnings.append(f"{first.path.parent}: {missed} had no match on some rank.")
    cohort.matched = matching.matched
    cohort.anomalies, cohort.clocks, cohort.align = result.anomalies, result.clocks, result.align
    return cohort


def _no_verdict(by_rank: dict[int, RankProfile], reason: str) -> str:
    return (
        f"The collectives of the {len(by_rank):,} ranks in {by_rank[min(by_rank)].trace.path.parent} cannot "
        f"be matched: they {reason}. Clocks are not aligned and no rank is blamed; profile the same steps "
        "on every rank."
    )


def _recording(by_rank: dict[int, RankProfile], matching: Matching) -> Any:
    from stream_processors.engine.offline.recording import OperationTable, Recording

    counters: defaultdict[str, int] = defaultdict(int)
    rows = [(rank, -1, one) for rank, one in matching.unmatched]
    for views in matching.matched:
        group = views[min(views)].group
        rows += [(rank, counters[group], one) for rank, one in views.items()]
        counters[group] += 1
    groups = tuple(sorted({one.group for _, _, one in rows}))
    number = {group: index for index, group in enumerate(groups)}
    integers = [(rank, seq, number[one.group], one.op, one.step, one.size_bytes) for rank, seq, one in rows]
    rank, seq, group_index, op, step, size_bytes = np.array(integers, np.int64).T
    origin_ns = np.array([by_rank[rank].trace.origin_ns for rank, _, _ in rows], np.int64)
    times_us = np.array([(one.start_us, one.end_us) for _, _, one in rows]).T
    start_ns, end_ns = np.rint(times_us * 1e3).astype(np.int64) + origin_ns
    first = by_rank[min(by_rank)]
    timing = Timing.TIMING_DEVICE if (first.trace.gpu.work == Work.COMM).any() else Timing.TIMING_BLOCKING
    table = OperationTable(
        rank=rank,
        op=op,
        start_ns=start_ns,
        end_ns=end_ns,
        finished=np.ones(len(rows), bool),
        timing=np.full(len(rows), timing),
        group=group_index,
        groups=groups,
        seq=seq,
        step=step,
        peer=np.full(len(rows), -1),
        size_bytes=size_bytes,
    )
    nodes = {rank: profile.trace.node for rank, profile in by_rank.items() if profile.trace.node}
    return Recording(first.trace.path.resolve().parent.name, table, nodes=nodes)
