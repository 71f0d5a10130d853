"""Keeps a job from paying twice for a collective that is seen in torch and then again in NCCL.

A uprobe on NCCL fires for every caller, so it is detached if only torch has hit it. It is attached again from
time to time, to see whether the job now calls NCCL directly, as an inference engine in a trainer does.
"""

from collections.abc import Sequence

from edge_agent.ebpf import events
from edge_agent.ebpf.events import Event
from edge_agent.ebpf.plan import Site
from edge_agent.support.clock import NS_PER_S

# Each check lasts a second or two, so it adds about 3% to the cost of the uprobes.
_DETACHED_NS = 60 * NS_PER_S
# An all-to-all is recognised only while all four sites are attached, so they are switched together.
_TOGETHER = frozenset((*events.NCCL_TRANSFERS, Site.NCCL_GROUP_START, Site.NCCL_GROUP_END))
_NCCL_SITES = _TOGETHER | events.NCCL_OPS.keys()


class NcclDeduplicator:
    """Tracks who calls NCCL in one process."""

    def __init__(self) -> None:
        self._hit_by_torch_ns: dict[int, int] = {}
        # The sites that something other than torch has called.
        self.direct: set[int] = set()

    def without_torch_calls(self, new_events: list[Event], library_code: Sequence[range]) -> list[Event]:
        """Return the events, without the NCCL calls that came from `library_code`."""
        kept = []
        for event in new_events:
            if event.site in _NCCL_SITES:
                sites = _TOGETHER if event.site in _TOGETHER else (event.site,)
                if any(event.caller in code for code in library_code):
                    self._hit_by_torch_ns |= dict.fromkeys(sites, event.time_ns)
                    continue
                self.direct.update(sites)
            kept.append(event)
        return kept

    def redundant(self, now_ns: int) -> frozenset[int]:
        """Return the sites that need no uprobe now, by the kernel's clock."""
        hits = self._hit_by_torch_ns.items()
        return frozenset(site for site, hit_ns in hits if now_ns < hit_ns + _DETACHED_NS) - self.direct
