import re
import time
from urllib.parse import unquote_plus

import numpy as np
import pytest
import requests

from opsagent.util.units import DAY, HOUR
from tests.support import remote_write, servers
from tests.support.exposition import Exposition
from tests.support.stand_ins import serving
from tests.support.telemetry import ONSET as NOW


def test_shows_what_each_source_holds(doctor, stack):
    run = doctor(*stack)

    assert (run.code, run.document["ok"], run.err) == (0, True, "")
    assert list(run.document) == ["schema_version", "scope", "ok", "checks", "unread_metrics"]
    assert run.document["scope"]["start"] == "2026-02-10T11:00:00+00:00"
    [metrics], [logs] = run.checks("ok", "metrics"), run.checks("ok", "logs")
    assert list(metrics) == ["subject", "status", "text", "details", "fix", "services"]
    assert metrics["services"] == ["batch", "cart", "checkout", "search"]
    assert metrics["details"][1].startswith("Labels: application, namespace (in micrometer")
    assert (
        metrics["details"][-1]
        == "Signals: latency (3), errors (3), rejections (3), traffic (3), cpu (1)"
    )
    assert logs["details"][1:] == ["Labels: service_name, namespace", "1,080 lines counted"]
    assert [check["subject"] for check in run.checks("note")] == [*["agents"] * 3, "model"]


@pytest.mark.parametrize(
    ("words", "services", "fix"),
    [
        ("No latency or error signal", ["batch"], "[catalogue]"),
        ("Only mean latency", ["search"], "buckets"),
        ("only one of the two", ["batch", "checkout", "checkout-v2"], "service_label"),
        ("No call edges", [], "[calls]"),
        ("widgets_painted", [], "[catalogue]"),
    ],
)
def test_says_what_is_missing(doctor, stack, words, services, fix):
    check = doctor(*stack).saying(words)

    assert (check["status"], check["services"]) == ("warning", services)
    assert fix in check["fix"]


def test_lists_every_unread_metric(doctor, tmp_path):
    out = Exposition(np.arange(NOW - 600, NOW + 1, 60.0))
    widgets = [f"widgets_{number:02}" for number in range(60)]
    for name in ("process_cpu_usage", "go_threads", "prometheus_ready", *widgets):
        out.gauge(name, {"application": "cart"}, 0.2)

    with servers.receiver(tmp_path, "prometheus") as url:
        remote_write.write(url, out)
        run = doctor("--prometheus", url, "--now", NOW)

    assert run.document["unread_metrics"] == ["go_threads", "prometheus_ready", *widgets]
    assert "--format json" in run.saying("60 metrics of unknown meaning")["fix"]


def test_sees_the_percentiles_of_a_large_fleet(doctor, tmp_path):
    out = Exposition(np.arange(NOW - 600, NOW + 1, 60.0))
    for number in range(45):
        labels = {"application": f"svc-{number}", "status": "200"}
        out.requests("http_server_requests_seconds", labels, 20, 0.2, buckets=number != 7)

    with servers.receiver(tmp_path, "prometheus") as url:
        remote_write.write(url, out)
        run = doctor("--prometheus", url, "--now", NOW)

    assert run.saying("Only mean latency")["services"] == ["svc-7"]


def test_lists_the_unread_columns_of_a_file(doctor, home):
    rows = (f"{NOW + 60 * minute},cart,0.2,{minute}\n" for minute in range(30))
    (home / "cart.csv").write_text("time,service,latency_seconds,widgets\n" + "".join(rows))

    assert doctor("--from", home / "cart.csv").document["unread_metrics"] == ["widgets"]


def test_checks_declared_calls(doctor, stack, home):
    (home / "config.toml").write_text('[calls]\ncheckout = ["cart", "serch"]')

    run = doctor(*stack)

    assert run.saying("[calls]")["services"] == ["serch"]
    assert "No call edges" not in run.out


def test_names_the_logs_over_the_budget(doctor, stack, monkeypatch):
    monkeypatch.setenv("OPSAGENT_LOKI_SCAN_BUDGET", "60KB")

    run = doctor(*stack)

    assert run.code == 0
    assert len(run.saying("over the scan budget")["services"]) == 2


@pytest.mark.parametrize(("tenants", "working"), [("shpo", 0), ("shop|shpo", 1)])
def test_an_empty_tenant_is_a_fault(doctor, stack, monkeypatch, tenants, working):
    monkeypatch.setenv("OPSAGENT_LOKI_TENANT", tenants)

    run = doctor(*stack)

    [fault] = run.checks("fault")
    assert "no data for tenant shpo" in fault["text"]
    assert (run.code, len(run.checks("ok", "logs"))) == (1, working)


def test_an_empty_window_leaves_nothing_to_judge(doctor, stack):
    run = doctor(*stack, "--now", NOW + 2 * HOUR)

    assert run.code == 3
    assert ["has no data" in fault["text"] for fault in run.checks("fault")] == [True, True]


def test_warns_of_data_that_stopped(doctor, stack):
    run = doctor(*stack, "--now", NOW + HOUR / 2)

    stale = [check for check in run.checks("warning") if "has nothing" in check["text"]]
    assert [check["subject"] for check in stale] == ["metrics", "logs"]


def test_a_wrong_namespace_gets_the_nearest(doctor, stack):
    assert "shop" in doctor(*stack, "--namespace", "shpo").saying("namespace shpo")["fix"]


def test_a_dead_source_does_not_hide_the_other(doctor, prometheus, dead):
    run = doctor("--prometheus", prometheus, "--loki", dead, "--now", NOW)

    [fault] = run.checks("fault")
    assert (run.code, fault["subject"]) == (1, "logs")
    assert dead in fault["text"]
    assert run.checks("ok", "metrics")


@pytest.mark.parametrize(
    "refused",
    [r"\|~ ", r'\} != "', r'\|= "[^|]*\[', r'\| \w+="', r'(app|service_name)=~"\w'],
    ids=["pattern", "excluded text", "text alone", "label filter", "list of services"],
)
def test_a_form_of_logql_that_is_refused_is_a_fault(doctor, tenanted_loki, monkeypatch, refused):
    def relay(request):
        if re.search(refused, unquote_plus(request.path)):
            return request.answer(400, "this form is not allowed")
        answer = requests.get(tenanted_loki + request.path, headers=request.headers, timeout=60)
        return request.answer(answer.status_code, answer.text)

    monkeypatch.setenv("OPSAGENT_LOKI_TENANT", "shop")
    with serving(relay) as url:
        [fault] = doctor("--loki", url, "--now", NOW).checks("fault", "logs")

    assert "not allowed" in fault["text"]


def test_what_hangs_is_cut_off_at_the_timeout(doctor, prometheus, monkeypatch):
    with serving(lambda request: request.hang()) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        started = time.monotonic()
        run = doctor(
            *("--prometheus", prometheus, "--loki", url, "--model", "slow"),
            *("--now", NOW, "--timeout", 2),
        )

    assert time.monotonic() - started < 4
    assert [fault["subject"] for fault in run.checks("fault")] == ["logs", "model"]
    assert run.checks("ok", "metrics")


def test_600_services_fit_a_screen(opsagent, prometheus):
    run = opsagent("doctor", "--prometheus", prometheus, "--now", NOW + DAY)

    assert "No latency or error signal for 600 services: svc-000" in run.out
    assert "Loki is not configured" in run.out
    assert len(run.out.splitlines()) < 30
    assert max(map(len, run.out.splitlines())) < 250


def test_hosts_and_datastores_are_not_told_to_count_requests(doctor, prometheus):
    run = doctor("--prometheus", prometheus, "--now", NOW + 2 * DAY)

    [lacking] = [check for check in run.checks("warning") if "latency" in check["text"]]
    assert run.checks("ok", "metrics")[0]["services"] == ["batch", "redis", "vm1"]
    assert lacking["services"] == ["batch"]


def test_nothing_configured_is_a_fault(doctor):
    run = doctor()

    assert (run.code, run.document["scope"]) == (2, None)
    assert "--prometheus" in run.saying("No source is configured")["fix"]


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ("[lokki]", "line 1 has an unknown key"),
        ('timezone = "Mars/Base"', "Mars/Base"),
        ('mask = ["("]', "not a regular expression"),
        ('[prometheus]\nca_file = "none.pem"', "none.pem"),
        ("[catalogue.mine]\nduraton = 'x'", "duraton"),
    ],
)
def test_a_settings_error_is_a_finding(doctor, home, dead, toml, words):
    (home / "config.toml").write_text(toml)

    run = doctor("--prometheus", dead)

    [fault] = run.checks("fault")
    assert (run.code, fault["subject"]) == (2, "settings")
    assert words in fault["text"]
    assert fault["fix"]


def test_shows_the_file_and_the_context(doctor, home, prometheus):
    (home / "config.toml").write_text(f'[contexts.prod.prometheus]\nurl = "{prometheus}"')

    assert "--context: prod" in doctor().saying("No source")["fix"]
    run = doctor("--context", "prod", "--now", NOW)
    assert run.saying(str(home / "config.toml"))["details"] == ["Context: prod"]
    assert "[contexts.prod.loki]" in run.saying("Loki is not configured")["fix"]


@pytest.mark.parametrize(
    ("status", "content", "code"), [(200, "ok", 0), (200, "", 1), (404, "no such model", 1)]
)
def test_asks_the_model_once(doctor, prometheus, monkeypatch, status, content, code):
    asked = []

    def respond(request):
        asked.append(request.rfile.read(int(request.headers["Content-Length"])))
        request.answer(status, {"choices": [{"message": {"content": content}}]})

    with serving(respond) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPSAGENT_MODEL", "tiny")
        run = doctor("--prometheus", prometheus, "--now", NOW)
        without = doctor("--prometheus", prometheus, "--now", NOW, "--no-model")

    [request] = asked
    assert len(request) < 400
    assert (run.code, without.code) == (code, 0)
    assert run.checks("fault" if code else "ok", "model")


def test_finds_that_the_model_gets_no_tools(doctor, prometheus, monkeypatch):
    def respond(request):
        if b'"tools"' in request.rfile.read(int(request.headers["Content-Length"])):
            request.answer(400, {"error": {"message": "tiny does not support tools"}})
        else:
            request.answer(200, {"choices": [{"message": {"content": "ok"}}]})

    with serving(respond) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPSAGENT_MODEL", "tiny")
        [fault] = doctor("--prometheus", prometheus, "--now", NOW).checks("fault")
        monkeypatch.setenv("OPSAGENT_LLM_TOOL_CALLS", "0")
        content = doctor("--prometheus", prometheus, "--now", NOW)

    assert "refuses tools for tiny" in fault["text"]
    assert content.checks("ok", "model")


@pytest.mark.parametrize("command", ["doctor", "services"])
@pytest.mark.parametrize("chosen", ["terminal", "json"])
def test_credentials_that_servers_echo_are_masked(opsagent, monkeypatch, command, chosen):
    def echo(request):
        request.answer(401, f"bad: {request.headers['Authorization'].split()[1]} hunter2hunter2")

    with serving(echo) as url:
        monkeypatch.setenv("OPSAGENT_LOKI_TOKEN", "hunter3hunter3")
        monkeypatch.setenv("OPENAI_API_KEY", "hunter4hunter4")
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPSAGENT_MODEL", "tiny")
        login = url.replace("//", "//me:hunter2hunter2@")
        run = opsagent(command, "--prometheus", login, "--loki", url, "--format", chosen)

    assert run.code == 3
    assert "401" in run.out + run.err
    assert "hunter" not in run.out + run.err
    assert "bWU6aHVudGVy" not in run.out + run.err


@pytest.mark.parametrize("command", ["doctor", "services"])
def test_names_are_masked_and_stay_text(opsagent, tenanted_loki, home, command):
    (home / "config.toml").write_text('mask = ["^acme"]\n[loki]\ntenant = "odd"')

    run = opsagent(command, "--loki", tenanted_loki, "--now", NOW)

    assert "[bold]web" in run.out
    assert "订单" in run.out
    assert [word for word in ("\x1b", "ann@", "acme") if word in run.out] == []


def test_tenants_in_only_one_source_are_why_names_differ(doctor, stack, monkeypatch):
    monkeypatch.setenv("OPSAGENT_LOKI_TENANT", "shop|odd")

    assert "the same tenants" in doctor(*stack).saying("only one of the two")["fix"]


def test_warns_of_what_would_stop_the_server(doctor, prometheus, home):
    settings = '[server]\ntoken_file = "token"\npublish = ["slack", "jira"]\n'
    settings += f'[jira]\nurl = "{prometheus}"\ntoken = "quince-meadow"\n'
    (home / "config.toml").write_text(settings)
    broken = doctor("--prometheus", prometheus, "--now", NOW)
    (home / "config.toml").write_text(
        f'{settings}project = "OPS"\n[slack]\nurl = "{prometheus}/hook"'
    )
    (home / "token").write_text("plum-orchard-lantern")
    mended = doctor("--prometheus", prometheus, "--now", NOW)

    token, slack, jira = broken.checks("warning", "settings")
    assert "server.token_file" in token["fix"]
    assert (slack["fix"], jira["fix"]) == ("Put url under [slack].", "Put project under [jira].")
    assert (broken.code, mended.checks("warning", "settings")) == (0, [])


def test_a_variable_that_lacks_url_is_put_right(doctor, dead, monkeypatch):
    monkeypatch.setenv("OPSAGENT_PROMETHEUS", dead)

    assert doctor().checks("fault")[0]["fix"] == "Did you mean OPSAGENT_PROMETHEUS_URL?"


@pytest.mark.parametrize(
    "flags", [("--now", "soon"), ("--from", "missing"), ("--demo", "--scenario", "nothing")]
)
def test_a_wrong_flag_is_an_error_and_not_a_finding(opsagent, flags):
    run = opsagent("doctor", *flags)

    assert (run.code, run.out) == (2, "")
    assert flags[-1] in run.err
