"""The collector for the probes' reports. It listens on a Unix socket in the agent's data folder."""

import errno
import os
import socket
import stat
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from edge_agent.collector import Health, IntrusiveCollector, Rank, RankReading, Roots, Tick
from edge_agent.collectors.collectives.device_timing import DeviceTiming
from edge_agent.collectors.collectives.probe_link import Link
from edge_agent.collectors.overhead_budget import Governor, Load
from edge_agent.probe import wire
from edge_agent.support.clock import NS_PER_S
from rankwatch.v1.events_pb2 import MARK_BACKWARD, MARK_GRADIENTS_QUEUED, MARK_STEP, UncaughtException

# What timing one call adds to a real job on a busy machine, from `python -m benchmarks.bench_probe`.
CALL_COST_NS = 45_000
# The share of a rank's time that timing calls may take. The rest of 1% is for step hooks and reports.
CALL_BUDGET_RATIO = 0.006

# The probes in launchers and helpers also connect, twice a second, and are refused.
_BACKLOG = 1024
_RETRY_S = 5


class _GovernedLink(Link):
    """A link to a probe that connected to the agent, with the schedule that the probe was last sent."""

    def __init__(self, connection: socket.socket, rank: Rank, roots: Roots) -> None:
        super().__init__(connection, rank, roots)
        self.watch: wire.Watch | None = None
        self.governor = Governor(CALL_BUDGET_RATIO)


def _open_to_all(path: Path) -> None:
    """Let all users connect. Follow no link: root in a container could have replaced the socket with one."""
    handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        if not stat.S_ISSOCK(os.fstat(handle).st_mode):
            raise OSError(errno.ENOTSOCK, "another file has taken its place")
        Path(f"/proc/self/fd/{handle}").chmod(0o666)
    finally:
        os.close(handle)


class ProbeCollector(IntrusiveCollector):
    """Any user may connect. The kernel identifies the process, and only a known rank is accepted."""

    name = "probe"

    def __init__(self, roots: Roots, *, data_dir: Path) -> None:
        self._roots = roots
        self._path = wire.socket_path(data_dir)
        self._listener: socket.socket | None = None
        self._problem = ""
        self._retry_at = 0.0
        self._links: dict[Rank, _GovernedLink] = {}
        self._refusals: dict[Rank, str] = {}
        # Kept here and not in the links, because a probe disconnects before its process has ended.
        self._exceptions: dict[Rank, UncaughtException] = {}
        self.device_timing = DeviceTiming(roots)
        self._listen()

    def collect(self, tick: Tick) -> Health:
        """Read each probe's reports, and send it its schedule."""
        if self._listener is None and time.monotonic() >= self._retry_at:
            self._listen()
        if self._listener is None:
            self.device_timing.collect(tick, {}, detached=self.detached)
            return Health.unavailable(self._problem)
        for rank in self._links.keys() - tick.ranks.keys():
            self._links.pop(rank).connection.close()
        self._refusals = {rank: why for rank, why in self._refusals.items() if rank in tick.ranks}
        self._accept(self._listener, tick)
        for rank in self._exceptions.keys() & tick.ranks.keys():
            tick.ranks[rank].exception = self._exceptions[rank]
        notes = [note for rank in list(self._links) if (note := self._read_probe(rank, tick.ranks[rank]))]
        self._exceptions = {rank: each.exception for rank, each in tick.ranks.items() if each.exception}
        untimed = self.device_timing.collect(tick, self._links, detached=self.detached)
        notes = [*self._refusals.values(), *notes, *untimed]
        if notes:
            others = f" (and {len(notes) - 1} more)" if len(notes) > 1 else ""
            return Health.degraded(notes[0] + others)
        if tick.ranks and not self._links:
            return Health(detail=self._why_no_probe(tick))
        return Health()

    def _why_no_probe(self, tick: Tick) -> str:
        if any(rank.uid not in (0, os.geteuid()) for rank in tick.ranks):
            with suppress(OSError):
                for folder in self._path.parents:
                    if not folder.stat().st_mode & stat.S_IXOTH:
                        return f"other users' probes cannot reach this agent: {folder} is closed to them"
        return "no rank has the probe: use `rankwatch run` or `rankwatch probe attach PID`"

    def close(self) -> None:
        """Stop listening. The probes stay in their jobs, and find the next agent."""
        while self._links:
            self._links.popitem()[1].connection.close()
        self.device_timing.close()
        if self._listener is not None:
            self._path.unlink(missing_ok=True)
            self._listener.close()
            self._listener = None

    def _listen(self) -> None:
        self._retry_at = time.monotonic() + _RETRY_S
        listener = wire.new_socket()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.parent.chmod(0o755)
            with wire.short_address(str(self._path)) as address:
                with wire.new_socket() as caller:
                    if caller.connect_ex(address) in (0, errno.EAGAIN):
                        raise OSError(errno.EADDRINUSE, "another agent has this data folder")
                self._path.unlink(missing_ok=True)
                listener.bind(address)
            _open_to_all(self._path)
            listener.listen(_BACKLOG)
        except OSError as error:
            listener.close()
            self._problem = f"cannot listen on {self._path}: {error.strerror}; choose another --data-dir"
        else:
            self._listener = listener

    def _accept(self, listener: socket.socket, tick: Tick) -> None:
        ranks = {(rank.pid, rank.uid): rank for rank in tick.ranks}
        for _ in range(_BACKLOG):
            try:
                connection, _ = listener.accept()
            except OSError:
                return
            rank = ranks.get(wire.peer_of(connection))
            if rank is None or rank in self._links or (rank in self._refusals and not self.detached):
                connection.close()
            else:
                self._links[rank] = _GovernedLink(connection, rank, self._roots)

    def _read_probe(self, rank: Rank, reading: RankReading) -> str:
        link = self._links[rank]
        if self.detached:
            link.order(wire.MessageKind.REMOVE)
        try:
            is_open = link.read(reading)
        except ValueError as error:
            is_open = False
            self._refusals[rank] = f"the probe in PID {rank.pid} is ignored, as a report was refused: {error}"
        calls, span_ns = link.reports.finish(reading, time.monotonic_ns())
        reading.partial |= not link.reports.has_reported
        if not is_open:
            self._links.pop(rank).connection.close()
            return ""
        governor = link.governor
        if span_ns:
            marks = Counter(mark for mark, _ in reading.marks)
            steps = max(marks[MARK_STEP], marks[MARK_GRADIENTS_QUEUED])
            governor.observe(Load(span_ns, calls * CALL_COST_NS, steps, marks[MARK_BACKWARD]))
        self._send_schedule(link)
        if link.reports.fault:
            return f"PID {rank.pid}: {link.reports.fault}"
        if governor.shedding:
            return (
                f"timing each call of PID {rank.pid} would cost it {governor.cost_ratio:.1%}, "
                f"so that is done for {governor.window_s} s in every {governor.period_s}"
            )
        return ""

    def _send_schedule(self, link: _GovernedLink) -> None:
        watch = wire.Watch(
            period_ns=link.governor.period_s * NS_PER_S,
            open_ns=link.governor.window_s * NS_PER_S,
            # Rounded to 10 ms, so that a small correction does not cause a new order.
            utc_correction_ns=round(self.utc_correction_ns, -7),
        )
        if watch != link.watch and link.order(wire.MessageKind.WATCH, watch):
            link.watch = watch
