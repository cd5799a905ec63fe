"""Formats the lists of agents, alerts, history, services and checks as text and as JSON.

Scripts rely on the JSON keys, so each is spelt out here.
"""

import json
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from operator import attrgetter
from typing import Any, TextIO
from zoneinfo import ZoneInfo

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from opsagent.domain.checks import AgentState, Check, Checkup, ListedAgent, ServiceListing, Status
from opsagent.domain.evidence import ListedAlert
from opsagent.domain.scope import Scope
from opsagent.render.layout import cut_to
from opsagent.store.conversations import ConversationKey
from opsagent.store.incidents import HistoryEntry
from opsagent.util.text import one_line
from opsagent.util.units import DAY, HOUR, MINUTE, counted, rfc3339

SCHEMA_VERSION = 1  # of the history
_LIST_SCHEMA_VERSION = 1  # of the agents, alerts, services and checks

# One very long name should not push the other columns off the screen.
_MAX_COLUMN_WIDTH, _MAX_CELL_WIDTH = 40, 50
_MIN_SUMMARY_WIDTH = 10
_ALERT_HEADINGS = ("ID", "ALERT", "SERVICE", "SEVERITY", "STATE", "AGE", "SUMMARY")
_AGENT_STYLES = {AgentState.ON: "green", AgentState.OFF: "yellow", AgentState.BROKEN: "bold red"}
_STATUS_LABELS = {
    Status.OK: ("ok", "green"),
    Status.NOTE: ("note", "dim"),
    Status.WARNING: ("warn", "yellow"),
    Status.FAULT: ("FAULT", "bold red"),
}
_TITLE_WIDTH, _STATUS_WIDTH = 10, 7
_MIN_WIDTH, _MAX_WIDTH = 50, 120  # of the doctor's checks


def agents_text(agents: Iterable[ListedAgent], stream: TextIO) -> str:
    paragraphs = []
    for agent in agents:
        state, style = agent.state.value, _AGENT_STYLES[agent.state]
        lines = [
            Text.assemble((agent.id, "bold"), "  ", (state, style), (f"  {agent.origin}", "dim"))
        ]
        details = [
            (agent.description, ""),
            (agent.reason, style),
            (f"Tools: {', '.join(agent.tools)}" * bool(agent.tools), "dim"),
            (f"Settings: [{'], ['.join(agent.settings)}]" * bool(agent.settings), "dim"),
        ]
        lines += [Text(f"  {text}", look) for text, look in details if text]
        paragraphs.append(Text("\n").join(lines))
    console = Console(file=stream)
    with console.capture() as captured:
        console.print(Text("\n\n").join(paragraphs), soft_wrap=True)
    return captured.get()


def agents_json(agents: Iterable[ListedAgent]) -> str:
    listed = [
        {
            "id": agent.id,
            "origin": agent.origin,
            "description": agent.description,
            "state": agent.state,
            "reason": agent.reason or None,
            "tools": agent.tools,
            "settings": agent.settings,
        }
        for agent in agents
    ]
    return json.dumps({"schema_version": _LIST_SCHEMA_VERSION, "agents": listed}, indent=2) + "\n"


def alerts_text(alerts: Sequence[ListedAlert], now: float, screen_width: int | None) -> str:
    """Return one line for each alert. On a screen, add headings and cut summaries to fit."""
    rows = [_alert_row(alert, now) for alert in alerts]
    if screen_width and rows:
        rows.insert(0, _ALERT_HEADINGS)
    columns = list(zip(*rows, strict=True))[:-1]
    widths = [min(_MAX_COLUMN_WIDTH, max(map(cell_len, column))) for column in columns]
    lines = []
    for *cells, summary in rows:
        line = "".join(map(_padded, cells, widths))
        fitted = _fit_summary(summary, screen_width - cell_len(line)) if screen_width else summary
        lines.append(f"{line}{one_line(fitted)}".rstrip() + "\n")
    return "".join(lines)


def alerts_json(alerts: Sequence[ListedAlert], zone: ZoneInfo) -> str:
    listed = [
        {
            "id": item.id,
            "name": item.alert.name,
            "service": item.subject or None,
            "state": item.state,
            "started": rfc3339(item.alert.started, zone),
            "summary": item.alert.summary,
            "expression": item.alert.expression,
            "runbook_url": item.alert.runbook_url,
            "labels": item.alert.labels,
        }
        for item in alerts
    ]
    return json.dumps({"schema_version": _LIST_SCHEMA_VERSION, "alerts": listed}, indent=2) + "\n"


def _alert_row(item: ListedAlert, now: float) -> tuple[str, ...]:
    alert, labels = item.alert, item.alert.labels
    where = "/".join(filter(None, [labels.get("namespace"), item.subject])) if item.subject else ""
    age = _age(now - alert.started)
    cells = (item.id, alert.name, where, labels.get("severity"), item.state, age, alert.summary)
    return tuple(cell or "-" for cell in cells)


def _fit_summary(summary: str, room: int) -> str:
    return cut_to(summary, room) if room >= _MIN_SUMMARY_WIDTH else ""


def _age(seconds: float) -> str:
    for unit, size in (("d", DAY), ("h", HOUR), ("m", MINUTE)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(0, seconds):.0f}s"


def entries_text(
    entries: Sequence[HistoryEntry], zone: ZoneInfo, contexts: bool, screen_width: int | None
) -> str:
    """Return a table of stored investigations. On a screen, each line is cut to fit."""
    rows = [
        {
            "ID": entry.id,
            **({"CONTEXT": entry.context} if contexts else {}),
            "BEGAN": _format_minute(entry.began, zone),
            "VERDICT": entry.verdict,
            "SERVICE": entry.service,
            "KIND": entry.kind,
            "RESOLVED": "yes" if entry.resolved is not None else None,
            "QUESTION": entry.question,
        }
        for entry in entries
    ]
    lines = _table(rows).splitlines()
    return "".join(f"{cut_to(line, screen_width) if screen_width else line}\n" for line in lines)


def entries_json(entries: Sequence[HistoryEntry], total: int, zone: ZoneInfo) -> str:
    reports = [listed_entry(entry, zone) for entry in entries]
    return _json({"schema_version": SCHEMA_VERSION, "reports": reports, "total": total})


def listed_entry(entry: HistoryEntry, zone: ZoneInfo) -> dict[str, Any]:
    """Return a stored investigation as an item of a JSON list."""
    return {
        "id": entry.id,
        "context": entry.context or None,
        "asked": rfc3339(entry.asked, zone),
        "began": rfc3339(entry.began, zone),
        "verdict": entry.verdict,
        "service": entry.service,
        "kind": entry.kind,
        "question": entry.question,
        "summary": entry.summary,
        "resolution": _resolution_json(entry, zone),
    }


def stored_report_json(entry: HistoryEntry, report_json: str, zone: ZoneInfo) -> str:
    """Return a stored report as JSON, with its resolution added."""
    return _json(json.loads(report_json) | {"resolution": _resolution_json(entry, zone)})


def archive_json(reports: Sequence[tuple[HistoryEntry, str]], zone: ZoneInfo) -> str:
    """Return stored reports as one JSON document, each exactly as it was stored."""
    items = (
        f'{{"id": {json.dumps(entry.id)}, "context": {json.dumps(entry.context or None)}, '
        f'"resolution": {json.dumps(_resolution_json(entry, zone), ensure_ascii=False)}, '
        f'"report": {report_json}}}'
        for entry, report_json in reports
    )
    return f'{{"schema_version": {SCHEMA_VERSION}, "reports": [' + ",\n".join(items) + "]}\n"


def conversations_text(
    used: Mapping[ConversationKey, float], zone: ZoneInfo, contexts: bool
) -> str:
    rows = [
        {
            "LAST USED": _format_minute(time, zone),
            **({"CONTEXT": key.context} if contexts else {}),
            "DEMO": "yes" if key.demo else None,
            "NAME": key.name,
        }
        for key, time in used.items()
    ]
    return _table(rows, max_width=None)


def conversations_json(used: Mapping[ConversationKey, float], zone: ZoneInfo) -> str:
    listed = [
        key._asdict() | {"context": key.context or None, "used": rfc3339(time, zone)}
        for key, time in used.items()
    ]
    return _json({"schema_version": SCHEMA_VERSION, "conversations": listed})


def _resolution_json(entry: HistoryEntry, zone: ZoneInfo) -> dict[str, str | None] | None:
    if entry.resolved is None:
        return None
    return {"cause": entry.cause, "fix": entry.fix, "time": rfc3339(entry.resolved, zone)}


def _format_minute(instant: float, zone: ZoneInfo) -> str:
    return f"{datetime.fromtimestamp(instant, zone):%Y-%m-%d %H:%M}"


def listing_text(listing: ServiceListing, heading: bool) -> str:
    """Return one line for each service, never wrapped."""
    rows = [
        (
            service.name,
            ",".join(f"{realm}={value}" for realm, value in service.labels.items()) or "-",
            " ".join(service.signals) or "-",
        )
        for service in listing.services
    ]
    if heading and rows:
        rows.insert(0, ("SERVICE", "LABELS", "SIGNALS"))
    padded = (0, 1) if any(service.labels for service in listing.services) else (0,)
    longest = {column: max((cell_len(row[column]) for row in rows), default=0) for column in padded}
    widths = {column: min(_MAX_COLUMN_WIDTH, width) for column, width in longest.items()}
    return "".join(
        "".join(_padded(row[column], width) for column, width in widths.items()) + f"{row[-1]}\n"
        for row in rows
    )


def listing_json(listing: ServiceListing) -> str:
    services = [
        {"name": service.name, "labels": dict(service.labels), "signals": service.signals}
        for service in listing.services
    ]
    gaps = [{"text": f"{check.text} {check.fix}".rstrip()} for check in listing.problems]
    return _scoped_json(listing.scope, degraded=listing.degraded, services=services, gaps=gaps)


def checkup_text(checkup: Checkup, stream: TextIO) -> str:
    """Format the doctor's checks. Wrap them on a screen, but not in a pipe, to suit grep."""
    console = Console(file=stream)
    width = max(_MIN_WIDTH, min(console.width, _MAX_WIDTH)) if stream.isatty() else None
    lines: list[Text] = []
    for subject, checks in groupby(checkup.checks, attrgetter("subject")):
        for index, check in enumerate(checks):
            lines += _check_lines("" if index else subject.capitalize(), check, width)
        lines.append(Text())
    lines.append(_checkup_summary(checkup))
    with console.capture() as captured:
        console.print(*lines, sep="\n", soft_wrap=True)
    return (
        captured.get() if console.encoding.startswith("utf") else captured.get().replace("–", "-")
    )


def checkup_json(checkup: Checkup) -> str:
    checks = [
        {
            "subject": check.subject,
            "status": check.status,
            "text": check.text,
            "details": check.details,
            "fix": check.fix or None,
            "services": check.services,
        }
        for check in checkup.checks
    ]
    ok, unread = not checkup.having(Status.FAULT), checkup.unread_metrics
    return _scoped_json(checkup.scope, ok=ok, checks=checks, unread_metrics=unread)


def _check_lines(title: str, check: Check, width: int | None) -> Iterator[Text]:
    mark, style = _STATUS_LABELS[check.status]
    margin = Text.assemble((title.ljust(_TITLE_WIDTH), "bold"), (mark.ljust(_STATUS_WIDTH), style))
    paragraphs = [(check.text, ""), *((detail, "dim") for detail in check.details)]
    if check.fix:
        paragraphs.append(
            (check.fix, "dim") if check.status is Status.NOTE else (f"Fix: {check.fix}", "cyan")
        )
    for paragraph, style in paragraphs:
        for line in _wrap_check(paragraph, width):
            yield Text.assemble(margin, (line, style))
            margin = Text(" " * (_TITLE_WIDTH + _STATUS_WIDTH))


def _wrap_check(paragraph: str, width: int | None) -> list[str]:
    if width is None:
        return [paragraph]
    # Addresses and names stay whole, so that they can be copied.
    room = width - _TITLE_WIDTH - _STATUS_WIDTH
    return textwrap.wrap(paragraph, room, break_long_words=False, break_on_hyphens=False)


def _checkup_summary(checkup: Checkup) -> Text:
    faults, warnings = (len(checkup.having(status)) for status in (Status.FAULT, Status.WARNING))
    counts = counted(faults, "fault") if faults else "No faults"
    counts += f", {counted(warnings, 'warning')}." if warnings else "."
    window = f" Looked at {checkup.scope.describe()}." if checkup.scope else ""
    return Text.assemble((counts, "bold red" if faults else "bold green"), (window, "dim"))


def _padded(text: str, width: int) -> str:
    return text + " " * (max(0, width - cell_len(text)) + 2)


def _table(
    rows: Sequence[Mapping[str, str | None]], max_width: int | None = _MAX_CELL_WIDTH
) -> str:
    if not rows:
        return ""
    cells = [list(rows[0])]
    cells += [[one_line(text or "-", max_width) for text in row.values()] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = ("".join(map(_padded, row, widths)) for row in cells)
    return "".join(f"{line.rstrip()}\n" for line in lines)


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def _scoped_json(scope: Scope | None, **content: object) -> str:
    window = scope and {
        "start": rfc3339(scope.start, scope.zone),
        "end": rfc3339(scope.end, scope.zone),
        "timezone": scope.timezone,
    }
    document = {"schema_version": _LIST_SCHEMA_VERSION, "scope": window, **content}
    return json.dumps(document, indent=2) + "\n"
