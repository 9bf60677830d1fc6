"""Every call that one replica makes to another. A call with an `epoch` has no effect under any other."""

from msgspec import Struct, field

from ring.link import Method
from scheduler.model.amounts import Amounts
from scheduler.model.hosts import Cordon, Host, HostSpec
from scheduler.model.pools import Pool, PoolSpec
from scheduler.model.records import Claim
from scheduler.model.requests import Grant, Member, RequestRecord, RequestSpec
from scheduler.placement.constraints import PlacementContext
from scheduler.placement.fit import Tally
from scheduler.placement.offers import Offer
from scheduler.plan.plan import Ticket
from scheduler.shard.decisions import Order
from scheduler.shard.digest import Digest
from scheduler.shard.lending import HoldRequest
from scheduler.shard.slice import Settlement


class Done(Struct, frozen=True):
    pass


class Assumptions(Struct, frozen=True, array_like=True):
    """What a dry run pretends about the cluster, to answer "what if"."""

    uncordoned: tuple[str, ...] = ()
    seconds: float = 0.0
    """A smaller budget for the search; 0 for the usual one."""
    ignore_id: bool = False


NO_ASSUMPTIONS = Assumptions()


class Attempt(Struct, frozen=True, array_like=True):
    epoch: int
    order: Order
    patient: bool = False
    assume: Assumptions = NO_ASSUMPTIONS


class Granted(Struct, frozen=True, array_like=True):
    grants: tuple[Grant, ...]


class Inquiry(Struct, frozen=True):
    epoch: int
    spec: RequestSpec
    dry_run: bool = False
    within: str = ""
    """A hold, to whose hosts an offer is confined."""
    placement_context: PlacementContext = field(default_factory=PlacementContext)


class Survey(Struct, frozen=True):
    tallies: list[Tally]
    """One for each member."""


class NameQuestion(Struct, frozen=True):
    member: Member
    labels: list[str]


class Vocabulary(Struct, frozen=True):
    resources: list[str]
    labels: list[str]
    values: dict[str, list[str]]


class PoolChange(Struct, frozen=True):
    epoch: int
    name: str
    spec: PoolSpec | None
    """None deletes the pool."""


class PoolChanged(Struct, frozen=True):
    pool: Pool | None
    created: bool


class Hosts(Struct, frozen=True):
    hosts: list[Host]
    created: int = 0


class Release(Struct, frozen=True, array_like=True):
    epoch: int
    key: str
    claim: Claim
    record: RequestRecord | None


class Descriptions(Struct, frozen=True):
    epoch: int
    specs: list[HostSpec]
    echo: bool
    """Whether the answer lists the hosts."""
    if_tag: str | None = None


class HostChange(Struct, frozen=True):
    epoch: int
    name: str
    state: str | None
    """None deletes the host."""
    cordon: Cordon | None = None
    gpus: tuple[int, ...] = ()
    """If there are any, the state is for these devices alone."""


class Relabelling(Struct, frozen=True):
    epoch: int
    name: str
    labels: dict[str, str | None]
    """None removes one."""


class TicketRequest(Struct, frozen=True, array_like=True):
    epoch: int
    tenant: str
    key: str
    claim: Claim
    amounts: Amounts


class ReturnedTicket(Struct, frozen=True, array_like=True):
    epoch: int
    ticket: Ticket


class Gossip(Struct, frozen=True):
    shard: str
    digest: Digest


PLACE = Method("place", Attempt, Granted, urgent=True)
COORDINATE = Method("coordinate", Attempt, Granted)
SURVEY = Method("survey", Inquiry, Survey)
OFFER = Method("offer", Inquiry, Offer)
HOLD = Method("hold", HoldRequest, Hosts, urgent=True)
SETTLE = Method("settle", Settlement, Done)
RELEASE = Method("release", Release, Done)
RELEASE_SHARED = Method("release_shared", Release, Done)
PLACEMENT_CONTEXT = Method("placement_context", Inquiry, PlacementContext)
VOCABULARY = Method("vocabulary", NameQuestion, Vocabulary)
CHANGE_POOL = Method("change_pool", PoolChange, PoolChanged)
DESCRIBE_HOSTS = Method("describe_hosts", Descriptions, Hosts)
RELABEL_HOST = Method("relabel_host", Relabelling, Hosts)
CHANGE_HOST = Method("change_host", HostChange, Hosts)
TICKET = Method("ticket", TicketRequest, Ticket)
RETURN_TICKET = Method("return_ticket", ReturnedTicket, Done)
GOSSIP = Method("gossip", Gossip, Done)
DIGEST = Method("digest", Done, Digest)
