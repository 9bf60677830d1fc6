"""For formats without a list of hosts: tell the tables of requests from the inventory beside them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ringyard.inventory.checks import check_inventory
from ringyard.inventory.files import read_inventory
from ringyard.inventory.rows import Table, find_table
from ringyard.inventory.text import STANDARD_INPUT, read_text, source_name
from ringyard.replay.tables import Record, records_of
from ringyard.server.host_parser import parse_host
from scheduler.errors import Invalid
from scheduler.hosts import HostSpec
from scheduler.names import shown


@dataclass(frozen=True)
class RequestTable:
    source: str
    table: Table

    def records(self) -> list[Record]:
        return records_of(self.table, self.source)


def split_off_hosts(
    paths: Sequence[Path], is_header: Callable[[list[str]], bool], example: str
) -> tuple[list[RequestTable], list[HostSpec], list[str]]:
    """The tables of requests, the hosts of all other files, and notes on how those were read."""
    tables, others = [], []
    for path in paths:
        if table := find_table(read_text(path), source_name(path), is_header):
            tables.append(RequestTable(source_name(path), table))
        elif path == STANDARD_INPUT:
            raise Invalid(f"standard input: has no header such as {example}; only requests can be read from there")
        else:
            others.append(path)
    if not any(each.table.rows for each in tables):
        raise Invalid(f"the trace has no requests; add a file with rows under a header such as {example}")
    if not others:
        raise Invalid("the trace has no hosts; add an inventory, as `ringyard import` reads it")
    inventory = read_inventory(others)
    check_inventory(inventory)
    for pool in inventory.pools:
        raise Invalid(f"{pool.place}: the pool {shown(pool.document['name'])} cannot be simulated; remove it")
    hosts = [parse_host(host.document) for host in inventory.hosts if not host.cordoned]
    if not hosts:
        raise Invalid("the trace has no host that takes work; all are cordoned or out of service")
    if closed := len(inventory.hosts) - len(hosts):
        inventory.notes.append(f"hosts left out, as they are cordoned or out of service: {closed:,}")
    return tables, hosts, inventory.notes
