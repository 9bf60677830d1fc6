"""Real replicas in this process, on the embedded store, with a store and a network that a test can disturb."""

import asyncio
from contextlib import asynccontextmanager

import msgspec

from coordinator.replica import Replica, Tuning
from ring.sqlite import open_database
from ring.world import World
from ringyard.server.host_parser import parse_host
from ringyard.server.request_parser import parse_request
from scheduler.model.requests import request_key


async def until(test):
    async with asyncio.timeout(30):
        while not test():
            await asyncio.sleep(0.002)


class DisturbedStore:
    """`on_commit(commit, ops)`, while set, runs in place of each commit."""

    def __init__(self, store):
        self.inner = store
        self.on_commit = None

    def __getattr__(self, name):
        return getattr(self.inner, name)

    async def commit(self, ops):
        return await (self.on_commit(self.inner.commit, ops) if self.on_commit else self.inner.commit(ops))

    def disturb_once(self, path_part, action):
        """Run `action(commit, ops)` in place of the next commit that touches such a path."""

        async def on_commit(commit, ops):
            if not any(path_part in op.path for op in ops):
                return await commit(ops)
            self.on_commit = None
            return await action(commit, ops)

        self.on_commit = on_commit


class Pipe:
    def __init__(self, rig, route, inbox, outbox):
        self.rig, self.route, self.inbox, self.outbox = rig, route, inbox, outbox

    async def send(self, frame):
        if not self.rig.intercept(self, frame):
            self.outbox.put_nowait(frame)

    async def receive(self):
        return await self.inbox.get()

    async def close(self):
        self.inbox.put_nowait(None)
        self.outbox.put_nowait(None)


class Rig:
    def __init__(self, database):
        self.database = database
        self.replicas, self.stores, self.running = {}, {}, {}
        self.intercept = lambda pipe, frame: False

    def __getitem__(self, name):
        return self.replicas[name]

    def start(self, name, solver=None, **tuning):
        async def dial(member):
            if member.name not in self.replicas:
                raise ConnectionError
            there, back = asyncio.Queue(), asyncio.Queue()
            context = self[member.name].context
            context.tasks.start(context.link.accept(Pipe(self, (member.name, name), there, back)))
            return Pipe(self, (name, member.name), back, there)

        self.stores[name] = DisturbedStore(self.database.client())
        self.replicas[name] = Replica(name, name, self.stores[name], dial, World(), Tuning(**tuning), solver)
        self.running[name] = asyncio.create_task(self[name].run())

    async def stop(self, name):
        del self.replicas[name]
        task = self.running.pop(name)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    async def settle(self):
        def settled(replica):
            context, names = replica.context, self.replicas.keys()
            return (
                replica.ready
                and context.membership.ring.members.keys() == names
                and all(map(context.link.reaches, names))
            )

        await until(lambda: all(map(settled, self.replicas.values())))

    @property
    def any(self):
        return next(iter(self.replicas.values()))

    async def add(self, *hosts):
        await self.any.host_edits.describe_many([parse_host(host) for host in hosts])

    async def add_on(self, owner, cpu):
        ring = self.any.context.membership.ring
        name = next(name for number in range(1000) if ring.owner(name := f"{owner}-{number}") == owner)
        await self.add({"name": name, "resources": {"cpu": cpu}})
        return name

    async def send(self, body, via="r1", is_open=lambda: True, **options):
        spec = parse_request(msgspec.json.encode(body), lambda: "made-up")
        return await self[via].router.submit(spec, is_open, **options)

    async def submit(self, id, cpu=1, via="r1", is_open=lambda: True, **fields):
        return await self.send({"id": id, "resources": {"cpu": cpu}, **fields}, via, is_open)

    async def release(self, id, via="r1", uid=None):
        await self[via].releases.release(request_key("default", id), uid, lambda: True)

    async def ids(self):
        return sorted(record.spec.id for record in (await self.any.reads.requests(None, 1000)).items)

    async def cores_used(self):
        return sum(host.usage.amounts.get("cpu", 0) for host in (await self.any.reads.hosts(None, 1000)).items) / 1000


@asynccontextmanager
async def running_rig(folder, replicas=3, **tuning):
    with open_database(folder) as database:
        rig = Rig(database)
        try:
            for number in range(1, replicas + 1):
                rig.start(f"r{number}", **tuning)
            await rig.settle()
            yield rig
        finally:
            for name in list(rig.replicas):
                await rig.stop(name)
