"""The API of phases, named profiles and learned usage."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from ringyard.api.decoding import Body
from ringyard.api.endpoints import PAGING, TENANT, Section, Takes
from ringyard.api.fields import AmountMap, Duration, DurationOrNone, Key, Name, bounded, like
from ringyard.api.replies import Amount, ConfigListing, Document, Listing, NoContent, Numbers, Omitted
from ringyard.api.roles import Access
from scheduler.model.requests import PHASES_IN_MEMBER

SAMPLES = 10_000


class PhaseBody(Body):
    duration: DurationOrNone = None
    """Every phase but the last has one."""
    resources: AmountMap = {}
    shared: AmountMap = {}


class ProfileBody(Body):
    name: Name | None = None
    resources: AmountMap = {}
    shared: AmountMap = {}
    phases: Annotated[list[PhaseBody], bounded(minItems=1, maxItems=PHASES_IN_MEMBER)] | None = None


class SampleBody(Body):
    at: Duration
    """Since the run began."""
    used: AmountMap


class ReportBody(Body, kw_only=True):
    run: Key
    """Names the run, so that a report that is sent again counts once."""
    asked: AmountMap = {}
    samples: Annotated[list[SampleBody], bounded(minItems=1, maxItems=SAMPLES)]


@dataclass(frozen=True, kw_only=True, slots=True)
class Phase:
    """What an instance needs for a span of its life. The last phase has no duration."""

    duration: Omitted[Amount | None] = None
    resources: Numbers = field(default_factory=dict)
    shared: Omitted[Numbers] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class Profile(Document):
    """Needs that an admin has given a name. It has either amounts or phases."""

    name: str
    resources: Omitted[Numbers] = field(default_factory=dict)
    shared: Omitted[Numbers] = field(default_factory=dict)
    phases: Omitted[tuple[Annotated[dict[str, Any], like("Phase")], ...]] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Usage(Document):
    """What one tenant's runs of a profile asked for and used, and what the same ask would book if it opted in."""

    name: str
    tenant: str
    runs: int
    ready: bool
    """Whether there are enough runs to book by."""
    asked: Numbers = field(default_factory=dict)
    mean: Numbers = field(default_factory=dict)
    usual: Numbers = field(default_factory=dict)
    peak: Numbers = field(default_factory=dict)
    booked: Numbers = field(default_factory=dict)


PROFILES = Section("profiles", "Named sizes, and learned usage.")
PUT_PROFILE, LIST_PROFILES, GET_PROFILE, DELETE_PROFILE = PROFILES.add_collection(
    "profile", "profiles", Profile, ConfigListing[Profile], Takes(ProfileBody, {"resources": {"cpu": 2}})
)
REPORT_USAGE = PROFILES.add(
    "report_usage",
    "POST /v1/profiles/{name}/usage",
    Access.REPORT_USAGE,
    "Report what a run used",
    NoContent,
    Takes(ReportBody, {"run": "build-41", "samples": [{"at": "10s", "used": {"cpu": 0.8, "memory": "900Mi"}}]}),
    query=(TENANT,),
)
LIST_USAGE = PROFILES.add(
    "list_usage",
    "GET /v1/usage",
    Access.READ_REQUESTS,
    "List what has been learned",
    Listing[Usage],
    query=(*PAGING, TENANT),
)
GET_USAGE = PROFILES.add(
    "get_usage",
    "GET /v1/profiles/{name}/usage",
    Access.READ_REQUESTS,
    "Read what has been learned",
    Usage,
    query=(TENANT,),
)
FORGET_USAGE = PROFILES.add(
    "forget_usage",
    "DELETE /v1/profiles/{name}/usage",
    Access.WRITE_REQUESTS,
    "Forget what has been learned",
    NoContent,
    query=(TENANT,),
)
