import sys
from pathlib import Path

import pytest

from tests.deploy.tools import DEPLOY, attempt

pytestmark = pytest.mark.deploy


def test_systemd_finds_no_fault_in_the_agents_unit(tmp_path):
    unit = tmp_path / "ringyard-agent.service"
    text = (DEPLOY / "systemd" / unit.name).read_text()
    unit.write_text(text.replace("=/opt/ringyard/bin/", f"={Path(sys.executable).parent}/"))

    # An unknown key is only a warning, so any line about this unit counts.
    verified = attempt("systemd-analyze", "verify", "--man=no", unit)
    assert verified.returncode == 0 and "ringyard" not in verified.stdout + verified.stderr, verified
