"""Digests by which a retry is known.

They come from what was found. An id repeats across machines and is missing from an unsaved report;
a trace id changes when the command is run again, and different runs may share one.
"""

import json
from hashlib import sha256

from opsagent.domain.report import Report
from opsagent.util.units import rfc3339


def digest(*parts: object) -> str:
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def subject_of(report: Report) -> str:
    """What was asked and what was blamed, whatever the window."""
    alerts = sorted(digest(one.name, one.labels) for one in report.alerts if not one.query)
    blamed = [(one.who, one.kind) for one in report.suspects[:1]]
    asked = (report.question, report.scope.services, alerts)
    return digest(report.simulated, asked, report.verdict, blamed)


def cause_of(report: Report) -> str:
    """What was blamed, whichever alert asked. It takes an onset to tell it from the next time."""
    if not (report.suspects and report.onset):
        return subject_of(report)
    first = report.suspects[0]
    return digest(report.simulated, report.verdict, first.who, first.labels, first.kind)


def mark_of(report: Report) -> str:
    """Leaves out what a model chose or wrote, which differs from run to run."""
    # The figures tell two systems apart of which the same question was asked.
    measured = sorted((fact.who, fact.statement) for fact in report.evidence if not fact.tool)
    window = [rfc3339(instant) for instant in (report.scope.start, report.scope.end)]  # as saved
    return digest(subject_of(report), window, measured or [gap.text for gap in report.gaps])
