"""The fuzzer's checks, on seeded mutations and on each input that once failed."""

from random import Random

import pytest

from fuzz.targets import TARGETS
from ring.link import BadFrame, MessageKind, pack_frame, unpack_failure, unpack_frame

MUTATIONS = 300


def mutated(random, data):
    for _ in range(random.randint(1, 3)):
        start = random.randrange(len(data) + 1)
        borrowed = data[(other := random.randrange(len(data) + 1)) : other + random.randint(1, 8)]
        insert = random.choice((b"", random.randbytes(1), b"%c" % random.randint(32, 126), borrowed))
        data = data[:start] + insert + data[start + random.choice((0, 1, len(insert))) :]
    return data


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_gives_a_sound_value_or_a_clear_refusal(name):
    check, seeds, random = TARGETS[name].check, TARGETS[name].seeds(), Random(name)
    for data in (*seeds, *(mutated(random, random.choice(seeds)) for _ in range(MUTATIONS))):
        check(data)


@pytest.mark.parametrize("body", [None, ["no facts"], [1, {}], ["why", {"detail": 1}], ["why", {b"bytes": 1}]])
def test_a_malformed_failure_is_a_bad_frame(body):
    with pytest.raises(BadFrame):
        unpack_failure(*unpack_frame(pack_frame([(MessageKind.FAILURE, 1, "NoRoom", body)])))
