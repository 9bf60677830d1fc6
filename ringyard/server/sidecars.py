"""What runs beside a replica and reaches the outside world, and so is no part of a simulation."""

import math

from coordinator.replica import Replica
from ring.tasks import gather_all
from ringyard.managed.copy import Terms
from ringyard.managed.plugins import ManagedPlugins
from ringyard.probes.runner import ProbeRunner
from ringyard.probes.secrets import Secrets
from ringyard.probes.web import open_session
from ringyard.server.duties import Duties
from ringyard.server.plugin_calls import PluginCalls
from ringyard.server.settings import Settings, ZooKeeperAddress

_LEASE_SHARE = 2 / 3
"""A client pings at every third of its session, so ZooKeeper may end one this soon after a pause began."""
_LEAST_LEASE_SECONDS = 1.0


async def run_sidecars(replica: Replica, settings: Settings) -> None:
    """Until cancelled."""
    lease = math.inf  # On the embedded store, a replica that is paused keeps its office.
    if isinstance(settings.store_address(), ZooKeeperAddress):
        lease = max(_LEASE_SHARE * settings.session_timeout, _LEAST_LEASE_SECONDS)
    async with open_session() as session:
        duties = Duties(replica)
        probes = ProbeRunner(replica, duties, session, Secrets(settings.secrets_dir, settings.secret_env))
        plugins = ManagedPlugins(replica, duties, Terms(settings.plugins_dir, lease))
        await gather_all([duties.run(probes.duty, plugins.duty), PluginCalls(replica).run()])
