"""systemd's own tools, working on a folder. No service manager is asked to do anything."""

import shutil

import pytest

from tests.deploy.tools import BARE_ENVIRONMENT, DEPLOY, attempt, run, tool
from tests.deploy.ways import settings_in

pytestmark = pytest.mark.deploy

UNITS = ("ringyard@.service", "ringyard-zookeeper.service")


@pytest.mark.parametrize("name", UNITS)
def test_systemd_finds_no_fault_in_a_unit_and_rates_it_confined(name, image, tmp_path):
    text = (DEPLOY / "systemd" / name).read_text()
    (tmp_path / name).write_text(text.replace("=/opt/ringyard/", f"={image.root}/opt/ringyard/"))
    unit = tmp_path / name.replace("@", "@7401")

    # An unknown key is only a warning, so any line about this unit counts.
    verified = attempt("systemd-analyze", "verify", "--man=no", unit)
    assert verified.returncode == 0 and "ringyard" not in verified.stdout + verified.stderr, verified
    run("systemd-analyze", "security", "--offline=yes", "--threshold=20", unit)


def test_the_users_that_the_units_name_are_made(tmp_path):
    (tmp_path / "etc").mkdir()
    planned = attempt("systemd-sysusers", "--dry-run", "--root", tmp_path, DEPLOY / "systemd/sysusers.conf").stderr
    for name in UNITS:
        (user,) = settings_in(DEPLOY / "systemd" / name)["User"]
        assert f"Creating user '{user}'" in planned


@pytest.fixture
def scale(tmp_path):
    """Run ringyard-scale with a systemctl that works on a folder. Returns its status, and the enabled ports."""
    units = tmp_path / "etc/systemd/system"
    units.mkdir(parents=True)
    shutil.copy(DEPLOY / "systemd/ringyard@.service", units)
    (tmp_path / "systemctl").write_text(
        f"""#!/bin/sh
        case "$1 $2" in
        is-active*) exit 3 ;;
        "enable --now" | "disable --now" | "is-enabled --quiet")
            exec {tool("systemctl")} --root "{tmp_path}" "$1" "$3" ;;
        *) exit 99 ;;
        esac
        """
    )
    (tmp_path / "systemctl").chmod(0o755)

    def scale_to(*arguments):
        path = f"{tmp_path}:{BARE_ENVIRONMENT['PATH']}"
        done = attempt(DEPLOY / "systemd/ringyard-scale", *arguments, environment={"PATH": path})
        return done.returncode, sorted(int(link.stem.split("@")[1]) for link in units.glob("*.wants/*"))

    return scale_to


def test_one_setting_changes_the_count(scale):
    assert scale(4) == (0, [7401, 7402, 7403, 7404])
    assert scale(2) == (0, [7401, 7402])
    for wrong in ([], ["65"], ["-1"], ["two"], ["08"], ["1", "2"]):
        assert scale(*wrong) == (2, [7401, 7402])
    assert scale(0) == (0, [])
