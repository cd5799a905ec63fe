"""Builds reports that no demo scenario produces."""

import re
from functools import cache

from opsagent.domain.evidence import Alert, Curve, Evidence, Gap, Note, Statement
from opsagent.domain.plan import TaskStatus
from opsagent.domain.report import ModelUse, PastIncident, Report
from opsagent.domain.scope import Scope
from opsagent.store.incidents import HistoryEntry
from tests.support.telemetry import ONSET

SCOPE = Scope(
    baseline_start=ONSET - 3000, start=ONSET - 1000, end=ONSET + 1000, timezone="Asia/Kolkata"
)
OUTCOME = PastIncident(
    id="INC-20260210-01",
    time=ONSET,
    verdict="incident",
    summary="s",
    cause="A leak.",
    fix="Undid it.",
)


def fact(values=(1, 1, 1, 4), **fields):
    curve = Curve(start=SCOPE.baseline_start, end=SCOPE.end, values=values)
    usual = {"id": "E1", "service": "api", "signal": "latency", "measure": "p99 latency"}
    usual |= {"statement": "p99 latency rose", "before": 1, "during": 4, "unit": "seconds"}
    usual |= {"abnormal": True, "onset": ONSET, "query": "up", "curve": curve}
    return Evidence(**usual | fields)


def report_of(*facts):
    return Report(question="q", verdict="inconclusive", summary="s", scope=SCOPE, evidence=facts)


def with_everything(report):
    """Add to an incident's report every part that a run can add."""
    start = report.onset
    claim = Statement(text="The pool ran dry.", evidence=("E1",), by="summary")
    facts = [
        f.model_copy(update={"link": f"https://g.test/explore?x={f.id}"}) for f in report.evidence
    ]
    facts[3] = facts[3].model_copy(update={"model_written": True, "labels": {"pod": "order-7"}})
    failed = {"status": TaskStatus.TIMEOUT, "error": "Loki took too long."}
    alert = Alert(
        name="SlowOrders",
        labels={"severity": "page"},
        summary="Orders are slow.",
        started=start + 120,
        query='ALERTS{alertstate="firing"}',
    )
    more = {
        "id": "INC-20260311-01",
        "degraded": True,
        "evidence": tuple(facts),
        "alerts": (alert,),
        "elsewhere": report.suspects[1:],
        "gaps": (Gap(text="Loki answered in part.", partial=True), Gap(text="No traces.")),
        "notes": tuple(Note(text=f"It {k}.", kind=k, by="log-agent") for k in ("saw", "infers")),
        "model": ModelUse(
            name="a-model", conclusion=claim, second_opinion=claim, skills=("pools",)
        ),
        "tasks": (report.tasks[0].model_copy(update=failed), *report.tasks[1:]),
        "repairs": ("Added the missing log-agent.",),
    }
    return report.model_copy(update=more)


def reworded(value, change):
    """Apply `change` to every free text in `value`, however deeply nested."""
    if type(value) is str:
        return change(value)
    if isinstance(value, HistoryEntry):
        return HistoryEntry(*(reworded(item, change) for item in value))
    if isinstance(value, tuple):
        return tuple(reworded(item, change) for item in value)
    if isinstance(value, dict):
        return {change(key): change(text) for key, text in value.items()}
    if not hasattr(value, "model_copy"):
        return value
    free = {k: v for k, v in value if not _names_evidence(v) and k != "timezone"}
    return value.model_copy(update={k: reworded(v, change) for k, v in free.items()})


def _names_evidence(value):
    first = value[0] if isinstance(value, tuple) and value else value
    return isinstance(first, str) and re.fullmatch(r"E\d+", first)


def odd_curves():
    start, end = SCOPE.baseline_start, SCOPE.end
    week = Curve(start=end - 9 * 86400, end=end, values=tuple(range(48)))
    odd = [
        fact((1, 1.1, None, None, 1, None, 4, 4.2), measure="gaps"),
        fact((4,), measure="a single sample", before=None),
        fact((None, None), measure="no samples"),
        fact(curve=None, measure="no curve", before=None, during=None),
        fact((0, 0, 0), measure="all zero", before=0, during=0, unit="ratio", onset=None),
        fact((-5, 3, -20), measure="below zero", before=-5, during=-20, unit="unknown"),
        fact((1e3, 1e100), measure="huge", during=1e100, unit="bytes_per_second"),
        fact((2e-5, 9e-4), measure="tiny", before=2e-5, during=9e-4),
        fact(measure="an early onset", onset=start - 9000, ended=start + 60, unit="cores"),
        fact(measure="a late onset", onset=end - 30, ended=end),
        fact(curve=week, measure="nine days", during=47, unit="count"),
    ]
    return report_of(*(f.model_copy(update={"id": f"E{n}"}) for n, f in enumerate(odd, 1)))


@cache
def hundreds():
    values = tuple(1 + 3 * (n > 35) + n % 3 / 7 for n in range(48))
    return report_of(
        *(fact(values, id=f"E{n}", service=f"api-{n}", abnormal=n < 150) for n in range(1, 401))
    )
