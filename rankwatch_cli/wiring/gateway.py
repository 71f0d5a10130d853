"""Sets up the gateway, which takes batches from agents and OTLP from model servers."""

from ingest_gateway.batches.service import Gateway
from ingest_gateway.batches.stores import BatchStore
from ingest_gateway.otlp.exports import Receiver, SpanStore
from ingest_gateway.otlp.grpc_service import add_otlp_services
from ingest_gateway.otlp.http_routes import otlp_router
from ingest_gateway.relay.orders import Relay
from ingest_gateway.server import GrpcPort
from rankwatch_cli.service import Service


def add_gateway(service: Service, port: GrpcPort, store: BatchStore, spans: SpanStore, relay: Relay) -> None:
    """Take batches and OTLP, and hand out orders, once the port is open. OTLP also comes over HTTP."""
    gateway = Gateway(port, store, service.registry, relay)
    service.readiness.append(lambda: gateway.problem)
    service.spawn(gateway.watch_store())
    receiver = Receiver(spans, service.registry)
    add_otlp_services(port, receiver)
    service.app.include_router(otlp_router(receiver))


async def open_port(service: Service, port: GrpcPort, where: str) -> None:
    """Start serving the gRPC services that were added to the port."""
    address = await service.parts.enter_async_context(port.serving(where))
    service.say(f"agents connect to {address}")
