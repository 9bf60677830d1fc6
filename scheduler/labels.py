"""Host labels as columns of integer codes, so that a selector is a few array operations."""

import numpy as np
from numpy.typing import NDArray

from scheduler.hosts import HOST_LABEL, HostSpec, named_hosts
from scheduler.selectors import Requirement, Selector
from scheduler.taints import TAINT_LABELS, taints_in, tolerates

Mask = NDArray[np.bool_]

_Key = Selector | str | tuple[str, Selector]

_CACHED_SELECTORS = 256


class LabelColumn:
    """Code 0 means that the host lacks the label."""

    def __init__(self, rows: int) -> None:
        self.codes = np.zeros(rows, np.int32)
        self.values: list[str | None] = [None]
        self.code_of: dict[str, int] = {}
        self._users = [0]
        self._unused: list[int] = []

    def set(self, row: int, value: str) -> None:
        code = self.code_of.get(value)
        if code is None:
            if not self._unused:
                self._unused.append(len(self.values))
                self.values.append(None)
                self._users.append(0)
            code = self.code_of[value] = self._unused.pop()
            self.values[code] = value
        self._users[code] += 1
        self.codes[row] = code

    def clear(self, row: int, value: str) -> None:
        code = self.code_of[value]
        self.codes[row] = 0
        self._users[code] -= 1
        if not self._users[code]:
            del self.code_of[value]
            self.values[code] = None
            self._unused.append(code)

    def accepted(self, term: Requirement) -> Mask:
        if term.operator in (">", "<"):
            by_code = np.array([term.accepts(value) for value in self.values])
        else:
            by_code = np.full(len(self.values), term.operator in ("notin", "exists"))
            by_code[[self.code_of[value] for value in term.values if value in self.code_of]] = term.operator == "in"
            by_code[0] = term.accepts(None)
        accepted: Mask = by_code[self.codes]
        return accepted


class Labels:
    def __init__(self, rows: int) -> None:
        self.columns: dict[str, LabelColumn] = {}
        self._rows = rows
        self._masks: dict[_Key, Mask] = {}
        self._rows_with_image: dict[str, set[int]] = {}
        self._tainted = 0

    def grow(self, rows: int) -> None:
        for column in self.columns.values():
            column.codes = np.pad(column.codes, (0, rows - self._rows))
        self._rows = rows
        self._masks.clear()

    def add(self, row: int, spec: HostSpec) -> None:
        for key, value in {**spec.labels, HOST_LABEL: spec.name}.items():
            if key not in self.columns:
                self.columns[key] = LabelColumn(self._rows)
            self.columns[key].set(row, value)
        for image in spec.images:
            self._rows_with_image.setdefault(image, set()).add(row)
        self._tainted += bool(taints_in(spec.labels))
        self._masks.clear()

    def remove(self, row: int, spec: HostSpec) -> None:
        for key, value in {**spec.labels, HOST_LABEL: spec.name}.items():
            self.columns[key].clear(row, value)
            if not self.columns[key].code_of:
                del self.columns[key]
        for image in spec.images:
            self._rows_with_image[image].remove(row)
            if not self._rows_with_image[image]:
                del self._rows_with_image[image]
        self._tainted -= bool(taints_in(spec.labels))
        self._masks.clear()

    def matching(self, selector: Selector) -> Mask:
        """Shared between callers, who must not change it. Empty rows may match."""
        mask = self._masks.get(selector)
        if mask is None:
            mask = np.ones(self._rows, np.bool_)
            for term in selector:
                column = self.columns.get(term.key)
                mask &= column.accepted(term) if column else term.accepts(None)
            self._remember(selector, mask)
        return mask

    def tolerated(self, where: Selector) -> Mask | None:
        """The hosts whose taints do not keep this `where` away; None if no host has a taint. Shared like `matching`."""
        if not self._tainted:
            return None
        mask = self._masks.get(("tolerated", where))
        if mask is None:
            mask = np.ones(self._rows, np.bool_)
            for key, harmless in TAINT_LABELS.items():
                if (column := self.columns.get(key)) and not tolerates(where, key):
                    mask &= np.isin(column.codes, (0, column.code_of.get(harmless, 0) if harmless else 0))
            if names := named_hosts(where):
                mask |= self.matching((Requirement(HOST_LABEL, "in", tuple(names)),))
            self._remember(("tolerated", where), mask)
        return mask

    def taking(self, where: Selector) -> Mask:
        """The hosts on which a member with this `where` may arrive. Shared like `matching`."""
        tolerated = self.tolerated(where)
        return self.matching(where) if tolerated is None else self.matching(where) & tolerated

    def having_image(self, image: str) -> Mask:
        mask = self._masks.get(image)
        if mask is None:
            mask = np.zeros(self._rows, np.bool_)
            mask[list(self._rows_with_image.get(image, ()))] = True
            self._remember(image, mask)
        return mask

    def _remember(self, key: _Key, mask: Mask) -> None:
        if len(self._masks) >= _CACHED_SELECTORS:
            self._masks.clear()
        self._masks[key] = mask
