"""`opsagent alerts` and `doctor` on a real Alertmanager, and on the demo."""

import queue
import subprocess
import time

import pytest
import requests
from rich.cells import cell_len

from opsagent.domain.evidence import Alert, ListedAlert
from opsagent.render.tables import alerts_text
from opsagent.util.units import HOUR, rfc3339
from tests.support import servers, stand_ins
from tests.support.alerts import alert
from tests.support.telemetry import ONSET

FIRED = ONSET + 180
ALERTS = [
    alert("Failing", FIRED, None, "mail ann@example.com\x1b[2J", service="api", namespace="shop"),
    alert("Failing", FIRED - 60, service="mail", namespace="jobs"),
    alert("Slow", FIRED + 60, service="api", namespace="shop"),
    alert("Backlog", FIRED + 120, service="mail", namespace="jobs"),
]


@pytest.fixture(scope="module")
def posted():
    return queue.Queue()


@pytest.fixture(scope="module")
def url(tmp_path_factory, posted):
    def receive(request):
        posted.put(request.rfile.read(int(request.headers["Content-Length"])))
        request.answer(200, "")

    with stand_ins.serving(receive) as hook:
        hooked = {"matchers": ["alertname=Failing", "service=api"], "receiver": "hook"}
        inhibit = {"source_matchers": ["alertname=Failing"], "target_matchers": ["alertname=Slow"]}
        config = {
            "route": {"receiver": "nobody", "group_wait": "0s", "routes": [hooked]},
            "receivers": [{"name": "nobody"}, {"name": "hook", "webhook_configs": [{"url": hook}]}],
            "inhibit_rules": [inhibit],
        }
        with servers.alertmanager(tmp_path_factory.mktemp("alertmanager"), config) as address:
            until = {"endsAt": rfc3339(time.time() + HOUR)}
            backlog = {"name": "alertname", "value": "Backlog", "isRegex": False}
            silence = {"matchers": [backlog], "startsAt": rfc3339(time.time() - 1), **until}
            silence |= {"createdBy": "test", "comment": "known"}
            assert requests.post(f"{address}/api/v2/silences", json=silence, timeout=30).ok
            firing = [one | until for one in ALERTS]
            assert requests.post(f"{address}/api/v2/alerts", json=firing, timeout=30).ok
            posted.put(posted.get(timeout=60))  # by now it has taken them in
            yield address


@pytest.fixture
def files(telemetry):
    return telemetry.service("api", error_ratio=0.2).service("mail").flags()[:2]


def test_the_list_has_the_newest_first_and_marks_the_muted(command, url):
    listed = command("alerts", "--alertmanager", url, "--format", "json").report["alerts"]
    table = command("alerts", "--alertmanager", url, "--now", int(FIRED + 600)).out

    assert [(one["name"], one["service"], one["state"]) for one in listed] == [
        ("Failing", "api", "firing"),
        ("Failing", "mail", "firing"),
        ("Backlog", "mail", "silenced"),
        ("Slow", "api", "inhibited"),
    ]
    assert listed[0]["started"] == rfc3339(FIRED)
    first = f"{listed[0]['id']} Failing shop/api - firing 10m mail [masked]"
    assert table.splitlines()[0].split() == first.split()


@pytest.mark.parametrize(
    "words", [("--namespace", "jobs"), ("--label", "service!~a.*"), ("--service", "mail-svc")]
)
def test_the_list_can_be_narrowed(command, url, words, monkeypatch):
    monkeypatch.setenv("OPSAGENT_ALERTMANAGER_URL", url)

    lines = command("alerts", *words).out.splitlines()

    assert [line.split()[1:3] for line in lines] == [
        ["Failing", "jobs/mail"],
        ["Backlog", "jobs/mail"],
    ]


@pytest.mark.parametrize(
    "question",
    [
        "what alerts are firing?",
        "what's firing",
        "which alerts fire?",
        "is any alert firing at the moment?",
        "hi, what alerts are firing? thanks",
        "现在有哪些告警",
    ],
)
def test_a_conversation_gives_the_list(ask_it, url, monkeypatch, question):
    monkeypatch.setenv("OPSAGENT_ALERTMANAGER_URL", url)

    whole = ask_it(question, "--now", int(FIRED + 600)).report
    narrowed = ask_it(question, "--namespace", "billing").report

    assert whole["route"] == ["reception"]
    assert whole["answer"].splitlines()[:4] == [
        "Alertmanager lists 4 alerts:",
        "- Failing on api (firing, began 10 min ago): mail [masked]",
        "- Failing on mail (firing, began 11 min ago)",
        "- Backlog on mail (silenced, began 8 min ago)",
    ]
    assert narrowed["answer"] == "No firing alert matches."


def test_with_no_alertmanager_a_conversation_investigates_instead(ask_it, files):
    answer = ask_it("what alerts are firing?", *files).report

    assert answer["route"] == ["reception", "investigator"]
    assert answer["parts"][1]["report"]["suspects"][0]["service"] == "api"


def test_alerts_and_services_are_listed_together(ask_it, url, files, monkeypatch):
    question = "which services are there and what alerts are firing?"
    alone = ask_it(question, *files).report
    monkeypatch.setenv("OPSAGENT_ALERTMANAGER_URL", url)
    both = ask_it(question, *files).report

    assert both["answer"].startswith("I know ")
    assert "Alertmanager lists 4 alerts:" in both["answer"]
    assert alone["answer"].startswith("I know ")
    assert alone["route"] == ["reception", "investigator"]


def test_a_failing_alertmanager_is_not_taken_for_a_quiet_one(ask_it, monkeypatch):
    with stand_ins.serving(lambda request: request.answer(401, "")) as address:
        monkeypatch.setenv("OPSAGENT_ALERTMANAGER_URL", address)
        run = ask_it("any alerts?")

    assert (run.code, run.report["parts"][0]["outcome"]) == (3, "failed")
    assert "401" in run.report["answer"]


def test_one_is_investigated_by_its_id_and_all_of_a_name_by_that(command, url, files):
    def investigated(which):
        flags = ("--alertmanager", url, "--format", "json", "--fail-on", "incident")
        return command("alerts", which, *flags, *files)

    mail = command("alerts", "--alertmanager", url, "--service", "mail").out.split()[0]
    both, one, none = investigated("failing"), investigated(mail), investigated("Faling")

    assert (both.code, both.cause, len(both.report["alerts"])) == (1, ("api", "errors"), 2)
    assert (one.code, one.report["scope"]["services"]) == (0, ["mail"])
    assert none.code == 2
    assert "The nearest: Failing." in none.err


def test_what_it_posts_and_what_it_lists_can_be_handed_in(command, url, posted, files):
    amtool = [servers.required("amtool"), "--alertmanager.url", url, "-o", "json", "alert"]
    bodies = (
        posted.get(timeout=60),
        requests.get(f"{url}/api/v2/alerts", timeout=30).content,
        subprocess.run(amtool, capture_output=True, check=True).stdout,
    )

    for given, count in zip(bodies, (1, 2, 2), strict=True):
        run = command("investigate", "--alert", "-", "--format", "json", *files, piped=given)
        assert run.cause == ("api", "errors")
        assert [one["ended"] for one in run.report["alerts"]] == [None] * count


@pytest.mark.parametrize("path", ["/api/v2", "/api/v2/alerts"])
def test_an_address_that_goes_too_far_is_explained(command, url, path):
    run = command("alerts", "--alertmanager", url + path)

    assert run.code == 3
    assert f"--alertmanager or OPSAGENT_ALERTMANAGER_URL: try it without {path}," in run.err


def checks_of_alerts(command, *flags):
    checks = command("doctor", "--format", "json", "--timeout", 2, *flags).report["checks"]
    return [check for check in checks if check["subject"] == "alerts"]


def test_doctor_counts_the_alerts_where_it_is_configured(command, url):
    assert checks_of_alerts(command) == []

    (check,) = checks_of_alerts(command, "--alertmanager", url)

    assert check["details"] == ["2 alerts firing, 2 silenced or inhibited"]


@pytest.mark.parametrize(
    ("respond", "said"),
    [
        (lambda request: request.answer(401, request.headers["Authorization"]), "_TOKEN"),
        (lambda request: request.answer(200, {"data": []}), "did not answer as Alertmanager's"),
        (lambda request: request.answer(200, [7]), "did not answer as Alertmanager's"),
        (lambda request: request.hang(), "did not answer"),
    ],
)
def test_a_fault_is_no_empty_list(command, monkeypatch, respond, said):
    monkeypatch.setenv("OPSAGENT_ALERTMANAGER_TOKEN", "hunter2hunter2")
    with stand_ins.serving(respond) as address:
        monkeypatch.setenv("OPSAGENT_ALERTMANAGER_URL", address)
        run, (check,) = command("alerts", "--timeout", 2), checks_of_alerts(command)

    assert (run.code, run.out, check["status"]) == (3, "", "fault")
    for text in (run.err, f"{check['text']} {check['fix']}"):
        assert said in text
        assert "hunter2" not in text


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "No Alertmanager is configured."),
        (["--demo", "--publish", "slack"], "--publish is for an investigation"),
        (["--demo", "--format", "html"], "--format html is for an investigation"),
        (["http://ann:hunter2@127.0.0.1"], "needs --alertmanager before it"),
        (["Slow", "http://127.0.0.1"], "needs --prometheus or --loki or --alertmanager before it"),
    ],
)
def test_wrong_usage_is_explained(command, words, said):
    run = command("alerts", *words)

    assert run.code == 2
    assert said in run.err


@pytest.mark.parametrize(
    "summary", ["over 5% of all requests fail", "订单服务的错误率超过了百分之五"]
)
@pytest.mark.parametrize("width", [66, 80, 120])
def test_a_line_of_the_list_fits_the_screen(summary, width):
    one = Alert(name="PoolAlmostFull", labels={"severity": "critical"}, summary=summary, started=0)

    _, line = alerts_text(
        [ListedAlert("1c1b2bf8", "firing", "order-service", one)], 480, width
    ).splitlines()

    assert cell_len(line) <= width
    assert (summary[:4] in line, summary in line) == (width >= 80, width == 120)


def test_the_demos_alerts_follow_from_its_metrics(command):
    def listed(scenario):
        found = command("alerts", "--scenario", scenario, "--format", "json").report["alerts"]
        return {(one["name"], one["service"]): one["id"] for one in found}

    pool, slow = listed("pool"), listed("slow-dependency")

    assert pool.keys() - slow.keys() == {
        ("PoolAlmostFull", "order-service"),
        ("HighErrorRate", "order-service"),
    }
    assert listed("nightly-job") == {}
    shown = command("alerts", slow["HighLatency", "gateway"], "--scenario", "slow-dependency").out
    assert "INCIDENT  fraud-service" in shown
    assert "alert HighLatency fired for" in shown
