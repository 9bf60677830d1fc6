"""The checks on config documents, for audits and restores."""

import contextlib
from collections.abc import Callable, Mapping

from msgspec import msgpack

from coordinator.backup.ranges import check_numbers
from coordinator.profiles import sizing
from coordinator.profiles.soundness import phase_faults
from ring import codec
from scheduler.config import ConfigItem
from scheduler.errors import Invalid
from scheduler.names import check_name, shown
from scheduler.policy.compiling import compile_rule
from scheduler.policy.documents import POLICY, Policy
from scheduler.requests import Member
from scheduler.tenants import TENANT, Tenant

PROBE = "probe"

Checks = Mapping[str, Callable[[bytes], object]]
"""By kind of document: what raises for a body that is unfit."""


class _Broken(Invalid):
    """A document that cannot be read or compiled. Replicas load it, and refuse the requests that depend on it."""


def _check_tenant(body: bytes) -> None:
    tenant = msgpack.decode(body, type=Tenant)
    check_numbers("quota", tenant.quota.values())
    check_numbers("weight", [tenant.weight], least=1)
    check_numbers("max_priority", [tenant.max_priority])


def _check_policy(body: bytes) -> None:
    policy = msgpack.decode(body, type=Policy)
    if sum(map(bool, (policy.filter, policy.score, policy.gate, policy.url, policy.command))) != 1:
        raise Invalid("it must have one of filter, score, gate, url and command")
    check_numbers("seconds", [policy.open_after, policy.close_after, policy.timeout or 0.0])
    check_numbers("wake_rate", [policy.wake_rate])
    try:
        if policy.when:
            compile_rule(policy.when, "when")
        if (kind := policy.kind) != "plugin":
            compile_rule(policy.rule, kind)
    except Invalid as error:
        raise _Broken(error.detail) from None


def _check_profile(body: bytes) -> None:
    phases = msgpack.decode(body, type=sizing.Named).phases
    if not phases:
        raise Invalid("it has no needs")
    for fault in phase_faults(Member({}, "it", phases=phases)):
        raise Invalid(fault)


CHECKS: Checks = {
    TENANT: _check_tenant,
    POLICY: _check_policy,
    PROBE: lambda body: msgpack.decode(body, type=dict),  # Its fields belong to the front door, which can check more.
    sizing.KIND: _check_profile,
}


def check_document(item: ConfigItem, checks: Checks = CHECKS) -> None:
    """Raises unless it may be restored. A broken one may: to leave it out would lift its limits."""
    with contextlib.suppress(_Broken):
        audit_document(item, checks)


def audit_document(item: ConfigItem, checks: Checks) -> None:
    """Raises for any fault."""
    check_name(item.name, "name")
    if item.kind not in checks:
        raise Invalid(f"there is no kind of document {shown(item.kind)}")
    try:
        checks[item.kind](item.body)
    except codec.DECODE_ERRORS as error:
        raise _Broken(f"it cannot be read: {shown(str(error))}") from None
