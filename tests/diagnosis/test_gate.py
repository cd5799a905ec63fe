"""The gate after a release, on a real Prometheus: any change in what users get fails it."""

import numpy as np
import pytest

from opsagent.util.units import DAY, MINUTE
from tests.support.scenes import Scenes
from tests.support.telemetry import seconds_from

SCENES = Scenes()
AFTER = 5 * MINUTE


def serve(out, name, **rates):
    """Requests a second by status, as in ok=40 or failed=2."""
    codes = {"ok": "200", "unauthorized": "401", "missing": "404", "failed": "500"}
    codes |= {"unanswered": "0", "redirected": "302"}
    for key, rate in rates.items():
        out.counter("http_requests_total", {"job": name, "code": codes[key]}, rate)


def release(out, step):
    serve(out, "cart", ok=30, failed=0.01)
    for version, running in (("1.4.0", step(1, np.nan)), ("1.5.0", step(np.nan, 1))):
        out.gauge("checkout_build_info", {"job": "checkout", "version": version}, running)


def scene(write):
    def with_a_release(out, step):
        release(out, step)
        write(out, step, np.cumsum(step(0, out.step)))

    return SCENES.add(write.__name__, scrape=15, after=AFTER + 15)(with_a_release)


@scene
def good(out, step, since):
    serve(out, "checkout", ok=40, missing=1, failed=0.02)


@scene
def a_few_more_fail(out, step, since):
    serve(out, "checkout", ok=40, failed=np.where(since == 60, 0.2, 0.02))


@scene
def all_get_401(out, step, since):
    serve(out, "checkout", ok=step(40, 0), unauthorized=step(0.2, 40))


@scene
def all_are_redirected(out, step, since):
    serve(out, "checkout", ok=step(40, 0), redirected=step(0.2, 40))


@scene
def most_were_always_redirected(out, step, since):
    serve(out, "checkout", ok=step(10, 9), redirected=step(30, 32))


@scene
def traffic_collapses(out, step, since):
    serve(out, "checkout", ok=step(40, 4))


@scene
def all_fail_for_half_a_minute(out, step, since):
    down = (since > 60) & (since <= 90)
    serve(out, "checkout", ok=np.where(down, 0, 20), failed=np.where(down, 20, 0))


@scene
def vanishes(out, step, since):
    total = np.arange(len(out.times)) * 600
    out.gauge("http_requests_total", {"job": "checkout", "code": "200"}, step(total, np.nan))


@scene
def new_and_failing(out, step, since):
    serve(out, "checkout", ok=step(0, 30), failed=step(0, 10))


@scene
def half_get_no_response(out, step, since):
    serve(out, "checkout", ok=step(40, 20), unanswered=step(0, 20))


@scene
def grpc_in_capitals(out, step, since):
    for code, rate in (("OK", step(40, 20)), ("DEADLINE_EXCEEDED", step(0, 20))):
        out.counter("grpc_server_handled_total", {"job": "checkout", "grpc_code": code}, rate)


@scene
def a_scanner_adds_404s(out, step, since):
    serve(out, "checkout", ok=40, missing=step(0.4, 30))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with SCENES.served(tmp_path_factory.mktemp("metrics"), "prometheus") as url:
        yield url


@pytest.fixture
def gate(investigate, server):
    def run(name, *flags, question="is checkout ok?", since=("--since", "10m"), later=0):
        now = ("--now", SCENES.onset(name) + AFTER + later, "--prometheus", server)
        wanted = ("--service", "checkout", "--fail-on", "not-healthy")
        return investigate(question, *now, *wanted, *since, *flags)

    return run


@pytest.mark.parametrize("since", ["10m", "deploy"])
@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("good", "healthy"),
        ("a_few_more_fail", "healthy"),
        ("all_get_401", "incident"),
        ("all_are_redirected", "inconclusive"),
        ("most_were_always_redirected", "healthy"),
        ("traffic_collapses", "incident"),
        ("all_fail_for_half_a_minute", "incident"),
        ("vanishes", "incident"),
        ("new_and_failing", "incident"),
        ("half_get_no_response", "incident"),
        ("grpc_in_capitals", "incident"),
        ("a_scanner_adds_404s", "inconclusive"),
    ],
)
def test_only_a_good_release_passes(gate, name, verdict, since):
    run = gate(name, since=("--since", since))

    assert (run.report["verdict"], run.code) == (verdict, int(verdict != "healthy"))


def test_a_burst_is_stated_in_counts_and_not_as_a_smeared_rate(gate):
    [burst] = gate("all_fail_for_half_a_minute").facts("checkout", "errors")

    assert burst["counts"]["count"] == pytest.approx(600, rel=0.02)
    assert f"{burst['counts']['count']} of " in burst["statement"]


def test_the_coverage_says_what_was_not_checked(gate):
    [coverage] = gate("good").report["coverage"]

    assert (coverage["service"], coverage["checked"]) == ("checkout", ["errors", "traffic"])
    assert set(coverage["unchecked"]) == {"latency", "saturation", "logs"}
    text = gate("good", "--format", "terminal").out
    assert "Checked errors and traffic of checkout; not latency, saturation or logs" in text


@pytest.mark.parametrize(
    "how",
    [
        {"since": ("--since", "deploy")},
        {"since": (), "question": "is checkout ok since the deploy?"},
    ],
    ids=["flag", "question"],
)
def test_since_deploy_starts_the_window_at_the_release(gate, how):
    assert seconds_from(gate("good", **how).report["scope"]["start"], SCENES.onset("good")) <= 30


def test_since_deploy_with_no_release_in_the_last_day_is_an_error(investigate, telemetry):
    flags = telemetry.service("checkout").flags()[:2]
    changes = f"time,service,kind,version\n{telemetry.onset - 2 * DAY},checkout,release,1.5.0\n"
    (telemetry.folder / "changes.csv").write_text(changes)

    run = investigate("is it ok?", *flags, "--service", "checkout", "--since", "deploy")

    assert (run.code, run.out) == (2, "")
    assert "No release of checkout was found in the last day" in run.err


class TestAfterARelease:
    """The release came at the onset, and the gate runs 20 minutes later."""

    @pytest.fixture
    def verdict(self, investigate, telemetry):
        def run():
            flags = (*telemetry.flags()[:2], "--now", int(telemetry.onset + 20 * MINUTE))
            changes = f"time,service,kind,version\n{telemetry.onset},api,release,2\n"
            (telemetry.folder / "changes.csv").write_text(changes)
            asked = ("--service", "api", "--since", "deploy")
            return investigate("is it ok?", *flags, *asked).report["verdict"]

        return run

    @pytest.mark.parametrize(("after", "expected"), [(0.02, "healthy"), (0.9, "incident")])
    def test_older_trouble_is_excused_only_if_it_got_no_worse(
        self, verdict, telemetry, after, expected
    ):
        telemetry.metric("api", "requests_per_second", 50)
        for time in range(int(telemetry.start), int(telemetry.end), 30):
            minute = (time - telemetry.onset) / MINUTE
            share = 0.02 if -10 <= minute < 0 else after if 0 <= minute < 3 else 0.001
            telemetry.rows.append((time, "api", "error_ratio", share))

        assert verdict() == expected

    @pytest.mark.parametrize(("minutes", "expected"), [(0, "healthy"), (10, "incident")])
    def test_a_warm_up_begins_with_it(self, verdict, telemetry, minutes, expected):
        when = {"since": minutes * MINUTE, "until": (minutes + 4) * MINUTE}
        telemetry.service("api", latency_p99_seconds=0.4, **when)

        assert verdict() == expected

    def test_a_warm_up_does_not_override_a_threshold(self, verdict, telemetry, home):
        (home / "config.toml").write_text("[thresholds]\nslowdown = 1.5")
        telemetry.service("api", latency_p99_seconds=0.4, until=6 * MINUTE)

        assert verdict() == "incident"

    def test_a_hole_in_its_metrics_is_no_health(self, verdict, telemetry):
        telemetry.service("api").service("mail")
        hole = range(int(telemetry.onset) + MINUTE, int(telemetry.onset) + 16 * MINUTE)
        telemetry.rows = [row for row in telemetry.rows if row[1] == "mail" or row[0] not in hole]

        assert verdict() == "inconclusive"

    def test_nor_are_logs_that_stop_beside_other_metrics(self, verdict, telemetry):
        telemetry.service("mail").log("api", "INFO ok {n}", 60, until=MINUTE)

        assert verdict() == "inconclusive"

    def test_nor_are_files_that_end_at_once(self, verdict, telemetry):
        telemetry.service("api", end=telemetry.onset + MINUTE)

        assert verdict() == "inconclusive"

    @pytest.mark.parametrize(("minutes", "expected"), [(54, "incident"), (90, "inconclusive")])
    def test_nor_are_errors_that_filled_the_baseline(self, verdict, telemetry, minutes, expected):
        telemetry.service("api", error_ratio=0.08, since=-minutes * MINUTE)

        assert verdict() == expected


class TestThresholds:
    def verdict(self, ask, home, settings):
        (home / "config.toml").write_text(settings)
        return ask("--service", "api").report["verdict"]

    @pytest.mark.parametrize(
        ("settings", "verdict"),
        [
            ("", "incident"),
            ("[thresholds]\nerror_rate = 0.05", "healthy"),
            ("[thresholds.services.api]\nerror_rate = 0.05", "healthy"),
            ("[thresholds.services.mail]\nerror_rate = 0.05", "incident"),
        ],
    )
    def test_a_team_may_tolerate_more_errors(self, ask, telemetry, home, settings, verdict):
        telemetry.service("api", error_ratio=0.03)

        assert self.verdict(ask, home, settings) == verdict

    @pytest.mark.parametrize(
        ("faulty", "setting"),
        [
            ({"latency_p99_seconds": 0.14}, "slowdown = 1.3"),
            ({"error_ratio": 0.004}, "error_rate = 0.003"),
        ],
    )
    def test_or_mind_less(self, ask, telemetry, home, faulty, setting):
        telemetry.service("api", **faulty)

        assert self.verdict(ask, home, "") != "incident"
        assert self.verdict(ask, home, f"[thresholds]\n{setting}") == "incident"

    def test_a_percentage_is_refused_with_the_fix(self, ask, telemetry, home):
        (home / "config.toml").write_text("[thresholds]\nerror_rate = 5")
        telemetry.service("api")

        run = ask()

        assert run.code == 2
        assert "thresholds.error_rate" in run.err
