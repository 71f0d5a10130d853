"""Collectives, sends and receives, step marks and CUDA allocations, seen from outside the job."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from edge_agent.collector import Health, IntrusiveCollector, Rank, RankReading, Roots, Tick
from edge_agent.collectors.overhead_budget import Governor, Load
from edge_agent.ebpf.attacher import Attacher
from edge_agent.ebpf.deduplication import NcclDeduplicator
from edge_agent.ebpf.events import Event
from edge_agent.ebpf.plan import PROCESS_GROUP_SITES, Site
from edge_agent.ebpf.session import UprobeSession
from edge_agent.ebpf.tracking.tracker import Tracker
from edge_agent.support.clock import NS_PER_S, namespace_offset_ns, node_utc_offset_ns
from rankwatch.v1.events_pb2 import COLLECTOR_STATE_DEGRADED, COLLECTOR_STATE_OK, MARK_BACKWARD
from rankwatch.v1.measures_pb2 import MEASURE_CUDA_FREES_PER_S, MEASURE_CUDA_MALLOCS_PER_S

# What a hit costs the job, by whether the kernel emulates the probed instruction. These are the results of
# benchmarks/bench_overhead.py with cold caches on a virtual machine, plus two thirds to be safe. They are
# constants, so that all nodes choose the same schedule.
HIT_COST_NS = {True: 2_000, False: 10_000}

_RATES = {Site.CUDA_MALLOC: MEASURE_CUDA_MALLOCS_PER_S, Site.CUDA_FREE: MEASURE_CUDA_FREES_PER_S}
# Every batch carries the health's detail, so it must be short.
_MAX_NOTES = 5


class _RankWatch:
    """The uprobe session and the tracking state of one rank."""

    def __init__(self, roots: Roots, rank: Rank, clock_offset_ns: int) -> None:
        self.session = UprobeSession(roots.proc, rank.pid)
        self.tracker = Tracker()
        self._deduplicator = NcclDeduplicator()
        self._clock_offset_ns = clock_offset_ns
        # Events from after the end of the last tick.
        self._early: list[Event] = []
        self._since_ns: int | None = None

    def redundant(self, tick: Tick) -> frozenset[int]:
        """Return the sites in NCCL whose calls are seen in torch."""
        working = self.tracker.sees_torch
        return self._deduplicator.redundant(tick.end_ns - self._clock_offset_ns) if working else frozenset()

    @property
    def needs_nccl(self) -> bool:
        """Whether the job may have calls that only the uprobes on NCCL itself can see."""
        return not self.tracker.sees_torch or bool(self._deduplicator.direct)

    def _track(self, events: list[Event]) -> None:
        # A call reaches NCCL before torch queues its work. Add torch's events first, to set `sees_torch`.
        self.tracker.read_groups_in(self.session.group_memory)
        self.tracker.add(event for event in events if event.site in PROCESS_GROUP_SITES)
        others = [event for event in events if event.site not in PROCESS_GROUP_SITES]
        if self.tracker.sees_torch:
            others = self._deduplicator.without_torch_calls(others, self.session.library_code)
        self.tracker.add(others)
        if not self.needs_nccl:
            self.tracker.forget_nccl_calls()

    def fill(self, tick: Tick, reading: RankReading) -> Load | None:
        """Add the tick's events to the reading. Return their cost, if the uprobes were on all the time."""
        session = self.session
        since_ns = session.watched_since_ns
        taken, lost = session.take()
        end_ns = tick.end_ns - self._clock_offset_ns
        events = self._early + taken
        self._early = [event for event in events if event.time_ns >= end_ns]
        hits = Counter(event.site for event in events if event.time_ns < end_ns)

        if since_ns != self._since_ns:
            self._since_ns = since_ns
            self.tracker.interrupt()
        with session.memory:
            if since_ns is not None:
                start_ns = since_ns - self._clock_offset_ns
                self._track([event for event in events if start_ns <= event.time_ns < end_ns])
            if lost:
                self.tracker.interrupt()
                self._early = []
            self.tracker.fill(reading, tick.end_ns, self._clock_offset_ns, session.read_counter)
        reading.dropped_events += lost

        throughout = since_ns is not None and since_ns <= tick.start_ns
        reading.partial |= bool(lost) or (not throughout and bool(session.sites or not session.inspected))
        if not throughout:
            return None
        span_ns = tick.end_ns - tick.start_ns
        for site, measure in _RATES.items():
            if site in session.sites and span_ns and not lost:
                reading.samples[measure] = hits[site] * NS_PER_S / span_ns
        cost_ns = sum(count * HIT_COST_NS[session.sites.get(site, False)] for site, count in hits.items())
        cost_ns_with_lost = cost_ns * (1 + lost / max(hits.total(), 1))
        backward_passes = sum(mark == MARK_BACKWARD for mark, _ in reading.marks)
        return Load(span_ns, cost_ns_with_lost, hits[Site.GRADIENTS_QUEUED], backward_passes)


class UprobeCollector(IntrusiveCollector):
    """Attaches to each rank as it loads torch, JAX, NCCL or the CUDA runtime."""

    name = "uprobes"

    def __init__(self, roots: Roots, *, budget_ratio: float) -> None:
        self._roots = roots
        self._budget_ratio = budget_ratio
        self._clock_offset_ns = namespace_offset_ns()
        self._attacher = Attacher(roots)
        self._watches: dict[Rank, _RankWatch] = {}
        self._governors: dict[str, Governor] = {}

    def collect(self, tick: Tick) -> Health:
        """Add each rank's operations and marks, and decide which uprobes stay on for the next second."""
        health = self._attacher.health
        if health is not None and health.state != COLLECTOR_STATE_OK:
            self._watch_only({})
            return health
        if self.detached:
            self._watch_only({})
            for reading in tick.ranks.values():
                reading.partial = True
            return Health.degraded("detached, for as long as the data folder has a file `detach`")
        self._watch_only(tick.ranks)
        jobs: dict[str, list[Rank]] = defaultdict(list)
        for rank in tick.ranks:
            jobs[rank.job.id].append(rank)
        self._governors = {job: self._governors.get(job) or Governor(self._budget_ratio) for job in jobs}
        utc_s = round((tick.end_ns + node_utc_offset_ns() + self.utc_correction_ns) / NS_PER_S)
        notes, remarks = [], []
        for job, ranks in jobs.items():
            governor, watches = self._governors[job], [self._watches[rank] for rank in ranks]
            loads = [load for rank in ranks if (load := self._watches[rank].fill(tick, tick.ranks[rank]))]
            if loads:
                governor.observe(max(loads, key=lambda load: load.cost_ns))
            for watch in watches:
                if watch.session.want(governor.attached(utc_s), watch.redundant(tick)):
                    self._attacher.reconcile(watch.session)
                notes += [*watch.session.notes, *sorted(watch.tracker.notes)]
                if watch.needs_nccl:
                    notes += watch.session.nccl_notes
                else:
                    remarks += [f"for calls that bypass torch, {note}" for note in watch.session.nccl_notes]
                # A job that uses NCCL or torch's gloo may have imported JAX too, and loses nothing.
                (remarks if watch.tracker.sees_groups else notes).extend(watch.session.jax_notes)
            if governor.shedding:
                share = f"{governor.window_s} s in every {governor.period_s} s"
                limit = f"to keep its overhead under {100 * self._budget_ratio:g}%"
                notes.insert(0, f"watching {ranks[0].job.name} for {share}, {limit}")
        if health is None:
            return Health.degraded("compiling the uprobes")
        state = COLLECTOR_STATE_DEGRADED if notes else COLLECTOR_STATE_OK
        return Health(state, "; ".join(list(dict.fromkeys(notes + remarks))[:_MAX_NOTES]))

    def _watch_only(self, ranks: Mapping[Rank, RankReading]) -> None:
        gone = self._watches.keys() - ranks.keys()
        self._attacher.release([self._watches.pop(rank).session for rank in gone])
        for rank in ranks.keys() - self._watches.keys():
            self._watches[rank] = _RankWatch(self._roots, rank, self._clock_offset_ns)

    def close(self) -> None:
        self._watch_only({})
        self._attacher.stop()
