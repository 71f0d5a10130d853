"""Which user is at the other end of a loopback TCP connection, from the kernel's `sock_diag`."""

import contextlib
import ipaddress
import socket
import struct

from rankwatch._internal.addresses import Address
from rankwatch._internal.sock_diag import TCP_ESTABLISHED, open_channel, query

_NO_COOKIE = b"\xff" * 8
# Two fields of `inet_diag_msg`: the state and the owner's uid.
_ANSWER = struct.Struct("=xB62xI")


def _packed(host: str) -> bytes:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).packed


def peer_uid(peer: Address, own: Address) -> int | None:
    """Return the owner of the peer's socket, or None if this network namespace has no such connection."""
    with contextlib.suppress(OSError, ValueError):
        source, destination = _packed(peer.host), _packed(own.host)
        family = socket.AF_INET if len(source) == 4 else socket.AF_INET6
        socket_id = struct.pack("!HH16s16s4x", peer.port, own.port, source, destination) + _NO_COOKIE
        # The kernel answers at once, so the caller's event loop never waits.
        with open_channel(timeout_s=0) as channel:
            for answer in query(channel, family, socket_id):
                state, uid = _ANSWER.unpack_from(answer)
                # The kernel reports a closed socket as root's.
                return uid if state == TCP_ESTABLISHED else None
    return None
