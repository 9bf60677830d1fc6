"""The controller that keeps tenants' past use current on the leader, and saves it for the next leader."""

import asyncio
import contextlib
from functools import partial

from coordinator.context import Context
from coordinator.leader.state import LeaderState
from ring import codec
from ring.errors import Fault
from ring.store import ANY_VERSION, Delete, Op, put_or_create
from scheduler.model.errors import Unreadable
from scheduler.model.past_use import PastUse, PastUses
from scheduler.model.records import PAST_USE, Entry, Rules, live, past_use_path
from scheduler.model.tenants import by_resource
from scheduler.shard import decisions

_SAVE_SECONDS = 1.0
_FORGET_SECONDS = 60.0
_PER_CALL = 200
_MOST_TENANTS = 3_000  # ZooKeeper lists so many of the longest names in one reply.


class PastUseKeeper:
    def __init__(self, context: Context, leader: LeaderState, past: PastUses) -> None:
        self._context = context
        self._leader = leader
        self._past = past
        self._unsaved: dict[str, None] = {}
        leader.loaders.append(self._load)
        leader.on_caught_up.append(self._note)

    async def run(self) -> None:
        context, forget_at = self._context, 0.0
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            if not self._is_keeping():
                continue
            if context.world.now() >= forget_at or len(self._past.by_tenant) > _MOST_TENANTS:
                forget_at = context.world.now() + _FORGET_SECONDS
                self._unsaved |= dict.fromkeys(self._past.forget(context.world.wall_time(), _MOST_TENANTS))
            tenants = list(self._unsaved)
            with contextlib.suppress(Fault):
                for first in range(0, len(tenants), _PER_CALL):
                    await self._save(tenants[first : first + _PER_CALL])

    def _is_keeping(self) -> bool:
        """Until a request needs the leader, it follows the cluster only while somebody asks it questions."""
        return self._context.coordinates and self._leader.open and self._context.shard.slice.rules.needs_leader

    async def _load(self) -> None:
        store, loaded = self._context.store, {}
        (tenants,) = await store.children([PAST_USE])
        for first in range(0, len(tenants), _PER_CALL):
            part = tenants[first : first + _PER_CALL]
            for tenant, node in zip(part, await store.read([*map(past_use_path, part)]), strict=True):
                try:
                    if past := live(node, PastUse):
                        loaded[tenant] = past
                except Unreadable:  # Its past starts anew, and is saved over this.
                    self._unsaved[tenant] = None
        self._past.by_tenant = loaded
        self._leader.requests.recounted |= dict.fromkeys([*loaded, *self._leader.requests.used])

    def _note(self, _epoch: int, _rules: Rules) -> None:
        requests, now = self._leader.requests, self._context.world.wall_time()
        for tenant in requests.recounted:
            if self._past.note(tenant, by_resource(requests.used.get(tenant, {})), now):
                self._unsaved[tenant] = None
        requests.recounted.clear()

    async def _save(self, tenants: list[str]) -> None:
        context, epoch = self._context, self._context.membership.ring.epoch
        nodes = await context.store.read([*map(past_use_path, tenants)])
        if not self._is_keeping():
            return
        saving, ops = {tenant: self._past.by_tenant.get(tenant) for tenant in tenants}, list[Op]()
        for (tenant, past), node in zip(saving.items(), nodes, strict=True):
            if past and (node or len(self._past.by_tenant) <= _MOST_TENANTS):
                ops.append(put_or_create(past_use_path(tenant), codec.encode(past), ANY_VERSION if node else None))
            elif node:
                ops.append(Delete(past_use_path(tenant), ANY_VERSION))
        if ops:
            await context.shard.submit(partial(decisions.write, ops=ops, entry=Entry(past_use=tenants)), epoch)
        for tenant, past in saving.items():
            if self._past.by_tenant.get(tenant) is past:
                self._unsaved.pop(tenant, None)
