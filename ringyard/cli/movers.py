"""Carry out moves from the command line: claim the targets, let the mover work, then confirm or abort."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated

import typer

from ringyard import ApiError, Client, MoveStep, Request
from ringyard.agent.programs import tokenless_environment
from ringyard.cli import output
from ringyard.cli.options import Format
from ringyard.client import wire
from scheduler.model.errors import Invalid
from scheduler.model.names import DEFAULT_TENANT

CLAIMED, CONFIRMED, ABORTED, REFUSED, GONE = "claimed", "confirmed", "aborted", "refused", "gone"

Exec = Annotated[
    str | None,
    typer.Option(
        "--exec",
        metavar="COMMAND",
        help="A shell command that moves the work. Status 0 confirms the move, and any other aborts it. It gets "
        "RINGYARD_MOVE_ID, _TENANT, _INSTANCES, _FROM and _TO, and the request as JSON on standard input.",
    ),
]
Confirm = Annotated[bool, typer.Option("--confirm", help="Confirm at once: the work has moved, or follows by itself.")]


@dataclass
class Mover:
    """Runs the user's command for each move."""

    client: Client
    command: str | None
    confirm: bool
    quiet: bool
    results: list[dict[str, object]] = field(default_factory=list)

    @property
    def finishes(self) -> bool:
        """If not, the targets stay claimed for someone else to confirm."""
        return self.confirm or self.command is not None

    def take(self, step: MoveStep) -> str:
        """Returns the outcome."""
        try:
            claimed = self.client.move(step)
        except ApiError as error:
            return self._failed(step.tenant, step.id, error)
        return self.finish(claimed)

    def finish(self, claimed: Request) -> str:
        tenant, id = claimed.tenant, claimed.id
        if not self.finishes:
            return self._note(tenant, id, CLAIMED, describe(claimed))
        try:
            if self.command is not None and (failure := self._run(self.command, claimed)):
                self.client.abort_move(claimed)
                return self._note(tenant, id, ABORTED, failure)
            self.client.confirm_move(claimed)
        except ApiError as error:
            return self._failed(tenant, id, error)
        return self._note(tenant, id, CONFIRMED, describe(claimed))

    def _run(self, command: str, claimed: Request) -> str | None:
        """Why it failed. Names reach the command as data, never as part of its text."""
        variables = {
            "ID": claimed.id,
            "TENANT": claimed.tenant,
            "INSTANCES": " ".join(f"{move.member}/{move.index}" for move in claimed.moves),
            "FROM": " ".join(move.source for move in claimed.moves),
            "TO": " ".join(move.target for move in claimed.moves),
        }
        environment = tokenless_environment() | {f"RINGYARD_MOVE_{name}": value for name, value in variables.items()}
        sys.stdout.flush()
        try:
            ended = subprocess.run(command, shell=True, input=wire.encode(claimed.raw), stdout=2, env=environment)
        except OSError as error:
            return f"the command could not be started: {error}"
        except KeyboardInterrupt:  # The work may be at either place by now.
            output.complain(
                f"{request_name(claimed.tenant, claimed.id)} keeps both places; settle it with `ringyard move`"
            )
            raise
        return f"the command ended with status {ended.returncode}" if ended.returncode else None

    def _failed(self, tenant: str, id: str, error: ApiError) -> str:
        if error.status not in (404, 409):
            raise error
        return self._note(tenant, id, GONE if error.status == 404 else REFUSED, error.detail)

    def _note(self, tenant: str, id: str, outcome: str, detail: str) -> str:
        self.results.append({"tenant": tenant, "id": id, "outcome": outcome, "detail": detail})
        if not self.quiet:
            output.say(f"{request_name(tenant, id)}: {outcome}: {detail}")
        return outcome


def request_name(tenant: str, id: str) -> str:
    return id if tenant == DEFAULT_TENANT else f"{id} (tenant {tenant})"


def describe(request: Request) -> str:
    sources = output.some_of(move.source for move in request.moves)
    targets = output.some_of(move.target for move in request.moves)
    return f"{output.counted(len(request.moves), 'instance')} from {sources} to {targets}"


def say_how_to_finish(mover: Mover) -> None:
    claimed = [each for each in mover.results if each["outcome"] == CLAIMED]
    id, tenant = (claimed[0]["id"], claimed[0]["tenant"]) if len(claimed) == 1 else ("ID", "TENANT")
    flag = f" --tenant {tenant}" if any(each["tenant"] != DEFAULT_TENANT for each in claimed) else ""
    output.say(f"Once a request's work has moved, run `ringyard move {id}{flag} --confirm`; or give up with --abort.")


def only_one(command: str | None, confirm: bool, abort: bool = False) -> None:
    if command is not None and not command.strip():
        raise Invalid("--exec: the command is empty")
    if (command is not None) + confirm + abort > 1:
        raise Invalid(f"give only one of --exec{', --abort' * abort} and --confirm")


@contextmanager
def printing_problems(form: Format) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if form is Format.JSON:
            output.print_json(error.raw)
        raise
