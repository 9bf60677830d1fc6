"""JSON with exact numbers, and bodies that stay within the API's limits."""

from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

import msgspec

INCARNATION_HEADER = "Ringyard-Incarnation"

# The contract's figures, which every server accepts; one release's own limits may be higher.
HOSTS_IN_CALL = 5_000
BODY_BYTES = 8 * 2**20
_ENVELOPE_BYTES = len('{"hosts":[]}')


def _as_builtin(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")


encode = msgspec.json.Encoder(decimal_format="number", enc_hook=_as_builtin).encode
_decode = msgspec.json.Decoder(dict[str, Any], float_hook=Decimal).decode


def decode_object(body: bytes) -> dict[str, Any] | None:
    """The JSON object in `body`, or None if it holds anything else."""
    try:
        return _decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def host_chunks(hosts: Iterable[Mapping[str, Any]]) -> Iterator[list[msgspec.Raw]]:
    """Encode the hosts, in groups that each fit one call."""
    chunk: list[msgspec.Raw] = []
    size = _ENVELOPE_BYTES
    for host in hosts:
        encoded = encode(host)
        if chunk and (len(chunk) == HOSTS_IN_CALL or size + len(encoded) > BODY_BYTES):
            yield chunk
            chunk, size = [], _ENVELOPE_BYTES
        chunk.append(msgspec.Raw(encoded))
        size += len(encoded) + len(",")
    if chunk:
        yield chunk
