"""The fields of Kubernetes objects that scheduling reads. Decoding skips all others."""

from msgspec import Struct, field

SCHEDULER_NAME = "ringyard"
GROUP = "ringyard/group"
GROUP_SIZE = "ringyard/group-size"
REQUIRED_TOPOLOGY = "ringyard/required-topology"
PREFERRED_TOPOLOGY = "ringyard/preferred-topology"
REQUEST = "ringyard/request"
MEMBER = "ringyard/member"
SEAT = "ringyard/seat"
MEMORY = "ringyard/ledger"
SELECTED_NODE = "volume.kubernetes.io/selected-node"
HOSTNAME, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"

Quantities = dict[str, str]
Labels = dict[str, str]


class KubeStruct(Struct, frozen=True, rename="camel", kw_only=True, gc=False):
    pass


class Annotations(KubeStruct, frozen=True):
    group_size: str = field(default="", name=GROUP_SIZE)
    required_topology: str = field(default="", name=REQUIRED_TOPOLOGY)
    preferred_topology: str = field(default="", name=PREFERRED_TOPOLOGY)
    request: str = field(default="", name=REQUEST)
    member: str = field(default="main", name=MEMBER)
    seat: str = field(default="", name=SEAT)
    memory: str = field(default="", name=MEMORY)
    """On the bridge's lease."""
    selected_node: str = field(default="", name=SELECTED_NODE)
    """On a claim: the node for which its volume is to be provisioned."""
    storage_class: str = field(default="", name="volume.beta.kubernetes.io/storage-class")


class OwnerReference(KubeStruct, frozen=True):
    uid: str = ""
    kind: str = ""
    controller: bool = False


class Metadata(KubeStruct, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: Labels = {}
    annotations: Annotations = Annotations()
    owner_references: tuple[OwnerReference, ...] = ()


class Expression(KubeStruct, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()


class Selector(KubeStruct, frozen=True):
    match_labels: Labels = {}
    match_expressions: tuple[Expression, ...] = ()


class NodeTerm(KubeStruct, frozen=True):
    match_expressions: tuple[Expression, ...] = ()
    match_fields: tuple[Expression, ...] = ()


class NodeTerms(KubeStruct, frozen=True):
    node_selector_terms: tuple[NodeTerm, ...] = ()


class PreferredNodes(KubeStruct, frozen=True):
    weight: int = 1
    preference: NodeTerm = NodeTerm()


class NodeAffinity(KubeStruct, frozen=True):
    required: NodeTerms | None = field(default=None, name="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: tuple[PreferredNodes, ...] = field(default=(), name="preferredDuringSchedulingIgnoredDuringExecution")


class PodTerm(KubeStruct, frozen=True):
    """The API server has already merged `matchLabelKeys` and `mismatchLabelKeys` into the selector."""

    topology_key: str = ""
    label_selector: Selector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: Selector | None = None


class PreferredPods(KubeStruct, frozen=True):
    weight: int = 1
    pod_affinity_term: PodTerm = PodTerm()


class PodAffinity(KubeStruct, frozen=True):
    required: tuple[PodTerm, ...] = field(default=(), name="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: tuple[PreferredPods, ...] = field(default=(), name="preferredDuringSchedulingIgnoredDuringExecution")


class Affinity(KubeStruct, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class Spread(KubeStruct, frozen=True):
    topology_key: str
    max_skew: int = 1
    when_unsatisfiable: str = "DoNotSchedule"
    label_selector: Selector | None = None
    match_label_keys: tuple[str, ...] = ()
    min_domains: int = 1
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"

    @property
    def hard(self) -> bool:
        return self.when_unsatisfiable != "ScheduleAnyway"


class Taint(KubeStruct, frozen=True):
    key: str
    effect: str
    value: str = ""


class Toleration(KubeStruct, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class Resources(KubeStruct, frozen=True):
    requests: Quantities = {}


class Port(KubeStruct, frozen=True):
    host_port: int = 0
    host_ip: str = field(default="", name="hostIP")
    protocol: str = "TCP"


class Container(KubeStruct, frozen=True):
    name: str = ""
    resources: Resources = Resources()
    ports: tuple[Port, ...] = ()
    restart_policy: str = ""


class ClaimName(KubeStruct, frozen=True):
    claim_name: str = ""


class Volume(KubeStruct, frozen=True):
    name: str = ""
    persistent_volume_claim: ClaimName | None = None
    ephemeral: KubeStruct | None = None
    config_map: KubeStruct | None = None
    secret: KubeStruct | None = None
    projected: KubeStruct | None = None
    downward_api: KubeStruct | None = field(default=None, name="downwardAPI")
    empty_dir: KubeStruct | None = None
    host_path: KubeStruct | None = None
    nfs: KubeStruct | None = None
    image: KubeStruct | None = None
    csi: KubeStruct | None = None

    @property
    def works_on_any_node(self) -> bool:
        made_by_kubelet = (self.config_map, self.secret, self.projected, self.downward_api, self.empty_dir, self.image)
        return any(kind is not None for kind in (*made_by_kubelet, self.host_path, self.nfs, self.csi))


class PodSpec(KubeStruct, frozen=True):
    scheduler_name: str = ""
    node_name: str = ""
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resources: Resources = Resources()
    overhead: Quantities = {}
    node_selector: Labels = {}
    affinity: Affinity = Affinity()
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[Spread, ...] = ()
    priority: int = 0
    preemption_policy: str = ""
    scheduling_gates: tuple[KubeStruct, ...] = ()
    resource_claims: tuple[KubeStruct, ...] = ()
    volumes: tuple[Volume, ...] = ()
    workload_ref: KubeStruct | None = None
    scheduling_group: KubeStruct | None = None


class ContainerStatus(KubeStruct, frozen=True):
    name: str = ""
    resources: Resources | None = None
    allocated_resources: Quantities = {}


class Condition(KubeStruct, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""


class PodStatus(KubeStruct, frozen=True):
    phase: str = ""
    start_time: str | None = None
    nominated_node_name: str = ""
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resources: Resources = Resources()
    allocated_resources: Quantities = {}


class Object(KubeStruct, frozen=True):
    metadata: Metadata

    @property
    def title(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}" if self.metadata.namespace else self.metadata.name

    @property
    def key(self) -> str:
        return self.title


class Pod(Object, frozen=True):
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def uid(self) -> str:
        return self.metadata.uid

    @property
    def key(self) -> str:
        """A pod's name may pass to another pod, which is then other work."""
        return self.uid

    @property
    def controller(self) -> OwnerReference:
        return next((owner for owner in self.metadata.owner_references if owner.controller), OwnerReference())

    @property
    def is_replica(self) -> bool:
        return self.controller.kind in ("ReplicaSet", "StatefulSet", "ReplicationController")

    @property
    def group(self) -> tuple[str, str] | None:
        name = self.metadata.labels.get(GROUP)
        return (self.metadata.namespace, name) if name and self.spec.scheduler_name == SCHEDULER_NAME else None


def label_keys(annotation: str) -> list[str]:
    return [key for part in annotation.split(",") if (key := part.strip())]


class _BudgetSpec(KubeStruct, frozen=True):
    selector: Selector | None = None
    unhealthy_pod_eviction_policy: str = ""


class _BudgetStatus(KubeStruct, frozen=True):
    disruptions_allowed: int = 0
    current_healthy: int = 0
    desired_healthy: int = 0


class DisruptionBudget(Object, frozen=True):
    spec: _BudgetSpec = _BudgetSpec()
    status: _BudgetStatus = _BudgetStatus()


class NodeSpec(KubeStruct, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeStatus(KubeStruct, frozen=True):
    allocatable: Quantities = {}


class Node(Object, frozen=True):
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()
