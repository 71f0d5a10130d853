"""HOST:PORT addresses, and listening on one."""

import errno
import ipaddress
import socket
from typing import NamedTuple, Self

from rankwatch.errors import RankwatchError


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, flag: str) -> Self:
        """Parse the value of a flag. An IPv6 host goes in brackets."""
        host, _, port = text.strip().rpartition(":")
        if not host or "/" in host or not (port.isdecimal() and len(port) <= 5 and int(port) < 1 << 16):
            raise RankwatchError(f"{flag} must be HOST:PORT, such as 127.0.0.1:7417, and is {text!r}.")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """Whether the host always means this machine. DNS is not consulted."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def local(self) -> "Address":
        """The address that a local client uses to reach a server that listens here."""
        return Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host), self.port)


def listen(text: str, flag: str, *, beyond_loopback: bool) -> socket.socket:
    """Return a socket that listens on the address given with a flag."""
    address = Address.parse(text, flag)
    try:
        family, _, _, _, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        if not (beyond_loopback or ipaddress.ip_address(place[0]).is_loopback):
            raise RankwatchError(
                f"{flag} {address} can be reached from other machines, so it needs --tls-cert, --tls-key and "
                "--tokens-file. Pass --insecure instead if you trust the whole network."
            )
        return socket.create_server(place, family=family)
    except UnicodeError as error:
        raise RankwatchError(f"{flag} {address} does not name a host.") from error
    except OSError as error:
        reason = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise RankwatchError(f"Cannot listen on {address}: {reason}. Choose another with {flag}.") from error


def address_of(listener: socket.socket) -> Address:
    """Return the address that a socket listens on, with the port that the kernel chose."""
    return Address(*listener.getsockname()[:2])
