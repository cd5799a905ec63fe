"""Reads the webhook body of Alertmanager or Grafana, or Alertmanager's list of alerts.

Only labels, annotations, times and states are read: no URL in a body is ever followed or shown.
"""

import json
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from opsagent.domain.evidence import AlertGroup
from opsagent.errors import UsageError
from opsagent.sources.alerts.entries import (
    MalformedAlertError,
    digest,
    in_webhook_form,
    is_dated,
    read_entry,
    state_of,
    texts_in,
)
from opsagent.sources.alerts.subjects import subject_of

MAX_BYTES = 16 * 2**20
_FIX = (
    "Give the JSON that Alertmanager or Grafana posts to a webhook, "
    "or the output of `amtool alert -o json`."
)


def read_webhook(
    body: bytes, origin: str, mask: Callable[[str], str], now: float | None = None
) -> AlertGroup:
    """All text is masked. Raises `UsageError`, whose message calls the body `origin`.

    An alert that gives no time began `now`, which is the clock's by default.
    """
    now = time.time() if now is None else now
    given = _parsed(body, origin)
    entries, alerts, mask = _entries(given, origin), [], lru_cache(None)(mask)
    for number, entry in enumerate(entries, 1):
        try:
            alerts.append(read_entry(entry, mask, now))
        except MalformedAlertError as error:
            raise UsageError(f"Alert {number} in {origin} {error}.", _FIX) from None
    heard = [one for one, raw in zip(alerts, entries, strict=True) if state_of(raw) == "firing"]
    dated = all(is_dated(entry, mask, now) for entry in entries)
    return AlertGroup(key=_key(given, entries), alerts=tuple(heard or alerts), dated=dated)


def _parsed(body: bytes, origin: str) -> Any:
    if len(body) > MAX_BYTES:
        raise UsageError(f"There is over {MAX_BYTES >> 20} MiB in {origin}.", "Give fewer alerts.")
    if not body.strip():
        raise UsageError(f"There is nothing in {origin}.", _FIX)
    try:
        return json.loads(body)
    except json.JSONDecodeError as error:
        why = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    except UnicodeDecodeError:
        why = "it is not UTF-8"
    except (ValueError, RecursionError):
        why = "a number is too long, or it is nested too deeply"
    raise UsageError(f"Cannot read {origin} as JSON: {why}.", _FIX)


def _entries(given: Any, origin: str) -> list[Any]:
    entries = given
    if isinstance(given, dict):
        if "alerts" in given:
            entries = given["alerts"]
        elif "ruleName" in given:
            entries = _of_legacy_grafana(given, origin)
        elif "labels" in given:  # one alert, as jq picks it from a list
            entries = [given]
    if not isinstance(entries, list):
        raise UsageError(f'There is no list of "alerts" in {origin}.', _FIX)
    if not entries:
        raise UsageError(
            f"The list of alerts in {origin} is empty.",
            "Give one with an alert, or ask a question.",
        )
    return list(map(in_webhook_form, entries))


def _of_legacy_grafana(given: dict[str, Any], origin: str) -> list[Any]:
    """One alert for each series that matched. Such a body gives no time."""
    matches = given.get("evalMatches") or [{}]
    if not (isinstance(matches, list) and all(isinstance(one, dict) for one in matches)):
        raise UsageError(f'The "evalMatches" in {origin} are not a list of objects.', _FIX)
    try:
        shared = texts_in(given, "tags") | {"alertname": given["ruleName"]}
        labels = [texts_in(match, "tags") | shared for match in matches]
    except MalformedAlertError as error:
        raise UsageError(f"The alert in {origin} {error}.", _FIX) from None
    status = "resolved" if given.get("state") in ("ok", "paused") else "firing"
    notes = {"summary": given.get("message")}
    return [{"labels": one, "annotations": notes, "status": status} for one in labels]


def _key(given: Any, entries: list[Any]) -> str:
    """Without the sender's address, in which the replicas of one Alertmanager differ."""
    body = given if isinstance(given, dict) else {}
    sender = body.get("orgId")
    if body.get("groupKey"):
        return digest([sender, body["groupKey"]])
    if "ruleName" in body:
        return digest([sender, body.get("ruleId"), body["ruleName"]])
    if body.get("groupLabels"):
        return digest([sender, body.get("receiver"), body["groupLabels"]])
    labels = (texts_in(entry, "labels") for entry in entries)
    about = {
        (one.get("alertname", ""), one.get("namespace", ""), subject_of(one)) for one in labels
    }
    return digest([sender, body.get("receiver"), sorted(about)])
