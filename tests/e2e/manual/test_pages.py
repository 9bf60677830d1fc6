"""What holds of every page without a cluster."""

import inspect
import re

import pytest

from ringyard import AsyncClient
from ringyard.api.replies import CODES
from ringyard.api.requests import RequestBody
from scripts import write_reference
from tests.e2e.manual.pages import PAGES, REPOSITORY, ringyard_calls
from tests.support.commands import parse

SOURCES = ("ring", "scheduler", "coordinator", "ringyard", "chaos", "bench", "deploy", "bundles", "examples", "scripts")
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


def is_broken(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or bool(anchor and anchor not in anchors(target))


@every_page
def test_its_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if is_broken(link, page)] == []


def test_the_pages_that_other_files_name_exist():
    files = [path for folder in SOURCES for path in (REPOSITORY / folder).rglob("*") if path.is_file()]
    texts = b"\n".join(path.read_bytes() for path in files if path.suffix != ".pyc")
    links = {link.decode() for link in re.findall(rb"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", texts)}
    assert "docs/reference/deploy.md" in links
    assert [link for link in links if is_broken(link, REPOSITORY / "README.md")] == []


@pytest.mark.parametrize("page", write_reference.PAGES, ids=lambda page: page.name)
def test_its_generated_tables_are_current(page):
    text = page.read_text()
    assert text == write_reference.regenerated(text), "run `make docs`"
    stale = re.sub(r"\| `(release|DELETE) .*\n", "", text)
    assert stale != write_reference.regenerated(stale) == text


def test_the_files_that_contributors_are_sent_to_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (REPOSITORY / "CONTRIBUTING.md").read_text())
    sources = [path.as_posix() for folder in REPOSITORY.glob("[a-z]*/") for path in folder.rglob("*")]
    assert [name for name in named if not any(f"/{name}" in path for path in sources)] == []


def unmentioned(names, page, form):
    text = (REPOSITORY / page).read_text()
    return [name for name in names if not re.search(form.format(re.escape(name)), text)]


def test_the_references_are_whole():
    methods = [name for name, _ in inspect.getmembers(AsyncClient, inspect.isfunction) if not name.startswith("_")]
    assert unmentioned([page.name for page in PAGES if page.name != "README.md"], "README.md", r"[(/]{}\)") == []
    assert unmentioned(methods, "docs/reference/client.md", r"`{}\(") == []
    assert unmentioned(RequestBody.__struct_fields__, "docs/reference/requests.md", "`{}`") == []
    assert unmentioned(set(CODES) - {"dependency"}, "docs/reference/api.md", "`{}`") == []
