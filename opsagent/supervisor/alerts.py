"""The scope of a run that alerts ask for."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert, Gap, PlacedAlert
from opsagent.domain.scope import Place, Scope
from opsagent.sources.alerts import subject_of, subjects_of
from opsagent.sources.identity import NAMESPACE_LABELS, WIDER_LABELS
from opsagent.sources.protocols import Sources
from opsagent.supervisor.scope import Request, Scoped, scope_of_question
from opsagent.timeparse.grammar import AskedTime
from opsagent.timeparse.parse import asked_time
from opsagent.util.units import DAY, HOUR, MINUTE, Span, duration, listed

_PLACE_LABELS = {
    "tenant": ("tenant",),
    **WIDER_LABELS,
    "namespace": (
        *("destination_workload_namespace", "destination_service_namespace", "dst_namespace"),
        *NAMESPACE_LABELS,
    ),
}

# Trouble precedes its alert by the rule's `for` and its rate window, often 15 and 5 minutes.
_BEFORE, _AFTER = 30 * MINUTE, 30 * MINUTE
# A window grows to show the end of an alert, or the present, only while its steps stay fine.
_MAX_FOLLOWED_LENGTH, _SETTLING = 2 * HOUR, 5 * MINUTE
_ONE_WAVE = HOUR
_USUAL_DELAY = 2 * MINUTE
_CLOCK_SLACK = MINUTE

# A query's steps date an alert only roughly.
_SLACK, _SLACK_SHARE = MINUTE, 1 / 200


class AlertMatcher:
    def __init__(
        self, names: ServiceNames, places: Mapping[str, Place], own_labels: Sequence[str]
    ) -> None:
        self._resolve, self._places, self._own_labels = cache(names.resolve), places, own_labels
        self._known = {pair for place in places.values() for pair in place.labels.items()}

    def services(self, alert: Alert) -> tuple[str, ...]:
        for name in subjects_of(alert.labels, self._own_labels):
            if found := self._resolve(name):
                for realm in _PLACE_LABELS:
                    found = self._within(realm, found, alert.labels)
                return tuple(found)
        return ()

    def _within(self, realm: str, namesakes: list[str], labels: Mapping[str, str]) -> list[str]:
        said = [labels[label] for label in _PLACE_LABELS[realm] if label in labels]
        if realm == "namespace" and "/" in labels.get("job", ""):
            said.append(labels["job"].rpartition("/")[0])
        homes = {key: self._places.get(key, Place(key)).labels.get(realm) for key in namesakes}
        for value in said:
            if there := [key for key, home in homes.items() if home == value]:
                return there
        # Two teams may spell one cluster differently, but a namespace has one name.
        elsewhere = any(realm == "namespace" or (realm, one) in self._known for one in said)
        return [key for key, home in homes.items() if not (home and elsewhere)]


def leading(alerts: Sequence[Alert]) -> list[Alert]:
    """A group is sent again when an alert joins it, so the newest that fire are the news."""
    real = [one for one in alerts if not one.is_heartbeat] or alerts
    current = [one for one in real if one.ended is None] or real
    newest = max((one.started for one in current), default=0)
    wave = (one for one in current if one.started >= newest - _ONE_WAVE)
    return sorted(wave, key=lambda one: one.started)


def time_of(leads: Sequence[Alert], now: float) -> AskedTime:
    first, last = min(leads[0].started, now), leads[-1].started
    end, over = last + _AFTER, max(one.ended or now for one in leads)
    if over - first <= _MAX_FOLLOWED_LENGTH:
        end = max(end, over + _SETTLING)
    return AskedTime(Span(first - _BEFORE, min(end, now)), first - _USUAL_DELAY)


def remarks(
    alerts: Sequence[Alert], leads: Sequence[Alert], scope: Scope, now: float
) -> Iterator[Gap]:
    """Where the alerts chose the window."""
    first = leads[0]
    if (ahead := first.started - now) > _CLOCK_SLACK:
        yield Gap(
            text=f"The alert {first.name} starts {length(ahead)} from now, so the window ends "
            "now. Check the clocks of its sender and of this machine.",
            warning=True,
        )
    if first.ended is None and scope.end < now - _SETTLING:
        yield Gap(
            text=f"The window is where {first.name} began, {length(now - first.started)} ago. "
            "For the present, add --since 1h."
        )
    older = (one for one in alerts if one.ended is None and one.started < first.started)
    if names := sorted({one.name for one in older if not one.is_heartbeat}):
        yield Gap(text=f"Older alerts were not looked into: {listed(names)}.")


def length(seconds: float) -> str:
    return f"{seconds // DAY:,.0f} days" if seconds >= 2 * DAY else duration(seconds)


def gathered(
    handed: Sequence[Alert], found: Sequence[Alert], placer: AlertMatcher, scope: Scope
) -> Iterator[PlacedAlert]:
    slack = max(_SLACK, scope.with_baseline.seconds * _SLACK_SHARE)
    leads, by_name, copied = set(map(id, leading(handed))), defaultdict(list), set[int]()
    for one in found:
        by_name[one.name].append(one)
    seen = set()
    for alert in handed:
        if (identity := (alert.name, alert.started, *sorted(alert.labels.items()))) in seen:
            continue
        seen.add(identity)
        copies = [one for one in by_name[alert.name] if _same(alert, one, slack)]
        copied.update(map(id, copies))
        yield PlacedAlert(_updated(alert, copies), placer.services(alert), id(alert) in leads)
    yield from (PlacedAlert(one, placer.services(one)) for one in found if id(one) not in copied)


def _same(handed: Alert, found: Alert, slack: float) -> bool:
    """On its way out an alert gains Prometheus's external labels, and may lose others."""
    shared = handed.labels.keys() & found.labels.keys()
    if any(handed.labels[name] != found.labels[name] for name in shared):
        return False
    # The same name with no other label in common is the same rule, but maybe not the same alert.
    nested = len(shared) == min(len(handed.labels), len(found.labels))
    if not nested and shared <= {"alertname", "severity"}:
        return False
    spell = Span(found.started - slack, (found.ended or float("inf")) + slack)
    return spell.start <= handed.started <= spell.end or (
        handed.started < spell.start and spell.start < (handed.ended or float("inf"))
    )


def _updated(handed: Alert, copies: Sequence[Alert]) -> Alert:
    """A body that was saved while the alert fired does not know that it has ended since."""
    if handed.ended or not copies or not all(one.ended for one in copies):
        return handed
    ended = max(handed.started, *(one.ended or 0 for one in copies))
    return handed.model_copy(update={"ended": ended})


def scope_of_alerts(
    request: Request, sources: Sources, aliases: Mapping[str, str], context: Context
) -> Scoped:
    leads, replayed = leading(request.alerts), request.replayed
    repeats = bool(replayed and _is_as_recorded(request, context))
    # The question that is made from an alert's name is for people: no time or service is in it.
    plain = request if request.own_words or repeats else replace(request, question="")
    own_time = time_of(leads, request.now)
    told = repeats or request.when or asked_time(plain.question, plain.time, plain.now, plain.zone)
    with context.sooner(1) as own:
        timed = plain if told else replace(plain, when=own_time)
        scoped = scope_of_question(timed, sources, aliases, own, fresh=not repeats)
    gaps = []
    if not (told or replayed) and _began_before_the_data(leads, scoped, sources, request.now):
        scoped = scope_of_question(plain, sources, aliases, context)
        ago = length(request.now - leads[0].started)
        gaps.append(Gap(text=f"There is no data from when {leads[0].name} began, {ago} ago."))
    elif scoped.scope.focus == own_time.focus:
        gaps += remarks(request.alerts, leads, scoped.scope, request.now)
    scope = scoped.scope
    placer = AlertMatcher(scoped.names, sources.places(), request.service_labels)
    services = tuple(dict.fromkeys(name for one in leads for name in placer.services(one)))
    if not (repeats or request.services) and services and {*scope.services} <= {*services}:
        # Trouble that did not reach them is no cause of these alerts, and goes under `elsewhere`.
        chosen = {"services": scope.services or services, "confined": True}
        scope = scope.model_copy(update=chosen)
    if scoped.names.known:
        unplaced = [one for one in leads if not placer.services(one)]
        # That all others are well says nothing of a service that cannot be seen.
        gaps += _unknown(unplaced, request, blind=not (services or scope.services))
    return replace(scoped, scope=scope, operational=True, gaps=(*gaps, *scoped.gaps))


def _is_as_recorded(request: Request, context: Context) -> bool:
    assert request.replayed
    same_question = request.replayed.asks_the_same(context.mask(request.question))
    return same_question and request.alerts == request.replayed.alerts


def _began_before_the_data(
    leads: list[Alert], scoped: Scoped, sources: Sources, now: float
) -> bool:
    """An alert can outlast the sources' retention. Then it is what still fires that can be seen."""
    end = scoped.scope.end
    if leads[0].ended or end >= now:
        return False
    return end < sources.extent.start if sources.extent else scoped.found_nothing


def _unknown(unplaced: list[Alert], request: Request, blind: bool) -> Iterator[Gap]:
    names = dict.fromkeys(_place_of(one, request) for one in unplaced)
    if named := [name for name in names if name]:
        yield Gap(
            text=f"An alert names {listed(named)}, and no such service has data.", blind=blind
        )


def _place_of(alert: Alert, request: Request) -> str:
    name, namespace = (
        subject_of(alert.labels, request.service_labels),
        alert.labels.get("namespace"),
    )
    return f"{namespace}/{name}" if name and namespace else name
