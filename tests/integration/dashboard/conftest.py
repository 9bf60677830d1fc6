"""A tab of Debian's Chromium. Any script error or breach of the page's policy fails the test."""

import os
import shutil
from urllib.parse import urlsplit

import pytest


class Tab:
    def __init__(self, page):
        self.page, self.errors, self.calls = page, [], []
        page.on("pageerror", lambda error: self.errors.append(error))
        page.on("request", lambda request: self.calls.append(request.url))
        page.on("console", self._hear)

    def _hear(self, message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.errors.append(message.text)

    def open(self, url, address=""):
        self.page.goto(f"{url}/#/{address}")

    def shows(self, *texts, within="main"):
        for text in texts:
            self.page.locator(within).filter(has_text=text).first.wait_for()

    def button(self, name, within="body"):
        return self.page.locator(within).get_by_role("button", name=name, exact=True)

    def confirm(self, name):
        self.button(name).click()
        self.button(name, "dialog").click()

    def link(self, name):
        return self.page.locator("main").get_by_role("link", name=name, exact=True)

    @property
    def text(self):
        return self.page.inner_text("main")

    def fill(self, **values):
        for name, value in values.items():
            self.page.fill(f"[name={name}]", value)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # Only `make test-integration` installs it.

    program = shutil.which("chromium")
    assert program, "run scripts/integration/dashboard.sh"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, chromium_sandbox=os.geteuid() != 0)
        yield browser
        browser.close()


@pytest.fixture
def tab(browser):
    with browser.new_context(viewport={"width": 1360, "height": 860}) as context:
        context.set_default_timeout(45_000)
        yield (tab := Tab(context.new_page()))
    assert tab.errors == []
    assert {urlsplit(url).hostname for url in tab.calls} == {"127.0.0.1"}


@pytest.fixture
def url(cluster):
    return cluster.urls[0]
