"""Makes a process that drives several devices, as JAX does, look like one rank.

Such a process has several places in a group, and makes each call once for each device, from threads that
interleave differently in every step. The engine needs one place and one order of calls for each rank. Every
process follows its lowest device, so in a regular mesh the followed devices are in the same groups.
"""

from edge_agent.ebpf.events import Event
from edge_agent.ebpf.tracking.groups import Group, Groups
from edge_agent.support.clock import NS_PER_S

# The followed device is given up when others have gone on without it for this long. Only seconds with a call
# count, because after a pause of the whole process any device may be the first to call.
_UNUSED_AFTER_S = 10
# Far above any real job. It bounds the agent's memory when a job makes groups without end.
_MAX_PLACES = 16_384


class FollowedDevice:
    """The followed device of one source."""

    def __init__(self, groups: Groups, source: str) -> None:
        self._groups, self._source = groups, source
        self._device: int | None = None
        # The seconds in which other devices have made calls, since the last call on this one.
        self._unused_seconds: set[int] = set()
        # The device in each place that the process has been seen in, by a group's name and size and a rank.
        self._places: dict[tuple[int, int, int], int] = {}

    def accepts(self, call: Event) -> bool:
        """Return whether the call is on the followed device. A change of device drops the source's groups."""
        if len(self._places) < _MAX_PLACES:
            self._places[call.name, call.size, call.rank] = call.device
        if self._device is not None and call.device > self._device:
            self._unused_seconds.add(call.time_ns // NS_PER_S)
            if len(self._unused_seconds) <= _UNUSED_AFTER_S:
                return False
        if call.device != self._device:
            self._groups.forget(self._source)
        self._device = call.device
        self._unused_seconds.clear()
        return True

    def count_processes(self) -> None:
        """Give each group's rank and size in processes, if this process holds one of its equal blocks.

        Otherwise the engine takes the other places for ranks that have no agent, and blames nobody.
        """
        for group in self._groups:
            if group.membership.source == self._source:
                self._count_processes(group)

    def _count_processes(self, group: Group) -> None:
        first, block = group.first, 1
        # Two places of one device are in different groups that share a name.
        while self._places.get((first.name, first.size, first.rank + block), first.device) != first.device:
            block += 1
        if block != group.block and first.rank % block == first.size % block == 0:
            group.block = block
            rank, size = first.rank // block, first.size // block
            group.membership = group.membership._replace(group_rank=rank, group_size=size)
