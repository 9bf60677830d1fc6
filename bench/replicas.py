"""What one placement costs as replicas are added, with the same number of clients for each replica."""

import asyncio
from pathlib import Path

from bench.site import Site, running_site
from ring import codec, journal
from ring.zookeeper import ZooKeeperStore
from scheduler.model.records import Entry

CLIENTS_PER_REPLICA = 11
_FIXED_OPERATIONS = 4  # The fence, the epoch, the rules and the journal entry.


def measure_replicas(hosts: int, replicas: int, requests: int) -> dict[str, float]:
    with running_site(hosts, replicas) as site:
        clients = CLIENTS_PER_REPLICA * replicas
        site.place(site.new_ids(requests // 2), clients)
        ids, packets = site.new_ids(requests), _packets_sent()
        loaded = site.place(ids, clients)
        packets = _packets_sent() - packets
        timed = {f"default+{id}" for id in ids}
        entries = [entry for entry in asyncio.run(_journal(site)) if timed.intersection(entry.placed)]
        return {
            "cpu_us": loaded.server_microseconds(requests),
            "zookeeper_cpu_us": loaded.cpu_seconds["ZooKeeper"] * 1e6 / requests,
            "packets": packets / requests,
            "transactions": len(entries) / requests,
            "operations": sum(_FIXED_OPERATIONS + len(entry.placed) + len(entry.usage) for entry in entries) / requests,
        }


def _packets_sent() -> int:
    """TCP segments on this machine: clients' calls, the link, ZooKeeper, and bare acknowledgements."""
    names, values = (
        line.split() for line in Path("/proc/net/snmp").read_text().splitlines() if line.startswith("Tcp:")
    )
    return int(values[names.index("OutSegs")])


async def _journal(site: Site) -> list[Entry]:
    store = ZooKeeperStore(site.cluster.zookeeper.address, "/ringyard", 30)
    store.open(lambda: None)
    try:
        while store.session is None:
            await asyncio.sleep(0.01)
        entries: list[Entry] = []
        position = await journal.oldest(store)
        while True:
            page, position = await journal.read_entries(store, position)
            if not page:
                return entries
            entries += [codec.decode(data, Entry) for _, data in page]
    finally:
        await store.close()
