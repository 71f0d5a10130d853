"""Feeds a real `rankwatch processor` through Kafka at the pace of the fleet, and measures it from outside."""

import asyncio
import itertools
import json
import math
import time
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from types import SimpleNamespace

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from benchmarks.scale.load import SECOND_NS, Fleet, operations_in, sent_with, utc_ns
from benchmarks.scale.servers import cpu_s, peak_bytes
from ingest_gateway.batches.stores import LINGER_S, partition_of
from rankwatch._internal.kafka import topics
from rankwatch._internal.model.batches import encode_envelopes, key_of
from rankwatch.v1.events_pb2 import Batch
from rankwatch.v1.summary_pb2 import Summary
from tests.servers import Running, get, influx_rows

# This covers two rounds of all that happens every ten seconds: ranks' points, checkpoints, quiet jobs.
MEASURED_S = 20
# The last seconds of the input only push the measured ones past the allowed lateness.
_TAIL_S = 5
_SCRAPE_EVERY_S = 15
_LINGER_NS = round(LINGER_S * SECOND_NS)
_DEADLINE_S = 1200


@dataclass
class Outcome:
    """Rates are for each second of the fleet's time, at the end of the run, when windows are fullest."""

    cpu_s_per_s: float = 0.0
    operations_per_s: float = 0.0
    peak_bytes: int = 0
    series: int = 0
    # How far the benchmark itself was behind at the end. Delays include that.
    feed_lag_s: float = 0.0
    points: int = 0
    # From the event time of each anomaly record, and of each summary, to its arrival from the topic.
    anomaly_delays_s: list[float] = field(default_factory=list)
    summary_delays_s: list[float] = field(default_factory=list)
    # For each incident, from its start to its first record's event time.
    windows_s: list[float] = field(default_factory=list)
    blamed: set[tuple[str, str, int]] = field(default_factory=set)


def measure(stack: SimpleNamespace, fleet: Fleet, head_start_s: int = 0) -> Outcome:
    """Run the fleet. The first `head_start_s` seconds are sent all at once."""
    fleet.prepare()
    with Running(stack.folder, "processor", "--kafka", stack.kafka, "--influx", stack.influx) as processor:
        run = _Run(stack, processor.ready(), fleet)
        # The measured span begins on a multiple of ten seconds, when nodes and ranks are summarised.
        # It is rounded up, since a start in the past would be a backlog.
        lead_s = fleet.seconds - _TAIL_S - MEASURED_S
        start_ns = (math.ceil((time.time() - head_start_s + lead_s) / 10) * 10 - lead_s) * SECOND_NS
        asyncio.run(asyncio.wait_for(run.run(start_ns), _DEADLINE_S))
        run.outcome.peak_bytes = peak_bytes(processor.process.pid)
    rows = influx_rows(stack.influx, "SELECT count(gpu_sm_clock_hz) FROM rankwatch_rank, rankwatch_device")
    run.outcome.points = sum(row["count"] for row in rows)
    return run.outcome


class _Run:
    def __init__(self, stack: SimpleNamespace, processor: Running, fleet: Fleet) -> None:
        self._kafka, self._processor, self._fleet = stack.kafka, processor, fleet
        self.outcome = Outcome()

    async def run(self, start_ns: int) -> None:
        last_ns = start_ns + (self._fleet.seconds - _TAIL_S) * SECOND_NS
        results = AIOKafkaConsumer(
            topics.ANOMALIES, topics.SUMMARIES, bootstrap_servers=self._kafka, auto_offset_reset="earliest"
        )
        producer = AIOKafkaProducer(bootstrap_servers=self._kafka)
        async with producer, results, asyncio.TaskGroup() as tasks:
            helpers = [tasks.create_task(self._feed(producer, start_ns)), tasks.create_task(self._scrape())]
            await self._follow(results, last_ns - MEASURED_S * SECOND_NS, last_ns)
            for helper in helpers:
                helper.cancel()

    async def _feed(self, producer: AIOKafkaProducer, start_ns: int) -> None:
        """Send what a gateway would: for each linger, the batches of each partition."""
        partitions = len(await producer.partitions_for(topics.EVENTS))
        for number, second in enumerate(self._fleet.read(start_ns), 1):
            if 0 <= self._fleet.seconds - _TAIL_S - number < MEASURED_S:
                self.outcome.operations_per_s += sum(map(operations_in, second)) / MEASURED_S
            due: dict[tuple[int, int], list[Batch]] = defaultdict(list)
            for batch in itertools.chain.from_iterable(map(sent_with, second)):
                received_ns = (utc_ns(batch) // _LINGER_NS + 1) * _LINGER_NS
                due[received_ns, partition_of(key_of(batch), partitions)].append(batch)
            for (received_ns, _), batches in sorted(due.items(), key=lambda item: item[0]):
                await asyncio.sleep(max(received_ns - time.time_ns(), 0) / 1e9)
                for envelope in encode_envelopes(batches, received_ns):
                    await producer.send(topics.EVENTS, envelope, key_of(batches[0]).encode())
            self.outcome.feed_lag_s = (time.time_ns() - received_ns) / 1e9

    async def _scrape(self) -> None:
        while True:
            await asyncio.sleep(_SCRAPE_EVERY_S)
            page = await asyncio.to_thread(get, f"{self._processor.http}/metrics")
            self.outcome.series = page.text.count("\nrankwatch_")

    async def _follow(self, results: AIOKafkaConsumer, first_ns: int, last_ns: int) -> None:
        """Read the CPU time as the results pass two event times, so that a busy machine does not count."""
        outcome = self.outcome
        begun: tuple[int, float] | None = None
        reached: dict[int, int] = {}
        async for message in results:
            if message.topic == topics.ANOMALIES:
                record = json.loads(message.value)
                outcome.blamed |= {(record["kind"], record["job"], rank) for rank in record["ranks"] or [-1]}
                started_s, updated_s = (
                    datetime.fromisoformat(record[name]).timestamp() for name in ("started_at", "updated_at")
                )
                outcome.anomaly_delays_s.append(time.time() - updated_s)
                if record["revision"] == 1:
                    outcome.windows_s.append(updated_s - started_s)
                continue
            summary = Summary.FromString(message.value)
            # A `no_data` summary carries wall-clock time, not event time.
            if not summary.HasField("job") or summary.job.state == "no_data":
                continue
            # A processor that lags is further on in some partitions than in others.
            reached[message.partition] = max(reached.get(message.partition, 0), summary.time_utc_ns)
            progress_ns = sum(reached.values()) // len(reached)
            if progress_ns < first_ns:
                continue
            outcome.summary_delays_s.append((time.time_ns() - summary.time_utc_ns) / 1e9)
            begun = begun or (progress_ns, cpu_s(self._processor.process.pid))
            if progress_ns >= last_ns:
                outcome.cpu_s_per_s = (
                    (cpu_s(self._processor.process.pid) - begun[1]) / (progress_ns - begun[0]) * 1e9
                )
                return
