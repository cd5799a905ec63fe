import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import requests
import yaml

from opsagent.server.alert_worker import MAX_CRASHES
from opsagent.store.queue import MAX_WAITING
from opsagent.util.units import rfc3339
from tests.support import destinations, servers
from tests.support.notifying import WEBHOOK, alert, notification
from tests.support.plugins import plugin_file
from tests.support.served import ROOT, served
from tests.support.telemetry import ONSET

TOKEN = "plum-orchard-lantern"


def status(server, *alerts, **more):
    answer = server.post(WEBHOOK, notification(*alerts, **more))
    assert answer.status_code == 202, answer.text
    return answer.json()["status"]


def test_a_storm_makes_one_report_and_a_new_episode_another(files):
    storm = [alert(pod, ONSET + pod) for pod in range(200)]
    with served(*files) as server, ThreadPoolExecutor(200) as pool:
        said = list(pool.map(lambda count: status(server, *storm[:count]), range(1, 201)))
        (report,) = server.reports(1)

        assert sorted(said) == ["known"] * 199 + ["queued"]
        assert report["suspects"][0]["service"] == "api"
        assert status(server, *storm) == "known"
        assert status(server, alert(ended=ONSET + 300)) == "resolved"
        assert len(server.reports()) == 1
        assert status(server, alert(started=ONSET + 600)) == "queued"
        assert len(server.reports(2)) == 2


def test_many_groups_with_one_cause_make_one_message_and_one_ticket(files):
    def publications(status):
        series = 'opsagent_publications_total{{destination="{}",status="{}"}}'
        return [server.metric(series.format(name, status)) for name in ("slack", "jira", "webhook")]

    with destinations.slack() as slack, destinations.jira() as jira, destinations.webhook() as hook:
        settings = slack.environment | jira.environment | hook.environment
        settings["OPSAGENT_SERVER_PUBLISH"] = '["slack", "jira", "webhook"]'
        with served(*files, **settings) as server:
            assert status(server, {"labels": {"alertname": "Watchdog"}}) == "ignored"
            for pod in range(8):
                status(server, alert(pod, ONSET + 20 * pod), group=pod)
            status(server, alert(service="mail"), group="mail")
            server.until(lambda: sum(publications("sent") + publications("skipped")) == 27)

            assert (len(server.reports()), publications("sent")) == (9, [2, 1, 9])
    titles = sorted(text.partition("\n")[0] for text in slack.texts)
    assert titles == ["Incident: api, errors", "No cause found: HighErrorRate on mail"]
    assert (len(jira.tickets), len(hook.received)) == (1, 9)


def test_an_accepted_alert_survives_any_stop_and_is_reported_once(files, brake):
    for runs, stop in enumerate(["kill", *["terminate"] * (MAX_CRASHES - 1)], 1):
        with served(*files, *brake.flags) as server:
            assert status(server) == ("queued" if runs == 1 else "known")
            server.until(lambda runs=runs: brake.runs == runs)
            getattr(server.process, stop)()
            server.process.wait(60)
    brake.release()
    with served(*files) as server:
        (report,) = server.reports(1)
    with served(*files) as server:
        assert (status(server), server.reports()) == ("known", [report])
    assert report["verdict"] == "incident"


def test_an_alert_that_kills_the_server_is_given_up_and_no_other(home, files, brake):
    with served(*files, *brake.flags) as server:
        status(server, alert(service="mail"), group="poison")
        status(server)
        server.until(lambda: brake.runs == 2)
    sweep = """
        def sweep(self, assignment):
            if "mail" in assignment.scope.services:
                os._exit(9)
            return Finding(evidence=[fact()])
    """
    poisoned = *files, "--plugin", plugin_file(home, sweep, "import os")
    for _ in range(MAX_CRASHES - 1):
        with served(*poisoned) as server:
            assert server.process.wait(60) == 9
    with served(*poisoned) as server:
        by_verdict = {one["verdict"]: one for one in server.reports(2)}

        assert status(server, alert(service="mail"), group="poison") == "known"
        assert server.get(f"/reports/{by_verdict['inconclusive']['id']}.html").ok
    assert by_verdict["incident"]["suspects"][0]["service"] == "api"
    assert "could not be investigated" in by_verdict["inconclusive"]["summary"]


def test_servers_share_a_home_but_no_alert(home, files, brake):
    (home / "config.toml").write_text("[contexts.other]")
    with (
        served(*files, *brake.flags) as first,
        served(*files) as second,
        served(*files, "--context", "other") as apart,
    ):
        assert [status(one) for one in (first, second, apart)] == ["queued", "known", "queued"]
        first.until(lambda: brake.runs)
        status(second, group="later")
        second.until(lambda: "(alert" in second.log())
        assert second.get("/api/ops/reports").json()["waiting"] == 1
        first.process.kill()

        assert (len(second.reports(2)), len(apart.reports(1)), brake.runs) == (2, 1, 1)


def test_an_alert_that_cannot_be_stored_is_not_accepted(home, files):
    with served(*files) as server:
        with closing(sqlite3.connect(home / "history.db", timeout=60)) as other:
            other.execute("BEGIN IMMEDIATE")
            refused = server.post(WEBHOOK, notification())

        assert refused.status_code == 503
        assert "locked" in refused.json()["problem"]
        assert status(server) == "queued"
        assert len(server.reports(1)) == 1


def test_real_alertmanager_gets_through_a_full_queue(tmp_path, files, brake):
    manual = (ROOT / "docs" / "alerts.md").read_text("utf-8")
    config = yaml.safe_load(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
    (tmp_path / "opsagent-token").write_text(TOKEN)
    with served(*files, *brake.flags, OPSAGENT_SERVER_TOKEN=TOKEN) as server:
        for number in range(MAX_WAITING):
            status(server, group=number)
        refused = server.post(WEBHOOK, notification())
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "10")
        (hook,) = config["receivers"][1]["webhook_configs"]
        hook["url"] = hook["url"].replace("http://opsagent:8000", server)
        config["route"]["routes"][0] |= {"group_wait": "0s", "group_interval": "1h"}
        with servers.alertmanager(tmp_path, config) as url:
            fired = {
                "labels": alert()["labels"] | {"severity": "critical"},
                "startsAt": rfc3339(ONSET),
            }
            requests.post(f"{url}/api/v2/alerts", json=[fired]).raise_for_status()
            server.until(lambda: f"{WEBHOOK}: 503" in server.log())
            brake.release()

            queued = 'opsagent_notifications_total{status="queued"}'
            server.until(lambda: server.metric(queued) == MAX_WAITING + 1)
