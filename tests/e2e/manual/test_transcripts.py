"""Follow each page on a cluster of its own, as a reader would."""

import re
import shlex
import subprocess

import pytest

from ringyard.cli.main import run
from tests.e2e.manual.pages import REPOSITORY, blocks, listed_commands, transcript
from tests.support.up import running_up

DOCS = REPOSITORY / "docs/reference"
TUTORIALS = ["../guides/getting-started.md", "requests.md", "operations.md"]


@pytest.fixture
def terminal(tmp_path, monkeypatch, capsys):
    for folder in ("examples", "bundles"):
        (tmp_path / folder).symlink_to(REPOSITORY / folder)
    monkeypatch.chdir(tmp_path)
    with running_up(tmp_path / "data") as up:
        monkeypatch.setenv("RINGYARD_URL", up.url)

        def type_in(line):
            if line.startswith("ringyard "):
                return run(shlex.split(line, comments=True)[1:]), "".join(capsys.readouterr())
            done = subprocess.run(["sh", "-c", on_port(line, up.port)], capture_output=True, text=True)
            return done.returncode, done.stdout + done.stderr

        type_in.port = up.port
        yield type_in


def on_port(text, port):
    return re.sub(r":740([0-2])\b", lambda match: f":{port + int(match[1])}", text)


def pattern(shown):
    """Columns may be wider, any replica may answer, and `...` is any text."""
    parts = (
        re.sub(r"\br[123]\b", r"r\\d", re.escape(" ".join(part.split(" ")))) for part in shown.strip().split("...")
    )
    return re.compile(r"\s*" + re.sub(r"(\\ )+", " +", ".*".join(parts)))


def follow(terminal, steps):
    assert steps
    for command, shown in steps:
        status, printed = terminal(command)
        assert bool(status) == any(re.match(r"ringyard: \w+:", line) for line in shown), (command, printed)
        assert shown or not command.startswith("curl ") or '"code"' not in printed, (command, printed)
        lines = iter(printed.splitlines())
        for line in shown:
            assert any(map(pattern(line).fullmatch, lines)), f"{command} did not print {line!r}:\n{printed}"


@pytest.mark.parametrize("name", TUTORIALS)
def test_a_page_prints_what_it_shows(name, terminal):
    follow(terminal, transcript(DOCS / name))


@pytest.mark.integration
def test_the_examples_of_the_reference_pages_work(terminal, tmp_path):
    """One cluster serves them all. Between the pages stands what each takes for granted."""

    def do(*commands):
        follow(terminal, [(command, []) for command in commands])

    def do_listed(name, but=()):
        do(*(line for line in listed_commands(DOCS / name) if not any(part in line for part in but)))

    def save(file, name, language, index=0):
        (tmp_path / file).write_text(blocks(DOCS / name, language)[index])
        return tmp_path / file

    timed = ("Conflict: ", "  fits with")  # On a busy machine the budget may cut these short.
    steps = transcript(DOCS / "explain.md")
    follow(terminal, [(command, [line for line in shown if not line.startswith(timed)]) for command, shown in steps])

    do_listed("inventory.md")
    do(f"ringyard import {save('hosts.yaml', 'inventory.md', 'yaml')}")
    do(f"ringyard adopt {save('work.csv', 'inventory.md', 'csv')}")

    (tmp_path / "more.csv").write_text("name,cpu,memory,label:gpu-model\nh[7-8],8,32Gi,a100\n")
    (tmp_path / "migrate.sh").write_text("#!/bin/sh\n")
    (tmp_path / "migrate.sh").chmod(0o755)
    do("ringyard submit --id web --count 3 --cpu 1 --where 'host in (h1,h2,h7)' --prefer host=h1")
    claim, confirm, *others = listed_commands(DOCS / "moves.md")
    do(claim, confirm, "ringyard import more.csv", "ringyard submit --cpu 1 --prefer host=h8")
    do(*(line for line in others if "--admit" not in line))  # That takes a waiter for which moves make room.

    do_listed("queue.md")
    do("ringyard submit --id train --cpu 1")
    do_listed("events.md", but=("ringyard events", "curl -N"))  # Streams do not end.

    report = blocks(DOCS / "usage.md", "python")[0]
    for number in range(3):
        exec(report.replace('run="', f'run="{number}-'), {})
    do_listed("usage.md")
    follow(terminal, transcript(DOCS / "usage.md"))

    save("chain.yaml", "policies.md", "yaml")
    do_listed("policies.md")

    bundle = save("registry.yaml", "policies.md", "yaml", 1)
    bundle.write_text(bundle.read_text().replace("registry.internal:443", f"127.0.0.1:{terminal.port}"))
    (tmp_path / "earlier.yaml").write_text(bundle.read_text().replace("< 1", "< 2"))
    do("ringyard apply -f earlier.yaml")
    follow(terminal, transcript(DOCS / "policies.md"))


def test_the_readme_and_the_samples_in_other_languages_work(terminal, tmp_path, capsys):
    typed = "".join(blocks(REPOSITORY / "README.md", "sh")).splitlines()
    here = [line for line in typed if line.startswith(("ringyard ", "curl ")) and " chaos " not in line]
    assert len(here) > 3
    (tmp_path / "shop.yaml").write_text(
        blocks(REPOSITORY / "docs/reference/requests.md", "yaml")[0].replace("shop", "other")
    )
    for line in [
        "ringyard import examples/inventory.yaml",
        "ringyard plan shop.yaml",
        *here,
        "ringyard release web big",
    ]:
        status, printed = terminal(line)
        assert status == 0 and '"code"' not in printed, (line, printed)
    exec(on_port(blocks(REPOSITORY / "docs/reference/client.md", "python")[0], terminal.port), {})
    assert re.fullmatch(r"\[('[\w-]+', ){2}'[\w-]+'\]\n", capsys.readouterr().out)
