"""Sets up the gateway, which takes batches from agents."""

from ingest_gateway.batches.service import Gateway
from ingest_gateway.batches.stores import BatchStore
from ingest_gateway.relay.orders import Relay
from ingest_gateway.server import GrpcPort
from rankwatch_cli.service import Service


def add_gateway(service: Service, port: GrpcPort, store: BatchStore, relay: Relay) -> None:
    """Take batches and hand out orders on the port, once it is open."""
    gateway = Gateway(port, store, service.registry, relay)
    service.readiness.append(lambda: gateway.problem)
    service.spawn(gateway.watch_store())


async def open_port(service: Service, port: GrpcPort, where: str) -> None:
    """Start serving the gRPC services that were added to the port."""
    address = await service.parts.enter_async_context(port.serving(where))
    service.say(f"agents connect to {address}")
