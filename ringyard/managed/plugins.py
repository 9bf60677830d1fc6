"""The policy chain's way to the commands that this replica runs."""

import asyncio

from coordinator.policy.plugins import PluginFailed
from coordinator.replica import Replica
from ringyard.local.errors import LaunchFailed
from ringyard.managed.copy import Copy, Terms, program_in
from ringyard.server.duties import Duties, Duty
from scheduler.config import Config
from scheduler.errors import Invalid
from scheduler.policy.documents import POLICY, Policy

_LOOK_SECONDS = 0.05


class ManagedPlugins:
    def __init__(self, replica: Replica, duties: Duties, terms: Terms) -> None:
        self._context, self._duties, self._terms = replica.context, duties, terms
        self._copies: dict[tuple[str, tuple[str, ...]], Copy] = {}
        self.duty = Duty("plugins", _commands, self._keep_running)
        replica.chain.plugins.locate, replica.chain.plugins.vet = self._locate, self._vet

    def _vet(self, policy: Policy) -> None:
        """Any replica can become the coordinator, so this one's folder stands for all."""
        if policy.command:
            try:
                program_in(self._terms.folder, policy.command[0])
            except LaunchFailed as error:
                raise Invalid(f"command: {error}") from None

    async def _keep_running(self, name: str, command: tuple[str, ...]) -> None:
        self._copies[name, command] = copy = Copy(name, command, self._terms)
        try:
            await copy.run()
        finally:
            del self._copies[name, command]

    async def _locate(self, name: str, policy: Policy) -> str:
        """Waits for a copy that is starting, but not for one that has failed."""
        while self._context.coordinates:
            copy = self._copies.get((name, policy.command))
            if copy is None:
                if _commands(await self._duties.refresh()).get(name) != policy.command:
                    raise PluginFailed("was changed meanwhile")
            elif copy.url:
                return copy.url
            elif copy.trouble:
                raise PluginFailed(copy.trouble)
            await asyncio.sleep(_LOOK_SECONDS)
        raise PluginFailed("is moving to another coordinator")


def _commands(config: Config) -> dict[str, tuple[str, ...]]:
    """A change to a policy's other fields leaves its process alone."""
    return {name: policy.command for name, policy in config.of(POLICY, Policy).items() if policy.command}
