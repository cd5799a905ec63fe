"""The rows of a terminal report that come from the history."""

from opsagent.domain.report import PastIncident, Report
from opsagent.render import shared
from opsagent.render.sections import Row, plain_text

_LINE = 90  # what the headings leave of 100 columns
_FACTS_FOR_A_ROW = 3


def similar_rows(report: Report, most_facts: int | None) -> list[Row]:
    """One line each, and fewer on a full screen. With None, everything."""
    if most_facts is None:
        return [(plain_text(one.id, "cyan"), plain_text(_whole(one))) for one in report.similar]
    rows: list[Row] = []
    for one in report.similar[: max(1, most_facts // _FACTS_FOR_A_ROW)]:
        line = plain_text(_brief(one, report))
        line.truncate(_LINE, overflow="ellipsis")
        rows.append([line])
    return rows


def resolution_rows(incident: PastIncident | None) -> list[Row]:
    return [(plain_text(n, "bold"), plain_text(text)) for n, text in shared.resolution(incident)]


def _brief(incident: PastIncident, report: Report) -> str:
    """Leaves the room to the fix, by not repeating what the banner says."""
    said = [text for first in report.suspects[:1] for text in (first.who, first.kind)]
    own = [text for text in (incident.service, incident.kind) if text and text not in said]
    outcome = [f"{name}: {text}" for name, text in shared.resolution(incident)[-1:]]
    name = f"{incident.id} (simulated)" if report.simulated else incident.id
    return " · ".join([name, *own, *(outcome or ["no fix recorded"])])


def _whole(incident: PastIncident) -> str:
    parts = (f"{name.capitalize()}: {text}" for name, text in shared.resolution(incident))
    return " · ".join([incident.summary, *parts])
