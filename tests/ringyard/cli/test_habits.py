"""What a user of kubectl expects: help, completion, selectors, watching, and silence in a pipe."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys

import pytest

from ringyard.cli.main import run
from tests.support.cluster import host
from tests.support.commands import all_commands, parse

COMMAND = [sys.executable, "-m", "ringyard"]


@pytest.mark.parametrize(("path", "command"), [pytest.param(*each, id=" ".join(each[0])) for each in all_commands()])
def test_every_help_has_an_example_that_parses(path, command, capsys):
    assert run([*path, "--help"]) == 0
    shown = capsys.readouterr().out
    assert "Example: " in shown and "<bool>" not in shown and "\x1b" not in shown
    example = re.search(r"Example: .*?(ringyard .*?)(, |\n|$)", command.help)[1]
    words = shlex.split(example)[1:]
    assert words[: len(path)] == list(path)
    parse(words)


def test_every_command_has_its_place_in_the_help(capsys):
    run(["--help"])
    assert "─ Commands ─" not in capsys.readouterr().out


def completions(line, url):
    words = line.split(" ")
    asked = {"COMP_WORDS": line, "COMP_CWORD": str(len(words) - 1), "_RINGYARD_COMPLETE": "complete_bash"}
    done = subprocess.run(COMMAND, env=os.environ | asked | {"RINGYARD_URL": url}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.mark.integration
def test_a_shell_completes_commands_and_the_clusters_names(ringyard, cluster):
    cluster.add(host("gpu-1"), host("web-1"))
    ringyard("submit", "--id", "nightly", "--cpu", 1)
    assert completions("ringyard rel", cluster.urls[0]) == ["release"]
    assert completions("ringyard hosts g", cluster.urls[0]) == ["gpu-1"]
    assert completions("ringyard release ", cluster.urls[0]) == ["nightly"]
    assert completions("ringyard release ", "no url") == []


def test_hosts_are_selected_by_labels_state_or_name(ringyard, cluster):
    cluster.add(
        *(
            host(name, labels=labels)
            for name, labels in [("h1", {"zone": "a"}), ("h2", {"zone": "b"}), ("h10", {"zone": "a", "spot": "yes"})]
        )
    )
    ringyard("cordon", "h2")

    def names(*words):
        return ringyard("hosts", "-o", "name", *words).out.split()

    assert names("-l", "zone=a") == ["h1", "h10"]
    assert names("-l", "zone in (a,b)", "-l", "!spot") == ["h1", "h2"]
    assert names("--state", "cordoned") == names("h2") == ["h2"]
    assert ringyard("hosts", "-l", "zone=c") == (0, "", "No host matches.\n")
    assert ringyard("hosts", "-l", "zone in a").failed_with(2, "--selector")
    assert ringyard("hosts", "-l", "").failed_with(2, "--selector: is empty")
    assert ringyard("hosts", "h3").failed_with(1, "h3")


def test_requests_are_selected_by_tenant_or_id(ringyard, cluster):
    cluster.add(host("h1"))
    for id, tenant in (("a", "ci"), ("b", "ci"), ("a", "web")):
        ringyard("submit", "--id", id, "--tenant", tenant, "--cpu", 1)
    assert ringyard("requests", "--tenant", "ci", "-o", "name").out == "a\nb\n"
    assert [row[:2] for row in ringyard("requests", "a", "--tenant", "web").rows[1:]] == [["a", "web"]]


@pytest.fixture
def watching(ringyard):
    started = []

    def start(*words):
        started.append(subprocess.Popen([*COMMAND, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_watching_prints_only_the_rows_that_change(ringyard, cluster, watching):
    cluster.add(host("h1"), host("h2"))
    ringyard("submit", "--id", "old", "--cpu", 1, "--where", "host=h1")
    hosts, requests = watching("hosts", "--watch"), watching("requests", "-w", "-o", "json")
    assert [hosts.stdout.readline().split()[0] for _ in range(3)] == ["NAME", "h1", "h2"]
    assert json.loads(requests.stdout.readline())["id"] == "old"
    ringyard("cordon", "h2")
    assert hosts.stdout.readline().split()[:2] == ["h2", "cordoned"]
    ringyard("release", "old")
    assert json.loads(requests.stdout.readline()) == {"gone": "old", "tenant": "default"}
    requests.send_signal(signal.SIGINT)
    assert (*requests.communicate(), requests.returncode) == ("", "", 130)


def test_a_watch_ends_quietly_when_its_reader_does(ringyard, cluster, watching):
    cluster.add(host("h1"))
    hosts = watching("hosts", "--watch")
    hosts.stdout.readline()
    hosts.stdout.close()
    hosts.stdout = None
    ringyard("cordon", "h1")
    assert hosts.stderr.read() == ""


def on_a_terminal(*words, **environment):
    ours, theirs = pty.openpty()
    usual = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    with subprocess.Popen([*COMMAND, *words], stdout=theirs, stderr=subprocess.DEVNULL, env=usual | environment):
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal:
            try:
                while more := terminal.read(65536):
                    shown += more
            except OSError:
                pass  # How Linux says that the other end has closed.
    return shown.decode()


def test_no_color_is_honoured(ringyard, cluster):
    colour = re.compile(r"\x1b\[[0-9;]*3[0-8]m")
    assert colour.search(on_a_terminal("--help")) and not colour.search(on_a_terminal("--help", NO_COLOR="1"))
    assert "\x1b" in on_a_terminal("status") and "\x1b" not in on_a_terminal("status", NO_COLOR="1")
