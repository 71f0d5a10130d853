"""Flame graphs for the page, from py-spy's samples and from the calls in traces."""

import numpy as np

from profile_analysis.export.document import Document
from profile_analysis.model.frames import StackFrame, parse_frame
from profile_analysis.model.samples import SampledStack, Samples
from profile_analysis.per_rank.rank import RankProfile
from profile_analysis.per_rank.stacks import CallTree, ThreadStacks
from profile_analysis.report.packing import Strings, listed, pruned
from rankwatch._internal.model.columns import Array

# A screen is 2,000 pixels wide, and this leaves room to zoom in.
_MAX_NODES = 6000
# Enough for the training loop, autograd, and one helper such as the thread that pins memory.
_MAX_THREADS = 3


def sampled_flame(samples: Samples, strings: Strings) -> Document:
    tree = CallTree()
    several = len({stack.process for stack in samples.seconds}) > 1

    def node_of(stack: SampledStack) -> int:
        owners = [StackFrame("", 0, owner) for owner in (stack.process * several, stack.thread) if owner]
        return tree.node([*owners, *map(parse_frame, stack.frames)])

    parts = [
        ([node_of(stack) for stack in part], list(part.values()))
        for part in (samples.seconds, samples.gil_seconds or {}, samples.working_seconds)
    ]
    own_us, gil_us, working_us = (
        np.bincount(np.array(nodes, int), seconds, len(tree.parent)) * 1e6 for nodes, seconds in parts
    )
    packed, number = pruned(tree, own_us + gil_us + working_us, _MAX_NODES, strings)
    return {
        "label": samples.label,
        "tree": packed,
        "own": listed(np.bincount(number, own_us)),
        "working": listed(np.bincount(number, working_us)),
        "gil": listed(np.bincount(number, gil_us)) if samples.gil_seconds else None,
        "gil_ratio": samples.gil_ratio,
        "instant": samples.instant,
    }


def _shown_threads(profile: RankProfile) -> list[int]:
    """Return the busiest threads of the trace, and of those that were only sampled, such as workers."""
    trace, spans = profile.trace, profile.stacks.spans
    calls = np.bincount(np.append(trace.python.thread, trace.host.thread))
    traced = sorted(np.flatnonzero(calls).tolist(), key=lambda t: (t != trace.main_thread, -calls[t]))
    working_ns = {
        thread: int((each.end_ns - each.start_ns)[~each.is_waiting].sum())
        for thread, each in spans.items()
        if thread not in traced
    }
    sampled = sorted(working_ns, key=lambda thread: (not spans[thread].is_main, -working_ns[thread]))
    return traced[:_MAX_THREADS] + [t for t in sampled if spans[t].is_main or working_ns[t]][:_MAX_THREADS]


def trace_flames(
    profile: RankProfile, budget: int, strings: Strings
) -> list[tuple[ThreadStacks, Document, Array]]:
    """Return the shown threads, each with its flame graph and a map from tree nodes to graph nodes."""
    stacks, flames = profile.stacks, []
    for thread in map(stacks.of_thread, _shown_threads(profile)):
        own_us = np.bincount(thread.nodes, thread.calls.self_time[thread.rows], len(stacks.tree.parent))
        packed, number = pruned(stacks.tree, own_us, min(budget, _MAX_NODES), strings)
        spans = stacks.spans.get(thread.thread)
        flame = {
            "label": f"{profile.label}, {thread.name}",
            "tree": packed,
            "own": listed(np.bincount(number, own_us)),
            "python": bool(spans) if stacks.spans else stacks.has_python,
            "sampled": spans is not None and not spans.is_exact.all(),
        }
        flames.append((thread, flame, number))
    return flames
