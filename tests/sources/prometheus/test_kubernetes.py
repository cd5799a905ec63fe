"""Collectors, meshes, rollouts and long outages, labelled as in a cluster."""

import json
from statistics import median

import numpy as np
import pytest
import requests

from opsagent.util.units import MINUTE
from tests.support import servers
from tests.support.kubernetes import (
    OTEL,
    alive,
    app,
    container,
    healthy,
    istio,
    kube_state,
    onset,
    target,
)
from tests.support.scenes import Scenes
from tests.support.stand_ins import meddling
from tests.support.telemetry import Telemetry

SCENES = Scenes()


@SCENES.add()
def crash_loop_all_along(out, step):
    healthy(out)
    pod = target("checkout")
    container(out, pod, 0.01, 2e7, restarts=40 + (out.times - out.times[0]) // 300)
    own = {k: pod[k] for k in ("namespace", "pod", "container")}
    out.gauge(
        "kube_pod_container_status_waiting_reason",
        kube_state(**own, uid="u", reason="CrashLoopBackOff"),
        1,
    )
    workload = kube_state(deployment="checkout", namespace="shop")
    out.gauge("kube_deployment_status_replicas_available", workload, 0)
    out.gauge("kube_deployment_spec_replicas", workload, 1)
    out.gauge("up", pod, 0)


@SCENES.add()
def pg_down_all_along(out, step):
    healthy(out)
    out.gauge("pg_up", target("postgres"), 0)


@SCENES.add()
def scrape_down_all_along(out, step):
    healthy(out)
    out.gauge("up", target("checkout"), 0)


@SCENES.add()
def down_since_baseline(out, step):
    healthy(out)
    died = onset(out) - 60 * MINUTE
    with alive(out, end=died):
        app(out, target("checkout"), up=False)
    out.gauge("up", target("checkout"), (out.times < died) * 1.0)


@SCENES.add()
def honoured_collector(out, step):
    relay = target("otel-collector", namespace="monitoring")
    for name, rate, failing in (("checkout", 5, step(0, 2)), ("cart", 400, 0), ("web", 600, 0)):
        app(
            out,
            relay | {"job": f"shop/{name}", "instance": name + "-1"},
            rate=rate,
            failing=failing,
            metric=OTEL,
            status="http_response_status_code",
            up=False,
            http_route="/api",
        )


@SCENES.add()
def collector_and_one_direct(out, step):
    relay = target("otel-collector", namespace="monitoring")
    for name, p99 in (("checkout", step(0.1, 2)), ("cart", 0.1)):
        app(
            out,
            relay | {"exported_job": name},
            p99,
            metric=OTEL,
            status="http_response_status_code",
            up=False,
        )
        container(out, target(name), cpu=step(0.2, 1.9) if name == "checkout" else 0.2)
    app(out, target("web"), metric=OTEL, status="http_response_status_code")


@SCENES.add()
def two_services_one_pod(out, step):
    for svc in ("checkout", "checkout-headless"):
        app(out, target("checkout") | {"job": svc, "service": svc}, application="checkout")


@SCENES.add()
def flask_endpoint(out, step):
    for path, rate, p99 in (
        ("/a", 100, 0.1),
        ("/b", 100, 0.1),
        ("/own", 100, 0.1),
        ("/pay", 1, step(0.1, 3)),
    ):
        app(
            out,
            target("checkout"),
            p99,
            rate,
            metric="flask_http_request_duration_seconds",
            path=path,
            up=False,
        )


@SCENES.add()
def istio_no_healthy_upstream(out, step):
    for reporter in ("source", "destination"):
        istio(out, "web", "mail", reporter, "200", 40)
    istio(out, "web", "cart", "source", "200", step(40, 0))
    with alive(out, end=onset(out)):
        istio(out, "web", "cart", "destination", "200", 40)
    istio(out, "web", "cart", "source", "503", step(0, 40), known=False)


@SCENES.add()
def istio_code_zero(out, step):
    for reporter in ("source", "destination"):
        istio(out, "web", "mail", reporter, "200", 40)
        istio(out, "web", "cart", reporter, "200", step(40, 10))
        istio(out, "web", "cart", reporter, "0", step(0, 30))


@SCENES.add()
def istio_unknown_partial(out, step):
    """A third of the calls get 503 UH/UO from the caller's proxy, which knows no workload."""
    for reporter in ("source", "destination"):
        istio(out, "web", "mail", reporter, "200", 40)
        istio(out, "web", "cart", reporter, "200", 40)
    istio(out, "web", "cart", "source", "503", step(0, 20), known=False)


@SCENES.add()
def healthy_rollout(out, step):
    healthy(out)
    begins = onset(out)
    for n in range(3):
        swap = begins + 60 * n
        with alive(out, end=swap + 30):
            app(out, target("checkout", n), rate=15)
            container(out, target("checkout", n))
        new = target("checkout", n, revision="5c6b7d8f9")
        with alive(out, start=swap):
            app(out, new, np.where(out.times < swap + 60, 0.2, 0.1), rate=15)
        with alive(out, start=swap - 60):
            container(out, new, cpu=np.where(out.times < swap + 30, 1.5, 0.2))


@SCENES.add()
def cronjob_and_scale_to_zero(out, step):
    healthy(out)
    with alive(out, onset(out), onset(out) + 12 * MINUTE):
        container(out, target("backup", revision="29512345"), cpu=1.5)
    with alive(out, out.times[60], out.times[70]):
        container(out, target("backup", revision="29512285"), cpu=0.2)


@SCENES.add()
def helm_names(out, step):
    for name, failing in (("checkout", step(0, 20)), ("cart", 0)):
        pod = target("prod-" + name, container=name)
        app(out, pod, failing=failing)
        container(out, pod)


@SCENES.add()
def same_pod_name(out, step):
    app(out, target("api", namespace="shop"), application="checkout")
    container(out, target("api", namespace="shop"))
    container(
        out,
        target("api", namespace="billing"),
        restarts=np.maximum(0, (out.times - onset(out)) // 120),
    )


@SCENES.add()
def unlabelled_prod(out, step):
    app(out, {"application": "checkout", "instance": "a"}, failing=step(0, 20), up=False)
    app(out, {"application": "checkout", "instance": "b", "env": "staging"}, rate=400, up=False)


@SCENES.add()
def young(out, step):
    with alive(out, start=out.times[-10]):
        app(out, target("checkout"), failing=30)
        app(out, target("cart"))


@SCENES.add()
def rollout_adds_a_label(out, step):
    """Two members of one service in one family: a rollout that adds `application`."""
    healthy(out)
    with alive(out, end=onset(out)):
        app(out, target("checkout"))
    with alive(out, start=onset(out)):
        app(out, target("checkout", revision="5c6b7d8f9"), p99=3, application="checkout")


@SCENES.add()
def label_on_apps_only(out, step):
    app(out, target("checkout"), team="pay")
    container(out, target("checkout"), restarts=np.maximum(0, (out.times - onset(out)) // 120))


@pytest.fixture(scope="module", params=["prometheus", "victoria-metrics"])
def server(request, tmp_path_factory):
    with SCENES.served(tmp_path_factory.mktemp("metrics"), request.param) as url:
        yield url


@pytest.fixture
def ask(investigate, server):
    def run(scene, *flags, url=server):
        return investigate("what broke?", "--prometheus", url, "--at", SCENES.onset(scene), *flags)

    return run


@pytest.mark.parametrize(
    ("asked", "verdict", "service", "kind"),
    [
        ("crash_loop_all_along", "inconclusive", "checkout", "crash"),
        ("crash_loop_all_along --service checkout", "incident", "checkout", "crash"),
        ("pg_down_all_along --service postgres", "incident", "postgres", "crash"),
        ("scrape_down_all_along", "inconclusive", "checkout", "crash"),
        ("down_since_baseline --service checkout", "incident", "checkout", "crash"),
        ("honoured_collector --service checkout", "incident", "checkout", "errors"),
        ("collector_and_one_direct --namespace shop", "incident", "checkout", "cpu"),
        ("flask_endpoint", "incident", "checkout", "latency"),
        ("istio_no_healthy_upstream", "incident", "cart", "crash"),
        ("istio_code_zero", "incident", "cart", "errors"),
        ("istio_unknown_partial", "incident", "cart", "errors"),
        ("cronjob_and_scale_to_zero", "inconclusive", "backup", "cpu"),
        ("same_pod_name", "incident", "api", "crash"),
        ("unlabelled_prod", "incident", "checkout", "errors"),
        ("young --service checkout", "incident", "checkout", "errors"),
        ("rollout_adds_a_label", "incident", "checkout", "latency"),
        ("label_on_apps_only --label team=pay", "incident", "checkout", "crash"),
    ],
)
def test_one_suspect_whose_queries_give_its_figures(ask, server, asked, verdict, service, kind):
    run = ask(*asked.split())

    assert (run.report["verdict"], run.cause) == (verdict, (service, kind))
    assert [suspect["full_name"] or suspect["service"] for suspect in run.report["suspects"]] == [
        service
    ]
    for fact in run.report["evidence"]:
        if fact["abnormal"] and fact["onset"] and fact["during"] and not fact["ended"]:
            span = {"start": fact["onset"], "end": run.report["scope"]["end"], "step": 30}
            answer = requests.get(
                f"{server}/api/v1/query_range", {"query": fact["query"], **span}, timeout=30
            )
            [series] = answer.json()["data"]["result"]
            level = median(float(value) for _, value in series["values"])
            assert level == pytest.approx(fact["during"], rel=0.1), fact["statement"]


def test_new_pods_are_no_restarts(ask):
    run = ask("healthy_rollout", "--service", "checkout")

    assert run.report["verdict"] == "healthy"
    assert [fact["during"] for fact in run.facts("checkout", "crash")] == [0]


def test_a_pod_behind_two_services_counts_once(ask):
    [traffic] = ask("two_services_one_pod").facts("checkout", "traffic")

    assert traffic["during"] == pytest.approx(40, rel=0.1)


def test_metrics_and_logs_of_the_same_pods_are_one_service(ask, loki, tmp_path):
    for name in ("checkout", "cart"):
        lines = Telemetry(tmp_path, SCENES.onset("helm_names")).log(name, "INFO ok {n}", 5).lines
        servers.push(loki, lines, namespace="shop", pod=target(f"prod-{name}")["pod"])

    run = ask("helm_names", "--loki", loki, "--service", "checkout")

    assert run.cause == ("checkout", "errors")
    assert run.facts("checkout", "log-errors")


def test_a_partial_answer_while_listing_services_is_not_health(ask, server):
    def without_checkout(request, body):
        if "count_over_time" in request.path:
            rows = body["data"]["result"]
            body["data"]["result"] = [row for row in rows if "checkout" not in json.dumps(row)]
            body["warnings"] = ["store eu-1 is down"]

    with meddling(server, without_checkout) as url:
        run = ask("helm_names", url=url)

    assert (run.report["verdict"], run.report["degraded"]) == ("inconclusive", True)


def test_a_tenant_that_hangs_costs_only_its_own_part(ask, server, monkeypatch):
    monkeypatch.setenv("OPSAGENT_PROMETHEUS_TENANT", "a|b")

    with meddling(server, lambda r, _: r.headers["X-Scope-OrgID"] == "b" and r.hang()) as url:
        run = ask("helm_names", "--timeout", 6, url=url)

    assert (run.report["verdict"], run.report["degraded"]) == ("incident", True)
    assert "Could not read tenant b" in run.gaps
