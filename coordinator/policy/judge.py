"""An owner's part in the chain: what filters and scores say of its own hosts."""

from functools import partial

from coordinator.context import Context
from coordinator.policy.in_force import InForce
from coordinator.policy.site import Site
from scheduler.policy.columns import Column, Columns
from scheduler.policy.readings import HostReadings
from scheduler.policy.rulebook import Entry
from scheduler.policy.rules import Failed, Inputs
from scheduler.policy.variables import METRICS
from scheduler.requests import RequestSpec
from scheduler.screening import Screening, Sieve, Step

_RULES = ("filter", "score")


class Judge:
    def __init__(self, context: Context, in_force: InForce, site: Site, readings: HostReadings) -> None:
        self.in_force = in_force
        self._world = context.world
        self._table = context.shard.slice.table
        self._site = site
        self._readings = readings
        self._columns = Columns(self._table, readings)
        self._rulebook = in_force.rulebook
        self._latest: tuple[Screening, int, Sieve] | None = None
        """The last sieve that depends on the hosts alone, with the version of the columns that it was made from."""

    def sieve(self, spec: RequestSpec, screening: Screening | None) -> Sieve | None:
        """None if no policy bears on the hosts. Raises `PoliciesChanged`."""
        self.in_force.require(screening)
        if screening is None or screening.empty:
            return None
        self.tidy()
        version = self._columns.version()
        if self._latest and self._latest[1] == version and self._latest[0] == screening:
            return self._latest[2]
        sieve = Sieve(self._table, screening, partial(self._column_of, spec))
        rules = (self._rulebook.entries[step.policy].rule for step in screening.steps if step.kind in _RULES)
        if not any(rule.reads_request or rule.reads_site for rule in rules):
            self._latest = screening, version, sieve
        return sieve

    def tidy(self) -> None:
        self._readings.expire(self._world.now())
        if self._rulebook is not self.in_force.rulebook:
            self._rulebook = self.in_force.rulebook
            self._columns.forget()

    def column(self, entry: Entry, of_request: Inputs) -> Column:
        return self._columns.of(entry, of_request, self._of_site(entry))

    def why_not(self, spec: RequestSpec, step: Step, host: str) -> str:
        """In words, for a host that the step rules out."""
        if step.kind != "filter":
            return "the plug-in did not keep it" if step.kind == "plugin" else "it holds the whole request back"
        entry = self._rulebook.entries[step.policy]
        answer = self._columns.answer(entry, entry.rule.request_inputs(spec) | self._of_site(entry), host)
        if isinstance(answer, Failed):
            return answer.cause
        described = self._table.hosts[host]
        read = entry.rule.host_inputs(described, self._readings.of((host, described.record.key))).get(METRICS, {})
        figures = "".join(f"; {name} is {_shown(value)}" for name, value in read.items())
        return f"`{entry.policy.rule_in_one_line}` is false{figures}"

    def _column_of(self, spec: RequestSpec, policy: str) -> Column:
        entry = self._rulebook.entries[policy]
        return self.column(entry, entry.rule.request_inputs(spec))

    def _of_site(self, entry: Entry) -> Inputs:
        return entry.rule.site_inputs(self._site.values(), self._world.wall_time()) if entry.rule.reads_site else {}


def _shown(value: object) -> str:
    return (
        f"{value:.12g}" if isinstance(value, float) else str(value).lower() if isinstance(value, bool) else repr(value)
    )
