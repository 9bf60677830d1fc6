"""The declared bodies refuse what they lack, and the declared replies read what a newer server adds."""

import pytest

from coordinator.events.entries import KINDS
from ringyard import Request
from ringyard.api.cluster import EVENT_KINDS
from ringyard.api.decoding import convert
from ringyard.api.hosts import HOST_STATES, HostBody
from ringyard.api.requests import RequestBody
from ringyard.client.core import read_reply
from scheduler.model import hosts
from scheduler.model.errors import Invalid


@pytest.mark.parametrize(
    ("kind", "body", "offered"),
    [
        (HostBody, {"lables": {}}, "labels"),
        (HostBody, {"priorty": 1}, None),
        (RequestBody, {"priorty": 1}, "priority"),
        (RequestBody, {"lables": {}}, None),
        (RequestBody, {"members": [{"priorty": 1}]}, None),
        (RequestBody, {"members": [{"resorces": {}}]}, "resources"),
        (RequestBody, {"members": [{"run": {"comand": []}}]}, "command"),
        (RequestBody, {"constraints": [{"resorces": {}}]}, None),
        (RequestBody, {"unit": {"globel": True}}, "global"),
        (RequestBody, {"unit": {"everywher": True}}, None),
    ],
)
def test_did_you_mean_offers_only_the_fields_of_the_object_at_hand(kind, body, offered):
    with pytest.raises(Invalid, match="unknown field") as raised:
        convert(body, kind, "entries[0]")
    hint = raised.value.detail.lower().partition("did you mean")[2]
    assert offered in hint if offered else not hint


def test_a_newer_servers_fields_and_values_are_read():
    member = {"name": "main", "book": "guessed", "run": {"wasm": "a"}, "colour": "red"}
    document = {"id": "web", "tenant": "t", "state": "paused", "strategy": "new", "members": [member], "colour": "red"}
    request = read_reply(Request, document | {"constraints": [{"type": "near", "within": 2}]})
    assert (request.state, request.raw["colour"], request.members[0].run) == ("paused", "red", {"wasm": "a"})


def test_the_declared_states_and_kinds_are_the_schedulers():
    assert HOST_STATES == (hosts.READY, hosts.CORDONED, hosts.DRAINING, hosts.LOST)
    assert EVENT_KINDS == KINDS
