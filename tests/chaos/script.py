"""Write a history by hand. Each call takes one tick, unless it is told to begin or end at another moment."""

from chaos.checker import check
from chaos.history import Fault, History, Operation, Phase

TICK = 1000


class Script:
    """Begins with four hosts of 4 cpu in two racks: h1 has two GPUs, h2 has two cells. Zone a has one address."""

    def __init__(self):
        self.events = []
        self.now = 0
        self._serial = 0
        hosts = [
            {"name": f"h{n}", "resources": {"cpu": 4}, "labels": {"rack": f"r{n % 2}", "zone": "a" if n < 4 else "b"}}
            for n in range(1, 5)
        ]
        hosts[0]["resources"]["gpu"] = 2
        hosts[1]["cells"] = [{"cpu": 2}, {"cpu": 2}]
        self.call("POST", "/v1/hosts", {"hosts": hosts}, 200, {})
        self.call("PUT", "/v1/pools/net", {"resources": {"ip": 1}, "where": {"zone": "a"}}, 201, {})

    def tick(self):
        self.now += TICK
        return self.now

    def call(self, method, path, body=None, status=None, reply=None, *, since=None):
        operation = Operation("c", "r1", since or self.tick(), self.tick(), method, path, body, status, reply)
        self.events.append(operation)
        return operation

    def request(self, id, cpu=1, *, on=None, **fields):
        self._serial += 1
        where = {"where": {"host": on}} if on else {}
        return {"id": id, "resources": {"cpu": cpu}, **where, **fields, "annotations": {"serial": self._serial}}

    def view(self, request, *hosts, uid=None, **details):
        return {
            "id": request["id"],
            "uid": uid or f"u{request['annotations']['serial']}",
            "annotations": request["annotations"],
            "instances": [{"member": "main", "host": host, **details} for host in hosts],
        }

    def send(self, request, status=None, reply=None, **when):
        return self.call("POST", "/v1/requests", request, status, reply, **when)

    def place(self, request, *hosts, since=None, **details):
        return self.send(request, 201, self.view(request, *hosts, **details), since=since)

    def refuse(self, request, code="no_room", **when):
        return self.send(request, 409, {"code": code}, **when)

    def delete(self, id, status=204, **when):
        return self.call("DELETE", f"/v1/requests/{id}", None, status, **when)

    def see(self, view, **when):
        return self.call("GET", f"/v1/requests/{view['id']}", None, 200, view, **when)

    def miss(self, id, **when):
        return self.call("GET", f"/v1/requests/{id}", None, 404, {"code": "not_found"}, **when)

    def list(self, *views, next=None):
        return self.call("GET", "/v1/requests?limit=1000", None, 200, {"items": [*views], "next": next})

    def resize(self, host, cpu, status=200):
        return self.call("PUT", f"/v1/hosts/{host}", {"resources": {"cpu": cpu}}, status, {} if status else None)

    def read_host(self, name, used, capacity=4, state="ready", **more):
        view = {"name": name, "capacity": {"cpu": capacity}, "used": {"cpu": used}, "state": state, **more}
        return self.call("GET", f"/v1/hosts/{name}", None, 200, view)

    def phase(self, name):
        self.events.append(Phase(self.tick(), name))

    def fault(self, took_effect=True, kind="kill-shard", detail=""):
        self.events.append(Fault(kind, "r2", self.tick(), self.tick(), took_effect, detail, self.tick()))

    def whole_run(self, placements=10, took_effect=True):
        """A run with nothing wrong, through to its final lists."""
        for number in range(placements):
            self.place(self.request(f"job{number}"), "h1")
            self.delete(f"job{number}")
        self.fault(took_effect)
        self.phase("healed")
        self.phase("empty")
        self.list()
        hosts = [{"name": f"h{n}", "capacity": {"cpu": 4}, "used": {"cpu": 0}, "state": "ready"} for n in range(1, 5)]
        self.call("GET", "/v1/hosts?limit=1000", None, 200, {"items": hosts, "next": None})
        self.phase("done")
        return self

    @property
    def history(self):
        return History({"seed": 1}, self.events)

    def found(self):
        judgement = check(self.history)
        assert not any("shape" in doubt for doubt in judgement.doubts)
        return [(violation.kind, *violation.proof) for violation in judgement.violations]
