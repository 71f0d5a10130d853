"""The gRPC port: TLS, access control and the health service. Other modules add the services."""

import contextlib
import logging
import tempfile
import urllib.parse
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeAlias

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from rankwatch._internal.addresses import Address, address_of
from rankwatch._internal.net.grpc_channel import ADMITTED
from rankwatch._internal.security.guard import Guard, RefusedError
from rankwatch._internal.security.rights import Right
from rankwatch.errors import RankwatchError
from rankwatch.v1 import ingest_pb2

_log = logging.getLogger(__name__)

# gRPC's own default, and so what OpenTelemetry's exporters expect.
MAX_MESSAGE_BYTES = 4 << 20
# An agent has one stream, and a few more while it uploads a capture.
_MAX_STREAMS_PER_CONNECTION = 64
_INGEST = ingest_pb2.DESCRIPTOR.services_by_name["IngestService"].full_name
_OPTIONS = (
    # Otherwise two gateways could listen on the same port, with no error.
    ("grpc.so_reuseport", 0),
    # Close the streams of nodes that vanished, and allow agents to send keepalive pings too.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # Tuning the flow-control window costs a ping for each message. A fixed one fits any agent's traffic.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 256 << 10),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_concurrent_streams", _MAX_STREAMS_PER_CONNECTION),
)

Answer: TypeAlias = Callable[[bytes, Any], Awaitable[bytes]]


class GrpcPort:
    """Add services to `server` before `serving`. Each of their streaming methods must begin with `admit`."""

    def __init__(self, guard: Guard) -> None:
        self.server = grpc.aio.server(options=_OPTIONS)
        self._guard = guard
        self._address = Address("", 0)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        # Where an agent that this process starts connects, with no credentials.
        self.private_target = ""

    @contextlib.asynccontextmanager
    async def serving(self, where: str) -> AsyncIterator[Address]:
        """Serve, and yield the address."""
        # gRPC gives no reason for a failed bind, so a plain socket tries first.
        with self._guard.listen(where, "--grpc", certificates=True) as listener:
            self._address = address = address_of(listener)
        with contextlib.ExitStack() as held:
            try:
                self._bind(address, held)
            except RuntimeError as error:
                raise RankwatchError(f"Cannot listen on {address}. Choose another with --grpc.") from error
            await self.set_health(serving=True)
            await self.server.start()
            try:
                yield address
            finally:
                await self._health.enter_graceful_shutdown()
                await self.server.stop(grace=0.5)

    def _bind(self, address: Address, held: contextlib.ExitStack) -> None:
        if self._guard.identity:
            self.server.add_secure_port(str(address), self._credentials())
        else:
            self.server.add_insecure_port(str(address))
        self.private_target = str(address.local)
        if self._guard.identity or self._guard.has_tokens:
            # Only this user can enter the folder.
            folder = held.enter_context(tempfile.TemporaryDirectory(prefix="rankwatch-"))
            self.private_target = f"unix:{folder}/grpc"
            self.server.add_insecure_port(self.private_target)

    def _credentials(self) -> grpc.ServerCredentials:
        identity, client_ca = self._guard.identity, self._guard.client_ca
        assert identity
        loaded = self._guard.certificates_changed_ns()

        def read() -> Any:
            pair = identity.key.read_bytes(), identity.cert.read_bytes()
            roots = client_ca.read_bytes() if client_ca else None
            return grpc.ssl_server_certificate_configuration([pair], roots)

        def renewed() -> Any:
            nonlocal loaded
            with contextlib.suppress(OSError):
                if (now := self._guard.certificates_changed_ns()) != loaded:
                    loaded = now
                    return read()
            return None

        return grpc.dynamic_ssl_server_credentials(read(), renewed, bool(client_ca))

    async def set_health(self, *, serving: bool) -> None:
        """Set what the health service answers, which is whether batches can be stored."""
        answers = health_pb2.HealthCheckResponse
        for service in ("", _INGEST):
            await self._health.set(service, answers.SERVING if serving else answers.NOT_SERVING)

    def add_unary(self, service: str, method: str, right: Right, answer: Answer) -> None:
        """Serve a unary method on bytes. gRPC's own handler would read the message before access checks."""

        async def call(_: object, context: Any) -> bytes:
            await self.admit(context, right)
            if (request := await context.read()) is grpc.aio.EOF:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The call has no message.")
            return await answer(request, context)

        self.add_method(service, method, grpc.stream_unary_rpc_method_handler(call))

    def add_method(self, service: str, method: str, handler: Any) -> None:
        """Serve one method of a service whose generated servicer is not used."""
        generic = grpc.method_handlers_generic_handler(service, {method: handler})
        self.server.add_generic_rpc_handlers([generic])

    async def admit(self, context: Any, right: Right) -> None:
        """End the call unless its caller has the right. An agent gets a header that says it was admitted."""
        await self._check(context, right)
        if right == Right.AGENT:
            # If the caller has gone, the first read will show that.
            with contextlib.suppress(grpc.aio.BaseError):
                await context.send_initial_metadata(((ADMITTED, "1"),))

    async def _check(self, context: Any, right: Right) -> None:
        kind, _, place = urllib.parse.unquote(context.peer()).partition(":")
        # TLS has already checked the certificate. If there are tokens too, the token decides the rights.
        if kind.startswith("unix") or (self._guard.client_ca and not self._guard.has_tokens):
            return
        authorization = dict(context.invocation_metadata() or ()).get("authorization", "")
        peer = Address.parse(place, "A peer's address")
        try:
            self._guard.admit(right, authorization, peer, self._address.local)
        except RefusedError as error:
            _log.warning("Refused a gRPC call from %s. %s", peer.host, error)
            code = grpc.StatusCode.PERMISSION_DENIED if error.known else grpc.StatusCode.UNAUTHENTICATED
            await context.abort(code, str(error))
