"""Faults that began early, grew slowly, ended, overlap or recur, through the whole command."""

import numpy as np
import pytest

from opsagent.util.units import DAY, HOUR, MINUTE
from tests.support.telemetry import seconds_from

SLOW = {"latency_p99_seconds": 1.5}


def shaped(telemetry, service, metric, level_at, hours=14, days_ago=0):
    """`level_at` takes hours from the onset."""
    times = np.arange(telemetry.onset - hours * HOUR, telemetry.end + 1, MINUTE)
    noise = np.random.default_rng(3).normal(1, 0.004, len(times))
    telemetry.rows += [
        (int(time) - days_ago * DAY, service, metric, level_at((time - telemetry.onset) / HOUR) * n)
        for time, n in zip(times, noise, strict=True)
    ]


def serving(telemetry, service="api"):
    telemetry.metric(service, "latency_p99_seconds", 0.1).metric(service, "error_ratio", 0.001)


def released(telemetry, *changes):
    telemetry.folder.mkdir(exist_ok=True)
    rows = [f"{int(telemetry.onset + t)},api,{new},{old}" for t, new, old in changes]
    text = "\n".join(["time,service,version,previous", *rows, ""])
    (telemetry.folder / "changes.csv").write_text(text)


class TestLookingBack:
    @pytest.mark.parametrize("hours", [3, 10, 40])
    def test_finds_the_onset_its_cause_and_its_trigger(self, ask, telemetry, hours):
        shaped(telemetry, "api", "error_ratio", lambda h: 0.6 if h >= -hours else 0.001, 50)
        shaped(telemetry, "api", "cpu_usage_cores", lambda h: 3 if h >= -hours else 0.3, 50)
        released(telemetry, (-hours * HOUR - 5 * MINUTE, "v2", "v1"), (-2 * HOUR, "v3", "v2"))

        run = ask("--service", "api")

        assert run.cause == ("api", "cpu")
        assert seconds_from(run.report["onset"], telemetry.onset - hours * HOUR) <= MINUTE
        assert "5 min after release v2" in run.report["summary"]

    def test_says_how_far_it_looked_in_vain(self, ask, telemetry):
        shaped(telemetry, "api", "error_ratio", lambda h: 0.6, 7 * 24)

        run = ask("--service", "api")

        assert run.report["onset"] is None
        assert "no start found back to Thu 10:45" in run.facts("api", "errors")[0]["statement"]
        assert run.report["usage"]["queries"] == 5  # today, the day before, and three looks

    @pytest.mark.parametrize(("was", "verdict"), [(0.1, "incident"), (0.7, "healthy")])
    def test_with_no_day_before_earlier_hours_stand_in(self, ask, telemetry, was, verdict):
        shaped(telemetry, "api", "latency_p99_seconds", lambda h: 1.2 if h >= -3 else was, 6)

        assert ask().report["verdict"] == verdict

    def test_costs_an_ordinary_incident_nothing(self, ask, telemetry):
        telemetry.service("api", **SLOW)

        assert ask().report["usage"]["queries"] == 3  # the day before and a breakdown, too


class TestSlowClimbs:
    def test_a_leak_that_ends_in_restarts_is_memory(self, ask, telemetry):
        serving(telemetry)
        mib = lambda h: 400 + 60 * (max(h + 10, 0) if h < 0 else h)  # noqa: E731
        shaped(telemetry, "api", "memory_bytes", lambda h: mib(h) * 2**20)
        telemetry.metric("api", "restarts", 0, 3)

        run = ask()

        assert (run.report["verdict"], run.cause) == ("incident", ("api", "memory"))
        assert seconds_from(run.report["onset"], telemetry.onset - 10 * HOUR) < 20 * MINUTE
        assert run.facts("api", "memory")[0]["growth"]["per_hour"] == pytest.approx(
            60 * 2**20, 0.05
        )
        assert run.report["summary"].endswith("it ran out at 12:00.")

    def test_a_leak_is_dated_from_before_its_first_kill(self, ask, telemetry):
        serving(telemetry)
        shaped(telemetry, "api", "memory_bytes", lambda h: 4e8 + 6e8 * (max(h + 4, 0) % 1))
        telemetry.metric("api", "oom_kills", 0, 3)

        run = ask()

        assert run.cause == ("api", "memory")
        assert seconds_from(run.report["onset"], telemetry.onset - 4 * HOUR) < 10 * MINUTE

    @pytest.mark.parametrize("hours", [0.1, 0.7, 3])
    def test_a_sawtooth_heap_is_no_leak(self, ask, telemetry, hours):
        serving(telemetry)
        shaped(telemetry, "api", "heap_bytes", lambda h: 2e8 + 8e8 * ((h - 0.6) / hours % 1))

        report = ask().report

        assert report["verdict"] == "healthy"
        assert not any(fact["growth"] for fact in report["evidence"])

    def test_a_crash_beside_a_sawtooth_is_a_crash(self, ask, telemetry):
        serving(telemetry)
        shaped(telemetry, "api", "heap_bytes", lambda h: 2e8 + 8e8 * (h / 0.1 % 1))
        telemetry.metric("api", "restarts", 0, 5)

        assert ask().cause == ("api", "crash")

    @pytest.mark.parametrize(
        ("an_hour", "verdict"), [(0.04, "incident"), (0.01, "inconclusive"), (0.001, "healthy")]
    )
    def test_a_disk_is_as_grave_as_its_time_is_short(self, ask, telemetry, an_hour, verdict):
        serving(telemetry)
        shaped(telemetry, "api", "disk_used_ratio", lambda h: 0.86 + an_hour * max(h, -9))

        report = ask().report

        assert report["verdict"] == verdict
        assert ("before it is full at about 15:" in report["actions"][0]["text"]) is (
            an_hour > 0.03
        )

    @pytest.mark.parametrize(
        ("metric", "usual", "kind"),
        [("consumer_lag", 200, "queue-lag"), ("latency_p99_seconds", 0.1, "latency")],
    )
    def test_other_ramps(self, ask, telemetry, metric, usual, kind):
        shaped(telemetry, "api", metric, lambda h: usual * (1 + 4 * max(h + 5, 0)))
        telemetry.metric("api", "error_ratio", 0.001)

        run = ask()

        assert run.cause == ("api", kind)
        assert seconds_from(run.report["onset"], telemetry.onset - 5 * HOUR) < 15 * MINUTE

    def test_a_ramp_of_every_morning_is_healthy(self, ask, telemetry):
        for days_ago in (0, 1):
            ramp = lambda h: 0.1 * (1 + max(h + 3, 0))  # noqa: E731
            shaped(telemetry, "api", "latency_p99_seconds", ramp, days_ago=days_ago)

        assert ask().report["verdict"] == "healthy"


class TestRecovery:
    def test_has_an_end_though_memory_stays_high(self, ask, telemetry):
        telemetry.metric("api", "latency_p99_seconds", 0.1, 1.5, until=12 * MINUTE)
        telemetry.metric("api", "memory_bytes", 4e8, 6e9)

        report = ask().report

        assert seconds_from(report["suspects"][0]["ended"], telemetry.onset + 12 * MINUTE) == 0
        assert report["summary"].endswith("until 12:12 (12 min in all).")
        assert report["timeline"][-1]["text"] == "api: back to normal after 12 min"

    def test_has_none_while_requests_still_fail(self, ask, telemetry):
        telemetry.metric("api", "latency_p99_seconds", 0.1, 1.5, until=12 * MINUTE)
        telemetry.metric("api", "error_ratio", 0.001, 0.2)

        assert ask().report["suspects"][0]["ended"] is None


class TestTwoIncidents:
    @pytest.fixture
    def scene(self, telemetry):
        telemetry.service("web", **SLOW).service("db", cpu_usage_cores=3, **SLOW).call("web", "db")
        telemetry.service("mail").service("batch", error_ratio=0.3).call("batch", "mail")

    def test_are_kept_apart_and_each_is_sure(self, ask, scene):
        report = ask().report

        assert [suspect["service"] for suspect in report["suspects"]] == ["db", "web"]
        assert [suspect["service"] for suspect in report["elsewhere"]] == ["batch"]
        assert {report[key][0]["confidence"] for key in ("suspects", "elsewhere")} == {"high"}
        assert "batch" in report["summary"]

    def test_the_one_asked_about_comes_first(self, ask, scene):
        run = ask(about="what is wrong with batch?")

        assert run.cause == ("batch", "errors")
        assert [suspect["service"] for suspect in run.report["elsewhere"]] == ["db"]

    @pytest.mark.parametrize(("minutes", "apart"), [(3, False), (15, True)])
    def test_with_no_call_graph_only_time_parts_them(self, ask, telemetry, minutes, apart):
        telemetry.service("a", **SLOW).service("b", error_ratio=0.3, since=minutes * MINUTE)

        assert bool(ask().report["elsewhere"]) is apart


class TestRollingRestart:
    def restart(self, telemetry, until=8 * MINUTE, **faulty):
        faulty = {"latency_p99_seconds": 0.35, "cpu_usage_cores": 0.9, **faulty}
        telemetry.service("api", until=until, **faulty).call("web", "api")
        telemetry.service("web", until=until, latency_p99_seconds=0.35)
        telemetry.log("api", "INFO ok {n}", 5)

    def test_is_healthy_going_by_its_start_up_lines(self, ask, telemetry):
        self.restart(telemetry)
        telemetry.log("api", "INFO Listening on port 8080", 4, since=0, until=6 * MINUTE)

        report = ask().report

        assert report["verdict"] == "healthy"
        assert report["summary"].endswith("while api was being restarted.")

    @pytest.mark.parametrize(
        ("harm", "verdict"),
        [
            ({}, "healthy"),
            ({"until": DAY}, "incident"),
            ({"error_ratio": 0.2}, "incident"),
            (SLOW, "incident"),
        ],
    )
    def test_a_release_is_excused_only_a_warm_up(self, ask, telemetry, harm, verdict):
        self.restart(telemetry, **harm)
        released(telemetry, (0, "v2", "v1"))

        assert ask().report["verdict"] == verdict

    def test_what_a_rollback_ended_was_no_warm_up(self, ask, telemetry):
        self.restart(telemetry)
        released(telemetry, (0, "v2", "v1"), (7 * MINUTE, "v1", "v2"))

        assert ask().report["verdict"] == "incident"


@pytest.mark.parametrize(("pool", "verdict"), [(0.6, "healthy"), (1.0, "incident")])
def test_a_nightly_job_may_use_the_pool_but_not_exhaust_it(ask, telemetry, pool, verdict):
    for days_ago in (0, 1, 2):
        telemetry.service("api", days_ago=days_ago, cpu_usage_cores=2, **SLOW)
        telemetry.metric("api", "pool_usage_ratio", 0.2, pool, days_ago=days_ago)

    assert ask().report["verdict"] == verdict
