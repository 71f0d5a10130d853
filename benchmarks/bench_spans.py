"""Spans per CPU-second in each part of the pipeline, compared with decoding alone.

python -m benchmarks.bench_spans [--kafka H:P]

The requests are simulated: 20,000 spans a second, six to a request, from two services that export separately.
With `--kafka` (see `rankwatch stack up`), the real consumer and producer are measured too.
"""

import argparse
import asyncio
import json
import tempfile
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client import CollectorRegistry, Counter

from ingest_gateway.otlp.exports import KafkaSpanStore
from rankwatch._internal.kafka import topics
from rankwatch._internal.kafka.brokers import Brokers
from rankwatch._internal.metrics import services as metrics
from rankwatch._internal.spans.messages import decode_group
from rankwatch._internal.spans.otlp import from_json
from rankwatch._internal.spans.spans import span_groups, traces_document
from rankwatch._internal.spans.trees import nodes_of
from rankwatch._internal.versions import parse_message
from rankwatch.v1.services_pb2 import ServiceWindow, SpanGroup
from sinks.kafka.results import TopicSink
from sinks.kafka.services import encode_window
from sinks.store.services import open_services
from stream_processors.spans.counting import SpanCounter
from stream_processors.spans.kafka import count_spans
from tests.spans import S, served

STAGES = {"parse request": 1, "preprocess": 8, "queue": 5, "worker/forward": 40, "serialize": 1}
REQUESTS_PER_S = 20_000 // (len(STAGES) + 1)
SECONDS = 20
REQUESTS = REQUESTS_PER_S * SECONDS
SPANS = REQUESTS * (len(STAGES) + 1)
PARTITIONS = 12
TARGET = 20_000
# About the 512 spans that an SDK sends at a time.
_REQUESTS_PER_EXPORT = 100


def _exports() -> list[bytes]:
    exports, first_ns = [], time.time_ns() - SECONDS * S
    for first in range(0, REQUESTS, _REQUESTS_PER_EXPORT):
        count, epoch_ns = min(_REQUESTS_PER_EXPORT, REQUESTS - first), first_ns + first * S // REQUESTS_PER_S
        whole = served(STAGES, count, 1000 / REQUESTS_PER_S, epoch_ns, first, batch_size=8).message
        exports += [type(whole)(resource_spans=[each]).SerializeToString() for each in whole.resource_spans]
    return exports


def _groups(
    export: bytes, parse: Callable[..., ExportTraceServiceRequest] = parse_message
) -> list[SpanGroup]:
    request = parse(export, ExportTraceServiceRequest)
    return span_groups(request, request.resource_spans[0].scope_spans[0].spans[-1].end_time_unix_nano)[0]


def _decode(messages: Sequence[tuple[int, bytes]]) -> None:
    for _, data in messages:
        for span in decode_group(data).spans:
            _ = span.id, span.parent_id, span.name, span.start_utc_ns, span.end_utc_ns, span.error


def _process(messages: Sequence[tuple[int, bytes]]) -> list[bytes]:
    counters = [SpanCounter(str(number), 1 / PARTITIONS) for number in range(PARTITIONS)]
    results = []
    for offset, (partition, data) in enumerate(messages):
        counters[partition].take(offset, data, time.time_ns())
        if offset % (len(messages) // SECONDS) == 0:
            results += [window.SerializeToString() for each in counters for window in each.results()]
    for counter in counters:
        counter.settle_all()
        results += [window.SerializeToString() for window in counter.results()]
    return results


async def _store(results: Sequence[bytes]) -> None:
    drops = metrics.SERVICE_DROPS.counter(CollectorRegistry())
    with tempfile.TemporaryDirectory() as folder, open_services(Path(folder), drops) as store:
        await store.write([ServiceWindow.FromString(data) for data in results])
        assert sum(each.spans for each in store.totals() if each.stage) == SPANS


async def _through_kafka(brokers: Brokers, exports: Sequence[bytes]) -> float:
    await topics.create_topics(brokers)
    async with topics.connected(topics.new_producer(brokers)) as producer:
        began = time.process_time()
        for export in exports:
            await KafkaSpanStore(producer).store(_groups(export))
        _report("gateway, with Kafka's producer", began)
        requests: dict[tuple[str, int], int] = {}

        class Watched(TopicSink[ServiceWindow]):
            async def write(self, windows: Sequence[ServiceWindow]) -> None:
                await super().write(windows)
                requests.update(
                    {(w.source, w.start_utc_ns): w.requests.count for w in windows if w.downstream}
                )

        sink = Watched(producer, encode_window, Counter("oversize", "", registry=CollectorRegistry()))
        began = time.process_time()
        processing = asyncio.create_task(count_spans(brokers, sink, CollectorRegistry()))
        while sum(requests.values()) < REQUESTS and not processing.done():
            await asyncio.wait([processing], timeout=0.2)
        rate = _report("processor, with Kafka's clients", began)
        processing.cancel()
        await asyncio.wait([processing])
        return rate


def _report(name: str, began: float, spans: int = SPANS) -> float:
    rate = spans / (time.process_time() - began)
    print(f"{name:34} {rate:12,.0f} spans per CPU-second", flush=True)
    return rate


def main() -> None:
    """Print each rate, and fail if the processor's is below its target."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kafka", metavar="H:P", help="a Kafka of its own, which has no spans yet")
    options, exports = parser.parse_args(), _exports()

    began = time.process_time()
    keyed = ((group.trace_id, group.SerializeToString()) for export in exports for group in _groups(export))
    messages = [(zlib.crc32(key) % PARTITIONS, data) for key, data in keyed]
    _report("gateway, protobuf", began)
    some = [_groups(export) for export in exports[:100]]
    texts = [
        json.dumps(traces_document((g.trace_id, nodes_of(g)) for g in groups)).encode() for groups in some
    ]
    began = time.process_time()
    _report(
        "gateway, JSON", began, sum(len(group.spans) for text in texts for group in _groups(text, from_json))
    )

    began = time.process_time()
    _decode(messages)
    _report("decoding alone (the baseline)", began)
    began = time.process_time()
    results = _process(messages)
    rate = _report("processor", began)
    began = time.process_time()
    asyncio.run(_store(results))
    _report("console's store", began)
    if options.kafka:
        rate = asyncio.run(_through_kafka(Brokers.parse(options.kafka), exports))
    if rate < TARGET:
        raise SystemExit(f"The processor is below its target of {TARGET:,}.")


if __name__ == "__main__":
    main()
