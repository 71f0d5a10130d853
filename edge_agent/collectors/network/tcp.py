"""Traffic, round trips and retransmits on each rank's own TCP connections."""

import socket
from collections import defaultdict

from edge_agent.collector import Collector, Health, Rank, Roots, Tick
from edge_agent.collectors.network import sock_diag
from edge_agent.collectors.sampling import Rates, ReadSchedule, Samples
from edge_agent.discovery import procfs
from edge_agent.support.clock import NS_PER_S
from rankwatch.v1 import measures_pb2 as m

# A dump walks every connection of the machine, so its cost grows with the node's load.
_PERIOD_S = 2.0
_CPU_RATIO = 0.002
# Descriptors are cached. A descriptor that was closed and reused can go unnoticed for this long.
_RELIST_NS = 60 * NS_PER_S
_SOCKET = "socket:["


class TcpCollector(Collector):
    """Queries the kernel in each rank's network namespace. It never touches a connection."""

    name = "tcp"

    def __init__(self, roots: Roots, schedule: ReadSchedule | None = None) -> None:
        self._proc = str(roots.proc)
        self._schedule = schedule or ReadSchedule(_PERIOD_S, _CPU_RATIO)
        self._rates = Rates()
        self._health = Health()
        self._channels: dict[str, socket.socket] = {}
        # By descriptor: a socket's inode, or 0 for another file.
        self._inodes: dict[Rank, dict[str, int]] = {}
        self._listed_ns = 0

    def collect(self, tick: Tick) -> Health:
        if not tick.ranks:
            # An open channel keeps a finished job's namespace alive.
            self.close()
            self._health = Health()
        elif self._schedule.due(tick.end_ns):
            with self._schedule.charging(tick.end_ns):
                self._health = self._read(tick)
        return self._health

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()

    def _read(self, tick: Tick) -> Health:
        self._rates.begin(tick.end_ns)
        if tick.end_ns - self._listed_ns > _RELIST_NS:
            self._inodes, self._listed_ns = {}, tick.end_ns
        self._inodes = {rank: self._list(rank) for rank in tick.ranks}
        namespaces = defaultdict(list)
        for rank in tick.ranks:
            if namespace := procfs.link(f"{self._proc}/{rank.pid}/ns/net"):
                namespaces[namespace].append(rank)
        for namespace in self._channels.keys() - namespaces.keys():
            self._channels.pop(namespace).close()
        health = Health()
        for namespace, ranks in namespaces.items():
            try:
                found = self._dump(namespace, ranks)
            except OSError as error:
                if channel := self._channels.pop(namespace, None):
                    channel.close()
                advice = (
                    "run as root" if isinstance(error, PermissionError) else "it needs the tcp_diag module"
                )
                detail = f"no TCP figures for process {ranks[0].pid} ({error.strerror or error}): {advice}"
                health = Health.degraded(detail)
                continue
            for rank in ranks:
                own = {inode: found[inode] for inode in self._inodes[rank].values() if inode in found}
                tick.ranks[rank].samples.update(self._summarise(own))
        return health

    def _list(self, rank: Rank) -> dict[str, int]:
        known, files = self._inodes.get(rank, {}), f"{self._proc}/{rank.pid}/fd"
        descriptors = procfs.names(files)
        if len(descriptors) == len(known) and all(map(known.__contains__, descriptors)):
            return known
        # A starting job reuses the numbers of closed files for sockets, so after any change read them all.
        targets = {fd: procfs.link(f"{files}/{fd}") for fd in descriptors}
        return {fd: int(to[len(_SOCKET) : -1]) if to.startswith(_SOCKET) else 0 for fd, to in targets.items()}

    def _dump(self, namespace: str, ranks: list[Rank]) -> dict[int, sock_diag.Connection]:
        inodes = {inode for rank in ranks for inode in self._inodes[rank].values()} - {0}
        if not inodes:
            return {}
        if namespace not in self._channels:
            ours = namespace == procfs.link("/proc/thread-self/ns/net")
            path = None if ours else f"{self._proc}/{ranks[0].pid}/ns/net"
            self._channels[namespace] = sock_diag.open_in(path)
        return sock_diag.connections(self._channels[namespace], inodes)

    def _summarise(self, connections: dict[int, sock_diag.Connection]) -> Samples:
        measured, retransmits, segments, weighted_rtt_us, sent_bytes = False, 0.0, 0.0, 0.0, 0.0
        for inode, connection in connections.items():
            resent = self._rates.per_s(-inode, connection.retransmits)
            sent = self._rates.per_s(inode, connection.segments)
            sent_bytes += self._rates.per_s((inode, "bytes"), connection.sent_bytes) or 0.0
            if resent is not None and sent is not None:
                measured = True
                retransmits += resent
                segments += sent
                # Weight by traffic, because an idle connection's round-trip time is old.
                weighted_rtt_us += sent * connection.rtt_us
        if not measured:
            return {}
        samples: Samples = {
            m.MEASURE_TCP_RETRANSMITS_PER_S: retransmits,
            m.MEASURE_TCP_TRANSMIT_BYTES_PER_S: sent_bytes,
        }
        if segments:
            samples[m.MEASURE_TCP_RTT_S] = weighted_rtt_us / segments / 1e6
            samples[m.MEASURE_TCP_RETRANSMIT_RATIO] = min(retransmits / segments, 1.0)
        return samples
