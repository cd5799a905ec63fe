"""Advice follows the time to where traces show that it went."""

import pytest

from opsagent.diagnosis.diagnose import diagnose
from opsagent.diagnosis.graph import CallGraph
from opsagent.diagnosis.inputs import Inputs
from opsagent.domain.evidence import Evidence
from opsagent.domain.report import DiagnosedFindings
from opsagent.domain.scope import Scope
from opsagent.report.summary import summarise

SCOPE = Scope(start=3600, end=7200, baseline_start=0, timezone="UTC")


def fact(signal, measure, change="rose", service="api", subtype=None):
    return Evidence(
        id=measure,
        service=service,
        signal=signal,
        subtype=subtype,
        measure=measure,
        statement=f"{measure} {change} at 01:15",
        before=0.01,
        during=1,
        unit="seconds",
        abnormal=True,
        strength=40,
        onset=4500,
        query="",
    )


def summary_of(*facts):
    diagnosis, _ = diagnose(Inputs(facts, CallGraph([]), SCOPE))
    return summarise(DiagnosedFindings("", SCOPE, diagnosis, facts, (), 1, (), (), (), False, True))


SLOW = fact("latency", "p99")
REPEATS = fact("calls", "calls to db", "multiplied from 1 to 40", subtype="repeated-calls")
UNANSWERED = fact("errors", "rate of unanswered calls", subtype="unanswered-calls")


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ((SLOW, fact("own-time", "own time")), "thread dump or a profile of api: its own time"),
        ((SLOW, fact("peer-time", "time in a call to db")), "way to it: its time in a call to db"),
        ((SLOW, REPEATS), "repeat a call, such as a loop or a cache that misses: its calls to db"),
        ((REPEATS,), "repeat a call"),
        ((UNANSWERED,), "replicas of api are running"),
    ],
)
def test_it_goes_where_the_traces_point(facts, expected):
    advice = " ".join(action.text for action in summary_of(*facts).actions)

    assert expected in advice
    assert "its database, its node" not in advice
    assert "Read its first" not in advice


def test_the_network_headline_opens_with_a_capital_whatever_the_service_is_called():
    facts = [fact(signal, signal, service="call") for signal in ("network", "latency")]

    assert summary_of(*facts).conclusion.startswith("Calls to or from call ")
