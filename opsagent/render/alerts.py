"""The alerts that fire, for a terminal or a pipe: one line each, never folded; or as JSON."""

import json
from collections.abc import Sequence
from zoneinfo import ZoneInfo

from rich.cells import cell_len

from opsagent.domain.evidence import ListedAlert
from opsagent.render.cells import cut_to
from opsagent.util.text import one_line
from opsagent.util.units import DAY, HOUR, MINUTE, rfc3339

_SCHEMA_VERSION = 1
_HEADINGS = ("ID", "ALERT", "SERVICE", "SEVERITY", "STATE", "AGE", "SUMMARY")
# One very long name should not push every other line off the screen.
_MAX_ALERT_COLUMN_WIDTH, _MIN_SUMMARY = 40, 10


def alerts_text(alerts: Sequence[ListedAlert], now: float, screen_width: int | None) -> str:
    """On a screen there is a heading, and a summary is cut to fit."""
    rows = [_row(one, now) for one in alerts]
    if screen_width and rows:
        rows.insert(0, _HEADINGS)
    columns = list(zip(*rows, strict=True))[:-1]
    widths = [min(_MAX_ALERT_COLUMN_WIDTH, max(map(cell_len, column))) for column in columns]
    lines = []
    for *cells, summary in rows:
        line = "".join(map(_cell, cells, widths))
        fitted = _fitted(summary, screen_width - cell_len(line)) if screen_width else summary
        lines.append(f"{line}{one_line(fitted)}".rstrip() + "\n")
    return "".join(lines)


def alerts_json(alerts: Sequence[ListedAlert], zone: ZoneInfo) -> str:
    """Scripts rely on each key, so each is spelt out."""
    listed = [
        {
            "id": one.id,
            "name": one.alert.name,
            "service": one.subject or None,
            "state": one.state,
            "started": rfc3339(one.alert.started, zone),
            "summary": one.alert.summary,
            "labels": one.alert.labels,
        }
        for one in alerts
    ]
    return json.dumps({"schema_version": _SCHEMA_VERSION, "alerts": listed}, indent=2) + "\n"


def _row(one: ListedAlert, now: float) -> tuple[str, ...]:
    alert, labels = one.alert, one.alert.labels
    where = "/".join(filter(None, [labels.get("namespace"), one.subject])) if one.subject else ""
    age = _age(now - alert.started)
    cells = (one.id, alert.name, where, labels.get("severity"), one.state, age, alert.summary)
    return tuple(cell or "-" for cell in cells)


def _fitted(summary: str, room: int) -> str:
    return cut_to(summary, room) if room >= _MIN_SUMMARY else ""


def _age(seconds: float) -> str:
    for unit, size in (("d", DAY), ("h", HOUR), ("m", MINUTE)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(0, seconds):.0f}s"


def _cell(text: str, width: int) -> str:
    return text + " " * (max(0, width - cell_len(text)) + 2)
