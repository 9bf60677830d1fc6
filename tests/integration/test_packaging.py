"""The wheel and a git URL each install away from the checkout, and run the main job.

The environment starts empty, so a dependency that pyproject.toml forgets fails here. It needs a package index.
"""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.up import running_up

CHECKOUT = Path(__file__).parents[2]


def run(*command, cwd: Path) -> str:
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def environment(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    return folder


def wheel(folder: Path) -> str:
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT, cwd=folder)
    (built,) = folder.glob("ringyard-*.whl")
    return str(built)


def git_url(folder: Path) -> str:
    """A repository of the files as they are now, so that work not yet committed is tested too."""
    repository = folder / "snapshot.git"
    run("git", "init", "--bare", repository, cwd=folder)
    git = ["git", "--git-dir", repository, "--work-tree", CHECKOUT]
    run(*git, "add", ".", cwd=CHECKOUT)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    run(*git, *author, "commit", "--no-gpg-sign", "--message", "Snapshot", cwd=CHECKOUT)
    return f"git+{repository.as_uri()}"


@pytest.mark.integration
@pytest.mark.timeout(900)  # It downloads and installs every dependency.
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_places_a_gang_across_shards(source, environment, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name == "PYTHONPATH" or name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    python, ringyard = environment / "bin" / "python", environment / "bin" / "ringyard"
    pip = [sys.executable, "-m", "pip", "--python", python, "--disable-pip-version-check"]
    if ringyard.exists():
        run(*pip, "uninstall", "--yes", "ringyard", cwd=tmp_path)
    run(*pip, "install", "--no-compile", "--constraint", CHECKOUT / "constraints.txt", source(tmp_path), cwd=tmp_path)
    assert run(python, "-c", "import ringyard; print(ringyard.__file__)", cwd=tmp_path).startswith(str(environment))

    (tmp_path / "hosts.csv").write_text("name,cpu,memory\n" + "".join(f"h{number},2,8Gi\n" for number in range(30)))
    with running_up(tmp_path / "data", program=[ringyard]) as up:
        run(ringyard, "import", "hosts.csv", "--url", up.url, cwd=tmp_path)
        printed = run(ringyard, "submit", "--cpu", 2, "--count", 30, "-o", "json", "--url", up.url, cwd=tmp_path)

    gang = json.loads(printed)
    assert len({instance["host"] for instance in gang["instances"]}) == 30 and gang["route"]["coordinated"]
    assert up.exit_status == 0
