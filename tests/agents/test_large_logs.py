"""Logs that are too large to search in full: what is left out must never hide a fault."""

import pytest

from opsagent.domain.logs import LineKind
from opsagent.sources.in_memory import LocalLogs
from opsagent.util.units import HOUR

POOL = "ERROR HikariPool-1 - Connection is not available, request {n} timed out"
DECLINED = "INFO payment {n} failed: the receipt is corrupt"
SERVICES = ("api", "cart", "catalog", "mail")


@pytest.fixture
def searched_in_full(monkeypatch):
    """Makes the logs large, and collects whose lines were counted without leaving any out."""
    names, count = set(), LocalLogs.count

    def counting(self, span, step, filters, context):
        full = (f for f in filters if f.kind is LineKind.FAILURE and not f.excludes)
        names.update(name for each in full for name in each.services or SERVICES)
        return count(self, span, step, filters, context)

    monkeypatch.setattr(LocalLogs, "is_large", lambda *_: True)
    monkeypatch.setattr(LocalLogs, "count", counting)
    return names


def shop(telemetry, unmeasured=(), **faults):
    for name in SERVICES:
        telemetry.log(name, f"INFO {name} served request {{n}}", 10)
        if name not in unmeasured:
            telemetry.service(name, **faults.get(name, {}))
    return telemetry


def test_an_incident_is_explained_from_the_warnings_and_errors(
    investigate, telemetry, searched_in_full
):
    shop(telemetry, api={"error_ratio": 0.3}).log("api", POOL, 20, since=0)

    run = investigate("what broke?", *telemetry.flags())

    assert (run.cause, searched_in_full) == (("api", "connection-pool"), set())
    assert "4 services were searched only for warnings and errors" in run.gaps


def with_full_pool(telemetry, **when):
    shop(telemetry, ["mail"], api={"error_ratio": 0.3, **when})
    telemetry.metric("api", "pool_usage_ratio", 0.2, 1.0, **when)
    return telemetry.log("api", POOL, 20, since=0, **when)


def test_a_cause_in_the_metrics_spares_the_logs_of_those_that_serve_well(
    investigate, telemetry, searched_in_full
):
    run = investigate("what broke?", *with_full_pool(telemetry).flags())

    assert (run.cause, searched_in_full) == (("api", "connection-pool"), {"mail"})
    assert any(fact["abnormal"] for fact in run.facts("api", "log-pattern"))
    assert "those of 2 services were not read" in run.gaps


def test_a_long_window_is_searched_around_its_incident(investigate, telemetry, searched_in_full):
    telemetry.start, telemetry.end = telemetry.onset - 16 * HOUR, telemetry.onset + 3 * HOUR
    with_full_pool(telemetry, until=2400).log("mail", DECLINED, 30, since=-5 * HOUR)
    window = ("--start", "2026-02-09T22:00Z", "--end", "2026-02-10T14:30Z", "--tz", "UTC")

    run = investigate("what broke?", *telemetry.flags()[:2], *window)

    assert "in trouble were read only from Tue " in run.gaps
    [pattern] = run.facts("api", "log-pattern")
    assert "800 times from Tue 12:00" in pattern["statement"]
    curve, metric = pattern["curve"], run.facts("api", "errors")[0]["curve"]
    assert (curve["start"], curve["end"]) == (metric["start"], metric["end"])
    peak = curve["values"].index(max(filter(None, curve["values"])))
    assert (curve["values"][0], metric["values"][peak] > 0.05) == (None, True)
    # A service with no metrics may have gone wrong long before.
    assert any("Tue 07:00" in fact["statement"] for fact in run.facts("mail", "log-pattern"))


def test_lines_that_outlast_the_incident_are_all_counted(investigate, telemetry, searched_in_full):
    telemetry.start, telemetry.end = telemetry.onset - 16 * HOUR, telemetry.onset + 3 * HOUR
    with_full_pool(telemetry, until=2400).log("api", POOL, 20, since=2400, until=2 * HOUR)
    window = ("--start", "2026-02-09T22:00Z", "--end", "2026-02-10T14:30Z", "--tz", "UTC")

    run = investigate("what broke?", *telemetry.flags()[:2], *window)

    [errors] = run.facts("api", "log-errors")
    assert "until Tue 14:00: 2,400 in all" in errors["statement"]
    assert "read only from" not in run.gaps


def test_healthy_needs_a_search_of_everything(investigate, telemetry, searched_in_full):
    run = investigate("what broke?", *shop(telemetry).flags())

    assert (run.report["verdict"], searched_in_full) == ("healthy", {*SERVICES})
    assert "large" not in run.gaps


def test_a_failure_that_only_info_lines_show_is_found(investigate, telemetry, searched_in_full):
    shop(telemetry).log("mail", DECLINED, 30, since=0)

    run = investigate("what broke?", *telemetry.flags())

    assert (run.report["verdict"], run.cause[0]) == ("incident", "mail")


@pytest.mark.parametrize("writer", ["api", "cart"], ids=["troubled", "unmeasured"])
def test_info_lines_are_searched_where_the_metrics_cannot_explain(
    investigate, telemetry, searched_in_full, writer
):
    shop(telemetry, ["cart"], api={"error_ratio": 0.3}).log(writer, DECLINED, 30, since=0)

    run = investigate("what broke?", *telemetry.flags())

    assert searched_in_full == {"api", "cart"}
    assert any("corrupt" in fact["statement"] for fact in run.facts(writer, "log-pattern"))


def test_a_passing_gate_reads_its_service_and_the_callees(investigate, telemetry, searched_in_full):
    shop(telemetry, ["mail"]).call("api", "cart")

    run = investigate("is it ok?", "--service", "api", *telemetry.flags())

    assert (run.report["verdict"], searched_in_full) == ("healthy", {"api", "cart"})
    assert "those of 2 services were not read" in run.gaps


def test_a_failing_gate_looks_further_for_the_cause(investigate, telemetry, searched_in_full):
    shop(telemetry, ["mail"], api={"error_ratio": 0.3}).call("api", "cart", "mail")
    telemetry.log("mail", POOL, 20, since=0)

    run = investigate("is it ok?", "--service", "api", *telemetry.flags())

    assert (run.report["verdict"], "mail" in searched_in_full) == ("incident", True)
    assert any(fact["abnormal"] for fact in run.facts("mail", "log-pattern"))


@pytest.mark.parametrize("flags", [(), ("--service", "api")], ids=["fleet", "gate"])
def test_an_origin_that_is_hit_less_than_its_victims_is_searched(
    investigate, telemetry, searched_in_full, flags
):
    victims = {name: {"error_ratio": 0.6} for name in ("api", "cart", "catalog")}
    shop(telemetry, **victims, mail={"error_ratio": 0.2})
    telemetry.call("api", "cart").call("cart", "catalog").call("catalog", "mail")
    telemetry.log("mail", "INFO job {n} failed: java.lang.OutOfMemoryError", 30, since=0)

    run = investigate("what broke?", *flags, *telemetry.flags())

    assert run.cause == ("mail", "memory")


@pytest.mark.parametrize("flags", [(), ("--service", "api")], ids=["fleet", "gate"])
def test_calm_metrics_do_not_overrule_an_access_log(
    investigate, telemetry, searched_in_full, flags
):
    line = '10.1.1.1 - - [10/Feb/2026:12:00:00 +0000] "GET /a/{n} HTTP/1.1" 200 512 "-" "curl" rt='
    for name in SERVICES:
        telemetry.service(name)
    telemetry.log("api", f"{line}0.050", 30, until=0).log("api", f"{line}4.500", 30, since=0)

    run = investigate("what broke?", *flags, *telemetry.flags())

    assert (run.report["verdict"], run.cause) == ("incident", ("api", "latency"))


def test_a_screened_fleet_is_not_healthy_if_its_incident_is_excused(
    investigate, telemetry, searched_in_full, monkeypatch
):
    monkeypatch.setattr("opsagent.diagnosis.diagnose.anomalies_in", lambda inputs: [])
    shop(telemetry, api={"error_ratio": 0.3}).log("api", POOL, 20, since=0)

    assert investigate("what broke?", *telemetry.flags()).report["verdict"] == "inconclusive"


def test_logs_that_were_not_read_are_not_said_to_be_missing(
    investigate, telemetry, searched_in_full, monkeypatch
):
    monkeypatch.setattr("opsagent.agents.logs.agent.still_to_search", lambda *_: set())
    shop(telemetry, **{name: {"error_ratio": 0.3} for name in ("api", "cart", "mail")})
    telemetry.call("api", "cart").call("cart", "mail")

    run = investigate("is it ok?", "--service", "api", *telemetry.flags())

    assert (run.cause[0], "were not read" in run.gaps) == ("mail", True)
    assert "No logs under" not in run.gaps


def test_a_replay_takes_the_same_steps(investigate, telemetry, searched_in_full, home, monkeypatch):
    shop(telemetry, ["cart"], api={"error_ratio": 0.3}).log("api", POOL, 20, since=0)
    recorded = investigate("what broke?", *telemetry.flags(), "--record", home / "kept").report

    replayed = investigate("what broke?", "--from", home / "kept").report

    assert (replayed["evidence"], replayed["gaps"]) == (recorded["evidence"], recorded["gaps"])
