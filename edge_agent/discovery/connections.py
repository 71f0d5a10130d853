"""Finds the address at which a process met its peers, among its open TCP connections.

It only reads /proc, so it needs no privilege for one's own processes, and it touches no connection.
"""

import ipaddress
import os
import re
import struct
from collections.abc import Callable
from typing import NamedTuple

from edge_agent.discovery import procfs

_SOCKET = re.compile(r"socket:\[(\d+)\]")
_FLAGS = re.compile(r"^flags:\s+([0-7]+)", re.MULTILINE)
_ESTABLISHED, _LISTENING = "01", "0A"


class Address(NamedTuple):
    host: str
    port: str


class Server(NamedTuple):
    """The server of a rendezvous, as one of its clients sees it."""

    address: Address
    is_remote: bool = False
    # The client itself runs the server, as rank 0 does.
    is_own: bool = False
    # No other process is connected to its own server, so its job has one rank.
    is_private: bool = False
    # Any client's socket may look like this one, so the server may be a database or a proxy.
    is_doubtful: bool = False


class _Socket(NamedTuple):
    """A row of /proc/net/tcp or tcp6. The addresses are in the kernel's hexadecimal form."""

    local: str
    remote: str
    state: str
    is_ipv6: bool


def torch_store(folder: str) -> Server | None:
    """Return the TCPStore that the process is connected to.

    Its client is a blocking socket that closes on exec. Those of gloo and gRPC do not block, and NCCL's stay
    open on exec. It is an IPv6 socket wherever the kernel has IPv6, also for an IPv4 address.
    """
    return _first_server(folder, lambda flags: flags & (os.O_NONBLOCK | os.O_CLOEXEC) == os.O_CLOEXEC)


def jax_coordinator(folder: str) -> Server | None:
    """Return the first gRPC server that the process connected to. JAX connects before it does any work."""
    wanted = os.O_NONBLOCK | os.O_CLOEXEC
    return _first_server(folder, lambda flags: flags & wanted == wanted)


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host.lower().partition(".")[0] in ("localhost", "ip6-localhost", "")
    return address.is_loopback or address.is_unspecified


def _first_server(folder: str, has_flags: Callable[[int], bool]) -> Server | None:
    files = procfs.open_files(folder).items()
    inodes = {descriptor: found[1] for descriptor, target in files if (found := _SOCKET.fullmatch(target))}
    wanted = [inode for descriptor, inode in sorted(inodes.items()) if has_flags(_flags(folder, descriptor))]
    # The kernel walks every connection of the machine to fill these tables, so avoid that where possible.
    table = _sockets(folder) if wanted else {}
    own = [table[inode] for inode in inodes.values() if inode in table]
    own_ports = {_port(each.local) for each in own if each.state == _LISTENING}
    connected = [table[inode] for inode in wanted if inode in table and table[inode].state == _ESTABLISHED]
    clients = [each for each in connected if _port(each.local) not in own_ports]
    if not clients:
        return None
    client = max(clients, key=lambda each: each.is_ipv6)
    host, port = _address(client.remote)
    is_remote = host != _host(client.local) and not is_loopback(host)
    is_own = port in own_ports and not is_remote
    accepted = [each for each in table.values() if each.state == _ESTABLISHED and _port(each.local) == port]
    if is_loopback(host):
        # A host's own name often resolves to loopback. Other nodes know it by the address that they came to.
        public = {_host(each.local) for each in accepted}
        host = min((each for each in public if not is_loopback(each)), default=host)
    callers = {_address(each.remote) for each in accepted}
    is_private = is_own and bool(callers) and callers <= {_address(each.local) for each in clients}
    return Server(Address(host, port), is_remote, is_own, is_private, not (is_own or client.is_ipv6))


def _flags(folder: str, descriptor: int) -> int:
    found = _FLAGS.search(procfs.read_text(f"{folder}/fdinfo/{descriptor}"))
    return int(found[1], 8) if found else 0


def _sockets(folder: str) -> dict[str, _Socket]:
    """Return the TCP sockets of the process's network namespace, by inode."""
    return {
        fields[9]: _Socket(fields[1], fields[2], fields[3], is_ipv6=name == "tcp6")
        for name in ("tcp", "tcp6")
        for line in procfs.read_text(f"{folder}/net/{name}").splitlines()[1:]
        if len(fields := line.split()) > 9
    }


def _address(address: str) -> Address:
    return Address(_host(address), _port(address))


def _port(address: str) -> str:
    return str(int(address.partition(":")[2], 16))


def _host(address: str) -> str:
    # The kernel prints each 32-bit word as a number in the machine's own byte order.
    words = [int(word, 16) for word in re.findall(".{8}", address.partition(":")[0])]
    host = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return str(getattr(host, "ipv4_mapped", None) or host)
