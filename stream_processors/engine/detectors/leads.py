"""Samples that point to a GPU or a link without proving it. They go into advice, and never name a rank."""

import numpy as np

from rankwatch._internal.formatting import listing, percent, ranks_on
from rankwatch._internal.model.columns import MEASURE_NAMES
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine.detectors.causes import Explanation
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.support.arrays import median, median_of_all

# A GPU that waits in NCCL keeps only a few of its SMs busy, so the one that all wait for is the busiest.
_ACTIVITY = (
    (Measure.MEASURE_GPU_SM_ACTIVE_RATIO, "SMs are"),
    (Measure.MEASURE_GPU_TENSOR_ACTIVE_RATIO, "tensor cores are"),
)
# A GPU must be this much busier than its role's median, and by this many times the others' spread.
_BUSIER_RATIO = 1.08
_SPREADS = 2.0
_MIN_ACTIVITY = 0.05
# Below this, errors on a port mean nothing.
MIN_NIC_ERRORS_PER_S = 0.1


def busier_gpu(job: JobState) -> Explanation | None:
    """Return the GPU whose activity is furthest above that of its role, if one stands apart."""
    topology = job.topology
    for measure, what in _ACTIVITY:
        activity, found = job.gauges.smoothed(measure), []
        for sets in job.steps.roles.peer_sets:
            values = activity[sets]
            ordered = np.sort(np.nan_to_num(values), axis=1)
            top, usual = ordered[:, -1], median(values, 1, lower=True)
            apart = (top >= _BUSIER_RATIO * usual) & (top - usual >= _SPREADS * (ordered[:, -2] - usual))
            for role in np.flatnonzero(apart & (usual >= _MIN_ACTIVITY)).tolist():
                found.append((top[role] / usual[role], sets[role, np.nanargmax(values[role])], usual[role]))
        if found:
            _, rank, peers = max(found)
            ranks, name = np.array([rank]), MEASURE_NAMES[measure]
            who = ranks_on(topology.numbers(ranks), topology.node_names(ranks))
            advice = (
                f"A lead, not a verdict: on the GPU of r{who[1:]}, the {what} active "
                f"{percent(activity[rank])} of the time, against {percent(peers)} on its "
                "peers'. The others may be waiting for it."
            )
            evidence = {"lead_rank": topology.rank[rank], name: activity[rank], f"peer_{name}": peers}
            return Explanation(evidence=evidence, advice=(advice,))
    return None


def faulty_link(job: JobState) -> Explanation | None:
    """Return the nodes whose RDMA ports are down, run below their peers' rate, or count errors."""
    return _narrow_link(job) or _link_with_errors(job)


def _narrow_link(job: JobState) -> Explanation | None:
    measure = Measure.MEASURE_NIC_LINK_BYTES_PER_S
    rates = np.where(job.live, job.gauges.latest(measure), np.nan)
    # The upper median, so that one of two nodes can stand out.
    usual = -median(-rates, lower=True)
    if not len(ranks := np.flatnonzero(rates < usual)):
        return None
    name, rate = MEASURE_NAMES[measure], rates[ranks].min()
    advice = (
        f"A lead, not a verdict: {listing(job.topology.node_names(ranks))}: the RDMA ports that "
        f"are up carry {rate * 8e-9:,.0f} Gb/s, against {usual * 8e-9:,.0f} elsewhere. Look with ibstat for "
        "one that is down or has come up at a lower rate."
    )
    return Explanation(evidence={name: rate, f"peer_{name}": float(usual)}, advice=(advice,))


def _link_with_errors(job: JobState) -> Explanation | None:
    measure = Measure.MEASURE_NIC_ERRORS_PER_S
    errors = np.nan_to_num(job.gauges.smoothed(measure)) * job.live
    if errors.max(initial=0) < MIN_NIC_ERRORS_PER_S:
        return None
    ranks = np.flatnonzero(errors >= errors.max() / 3)
    rate = median_of_all(errors[ranks])
    advice = (
        f"A lead, not a verdict: {listing(job.topology.node_names(ranks))}: {rate:,.1f} errors "
        "a second on RDMA ports. Check the link, its cable and the switch port."
    )
    return Explanation(evidence={MEASURE_NAMES[measure]: rate}, advice=(advice,))
