"""Size requests by their profiles, and shrink bookings as their phases end."""

from functools import partial

from coordinator.config_edits import ConfigEdits
from coordinator.context import Context
from coordinator.office.service import Office
from coordinator.office.timers import Due, TimerRule
from coordinator.profiles.archive import Archive
from coordinator.profiles.sizing import KIND, Named, sized
from ring.clock import Clock
from scheduler.errors import Invalid, PolicyFailed, TooLarge
from scheduler.records import live_request
from scheduler.requests import PLACED, RequestRecord, RequestSpec
from scheduler.stepping import next_step_seconds, stepped_record


class Profiles:
    def __init__(self, context: Context, office: Office) -> None:
        self.learned = Archive(context)
        self._context = context
        self._config = ConfigEdits(context)
        office.timers.rules.append(TimerRule(_step_due, partial(_step, context.clock)))

    async def size(self, spec: RequestSpec) -> RequestSpec:
        """What to book for a request as it was sent."""
        if not spec.names_profiles:
            return spec
        names = sorted({member.profile for member in spec.members if member.margin is not None})
        config = await self._config.current()
        learned = await self.learned.find(spec.tenant, names) if names else {}
        try:
            for name in (member.profile for member in spec.members):
                if cause := config.unreadable(KIND, Named).get(name):
                    raise PolicyFailed(f"the profile {name} is broken: {cause}", reasons={})
            return sized(spec, config.of(KIND, Named), learned)
        except (Invalid, PolicyFailed, TooLarge):
            # A profile that has gone or changed must not turn the repeat of a stored request into an error.
            node, _ = await self._context.persist(lambda _ring: self._context.look_up(spec.key))
            if (record := live_request(node)) and record.asked and record.asked.same_content(spec):
                return record.spec.rewound
            raise


def _step_due(record: RequestRecord) -> Due | None:
    """From the request's start: a span that began anew with each change of the ring might never end."""
    seconds = next_step_seconds(record.spec) if record.state == PLACED else None
    return None if seconds is None else Due(seconds, since=record.started_at)


def _step(clock: Clock, record: RequestRecord, _now: float) -> RequestRecord:
    """Takes every step that is due, and at least the one that the timer was set for."""
    return stepped_record(record, max(clock.elapsed(record.started_at), next_step_seconds(record.spec) or 0.0))
