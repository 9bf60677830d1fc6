"""The requests in examples/, placed on its inventory, with their rules checked in the reply."""

import json
from collections import Counter
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def place(ringyard, cluster):
    """Submit an example, and return its instances by member, each with its host's labels."""
    assert ringyard("import", EXAMPLES / "inventory.yaml").out == "Imported 17 hosts and 7 pools.\n"
    labels = {host["name"]: host["labels"] for host in cluster.items("hosts")}

    def submit(name):
        done, members = ringyard("submit", EXAMPLES / name, "-o", "json"), {}
        assert done.status == 0, done
        for instance in json.loads(done.out)["instances"]:
            members.setdefault(instance["member"], []).append(instance | labels[instance["host"]])
        return members

    return submit


def counts(instances, key):
    return sorted(Counter(instance[key] for instance in instances).values())


def test_the_three_tier_service_goes_to_the_zone_with_room_for_its_volumes(place, ringyard):
    members = place("three-tier.yaml")
    db, api, web = members["db"], members["api"], members["web"]
    assert {instance["zone"] for instance in db + api + web} == {"b"}
    assert counts(db, "rack") == [1, 1] and {instance["storage"] for instance in db} == {"ssd"}
    assert counts(web, "rack") == [2, 2, 2]
    assert sorted(instance["host"] for instance in api) == ["b2", "b2", "b3", "b3"]
    assert db[0]["pools"] == {"ip": "net-b", "volume": "san-b"}
    used = {pool["name"]: pool["used"] for pool in json.loads(ringyard("pools", "-o", "json").out)["items"]}
    assert used["net-b"] | used["san-b"] | used["uplink-b"] == {"ip": 12, "volume": 1000 * 2**30, "uplink_mbps": 3000}


def test_the_lab_test_stays_in_the_one_lab_that_holds_it(place):
    members = place("lab-test.yaml")
    (server,), clients = members["server"], members["client"]
    assert (server["nic"], server["pools"]) == ("100g", {"licence": "traffic-generator"})
    assert {instance["lab"] for instance in [server, *clients]} == {"west"}
    assert counts([server, *clients], "host") == [1, 1, 1, 1]


def test_each_worker_of_the_gang_has_its_gpus_in_its_cell_and_all_share_a_fabric(place):
    members = place("gpu-training.yaml")
    workers = members["worker"]
    assert counts(workers + members["launcher"], "fabric") == [5]
    assert all(each["gpus"] == [4 * each["cells"][0] + number for number in range(4)] for each in workers)
    assert len({(each["host"], *each["cells"]) for each in workers}) == 4
    assert [each["host"] for each in workers].count("gpu-2") == 2
