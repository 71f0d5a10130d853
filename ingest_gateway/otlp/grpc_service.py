"""OTLP over gRPC. The port itself refuses a message that is too large, before and after gzip."""

import functools
from typing import Any

from ingest_gateway.otlp.exports import SIGNALS, ExportError, Receiver, Signal
from ingest_gateway.server import GrpcPort
from rankwatch._internal.security.rights import Right
from rankwatch._internal.versions import parse_message


def add_otlp_services(port: GrpcPort, receiver: Receiver) -> None:

    async def export(signal: Signal, data: bytes, context: Any) -> bytes:
        try:
            with receiver.handling(signal) as hold:
                hold(len(data))
                return (await receiver.export(signal, data, parse_message)).SerializeToString()
        except ExportError as error:
            await context.abort(error.failure.code, str(error))
            raise

    # The generated servicers would answer a message that does not parse with INTERNAL or UNKNOWN.
    for signal in SIGNALS:
        port.add_unary(signal.service, "Export", Right.OTLP, functools.partial(export, signal))
