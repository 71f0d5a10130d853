"""A client's gRPC channel to a gateway."""

import asyncio
import ssl
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from rankwatch._internal.addresses import Address
from rankwatch._internal.security.credentials import Credentials

# A gateway sends this header once it has authenticated the caller.
ADMITTED = "rankwatch-admitted"

_UNIX = "unix:"
_OPTIONS = (
    # A node's http_proxy is meant for the internet, not for the cluster's own gateway.
    ("grpc.enable_http_proxy", 0),
    # Otherwise a new channel inherits the old channel's reconnect backoff.
    ("grpc.use_local_subchannel_pool", 1),
)


def once_admitted(method: Callable[..., Any], requests: AsyncIterable[Any], **options: Any) -> Any:
    """Start a streaming call that writes only after the gateway has sent `ADMITTED`.

    If a write races with a refusal, gRPC reports INTERNAL in place of the reason for the refusal.
    """

    async def held() -> AsyncIterator[Any]:
        if ADMITTED in await call.initial_metadata():
            async for request in requests:
                yield request
        else:
            await call.code()

    call = method(held(), **options)
    return call


@dataclass(frozen=True)
class Endpoint:
    """A gateway, as HOST:PORT or `unix:PATH`. Methods raise `RankwatchError` for a bad token or TLS file."""

    target: str
    credentials: Credentials = field(default_factory=Credentials)

    @classmethod
    def parse(cls, text: str, credentials: Credentials) -> "Endpoint":
        """Read `--gateway`, and check now that the credentials can be used."""
        target = text if text.startswith(_UNIX) else str(Address.parse(text, "--gateway"))
        endpoint = cls(target, credentials)
        endpoint.metadata()
        endpoint._channel_credentials()
        return endpoint

    def __str__(self) -> str:
        return self.target

    @asynccontextmanager
    async def channel(self) -> AsyncIterator[grpc.aio.Channel]:
        """Open a new channel. Each call on it must be given `metadata()`."""
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        if credentials := self._channel_credentials():
            channel = grpc.aio.secure_channel(self.target, credentials, _OPTIONS)
        else:
            channel = grpc.aio.insecure_channel(self.target, _OPTIONS)
        try:
            async with channel:
                yield channel
        finally:
            # gRPC swallows a cancellation that comes just as a call ends. A retry loop would never stop.
            if task.cancelling() > cancellations:
                raise asyncio.CancelledError

    def metadata(self) -> tuple[tuple[str, str], ...]:
        address = None if self.target.startswith(_UNIX) else Address.parse(self.target, "--gateway")
        return tuple(self.credentials.headers(address, tls=self.credentials.tls).items())

    def _channel_credentials(self) -> grpc.ChannelCredentials | None:
        if not self.credentials.tls:
            return None
        # Check the files here. gRPC accepts a bad file silently, and then fails every connection.
        self.credentials.ssl_context()
        # By default gRPC trusts its own list of authorities, and not the system's.
        ca = self.credentials.ca or ssl.get_default_verify_paths().cafile
        identity = self.credentials.identity
        pair = (identity.key.read_bytes(), identity.cert.read_bytes()) if identity else ()
        return grpc.ssl_channel_credentials(Path(ca).read_bytes() if ca else None, *pair)
