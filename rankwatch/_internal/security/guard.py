"""Decides where a service may listen and which callers it admits, for both HTTP and gRPC."""

import base64
import contextlib
import os
import pwd
import socket
from pathlib import Path

from rankwatch._internal.addresses import Address, address_of, listen
from rankwatch._internal.security.peers import peer_uid
from rankwatch._internal.security.rights import Caller, Right, Tokens
from rankwatch._internal.security.secrets import Secret
from rankwatch._internal.security.tls import KeyPair, client_context, server_context
from rankwatch.errors import RankwatchError

ALL_RIGHTS = frozenset(Right)
# What any user of the machine may do at a loopback service that has no tokens.
_LOCAL_USER_RIGHTS = frozenset({Right.READ, Right.OTLP})


class RefusedError(Exception):
    """Access is denied. `known` is true if the caller was identified, but lacks the right."""

    def __init__(self, message: str, *, known: bool) -> None:
        super().__init__(message)
        self.known = known


class Guard:
    """Checks callers. If tokens are set, each call needs one. If not, the kernel names the local user."""

    def __init__(
        self,
        *,
        insecure: bool = False,
        identity: KeyPair | None = None,
        client_ca: Path | None = None,
        tokens_file: Path | None = None,
    ) -> None:
        if client_ca and not identity:
            raise RankwatchError("--client-ca needs --tls-cert and --tls-key.")
        if identity:
            server_context(identity)
        if client_ca:
            client_context(client_ca, "--client-ca")
        self.insecure = insecure
        self.identity = identity
        self.client_ca = client_ca
        self._tokens = Tokens(Secret("tokens", tokens_file))
        self._public_ports: set[int] = set()
        # Whoever ran `sudo rankwatch up` expects to use it from their own browser.
        sudo_uid = os.environ.get("SUDO_UID", "")
        self._owners = {0, os.geteuid(), *([int(sudo_uid)] if sudo_uid.isdecimal() else [])}

    @property
    def has_tokens(self) -> bool:
        return bool(self._tokens)

    def certificates_changed_ns(self) -> tuple[int, ...]:
        """Return when each TLS file last changed. Raises `OSError` while one is being replaced."""
        files = (self.identity.cert, self.identity.key, self.client_ca) if self.identity else ()
        return tuple(file.stat().st_ctime_ns for file in files if file)

    def protects(self, *, certificates: bool) -> bool:
        """Tell whether a port has TLS and authentication. Only some ports can check `certificates`."""
        return bool(self.identity and (self.has_tokens or (certificates and self.client_ca)))

    def listen(self, text: str, flag: str, *, certificates: bool = False) -> socket.socket:
        """Return a socket that listens on the address given with a flag."""
        beyond_loopback = self.insecure or self.protects(certificates=certificates)
        listener = listen(text, flag, beyond_loopback=beyond_loopback)
        if not (address := address_of(listener)).is_loopback:
            self._public_ports.add(address.port)
        return listener

    def takes_any_name(self, port: int) -> bool:
        """Tell whether a request's Host header may name something other than loopback.

        With DNS rebinding, any web page can point its own name at 127.0.0.1. But it cannot know a token.
        """
        return self.has_tokens or port in self._public_ports

    def admit(self, right: Right, authorization: str, peer: Address, own: Address) -> Caller:
        """Return the caller, or raise `RefusedError`."""
        if self.has_tokens:
            if (caller := self._tokens.find(_token_in(authorization))) is None:
                problem = "The token is not known" if authorization else "A token is needed"
                raise RefusedError(f"{problem}: give one with --token-file or RANKWATCH_TOKEN.", known=False)
            remedy = "Use a token that has it."
        else:
            caller = self._local_caller(peer, own)
            remedy = "Run this as the user who started rankwatch, or as root, or give it --tokens-file."
        if right not in caller.rights:
            raise RefusedError(f"{caller.name} lacks the `{right}` right. {remedy}", known=True)
        return caller

    def _local_caller(self, peer: Address, own: Address) -> Caller:
        uid = peer_uid(peer, own)
        name = peer.host if uid is None else _user_name(uid)
        return Caller(name, ALL_RIGHTS if self.insecure or uid in self._owners else _LOCAL_USER_RIGHTS)


def _user_name(uid: int) -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return f"uid {uid}"


def _token_in(authorization: str) -> str:
    scheme, _, value = authorization.strip().partition(" ")
    if scheme.lower() == "basic":
        # A browser asks for a name and a password, and the token goes in as the password.
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).decode().partition(":")[2].strip()
    return value.strip() if scheme.lower() == "bearer" else ""
