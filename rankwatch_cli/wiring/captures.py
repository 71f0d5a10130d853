"""Sets up captures: the console's side, the gateway's side, and the orders between them."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from ingest_gateway.relay.console import RemoteConsole
from ingest_gateway.relay.files import FileRelay
from ingest_gateway.relay.orders import Relay
from ingest_gateway.relay.topic import OrderTopic, follow_orders
from ingest_gateway.server import GrpcPort
from rankwatch._internal.captures.orders import CaptureDestination
from rankwatch._internal.net.console_api import Api
from rankwatch._internal.security.credentials import Credentials
from rankwatch._internal.security.secrets import Secret
from rankwatch._internal.security.tls import client_context
from rankwatch.errors import RankwatchError
from rankwatch_cli.options.groups import options_in
from rankwatch_cli.service import Service
from rankwatch_cli.wiring.kafka import Cluster
from sinks.delivery.retry import FollowerMeters
from web_console.captures.audit_log import open_log
from web_console.captures.downloads import downloads_router
from web_console.captures.gateway_routes import internal_router
from web_console.captures.receiver import ConsoleReceiver
from web_console.captures.routes import captures_router
from web_console.captures.service import Captures
from web_console.captures.store import Limits

_MB = 1_000_000

_option = options_in("Captures")


@dataclass(frozen=True)
class CaptureOptions:
    captures_mb: Annotated[
        int, _option("Disk for captures. When it is full, the oldest are deleted.", "MB", min=1)
    ] = Limits.disk_bytes // _MB
    captures_days: Annotated[
        int, _option("How long a capture is kept, unless it is a baseline.", "DAYS", min=1, max=3650)
    ] = Limits.keep.days
    max_captures_running: Annotated[
        int, _option("How many captures may be under way at once.", "N", min=1, max=256)
    ] = Limits.running


@dataclass(frozen=True)
class RelayOptions:
    """Where a gateway delivers captures."""

    console: Annotated[
        str | None,
        _option("The console's HTTP address. Not needed on loopback without TLS or tokens.", "H:P"),
    ] = None
    console_tls: Annotated[
        bool, _option("Use TLS, trusting the system's authorities.", name="--console-tls")
    ] = False
    console_ca: Annotated[Path | None, _option("Use TLS, trusting this authority.", "FILE")] = None
    console_token_file: Annotated[
        Path | None, _option("A token with the `agent` right, or set RANKWATCH_CONSOLE_TOKEN.", "FILE")
    ] = None

    def api(self, *, insecure: bool) -> Api | None:
        token = Secret("console-token", self.console_token_file)
        tls = self.console_tls or bool(self.console_ca)
        if not self.console:
            if tls or self.console_token_file:
                raise RankwatchError("--console-tls, --console-ca and --console-token-file need --console.")
            return None
        if self.console_ca:
            client_context(self.console_ca, "--console-ca")
        api = Api.parse(self.console, "--console", Credentials(tls, self.console_ca, None, token, insecure))
        if token.read() and not (api.tls or insecure or api.address.is_loopback):
            raise RankwatchError(
                f"The token would reach {api} unencrypted. Pass --console-tls or --console-ca, "
                "or --insecure if you trust the whole network."
            )
        return api


def add_captures(
    service: Service, data_dir: Path, options: CaptureOptions, cluster: Cluster | None
) -> Captures:
    """Keep captures and serve them. Without Kafka, `add_local_relay` must follow."""
    limits = Limits(options.captures_mb * _MB, timedelta(options.captures_days), options.max_captures_running)
    log = service.parts.enter_context(open_log(data_dir))
    captures = Captures(data_dir / "captures", log, limits, service.registry)
    for router in (captures_router, downloads_router):
        service.app.include_router(router(captures))
    service.app.include_router(internal_router(ConsoleReceiver(captures)))
    service.spawn(captures.run())
    if cluster:
        topic = OrderTopic(cluster.producer, service.url)
        service.spawn(topic.announce())
        captures.connect(topic)
    return captures


def add_local_relay(service: Service, port: GrpcPort, captures: Captures, cluster: Cluster | None) -> Relay:
    """Add the gateway's relay, for a console in the same process."""
    relay = _add_relay(service, port, ConsoleReceiver(captures))
    if cluster:
        dropped = FollowerMeters(service.registry, "orders").dropped
        service.spawn(follow_orders(cluster.brokers, relay, dropped))
    else:
        captures.connect(relay, sole_gateway=True)
    return relay


def add_relay(service: Service, port: GrpcPort, options: RelayOptions, cluster: Cluster) -> Relay:
    """Add the gateway's relay, for a console in another process."""
    console = RemoteConsole(options.api(insecure=service.guard.insecure))
    service.parts.push_async_callback(console.aclose)
    relay = _add_relay(service, port, console)
    dropped = FollowerMeters(service.registry, "orders").dropped
    service.spawn(follow_orders(cluster.brokers, relay, dropped, console.use_announced_url))
    return relay


def _add_relay(service: Service, port: GrpcPort, console: CaptureDestination) -> Relay:
    FileRelay(port, console, service.registry)
    relay = Relay(console, service.registry)
    service.spawn(relay.run())
    return relay
