"""A client's token and TLS settings, for a gateway or a console."""

import ssl
from dataclasses import dataclass
from pathlib import Path

from rankwatch._internal.addresses import Address
from rankwatch._internal.security.secrets import Secret
from rankwatch._internal.security.tls import KeyPair, client_context
from rankwatch.errors import RankwatchError


@dataclass(frozen=True)
class Credentials:
    """Files are read at each connection, so a renewed one needs no restart."""

    tls: bool = False
    ca: Path | None = None
    identity: KeyPair | None = None
    token: Secret = Secret("token")  # noqa: RUF009
    # The token may cross a network unencrypted.
    insecure: bool = False

    def ssl_context(self) -> ssl.SSLContext:
        return client_context(self.ca, "--tls-ca", self.identity)

    def headers(self, address: Address | None, *, tls: bool) -> dict[str, str]:
        """Return the headers for a call to the address. None stands for a Unix socket."""
        token = self.token.read_word()
        if token and address and not (tls or self.insecure or address.is_loopback):
            raise RankwatchError(
                f"The token would reach {address} unencrypted. Pass --tls or --tls-ca, "
                "or --insecure if you trust the whole network."
            )
        return {"authorization": f"Bearer {token}"} if token else {}
