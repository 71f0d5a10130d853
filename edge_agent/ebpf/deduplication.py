"""Keeps a job from paying twice for a collective that is seen in torch and then again in NCCL.

A uprobe on NCCL fires whoever calls. So one that only torch has hit is detached, and comes back now and then
to see whether the job has begun to call NCCL itself, as an inference engine inside a trainer does.
"""

from collections.abc import Sequence

from edge_agent.ebpf import events
from edge_agent.ebpf.events import Event
from edge_agent.ebpf.plan import Site
from edge_agent.support.clock import NS_PER_S

# A look lasts a second or two, so it adds some 3% to what the uprobes cost.
_DETACHED_NS = 60 * NS_PER_S
# An all-to-all is recognised only while all four are attached.
_TOGETHER = frozenset((*events.NCCL_TRANSFERS, Site.NCCL_GROUP_START, Site.NCCL_GROUP_END))
_NCCL_SITES = _TOGETHER | events.NCCL_OPS.keys()


class NcclDeduplicator:
    """Who calls NCCL in one process."""

    def __init__(self) -> None:
        self._hit_by_torch_ns: dict[int, int] = {}
        # The sites that something other than torch has called.
        self.direct: set[int] = set()

    def without_torch_calls(self, new_events: list[Event], torch_code: Sequence[range]) -> list[Event]:
        """Return the events, less the calls of NCCL that came from those addresses."""
        kept = []
        for event in new_events:
            if event.site in _NCCL_SITES:
                sites = _TOGETHER if event.site in _TOGETHER else (event.site,)
                if any(event.caller in code for code in torch_code):
                    self._hit_by_torch_ns |= dict.fromkeys(sites, event.time_ns)
                    continue
                self.direct.update(sites)
            kept.append(event)
        return kept

    def redundant(self, now_ns: int) -> frozenset[int]:
        """Return the sites that need no uprobe now, by the kernel's clock."""
        hits = self._hit_by_torch_ns.items()
        return frozenset(site for site, hit_ns in hits if now_ns < hit_ns + _DETACHED_NS) - self.direct
