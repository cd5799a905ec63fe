"""Tells incidents apart: in time, and where they have nothing to do with each other."""

from collections.abc import Sequence

from opsagent.analysis import thresholds
from opsagent.analysis.thresholds import BLUR_SECONDS, INCIDENT, RELATED_SECONDS
from opsagent.diagnosis.causes import kind_shown_by
from opsagent.diagnosis.graph import CallGraph
from opsagent.diagnosis.inputs import Inputs
from opsagent.diagnosis.ranking import Candidate
from opsagent.diagnosis.severity import Anomaly
from opsagent.diagnosis.verdict import harmful_episodes
from opsagent.domain.diagnosis import Kind
from opsagent.domain.scope import Scope
from opsagent.domain.signals import LOG_SIGNALS, SYMPTOMS, Signal
from opsagent.util.units import Span

_FELT = SYMPTOMS | LOG_SIGNALS | {Signal.CRASH, Signal.QUEUE_LAG, Signal.DISK}
_MAX_EPISODES = 50


def since_the_page(anomalies: Sequence[Anomaly], inputs: Inputs) -> list[Anomaly]:
    """What had recovered before a live alert began is no answer to it."""
    scope = inputs.scope
    live = [one.alert.started for one in inputs.alerts if one.leads and not one.alert.ended]
    if not live or not scope.start <= min(live) <= scope.end + RELATED_SECONDS:
        return list(anomalies)
    # A rate keeps an alert's condition true for some minutes after the trouble.
    return [one for one in anomalies if one.span.end >= min(live) - RELATED_SECONDS - BLUR_SECONDS]


def leading_episode(anomalies: Sequence[Anomaly], inputs: Inputs) -> list[Anomaly]:
    """The anomalies of the incident that goes on at the time asked about; all, if none does."""
    if not (moment := inputs.scope.moment):
        return list(anomalies)
    # First what is going on then, and else what was a few minutes before or after.
    for reach in (0, thresholds.ASKED_WITHIN_SECONDS):
        then = [one for one in anomalies if one.overlaps(Span(moment - reach, moment + reach))]
        spans = [_span_of(own) for harm, own in harmful_episodes(then, inputs) if harm >= INCIDENT]
        if spans:
            return [one for one in anomalies if any(map(one.overlaps, spans))]
    return list(anomalies)


def other_episodes(
    anomalies: Sequence[Anomaly], told: Sequence[Anomaly], inputs: Inputs
) -> list[list[Anomaly]]:
    """The rest of the trouble in the window, apart from what coincides with `told`."""
    left = [one for one in anomalies if not any(_belongs(one, other.span) for other in told)]
    found: list[list[Anomaly]] = []
    while len(found) < _MAX_EPISODES:
        harm, worst = max(harmful_episodes(left, inputs), key=lambda one: one[0], default=(0, []))
        if harm < thresholds.DOUBT:
            break
        found.append([one for one in left if one in worst or _belongs(one, _span_of(worst))])
        left = [one for one in left if one not in found[-1]]
    return found


def _belongs(anomaly: Anomaly, span: Span) -> bool:
    """A long anomaly overlaps everything, but is part of what it began with."""
    return anomaly.overlaps(span) and anomaly.span.start >= span.start - RELATED_SECONDS


def _span_of(episode: Sequence[Anomaly]) -> Span:
    heaviest = max(one.severity for one in episode)
    main = [one.span for one in episode if one.severity >= heaviest / 2]
    return Span(min(span.start for span in main), max(span.end for span in main))


def incidents(candidates: list[Candidate], graph: CallGraph, scope: Scope) -> list[list[Candidate]]:
    """Each is led by its best candidate. The first is the one that bears on the question."""
    groups: list[list[Candidate]] = []
    for one in candidates:
        near = [group for group in groups if not _are_apart(group[0], one, graph, scope)]
        hurt = [group for group in groups if one.service in group[0].affects]
        felt = any(anomaly.signal in _FELT for anomaly in one.weighing(0.5))
        strong = one.harm >= INCIDENT and one.score >= INCIDENT / 2
        if not groups or (strong and felt and not near and not hurt):
            groups.append([one])
        else:
            (hurt or near or groups)[0].append(one)

    def bears_on_the_question(group: list[Candidate]) -> bool:
        hurt = {*group[0].affects, *(one.service for one in group if one.harm >= INCIDENT)}
        return not hurt.isdisjoint(scope.services)

    return sorted(groups, key=lambda group: not bears_on_the_question(group)) or [[]]


def _are_apart(lead: Candidate, other: Candidate, graph: CallGraph, scope: Scope) -> bool:
    seconds = abs(lead.onset - other.onset) if lead.is_dated and other.is_dated else 0
    pairs = [(a, b) for a in lead.anomalies for b in other.anomalies]
    if lead.service not in graph or other.service not in graph:
        # Only time can part them. What built up slowly may have been felt only much later.
        sudden = not any(a.fact.growth or b.fact.growth for a, b in pairs)
        spread = any(abs(a.span.start - b.span.start) <= BLUR_SECONDS for a, b in pairs)
        return sudden and seconds > 2 * RELATED_SECONDS and not spread
    mine, theirs = graph.below(lead.service), graph.below(other.service)
    if other.service in mine or lead.service in theirs:
        return not any(a.coincides(b) for a, b in pairs)
    kinds, other_kinds = _main_kinds(lead), _main_kinds(other)
    if kinds and other_kinds and not kinds & other_kinds and seconds > BLUR_SECONDS:
        return True
    # Where neither is seen to hurt the service asked about, either may be the answer.
    hurt = {lead.service, other.service, *lead.affects, *other.affects}
    asked = [name for name in lead.affects if name in scope.services]
    if hurt.isdisjoint(scope.services):
        asked = [name for name in scope.services if lead.service in graph.below(name)]
    if {*lead.affects} & {*other.affects} or any(other.service in graph.below(n) for n in asked):
        return False  # rivals for the blame of one victim
    # Two that fail alike in the same minute may share something that the graph does not show.
    alike = lead.anomalies[0].signal is other.anomalies[0].signal or bool(mine & theirs)
    return seconds > BLUR_SECONDS or not alike


def _main_kinds(one: Candidate) -> set[Kind]:
    return {kind for anomaly in one.weighing(0.5) if (kind := kind_shown_by(anomaly.fact))}
