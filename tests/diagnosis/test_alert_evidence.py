"""How the value of an alert's rule counts beside the measured evidence."""

import pytest

from opsagent.diagnosis.alerts import diagnose_with_alerts
from opsagent.diagnosis.graph import CallGraph
from opsagent.diagnosis.inputs import Inputs
from opsagent.domain.evidence import Call, Evidence, Threshold
from opsagent.domain.scope import Scope
from opsagent.util.units import HOUR, MINUTE
from tests.support.telemetry import ONSET

SCOPE = Scope(
    services=("checkout",),
    confined=True,
    baseline_start=ONSET - 2 * HOUR,
    start=ONSET - HOUR,
    end=ONSET + 20 * MINUTE,
    timezone="UTC",
)


def fact(service, signal, strength=0, onset=ONSET, **fields):
    usual = {"id": f"{service}.{signal}", "measure": signal, "statement": signal, "query": "up"}
    usual |= {"before": 1, "during": 1 + strength, "unit": "seconds", "abnormal": bool(strength)}
    usual |= {"strength": strength, "onset": onset if strength else None}
    return Evidence(service=service, signal=signal, **usual | fields)


def diagnosed(*facts, calls=()):
    alert = fact("checkout", "alert", 7, ONSET + MINUTE, threshold=Threshold(alert="OrdersLow"))
    evidence = [fact("checkout", "errors"), alert, *facts]
    return diagnose_with_alerts(Inputs(evidence, CallGraph(Call(*c) for c in calls), SCOPE))[0]


@pytest.mark.parametrize(
    ("trouble", "calls", "first"),
    [
        (fact("db", "latency", 30), [("checkout", "db")], "db"),
        (fact("db", "latency", 30), [], "db"),
        (fact("db", "latency", 30), [("checkout", "cart"), ("mail", "db")], "checkout"),
        (fact("db", "latency", 30, ONSET - 50 * MINUTE), [], "checkout"),
        (fact("db", "latency", 30, ONSET + 10 * MINUTE), [], "checkout"),
        (fact("db", "latency", 5), [], "checkout"),
    ],
)
def test_measured_trouble_leads_if_it_could_have_set_the_alert_off(trouble, calls, first):
    diagnosis = diagnosed(trouble, calls=calls)

    assert (diagnosis.verdict, diagnosis.suspects[0].service) == ("incident", first)
    assert diagnosis.suspects[0].score == max(suspect.score for suspect in diagnosis.suspects)


def test_an_alert_confirms_a_doubt_about_its_own_service():
    [suspect] = diagnosed(fact("checkout", "latency", 5)).suspects

    assert (suspect.kind, suspect.evidence) == ("latency", ("checkout.latency", "checkout.alert"))


def test_an_alert_shares_the_excuse_of_a_nightly_job():
    job = fact("checkout", "cpu", 20, abnormal=False, routine=True, excuse="recurring")

    assert diagnosed(job).verdict == "healthy"
