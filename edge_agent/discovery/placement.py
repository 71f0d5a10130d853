"""Gives a worker its true rank and rendezvous, where no launcher put them in its first environment.

The sources are the worker's process group, as the collectors see it; the variables that it has set since it
started; its connection to the rendezvous; and what Lightning, Ray Train and JAX show of themselves.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from edge_agent.collector import Membership
from edge_agent.discovery import connections, jax, ray
from edge_agent.discovery.connections import Address, Server
from edge_agent.discovery.environment import Place, assigned_rank, number
from edge_agent.discovery.rank_finder import START_ORDER, Worker
from edge_agent.discovery.table import Process, ProcessTable

# Long enough to attach to a worker and see one of its collectives. After that, its number is a guess.
HOLD_S = 20.0
# Reading a worker's sockets and memory takes some milliseconds, so it is not done at every scan.
_LOOK_EVERY_S = 4.0
# torch's name for the group of all ranks.
_WORLD_GROUP = "0"

# Given a process's folder in /proc, returns the kept keys of the environment that it has now.
VariableReader = Callable[[str], Mapping[str, str]]


@dataclass
class _Evidence:
    """What is known of one worker. Nothing is forgotten, so a peer's death changes no rank or job."""

    held_until_s: float = 0.0
    looked_s: float | None = None
    had_group: bool = False
    family_size: int = 1
    # From its framework, from its own variables, and from its process group.
    stated: Place | None = None
    in_variables: Place | None = None
    in_group: Place | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    server: Server | None = None
    train_run: ray.TrainRun | None = None
    # Its number among the workers on this node that share its rendezvous, if nothing better is known.
    guess: int | None = None

    @property
    def place(self) -> Place | None:
        if self.stated and self.stated.size:
            return self.stated
        if self.stated:
            sizes = (each.size for each in (self.in_group, self.in_variables) if each)
            return Place.checked(self.stated.rank, max(sizes, default=0)) or self.stated
        return self.in_group or self.in_variables


class Placements:
    """Holds a worker back for `hold_s` while its place is unknown."""

    def __init__(self, hold_s: float, read_variables: VariableReader | None) -> None:
        self._hold_s = hold_s
        self._read_variables = read_variables
        self._evidence: dict[Process, _Evidence] = {}
        self.held: set[Process] = set()
        # Those whose rank or job size may still turn up. The held workers are among them.
        self.incomplete: set[Process] = set()
        # Workers that have peers outside their own process tree, and only a guessed number.
        self.misplaced: list[Process] = []

    def take_groups(self, groups: Mapping[int, Collection[Membership]]) -> bool:
        """Take the memberships that the collectors saw, by PID. Return whether they say anything new."""
        changed = False
        for process, evidence in self._evidence.items():
            place = _in_groups(process, evidence, groups.get(process.pid, ()))
            if place and place.size > (evidence.in_group.size if evidence.in_group else 0):
                evidence.in_group, evidence.looked_s, changed = place, None, True
        return changed

    def place(
        self, workers: Sequence[Worker], sizes: Mapping[Process, int], table: ProcessTable
    ) -> list[Worker]:
        """Return the workers with their best known places. `sizes` counts the ranks of each family."""
        peers = _peers(table)
        open_workers = [each for each in workers if each.guessed or each.process in peers]
        self._evidence = {
            each.process: self._evidence.get(each.process) or _Evidence() for each in open_workers
        }
        for worker in open_workers:
            evidence = self._evidence[worker.process]
            evidence.family_size = max(evidence.family_size, sizes.get(worker.root, 1))
            evidence.stated = evidence.stated or peers.get(worker.process)
            self._look(worker, evidence, table.now_s)
        self._drop_shared_variables(open_workers)
        unplaced = [each for each in open_workers if not self._evidence[each.process].place]
        self.incomplete = {
            process
            for process, each in self._evidence.items()
            if table.now_s < each.held_until_s and not (each.place and each.place.size)
        }
        self.held = {each.process for each in unplaced} & self.incomplete
        self._guess([each for each in unplaced if not each.launcher])
        return [self._placed(worker) for worker in workers]

    def _look(self, worker: Worker, evidence: _Evidence, now_s: float) -> None:
        process, looked_s = worker.process, evidence.looked_s
        is_due = looked_s is None or (process in self.incomplete and now_s - looked_s >= _LOOK_EVERY_S)
        group_is_new = process.has_group and not evidence.had_group
        if not (is_due or group_is_new):
            return
        evidence.looked_s, evidence.had_group = now_s, process.has_group
        is_ray = ray.is_worker(process.arguments)
        if is_ray and (logged := ray.read_train_log(process.folder, process.uid)):
            evidence.train_run, evidence.stated = logged
        elif process.has_jax and (note := jax.probe_note(process.folder)):
            evidence.stated, evidence.server = note[0], Server(note[1])
        elif process.has_jax and not is_ray:
            stated = jax.stated_place(process.arguments, process.environment)
            if not evidence.server and (stated or process.has_group):
                evidence.server = connections.jax_coordinator(process.folder)
                evidence.stated = stated if evidence.server else None
        elif group_is_new or not evidence.server or evidence.server.is_doubtful:
            # Before it had a group, another connection may have been taken for the store.
            evidence.server = connections.torch_store(process.folder)
        # Jobs set their variables before they form a group. Only Ray Train v1 sets them afterwards.
        may_be_set = group_is_new or (is_ray and process.has_group)
        if may_be_set and self._read_variables and not (evidence.stated and evidence.stated.size):
            evidence.variables = self._read_variables(process.folder) or evidence.variables
            given = assigned_rank(evidence.variables)
            if given and given != assigned_rank(process.environment):
                evidence.in_variables = Place(given.rank, given.world_size)
        if not evidence.held_until_s and _should_wait(worker, evidence.server):
            evidence.held_until_s = now_s + self._hold_s

    def _drop_shared_variables(self, workers: Sequence[Worker]) -> None:
        """If several workers of a family have set one rank, it is their parent's, such as a node's number."""
        counts = Counter((each.root, self._evidence[each.process].in_variables) for each in workers)
        for worker in workers:
            evidence = self._evidence[worker.process]
            if counts[worker.root, evidence.in_variables] > 1:
                evidence.in_variables = None

    def _guess(self, unplaced: Sequence[Worker]) -> None:
        """Number the workers of separate families that share a rendezvous: its owner, then by start order."""
        sharing: dict[tuple[str, Address], list[Process]] = defaultdict(list)
        roots = {worker.process: worker.root for worker in unplaced}
        for process in roots:
            if process.has_group and (server := self._evidence[process].server):
                sharing[process.network, server.address].append(process)
        self.misplaced = []
        for processes in sharing.values():
            processes.sort(key=lambda process: (process.stat.start_ticks, process.pid))
            known = [self._evidence[process] for process in processes]
            if all(each.server and each.server.is_doubtful for each in known):
                continue
            taken = {each.guess for each in known} - {None}
            are_apart = bool(taken) or len({roots[process] for process in processes}) > 1
            if are_apart or any(each.server and each.server.is_remote for each in known):
                self.misplaced += [process for process in processes if process not in self.held]
            if are_apart and not self.held.issuperset(processes):
                self.held.difference_update(processes)
                free = (rank for rank in range(len(known) + len(taken)) if rank not in taken)
                for each in sorted(known, key=lambda each: not (each.server and each.server.is_own)):
                    each.guess = next(free) if each.guess is None else each.guess

    def _placed(self, worker: Worker) -> Worker:
        evidence = self._evidence.get(worker.process)
        if evidence is None:
            return worker
        place = evidence.place
        if place is None:
            if evidence.guess is None:
                return worker
            return worker._replace(
                rank=evidence.guess, launcher=START_ORDER, environment=_with_rendezvous(worker, evidence)
            )
        placed = worker._replace(rank=place.rank, world_size=place.size, train_run=evidence.train_run)
        if worker.launcher or (place.size == evidence.family_size and not evidence.train_run):
            return placed
        if 0 < place.size < evidence.family_size:
            # The family has several groups, as a server with replicas does. It stays one job.
            return worker
        return placed._replace(launcher="torch", environment=_with_rendezvous(worker, evidence))


def _should_wait(worker: Worker, server: Server | None) -> bool:
    """Return whether the worker may have peers that no launcher has named."""
    process = worker.process
    if process.is_peer:
        return True
    if worker.launcher or (process.has_group and server and server.is_private):
        return False
    return process.has_group or ray.is_worker(process.arguments) or bool(server and not server.is_doubtful)


def _with_rendezvous(worker: Worker, evidence: _Evidence) -> dict[str, str]:
    """Return the worker's environment, with the address at which it met its peers."""
    environment = {**worker.environment, **evidence.variables}
    if (server := evidence.server) and not (
        "MASTER_ADDR" in environment and environment.get("MASTER_PORT") == server.address.port
    ):
        environment["MASTER_ADDR"], environment["MASTER_PORT"] = server.address
    return environment


def _peers(table: ProcessTable) -> dict[Process, Place]:
    """Return the places of the scripts that started their own peers, and of those peers."""
    started: dict[Process, list[Process]] = defaultdict(list)
    for process in table.processes.values():
        if process.is_peer and (parent := table.processes.get(process.stat.parent)) and parent.has_group:
            started[parent].append(process)
    places = {}
    for parent, children in started.items():
        # Data-loader workers may inherit the same variables, but they join no group.
        if not any(child.has_group for child in children):
            continue
        local_ranks = {parent: 0} | {each: number(each.environment, "LOCAL_RANK") or 0 for each in children}
        environment = children[0].environment
        first = (number(environment, "NODE_RANK") or 0) * (max(local_ranks.values()) + 1)
        for process, local_rank in local_ranks.items():
            if place := Place.checked(first + local_rank, number(environment, "WORLD_SIZE") or 0):
                places[process] = place
    return places


def _in_groups(process: Process, evidence: _Evidence, memberships: Iterable[Membership]) -> Place | None:
    """Return the place in torch's group of all ranks. JAX marks no group as that, so take its largest."""
    counts_devices = jax.has_several_cpus({**process.environment, **evidence.variables})
    telling = (
        each
        for each in memberships
        if each.group == _WORLD_GROUP or ((process.has_jax or each.source == "xla") and not counts_devices)
    )
    largest = max(telling, key=lambda each: each.group_size, default=None)
    return Place.checked(largest.group_rank, largest.group_size) if largest and largest.group_size else None
