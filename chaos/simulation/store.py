"""The simulated ZooKeeper, and its tree of nodes.

Calls on one connection are carried out in order. Reads come from a follower, which may lag until a sync or a commit.
A lost connection fails the calls in flight and drops the watches. A session that is not heard from expires, and the
client then goes on with a new one, unasked.
"""

import asyncio
import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any

from chaos.simulation.loop import VirtualProcess
from chaos.simulation.network import Countdown, Delay, FaultPoint, Wire
from ring.errors import Unavailable, Unreachable
from ring.store import ANY_VERSION, Committed, Conflict, Create, Delete, Node, Op, Outcome, Put, Unknown, check_size

Before = dict[str, Node | None]
"""The nodes that something changed, as they were before it."""


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


class Tree:
    """The nodes, as they are now and as they were after any earlier transaction."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.log: list[Before] = []
        """One entry for each transaction that wrote. A view of n shows the tree after the first n."""
        self._names: dict[str, tuple[str, ...]] = {}
        self._next_number: dict[str, int] = {}

    def copy(self) -> "Tree":
        """The same nodes, without a past."""
        twin = Tree()
        twin.nodes, twin._names, twin._next_number = dict(self.nodes), dict(self._names), dict(self._next_number)
        return twin

    def read(self, paths: Sequence[str], view: int) -> list[Node | None]:
        if past := self._past(view):
            return [past[path] if path in past else self.nodes.get(path) for path in paths]
        return list(map(self.nodes.get, paths))

    def children(self, paths: Sequence[str], view: int) -> list[list[str]]:
        names = self._names
        if past := self._past(view):
            names = dict(names)
            for path, node in past.items():
                _list(names, path, node is not None)
        return [sorted(names[path]) if path in names else [] for path in paths]

    def commit(self, ops: Sequence[Op], session: int) -> Committed | Conflict:
        before: Before = {}
        numbers: dict[str, int] = {}
        sequence = None
        for index, op in enumerate(ops):
            path = op.path
            if isinstance(op, Create) and op.sequential:
                parent = parent_of(path)
                sequence = numbers.get(parent, self._next_number.get(parent, 0))
                numbers[parent], path = sequence + 1, f"{path}{sequence:010}"
            node = self.nodes.get(path)
            if not self._allows(op, node):
                for changed, old in before.items():
                    self._set(changed, old)
                return Conflict(index)
            if isinstance(op, Create):
                self._set(path, Node(op.data, 0, session if op.ephemeral else 0))
            elif isinstance(op, Put) and node:
                self.nodes[path] = Node(op.data, node.version + 1, node.session)
            elif isinstance(op, Delete):
                self._set(path, None)
            else:
                continue
            before.setdefault(path, node)
        self._next_number |= numbers
        if before:
            self.log.append(before)
        return Committed(sequence)

    def end_session(self, session: int) -> None:
        self.commit([Delete(path, ANY_VERSION) for path, node in self.nodes.items() if node.session == session], 0)

    def _allows(self, op: Op, node: Node | None) -> bool:
        if isinstance(op, Create):
            parent = parent_of(op.path)
            return node is None and (not parent or parent in self.nodes)
        if node is None or op.version not in (node.version, ANY_VERSION):
            return False
        return not (isinstance(op, Delete) and self._names.get(op.path))

    def _set(self, path: str, node: Node | None) -> None:
        if node is None:
            self.nodes.pop(path, None)
        else:
            self.nodes[path] = node
        _list(self._names, path, node is not None)

    def _past(self, view: int) -> Before:
        past: Before = {}
        for before in reversed(self.log[view:]):
            past |= before
        return past


def _list(names: dict[str, tuple[str, ...]], path: str, present: bool) -> None:
    """Enter a path under its parent, or strike it out. The listings are never changed in place: copies share them."""
    parent, _, name = path.rpartition("/")
    listed = names.get(parent, ())
    if present != (name in listed):
        names[parent] = (*listed, name) if present else tuple(other for other in listed if other != name)


_RECONNECT_SECONDS = 0.01, 0.5
_PATIENCE = 2 / 3  # The part of its session timeout for which a client waits on a silent server.


class Ensemble:
    """The simulated ZooKeeper servers."""

    def __init__(self, random: Random, delay: Delay, tree: Tree | None = None) -> None:
        self.random = random
        self.delay = delay
        self.tree = tree or Tree()
        self.process = VirtualProcess("store")
        self.serving = True
        self.full = False
        self.refused_writes = 0
        self.stalled_until = 0.0
        self.clients: list[SimulatedStore] = []
        self.session_numbers = itertools.count(1)
        self.sent = FaultPoint[VirtualProcess, Sequence[Op]]()
        self.landed = FaultPoint[VirtualProcess, Sequence[Op]]()
        """A transaction has committed, and its reply is on the way."""
        self._written_at: list[float] = []

    def client(self, process: VirtualProcess, session_timeout: float) -> "SimulatedStore":
        self.clients.append(client := SimulatedStore(self, process, session_timeout))
        return client

    def stall(self, seconds: float) -> None:
        """Connections stay open, but no call is carried out."""
        self.stalled_until = max(self.stalled_until, asyncio.get_running_loop().time() + seconds)

    def set_serving(self, serving: bool) -> None:
        """Without a quorum all connections drop, and no session expires: its time starts anew afterwards."""
        self.serving = serving
        for client in self.clients:
            if not serving:
                client.drop_connection()
            client.review()

    def set_full(self, full: bool) -> None:
        """On a full disk, a write fails and drops its connection. No session begins or expires, as both are writes."""
        self.full = full
        for client in self.clients:
            client.review()

    def view_at(self, moment: float) -> int:
        return bisect.bisect_right(self._written_at, moment)

    def publish(self) -> None:
        """Note when the latest transaction was written, and tell those who watch."""
        if len(self._written_at) < len(self.tree.log):
            self._written_at.append(asyncio.get_running_loop().time())
            for client in self.clients:
                client.fire_watches(len(self.tree.log) - 1)


@dataclass(eq=False)
class _Connection:
    session: int
    up: Wire
    down: Wire
    calls: dict[asyncio.Future[Any], None] = field(default_factory=dict)
    watches: set[str] = field(default_factory=set)
    served: bool = True
    """Whether the server still has its end."""


class SimulatedStore:
    """A `Store` that behaves as ZooKeeper does through kazoo, at its worst. It runs on any event loop."""

    failure = None

    def __init__(self, ensemble: Ensemble, process: VirtualProcess, session_timeout: float) -> None:
        self.lag = 0.0
        """How many seconds this client's follower is behind."""
        self._ensemble = ensemble
        self._tree = ensemble.tree
        self._process = process
        self._on_change: Callable[[], None] | None = None
        self._connection: _Connection | None = None
        self._session: int | None = None
        self._view = 0
        self._mute = self._deaf = False
        self._expiry = Countdown(ensemble.process, session_timeout, self._expire)
        self._giving_up = Countdown(process, _PATIENCE * session_timeout, self.drop_connection)
        process.on_change.append(self.review)

    @property
    def session(self) -> int | None:
        return self._connection.session if self._connection else None

    def open(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._process.after(self._ensemble.delay(), self._connect)

    async def close(self) -> None:
        self._on_change = None
        if self._connection and self._process.alive and not (self._mute or self._ensemble.full):
            self._end_session()
        self.drop_connection(linger=0.0)  # What a killed process had sent still arrives.

    async def read(self, paths: Sequence[str]) -> list[Node | None]:
        nodes: list[Node | None] = await self._call(lambda _: self._tree.read(paths, self._follow()))
        return nodes

    async def children(self, paths: Sequence[str]) -> list[list[str]]:
        names: list[list[str]] = await self._call(lambda _: self._tree.children(paths, self._follow()))
        return names

    async def watch(self, path: str) -> None:
        await self._call(partial(self._watch, path))

    async def sync(self) -> None:
        await self._call(lambda _: self._catch_up(len(self._tree.log)))

    async def commit(self, ops: Sequence[Op]) -> Outcome:
        check_size(ops)
        reply = self._call(partial(self._commit, ops))
        self._ensemble.sent.happen(self._process, ops)
        try:
            outcome: Outcome = await reply
        except Unavailable:
            return Unknown()
        return outcome

    def cut(self, *, mute: bool, deaf: bool) -> None:
        """Hold back what this client sends, what it is sent, both or neither."""
        self._mute, self._deaf = mute, deaf
        if self._connection:
            self._connection.up.block(mute)
            self._connection.down.block(deaf)
        self.review()

    def drop_connection(self, linger: float | None = None) -> None:
        """Calls on their way are lost, or else arrive `linger` seconds late."""
        connection, self._connection = self._connection, None
        if connection is None:
            return
        connection.watches.clear()
        connection.down.block(True)
        if linger is None:
            connection.served = False
        else:
            connection.up.hold_for(linger)
        for call in connection.calls:
            if not call.done():
                call.set_exception(Unavailable("the connection to the store was lost"))
        self._process.after(0, self._notify)
        self._reconnect_soon()
        self.review()

    def review(self) -> None:
        """Start or stop the two clocks that run on silence: the server's and the client's."""
        process, connection = self._process, self._connection
        heard = connection is not None and process.alive and not (process.paused or self._mute)
        self._expiry.run_if(self._session is not None and self._ensemble.serving and not (heard or self._ensemble.full))
        self._giving_up.run_if(connection is not None and (self._mute or self._deaf))

    def fire_watches(self, index: int) -> None:
        """Report what the log's entry changed, once this client's follower has it."""
        connection = self._connection
        if connection is None or not connection.watches:
            return
        for path, old in self._tree.log[index].items():
            listing_changed = old is None or path not in self._tree.nodes
            for watched in (path, parent_of(path)) if listing_changed else (path,):
                if watched in connection.watches:
                    connection.watches.remove(watched)
                    self._ensemble.process.after(self.lag, self._send_event, connection, index + 1)

    def _send_event(self, connection: _Connection, view: int) -> None:
        if connection is self._connection:
            self._catch_up(view)
            connection.down.send(self._notify)

    def _call(self, work: Callable[[_Connection], object]) -> asyncio.Future[Any]:
        connection = self._connection
        if connection is None or not self._process.alive:
            raise Unreachable("no connection to the store")
        reply: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        connection.calls[reply] = None
        connection.up.send(self._serve, connection, work, reply, not_before=self._ensemble.stalled_until)
        return reply

    def _serve(
        self, connection: _Connection, work: Callable[[_Connection], object], reply: asyncio.Future[Any]
    ) -> None:
        if connection.served and connection.session == self._session and self._ensemble.serving:
            result = work(connection)
            connection.down.send(_answer, connection, reply, result)

    def _commit(self, ops: Sequence[Op], connection: _Connection) -> Outcome:
        if self._ensemble.full:
            self._ensemble.refused_writes += 1
            self._lose(connection)
            return Unknown()
        outcome = self._tree.commit(ops, connection.session)
        if connection is self._connection:
            self._catch_up(len(self._tree.log))
        self._ensemble.publish()
        if isinstance(outcome, Committed):
            self._ensemble.landed.happen(self._process, ops)
        return outcome

    def _watch(self, path: str, connection: _Connection) -> None:
        connection.watches.add(path)
        for index in range(self._follow(), len(self._tree.log)):
            self.fire_watches(index)

    def _follow(self) -> int:
        ensemble = self._ensemble
        self._catch_up(ensemble.view_at(asyncio.get_running_loop().time() - self.lag))
        return self._view

    def _catch_up(self, view: int) -> None:
        self._view = max(self._view, view)

    def _reconnect_soon(self) -> None:
        if self._on_change and self._process.alive:
            self._process.after(self._ensemble.random.uniform(*_RECONNECT_SECONDS), self._connect)

    def _connect(self) -> None:
        ensemble = self._ensemble
        if self._on_change is None or not self._process.alive:
            return
        if self._mute or self._deaf or not ensemble.serving or (ensemble.full and self._session is None):
            self._reconnect_soon()
            return
        if self._session is None:
            self._session = next(ensemble.session_numbers)
            self._catch_up(len(self._tree.log))  # Making a session is a write.
        wires = Wire(ensemble.delay, ensemble.process), Wire(ensemble.delay, self._process)
        self._connection = _Connection(self._session, *wires)
        self.review()
        self._notify()

    def _expire(self) -> None:
        self._end_session()
        if connection := self._connection:
            # Sent in two steps, so that a process that wakes from a pause acts on its old beliefs for a moment.
            connection.down.send(self._process.after, self._ensemble.delay(), self._lose, connection)

    def _lose(self, connection: _Connection) -> None:
        if connection is self._connection:
            self.drop_connection()

    def _end_session(self) -> None:
        session, self._session = self._session, None
        if self._connection:
            self._connection.watches.clear()
        if session is not None:
            self._tree.end_session(session)
            self._ensemble.publish()
        self.review()

    def _notify(self) -> None:
        if self._on_change:
            self._on_change()


def _answer(connection: _Connection, reply: asyncio.Future[Any], result: object) -> None:
    del connection.calls[reply]
    if not reply.done():
        reply.set_result(result)
