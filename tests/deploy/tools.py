"""The outside programs that these tests run. One that is missing fails them, with how to install it."""

import os
import shutil
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
DEPLOY = CHECKOUT / "deploy"
TOOLS = Path(os.environ.get("RINGYARD_DEPLOY_TOOLS", Path.home() / ".cache/ringyard-deploy"))
HOW_TO_INSTALL = "run `sh scripts/ensure-deploy-tools.sh PYTHON`, or `make test-deploy`"

# Nothing else is inherited: no proxy, no package index, no kubeconfig, and no way to import the checkout.
BARE_ENVIRONMENT = {"PATH": f"{TOOLS / 'conda/bin'}:{os.environ['PATH']}:/usr/sbin", "HOME": "/nonexistent"}


def tool(name: str) -> str:
    found = shutil.which(name, path=BARE_ENVIRONMENT["PATH"])
    assert found, f"{name} is not installed: {HOW_TO_INSTALL}"
    return found


def attempt(program, *arguments, environment=None, **options) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [tool(str(program)), *map(str, arguments)],
        env=BARE_ENVIRONMENT | (environment or {}),
        capture_output=True,
        text=True,
        timeout=300,
        **options,
    )


def run(program, *arguments, **options) -> str:
    done = attempt(program, *arguments, **options)
    assert done.returncode == 0, f"{done.args} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout
