"""Decides which processes are ranks, and which are their launchers or helpers.

A family is a tree of processes that share one rank from a launcher, or that have none.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from edge_agent.discovery import commands, procfs, ray
from edge_agent.discovery.environment import AssignedRank, number, read_nccl_conf
from edge_agent.discovery.table import Process, ProcessTable, read_arguments
from rankwatch._internal.model.batches import MAX_RANKS

# Workers without an assigned rank are numbered by start order, so all must be known first. They start within
# seconds of each other. After this wait, a sibling that does no work is not counted as a worker.
_SETTLE_S = 10.0
# A sibling that is older than this is not still starting, so an agent that arrives mid-run does not wait.
_STARTING_S = 120.0
# A parent starts its workers one after another, so a worker younger than this may not be the last.
_START_GAP_S = 1.0

# The `launcher` of workers that share a rendezvous, but whose numbers hold only on this node.
START_ORDER = "start order"

_Lineage = Mapping[Process, tuple[Process, ...]]


class Worker(NamedTuple):
    """A process that is a rank, with everything needed to identify its job."""

    process: Process
    rank: int
    # Zero when unknown.
    world_size: int
    # The kind of launcher whose numbering spans nodes; empty where the job is one process tree.
    launcher: str
    # The top of its family. That is the process itself, if a launcher gave it its own rank.
    root: Process
    ancestors: tuple[Process, ...]
    environment: Mapping[str, str]
    # Its number comes from the order in which its family started. `Placements` looks for the true one.
    guessed: bool
    # The root of the job's first attempt.
    first_root: Process
    train_run: ray.TrainRun | None = None


class RankFinder:
    """Finds the ranks, and remembers the number that it gave to each."""

    def __init__(self) -> None:
        self._workers: dict[Process, Worker] = {}
        self._helpers: dict[Process, list[Process]] = {}
        self._waiting_since_s: dict[Process, float] = {}
        # As of the last `assign`: the ranks of each family by its root, including those that still wait.
        self.chosen: dict[Process, list[Process]] = {}
        self.orphans: set[Process] = set()

    @property
    def undecided(self) -> bool:
        """Whether some workers are waiting for their siblings."""
        return bool(self._waiting_since_s)

    def helpers_of(self, process: Process) -> list[Process]:
        """Return a rank's descendants that are not ranks."""
        return self._helpers.get(process, [])

    def assign(self, table: ProcessTable) -> list[Worker]:
        lineage = {process: tuple(table.ancestors(process)) for process in table.processes.values()}
        # A helper whose rank has died must not become a rank itself.
        former_helpers = {helper for helpers in self._helpers.values() for helper in helpers}
        orphans = [p for p in former_helpers if p in lineage and self._workers.keys().isdisjoint(lineage[p])]
        families: dict[Process, list[Process]] = defaultdict(list)
        for process, ancestors in lineage.items():
            if process.recognised and not process.loads_data and not commands.is_launcher(process.arguments):
                families[_root(process, ancestors)].append(process)

        previous, waited = self._workers, self._waiting_since_s
        self._workers, self._waiting_since_s, self.chosen = {}, {}, {}
        self.orphans = excluded = {orphan for orphan in orphans if not orphan.has_group}
        for root, family in families.items():
            members = [process for process in family if process not in excluded]
            self.chosen[root] = chosen = _choose(root, members, lineage) or _named(members, lineage)
            self._workers |= {process: previous[process] for process in chosen if process in previous}
            if fresh := [process for process in chosen if process not in previous]:
                since_s = waited.get(root, table.now_s)
                if table.now_s - since_s < _SETTLE_S and _more_may_come(root, chosen, table):
                    self._waiting_since_s[root] = since_s
                else:
                    self._number(root, chosen, fresh, lineage)

        self._helpers = defaultdict(list)
        for process, ancestors in lineage.items():
            if process not in self._workers:
                owner = next((ancestor for ancestor in ancestors if ancestor in self._workers), None)
                if owner or process in excluded:
                    self._helpers[owner or process].append(process)
        return list(self._workers.values())

    def _number(self, root: Process, chosen: list[Process], fresh: list[Process], lineage: _Lineage) -> None:
        first, world_size, launcher = _numbering(root, len(chosen))
        taken = {self._workers[process].rank for process in chosen if process in self._workers}
        free = (rank for rank in itertools.count(first) if rank not in taken)
        for process, rank in zip(fresh, free, strict=False):
            if rank < MAX_RANKS and world_size <= MAX_RANKS:
                # Setting a process title overwrites the environment, so fall back on the root's.
                environment = read_nccl_conf(process.folder) | root.environment | process.environment
                is_given = root.assigned or commands.title_position(process.arguments) is not None
                guessed = process.is_peer or not is_given
                self._workers[process] = Worker(
                    process, rank, world_size, launcher, root, lineage[process], environment, guessed, root
                )


def _root(process: Process, ancestors: tuple[Process, ...]) -> Process:
    """Return the top process of the family that `process` belongs to."""
    root = process
    if process.assigned:
        above = next((ancestor for ancestor in ancestors if ancestor.recognised), None)
        if above and above.has_group and not process.has_group and _may_pass_on(above, process.assigned):
            return _root(above, ancestors[ancestors.index(above) + 1 :])
        for ancestor in ancestors:
            if ancestor.recognised:
                if ancestor.assigned != process.assigned or commands.is_launcher(ancestor.arguments):
                    break
                root = ancestor
        return root
    for index, ancestor in enumerate(ancestors):
        if not _is_part_of(root, ancestor):
            break
        root = ancestor
        if root.assigned:
            return _root(root, ancestors[index + 1 :])
    return root


def _may_pass_on(parent: Process, inherited: AssignedRank) -> bool:
    """Return whether a rank may have set these variables for itself, so that its helpers start with them."""
    return parent.assigned is None or parent.assigned.rank == inherited.rank


def _is_part_of(child: Process, parent: Process) -> bool:
    """Return whether the child is the parent's worker, not a separate program as in a shell or notebook."""
    if parent.recognised:
        has_local_rank = "LOCAL_RANK" in child.environment
        return child.stat.forked or child.retitled or has_local_rank or commands.is_spawned(child.arguments)
    if child.retitled or commands.is_spawned(child.arguments):
        interpreter = procfs.link(f"{child.folder}/exe")
        return bool(interpreter) and interpreter == procfs.link(f"{parent.folder}/exe")
    return False


def _choose(root: Process, family: list[Process], lineage: _Lineage) -> list[Process]:
    """Return the ranks of a family, in the order of their numbers."""
    family.sort(key=lambda process: (process.stat.start_ticks, process.pid))
    has_peers = any(process.is_peer and process.has_group for process in family)
    if root.assigned and root.has_group and root in family and not has_peers:
        return [root]
    positions = {p: at for p in family if (at := commands.title_position(p.arguments)) is not None}
    if positions:
        # vLLM starts its workers in order, and they all have one title until their groups exist.
        are_distinct = len(set(positions.values())) == len(positions)
        return sorted(positions, key=positions.__getitem__) if are_distinct else list(positions)
    above_a_group = {ancestor for process in family if process.has_group for ancestor in lineage[process]}
    working = {p for p in family if p.has_group or (p.holds_gpu and p not in above_a_group)}
    if working:
        # A worker's descendant that only holds GPU memory is a compiler or a decoder, not a rank.
        return [p for p in family if p.has_group or (p in working and working.isdisjoint(lineage[p]))]
    if not root.assigned:
        # Find the workers of a server that has no GPU and no process group, but sets its own titles.
        titled = [p for p in family if p.retitled and not p.stat.forked and p is not root]
        return [p for p in titled if not any(p in lineage[other] for other in titled)]
    # A worker of Ray gets its title and its peers only after it has loaded torch.
    if root not in family or ray.is_worker(root.arguments):
        return []
    launched = (p for p in lineage if p.assigned not in (None, root.assigned) or ray.is_worker(p.arguments))
    return [] if any(root in lineage[p] for p in launched) else [root]


def _named(family: list[Process], lineage: _Lineage) -> list[Process]:
    """Return the topmost processes that `--watch` names, unless they belong to a job already."""

    def is_worker(process: Process) -> bool:
        return process.has_group or process.holds_gpu or bool(process.assigned)

    return [
        process
        for process in family
        if process.named
        and not any(ancestor.named or is_worker(ancestor) for ancestor in lineage[process])
        and not any(is_worker(other) and process in lineage[other] for other in lineage)
    ]


def _more_may_come(root: Process, chosen: list[Process], table: ProcessTable) -> bool:
    children = [process for process in chosen if process is not root]
    if any(table.age_s(process) < _START_GAP_S for process in children):
        return True
    positions = {position for process in children if (position := commands.title_position(process.arguments))}
    if positions and len(positions) < math.prod(max(axis) + 1 for axis in zip(*positions, strict=True)):
        return True
    parents = {process.stat.parent for process in children}
    return any(
        process.stat.parent in parents
        and process not in chosen
        and not process.loads_data
        and table.age_s(process) < _STARTING_S
        and (process.recognised or commands.is_spawned(read_arguments(process)))
        for process in table.processes.values()
    )


def _numbering(root: Process, workers: int) -> tuple[int, int, str]:
    """Return a family's first rank, the job's size and its kind of launcher."""
    environment = root.environment
    if given := root.assigned:
        # If several workers share one assigned rank, that rank is the number of the node.
        return given.rank * workers, given.world_size * workers, given.launcher
    node = number(environment, "NODE_RANK")
    if node is None:
        node = number(environment, "PET_NODE_RANK")
    if node is not None and "MASTER_ADDR" in environment:
        return node * workers, 0, "torch"
    return 0, 0, ""
