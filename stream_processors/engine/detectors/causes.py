"""Finds the cause of a slow rank by comparing its samples with its peers', and gives advice."""

from dataclasses import dataclass, field

import numpy as np

from rankwatch._internal.formatting import listing, percent, verb
from rankwatch._internal.model.columns import MEASURE_NAMES, Array
from rankwatch.anomalies import Cause
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.support.arrays import median_of_all, medians_by, widen

# NVML's reasons for a lowered clock: thermal slowdown by software or hardware, and hardware slowdown or
# power brake. The power cap is normal under load, so only a clock well below the peers' counts for it.
_THERMAL = 0x20 | 0x40
_HARDWARE = 0x08 | 0x80
_LOW_CLOCK_RATIO = 0.9
# Lost time is the cause if it covers this share of the excess, and is more than a healthy host loses.
_EXPLAINS_RATIO = 0.4
_MIN_SHARE = 0.02

# Root causes come before symptoms: a throttled CPU or a slow disk also makes the data loader late.
_LOST_TIME = (
    (
        Measure.MEASURE_CPU_THROTTLED_RATIO,
        Cause.CPU_THROTTLED,
        "Its CPU quota holds it back {share} of the time: raise the container's CPU limit, or "
        "use fewer threads.",
    ),
    (
        Measure.MEASURE_GC_PAUSE_RATIO,
        Cause.PYTHON_GC,
        "Python's garbage collector takes {share} of its time: call gc.freeze() after start-up, or disable "
        "automatic collection and collect on all ranks at the same step.",
    ),
    (
        Measure.MEASURE_IO_WAIT_RATIO,
        Cause.STORAGE,
        "It is blocked on storage {share} of the time: check the disks and mounts of {nodes}.",
    ),
    (
        Measure.MEASURE_RUN_QUEUE_RATIO,
        Cause.CPU_CONTENTION,
        "It waits for a free core {share} of the time: look for other processes on {nodes}, and "
        "at its CPU affinity.",
    ),
    (
        Measure.MEASURE_DATA_WAIT_RATIO,
        Cause.DATA_LOADING,
        "It waits for its data loader {share} of the time: add workers or prefetching, and check its shard.",
    ),
)
HOST_CAUSES = frozenset(cause for _, cause, _ in _LOST_TIME)
# A host that waits for its GPU spins, and so can be short of cores. It cannot be doing one of these.
AWAY_FROM_GPU_CAUSES = HOST_CAUSES - {Cause.CPU_THROTTLED, Cause.CPU_CONTENTION}


@dataclass(frozen=True)
class Explanation:
    cause: Cause = Cause.UNKNOWN
    evidence: dict[str, float] = field(default_factory=dict)
    advice: tuple[str, ...] = ()


def explain(job: JobState, ranks: Array, peers: Array, share: float) -> Explanation:
    """Explain why ranks lose this share of each step. With no peers, any lost time counts in full."""
    return _gpu(job, ranks, peers) or _lost_time(job, ranks, peers, share) or Explanation()


def explain_gpu(job: JobState, ranks: Array, peers: Array) -> Explanation:
    """Explain ranks whose GPUs are late although their hosts are on time."""
    number, nodes = job.topology.numbers(ranks)[0], listing(job.topology.node_names(ranks))
    advice = (
        f"The host of rank {number} queues its work on time, and its GPU takes longer over it. Compare that "
        "GPU's clocks, temperature and other processes with a peer's, in nvidia-smi -q.",
        f"Move the {verb(ranks.tolist(), 'rank', 'ranks')} off {nodes}: if the job speeds up, "
        "the GPU is at fault; if not, the rank has more to compute than its peers.",
    )
    return _gpu(job, ranks, peers) or Explanation(Cause.GPU_SLOW, {}, advice)


def unexplained_advice(
    ranks: tuple[int, ...], nodes: tuple[str, ...], *, host_only: bool = False
) -> tuple[str, ...]:
    """Return advice for when no sample shows a cause: how to tell a slow machine from slow work."""
    look = "data loader, CPU load and logging" if host_only else "GPU clocks, CPU load and input"
    return (
        f"No sample shows a cause. Compare the {look} of rank {ranks[0]} with a peer's.",
        f"Move the {verb(ranks, 'rank', 'ranks')} off {listing(nodes)}: if the job speeds up, "
        "the machine is at fault; if not, the rank's code or data is.",
    )


def throttled_in_roles(job: JobState) -> Array:
    """Return the ranks whose GPUs are throttled. Clocks are compared only within a role."""
    role = widen(job.steps.roles.role, len(job.live), -1)
    clock = job.gauges.smoothed(Measure.MEASURE_GPU_SM_CLOCK_HZ)
    known = np.flatnonzero(job.live & np.isfinite(clock) & (role >= 0))
    usual = np.full(len(clock), np.nan)
    if len(known):
        roles, medians = medians_by(role[known], clock[known])
        alone = np.bincount(role[known])[role[known]] == 1
        usual[known] = np.where(alone, np.nan, medians[roles.searchsorted(role[known])])
    return np.flatnonzero(_throttled(job, usual) & job.live)


def _throttled(job: JobState, usual: Array | float) -> Array:
    """Tell for each rank whether its GPU's clock is held down by a fault, or far below the usual."""
    reasons = _reasons(job)
    clock = job.gauges.smoothed(Measure.MEASURE_GPU_SM_CLOCK_HZ)
    # A throttle reason explains nothing if the clock is still as high as the peers' clocks.
    faulty = (reasons & (_THERMAL | _HARDWARE) > 0) & ~(clock > 0.98 * usual)
    # An idle GPU also lowers its clock. That is a symptom, not a cause.
    found: Array = faulty | ((clock < _LOW_CLOCK_RATIO * usual) & (reasons & 0x1 == 0))
    return found


def _reasons(job: JobState) -> Array:
    latest = np.nan_to_num(job.gauges.latest(Measure.MEASURE_GPU_THROTTLE_REASONS))
    return np.asarray(np.clip(latest, 0, 1 << 32), np.int64)


def _gpu(job: JobState, ranks: Array, peers: Array) -> Explanation | None:
    usual = median_of_all(job.gauges.smoothed(Measure.MEASURE_GPU_SM_CLOCK_HZ)[peers])
    throttled = ranks[_throttled(job, usual)[ranks]]
    if 2 * len(throttled) < len(ranks) or not len(throttled):
        return None
    gauges = job.gauges
    clock = gauges.latest(Measure.MEASURE_GPU_SM_CLOCK_HZ)
    # Describe the slowest GPU, and of equally slow ones a hot one.
    throttled = throttled[np.lexsort((_reasons(job)[throttled] & _THERMAL == 0, clock[throttled]))]
    rank = throttled[0]
    evidence = {
        "gpu_sm_clock_hz": clock[rank],
        "peer_gpu_sm_clock_hz": median_of_all(clock[peers]),
        "gpu_temperature_celsius": gauges.latest(Measure.MEASURE_GPU_TEMPERATURE_CELSIUS)[rank],
    }
    full = np.fmax(gauges.latest(Measure.MEASURE_GPU_MAX_SM_CLOCK_HZ)[rank], evidence["peer_gpu_sm_clock_hz"])
    speed = f" ({clock[rank] / 1e6:,.0f} of {full / 1e6:,.0f} MHz)" if np.isfinite(clock[rank] + full) else ""
    index = job.topology.table.labels[rank].get("gpu_index")
    gpu = f"GPU {index}" if index else f"The GPU of rank {job.topology.rank[rank]}"
    node = job.topology.node_names(throttled[:1])[0]
    if _reasons(job)[rank] & _THERMAL:
        advice = f"{gpu} is thermally throttled{speed}: check its cooling or drain {node}."
        return Explanation(Cause.GPU_THERMAL, evidence, (advice,))
    advice = (
        f"{gpu} runs on a lowered clock{speed}: check its power supply, power limit and locked clocks "
        f"on {node}."
    )
    return Explanation(Cause.GPU_CLOCKS, evidence, (advice,))


def _lost_time(job: JobState, ranks: Array, peers: Array, share: float) -> Explanation | None:
    shares = [job.gauges.smoothed(measure) for measure, _, _ in _LOST_TIME]
    own = np.array([median_of_all(values[ranks]) for values in shares])
    others = np.array([median_of_all(values[peers]) for values in shares])
    more = np.nan_to_num(own - np.nan_to_num(others))
    fitting = more >= max(_MIN_SHARE, _EXPLAINS_RATIO * share, 0.6 * more.max())
    if not fitting.any():
        return None
    first = int(fitting.argmax())
    measure, cause, advice = _LOST_TIME[first]
    name = MEASURE_NAMES[measure]
    nodes = listing(job.topology.node_names(ranks))
    return Explanation(
        cause,
        {name: own[first], f"peer_{name}": others[first]},
        (advice.format(share=percent(own[first]), nodes=nodes),),
    )
