"""The flags for TLS and tokens: those of a service, and those of its clients."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from rankwatch._internal.security.credentials import Credentials
from rankwatch._internal.security.guard import Guard
from rankwatch._internal.security.secrets import Secret
from rankwatch._internal.security.tls import key_pair
from rankwatch_cli.options.groups import options_in

_option = options_in("Security")
_Insecure = Annotated[bool, _option("Go beyond loopback without TLS, or without tokens.", name="--insecure")]


@dataclass(frozen=True)
class ServerOptions:
    """Who may connect to a service."""

    tls_cert: Annotated[Path | None, _option("The PEM certificate for TLS on every port.", "FILE")] = None
    tls_key: Annotated[Path | None, _option("The key of --tls-cert.", "FILE")] = None
    client_ca: Annotated[
        Path | None, _option("On gRPC, let in only certificates that this authority signed.", "FILE")
    ] = None
    tokens_file: Annotated[
        Path | None,
        _option("Lines of NAME RIGHTS TOKEN, or set RANKWATCH_TOKENS. All calls then need a token.", "FILE"),
    ] = None
    insecure: _Insecure = False

    def guard(self) -> Guard:
        return Guard(
            insecure=self.insecure,
            identity=key_pair("tls", self.tls_cert, self.tls_key),
            client_ca=self.client_ca,
            tokens_file=self.tokens_file,
        )


@dataclass(frozen=True)
class ClientOptions:
    """How to connect to a service."""

    tls: Annotated[bool, _option("Use TLS, trusting the system's authorities.", name="--tls")] = False
    tls_ca: Annotated[Path | None, _option("Use TLS, trusting this authority.", "FILE")] = None
    client_cert: Annotated[Path | None, _option("Present this PEM certificate to a gateway.", "FILE")] = None
    client_key: Annotated[Path | None, _option("The key of --client-cert.", "FILE")] = None
    token_file: Annotated[Path | None, _option("The token to send, or set RANKWATCH_TOKEN.", "FILE")] = None
    insecure: _Insecure = False

    def credentials(self) -> Credentials:
        identity = key_pair("client", self.client_cert, self.client_key)
        tls = self.tls or bool(self.tls_ca or identity)
        return Credentials(tls, self.tls_ca, identity, Secret("token", self.token_file), self.insecure)
