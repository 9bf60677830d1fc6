"""A run from end to end: set up, drive while faults strike, then show progress, list, release all, and list again."""

import asyncio
from random import Random

from chaos.history import Recorder
from chaos.workload import catalog
from chaos.workload.catalog import Document, Size
from chaos.workload.clients import (
    LIST_HOSTS,
    LIST_POOLS,
    LIST_REQUESTS,
    REQUESTS,
    Calls,
    Client,
    Cluster,
    Editor,
    GpuEditor,
    Holder,
    Operator,
    SeatClient,
    Stalled,
    TenantClient,
)
from chaos.workload.lifecycle import LifecycleWorkload

_LAST_ID = "last"
_HISTORY_PAUSE_SECONDS = 0.5


class Workload:
    """The whole workload of one run.

    Call `set_up`, then `drive` beside the faults, heal them all, and call `finish`. Always call `aclose`.
    """

    def __init__(self, cluster: Cluster, recorder: Recorder, random: Random, size: Size) -> None:
        self._calls = calls = Calls(cluster, recorder, size)
        self._recorder = recorder
        self._size = size

        def chance() -> Random:
            return Random(random.getrandbits(64))

        self._operator = Operator("operator", calls, chance())
        self._insist = self._operator.insist
        self._holders: list[Holder] = [
            *(TenantClient(f"c{number}", calls, chance()) for number in range(size.clients)),
            *(SeatClient(seat, calls, chance()) for seat in catalog.seats(size)),
        ]
        self._clients: list[Client] = [*self._holders, Editor("editor", calls, chance())]
        if "gpus" in size.features:
            self._clients.append(GpuEditor("gpu-editor", calls, chance()))
        self._lifecycle = (
            LifecycleWorkload(calls.at_pace(size.lifecycle_pace), self._operator, chance) if size.lifecycle else None
        )
        if self._lifecycle:
            self._holders += self._lifecycle.submitters
            self._clients += self._lifecycle.clients

    async def set_up(self) -> bool:
        """Returns whether the cluster took the hosts and pools."""
        self._recorder.begin("set-up")
        try:
            operations = [await self._insist("POST", "/v1/hosts", {"hosts": catalog.hosts(self._size)})]
            for name, pool in catalog.pools(self._size).items():
                operations.append(await self._insist("PUT", f"/v1/pools/{name}", pool))
            operations += await self._lifecycle.set_up() if self._lifecycle else ()
        except Stalled:
            return False
        return all(operation.status in (200, 201, 204) for operation in operations)

    async def drive(self) -> None:
        """Returns after `stop`, or after the size's number of operations, once the calls in flight have ended."""
        self._recorder.begin("faults")
        self._calls.budget = self._size.operations
        async with asyncio.TaskGroup() as clients:
            for client in self._clients:
                clients.create_task(client.run())

    def stop(self) -> None:
        self._calls.stopping.set()

    @property
    def stopping(self) -> bool:
        return self._calls.stopping.is_set()

    async def finish(self) -> None:
        """Every replica that the cluster lists must be running by now. Gives up where the cluster stalls."""
        try:
            self._recorder.begin("healed")
            unsettled = [{"tenant": each.tenant, "id": id} for each in self._holders for id in each.unsettled]
            seats = [{"tenant": "default", "id": seat} for seat in catalog.seats(self._size)]
            await self._operator.release_all([*unsettled, *seats])
            self._recorder.begin("progress")
            for replica in self._calls.cluster.replicas():
                await self._fill_all_seats(replica)
            if self._lifecycle:
                self._recorder.begin("settling")
                await self._lifecycle.settle()
            self._recorder.begin("listing")
            listed = await self._list()
            self._recorder.begin("release")
            held = [{"tenant": each.tenant, "id": id} for each in self._holders for id in each.held]
            await self._operator.release_all([*listed, *held])
            if self._lifecycle:
                await self._await_the_records(self._lifecycle)
            self._recorder.begin("empty")
            await self._list()
            self._recorder.begin("done")
        except Stalled:
            self._recorder.begin("stalled")

    async def aclose(self) -> None:
        if self._lifecycle:
            await self._lifecycle.close()

    async def _fill_all_seats(self, replica: str) -> None:
        gang = {"count": self._size.seats, "resources": {"seat": 1}}
        id = f"progress-{replica}"
        await self._insist("POST", REQUESTS, self._operator.named(id, gang), replica)
        await self._insist("DELETE", f"{REQUESTS}/{id}", replica=replica)

    async def _await_the_records(self, lifecycle: LifecycleWorkload) -> None:
        """The stream and the history are kept in order, so each is whole once it has the run's last request."""
        await self._insist("POST", REQUESTS, self._operator.named(_LAST_ID, {"resources": {"seat": 1}}))
        await self._insist("DELETE", f"{REQUESTS}/{_LAST_ID}")
        await lifecycle.hear_release_of(_LAST_ID)
        if "history" in self._size.lifecycle:
            await self._list_history()

    async def _list_history(self) -> None:
        """If the last request never shows, the checker says so."""
        for _ in range(int(self._size.recovery_seconds / _HISTORY_PAUSE_SECONDS)):
            await asyncio.sleep(_HISTORY_PAUSE_SECONDS)
            last = await self._insist("GET", f"/v1/history?id={_LAST_ID}")
            if last.status != 200 or last.reply["items"]:
                break
        page = await self._insist("GET", "/v1/history?limit=1000")
        while page.status == 200 and page.reply["next"]:
            page = await self._insist("GET", f"/v1/history?limit=1000&cursor={page.reply['next']}")

    async def _list(self) -> list[Document]:
        requests = await self._insist("GET", LIST_REQUESTS)
        await self._insist("GET", LIST_HOSTS)
        if catalog.pools(self._size) or self._lifecycle:
            await self._insist("GET", LIST_POOLS)
        if self._lifecycle:
            await self._lifecycle.audit()
        return requests.reply["items"] if requests.status == 200 else []
