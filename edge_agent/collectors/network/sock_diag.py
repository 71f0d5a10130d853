"""The kernel's statistics for the TCP connections of one network namespace."""

import socket
import struct
from collections.abc import Container
from typing import NamedTuple

from edge_agent.support.namespaces import socket_in
from rankwatch._internal.sock_diag import aligned, open_channel, query

# From linux/inet_diag.h.
_INET_DIAG_INFO = 2
# The inode in inet_diag_msg.
_MESSAGE = struct.Struct("=68xI")
_ATTRIBUTE = struct.Struct("=HH")
# The fields rtt, total_retrans, bytes_acked and data_segs_out of tcp_info. The last was added in Linux 4.6.
_TCP_INFO = struct.Struct("=68xI28xI16xQ28xI")
_TIMEOUT_S = 1.0


class Connection(NamedTuple):
    """The counts run from the start of the connection."""

    rtt_us: int
    retransmits: int
    sent_bytes: int
    segments: int


def open_in(namespace: str | None) -> socket.socket:
    """Open a channel in the namespace at that path, which needs CAP_SYS_ADMIN, or in the caller's."""
    if namespace is None:
        return open_channel(_TIMEOUT_S)
    return socket_in(namespace, lambda: open_channel(_TIMEOUT_S))


def connections(channel: socket.socket, inodes: Container[int]) -> dict[int, Connection]:
    """Return the established connections among the sockets with those inodes. Raises `OSError`."""
    found = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        for data in query(channel, family, extras=1 << (_INET_DIAG_INFO - 1)):
            (inode,) = _MESSAGE.unpack_from(data)
            position = _MESSAGE.size
            while position < len(data) and inode in inodes:
                length, kind = _ATTRIBUTE.unpack_from(data, position)
                if kind == _INET_DIAG_INFO and length >= _ATTRIBUTE.size + _TCP_INFO.size:
                    found[inode] = Connection(*_TCP_INFO.unpack_from(data, position + _ATTRIBUTE.size))
                    break
                position += aligned(length)
    return found
