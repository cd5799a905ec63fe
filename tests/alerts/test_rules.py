"""The team's own rules on a real Prometheus. Orders fall on the first day with no other sign."""

import json
from urllib.parse import urlencode

import numpy as np
import pytest

from opsagent.util.units import DAY, MINUTE
from tests.alerts.test_on_prometheus import fire
from tests.support import remote_write, servers, stand_ins
from tests.support.alerts import alert, body
from tests.support.exposition import Exposition
from tests.support.telemetry import ONSET, seconds_from

OUTAGE, CALM = ONSET + DAY, ONSET + 2 * DAY
RUNBOOK = "https://wiki.example.com/runbooks/orders?a=1&b=2"
ORDERS = "sum by (service) (rate(orders_placed_total[2m])) < 2"
RULES = [
    {"alert": "OrdersLow", "expr": "sum(orders_placed_total) < 0", "labels": {"severity": "page"}},
    {
        "alert": "OrdersLow",
        "expr": ORDERS,
        "labels": {"severity": "critical"},
        "annotations": {"runbook_url": RUNBOOK},
    },
    {"alert": "Chronic", "expr": "licence_days_left < 30"},
    {"alert": "Notice", "expr": "cache_entries > 100", "labels": {"severity": "info"}},
    {"alert": "Drifted", "expr": "certificate_days_left < 30"},
    {"alert": "Again", "expr": "batch_running == 1"},
]
# As the kubernetes-mixin and other common collections write them.
REAL_RULES = [
    'max_over_time(waiting_reason{reason="CrashLoopBackOff", job="kube-state-metrics"}[5m]) >= 1',
    "sum by (namespace, pod) (max by (namespace, pod) (waiting_reason) * on (namespace, pod) "
    'group_left (owner_kind) topk by (namespace, pod) (1, pod_owner{owner_kind!="Job"})) > 0',
    "(replicas_wanted > replicas_ready) and (changes(replicas_wanted[10m]) == 0)",
    "replicas_ready < 0.5 * (replicas_ready offset 30m)",
    "min_over_time(sum by (pod) (replicas_ready)[5m:30s]) < 2",
    r'label_replace(replicas_ready, "workload", "$1", "pod", "(.*)-\\d") < 2',
    "(replicas_ready < 2) * on (pod) group_left (owner_kind) pod_owner",
    "replicas_ready > 100 or replicas_ready < 2",
    'absent(replicas_ready{pod="checkout-0"} > 2)',
]


def day(onset, orders_fall, payments_fail):
    times = np.arange(-6000, 1801, 30.0)
    out, after = Exposition(onset + times), times >= 0
    for service in ("checkout", "payments"):
        slow = after & payments_fail & (service == "payments")
        labels = {"service": service, "status": "200"}
        out.requests("http_server_requests_seconds", labels, 20, np.where(slow, 3, 0.2))
    checkout = {"service": "checkout"}
    out.counter("orders_placed_total", checkout, np.where(after & orders_fall, 0.5, 8))
    out.counter("orders_placed_total", {"service": "payments"}, 9)
    out.gauge("licence_days_left", checkout, 12)
    fire(out, "Chronic", 0, service="checkout")
    if orders_fall:
        fire(out, "OrdersLow", onset + 4 * MINUTE, severity="critical", **checkout)
    return out


def expositions():
    first, calm = day(ONSET, True, False), day(CALM, False, False)
    after = first.times >= ONSET
    for name, broken in (("checkout-0", after), ("checkout-1", after & False)):
        pod = {"namespace": "shop", "pod": name, "job": "kube-state-metrics"}
        reason = pod | {"reason": "CrashLoopBackOff"}
        first.gauge("waiting_reason", reason, np.where(broken, 1, np.nan))
        first.gauge("pod_owner", pod | {"owner_kind": "StatefulSet"}, 1)
        first.gauge("replicas_wanted", pod, 3)
        first.gauge("replicas_ready", pod, np.where(broken, 1, 3))
    since, checkout = calm.times - CALM, {"service": "checkout"}
    calm.gauge("cache_entries", checkout, np.where(since >= 0, 150, 90))
    calm.gauge("certificate_days_left", checkout, 30 - since / DAY)
    calm.gauge("batch_running", checkout, (since % 1800 < 300) * 1.0)
    fire(calm, "Notice", CALM, severity="info", **checkout)
    fire(calm, "Drifted", CALM + MINUTE, CALM + 10 * MINUTE, **checkout)
    fire(calm, "Again", CALM, CALM + 4 * MINUTE, **checkout)
    return first, day(OUTAGE, True, True), calm


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with servers.receiver(tmp_path_factory.mktemp("rules"), "prometheus", rules=RULES) as address:
        for exposition in expositions():
            remote_write.write(address, exposition)
        yield address


def sent(name, expression="", onset=ONSET, runbook=None, **labels):
    query = urlencode({"g0.expr": expression, "g0.tab": 1})
    return alert(name, onset + 4 * MINUTE, **labels) | {
        "generatorURL": f"http://sender.invalid:9090/graph?{query}" if expression else "",
        "annotations": {"runbook_url": runbook} if runbook else {},
    }


def orders_low(onset=ONSET, **more):
    return sent(
        "OrdersLow", onset=onset, service="checkout", severity="critical", site="eu", **more
    )


def rule_facts(run):
    return [fact for fact in run.report["evidence"] if fact["signal"] == "alert"]


def test_a_business_figure_that_crosses_its_threshold_is_an_incident(alerted, investigate, url):
    run = alerted([orders_low()], "--prometheus", url, "--record", "kept")

    assert (run.report["verdict"], run.cause) == ("incident", ("checkout", "unknown"))
    assert run.report["summary"].startswith(
        "In checkout, the value of OrdersLow fell from 8 to 0.5 at 12:01, below its threshold of 2."
    )
    (fact,) = rule_facts(run)
    assert fact["query"] == 'sum by (service) (rate(orders_placed_total{service="checkout"}[2m]))'
    assert fact["threshold"] == {"alert": "OrdersLow", "comparison": "<", "value": 2, "curve": None}
    assert seconds_from(fact["onset"], ONSET + 2 * MINUTE) <= 30
    assert [action["link"] for action in run.report["actions"]] == [None, RUNBOOK, None, None]
    replayed = investigate(run.report["question"], "--from", "kept").report
    for key in ("summary", "evidence", "suspects", "actions", "alerts"):
        assert replayed[key] == run.report[key]


def test_an_alert_that_is_only_found_counts_too(investigate, url):
    run = investigate("what is wrong?", "--prometheus", url, "--at", int(ONSET))

    assert (run.report["verdict"], run.cause) == ("incident", ("checkout", "unknown"))
    assert [fact["threshold"]["alert"] for fact in rule_facts(run)] == ["OrdersLow"]
    assert RUNBOOK in [action["link"] for action in run.report["actions"]]


@pytest.mark.parametrize("given", [True, False])
def test_a_measured_cause_comes_first(alerted, investigate, url, given):
    flags = ("--prometheus", url, "--at", int(OUTAGE))

    run = alerted([orders_low(OUTAGE)], *flags) if given else investigate("what is wrong?", *flags)

    assert (run.report["verdict"], run.cause) == ("incident", ("payments", "latency"))
    assert [fact["abnormal"] for fact in rule_facts(run)] == [True]
    assert ("value of OrdersLow fell" in run.report["summary"]) == given


def test_standing_informational_drifting_and_habitual_alerts_are_no_incident(investigate, url):
    run = investigate("what is wrong?", "--prometheus", url, "--at", int(CALM))

    assert run.report["verdict"] != "incident"
    states = {f["threshold"]["alert"]: (f["abnormal"], f["routine"]) for f in rule_facts(run)}
    assert states == {"Drifted": (False, True), "Again": (False, True)}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (sent("Chronic", onset=CALM, service="checkout"), "below its threshold of 30 all along"),
        (sent("Notice", onset=CALM, service="checkout", severity="info"), "only informational"),
        (sent("Watchdog", "vector(1)", onset=CALM), ""),
        (orders_low(CALM), "was near 8, and did not meet its rule (< 2) in the window"),
    ],
)
def test_nor_are_they_when_given(alerted, url, given, words):
    run = alerted([given], "--prometheus", url)

    assert run.report["verdict"] != "incident"
    assert words in run.report["summary"]


@pytest.mark.parametrize("rule", REAL_RULES)
def test_real_rules_work_from_the_generator_url(alerted, url, rule):
    labels = {"namespace": "shop", "pod": "checkout-0", "cluster": "eu", "severity": "warning"}

    run = alerted([sent("Kube", rule, **labels)], "--prometheus", url)

    (fact,) = (f for f in rule_facts(run) if f["threshold"]["alert"] == "Kube")
    assert (run.report["verdict"], fact["abnormal"]) == ("incident", True)
    assert seconds_from(fact["onset"], ONSET) <= 30
    assert 'pod="checkout-0"' in fact["query"]


@pytest.mark.parametrize(
    ("selector", "service"), [('{service="checkout"}', "checkout"), ("", "Sales")]
)
def test_an_alert_with_no_service_takes_that_of_its_rule(alerted, url, selector, service):
    rule = f"sum(rate(orders_placed_total{selector}[2m])) < {2 if selector else 11}"

    run = alerted([sent("Sales", rule)], "--prometheus", url)

    assert (run.report["verdict"], run.cause[0]) == ("incident", service)


@pytest.mark.parametrize("status", [404, 403, 200])
def test_a_server_that_lists_no_rules_is_not_degraded(alerted, url, status):
    def meddle(request, answer):
        if "/rules" in request.path and status == 200:
            answer["data"] = 7
        elif "/rules" in request.path:
            request.answer(status, "no")
            request.close_connection = True

    with stand_ins.meddling(url, meddle) as relay:
        run = alerted([orders_low(expression=ORDERS)], "--prometheus", relay)

    assert (run.report["verdict"], run.report["degraded"]) == ("incident", False)
    assert "rule" not in run.gaps


def test_victoria_metrics_evaluates_them_too(alerted, tmp_path):
    with servers.receiver(tmp_path, "victoria-metrics") as address:
        remote_write.write(address, exposition := day(ONSET, True, False))
        remote_write.await_indexing(address, exposition)
        run = alerted([orders_low(expression=ORDERS)], "--prometheus", address)

    assert "the value of OrdersLow fell from 8 to 0.5" in run.report["summary"]


def test_each_tenant_is_asked_only_about_its_own_alerts(alerted, url, monkeypatch):
    monkeypatch.setenv("OPSAGENT_PROMETHEUS_TENANT", "one|two")

    run = alerted([orders_low(tenant="two")], "--prometheus", url)

    assert run.report["suspects"][0]["full_name"] == "two/checkout"


def test_a_rule_that_takes_too_long_costs_only_its_chart(alerted, investigate, url):
    def meddle(request, _):
        if "timeout=" in request.path:
            request.hang()

    with stand_ins.meddling(url, meddle) as relay:
        run = alerted([orders_low()], "--prometheus", relay, "--timeout", 6, "--record", "kept")

    assert (run.report["verdict"], run.report["degraded"]) == ("inconclusive", False)
    assert "its rule took too long" in run.gaps
    assert RUNBOOK in [action["link"] for action in run.report["actions"]]
    assert investigate(run.report["question"], "--from", "kept").gaps == run.gaps


def test_only_the_configured_server_is_asked_and_never_for_a_costly_rule(alerted, url):
    asked, contacted = [], []
    costly = "max_over_time(rate(orders_placed_total[1h])[30d:1s]) > 1"
    with (
        stand_ins.serving(contacted.append) as sender,
        stand_ins.meddling(url, lambda request, _: asked.append(request.path)) as relay,
    ):
        given = sent("Costly", costly, onset=CALM, runbook=sender, service="checkout")
        given["generatorURL"] = given["generatorURL"].replace("http://sender.invalid:9090", sender)
        run = alerted([given], "--prometheus", relay)

    assert "Did not evaluate Costly: its rule would read too many samples." in run.gaps
    assert (contacted, run.report["degraded"]) == ([], False)
    assert not any("30d" in path for path in asked)


def test_a_rule_and_its_runbook_are_masked(alerted, url):
    rule = 'sum(rate(orders_placed_total{service="checkout",owner!="ann@example.com"}[2m])) < 2'
    given = sent("Sales", rule, runbook="https://ann:hunter2secret@wiki.example.com/a")

    run = alerted([given], "--prometheus", url)

    assert run.report["verdict"] == "incident"
    assert "ann@" not in run.out
    assert "hunter2" not in run.out


@pytest.mark.parametrize(
    ("view", "link"),
    [("html", 'href="{}"'), ("markdown", "<{}>"), ("terminal", "{}")],
)
@pytest.mark.parametrize("address", ["https://wiki.example.com/a", "javascript:alert(1)"])
def test_every_view_has_the_runbook_but_links_only_the_web(command, url, view, link, address):
    piped = json.dumps(body(orders_low(runbook=address)))

    words = ("--alert", "-", "--prometheus", url, "--format", view)
    out = command("investigate", *words, piped=piped).out

    assert address in out
    assert (link.format(address) in out) == (address.startswith("https") or view == "terminal")
    assert ('<path class="threshold"' in out) == (view == "html")


@pytest.mark.parametrize(
    ("file", "text", "heading"),
    [
        ("team.md", "# Team\n\n## Orders\nNo.\n\n## OrdersLow\nCall sales.", "Team > OrdersLow"),
        ("team.md", "# Orders low alert\nCall sales.\n# Other\nNo.", "team > Orders low alert"),
        ("orders-low.md", "# Few sales\nCall sales.", "Few sales"),
        ("a.md", "---\nalerts: [OrdersLow]\n---\n# Few sales\nCall sales.", "Few sales"),
        ("payments/OrdersLow.md", "# Few sales\nCall sales.", None),
        ("team.md", "# OrdersLowInStaging\nNo.", None),
    ],
)
def test_the_section_with_the_alerts_name_is_cited_first(
    alerted, url, tmp_path, file, text, heading
):
    (path := tmp_path / "books" / file).parent.mkdir(parents=True)
    path.write_text(text)
    (tmp_path / "books" / "slow.md").write_text("# High latency\nTake a profile.")

    run = alerted([orders_low(OUTAGE)], "--prometheus", url, "--runbooks", tmp_path / "books")

    cited = [section["heading"] for section in run.report["runbooks"]]
    assert cited == [*filter(None, [heading]), "High latency"]
