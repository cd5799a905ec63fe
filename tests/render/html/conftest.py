import pytest

from opsagent.domain.report import Report
from tests.support import servers
from tests.support.telemetry import DEMO_FLAGS, DEMO_QUESTION

_QUIET = (
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--no-pings", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = servers.required("chromium")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=_QUIET)
        yield chromium
        chromium.close()


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a page as a file, and checks that it makes no request and logs nothing."""
    events, pages, file = [], [], tmp_path / "page.html"

    def open_(html, **options):
        file.write_text(html, "utf-8")
        pages.append(page := browser.new_page(**options))
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(file.as_uri())
        return page

    yield open_
    for page in pages:
        page.close()
    assert set(events) == {file.as_uri()}


@pytest.fixture(scope="session")
def _reports():
    return {}


@pytest.fixture
def demo(investigate, _reports):
    def run(question=DEMO_QUESTION, scenario="pool"):
        if (key := (question, scenario)) not in _reports:
            out = investigate(question, "--scenario", scenario, *DEMO_FLAGS).out
            _reports[key] = Report.model_validate_json(out)
        return _reports[key]

    return run
