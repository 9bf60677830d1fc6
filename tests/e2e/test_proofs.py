"""A refusal that a search has proven stays a proof on its way past the queue."""

import pytest

from scheduler.model.errors import NoRoom
from tests.support.rig import running_rig


async def test_a_set_that_no_eviction_helps_is_refused_as_it_would_be_without_priority(tmp_path):
    async with running_rig(tmp_path, 1, solve_seconds=60) as rig:
        await rig.add(*({"name": f"h{n}", "resources": {"cpu": cpu}} for n, cpu in enumerate([1, 20, 20, 20, 20])))
        await rig.submit("low", where={"host": "h0"}, preemptible=True)
        sizes = [11, 10, 8, 11, 11, 4, 10, 9, 6]
        members = [{"name": f"m{n}", "resources": {"cpu": cpu}} for n, cpu in enumerate(sizes)]
        with pytest.raises(NoRoom):
            await rig.send({"id": "set", "members": members, "priority": 1})
