"""Groups the stack dumps of several ranks by position, and finds the group that the others wait for."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from profile_analysis.model.frames import Stack, brief, code_location, is_native
from profile_analysis.model.samples import SampledStack, Samples, is_helper_thread
from profile_analysis.model.waits import FOR_OTHERS, Wait, in_worker, wait_of, worker_idles

# A rank, or the name of a process whose rank is not known.
Member = int | str

_MAX_LISTED = 4
_LAUNCHER = "torch/distributed/launcher/"


class Position(NamedTuple):
    """Where in the code one rank is."""

    stack: Stack
    # If the rank waits for its data loader: the stack of the busy worker, if that was dumped.
    worker_stack: Stack = ()

    @property
    def wait(self) -> Wait | None:
        return wait_of(self.stack)

    @property
    def deepest(self) -> Stack:
        """The worker's stack if the rank waits for one, and otherwise the rank's own."""
        return self.worker_stack or self.stack


class StackGroup(NamedTuple):
    position: Position
    members: list[Member]

    @property
    def ranks(self) -> list[int]:
        return [member for member in self.members if isinstance(member, int)]

    def sentence(self, state: str = "", *, is_waiting: bool = False) -> str:
        """Describe where the members are. Give a `state`, such as "stuck", if they are at fault."""
        stack, worker_stack = self.position
        one = len(self.members) == 1
        who = name_members(self.members)
        who = who.capitalize() if self.ranks else who
        is_in = f"{'is' if one else 'are'} {state}".strip()
        if self.position.wait == Wait.LOADER and state != "stopped":
            waits = f"{who} {'waits for its' if one else 'wait for their'} data loader"
            if worker_stack:
                return f"{waits}, whose worker {f'is {state}'.strip()} in {code_location(worker_stack)}."
            return f"{waits}, in {code_location(stack)}."
        verb = is_in if state or not (is_waiting or self.position.wait) else "waits" if one else "wait"
        return f"{who} {verb} in {code_location(stack)}."


def name_members(members: Sequence[Member]) -> str:
    """Format a list of ranks or processes, in lower case."""
    are_ranks = all(isinstance(member, int) for member in members)
    names = [str(each) if are_ranks or isinstance(each, str) else f"rank {each}" for each in members]
    if len(names) > _MAX_LISTED:
        names[_MAX_LISTED - 1 :] = [f"{len(names) - _MAX_LISTED + 1:,} more"]
    listed = " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
    return f"rank{'s' * (len(members) > 1)} {listed}" if are_ranks else listed


def positions_in(dump: Samples) -> dict[str, Position]:
    """Return the position of each process of a dump, other than launchers and data-loader workers."""
    stacks = {process: _stack(threads) for process, threads in dump.threads.items()}
    workers = {process: inner for process, stack in stacks.items() if (inner := in_worker(stack))}
    positions = {}
    for process, stack in stacks.items():
        if process in workers or (len(stacks) > 1 and any(_LAUNCHER in frame.file for frame in stack)):
            continue
        own = (each for worker, each in workers.items() if dump.parents.get(worker, process) == process)
        # While one worker is stuck, the others fill the queue and then have nothing to do.
        busy = next((each for each in own if not worker_idles(each)), ())
        positions[process] = Position(stack, busy if wait_of(stack) == Wait.LOADER else ())
    return positions or {process: Position(stack) for process, stack in workers.items()}


def _stack(threads: list[list[SampledStack]]) -> Stack:
    stack = threads[0][0].stack
    if wait_of(stack) != Wait.BACKWARD:
        return stack
    # With a GPU, autograd runs hooks and custom functions on a thread of its own.
    others = (thread[0] for thread in threads[1:] if not is_helper_thread(thread[0].frames))
    return next((sampled.stack + stack for sampled in others), stack)


def group_dumps(recordings: Iterable[Samples]) -> list[StackGroup]:
    """Group the processes of all dumps among the recordings."""
    positions: dict[Member, Position] = {}
    for dump in (samples for samples in recordings if samples.instant):
        found = positions_in(dump)
        for process, position in found.items():
            name: Member = process if len(found) > 1 else dump.label if dump.rank is None else dump.rank
            positions[f"{process} in {dump.path}" if name in positions else name] = position
    return group_positions(positions)


def group_positions(positions: Mapping[Member, Position]) -> list[StackGroup]:
    """Return the groups, the largest first."""
    groups: dict[tuple[tuple[str, ...], ...], StackGroup] = {}
    for member in sorted(positions, key=lambda member: (isinstance(member, str), member)):
        # Nodes may install libraries in different folders, and native frames of one wait vary.
        key = tuple(tuple(brief(f) for f in stack if not is_native(f)) for stack in positions[member])
        groups.setdefault(key, StackGroup(positions[member], [])).members.append(member)
    return sorted(groups.values(), key=lambda group: -len(group.members))


def standing_apart(groups: Sequence[StackGroup]) -> list[StackGroup]:
    """Return the few groups that all others clearly wait for, or none if it is unclear, as in a pipeline."""
    if loading := [group for group in groups if group.position.worker_stack]:
        return loading
    sizes = [len(group.members) for group in groups]
    outside = [group for group in groups if group.position.wait not in FOR_OTHERS]
    if len(outside) == 1 and 2 * len(outside[0].members) <= sum(sizes):
        return outside
    # A wait such as `.item()` has no Python frame, so only the sizes of the groups can decide.
    is_clear = len(groups) == len(outside) > 1 and 2 * sum(sizes[1:]) < sizes[0]
    return list(groups[1:]) if is_clear else []


def conclusion(groups: Sequence[StackGroup]) -> str:
    """Describe what the groups show. A dump alone cannot prove that the job hangs."""
    count = sum(len(group.members) for group in groups)
    apart = [member for group in standing_apart(groups) for member in group.members]
    if count == 1:
        return "If it hangs, this is where. To see who waits for whom, dump every rank of its job."
    if len(apart) == count:
        return "If the job hangs, its data loaders are stuck: look at what their workers wait for."
    if apart:
        stands, them = ("stands", "it") if len(apart) == 1 else ("stand", "them")
        return f"If the job hangs, {name_members(apart)} {stands} apart, and the others wait for {them}."
    if len(groups) == 1:
        return (
            f"All {count:,} are in the same place. If the job hangs, check what they wait for there: the "
            "network, or a rank that was not dumped."
        )
    return (
        f"They are in {len(groups):,} different places. If the job hangs and they do the same work, look for "
        "a branch between these places: every rank must call the same collectives in the same order."
    )


def in_reading_order(groups: Sequence[StackGroup]) -> list[tuple[StackGroup, bool]]:
    """Return each group with whether it stands apart. Those that do come first."""
    apart = standing_apart(groups)
    return [(group, True) for group in apart] + [(group, False) for group in groups if group not in apart]
