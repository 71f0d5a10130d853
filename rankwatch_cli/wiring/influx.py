"""Sets up the writing of results to InfluxDB."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from rankwatch._internal.security.secrets import Secret
from rankwatch._internal.security.tls import client_context
from rankwatch_cli.options.groups import options_in
from rankwatch_cli.service import Service
from rankwatch_cli.wiring.followers import add_follower
from rankwatch_cli.wiring.kafka import Cluster
from sinks.base import Sink
from sinks.delivery.retry import FollowerMeters
from sinks.influx.server import DATABASE, RETENTION_DAYS, InfluxServer
from sinks.influx.sink import InfluxSink, influx_sink

_FOLLOWER = "influx"
# InfluxDB counts a duration in 64 bits of nanoseconds.
_MAX_RETENTION_DAYS = 36_500

_option = options_in("InfluxDB")


@dataclass(frozen=True)
class InfluxOptions:
    influx: Annotated[str | None, _option("Also write results to this InfluxDB.", "URL")] = None
    influx_database: Annotated[str, _option("The database, or on 2.x the bucket.", "NAME")] = DATABASE
    influx_retention_days: Annotated[
        int,
        _option("Of a database that rankwatch creates. 0 keeps all.", "DAYS", min=0, max=_MAX_RETENTION_DAYS),
    ] = RETENTION_DAYS
    influx_ca: Annotated[Path | None, _option("Trust this authority for an https URL.", "FILE")] = None
    influx_user: Annotated[str | None, _option("Log in to 1.x as this user.", "NAME")] = None
    influx_password_file: Annotated[
        Path | None, _option("That user's password, or set RANKWATCH_INFLUX_PASSWORD.", "FILE")
    ] = None
    influx_org: Annotated[str | None, _option("The organisation on 2.x. Omit it on 3.x.", "NAME")] = None
    influx_token_file: Annotated[
        Path | None, _option("The token for 2.x or 3.x, or set RANKWATCH_INFLUX_TOKEN.", "FILE")
    ] = None

    def server(self) -> InfluxServer | None:
        if not self.influx:
            return None
        password = Secret("influx-password", self.influx_password_file)
        token = Secret("influx-token", self.influx_token_file)
        return InfluxServer(
            self.influx,
            self.influx_database,
            self.influx_retention_days,
            client_context(self.influx_ca, "--influx-ca") if self.influx_ca else None,
            user=self.influx_user or "",
            password=password if password.read() else None,
            org=self.influx_org or "",
            token=token if token.read() else None,
        )


async def open_influx(service: Service, options: InfluxOptions) -> InfluxSink | None:
    """Return a sink that lasts as long as the service, if a server is given."""
    if not (server := options.server()):
        return None
    refused = FollowerMeters(service.registry, _FOLLOWER).refused
    return await service.parts.enter_async_context(influx_sink(server, refused))


async def add_influx(service: Service, options: InfluxOptions, source: Cluster | Path) -> list[Sink]:
    """Feed InfluxDB as `add_follower` does, if a server is given."""
    sink = await open_influx(service, options)
    return add_follower(service, _FOLLOWER, sink, source) if sink else []
