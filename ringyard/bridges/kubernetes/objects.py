"""The fields of Kubernetes objects that scheduling reads. Decoding skips all others."""

from msgspec import Struct, field

SCHEDULER_NAME = "ringyard"
GROUP = "ringyard/group"
GROUP_SIZE = "ringyard/group-size"
REQUEST = "ringyard/request"
MEMBER = "ringyard/member"
SEAT = "ringyard/seat"
MEMORY = "ringyard/ledger"

Quantities = dict[str, str]
Labels = dict[str, str]


class Part(Struct, frozen=True, rename="camel", kw_only=True, gc=False):
    pass


class Annotations(Part, frozen=True):
    group_size: str = field(default="", name=GROUP_SIZE)
    request: str = field(default="", name=REQUEST)
    member: str = field(default="main", name=MEMBER)
    seat: str = field(default="", name=SEAT)
    memory: str = field(default="", name=MEMORY)
    """On the bridge's lease."""


class Owner(Part, frozen=True):
    uid: str = ""


class Metadata(Part, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: Labels = {}
    annotations: Annotations = Annotations()
    owner_references: tuple[Owner, ...] = ()


class Expression(Part, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()


class Selector(Part, frozen=True):
    match_labels: Labels = {}
    match_expressions: tuple[Expression, ...] = ()


class NodeTerm(Part, frozen=True):
    match_expressions: tuple[Expression, ...] = ()
    match_fields: tuple[Expression, ...] = ()


class NodeTerms(Part, frozen=True):
    node_selector_terms: tuple[NodeTerm, ...] = ()


class PreferredNodes(Part, frozen=True):
    weight: int = 1
    preference: NodeTerm = NodeTerm()


class NodeAffinity(Part, frozen=True):
    required: NodeTerms | None = field(default=None, name="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: tuple[PreferredNodes, ...] = field(default=(), name="preferredDuringSchedulingIgnoredDuringExecution")


class PodTerm(Part, frozen=True):
    """The API server has already merged `matchLabelKeys` and `mismatchLabelKeys` into the selector."""

    topology_key: str = ""
    label_selector: Selector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: Selector | None = None


class PreferredPods(Part, frozen=True):
    pod_affinity_term: PodTerm = PodTerm()


class PodAffinity(Part, frozen=True):
    required: tuple[PodTerm, ...] = field(default=(), name="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: tuple[PreferredPods, ...] = field(default=(), name="preferredDuringSchedulingIgnoredDuringExecution")


class Affinity(Part, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class Spread(Part, frozen=True):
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


class Taint(Part, frozen=True):
    key: str
    effect: str
    value: str = ""


class Toleration(Part, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class Resources(Part, frozen=True):
    requests: Quantities = {}


class Port(Part, frozen=True):
    host_port: int = 0
    host_ip: str = field(default="", name="hostIP")
    protocol: str = "TCP"


class Container(Part, frozen=True):
    name: str = ""
    resources: Resources = Resources()
    ports: tuple[Port, ...] = ()
    restart_policy: str = ""


class ClaimName(Part, frozen=True):
    claim_name: str = ""


class Volume(Part, frozen=True):
    name: str = ""
    persistent_volume_claim: ClaimName | None = None
    ephemeral: Part | None = None
    config_map: Part | None = None
    secret: Part | None = None
    projected: Part | None = None
    downward_api: Part | None = field(default=None, name="downwardAPI")
    empty_dir: Part | None = None
    host_path: Part | None = None
    nfs: Part | None = None
    image: Part | None = None
    csi: Part | None = None

    @property
    def works_on_any_node(self) -> bool:
        made_by_kubelet = (self.config_map, self.secret, self.projected, self.downward_api, self.empty_dir, self.image)
        return any(kind is not None for kind in (*made_by_kubelet, self.host_path, self.nfs, self.csi))


class PodSpec(Part, frozen=True):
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
    scheduling_gates: tuple[Part, ...] = ()
    resource_claims: tuple[Part, ...] = ()
    volumes: tuple[Volume, ...] = ()
    workload_ref: Part | None = None
    scheduling_group: Part | None = None


class ContainerStatus(Part, frozen=True):
    name: str = ""
    resources: Resources | None = None
    allocated_resources: Quantities = {}


class Condition(Part, frozen=True):
    type: str = ""
    reason: str = ""


class PodStatus(Part, frozen=True):
    phase: str = ""
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resources: Resources = Resources()
    allocated_resources: Quantities = {}


class Object(Part, frozen=True):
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
    def group(self) -> tuple[str, str] | None:
        name = self.metadata.labels.get(GROUP)
        return (self.metadata.namespace, name) if name and self.spec.scheduler_name == SCHEDULER_NAME else None


class NodeSpec(Part, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeStatus(Part, frozen=True):
    allocatable: Quantities = {}


class Node(Object, frozen=True):
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()
