"""Log lines are judged by what they say, and by their counts."""

from types import SimpleNamespace

import pytest

from opsagent.agents.logs.counts import services_that_crash
from opsagent.errors import SourceError
from opsagent.util.units import MINUTE

PANIC = "panic: runtime error: index out of range\ngoroutine {n} [running]:\nmain.total(0x0)"
TRACEBACK = (
    "Traceback (most recent call last):",
    '  File "/app/cart.py", line 7, in total',
    "    return cart[code]",
    "KeyError: 'discount'",
)


@pytest.fixture(autouse=True)
def chatter(telemetry):
    for service in ("api", "mail"):
        telemetry.service(service).log(service, "INFO served item {n}", 30)


def verdict_and_first(run):
    return run.report["verdict"], *(suspect["service"] for suspect in run.report["suspects"][:1])


@pytest.mark.parametrize(
    "line",
    [
        "dial tcp 10.0.0.7:5432: connect: connection refused",
        "INFO x509: certificate has expired",
        "INFO read ECONNRESET",
        '{"level":"info","msg":"request {n}","success":false}',
        "INFO could not reach the ledger, try {n}",
        'ERROR bad reply: "level=info msg=done id={n}"',
    ],
)
def test_a_new_line_that_speaks_of_failure_counts_at_any_level(ask, telemetry, line):
    telemetry.log("api", line, 60, since=0)

    assert verdict_and_first(ask()) == ("incident", "api")


@pytest.mark.parametrize(
    "line", ["INFO batch {n} done, errors=0", "INFO no errors in batch {n}", "INFO GET /error/{n}"]
)
def test_a_word_of_failure_that_tells_of_none_does_not(ask, telemetry, line):
    telemetry.log("api", line, 60, since=0)

    assert verdict_and_first(ask()) == ("healthy",)


@pytest.mark.parametrize(
    "text",
    [PANIC, "\n".join(TRACEBACK), "\n".join(f"ERROR [app] {line}" for line in TRACEBACK)],
    ids=["panic", "traceback", "prefixed traceback"],
)
def test_five_exceptions_in_a_minute_are_an_incident(ask, telemetry, text):
    telemetry.log("api", text, 5, since=0, until=MINUTE)

    assert verdict_and_first(ask()) == ("incident", "api")


def test_four_panics_are_found_among_the_errors_of_a_fleet(ask, telemetry):
    for number in range(30):
        telemetry.log(f"svc{number}", "ERROR no such coupon {n}", 4)
    telemetry.log("svc7", PANIC, 0.4, since=137, until=137 + 10 * MINUTE)

    assert verdict_and_first(ask()) == ("incident", "svc7")


def test_a_fleet_that_could_not_be_searched_for_panics_is_not_healthy(ask, telemetry, monkeypatch):
    for number in range(30):
        telemetry.log(f"svc{number}", "ERROR no such coupon {n}", 4)
    searched = ask()

    def refuse(*_):
        raise SourceError("Loki refused the search.")

    monkeypatch.setattr(
        "opsagent.agents.logs.sweep.services_that_crash",
        lambda _, *rest: services_that_crash(SimpleNamespace(read=refuse), *rest),
    )

    assert (searched.report["verdict"], ask().report["verdict"]) == ("healthy", "inconclusive")


def test_two_ordinary_error_lines_are_not(ask, telemetry):
    telemetry.log("api", "ERROR no such coupon {n}", 2, since=0, until=MINUTE)

    assert verdict_and_first(ask()) == ("healthy",)


@pytest.mark.parametrize(
    ("faulty", "verdict"), [({}, "healthy"), ({"latency_p99_seconds": 3}, "incident")]
)
def test_clients_that_hang_up_matter_only_beside_bad_metrics(ask, telemetry, faulty, verdict):
    telemetry.service("web", **faulty).log("web", "INFO served item {n}", 30)
    telemetry.log("web", "ERROR write response {n}: broken pipe", 40, since=0)

    assert ask().report["verdict"] == verdict


@pytest.mark.parametrize(
    ("minutes", "about", "verdict"),
    [
        (2, "what broke?", "inconclusive"),
        (10, "what broke?", "incident"),
        (2, "is api ok?", "incident"),
    ],
)
def test_a_passing_burst_with_no_failed_request_is_a_doubt(ask, telemetry, minutes, about, verdict):
    telemetry.log("api", "ERROR lost lease {n}", 30, since=0, until=minutes * MINUTE)

    assert ask(about=about).report["verdict"] == verdict


def test_its_own_broken_calls_are_no_hang_ups(ask, telemetry):
    telemetry.log("api", "ERROR write order {n} to postgres: broken pipe", 40, since=0)

    assert verdict_and_first(ask()) == ("inconclusive", "api")


def test_a_request_log_that_turns_to_401(ask, telemetry):
    line = '{"level":"info","msg":"request","id":{n},"status":%d}'
    telemetry.log("web", line % 200, 60, until=0).log("web", line % 401, 60, since=0)

    assert verdict_and_first(ask()) == ("incident", "web")


def test_a_burst_that_keeps_coming_is_routine(ask, telemetry):
    for start in (-68, -45, -28, 0):
        when = {"since": start * MINUTE, "until": (start + 1) * MINUTE}
        telemetry.log("api", "ERROR lost lease {n}", 30, **when)

    assert verdict_and_first(ask()) == ("healthy",)


@pytest.mark.parametrize(("per_minute", "verdict"), [(2, "healthy"), (60, "inconclusive")])
def test_with_only_logs_to_go_by_a_flood_of_a_new_line_is_a_doubt(
    ask, telemetry, per_minute, verdict
):
    telemetry.log("batch", "INFO wrote row {n}", 30)
    telemetry.log("batch", "INFO put row {n} aside for later", per_minute, since=0)

    assert ask().report["verdict"] == verdict


def test_beside_normal_metrics_it_is_not(ask, telemetry):
    telemetry.log("api", "INFO put row {n} aside for later", 60, since=0)

    assert ask().report["verdict"] == "healthy"


def test_a_latency_metric_overrules_the_durations_of_some_lines(ask, telemetry):
    telemetry.log("api", "INFO compacted segment {n} duration=40ms", 60, until=0)
    telemetry.log("api", "INFO compacted segment {n} duration=900ms", 60, since=0)

    report = ask().report

    assert report["verdict"] == "healthy"
    assert "measured-better" in {fact["excuse"] for fact in report["evidence"]}
