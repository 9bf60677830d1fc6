"""Receipts: a request's placement, encrypted under the ledger's key, which a worker keeps beside each job.

After a restore they bring back what the backup lacks. A worker can neither read nor forge one, so a host's token
cannot book anything that the ledger did not give to that host.
"""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from msgspec import Struct, structs

from ring import codec
from scheduler.records import Identity
from scheduler.requests import RequestRecord


class _Content(Struct, frozen=True):
    incarnation: str
    record: RequestRecord


def receipt_for(record: RequestRecord, host: str, identity: Identity) -> bytes:
    """The same for as long as the placement is, so that it gives a worker no news of other hosts' jobs."""
    placement = structs.replace(record, jobs=(), moves=(), renewals=0)
    return AESSIV(identity.key).encrypt(codec.encode(_Content(identity.incarnation, placement)), [host.encode()])


def earlier_placement(receipt: bytes, host: str, identity: Identity) -> RequestRecord | None:
    """None unless this ledger gave the receipt to this host before its last restore."""
    try:
        content = codec.decode(AESSIV(identity.key).decrypt(receipt, [host.encode()]), _Content)
    except (InvalidTag, ValueError):
        return None
    return content.record if content.incarnation != identity.incarnation else None
