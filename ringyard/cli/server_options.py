"""Options of the commands that run replicas."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

SECURITY = "Security"


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def file_option(variable: str, meaning: str) -> Any:
    return typer.Option(envvar=f"RINGYARD_{variable}", metavar="FILE", help=meaning, rich_help_panel=SECURITY)


def insecure_option(name: str, meaning: str) -> Any:
    variable = f"RINGYARD_INSECURE_{name.upper().replace('-', '_')}"
    return typer.Option(f"--insecure-{name}", envvar=variable, help=meaning, rich_help_panel=SECURITY)


Tokens = Annotated[Path | None, file_option("TOKENS", "Ask for the tokens that `ringyard token` put here.")]
PluginsDir = Annotated[
    Path | None,
    typer.Option(
        envvar="RINGYARD_PLUGINS_DIR",
        metavar="DIR",
        help="The only folder from which a policy's command can run.",
        rich_help_panel=SECURITY,
    ),
]
SecretsDir = Annotated[
    Path | None,
    typer.Option(
        envvar="RINGYARD_SECRETS_DIR",
        metavar="DIR",
        help="The only folder whose files probes can use as secrets.",
        rich_help_panel=SECURITY,
    ),
]
SecretEnv = Annotated[
    list[str] | None,
    typer.Option(
        envvar="RINGYARD_SECRET_ENV",
        metavar="NAMES",
        help="The only environment variables that probes can use as secrets.",
        rich_help_panel=SECURITY,
    ),
]
LogAs = Annotated[
    LogFormat,
    typer.Option(
        envvar="RINGYARD_LOG_FORMAT", case_sensitive=False, help="Write log lines as text, or as one JSON object each."
    ),
]
LogRequests = Annotated[
    bool,
    typer.Option("--log-requests", envvar="RINGYARD_LOG_REQUESTS", help="Log each step of each request, with its id."),
]
