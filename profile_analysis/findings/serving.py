"""Findings about a model server's latency. It is not a fault if the model takes most of the time."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

from profile_analysis.findings.finding import Evidence, Finding
from profile_analysis.model.services import ServiceProfile, quantile_s
from rankwatch._internal.formatting import counted, duration_us, percent, precise_size
from rankwatch._internal.spans.roles import Role
from rankwatch._internal.spans.tallies import OTHER_STAGES, StageTally, Tally

# The first few requests warm caches and compile kernels.
_MIN_REQUESTS = 20
# A stage that takes less than this in each request is not worth fixing, whatever its share.
_MIN_STAGE_S = 0.005
# Batching holds requests back on purpose, for up to some milliseconds.
_MIN_WAIT_S = 0.02
# Shares of a request's time outside queues. Preparing input is useful work, so its limit is higher.
_MIN_SHARES = {Role.DECODE: 0.3, Role.SERIALIZE: 0.3, Role.PREPARE: 0.5, Role.OTHER: 0.5, Role.REQUEST: 0.5}
# A burst fills the queue for a window or two. A fault must show in most windows, and at least this many.
_MIN_STEPS = 3
# Random arrivals alone put p99 at two or three times the median.
_TAIL_FACTOR = 5.0
_MIN_TAIL_REQUESTS = 200
_RISE_FACTOR = 2.0
_RECENT_STEPS = 6
# With this much more load, slower requests need no other explanation.
_LOAD_FACTOR = 1.5
_SINGLE_BATCH = 1.1
# Requests run one at a time if the model's time per process, as a share of wall time, is in this range.
_BUSY_RATIO, _OVERLAP_RATIO = 0.7, 1.05
_IDLE_GPU_RATIO = 0.15
# A CUDA context alone takes about half of this.
_MIN_HELD_BYTES = 1 << 30

_CAPTURE = (
    "`rankwatch capture PID --types cpu,gpu_kernel` shows the Python stacks and kernels under its spans."
)
_KINDS = {Role.DECODE: "slow_decoding", Role.SERIALIZE: "slow_serialization"}
_ADVICE = {
    Role.DECODE: "Decode in a pool of processes or on the GPU (nvJPEG, NVDEC), and take tensors as binary, "
    "not as JSON or base64.",
    Role.SERIALIZE: "Return less (the top few scores, not all), as binary or through a faster encoder such "
    "as orjson, and avoid tensor.tolist().",
    Role.PREPARE: "Run it in a pool of processes, so that it overlaps the model; do it for a whole batch at "
    "once; or cache its results.",
    Role.OTHER: "Shorten it, or take it off the request's path.",
    Role.REQUEST: "Add spans around what it does between its stages: waiting for a lock or a thread, reading "
    "the body, writing the answer.",
}


def _time(seconds: float) -> str:
    return duration_us(seconds * 1e6)


def _named(stage: StageTally, service: ServiceProfile) -> str:
    return f"`{stage.name}`" + f" in {stage.service}" * (stage.service != service.name)


def _where(stage: StageTally) -> str:
    return f"{stage.service}: {stage.name}"


def _finding(
    kind: str,
    stage: StageTally,
    summary: str,
    evidence: Evidence,
    advice: list[str],
    cost_ratio: float,
) -> list[Finding]:
    where = {"where": _where(stage), "service": stage.service, "stage": stage.name}
    return [Finding(kind, summary, {**where, **evidence}, advice, min(cost_ratio, 1.0))]


def _own_s(tally: Tally, *roles: Role) -> float:
    return sum(stage.own_s for stage in tally.parts if stage.role in roles)


def _mostly(steps: Sequence[Tally], holds: Callable[[Tally], bool]) -> bool:
    return sum(map(holds, steps)) > len(steps) / 2


def _takes_long(tally: Tally, stage: StageTally) -> bool:
    own_s, working_s = tally.part(stage).own_s, tally.own_s - _own_s(tally, Role.QUEUE)
    return own_s >= max(_MIN_STAGE_S * tally.requests.count, _MIN_SHARES[stage.role] * working_s)


def _persists(steps: Sequence[Tally], stage: StageTally) -> bool:
    """Return whether the stage is slow in several windows. One burst can dominate a 15-minute total."""
    return sum(_takes_long(step, stage) for step in steps) > min(_MIN_STEPS, len(steps) / 2)


def slow_stages(service: ServiceProfile) -> list[Finding]:
    total, findings = service.total, []
    model_s = _own_s(total, Role.MODEL)
    for stage in total.parts:
        each_s = stage.own_s / total.requests.count
        # If no stage is known to be the model, a stage of unknown purpose may be the model.
        known = model_s or stage.role not in (Role.OTHER, Role.REQUEST)
        if stage.role not in _MIN_SHARES or not known or stage.name == OTHER_STAGES:
            continue
        if not (_takes_long(total, stage) and _persists(service.steps, stage)):
            continue
        ratio, name = stage.own_s / total.own_s, _named(stage, service)
        subject = f"Time in {name} that no stage covers" if stage.role is Role.REQUEST else name
        summary = (
            f"{subject} holds {percent(ratio)} of the latency of {service.name}: {_time(each_s)} a request"
        )
        summary += f", against {_time(model_s / total.requests.count)} in the model." if model_s else "."
        evidence = {"share_ratio": ratio, "each_request_s": each_s, "stage_p99_s": quantile_s(stage, 0.99)}
        kind = _KINDS.get(stage.role, "slow_stage")
        findings += _finding(kind, stage, summary, evidence, [_ADVICE[stage.role], _CAPTURE], ratio)
    return findings


def _one_at_a_time(service: ServiceProfile, model: StageTally) -> bool:
    def saturated(step: Tally) -> bool:
        part = step.part(model)
        seconds = (part.last_ns - part.first_ns) / 1e9 + part.total_s / max(part.count, 1)
        if part.count < 2 or not part.total_s:
            return False
        return _BUSY_RATIO <= part.total_s / seconds / len(part.processes) <= _OVERLAP_RATIO

    total = service.total
    # If the model has fewer spans than there are requests, it is already batching.
    if (model.batch_size or 1) > _SINGLE_BATCH or model.count * _SINGLE_BATCH < total.requests.count:
        return False
    queued = _mostly(service.steps, lambda step: _own_s(step, Role.QUEUE) > step.part(model).total_s)
    if model.batch_size and queued:
        return True
    return _mostly(service.steps, saturated) and _own_s(total, Role.QUEUE, Role.REQUEST) > model.total_s


def waiting(service: ServiceProfile) -> list[Finding]:
    total, count = service.total, service.total.requests.count
    model = next((stage for stage in total.parts if stage.role is Role.MODEL and stage.count), None)
    wait_s = _own_s(total, Role.QUEUE, Role.REQUEST)
    if model and wait_s >= _MIN_STAGE_S * count and _one_at_a_time(service, model):
        summary = (
            f"{_named(model, service)} runs one request at a time, for {_time(model.total_s / model.count)} "
            f"each, while a request to {service.name} waits {_time(wait_s / count)} for its turn."
        )
        advice = [
            "Batch dynamically: take all the requests that wait, and run them as one (Triton's "
            "dynamic_batching, TorchServe's batch_size, Ray Serve's @serve.batch, vLLM's --max-num-seqs)."
        ]
        evidence = {"waiting_s": wait_s / count, "batch_size": model.batch_size}
        return _finding("no_batching", model, summary, evidence, advice, wait_s / total.own_s)
    queue = next((stage for stage in total.parts if stage.role is Role.QUEUE), None)
    if not queue or len(service.steps) < _MIN_STEPS:
        return []

    def is_queued(step: Tally) -> bool:
        return step.part(queue).own_s >= max(step.own_s / 2, _MIN_WAIT_S * step.requests.count)

    if not _mostly(service.steps, is_queued):
        return []
    ratio = queue.own_s / total.own_s
    summary = (
        f"Requests to {service.name} spend {percent(ratio)} of their time waiting in "
        f"{_named(queue, service)}: {_time(queue.own_s / count)} each."
    )
    advice = [
        "The stage behind it cannot keep up: add replicas or workers, allow larger batches, or shed load."
    ]
    evidence = {"share_ratio": ratio, "each_request_s": queue.own_s / count}
    return _finding("queueing", queue, summary, evidence, advice, ratio)


def tail(service: ServiceProfile) -> list[Finding]:
    total, requests = service.total, service.total.requests
    median_s, p99_s = quantile_s(requests, 0.5), quantile_s(requests, 0.99)
    tail_s = max(_TAIL_FACTOR * median_s, median_s + _MIN_WAIT_S)
    slow = [each for each in service.slowest if each.duration_s >= tail_s]
    if requests.count < _MIN_TAIL_REQUESTS or min(len(service.steps), len(slow)) < _MIN_STEPS:
        return []
    if p99_s < tail_s or not _mostly(service.steps, lambda step: quantile_s(step.requests, 0.99) >= tail_s):
        return []
    spent: defaultdict[tuple[str, str], float] = defaultdict(float)
    for each in slow:
        for row in each.rows:
            key = each.origins[row.span.origin].service, row.span.name
            spent[key] += row.own_s * row.in_request / each.duration_s
    stage = total.part(StageTally(*max(spent, key=spent.__getitem__)))
    ratio = spent[stage.service, stage.name] / len(slow)
    # A language model is expected to be slow on long answers. An always slow stage has its own finding.
    is_common = stage.role is not Role.REQUEST and stage.count > requests.count / 2
    always = is_common and quantile_s(stage, 0.5) > median_s / 2
    is_model = stage.role is Role.MODEL or (stage.role is Role.REQUEST and not _own_s(total, Role.MODEL))
    if ratio < 0.5 or is_model or always:
        return []
    summary = (
        f"p99 of {service.name} is {_time(p99_s)}, {p99_s / median_s:.0f} times its median. The "
        f"{counted(len(slow), 'slowest request')} spend {percent(ratio)} of their time in "
        f"{_named(stage, service)}."
    )
    evidence = {"p50_s": median_s, "p99_s": p99_s, "trace_id": slow[0].trace_id.hex()}
    advice = ["Compare their waterfalls: look for large inputs, cache misses, retries or garbage collection."]
    cost = 1 - median_s * requests.count / requests.total_s
    return _finding("tail_latency", stage, summary, evidence, [*advice, _CAPTURE], max(cost, 0.0))


def rise(service: ServiceProfile) -> list[Finding]:
    steps = service.steps
    early, recent = steps[: len(steps) // 3], steps[-_RECENT_STEPS:]
    if len(steps) < _MIN_STEPS + _RECENT_STEPS:
        return []

    def change(figure: Callable[[Tally], float]) -> tuple[float, float]:
        return statistics.median(map(figure, early)), statistics.median(map(figure, recent))

    was, now = change(lambda step: step.requests.count)
    was_s, now_s = change(lambda step: quantile_s(step.requests, 0.99))
    if min(was, now) < _MIN_REQUESTS or now > _LOAD_FACTOR * was:
        return []
    if now_s < max(_RISE_FACTOR * was_s, was_s + _MIN_WAIT_S):
        return []
    costs = {
        stage: change(lambda step, stage=stage: step.part(stage).own_s / step.requests.count)  # type: ignore[misc]
        for stage in service.total.parts
    }
    grown = sorted(costs, key=lambda stage: costs[stage][0] - costs[stage][1])
    # When a stage slows down, the queue before it grows even more. Blame the stage, not the queue.
    slowed = (stage for stage in grown if costs[stage][1] >= _LOAD_FACTOR * costs[stage][0] + _MIN_STAGE_S)
    stage = grown[0]
    if stage.role is Role.QUEUE:
        stage = next((each for each in slowed if each.role is not Role.QUEUE), stage)
    summary = (
        f"p99 of {service.name} rose from {_time(was_s)} to {_time(now_s)} with little or no added load. "
        f"{_named(stage, service)} went from {_time(costs[stage][0])} to {_time(costs[stage][1])} a request."
    )
    evidence = {"earlier_p99_s": was_s, "p99_s": now_s}
    advice = "Look for a release, larger inputs, or another job on the same GPU or cores since then."
    return _finding("latency_rise", stage, summary, evidence, [advice, _CAPTURE], 1 - was_s / now_s)


def idle_gpu(service: ServiceProfile) -> list[Finding]:
    gpu = service.gpu
    if not gpu or gpu.utilization_ratio >= _IDLE_GPU_RATIO or (gpu.held_bytes or math.inf) < _MIN_HELD_BYTES:
        return []
    held = f"{precise_size(gpu.held_bytes)} of a GPU" if gpu.held_bytes else "a GPU"
    summary = f"{service.name} holds {held} that worked {percent(gpu.utilization_ratio)} of the time"
    summary += f", over {_time(gpu.seconds)}."
    evidence = {
        "where": service.name,
        "service": service.name,
        "gpu_utilization_ratio": gpu.utilization_ratio,
        "held_bytes": gpu.held_bytes,
    }
    advice = [
        "If requests are slow, the GPU waits for the host: see which stage holds the latency.",
        "If they are not, run fewer replicas, use a smaller GPU, or share this one (MIG, MPS).",
    ]
    # An idle GPU costs money but no latency, so a cost of 0 ranks this finding last.
    return [Finding("gpu_underused", summary, evidence, advice, 0.0)]


def service_findings(service: ServiceProfile) -> list[Finding]:
    """Return the findings, costliest first."""
    findings = idle_gpu(service)
    if service.total.requests.count >= _MIN_REQUESTS and service.total.own_s:
        findings += waiting(service) + tail(service)
        explained = {finding.evidence["where"] for finding in findings}
        if any(finding.kind == "no_batching" for finding in findings):
            # Time waiting for a lock around the model is in no stage, so it counts as the request's own.
            explained |= {_where(stage) for stage in service.total.parts if stage.role is Role.REQUEST}
        findings += [each for each in slow_stages(service) if each.evidence["where"] not in explained]
        findings += rise(service)
    return sorted(findings, key=lambda finding: -finding.cost_ratio)
