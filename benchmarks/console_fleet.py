"""A fleet for the console to show: the simulator's jobs with made-up GPU figures, judged by the engine.

One large job has one slow GPU, which has slowed two earlier jobs too. A third job leaks.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rankwatch._internal.model.columns import Array, pack, unpack
from rankwatch.anomalies import Anomaly
from rankwatch.v1.events_pb2 import COLLECTOR_STATE_OK, COLLECTOR_STATE_UNAVAILABLE, Batch, Samples
from rankwatch.v1.measures_pb2 import Measure
from rankwatch.v1.summary_pb2 import Summary
from sinks.base import Result
from sinks.store.history import open_history
from stream_processors.engine.engine import Engine
from stream_processors.simulator.runs import run
from stream_processors.simulator.scenario import Fault, FaultKind, Layout, Scenario

LARGE_JOB = "pretrain/llama-70b"
_TEAMS = ("vision", "speech", "search", "agents", "ranking")
_MODELS = ("vit-large", "whisper-ft", "reranker", "sft-8b", "dlrm", "clip", "reward-model")
_GPUS = 8
_STEP_S = 2.0
# Seeds and step times.
_HEALTHY = ((1, 2.0), (2, 3.1), (3, 5.4))
_PERIOD_NS = 10 * 10**9
_START_NS = Scenario().start_utc_s * 10**9
# By figure: its usual value, its noise as a share, and its value on a GPU that is too hot.
_FIGURES = {
    "gpu_utilization_ratio": (0.93, 0.008, 0.96),
    "gpu_sm_clock_hz": (1.98e9, 0, 1.41e9),
    "gpu_max_sm_clock_hz": (1.98e9, 0, None),
    "gpu_throttle_reasons": (0, 0, 0x20),
    "gpu_temperature_celsius": (66, 0.02, 89),
    "gpu_power_watts": (610, 0.03, 480),
    "gpu_tensor_active_ratio": (0.55, 0.03, 0.6),
    "gpu_memory_bytes": (62 * 2**30, 0, None),
    "gpu_memory_limit_bytes": (80 * 2**30, 0, None),
    "host_memory_bytes": (21e9, 0.001, None),
    "host_memory_limit_bytes": (2**41, 0, None),
    "cgroup_memory_bytes": (190e9, 0.001, None),
    "cgroup_memory_limit_bytes": (2**40, 0, None),
    "cpu_used_ratio": (1.3, 0.05, None),
    "run_queue_ratio": (0.002, 0.2, None),
    "nic_receive_bytes_per_s": (11e9, 0.05, None),
    "nic_transmit_bytes_per_s": (11e9, 0.05, None),
    "nic_errors_per_s": (0, 0, None),
    "tcp_rtt_s": (90e-6, 0.1, None),
    "loss": (2.4, 0.01, None),
}
_MEASURES = np.array([Measure.Value(f"MEASURE_{name.upper()}") for name in _FIGURES])
_USUAL, _NOISE, _HOT = np.array(list(_FIGURES.values()), float).T[:, :, None]


@dataclass(frozen=True)
class Fleet:
    """The results that the processor would publish, with times counted from the simulator's start."""

    results: list[Result]
    seconds: int
    slow_rank: int
    slow_node: str


def _node_name(number: int) -> str:
    return f"gpu-{number:03d}"


def _figures(random: np.random.Generator, hot: Array, elapsed_s: float) -> Array:
    values = np.where(hot & (_HOT == _HOT), _HOT, _USUAL) * random.normal(1, _NOISE, (len(_USUAL), len(hot)))
    values[-1] *= 1 + math.exp(-elapsed_s / 400)
    return np.asarray(values)


def figures_by_name(random: np.random.Generator, ranks: int) -> dict[str, Array]:
    """Return one reading of healthy ranks."""
    return dict(zip(_FIGURES, _figures(random, np.zeros(ranks, bool), 0), strict=True))


def _add_samples(batch: Batch, values: Array) -> None:
    planted = unpack(batch.process_samples)
    rows = ~np.isin(_MEASURES, planted["measure"])
    subject, measure = np.meshgrid(np.arange(values.shape[1]), _MEASURES[rows])
    made = {"subject": subject, "measure": measure, "value": values[rows]}
    batch.process_samples.CopyFrom(
        pack(Samples, **{name: np.append(planted[name], made[name]) for name in made})
    )


def _judged(scenario: Scenario, first_node: int, seconds: int) -> list[Result]:
    job, engine, random = run(scenario), Engine(), np.random.default_rng(scenario.seed)
    slow = [fault for fault in scenario.faults if fault.kind == FaultKind.SLOW_GPU]
    results: list[Result] = []
    for batch in job.batches(ended=job.seconds < seconds):
        time_ns = batch.end_ns + batch.clock.utc_offset_ns
        if (elapsed_s := (time_ns - _START_NS) / 1e9) > seconds + 5:
            break
        batch.node = _node_name(first_node + batch.layout.processes[0].rank // _GPUS)
        batch.job.id = f"{scenario.seed:016x}"
        batch.job.labels["namespace"] = scenario.name.partition("/")[0]
        for process in batch.layout.processes:
            process.labels["gpu_index"] = str(process.rank % _GPUS)
            process.labels["gpu_uuid"] = f"GPU-{batch.node}-{process.rank % _GPUS}"
        if batch.sequence % 2:
            hot = [
                rank for fault in slow if elapsed_s >= job.step_starts[fault.onset] for rank in fault.ranks
            ]
            is_hot = np.array([process.rank in hot for process in batch.layout.processes])
            _add_samples(batch, _figures(random, is_hot, elapsed_s))
        results += engine.ingest(batch, time_ns)
    return results + engine.finish()


def _renamed(results: Sequence[Result], job_id: str, name: str, node: str) -> Iterator[Summary]:
    for copy in _moved(results, 0):
        if isinstance(copy, Anomaly):
            raise RuntimeError(f"A healthy job was given an anomaly: {copy.summary}")
        if copy.HasField("job"):
            copy.job.job.id, copy.job.job.name = job_id, name
            copy.job.job.labels["namespace"] = name.partition("/")[0]
            for clock in copy.job.clocks:
                clock.node = node
        else:
            copy.ranks.job_id, copy.ranks.job_name = job_id, name
            copy.ranks.nodes[:] = [node] * len(copy.ranks.nodes)
        yield copy


def _node_summaries(
    number: int, job: str, seconds: int, hot_gpu: int, hot_from_s: float
) -> Iterator[Summary]:
    random, summary = np.random.default_rng(number), Summary(format_version=1)
    node = summary.node
    node.node = _node_name(number)
    for index in range(_GPUS):
        node.devices.add(
            id=f"GPU-{node.node}-{index}", kind="gpu", model="H100 80GB", index=index, jobs=[job]
        )
    for name in ("memory", "nvml", "uprobes"):
        node.collectors.add(name=name, state=COLLECTOR_STATE_OK)
    if number % 97 == 5:
        node.collectors.add(
            name="infiniband", state=COLLECTOR_STATE_UNAVAILABLE, detail="No RDMA port is seen."
        )
    for elapsed_s in range(seconds, 0, -30):
        values = _figures(random, (np.arange(_GPUS) == hot_gpu) & (elapsed_s >= hot_from_s), elapsed_s)
        for name, row in zip(_FIGURES, values.tolist(), strict=True):
            if name.startswith("gpu_"):
                node.figures[name].values[:] = row
        summary.time_utc_ns = _START_NS + elapsed_s * 10**9
        yield Summary.FromString(summary.SerializeToString())


def simulate_fleet(ranks: int = 4096, others: int = 200, seconds: int = 900) -> Fleet:
    """Simulate one job of `ranks` ranks beside `others` small ones, which are at least three."""
    steps = int(seconds / _STEP_S) + 5
    base = Scenario(layout=Layout.DATA, steps=steps, step_s=_STEP_S, batch_s=_STEP_S, noise=0.01)
    slow_rank = ranks * 11 // 16 + 1
    slow_node, hot_gpu = divmod(slow_rank, _GPUS)
    slow = Fault(FaultKind.SLOW_GPU, (slow_rank,), 0.3, steps * 2 // 5)
    earlier = replace(base, steps=steps // 3, faults=(replace(slow, ranks=(hot_gpu,), onset=steps // 9),))
    leak = Fault(FaultKind.LEAK, (2,), 25e6, steps // 8)
    planted = [
        earlier,
        earlier,
        replace(base, faults=(leak,), memory_every_s=_STEP_S),
    ]
    results = _judged(replace(base, name=LARGE_JOB, ranks=ranks, faults=(slow,)), 0, seconds)
    jobs = dict.fromkeys(range(math.ceil(ranks / _GPUS)), LARGE_JOB)
    # Judging each healthy job would take minutes, so they are copies of a few.
    healthy = [_judged(replace(base, seed=seed, step_s=step_s), 0, seconds) for seed, step_s in _HEALTHY]
    for number in range(others):
        name = f"{_TEAMS[number % len(_TEAMS)]}/{_MODELS[number % len(_MODELS)]}-{number}"
        node = slow_node if number < 2 else len(jobs)
        jobs.setdefault(node, name)
        if number < len(planted):
            results += _judged(replace(planted[number], name=name, seed=number + 1), node, seconds)
        else:
            results += _renamed(healthy[number % len(healthy)], f"{number + 1:016x}", name, _node_name(node))
    for node, name in jobs.items():
        results += _node_summaries(
            node, name, seconds, hot_gpu if node == slow_node else -1, slow.onset * _STEP_S
        )
    return Fleet(sorted(results, key=_time_ns), seconds, slow_rank, _node_name(slow_node))


def _time_ns(result: Result) -> int:
    return result.updated_at.ToNanoseconds() if isinstance(result, Anomaly) else result.time_utc_ns


def _moved(results: Sequence[Result], by_ns: int) -> list[Result]:
    copies = [type(result).FromString(result.SerializeToString()) for result in results]
    for copy in copies:
        if isinstance(copy, Summary):
            copy.time_utc_ns += by_ns
            continue
        for name in ("started_at", "detected_at", "updated_at", "resolved_at"):
            if copy.HasField(name):
                getattr(copy, name).FromNanoseconds(getattr(copy, name).ToNanoseconds() + by_ns)
    return copies


@contextlib.contextmanager
def shown(fleet: Fleet, data_dir: Path) -> Iterator[None]:
    """Put the fleet in a data folder's history so that it ends now, and repeat its last 10 s while inside."""
    end_ns, ready, leaving = _START_NS + fleet.seconds * 10**9, threading.Event(), threading.Event()
    past = [result for result in fleet.results if _time_ns(result) <= end_ns]
    last = [
        result for result in past if isinstance(result, Summary) and result.time_utc_ns > end_ns - _PERIOD_NS
    ]

    def feed() -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(ready.set)
            history = stack.enter_context(open_history(data_dir))
            by_ns = time.time_ns() // _PERIOD_NS * _PERIOD_NS - end_ns
            for first in range(0, len(past), 500):
                asyncio.run(history.write(_moved(past[first : first + 500], by_ns)))
            while not leaving.is_set():
                if (ahead_s := (end_ns + by_ns + _PERIOD_NS - time.time_ns()) / 1e9) > 0:
                    ready.set()
                    leaving.wait(ahead_s)
                else:
                    by_ns += _PERIOD_NS
                    asyncio.run(history.write(_moved(last, by_ns)))

    feeder = threading.Thread(target=feed)
    feeder.start()
    try:
        ready.wait()
        yield
    finally:
        leaving.set()
        feeder.join()
