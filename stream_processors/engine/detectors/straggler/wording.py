"""Puts slow ranks into words, with their figures, cause and advice."""

import numpy as np

from rankwatch._internal.formatting import duration, percent, ranks_on, verb
from rankwatch._internal.model.columns import Array
from rankwatch.anomalies import Kind
from rankwatch.v1.events_pb2 import Timing
from stream_processors.engine.detectors import causes
from stream_processors.engine.detectors.base import Finding, View
from stream_processors.engine.detectors.straggler import attribution, intermittent
from stream_processors.engine.detectors.straggler.evidence import MIN_STEPS, Comparison
from stream_processors.engine.support.arrays import without


def describe(
    view: View, comparison: Comparison, ranks: Array, since: Array, *, direct: bool, is_intermittent: bool
) -> Finding:
    """`since` is when each rank began to be slow. `direct` means that the comparison is of own times."""
    job = view.job
    topology, roles, window = job.topology, job.steps.roles, job.steps.window
    started = float(since.min())
    steps = max(int(window.since(since.max()).sum()), MIN_STEPS)
    share = 1.0
    slow = np.zeros(0, bool)
    if is_intermittent:
        slow = intermittent.slow_steps(comparison, ranks, view.thresholds.straggler_excess_ratio)
    if slow.any() and not slow.all():
        share, steps = float(slow[-steps:].mean()), int(slow.sum())
        view, comparison = view.of_steps(slow), comparison.of_steps(slow)
    figures = attribution.measure(view, comparison, ranks, started, steps, direct=direct)
    peers = without(roles.peers(ranks), view.suspects)
    explanation = causes.explain(job, ranks, peers, share * figures.excess / figures.step)
    numbers, nodes = topology.numbers(ranks), topology.node_names(ranks)
    who, their = ranks_on(numbers, nodes), verb(numbers, "its", "their")
    excess_ratio = figures.excess / max(figures.reference, 1e-9)
    slowdown = share * figures.delay / (figures.step - figures.delay)

    enqueued = job.steps.timing == Timing.TIMING_ENQUEUE
    if enqueued:
        queues = verb(numbers, "queues", "queue")
        summary = f"{who} {queues} {their} collectives {duration(figures.excess)} after {their} peers"
        summary += f" in each {duration(figures.step)} step"
    else:
        works = verb(numbers, "works", "work")
        summary = f"{who} {works} {percent(excess_ratio)} longer per step than {their} peers"
    summary += f", in {percent(share)} of the steps" if share < 1 else ""
    slower = f"{'up to ' * figures.at_most}{percent(slowdown)} slower"
    summary += f"; the job runs {slower}." if np.isfinite(slowdown) else "."
    return Finding(
        subject=nodes[0],
        kind=Kind.STRAGGLER,
        cause=explanation.cause,
        started=started,
        ranks=numbers,
        nodes=nodes,
        victims=topology.numbers(without(np.append(peers, roles.in_pipelines_of(ranks)), view.suspects)),
        summary=summary,
        cost=slowdown / (1 + slowdown) if np.isfinite(slowdown) else None,
        evidence={
            "excess_ratio": excess_ratio,
            "excess_s": figures.excess,
            "step_time_s": figures.step,
            "steps": steps,
            "slow_steps_ratio": share if share < 1 else None,
            "peers": len(peers),
            "peer_rank": topology.middle(peers),
            "clock_error_s": job.clock_error(np.append(peers, ranks)),
            **explanation.evidence,
        },
        advice=explanation.advice or causes.unexplained_advice(numbers, nodes, host_only=enqueued),
    )
