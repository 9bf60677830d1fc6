"""Find the local user at the other end of a TCP connection, through Linux's sock_diag(7).

It is one look-up by address, where /proc/net/tcp would list every socket of the machine for each connection.
"""

import asyncio
import socket
import struct

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ALL_STATES = _NO_COOKIE = 0xFFFFFFFF
_TCP_LISTEN = 10
_QUESTION = struct.Struct("=IHH8x BB2xI HH16s16s4xII")
"""nlmsghdr, then inet_diag_req_v2 with its inet_diag_sockid."""
_ANSWER = struct.Struct("=4xH10x xB2x48x12xII")
"""The type from nlmsghdr; the state, uid and inode from inet_diag_msg."""


def peer_uid(transport: asyncio.BaseTransport) -> int | None:
    """None if no process on this machine holds the other end, or if the system cannot tell."""
    peer, own = transport.get_extra_info("peername"), transport.get_extra_info("sockname")
    if not (peer and own and hasattr(socket, "AF_NETLINK")):
        return None
    family = socket.AF_INET6 if ":" in peer[0] else socket.AF_INET
    try:
        question = _QUESTION.pack(
            *(_QUESTION.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
            *(family, socket.IPPROTO_TCP, _ALL_STATES),
            *(socket.htons(end[1]) for end in (peer, own)),
            *(socket.inet_pton(family, end[0]) for end in (peer, own)),
            *(_NO_COOKIE, _NO_COOKIE),
        )
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(question)
            kind, state, uid, inode = _ANSWER.unpack_from(kernel.recv(4096, socket.MSG_DONTWAIT))
    except (OSError, struct.error):
        return None
    # A closed socket has no inode and passes for root's. For one that is gone, a listener on its port may answer.
    return int(uid) if kind == _SOCK_DIAG_BY_FAMILY and inode and state != _TCP_LISTEN else None
