"""Finds the ranks on this node, and the job that each belongs to."""

from collections.abc import Iterable, Mapping

from edge_agent.collector import Rank, Roots
from edge_agent.discovery.identity import Identities, Identity, digest
from edge_agent.discovery.rank_finder import RankFinder, Worker
from edge_agent.discovery.scope import Scope
from edge_agent.discovery.table import Process, ProcessTable
from edge_agent.kubernetes.annotations import Profiling
from edge_agent.kubernetes.pods import KnownPod
from edge_agent.kubernetes.watch import PodWatch

# How long a rank waits for the API server to list its pod. That usually happens before the pod starts.
_VERIFYING_S = 10.0
# A rank that moves to another job is absent for this many scans, so that collectors see it end and begin.
_MOVING_SCANS = 2


class Discovery:
    """Follows the process table. A rank keeps its number and, once its pod is verified, its job."""

    def __init__(
        self,
        roots: Roots,
        *,
        node: str,
        cluster: str = "",
        only_tree: int | None = None,
        scope: Scope | None = None,
        pods: PodWatch | None = None,
    ) -> None:
        self._table = ProcessTable(roots, only_tree)
        self._identities = Identities(roots, node, cluster)
        self._finder = RankFinder()
        self._scope = scope or Scope()
        self._watch = pods
        self._pods: Mapping[str, KnownPod] | None = None
        self._known: dict[Process, Identity] = {}
        self._verifying_until_s: dict[Process, float] = {}
        self._moving_scans: dict[Process, int] = {}
        self._ranks: dict[Process, Rank] = {}
        self._pod_uids: dict[Rank, str] = {}

    def scan(self, gpu_pids: Iterable[int] = ()) -> list[Rank]:
        """Return the living ranks, given the processes that hold GPU memory. Call it about once a second."""
        changed = self._table.refresh(frozenset(gpu_pids), self._ranks)
        if self._watch and (pods := self._watch.pods) is not self._pods:
            self._pods, changed = pods, True
        if changed or self._finder.undecided or self._verifying_until_s or self._moving_scans:
            now_s = self._table.now_s
            self._verifying_until_s = {p: end for p, end in self._verifying_until_s.items() if end > now_s}
            self._moving_scans = {p: left - 1 for p, left in self._moving_scans.items() if left > 1}
            workers = sorted(self._finder.assign(self._table), key=lambda worker: worker.rank)
            self._known = {worker.process: self._identify(worker) for worker in workers}
            held = self._verifying_until_s.keys() | self._moving_scans.keys()
            ranks = {worker.process: self._rank(worker) for worker in workers if worker.process not in held}
            self._pod_uids = {rank: pod.uid for p, rank in ranks.items() if (pod := self._known[p].pod)}
            self._ranks = {process: rank for process, rank in ranks.items() if self._is_watched(rank)}
        return list(self._ranks.values())

    def profiling(self, rank: Rank) -> Profiling:
        """Return what the annotations of the rank's pod asked for at the last scan. Any thread may call."""
        pod = (self._pods or {}).get(self._pod_uids.get(rank, ""))
        return pod.profiling if pod else Profiling()

    def _identify(self, worker: Worker) -> Identity:
        process = worker.process
        identity = self._known.get(process)
        if identity is None:
            identity = self._identities.of(worker, self._pods)
            if self._watch and identity.pod and not identity.pod.known:
                self._verifying_until_s[process] = self._table.now_s + _VERIFYING_S
        elif identity.pod and not identity.pod.known and identity.pod.uid in (self._pods or {}):
            identity = self._identities.of(worker, self._pods)
            self._verifying_until_s.pop(process, None)
            if process in self._ranks:
                self._moving_scans[process] = _MOVING_SCANS
        return identity

    def _is_watched(self, rank: Rank) -> bool:
        if self._watch and self._watch.annotated_only and not self.profiling(rank).enabled:
            return False
        return self._scope.includes(rank)

    def _rank(self, worker: Worker) -> Rank:
        process = worker.process
        identity = self._known[process]
        return Rank(
            pid=process.pid,
            incarnation=int(digest(self._identities.boot_id, process.pid, process.stat.start_ticks), 16),
            rank=worker.rank,
            job=identity.job,
            uid=process.uid,
            labels=identity.labels,
            environment=worker.environment,
            helper_pids=tuple(helper.pid for helper in self._finder.helpers_of(process)),
        )
