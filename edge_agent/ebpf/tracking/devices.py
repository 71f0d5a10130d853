"""Chooses the device to follow in a process that drives several, as JAX does.

Such a process has several places in a group, and makes each call once for each device, from threads that
interleave differently in every step. The engine needs one place and one order of calls for each rank. Every
process follows its lowest device, so in a regular mesh the followed devices are in the same groups.
"""

from edge_agent.ebpf.events import Event
from edge_agent.ebpf.tracking.groups import Groups
from edge_agent.support.clock import NS_PER_S

# The followed device is given up when others have gone on without it for this long.
_UNUSED_AFTER_NS = 10 * NS_PER_S


class FollowedDevice:
    """The followed device of one source."""

    def __init__(self, groups: Groups, source: str) -> None:
        self._groups, self._source = groups, source
        self._device: int | None = None
        # The time of the first call on another device since the last on this one.
        self._passed_over_ns: int | None = None

    def accepts(self, call: Event) -> bool:
        """Return whether the call is on the followed device. A change of device drops the source's groups."""
        if self._device is not None and call.device > self._device:
            if self._passed_over_ns is None:
                self._passed_over_ns = call.time_ns
            if call.time_ns - self._passed_over_ns < _UNUSED_AFTER_NS:
                return False
        if call.device != self._device:
            self._groups.forget(self._source)
        self._device, self._passed_over_ns = call.device, None
        return True
