"""The roles, and what each may do."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from ring.errors import Fault


class Unauthenticated(Fault):
    code = "unauthenticated"


class Forbidden(Fault):
    code = "forbidden"


class Access(Enum):
    """What a caller must be allowed to do."""

    OPEN = auto()
    READ_CLUSTER = auto()
    READ_PROBES = auto()
    """They name the operator's own services and accounts, which are nothing to a tenant."""
    READ_REQUESTS = auto()
    """Look at requests, or ask where one would go."""
    WRITE_REQUESTS = auto()
    EXECUTE = auto()
    """Submit, resize or move a request that workers run."""
    REPORT_USAGE = auto()
    """Teach a tenant's profile. A worker does so only through the reports of its own jobs."""
    READ_HOST = auto()
    """Look at the host that the path names."""
    DESCRIBE_HOST = auto()
    """Describe the host that the path names."""
    REPORT_HOST = auto()
    """Send its heartbeats and readings, and take and report its jobs: too many calls for the log of changes."""
    ADMINISTER = auto()


class Role(StrEnum):
    READER = "reader"
    SUBMITTER = "submitter"
    EXECUTOR = "executor"
    AGENT = "agent"
    ADMIN = "admin"


_READING = (Access.READ_CLUSTER, Access.READ_REQUESTS, Access.READ_HOST)
_SUBMITTING = (*_READING, Access.WRITE_REQUESTS, Access.REPORT_USAGE)
_GRANTS = {
    Role.READER: (*_READING, Access.READ_PROBES),
    Role.SUBMITTER: _SUBMITTING,
    Role.EXECUTOR: (*_SUBMITTING, Access.EXECUTE),
    Role.AGENT: (Access.READ_HOST, Access.DESCRIBE_HOST, Access.REPORT_HOST),
    Role.ADMIN: tuple(Access),
}


def roles_for(access: Access) -> list[Role]:
    return [role for role, granted in _GRANTS.items() if access in granted]


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    """The token's name. Empty for a caller without one."""
    role: Role | None
    tenant: str | None = None
    """The only tenant whose requests it can see or touch."""
    host: str | None = None
    """The only host that it can see or touch."""

    def may(self, access: Access) -> bool:
        return self.role is not None and access in _GRANTS[self.role]

    def require(self, access: Access, host: str | None) -> None:
        """`host` is the name in the path, if there is one."""
        if self.role is None or access not in _GRANTS[self.role]:
            able = " or ".join(roles_for(access))
            raise Forbidden(f"the token {self.name} has the role {self.role}; this call takes {able}")
        if self.host is not None and host != self.host:
            raise Forbidden(f"the token {self.name} is only for the host {self.host}")

    def require_execution(self) -> None:
        if self.role is None or Access.EXECUTE not in _GRANTS[self.role]:
            raise Forbidden(f"run: the token {self.name} has the role {self.role}; work that executes takes executor")

    def require_tenant(self, tenant: str) -> None:
        if self.tenant is not None and tenant != self.tenant:
            raise Forbidden(f"the token {self.name} is only for the tenant {self.tenant}")


ANYONE = Caller("", Role.ADMIN)
"""The caller of a replica that runs without tokens."""
NOBODY = Caller("", None)
"""The caller of an open route."""
