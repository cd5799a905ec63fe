"""Reads alerts from Alertmanager and from webhook bodies."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert, AlertGroup, ListedAlert
from opsagent.domain.signals import Floats
from opsagent.errors import UsageError
from opsagent.http.client import JsonApi
from opsagent.settings.connections import ServerSettings
from opsagent.sources.identity import (
    NAMESPACE_LABELS,
    POD_LABELS,
    SERVICE_LABELS,
    name_in,
    workload_of,
)
from opsagent.sources.masked import masked_alert
from opsagent.sources.matchers import Matcher
from opsagent.util.text import one_line
from opsagent.util.units import Span

# Go writes the year 1 for a time that is not set, and some senders write 1970.
_FIRST_YEAR, _LAST_YEAR = 1971, 8999
_OWN_KEYS = {"startsAt": "started", "endsAt": "ended"}

# A rule keeps the labels of its series. These name what a mesh, proxy or exporter speaks of.
_OBSERVED = (
    *("destination_canonical_service", "destination_workload", "destination_service_name"),
    *("dst_deployment", "dst_statefulset", "dst_service", "envoy_cluster_name", "consumergroup"),
    *("container_label_com_docker_compose_service", "statefulset", "daemonset", "cronjob"),
    *("horizontalpodautoscaler", "exported_pod"),
)
_LAST = ("pod_name", "ingress", "backend", "server")
_MACHINES = ("node", "nodename", "host", "instance")
# They report on others, and their own name is in the job, service, pod and container.
_REPORTER = re.compile(
    r"(?:.*[-/])?(?:kube-state-metrics|kubelet|cadvisor|node[-_]exporter|pushgateway"
    r"|blackbox(?:[-_]exporter)?|(?:otel|opentelemetry)-collector|kube-rbac-proxy)(?:-.*)?"
    r"|nodes?|kubernetes-(?:pods|nodes|service-endpoints)"
)
# Their `instance` is only where they happen to run.
_CENTRAL = re.compile("kube-state-metrics|pushgateway|collector")
_URL = re.compile(r"[a-z]+://(?:[^/@]*@)?([^/?#]+).*")
_GENERATED = re.compile(r"(.+)-[0-9a-z]{5,10}-[0-9a-z]{5}")

_ID_LENGTH = 8

MAX_BYTES = 16 * 2**20
_FIX = (
    "Give the JSON that Alertmanager or Grafana posts to a webhook, "
    "or the output of `amtool alert -o json`."
)

Mask = Callable[[str], str]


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


def subjects_of(labels: Mapping[str, str], own_labels: Sequence[str] = ()) -> list[str]:
    """Best first. `own_labels` are the sources' `service_label`s."""
    named = list(_names(labels, (*own_labels, *_OBSERVED, *SERVICE_LABELS, *_LAST)))
    # The machine that a service runs on is not that service.
    machines = _MACHINES[:-1] if _CENTRAL.search(labels.get("job", "")) else _MACHINES
    return list(dict.fromkeys(named or _names(labels, machines)))


def subject_of(labels: Mapping[str, str], own_labels: Sequence[str] = ()) -> str:
    return next(iter(subjects_of(labels, own_labels)), "")


def _names(labels: Mapping[str, str], candidates: Sequence[str]) -> Iterator[str]:
    for label in candidates:
        if not (value := labels.get(label)) or _REPORTER.fullmatch(value):
            continue
        if label in POD_LABELS:
            yield workload_of(value)
            yield from [found[1]] if (found := _GENERATED.fullmatch(value)) else ()
            yield value
        elif label == "instance":
            address = found[1] if (found := _URL.fullmatch(value)) else value
            yield name_in(label, address)[0] or address
        elif name := name_in(label, value)[0]:
            yield name


class AlertFilter(NamedTuple):
    namespaces: Sequence[str] = ()
    matchers: Sequence[Matcher] = ()

    def admits(self, labels: Mapping[str, str]) -> bool:
        namespace = next((labels[one] for one in NAMESPACE_LABELS if one in labels), "")
        if self.namespaces and namespace not in self.namespaces:
            return False
        return all(_matches(one, labels.get(one.label, "")) for one in self.matchers)


def listed_alert(
    alert: Alert, unmasked: Mapping[str, str], own_labels: Sequence[str], state: str = "firing"
) -> ListedAlert:
    """The id depends on the labels alone, so it stays for as long as the alert does."""
    return ListedAlert(
        digest(unmasked)[:_ID_LENGTH], state, subject_of(alert.labels, own_labels), alert
    )


def _matches(matcher: Matcher, value: str) -> bool:
    same = re.fullmatch(matcher.value, value) if "~" in matcher.operator else value == matcher.value
    return bool(same) != matcher.operator.startswith("!")


class Alertmanager:
    def __init__(self, settings: ServerSettings, mask: Callable[[str], str]) -> None:
        self._mask = lru_cache(None)(mask)
        self._by_tenant = {
            tenant: JsonApi("Alertmanager", settings.model_copy(update={"tenant": tenant}), mask)
            for tenant in settings.tenants or ("",)
        }
        self.name = mask(next(iter(self._by_tenant.values())).name)

    def alerts(
        self, now: float, context: Context, narrowing: AlertFilter, own_labels: Sequence[str] = ()
    ) -> list[ListedAlert]:
        """Silenced and inhibited ones too. Raises `SourceError`."""
        found = []
        for tenant, api in self._by_tenant.items():
            entries = api.get("/api/v2/alerts", {}, context)
            whose = {"tenant": tenant} if len(self._by_tenant) > 1 else {}
            with api.reading():
                if not isinstance(entries, list):
                    raise TypeError
                for entry in entries:
                    if narrowing.admits(labels := texts_in(entry, "labels") | whose):
                        alert = read_entry(entry | {"labels": labels}, self._mask, now)
                        found.append(listed_alert(alert, labels, own_labels, state_of(entry)))
        return found


def unbroken(times: Floats, step: float) -> list[slice]:
    """The runs of times that miss no step."""
    breaks = [0, *(np.flatnonzero(np.diff(times) > 1.5 * step) + 1).tolist(), len(times)]
    return [slice(*ends) for ends in pairwise(breaks) if len(times)]


def fired_in(alert: Alert, window: Span) -> bool:
    return window.overlaps(Span(alert.started, alert.ended or window.end))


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
