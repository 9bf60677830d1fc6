"""How long a shard's turn is."""

from itertools import groupby

SHARDS = ["a", "b", "c"]


def turn_lengths(shard_picker, requests, open_calls):
    shard_picker.open_calls = open_calls
    return [len(list(run)) for _, run in groupby(shard_picker.rotated(SHARDS)[0] for _ in range(requests))]


async def test_turns_grow_only_under_lasting_load_and_end_with_it(rig):
    shard_picker = rig["r1"].router._shard_picker
    assert turn_lengths(shard_picker, 9, open_calls=1) == [1] * 9
    assert turn_lengths(shard_picker, 96, open_calls=30) == [8] * 12
    assert max(turn_lengths(shard_picker, 2_000, open_calls=30)) == 48
    shard_picker._notice_lull()
    assert max(turn_lengths(shard_picker, 200, open_calls=1)) == 48
    shard_picker._notice_lull()
    assert turn_lengths(shard_picker, 9, open_calls=1) == [1] * 9
