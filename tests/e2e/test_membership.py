"""Replicas join, leave and die. Only their own share of the hosts moves, and no placement does."""

from tests.support.cluster import host


def moved(before: dict[str, str], after: dict[str, str]) -> set[str]:
    assert before.keys() == after.keys()
    return {name for name in before if before[name] != after[name]}


def share(owners: dict[str, str], replica: str) -> set[str]:
    hosts = {name for name, owner in owners.items() if owner == replica}
    assert hosts
    return hosts


def test_a_join_and_a_leave_move_one_share_and_wait_for_no_timeout(start_cluster):
    # A session far longer than any wait in this test: only a hand-over can move the hosts in time.
    cluster = start_cluster(session_timeout="5m")
    cluster.add(*(host(f"h{number}", 2) for number in range(120)))
    gang = cluster.submit("gang", 2, count=100)
    among_three, first_epoch = cluster.owners(), cluster.ok("GET", "/v1/cluster")["epoch"]

    cluster.start("r4")
    cluster.settle()
    among_four, ring = cluster.owners(), cluster.ok("GET", "/v1/cluster")
    assert moved(among_three, among_four) == share(among_four, "r4")
    assert ring["epoch"] > first_epoch

    leaver = ring["coordinator"]
    cluster.terminate(leaver)
    cluster.settle()
    assert cluster.replicas[leaver].exit_status == 0
    assert moved(among_four, cluster.owners()) == share(among_four, leaver)

    assert cluster.read("gang").hosts == gang.hosts
    assert len(cluster.submit("rest", 2, count=20).hosts) == 20
    assert cluster.submit("more").outcome == "no_room"
    cluster.recount()
    cluster.release_all()


def test_a_killed_coordinators_hosts_are_never_called_absent_and_come_back_to_it(own_cluster):
    cluster = own_cluster
    cluster.add(*(host(f"h{number}", 2) for number in range(60)))
    gang = cluster.submit("gang", count=60, strategy="spread")
    before, victim = cluster.owners(), cluster.ok("GET", "/v1/cluster")["coordinator"]

    cluster.kill(victim)
    # This needs every free core, the dead replica's too. Until they are taken over it may only be put off.
    assert len(cluster.submit_until_answered("rest", count=60).hosts) == 60
    cluster.settle()

    assert moved(before, cluster.owners()) == share(before, victim)
    assert cluster.ok("GET", "/v1/cluster")["coordinator"] in cluster.live
    assert cluster.read("gang").hosts == gang.hosts

    cluster.start(victim)
    cluster.settle()
    assert cluster.owners() == before
    assert cluster.submit("more", via=victim).outcome == "no_room"
    cluster.recount()
    cluster.release_all()
