"""Volume claims, volumes and storage classes, and the choice of volumes for claims that wait for their first pod."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from ringyard.bridges.kubernetes.nodes import NODE_NAME, AnyOf, conditions_of, quantity, selects
from ringyard.bridges.kubernetes.objects import (
    ZONE,
    Expression,
    KubeStruct,
    Labels,
    NodeTerms,
    Object,
    Pod,
    Quantities,
    Resources,
    Selector,
    Volume,
)
from ringyard.bridges.kubernetes.table import Counts, Mask, NodeTable

_NO_PROVISIONER = "kubernetes.io/no-provisioner"
_NO_DISK = -1
_REGION = "topology.kubernetes.io/region"
_TOPOLOGY = {
    ZONE: ZONE,
    _REGION: _REGION,
    "failure-domain.beta.kubernetes.io/zone": ZONE,
    "failure-domain.beta.kubernetes.io/region": _REGION,
}
"""Each label by which a volume may name its place, and the node's label that stands in for it."""


class _Kind(KubeStruct, frozen=True):
    """What a claim asks for and a volume offers."""

    access_modes: tuple[str, ...] = ()
    storage_class_name: str | None = None
    volume_mode: str = "Filesystem"
    volume_attributes_class_name: str | None = None


class _ClaimSpec(_Kind, frozen=True):
    volume_name: str = ""
    resources: Resources = Resources()
    selector: Selector | None = None


class _Status(KubeStruct, frozen=True):
    phase: str = ""


class VolumeClaim(Object, frozen=True):
    spec: _ClaimSpec = _ClaimSpec()
    status: _Status = _Status()

    @property
    def size(self) -> Decimal:
        return quantity(self.spec.resources.requests.get("storage", "0"))


class Attachment(KubeStruct, frozen=True):
    driver: str = ""
    volume_handle: str = ""


class _Reach(KubeStruct, frozen=True):
    required: NodeTerms | None = None


class _ClaimReference(KubeStruct, frozen=True):
    namespace: str = ""
    name: str = ""
    uid: str = ""


class _DiskSpec(_Kind, frozen=True):
    capacity: Quantities = {}
    claim_ref: _ClaimReference | None = None
    node_affinity: _Reach = _Reach()
    csi: Attachment | None = None
    local: KubeStruct | None = None
    host_path: KubeStruct | None = None
    nfs: KubeStruct | None = None


class Disk(Object, frozen=True):
    """A PersistentVolume."""

    spec: _DiskSpec = _DiskSpec()
    status: _Status = _Status()

    @property
    def size(self) -> Decimal:
        return quantity(self.spec.capacity.get("storage", "0"))

    @property
    def is_of_known_kind(self) -> bool:
        return any(kind is not None for kind in (self.spec.csi, self.spec.local, self.spec.host_path, self.spec.nfs))


class _AllowedValues(KubeStruct, frozen=True):
    key: str
    values: tuple[str, ...] = ()


class _AllowedTopology(KubeStruct, frozen=True):
    match_label_expressions: tuple[_AllowedValues, ...] = ()


class StorageClass(Object, frozen=True):
    provisioner: str = _NO_PROVISIONER
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[_AllowedTopology, ...] = ()


class _CsiDriverSpec(KubeStruct, frozen=True):
    storage_capacity: bool = False


class CsiDriver(Object, frozen=True):
    spec: _CsiDriverSpec = _CsiDriverSpec()


class Capacity(Object, frozen=True):
    """A CSIStorageCapacity: how large a volume a driver can still make for some nodes."""

    storage_class_name: str = ""
    node_topology: Selector | None = None
    capacity: str | None = None
    maximum_volume_size: str | None = None


class VolumeBinding(NamedTuple):
    """A claim with the volume that it is to get, or with None if one is to be provisioned for the node."""

    claim: VolumeClaim
    disk: Disk | None
    node: str


class _Choice(NamedTuple):
    claim: VolumeClaim
    disks: list[Disk]
    by_node: Counts
    """An index into `disks`."""
    served: Mask


class _Limit(KubeStruct, frozen=True):
    count: int | None = None


class _Driver(KubeStruct, frozen=True):
    name: str
    allocatable: _Limit = _Limit()


class _DriversSpec(KubeStruct, frozen=True):
    drivers: tuple[_Driver, ...] | None = None


class Drivers(Object, frozen=True):
    """A CSINode."""

    spec: _DriversSpec = _DriversSpec()


@dataclass
class Storage:
    """Volume claims and their volumes, as far as they decide where a pod may go."""

    claims: dict[str, VolumeClaim] = field(default_factory=dict)
    """By namespace and name."""
    disks: dict[str, Disk] = field(default_factory=dict)
    drivers: dict[str, Drivers] = field(default_factory=dict)
    """By node."""
    classes: dict[str, StorageClass] = field(default_factory=dict)
    csi_drivers: dict[str, CsiDriver] = field(default_factory=dict)
    capacities: dict[str, Capacity] = field(default_factory=dict)
    assumed: dict[str, tuple[VolumeBinding, ...]] = field(default_factory=dict)
    """By the uid of a pod whose binding is on its way."""

    def why_unusable(self, pod: Pod) -> str | None:
        for volume in pod.spec.volumes:
            if name := _claim_name(pod, volume):
                if fault := self._fault(pod, volume, self.claims.get(f"{pod.metadata.namespace}/{name}")):
                    return f"the claim {name} {fault}"
            elif not volume.works_on_any_node:
                return f"the volume {volume.name} is of a kind whose node rules Ringyard cannot check"
        return None

    def claims_of(self, pod: Pod) -> list[VolumeClaim]:
        keys = (f"{pod.metadata.namespace}/{name}" for name in claim_names(pod))
        return [self.claims[key] for key in keys if key in self.claims]

    def disks_of(self, pod: Pod) -> list[Disk]:
        return [self.disks[name] for claim in self.claims_of(pod) if (name := claim.spec.volume_name) in self.disks]

    def attachments_of(self, pod: Pod) -> set[Attachment]:
        """A volume that is yet to be made counts for its provisioner."""
        future = {Attachment(kind.provisioner, claim.key) for claim, kind in self._unbound(pod)}
        return future | {disk.spec.csi for disk in self.disks_of(pod) if disk.spec.csi}

    def waits_for_volumes(self, pod: Pod) -> bool:
        return bool(self._unbound(pod))

    def is_bound(self, claim: VolumeClaim) -> bool:
        return claim.status.phase == "Bound" and claim.spec.volume_name in self.disks

    def served(self, pod: Pod, table: NodeTable) -> Mask:
        """The nodes on which each of the pod's unbound claims can get a volume."""
        mask = table.matching(())
        for choice in self._choices(pod, table):
            mask &= choice.served
        return mask

    def assume(self, pod: Pod, node: str, table: NodeTable) -> None:
        """Keep the volumes that the pod would get on this node from other pods."""
        row = table.rows[node]
        if choices := self._choices(pod, table):
            self.assumed[pod.uid] = tuple(
                VolumeBinding(claim, None if by_node[row] == _NO_DISK else disks[by_node[row]], node)
                for claim, disks, by_node, _ in choices
            )

    def limits(self, driver: str) -> Iterator[tuple[str, int]]:
        """The nodes that can attach only so many of its volumes."""
        for node, drivers in self.drivers.items():
            for each in drivers.spec.drivers or ():
                if each.name == driver and each.allocatable.count is not None:
                    yield node, each.allocatable.count

    def _fault(self, pod: Pod, volume: Volume, claim: VolumeClaim | None) -> str | None:
        if claim is None:
            return "does not exist"
        if claim.metadata.deletion_timestamp:
            return "is being deleted"
        if volume.ephemeral is not None and all(owner.uid != pod.uid for owner in claim.metadata.owner_references):
            return "was not made for this pod"
        if self._delaying_class(claim):
            return None
        if not self.is_bound(claim):
            return "is not bound to a volume yet"
        if not self.disks[claim.spec.volume_name].is_of_known_kind:
            return "has a volume of a kind whose node rules Ringyard cannot check"
        return None

    def _delaying_class(self, claim: VolumeClaim) -> StorageClass | None:
        """Its class, if it is the scheduler that has to find this claim a volume."""
        kind = None if claim.spec.volume_name else self.classes.get(_class_name(claim))
        return kind if kind and kind.volume_binding_mode == "WaitForFirstConsumer" else None

    def _unbound(self, pod: Pod) -> list[tuple[VolumeClaim, StorageClass]]:
        claims = sorted({claim.key: claim for claim in self.claims_of(pod)}.values(), key=lambda claim: claim.size)
        return [(claim, kind) for claim in claims if (kind := self._delaying_class(claim))]

    def _choices(self, pod: Pod, table: NodeTable) -> list[_Choice]:
        """As in kube-scheduler: from the smallest claim, each takes the smallest volume, or else is provisioned."""
        choices: list[_Choice] = []
        taken: dict[str, Counts] = {}  # By volume, the nodes on which an earlier claim has it.
        for claim, kind in self._unbound(pod):
            assumed = [each for bindings in self.assumed.values() for each in bindings]
            selected = next((each.node for each in assumed if each.claim.key == claim.key and not each.disk), "")
            selected = selected or claim.metadata.annotations.selected_node
            disks = [] if selected else self._candidates(claim, assumed)
            by_node = np.full(len(table.names), _NO_DISK)
            for index, disk in enumerate(disks):
                rows = np.flatnonzero(table.matching(conditions_of(disk.spec.node_affinity.required)))
                rows = rows[by_node[rows] == _NO_DISK]
                if disk.key in taken:
                    rows = np.setdiff1d(rows, taken[disk.key])
                by_node[rows] = index
                taken[disk.key] = np.append(taken[disk.key], rows) if disk.key in taken else rows
            served = (by_node != _NO_DISK) | self._provisioned_for(claim, kind, table)
            if selected:
                served &= table.matching([Expression(NODE_NAME, "In", (selected,))])
            choices.append(_Choice(claim, disks, by_node, served))
        return choices

    def _candidates(self, claim: VolumeClaim, assumed: list[VolumeBinding]) -> list[Disk]:
        """A volume that is already meant for the claim is its only one."""
        holders = {each.disk.key: each.claim.key for each in assumed if each.disk}
        free = []
        for disk in filter(lambda disk: _suits(disk, claim), self.disks.values()):
            if owner := disk.spec.claim_ref:
                if f"{owner.namespace}/{owner.name}" == claim.key and owner.uid in ("", claim.metadata.uid):
                    return [disk]
            elif disk.key in holders:
                if holders[disk.key] == claim.key:
                    return [disk]
            elif disk.status.phase == "Available" and selects(claim.spec.selector or Selector(), disk.metadata.labels):
                free.append(disk)
        return sorted(free, key=lambda disk: (disk.size, disk.key))

    def _provisioned_for(self, claim: VolumeClaim, kind: StorageClass, table: NodeTable) -> Mask:
        if kind.provisioner == _NO_PROVISIONER:
            return ~table.matching(())
        allowed = tuple(
            tuple(Expression(each.key, "In", each.values) for each in term.match_label_expressions)
            for term in kind.allowed_topologies
        )
        conditions = [AnyOf(allowed)] if allowed else []
        if (driver := self.csi_drivers.get(kind.provisioner)) and driver.spec.storage_capacity:
            roomy = tuple(
                _expressions(each.node_topology)
                for each in self.capacities.values()
                if each.storage_class_name == kind.key
                and each.node_topology is not None
                and quantity(each.maximum_volume_size or each.capacity or "0") >= claim.size
            )
            conditions.append(AnyOf(roomy))
        return table.matching(conditions)


def _suits(disk: Disk, claim: VolumeClaim) -> bool:
    offered, wanted = disk.spec, claim.spec
    return (
        _class_name(disk) == _class_name(claim)
        and disk.size >= claim.size
        and offered.volume_mode == wanted.volume_mode
        and (offered.volume_attributes_class_name or "") == (wanted.volume_attributes_class_name or "")
        and set(wanted.access_modes) <= set(offered.access_modes)
        and disk.is_of_known_kind
        and not disk.metadata.deletion_timestamp
    )


def _class_name(item: Disk | VolumeClaim) -> str:
    return item.metadata.annotations.storage_class or item.spec.storage_class_name or ""


def _expressions(selector: Selector) -> tuple[Expression, ...]:
    equal = (Expression(key, "In", (value,)) for key, value in selector.match_labels.items())
    return (*equal, *selector.match_expressions)


def claim_names(pod: Pod) -> list[str]:
    return [name for volume in pod.spec.volumes if (name := _claim_name(pod, volume))]


def zones_of(disk: Disk) -> tuple[tuple[str, str], ...]:
    return tuple((key, value) for key in _TOPOLOGY if (value := disk.metadata.labels.get(key)))


def is_in_zones(labels: Labels, zones: tuple[tuple[str, str], ...]) -> bool:
    """A node that names no place at all passes, as in kube-scheduler."""
    return labels.keys().isdisjoint(_TOPOLOGY) or all(
        labels.get(key, labels.get(_TOPOLOGY[key])) in value.split("__") for key, value in zones
    )


def _claim_name(pod: Pod, volume: Volume) -> str:
    if volume.ephemeral is not None:
        return f"{pod.metadata.name}-{volume.name}"
    return volume.persistent_volume_claim.claim_name if volume.persistent_volume_claim else ""
