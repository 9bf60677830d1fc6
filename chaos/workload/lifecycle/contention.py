"""The clients that contend for one host: to show the queue's order, and to show tenants' guarantees.

Each of the two has a host and a resource of its own, so that little else can explain who got the room.
"""

from random import Random

from chaos.checker.evidence import ORDERED
from chaos.workload.catalog import Document
from chaos.workload.clients import LIST_REQUESTS, Calls, Holder
from chaos.workload.lifecycle.clients import Submitter

ORDER_HOST: Document = {"name": "order-host", "resources": {ORDERED: 4}}
GUARANTEE_HOST: Document = {"name": "guarantee-host", "resources": {"guaranteed": 7}}
GUARANTEES: dict[str, Document] = {
    "owner": {"guarantee": {"guaranteed": 4}},
    "patient-owner": {"guarantee": {"guaranteed": 1}, "min_runtime": 2},
}
BORROWER = "borrower"
"""It is guaranteed nothing."""

_WAITERS = 4
_ORDER_TENANT = "orderly"


def _request(host: Document, tenant: str, size: int, priority: int) -> Document:
    resources = dict.fromkeys(host["resources"], size)
    return {"tenant": tenant, "resources": resources, "where": {"host": host["name"]}, "priority": priority}


class QueueFiller(Holder):
    """Queues more than the host can take, and then releases each request once it has seen who else still waits."""

    usual_wait = Submitter.usual_wait

    def __init__(self, name: str, calls: Calls, random: Random) -> None:
        super().__init__(name, calls, random, _ORDER_TENANT)

    async def step(self) -> None:
        for number in range(_WAITERS):
            request = _request(ORDER_HOST, self.tenant, self.random.choice((2, 3, 3, 4)), self.random.randint(0, 2))
            if not self.stopping:
                await self.place(self.named(f"{self.name}-{number}", request | {"wait": "forever"}))
        path = f"{LIST_REQUESTS}&tenant={self.tenant}"
        while self.held and not self.stopping:
            await self.dawdle()
            if (listed := await self.call("GET", path)).status == 200:
                waiting = {view["id"] for view in listed.reply["items"] if view["state"] == "pending"}
                await self.call("GET", path)  # One list is no snapshot.
                for id in [each for each in self.held if each not in waiting]:
                    await self.release(id)


class Newcomer(Holder):
    """Keeps asking for a little room without waiting, which it must not get at the cost of the first waiter."""

    usual_wait = Submitter.usual_wait

    def __init__(self, name: str, calls: Calls, random: Random) -> None:
        super().__init__(name, calls, random, _ORDER_TENANT)

    async def step(self) -> None:
        request = _request(ORDER_HOST, self.tenant, self.random.randint(1, 2), self.random.choice((0, 0, 1, 2)))
        if await self.place(self.named(self.name, request)):
            await self.release(self.name)


class GuaranteeSubmitter(Submitter):
    """Submits for one tenant, within its guarantee and beyond it.

    The borrower mostly has the higher priority, so that only a guarantee can protect the others or get them room.
    """

    ids = 2

    def _draw(self) -> Document:
        sizes, priorities = ((1, 2, 2, 3), (0, 0, 1)) if self.tenant in GUARANTEES else ((2, 3, 4, 5), (0, 2, 2))
        request = _request(GUARANTEE_HOST, self.tenant, self.random.choice(sizes), self.random.choice(priorities))
        terms = {"preemptible": True} if self.random.random() < 0.75 else {}
        return request | terms | ({"wait": "forever"} if self.random.random() < 0.6 else {})

    async def _change(self, body: Document, view: Document) -> None:
        """Its requests keep their size and their host. If one has evicted others, it looks at them at once."""
        if view.get("evicts"):
            await self.call("GET", LIST_REQUESTS)

    async def _edit(self, view: Document) -> None:
        """Its requests keep their priority, and have no time limit."""
