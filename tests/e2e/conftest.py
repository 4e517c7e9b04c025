"""A real Chromium. Every page is checked for console errors and for requests to other hosts."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.e2e.browser import BrowserSession
from tests.support.prerequisites import report_missing_prerequisite

TIMEOUT_MS = 120_000
"""Milliseconds. A wait may include a whole training on a slow machine."""

expect.set_options(timeout=TIMEOUT_MS)


# Module scope: while Playwright runs, its event loop prevents other tests from starting one.
@pytest.fixture(scope="module")
def browser():
    executable = os.environ.get("DELTAMODELS_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        report_missing_prerequisite("Chromium was not found. Add it to PATH or set DELTAMODELS_CHROMIUM.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_page(browser):
    """A function `(server, route, **context_options)` that opens a page and returns its `BrowserSession`."""
    sessions = []

    def create_session(server, route, **options):
        context = browser.new_context(**{"viewport": {"width": 1400, "height": 900}} | options)
        context.set_default_timeout(TIMEOUT_MS)
        sessions.append(BrowserSession(context.new_page(), server.url))
        return sessions[-1].open_route(route)

    yield create_session
    for session in sessions:
        session.page.context.close()
    assert [problem for session in sessions for problem in session.get_problems()] == []
