"""How own time, network time and calls are ranked, whoever measured them."""

import math

import pytest

from opsagent.diagnosis.attribute import attribute
from opsagent.diagnosis.diagnose import diagnose
from opsagent.diagnosis.graph import CallGraph
from opsagent.diagnosis.inputs import Inputs
from opsagent.diagnosis.severity import anomalies_in
from opsagent.domain.evidence import Call, Curve, Evidence
from opsagent.domain.scope import Scope

SCOPE = Scope(start=3600, end=7200, baseline_start=0, timezone="UTC")
GRAPH = CallGraph([Call("web", "api"), Call("api", "db")])


def fact(service, signal, before=0.1, during=None, unit="seconds", curve=(1,) * 8):
    return Evidence(
        id=f"{service} {signal}",
        service=service,
        signal=signal,
        measure=signal,
        statement="",
        before=before,
        during=during or before,
        unit=unit,
        abnormal=bool(during),
        strength=10 * math.log(during / before) if during else 0,
        onset=4500 if during else None,
        query="",
        curve=Curve(start=0, end=7200, values=curve),
    )


def diagnosed(*facts):
    return diagnose(Inputs(facts, GRAPH, SCOPE))[0]


def score(service, *facts):
    inputs = Inputs(facts, GRAPH, SCOPE)
    return attribute(anomalies_in(inputs), inputs).candidates[service].score


@pytest.mark.parametrize(
    ("signal", "kind"), [("own-time", "latency"), ("peer-time", "latency"), ("network", "network")]
)
def test_time_lost_in_one_place_explains_the_callers(signal, kind):
    first = diagnosed(fact("web", "latency", 0.02, 2), fact("api", signal, 0.1, 1)).suspects[0]

    assert (first.service, first.kind, first.affects) == ("api", kind, ("web",))


@pytest.mark.parametrize(
    ("signal", "explained"), [("own-time", 0), ("network", 0), ("peer-time", 1)]
)
def test_a_slow_callee_explains_only_the_wait_for_it(signal, explained):
    slow = fact("api", signal, 0.01, 1)

    assert (score("api", slow, fact("db", "latency", 0.1, 2)) < score("api", slow)) == explained


@pytest.mark.parametrize(("during", "verdict"), [(0.015, "inconclusive"), (0.15, "incident")])
def test_a_delay_that_shows_in_no_latency_has_to_be_large(during, verdict):
    calm = fact("web", "latency"), fact("api", "latency"), fact("web", "network")

    assert diagnosed(*calm, fact("api", "network", 0.005, during)).verdict == verdict


def test_latency_and_own_time_do_not_add_up_to_an_incident():
    diagnosis = diagnosed(fact("api", "latency", 0.1, 0.18), fact("api", "own-time", 0.1, 0.18))

    assert diagnosis.verdict == "inconclusive"


def test_calm_own_time_does_not_hide_an_incident_that_nothing_else_explains():
    assert (
        diagnosed(fact("api", "latency", 0.1, 0.3), fact("api", "own-time")).verdict == "incident"
    )


def test_a_starved_service_is_short_of_cpu_though_its_calls_are_late():
    diagnosis = diagnosed(fact("api", "network", 0.003, 0.1), fact("api", "cpu", 0.2, 1, "cores"))

    assert diagnosis.suspects[0].kind == "cpu"


def test_one_more_call_that_hurts_nobody_is_healthy():
    assert (
        diagnosed(fact("api", "latency"), fact("api", "calls", 1, 2, "count")).verdict == "healthy"
    )
