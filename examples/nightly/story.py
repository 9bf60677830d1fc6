"""Nightly jobs wait for an overloaded database and for DNS, while other work goes on, and then start by themselves.

Start a cluster with `ringyard up`, then run: python examples/nightly/story.py
It removes all that it added. Everything stays on loopback.
"""

import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from outside import Database, NameServer, started

from ringyard import Client

HOSTS = ("story-1", "story-2")
JOBS = ("test-1", "test-2", "test-3")
PATIENCE_SECONDS = 60


def ringyard(*words, text=None):
    print(f"$ ringyard {' '.join(words)}", flush=True)
    subprocess.run([sys.executable, "-m", "ringyard", *words], input=text, text=True, check=True)


def until(test):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not test():
        if time.monotonic() > deadline:
            sys.exit("The story has not gone on as it should.")
        time.sleep(0.05)


def tell(client, cleanup):
    database, names = started(Database()), started(NameServer())
    bundle = Path(__file__).with_name("bundle.yaml").read_text()
    bundle = bundle.replace(":7480", f":{database.server_address[1]}").replace(":7453", f":{names.server_address[1]}")

    def submit(id, tenant, **fields):
        cleanup.callback(client.release, id, tenant=tenant)
        return client.submit({"id": id, "tenant": tenant, "where": {"host": HOSTS}, **fields})

    def jobs():
        return [client.get_request(id, tenant="nightly") for id in JOBS]

    def show(requests):
        for request in requests:
            outcome = request.instances[0].host if request.instances else request.raw.get("detail")
            print(f"  {request.id}: {request.state}: {outcome}")

    def show_them_held_by(policy, other_work):
        until(lambda: all(policy in job.raw.get("detail", "") for job in jobs()))
        show([*jobs(), submit(other_work, "shop", resources={"cpu": 1, "memory": "1Gi"})])

    print("1. Two hosts, and a bundle that says what nightly jobs need.")
    for host in HOSTS:
        cleanup.callback(client.delete_host, host)
        client.put_hosts([{"name": host, "resources": {"cpu": 8, "memory": "16Gi"}}])
    ringyard("apply", "-f", "-", text=bundle)
    cleanup.callback(ringyard, "apply", "--delete", "-f", "-", text=bundle)

    print("\n2. The database is overloaded when the nightly jobs arrive.")
    database.running_queries = 250
    until(lambda: client.get_probe("db-queries").status.value == 250)
    for id in JOBS:
        submit(id, "nightly", profile="nightly-test", wait="8h")
    show_them_held_by("database-not-overloaded", other_work="web-1")

    print("\n3. DNS goes down, and then the database recovers.")
    names.works = False
    until(lambda: client.get_probe("dns").status.state == "failed")
    database.running_queries = 12
    show_them_held_by("dns-works", other_work="web-2")
    ringyard("probes")

    print("\n4. DNS comes back. Nobody submits anything again.")
    names.works = True
    until(lambda: all(job.state == "placed" for job in jobs()))
    show(jobs())
    print("\n5. Cleaning up.")


if __name__ == "__main__":
    with Client() as client, ExitStack() as cleanup:
        tell(client, cleanup)
