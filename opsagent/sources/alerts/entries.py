"""Reads one alert, as Alertmanager, Grafana or opsagent itself writes it."""

import hashlib
import json
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from opsagent.domain.evidence import Alert
from opsagent.sources.masked_labels import masked_alert
from opsagent.util.text import one_line

Mask = Callable[[str], str]

# Go writes the year 1 for a time that is not set, and some senders write 1970.
_FIRST_YEAR, _LAST_YEAR = 1971, 8999
_OWN_KEYS = {"startsAt": "started", "endsAt": "ended"}


class MalformedAlertError(ValueError):
    """Says what is wrong, as the end of a sentence about the alert."""


def read_entry(entry: object, mask: Mask, now: float) -> Alert:
    if not isinstance(entry, dict):
        raise MalformedAlertError("is not a JSON object")
    if not (labels := texts_in(entry, "labels")):
        raise MalformedAlertError('has no "labels"')
    notes = texts_in(entry, "annotations")
    summary = notes.get("summary") or notes.get("description") or notes.get("message", "")
    ends = _time_in(entry, "endsAt", mask)
    resolved = _is_resolved(entry.get("status"), ends, now)
    started = _time_in(entry, "startsAt", mask) or (resolved and ends) or now
    ended = max(started, ends or now) if resolved else None
    name = labels.get("alertname", "")
    alert = Alert(name=name, labels=labels, summary=summary, started=started, ended=ended)
    return masked_alert(alert, mask)


def is_dated(entry: Mapping[str, Any], mask: Mask, now: float) -> bool:
    """Of one that `read_entry` has taken: whether its start is the sender's, and not `now`."""
    ends = _time_in(entry, "endsAt", mask)
    is_over = _is_resolved(entry.get("status"), ends, now)
    return bool(_time_in(entry, "startsAt", mask) or (is_over and ends))


def in_webhook_form(entry: object) -> object:
    """For an alert from `opsagent alerts` or from a report. Any other stays as it is."""
    if not (isinstance(entry, dict) and _is_own(entry)):
        return entry
    muted = entry.get("state") in ("silenced", "inhibited")
    return {
        "labels": entry.get("labels"),
        "annotations": {"summary": entry.get("summary")},
        # The times keep their keys, so that an error names what the file has.
        **{key: entry.get(key) for key in _OWN_KEYS.values()},
        "status": {"state": "suppressed"} if muted else None,
    }


def state_of(entry: Mapping[str, Any]) -> str:
    """Of an alert in the API's list. One that a time interval mutes counts as silenced."""
    status = entry.get("status")
    if not isinstance(status, dict) or status.get("state") != "suppressed":
        return "firing"
    return "inhibited" if status.get("inhibitedBy") and not status.get("silencedBy") else "silenced"


def texts_in(holder: Mapping[str, Any], key: str) -> dict[str, str]:
    given = holder.get(key) or {}
    if not isinstance(given, dict) or any(isinstance(v, dict | list) for v in given.values()):
        raise MalformedAlertError(f'has "{key}" that are not names with a text each')
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in given.items()
        if value not in (None, "")  # to Prometheus, an empty label is no label
    }


def digest(parts: object) -> str:
    """Of text that is not masked yet, as masking could make two groups one."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _is_own(entry: Mapping[str, Any]) -> bool:
    return "started" in entry and "startsAt" not in entry


def _is_resolved(status: object, ends: float | None, now: float) -> bool:
    if isinstance(status, dict):  # the API lists only what fires, and its endsAt is a time limit
        return False
    if isinstance(status, str) and status.lower() in ("firing", "resolved"):
        return status.lower() == "resolved"
    return ends is not None and ends <= now


def _time_in(entry: Mapping[str, Any], key: str, mask: Mask) -> float | None:
    key = _OWN_KEYS[key] if _is_own(entry) else key
    if (text := entry.get(key)) in (None, ""):
        return None
    try:
        moment = datetime.fromisoformat(text.strip().upper() if isinstance(text, str) else "")
    except ValueError:
        moment = None
    if moment and moment.year < _FIRST_YEAR:
        return None
    if not (moment and moment.tzinfo and moment.year <= _LAST_YEAR):
        raise MalformedAlertError(
            f'has "{key}": {one_line(mask(str(text)), 40)!r}, which is no time with a zone, '
            "such as 2024-12-24T22:05:00Z"
        )
    return moment.astimezone(UTC).timestamp()
