"""Lay a file's description of a host or a pool over the stored one, so that only what the file names changes."""

from collections.abc import Callable
from typing import Any, TypeVar

from ringyard.bridges.hosts import CORDONED
from ringyard.inventory.entries import Entry
from ringyard.inventory.stored import StoredHost, host_document, pool_document
from ringyard.server.host_parser import parse_host, parse_pool
from scheduler.errors import Invalid, TooLarge
from scheduler.hosts import HostSpec
from scheduler.shared import PoolSpec

T = TypeVar("T")

_MAPS = ("resources", "reserved", "overcommit", "labels")


def merged_host(entry: Entry, stored: StoredHost) -> HostSpec:
    document = _merged(entry, host_document(stored.spec))
    # The mark would let a later import lift a cordon that an admin set. A host without resources is a half-made import.
    if not stored.ready and stored.spec.resources and CORDONED not in stored.spec.labels:
        document["labels"].pop(CORDONED, None)
    return _parsed(parse_host, document, entry)


def merged_pool(entry: Entry, stored: PoolSpec) -> PoolSpec:
    document = _merged(entry, pool_document(stored))
    return _parsed(parse_pool, {field: value for field, value in document.items() if value}, entry)


def _merged(entry: Entry, stored: dict[str, Any]) -> dict[str, Any]:
    document = stored | entry.document
    for section in _MAPS:
        kept = {key: value for key, value in stored.get(section, {}).items() if not entry.covers(section, key)}
        if section in ("reserved", "overcommit"):
            kept = {key: value for key, value in kept.items() if key in document["resources"]}
        document[section] = kept | entry.document.get(section, {})
    return document


def _parsed(parse: Callable[[dict[str, Any]], T], document: dict[str, Any], entry: Entry) -> T:
    try:
        return parse(document)
    except (Invalid, TooLarge) as error:
        raise type(error)(
            f"{entry.place}: does not agree with what is stored for {document['name']}: {error.detail}; "
            "give that field in the file too, or drop what the file lacks with --replace"
        ) from None
