"""Levels and access logs in many layouts give the same facts in files and on a real Loki."""

import itertools
import json
import math
import random

import pytest

from opsagent.domain.logs import LogLine
from tests.support import servers
from tests.support.log_layouts import CLF, LEVELS, REQUESTS, stamps, with_errors, with_requests
from tests.support.telemetry import ONSET, seconds_from

tenants = itertools.count()


@pytest.fixture(scope="module")
def tenanted_loki(tmp_path_factory):
    with servers.loki(tmp_path_factory.mktemp("loki"), tenants=True) as url:
        yield url


@pytest.fixture(params=["files", "loki"])
def ask(request, investigate, home, monkeypatch):
    def in_files(lines, *flags):
        records = (
            {"time": line.time, "service": line.service, "line": line.text} for line in lines
        )
        (home / "logs.jsonl").write_text("\n".join(map(json.dumps, records)))
        return investigate("what broke?", "--from", "logs.jsonl", *window, *flags)

    def on_loki(lines, *flags):
        url, tenant = request.getfixturevalue("tenanted_loki"), f"t{next(tenants)}"
        servers.push(url, lines, tenant=tenant)
        monkeypatch.setenv("OPSAGENT_LOKI_TENANT", tenant)
        return investigate("what broke?", "--loki", url, *window, *flags)

    window = ("--start", int(ONSET) - 300, "--end", int(ONSET) + 600)
    return in_files if request.param == "files" else on_loki


@pytest.mark.parametrize("name", LEVELS)
def test_errors_are_counted_however_the_level_is_spelt(ask, name):
    run = ask(with_errors(name, ONSET))

    [total], [pattern] = run.facts("billing", "log-errors"), run.facts("billing", "log-pattern")
    assert (run.report["verdict"], total["measure"]) == ("incident", "error lines")
    assert total["counts"]["count"] == pattern["counts"]["count"] == 100
    assert pattern["pattern"]["template"].endswith("ledger said no to <*>")
    assert pattern["pattern"]["level"] == "error"


def test_each_service_is_read_by_its_own_layout(ask):
    names = ("lower case", "letter", "status field", "channel")
    lines = [line for n, name in enumerate(names) for line in with_errors(name, ONSET, f"s{n}")]
    lines += [LogLine(ONSET + n, "calm", "INFO E error is a word") for n in range(-1800, 600, 5)]

    run = ask(lines)

    counts = [run.facts(f"s{n}", "log-errors")[0]["counts"]["count"] for n in range(len(names))]
    assert counts == [100] * len(names)
    assert "calm" not in [suspect["service"] for suspect in run.report["suspects"]]


@pytest.mark.parametrize("name", REQUESTS)
def test_an_access_log_gives_errors_traffic_and_latency(ask, name):
    form, upstream = REQUESTS[name]

    run = ask(with_requests(form, ONSET, status=503, slowdown=40))

    [errors], [latency] = run.facts("billing", "errors"), run.facts("billing", "latency")
    assert errors["counts"] == {"count": 100, "total": 200}
    assert (latency["before"], latency["during"]) == pytest.approx((0.055, 2.2), rel=0.06)
    assert run.facts("billing", "traffic")[0]["during"] == pytest.approx(1 / 3, rel=0.01)
    assert errors["labels"].get("upstream", "") == upstream
    assert errors["labels"]["route"] == latency["labels"]["route"] == "POST /invoices/<*>"
    assert seconds_from(run.report["onset"], ONSET) <= 60


def test_rejected_requests_are_an_incident(ask):
    run = ask(with_requests(REQUESTS["haproxy"][0], ONSET, status=401))

    assert run.report["verdict"] == "incident"
    assert run.facts("billing", "rejections")[0]["counts"] == {"count": 100, "total": 200}


def test_requests_that_stop_are_an_incident_though_health_checks_go_on(ask):
    lines = [line for line in with_requests(CLF, ONSET) if line.time < ONSET]
    lines += with_requests(CLF.replace("POST /invoices/{n}", "GET /healthz"), ONSET)

    run = ask(lines, "--service", "billing")

    assert (run.report["verdict"], run.facts("billing", "traffic")[0]["during"]) == ("incident", 0)


def test_a_duration_without_a_unit_is_given_none(ask):
    run = ask(with_requests(CLF + " {ms}", ONSET, slowdown=40))

    assert (run.report["verdict"], run.facts("billing", "latency")[0]["unit"]) == (
        "incident",
        "unknown",
    )


@pytest.mark.parametrize(
    "form",
    [
        'INFO HTTP Request: GET https://ledger/a "HTTP/1.1 {status} OK"',
        "INFO calling GET http://ledger/a {status} took {ms}ms",
        "INFO GET key{n} {status} bytes",
        "INFO import done status={status} rows=4",
    ],
)
def test_other_lines_with_a_status_are_no_requests(ask, form):
    [coverage] = ask(with_requests(form, ONSET)).report["coverage"]

    assert coverage["checked"] == ["logs"]


def test_a_recording_keeps_the_requests(ask, investigate):
    run = ask(with_requests(REQUESTS["json"][0], ONSET, slowdown=40), "--record", "saved")

    replay = investigate("what broke?", "--from", "saved")

    assert replay.facts("billing", "latency") == run.facts("billing", "latency") != []


@pytest.mark.parametrize("rate", [0.02, 0.1, 1])
@pytest.mark.parametrize("seed", range(4))
def test_a_noisy_access_log_is_no_incident(investigate, home, rate, seed):
    rng, time, lines = random.Random(seed), ONSET, []
    while (time := time + rng.expovariate(rate)) < ONSET + 7200:
        [status] = rng.choices([200, 304, 404, 500], [900, 70, 30, 1])
        line = CLF.format(n=1, status=status, **stamps(time))
        lines.append(f"{line} {rng.lognormvariate(-3, 0.8):.3f}")
    (home / "web.log").write_text("\n".join(lines))

    report = investigate(
        "is web ok?", "--from", "web.log", "--start", int(ONSET) + 3600, "--end", int(ONSET) + 7100
    ).report

    assert report["verdict"] == "healthy", report["summary"]
    assert {"errors", "latency", "traffic"} <= {*report["coverage"][0]["checked"]}


def test_failed_requests_and_their_lines_count_as_one_signal(ask):
    run = ask(with_requests(CLF, ONSET, status=502))

    [errors], [lines] = run.facts("billing", "errors"), run.facts("billing", "log-pattern")
    both = sum(math.log1p(fact["strength"] / 10) for fact in (errors, lines))
    assert run.report["suspects"][0]["score"] < 0.9 * both
