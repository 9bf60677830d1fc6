"""What stays the same throughout one seed's run. Each seed has its own, so that no one mix hides a fault."""

from dataclasses import dataclass
from random import Random


@dataclass(frozen=True)
class Climate:
    replicas: int = 3
    session_seconds: float = 2.0
    store_delay_seconds: float = 0.005
    link_delay_seconds: float = 0.005
    client_delay_seconds: float = 0.005
    straggle_chance: float = 0.0
    """That a message takes up to a hundred times as long."""
    follower_lag_seconds: float = 0.0
    janitor_seconds: float = 1.0
    solve_seconds: float = 0.01
    empty_store: bool = False
    """Whether the replicas race to lay out the store, which takes as long as half a run."""


def draw_climate(random: Random) -> Climate:
    return Climate(
        replicas=random.choice((1, 2, 2, 2, 3, 3, 3, 4)),
        session_seconds=random.choice((0.5, 1.0, 1.5)),
        store_delay_seconds=random.choice((0.001, 0.004, 0.012)),
        link_delay_seconds=random.choice((0.001, 0.006, 0.025)),
        client_delay_seconds=random.choice((0.001, 0.01)),
        straggle_chance=random.choice((0.0, 0.002, 0.01)),
        follower_lag_seconds=random.choice((0.0, 0.05, 0.4)),
        janitor_seconds=random.choice((0.5, 2.0, 30.0)),
        solve_seconds=random.choice((0.001, 0.05)),
        empty_store=random.random() < 0.03,
    )
