"""Run the examples of the README and the reference pages, as a reader would."""

import re

import pytest

from tests.e2e.manual.pages import REPOSITORY, blocks, listed_commands, transcript

DOCS = REPOSITORY / "docs/reference"


@pytest.fixture
def terminal(terminal):
    terminal.start_cluster("ringyard up")
    return terminal


@pytest.mark.integration
def test_the_examples_of_the_reference_pages_work(terminal, tmp_path):
    """One cluster serves them all. Between the pages stands what each takes for granted."""

    def do(*commands):
        terminal.follow([(command, []) for command in commands])

    def do_listed(name):
        do(*listed_commands(DOCS / name))

    def save(file, name, language, index=0):
        (tmp_path / file).write_text(blocks(DOCS / name, language)[index])
        return tmp_path / file

    do("ringyard import examples/inventory.yaml")
    do_listed("inventory.md")
    do(f"ringyard import {save('hosts.yaml', 'inventory.md', 'yaml')}")
    do(f"ringyard adopt {save('work.csv', 'inventory.md', 'csv')}")

    (tmp_path / "more.csv").write_text("name,cpu,memory,label:gpu-model\nh[7-8],8,32Gi,a100\n")
    (tmp_path / "on-h8.csv").write_text("id,host,cpu\nsmall,h8,1\n")
    (tmp_path / "migrate.sh").write_text("#!/bin/sh\n")
    (tmp_path / "migrate.sh").chmod(0o755)
    do("ringyard submit --id web --count 3 --cpu 1 --where 'host in (h1,h2,h7)' --prefer host=h1")
    claim, confirm, *others = listed_commands(DOCS / "moves.md")
    do(claim, confirm, "ringyard import more.csv", "ringyard adopt on-h8.csv")
    do(*(line for line in others if "--admit" not in line))  # That takes a waiter for which moves make room.

    do_listed("queue.md")

    report = blocks(DOCS / "usage.md", "python")[0]
    for number in range(3):
        exec(report.replace('run="', f'run="{number}-'), {})
    do_listed("usage.md")
    terminal.follow(transcript(DOCS / "usage.md"))

    save("chain.yaml", "policies.md", "yaml")
    do_listed("policies.md")

    bundle = save("registry.yaml", "policies.md", "yaml", 1)
    bundle.write_text(bundle.read_text().replace("registry.internal:443", f"127.0.0.1:{terminal.port}"))
    (tmp_path / "earlier.yaml").write_text(bundle.read_text().replace("< 1", "< 2"))
    do("ringyard apply -f earlier.yaml")
    terminal.follow(transcript(DOCS / "policies.md"))


def test_the_examples_of_requests_the_readme_and_the_client_work(terminal, tmp_path, capsys):
    timed = ("Conflict: ", "  fits with")  # On a busy machine the budget may cut these short.
    steps = transcript(DOCS / "requests.md")
    terminal.follow([(command, [line for line in shown if not line.startswith(timed)]) for command, shown in steps])

    typed = "".join(blocks(REPOSITORY / "README.md", "sh")).splitlines()
    here = [line for line in typed if line.startswith(("ringyard ", "curl ")) and " chaos " not in line]
    assert len(here) > 3
    (tmp_path / "shop.yaml").write_text(blocks(DOCS / "requests.md", "yaml")[0].replace("shop", "other"))
    for line in [
        "ringyard plan shop.yaml",
        *here,
        "ringyard release web big",
    ]:
        status, printed = terminal.type(line)
        assert status == 0 and '"code"' not in printed, (line, printed)
    exec(terminal.on_its_ports(blocks(DOCS / "client.md", "python")[0]), {})
    assert re.fullmatch(r"\[('[\w-]+', ){2}'[\w-]+'\]\n", capsys.readouterr().out)
