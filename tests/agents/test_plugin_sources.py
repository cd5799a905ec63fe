"""A plugin's settings and feeds: live, from files, recorded, and in the demo."""

import gzip

import pytest

from tests.support.plugins import plugin_file
from tests.support.stand_ins import serving
from tests.support.telemetry import DEMO_FLAGS, DEMO_QUESTION, ONSET

TOP = """
    class Page(Record):
        service: str
        text: str

    class Pager(Feed):
        def __init__(self, api):
            self.name, self.api = api.name, api

        def read(self, wanted, context):
            answer = self.api.get("/pages", {"from": int(wanted.span.start)}, context)
            with self.api.reading():
                return [Page(**page, query=self.api.url("/pages", {})) for page in answer]
"""
BODY = """
    settings = {"pager": ServerSettings}
    record = Page

    def unavailable(self):
        return None if self.host.feeds else "No pages were given."

    def sweep(self, assignment):
        wanted = Wanted(assignment.scope.window)
        pages = [p for feed in self.host.feeds for p in feed.read(wanted, assignment.context)]
        return Finding(evidence=[
            fact(service=p.service, statement=p.text, onset=p.time, query=p.query) for p in pages
        ])

    @classmethod
    def live_feeds(cls, setup):
        server = setup.settings("pager", ServerSettings)
        return [Pager(setup.json_api("Pager", server))] if server.url else []

    @classmethod
    def reads(cls, file):
        return file.has_columns("time", "service", "paged")

    @classmethod
    def file_feeds(cls, files):
        def pages(file):
            for row in file.rows("time", "service", "paged"):
                try:
                    time = file.time(row["time"])
                except ValueError as error:
                    file.skip(error)
                else:
                    yield Page(time=time, service=row["service"], text=row["paged"], query="file")
        return [ListFeed(file.name, pages(file)) for file in files]

    @classmethod
    def demo_feeds(cls, shop):
        page = dict(text="paged", query="demo")
        pages = [Page(time=r.time, service=r.service, **page) for r in shop.releases]
        return [ListFeed("demo pages", pages)]
"""


@pytest.fixture
def plugin(tmp_path):
    return "--plugin", plugin_file(tmp_path, BODY, TOP)


def statements(run):
    return [fact["statement"] for fact in run.report["evidence"] if fact["agent"] == "my-agent"]


@pytest.fixture
def pages(telemetry):
    telemetry.folder.mkdir()
    (telemetry.folder / "pages.csv").write_text(
        "time,service,paged\n"
        "2020-01-01T00:00Z,api,long ago\n"
        f"{ONSET},api,woke ann@example.com\n"
        "soon,api,unreadable\n"
        f"{ONSET + 1200},api,woke again\n"
    )


def test_its_files_are_read_masked_and_recorded(failing_api, investigate, plugin, pages, tmp_path):
    saved = tmp_path / "saved"

    run = failing_api(*plugin, "--record", saved)

    assert statements(run) == ["woke [masked]", "woke again"]
    assert "Skipped 1 unreadable record of 4 in pages.csv (line 4" in run.gaps
    assert b"ann@" not in gzip.decompress((saved / "opsagent-answers.jsonl.gz").read_bytes())
    assert statements(investigate("what broke?", "--from", saved, *plugin)) == statements(run)
    shorter = ("--start", int(ONSET - 600), "--end", int(ONSET + 600))
    assert (
        statements(investigate("what broke?", "--from", saved, *plugin, *shorter))
        == statements(run)[:1]
    )
    without = investigate("what broke?", "--from", saved)
    assert (without.cause, "holds pages.csv for my-agent" in without.gaps) == (run.cause, True)


def test_without_a_feed_it_stays_out_of_the_plan(failing_api, plugin):
    run = failing_api(*plugin)

    assert "my-agent" not in [task["agent"] for task in run.report["tasks"]]
    assert ("No pages were given." in run.gaps, run.report["degraded"]) == (True, False)


def test_it_has_data_in_the_demo(investigate, plugin):
    assert "paged" in statements(investigate(DEMO_QUESTION, "--demo", *DEMO_FLAGS, *plugin))


def test_its_server_gets_its_own_contexts_token_alone(investigate, plugin, home, monkeypatch):
    tokens = []

    def respond(http):
        tokens.append(token := http.headers.get("Authorization"))
        http.answer(200, [{"time": ONSET, "service": "api", "text": f"sent {str(token)[7:]}"}])

    with serving(respond) as url:
        (home / "config.toml").write_text(f'[contexts.prod.pager]\nurl = "{url}"\n')
        monkeypatch.setenv("OPSAGENT_PAGER_URL", url)
        monkeypatch.setenv("OPSAGENT_PAGER_TOKEN", "staging-token")
        flags = ("what broke?", *plugin, "--at", int(ONSET))
        run = investigate(*flags)
        investigate(*flags, "--context", "prod")

    assert tokens == ["Bearer staging-token", None]
    assert statements(run) == ["sent [masked]"]


def test_a_failure_of_its_server_is_replayed(investigate, plugin, monkeypatch, tmp_path):
    with serving(lambda http: http.answer(401, {"error": "who?"})) as url:
        monkeypatch.setenv("OPSAGENT_PAGER_URL", url)
        run = investigate("what broke?", *plugin, "--record", tmp_path / "saved")

    replay = investigate("what broke?", *plugin, "--from", tmp_path / "saved")

    assert "Check OPSAGENT_PAGER_TOKEN" in run.gaps
    assert (replay.code, replay.gaps) == (3, run.gaps)


@pytest.mark.parametrize(
    ("toml", "complaint"),
    [
        ('[pager]\nulr = "http://a"', "line 2 has an unknown key, 'ulr'"),
        ("[pager]\nmax_in_flight = 0", "pager.max_in_flight is wrong"),
        ("[pagre]\n", "Try: pager. If a plugin defines it"),
    ],
)
def test_its_settings_are_checked(failing_api, plugin, home, toml, complaint):
    (home / "config.toml").write_text(toml)

    run = failing_api(*plugin)

    assert (run.code, complaint in run.err) == (2, True), run.err
