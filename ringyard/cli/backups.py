"""The commands backup, restore, accept-ledger and audit. They import late, so that other commands start quickly."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ringyard.cli import output
from ringyard.cli.failures import ExitStatus
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect, settings_from
from scheduler.model.errors import Invalid

if TYPE_CHECKING:
    from ringyard.backup.file_format import Backup

_MISPLACED_SHOWN = 20


def register(app: typer.Typer) -> None:
    for command in (backup, restore, accept_ledger, audit):
        app.command()(command)


def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Replaced only once the new backup is whole.")],
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Save the whole cluster as it stands at one moment, while it goes on working.

    Example: ringyard backup ledger.backup
    """
    from ringyard.backup import operations

    _report("Saved", file, operations.take_backup(file, settings_from(url, timeout), output.progress), form)


def restore(
    file: Annotated[Path | None, typer.Argument(metavar="FILE", help="Made by `ringyard backup`.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check the file; needs no cluster.")] = False,
    abandon: Annotated[
        bool, typer.Option("--abandon", help="Without FILE: remove what an unfinished restore wrote.")
    ] = False,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Load a backup into a cluster without hosts or requests. If it is interrupted, run it again.

    Example: ringyard restore ledger.backup --dry-run
    """
    from ringyard.backup import operations

    if abandon == (file is not None) or (abandon and dry_run):
        raise Invalid("give either a FILE to restore, or --abandon alone")
    settings = settings_from(url, timeout)
    if file is None:
        removed = operations.abandon_restore(settings, output.progress)
        if form is Format.JSON:
            output.print_json({"removed": removed})
        else:
            output.say(f"Removed {output.counted(removed, 'record')}; no restore is under way.")
        return
    with operations.opened_backup(file, output.progress) as checked:
        if not dry_run:
            operations.restore_backup(checked, settings, output.progress)
    _report("Would restore" if dry_run else "Restored", file, checked, form)


def accept_ledger(
    lost: Annotated[str, typer.Argument(metavar="LOST", help="The lost ledger's id, from an agent's or bridge's log.")],
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Go on without a backup: a lost ledger's agents and bridges join this one, and stop the work that it lacks.

    Example: ringyard accept-ledger 3f9c0a17d2b4e865
    """
    with connect(url, timeout) as client:
        identity = client.accept_ledger(lost)
    if form is Format.JSON:
        output.print_json(identity.raw)
    else:
        output.say(f"The agents and bridges of the ledger {lost} may now work under {identity.ledger}.")


def audit(
    repair: Annotated[
        bool, typer.Option("--repair", help="Set hosts', pools' and groups' counters to what the requests add up to.")
    ] = False,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Recount everything from the requests, and exit with 1 if a stored counter differs.

    It also names the placed requests that break a rule or miss a wish.

    Example: ringyard audit
    """
    from ringyard.backup import operations

    settings, repaired = settings_from(url, timeout), []
    counts, differences, misplaced = operations.audit_cluster(settings, output.progress)
    if repair and differences:
        repaired = operations.repair_cluster(differences, settings, output.progress)
        counts, differences, misplaced = operations.audit_cluster(settings, output.progress)
    if form is Format.JSON:
        found = {"differences": differences, "misplaced": misplaced}
        output.print_json(counts | found | ({"repaired": repaired} if repair else {}))
    else:
        for each in repaired:
            output.say(f"Repaired {each.kind} {each.name}.")
        for difference in differences:
            output.say(str(difference))
        for breach in misplaced[:_MISPLACED_SHOWN]:
            output.say(str(breach))
        if misplaced:
            more = f"-o json lists all {len(misplaced):,}. " * (len(misplaced) > _MISPLACED_SHOWN)
            output.say(f"{more}`ringyard defrag --restore` proposes moves for these requests.")
        output.say(f"Audited {_in_words(counts)}: {output.counted(len(differences), 'difference')}.")
    if differences:
        raise typer.Exit(ExitStatus.FAILED)


def _report(verb: str, file: Path, backup: "Backup", form: Format) -> None:
    from ringyard.backup.operations import summary

    counts = summary(backup.counts, backup.documents)
    taken_at = f"{datetime.fromtimestamp(backup.header.taken_at, UTC):%Y-%m-%dT%H:%M:%SZ}"
    if form is Format.JSON:
        facts = {"format": backup.header.format, "checksum": backup.checksum, "taken_at": taken_at}
        output.print_json(facts | counts)
    else:
        output.say(f"{verb} {_in_words(counts)}, as of {taken_at} ({file}).")


def _in_words(summary: Mapping[str, int]) -> str:
    """Hosts and requests are always named, and the rest if there are any."""
    words = []
    for plural, count in summary.items():
        if count or plural in ("hosts", "requests"):
            singular = "policy" if plural == "policies" else plural.removesuffix("s")
            words.append(f"{count:,} {singular if count == 1 else plural}".replace("_", " "))
    return f"{', '.join(words[:-1])} and {words[-1]}"
