"""TLS contexts from PEM files, with errors that name the flag."""

import ssl
from pathlib import Path
from typing import NamedTuple

from rankwatch.errors import RankwatchError


class KeyPair(NamedTuple):
    """A certificate chain and its key, given as `--PREFIX-cert` and `--PREFIX-key`."""

    prefix: str
    cert: Path
    key: Path

    def load_into(self, context: ssl.SSLContext) -> None:
        try:
            # With no password given, OpenSSL would ask for one at the terminal.
            context.load_cert_chain(self.cert, self.key, password="")
        except OSError as error:
            unfit = "they must be a PEM certificate and its own key, with no passphrase"
            raise RankwatchError(
                f"Cannot use --{self.prefix}-cert {self.cert} with --{self.prefix}-key {self.key}: "
                f"{unfit if isinstance(error, ssl.SSLError) else error.strerror}."
            ) from error


def key_pair(prefix: str, cert: Path | None, key: Path | None) -> KeyPair | None:
    if cert and key:
        return KeyPair(prefix, cert, key)
    if cert or key:
        raise RankwatchError(f"--{prefix}-cert and --{prefix}-key go together.")
    return None


def client_context(ca: Path | None, flag: str, identity: KeyPair | None = None) -> ssl.SSLContext:
    """Return a context that trusts the authorities in `ca`, or the system's if `ca` is None."""
    try:
        context = ssl.create_default_context(cafile=ca)
    except OSError as error:
        reason = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise RankwatchError(f"Cannot use {flag} {ca}: {reason}.") from error
    if identity:
        identity.load_into(context)
    return context


def server_context(identity: KeyPair) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    identity.load_into(context)
    return context
