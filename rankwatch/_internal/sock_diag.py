"""Queries the kernel about TCP sockets, over netlink's `sock_diag`."""

import os
import socket
import struct
from collections.abc import Iterator

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
TCP_ESTABLISHED = 1
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_REQUEST_ONE, _REQUEST_ALL = 0x1, 0x301
_NLMSG_ERROR, _NLMSG_DONE = 2, 3

# nlmsghdr, then inet_diag_req_v2.
_REQUEST = struct.Struct("=IHH8x BBBxI48s")
_HEADER = struct.Struct("=IH10x")
_ERROR = struct.Struct("=i")


def open_channel(timeout_s: float) -> socket.socket:
    """Open a channel to the kernel, for the calling thread's network namespace."""
    channel = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG)
    channel.settimeout(timeout_s)
    return channel


def query(channel: socket.socket, family: int, socket_id: bytes = b"", extras: int = 0) -> Iterator[bytes]:
    """Yield the `inet_diag_msg` of each established connection, or of the one with that `inet_diag_sockid`.

    `extras` has a bit for each attribute that is to follow the message. Raises `OSError`.
    """
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _REQUEST_ONE if socket_id else _REQUEST_ALL
    channel.send(_REQUEST.pack(*header, family, socket.IPPROTO_TCP, extras, 1 << TCP_ESTABLISHED, socket_id))
    while True:
        data, position = channel.recv(1 << 16), 0
        while position < len(data):
            length, kind = _HEADER.unpack_from(data, position)
            if kind in (_NLMSG_DONE, _NLMSG_ERROR):
                (code,) = _ERROR.unpack_from(data, position + _HEADER.size)
                # A kernel may have no IPv6.
                if code and family != socket.AF_INET6:
                    raise OSError(-code, os.strerror(-code))
                return
            yield data[position + _HEADER.size : position + length]
            if socket_id:
                return
            position += aligned(length)


def aligned(length: int) -> int:
    """Return the padded size of a netlink message or attribute of this length."""
    return max((length + 3) & ~3, 4)
