"""What an agent is told on its command line. Light to import."""

from dataclasses import dataclass, field
from pathlib import Path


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
    cgroup: Path | None = None
