"""The scope of a run that alerts ask for. Flags come first, then the question, then the alerts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert, Gap
from opsagent.sources.alerts import subject_of
from opsagent.sources.protocols import Sources
from opsagent.supervisor.alerts.placing import AlertMatcher
from opsagent.supervisor.alerts.timing import leading, length, remarks, time_of
from opsagent.supervisor.question_scope import scope_of_question
from opsagent.supervisor.request import Request, Scoped
from opsagent.timeparse.parse import asked_time
from opsagent.util.units import listed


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
