"""Which change is blamed, and what is said of it, from files through the whole command."""

import re

import pytest

from opsagent.domain.diagnosis import Kind
from opsagent.util.units import MINUTE
from tests.support.telemetry import DEMO_FLAGS, DEMO_QUESTION

DEMO = (DEMO_QUESTION, "--demo", *DEMO_FLAGS)
FAILING, SLOW = {"error_ratio": 0.2}, {"latency_p99_seconds": 1.5}


@pytest.fixture
def ask(investigate, telemetry):
    """Each change is its minutes from the onset, then service, kind, version and previous."""

    def run(*changes, flags=()):
        sources = telemetry.flags()
        rows = [f"{telemetry.onset + minutes * MINUTE},{rest}" for minutes, rest in changes]
        text = "\n".join(["time,service,kind,version,previous", *rows])
        (telemetry.folder / "changes.csv").write_text(text)
        return investigate("what broke?", *sources, *flags)

    return run


def trigger(run):
    id_ = run.report["suspects"][0]["trigger"]
    facts = [fact for fact in run.report["evidence"] if fact["id"] == id_]
    return (facts[0]["service"], facts[0]["change"]["version"]) if id_ else None


def texts(run, part):
    return [item["text"] for item in run.report[part]]


def test_the_demo_keeps_its_kind_and_gains_a_trigger(investigate):
    run = investigate(*DEMO)

    assert run.cause == ("order-service", "connection-pool")
    assert trigger(run) == ("order-service", "2.14.0")
    assert "at 22:03, 3 min after release 2.14.0, and" in run.report["summary"]
    assert texts(run, "timeline")[0] == "order-service: release 2.14.0 (was 2.13.4)"
    assert texts(run, "actions")[0].startswith("Roll back order-service to 2.13.4")
    assert texts(run, "actions")[1].startswith("Free the pool HikariPool-1")
    assert "3.8.1 of user-service at 21:52: order-service is not" in texts(run, "ruled_out")[0]
    assert [fact["abnormal"] for fact in run.facts("user-service", "change")] == [False]


@pytest.mark.parametrize(
    ("changes", "blamed", "kind", "first"),
    [
        ([(-4, "api,release,2,1")], ("api", "2"), "change", "Roll back api to 1,"),
        ([(0.25, "api,release,2,1")], ("api", "2"), "change", "Roll back api to 1,"),
        ([(-9, "api,rollback,1,2")], ("api", "1"), "change", "Roll back api to 2,"),
        ([(-5, "api,release,2,1"), (-1, "api,hotfix,3,2")], ("api", "2"), "change", "api to 1"),
        ([(-5, "api,release,b,a"), (-1, "api,release,a,b")], ("api", "b"), "change", "back to a"),
        ([(-9, "api,scaling,6,2"), (-3, "api,scaling,2,6")], ("api", "2"), "errors", "up to 6"),
        ([(-4, "api,release,2,")], ("api", "2"), "change", "to what it ran before 11:56"),
        ([(-4, "db,release,9,8")], ("db", "9"), "errors", "Roll back db to 8,"),
        ([(-4, "api,config,,")], ("api", None), "change", "Roll back the configuration change"),
        ([(-4, "api,commit,ab12cd3,")], ("api", "ab12cd3"), "errors", "If commit ab12cd3 was"),
        ([(-1, "api,scaling,2,6")], ("api", "2"), "errors", "Scale api back up to 6 replicas"),
        ([(-1, "api,restart,,")], ("api", None), "errors", "when it restarted at 11:59"),
        ([(-20, "api,release,2,1"), (-1, "db,release,9,8")], ("db", "9"), "errors", "db to 8"),
        ([(-20, "api,release,2,1"), (-1, "api,commit,ab12cd3,")], ("api", "2"), "change", "to 1"),
        ([(-20, "api,release,2,1"), (-5, "api,release,3,2")], ("api", "3"), "change", "to 2"),
        ([(-9, "api,commit,ab1,"), (-1, "api,restart,,")], ("api", "ab1"), "errors", "If commit"),
    ],
)
def test_a_change_just_before_is_undone_first(ask, telemetry, changes, blamed, kind, first):
    telemetry.service("api", **FAILING).service("db").call("api", "db")

    run = ask(*changes)

    assert (run.cause, trigger(run)) == (("api", kind), blamed)
    assert first in texts(run, "actions")[0]
    assert [action["urgency"] for action in run.report["actions"]] == [
        "now",
        "next",
        "next",
        "later",
    ]
    assert run.report["timeline"][changes[0][0] > 0]["evidence"] == [
        run.report["suspects"][0]["trigger"]
    ]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ((-4, "mail,release,2,1"), "api is not seen to call it"),
        ((-4, "web,release,2,1"), "api is not seen to call it"),
        ((5, "api,release,2,1"), "after the trouble began"),
        ((0.5, "api,release,2,1"), "after the trouble began"),
        ((-1, "api,rollback,a,b"), "an answer to the trouble"),
        ((-1, "api,release,1.9.0,1.10.0"), "an answer to the trouble"),
        ((-50, "api,release,2,1"), "too long before it began"),
        ((-1, "api,scaling,6,2"), "it took no capacity away"),
    ],
)
def test_other_changes_are_ruled_out_and_nobody_is_sent_to_look(ask, telemetry, change, why):
    telemetry.service("api", **FAILING).service("web", error_ratio=0.1).service("mail")
    telemetry.call("web", "api")

    run = ask(change)

    assert run.cause == ("api", "errors")
    assert {suspect["trigger"] for suspect in run.report["suspects"]} == {None}
    assert any(why in text for text in texts(run, "ruled_out"))
    assert not re.search("releas|roll", " ".join(texts(run, "actions")[:2]))


@pytest.mark.parametrize(
    "pair", [("release,2,1", "release,1,2"), ("scaling,2,6", "scaling,8,2")], ids=str
)
def test_what_was_undone_before_the_onset_is_not_blamed(ask, telemetry, pair):
    telemetry.service("api", **FAILING)

    run = ask((-9, f"api,{pair[0]}"), (-6, f"api,{pair[1]}"))

    assert (run.cause, trigger(run)) == (("api", "errors"), None)
    assert any("things were as before" in text for text in texts(run, "ruled_out"))


@pytest.mark.parametrize("minutes", [-4, -1])
def test_a_second_try_at_a_release_is_no_rollback(ask, telemetry, minutes):
    telemetry.service("api", **FAILING)

    run = ask((-20, "api,release,2,1"), (-12, "api,rollback,1,2"), (minutes, "api,release,2,1"))

    assert texts(run, "actions")[0].startswith("Roll back api to 1, undoing release 2")


def test_a_long_window_does_not_widen_what_is_blamed(investigate, telemetry):
    telemetry.service("api", **FAILING).flags()
    (telemetry.folder / "changes.csv").write_text(f"time,service\n{telemetry.onset + 60},api\n")
    window = ("--start", int(telemetry.onset - 12 * 3600), "--end", int(telemetry.end))

    run = investigate("what broke?", "--from", telemetry.folder, *window)

    assert (run.cause, trigger(run)) == (("api", "errors"), None)


def test_no_kind_sends_the_user_after_a_release_that_is_known():
    for kind in Kind:
        texts = {**kind.cause.texts, **kind.cause.releases_known}

        assert "releas" not in texts["now"] + texts["next"], kind


def test_a_restart_that_is_the_crash_is_no_trigger(ask, telemetry):
    telemetry.service("api", **FAILING).log("api", "INFO ok", 5)
    telemetry.log("api", "panic: nil map {n}", 30, since=0)

    run = ask((-0.5, "api,restart,,"))

    assert (run.cause, trigger(run)) == (("api", "crash"), None)


def test_a_rollback_and_the_recovery_are_in_the_timeline(ask, telemetry):
    telemetry.service("api", until=12 * MINUTE, **FAILING)

    run = ask((-2, "api,release,1.1,1.0"), (11, "api,rollback,1.0,1.1"))

    assert trigger(run) == ("api", "1.1")
    assert texts(run, "timeline")[-2:] == [
        "api: rolled back to 1.0",
        "api: back to normal after 12 min",
    ]
    assert texts(run, "actions")[0].startswith("api was rolled back to 1.0 at 12:11. Keep it")


def test_a_harmless_release_is_no_incident_and_judges_nobody(ask, telemetry):
    telemetry.service("api")

    run = ask((-2, "api,release,2,1"), (-2, "unwatched,release,2,1"))

    assert run.report["verdict"] == "healthy"
    assert [row["service"] for row in run.report["coverage"]] == ["api"]
    assert "release 2 of api" in run.report["summary"]
    assert "unwatched" not in run.report["summary"]


def test_a_change_does_not_make_its_service_watched(ask, telemetry):
    telemetry.service("mail").metric("api", "cpu_usage_cores", 0.3)

    run = ask((-2, "api,release,2,1"), flags=("--service", "api"))

    assert (run.report["verdict"], run.report["suspects"]) == ("inconclusive", [])


@pytest.mark.parametrize("released", ["api", "mail"])
def test_a_release_breaks_a_tie(ask, telemetry, released):
    telemetry.service("api", **SLOW).service("mail", **SLOW)

    assert ask((-2, f"{released},release,2,1")).cause == (released, "change")


def test_a_release_does_not_outweigh_a_clear_lead(ask, telemetry):
    telemetry.service("api", cpu_usage_cores=2, **SLOW).service("mail", latency_p99_seconds=0.4)

    run = ask((-2, "mail,release,2,1"))

    assert (run.cause, trigger(run)) == (("api", "cpu"), None)


POOL, RELEASE = "pool use rose", "release 2.14.0"
OUT = "order-service ran out of connections at 22:03"


@pytest.mark.parametrize(
    ("sentence", "cited", "stands"),
    [
        (f"{OUT}, 3 minutes after release v2.14.0 replaced 2.13.4.", RELEASE, True),
        (f"{OUT} because of the deploy of 2.14.0 at 22:00.", RELEASE, True),
        (f"{OUT}, after release 2.14.1.", RELEASE, False),
        (f"{OUT}, 9 minutes after release 2.14.0.", RELEASE, False),
        (f"{OUT}, after release 3.8.1.", "release 3.8.1", False),
    ],
)
def test_a_model_may_tell_of_the_trigger_only_truly(investigate, model, sentence, cited, stands):
    model.script("summary", lambda asked: {"conclusion": asked.sentence(sentence, POOL, cited)})

    assert (investigate(*DEMO).report["summary"] == sentence) is stands


@pytest.mark.parametrize("advice", ["Restart order-service.", "Do not roll back order-service."])
def test_a_model_cannot_drop_the_trigger_or_the_rollback(investigate, model, advice):
    def summary(asked):
        actions = [asked.sentence(advice, POOL)]
        return {"conclusion": asked.sentence(f"{OUT}.", POOL), "actions": actions}

    model.script("summary", summary)

    run = investigate(*DEMO)

    assert run.report["summary"] == f"{OUT} (3 min after release 2.14.0)."
    assert texts(run, "actions")[0].startswith("Roll back order-service to 2.13.4")
    assert (advice in texts(run, "actions")) is advice.startswith("Restart")


THIRD_PARTY = """
from opsagent.plugin import Agent, Change, Evidence, Finding

class Flags(Agent):
    id, description = "flag-agent", "Flags."

    def sweep(self, assignment):
        common = dict(service="api", before=None, during=None, unit="count", query="flags")
        change = Evidence(
            signal="change", measure="flag", statement="a flag was turned on", abnormal=True,
            strength=1000, onset=assignment.scope.focus - 60, change=Change(kind="configuration"),
            trace_ids=("aaa111", "bbb222"), **common,
        )
        return Finding(evidence=(change,), has_data=False)
"""


@pytest.fixture
def with_flags(investigate, telemetry, tmp_path):
    (plugin := tmp_path / "flags.py").write_text(THIRD_PARTY)
    return lambda *more: investigate("what broke?", *telemetry.flags(), "--plugin", plugin, *more)


@pytest.mark.parametrize(("faulty", "verdict"), [(FAILING, "incident"), ({}, "healthy")])
def test_any_plugins_change_is_treated_alike(with_flags, telemetry, faulty, verdict):
    telemetry.service("api", **faulty)

    run = with_flags()

    assert run.report["verdict"] == verdict
    assert texts(run, "actions")[0].startswith("Roll back the configuration") is bool(faulty)


@pytest.mark.parametrize(
    ("flags", "all_shown"),
    [(["terminal"], False), (["terminal", "-v"], True), (["markdown"], True)],
)
def test_example_traces_are_shown(with_flags, telemetry, flags, all_shown):
    telemetry.service("api", **FAILING)

    out = with_flags("--format", *flags).out

    assert "aaa111" in out
    assert ("bbb222" in out) is all_shown
