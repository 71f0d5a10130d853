"""A service's figures over a period. They are counted from spans, or summed from other tallies."""

import functools
import zlib
from collections.abc import Callable, Iterable, Sequence

from rankwatch._internal.spans.latencies import Latencies
from rankwatch._internal.spans.messages import FORMAT_VERSION
from rankwatch._internal.spans.roles import PRECEDENCE, ROLES, Role, role_of
from rankwatch._internal.spans.trees import Origin, SpanNode, waterfall
from rankwatch.v1.services_pb2 import ServiceWindow, StageFigures, Waterfall

# Span names that contain an id would each become a stage. Stages past the limit share one name.
MAX_STAGES = 100
OTHER_STAGES = "(other)"
MAX_ORIGINS = 64
_SLOWEST = 3
_NEVER_NS = 2**63 - 1


@functools.lru_cache(4096)
def _checksum(origin: Origin) -> int:
    return zlib.crc32(repr(origin).encode())


class StageTally:
    """The figures of all spans of one name in one service."""

    __slots__ = (
        *("service", "name", "_role", "count", "errors", "total_s", "own_s", "latencies"),
        *("batch_count", "batch_total", "first_ns", "last_ns", "processes", "_latest"),
    )

    def __init__(self, service: str, name: str) -> None:
        self.service, self.name = service, name
        self._role: Role | None = None
        self.count = self.errors = self.batch_count = self.batch_total = self.last_ns = 0
        self.first_ns = _NEVER_NS
        self.total_s = self.own_s = 0.0
        self.latencies = Latencies()
        self.processes: set[int] = set()
        self._latest: Origin | None = None

    @property
    def role(self) -> Role:
        """The role seen in traces or, until one is seen, the role that the name suggests."""
        return self._role or role_of(self.name)

    @property
    def batch_size(self) -> float | None:
        """The mean batch size, if the spans report one."""
        return self.batch_total / self.batch_count if self.batch_count else None

    def count_span(self, node: SpanNode) -> None:
        """Count a span. Its own time comes later, through `add_own`."""
        duration_ns = node.end_ns - node.start_ns
        self.count += 1
        self.errors += node.error
        self.total_s += duration_ns / 1e9
        self.latencies.fresh_ns.append(duration_ns)
        if not self.first_ns <= (time_ns := node.counted_ns) <= self.last_ns:
            self.first_ns, self.last_ns = min(self.first_ns, time_ns), max(self.last_ns, time_ns)
        if node.origin is not self._latest and len(self.processes) < MAX_ORIGINS:
            self._latest = node.origin
            self.processes.add(_checksum(node.origin))
        if batch_size := node.span.batch_size:
            self.batch_count += 1
            self.batch_total += batch_size

    def add_own(self, own_s: float, role: Role | None) -> None:
        """Add a span's own time, and the role that it had in its trace."""
        self.own_s += own_s
        if role and role is not self._role and self.name != OTHER_STAGES:
            self._role = max(role, self._role or role, key=PRECEDENCE.__getitem__)

    def add(self, figures: StageFigures) -> None:
        self.add_own(figures.own_s, ROLES.get(figures.role))
        if count := figures.count:
            self.count += count
            self.errors += figures.errors
            self.total_s += figures.total_s
            self.latencies.packed.append(figures.latencies)
            self.processes.update(figures.processes[: MAX_ORIGINS - len(self.processes)])
            self.batch_count += figures.batch_count
            self.batch_total += figures.batch_total
            self.first_ns = min(self.first_ns, figures.first_utc_ns)
            self.last_ns = max(self.last_ns, figures.last_utc_ns)

    def message(self, *, foreign: bool = False) -> StageFigures:
        """Return the figures as a message. It names the service only for a `foreign` (downstream) stage."""
        return StageFigures(
            service=self.service if foreign else "",
            name=self.name,
            role=self._role or "",
            count=self.count,
            errors=self.errors,
            total_s=self.total_s,
            own_s=self.own_s,
            latencies=self.latencies.pack(),
            batch_count=self.batch_count,
            batch_total=self.batch_total,
            first_utc_ns=self.first_ns if self.count else 0,
            last_utc_ns=self.last_ns,
            processes=sorted(self.processes),
        )


class Tally:
    """One service's requests and stages, and what other services did for those requests."""

    def __init__(self, service: str, start_ns: int = 0) -> None:
        self.service, self.start_ns = service, start_ns
        self.requests = StageTally(service, "")
        self.stages: dict[str, StageTally] = {}
        self.downstream: dict[tuple[str, str], StageTally] = {}
        self.origins: set[Origin] = set()
        self.orphans = self.late = 0
        # How many spans were counted here, and how many of them `settle` has processed.
        self.counted = self.settled = 0
        # Slowest first. A trace is released once `take_waterfalls` has returned it.
        self._slowest: list[tuple[int, tuple[bytes, Sequence[SpanNode], SpanNode] | None]] = []

    @classmethod
    def of(cls, service: str, windows: Iterable[ServiceWindow], start_ns: int = 0) -> "Tally":
        tally = cls(service, start_ns)
        for window in windows:
            tally.add(window)
        return tally

    @property
    def parts(self) -> list[StageTally]:
        """Every stage that requests spend time in, here or downstream, the most own time first."""
        return sorted((*self.stages.values(), *self.downstream.values()), key=lambda stage: -stage.own_s)

    @property
    def own_s(self) -> float:
        """The sum of all stages' own time. A stage's share is relative to this."""
        return sum(stage.own_s for stage in self.parts)

    def part(self, like: StageTally) -> StageTally:
        """Return this tally's figures for the same stage as `like`. They may be empty."""
        key = like.service, like.name
        found = self.stages.get(like.name) if like.service == self.service else self.downstream.get(key)
        return found or StageTally(*key)

    def stage(self, service: str, name: str) -> StageTally:
        """Return the figures of a stage, creating them if needed. Past the limit, they are `OTHER_STAGES`."""
        if service == self.service:
            if known := self.stages.get(name):
                return known
            if len(self.stages) >= MAX_STAGES:
                name = OTHER_STAGES
            return self.stages.get(name) or self.stages.setdefault(name, StageTally(service, name))
        key = service, name
        if key not in self.downstream and len(self.downstream) >= MAX_STAGES:
            key = OTHER_STAGES, OTHER_STAGES
        return self.downstream.get(key) or self.downstream.setdefault(key, StageTally(*key))

    def count_span(self, node: SpanNode) -> None:
        """Count a span when it arrives. `settle` adds what depends on the whole trace."""
        self.counted += 1
        self.stage(self.service, node.name).count_span(node)
        if len(self.origins) < MAX_ORIGINS:
            self.origins.add(node.origin)

    def count_request(self, trace_id: bytes, ordered: Sequence[SpanNode], request: SpanNode) -> None:
        """Count a request, and keep its trace if it is among the slowest."""
        self.requests.count_span(request)
        duration_ns = request.end_ns - request.start_ns
        if len(self._slowest) < _SLOWEST or duration_ns > self._slowest[-1][0]:
            self._slowest.append((duration_ns, (trace_id, ordered, request)))
            self._slowest = sorted(self._slowest, key=lambda entry: -entry[0])[:_SLOWEST]

    def take_waterfalls(self) -> list[Waterfall]:
        """Return the slowest requests that no earlier call returned."""
        fresh = [waterfall(*trace) for _, trace in self._slowest if trace]
        self._slowest = [(duration_ns, None) for duration_ns, _ in self._slowest]
        return fresh

    def add(self, window: ServiceWindow, rename: Callable[[str], str] = str) -> None:
        self.requests.add(window.requests)
        for figures in window.stages:
            self.stage(self.service, rename(figures.name)).add(figures)
        for figures in window.downstream:
            self.stage(figures.service, figures.name).add(figures)
        self.origins.update(map(Origin.of, window.origins[: MAX_ORIGINS - len(self.origins)]))
        self.orphans += window.orphans
        self.late += window.late

    def message(self) -> ServiceWindow:
        """Return the figures as a message. Counting the same spans again gives the same revision."""
        return ServiceWindow(
            format_version=FORMAT_VERSION,
            service=self.service,
            start_utc_ns=self.start_ns,
            revision=self.counted << 32 | self.settled,
            requests=self.requests.message(),
            stages=[stage.message() for stage in self.stages.values()],
            downstream=[stage.message(foreign=True) for stage in self.downstream.values()],
            origins=[origin.message() for origin in sorted(self.origins)],
            orphans=self.orphans,
            late=self.late,
        )


def settle(trace_id: bytes, ordered: Sequence[SpanNode], tally_of: Callable[[SpanNode], Tally]) -> int:
    """Count the requests and the own times of an arranged trace. Return how many spans lack their parent.

    Own time goes to the window of the request that it served, so that each window's shares add up.
    """
    orphans = 0
    for node in ordered:
        tally = tally_of(node)
        tally.settled += 1
        if node.is_request:
            tally.count_request(trace_id, ordered, node)
        elif not node.requests:
            tally.stage(node.service, node.name).add_own(node.own_ns / 1e9, node.role)
            tally.orphans += not node.depth
            orphans += not node.depth
        for request in node.requests:
            stage = tally_of(request).stage(node.service, node.name)
            stage.add_own(node.own_within_ns(request) / 1e9, node.role)
            if request.service != node.service:
                stage.count_span(node)
    return orphans
