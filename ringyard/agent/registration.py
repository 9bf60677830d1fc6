"""Keep the cluster's description of this host in line with the machine."""

import asyncio
import shutil

from msgspec import structs

from ringyard import ApiError, AsyncClient, Host
from ringyard.agent.description import Findings, findings_of, is_described, merge
from ringyard.agent.engines import Engine, parse_images
from ringyard.agent.hardware import Hardware, find_gpus, find_hardware
from ringyard.agent.job_folder import load, save
from ringyard.agent.programs import output_of
from ringyard.agent.settings import AgentSettings
from ringyard.agent.troubles import Troubles, log
from ringyard.inventory.units import MACHINE_ID_LABEL
from scheduler.amounts import GPU, GPU_MEMORY
from scheduler.jobs import ENGINE_LABEL, TENANTS_LABEL, WORKER_LABEL


class Registration:
    def __init__(self, client: AsyncClient, settings: AgentSettings, troubles: Troubles) -> None:
        self._client, self._settings, self._troubles = client, settings, troubles
        self._path = settings.data / "findings"
        self._own = load(self._path, Findings) or Findings()
        self._found = self._own
        self._overruled: dict[str, object] = {}
        self.due = asyncio.Event()
        """Set when the cluster may lack this host."""
        self.hardware: Hardware = find_hardware(settings.disk, ())
        self.engine: Engine | None = None

    async def survey(self) -> None:
        """What a tool found stands while the tool is silent."""
        gpus, images = None, None
        with self._troubles.outlasting("GPUs", calls_cluster=False):
            gpus = await find_gpus()
        for engine in [self.engine] if self.engine else map(Engine, filter(shutil.which, self._settings.engines)):
            with self._troubles.outlasting(f"images of {engine.name}", calls_cluster=False):
                images, self.engine = parse_images(await output_of(engine.list_images())), engine
                break
        self.hardware = find_hardware(self._settings.disk, self.hardware.gpus if gpus is None else gpus)
        if images is None and any(map(shutil.which, self._settings.engines)):
            images = self._found.images
        found = findings_of(self.hardware, self._labels(), images or ())
        if gpus is None:
            known = {name: amount for name, amount in self._found.resources.items() if name in (GPU, GPU_MEMORY)}
            found = structs.replace(found, resources=found.resources | known, cells=self._found.cells)
        self._found = found

    async def join(self) -> None:
        """Pin all calls to the cluster's ledger. Raises, and leaves them failing, if that is not this agent's."""
        path = self._settings.data / "ledger"
        identity, remembered = await self._client.get_identity(self._settings.name), load(path, str) or ""
        identity.require_successor_of(remembered)
        if identity.ledger != remembered:
            save(path, identity.ledger)
        await self._client.pin_ledger(identity)

    async def register(self) -> None:
        """The write holds only if nobody else has written since the read."""
        await self.join()
        while True:
            host = await self._standing()
            description, own = merge(host, self._own, self._found)
            revision = host.revision if host else "none"
            if is_described(host, description):
                break
            try:
                await self._client.put_host(self._settings.name, description, if_revision=revision)
            except ApiError as error:
                if error.code != "changed":
                    raise
            else:
                log.info("%s the host %s", "described" if host else "registered", self._settings.name)
                break
        if own != self._own:
            self._own = own
            save(self._path, own)
        self._mention_overruled(description["resources"] | description["labels"])

    async def _standing(self) -> Host | None:
        try:
            return await self._client.get_host(self._settings.name)
        except ApiError as error:
            if error.code != "not_found":
                raise
            return None

    def _labels(self) -> dict[str, str]:
        work = self._settings.work
        labels = {
            MACHINE_ID_LABEL: self.hardware.machine_id,
            WORKER_LABEL: "true" if work else "",
            TENANTS_LABEL: ",".join(self._settings.served) if work else "",
            ENGINE_LABEL: self.engine.name if work and self.engine else "",
        }
        return {key: value for key, value in labels.items() if value} | self._settings.labels

    def _mention_overruled(self, standing: dict[str, object]) -> None:
        for name, found in {**self._found.resources, **self._found.labels}.items():
            if standing.get(name) not in (found, self._overruled.get(name)):
                log.info("%s is %s here; keeping %s, which was set on the host", name, found, standing.get(name))
        self._overruled = standing
