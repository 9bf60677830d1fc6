"""What holds of every page without a cluster."""

import inspect
import re

import pytest

from ringyard import AsyncClient
from tests.e2e.manual.pages import PAGES, REPOSITORY, ringyard_calls
from tests.support.commands import ROOT, parse

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_its_commands_and_flags_exist(page):
    for words in ringyard_calls(page):
        parse(words)


def test_commands_are_found_and_a_wrong_flag_is_noticed():
    assert ["release", "train"] in ringyard_calls(REPOSITORY / "docs/guides/getting-started.md")
    with pytest.raises(Exception, match="--cores"):
        parse(["submit", "--cores", "2"])


@every_page
def test_its_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_files_that_contributors_are_sent_to_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (REPOSITORY / "CONTRIBUTING.md").read_text())
    sources = [path.as_posix() for folder in REPOSITORY.glob("[a-z]*/") for path in folder.rglob("*")]
    assert [name for name in named if not any(f"/{name}" in path for path in sources)] == []


def unmentioned(names, page, form):
    text = (REPOSITORY / page).read_text()
    return [name for name in names if not re.search(form.format(re.escape(name)), text)]


def test_the_references_are_whole():
    methods = [name for name, _ in inspect.getmembers(AsyncClient, inspect.isfunction) if not name.startswith("_")]
    flags = [parameter.opts[0] for parameter in ROOT.commands["serve"].params]
    assert unmentioned([page.name for page in PAGES if page.name != "README.md"], "README.md", r"[(/]{}\)") == []
    assert unmentioned(ROOT.commands, "docs/reference/cli.md", r"`{}\b") == []
    assert unmentioned(methods, "docs/reference/client.md", r"`{}\(") == []
    assert unmentioned(flags, "docs/reference/running.md", r"`{}`") == []
