"""`investigate --alert`. In the files, api fails from the onset, web feels it, and mail is well."""

import json

import pytest

import opsagent
from opsagent.util.units import DAY, HOUR, MINUTE, rfc3339
from tests.support.alerts import alert, body
from tests.support.telemetry import ONSET, seconds_from

FIRED = ONSET + 5 * MINUTE
FAILING = alert("Failing", FIRED, summary="requests fail", service="web")
DEMO = ("--demo", "--now", "2026-02-11T09:00:00Z")
DEMO_ONSET = ONSET + 10 * HOUR + 3 * MINUTE


@pytest.fixture
def files(telemetry):
    telemetry.service("api", error_ratio=0.2).service("web", error_ratio=0.1).service("mail")
    return *telemetry.call("web", "api").flags()[:2], "--now", int(ONSET + DAY)


def alert_rows(run):
    return [moment["text"] for moment in run.report["timeline"] if moment["alert"]]


@pytest.mark.parametrize("delay", [0, 5, 20])
def test_the_labels_and_the_start_lead_to_the_cause(alerted, files, delay):
    run = alerted([alert("Failing", ONSET + delay * MINUTE, None, "it fails", app="web")], *files)

    assert (run.cause, run.report["scope"]["services"]) == (("api", "errors"), ["web"])
    assert seconds_from(run.report["onset"], ONSET) <= 30
    assert run.report["question"] == "Why did the alert Failing fire?"
    assert alert_rows(run) == ["alert Failing fired for web: it fails"]
    assert "Failing" not in run.report["summary"]


def test_trouble_elsewhere_is_not_the_cause_and_the_alert_rules_health_out(alerted, files):
    report = alerted([alert("Backlog", FIRED, service="mail")], *files).report

    assert (report["verdict"], report["suspects"]) == ("inconclusive", [])
    assert report["elsewhere"][0]["service"] == "api"
    assert "Backlog" in report["summary"]
    assert report["actions"][0]["text"].startswith("Run the query of Backlog")
    assert [moment["alert"] for moment in report["timeline"]] == ["Backlog"]


def test_a_model_cannot_call_a_service_healthy_while_its_alert_fires(alerted, files, model):
    model.script(
        "summary", lambda asked: {"conclusion": asked.sentence("mail is healthy.", "mail")}
    )

    report = alerted([alert("Backlog", FIRED, service="mail")], *files).report

    assert report["summary"].endswith("explains it. Nothing abnormal shows in mail.")
    assert report["model"]["conclusion"] is None


def test_trouble_that_began_after_the_alert_does_not_explain_it(alerted, files):
    run = alerted([alert("Early", ONSET - 15 * MINUTE, service="api")], *files)

    assert "nothing measured explains it: what follows began later." in run.report["summary"]


@pytest.mark.parametrize("labels", [{"service": "billing"}, {"job": "kube-state-metrics"}, {}])
def test_an_alert_with_no_known_service_looks_at_all_and_claims_nothing(alerted, files, labels):
    run = alerted([alert("Odd", FIRED, **labels)], *files)

    assert (run.code, run.cause, run.report["scope"]["services"]) == (0, ("api", "errors"), [])
    assert "may be unrelated to Odd" in run.report["summary"]
    assert ("An alert names billing" in run.gaps) == ("service" in labels)


def test_a_service_that_cannot_be_seen_is_not_healthy_because_the_others_are(alerted, telemetry):
    files = telemetry.service("mail").flags()[:2]
    unseen, seen = alert("Down", FIRED, service="billing"), alert("Down", FIRED, service="mail")

    report = alerted([unseen], *files).report

    assert report["verdict"] == "inconclusive"
    [gap] = [gap for gap in report["gaps"] if gap["blind"]]
    assert "billing" in gap["text"]
    assert "billing" in report["summary"]
    assert "Nothing abnormal shows in mail" in alerted([unseen, seen], *files).report["summary"]


def test_an_alert_on_another_service_than_the_one_asked_about_is_not_dismissed(alerted, files):
    report = alerted([FAILING], *files, "--service", "mail").report

    assert (report["verdict"], report["scope"]["services"]) == ("healthy", ["mail"])
    assert all(name in report["summary"] for name in ("Failing", "web"))
    assert "threshold" not in str(report["actions"])


@pytest.mark.parametrize(
    "labels",
    [
        {"job": "kube-state-metrics", "pod": "web-7d9f8b6c5-x2x9z"},
        {"service": "unheard-of", "container": "web"},
        {"service": "storefront"},
        {"unit": "web", "service": "mail"},
    ],
)
def test_pods_aliases_and_the_service_label_name_the_service(alerted, files, home, labels):
    (home / "config.toml").write_text('aliases.storefront = "web"\nloki.service_label = "unit"')

    run = alerted([alert("Failing", FIRED, **labels)], *files, "--dry-run")

    assert run.report["scope"]["services"] == ["web"]


@pytest.mark.parametrize(
    "text", ["mail slow tomorrow at 25:00", "weather poem", "since 3 days ago"]
)
def test_an_alerts_text_is_no_time_service_or_topic(alerted, files, text):
    odd = alerted([alert(text, FIRED, summary=text)], *files).report

    assert odd["verdict"] == "incident"
    assert odd["scope"] == alerted([alert("Plain", FIRED)], *files).report["scope"]


def test_flags_and_a_question_beat_the_alert(alerted, files):
    def scope(*words):
        return alerted([FAILING], *files, "--dry-run", *words).report["scope"]

    assert scope("--service", "mail")["services"] == scope("is mail ok?")["services"] == ["mail"]
    assert scope("--at", int(ONSET))["start"] == rfc3339(ONSET - 15 * MINUTE)
    assert scope("what happened yesterday at 11:30?")["start"] == rfc3339(ONSET - 45 * MINUTE)
    assert scope("tell me more") == scope("is web ok?") == scope()
    earlier = alerted([FAILING], *files, "--at", int(ONSET - 50 * MINUTE)).report
    assert earlier["summary"].startswith("The alert Failing fired outside this window.")


def test_a_storm_over_several_services_is_one_row(alerted, files):
    names = ("api", "web", "mail", "web")
    storm = [alert("Bad", FIRED + n, app=names[n % 4], pod=f"p{n}") for n in range(200)]
    old = [alert("Old", ONSET - 9 * DAY, service="mail"), alert("Watchdog", FIRED + 2 * HOUR)]

    run = alerted([*old, *storm, storm[0]], *files)

    assert (run.cause, len(run.report["alerts"])) == (("api", "errors"), 202)
    assert alert_rows(run) == [
        "alert Old fired for mail, 8 days before the window",
        "alert Bad fired for api, web and mail (200 alerts)",
    ]
    assert run.report["summary"].endswith("Nothing measured explains the alerts on mail.")
    assert "Older alerts were not looked into: Old." in run.gaps


def test_a_resolved_alert_is_followed_to_its_end(alerted):
    ended = DEMO_ONSET + 40 * MINUTE

    run = alerted([alert("Slow", DEMO_ONSET + 120, ended, service="gateway")], *DEMO)

    assert run.cause == ("order-service", "connection-pool")
    assert run.report["suspects"][0]["ended"]
    assert "alert Slow fired for gateway, until 22:43" in alert_rows(run)


@pytest.mark.parametrize(("ahead", "warned"), [(-3, False), (0, False), (20, False), (7200, True)])
def test_an_alert_of_this_moment_or_from_a_fast_clock_ends_now(alerted, files, ahead, warned):
    run = alerted([alert("Failing", FIRED + ahead, service="web")], *files, "--now", int(FIRED))

    assert (run.cause, run.report["scope"]["end"]) == (("api", "errors"), rfc3339(FIRED))
    assert ("Check the clocks" in run.gaps) == warned


def test_an_old_alert_is_looked_at_where_it_began_unless_that_data_is_gone(alerted):
    def dry(days):
        old = alert("Slow", DEMO_ONSET - days * DAY, service="gateway")
        return alerted([old], *DEMO, "--dry-run")

    kept, gone = dry(2), dry(30)

    assert kept.report["scope"]["start"] == rfc3339(DEMO_ONSET - 2 * DAY - 30 * MINUTE)
    assert "For the present, add --since 1h." in kept.gaps
    assert gone.report["scope"]["end"] == "2026-02-11T09:00:00+00:00"
    assert gone.report["scope"]["services"] == ["gateway"]
    assert "no data from when Slow began, 30 days ago" in gone.gaps


def test_a_recording_keeps_its_alerts_and_takes_others(alerted, investigate, tmp_path):
    def findings(run):
        return {**run.report, "id": None, "usage": None, "trace_id": None, "tasks": None}

    slow = [alert("HighLatency", DEMO_ONSET + 150, service="gateway", owner="ann@example.com")]
    first = alerted(slow, *DEMO, "--record", tmp_path / "kept")
    replay = ("--from", tmp_path / "kept")

    assert len(first.report["alerts"]) == 4
    assert findings(alerted(slow, *replay)) == findings(first)
    assert findings(investigate(first.report["question"], *replay)) == findings(first)
    assert "ann@" not in (tmp_path / "kept" / "opsagent-recording.json").read_text()
    other = alerted([alert("HighLatency", DEMO_ONSET + 150, service="user-service")], *replay)
    assert (other.report["verdict"], other.report["scope"]["services"]) == (
        "inconclusive",
        ["user-service"],
    )


def test_from_python_the_alert_is_a_path_or_the_body(files, home):
    (path := home / "body.json").write_text(json.dumps(body(FAILING)))

    for given in (path, path.read_bytes()):
        report = opsagent.investigate(alert=given, paths=files[1], now=str(files[3]))
        assert (report.suspects[0].service, report.alerts[0].name) == ("api", "Failing")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--demo"], "no question and no alert"),
        (["--alert", "-", "--from", "-"], "cannot both read standard input"),
        (["--alert", "absent.json", "--demo"], "Cannot read absent.json: No such file"),
        (["--alert", "-", "--demo"], "Cannot read standard input as JSON"),
    ],
)
def test_wrong_usage_is_explained(command, words, said):
    run = command("investigate", *words, piped="FIRING: Slow")

    assert (run.code, run.out) == (2, "")
    assert said in run.err


def test_opsagent_s_own_list_and_report_can_be_handed_in(command):
    def investigated(piped):
        return command("investigate", "--alert", "-", "--format", "json", *DEMO, piped=piped)

    listed = command("alerts", "--format", "json", *DEMO)
    first = investigated(listed.out)
    second = investigated(first.out)

    assert first.cause == second.cause == ("order-service", "connection-pool")
    handed_in = {(one["started"], one["summary"]) for one in first.report["alerts"]}
    assert handed_in >= {(one["started"], one["summary"]) for one in listed.report["alerts"]}
    assert "startsAt" not in first.err


def test_a_silenced_alert_of_its_own_list_is_left_out(command, files):
    listed = [
        {"labels": {"alertname": name, "service": name}, "state": state, "started": rfc3339(FIRED)}
        for name, state in (("mail", "silenced"), ("api", "firing"))
    ]

    run = command(
        "investigate", "--alert", "-", "--format", "json", *files, piped=json.dumps(listed)
    )

    assert [one["name"] for one in run.report["alerts"]] == ["api"]


def test_an_assumed_start_is_warned_of(alerted, files):
    undated = [{"labels": FAILING["labels"]}]

    assert "taken to begin now" in alerted(undated, *files).err
    assert "taken to begin now" not in alerted(undated, *files, "--at", int(FIRED)).err
    assert "taken to begin now" not in alerted(undated, *files, "yesterday at 22:00").err
    assert "taken to begin now" in alerted(undated, *files, "what broke?").err
    over = [undated[0] | {"status": "resolved", "endsAt": FAILING["startsAt"]}]
    assert "taken to begin now" not in alerted(over, *files).err


def test_an_alert_s_name_in_place_of_a_file_points_to_the_list(command):
    assert "opsagent alerts HighLatency" in command("investigate", "--alert", "HighLatency").err
