"""Finds the scope of a run from its alerts, and matches alerts to the run's services."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert, Gap, PlacedAlert
from opsagent.domain.scope import Place, Scope
from opsagent.sources.alerts import subject_of, subjects_of
from opsagent.sources.identity import CLUSTER_AND_ENV_LABELS, NAMESPACE_LABELS
from opsagent.sources.protocols import Sources
from opsagent.supervisor.scope import Request, Scoped, scope_of_question
from opsagent.timeparse.grammar import AskedTime
from opsagent.timeparse.parse import asked_time
from opsagent.util.units import DAY, HOUR, MINUTE, Span, duration, listed

_PLACE_LABELS = {
    "tenant": ("tenant",),
    **CLUSTER_AND_ENV_LABELS,
    "namespace": (
        *("destination_workload_namespace", "destination_service_namespace", "dst_namespace"),
        *NAMESPACE_LABELS,
    ),
}

# Trouble comes before its alert by the rule's `for` and its rate window, often 15 and 5 minutes.
_BEFORE, _AFTER = 30 * MINUTE, 30 * MINUTE
# A window grows to show the end of an alert, or the present, only while its steps stay fine.
_MAX_FOLLOWED_SECONDS, _SETTLING = 2 * HOUR, 5 * MINUTE
_MAX_SPREAD_SECONDS = HOUR  # alerts that began further apart belong to different incidents
_USUAL_DELAY = 2 * MINUTE  # from the onset to the alert
_CLOCK_SLACK = MINUTE

# A query's steps date an alert only roughly.
_SLACK, _SLACK_SHARE = MINUTE, 1 / 200


def scope_of_alerts(
    request: Request, question: str, sources: Sources, aliases: Mapping[str, str], context: Context
) -> Scoped:
    """Find the services and the window. Flags come first, then the question, then the alerts."""
    leads, replayed = leading_alerts(request.alerts), request.replayed
    as_recorded = bool(
        replayed and replayed.asks_the_same(question) and request.alerts == replayed.alerts
    )
    # A generated question is only for people to read, so no time or service is taken from it.
    is_read = as_recorded or not request.question_is_generated
    asked, words = (request, question) if is_read else (replace(request, question=""), "")
    alert_time = _window_of(leads, request.now)
    time_given = (
        as_recorded or asked.when or asked_time(asked.question, asked.time, asked.now, asked.zone)
    )
    with context.sooner(1) as first_try:
        timed = asked if time_given else replace(asked, when=alert_time)
        scoped = scope_of_question(timed, words, sources, aliases, first_try, as_recorded)
    gaps = []
    if not (time_given or replayed) and _began_before_the_data(leads, scoped, sources, request.now):
        scoped = scope_of_question(asked, words, sources, aliases, context)
        ago = _long_duration(request.now - leads[0].started)
        gaps.append(Gap(text=f"There is no data from when {leads[0].name} began, {ago} ago."))
    elif scoped.scope.focus == alert_time.focus:
        gaps += _window_notes(request.alerts, leads, scoped.scope, request.now)
    scope = scoped.scope
    matcher = AlertMatcher(scoped.names, sources.places(), request.service_labels)
    services = tuple(dict.fromkeys(name for alert in leads for name in matcher.services(alert)))
    if not (as_recorded or request.services) and services and {*scope.services} <= {*services}:
        # Trouble that did not reach these services did not cause the alerts. It goes `elsewhere`.
        scope = scope.model_copy(update={"services": scope.services or services, "confined": True})
    if scoped.names.known:
        unmatched = [alert for alert in leads if not matcher.services(alert)]
        # That all other services are well says nothing about one that cannot be seen.
        gaps += _unknown_services(unmatched, request, blind=not (services or scope.services))
    all_gaps = (*gaps, *scoped.gaps)
    return replace(
        scoped, request=request, question=question, scope=scope, operational=True, gaps=all_gaps
    )


class AlertMatcher:
    """Finds which of the run's services an alert is about, from the alert's labels."""

    def __init__(
        self, names: ServiceNames, places: Mapping[str, Place], service_labels: Sequence[str]
    ) -> None:
        self._resolve, self._places, self._service_labels = (
            cache(names.resolve),
            places,
            service_labels,
        )
        self._known = {pair for place in places.values() for pair in place.labels.items()}

    def services(self, alert: Alert) -> tuple[str, ...]:
        # An exporter's job does not name its server, host or URL, but its instance does.
        instance = alert.labels.get("instance")
        there = [key for key, place in self._places.items() if instance in place.addresses]
        for name in subjects_of(alert.labels, self._service_labels):
            if found := self._resolve(name):
                for realm in _PLACE_LABELS:
                    found = self._within(realm, found, alert.labels)
                return tuple([key for key in found if key in there] or found)
        return tuple(there)

    def _within(self, realm: str, namesakes: list[str], labels: Mapping[str, str]) -> list[str]:
        """Keep the services that are in the tenant, cluster or namespace that the labels name."""
        values = [labels[label] for label in _PLACE_LABELS[realm] if label in labels]
        if realm == "namespace" and "/" in labels.get("job", ""):
            values.append(labels["job"].rpartition("/")[0])
        realm_of = {key: self._places.get(key, Place(key)).labels.get(realm) for key in namesakes}
        for value in values:
            if there := [key for key, actual in realm_of.items() if actual == value]:
                return there
        # Two teams may spell one cluster differently, but a namespace has one name.
        elsewhere = any(realm == "namespace" or (realm, value) in self._known for value in values)
        return [key for key, actual in realm_of.items() if not (actual and elsewhere)]


def leading_alerts(alerts: Sequence[Alert]) -> list[Alert]:
    """Return the newest alerts that fire. A group is sent again whenever an alert joins it."""
    real = [alert for alert in alerts if not alert.is_heartbeat] or alerts
    current = [alert for alert in real if alert.ended is None] or real
    newest = max((alert.started for alert in current), default=0)
    recent = (alert for alert in current if alert.started >= newest - _MAX_SPREAD_SECONDS)
    return sorted(recent, key=lambda alert: alert.started)


def _window_of(leads: Sequence[Alert], now: float) -> AskedTime:
    first, last = min(leads[0].started, now), leads[-1].started
    end, over = last + _AFTER, max(alert.ended or now for alert in leads)
    if over - first <= _MAX_FOLLOWED_SECONDS:
        end = max(end, over + _SETTLING)
    return AskedTime(Span(first - _BEFORE, min(end, now)), first - _USUAL_DELAY)


def _window_notes(
    alerts: Sequence[Alert], leads: Sequence[Alert], scope: Scope, now: float
) -> Iterator[Gap]:
    """Yield what a reader should know about a window that the alerts chose."""
    first = leads[0]
    if (ahead := first.started - now) > _CLOCK_SLACK:
        yield Gap(
            text=f"The alert {first.name} starts {_long_duration(ahead)} from now, so the "
            "window ends now. Check the clocks of its sender and of this machine.",
            warning=True,
        )
    if first.ended is None and scope.end < now - _SETTLING:
        yield Gap(
            text=f"The window is where {first.name} began, "
            f"{_long_duration(now - first.started)} ago. For the present, add --since 1h."
        )
    older = (alert for alert in alerts if alert.ended is None and alert.started < first.started)
    if names := sorted({alert.name for alert in older if not alert.is_heartbeat}):
        yield Gap(text=f"Older alerts were not looked into: {listed(names)}.")


def _long_duration(seconds: float) -> str:
    return f"{seconds // DAY:,.0f} days" if seconds >= 2 * DAY else duration(seconds)


def merge_alerts(
    given: Sequence[Alert], found: Sequence[Alert], matcher: AlertMatcher, scope: Scope
) -> Iterator[PlacedAlert]:
    """Join the alerts that were given with those that the metrics show, each only once."""
    slack = max(_SLACK, scope.with_baseline.seconds * _SLACK_SHARE)
    leads, by_name, copied = set(map(id, leading_alerts(given))), defaultdict(list), set[int]()
    for alert in found:
        by_name[alert.name].append(alert)
    seen = set()
    for alert in given:
        if (identity := (alert.name, alert.started, *sorted(alert.labels.items()))) in seen:
            continue
        seen.add(identity)
        copies = [other for other in by_name[alert.name] if _is_same_alert(alert, other, slack)]
        copied.update(map(id, copies))
        fuller = _with_runbook(_with_end(alert, copies), copies)
        yield PlacedAlert(fuller, matcher.services(alert), id(alert) in leads)
    yield from (
        PlacedAlert(alert, matcher.services(alert)) for alert in found if id(alert) not in copied
    )


def _is_same_alert(given: Alert, found: Alert, slack: float) -> bool:
    """Whether both are one alert. When sent, it gains external labels and may lose others."""
    shared = given.labels.keys() & found.labels.keys()
    if any(given.labels[name] != found.labels[name] for name in shared):
        return False
    # The same name with no other label in common is the same rule, but maybe not the same alert.
    nested = len(shared) == min(len(given.labels), len(found.labels))
    if not nested and shared <= {"alertname", "severity"}:
        return False
    firing = Span(found.started - slack, (found.ended or float("inf")) + slack)
    return firing.start <= given.started <= firing.end or (
        given.started < firing.start and firing.start < (given.ended or float("inf"))
    )


def _with_end(given: Alert, copies: Sequence[Alert]) -> Alert:
    """Add the alert's end, which a body that was saved while it fired does not have."""
    if given.ended or not copies or not all(alert.ended for alert in copies):
        return given
    ended = max(given.started, *(alert.ended or 0 for alert in copies))
    return given.model_copy(update={"ended": ended})


def _with_runbook(given: Alert, copies: Sequence[Alert]) -> Alert:
    """Add the runbook from the alert's rule, which a custom payload may leave out."""
    urls = filter(None, (alert.runbook_url for alert in (given, *copies)))
    return given.model_copy(update={"runbook_url": next(urls, None)})


def _began_before_the_data(
    leads: list[Alert], scoped: Scoped, sources: Sources, now: float
) -> bool:
    """Whether an alert that still fires began before the oldest data that the sources keep."""
    end = scoped.scope.end
    if leads[0].ended or end >= now:
        return False
    return end < sources.extent.start if sources.extent else scoped.found_nothing


def _unknown_services(unmatched: list[Alert], request: Request, blind: bool) -> Iterator[Gap]:
    names = dict.fromkeys(_named_service(alert, request) for alert in unmatched)
    if named := [name for name in names if name]:
        yield Gap(
            text=f"An alert names {listed(named)}, and no such service has data.", blind=blind
        )


def _named_service(alert: Alert, request: Request) -> str:
    name, namespace = (
        subject_of(alert.labels, request.service_labels),
        alert.labels.get("namespace"),
    )
    return f"{namespace}/{name}" if name and namespace else name
