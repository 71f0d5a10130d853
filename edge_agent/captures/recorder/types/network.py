"""The type `network`: each collective, and the counters of RDMA ports, TCP and network interfaces."""

from edge_agent.captures.recorder.counters import UNHEALTHY, Counters, Key
from edge_agent.captures.recorder.in_process import collectives
from edge_agent.captures.recorder.outcomes import TypeOutcome
from edge_agent.captures.recorder.types.base import TypeRecorder
from edge_agent.collectors.network.infiniband import InfinibandCollector
from edge_agent.collectors.network.tcp import TcpCollector
from edge_agent.discovery import procfs
from edge_agent.probe.capture_wire import FAILED, NETWORK, OK, PARTIAL, SKIPPED

_FILE = "network.json"
_MAX_INTERFACES = 16


class _NetworkCounters(Counters):
    collectors = InfinibandCollector, TcpCollector
    own_series = ("tcp_",)

    def read_process(self, pid: int) -> dict[Key, float]:
        """Return the traffic of the process's network namespace, which RDMA bypasses."""
        counts = {}
        for line in procfs.read_text(f"{self.proc}/{pid}/net/dev").splitlines()[2:]:
            name, _, numbers = line.rpartition(":")
            if len(fields := numbers.split()) > 8:
                counts[name.strip()] = int(fields[0]), int(fields[8])
        found: dict[Key, float] = {}
        for name in sorted(counts, key=lambda name: -sum(counts[name]))[:_MAX_INTERFACES]:
            for series, count in zip(("network_received", "network_sent"), counts[name], strict=True):
                key = pid, f"{series}_bytes_per_s", name
                if count and (rate := self.rates.per_s(key, count)) is not None:
                    found[key] = rate
        return found


class NetworkRecorder(TypeRecorder):
    """Needs no stage in the probe, which only forwards the reports that it makes for the agent."""

    name = NETWORK
    counters_class = _NetworkCounters

    def wants_probe(self) -> bool:
        return self.run.process.has_torch

    def save(self) -> TypeOutcome:
        run, session, state, notes = self.run, self.run.session, OK, []
        parts = {
            _FILE: self.counters.contents(run),
            collectives.FILE: session.collectives.contents(run.start_ns, run.end_ns) if session else b"",
        }
        if not parts[collectives.FILE] and run.process.is_python and run.process.has_torch:
            state = PARTIAL if run.probe_problem and not run.early_stop else OK
            notes.append(f"No collectives were seen. {run.probe_problem * (state == PARTIAL)}".strip())
        if session and session.collectives.dropped:
            state = PARTIAL
            notes.append(f"{session.collectives.dropped:,} events were too many to keep.")
        for health in map(self.counters.health, ("tcp", "infiniband")):
            if health.state in UNHEALTHY:
                notes.append(f"Some counters are missing: {health.detail}.")
        files = tuple(name for name, contents in parts.items() if contents)
        for name in files:
            run.files.write(name, parts[name])
        if not files:
            return TypeOutcome(
                NETWORK, FAILED if run.early_stop else SKIPPED, run.early_stop or "It uses no network."
            )
        return TypeOutcome(NETWORK, state, " ".join(notes), files)
