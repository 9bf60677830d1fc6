"""The races and lost messages that the protocol exists for, each forced to happen."""

import asyncio
from collections import Counter
from functools import partial
from random import Random

import pytest
from msgspec import structs

from chaos.simulation.cluster import Conditions, SimulatedCluster
from chaos.simulation.loop import VirtualLoop
from coordinator import calls
from coordinator.commit.holding import Holding
from coordinator.leader.garbage_collector import GarbageCollector
from ring import codec, journal
from ring.errors import GaveUp, Unavailable, Unreachable
from ring.membership import NameTaken, fence_path
from ring.store import ANY_VERSION, Conflict, Delete, Put, Unknown
from scheduler.model.errors import Conflicted, IdConflict, NoFit, NoRoom
from scheduler.model.hosts import Usage
from scheduler.model.records import Claim, Entry, request_path, usage_path
from scheduler.model.requests import Grant, Member, RequestSpec, Route
from scheduler.plan.plan import Change, Plan
from scheduler.shard import decisions
from tests.support.rig import until


async def test_requests_that_arrive_together_share_a_transaction_and_not_a_conflict(rig):
    await rig.add_on("r1", 100)
    await rig.submit("taken")
    commits = []

    async def count(commit, ops):
        commits.append(sum(op.path.startswith("/requests") for op in ops))
        return await commit(ops)

    rig.stores["r1"].on_commit = count
    results = await asyncio.gather(*(rig.submit(id) for id in ["taken", *"abcdefghij"]))
    assert [result.created for result in results] == [False] + [True] * 10
    assert max(commits) > 1
    assert await rig.cores_used() == 11


async def test_a_commit_whose_reply_is_lost_is_found_and_counted_once(rig):
    await rig.add_on("r1", 4)

    async def lose_reply(commit, ops):
        await commit(ops)
        return Unknown()

    rig.stores["r1"].disturb_once("+x", lose_reply)
    assert (await rig.submit("x")).created
    assert (await rig.submit("y", 3)).created
    assert await rig.cores_used() == 4


async def test_a_lost_commit_cannot_land_later(rig):
    await rig.add_on("r1", 4)
    lost = []

    async def lose(_commit, ops):
        lost.append(ops)
        return Unknown()

    rig.stores["r1"].disturb_once("+x", lose)
    assert (await rig.submit("x")).created
    assert await rig.stores["r1"].commit(lost[0]) == Conflict(0)
    assert await rig.cores_used() == 1


async def test_an_owner_whose_copy_is_wrong_overbooks_nothing(rig):
    name = await rig.add_on("r1", 4)
    host = await rig.any.reads.host(name)
    full = codec.encode(Usage(instances=1, amounts={"cpu": 4000}))
    await rig.stores["r2"].commit([Put(usage_path(host.record.key), full, host.version)])
    with pytest.raises(NoRoom):
        await rig.submit("x")


async def test_an_owner_that_was_replaced_unawares_does_not_refuse_freed_room(rig):
    await rig.stop("r3")
    await rig.settle()
    await rig.add_on("r1", 4)
    await rig.submit("old", 4)
    store, membership, woken = rig.stores["r1"], rig["r1"].context.membership, asyncio.Event()
    store.sync = woken.wait  # r1 learns nothing of the ring until it wakes.
    await store.inner.commit([Delete("/members/r1", ANY_VERSION), Delete(fence_path(membership.seat), ANY_VERSION)])
    await until(lambda: list(rig["r2"].context.membership.ring.members) == ["r2"])
    await rig.release("old", via="r2")
    inquiry = calls.Inquiry(membership.ring.epoch, RequestSpec("new", (Member({"cpu": 4000}),)))
    with pytest.raises(Unreachable):
        await rig["r1"].context.link.call("r1", calls.SURVEY, inquiry)
    woken.set()
    assert (await rig.submit("new", 4)).created


async def withheld_attempt(rig):
    """Send x through r1 and keep its attempt back. Returns a function that delivers that attempt to r2."""
    await rig.add_on("r2", 4)
    await until(lambda: len(rig["r1"].shard_picker.digests) == 3 and rig["r1"].shard_picker.digests["r2"].ready)
    link, attempts = rig["r1"].context.link, []
    real_call = link.call

    async def call(peer, method, question):
        if method is calls.PLACE and not attempts:
            attempts.append(question)
            await asyncio.Event().wait()
        return await real_call(peer, method, question)

    link.call = call
    client = asyncio.create_task(rig.submit("x"))
    await until(lambda: attempts)
    client.cancel()
    return lambda: real_call("r2", calls.PLACE, attempts[0])


async def test_a_slow_copy_cannot_bring_back_a_released_request(rig):
    deliver = await withheld_attempt(rig)
    assert (await rig.submit("x", via="r3")).created
    await rig.release("x")
    with pytest.raises(Conflicted):
        await deliver()
    assert await rig.ids() == []


async def test_nor_can_it_once_the_tombstone_has_been_swept(rig):
    deliver = await withheld_attempt(rig)
    await rig.release("x")
    garbage_collector, epoch = GarbageCollector(rig["r3"].context), rig["r3"].context.membership.ring.epoch
    await garbage_collector.tidy(epoch)
    assert await rig.stores["r1"].read([request_path("default+x")]) != [None]
    await garbage_collector.tidy(epoch)
    assert await rig.stores["r1"].read([request_path("default+x")]) == [None]
    with pytest.raises(Conflicted):
        await deliver()
    assert (await rig.submit("x")).created


async def test_a_tombstone_is_written_over_only_while_the_client_waits(rig):
    await rig.add_on("r1", 4)
    await rig.release("x")
    answers = iter([True])
    with pytest.raises(GaveUp):
        await rig.submit("x", is_open=lambda: next(answers, False))
    assert await rig.ids() == []


@pytest.mark.parametrize("terms", [{"wait": "forever"}, {"priority": 1}], ids=["waits", "evicts"])
async def test_the_queue_is_not_entered_over_a_tombstone_once_the_client_has_gone(rig, terms):
    await rig.add_on("r1", 4)
    await rig.submit("filler", 4, preemptible=True)
    await rig.release("x")
    answers = iter([True])
    with pytest.raises(GaveUp):
        await rig.submit("x", is_open=lambda: next(answers, False), **terms)
    assert await rig.ids() == ["filler"]


@pytest.mark.parametrize("resource", ["cpu", "gpu"])
async def test_evicting_a_request_that_has_just_been_released_is_a_conflict(rig, resource):
    await rig.add({"name": "h", "resources": {resource: 1}})
    victim = (await rig.send({"id": "victim", "resources": {resource: 1}})).record
    context = rig["r1"].context
    (_, old_claim), (_, new_claim) = await context.look_up("default+victim"), await context.look_up("default+heir")
    heir = structs.replace(victim, spec=structs.replace(victim.spec, id="heir"))
    await rig.release("victim")
    eviction = [Change("default+victim", old_claim, victim, None), Change("default+heir", new_claim, None, heir)]
    with pytest.raises(Conflicted):
        await rig["r1"].applier.apply(context.membership.ring, Plan(eviction, config=0))


async def test_a_refusal_first_buries_an_attempt_that_got_no_answer(rig):
    await rig.add_on("r2", 4)
    withheld = []

    def withhold(pipe, frame):
        if b"place" in frame and not withheld:
            withheld.append((pipe, frame))
        return bool(withheld) and withheld[0][0] is pipe

    rig.intercept = withhold
    client = asyncio.create_task(rig.submit("x", 4))
    await until(lambda: withheld)
    await rig.submit("rival", 4, via="r2")
    pipe, frame = withheld[0]
    pipe.inbox.put_nowait(None)
    pipe.close = lambda: asyncio.sleep(0)  # r2 has not noticed, and will still read what was sent.
    with pytest.raises(NoRoom):
        await client
    await rig.release("rival")
    pipe.outbox.put_nowait(frame)
    await until(lambda: not pipe.inbox.empty())
    assert await rig.ids() == []


async def test_a_release_by_uid_spares_the_next_holder(rig):
    await rig.add_on("r2", 4)
    first = await rig.submit("x")
    await rig.release("x")
    await rig.submit("x")
    await rig.release("x", uid=first.record.uid)
    assert await rig.ids() == ["x"]


async def test_held_room_is_waited_for_and_not_reported_absent(rig):
    name, context = await rig.add_on("r2", 4), rig["r3"].context
    with Holding(context, context.membership.ring) as holding:
        await holding.take([name])
        waiting = asyncio.create_task(rig.submit("x", 4))
        await until(lambda: rig["r2"].context.shard._parked or waiting.done())
        assert not waiting.done()
    assert (await waiting).record.hosts == [name]


async def test_a_hold_that_lapses_stops_its_holder(rig):
    name, context = await rig.add_on("r2", 4), rig["r3"].context
    with Holding(context, context.membership.ring, seconds=0.01) as holding:
        await holding.take([name])
        assert (await rig.submit("x", 4)).created
        await rig.release("x")
        order = decisions.Order(RequestSpec("y", (Member({"cpu": 1000}),)), "y", 0.0, Claim(0), Route())
        with pytest.raises(NoFit, match="lapsed"):
            await rig["r3"].applier.apply(context.membership.ring, order.plan((Grant(name, 0, 1),), 0, {}), holding)


async def test_room_freed_across_shards_is_found_although_the_owners_were_not_told(rig):
    await rig.add_on("r2", 4)
    await rig.add_on("r3", 4)
    await rig.submit("gang", 4, count=2)
    rig["r1"].context.link.notify = lambda *_: None
    await rig.release("gang")
    for name in ("r2", "r3"):
        for hold in rig[name].context.shard.slice.holds.by_id.values():
            hold.deadline = 0
    assert (await rig.submit("x", 4)).created
    assert await rig.cores_used() == 4


async def test_the_journal_names_what_each_transaction_touched(rig):
    name = await rig.add_on("r2", 4)
    await rig.submit("x")
    await rig.release("x")
    await rig.release("absent")
    page, _ = await journal.read_entries(rig.stores["r1"], journal.Position())
    usage = [f"{(await rig.any.reads.host(name)).record.key:016x}"]
    assert [codec.decode(data, Entry) for _, data in page] == [
        Entry(hosts=[name], usage=usage),
        Entry(placed=["default+x"], usage=usage),
        Entry(released=["default+x"], usage=usage),
        Entry(buried=["default+absent"]),
    ]


async def test_old_journal_entries_are_trimmed(rig):
    await rig.add_on("r2", 4)
    garbage_collector, store = GarbageCollector(rig["r1"].context), rig.stores["r1"]
    for _ in range(12):
        await garbage_collector.tidy(rig["r1"].context.membership.ring.epoch)
    assert await journal.oldest(store) == await journal.head(store)


async def test_a_second_replica_of_one_name_is_refused(rig):
    first = rig.replicas["r1"], rig.running["r1"]
    rig.start("r1", name_wait_seconds=0.01)
    second = rig.running["r1"]
    rig.replicas["r1"], rig.running["r1"] = first
    with pytest.raises(NameTaken, match="choose another --name"):
        await second
    assert rig["r1"].ready


async def test_a_reused_id_goes_round_robin_without_a_kick(rig):
    for name in rig.replicas:
        await rig.add_on(name, 4)
    await until(lambda: sum(digest.ready for digest in rig["r1"].shard_picker.digests.values()) == 3)
    routes = []
    for _ in range(3):
        await rig.release("x")
        routes.append((await rig.submit("x")).record.route.shards)
    assert sorted(routes) == [("r1",), ("r2",), ("r3",)]


async def test_a_repeated_release_does_not_upset_the_jobs_behind_it(rig, caplog):
    await rig.add_on("r1", 1)
    record, context = (await rig.submit("x")).record, rig["r1"].context
    epoch, (_, claim) = context.membership.ring.epoch, await context.look_up("default+x")
    await rig.release("x")
    order = decisions.Order(RequestSpec("y", (Member({"cpu": 1000}),)), "uid", 0, Claim(0), Route())
    repeat = context.shard.submit(partial(decisions.release, key="default+x", claim=claim, record=record), epoch)
    behind = context.shard.submit(partial(decisions.place, order=order, patient=False), epoch)
    with pytest.raises(Conflicted):
        await repeat
    await behind
    assert await rig.cores_used() == 1
    assert "a job failed" not in caplog.text


async def test_a_hold_that_was_never_granted_does_not_keep_its_place_in_the_line(rig):
    name, context = await rig.add_on("r2", 4), rig["r3"].context
    ring, holds = context.membership.ring, rig["r2"].context.shard.slice.holds

    async def refuse(_commit, _ops):
        raise Unreachable("no connection")

    with Holding(context, ring) as first:
        await first.take([name])
        second = Holding(context, ring)  # Never left, as when its report is lost.
        waiting = asyncio.create_task(second.take([name]))
        await until(lambda: rig["r2"].context.shard._parked)
        rig.stores["r2"].disturb_once("/rules", refuse)
        await asyncio.gather(rig["r2"].context.shard.barrier(), return_exceptions=True)
        with pytest.raises(Unreachable):
            await waiting
        assert list(holds.by_id) == [first.id]


async def test_hosts_in_doubt_are_not_sent_again_because_others_were_never_sent(rig):
    link, sent = rig["r1"].context.link, []

    async def call(peer, _method, _question):
        sent.append(peer)
        raise Unavailable("no answer") if peer == "r3" else Unreachable("not sent")

    link.call = call
    with pytest.raises(GaveUp):
        await rig.add(*({"name": f"h{number}", "resources": {"cpu": 1}} for number in range(50)))
    assert sent == ["r1", "r2", "r3"]


@pytest.mark.parametrize(("landed", "answer"), [(True, GaveUp), (False, IdConflict)])
async def test_an_attempt_that_may_have_stood_for_a_while_is_not_answered_with_a_refusal(rig, landed, answer):
    await rig.add_on("r2", 4)
    link = rig["r1"].context.link
    real_call = link.call

    async def call(peer, method, question):
        if method is not calls.PLACE or peer != "r2":
            return await real_call(peer, method, question)
        link.call = real_call
        if landed:
            await real_call(peer, method, question)
            await rig.release("x", via="r3")
        await rig.submit("x", 2, via="r3")
        raise Unavailable("no answer")

    link.call = call
    with pytest.raises(answer):
        await rig.submit("x", 1)


async def test_a_holder_gets_its_offer_although_a_release_is_waiting_for_its_hosts(rig):
    first, second = await rig.add_on("r1", 4), await rig.add_on("r2", 4)
    context = rig["r3"].context
    ring, spec = context.membership.ring, RequestSpec("x", (Member({"cpu": 1000}),))
    with Holding(context, ring, seconds=60) as solving, Holding(context, ring, frees=True, seconds=60) as releasing:
        await releasing.take([first])
        await solving.take([second, next(name for n in range(99) if ring.owner(name := f"absent{n}") == "r1")])
        async with asyncio.timeout(20):
            offer = await context.link.call("r1", calls.OFFER, calls.Inquiry(ring.epoch, spec, within=solving.id))
        assert offer.hosts == []


def test_an_owner_does_not_fall_back_to_what_a_lagging_follower_has():
    async def scenario():
        cluster = SimulatedCluster(Conditions(replicas=2), Random(1))
        await cluster.form()
        await asyncio.sleep(3)
        ring, holder = cluster.latest_ring(), cluster.machines["r1"].replica.context
        names = [next(name for n in range(99) if ring.owner(name := f"h{n}") == owner) for owner in ("r1", "r2")]
        gang = {"count": 2, "resources": {"cpu": 1}}
        await cluster.call("r1", "POST", "/v1/hosts", {"hosts": [{"name": n, "resources": {"cpu": 1}} for n in names]})
        assert (await cluster.call("r1", "POST", "/v1/requests", gang | {"id": "x"}))[0] == 201
        await cluster.machines["r2"].store.sync()
        cluster.machines["r2"].store.lag = 100
        assert (await cluster.call("r1", "DELETE", "/v1/requests/x", None))[0] == 204
        with Holding(holder, ring) as holding:
            await holding.take(names)
            for _, row in holding.rows_of(names).values():
                row.stale = True  # Makes the owners read their hosts again.
        await asyncio.sleep(0.1)
        assert (await cluster.call("r1", "POST", "/v1/requests", gang | {"id": "y"}))[0] == 201

    VirtualLoop().run(scenario())


async def test_a_crowd_of_requests_is_still_shared_evenly(rig):
    for name in rig.replicas:
        await rig.add_on(name, 100)
    await until(lambda: sum(digest.ready for digest in rig["r1"].shard_picker.digests.values()) == 3)
    placed = await asyncio.gather(*(rig.submit(f"x{number}") for number in range(120)))
    shares = Counter(each.record.route.shards for each in placed)
    assert len(shares) == 3 and max(shares.values()) - min(shares.values()) <= 8
