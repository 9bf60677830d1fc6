"""A replica's part in backups, restores and audits, wired together."""

from coordinator.backup.exports import Exports
from coordinator.backup.restores import Restores
from coordinator.backup.shards import Shards
from coordinator.context import Context


class Backups:
    def __init__(self, context: Context) -> None:
        shards = Shards(context)
        self.exports = Exports(context, shards)
        self.restores = Restores(context, shards)
