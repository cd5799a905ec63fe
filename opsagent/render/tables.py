"""The lists of agents, alerts, services, checks and history, as text and as JSON."""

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

from opsagent.domain.checks import AgentState, Check, Checkup, ListedAgent, Listing, Status
from opsagent.domain.evidence import ListedAlert
from opsagent.domain.scope import Scope
from opsagent.render.layout import cut_to
from opsagent.store.conversations import ConversationKey
from opsagent.store.incidents import HistoryEntry
from opsagent.util.text import one_line
from opsagent.util.units import DAY, HOUR, MINUTE, counted, rfc3339

_STYLES = {AgentState.ON: "green", AgentState.OFF: "yellow", AgentState.BROKEN: "bold red"}

_SCHEMA_VERSION = 1
_HEADINGS = ("ID", "ALERT", "SERVICE", "SEVERITY", "STATE", "AGE", "SUMMARY")
# One very long name should not push every other line off the screen.
_MAX_ALERT_COLUMN_WIDTH, _MIN_SUMMARY = 40, 10

SCHEMA_VERSION = 1
_MAX_CELL_WIDTH = 50

# One very long name should not push every other line off the screen.
_MAX_SERVICE_COLUMN_WIDTH = 40

_MARKS = {
    Status.OK: ("ok", "green"),
    Status.NOTE: ("note", "dim"),
    Status.WARNING: ("warn", "yellow"),
    Status.FAULT: ("FAULT", "bold red"),
}
_TITLE, _MARK = 10, 7
_NARROWEST, _MAX_WIDTH = 50, 120


def agents_text(agents: Iterable[ListedAgent], stream: TextIO) -> str:
    paragraphs = []
    for agent in agents:
        state, style = agent.state.value, _STYLES[agent.state]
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


def entries_text(
    entries: Sequence[HistoryEntry], zone: ZoneInfo, contexts: bool, screen_width: int | None
) -> str:
    """On a screen, each line is cut to fit."""
    rows = [
        {
            "ID": one.id,
            **({"CONTEXT": one.context} if contexts else {}),
            "BEGAN": _minute(one.began, zone),
            "VERDICT": one.verdict,
            "SERVICE": one.service,
            "KIND": one.kind,
            "RESOLVED": "yes" if one.resolved is not None else None,
            "QUESTION": one.question,
        }
        for one in entries
    ]
    lines = _table(rows).splitlines()
    return "".join(f"{cut_to(line, screen_width) if screen_width else line}\n" for line in lines)


def entries_json(entries: Sequence[HistoryEntry], total: int, zone: ZoneInfo) -> str:
    reports = [listed_entry(one, zone) for one in entries]
    return _json({"schema_version": SCHEMA_VERSION, "reports": reports, "total": total})


def listed_entry(entry: HistoryEntry, zone: ZoneInfo) -> dict[str, Any]:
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
        "resolution": _resolution(entry, zone),
    }


def shown_json(entry: HistoryEntry, written: str, zone: ZoneInfo) -> str:
    return _json(json.loads(written) | {"resolution": _resolution(entry, zone)})


def archive_json(opened: Sequence[tuple[HistoryEntry, str]], zone: ZoneInfo) -> str:
    """Each report goes in as the text that was stored."""
    items = (
        f'{{"id": {json.dumps(one.id)}, "context": {json.dumps(one.context or None)}, '
        f'"resolution": {json.dumps(_resolution(one, zone), ensure_ascii=False)}, '
        f'"report": {written}}}'
        for one, written in opened
    )
    return f'{{"schema_version": {SCHEMA_VERSION}, "reports": [' + ",\n".join(items) + "]}\n"


def conversations_text(
    used: Mapping[ConversationKey, float], zone: ZoneInfo, contexts: bool
) -> str:
    rows = [
        {
            "LAST USED": _minute(time, zone),
            **({"CONTEXT": key.context} if contexts else {}),
            "DEMO": "yes" if key.demo else None,
            "NAME": key.name,
        }
        for key, time in used.items()
    ]
    return _table(rows, widest=None)


def conversations_json(used: Mapping[ConversationKey, float], zone: ZoneInfo) -> str:
    listed = [
        key._asdict() | {"context": key.context or None, "used": rfc3339(time, zone)}
        for key, time in used.items()
    ]
    return _json({"schema_version": SCHEMA_VERSION, "conversations": listed})


def _resolution(entry: HistoryEntry, zone: ZoneInfo) -> dict[str, str | None] | None:
    if entry.resolved is None:
        return None
    return {"cause": entry.cause, "fix": entry.fix, "time": rfc3339(entry.resolved, zone)}


def _minute(instant: float, zone: ZoneInfo) -> str:
    return f"{datetime.fromtimestamp(instant, zone):%Y-%m-%d %H:%M}"


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def _table(rows: Sequence[Mapping[str, str | None]], widest: int | None = _MAX_CELL_WIDTH) -> str:
    if not rows:
        return ""
    cells = [list(rows[0]), *([one_line(text or "-", widest) for text in r.values()] for r in rows)]
    widths = [max(map(cell_len, column)) + 2 for column in zip(*cells, strict=True)]
    lines = (
        "".join(
            text + " " * (width - cell_len(text)) for text, width in zip(r, widths, strict=True)
        )
        for r in cells
    )
    return "".join(f"{line.rstrip()}\n" for line in lines)


def listing_text(listing: Listing, heading: bool) -> str:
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
    widths = {
        column: min(
            _MAX_SERVICE_COLUMN_WIDTH, max((cell_len(row[column]) for row in rows), default=0)
        )
        for column in padded
    }
    return "".join(
        "".join(_cell(row[column], width) for column, width in widths.items()) + f"{row[-1]}\n"
        for row in rows
    )


def checkup_text(checkup: Checkup, stream: TextIO) -> str:
    """Folded to the screen. In a pipe nothing is folded, so that grep finds whole sentences."""
    console = Console(file=stream)
    width = max(_NARROWEST, min(console.width, _MAX_WIDTH)) if stream.isatty() else None
    lines: list[Text] = []
    for subject, checks in groupby(checkup.checks, attrgetter("subject")):
        for index, check in enumerate(checks):
            lines += _check_lines("" if index else subject.capitalize(), check, width)
        lines.append(Text())
    lines.append(_outcome(checkup))
    with console.capture() as captured:
        console.print(*lines, sep="\n", soft_wrap=True)
    return (
        captured.get() if console.encoding.startswith("utf") else captured.get().replace("–", "-")
    )


def _check_lines(title: str, check: Check, width: int | None) -> Iterator[Text]:
    mark, style = _MARKS[check.status]
    margin = Text.assemble((title.ljust(_TITLE), "bold"), (mark.ljust(_MARK), style))
    paragraphs = [(check.text, ""), *((detail, "dim") for detail in check.details)]
    if check.fix:
        paragraphs.append(
            (check.fix, "dim") if check.status is Status.NOTE else (f"Fix: {check.fix}", "cyan")
        )
    for paragraph, style in paragraphs:
        for line in _folded(paragraph, width):
            yield Text.assemble(margin, (line, style))
            margin = Text(" " * (_TITLE + _MARK))


def _folded(paragraph: str, width: int | None) -> list[str]:
    if width is None:
        return [paragraph]
    # Addresses and names stay whole, so that they can be copied.
    room = width - _TITLE - _MARK
    return textwrap.wrap(paragraph, room, break_long_words=False, break_on_hyphens=False)


def _outcome(checkup: Checkup) -> Text:
    faults, warnings = (len(checkup.having(one)) for one in (Status.FAULT, Status.WARNING))
    counts = counted(faults, "fault") if faults else "No faults"
    counts += f", {counted(warnings, 'warning')}." if warnings else "."
    window = f" Looked at {checkup.scope.describe()}." if checkup.scope else ""
    return Text.assemble((counts, "bold red" if faults else "bold green"), (window, "dim"))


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
    return _document(checkup.scope, ok=not checkup.having(Status.FAULT), checks=checks)


def listing_json(listing: Listing) -> str:
    services = [
        {"name": service.name, "labels": dict(service.labels), "signals": service.signals}
        for service in listing.services
    ]
    gaps = [{"text": f"{check.text} {check.fix}".rstrip()} for check in listing.problems]
    return _document(listing.scope, degraded=listing.degraded, services=services, gaps=gaps)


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
    return json.dumps({"schema_version": _SCHEMA_VERSION, "agents": listed}, indent=2) + "\n"


def _document(scope: Scope | None, **content: object) -> str:
    window = scope and {
        "start": rfc3339(scope.start, scope.zone),
        "end": rfc3339(scope.end, scope.zone),
        "timezone": scope.timezone,
    }
    document = {"schema_version": _SCHEMA_VERSION, "scope": window, **content}
    return json.dumps(document, indent=2) + "\n"
