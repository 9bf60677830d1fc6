"""The commands that run replicas, and their options.

The server is imported late, so that client commands start quickly.
"""

import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from ringyard.server.access.tokens import read_tokens
from ringyard.server.settings import HISTORY_DAYS, MAX_IN_FLIGHT, Settings, check_allowances
from scheduler.model.amounts import FOREVER, parse_duration
from scheduler.model.errors import Invalid
from scheduler.model.names import shown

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
HistoryRetention = Annotated[
    str,
    typer.Option(
        envvar="RINGYARD_HISTORY_RETENTION", metavar="DURATION", help="How long history is kept, or `forever`."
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


_HIGHEST_PORT = 65_535
_MOST_LOCAL_REPLICAS = 64


def serve(
    store: Annotated[
        str,
        typer.Option(
            envvar="RINGYARD_STORE",
            metavar="URL",
            help="zk://HOST:PORT[,HOST:PORT...]/ROOT, or sqlite:FOLDER for a replica on its own.",
        ),
    ],
    listen: Annotated[
        str, typer.Option(envvar="RINGYARD_LISTEN", metavar="HOST:PORT", help="Where clients and peers connect.")
    ] = "127.0.0.1:7400",
    name: Annotated[
        str | None, typer.Option(envvar="RINGYARD_NAME", help="The replica's name, which decides the hosts it owns.")
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(envvar="RINGYARD_ADVERTISE", metavar="URL", help="Where peers reach it, if not at --listen."),
    ] = None,
    session_timeout: Annotated[
        str,
        typer.Option(
            envvar="RINGYARD_SESSION_TIMEOUT", metavar="DURATION", help="How long a silent replica keeps its hosts."
        ),
    ] = "4s",
    solve_budget: Annotated[
        str,
        typer.Option(envvar="RINGYARD_SOLVE_BUDGET", metavar="DURATION", help="How long to search for a set's place."),
    ] = "5s",
    reservation_depth: Annotated[
        int,
        typer.Option(envvar="RINGYARD_RESERVATION_DEPTH", min=1, max=100, help="How many waiters have room reserved."),
    ] = 10,
    starving_after: Annotated[
        str,
        typer.Option(
            envvar="RINGYARD_STARVING_AFTER",
            metavar="DURATION",
            help="After this long, a waiter goes by age alone within its priority.",
        ),
    ] = "24h",
    history: Annotated[
        str | None,
        typer.Option(
            envvar="RINGYARD_HISTORY",
            metavar="URL",
            help="Keep history in postgresql://USER@HOST/DATABASE, or in sqlite:///FILE for replicas on one machine.",
        ),
    ] = None,
    history_retention: HistoryRetention = f"{HISTORY_DAYS}d",
    usage_half_life: Annotated[
        str,
        typer.Option(
            envvar="RINGYARD_USAGE_HALF_LIFE",
            metavar="DURATION",
            help="After this long, past use counts half as much in fair share. 0 counts only present use.",
        ),
    ] = "7d",
    log_level: Annotated[
        LogLevel, typer.Option(envvar="RINGYARD_LOG_LEVEL", case_sensitive=False, help="The least that is logged.")
    ] = LogLevel.INFO,
    max_in_flight: Annotated[
        int, typer.Option(envvar="RINGYARD_MAX_IN_FLIGHT", min=1, help="The work it takes on before it answers 429.")
    ] = MAX_IN_FLIGHT,
    tokens: Tokens = None,
    insecure_no_tokens: Annotated[
        bool, insecure_option("no-tokens", "Without tokens, serve other users and other machines too.")
    ] = False,
    insecure_no_tls: Annotated[bool, insecure_option("no-tls", "Speak plain HTTP beyond loopback.")] = False,
    insecure_zookeeper: Annotated[
        bool, insecure_option("zookeeper", "Beyond loopback, use ZooKeeper without credentials or TLS.")
    ] = False,
    allowed_host: Annotated[
        list[str] | None,
        typer.Option(
            envvar="RINGYARD_ALLOWED_HOST",
            metavar="NAMES",
            help="Without tokens: further names by which clients may call it.",
            rich_help_panel=SECURITY,
        ),
    ] = None,
    tls_cert: Annotated[Path | None, file_option("TLS_CERT", "Speak only HTTPS, with this PEM certificate.")] = None,
    tls_key: Annotated[Path | None, file_option("TLS_KEY", "The certificate's key.")] = None,
    tls_ca: Annotated[Path | None, file_option("TLS_CA", "The authority that signed the peers' certificates.")] = None,
    zookeeper_auth_file: Annotated[
        Path | None, file_option("ZOOKEEPER_AUTH_FILE", "Holds USER:PASSWORD. Closes the ledger to others.")
    ] = None,
    zookeeper_tls_ca: Annotated[
        Path | None, file_option("ZOOKEEPER_TLS_CA", "Use TLS to ZooKeeper, trusting this authority.")
    ] = None,
    zookeeper_tls_cert: Annotated[
        Path | None, file_option("ZOOKEEPER_TLS_CERT", "A client certificate for ZooKeeper.")
    ] = None,
    zookeeper_tls_key: Annotated[Path | None, file_option("ZOOKEEPER_TLS_KEY", "That certificate's key.")] = None,
    plugins_dir: PluginsDir = None,
    secrets_dir: SecretsDir = None,
    secret_env: SecretEnv = None,
    log_format: LogAs = LogFormat.TEXT,
    log_requests: LogRequests = False,
) -> None:
    """Run one replica until SIGTERM or Ctrl-C.

    Example: ringyard serve --store zk://127.0.0.1:2181/ringyard --listen 127.0.0.1:7401 --name r1
    """
    host, port = parse_listen(listen)
    settings = Settings(
        store,
        host,
        port,
        name,
        advertise,
        session_timeout=parse_duration(session_timeout, "--session-timeout"),
        solve_budget=parse_duration(solve_budget, "--solve-budget"),
        reservation_depth=reservation_depth,
        starving_after=parse_duration(starving_after, "--starving-after"),
        usage_half_life=parse_duration(usage_half_life, "--usage-half-life"),
        max_in_flight=max_in_flight,
        tokens=tokens,
        insecure_no_tokens=insecure_no_tokens,
        insecure_no_tls=insecure_no_tls,
        insecure_zookeeper=insecure_zookeeper,
        allowed_hosts=_names(allowed_host),
        tls_cert=tls_cert,
        tls_key=tls_key,
        tls_ca=tls_ca,
        zookeeper_auth_file=zookeeper_auth_file,
        zookeeper_tls_ca=zookeeper_tls_ca,
        zookeeper_tls_cert=zookeeper_tls_cert,
        zookeeper_tls_key=zookeeper_tls_key,
        plugins_dir=plugins_dir,
        secrets_dir=secrets_dir,
        secret_env=_names(secret_env),
        history=history,
        history_retention=_retention(history_retention),
    )

    from ringyard.server import run

    run.serve(settings, log_level=log_level.name, log_format=log_format.value, log_requests=log_requests)


def up(
    replicas: Annotated[int, typer.Option(min=1, max=_MOST_LOCAL_REPLICAS, help="How many replicas to run.")] = 3,
    port: Annotated[
        int, typer.Option(min=1, max=_HIGHEST_PORT, help="The first replica's port; the others follow it.")
    ] = 7400,
    data: Annotated[Path, typer.Option(metavar="DIR", help="Where the cluster keeps its state.")] = Path(".ringyard"),
    zookeeper: Annotated[
        bool, typer.Option("--zookeeper", help="Start a real ZooKeeper and one process per replica.")
    ] = False,
    demo: Annotated[
        bool, typer.Option("--demo", help="Load example hosts and work, to look at in the dashboard.")
    ] = False,
    history_retention: HistoryRetention = f"{HISTORY_DAYS}d",
    tokens: Tokens = None,
    plugins_dir: PluginsDir = None,
    secrets_dir: SecretsDir = None,
    secret_env: SecretEnv = None,
    log_format: LogAs = LogFormat.TEXT,
    log_requests: LogRequests = False,
) -> None:
    """Run a whole cluster on this machine until SIGTERM or Ctrl-C.

    Example: ringyard up --demo
    """
    if port + replicas - 1 > _HIGHEST_PORT:
        raise Invalid(f"--port: {replicas} replicas from port {port} would pass the highest port, {_HIGHEST_PORT}")
    allowances = plugins_dir, secrets_dir, _names(secret_env)
    check_allowances(*allowances)
    if tokens:
        read_tokens(tokens)

    from ringyard.local.up import UpOptions, run

    run(
        UpOptions(
            replicas,
            port,
            data.expanduser(),
            zookeeper,
            demo,
            *allowances,
            log_format.value,
            log_requests,
            tokens,
            history_retention=_retention(history_retention),
        ),
        say=typer.echo,
    )


def _retention(text: str) -> float:
    seconds = math.inf if text == FOREVER else parse_duration(text, "--history-retention")
    if not text[-1:].isalpha():  # Days would be taken for seconds, and nearly all would be deleted.
        raise Invalid(f"--history-retention: give a unit, as in {text}d")
    if seconds < 1:
        raise Invalid(f"--history-retention: must be at least 1s; to delete nothing, give {FOREVER}")
    return seconds


def _names(given: list[str] | None) -> tuple[str, ...]:
    return tuple(",".join(given or ()).replace(",", " ").split())


def parse_listen(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
    elif ":" in host:
        host = ""
    if not (host and port.isascii() and port.isdigit() and len(port) <= 5 and 1 <= int(port) <= _HIGHEST_PORT):
        raise Invalid(f"--listen: {shown(address)} is not HOST:PORT, such as 127.0.0.1:7400 or [::1]:7400")
    return host, int(port)
