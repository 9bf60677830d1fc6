"""Work that already runs, as `POST /v1/adoptions` takes it. The command and the server check it alike."""

from typing import Annotated

from ringyard.server.decoding import Body, join
from ringyard.server.fields import AmountMap, Name, bounded
from ringyard.server.request_schemas import parse_demand
from scheduler import limits
from scheduler.amounts import GPU, WHOLE
from scheduler.errors import Invalid
from scheduler.names import DEFAULT_TENANT, check_name
from scheduler.requests import Member, RequestSpec

WORK_IN_CALL = 2_000


class RunningBody(Body, kw_only=True):
    id: Name
    tenant: Name = DEFAULT_TENANT
    host: Name
    resources: AmountMap
    gpus: list[int] = []
    """The numbers of the devices that it uses, if they are known."""


class AdoptionsBody(Body):
    work: Annotated[list[RunningBody], bounded(maxItems=WORK_IN_CALL)]


def running_spec(body: RunningBody, field: str = "") -> RequestSpec:
    """The request that stands for the work. It is not tied to its host, so it can be moved like any other."""
    check_name(body.host, join(field, "host"))
    resources = parse_demand(body.resources, join(field, "resources"))
    if body.gpus:
        if len(set(body.gpus)) < len(body.gpus) or not all(0 <= each < limits.GPU_DEVICES for each in body.gpus):
            raise Invalid(f"{join(field, 'gpus')}: expected distinct numbers from 0 to {limits.GPU_DEVICES - 1}")
        if (needed := -(-resources.get(GPU, 0) // WHOLE)) != len(body.gpus):
            raise Invalid(f"{join(field, 'gpus')}: lists {len(body.gpus)}, but its `gpu` takes {needed} of them")
    tenant = check_name(body.tenant, join(field, "tenant"))
    return RequestSpec(check_name(body.id, join(field, "id")), (Member(resources),), tenant)
