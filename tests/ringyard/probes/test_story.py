"""examples/nightly, run as its first lines say."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import http
from tests.support.up import running_up

STORY = Path(__file__).parents[3] / "examples/nightly/story.py"


def test_nightly_jobs_wait_for_the_database_and_for_dns_while_other_work_goes_on(tmp_path):
    with running_up(tmp_path / "data") as up:
        environment = {**os.environ, "RINGYARD_URL": up.url}
        done = subprocess.run([sys.executable, STORY], env=environment, text=True, capture_output=True, timeout=200)
        assert done.returncode == 0, done.stdout + done.stderr
        for kind in ("hosts", "requests", "policies", "probes"):
            assert http.call(up.url, "GET", f"/v1/{kind}").body["items"] == []
    _, applied, overloaded, no_dns, recovered, _ = re.split(r"^[1-5]\. ", done.stdout, flags=re.M)
    assert "Applied: 5 created." in applied
    assert len(re.findall(r"test-\d: pending: .*database-not-overloaded", overloaded)) == 3
    assert len(re.findall(r"test-\d: pending: .*dns-works", no_dns)) == 3
    assert "web-1: placed" in overloaded and "web-2: placed" in no_dns
    assert re.search(r"dns +dns +site.dns +0.5s +failed +\d+s +no answer within 1 s", no_dns)
    assert len(re.findall(r"test-\d: placed: story-\d", recovered)) == 3
