"""The declaration of an endpoint: its method, path, access, parameters, body and reply."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, NamedTuple, TypedDict, TypeVar, Unpack

from msgspec import Meta

from ringyard.api.fields import Duration, Name, bounded, like
from ringyard.api.replies import REFUSALS, NoContent
from ringyard.api.roles import Access
from scheduler.model import limits

R = TypeVar("R")

DEFAULT_PAGE_ITEMS = 100
LONGEST_POLL_SECONDS = 50.0
"""Below the 60 s for which proxies commonly wait."""
PLACING = (*REFUSALS, "group_conflict")
"""The codes of a 409 from an endpoint that places a request."""


class Parameter(NamedTuple):
    """A parameter of a path or a query."""

    name: str
    type: Any
    description: str
    example: object = None


class Takes(NamedTuple):
    """The body that an endpoint takes."""

    type: type
    example: object
    required: bool = True


class Media(NamedTuple):
    """A reply that is not JSON."""

    types: tuple[str, ...]
    description: str
    event: type | None = None


class Details(TypedDict, total=False):
    """What an endpoint may say of itself beyond its summary."""

    query: tuple[Parameter, ...]
    """Any other parameter is refused, so that a misspelt `dry_run` places nothing."""
    statuses: tuple[int, ...]
    """Of success. By default 200, or 204 for `NoContent`."""
    conflicts: tuple[str, ...]
    """The codes of its 409."""
    misses: bool
    """It may give 404 although its path names nothing."""
    media: Media
    detail: str


@dataclass(frozen=True)
class Endpoint(Generic[R]):
    """One method on one path."""

    id: str
    """Names the method in generated clients, so it is kept for ever."""
    method: str
    path: str
    access: Access
    summary: str
    reply: type[R]
    takes: Takes | None
    details: Details

    @property
    def query(self) -> tuple[Parameter, ...]:
        return self.details.get("query", ())

    def segments(self, *names: str) -> list[str]:
        """The segments of the path after /v1, with these names for its parameters."""
        given = iter(names)
        return [next(given) if part.startswith("{") else part for part in self.path.split("/")[2:]]


@dataclass
class Section:
    """The endpoints under one tag of the OpenAPI document."""

    tag: str
    description: str
    internal: bool = False
    endpoints: list[Endpoint[Any]] = field(default_factory=list)

    def add(
        self,
        id: str,
        target: str,
        access: Access,
        summary: str,
        reply: type[R],
        takes: Takes | None = None,
        **details: Unpack[Details],
    ) -> Endpoint[R]:
        """`target` is the method and the path, as in `GET /v1/hosts/{name}`."""
        method, path = target.split()
        self.endpoints.append(endpoint := Endpoint(id, method, path, access, summary, reply, takes, details))
        return endpoint

    def add_collection(
        self,
        noun: str,
        plural: str,
        item: type[R],
        page: type,
        takes: Takes,
        readers: Access = Access.READ_CLUSTER,
        conflicts: tuple[str, ...] = (),
    ) -> tuple[Endpoint[R], Endpoint[Any], Endpoint[R], Endpoint[NoContent]]:
        """Put, list, get and delete, for what admins keep by name. `conflicts` are those of the delete."""
        one, admin = f"/v1/{plural}/{{name}}", Access.ADMINISTER
        return (
            self.add(
                f"put_{noun}", f"PUT {one}", admin, f"Create or replace a {noun}", item, takes, statuses=(200, 201)
            ),
            self.add(f"list_{plural}", f"GET /v1/{plural}", readers, f"List {plural}", page, query=PAGING),
            self.add(f"get_{noun}", f"GET {one}", readers, f"Read a {noun}", item),
            self.add(f"delete_{noun}", f"DELETE {one}", admin, f"Delete a {noun}", NoContent, conflicts=conflicts),
        )


def one_of(values: tuple[str, ...]) -> Any:
    """The type of a parameter that takes only these values."""
    return Annotated[str, bounded(enum=list(values))]


Flag = Annotated[bool, bounded(default=False)]
SelectorText = Annotated[str, like("Selector")]

CURSOR = Parameter("cursor", str, "The `next` of the page before.")
_PageItems = Annotated[int, Meta(ge=1, le=limits.PAGE_ITEMS), bounded(default=DEFAULT_PAGE_ITEMS)]
PAGING = (Parameter("limit", _PageItems, "The most items in the page."), CURSOR)
TENANT = Parameter("tenant", Name, "By default the token's. If that has none: `default`, or in a list all.")
UID = Parameter("uid", Name, "Touch only this holder of the id.")
DRY_RUN = Parameter("dry_run", Flag, "Answer as usual, but change nothing.")
WAIT = Parameter(
    "wait", Duration, f"Hold the reply for so long, at most {LONGEST_POLL_SECONDS:g}s, until there is news."
)
BUDGET = Parameter("budget", Duration, "How long to search.")

IN_PATH = {
    "hosts": Parameter("name", Name, "The host.", "h1"),
    "pools": Parameter("name", Name, "The pool.", "net-a"),
    "requests": Parameter("id", Name, "The request's id, within its tenant.", "web"),
    "tenants": Parameter("name", Name, "The tenant.", "retail"),
    "reservations": Parameter("name", Name, "The reservation.", "new-switch"),
    "policies": Parameter("name", Name, "The policy.", "emptiest-first"),
    "probes": Parameter("name", Name, "The probe.", "database"),
    "profiles": Parameter("name", Name, "The profile.", "build"),
    "jobs": Parameter("job", Name, "The `key` of one of the host's `jobs`."),
    "log-reads": Parameter("read", Name, "The `id` of one of the host's `log_reads`."),
    "accepted": Parameter(
        "ledger", Annotated[str, Meta(pattern="^[0-9a-f]{16}$")], "The other ledger's id.", "3f9c0a17d2b4e865"
    ),
    "state": Parameter("secret", str, "The end of the `state_url` in a call to a plug-in."),
    "assets": Parameter("file", str, "The file.", "main.js"),
}
"""The parameters of paths, by the segment before them."""
