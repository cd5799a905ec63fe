import pytest

from opsagent.util.units import MINUTE

JAVA = (
    "ERROR save of {n} failed\norg.x.WrapperException: no\n\tat a.B.c(B.java:1)\n"
    "Caused by: java.net.UnknownHostException: db\n\tat a.B.d(B.java:2)"
)
PYTHON = 'ERROR:root:job {n} failed\nTraceback (most recent call last):\n  File "a.py"\nKeyError: 1'
GO = "panic: runtime error: index out of range [{n}]\ngoroutine 1 [running]:\nmain.main()"


@pytest.fixture
def ask(investigate, telemetry):
    return lambda *flags: investigate("what broke?", *telemetry.flags(), *flags)


@pytest.fixture
def chatty(telemetry):
    return telemetry.log("api", "INFO GET /api/error/list 200 id={n}", 20)


@pytest.mark.parametrize(
    ("text", "exception", "kind"),
    [(JAVA, "UnknownHostException", "dns"), (PYTHON, "KeyError", "errors"), (GO, "panic", "crash")],
    ids=["java", "python", "go"],
)
def test_a_stack_trace_is_one_error_counted_by_its_class(ask, chatty, text, exception, kind):
    chatty.log("api", text, 10, since=0)

    run = ask()

    assert run.cause == ("api", kind)
    assert [(f["before"], f["during"]) for f in run.facts("api", "log-errors")] == [
        (0, pytest.approx(10, rel=0.01))
    ]
    [by_class] = run.facts("api", "exceptions")
    assert by_class["statement"].startswith(f"{exception} was logged ")
    assert by_class["statement"].endswith(", from 12:00")
    assert by_class["counts"]["count"] == pytest.approx(300, rel=0.1)


def test_a_new_pattern_has_its_first_time_peak_and_example(ask, chatty):
    chatty.log("api", '{"level":50,"msg":"card {n} declined"}', 60, since=20)
    chatty.log("api", '{"level":50,"msg":"card {n} declined"}', 30, since=600, until=660)

    [fact] = ask().facts("api", "log-pattern")

    pattern = fact["pattern"]
    assert (pattern["template"], pattern["new"]) == ("card <*> declined", True)
    assert (pattern["first_seen"], pattern["peak_per_minute"]) == ("2026-02-10T12:00:20+00:00", 90)
    assert pattern["example"].startswith('{"level":50,"msg":"card ')
    assert (fact["counts"]["count"], fact["estimated"]) == (1810, False)


def test_a_surging_pattern_is_told_from_a_steady_one(ask, chatty):
    chatty.log("api", 'level=error msg="mailbox full" id={n}', 30)
    chatty.log("api", 'level=error msg="lock timeout" id={n}', 2)
    chatty.log("api", 'level=error msg="lock timeout" id={n}', 98, since=0)

    [fact] = ask().facts("api", "log-pattern")

    assert (fact["pattern"]["template"], fact["counts"]["count"]) == ("lock timeout", 3000)
    assert (round(fact["before"]), round(fact["during"])) == (2, 100)
    assert fact["onset"].startswith("2026-02-10T12:00")
    assert not fact["pattern"]["new"]


def test_a_count_from_a_sample_says_so(ask, chatty):
    chatty.log("api", PYTHON, 200, since=0)

    [fact] = ask().facts("api", "exceptions")

    assert fact["estimated"]
    assert "(estimated from a sample)" in fact["statement"]
    assert fact["during"] == pytest.approx(200, rel=0.1)


def test_a_loud_service_does_not_crowd_a_quiet_one_out_of_the_sample(ask, chatty):
    chatty.log("loud", "ERROR bad token {n}", 400)
    chatty.log("api", "ERROR write {n}: no space left on device", 5, since=40)

    assert ask().cause == ("api", "disk")


def test_steady_errors_are_ruled_out(ask, chatty):
    chatty.log("api", "ERROR mailbox {n} full", 50)

    report = ask().report

    assert report["verdict"] == "healthy"
    assert [row["checked"] for row in report["coverage"]] == [["errors", "traffic", "logs"]]
    assert "were there before" in report["ruled_out"][0]["text"]


def test_where_logs_begin_is_no_surge(ask, telemetry):
    telemetry.service("api").log("api", "INFO ok {n}", 200, since=0, until=5 * MINUTE)
    telemetry.log("api", "ERROR mailbox {n} full", 60, since=0, until=5 * MINUTE)

    run = ask()

    assert run.report["verdict"] == "healthy"
    assert "The logs cover only 12:00 to 12:05." in run.gaps


def test_but_a_service_that_logs_only_trouble_was_fine_while_silent(ask, telemetry):
    telemetry.service("api").log("api", "ERROR pool exhausted", 60, since=0)

    assert ask().cause == ("api", "connection-pool")


def test_one_telling_line_names_the_kind(ask, chatty):
    chatty.service("api", error_ratio=0.3)
    chatty.log("api", "ERROR java.lang.OutOfMemoryError: Java heap space", 1, since=0, until=60)

    run = ask()

    [fact] = run.facts("api", "log-pattern")
    assert "is new: 1 time from 12:00" in fact["statement"]
    assert run.cause == ("api", "memory")


def test_errors_of_a_nightly_job_are_routine(ask, telemetry):
    for days_ago in (0, 1, 2):
        telemetry.log("api", "INFO ok {n}", 5, days_ago=days_ago)
        telemetry.log("api", "ERROR row {n} skipped", 60, since=0, days_ago=days_ago)

    report = ask().report

    assert report["verdict"] == "healthy"
    assert "as it did on earlier days" in report["summary"]


def test_a_step_that_the_window_cuts_is_not_drawn_as_a_fall(investigate, telemetry):
    telemetry.log("api", "INFO ok {n}", 5).log("api", "ERROR lock wait {n}", 30, since=0)
    source, end = telemetry.flags()[:2], int(telemetry.onset + 20 * MINUTE + 10)

    run = investigate("what broke?", *source, "--since", "30m", "--end", end)

    (fact,) = run.facts("api", "log-errors")
    assert fact["curve"]["values"][-1] == 30


@pytest.mark.parametrize(("has_metrics", "verdict"), [(True, "inconclusive"), (False, "incident")])
def test_a_known_error_that_fills_a_quiet_log_needs_no_metric_only_where_there_is_none(
    investigate, telemetry, has_metrics, verdict
):
    line = "ERROR rejected message {n}: invalid signature"
    telemetry.log("gift", "INFO sent {n}", 2).log("gift", line, 0.04, until=0)
    telemetry.log("gift", line, 1.6, since=0)
    if has_metrics:
        telemetry.service("gift")

    assert investigate("what broke?", *telemetry.flags()).report["verdict"] == verdict
