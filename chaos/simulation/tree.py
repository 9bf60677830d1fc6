"""The simulated store's nodes, as they are now and as they were after any earlier transaction."""

from collections.abc import Sequence

from ring.store import ANY_VERSION, Committed, Conflict, Create, Delete, Node, Op, Put

Before = dict[str, Node | None]
"""The nodes that something changed, as they were before it."""


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


class Tree:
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
