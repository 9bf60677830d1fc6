"""The tree of tenants, with its quotas and guarantees by counter.

A counter is one sum of a tenant's use. There is one for each resource, one for each resource on the hosts of a class,
and, beside each that is guaranteed, one for the work that is not preemptible.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache

from scheduler.model.amounts import Amounts, to_text
from scheduler.model.config import TENANT, Config, Tenant
from scheduler.model.errors import InUse, Invalid
from scheduler.model.selectors import Selector, selector_text

DEEPEST = 16
CLASSES = 16

_SEPARATOR = "\t"  # No resource's name has one.


def counter_of(resource: str, where: str = "") -> str:
    return f"{resource}{_SEPARATOR}{where}" if where else resource


def non_preemptible(counter: str) -> str:
    return _SEPARATOR + counter


def is_non_preemptible(counter: str) -> bool:
    return counter.startswith(_SEPARATOR)


def resource_of(counter: str) -> str:
    return counter.lstrip(_SEPARATOR).partition(_SEPARATOR)[0]


def class_of(counter: str) -> str:
    """The selector of its class as text; empty if it counts all hosts."""
    return counter.lstrip(_SEPARATOR).partition(_SEPARATOR)[2]


def by_resource(counters: Mapping[str, int], where: str = "") -> Amounts:
    """The amounts of one class, or of all hosts, whether preemptible or not."""
    return {
        resource: amount
        for name, amount in counters.items()
        if name == counter_of(resource := resource_of(name), where)
    }


def counter_text(counter: str, amount: int) -> str:
    """Such as "8 gpu on model=H100"."""
    resource, where = resource_of(counter), class_of(counter)
    return f"{to_text(resource, amount)} {resource}{f' on {where}' if where else ''}"


class TenantTree:
    """What follows from all tenants' documents. A parent needs no document of its own."""

    def __init__(self, tenants: Mapping[str, Tenant]) -> None:
        self.tenants = tenants
        self.lineages = {name: _lineage(tenants, name) for name in tenants}
        self.lineages |= {top: (top,) for *_, top in self.lineages.values() if top not in tenants}
        self.children: dict[str, list[str]] = {}
        self.families: dict[str, list[str]] = {}
        """Each tenant with all that are below it."""
        for name, lineage in sorted(self.lineages.items()):
            if len(lineage) > 1:
                self.children.setdefault(lineage[1], []).append(name)
            for above in lineage:
                self.families.setdefault(above, []).append(name)
        self.classes: dict[str, Selector] = {
            selector_text(each.where): each.where for tenant in tenants.values() for each in tenant.classes
        }
        self.quotas = {name: quota for name, tenant in tenants.items() if (quota := _by_counter(tenant, "quota"))}
        self.guarantees: dict[str, Amounts] = {}
        """Of a counter that a parent does not list, it is guaranteed what its children are."""
        self.claims: dict[str, Amounts] = {}
        """As `guarantees`, but what is guaranteed within classes is also kept of the resource as a whole."""
        listed = {name: _by_counter(tenant, "guarantee") for name, tenant in tenants.items()}
        anywhere = {counter for each in listed.values() for counter, amount in each.items() if amount}
        for name in sorted(self.lineages, key=lambda name: -len(self.lineages[name])):
            self._add_guarantee(name, listed.get(name, {}), anywhere)
        tops = (name for name, lineage in self.lineages.items() if len(lineage) == 1)
        self.guaranteed: Amounts = dict(sum((Counter(self.claims.get(name, {})) for name in tops), Counter()))
        """The whole cluster's, for each counter that some guarantee lists."""
        self.shelters = {name: tenant.min_runtime for name, tenant in tenants.items() if tenant.min_runtime}
        self._capped = {
            name: frozenset(counter for above in lineage for counter in self.quotas.get(above, ()))
            for name, lineage in self.lineages.items()
        }
        self._lent = frozenset(map(non_preemptible, self.guaranteed))

    def lineage(self, name: str) -> tuple[str, ...]:
        """The tenant, its parent, and so on upwards."""
        return self.lineages.get(name) or (name,)

    def limited(self, name: str) -> frozenset[str]:
        """The counters in which a quota, or the guarantees of others, may hold this tenant back."""
        capped = self._capped.get(name)
        return self._lent if not capped else capped | self._lent if self._lent else capped

    def has_guarantee(self, name: str) -> bool:
        """Its own, or that of a tenant above it."""
        return bool(self.guarantees) and any(above in self.guarantees for above in self.lineage(name))

    def competitors(self, names: Collection[str], among: Collection[str]) -> list[str]:
        """Those `among` some tenants whom the use of these can hold back."""
        if names and self.guaranteed:
            return list(among)
        capped = dict.fromkeys(above for name in names for above in self.lineage(name) if above in self.quotas)
        return [name for name in dict.fromkeys(n for each in capped for n in self.families[each]) if name in among]

    def counts_like(self, other: "TenantTree") -> bool:
        return self.classes == other.classes and self.guaranteed.keys() == other.guaranteed.keys()

    def of_children(self, name: str, amounts: Mapping[str, Amounts]) -> Counter[str]:
        """The sum of these amounts over a tenant's children."""
        return sum((Counter(amounts.get(child, {})) for child in self.children.get(name, ())), Counter())

    def faults(self) -> Iterator[tuple[str, str]]:
        """Each tenant whose place in the tree is unsound, and why."""
        for name, tenant in self.tenants.items():
            lineage = self.lineages[name]
            if len(lineage) == 1 and tenant.parent:
                yield name, f"parent: {' > '.join([*_upwards(self.tenants, name), name])} would be a cycle"
            if len(lineage) > DEEPEST:
                yield name, f"parent: {name} would be {len(lineage)} levels down; the limit is {DEEPEST}"
            below = self.of_children(name, self.guarantees)
            for counter, amount in _by_counter(tenant, "guarantee").items():
                if below[counter] > amount:
                    theirs, own = counter_text(counter, below[counter]), to_text(resource_of(counter), amount)
                    yield name, f"guarantee: the children of {name} would be guaranteed {theirs}, and {name} only {own}"

    def _add_guarantee(self, name: str, listed: Amounts, anywhere: set[str]) -> None:
        """Its children have theirs already."""
        guarantee = +Counter({**self.of_children(name, self.guarantees), **listed})
        in_classes = Counter[str]()
        for counter, amount in guarantee.items():
            if class_of(counter) and resource_of(counter) in anywhere:
                in_classes[resource_of(counter)] += amount
        if guarantee:
            self.guarantees[name] = dict(guarantee)
        if claim := guarantee | in_classes | self.of_children(name, self.claims):
            self.claims[name] = dict(claim)


@lru_cache(maxsize=8)
def tenant_tree(config: Config) -> TenantTree:
    return TenantTree(config.of(TENANT, Tenant))


def check_tenants(before: Config, after: Config) -> None:
    """Raises unless the tree may change like this. A fault that stood before does not stop other edits."""
    old, new = tenant_tree(before), TenantTree(after.of(TENANT, Tenant))
    for name in old.tenants.keys() - new.tenants.keys():
        if children := new.children.get(name):
            raise InUse(f"tenant {name} is the parent of {', '.join(children[:5])}; delete or move them first")
    standing = set(old.faults())
    for fault in new.faults():
        if fault not in standing:
            raise Invalid(fault[1])


def _by_counter(tenant: Tenant, field: str) -> Amounts:
    amounts: Amounts = dict(getattr(tenant, field))
    for each in tenant.classes:
        where = selector_text(each.where)
        amounts |= {counter_of(resource, where): amount for resource, amount in getattr(each, field).items()}
    return amounts


def _upwards(tenants: Mapping[str, Tenant], name: str) -> list[str]:
    """The chain of parents, until it ends or comes back to a name."""
    chain = {name: None}
    while name in tenants and (name := tenants[name].parent) and name not in chain:
        chain[name] = None
    return list(chain)


def _lineage(tenants: Mapping[str, Tenant], name: str) -> tuple[str, ...]:
    """A tenant on a cycle, which only a damaged store can have, counts as having no parent."""
    chain = _upwards(tenants, name)
    again = tenants[chain[-1]].parent if chain[-1] in tenants else ""
    return tuple(chain[: chain.index(again) + 1] if again else chain)


NO_TENANTS = TenantTree({})
