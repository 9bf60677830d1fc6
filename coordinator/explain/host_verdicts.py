"""All that rules one host out for each member, with the figures."""

from collections.abc import Callable

from msgspec import Struct

from coordinator.explain.phrases import amount_text, listed, quoted
from coordinator.explain.room import MANY
from scheduler import fit
from scheduler.amounts import CELL_RESOURCES, GPU, GPU_MEMORY, WHOLE
from scheduler.errors import NotFound
from scheduler.hosts import CORDONED, Host
from scheduler.jobs import TENANTS_LABEL
from scheduler.needs import Setting
from scheduler.requests import Member
from scheduler.screening import is_policy
from scheduler.selectors import selector_text
from scheduler.serving import TENANT
from scheduler.taints import TAINT


class Cause(Struct, frozen=True):
    cause: str
    detail: str


class MemberVerdict(Struct, frozen=True):
    name: str
    fits: int
    causes: list[Cause]
    placed: int = 0


class HostVerdict(Struct, frozen=True):
    name: str
    members: list[MemberVerdict]


def host_verdict(setting: Setting, name: str, policy_detail: Callable[[str], str]) -> HostVerdict:
    table = setting.table
    if name not in table.hosts:
        raise NotFound(f"there is no host {name}")
    host, row, verdicts = table.hosts[name], table.row_of[name], []
    for index, member in enumerate(setting.spec.members):
        failed = [cause for cause, passing in fit.tests(table, member, setting.needs(index)) if not passing[row]]
        # A plug-in has no say on a host that something else kept from it.
        if len(failed := list(dict.fromkeys(failed))) > 1:
            steps = setting.around.screening.steps
            unasked = [step.cause for step in steps if step.choices and name not in step.choices[index].dropped]
            failed = [cause for cause in failed if cause not in unasked] or failed[:1]
        # A cell or a device cannot have what its host lacks, and saying so twice only confuses.
        if any(f"resource:{resource}" in failed for resource in (*CELL_RESOURCES, GPU)):
            failed = [cause for cause in failed if cause != fit.NUMA]
        fits = 0 if failed else int(fit.slots(table, member, table.mask_of([name]), MANY)[row])
        for resource, amount in member.shared.items():
            reached = (pool for pool in setting.around.pools if host.spec.matches(pool.spec.where))
            fits = min(fits, sum(pool.free(resource) // amount for pool in reached))
        causes = [
            Cause(cause, policy_detail(cause) if is_policy(cause) else _detail(cause, host, member, setting))
            for cause in failed
        ]
        verdicts.append(MemberVerdict(member.name, fits, causes))
    return HostVerdict(name, verdicts)


def _detail(cause: str, host: Host, member: Member, setting: Setting) -> str:
    kind, _, subject = cause.partition(":")
    if kind == "where":
        unmet = tuple(term for term in member.where if not term.accepts(host.spec.label(term.key)))
        return f"needs {selector_text(unmet)}; has {listed([_label_text(host, term.key) for term in unmet])}"
    if kind == TAINT:
        taints = listed([_label_text(host, key) for key in host.spec.untolerated(member.where)])
        return f"takes only requests whose `where` asks for {taints}, or names the host"
    if kind == TENANT:
        return f"its agent runs only the jobs of {host.spec.label(TENANTS_LABEL)}; see its --tenant"
    if kind == CORDONED:
        return f"it is {host.record.state}"
    if kind == "resource":
        return f"needs {amount_text(subject, member.resources[subject])}; {_shortage(host, member, subject)}"
    if kind == fit.NUMA:
        return _cell_shortage(host, member)
    if kind == "label":
        return f"a constraint goes by {subject}, and it has no such label"
    if kind == "pool":
        pools = [pool for pool in setting.around.pools if subject in pool.spec.resources]
        reached = [pool for pool in pools if host.spec.matches(pool.spec.where)]
        best = max(reached, key=lambda pool: pool.free(subject), default=None)
        has = (
            f"{best.spec.name} has {amount_text(subject, best.free(subject))} free" if best else "reaches no such pool"
        )
        return f"needs {amount_text(subject, member.shared[subject])}; {has}"
    if kind == "group":
        rule = next(rule for rule in setting.spec.constraints if rule.group == subject)
        return f"{quoted(rule)} allows none with {_label_text(host, rule.by)}"
    return ""


def _label_text(host: Host, key: str) -> str:
    value = host.spec.label(key)
    return f"no {key}" if value is None else f"{key}={value}"


def _shortage(host: Host, member: Member, resource: str) -> str:
    spec, asked = host.spec, member.resources[resource]
    capacity = spec.capacity.get(resource, 0)
    free = max(capacity - host.usage.amounts.get(resource, 0), 0)
    if not capacity:
        return "has none"
    if free < asked:
        return f"{amount_text(resource, free)} of {amount_text(resource, capacity)} is free"
    if spec.ceiling[resource] < asked:
        return f"one instance gets at most {amount_text(resource, spec.ceiling[resource])}, despite overcommit"
    shares, memory = host.free_devices()
    if resource == GPU and asked >= WHOLE:
        return f"{shares.count(WHOLE)} of {len(shares)} devices are wholly free"
    if resource == GPU:
        return f"no device has more than {amount_text(GPU, max(shares, default=0))} free"
    need = member.device_need
    assert need and resource == GPU_MEMORY
    usable = (min(left, spec.device_ceiling) for share, left in zip(shares, memory, strict=True) if share >= need.share)
    most = amount_text(resource, max(usable, default=0))
    if need.count == 1:
        return f"no device that it could use has more than {most} free"
    return f"fewer than {need.count} free devices have {amount_text(resource, need.memory)} each; the best has {most}"


def _cell_shortage(host: Host, member: Member) -> str:
    free = host.free_cells()
    if len(free) < member.cells:
        return f"needs {member.cells} cells; has {len(free)}"
    devices = list(zip(host.spec.device_cells, host.free_devices()[0], strict=True))

    def text(amounts: tuple[int, ...], gpu: int) -> str:
        pairs = zip((*CELL_RESOURCES, GPU), (*amounts, gpu), strict=True)
        return ",".join(f"{name}={amount_text(name, amount)}" for name, amount in pairs if name in member.resources)

    cells = [text(left, sum(share for cell, share in devices if cell == at)) for at, left in enumerate(free)]
    within = "one cell" if member.cells == 1 else f"each of {member.cells} cells"
    part = text(member.cell_part, member.resources.get(GPU, 0) // member.cells)
    return f"needs {part} in {within}; its cells have {listed(cells)} free"
