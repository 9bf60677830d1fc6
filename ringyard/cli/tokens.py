"""The commands for tokens. They work on the file, and replicas notice the change."""

from pathlib import Path
from typing import Annotated

import typer

from ringyard.api.roles import Role
from ringyard.cli import output
from ringyard.cli.options import Format, Output
from ringyard.server.access.tokens import TokenEntry, check_entry, editing_tokens, hash_token, new_token, read_tokens
from scheduler.model.errors import InUse, NotFound
from scheduler.model.names import check_name

_File = Annotated[
    Path, typer.Option("--tokens", envvar="RINGYARD_TOKENS", metavar="FILE", help="The file that replicas are given.")
]
_Name = Annotated[str, typer.Argument(metavar="NAME", help="What the token is called in lists and logs.")]


def create(
    name: _Name,
    role: Annotated[Role, typer.Option(help="What its holder may do.")],
    tokens: _File,
    tenant: Annotated[str | None, typer.Option(help="A submitter's or an executor's tenant.")] = None,
    host: Annotated[str | None, typer.Option(help="An agent's host.")] = None,
) -> None:
    """Make a token and print it, once. The file keeps only its hash.

    Example: ringyard token create ci --role submitter --tenant ci --tokens tokens
    """
    token = new_token()
    entry = TokenEntry(name=check_name(name, "NAME"), role=role, tenant=tenant, host=host, sha256=hash_token(token))
    check_entry(entry, "--")
    with editing_tokens(tokens) as entries:
        if any(each.name == name for each in entries):
            raise InUse(f"{tokens} already has a token named {name}; revoke it, or choose another name")
        entries.append(entry)
    output.say(token)


def list_tokens(tokens: _File, form: Output = Format.TABLE) -> None:
    """List the tokens' names and roles.

    Example: ringyard token list --tokens tokens
    """
    items = [{"name": e.name, "role": e.role, "tenant": e.tenant, "host": e.host} for e in read_tokens(tokens)]
    if form is Format.JSON:
        output.print_json({"items": items})
    else:
        rows = [[value or "" for value in item.values()] for item in items]
        output.print_table(["NAME", "ROLE", "TENANT", "HOST"], rows)


def revoke(name: _Name, tokens: _File) -> None:
    """Take a token out of the file.

    Example: ringyard token revoke ci --tokens tokens
    """
    with editing_tokens(tokens) as entries:
        kept = [entry for entry in entries if entry.name != name]
        if len(kept) == len(entries):
            raise NotFound(f"{tokens} has no token named {check_name(name, 'NAME')}")
        entries[:] = kept
    output.say(f"revoked {name}")


def register(app: typer.Typer) -> None:
    group = typer.Typer(
        help="Make, list and revoke the tokens in a file.\n\n"
        "Example: ringyard token create ops --role admin --tokens tokens"
    )
    group.command()(create)
    group.command("list")(list_tokens)
    group.command()(revoke)
    app.add_typer(group, name="token")
