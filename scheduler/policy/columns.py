"""A filter's or a score's answer for every host of a shard. A row is evaluated again only after its inputs change.

A rule has one column for each set of values that it has lately read from requests.
"""

import math
from collections import OrderedDict

import numpy as np

from scheduler.placement.policy_result import UNSCORED
from scheduler.placement.table import HostTable, Mask, Scores
from scheduler.policy.readings import HostReadings
from scheduler.policy.rulebook import CompiledPolicy
from scheduler.policy.rules import METRICS, Inputs, fingerprint

_MOST_COLUMNS = 256


class RuleColumn:
    def __init__(self, entry: CompiledPolicy, rows: int) -> None:
        self.entry = entry
        self.of_site: bytes | None = None
        """What it has read from the site and the clock."""
        self.passing: Mask = np.zeros(rows, np.bool_)
        self.scores: Scores = np.full(rows, UNSCORED)
        self.due: set[int] = set()
        self.opened = False
        """Whether some host has come to pass, until someone clears it."""


class RuleColumns:
    """The cached results of filters and scores on one shard: a column for each rule, a row for each host."""

    def __init__(self, table: HostTable, readings: HostReadings) -> None:
        self._table = table
        self._readings = readings
        self._columns: OrderedDict[tuple[str, bytes], RuleColumn] = OrderedDict()
        self._touched: set[int] = set()
        self._records: list[object] = []
        """Each row's description, when it was last looked at."""
        self._version = 0

    def version(self) -> int:
        """It stays the same for as long as no host's inputs to any column change."""
        self._note_changes()
        return self._version

    def of(self, entry: CompiledPolicy, of_request: Inputs, of_site: Inputs) -> RuleColumn:
        """Its arrays may change with the next call."""
        self._note_changes()
        key = entry.name, fingerprint(of_request)
        column = self._columns.get(key)
        if column is None:
            if len(self._columns) >= _MOST_COLUMNS:
                self._columns.popitem(last=False)
                self._version += 1  # That column is no longer kept up to date.
            column = self._columns[key] = RuleColumn(entry, len(self._records))
        self._columns.move_to_end(key)
        if column.of_site != (seen := fingerprint(of_site)):
            column.of_site, column.due = seen, set(range(len(self._records)))
        if column.due:
            self._evaluate(column, of_request | of_site)
        return column

    def answer(self, entry: CompiledPolicy, inputs: Inputs, name: str) -> object:
        host = self._table.hosts[name]
        return entry.rule.answer(inputs | entry.rule.host_inputs(host, self._readings.of((name, host.record.key))))

    def forget(self) -> None:
        """Drop every column, and stop following the table."""
        self._columns.clear()
        self._records = []
        self._version += 1
        self._table.watchers[:] = [watcher for watcher in self._table.watchers if watcher is not self._touched]

    def _note_changes(self) -> None:
        table, changed = self._table, self._readings.changed
        if len(self._records) != len(table.names):
            self.forget()
            self._records = [host.record if (host := table.hosts.get(name)) else None for name in table.names]
            table.watchers.append(self._touched)
        if not (changed or self._touched):
            return
        described = []
        for row in self._touched:
            host = table.hosts.get(table.names[row])
            if (record := host.record if host else None) is not self._records[row]:
                self._records[row] = record
                described.append(row)
        measured = [table.row_of[name] for name in changed if name in table.row_of] if changed else ()
        for column in self._columns.values():
            rule = column.entry.rule
            column.due.update(self._touched if rule.reads_usage else described)
            if METRICS in rule.reads:
                column.due.update(measured)
            self._version += bool(column.due)
        self._version += bool(described)
        self._touched.clear()
        changed.clear()

    def _evaluate(self, column: RuleColumn, inputs: Inputs) -> None:
        names, entry = self._table.names, column.entry
        for row in column.due:
            answer = self.answer(entry, inputs, names[row]) if names[row] else None
            if entry.kind == "score":
                column.scores[row] = score_of(answer)
            elif (answer is True) != column.passing.item(row):
                column.passing[row] = answer is True
                column.opened |= answer is True
        column.due.clear()


def score_of(answer: object) -> float:
    if isinstance(answer, bool) or not isinstance(answer, int | float) or math.isnan(answer):
        return UNSCORED
    return answer
