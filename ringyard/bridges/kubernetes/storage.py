"""Volume claims, and the volumes behind them, as far as they decide where a pod may go."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ringyard.bridges.kubernetes.objects import Labels, NodeTerms, Object, Part, Pod, Volume

_ZONE, _REGION = "topology.kubernetes.io/zone", "topology.kubernetes.io/region"
_TOPOLOGY = {
    _ZONE: _ZONE,
    _REGION: _REGION,
    "failure-domain.beta.kubernetes.io/zone": _ZONE,
    "failure-domain.beta.kubernetes.io/region": _REGION,
}
"""Each label by which a volume may name its place, and the node's label that stands in for it."""


class _ClaimSpec(Part, frozen=True):
    volume_name: str = ""
    access_modes: tuple[str, ...] = ()


class _ClaimStatus(Part, frozen=True):
    phase: str = ""


class Claim(Object, frozen=True):
    spec: _ClaimSpec = _ClaimSpec()
    status: _ClaimStatus = _ClaimStatus()


class Attachment(Part, frozen=True):
    driver: str = ""
    volume_handle: str = ""


class _Reach(Part, frozen=True):
    required: NodeTerms | None = None


class _DiskSpec(Part, frozen=True):
    node_affinity: _Reach = _Reach()
    csi: Attachment | None = None
    local: Part | None = None
    host_path: Part | None = None
    nfs: Part | None = None


class Disk(Object, frozen=True):
    """A PersistentVolume."""

    spec: _DiskSpec = _DiskSpec()


class _Limit(Part, frozen=True):
    count: int | None = None


class _Driver(Part, frozen=True):
    name: str
    allocatable: _Limit = _Limit()


class _DriversSpec(Part, frozen=True):
    drivers: tuple[_Driver, ...] | None = None


class Drivers(Object, frozen=True):
    """A CSINode."""

    spec: _DriversSpec = _DriversSpec()


@dataclass
class Storage:
    claims: dict[str, Claim] = field(default_factory=dict)
    """By namespace and name."""
    disks: dict[str, Disk] = field(default_factory=dict)
    drivers: dict[str, Drivers] = field(default_factory=dict)
    """By node."""

    def why_unusable(self, pod: Pod) -> str | None:
        for volume in pod.spec.volumes:
            if name := _claim_name(pod, volume):
                if fault := self._fault(pod, volume, self.claims.get(f"{pod.metadata.namespace}/{name}")):
                    return f"the claim {name} {fault}"
            elif not volume.works_on_any_node:
                return f"the volume {volume.name} is of a kind whose node rules Ringyard cannot check"
        return None

    def claims_of(self, pod: Pod) -> list[Claim]:
        keys = (f"{pod.metadata.namespace}/{name}" for name in claim_names(pod))
        return [self.claims[key] for key in keys if key in self.claims]

    def disks_of(self, pod: Pod) -> list[Disk]:
        return [self.disks[name] for claim in self.claims_of(pod) if (name := claim.spec.volume_name) in self.disks]

    def attachments_of(self, pod: Pod) -> set[Attachment]:
        return {disk.spec.csi for disk in self.disks_of(pod) if disk.spec.csi}

    def limits(self, driver: str) -> Iterator[tuple[str, int]]:
        """The nodes that can attach only so many of its volumes."""
        for node, drivers in self.drivers.items():
            for each in drivers.spec.drivers or ():
                if each.name == driver and each.allocatable.count is not None:
                    yield node, each.allocatable.count

    def _fault(self, pod: Pod, volume: Volume, claim: Claim | None) -> str | None:
        if claim is None:
            return "does not exist"
        if claim.metadata.deletion_timestamp:
            return "is being deleted"
        if volume.ephemeral is not None and all(owner.uid != pod.uid for owner in claim.metadata.owner_references):
            return "was not made for this pod"
        if claim.status.phase != "Bound" or (disk := self.disks.get(claim.spec.volume_name)) is None:
            return "is not bound to a volume, and Ringyard binds none: use a class with volumeBindingMode Immediate"
        if all(kind is None for kind in (disk.spec.csi, disk.spec.local, disk.spec.host_path, disk.spec.nfs)):
            return "has a volume of a kind whose node rules Ringyard cannot check"
        return None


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
