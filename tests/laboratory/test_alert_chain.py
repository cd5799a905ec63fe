"""A fault, Prometheus, Alertmanager, `opsagent serve` and Slack, set up as docs/alerts.md says."""

import json
import time

import yaml

from tests.laboratory.rig import laboratory
from tests.support import destinations, servers
from tests.support.manual import examples
from tests.support.served import served

CALM_SECONDS = 60
TOKEN = "f3a1" * 16
# On the front end's symptom alone, so that the report has to find the rest.
RULE = {
    "alert": "StorefrontFailing",
    "expr": "sum by (job) (rate(http_server_request_duration_seconds_count"
    '{job="storefront", http_response_status_code=~"5.."}[15s])) > 0.5',
    "for": "20s",
    "labels": {"severity": "critical"},
    "annotations": {"runbook_url": "https://wiki.example.com/storefront"},
}


def test_a_fault_is_named_in_slack_before_anyone_asks(home, tmp_path):
    port, pager_port = servers.free_port(), servers.free_port()
    shop, pager = tmp_path / "shop", tmp_path / "pager"
    for folder in (shop, pager, home):
        folder.mkdir(exist_ok=True)
        (folder / "opsagent-token").write_text(TOKEN + "\n")
    [settings], [routes] = examples("alerts.md", "toml"), examples("alerts.md", "yaml")
    (home / "config.toml").write_text(settings)
    routes = yaml.safe_load(routes.replace("opsagent:8000", f"127.0.0.1:{port}"))
    (shop / "rules.yml").write_text(json.dumps({"groups": [{"name": "shop", "rules": [RULE]}]}))
    targets = [{"static_configs": [{"targets": [f"127.0.0.1:{pager_port}"]}]}]
    alerting = {"rule_files": ["rules.yml"], "alerting": {"alertmanagers": targets}}

    with (
        destinations.slack() as slack,
        servers.alertmanager(pager, routes, pager_port),
        laboratory(shop, prometheus_config=alerting) as lab,
        # A starved machine must make the test slow, not the report degraded.
        served(
            "--prometheus", lab.prometheus, "--timeout", 600, port=port, **slack.environment
        ) as server,
    ):
        server.headers = {"Authorization": f"Bearer {TOKEN}"}
        time.sleep(CALM_SECONDS)
        assert (server.reports(), slack.messages) == ([], [])
        lab.inject("leak")
        [report] = server.reports(1)
        [message] = server.until(lambda: slack.texts)
        page = server.get(f"/reports/{report['id']}.html").text

    first = report["suspects"][0]
    assert (report["verdict"], report["degraded"]) == ("incident", False), report["summary"]
    assert (first["service"], first["kind"]) == ("orders", "connection-pool"), report["summary"]
    assert report["scope"]["services"] == ["storefront"]
    assert [one["alert"] for one in report["timeline"] if one["alert"]] == [RULE["alert"]]
    [rule] = [fact for fact in report["evidence"] if fact["threshold"]]
    assert (rule["service"], rule["abnormal"]) == ("storefront", True)
    assert (rule["threshold"]["value"], report["alerts"][0]["expression"][:3]) == (0.5, "sum")
    assert "<https://wiki.example.com/storefront|" in message
    assert "orders ran out of connections" in message
    assert f"https://opsagent.example.com/reports/{report['id']}.html" in message
    assert "orders ran out of connections" in page
