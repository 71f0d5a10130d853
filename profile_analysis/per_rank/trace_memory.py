"""Memory pools from a trace's `[memory]` events, and bursts from its `cudaMalloc` calls."""

import numpy as np

from profile_analysis.model.memory import HOST, Burst, Pool, find_bursts, pair_blocks
from profile_analysis.model.trace import ALLOCATOR_CALL, Host, Trace
from profile_analysis.per_rank.stacks import TraceStacks
from profile_analysis.per_rank.steps import TraceSteps
from rankwatch._internal.model.columns import Array


def allocator_calls(trace: Trace) -> Array:
    """Return the rows of `trace.host` that ask the driver for memory, without those nested in another."""
    chosen = (trace.host_kind == Host.RUNTIME) & trace.host_named(ALLOCATOR_CALL)
    rows = np.flatnonzero(chosen)
    return rows[trace.host.enclosing(trace.host.parent[rows], chosen) < 0]


def allocator_bursts(stacks: TraceStacks) -> tuple[Burst, ...]:
    host, rows = stacks.trace.host, allocator_calls(stacks.trace)
    if not len(rows):
        return ()
    middles = host.start[rows] + host.duration[rows] / 2
    stack, listed = stacks.stacks_at(host.thread[rows], middles, exact=False)
    return find_bursts(host.start[rows], stack, listed, host.duration[rows], None)


def trace_pools(stacks: TraceStacks, steps: TraceSteps) -> list[Pool]:
    """Return a pool for each GPU that has memory events, then one for the host."""
    devices = sorted(np.unique(stacks.trace.memory.device).tolist(), key=lambda device: (device < 0, device))
    return [_pool(stacks, steps, device) for device in devices]


def _pool(stacks: TraceStacks, steps: TraceSteps, device: int) -> Pool:
    events = stacks.trace.memory
    rows = np.flatnonzero(events.device == device)
    time, change = events.time[rows], events.size_bytes[rows]
    # Traces of 2021 have no addresses, so their allocations cannot be matched to their frees.
    known = rows[np.isfinite(events.address[rows])]
    stack, listed = stacks.stacks_at(events.thread[known], events.time[known], exact=True)
    blocks = pair_blocks(events.time[known], events.address[known], events.size_bytes[known], stack)
    allocated = events.allocated_bytes[rows]
    # The host's recorded total also includes blocks that earlier profiles saw allocated but not freed.
    if device < 0 or not np.isfinite(allocated).all():
        allocated = np.cumsum(change) - min(np.cumsum(change).min(), 0)
    reserved = events.reserved_bytes[rows]
    # The host's allocator keeps no reserve, and reports 0.
    reserves = device >= 0 and np.isfinite(reserved).all()
    return Pool(
        path=stacks.trace.path,
        device=f"cuda:{device}" if device >= 0 else HOST,
        blocks=blocks,
        stacks=listed,
        time=time,
        allocated=allocated,
        reserved=reserved if reserves else None,
        allocated_bytes=int(allocated[-1]),
        reserved_bytes=int(reserved[-1]) if reserves else None,
        step_edges=np.append(steps.start, steps.end[-1:]),
    )
