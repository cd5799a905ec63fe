"""`ALERTS` on real servers. Of two checkouts, the one in shop is slow from the onset."""

import numpy as np
import pytest

from opsagent.util.units import DAY, MINUTE, rfc3339
from tests.support import remote_write, servers, stand_ins
from tests.support.alerts import alert
from tests.support.exposition import Exposition
from tests.support.telemetry import ONSET, seconds_from

QUESTION = "what is wrong?"
FIRED, STORM, YOUNG = ONSET + 3 * MINUTE, ONSET + DAY, ONSET + 2 * DAY
SHOP = {"service": "checkout", "namespace": "shop", "env": "prod"}
STAGING = {"service": "checkout", "namespace": "staging", "env": "test"}


def checkouts(onset, times, lasting=np.inf):
    out = Exposition(onset + times)
    slow = (times >= 0) & (times < lasting)
    for labels, p99 in ((SHOP, np.where(slow, 2, 0.2)), (STAGING, 0.2)):
        out.requests("http_server_requests_seconds", labels | {"status": "200"}, 20, p99)
    return out


def fire(out, name, first, last=np.inf, state="firing", **labels):
    held = (out.times >= first) & (out.times <= last)
    labels = {"alertname": name, "alertstate": state, **labels}
    out.gauge("ALERTS", labels, np.where(held, 1, np.nan))


def expositions():
    times = np.arange(-4800, 1801, 60.0)
    usual = checkouts(ONSET, times)
    fire(usual, "Slow", ONSET + MINUTE, FIRED - 1, "pending", **SHOP)
    for replica in "ab":
        fire(usual, "Slow", FIRED, **SHOP, owner="ann@example.com", prometheus_replica=replica)
    fire(usual, "Blip", ONSET - 10 * MINUTE, ONSET - 8 * MINUTE, **STAGING)
    fire(usual, "Mended", 0, ONSET + 10 * MINUTE, **STAGING)
    fire(usual, "Earlier", ONSET - 60 * MINUTE, ONSET - 40 * MINUTE, **SHOP)
    fire(usual, "Chronic", 0, **SHOP)
    fire(usual, "Chronic", 0, service="checkout", namespace="staging", env="test", disk="a")
    fire(usual, "Watchdog", ONSET)
    fire(usual, "Quiet", ONSET, severity="none")
    storm = checkouts(STORM, times)
    for n in range(2000):
        fire(storm, "PodDown", STORM, STORM + 4 * MINUTE, namespace="jobs", pod=f"batch-{n}")
    for n in range(20):
        fire(storm, f"Other{n}", STORM + n * MINUTE, **STAGING)
    fire(storm, "Slow", STORM + 3 * MINUTE, **SHOP)
    fire(storm, "PodDown", STORM, STORM + MINUTE, namespace="shop", pod="checkout-0")
    young = checkouts(YOUNG, np.arange(-60, 26, 1.0))
    return usual, storm, young, checkouts(YOUNG + DAY, np.arange(-45, 41, 1.0), lasting=15)


@pytest.fixture(scope="module", params=["prometheus", "victoria-metrics", "cortex"])
def url(request, tmp_path_factory):
    with servers.receiver(tmp_path_factory.mktemp("alerts"), request.param) as address:
        for exposition in expositions():
            remote_write.write(address, exposition)
        if request.param == "victoria-metrics":
            remote_write.await_indexing(address, exposition)
        yield address


def names(run):
    return sorted(one["name"] for one in run.report["alerts"])


def rows(run):
    return [moment["text"] for moment in run.report["timeline"] if moment["alert"]]


def test_what_fired_in_the_window_is_in_the_timeline(investigate, url, tmp_path):
    asked = []
    with stand_ins.meddling(url, lambda request, _: asked.append(request.path)) as relay:
        run = investigate(QUESTION, "--prometheus", relay, "--at", int(ONSET), "--record", "kept")

    assert rows(run) == [
        "alert Chronic was firing already for prod/shop/checkout",
        "alert Blip fired for test/staging/checkout, until 11:52",
        "alert Slow fired for prod/shop/checkout",
        "alert Mended ended for test/staging/checkout, after firing since before 10:45",
    ]
    slow = run.report["alerts"][0]
    assert (names(run), slow["ended"]) == (["Blip", "Chronic", "Mended", "Slow"], None)
    assert seconds_from(slow["started"], FIRED) <= 15
    assert slow["query"].startswith('ALERTS{alertstate="firing",alertname="Slow",')
    assert "ann@" not in run.out
    assert sum("ALERTS" in path for path in asked) == 1
    replayed = investigate(QUESTION, "--from", "kept")
    assert (replayed.report["alerts"], rows(replayed)) == (run.report["alerts"], rows(run))


@pytest.mark.parametrize("narrowing", [("--namespace", "staging"), ("--label", "env=test")])
def test_a_healthy_part_shows_its_own_alerts_and_stays_healthy(investigate, url, narrowing):
    run = investigate(QUESTION, "--prometheus", url, "--at", int(ONSET), *narrowing)

    assert (run.report["verdict"], names(run), len(rows(run))) == ("healthy", ["Blip", "Mended"], 2)


def test_an_alert_that_fires_on_the_service_rules_health_out(investigate, url):
    flags = ("--prometheus", url, "--at", int(ONSET), "--namespace", "staging")

    run = investigate(QUESTION, *flags, "--service", "checkout")

    assert run.report["verdict"] == "inconclusive"
    assert "Chronic still fired at the end of the window" in run.report["summary"]
    assert rows(run)[0] == "alert Chronic was firing already for checkout"


def test_an_alert_that_was_handed_in_is_there_once_and_picks_its_namesake(alerted, url):
    def about(**labels):
        given = alert("Slow", FIRED + 0.6, cluster="eu", **labels)
        return alerted([given], "--prometheus", url)

    shop, staging, absent = about(**SHOP), about(**STAGING), about(**SHOP | {"namespace": "dev"})

    assert shop.report["suspects"][0]["full_name"] == "prod/shop/checkout"
    assert (names(shop).count("Slow"), names(staging).count("Slow")) == (1, 2)
    assert (staging.report["verdict"], staging.report["suspects"]) == ("inconclusive", [])
    assert "may be unrelated to Slow" in absent.report["summary"]


def test_a_storm_is_bounded_and_crowds_out_nothing(investigate, url):
    flags = ("--prometheus", url, "--at", int(STORM), "--now", int(YOUNG))
    run, shop = investigate(QUESTION, *flags), investigate(QUESTION, *flags, "--namespace", "shop")

    assert (len(names(run)), names(run).count("PodDown"), len(rows(run))) == (71, 50, 6)
    assert "alert Slow fired for prod/shop/checkout" in rows(run)
    assert "More alerts may have fired" in run.gaps
    assert not run.report["degraded"]
    assert names(shop) == ["PodDown", "Slow"]


@pytest.mark.parametrize("fault", ["refusal", "nonsense", "silence", "partial"])
def test_a_failure_to_read_them_costs_only_the_alerts_and_the_all_clear(investigate, url, fault):
    def meddle(request, answer):
        if "ALERTS" not in request.path:
            return
        if fault == "silence":
            request.hang()
        if fault == "refusal":
            request.answer(422, {"status": "error", "error": "too many samples"})
            request.close_connection = True
        answer |= {"warnings": ["a store is down"]} if fault == "partial" else {"data": 7}

    flags = ("--at", int(ONSET), "--namespace", "staging", "--timeout", 8, "--record", "kept")
    with stand_ins.meddling(url, meddle) as relay:
        run = investigate(QUESTION, "--prometheus", relay, *flags)

    assert (run.report["verdict"], run.report["degraded"]) == ("inconclusive", False)
    assert ("a store is down" if fault == "partial" else "which alerts fired") in run.gaps
    assert investigate(QUESTION, "--from", "kept").gaps == run.gaps


def test_each_tenants_alerts_go_to_its_own_services(investigate, url, monkeypatch):
    monkeypatch.setenv("OPSAGENT_PROMETHEUS_TENANT", "one|two")

    run = investigate(QUESTION, "--prometheus", url, "--at", int(ONSET), "--namespace", "shop")

    assert rows(run)[-1:] == ["alert Slow fired for one/checkout and two/checkout"]


def test_a_server_that_is_a_minute_old_shows_the_cause(alerted, url):
    now = rfc3339(YOUNG + 25)

    run = alerted([alert("Slow", YOUNG + 22, **SHOP)], "--prometheus", url, "--now", now)

    assert (run.report["verdict"], run.cause) == ("incident", ("checkout", "latency"))


def test_a_moment_of_slowness_on_such_a_server_is_no_incident(investigate, url):
    now = rfc3339(YOUNG + DAY + 40)

    run = investigate(QUESTION, "--prometheus", url, "--since", "10m", "--now", now)

    assert run.report["verdict"] == "healthy"
