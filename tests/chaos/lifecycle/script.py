"""Write the lifecycle workload's part of a history by hand."""

from datetime import UTC, datetime

from chaos.history import SECOND
from tests.chaos.script import Script

A, B = "worker-a", "worker-b"
_TERMS = "priority", "preemptible", "reschedule", "wait", "ttl", "max_runtime"


class LifecycleScript(Script):
    """Adds two hosts of 4 slots. Its requests are the tenant t's, unless they name another."""

    def __init__(self):
        super().__init__()
        self.call(
            "POST", "/v1/hosts", {"hosts": [{"name": each, "resources": {"slot": 4}} for each in (A, B)]}, 200, {}
        )
        self._bodies, self._submitted = {}, {}

    def wait(self, seconds):
        self.now += int(seconds * SECOND)

    def wall_time(self):
        return datetime.fromtimestamp(self.now / SECOND, UTC).isoformat()

    def submit(self, id, size, *hosts, resource="slot", tenant="t", **fields):
        """Pending, unless it is given hosts."""
        self._bodies[id] = self.request(id, resources={resource: size}, tenant=tenant, **fields)
        self._submitted[id] = self.wall_time()
        return self.send(self._bodies[id], 201 if hosts else 202, self.shown(id, *hosts))

    def shown(self, id, *hosts, size=None, count=None, to=None, state=None, **more):
        body = self._bodies[id]
        member = {"count": count or body.get("count", 1), "resources": {"slot": size} if size else body["resources"]}
        view = self.view(body) | {term: body[term] for term in _TERMS if term in body}
        view |= {"tenant": body["tenant"], "submitted_at": self._submitted[id], "members": [member]}
        view["instances"] = [{"member": "main", "index": index, "host": host} for index, host in enumerate(hosts)]
        view["state"] = state or ("placed" if hosts else "pending")
        if state:
            view["ended_at"] = self.wall_time()
        if to:
            view["moves"] = [{"member": "main", "index": 0, "target": to}]
        return view | more

    def look(self, id, *hosts, **details):
        view = self.shown(id, *hosts, **details)
        return self.call("GET", f"/v1/requests/{id}?tenant={view['tenant']}", None, 200, view)

    def act(self, id, action, body, *hosts, **details):
        """Without hosts, it gets no reply."""
        view = self.shown(id, *hosts, **details)
        reply = (200, view) if hosts else ()
        return self.call("POST", f"/v1/requests/{id}/{action}?tenant=t&uid={view['uid']}", body, *reply)

    def edit(self, id, body, *hosts):
        view = self.shown(id, *hosts, **body)
        return self.call("PATCH", f"/v1/requests/{id}?tenant=t&uid={view['uid']}", body, 200, view)

    def put(self, path, body, status=200):
        return self.call("PUT", f"/v1/{path}", body, status, {} if status else None)

    def items(self, collection, *items):
        more = "cursor" if collection == "hosts" else None  # The plain hosts are on the next page.
        return self.call("GET", f"/v1/{collection}?limit=1000", None, 200, {"items": [*items], "next": more})

    def host(self, name, used=0, state="ready", grace=None):
        amounts = {"capacity": {"slot": 4}, "used": {"slot": used}}
        return {"name": name, **amounts, "state": state, "grace": grace, "labels": {}, "metrics": {}}

    def settle(self, hosts, *requests, surveys=10, tenants=(), policies=(), probes=(), reservations=()):
        """Surveys that all show the same, five seconds apart. Returns the first and the last list of requests."""
        self.phase("settling")
        lists = []
        for _ in range(surveys):
            self.call("GET", "/v1/state?hosts=", None, 200, {"hosts": hosts, "site": {}})
            for collection, items in ("tenants", tenants), ("policies", policies), ("probes", probes):
                self.items(collection, *items)
            if reservations:
                self.items("reservations", *reservations)
            lists.append(self.items("requests", *requests))
            self.wait(5)
        return lists[0], lists[-1]

    def hear(self, after, *events):
        """Each event is its sequence number, an action and a name."""
        told = [
            {"id": f"1-{number}-1", "kind": "request" if name else "stream", "action": action, "name": name}
            for number, action, name in events
        ]
        path = "/v1/events" if after is None else f"/v1/events?after=1-{after}-1"
        return self.call("GET", path, None, 200, {"events": told})

    def kinds(self):
        return [kind for kind, *_ in self.found()]
