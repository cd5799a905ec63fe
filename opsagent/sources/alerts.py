"""Reads alerts from Alertmanager and from webhook bodies."""

import hashlib
import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

import numpy as np

from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert, AlertGroup, ListedAlert
from opsagent.domain.signals import Floats
from opsagent.errors import UsageError
from opsagent.settings.connections import ServerSettings
from opsagent.sources.identity import (
    NAMESPACE_LABELS,
    POD_LABELS,
    SERVICE_LABELS,
    name_in,
    workload_of,
)
from opsagent.sources.masked import Mask, mask_alert
from opsagent.sources.matchers import Matcher
from opsagent.util.text import one_line
from opsagent.util.units import Span

# Go writes the year 1 for a time that is not set, and some senders write 1970.
_FIRST_YEAR, _LAST_YEAR = 1971, 8999
_OPSAGENT_TIME_KEYS = {"startsAt": "started", "endsAt": "ended"}

# An alert has the labels of its series. These name what a mesh, proxy or exporter observes.
_OBSERVED_LABELS = (
    *("destination_canonical_service", "destination_workload", "destination_service_name"),
    *("dst_deployment", "dst_statefulset", "dst_service", "envoy_cluster_name", "consumergroup"),
    *("container_label_com_docker_compose_service", "statefulset", "daemonset", "cronjob"),
    *("horizontalpodautoscaler", "exported_pod"),
)
_FALLBACK_LABELS = ("pod_name", "ingress", "backend", "server")
_MACHINE_LABELS = ("node", "nodename", "host", "instance")
# These report on other services, but put their own name in job, service, pod and container.
_REPORTER = re.compile(
    r"(?:.*[-/])?(?:kube-state-metrics|kubelet|cadvisor|node[-_]exporter|pushgateway"
    r"|blackbox(?:[-_]exporter)?|(?:otel|opentelemetry)-collector|kube-rbac-proxy)(?:-.*)?"
    r"|nodes?|kubernetes-(?:pods|nodes|service-endpoints)"
)
# For these, `instance` is only where the exporter runs.
_CENTRAL_EXPORTER = re.compile("kube-state-metrics|pushgateway|collector")
_URL = re.compile(r"[a-z]+://(?:[^/@]*@)?([^/?#]+).*")
_GENERATED_POD = re.compile(r"(.+)-[0-9a-z]{5,10}-[0-9a-z]{5}")

_GENERATOR_QUERY = re.compile(r"[?&]g0\.expr=([^&#]+)")

_ID_LENGTH = 8

MAX_WEBHOOK_BYTES = 16 * 2**20
_WEBHOOK_FIX = (
    "Give the JSON that Alertmanager or Grafana posts to a webhook, "
    "or the output of `amtool alert -o json`."
)


class MalformedAlertError(ValueError):
    """An alert cannot be read. The message completes a sentence that begins "The alert"."""


def read_webhook(body: bytes, origin: str, mask: Mask, now: float | None = None) -> AlertGroup:
    """Read and mask a webhook body from Alertmanager or Grafana, or a list of alerts.

    No URL in the body is followed. An alert without a time is taken to start `now`, by
    default the current time. A bad body raises `UsageError`, which refers to it as `origin`.
    """
    now = time.time() if now is None else now
    payload = _parse_body(body, origin)
    entries, alerts, mask = _alert_entries(payload, origin), [], lru_cache(None)(mask)
    for number, entry in enumerate(entries, 1):
        try:
            alerts.append(_read_alert(entry, mask, now))
        except MalformedAlertError as error:
            raise UsageError(f"Alert {number} in {origin} {error}.", _WEBHOOK_FIX) from None
    firing = [
        alert for alert, raw in zip(alerts, entries, strict=True) if _state_of(raw) == "firing"
    ]
    dated = all(_is_dated(entry, mask, now) for entry in entries)
    return AlertGroup(key=_group_key(payload, entries), alerts=tuple(firing or alerts), dated=dated)


class AlertFilter(NamedTuple):
    namespaces: Sequence[str] = ()
    matchers: Sequence[Matcher] = ()

    def admits(self, labels: Mapping[str, str]) -> bool:
        namespace = next((labels[label] for label in NAMESPACE_LABELS if label in labels), "")
        if self.namespaces and namespace not in self.namespaces:
            return False
        return all(_matches(matcher, labels.get(matcher.label, "")) for matcher in self.matchers)


class Alertmanager:
    def __init__(self, settings: ServerSettings, mask: Mask) -> None:
        from opsagent.http.client import JsonApi  # loads requests

        self._mask = lru_cache(None)(mask)
        self._by_tenant = {
            tenant: JsonApi("Alertmanager", settings.model_copy(update={"tenant": tenant}), mask)
            for tenant in settings.tenants or ("",)
        }
        self.name = mask(next(iter(self._by_tenant.values())).name)

    def alerts(
        self, now: float, context: Context, wanted: AlertFilter, service_labels: Sequence[str] = ()
    ) -> list[ListedAlert]:
        """Return the current alerts, including silenced and inhibited ones."""
        alerts = []
        for tenant, api in self._by_tenant.items():
            entries = api.get("/api/v2/alerts", {}, context)
            tenant_label = {"tenant": tenant} if len(self._by_tenant) > 1 else {}
            with api.reading():
                if not isinstance(entries, list):
                    raise TypeError
                for entry in entries:
                    if wanted.admits(labels := _strings_in(entry, "labels") | tenant_label):
                        alert = _read_alert(entry | {"labels": labels}, self._mask, now)
                        alerts.append(listed_alert(alert, labels, service_labels, _state_of(entry)))
        return alerts


def listed_alert(
    alert: Alert, unmasked: Mapping[str, str], service_labels: Sequence[str], state: str = "firing"
) -> ListedAlert:
    """Prepare an alert for listing. Its id depends only on its labels, so it is stable."""
    return ListedAlert(
        _digest(unmasked)[:_ID_LENGTH], state, subject_of(alert.labels, service_labels), alert
    )


def subjects_of(labels: Mapping[str, str], service_labels: Sequence[str] = ()) -> list[str]:
    """Return the names of what an alert may be about, best first.

    `service_labels` are the `service_label` settings of the sources.
    """
    candidates = (*service_labels, *_OBSERVED_LABELS, *SERVICE_LABELS, *_FALLBACK_LABELS)
    named = list(_subject_names(labels, candidates))
    # The machine that a service runs on is not that service.
    is_central = _CENTRAL_EXPORTER.search(labels.get("job", ""))
    machines = _MACHINE_LABELS[:-1] if is_central else _MACHINE_LABELS
    return list(dict.fromkeys(named or _subject_names(labels, machines)))


def subject_of(labels: Mapping[str, str], service_labels: Sequence[str] = ()) -> str:
    return next(iter(subjects_of(labels, service_labels)), "")


def runbook_url_in(annotations: Mapping[str, str]) -> str | None:
    """Return an alert's runbook. `runbook` may hold whole instructions, which are no address."""
    other = annotations.get("runbook", "").strip()
    return annotations.get("runbook_url") or (other if _URL.fullmatch(other) else None)


def contiguous_runs(times: Floats, step: float) -> list[slice]:
    """Split the times into runs in which no step is missing."""
    breaks = [0, *(np.flatnonzero(np.diff(times) > 1.5 * step) + 1).tolist(), len(times)]
    return [slice(*ends) for ends in pairwise(breaks) if len(times)]


def fired_in(alert: Alert, window: Span) -> bool:
    return window.overlaps(Span(alert.started, alert.ended or window.end))


def _read_alert(entry: object, mask: Mask, now: float) -> Alert:
    """Read and mask one alert in the format of Alertmanager or Grafana."""
    if not isinstance(entry, dict):
        raise MalformedAlertError("is not a JSON object")
    if not (labels := _strings_in(entry, "labels")):
        raise MalformedAlertError('has no "labels"')
    texts = _strings_in(entry, "annotations")
    summary = texts.get("summary") or texts.get("description") or texts.get("message", "")
    ends = _time_in(entry, "endsAt", mask)
    resolved = _is_resolved(entry.get("status"), ends, now)
    started = _time_in(entry, "startsAt", mask) or (resolved and ends) or now
    ended = max(started, ends or now) if resolved else None
    name = labels.get("alertname", "")
    alert = Alert(
        name=name,
        labels=labels,
        summary=summary,
        started=started,
        ended=ended,
        expression=_expression_in(entry),
        runbook_url=runbook_url_in(texts),
    )
    return mask_alert(alert, mask)


def _expression_in(entry: Mapping[str, Any]) -> str | None:
    """Return the PromQL in an alert's `generatorURL`. The rest of that address is dropped."""
    if isinstance(expression := entry.get("expression"), str):
        return expression
    url = entry.get("generatorURL")
    match = _GENERATOR_QUERY.search(url) if isinstance(url, str) else None
    return unquote_plus(match[1]) if match else None


def _is_dated(entry: Mapping[str, Any], mask: Mask, now: float) -> bool:
    """Return whether a valid alert gives its own time, rather than being taken to start `now`."""
    ends = _time_in(entry, "endsAt", mask)
    is_over = _is_resolved(entry.get("status"), ends, now)
    return bool(_time_in(entry, "startsAt", mask) or (is_over and ends))


def _to_webhook_form(entry: object) -> object:
    """Convert an alert from opsagent's own output to webhook form. Return others unchanged."""
    if not (isinstance(entry, dict) and _is_opsagent_format(entry)):
        return entry
    muted = entry.get("state") in ("silenced", "inhibited")
    return {
        "labels": entry.get("labels"),
        "annotations": {key: entry.get(key) for key in ("summary", "runbook_url")},
        "expression": entry.get("expression"),
        # The times keep their keys, so that an error names what the file has.
        **{key: entry.get(key) for key in _OPSAGENT_TIME_KEYS.values()},
        "status": {"state": "suppressed"} if muted else None,
    }


def _state_of(entry: Mapping[str, Any]) -> str:
    """Return firing, silenced or inhibited. Muting by a time interval counts as silenced."""
    status = entry.get("status")
    if not isinstance(status, dict) or status.get("state") != "suppressed":
        return "firing"
    return "inhibited" if status.get("inhibitedBy") and not status.get("silencedBy") else "silenced"


def _strings_in(holder: Mapping[str, Any], key: str) -> dict[str, str]:
    """Return the labels or annotations under `key` as strings."""
    mapping = holder.get(key) or {}
    if not isinstance(mapping, dict) or any(isinstance(v, dict | list) for v in mapping.values()):
        raise MalformedAlertError(f'has "{key}" that are not pairs of a name and a string')
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in mapping.items()
        if value not in (None, "")  # to Prometheus, an empty label is no label
    }


def _digest(parts: object) -> str:
    """Hash text before it is masked, because masking could make two groups look the same."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _is_opsagent_format(entry: Mapping[str, Any]) -> bool:
    return "started" in entry and "startsAt" not in entry


def _is_resolved(status: object, ends: float | None, now: float) -> bool:
    if isinstance(status, dict):  # the API lists only active alerts; endsAt is an expiry
        return False
    if isinstance(status, str) and status.lower() in ("firing", "resolved"):
        return status.lower() == "resolved"
    return ends is not None and ends <= now


def _time_in(entry: Mapping[str, Any], key: str, mask: Mask) -> float | None:
    key = _OPSAGENT_TIME_KEYS[key] if _is_opsagent_format(entry) else key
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
            f'has "{key}": {one_line(mask(str(text)), 40)!r}, which is not a time with a zone, '
            "such as 2024-12-24T22:05:00Z"
        )
    return moment.astimezone(UTC).timestamp()


def _subject_names(labels: Mapping[str, str], candidates: Sequence[str]) -> Iterator[str]:
    for label in candidates:
        if not (value := labels.get(label)) or _REPORTER.fullmatch(value):
            continue
        if label in POD_LABELS:
            yield workload_of(value)
            yield from [match[1]] if (match := _GENERATED_POD.fullmatch(value)) else ()
            yield value
        elif label == "instance":
            address = match[1] if (match := _URL.fullmatch(value)) else value
            yield name_in(label, address)[0] or address
        elif name := name_in(label, value)[0]:
            yield name


def _matches(matcher: Matcher, value: str) -> bool:
    same = re.fullmatch(matcher.value, value) if "~" in matcher.operator else value == matcher.value
    return bool(same) != matcher.operator.startswith("!")


def _parse_body(body: bytes, origin: str) -> Any:
    if len(body) > MAX_WEBHOOK_BYTES:
        raise UsageError(
            f"There is over {MAX_WEBHOOK_BYTES >> 20} MiB in {origin}.", "Give fewer alerts."
        )
    if not body.strip():
        raise UsageError(f"There is nothing in {origin}.", _WEBHOOK_FIX)
    try:
        return json.loads(body)
    except json.JSONDecodeError as error:
        why = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    except UnicodeDecodeError:
        why = "it is not UTF-8"
    except (ValueError, RecursionError):
        why = "a number is too long, or it is nested too deeply"
    raise UsageError(f"Cannot read {origin} as JSON: {why}.", _WEBHOOK_FIX)


def _alert_entries(payload: Any, origin: str) -> list[Any]:
    entries = payload
    if isinstance(payload, dict):
        if "alerts" in payload:
            entries = payload["alerts"]
        elif "ruleName" in payload:
            entries = _legacy_grafana_entries(payload, origin)
        elif "labels" in payload:  # one alert, as jq picks it from a list
            entries = [payload]
    if not isinstance(entries, list):
        raise UsageError(f'There is no list of "alerts" in {origin}.', _WEBHOOK_FIX)
    if not entries:
        raise UsageError(
            f"The list of alerts in {origin} is empty.",
            "Give one with an alert, or ask a question.",
        )
    return list(map(_to_webhook_form, entries))


def _legacy_grafana_entries(payload: dict[str, Any], origin: str) -> list[Any]:
    """Return one alert for each series that matched. Such a body has no times."""
    matches = payload.get("evalMatches") or [{}]
    if not (isinstance(matches, list) and all(isinstance(match, dict) for match in matches)):
        raise UsageError(f'The "evalMatches" in {origin} are not a list of objects.', _WEBHOOK_FIX)
    try:
        shared = _strings_in(payload, "tags") | {"alertname": payload["ruleName"]}
        labels = [_strings_in(match, "tags") | shared for match in matches]
    except MalformedAlertError as error:
        raise UsageError(f"The alert in {origin} {error}.", _WEBHOOK_FIX) from None
    status = "resolved" if payload.get("state") in ("ok", "paused") else "firing"
    texts = {"summary": payload.get("message")}
    return [{"labels": tags, "annotations": texts, "status": status} for tags in labels]


def _group_key(payload: Any, entries: list[Any]) -> str:
    """Return the group's key. It omits the sender's address, which differs between replicas."""
    body = payload if isinstance(payload, dict) else {}
    sender = body.get("orgId")
    if body.get("groupKey"):
        return _digest([sender, body["groupKey"]])
    if "ruleName" in body:
        return _digest([sender, body.get("ruleId"), body["ruleName"]])
    if body.get("groupLabels"):
        return _digest([sender, body.get("receiver"), body["groupLabels"]])
    labels = (_strings_in(entry, "labels") for entry in entries)
    subjects = {
        (alert.get("alertname", ""), alert.get("namespace", ""), subject_of(alert))
        for alert in labels
    }
    return _digest([sender, body.get("receiver"), sorted(subjects)])
