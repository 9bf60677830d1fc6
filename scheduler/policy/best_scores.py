"""The best-score summary: every shard's best room for one kind of instance, by which requests are routed."""

from collections.abc import Mapping, Sequence

from scheduler.placement.ranking import Rank, ScoreLevel

LEVELS = 32
"""A shard that offers this many may have more."""


class BestScores:
    def __init__(self, offers: Mapping[str, Sequence[ScoreLevel]]) -> None:
        self.dealt = 0
        self.spent = False
        """Whether a shard has been dealt all that it offered, and may have more."""
        self._levels = {shard: list(reversed(offer)) for shard, offer in offers.items()}
        self._cut = {shard for shard, offer in offers.items() if len(offer) >= LEVELS}

    def deal(self, count: int, order: Sequence[str]) -> str | None:
        """The first shard in `order` that alone has room as good as the whole cluster's best. It is counted as used."""
        if count == 1:
            chosen = highest = None
            for shard in order:
                if (levels := self._levels.get(shard)) and (highest is None or levels[-1].rank > highest):
                    chosen, highest = shard, levels[-1].rank
        else:
            shards = [shard for shard in order if self._levels.get(shard)]
            best = _best([level for shard in shards for level in self._levels[shard]], count)
            chosen = next((shard for shard in shards if best and _best(self._levels[shard], count) == best), None)
        if chosen is not None:
            self.dealt += 1
            levels = self._levels[chosen]
            while levels and levels[-1].slots <= count:
                count -= levels.pop().slots
            if levels:
                levels[-1].slots -= count
            else:
                self.spent |= chosen in self._cut
        return chosen

    def best_beside(self, shard: str) -> Rank:
        """The best rank that the others have left, if any."""
        return max((levels[-1].rank for other, levels in self._levels.items() if levels and other != shard), default=())


def _best(levels: Sequence[ScoreLevel], count: int) -> dict[Rank, int]:
    """How many instances each rank takes; nothing if there is too little room."""
    taken: dict[Rank, int] = {}
    for level in sorted(levels, key=lambda level: level.rank, reverse=True):
        taken[level.rank] = taken.get(level.rank, 0) + min(level.slots, count)
        if (count := count - level.slots) <= 0:
            return taken
    return {}
