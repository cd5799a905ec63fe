"""Verdicts and suspects, from files through the whole command."""

import pytest

from opsagent.util.units import DAY, HOUR, MINUTE

SLOW = {"latency_p99_seconds": 1.5}


def inferred(run):
    return " ".join(statement["text"] for statement in run.report["inferences"])


def test_the_origin_is_named_and_not_its_slower_callers(ask, telemetry):
    telemetry.service("web", latency_p99_seconds=3).service("api", latency_p99_seconds=2)
    telemetry.service("db", **SLOW).service("cache").call("web", "api", "db").call("api", "cache")

    run = ask(about="why is web slow?")

    assert run.cause == ("db", "latency")
    assert run.report["suspects"][0]["affects"] == ["api", "web"]
    assert run.report["summary"].endswith("which hurt web.")


def test_a_callee_too_slight_to_explain_it_does_not_take_the_blame(ask, telemetry):
    telemetry.service("api", latency_p99_seconds=9).service("db", latency_p99_seconds=0.25)
    telemetry.call("api", "db")

    assert ask().cause == ("api", "latency")


@pytest.mark.parametrize(
    ("faulty", "kind"),
    [
        ({"cpu_usage_cores": 2, **SLOW}, "cpu"),
        ({"memory_bytes": 3e9, **SLOW}, "memory"),
        ({"requests_per_second": 250, "cpu_usage_cores": 1.5, **SLOW}, "traffic"),
        ({"error_ratio": 0.2}, "errors"),
    ],
)
def test_the_kind_follows_the_signals(ask, telemetry, faulty, kind):
    telemetry.service("api", **faulty)

    run = ask()

    assert (run.report["verdict"], run.cause) == ("incident", ("api", kind))
    assert [action["urgency"] for action in run.report["actions"]] == ["now", "next", "later"]
    assert any("Load" in s["text"] for s in run.report["ruled_out"]) is (kind != "traffic")


def test_more_traffic_that_hurts_nobody_is_healthy(ask, telemetry):
    telemetry.service("api", requests_per_second=200)

    assert ask().report["verdict"] == "healthy"


def test_a_slight_change_is_inconclusive_and_says_what_would_settle_it(ask, telemetry):
    telemetry.service("api", latency_p99_seconds=0.19)

    run = ask("--fail-on", "inconclusive")

    assert (run.code, run.report["verdict"]) == (1, "inconclusive")
    assert run.report["suspects"][0]["confidence"] == "low"
    assert "--service api" in run.report["actions"][0]["text"]


def test_two_equal_suspects_leave_it_unsure(ask, telemetry):
    telemetry.service("a", **SLOW).service("b", **SLOW)

    run = ask()

    assert [suspect["confidence"] for suspect in run.report["suspects"]] == ["low", "low"]
    assert run.report["summary"].startswith("Most likely")


class TestServiceFlag:
    @pytest.fixture(autouse=True)
    def scene(self, telemetry):
        telemetry.service("web", **SLOW).service("db", **SLOW).call("web", "db")
        telemetry.service("mail").service("batch", error_ratio=0.5).call("batch", "mail")

    def test_a_healthy_service_stays_healthy(self, ask):
        report = ask("--service", "mail").report

        assert (report["verdict"], report["suspects"]) == ("healthy", [])
        assert {suspect["service"] for suspect in report["elsewhere"]} == {"db", "batch"}

    def test_a_hurt_service_is_an_incident_wherever_the_cause_lies(self, ask):
        run = ask("--service", "web")

        assert (run.report["verdict"], run.cause[0]) == ("incident", "db")
        assert [suspect["service"] for suspect in run.report["elsewhere"]] == ["batch"]

    def test_a_caller_that_it_hurts_is_no_separate_incident(self, ask, telemetry):
        telemetry.service("edge", error_ratio=0.9, **SLOW).call("edge", "db")

        report = ask("--service", "db").report

        assert "edge" in report["suspects"][0]["affects"]
        assert [suspect["service"] for suspect in report["elsewhere"]] == ["batch"]

    def test_a_name_in_the_question_is_only_a_hint(self, ask):
        report = ask(about="is mail slow?").report

        assert (report["verdict"], report["scope"]["services"]) == ("incident", ["mail"])
        assert "; mail looked normal; separately, batch" in report["summary"]


def test_a_service_with_no_vital_signs_is_not_called_healthy(ask, telemetry):
    telemetry.service("web").metric("db", "cpu_usage_cores", 0.3)

    run = ask("--service", "db")

    assert run.report["verdict"] == "inconclusive"
    assert [(row["service"], row["checked"]) for row in run.report["coverage"]] == [
        ("db", ["saturation"])
    ]


def test_a_service_that_falls_silent_explains_its_callers_errors(ask, telemetry):
    telemetry.service("web", error_ratio=0.3).service("db", end=telemetry.onset).call("web", "db")

    assert ask().cause == ("db", "crash")


@pytest.mark.parametrize(
    ("crashes_at", "cause"), [(0, ("db", "crash")), (-10 * MINUTE, ("web", "errors"))]
)
def test_with_no_graph_a_crash_explains_errors_that_begin_with_it(
    ask, telemetry, crashes_at, cause
):
    telemetry.service("web", error_ratio=0.9)
    telemetry.service("db").metric("db", "restarts", 0, 3, since=crashes_at)

    assert ask().cause == cause


class TestTheDayBefore:
    def test_excuses_a_nightly_job(self, ask, telemetry):
        for days_ago, since in ((0, 0), (1, 240), (2, -120)):
            telemetry.service("api", days_ago=days_ago, since=since, cpu_usage_cores=2, **SLOW)

        report = ask().report

        assert report["verdict"] == "healthy"
        assert report["summary"].endswith("as it did on earlier days.")

    @pytest.mark.parametrize(("latency", "verdict"), [(0.4, "inconclusive"), (1.5, "incident")])
    def test_once_is_a_coincidence(self, ask, telemetry, latency, verdict):
        for days_ago in (0, 1):
            telemetry.service("api", days_ago=days_ago, latency_p99_seconds=latency)

        assert ask().report["verdict"] == verdict

    def test_does_not_excuse_what_began_at_a_release(self, ask, telemetry):
        for days_ago in (0, 1, 2):
            telemetry.service("api", days_ago=days_ago, **SLOW)
        telemetry.flags()
        changes = f"time,service,kind,version\n{telemetry.onset - MINUTE},api,release,2\n"
        (telemetry.folder / "changes.csv").write_text(changes)

        assert ask().report["verdict"] == "incident"

    def test_does_not_excuse_what_was_far_milder(self, ask, telemetry):
        telemetry.service("api", **SLOW).service("api", days_ago=1, latency_p99_seconds=0.3)

        assert ask().report["verdict"] == "incident"

    def test_does_not_excuse_failing_every_night(self, ask, telemetry):
        telemetry.service("api", error_ratio=0.2).service("api", days_ago=1, error_ratio=0.2)

        assert ask().report["verdict"] == "incident"

    def test_exposes_trouble_older_than_the_baseline(self, ask, telemetry):
        telemetry.service("api", since=-DAY, **SLOW).service("api", days_ago=1)

        report = ask().report

        assert (report["verdict"], report["onset"]) == ("incident", None)
        assert "api slowed down at an unknown time" in report["summary"]


class TestLogsAgainstMetrics:
    @pytest.fixture(autouse=True)
    def chatter(self, telemetry):
        telemetry.log("api", "INFO ok {n}", 5)

    def test_agree(self, ask, telemetry):
        telemetry.service("api", error_ratio=0.2).log("api", "ERROR boom {n}", 60, since=0)

        assert "Logs and metrics agree in time: both changed at 12:00." in inferred(ask())

    def test_differ_in_time(self, ask, telemetry):
        telemetry.service("api", error_ratio=0.2).log("api", "ERROR boom", 60, since=HOUR / 4)

        assert "logs changed at 12:15 and metrics at 12:00" in inferred(ask())

    def test_only_logs_show_it(self, ask, telemetry):
        telemetry.service("api").log("api", "ERROR boom {n}", 60, since=0)

        assert "conflict: its logs show trouble, but its metrics do not" in inferred(ask())

    def test_only_metrics_show_it(self, ask, telemetry):
        telemetry.service("api", error_ratio=0.2)

        assert "conflict: more requests failed, but it logged no more errors" in inferred(ask())


class TestNeverHealthy:
    def test_after_an_earlier_outage_in_the_baseline(self, ask, telemetry):
        telemetry.service("api", error_ratio=0.4, latency_p99_seconds=3)
        earlier = telemetry.onset - 50 * MINUTE
        telemetry.rows = [
            (t, s, m, v * 200 if m == "error_ratio" and 0 <= t - earlier < 10 * MINUTE else v)
            for t, s, m, v in telemetry.rows
        ]

        run = ask()

        assert (run.report["verdict"], run.cause[0]) == ("incident", "api")
        assert run.facts("api", "errors")[0]["abnormal"]

    def test_where_most_requests_have_always_failed(self, ask, telemetry):
        telemetry.service("api", since=-DAY, error_ratio=0.6)

        assert ask().report["verdict"] == "inconclusive"
        run = ask(about="is api ok?")

        assert (run.report["verdict"], run.cause) == ("incident", ("api", "errors"))
        assert "too high to be normal" in run.report["summary"]

    @pytest.mark.parametrize(
        ("metric", "kind"), [("pool_usage_ratio", "connection-pool"), ("disk_used_ratio", "disk")]
    )
    def test_where_the_last_headroom_went(self, ask, telemetry, metric, kind):
        telemetry.service("api", **SLOW).metric("api", metric, 0.75, 1.0)

        assert ask().cause == ("api", kind)

    def test_where_errors_come_in_bursts(self, ask, telemetry):
        telemetry.service("api")
        telemetry.rows = [
            (t, s, m, 0.9 if m == "error_ratio" and t >= telemetry.onset and t % 300 == 60 else v)
            for t, s, m, v in telemetry.rows
        ]

        run = ask()

        assert run.report["verdict"] == "incident"
        assert "to 90% in 6 bursts from 12:01" in run.facts("api", "errors")[0]["statement"]

    def test_where_errors_have_only_just_begun(self, ask, telemetry):
        telemetry.service("api", since=HOUR / 2, error_ratio=0.7, **SLOW)

        assert ask().report["verdict"] == "incident"

    def test_where_traffic_stops(self, ask, telemetry):
        telemetry.service("api", requests_per_second=0, cpu_usage_cores=0.01)

        run = ask()

        assert (run.report["verdict"], run.cause) == ("incident", ("api", "unknown"))
        assert "did not rise: it went from 0.3 cores" in run.facts("api", "cpu")[0]["statement"]

    def test_where_all_metrics_stop_early(self, ask, telemetry):
        telemetry.service("api", end=telemetry.onset).log("api", "INFO ok", 5)

        report = ask().report

        assert (report["verdict"], report["degraded"]) == ("inconclusive", False)
        assert "no metrics of any service after 12:00" in report["summary"]

    @pytest.mark.parametrize(
        "line",
        [
            '10.0.0.1 - - [10/Feb/2026:12:00:00 +0000] "GET /a/{n} HTTP/1.1" %d 12',
            "level=info msg=served status=%d",
        ],
    )
    def test_where_access_logs_turn_to_5xx(self, ask, telemetry, line):
        telemetry.log("api", line % 200, 60, until=0).log("api", line % 502, 60, since=0)

        assert ask().report["verdict"] == "incident"


def test_a_corner_that_always_fails_unfelt_does_not_answer_a_question_about_another(ask, telemetry):
    for name in ("flags", "flags-store"):
        telemetry.service(name, since=-DAY, error_ratio=0.9)
    telemetry.service("web").call("web", "flags", "flags-store")

    assert ask().report["verdict"] == "inconclusive"
    assert ask(about="is web ok?").report["verdict"] == "healthy"
    assert "too high to be normal" in ask("--format", "terminal", about="is web ok?").out


def test_a_single_spike_is_healthy_but_is_mentioned(ask, telemetry):
    telemetry.service("api", since=0, until=30, latency_p99_seconds=4)

    run = ask()

    assert run.report["verdict"] == "healthy"
    assert "with a peak of" in run.facts("api", "latency")[0]["statement"]


def test_health_is_qualified_where_failures_cannot_be_seen(ask, telemetry):
    telemetry.metric("api", "latency_p99_seconds", 0.1).metric("api", "memory_bytes", 1e308)

    assert ask().report["summary"].endswith("though failed requests could not be seen.")
