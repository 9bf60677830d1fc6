import asyncio
import shutil
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest

from ring import codec
from ring.sqlite import open_database
from ring.zookeeper import ZooKeeperStore
from scheduler.model.records import RULES, request_path
from scheduler.model.requests import RequestRecord
from tests.coordinator.backup.ledgers import backup_bytes, populate, stored
from tests.formats.served import Served
from tests.support.door import running_door
from tests.support.rig import Rig, running_rig
from tests.support.waiting import eventually


async def _submit_anew_with_a_token(rig, key):
    """As a replica with tokens and a history does."""
    spec = codec.from_plain((await stored(rig))[request_path(key)], RequestRecord).spec
    await rig.any.releases.release(key, None, lambda: True)
    await rig.any.router.submit(spec, lambda: True, submitted_by="ci")


async def _past_use_saved(door):
    await door.call("GET", "/v1/tenants")  # The leader catches up to answer.
    keeper = door.rig.any._past_use
    await asyncio.to_thread(eventually, lambda: not keeper._unsaved)


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """The ledger of `populate`: its embedded store, its records, and a backup."""
    folder = tmp_path_factory.mktemp("original")

    async def make():
        async with running_door(folder) as door:
            await asyncio.to_thread(populate, Served(door.url).ok)
            rig = door.rig
            await _submit_anew_with_a_token(rig, "default+alone")
            await _past_use_saved(door)
            backup = await backup_bytes(rig.any.backups.exports)
            (rules,) = await rig.any.context.store.read([RULES])
            return SimpleNamespace(folder=folder, records=await stored(rig), rules=rules.data, backup=backup)

    return asyncio.run(make())


@pytest.fixture
def original_folder(original, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(original.folder, tmp_path / "original")


@pytest.fixture
def lent(cluster):
    """The shared cluster, which is rid of documents and profiles afterwards too."""
    yield cluster
    Served(cluster.urls[0]).remove_all()


@pytest.fixture
async def full_rig(original_folder):
    async with running_rig(original_folder, 1) as rig:
        yield rig


@pytest.fixture
async def rig(tmp_path):
    async with running_rig(tmp_path) as running:
        yield running


@asynccontextmanager
async def _stopped_afterwards(rig):
    try:
        yield rig
    finally:
        for name in list(rig.replicas):
            await rig.stop(name)


@pytest.fixture(params=["sqlite", "zookeeper"])
async def bare_rig(request, tmp_path):
    """On an empty store of each kind, with no replica started yet."""
    async with AsyncExitStack() as stack:
        if request.param == "sqlite":
            database = stack.enter_context(open_database(tmp_path))
        else:
            address, root = request.getfixturevalue("zookeeper").address, f"/backup/{uuid.uuid4().hex}"
            database = SimpleNamespace(client=lambda: ZooKeeperStore(address, root, 20))
        yield await stack.enter_async_context(_stopped_afterwards(Rig(database)))


@pytest.fixture
async def either_rig(bare_rig):
    for name in ("r1", "r2", "r3"):
        bare_rig.start(name)
    await bare_rig.settle()
    return bare_rig
