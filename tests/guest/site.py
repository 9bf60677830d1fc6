"""Ringyard in the guest: its API, called with curl, and an agent under the shipped unit."""

import json
import shlex
import uuid

ENDED = ("succeeded", "failed")
HOST = "guest"
AUTHORITY = "/srv/checkout/deploy/secrets/ca.crt"
MAKE_SECRETS = "cd /srv/checkout; rm -rf deploy/secrets; deploy/make-secrets.sh deploy/secrets"


class Api:
    def __init__(self, guest, url, token="", authority=""):
        self.guest, self.url = guest, url
        self._options = ["--header", f"Authorization: Bearer {token}", "--cacert", authority] if token else []

    def attempt(self, method, path, body=None):
        """The status, which is 0 if nothing answers, and the body."""
        words = ["curl", "--silent", "--max-time", "60", "--write-out", "\n%{http_code}", "--request", method]
        words += [*self._options, *(["--json", json.dumps(body)] if body else []), self.url + path]
        text, _, status = self.guest.attempt(shlex.join(words)).stdout.rpartition("\n")
        return int(status), json.loads(text) if text.startswith("{") else text

    def call(self, method, path, body=None):
        status, reply = self.attempt(method, path, body)
        assert 200 <= status < 300, (method, path, status, reply)
        return reply

    def find(self, path):
        """Empty until it can be read."""
        status, reply = self.attempt("GET", path)
        return reply if status == 200 else {}

    def wait_until_ready(self):
        self.guest.eventually(lambda: self.attempt("GET", "/readyz")[0] == 200)

    def wait_for_replicas(self, count):
        self.guest.eventually(lambda: len(self.find("/v1/cluster").get("replicas", ())) == count)

    def check_that_a_job_runs(self):
        job = self.start({"command": ["echo", "hello"]})
        assert (job.end()["state"], job.log()) == ("succeeded", "hello\n")

    def start(self, run, tenant="default", cpu=0.25, memory="64Mi"):
        document = {"id": uuid.uuid4().hex[:8], "tenant": tenant, "resources": {"cpu": cpu, "memory": memory}}
        self.call("POST", "/v1/requests", document | {"run": run})
        return Job(self, document["id"], tenant)


class Job:
    """A request with one instance that runs."""

    def __init__(self, api, id, tenant):
        self._api, self._id, self._tenant = api, id, tenant

    def _path(self, action=""):
        return f"/v1/requests/{self._id}{action}?tenant={self._tenant}"

    def status(self):
        return next(iter(self._api.call("GET", self._path()).get("jobs", ())), {})

    def end(self):
        return self._api.guest.eventually(lambda: (status := self.status()).get("state") in ENDED and status)

    def log(self):
        return self._api.find(self._path("/log")).get("text", "")

    def logged(self, text):
        def probe():
            if text in (log := self.log()):
                return log
            assert (status := self.status()).get("state") not in ENDED or text in self.log(), (status, log)
            return None

        return self._api.guest.eventually(probe)

    def resize(self, **resources):
        self._api.call("POST", self._path("/resize"), {"member": "main", "resources": resources})

    def release(self):
        self._api.call("DELETE", self._path())


def start_agent(guest, **settings):
    """As docs/reference/agent.md says. An agent that already has these settings goes on."""
    script = """
        cd /srv/checkout
        cat >/tmp/agent.env
        cmp --silent /tmp/agent.env /etc/ringyard/agent.env || systemctl stop ringyard-agent || true
        install -D -m 600 /tmp/agent.env /etc/ringyard/agent.env
        systemctl is-active --quiet ringyard-agent && exit
        install -m 644 deploy/systemd/ringyard-agent.service /etc/systemd/system/
        systemctl enable --now ringyard-agent
    """
    settings = {"agent_work": "true"} | settings
    guest.run(script, "".join(f"RINGYARD_{name.upper()}={value}\n" for name, value in settings.items()))
