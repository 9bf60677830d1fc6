from itertools import islice
from random import Random

from ring.backoff import Backoff


def test_pauses_double_up_to_the_longest_and_stay_there():
    backoff = Backoff(0.5, 3)
    assert list(islice(backoff.pauses(), 5)) == [0.5, 1, 2, 3, 3]
    assert backoff.after(10**6) == 3


def test_jitter_takes_off_half_at_most_and_follows_the_seed():
    pauses = [Backoff(1, 8).after(3, Random(seed)) for seed in (*range(50), 0)]
    assert all(2 <= pause <= 4 for pause in pauses) and len(set(pauses)) == 50
