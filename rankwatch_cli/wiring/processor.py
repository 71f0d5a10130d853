"""Sets up the processor, which runs the engine on Kafka or on a local journal."""

from pathlib import Path

from rankwatch._internal.kafka import topics
from rankwatch._internal.kafka.consumer import open_consumer
from rankwatch._internal.model.thresholds import ThresholdPolicy
from rankwatch_cli.service import Service
from rankwatch_cli.wiring.kafka import Cluster
from sinks.base import Sink
from sinks.kafka.results import TopicSink
from sinks.kafka.services import encode_window
from stream_processors.live.kafka_log import FETCH_BYTES
from stream_processors.live.kafka_processor import GROUP, KafkaProcessor
from stream_processors.live.local import LocalProcessor, local_processor
from stream_processors.live.meters import Meters
from stream_processors.spans.kafka import count_spans


async def add_kafka_processor(service: Service, cluster: Cluster, policy: ThresholdPolicy) -> None:
    """Run the engine on the events topic, and count the spans topic."""
    # Importing Faust takes a second, and the other services do not need it.
    from stream_processors.live.faust_app import faust_group

    brokers, producer = cluster
    enter, meters = service.parts.enter_async_context, Meters(service.registry)
    reader = await enter(open_consumer(brokers, max_partition_fetch_bytes=FETCH_BYTES))
    group = await enter(faust_group(brokers, GROUP, topics.EVENTS, reader))
    processor = KafkaProcessor(group, reader, producer, policy, meters)
    service.liveness.append(processor.stalled)
    service.readiness.append(processor.unready)
    service.expositions.append(processor.exposition)
    service.spawn(processor.host.run())
    service.spawn(count_spans(brokers, TopicSink(producer, encode_window, meters.oversize), service.registry))


async def add_local_processor(
    service: Service, data_dir: Path, sink: Sink, policy: ThresholdPolicy
) -> LocalProcessor:
    """Run the engine without Kafka. The gateway stores its batches in the returned processor."""
    making = local_processor(data_dir, sink, policy, service.registry)
    processor = await service.parts.enter_async_context(making)
    service.expositions.append(processor.exposition)
    service.spawn(processor.run())
    return processor
