"""The round amounts that a suggestion may name."""

from bisect import bisect_left

from coordinator.explain.phrases import as_size
from scheduler.amounts import BYTE_RESOURCES, GPU, WHOLE

_MI, _GI, _TI, _PI = 2**20, 2**30, 2**40, 2**50
_SIZES = sorted(
    {number * _MI for number in range(16, 1024)}
    | {eighths * unit // 8 for unit in (_GI, _TI, _PI) for eighths in range(8, 32)}
    | {number * unit for unit in (_GI, _TI) for number in range(1, 4096)}
)
_SIZES_IN_THOUSANDTHS = [size * WHOLE for size in _SIZES]
_THREE_DIGITS = sorted({digits * 10**power for digits in range(1, 1000) for power in range(17)})
_WHOLES = [amount for amount in _THREE_DIGITS if amount % WHOLE == 0]


def below(resource: str, amount: int, cells: int = 0) -> list[int]:
    """0, then ever larger amounts that a request may ask for, all smaller than `amount`."""
    if resource == GPU and amount > WHOLE:
        return list(range(0, amount, WHOLE * max(cells, 1)))
    if resource in BYTE_RESOURCES:
        ladder = _SIZES
    elif as_size(resource, amount):
        ladder = _SIZES_IN_THOUSANDTHS
    elif resource in ("cpu", GPU) or amount % WHOLE:
        ladder = _THREE_DIGITS
    else:
        ladder = _WHOLES  # Half an address is no help.
    return [0, *ladder[: bisect_left(ladder, amount)]]
