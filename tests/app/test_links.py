"""There is no Grafana here: a link is read as Explore reads it, and its query run on the server."""

import io
import json
import re
from urllib.parse import parse_qs, urlsplit

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from opsagent.app.links import explore_link
from opsagent.cli.main import app
from opsagent.demo import shop
from opsagent.domain.report import Report
from opsagent.render.html import as_html
from opsagent.render.markdown import as_markdown
from opsagent.render.shared import safe_link
from opsagent.render.terminal import as_text
from opsagent.settings.loading import load_settings
from tests.demo.test_on_servers import NIGHT, WORLD
from tests.plugins.changes.test_prometheus import rollout
from tests.plugins.traces.readers.examples import START, as_zipkin, request
from tests.render.html.reports import SCOPE, fact, report_of
from tests.support import servers
from tests.support.exposition import micrometer_shop
from tests.support.jaeger import jaeger
from tests.support.plugins import plugin_file
from tests.support.scenes import Scenes
from tests.support.telemetry import DEMO_FLAGS, DEMO_QUESTION, seconds_from

GRAFANA = "https://grafana.test/sub"
LOGQL = 'sum by (app) (count_over_time({app="api"} [60s]))'


@pytest.fixture(autouse=True)
def _grafana(home, monkeypatch):
    monkeypatch.setenv("OPSAGENT_GRAFANA_URL", f"{GRAFANA}/")


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    with servers.prometheus(tmp_path_factory.mktemp("p"), [micrometer_shop(WORLD, NIGHT)]) as url:
        yield url


def read(link):
    """Its pane, the pane's one query, and its range in seconds."""
    params = parse_qs(urlsplit(link).query)
    assert params["schemaVersion"] == ["1"]
    [pane] = json.loads(params["panes"][0]).values()
    [query] = pane["queries"]
    assert all(isinstance(value, str) for value in (pane["datasource"], *pane["range"].values()))
    return pane, query, [int(pane["range"][end]) // 1000 for end in ("from", "to")]


def rows_behind(link, kind, api):
    _, query, (start, end) = read(link)
    assert query["datasource"] == {"type": kind}
    params = {"query": query["expr"], "start": start, "end": end, "step": 60}
    return requests.get(f"{api}/api/v1/query_range", params, timeout=60).json()["data"]["result"]


def link_to(query, **fields):
    return explore_link(fact(query=query, **fields), SCOPE, load_settings({}))


def test_each_link_runs_on_prometheus_over_the_baseline_and_the_window(investigate, prometheus):
    report = investigate(DEMO_QUESTION, "--prometheus", prometheus, *DEMO_FLAGS).report

    assert not report["degraded"]
    assert len(report["evidence"]) >= 8
    for one in report["evidence"]:
        _, query, (start, end) = read(one["link"])
        assert one["link"].startswith(f"{GRAFANA}/explore?")
        assert query["expr"] == one["query"]
        assert seconds_from(report["scope"]["baseline_start"], start) == 0
        assert seconds_from(report["scope"]["end"], end) == 0
        assert len(rows_behind(one["link"], "prometheus", prometheus)) == 1


def test_each_link_runs_on_loki(investigate, tmp_path):
    with servers.loki(tmp_path) as url:
        servers.push(url, shop.simulated_logs(WORLD, NIGHT).lines(NIGHT))
        facts = investigate(DEMO_QUESTION, "--loki", url, *DEMO_FLAGS).report["evidence"]

        assert {"log-pattern", "log-errors", "exceptions"} <= {one["signal"] for one in facts}
        for one in facts:
            assert bool(rows_behind(one["link"], "loki", f"{url}/loki")) == bool(one["during"])
            assert len(one["link"]) < 8000  # the longest request line that nginx takes by default


def test_a_release_links_to_the_query_that_shows_both_versions(investigate, tmp_path):
    scenes = Scenes()
    scenes.add()(rollout)
    with scenes.served(tmp_path, "prometheus") as url:
        run = investigate("what broke?", "--prometheus", url, "--at", scenes.onset("rollout"))
        [release] = run.facts("checkout", "change")

        shown = str(rows_behind(release["link"], "prometheus", url))

    assert "1.4.0" in shown
    assert "1.5.0" in shown


def test_an_example_trace_opens_in_jaeger(investigate, tmp_path, monkeypatch):
    spans = []
    for second in range(0, 5400, 15):
        spans += request(START + second, seconds=3 if second > 4200 else 0.5)
    with jaeger(tmp_path) as server:
        server.push(as_zipkin(spans))
        monkeypatch.setenv("OPSAGENT_JAEGER_URL", server.url)
        facts = investigate("what broke?", "--at", START + 4200).report["evidence"]
        traced = next(one for one in facts if one["trace_ids"])

        _, query, _ = read(traced["link"])

        assert query["datasource"] == {"type": "jaeger"}
        assert requests.get(f"{server.url}/api/traces/{query['query']}", timeout=30).json()["data"]


def test_a_trace_goes_to_the_server_that_found_it():
    both = 'Jaeger at http://j and Tempo at http://t:3200: service="a", such as http://t:3200/api/x'

    _, query, _ = read(link_to(both, trace_ids=("abc", "def")))

    assert query["datasource"] == {"type": "tempo"}
    assert (query["queryType"], query["query"]) == ("traceql", "abc")


def test_a_stored_report_and_a_replay_have_the_links(
    investigate, prometheus, tmp_path, monkeypatch
):
    asked = (DEMO_QUESTION, "--prometheus", prometheus, *DEMO_FLAGS)
    live = investigate(*asked, "--record", tmp_path / "night").report

    replayed = investigate(DEMO_QUESTION, "--from", tmp_path / "night").report
    monkeypatch.delenv("OPSAGENT_GRAFANA_URL")
    stored = CliRunner().invoke(app, ["history", "show", live["id"], "--format", "markdown"]).stdout

    links = [one["link"] for one in live["evidence"]]
    assert all(link in stored for link in links)
    assert [one["link"] for one in replayed["evidence"]] == links
    assert not any(one["link"] for one in investigate(*asked).report["evidence"])


def test_the_demo_and_files_get_none(investigate, failing_api):
    for run in (investigate(DEMO_QUESTION, "--demo", *DEMO_FLAGS), failing_api()):
        assert {one["link"] for one in run.report["evidence"]} == {None}


@pytest.mark.parametrize(
    "query",
    [
        "git -C shop show --stat 3f9c2ab",
        "changes.csv, line 2",
        "https://grafana.test/api/annotations?from=1",
        "the versions and rollouts in Prometheus at http://p",
        "recording of Loki at http://l: count lines per 60s",
        'Jaeger at http://j: service="api"',
        'up{job="[masked]"}',
        "watchlist",
    ],
)
def test_what_cannot_be_run_gets_none(query):
    assert link_to(query) is None


def test_without_a_uid_the_pane_is_mixed_and_with_one_it_is_that_source(monkeypatch):
    assert read(link_to(LOGQL))[0]["datasource"] == "-- Mixed --"
    assert read(link_to(LOGQL, agent="metric-agent"))[1]["datasource"] == {"type": "prometheus"}
    monkeypatch.setenv("OPSAGENT_GRAFANA_LOKI_UID", "P8E80")
    monkeypatch.setenv("OPSAGENT_GRAFANA_ORG_ID", "2")

    pane, query, _ = read(link := link_to(LOGQL))

    assert (pane["datasource"], query["datasource"]) == ("P8E80", {"type": "loki", "uid": "P8E80"})
    assert parse_qs(urlsplit(link).query)["orgId"] == ["2"]


@pytest.mark.parametrize(("host", "uid"), [(GRAFANA, "m-1"), ("https://other.test", "-- Mixed --")])
def test_a_source_read_through_this_grafana_needs_no_uid(monkeypatch, host, uid):
    monkeypatch.setenv("OPSAGENT_PROMETHEUS_URL", f"{host}/api/datasources/proxy/uid/m-1")

    assert read(link_to("up{}"))[0]["datasource"] == uid


def test_the_public_address_is_preferred_and_no_credential_is_in_a_link(monkeypatch):
    monkeypatch.setenv("OPSAGENT_GRAFANA_URL", "http://ann:hunter22@grafana.test:3000")
    assert link_to("up{}").startswith("http://grafana.test:3000/explore?")
    monkeypatch.setenv("OPSAGENT_GRAFANA_PUBLIC_URL", "https://bob:hunter22@public.test")
    assert link_to("up{}").startswith("https://public.test/explore?")


def test_a_change_before_the_baseline_is_in_range():
    early = SCOPE.baseline_start - 1200

    assert read(link_to("up{}", onset=early, curve=None))[2][0] < early


@pytest.mark.parametrize(("name", "value"), [("LOKI_UID", "My Loki"), ("PUBLIC_URL", "grafana")])
def test_a_wrong_setting_is_named(investigate, monkeypatch, name, value):
    monkeypatch.setenv(f"OPSAGENT_GRAFANA_{name}", value)

    run = investigate("what broke?", "--demo")

    assert (run.code, f"grafana.{name.lower()} is wrong" in run.err) == (2, True)


def test_a_plugins_link_is_kept_only_if_safe_and_no_model_sees_any(
    failing_api, home, model, monkeypatch
):
    given = ["https://own.test/a(b)", "javascript:alert(1)", "https://u:pw@own.test/", "//own.test"]
    body = f"""
    def sweep(self, assignment):
        return Finding(evidence=[
            fact(measure=f"m{{n}}", query="mood", link=link) for n, link in enumerate({given})
        ])
    """
    monkeypatch.delenv("OPSAGENT_GRAFANA_URL")

    run = failing_api("--plugin", plugin_file(home, body), about="why is api failing?")

    links = {one["measure"]: one["link"] for one in run.facts("api", "other")}
    assert links == {"m0": "https://own.test/a%28b%29", "m1": None, "m2": None, "m3": None}
    prompts = "".join(one.text for one in model.asked("summary"))
    assert "mood is fine" in prompts
    assert "own.test" not in prompts


@given(st.sampled_from(["", "https://a.test/", "http://", "javascript:"]), st.text())
def test_a_safe_link_can_end_no_markup(opening, rest):
    if link := safe_link(opening + rest):
        assert re.fullmatch(r"(?i)https?://[^/?#@]+([/?#].*)?", link)
        assert re.fullmatch(r"[\w%/?#&=:,+@.~\[\]-]+", link, re.ASCII)
        assert safe_link(link) == link


class Screen(io.StringIO):
    def isatty(self):
        return True


def test_each_view_shows_a_link_in_its_own_way(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    link = link_to('up{a="(*|_)"}')
    report = report_of(fact(link=link))

    osc_8 = rf"\x1b]8;[^;]*;{re.escape(link)}\x1b\\\S*E1\S*\x1b]8;;\x1b\\"
    assert re.search(osc_8, as_text(report, False, Screen()))
    assert not re.search("\x1b|grafana.test", as_text(report, False, io.StringIO()))
    assert f"E1   {link}" in as_text(report, True, io.StringIO()).splitlines()
    anchor = f'href="{link.replace("&", "&amp;")}"'
    assert f"<a {anchor}>E1</a>" in MarkdownIt().enable("table").render(as_markdown(report))
    assert anchor in as_html(report)


@pytest.mark.parametrize("link", ["javascript:evil()", "https://a.test/\x1b\\\x1b]0;evil\x07"])
def test_no_view_trusts_a_stored_link(monkeypatch, link):
    monkeypatch.setenv("TERM", "xterm")
    report = Report.model_validate_json(report_of(fact(link=link)).model_dump_json())

    assert "evil" not in as_text(report, True, Screen()) + as_markdown(report) + as_html(report)
