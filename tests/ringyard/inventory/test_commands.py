"""import, export and adopt against a cluster."""

import json

from ringyard.inventory import importing
from tests.support.cluster import host


def described(cluster):
    fields = ("resources", "reserved", "overcommit", "labels", "images", "cells", "state")
    return {each["name"]: {field: each[field] for field in fields} for each in cluster.items("hosts")}


def placements(cluster):
    instances = {each["id"]: each["instances"][0] for each in cluster.items("requests")}
    return {name: (instance["host"], instance.get("gpus")) for name, instance in instances.items()}


def test_a_dry_run_shows_the_columns_and_the_changes(ringyard, cluster, save):
    cluster.add(host("same"), host("grown"), host("gone"))
    before, file = described(cluster), save("a.csv", "Host;Cores;Rack\nsame;8;\ngrown;16;r1\nnew;1,5;\n")
    status, out, _ = ringyard("import", file, "--dry-run", "--prune")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0 and described(cluster) == before
    assert {"Cores resource cpu 8", "Rack label rack r1", "add host new cpu=1.5", "remove host gone -"} < set(lines)
    assert "change host grown cpu 8 -> 16; labels.rack (none) -> r1" in lines
    assert lines[-1] == "Would import 3 hosts: 1 new, 1 changed, 1 unchanged, 1 removed."


def test_pruning_removes_only_idle_hosts_and_distrusts_a_file_that_lacks_most(ringyard, cluster, save):
    cluster.add(host("kept"), host("idle"), host("busy"), host("n@k8s", labels={"ringyard/platform": "k8s"}))
    cluster.submit("job", where={"host": "busy"})
    file, pools = save("a.csv", "name,cpu\nkept,8\nnew,8\n"), save("p.yaml", "pools: [{name: p, resources: {ip: 1}}]")
    for words, cause in (([file], "add --max-prune 1"), ([file, "--max-prune", 0], "allows 0"), ([pools], "no host")):
        status, _, err = ringyard("import", "--prune", *words)
        assert status == 2 and cause in err and described(cluster).keys() == {"kept", "idle", "busy", "n@k8s"}
    status, out, _ = ringyard("import", file, "--prune", "--max-prune", 1)
    assert status == 0 and "Kept, as it has instances: busy" in out
    assert described(cluster).keys() == {"kept", "new", "busy", "n@k8s"}


def test_a_cordon_follows_slurm_but_an_admins_stays(ringyard, cluster, save):
    ringyard("import", save("slurm.conf", "NodeName=a State=DRAIN\nNodeName=b\nNodeName=c\n"))
    cluster.ok("POST", "/v1/hosts/b/cordon")
    assert described(cluster)["a"]["state"] == "cordoned"
    ringyard("import", save("slurm.conf", "NodeName=a,b\nNodeName=c State=DOWN\n"))
    states = {name: each["state"] for name, each in described(cluster).items()}
    assert states == {"a": "ready", "b": "cordoned", "c": "cordoned"}


def test_an_import_changes_only_what_its_file_names_unless_it_replaces(ringyard, cluster, save):
    own = {"reserved": {"cpu": 1}, "overcommit": {"cpu": 2}, "images": ["ci:7"], "cells": [{"cpu": 4}, {"cpu": 4}]}
    cluster.add(host("h1", labels={"rack": "r1", "row": "a", "loaned_to": "lab"}, gpu=0, disk="1Ti") | own)
    ringyard("import", save("p.yaml", "pools: [{name: p, resources: {ip: 1, gb: 2}, where: {rack: r1}}]"))
    before, (pool,) = described(cluster)["h1"], cluster.items("pools")
    files = (
        save("a.csv", "name,cpu,disk,rack,row\nh1,16,,r2,\n"),
        save("p.yaml", "pools: [{name: p, resources: {ip: 5}}]"),
    )
    assert ringyard("import", *files)[0] == 0
    changed = {"resources": before["resources"] | {"cpu": 16}, "labels": before["labels"] | {"rack": "r2"}}
    assert described(cluster)["h1"] == before | changed
    assert [(each["resources"], each["where"]) for each in cluster.items("pools")] == [
        ({"ip": 5, "gb": 2}, pool["where"])
    ]
    assert ringyard("import", *files)[1].endswith("0 new, 2 unchanged.\n")
    status, _, err = ringyard("import", save("b.csv", "name,cpu\nnew,1\nh1,6\n"))
    assert status == 2 and "line 3: does not agree with what is stored for h1: cells" in err
    assert described(cluster) == {"h1": before | changed}
    assert ringyard("import", *files, "--replace")[0] == 0
    after = described(cluster)["h1"]
    assert (after["resources"], after["images"], after["labels"].get("loaned_to")) == ({"cpu": 16}, [], None)


def test_what_is_set_during_an_import_stays(ringyard, cluster, save, monkeypatch):
    def store_late(*arguments, store=importing.store):
        cluster.add(host("h1", labels={"late": "yes"}))
        store(*arguments)

    cluster.add(host("h1"))
    monkeypatch.setattr(importing, "store", store_late)
    assert ringyard("import", save("a.csv", "name,cpu\nh1,16\n"))[0] == 0
    after = described(cluster)["h1"]
    assert (after["resources"]["cpu"], after["labels"].get("late")) == (16, "yes")


def test_a_slurm_node_loses_the_devices_and_features_that_it_no_longer_has(ringyard, cluster, save):
    cluster.add(host("a", labels={"rack": "r1"}))
    ringyard("import", save("nodes", "NODELIST|CPUS|GRES|AVAIL_FEATURES\na|8|gpu:t4:2|ib,old\n"))
    ringyard("import", save("nodes", "NODELIST|CPUS|GRES|AVAIL_FEATURES\na|8|(null)|ib\n"))
    after = described(cluster)["a"]
    assert "gpu" not in after["resources"] and after["labels"].keys() - {"host"} == {"rack", "feature/ib"}


def test_a_cordon_follows_a_tables_state_and_outlasts_a_file_without_one(ringyard, cluster, save):
    def states_after(content):
        assert ringyard("import", save("a.csv", content))[0] == 0
        return {name: each["state"] for name, each in described(cluster).items()}

    cluster.add(host("held"))
    cluster.ok("POST", "/v1/hosts/held/cordon")
    assert states_after("name,cpu,status\na,8,offline\nheld,8,down\n") == {"a": "cordoned", "held": "cordoned"}
    assert states_after("name,cpu\na,9\n") == {"a": "cordoned", "held": "cordoned"}
    assert states_after("name,cpu,status\na,8,up\nheld,8,up\n") == {"a": "ready", "held": "cordoned"}


def test_a_nodes_taints_readiness_and_devices_follow_its_file(ringyard, cluster, save):
    def imported(effect, gpus, ready="True"):
        status = {
            "allocatable": {"cpu": "8", "nvidia.com/gpu": gpus},
            "conditions": [{"type": "Ready", "status": ready}],
        }
        spec = {"taints": [{"key": "special", "effect": effect}]}
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n"}, "spec": spec, "status": status}
        assert ringyard("import", save("n.json", json.dumps(node)))[0] == 0
        return described(cluster)["n"]

    assert imported("NoSchedule", "2")["resources"] == {"cpu": 8, "gpu": 2}
    assert cluster.submit("plain").status == 409
    assert cluster.submit("asks", where="ringyard/taints").status == 201
    assert imported("PreferNoSchedule", "2", ready="Unknown")["state"] == "cordoned"
    assert imported("PreferNoSchedule", "0")["resources"] == {"cpu": 8}
    assert cluster.submit("plain").status == 201


def test_a_row_that_only_the_cluster_refuses_stores_nothing(ringyard, cluster, save, monkeypatch):
    monkeypatch.setattr(importing, "HOSTS_IN_CALL", 2)
    cluster.add(*(host(f"h{number}", 1) for number in range(33)), host("other", 1))
    cluster.submit("small", where={"host": "other"})
    assert cluster.submit("wide", count=33).status == 201
    # A host that is part of so wide a placement cannot gain 60 devices.
    rows = "name,cpu,gpu,resource:io\nnew,1,,\nother,1,,5\nh0,1,,5\nh1,1,60,\n"
    before, pools = described(cluster), save("p.yaml", "pools: [{name: p, resources: {ip: 1}}]")
    status, _, err = ringyard("import", pools, save("a.csv", rows))
    assert status == 2 and "a.csv, line 5: host h1 cannot gain" in err
    assert described(cluster) == before and cluster.items("pools") == []


def test_an_export_restores_what_was_removed(ringyard, cluster, save, pytestconfig):
    ringyard("import", pytestconfig.rootpath / "examples/inventory.yaml")
    cluster.ok("POST", "/v1/hosts/a1/cordon")
    before = described(cluster)
    assert ringyard("export", "all.xlsx")[1] == "Exported 17 hosts and 7 pools to all.xlsx.\n"
    assert ringyard("import", save("all", ringyard("export")[1]))[1].endswith(": 0 new, 24 unchanged.\n")
    cluster.empty()
    assert ringyard("import", "all.xlsx")[0] == 0
    assert described(cluster) == before and len(cluster.items("pools")) == 7


def test_work_is_adopted_on_its_own_hosts_and_devices_once(ringyard, cluster, save):
    cluster.add(host("g1", gpu=4), host("closed"))
    cluster.ok("POST", "/v1/hosts/closed/cordon")
    file = save("w.csv", "Job,Node,CPUs,GPUs,GPU IDs,User\nany,g1,1,1,,x\ntrain,g1,2,,0 3,y\nweb,closed,8,,,z\n")
    assert ringyard("adopt", file, "--dry-run")[1].endswith("Would adopt 3 of 3.\n") and not placements(cluster)
    assert ringyard("adopt", file)[1].endswith("Adopted 3 of 3.\n")
    assert ringyard("adopt", file)[1].endswith("Adopted 0 of 3; 3 stood already.\n")
    cluster.submit("next", resources={"gpu": 1})
    expected = {"train": ("g1", [0, 3]), "any": ("g1", [1]), "web": ("closed", None), "next": ("g1", [2])}
    assert placements(cluster) == expected


def test_work_that_does_not_fit_is_named_and_stores_nothing(ringyard, cluster, save):
    cluster.add(host("g1", gpu=2), host("h2"))
    cluster.submit("taken", where={"host": "h2"})
    work = [
        {"id": "a", "host": "g1", "resources": {"cpu": 5, "gpu": 0.6}, "gpus": [1]},
        {"id": "b", "host": "g1", "resources": {"cpu": 5}},
        {"id": "c", "host": "g1", "resources": {"gpu": 0.6}, "devices": [1]},
        {"id": "d", "host": "g1", "resources": {}, "gpus": [2]},
        {"id": "e", "host": "lost", "resources": {"cpu": 1}},
        {"id": "taken", "host": "g1", "resources": {"cpu": 1}},
    ]
    status, out, err = ringyard("adopt", file := save("w.json", json.dumps(work)), "-o", "json")
    assert status == 1 and "5 of 6 cannot be adopted" in err and placements(cluster).keys() == {"taken"}
    assert {each["id"]: each["detail"] for each in json.loads(out)["work"]} == {
        "a": None,
        "b": "host g1 has 3 cpu left, not 5",
        "c": "host g1 has too little left of GPU 1",
        "d": "host g1 has no GPU 2; its GPUs are 0 to 1",
        "e": "there is no host lost",
        "taken": "the id taken stands with other content, on h2; release it, or choose another id",
    }
    assert ringyard("adopt", file, "--partial")[0] == 1 and placements(cluster).keys() == {"taken", "a"}


def test_a_bad_row_of_work_is_named_and_stores_nothing(ringyard, cluster, save):
    cluster.add(host("g1", gpu=4))
    for row, cause in (("b,g1,2,3", "line 3, column 'devices': [3]: lists 1"), ("a,g1,1,", "duplicate ids")):
        status, _, err = ringyard("adopt", save("w.csv", f"id,host,gpu,devices\na,g1,1,0\n{row}\n"))
        assert status == 2 and cause in err and not placements(cluster)
