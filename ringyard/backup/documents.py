"""The checks on a backup's config documents, including those that need the server's parsers."""

from msgspec import msgpack

from coordinator.backup import validation
from coordinator.backup.validation import check_numbers
from ringyard.probes.schema import KIND, SOURCES, Probe
from scheduler.model.errors import Invalid


def _check_probe(body: bytes) -> None:
    probe = msgpack.decode(body, type=Probe)
    if sum(getattr(probe, source) is not None for source in SOURCES) != 1:
        raise Invalid("it must have one source")
    check_numbers("seconds", [probe.every, probe.timeout, probe.ttl], least=0.001)


CHECKS: validation.Checks = {**validation.CHECKS, KIND: _check_probe}
