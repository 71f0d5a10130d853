"""Debian's Chromium, for tests of the console's pages and the HTML reports."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.jobs import DEADLINE_S

expect.set_options(timeout=1000 * DEADLINE_S)


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH: run make setup")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@contextlib.contextmanager
def watched_page(browser, server, width=1280, offline=False):
    """Yield a page. A script error, an error in its console, or a request elsewhere is in `page.problems`."""
    with contextlib.closing(
        browser.new_context(base_url=server, viewport={"width": width, "height": 900}, offline=offline)
    ) as tab:
        page = tab.new_page()
        page.set_default_timeout(1000 * DEADLINE_S)
        page.problems = problems = []
        page.on("pageerror", lambda error: problems.append(error.stack or str(error)))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on(
            "request", lambda to: to.url.startswith((server, "data:", "blob:")) or problems.append(to.url)
        )
        yield page
        assert problems == []


def visit(page, url):
    """Open a page of the console, and wait until its figures are on the screen."""
    page.goto(url, wait_until="commit")
    page.wait_for_selector("main[data-shown]")


def card(page, name):
    return page.get_by_role("region", name=name, exact=True)
