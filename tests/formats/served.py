"""A cluster as its users see it, whichever store it has."""

import json

from tests.support import http
from tests.support.waiting import eventually

DOCUMENTS = ("tenants", "policies", "probes", "profiles", "reservations")
_PASSING = ("owner", "status", "position", "expected_start", "detail", "reasons")


def _name(item):
    return "/".join(item[field] for field in ("tenant", "id", "name") if field in item)


class Served:
    def __init__(self, url):
        self.url = url

    def ok(self, method, path, body=None):
        reply = http.call(self.url, method, path, body)
        assert reply.status < 300, f"{method} {path}: {reply}"
        return reply.body

    def settle(self):
        """Waiters show their outlook only once the queue has looked at them."""
        waiter = http.call(self.url, "GET", "/v1/requests/waiting")
        if waiter.status == 200 and waiter.body["state"] == "pending":
            eventually(lambda: self.ok("GET", "/v1/requests/waiting").get("reserved"))

    def state(self):
        """Everything that the API lists, by kind and name, except what a cluster works out as it runs."""
        self.settle()
        state = {}
        for kind in ("hosts", "requests", "pools", *DOCUMENTS, "usage"):
            page = self.ok("GET", f"/v1/{kind}?limit=1000")
            assert page["next"] is None
            state[kind] = {
                _name(item): {field: value for field, value in item.items() if field not in _PASSING}
                for item in page["items"]
            }
        return json.loads(json.dumps(state, default=str))

    def release_to_zero(self):
        for request in sorted(self.state()["requests"].values(), key=lambda each: each["state"] != "pending"):
            self.ok("DELETE", f"/v1/requests/{request['id']}?tenant={request['tenant']}")
        state = self.state()
        assert state["requests"] == {}
        for name, item in [*state["hosts"].items(), *state["pools"].items()]:
            assert not any(
                amount for used in [item["used"], *item.get("cells_used", [])] for amount in used.values()
            ), name

    def remove_all(self):
        self.release_to_zero()
        state = self.state()
        for kind in ("hosts", "pools", *DOCUMENTS):
            for name in state[kind]:
                self.ok("DELETE", f"/v1/{kind}/{name}")
        for profile in state["usage"].values():
            self.ok("DELETE", f"/v1/profiles/{profile['name']}/usage?tenant={profile['tenant']}")
