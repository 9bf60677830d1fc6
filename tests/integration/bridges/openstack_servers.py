"""A real Keystone, Placement and Nova API on loopback, each on SQLite."""

import getpass
import json
import os
import secrets
import subprocess
import sys
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from keystoneauth1 import adapter, exceptions, identity, session

from bench.control_plane import START_SECONDS, tool
from ringyard.local.process import LOOPBACK, PortClaims, Process, stop_all, wait_until

CHECKOUT = Path(__file__).parents[3]
_ENVIRONMENT = {"PATH": os.environ["PATH"], "HOME": "/nonexistent"}


def ini(path, **sections):
    lines = [
        f"[{name}]\n" + "".join(f"{key} = {value}\n" for key, value in each.items()) for name, each in sections.items()
    ]
    path.write_text("".join(lines))
    return path


class OpenStack:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        port = stack.enter_context(closing(PortClaims())).claim(2)
        self.auth = {
            "auth_url": f"http://{LOOPBACK}:{port}/v3",
            "username": "admin",
            "password": secrets.token_hex(8),
            "project_name": "admin",
            "user_domain_name": "Default",
            "project_domain_name": "Default",
        }
        self._session = session.Session(identity.Password(**self.auth), timeout=60)
        self.placement = self._start_placement(port + 1)
        self._start_keystone(port, f"http://{LOOPBACK}:{port + 1}")
        self._api = adapter.Adapter(self._session, service_type="placement", default_microversion="1.39")
        self._wait_for(lambda: self.call("GET", "/resource_providers"), self.placement)

    def call(self, method, path, body=None):
        reply = self._api.request(path, method, json=body)
        return reply.json() if reply.content else None

    def add_provider(self, name, *, parent=None, traits=(), aggregates=(), **inventories):
        provider = self.call("POST", "/resource_providers", {"name": name, "parent_provider_uuid": parent})["uuid"]
        sizes = {key: {"total": size} if isinstance(size, int) else size for key, size in inventories.items()}
        generation = 0
        for part, value in (("inventories", sizes), ("traits", list(traits)), ("aggregates", list(aggregates))):
            body = {"resource_provider_generation": generation, part: value}
            generation = self.call("PUT", f"/resource_providers/{provider}/{part}", body)[
                "resource_provider_generation"
            ]
        return provider

    def allocate(self, provider, **amounts):
        """As a Nova that knows nothing of Ringyard would."""
        consumer, owner = str(uuid.uuid4()), {"project_id": "p", "user_id": "u", "consumer_type": "INSTANCE"}
        body = {"allocations": {provider: {"resources": amounts}}, "consumer_generation": None, **owner}
        self.call("PUT", f"/allocations/{consumer}", body)
        return consumer

    def usage(self, provider):
        return self.call("GET", f"/resource_providers/{provider}/usages")["usages"]

    def empty(self):
        for provider in self.call("GET", "/resource_providers")["resource_providers"][::-1]:
            for consumer in self.call("GET", f"/resource_providers/{provider['uuid']}/allocations")["allocations"]:
                self.call("DELETE", f"/allocations/{consumer}")
            self.call("DELETE", f"/resource_providers/{provider['uuid']}")
        for trait in self.call("GET", "/traits?name=startswith:CUSTOM_RINGYARD_")["traits"]:
            self.call("DELETE", f"/traits/{trait}")

    def start_bridge(self, urls, *flags, **auth):
        clouds = self.folder / f"clouds-{secrets.token_hex(3)}.yaml"
        clouds.write_text(json.dumps({"clouds": {"lab": {"auth": self.auth | auth, "region_name": "one"}}}))
        command = [sys.executable, "-m", "ringyard", "bridge", "openstack", "--cloud=lab", "--poll=300ms", *flags]
        environment = {
            "OS_CLIENT_CONFIG_FILE": str(clouds),
            "RINGYARD_URL": ",".join(urls),
            "PYTHONPATH": str(CHECKOUT),
        }
        return self._start(clouds.stem, command, environment)

    @contextmanager
    def nova_api(self, providers):
        """Nova's API in the catalog, with a hypervisor for each provider, and one to a page."""
        port = self._stack.enter_context(closing(PortClaims())).claim(1)
        config = ini(
            self.folder / "nova.conf",
            DEFAULT={"transport_url": "fake:/", "service_down_time": 3600, "state_path": self.folder},
            api={"max_limit": 1},
            api_database={"connection": f"sqlite:///{self.folder}/nova_api.db"},
            database={"connection": f"sqlite:///{self.folder}/nova.db"},
            keystone_authtoken={"auth_type": "password", "interface": "public", **self.auth},
            placement={"auth_type": "password", "valid_interfaces": "public", **self.auth},
        )
        python, nodes = tool("openstack", "python"), map("=".join, providers.items())
        command = [python, "-P", Path(__file__).with_name("nova_database.py"), config, *nodes]
        subprocess.run(command, env=_ENVIRONMENT, check=True, timeout=START_SECONDS)
        files = f"{Path(python).parents[1]}/etc/nova/api-paste.ini;{config}"
        environment = {"OS_NOVA_CONFIG_FILES": files, "OS_NOVA_DISABLE_EVENTLET_PATCHING": "true"}
        nova = self._serve("nova", port, environment, module="osapi_compute")
        service = self._register("compute", f"http://{LOOPBACK}:{port}/v2.1")
        try:
            api = adapter.Adapter(self._session, service_type="compute", default_microversion="2.53")
            self._wait_for(lambda: api.get("/os-hypervisors"), nova)
            yield api
        finally:
            self._session.delete(service)
            stop_all([nova])

    def _start_placement(self, port):
        config = ini(
            self.folder / "placement.conf",
            placement_database={"connection": f"sqlite:///{self.folder}/placement.db", "sync_on_startup": True},
            keystone_authtoken={"auth_type": "password", "interface": "public", **self.auth},
        )
        return self._serve("placement", port, {"OS_PLACEMENT_CONFIG_DIR": str(config.parent)})

    def _start_keystone(self, port, placement_url):
        keys = {"key_repository": self.folder / "keys"}
        config = ini(
            self.folder / "keystone.conf",
            database={"connection": f"sqlite:///{self.folder}/keystone.db"},
            identity={"password_hash_rounds": 4},
            fernet_tokens=keys,
            fernet_receipts=keys,
        )
        url = self.auth["auth_url"]
        for words in (
            ["db_sync"],
            ["fernet_setup", f"--keystone-user={getpass.getuser()}", f"--keystone-group={os.getgid()}"],
            [
                "bootstrap",
                f"--bootstrap-password={self.auth['password']}",
                f"--bootstrap-public-url={url}",
                "--bootstrap-region-id=one",
            ],
        ):
            command = [tool("openstack", "keystone-manage"), f"--config-file={config}", *words]
            done = subprocess.run(command, env=_ENVIRONMENT, capture_output=True, text=True, timeout=START_SECONDS)
            assert done.returncode == 0, done.stdout + done.stderr
        self._wait_for(
            self._session.get_token, self._serve("keystone", port, {"OS_KEYSTONE_CONFIG_DIR": str(self.folder)})
        )
        self._register("placement", placement_url)

    def _register(self, kind, url):
        """Return the URL of the catalog's new entry."""
        keystone = self.auth["auth_url"]
        service = self._session.post(f"{keystone}/services", json={"service": {"type": kind}}).json()["service"]
        endpoint = {"service_id": service["id"], "interface": "public", "url": url, "region_id": "one"}
        self._session.post(f"{keystone}/endpoints", json={"endpoint": endpoint})
        self._session.invalidate()  # The catalog comes with the token.
        return f"{keystone}/services/{service['id']}"

    def _serve(self, name, port, environment, module="api"):
        flags = [f"--bind={LOOPBACK}:{port}", "--no-control-socket", "--timeout=0"]
        # The application would read gunicorn's arguments as its own.
        program = f"import sys; sys.argv[1:] = []; from {name}.wsgi.{module} import application"
        (self.folder / f"serve_{name}.py").write_text(program)
        command = [tool("openstack", "gunicorn"), *flags, f"--chdir={self.folder}", f"serve_{name}:application"]
        return self._start(name, command, environment)

    def _start(self, name, command, environment):
        process = Process(name, command, self.folder / f"{name}.log", _ENVIRONMENT | environment)
        process.start()
        self._stack.callback(stop_all, [process])  # Gunicorn's worker would outlive a kill.
        return process

    def _wait_for(self, call, process):
        def answers():
            with suppress(exceptions.ConnectionError, exceptions.DiscoveryFailure):
                return call()

        wait_until(answers, process.name, [process], START_SECONDS)
