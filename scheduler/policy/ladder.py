"""Every shard's best room for one kind of instance, from which requests are dealt out to the shards."""

from collections.abc import Mapping, Sequence

from scheduler.policy.ranking import Rank, Rung

RUNGS = 32
"""A shard that offers this many may have more."""


class Ladder:
    def __init__(self, offers: Mapping[str, Sequence[Rung]]) -> None:
        self.dealt = 0
        self.spent = False
        """Whether a shard has been dealt all that it offered, and may have more."""
        self._rungs = {shard: list(reversed(offer)) for shard, offer in offers.items()}
        self._cut = {shard for shard, offer in offers.items() if len(offer) >= RUNGS}

    def deal(self, count: int, order: Sequence[str]) -> str | None:
        """The first shard in `order` that alone has room as good as the whole cluster's best. It is counted as used."""
        if count == 1:
            chosen = highest = None
            for shard in order:
                if (rungs := self._rungs.get(shard)) and (highest is None or rungs[-1].rank > highest):
                    chosen, highest = shard, rungs[-1].rank
        else:
            shards = [shard for shard in order if self._rungs.get(shard)]
            best = _best([rung for shard in shards for rung in self._rungs[shard]], count)
            chosen = next((shard for shard in shards if best and _best(self._rungs[shard], count) == best), None)
        if chosen is not None:
            self.dealt += 1
            rungs = self._rungs[chosen]
            while rungs and rungs[-1].slots <= count:
                count -= rungs.pop().slots
            if rungs:
                rungs[-1].slots -= count
            else:
                self.spent |= chosen in self._cut
        return chosen

    def best_beside(self, shard: str) -> Rank:
        """The best rank that the others have left, if any."""
        return max((rungs[-1].rank for other, rungs in self._rungs.items() if rungs and other != shard), default=())


def _best(rungs: Sequence[Rung], count: int) -> dict[Rank, int]:
    """How many instances each rank takes; nothing if there is too little room."""
    taken: dict[Rank, int] = {}
    for rung in sorted(rungs, key=lambda rung: rung.rank, reverse=True):
        taken[rung.rank] = taken.get(rung.rank, 0) + min(rung.slots, count)
        if (count := count - rung.slots) <= 0:
            return taken
    return {}
