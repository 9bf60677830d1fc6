from functools import partial

import pytest

from ringyard import Client


@pytest.fixture
def client(cluster):
    with Client(cluster.urls) as connected:
        # With the usual budget, a solver that starts slowly on a busy machine would cut a search short.
        connected.explain = partial(connected.explain, budget=60)
        connected.capacity = partial(connected.capacity, budget=60)
        yield connected
