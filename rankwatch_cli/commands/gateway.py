"""Take batches from agents and put them in Kafka."""

from ingest_gateway.batches.stores import KafkaStore
from ingest_gateway.otlp.exports import KafkaSpanStore
from ingest_gateway.server import GrpcPort
from rankwatch_cli.options.security import ServerOptions
from rankwatch_cli.options.shared import ANY_LOOPBACK_PORT, DEFAULT_GRPC, Grpc, Http, Kafka
from rankwatch_cli.service import Service, run_service
from rankwatch_cli.wiring.captures import RelayOptions, add_relay
from rankwatch_cli.wiring.gateway import add_gateway, open_port
from rankwatch_cli.wiring.kafka import KafkaOptions, connect


def command(
    *,
    kafka: Kafka,
    grpc: Grpc = DEFAULT_GRPC,
    http: Http = ANY_LOOPBACK_PORT,
    relay_options: RelayOptions,
    kafka_options: KafkaOptions,
    security: ServerOptions,
) -> None:
    """Take batches and OTLP, acknowledge each once Kafka has it, and relay captures. Any number may run."""

    async def assemble(service: Service) -> None:
        cluster = await connect(service, kafka, kafka_options)
        port = GrpcPort(service.guard)
        relay = add_relay(service, port, relay_options, cluster)
        add_gateway(service, port, KafkaStore(cluster.producer), KafkaSpanStore(cluster.producer), relay)
        await open_port(service, port, grpc)

    run_service("gateway", http, security.guard(), assemble)
