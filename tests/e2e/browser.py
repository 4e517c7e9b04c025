"""A page object for the web application."""

import json
from fractions import Fraction
from urllib.parse import urlencode

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

HTTP_ERROR_PREFIX = "Failed to load resource: the server responded with a status of "


class BrowserSession:
    def __init__(self, page, url):
        self.page, self.url = page, url
        self.expected_statuses = []
        """Chromium logs every HTTP error status, so a test lists those that it expects."""
        self._errors, self._requests = [], []
        page.on("console", lambda message: message.type == "error" and self._errors.append(message.text))
        page.on("pageerror", lambda error: self._errors.append(str(error)))
        page.on("request", lambda request: self._requests.append(request.url))

    def open_route(self, route):
        self.page.goto(f"{self.url}/#/{route}")
        return self

    def get_problems(self):
        expected = tuple(f"{HTTP_ERROR_PREFIX}{status}" for status in self.expected_statuses)
        external_requests = [url for url in self._requests if not url.removeprefix("blob:").startswith(f"{self.url}/")]
        return [error for error in self._errors if not error.startswith(expected)] + external_requests

    def get_field(self, label):
        return self.page.get_by_label(label, exact=True)

    def click_button(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def click_link(self, name):
        self.page.get_by_role("main").get_by_role("link", name=name, exact=True).click()

    def drop_file(self, name, content):
        """Drop a file on the page's drop zone, as from a file manager."""
        files = self.page.evaluate_handle(
            """([name, content]) => {
                const transfer = new DataTransfer();
                transfer.items.add(new File([content], name));
                return transfer;
            }""",
            [name, content],
        )
        self.page.locator(".drop-zone").dispatch_event("drop", {"dataTransfer": files})

    def download_file(self, name):
        with self.page.expect_download() as download_file:
            self.click_button(name)
        return download_file.value.path()

    def check_accessibility(self):
        expect(self.page.locator("[aria-busy=true]")).to_have_count(0)  # Busy elements have reduced contrast.
        violations = Axe().run(self.page).response["violations"]
        serious = [violation for violation in violations if violation["impact"] in ("serious", "critical")]
        assert [(violation["id"], violation["nodes"][:3]) for violation in serious] == []
        assert self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    def get_table_rows(self, selector):
        """Return the cell texts of the rows that match `selector`. A cell with a signed amount gives only that."""
        return self.page.locator(selector).evaluate_all(
            "rows => rows.map(row => [...row.cells]"
            ".map(cell => (cell.querySelector('.signed-amount') ?? cell).textContent))"
        )


def build_predict_route(model, query, **parameters):
    return f"predict/{model}?{urlencode({'query': json.dumps(query), **parameters})}"


def parse_number(text):
    """Parse displayed `text`, such as "12.5%" or "1/3", to an exact fraction."""
    return Fraction(text.replace("−", "-").replace(",", "").strip("+=%")) / (100 if text.endswith("%") else 1)
