"""A name server on loopback that, like Docker's, answers a service's name with one address for each container."""

import socket
import socketserver
import struct

_HEADER_BYTES = 12
_ANSWER, _NO_SUCH_NAME = 0x8180, 0x8183
_THE_NAME_ASKED, _IPV4, _INTERNET = 0xC00C, 1, 1


class NameServer(socketserver.UDPServer):
    def __init__(self, service: str) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self._name = bytes([len(service)]) + service.encode() + b"\0"
        self.addresses: list[str] = []

    def finish_request(self, request, client_address) -> None:
        query, link = request
        name_end = query.index(0, _HEADER_BYTES) + 1
        known = query[_HEADER_BYTES:name_end] == self._name
        addresses = list(self.addresses) if known and struct.unpack_from("!H", query, name_end) == (_IPV4,) else []
        header = query[:2] + struct.pack("!5H", _ANSWER if known else _NO_SUCH_NAME, 1, len(addresses), 0, 0)
        record = struct.pack("!3HIH", _THE_NAME_ASKED, _IPV4, _INTERNET, 600, 4)
        records = b"".join(record + socket.inet_aton(address) for address in addresses)
        link.sendto(header + query[_HEADER_BYTES : name_end + 4] + records, client_address)
