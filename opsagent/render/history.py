"""Stored investigations and conversations, as lists and as JSON."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from rich.cells import cell_len

from opsagent.render.cells import cut_to
from opsagent.store.conversations import ConversationKey
from opsagent.store.incidents import HistoryEntry
from opsagent.util.text import one_line
from opsagent.util.units import rfc3339

SCHEMA_VERSION = 1
_MAX_CELL_WIDTH = 50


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
