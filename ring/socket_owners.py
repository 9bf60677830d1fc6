"""Find the local user at the other end of a TCP connection, through Linux's sock_diag(7).

It is one look-up by address, where /proc/net/tcp would list every socket of the machine for each connection.
"""

import asyncio
import socket
import struct
from typing import NamedTuple

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ALL_STATES = _NO_COOKIE = 0xFFFFFFFF
_TCP_LISTEN = 10
_QUESTION = struct.Struct("=IHH8x BB2xI HH16s16s4xII")
"""nlmsghdr, then inet_diag_req_v2 with its inet_diag_sockid."""
_ANSWER = struct.Struct("=4xH10x xB2x48x12xII")
"""The type from nlmsghdr; the state, uid and inode from inet_diag_msg."""


Address = tuple[str, int]


class _Socket(NamedTuple):
    uid: int
    listens: bool


def peer_uid(transport: asyncio.BaseTransport) -> int | None:
    """None if no process on this machine holds the other end, or if the system cannot tell."""
    peer, own = transport.get_extra_info("peername"), transport.get_extra_info("sockname")
    found = _look_up(peer, own) if peer and own else None
    return found.uid if found and not found.listens else None


def listener_uid(address: Address) -> int | None:
    """None if nothing listens there, or if the system cannot tell."""
    found = _look_up(address, (address[0], 0))
    return found.uid if found else None


def _look_up(local: Address, remote: Address) -> _Socket | None:
    """The socket with these two ends or, if there is none, the listener at `local`."""
    if not hasattr(socket, "AF_NETLINK"):
        return None
    family = socket.AF_INET6 if ":" in local[0] else socket.AF_INET
    try:
        question = _QUESTION.pack(
            *(_QUESTION.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
            *(family, socket.IPPROTO_TCP, _ALL_STATES),
            *(socket.htons(end[1]) for end in (local, remote)),
            *(socket.inet_pton(family, end[0]) for end in (local, remote)),
            *(_NO_COOKIE, _NO_COOKIE),
        )
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(question)
            kind, state, uid, inode = _ANSWER.unpack_from(kernel.recv(4096, socket.MSG_DONTWAIT))
    except (OSError, struct.error):
        return None
    # A socket that no process holds has no inode, and may pass for root's.
    return _Socket(uid, state == _TCP_LISTEN) if kind == _SOCK_DIAG_BY_FAMILY and inode else None
