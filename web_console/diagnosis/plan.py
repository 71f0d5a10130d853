"""Plans the capture for an anomaly: which ranks, which types, and for how long."""

import math
from collections.abc import Collection
from typing import Any

from rankwatch._internal.captures.model import CaptureRequest, CaptureType
from rankwatch._internal.model.kinds import Method, traits
from rankwatch.anomalies import Anomaly, to_dict

# Dumping more ranks than this would take over a minute. The culprits are included first.
_MAX_DUMPED = 1024
# A diagnosis should take at most 90 s. The rest of that time is for attaching, uploading and analysis.
_LONGEST_S = 40.0
_SHORTEST_S = 6.0
_MIN_STEPS = 5
# A kernel trace ends after these steps or these seconds, whichever is longer. It soon takes hundreds of MB.
_KERNEL_STEPS = 20
_KERNELS_S = 3.0
# Sampling for _SAMPLING_S / share² seconds puts that share six standard errors above the noise, at the 50
# samples a second of a busy machine. A diagnosis needs 3.5 standard errors, so this leaves room for chance.
_SAMPLING_S = 0.36
# About the smallest excess for which the engine blames a rank.
_SMALLEST_SHARE = 0.05
# The growth that a capture should see. It is far above a step's tensors and Python's own garbage.
_MIN_GROWTH_BYTES = 2 << 20
_GPU_TIMINGS = ("device", "device_duration", "enqueue")


def plan_capture(record: Anomaly, ranks: Collection[int], step_time_s: float) -> CaptureRequest:
    """Return the capture request. `ranks` are all the known ranks of the job."""
    evidence = to_dict(record)["evidence"]
    known = sorted({*ranks, *record.ranks, *record.victims})
    request = CaptureRequest(f"job={record.job_id}", anomaly_id=record.id, note=f"Diagnosis: {record.kind}")
    method = traits(record.kind).diagnosis
    if method is Method.STACK_DUMP:
        request.dump, request.ranks = True, _to_dump(record, known)
        return request

    request.ranks = _pair(record, evidence, known)
    if method is Method.MEMORY:
        # Code that leaks usually leaks on every rank, so no peer can serve as a healthy one.
        request.types, request.ranks = [CaptureType.MEMORY], request.ranks[:1]
        needed_s = _MIN_GROWTH_BYTES / max(evidence.get("bytes_per_s", 0), 1)
    elif method is Method.NETWORK:
        request.types, needed_s = [CaptureType.NETWORK], 0
    else:
        # Stacks are sampled from outside, so a job without GPUs is not touched at all.
        request.types = [CaptureType.CPU]
        # Sample long enough to show the culprit's extra time, even if the step grew by less than that.
        extra = evidence.get("excess_s", 0) / (evidence.get("step_time_s") or math.inf)
        needed_s = _SAMPLING_S / max(extra, evidence.get("step_share_ratio", 0), _SMALLEST_SHARE) ** 2
        if uses_gpus(record):
            request.types += [CaptureType.GPU, CaptureType.GPU_KERNEL]
            request.steps = max(_KERNEL_STEPS, math.ceil(_KERNELS_S / max(step_time_s, 0.01)))
    request.seconds = math.ceil(min(max(needed_s, _MIN_STEPS * step_time_s, _SHORTEST_S), _LONGEST_S))
    return request


def uses_gpus(record: Anomaly) -> bool:
    """Return whether the record shows that its job runs on GPUs."""
    return "gpu_uuid" in record.labels or dict(record.evidence.items()).get("timing") in _GPU_TIMINGS


def plan_resampling(record: Anomaly, ranks: Collection[int]) -> CaptureRequest:
    """Return the request for a straggler whose first capture showed nothing: only stacks, for longer."""
    request = plan_capture(record, ranks, 0.0)
    # Record no kernels, because their trace would end the capture after a few steps.
    request.types, request.steps, request.seconds = [CaptureType.CPU], None, _LONGEST_S
    return request


def _pair(record: Anomaly, evidence: dict[str, Any], known: list[int]) -> list[int]:
    """Return the worst culprit and a healthy peer. If no rank is blamed, return one typical rank."""
    healthy = sorted(set(known) - set(record.ranks))
    # Avoid rank 0, which logs and saves checkpoints for the others.
    typical = healthy[1:2] or healthy[:1]
    if not record.ranks:
        return typical or [0]
    culprit = evidence["worst_rank"] if evidence.get("worst_rank") in record.ranks else record.ranks[0]
    # In a pipeline, only the engine knows which ranks do the same work.
    peer = evidence.get("peer_rank", culprit)
    return [culprit, *(typical if peer in record.ranks else [peer])]


def _to_dump(record: Anomaly, known: list[int]) -> list[int]:
    if len(known) <= _MAX_DUMPED:
        # An empty list means every rank that the agents find.
        return []
    culprits = list(record.ranks[: _MAX_DUMPED // 2])
    others = sorted(set(known) - set(culprits))
    room = _MAX_DUMPED - len(culprits)
    return sorted({*culprits, *(others[index * len(others) // room] for index in range(room))})
