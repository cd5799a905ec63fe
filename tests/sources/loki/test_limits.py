"""A real Loki with tenants on and low limits. Each test has tenants of its own."""

import json

import pytest
import requests

from opsagent.sources.loki.api import LokiApi
from opsagent.util.units import HOUR, MINUTE, Span
from tests.support import servers
from tests.support.stand_ins import serving
from tests.support.telemetry import ONSET, Telemetry, seconds_from

POOL = "ERROR HikariPool-1 - Connection is not available, request {n} timed out"


@pytest.fixture(scope="module")
def strict_loki(tmp_path_factory):
    limits = {"max_query_series": 10, "max_entries_limit_per_query": 50, "max_query_length": "1h"}
    limits["discover_service_name"] = []  # as in Loki 2
    with servers.loki(tmp_path_factory.mktemp("loki"), tenants=True, **limits) as url:
        yield url


@pytest.fixture
def push(strict_loki, tmp_path):
    def send(tenant, services, faulty=None, per_minute=4, **labels):
        scene = Telemetry(tmp_path)
        for service in services:
            scene.log(service, "INFO served request {n}", per_minute)
        if faulty:
            scene.log(faulty, POOL, 20, since=0)
        servers.push(strict_loki, scene.lines, tenant=tenant, **labels)

    return send


@pytest.fixture
def ask(investigate, strict_loki, monkeypatch):
    def run(tenants, *flags, about="what broke?"):
        monkeypatch.setenv("OPSAGENT_LOKI_TENANT", tenants)
        return investigate(about, "--loki", strict_loki, "--at", int(ONSET), *flags)

    return run


def queries_in(path):
    events = map(json.loads, path.read_text().splitlines())
    return [event for event in events if "source" in event]


def test_limits_on_series_lines_and_length_lose_nothing(push, ask, home):
    names = [f"svc-{number}" for number in range(25)]
    push("limits", names, faulty="svc-1")

    run = ask("limits", "--audit", "audit.jsonl")

    refusals = " ".join(str(query["error"]) for query in queries_in(home / "audit.jsonl"))
    for limit in ("series (10)", "max entries limit", "time range exceeds"):
        assert limit in refusals
    assert refusals.count("time range exceeds") < 10
    assert (run.cause, run.report["degraded"]) == (("svc-1", "connection-pool"), False)
    assert run.facts("svc-1", "log-errors")[0]["during"] == 20
    assert seconds_from(run.report["onset"], ONSET) <= 1
    assert (
        "24 other services"
        in ask("limits", "--at", int(ONSET - HOUR / 2 - MINUTE), about="is svc-2 ok?").report[
            "summary"
        ]
    )


def test_tenants_stay_apart_and_an_empty_one_is_named(push, ask):
    push("a", ["checkout", "cart"])
    push("b", ["checkout", "mail"], faulty="checkout")

    run = ask("a|b|c", "--service", "checkout")

    [suspect] = run.report["suspects"]
    assert (suspect["service"], suspect["labels"]) == ("checkout", {"tenant": "b"})
    rates = {f["labels"]["tenant"]: f["during"] for f in run.facts("checkout", "log-errors")}
    assert rates == {"a": 0, "b": 20}
    assert run.gaps.count("no data for tenant") == 1
    assert "no data for tenant c" in run.gaps
    assert ask("a").report["verdict"] == "healthy"


def test_a_wrong_or_missing_tenant_is_not_health(ask):
    wrong, missing = ask("nobody"), ask("")

    assert (wrong.code, missing.code) == (3, 3)
    assert "no data for tenant nobody" in wrong.err
    assert "OPSAGENT_LOKI_TENANT" in missing.err


def test_namesakes_in_two_namespaces(push, ask):
    push("spaces", ["checkout", "cart"], namespace="shop")
    push("spaces", ["checkout"], faulty="checkout", namespace="staging")

    assert ask("spaces").report["suspects"][0]["labels"] == {"namespace": "staging"}
    assert ask("spaces", "--namespace", "shop").report["verdict"] == "healthy"
    assert ask("spaces", "--label", "namespace!=staging").report["verdict"] == "healthy"


def test_past_the_budget_only_the_asked_and_their_neighbours_are_read(strict_loki, push, ask, home):
    push("budget", ["web", "orders"], faulty="orders")
    loud = Telemetry(home).log("firehose", "INFO ok {n}" + " x" * 400, 100)
    servers.push(strict_loki, loud.lines, tenant="budget")
    (home / "config.toml").write_text('loki.scan_budget = "20MB"\n[calls]\nweb = ["orders"]')

    run = ask("budget", "--audit", "audit.jsonl", about="why is web slow?")

    assert (run.cause, run.report["degraded"]) == (("orders", "connection-pool"), True)
    assert "Skipped the logs of 1 service to stay within the scan budget: firehose" in run.gaps
    scans = [q["input"] for q in queries_in(home / "audit.jsonl") if "query_range" in q["input"]]
    wide = [scan for scan in scans if '=~".+"' in scan]
    assert all("bytes_over_time" in scan or "direction=backward" in scan for scan in wide)
    assert ask("budget", "--service", "firehose").report["verdict"] == "inconclusive"


def test_a_service_that_stops_logging(strict_loki, ask, tmp_path):
    scene = Telemetry(tmp_path).log("cart", "INFO ok {n}", 10)
    scene.log("pay", "INFO ok {n}", 10, until=0).log("mail", "INFO ok {n}", 10, until=28.5 * MINUTE)
    servers.push(strict_loki, scene.lines, tenant="silent")

    run = ask("silent")

    assert [suspect["service"] for suspect in run.report["suspects"]] == ["pay"]
    assert "logs stopped after 11:59" in run.report["summary"]


def leave_unlisted(monkeypatch, is_left_out):
    """Loki 3.5 was seen to leave out a stream with a chunk that it had just flushed."""
    streams = LokiApi.streams
    monkeypatch.setattr(
        LokiApi, "streams", lambda *args: [s for s in streams(*args) if not is_left_out(s)]
    )


@pytest.mark.parametrize("flags", [(), ("--namespace", "shop")], ids=["in shards", "by name"])
def test_services_that_loki_does_not_list_are_found_by_their_lines(push, ask, monkeypatch, flags):
    tenant = f"unlisted-{len(flags)}"
    push(tenant, ["api", *(f"svc-{n}" for n in range(12))], faulty="svc-7", namespace="shop")
    push(tenant, ["batch"], namespace="jobs")
    leave_unlisted(monkeypatch, lambda stream: stream["app"].startswith("svc"))

    assert ask(tenant, *flags).cause == ("svc-7", "connection-pool")


def test_a_namesake_that_loki_counts_but_does_not_list_is_no_all_clear(push, ask, monkeypatch):
    push("unlisted", ["api", "cart"], namespace="shop")
    push("unlisted", ["api", "cart"], faulty="cart", namespace="staging")
    leave_unlisted(monkeypatch, lambda s: (s["app"], s["namespace"]) == ("cart", "staging"))

    run = ask("unlisted")

    assert run.report["verdict"] == "inconclusive"
    assert "has logs of staging/cart but did not list them" in run.gaps


def test_a_stream_that_is_listed_only_for_a_later_time_is_read(push, ask, monkeypatch):
    push("later", ["api", "cart", "pay"], faulty="cart", namespace="shop")
    streams = LokiApi.streams

    def after_a_flush(api, selector, span):
        found = streams(api, selector, Span(ONSET - HOUR, ONSET))
        return [stream for stream in found if stream["app"] != "cart" or span.start > ONSET]

    monkeypatch.setattr(LokiApi, "streams", after_a_flush)

    assert ask("later").cause == ("cart", "connection-pool")


def test_large_logs_are_estimated_and_not_counted(strict_loki, ask, tmp_path, monkeypatch):
    monkeypatch.setattr("opsagent.sources.loki.source._MAX_BYTES_COUNTED_IN_FULL", 1000)
    scene = Telemetry(tmp_path).log("cart", "INFO ok {n}", 10).log("cart", POOL, 20, since=0)
    servers.push(strict_loki, scene.log("pay", "INFO ok {n}", 10, until=0).lines, tenant="loud")

    run = ask("loud")

    assert [suspect["service"] for suspect in run.report["suspects"]] == ["cart", "pay"]
    assert run.facts("cart", "log-errors")[0]["during"] == 20


def test_levels_that_otlp_keeps_out_of_the_line(strict_loki, ask, tmp_path):
    scene = Telemetry(tmp_path).log("cart", "Info served {n}", 10)
    scene.log("cart", "Error lookup {n}: no such host", 20, since=0)
    records = [
        {
            "timeUnixNano": str(round(time * 1e9)),
            "severityText": level,
            "body": {"stringValue": body},
        }
        for time, _, text, _ in sorted(scene.lines)
        for level, body in [text.split(" ", 1)]
    ]
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "cart"}}]}
    body = {"resourceLogs": [{"resource": resource, "scopeLogs": [{"logRecords": records}]}]}
    headers = {"X-Scope-OrgID": "otlp"}
    assert requests.post(f"{strict_loki}/otlp/v1/logs", json=body, headers=headers, timeout=60).ok

    run = ask("otlp")

    assert run.cause == ("cart", "dns")
    assert run.facts("cart", "log-errors")[0]["during"] == 20
    assert [fact["during"] for fact in run.facts("cart", "log-pattern")] == [20]


def test_a_cut_off_json_line_and_a_misleading_word_spoil_no_count(strict_loki, ask, tmp_path):
    scene = Telemetry(tmp_path).log("api", "GET /api/error/list 200 {n}", 30, since=0)
    scene.log("api", '{"level":30,"msg":"cut off {n}', 5).log("api", '{"level":50,"id":{n}}', 2)
    servers.push(strict_loki, scene.lines, tenant="json")

    run = ask("json", "--service", "api")

    assert [(f["before"], f["during"]) for f in run.facts("api", "log-errors")] == [(2, 2)]
    assert not run.report["degraded"]


def test_a_null_result_is_no_data(investigate):
    def respond(request):
        names = ["app"] if "/labels" in request.path else ["cart"]
        data = {"result": None} if "query_range" in request.path else names
        request.answer(200, {"status": "success", "data": data})

    with serving(respond) as url:
        run = investigate("what broke?", "--loki", url)

    assert (run.code, run.report["degraded"]) == (3, False)


def test_streams_that_lack_a_label_are_not_those_that_have_it(push, ask):
    push("some", ["checkout", "cart"], faulty="checkout")
    push("some", ["checkout", "cart"], env="staging")

    assert [suspect["labels"] for suspect in ask("some").report["suspects"]] == [{}]


def test_a_storm_in_the_middle_of_the_window_counts_against_the_budget(
    strict_loki, ask, tmp_path, home
):
    scene = Telemetry(tmp_path).log("cart", "INFO ok {n}", 5).log("pay", "INFO ok {n}", 5)
    scene.log("pay", POOL + " x" * 400, 150, since=0, until=20 * MINUTE)
    servers.push(strict_loki, scene.lines, tenant="storm")
    (home / "config.toml").write_text('loki.scan_budget = "2MB"')

    assert "scan budget: pay." in ask("storm").gaps


@pytest.mark.parametrize("crashes", [1, 300], ids=["rare", "loud"])
def test_quicker_searches_of_large_logs_find_the_same(
    strict_loki, ask, tmp_path, monkeypatch, crashes
):
    scene = Telemetry(tmp_path)
    for name in ("cart", "pay", "mail"):
        scene.log(name, "INFO served /orders/{n}", 10).log(name, "WARN slow call {n}", 5)
    scene.log("mail", "Traceback (most recent call last):", crashes / 30, since=0)
    scene.log("pay", "panic: assignment to entry in nil map", 1, since=600, until=660)
    scene.log("cart", "INFO receipt {n} is corrupt", 1, since=0)
    servers.push(strict_loki, scene.lines, tenant=f"quick-{crashes}")
    monkeypatch.setattr("opsagent.sources.loki.source._MAX_BYTES_COUNTED_IN_FULL", 1000)

    quick = ask(f"quick-{crashes}")
    monkeypatch.setattr("opsagent.sources.loki.source.prefilter", lambda *_: ())
    monkeypatch.setattr("opsagent.sources.loki.source._shared_search", lambda _: None)

    assert quick.report["evidence"] == ask(f"quick-{crashes}").report["evidence"]
    assert any("nil map" in fact["statement"] for fact in quick.facts("pay", "log-pattern"))
    assert any("corrupt" in fact["statement"] for fact in quick.facts("cart", "log-pattern"))


def test_among_many_services_a_layout_is_learnt_when_it_is_needed(strict_loki, ask, push, tmp_path):
    push("layouts", [f"svc-{number}" for number in range(24)])
    scene = Telemetry(tmp_path).log("till", "main I served {n}", 10)
    scene.log("till", "main E the drawer {n} is stuck", 20, since=0)
    servers.push(strict_loki, scene.lines, tenant="layouts")

    run = ask("layouts", "--service", "till")

    assert run.facts("till", "log-errors")[0]["during"] == 20
