"""Finds the ranks on this node, and the job that each belongs to."""

from collections.abc import Collection, Iterable, Mapping

from edge_agent.collector import Health, Membership, Rank, Roots
from edge_agent.discovery import unwatched
from edge_agent.discovery.identity import Identities, Identity, digest
from edge_agent.discovery.placement import Placements, VariableReader
from edge_agent.discovery.rank_finder import RankFinder, Worker
from edge_agent.discovery.restarts import Restarts
from edge_agent.discovery.scope import Scope
from edge_agent.discovery.table import Process, ProcessTable
from edge_agent.kubernetes.annotations import Profiling
from edge_agent.kubernetes.pods import KnownPod
from edge_agent.kubernetes.watch import PodWatch
from rankwatch._internal.model.limits import MAX_UNWATCHED
from rankwatch.v1.events_pb2 import UnwatchedProcess

# How long a rank waits for the API server to list its pod. That usually happens before the pod starts.
_VERIFYING_S = 10.0
# A rank that gets another job or number is absent for this many scans, so collectors see it end and begin.
_MOVING_SCANS = 2
# Every batch carries the health's detail, so it must be short.
_MAX_NOTES = 3


class Discovery:
    """Follows the process table. A rank keeps its number and its job, unless they turn out to be wrong.

    With `hold_s`, a worker whose rank is unknown stays in `pending` for that long. The caller should watch
    its collectives meanwhile, and pass its memberships to `scan`.
    """

    def __init__(
        self,
        roots: Roots,
        *,
        node: str,
        cluster: str = "",
        only_tree: int | None = None,
        scope: Scope | None = None,
        pods: PodWatch | None = None,
        hold_s: float = 0.0,
        read_variables: VariableReader | None = None,
    ) -> None:
        self._scope = scope or Scope()
        self._table = ProcessTable(roots, only_tree, self._scope.watches)
        self._sees_whole_node = only_tree is None
        self._identities = Identities(roots, node, cluster)
        self._finder = RankFinder()
        self._restarts = Restarts()
        self._placements = Placements(hold_s, read_variables)
        self._watch = pods
        self._pods: Mapping[str, KnownPod] | None = None
        self._known: dict[Process, tuple[Worker, Identity]] = {}
        self._verifying_until_s: dict[Process, float] = {}
        self._moving_scans: dict[Process, int] = {}
        self._ranks: dict[Process, Rank] = {}
        self._pending: dict[Process, Rank] = {}
        self._pod_uids: dict[Rank, str] = {}
        self._unwatched: list[UnwatchedProcess] = []
        self._unseen_gpu_pids: set[int] = set()
        self._foreign_gpu_pids: set[int] = set()

    def scan(
        self, gpu_pids: Iterable[int] = (), groups: Mapping[int, Collection[Membership]] | None = None
    ) -> list[Rank]:
        """Return the living ranks, given the processes that hold GPU memory. Call it about once a second."""
        on_gpu = frozenset(gpu_pids)
        changed = self._table.refresh(on_gpu, self._ranks.keys() | self._pending.keys())
        changed |= self._placements.take_groups(groups or {})
        if self._watch and (pods := self._watch.pods) is not self._pods:
            self._pods, changed = pods, True
        is_waiting = self._finder.undecided or self._placements.incomplete or self._verifying_until_s
        if changed or is_waiting or self._moving_scans:
            self._update()
        # The driver may list a process once more after it has ended.
        unseen = on_gpu - self._table.processes.keys() if self._sees_whole_node else set()
        self._foreign_gpu_pids, self._unseen_gpu_pids = self._unseen_gpu_pids & unseen, set(unseen)
        return list(self._ranks.values())

    @property
    def pending(self) -> list[Rank]:
        """The workers that are held back. Their numbers and jobs are guesses, and must not be sent."""
        return list(self._pending.values())

    @property
    def unwatched(self) -> list[UnwatchedProcess]:
        """The processes that look like a job and are not watched, as of the last scan."""
        return [*unwatched.out_of_sight(self._foreign_gpu_pids), *self._unwatched][:MAX_UNWATCHED]

    def health(self) -> Health:
        """Say whether a rank's number is in doubt, or a named process is missing."""
        notes = [
            f"--watch {pid}: the agent sees no such process"
            for pid, start in self._table.named_starts.items()
            if start is None
        ]
        if guessed := [process.pid for process in self._placements.misplaced if process in self._ranks]:
            notes.append(
                f"the rank of PID {min(guessed)} is a guess, and its peers on other nodes are other jobs: "
                "set RANK and WORLD_SIZE before it starts, or start it with `rankwatch run`"
            )
        return Health.degraded("; ".join(notes[-_MAX_NOTES:])) if notes else Health()

    def _update(self) -> None:
        table, now_s = self._table, self._table.now_s
        self._verifying_until_s = {p: end for p, end in self._verifying_until_s.items() if end > now_s}
        self._moving_scans = {p: left - 1 for p, left in self._moving_scans.items() if left > 1}
        workers = sorted(self._place(self._finder.assign(table)), key=lambda worker: worker.rank)
        for worker in workers:
            if worker != self._known[worker.process][0]:
                self._identify(worker)
        self._known = {worker.process: self._known[worker.process] for worker in workers}
        ranks = {worker.process: self._rank(worker) for worker in workers}
        self._pod_uids = {rank: pod.uid for p, rank in ranks.items() if (pod := self._known[p][1].pod)}

        chosen = {process for family in self._finder.chosen.values() for process in family}
        why = dict(unwatched.reasons(table, chosen, self._finder.orphans))
        why |= dict.fromkeys(chosen - ranks.keys(), unwatched.WAITING_FOR_RANK)
        published, self._ranks, self._pending = self._ranks, {}, {}
        for process, rank in ranks.items():
            if reason := self._why_excluded(process):
                why[process] = reason
            elif process in self._moving_scans:
                continue
            elif process in self._placements.held and process not in published:
                self._pending[process], why[process] = rank, unwatched.WAITING_FOR_RANK
            else:
                self._ranks[process] = rank
        self._unwatched = unwatched.describe(why)

    def _place(self, workers: list[Worker]) -> list[Worker]:
        """Find the true ranks. The memory and sockets of a worker that is left out are not read."""
        sizes = {root: len(chosen) for root, chosen in self._finder.chosen.items()}
        watched: list[Worker] = []
        left_out: list[Worker] = []
        for worker in self._restarts.link(workers, sizes, self._table):
            if worker.process not in self._known:
                self._identify(worker)
            before, identity = self._known[worker.process]
            if identity.pod and not identity.pod.known and identity.pod.uid in (self._pods or {}):
                self._verifying_until_s.pop(worker.process, None)
                self._identify(before)
            (left_out if self._why_excluded(worker.process) else watched).append(worker)
        return self._placements.place(watched, sizes, self._table) + left_out

    def profiling(self, rank: Rank) -> Profiling:
        """Return what the annotations of the rank's pod asked for at the last scan. Any thread may call."""
        return self._profiling_of(self._pod_uids.get(rank, ""))

    def _profiling_of(self, pod_uid: str) -> Profiling:
        pod = (self._pods or {}).get(pod_uid)
        return pod.profiling if pod else Profiling()

    def _identify(self, worker: Worker) -> None:
        """Work out the worker's job, and hide a rank for a moment if its job or number has changed."""
        process, identity = worker.process, self._identities.of(worker, self._pods)
        if process not in self._known and self._watch and identity.pod and not identity.pod.known:
            self._verifying_until_s[process] = self._table.now_s + _VERIFYING_S
        if (sent := self._ranks.get(process)) and (sent.job.id, sent.rank) != (identity.job.id, worker.rank):
            self._moving_scans[process] = _MOVING_SCANS
        self._known[process] = worker, identity

    def _why_excluded(self, process: Process) -> str:
        worker, identity = self._known[process]
        if process in self._verifying_until_s:
            return unwatched.WAITING_FOR_POD
        if flag := self._scope.excluding_flag(self._rank(worker)):
            return unwatched.excluded_by(flag)
        pod_uid = identity.pod.uid if identity.pod else ""
        if self._watch and self._watch.annotated_only and not self._profiling_of(pod_uid).enabled:
            return unwatched.NOT_ANNOTATED
        return ""

    def _rank(self, worker: Worker) -> Rank:
        process = worker.process
        _, identity = self._known[process]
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
