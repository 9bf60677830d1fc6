"""Work that already runs, as `POST /v1/adoptions` takes it. The command and the server check it alike."""

from ringyard.api.decoding import join
from ringyard.api.requests import RunningBody
from ringyard.server.request_parser import parse_demand
from scheduler.model import limits
from scheduler.model.amounts import GPU, WHOLE
from scheduler.model.errors import Invalid
from scheduler.model.names import check_name
from scheduler.model.requests import Member, RequestSpec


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
