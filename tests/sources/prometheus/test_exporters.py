"""Brokers, stores, proxies and clusters: calm when healthy, and named when not."""

from functools import partial

import pytest

from tests.support.exporters import FAULTS, SERVERS, write_server
from tests.support.scenes import Scenes

SCENES = Scenes()
for name, (exporter, *_, changes) in FAULTS.items():
    SCENES.add(name, scrape=60)(partial(write_server, exporter, changes))
for exporter in SERVERS:
    SCENES.add(f"calm {exporter}", scrape=60)(partial(write_server, exporter, {}))
WITH_VITAL_SIGNS = ("pgbouncer", "rabbitmq", "mongodb", "elasticsearch", "haproxy", "kong", "nginx")


@pytest.fixture(scope="module", params=["prometheus", "victoria-metrics"])
def server(request, tmp_path_factory):
    with SCENES.served(tmp_path_factory.mktemp("metrics"), request.param) as url:
        yield url


@pytest.fixture
def ask(investigate, server):
    return lambda scene: investigate(
        "what broke?", "--prometheus", server, "--at", SCENES.onset(scene)
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_and_measured(ask, fault):
    _, service, signal, level, _ = FAULTS[fault]

    run = ask(fault)

    assert (run.report["verdict"], run.report["degraded"]) == ("incident", False), run.gaps
    assert run.cause[0] == service
    levels = [fact["during"] for fact in run.facts(service, signal) if fact["abnormal"]]
    assert pytest.approx(level, rel=0.05) in levels


@pytest.mark.parametrize("exporter", SERVERS)
def test_a_healthy_server_gives_no_alarm(ask, exporter):
    run = ask(f"calm {exporter}")

    assert run.report["evidence"]
    assert not any(fact["abnormal"] for fact in run.report["evidence"])
    if any(product in exporter for product in WITH_VITAL_SIGNS):
        assert run.report["verdict"] == "healthy", run.gaps


@pytest.mark.parametrize(
    ("fault", "kind", "labels"),
    [
        ("volumes/bytes", "disk", {"persistentvolumeclaim": "data-cart-0"}),
        ("rabbitmq/backlog", "queue-lag", {"queue": "orders"}),
        ("pgbouncer/waiting", "connection-pool", {"database": "shop"}),
    ],
)
def test_the_claim_queue_or_database_is_kept(ask, fault, kind, labels):
    run = ask(fault)

    [fact] = run.facts(run.cause[0], kind)
    assert labels.items() <= fact["labels"].items()
