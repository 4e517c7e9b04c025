"""The web page and Swagger UI under a root path behind deploy/nginx.conf, and a call from another origin."""

from playwright.sync_api import expect

from tests.e2e.browser import BrowserSession
from tests.support.nginx import start_shipped_proxy
from tests.support.processes import start_server

ADMIN_KEY = "k" * 32
FETCH_KEY_NAME = """async ([url, key]) => {
    const response = await fetch(url, {headers: {Authorization: `Bearer ${key}`}});
    return [(await response.json()).name, response.headers.has("X-Request-ID")];
}"""


def test_pages_work_under_root_path_and_across_origins(home, server, browser, tmp_path):
    flags = ["--root-path", "/deltamodels", "--cors-origin", server.url]
    with (
        start_server(home.root, *flags, env={"DELTAMODELS_ADMIN_KEY": ADMIN_KEY}) as proxied_server,
        start_shipped_proxy(tmp_path, proxied_server) as url,
        browser.new_context(ignore_https_errors=True) as context,
    ):
        context.set_default_timeout(120_000)
        page = context.new_page()
        session = BrowserSession(page, url).open_route("")
        session.expected_statuses = [401]
        session.click_button("Enter a key")
        page.keyboard.type(f"{ADMIN_KEY}\n")
        expect(page.locator(".comparison-grid")).to_be_visible()
        page.goto(f"{url}/docs")
        expect(page.locator(".servers select")).to_have_value("/deltamodels")
        assert session.get_problems() == []

        page.goto(f"{server.url}/health/live")
        assert page.evaluate(FETCH_KEY_NAME, [f"{url}/v1/key", ADMIN_KEY]) == ["environment", True]
