"""The commands that run a bridge to another platform."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ringyard import AsyncClient
from ringyard.cli.options import DEFAULT_URL, Timeout, Url, settings_from
from scheduler.model.amounts import parse_duration
from scheduler.model.errors import Invalid
from scheduler.model.names import check_name

_TIMEOUT = "20s"  # Outlasts a takeover. After it the bridge says what is wrong, and goes on trying.
_Name = Annotated[
    str, typer.Option(help="Ends its hosts' names, and is their label ringyard/platform. Each bridge needs its own.")
]


class _Strategy(StrEnum):
    PACK = "pack"
    SPREAD = "spread"


def kubernetes(
    kubeconfig: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Otherwise KUBECONFIG, the pod's service account, or ~/.kube/config."),
    ] = None,
    context: Annotated[str | None, typer.Option(help="A context of the kubeconfig, if not its current one.")] = None,
    name: _Name = "kubernetes",
    tenant: Annotated[str | None, typer.Option(help="The tenant of every pod. Otherwise it is the namespace.")] = None,
    strategy: Annotated[
        _Strategy | None,
        typer.Option(help="One for all pods. Otherwise groups and pods with GPUs pack, and the rest spread."),
    ] = None,
    token_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Has the token, in place of RINGYARD_TOKEN. It may be replaced at any time."),
    ] = None,
    lease_namespace: Annotated[
        str, typer.Option(help="Where the lease is kept that lets one copy of the bridge work while others stand by.")
    ] = "ringyard",
    url: Url = DEFAULT_URL,
    timeout: Timeout = _TIMEOUT,
) -> None:
    """Mirror a cluster's nodes as hosts, and bind the pods whose schedulerName is ringyard.

    Example: ringyard bridge kubernetes --context staging --name staging
    """
    from ringyard.bridges.running import restart_on_change, run_until_stopped

    with _extra("kubernetes"):
        from ringyard.bridges.kubernetes.api import Api, BadKubeconfig
        from ringyard.bridges.kubernetes.bridge import run_bridge
        from ringyard.bridges.kubernetes.requests import BridgeSettings

    platform = _platform(name)
    check_name(lease_namespace, "--lease-namespace")
    settings = BridgeSettings(None if tenant is None else check_name(tenant, "--tenant"), strategy and strategy.value)
    credentials = [Path(path) for path in (token_file, os.environ.get("RINGYARD_CA")) if path]

    async def run() -> None:
        async with _client(url, timeout, token_file) as client, Api(kubeconfig, context) as api:
            await run_bridge(api, client, platform, settings, lease_namespace)

    try:
        run_until_stopped(restart_on_change(credentials, run))
    except BadKubeconfig as error:
        raise Invalid(str(error)) from None


def openstack(
    cloud: Annotated[
        str | None, typer.Option(envvar="OS_CLOUD", help="An entry of clouds.yaml. Otherwise the OS_ variables.")
    ] = None,
    name: _Name = "openstack",
    poll: Annotated[str, typer.Option(help="How long to wait between looks at Placement.")] = "5s",
    url: Url = DEFAULT_URL,
    timeout: Timeout = _TIMEOUT,
) -> None:
    """Mirror Placement's providers as hosts, and allocate there what Ringyard places on them.

    Example: ringyard bridge openstack --cloud lab
    """
    from ringyard.bridges.running import run_until_stopped

    with _extra("openstack"):
        from ringyard.bridges.openstack.bridge import Bridge
        from ringyard.bridges.openstack.placement import BadCloud, PlacementApi

    client, platform, poll_seconds = _client(url, timeout), _platform(name), parse_duration(poll, "--poll")
    try:
        placement = PlacementApi(cloud)
    except BadCloud as error:
        raise Invalid(str(error)) from None

    async def run() -> None:
        async with client:
            await Bridge(placement, client, platform, poll_seconds).run()

    run_until_stopped(run())


def register(app: typer.Typer) -> None:
    bridges = typer.Typer(
        help="Start work on Kubernetes or OpenStack. A bridge needs an admin's RINGYARD_TOKEN.\n\n"
        "Example: ringyard bridge kubernetes"
    )
    bridges.command()(kubernetes)
    bridges.command()(openstack)
    app.add_typer(bridges, name="bridge")


@contextmanager
def _extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f"in Ringyard's checkout, run: pip install '.[{name}]'"
        raise Invalid(f"this bridge needs the module {error.name}, from the extra `{name}`; {remedy}") from None


def _client(url: str, timeout: str, token_file: Path | None = None) -> AsyncClient:
    settings = settings_from(url, timeout)
    try:
        token = token_file.read_text("utf-8-sig") if token_file else settings.token
        return AsyncClient(settings.urls, token=token, timeout=settings.timeout_seconds)
    except (OSError, ValueError) as error:
        raise Invalid(f"--token-file: {error}") from None


def _platform(name: str) -> str:
    from ringyard.bridges.hosts import check_platform

    try:
        return check_platform(name)
    except ValueError as error:
        raise Invalid(f"--name: {error}") from None
