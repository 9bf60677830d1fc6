"""How much a run has got done so far."""

from chaos.checker.evidence import is_background, is_submission
from chaos.history import Fault, History, Operation


class Tally:
    def __init__(self, history: History) -> None:
        self.answers = 0
        self.placements = 0
        self.faults = 0
        """Those that took effect."""
        self._events = history.events
        self._counted = len(self._events)

    def updated(self) -> "Tally":
        for event in self._events[self._counted :]:
            if isinstance(event, Operation):
                self.answers += not (event.in_doubt or is_background(event))
                self.placements += event.status == 201 and is_submission(event) and "tenant" not in event.body
            elif isinstance(event, Fault):
                self.faults += event.took_effect
        self._counted = len(self._events)
        return self
