"""What an agent is told on its command line. Light to import."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from scheduler.model.names import DEFAULT_TENANT

EVERY_TENANT = "*"


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    name: str
    data: Path
    labels: dict[str, str] = field(default_factory=dict)
    disk: Path = Path("/")
    interval_seconds: float = 10.0
    grace_seconds: float = 60.0
    sources: tuple[str, ...] = ()
    listen: tuple[str, int] | None = None
    engines: tuple[str, ...] = ()
    """The first of these that answers is used."""
    work: bool = False
    job_user: str = ""
    unit_users: tuple[tuple[str, str], ...] = ()
    """Each a tenant, and a user that its units may name."""
    tenants: tuple[str, ...] = ()
    cgroup: Path | None = None
    secrets: Path | None = None
    """It has a folder for each tenant, with a file for each secret."""
    health_check: Path | None = None

    @property
    def separates(self) -> bool:
        """Whether each tenant's commands run as a user of their own."""
        return os.getuid() == 0 and not self.job_user

    @property
    def served(self) -> tuple[str, ...]:
        """The only tenants whose jobs it runs; empty if it runs everyone's."""
        if EVERY_TENANT in self.tenants:
            return ()
        return self.tenants or (() if self.separates else (DEFAULT_TENANT,))
