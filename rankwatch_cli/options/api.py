"""The flags of commands that call the HTTP API."""

from dataclasses import dataclass
from typing import Annotated

from rankwatch.client import Client
from rankwatch.errors import RankwatchError
from rankwatch_cli.options.groups import option
from rankwatch_cli.options.security import ClientOptions
from rankwatch_cli.options.shared import DEFAULT_HTTP

# Someone is waiting at a terminal.
_TIMEOUT_S = 30.0


@dataclass(frozen=True)
class ApiOptions(ClientOptions):
    http: Annotated[str, option("The HTTP address or URL of `up` or `console`.", "H:P")] = DEFAULT_HTTP


def connect(options: ApiOptions) -> Client:
    if options.client_cert or options.client_key:
        raise RankwatchError("The HTTP API takes tokens, not certificates: give one with --token-file.")
    return Client(
        options.http,
        token_file=options.token_file,
        tls=options.tls,
        ca=options.tls_ca,
        insecure=options.insecure,
        timeout_s=_TIMEOUT_S,
    )
