"""Measures the memory of a partition and its series while jobs come and go, on a simulated clock."""

import asyncio
import gc
import heapq
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import NamedTuple

import psutil
from prometheus_client import CollectorRegistry

from benchmarks.scale.load import SECOND_NS, node_batch, utc_ns
from rankwatch._internal.model.batches import encode_envelopes
from rankwatch._internal.model.thresholds import ThresholdPolicy, Thresholds
from rankwatch.anomalies import Anomaly, Kind
from rankwatch.v1.events_pb2 import Batch
from sinks.base import Result
from sinks.prometheus.sink import PrometheusSink, exposition
from stream_processors.live.checkpoint import Checkpoint
from stream_processors.live.meters import Meters
from stream_processors.live.partition import Partition
from stream_processors.simulator import Fault, Scenario, run

_START_S = 1_767_225_600
# Every job and the pause after it take this long, so that the fleet is in the same state at each measurement.
ROUND_S = 3600
_LAYOUTS = ("ddp", "pipeline", "fsdp", "tensor")
_SLOW_RANK = 5


class Weight(NamedTuple):
    """The state at the end of a round."""

    jobs_seen: int
    # Jobs whose planted straggler was named, and all other incidents.
    stragglers_seen: int
    others_seen: int
    keys: int
    series: int
    checkpoint_bytes: int
    # Of the Python objects and arrays that the partition reaches; and of the whole process.
    held_bytes: int
    resident_bytes: int


@dataclass
class _Outside:
    """Stands in for the partition's sink, and for the parts of its log that are used while nothing fails."""

    found: set[str] = field(default_factory=set)
    incidents: set[str] = field(default_factory=set)
    keys: int = 0
    checkpoint_bytes: int = 0

    async def write(self, results: Sequence[Result]) -> None:
        for record in (result for result in results if isinstance(result, Anomaly)):
            self.incidents.add(record.id)
            if record.kind == Kind.STRAGGLER and record.ranks == [_SLOW_RANK]:
                self.found.add(record.job_id)

    async def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.keys, self.checkpoint_bytes = len(checkpoint.states), len(checkpoint.encode())


def weigh_rounds(rounds: int, lanes: int, batch_s: int) -> Iterator[Weight]:
    """Run one job after another in each lane, each with a straggler. Yield a weight after each round."""
    thresholds = Thresholds(interval_s=batch_s, lateness_s=batch_s, silent_after_s=2 * batch_s)
    outside, now_ns = _Outside(), _START_S * SECOND_NS
    partition = Partition(outside, outside, ThresholdPolicy(thresholds), Meters(CollectorRegistry()))
    partition.metrics = PrometheusSink(lambda: now_ns)
    jobs, weigh_at_ns = set(), now_ns + ROUND_S * SECOND_NS
    with asyncio.Runner() as runner:
        for batch in heapq.merge(*(_lane(lane, lanes, batch_s) for lane in range(lanes)), key=utc_ns):
            now_ns = utc_ns(batch)
            partition.advance(now_ns)
            for envelope in encode_envelopes([batch, node_batch(batch)], now_ns):
                runner.run(partition.take(partition.next_offset, envelope))
            runner.run(partition.flush(final=now_ns >= weigh_at_ns))
            jobs.add(batch.job.id)
            if now_ns >= weigh_at_ns:
                yield Weight(
                    len(jobs),
                    len(outside.found),
                    len(outside.incidents) - len(outside.found),
                    outside.keys,
                    exposition([partition.metrics]).count(b"\nrankwatch_"),
                    outside.checkpoint_bytes,
                    _size_of(partition, apart=outside),
                    psutil.Process().memory_info().rss,
                )
                weigh_at_ns += ROUND_S * SECOND_NS
                if weigh_at_ns > (_START_S + rounds * ROUND_S) * SECOND_NS:
                    return


def _lane(lane: int, lanes: int, batch_s: int) -> Iterator[Batch]:
    scenario = Scenario(
        seed=lane,
        layout=_LAYOUTS[lane % len(_LAYOUTS)],
        ranks=16,
        steps=40,
        step_s=50.0,
        batch_s=batch_s,
        # Sample as often as agents do. With one sample per batch, the swing within a step can look like a
        # leak.
        memory_every_s=1,
        clock_offset_s=0.0,
        faults=(Fault("slow_gpu", (_SLOW_RANK,), 0.3, 15),),
    )
    job = run(scenario)
    for number in range(1 << 30):
        start_s = _START_S + number * ROUND_S + (2 * lane + 1) * ROUND_S // (2 * lanes)
        # The jobs of every second lane disappear without reporting their end.
        for batch in job.batches(start_utc_s=start_s, ended=lane % 2 == 0):
            copy = Batch.FromString(batch.SerializeToString())
            copy.node += f"-{lane}"
            copy.stream_id = number
            copy.job.name = copy.job.id
            yield copy


def _size_of(root: object, apart: object) -> int:
    seen, waiting, total = {id(apart)}, [root], 0
    while waiting:
        each = waiting.pop()
        if id(each) not in seen and not isinstance(each, type | ModuleType | FunctionType):
            seen.add(id(each))
            total += sys.getsizeof(each)
            waiting += gc.get_referents(each)
    return total
