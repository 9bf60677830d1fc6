"""Set policies and readings on the rig, as the routes would."""

import asyncio

import msgspec

from ringyard.server.policy_routes import POLICIES
from ringyard.server.request_parser import parse_request
from scheduler.model.config import ConfigChange


async def set_policy(rig, name, via="r1", **body):
    policy = POLICIES.parse(name, msgspec.json.encode(body)) if body else None
    await rig[via].config.change([ConfigChange(POLICIES.kind, name, policy)])


async def report(rig, host=None, ttl=600, via="r1", **values):
    await rig[via].chain.readings.report(host, values, ttl)


async def add_hosts(rig, loads, cpu=1, **labels):
    """`loads` is by name; None for a host that reports nothing."""
    await rig.add(*({"name": name, "resources": {"cpu": cpu}, "labels": labels} for name in loads))
    await rig.any.chain.readings.report_many({name: {"load": load} for name, load in loads.items()}, 600)


def spec_of(id="x", cpu=1, **fields):
    return parse_request(msgspec.json.encode({"id": id, "resources": {"cpu": cpu}, **fields}), lambda: "")


def hosts_of(submitted):
    return sorted(grant.host for grant in submitted.record.grants for _ in range(grant.count))


async def eventually(ask):
    async with asyncio.timeout(30):
        while not (answer := await ask()):
            await asyncio.sleep(0.01)
    return answer


def plug_in(rig, choose):
    """Stands in for the network: `await choose(question)` answers for every plug-in. Returns the questions so far."""
    questions = []

    async def post(_url, question):
        questions.append(question)
        return await choose(question)

    for replica in rig.replicas.values():
        replica.chain.plugins.post = post
    return questions
