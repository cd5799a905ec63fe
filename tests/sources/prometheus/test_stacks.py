"""The awkward things that real stacks do, on each kind of real server."""

import json

import numpy as np
import pytest

from opsagent.util.units import DAY, HOUR, MINUTE
from tests.support.scenes import PROGRAMS, Scenes
from tests.support.telemetry import seconds_from

SCENES = Scenes()
HTTP = "http_server_requests_seconds"
OTEL = "http_server_request_duration_seconds"
PODS = [f"checkout-7d9f8b6c4-x2x9{letter}" for letter in "bcdfghjk"]


def app(out, name, p99=0.1, rate=40, failing=0, buckets=False, **labels):
    for status, share in (("200", rate - failing), ("500", failing)):
        own = {"application": name, "status": status} | labels
        out.requests(HTTP, own, share, p99, buckets=buckets)


def drop(out, first, missing):
    """Takes the samples at `missing` times out of the series from `first` on."""
    for index, (name, labels, times, values) in enumerate(out.series[first:], first):
        out.series[index] = (name, labels, times[~missing(times)], values[~missing(times)])
    out.series = [series for series in out.series if len(series[2])]


@SCENES.add()
def spellings(out, step):
    out.requests(OTEL, {"job": "shop/checkout"}, 40, step(0.1, 2), buckets=False)
    pod = {"pod": PODS[0], "container": "server", "namespace": "shop"}
    out.counter("container_cpu_usage_seconds_total", pod, step(0.1, 1.9))
    out.counter("nginx_ingress_controller_requests", {"exported_service": "checkout-svc"}, 40)
    route = {"service": "shop-checkout-80@kubernetes", "code": "200"}
    out.counter("traefik_service_requests_total", route, 40)
    out.gauge("kafka_consumergroup_lag", {"consumergroup": "checkout-consumer"}, 3)
    app(out, "cart", pod="release-api-0", namespace="shop")
    other = {"pod": "release-api-0", "container": "server", "namespace": "shop"}
    out.counter("container_cpu_usage_seconds_total", other, 0.2)


@SCENES.add()
def namesakes(out, step):
    app(out, "checkout", namespace="shop", cluster="eu", team="red")
    app(out, "checkout", namespace="shop", cluster="us", team="red")
    app(out, "checkout", step(0.1, 2), namespace="staging", cluster="eu", team="blue")


@SCENES.add()
def chain(out, step):
    for name, p99 in (("web", step(0.1, 2.4)), ("zone", step(0.2, 2)), ("mail", 0.1)):
        app(out, name, p99)


@SCENES.add()
def meshed(out, step):
    chain(out, step)
    edge = {"source_workload": "web", "destination_workload": "zone", "response_code": "200"}
    for reporter in ("source", "destination"):
        out.counter("istio_requests_total", edge | {"reporter": reporter}, 40)


@SCENES.add()
def resets_and_gaps(out, step):
    app(out, "cart")
    restart = out.times[len(out.times) * 5 // 6]
    for index, (name, labels, times, values) in enumerate(out.series):
        lost = np.where(times >= restart, values[times == restart], 0)
        out.series[index] = (name, labels, times, values - lost)
    drop(
        out,
        0,
        lambda times: (abs(times - restart + 600) < 150) | (abs(times - out.times[50]) < 300),
    )


@SCENES.add(scrape=1, before=HOUR / 2, after=5 * MINUTE)
def every_second(out, step):
    app(out, "cart", step(0.1, 2))


@SCENES.add(scrape=1, before=MINUTE, after=MINUTE)
def two_minutes_old(out, step):
    app(out, "cart", step(0.1, 2))


@SCENES.add(scrape=300)
def every_five_minutes(out, step):
    app(out, "cart", step(0.1, 2))


@SCENES.add(scrape=15)
def mixed_scrapes(out, step):
    app(out, "cart", step(0.1, 2))
    app(out, "mail")
    first = len(out.series)
    app(out, "ledger")
    drop(out, first, lambda times: times % 300 != 0)


@SCENES.add()
def silent(out, step):
    app(out, "cart")
    out.counter("container_cpu_usage_seconds_total", {"pod": PODS[0], "container": "a"}, 0.1)
    first = len(out.series)
    app(out, "checkout")
    drop(out, first, lambda times: times > out.times[-60])


@SCENES.add()
def late_samples(out, step):
    app(out, "cart")
    first = len(out.series)
    app(out, "checkout")
    drop(out, first, lambda times: times > out.times[-4])


@SCENES.add()
def bad_replica(out, step):
    for pod in PODS:
        failing = step(0, 0.2) if pod == PODS[3] else 0
        app(out, "checkout", rate=5, failing=failing, pod=pod, uri="/pay")


@SCENES.add()
def bad_new_replica(out, step):
    for pod in PODS[1:]:
        app(out, "checkout", rate=50, pod=pod)
    app(out, "checkout", 1.0, rate=step(0, 2), pod=PODS[0])


@SCENES.add()
def busy_replica(out, step):
    for pod in PODS:
        cores = step(0.1, 2) if pod == PODS[5] else 0.1
        out.counter("container_cpu_usage_seconds_total", {"pod": pod, "container": "app"}, cores)


@SCENES.add()
def slow_endpoint(out, step):
    for uri, rate, p99 in (("/a", 150, 0.1), ("/b", 150, 0.1), ("/export", 1, step(0.1, 3))):
        app(out, "checkout", p99, rate, buckets=True, uri=uri)


@SCENES.add()
def all_slow(out, step):
    for pod in PODS[:3]:
        for uri in ("/a", "/b"):
            app(out, "checkout", step(0.1, 2), pod=pod, uri=uri)


@SCENES.add()
def prometheus_pair(out, step):
    for replica in ("prom-0", "prom-1"):
        app(out, "cart", failing=step(0, 8), prometheus_replica=replica)


@SCENES.add()
def two_protocols(out, step):
    app(out, "cart", rate=1)
    for code, rate in (("OK", 30), ("Internal", step(0, 10))):
        out.counter("grpc_server_handled_total", {"job": "cart", "grpc_code": code}, rate)


@SCENES.add()
def rules_only(out, step):
    for job, failing, p99 in (("cart", 0, 0.1), ("checkout", step(0, 8), step(0.1, 2))):
        out.gauge("job_code:http_requests:rate5m", {"job": job, "code": "200"}, 40 - failing)
        out.gauge("job_code:http_requests:rate5m", {"job": job, "code": "500"}, failing)
        out.gauge("job:http_request_duration_seconds:p99", {"job": job}, p99)
        out.gauge("job:process_cpu_seconds_total:rate5m", {"job": job}, 0.3)


@SCENES.add()
def own_signal(out, step):
    app(out, "cart")
    out.gauge("acme_widgets", {"app": "cart"}, step(5, 900))


@SCENES.add()
def harmless_load(out, step):
    app(out, "cart")
    host = {"instance": "node-1:9100"}
    out.gauge("node_memory_MemTotal_bytes", host, 8e9)
    out.gauge("node_memory_MemAvailable_bytes", host, step(7.5e9, 2e9))
    first = len(out.series)
    job = {"pod": "backup-29012345-x2x9q", "container": "job"}
    out.counter("container_cpu_usage_seconds_total", job, 1)
    drop(out, first, lambda times: abs(times - out.times[-60]) > 10 * MINUTE)


@SCENES.add(scrape=60)
def many_services(out, step):
    for number in range(42):
        app(out, f"api-{number}")
    app(out, "tail", rate=98, buckets=True, method="GET")
    app(out, "tail", step(0.1, 2), rate=2, buckets=True, method="PUT")


@SCENES.add(scrape=60, before=DAY, after=4 * HOUR)
def long_window(out, step):
    onset = out.times[-4 * 60] + 3 * MINUTE
    brief = (out.times >= onset) & (out.times < onset + 8 * MINUTE)
    app(out, "cart", np.where(out.times >= onset, 2, 0.1), team="lasting")
    app(out, "mail", np.where(brief, 2, 0.1), team="brief")
    over = (out.times >= onset) & (out.times < onset + 38 * MINUTE)
    app(out, "feed", np.where(over, 2, 0.1), team="over")


@pytest.fixture(scope="module", params=PROGRAMS)
def server(request, tmp_path_factory):
    with SCENES.served(tmp_path_factory.mktemp("metrics"), request.param) as url:
        yield url


@pytest.fixture
def ask(investigate, server):
    def run(scene, *flags):
        when = () if "--since" in flags else ("--at", SCENES.onset(scene))
        return investigate("what broke?", "--prometheus", server, *when, *flags)

    return run


def test_one_service_under_five_spellings(ask):
    run = ask("spellings", "--service", "checkout", "--service", "cart")

    assert {fact["service"] for fact in run.report["evidence"]} == {"checkout", "cart"}
    assert run.cause == ("checkout", "cpu")
    assert run.report["suspects"][0]["labels"] == {"namespace": "shop"}
    assert [fact["during"] for fact in run.facts("checkout", "traffic")] == [40]
    assert [fact["during"] for fact in run.facts("checkout", "queue-lag")] == [3]
    assert [fact["during"] for fact in run.facts("cart", "cpu")] == [0.2]


def test_namesakes_stay_apart(ask):
    run = ask("namesakes", "--service", "checkout")

    [suspect] = run.report["suspects"]
    assert (suspect["service"], suspect["full_name"]) == ("checkout", "eu/staging/checkout")
    assert suspect["labels"] == {"cluster": "eu", "namespace": "staging"}
    assert run.report["scope"]["services"] == ["checkout"]
    assert [fact["during"] for fact in run.facts("checkout", "traffic")] == [40] * 3


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        (("--namespace", "shop"), "healthy"),
        (("--namespace", "staging"), "incident"),
        (("--label", "team=red"), "healthy"),
        (("--label", 'team!~"r.*"'), "incident"),
        (("--service", "us/shop/checkout"), "healthy"),
    ],
)
def test_a_run_can_be_narrowed(ask, flags, verdict):
    assert ask("namesakes", *flags).report["verdict"] == verdict


def test_a_filter_that_cannot_work_says_so(ask):
    assert "--namespace: shop" in ask("namesakes", "--namespace", "shpo").err
    assert "not a label filter" in ask("namesakes", "--label", "red").err
    assert "has no label colour" in ask("namesakes", "--label", "colour=red").gaps


def test_edges_from_the_mesh_or_the_settings_clear_the_caller(ask, home):
    assert ask("chain").cause[0] == "web"
    meshed = ask("meshed")
    (home / "config.toml").write_text('[calls]\nweb = ["zone"]')

    for run in (meshed, ask("chain")):
        assert (run.cause[0], run.report["suspects"][0]["affects"]) == ("zone", ["web"])
        assert [fact["during"] for fact in run.facts("zone", "traffic")] == [40]


@pytest.mark.parametrize("scene", ["resets_and_gaps", "late_samples", "harmless_load"])
def test_what_is_no_incident(ask, scene):
    run = ask(scene)

    assert run.report["verdict"] == "healthy"
    assert run.facts("cart", "traffic")[0]["during"] == 40


@pytest.mark.parametrize(
    ("scene", "within"), [("every_second", 30), ("every_five_minutes", 600), ("mixed_scrapes", 60)]
)
def test_the_step_follows_each_services_scrapes(ask, scene, within):
    run = ask(scene)

    assert run.cause == ("cart", "latency")
    assert seconds_from(run.report["onset"], SCENES.onset(scene)) <= within
    assert scene != "mixed_scrapes" or "Too few" not in run.gaps
    assert (
        scene != "mixed_scrapes" or ask(scene, "--service", "ledger").report["verdict"] == "healthy"
    )


def test_data_that_is_only_minutes_old(ask):
    run = ask("two_minutes_old", "--since", "2m", "--now", SCENES.onset("two_minutes_old") + MINUTE)

    assert (run.report["verdict"], run.cause) == ("incident", ("cart", "latency"))


def test_a_service_that_stops_reporting_while_its_container_goes_on(ask):
    run = ask("silent")

    assert (run.report["verdict"], run.cause) == ("incident", ("checkout", "crash"))
    assert "request metrics stopped after" in run.report["summary"]


@pytest.mark.parametrize(
    ("scene", "kind", "part"),
    [
        ("bad_replica", "errors", {"pod": PODS[3]}),
        ("bad_new_replica", "latency", {"pod": PODS[0]}),
        ("busy_replica", "cpu", {"pod": PODS[5]}),
        ("slow_endpoint", "latency", {"endpoint": "/export"}),
        ("all_slow", "latency", {}),
    ],
)
def test_a_single_bad_part_is_named(ask, scene, kind, part):
    run = ask(scene)

    assert (run.report["verdict"], run.cause) == ("incident", ("checkout", kind))
    assert run.report["suspects"][0]["labels"] == part
    assert all(name in ask(scene, "--format", "terminal").out for name in part.values())


def test_among_many_services_the_p99_is_read_where_the_mean_changes(ask, home):
    run = ask("many_services", "--audit", "audit.jsonl")

    assert run.cause == ("tail", "latency")
    assert [fact["measure"] for fact in run.facts("tail", "latency")] == ["p99 latency"]
    histograms = [q for q in (home / "audit.jsonl").read_text().splitlines() if "_quantile" in q]
    assert histograms
    assert all('application=\\"tail' in query for query in histograms)


def test_a_pair_of_prometheus_servers_counts_once(ask):
    run = ask("prometheus_pair")

    assert run.facts("cart", "traffic")[0]["during"] == 40
    assert run.facts("cart", "errors")[0]["during"] == pytest.approx(0.2, rel=0.01)


def test_calm_http_does_not_hide_failing_grpc(ask):
    [errors] = ask("two_protocols").facts("cart", "errors")

    assert (errors["measure"], errors["before"]) == ("gRPC error rate", 0)
    assert errors["during"] == pytest.approx(0.25, abs=0.005)


def test_a_stack_that_keeps_only_recording_rules(ask):
    run = ask("rules_only")

    assert run.cause[0] == "checkout"
    levels = {fact["signal"]: fact["during"] for fact in run.report["evidence"]}
    assert levels == {"errors": 0.2, "latency": 2, "traffic": 40, "cpu": 0.3}


def test_a_user_adds_a_signal_and_overrides_one(ask, home):
    assert "acme_widgets" in ask("own_signal").gaps
    (home / "config.toml").write_text(
        """
        [catalogue.acme.signals.widgets]
        signal = "queue-lag"
        unit = "count"
        query = "max by ($by) (acme_widgets{$where})"
        [catalogue.micrometer]
        failed = 'status="200"'
        """
    )

    run = ask("own_signal")

    assert run.facts("cart", "queue-lag")[0]["statement"].startswith("widgets rose from 5 to 900")
    assert run.facts("cart", "errors")[0]["during"] == 1
    assert "acme_widgets" not in run.gaps


def test_a_day_long_window_dates_the_end_of_a_short_episode_finely(ask):
    onset = SCENES.onset("long_window")

    run = ask("long_window", "--since", "24h", "--now", onset + 4 * HOUR, "--label", "team=over")

    [latency] = run.facts("feed", "latency")
    assert seconds_from(latency["ended"], onset + 41 * MINUTE) <= 3 * MINUTE


@pytest.mark.parametrize("team", ["lasting", "brief"])
def test_a_day_long_window_gets_one_fine_grained_pass(ask, home, team):
    onset = SCENES.onset("long_window")
    when = ("--since", "24h", "--now", onset + 4 * HOUR, "--label", f"team={team}")

    run = ask("long_window", *when, "--audit", "audit.jsonl")

    assert run.report["verdict"] == "incident"
    assert seconds_from(run.report["onset"], onset + 3 * MINUTE) <= 2 * MINUTE
    events = map(json.loads, (home / "audit.jsonl").read_text().splitlines())
    fine = [event["input"] for event in events if str(event.get("input")).endswith(" step=60")]
    passes = len({query.rpartition(" start=")[2] for query in fine})
    assert passes == (2 if team == "brief" else 1)  # a brief incident is read again for its chart
