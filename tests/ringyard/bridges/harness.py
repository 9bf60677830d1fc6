"""The Kubernetes planner with a cluster and a ledger that the test fills itself."""

import itertools

import msgspec

from ringyard import Request
from ringyard.bridges.kubernetes import planner
from ringyard.bridges.kubernetes.cluster import ClusterCache
from ringyard.bridges.kubernetes.objects import Node, Pod
from ringyard.bridges.kubernetes.planner import PodPlanner
from ringyard.bridges.kubernetes.requests import KIND, BridgeSettings
from ringyard.bridges.ledger import Ledger, key_of
from ringyard.client import wire
from ringyard.client.core import read_reply
from ringyard.server.host_parser import parse_host
from ringyard.server.request_parser import parse_request
from scheduler.model.amounts import to_numbers
from scheduler.model.selectors import parse_selector

_UIDS = itertools.count()
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def container(name="main", cpu="1", **fields):
    return {"name": name, "resources": {"requests": {"cpu": cpu, **fields.pop("requests", {})}}, **fields}


def make_pod(name, cpu="1", *, namespace="default", labels=None, notes=None, status=None, metadata=None, **spec):
    about = {"name": name, "uid": name, "namespace": namespace, "labels": labels or {}, "annotations": notes or {}}
    spec = {"schedulerName": "ringyard", "containers": [container(cpu=cpu)], **spec}
    return msgspec.convert({"metadata": about | (metadata or {}), "spec": spec, "status": status or {}}, Pod)


def stored(document, *hosts, **more):
    """The request as Ringyard would show it: with its instances on these hosts, or else pending."""
    spec = parse_request(wire.encode(document), str)
    members = [
        {"name": each.name, "resources": to_numbers(each.resources), "shared": to_numbers(each.shared)}
        for each in spec.members
    ]
    slots = [(view, index) for view, each in zip(members, spec.members, strict=True) for index in range(each.count)]
    instances = [
        {"member": view["name"], "index": index, "host": host, "resources": view["resources"]}
        for (view, index), host in zip(slots, hosts, strict=bool(hosts))
    ]
    view = {"id": spec.id, "tenant": spec.tenant, "uid": f"u{next(_UIDS)}", "members": members, "instances": instances}
    state = {"state": "placed"} if hosts else {"state": "pending", "detail": "no room"}
    asked = {"annotations": document.get("annotations", {}), "priority": spec.priority}
    return read_reply(Request, view | state | asked | more)


def passes(terms, labels):
    return all(
        any(passes(branch, labels) for branch in term.branches) if term.branches else term.accepts(labels.get(term.key))
        for term in terms
    )


class PlannerHarness:
    def __init__(self):
        self.cluster, self.ledger = ClusterCache("k"), Ledger("k", KIND)
        self.planner = PodPlanner(self.cluster, self.ledger, BridgeSettings())

    def node(self, name, cpu="8", *, labels=None, devices=None, **spec):
        status = {"allocatable": {"cpu": cpu, "memory": "8Gi", "pods": "110", **(devices or {})}}
        node = {"metadata": {"name": name, "labels": labels or {}}, "spec": spec, "status": status}
        self.cluster.put_node(name, msgspec.convert(node, Node))

    def pod(self, name, *arguments, **fields):
        self.cluster.put_pod(name, make_pod(name, *arguments, **fields))

    def foreign(self, name, node, *arguments, **fields):
        self.pod(name, *arguments, schedulerName="default-scheduler", nodeName=node, **fields)

    def plan(self):
        return self.planner.plan(100)

    def review(self):
        self.planner.review()
        return self.plan()

    def store(self, document, *nodes, **more):
        request = stored(document, *(f"{node}@k" for node in nodes), **more)
        self.ledger.put(key_of(request), request)
        return request

    def schedule(self):
        """Place what is due on the first node that it wishes for, and return the bindings."""
        for document in self.plan().submissions:
            self.store(document, *(min(self.passing(f"{m['where']}, {m['prefer']}")) for m in document["members"]))
        return {binding.pod.uid: binding.node for binding in self.plan().bindings}

    def restarted(self):
        """A new bridge, which finds the same pods and requests."""
        other = PlannerHarness()
        other.cluster = self.cluster
        other.planner = PodPlanner(other.cluster, other.ledger, BridgeSettings())
        other.ledger.replace_all(self.ledger.requests.values())
        other.planner.start_over()
        return other

    def reserved(self, node):
        return planner.describe(node, self.cluster, self.ledger).reserved

    def passing(self, selector):
        """The nodes whose hosts pass, as judged by Ringyard's own parsers."""
        terms, found = parse_selector(selector, "where"), set()
        for name in self.cluster.machines:
            host = parse_host(planner.describe(name, self.cluster, self.ledger).document(f"{name}@k"))
            if passes(terms, host.labels | {"host": host.name}):
                found.add(name)
        return found

    def nodes_for(self, field="where", **fields):
        """Where such a pod may go; or the reason why it is held."""
        self.pod("probe", **fields)
        plan = self.plan()
        self.cluster.put_pod("probe", None)
        if "probe" in plan.notices:
            assert not plan.submissions
            return plan.notices["probe"]
        (document,) = plan.submissions
        stored(document)
        return self.passing(document["members"][0][field])
