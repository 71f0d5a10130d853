"""Evaluate the events in Kafka and publish the results."""

from rankwatch._internal.model.thresholds import load_policy
from rankwatch_cli.options.security import ServerOptions
from rankwatch_cli.options.shared import ANY_LOOPBACK_PORT, Http, Kafka, Thresholds
from rankwatch_cli.service import Service, run_service
from rankwatch_cli.wiring.influx import InfluxOptions, add_influx
from rankwatch_cli.wiring.kafka import KafkaOptions, connect
from rankwatch_cli.wiring.processor import add_kafka_processor


def command(
    *,
    kafka: Kafka,
    thresholds: Thresholds = None,
    http: Http = ANY_LOOPBACK_PORT,
    kafka_options: KafkaOptions,
    influx_options: InfluxOptions,
    security: ServerOptions,
) -> None:
    """Evaluate the events in Kafka, and publish the results. Several processors share the jobs."""
    policy = load_policy(thresholds)

    async def assemble(service: Service) -> None:
        cluster = await connect(service, kafka, kafka_options)
        await add_influx(service, influx_options, cluster)
        await add_kafka_processor(service, cluster, policy)

    run_service("processor", http, security.guard(), assemble)
