"""What an import would change in a cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ringyard.bridges.hosts import CORDONED
from ringyard.inventory.entries import Entry, Inventory
from ringyard.inventory.merging import merged_host, merged_pool
from ringyard.inventory.stored import StoredHost, host_document, pool_document
from scheduler import hosts as states
from scheduler import limits
from scheduler.errors import Invalid, TooLarge
from scheduler.hosts import HostSpec
from scheduler.shared import PoolSpec

Spec = TypeVar("Spec", HostSpec, PoolSpec)


@dataclass(frozen=True, slots=True)
class Edit(Generic[Spec]):
    entry: Entry
    old: Spec | None
    new: Spec
    revision: str | None = None
    """Of the stored host that `new` was merged with. It may be written only over that one."""

    def differences(self) -> list[str]:
        before, after = (_flattened(spec) if spec else {} for spec in (self.old, self.new))
        fields = (name for name in before | after if before.get(name) != after.get(name))
        return [f"{name} {before.get(name, '(none)')} -> {after.get(name, '(none)')}" for name in fields]


@dataclass
class Changes:
    hosts: list[Edit[HostSpec]] = field(default_factory=list)
    pools: list[Edit[PoolSpec]] = field(default_factory=list)
    unchanged: int = 0
    cordon: list[str] = field(default_factory=list)
    uncordon: list[str] = field(default_factory=list)
    remove: list[str] = field(default_factory=list)
    keep: dict[str, str] = field(default_factory=dict)
    """Hosts that the files no longer list, and why each stays."""


def plan_changes(
    inventory: Inventory,
    specs: tuple[Sequence[HostSpec], Sequence[PoolSpec]],
    hosts: Mapping[str, StoredHost],
    pools: Mapping[str, PoolSpec],
    *,
    replace: bool = False,
) -> Changes:
    """What the files do not name stays as it is stored, unless they `replace` whole descriptions."""
    changes = Changes()
    for entry, spec in zip(inventory.hosts, specs[0], strict=True):
        old = hosts.get(spec.name)
        if old and not replace and old.spec != spec:
            spec = merged_host(entry, old)
        if old is None:
            changes.hosts.append(Edit(entry, None, spec))
        elif old.spec != spec:
            changes.hosts.append(Edit(entry, old.spec, spec, None if replace else old.revision))
        if entry.cordoned and (old is None or old.ready):
            changes.cordon.append(spec.name)
        elif old and old.state == states.CORDONED and not entry.cordoned and _loses_mark(old.spec, spec):
            changes.uncordon.append(spec.name)
    count = len(pools)
    for entry, pool in zip(inventory.pools, specs[1], strict=True):
        if pool.name in pools and not replace:
            pool = merged_pool(entry, pools[pool.name])
        if pools.get(pool.name) != pool:
            changes.pools.append(Edit(entry, pools.get(pool.name), pool))
        if (count := count + (pool.name not in pools)) > limits.POOLS:
            raise TooLarge(f"{entry.place}: with the pool {pool.name}, there are more than the limit of {limits.POOLS}")
    changes.unchanged = len(inventory.hosts) + len(inventory.pools) - len(changes.hosts) - len(changes.pools)
    return changes


def plan_pruning(changes: Changes, listed: Sequence[HostSpec], hosts: Mapping[str, StoredHost]) -> None:
    if not listed:
        raise Invalid("--prune: the files list no host, so every idle one would be removed")
    for name in sorted(hosts.keys() - {spec.name for spec in listed}):
        if hosts[name].managed:
            changes.keep[name] = "a bridge or an agent describes it"
        elif hosts[name].instances:
            changes.keep[name] = "it has instances"
        else:
            changes.remove.append(name)


def pruning_objection(changes: Changes, hosts: Mapping[str, StoredHost], most: int | None) -> str | None:
    """A file that lacks most of the cluster is more likely the wrong one, or cut short, than the truth."""
    removed = len(changes.remove)
    if most is not None:
        return f"--prune would remove {removed:,}, and --max-prune allows {most:,}" if removed > most else None
    own = [name for name, host in hosts.items() if not host.managed]
    unlisted = removed + sum(name in changes.keep for name in own)
    if not removed or 2 * unlisted <= len(own):
        return None
    return (
        f"--prune: the files lack {unlisted:,} of the cluster's {len(own):,} hosts, such as {changes.remove[0]}; "
        f"if they are the right files, add --max-prune {removed}"
    )


def _loses_mark(old: HostSpec, new: HostSpec) -> bool:
    """The label marks a cordon that came from a file's state. An admin's own has none, and is never lifted."""
    return CORDONED in old.labels and CORDONED not in new.labels


def _flattened(spec: HostSpec | PoolSpec) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in (host_document(spec) if isinstance(spec, HostSpec) else pool_document(spec)).items():
        if isinstance(value, dict):
            flat |= {key if name == "resources" else f"{name}.{key}": each for key, each in value.items()}
        else:
            flat[name] = value
    return flat
