import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent.sources.identity import (
    SERVICE_LABELS,
    Labelling,
    ServiceDirectory,
    with_workloads,
    workload_of,
)


def seen(source, **labels):
    return Labelling(source, SERVICE_LABELS).sighting(with_workloads(labels))


def keys(*sightings):
    directory = ServiceDirectory()
    directory.learn(sightings)
    return [directory.key(sighting) for sighting in sightings]


@pytest.mark.parametrize(
    ("pod", "workload"),
    [
        ("checkout-7d9f8b6c4-x2x9q", "checkout"),
        ("checkout-v2-7d9f8b6c4-x2x9q", "checkout-v2"),
        ("kafka-12", "kafka"),
        ("fluent-bit-x2x9q", "fluent-bit"),
        ("backup-29012345-x2x9q", "backup"),
        ("order-store", "order-store"),
    ],
)
def test_a_pod_gives_its_workload(pod, workload):
    assert workload_of(pod) == workload


def test_the_two_servers_spell_one_service():
    metrics = seen("Prometheus", job="demo/checkout", cluster="eu-1")
    logs = seen("Loki", app="checkout-svc", namespace="shop", cluster="europe")

    assert keys(metrics, logs) == ["checkout", "checkout"]


def test_two_spellings_under_one_label_are_two_services():
    names = ("order", "order-service")
    named = keys(*(seen(source, app=name) for source in ("Prometheus", "Loki") for name in names))

    assert named == [*names, *names]


def test_what_could_be_either_namesake_is_neither():
    metrics = [seen("Prometheus", app="api", namespace=name) for name in ("a", "b")]

    assert keys(*metrics, seen("Loki", app="api")) == ["a/api", "b/api", "api"]


def test_a_name_once_given_stays():
    first, late = (seen("Prometheus", app="api", namespace=name) for name in ("a", "b"))
    directory = ServiceDirectory()

    assert [directory.key(sighting) for sighting in (first, late, first)] == ["api", "b/api", "api"]


SIGHTINGS = st.builds(
    seen,
    st.sampled_from(["Prometheus", "Loki"]),
    app=st.sampled_from(["api", "api-svc", "a/api", "API", "web"]),
    namespace=st.sampled_from(["", "a", "b"]),
    cluster=st.sampled_from(["", "eu", "us"]),
)


@given(st.lists(SIGHTINGS, max_size=8))
def test_no_service_spans_two_namespaces_whatever_the_order(sightings):
    assigned = keys(*sightings)

    assert keys(*sightings[::-1])[::-1] == assigned
    for key in assigned:
        members = [s for s, its_key in zip(sightings, assigned, strict=True) if its_key == key]
        assert len({a.value for s in members for a in s.addresses if a.realm == "namespace"}) <= 1
