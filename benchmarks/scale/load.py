"""The benchmark's input: what agents on GPU nodes send for simulated pipeline jobs, a second at a time.

`simulator.run` holds a whole job in memory, which a job of this size does not allow.
"""

import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rankwatch._internal.model.batches import FORMAT_VERSION, NODE_BATCH_PERIOD_S
from rankwatch._internal.model.columns import MEASURE_NAMES, Array, Columns, pack
from rankwatch.v1 import events_pb2 as events
from rankwatch.v1.events_pb2 import Batch, Envelope, Mark, Marks, Operations, Progress, Samples
from stream_processors.engine.support.arrays import append, select
from stream_processors.simulator import Fault, Scenario
from stream_processors.simulator.machine import Machine
from stream_processors.simulator.programs import PROGRAMS
from stream_processors.simulator.runs import rows_of

CACHE = Path(tempfile.gettempdir(), "rankwatch-bench-scale-1")
SECOND_NS = 10**9
PER_NODE = 8
# With two stages a step has 19 operations. This much work makes it 20 a second, with the pipeline's bubble.
_STEP_WORK_S = 0.635
_ROWS_AT_ONCE = 1_000_000
_SLOW_BY = 0.25
# What the agent reads for a rank, and for a GPU, on a node with NVML, cgroups and InfiniBand.
_OF_RANK = np.array([*range(1, 9), 11, 16, *range(20, 26), *range(40, 48), *range(80, 86)])
_OF_GPU = np.array([7, 8, *range(40, 49), 53, 54, 55, 56, 57, 58])
_COLLECTORS = [
    events.CollectorHealth(name=name, state=events.COLLECTOR_STATE_OK, duration_ns=250_000)
    for name in ("process", "cgroup", "nvml", "infiniband", "sockets", "gloo", "nccl", "gateway")
]


@dataclass(frozen=True)
class Fleet:
    """Jobs of one size. Each straggler is a quarter slower from some step on."""

    jobs: int
    ranks: int
    seconds: int
    stragglers: int
    first_onset: int = 30
    step_work_s: float = _STEP_WORK_S

    @property
    def nodes(self) -> int:
        return self.jobs * self.ranks // PER_NODE

    def planted(self) -> dict[tuple[str, int], int]:
        """Return the first slow step by job and rank. No two are on one node."""
        random = np.random.default_rng(self.nodes)
        ranks = random.choice(self.nodes, self.stragglers, replace=False) * PER_NODE + 3
        return {
            (f"bench-{rank // self.ranks}", rank % self.ranks): self.first_onset + number % 8
            for number, rank in enumerate(ranks.tolist())
        }

    def prepare(self) -> Path:
        """Generate the input, unless an earlier run has."""
        path = CACHE / "-".join(map(str, vars(self).values()))
        if not path.exists():
            partial = Path(f"{path}.part")
            CACHE.mkdir(exist_ok=True)
            with partial.open("wb") as file:
                for second in self.generate():
                    data = Envelope(batches=second).SerializeToString()
                    file.write(len(data).to_bytes(8, "little") + data)
            partial.rename(path)
        return path

    def generate(self) -> Iterator[list[Batch]]:
        """Yield each second's batches, which start at time zero."""
        planted, jobs = self.planted(), []
        for number in range(self.jobs):
            name = f"bench-{number}"
            faults = [
                Fault("slow_gpu", (rank,), _SLOW_BY, at) for (job, rank), at in planted.items() if job == name
            ]
            jobs.append(
                job_seconds(name, number, self.ranks, self.step_work_s, tuple(faults), number / self.jobs)
            )
        for _ in range(self.seconds):
            yield [batch for job in jobs for batch in next(job)]

    def read(self, start_utc_ns: int) -> Iterator[list[Batch]]:
        """Yield each second's batches in the order of their ends, as of jobs that start at this time."""
        with self.prepare().open("rb") as file:
            while size := int.from_bytes(file.read(8), "little"):
                batches = list(Envelope.FromString(file.read(size)).batches)
                for batch in batches:
                    batch.clock.utc_offset_ns += start_utc_ns
                    batch.job.id += f"-{start_utc_ns}"
                yield batches


def utc_ns(batch: Batch) -> int:
    """Return when a batch ends."""
    return batch.end_ns + batch.clock.utc_offset_ns


def operations_in(batch: Batch) -> int:
    """Return how many operations a batch holds."""
    return len(batch.operations.op)


def job_seconds(
    name: str, seed: int, ranks: int, work_s: float, faults: tuple[Fault, ...], phase: float
) -> Iterator[list[Batch]]:
    """Yield one batch for each node and second, for ever. The nodes' ticks are spread over the second."""
    scenario = Scenario(
        layout="pipeline", ranks=ranks, stages=2, group_size=min(ranks // 4, 8), step_s=work_s, spread=0
    )
    random, nodes = np.random.default_rng(seed), ranks // PER_NODE
    memberships, steps = _program(scenario, faults, random)
    templates = [_template(name, ranks, node, memberships) for node in range(nodes)]
    ahead_ns = random.integers(10**12, 10**15, nodes)
    for template, ahead in zip(templates, ahead_ns.tolist(), strict=True):
        template.clock.utc_offset_ns = int(random.integers(-(10**5), 10**5)) - ahead
    tick_ns = ((phase + np.arange(nodes) / nodes) * SECOND_NS).astype(np.int64)
    newest = np.full((nodes, len(memberships["rank"]) // nodes), -1)
    held = next(steps)
    for second in range(1 << 62):
        while held["start_ns"][-1] < (second + 3) * SECOND_NS:
            held = append(held, next(steps))
        ended = held["end_ns"] <= (tick_ns + (second + 1) * SECOND_NS)[held["node"]]
        due = np.flatnonzero(ended)
        # An agent lists each membership's operations together.
        rows = select(held, due[np.lexsort([held[name][due] for name in ("end_ns", "membership", "node")])])
        held = select(held, ~ended)
        node, last = rows.pop("node"), rows.pop("last")
        rows["start_ns"], rows["end_ns"] = rows["start_ns"] + ahead_ns[node], rows["end_ns"] + ahead_ns[node]
        np.maximum.at(newest, (node, rows["membership"]), rows["seq"])
        bounds = np.searchsorted(node, np.arange(nodes + 1)).tolist()
        batches = []
        for number, template in enumerate(templates):
            part = slice(bounds[number], bounds[number + 1])
            batch = _filled(template, select(rows, part), last[part], newest[number], random)
            batch.sequence = second
            batch.start_ns = int(ahead_ns[number] + tick_ns[number]) + second * SECOND_NS
            batch.end_ns = batch.start_ns + SECOND_NS
            batches.append(batch)
        yield batches


def sent_with(batch: Batch) -> tuple[Batch, ...]:
    """Return a job's batch, and the node's own if the agent would send that in the same second."""
    sequence, due = divmod(batch.sequence + zlib.crc32(batch.node.encode()), NODE_BATCH_PERIOD_S)
    if due:
        return (batch,)
    own = node_batch(batch)
    own.sequence, own.start_ns = sequence, batch.end_ns - NODE_BATCH_PERIOD_S * SECOND_NS
    return batch, own


def node_batch(batch: Batch) -> Batch:
    """Return a batch about the node's own GPUs, for the same time as this one."""
    own = Batch(
        format_version=FORMAT_VERSION, node=batch.node, stream_id=batch.stream_id, collectors=_COLLECTORS
    )
    own.sequence, own.start_ns, own.end_ns = batch.sequence, batch.start_ns, batch.end_ns
    own.clock.CopyFrom(batch.clock)
    own.layout.devices.extend(batch.layout.devices)
    if own.layout.devices:
        own.device_samples.CopyFrom(_GPU_SAMPLES)
    return own


def _program(
    scenario: Scenario, faults: tuple[Fault, ...], random: np.random.Generator
) -> tuple[Columns, Iterator[Columns]]:
    """Return the job's memberships in rank order, and its operations, a few steps at a time."""

    def simulated(first: int, steps: int, start_s: float) -> tuple[Columns, list[Array], float]:
        begun = tuple(replace(fault, onset=max(fault.onset - first, 0)) for fault in faults)
        machine = Machine(replace(scenario, steps=steps, faults=begun), random)
        PROGRAMS[scenario.layout](machine)
        starts = start_s + np.append(0, np.cumsum(machine.gpu.reshape(steps, -1).max(axis=1)))
        rows, groups = rows_of(machine, starts)
        rows["last"] = rows["call"] == len(machine.calls) - 1
        return rows, groups, float(starts[-1])

    sample, groups, _ = simulated(0, 1, 0.0)
    keys = np.unique(sample["rank"] << 32 | sample["group"])
    rank, group = keys >> 32, keys & 0xFFFFFFFF
    place = np.array([np.searchsorted(groups[g], r) for r, g in zip(rank, group, strict=True)])
    memberships = {
        "rank": rank,
        "group": group,
        "place": place,
        "size": np.array([len(groups[g]) for g in group]),
    }
    per_step = np.zeros(len(groups), np.int64)
    np.maximum.at(per_step, sample["group"], sample["seq"] + 1)
    at_once = int(np.clip(_ROWS_AT_ONCE // len(sample["rank"]), 1, 32))

    def operations() -> Iterator[Columns]:
        start_s = 1.0
        for first in range(0, 1 << 62, at_once):
            rows, _, start_s = simulated(first, at_once, start_s)
            p2p = rows["peer"] >= 0
            membership = np.searchsorted(keys, rows["rank"] << 32 | rows["group"])
            yield {
                "node": (rows["rank"] // PER_NODE).astype(np.int16),
                "last": rows["last"],
                "membership": (membership % (len(keys) * PER_NODE // scenario.ranks)).astype(np.uint16),
                "op": rows["op"].astype(np.uint8),
                "seq": np.where(p2p, -1, rows["seq"] + first * per_step[rows["group"]]),
                "start_ns": (rows["start"] * 1e9).astype(np.int64),
                "end_ns": (rows["end"] * 1e9).astype(np.int64),
                "peer": np.where(p2p, 1 - place[membership], -1).astype(np.int32),
                "size_bytes": rows["size"],
            }

    return memberships, operations()


def _template(name: str, ranks: int, node: int, memberships: Columns) -> Batch:
    labels = {"cluster": "bench", "namespace": "team-a", "user": "someone"}
    job = events.Job(id=name, name=name, world_size=ranks, labels=labels)
    batch = Batch(format_version=FORMAT_VERSION, node=f"{name}-node-{node:04d}", stream_id=1, job=job)
    batch.clock.error_ns = 200_000
    batch.collectors.extend(_COLLECTORS)
    for index in range(PER_NODE):
        gpu = f"GPU-{node:08x}-0000-4000-8000-{index:012x}"
        batch.layout.devices.add(id=gpu, kind="gpu", model="NVIDIA H100 80GB HBM3", index=index, jobs=[name])
        batch.layout.processes.add(
            rank=node * PER_NODE + index,
            pid=1000 + index,
            incarnation=1,
            state=events.PROCESS_STATE_RUNNING,
            labels={"pod": batch.node, "container": "trainer", "gpu_uuid": gpu, "gpu_index": str(index)},
        )
    own = slice(*np.searchsorted(memberships["rank"], [node * PER_NODE, (node + 1) * PER_NODE]))
    for rank, group, place, size in zip(
        *(column[own].tolist() for column in memberships.values()), strict=True
    ):
        batch.layout.memberships.add(
            process=rank % PER_NODE,
            source="nccl",
            group=str(group),
            group_rank=place,
            group_size=size,
            timing=events.TIMING_DEVICE,
        )
    return batch


def _samples(measures: Array) -> Columns:
    def usual(name: str) -> float:
        if name.endswith("_bytes"):
            return 8e10 if "limit" in name else 3e10
        return 0.0 if name.startswith(("gpu_throttle", "nic_errors", "tcp_retransmits")) else 0.01

    return {
        "subject": np.repeat(np.arange(PER_NODE), len(measures)),
        "measure": np.tile(measures, PER_NODE),
        "value": np.tile([usual(MEASURE_NAMES[measure]) for measure in measures], PER_NODE),
    }


_RANK_SAMPLES = _samples(_OF_RANK)
_GPU_SAMPLES = pack(Samples, **_samples(_OF_GPU))


def _filled(template: Batch, rows: Columns, last: Array, newest: Array, random: np.random.Generator) -> Batch:
    batch = Batch()
    batch.CopyFrom(template)
    batch.operations.CopyFrom(pack(Operations, **rows))
    process = rows["membership"][last] // (len(newest) // PER_NODE)
    mark = np.full(len(process), Mark.MARK_STEP)
    batch.marks.CopyFrom(pack(Marks, process=process, mark=mark, time_ns=rows["start_ns"][last]))
    batch.progress.CopyFrom(
        pack(Progress, membership=np.arange(len(newest)), entered=newest, completed=newest)
    )
    values = _RANK_SAMPLES["value"] * random.uniform(0.999, 1.001, len(_RANK_SAMPLES["value"]))
    batch.process_samples.CopyFrom(pack(Samples, **{**_RANK_SAMPLES, "value": values}))
    return batch
