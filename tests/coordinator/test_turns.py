"""How long a shard's turn is."""

from itertools import groupby

SHARDS = ["a", "b", "c"]


def turn_lengths(turns, requests, open_calls):
    turns.open_calls = open_calls
    return [len(list(run)) for _, run in groupby(turns.rotated(SHARDS)[0] for _ in range(requests))]


async def test_turns_grow_only_under_lasting_load_and_end_with_it(rig):
    turns = rig["r1"].router._turns
    assert turn_lengths(turns, 9, open_calls=1) == [1] * 9
    assert turn_lengths(turns, 96, open_calls=30) == [8] * 12
    assert max(turn_lengths(turns, 2_000, open_calls=30)) == 48
    turns._notice_lull()
    assert max(turn_lengths(turns, 200, open_calls=1)) == 48
    turns._notice_lull()
    assert turn_lengths(turns, 9, open_calls=1) == [1] * 9
