"""Tenants' past use, for fair share: a mean over time in which a moment's weight halves with every half-life."""

import math

from msgspec import Struct

from scheduler.model.amounts import Amounts

HALF_LIFE_SECONDS = 7 * 24 * 3600.0

_HALF_LIVES_KEPT = 20  # What is left after these is a millionth.


class PastUse(Struct, frozen=True):
    """One tenant's, as it was when its use last changed."""

    tenant: str
    at: float
    mean: dict[str, float]
    held: Amounts
    """What it has used since."""

    def mean_at(self, now: float, half_life_seconds: float) -> dict[str, float]:
        recent = -math.expm1(-math.log(2) * max(now - self.at, 0.0) / half_life_seconds)
        return {
            name: self.mean.get(name, 0.0) * (1 - recent) + self.held.get(name, 0) * recent
            for name in self.mean | self.held
        }


class PastUses:
    """All tenants'. Tell it of each change in a tenant's use."""

    def __init__(self, half_life_seconds: float = HALF_LIFE_SECONDS) -> None:
        self.by_tenant: dict[str, PastUse] = {}
        self._half_life_seconds = half_life_seconds

    def of(self, tenant: str, now: float) -> dict[str, float]:
        past = self.by_tenant.get(tenant)
        return past.mean_at(now, self._half_life_seconds) if past and self._half_life_seconds else {}

    def note(self, tenant: str, held: Amounts, now: float) -> bool:
        """Says whether that is a change."""
        past = self.by_tenant.get(tenant)
        if changed := self._half_life_seconds > 0 and held != (past.held if past else {}):
            self.by_tenant[tenant] = PastUse(tenant, now, self.of(tenant, now), dict(held))
        return changed

    def forget(self, now: float, most: int) -> list[str]:
        """Drop the tenants whose past has faded, and those idle for longest beyond `most` tenants. Returns them."""
        idle = sorted(
            (past.at, tenant) for tenant, past in self.by_tenant.items() if not (past.held and self._half_life_seconds)
        )
        faded = now - _HALF_LIVES_KEPT * self._half_life_seconds
        surplus = len(self.by_tenant) - most
        dropped = [tenant for number, (at, tenant) in enumerate(idle) if at < faded or number < surplus]
        for tenant in dropped:
            del self.by_tenant[tenant]
        return dropped
