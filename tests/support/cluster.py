"""A local cluster with the calls that tests make on it."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

from ringyard.local.cluster import LocalCluster
from tests.support import http
from tests.support.http import Reply
from tests.support.recount import recount
from tests.support.waiting import eventually

_MOST_CALLERS = 32
_START_SECONDS = 30


def host(name: str, cpu=8, *, labels=None, **resources) -> dict:
    return {"name": name, "resources": {"cpu": cpu, **resources}, "labels": labels or {}}


def request(request_id: str, cpu=1, **fields) -> dict:
    return {"id": request_id, **fields, "resources": {"cpu": cpu, **fields.get("resources", {})}}


class Cluster(LocalCluster):
    def __init__(self, *arguments, **options) -> None:
        super().__init__(*arguments, **options)
        self._calls_made = itertools.count()

    def call(self, method: str, path: str, body=None, *, via: str | None = None, **options) -> Reply:
        """One call, to the replica named by `via` or else to each live replica in turn."""
        live = self.live
        name = via or live[next(self._calls_made) % len(live)]
        return http.call(self.replicas[name].url, method, path, body, **options)

    def ok(self, method: str, path: str, body=None, *, via: str | None = None):
        """The body of a call that must succeed."""
        reply = self.call(method, path, body, via=via)
        assert reply.status < 300, f"{method} {path}: {reply}"
        return reply.body

    def items(self, kind: str) -> list[dict]:
        """Every page of `hosts` or `requests`."""
        page = self.ok("GET", f"/v1/{kind}?limit=1000")
        items = page["items"]
        while page["next"] is not None:
            page = self.ok("GET", f"/v1/{kind}?{urlencode({'limit': 1000, 'cursor': page['next']})}")
            items += page["items"]
        return items

    def add(self, *hosts: dict) -> None:
        self.ok("POST", "/v1/hosts", {"hosts": hosts})

    def owners(self) -> dict[str, str]:
        return {entry["name"]: entry["owner"] for entry in self.items("hosts")}

    def add_one_host_per_shard(self, **cpu_by_replica: int) -> dict[str, str]:
        """Give each named replica one host of that size, and return the hosts' names by replica."""
        chosen = {}
        for number in range(200):
            name = f"node-{number}"
            self.add(host(name, 1))
            owner = self.ok("GET", f"/v1/hosts/{name}")["owner"]
            if owner in cpu_by_replica and owner not in chosen:
                self.add(host(name, cpu_by_replica[owner]))
                chosen[owner] = name
            else:
                self.ok("DELETE", f"/v1/hosts/{name}")
            if len(chosen) == len(cpu_by_replica):
                return chosen
        raise AssertionError(f"of 200 hosts, the ring gave some only to {sorted(chosen)}")

    def submit(self, request_id: str, cpu=1, *, via: str | None = None, **fields) -> Reply:
        return self.call("POST", "/v1/requests", request(request_id, cpu, **fields), via=via)

    def submit_until_answered(self, request_id: str, cpu=1, **fields) -> Reply:
        """Send the same request again after each 503, and return the first other reply."""

        def answer() -> Reply | None:
            reply = self.submit(request_id, cpu, **fields)
            return None if reply.status == 503 else reply

        return eventually(answer, seconds=60)

    def submit_together(self, requests: list[dict]) -> list[Reply]:
        """Send requests from many threads that start at one moment, spread over the replicas."""
        callers = min(len(requests), _MOST_CALLERS)
        start = threading.Barrier(callers)
        with ThreadPoolExecutor(callers, initializer=start.wait, initargs=[_START_SECONDS]) as pool:
            return list(pool.map(lambda body: self.call("POST", "/v1/requests", body), requests))

    def read(self, request_id: str, *, via: str | None = None) -> Reply:
        return self.call("GET", f"/v1/requests/{request_id}", via=via)

    def release(self, request_id: str, *, tenant: str = "default", via: str | None = None) -> None:
        self.ok("DELETE", f"/v1/requests/{request_id}?{urlencode({'tenant': tenant})}", via=via)

    def recount(self) -> None:
        assert recount(self.items("hosts"), self.items("requests")) == []

    def release_all(self) -> None:
        """Release every request, and check that nothing leaked."""
        with ThreadPoolExecutor(_MOST_CALLERS) as pool:
            list(pool.map(lambda entry: self.release(entry["id"], tenant=entry["tenant"]), self.items("requests")))
        assert self.items("requests") == []
        self.recount()

    def empty(self) -> None:
        self.release_all()
        with ThreadPoolExecutor(_MOST_CALLERS) as pool:
            list(pool.map(lambda name: self.ok("DELETE", f"/v1/hosts/{name}"), self.owners()))
        for entry in self.items("pools"):
            assert not any(entry["used"].values()), entry
            self.ok("DELETE", f"/v1/pools/{entry['name']}")
