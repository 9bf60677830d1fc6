"""What a host's free devices are worth to the instances still to come, if they resemble those seen so far.

The worth has two parts. The next instance can use the free shares that are large enough for it, on a host where it
fits at all; this is the measure of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023). And the instances after
it can use only as many devices as the host's other resources will feed, at the mix's average appetite.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from scheduler.amounts import GPU, WHOLE
from scheduler.packing.mix import Shape
from scheduler.packing.states import Lens
from scheduler.requests import DeviceNeed

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]

_MOST_SHAPES = 64
_LONG_RUN = 0.25  # The weight of the second part, beside 1 for the first.
_NOTABLE_DRIFT = 0.05


class Outlook:
    def __init__(self, lens: Lens, counts: Mapping[Shape, float], empty: Integers) -> None:
        """`counts` has only shapes with devices. `empty` has the states of some hosts, were they empty."""
        self.lens = lens
        shapes = sorted(counts, key=lambda shape: -counts[shape] * dict(shape[0])[GPU])[:_MOST_SHAPES]
        demands = np.array([demand_of(lens, shape) for shape in shapes])
        seen = np.array([counts[shape] for shape in shapes])
        gpu = lens.resources.index(GPU)
        self._demands = np.ascontiguousarray(demands.T)[:, None, :]
        self._bits = np.array([lens.bits(where) for _, where in shapes])
        self._wanted = demands[:, gpu].astype(np.float32)
        levels = np.arange(WHOLE + 1, dtype=np.float32)[:, None]
        self._usable: Floats = levels * (levels >= np.minimum(self._wanted, WHOLE))
        """By a device's free share and by shape."""

        # A shape that few hosts can ever take has the more to lose on each of them.
        amounts = empty[:, lens.amount_columns]
        supply = amounts[:, gpu] @ self._fitting(empty[:, 0], amounts)
        weights = seen * (supply > 0) / np.maximum(supply, 1)
        self._weights: Floats = (weights / (weights.sum() or 1)).astype(np.float32)
        self._by_shape = dict(zip(shapes, self._weights.tolist(), strict=True))

        # A resource that most instances do without sets no bound on a host that lacks it.
        appetite = seen @ demands
        self._feeds = _LONG_RUN * appetite[gpu] / np.maximum(appetite, 1)
        self._optional = np.where(seen @ (demands > 0) > seen.sum() / 2, 0, np.inf)

    def resembles(self, other: "Outlook") -> bool:
        mine, theirs = self._by_shape, other._by_shape
        if self.lens != other.lens or mine.keys() != theirs.keys():
            return False
        return sum(abs(weight - theirs[shape]) for shape, weight in mine.items()) < _NOTABLE_DRIFT

    def loss(self, states: Integers, demand: Integers, need: DeviceNeed | None) -> tuple[Floats, Integers | None]:
        """The worth that an instance takes from states that it fits; for a share, also the best device's free share."""
        count, columns = len(states), self.lens.amount_columns
        both = np.concatenate((states, states))
        amounts, shares = both[:, columns], states[:, columns.stop :]
        amounts[count:] -= demand
        weights = self._fitting(both[:, 0], amounts) * self._weights
        long_run = (amounts * self._feeds + self._optional).min(axis=1)
        by_device = self._usable.take(shares.T, axis=0, mode="clip")
        usable = by_device.sum(axis=0)
        lost = self._worth(usable, weights[:count]) + long_run[:count] - long_run[count:]
        if need is None or need.share == WHOLE:
            return lost - self._worth(usable - WHOLE * need.count if need else usable, weights[count:]), None
        left = shares.T - need.share
        options = self._worth(self._usable.take(left, axis=0, mode="clip") - by_device + usable, weights[count:])
        options[left < 0] = -np.inf
        # Shares rise, so the tightest device wins among equals.
        return lost - options.max(axis=0), shares[np.arange(count), options.argmax(axis=0)]

    def _fitting(self, bits: Integers, amounts: Integers) -> NDArray[np.bool_]:
        """By state and shape, leaving aside how the free shares lie on the devices."""
        fits: NDArray[np.bool_] = np.logical_and.reduce(amounts.T[:, :, None] >= self._demands)
        if self.lens.terms:
            fits &= (bits[:, None] & self._bits) == self._bits
        return fits

    def _worth(self, usable: Floats, weights: Floats) -> Floats:
        worth: Floats = np.vecdot(usable * (usable >= self._wanted), weights)
        return worth


def demand_of(lens: Lens, shape: Shape) -> Integers:
    amounts = dict(shape[0])
    return np.array([amounts.get(resource, 0) for resource in lens.resources], np.int64)
