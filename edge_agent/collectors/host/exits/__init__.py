"""When and how each rank ended, and whether it was asked to stop. The agent is not the ranks' parent.

| Source | Needs | Gives |
|---|---|---|
| `tracepoints` | root, BTF and the host's PID namespace | the status, the exact time, and stop signals |
| `pidfds` | Linux 5.3 | a close time; the status from Linux 6.15, and before that if the parent is slow |
| `process_status` | nothing | the tick; the status if the process is still exiting at the tick |
"""

import os
from contextlib import suppress
from dataclasses import dataclass

from edge_agent.collector import Health, IntrusiveCollector, Rank, RankReading, Roots, Tick
from edge_agent.collectors.host.exits import process_status
from edge_agent.collectors.host.exits.pidfds import Pidfds
from edge_agent.collectors.host.exits.process_status import Ended, Watched
from edge_agent.collectors.host.exits.tracepoints import Tracepoints, UnavailableError
from edge_agent.discovery import procfs
from edge_agent.support.clock import NS_PER_S
from rankwatch.v1.events_pb2 import Exit

# A job installs its signal handlers once, but may do so long after it has started.
_HANDLERS_EVERY_NS = 5 * NS_PER_S
# A job that is still running after this time did not stop for the signal.
_SIGNAL_KEPT_NS = 600 * NS_PER_S
# Ray ends its workers with this status, even after a good run. An exception does not end them.
_RAY_KILL_STATUS = 1
_LIMITS = "some crashes cannot be told from a preemption, and an exit status may be missed"


@dataclass
class _Rank:
    process: Watched
    ended: Ended | None = None
    oom_kill: bool = False
    handles_stop: bool = False
    handlers_due_ns: int = 0


class ExitCollector(IntrusiveCollector):
    """It must run after the cgroup collector, which sees the OOM killer."""

    name = "exits"

    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._ranks: dict[Rank, _Rank] = {}
        self._tracepoints: Tracepoints | None = None
        # Why there are no tracepoints. It is empty if they work, and None before the first try.
        self._refusal: str | None = None
        self._pidfds = Pidfds()
        # System calls read a PID in the agent's own namespace.
        self._same_pids = procfs.link(f"{roots.proc}/self") == str(os.getpid())

    def collect(self, tick: Tick) -> Health:
        self._attach(wanted=bool(tick.ranks))
        self._ranks = {
            rank: self._ranks.get(rank) or _Rank(process_status.find(self._roots, rank.pid))
            for rank in tick.ranks
        }
        processes = {each.process for each in self._ranks.values()}
        if self._tracepoints:
            self._tracepoints.watch(processes)
        self._pidfds.watch(processes if self._same_pids and not self._tracepoints else set())
        for rank, reading in tick.ranks.items():
            self._read(self._ranks[rank], reading, tick)
        if self.detached:
            return Health.degraded(f"detached, so {_LIMITS}")
        return Health.degraded(f"{self._refusal}. Until then, {_LIMITS}") if self._refusal else Health()

    def _attach(self, *, wanted: bool) -> None:
        """Keep the tracepoints only while there are ranks. Try them once before, for the health."""
        if not (self._tracepoints or self._refusal or self.detached) and (wanted or self._refusal is None):
            try:
                self._tracepoints, self._refusal = Tracepoints(self._roots), ""
            except UnavailableError as error:
                self._refusal = str(error)
        if self._tracepoints and (self.detached or not wanted):
            self._tracepoints.close()
            self._tracepoints = None

    def _read(self, rank: _Rank, reading: RankReading, tick: Tick) -> None:
        # This comes first. Once it shows that the process is gone, the other sources have their last word.
        shown = process_status.read(rank.process)
        if self._tracepoints:
            seen, signalled_ns = self._tracepoints.read(rank.process)
            if signalled_ns is not None and tick.end_ns - signalled_ns < _SIGNAL_KEPT_NS:
                reading.stop_signal_ns = signalled_ns
        else:
            seen = self._pidfds.read(rank.process)
            if not shown.is_exiting and tick.end_ns >= rank.handlers_due_ns:
                rank.handlers_due_ns = tick.end_ns + _HANDLERS_EVERY_NS
                with suppress(OSError):
                    rank.handles_stop = process_status.handles_stop_signal(rank.process)
        if seen and not (seen.code or shown.is_gone):
            # Only a thread has ended.
            seen = None
        if not (rank.ended or seen or shown.is_gone or shown.code):
            return
        rank.ended = _merged(rank.ended, seen, process_status.ended_within(tick, shown.code))
        rank.oom_kill |= reading.out_of_memory
        code = rank.ended.code
        status = os.WEXITSTATUS(code) if code is not None and os.WIFEXITED(code) else None
        reading.exit = Exit(
            time_ns=rank.ended.time_ns,
            error_ns=rank.ended.error_ns,
            status=status,
            signal=os.WTERMSIG(code) if code is not None and os.WIFSIGNALED(code) else 0,
            oom_kill=rank.oom_kill,
            stop_signal_unknown=rank.handles_stop and not self._tracepoints,
            was_stopped=rank.ended.killed_by_kernel
            or (rank.process.is_ray_worker and status == _RAY_KILL_STATUS),
        )

    def close(self) -> None:
        if self._tracepoints:
            self._tracepoints.close()
        self._pidfds.close()


def _merged(*sightings: Ended | None) -> Ended:
    """Take the first time and the first known code, from sightings that are in order of preference."""
    known = [each for each in sightings if each]
    return known[0]._replace(code=next((each.code for each in known if each.code is not None), None))
