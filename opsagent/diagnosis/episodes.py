"""Separates incidents that happened at different times or in unrelated services."""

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

_IMPACT_SIGNALS = (
    SYMPTOMS
    | LOG_SIGNALS
    | {Signal.CRASH, Signal.QUEUE_LAG, Signal.DISK, Signal.LOCKS, Signal.STATE}
)
_MAX_EPISODES = 50


def since_alert_began(anomalies: Sequence[Anomaly], inputs: Inputs) -> list[Anomaly]:
    """Drop the anomalies that had ended before a firing alert began: they cannot explain it."""
    scope = inputs.scope
    live = [alert.started for alert, _, leads in inputs.alerts if leads and not alert.ended]
    if not live or not scope.start <= min(live) <= scope.end + RELATED_SECONDS:
        return list(anomalies)
    # An alert on a rate keeps firing for some minutes after the trouble ends.
    earliest = min(live) - RELATED_SECONDS - BLUR_SECONDS
    return [anomaly for anomaly in anomalies if anomaly.span.end >= earliest]


def leading_episode(anomalies: Sequence[Anomaly], inputs: Inputs) -> list[Anomaly]:
    """Return the anomalies of the incident at the time asked about, or all if there is none."""
    if not (moment := inputs.scope.moment):
        return list(anomalies)
    # Try the moment itself first, then a few minutes either side.
    for reach in (0, thresholds.ASKED_WITHIN_SECONDS):
        around = Span(moment - reach, moment + reach)
        current = [anomaly for anomaly in anomalies if anomaly.overlaps(around)]
        episodes = harmful_episodes(current, inputs)
        spans = [_span_of(episode) for harm, episode in episodes if harm >= INCIDENT]
        if spans:
            return [anomaly for anomaly in anomalies if any(map(anomaly.overlaps, spans))]
    return list(anomalies)


def other_episodes(
    anomalies: Sequence[Anomaly], reported: Sequence[Anomaly], inputs: Inputs
) -> list[list[Anomaly]]:
    """Group the anomalies that do not coincide with `reported` into episodes, worst first."""
    remaining = [a for a in anomalies if not any(_belongs(a, other.span) for other in reported)]
    episodes: list[list[Anomaly]] = []
    while len(episodes) < _MAX_EPISODES:
        harmful = harmful_episodes(remaining, inputs)
        harm, worst = max(harmful, key=lambda pair: pair[0], default=(0, []))
        if harm < thresholds.DOUBT:
            break
        episodes.append([a for a in remaining if a in worst or _belongs(a, _span_of(worst))])
        remaining = [anomaly for anomaly in remaining if anomaly not in episodes[-1]]
    return episodes


def _belongs(anomaly: Anomaly, span: Span) -> bool:
    """Return whether an anomaly is part of `span`. A long one belongs only where it began."""
    return anomaly.overlaps(span) and anomaly.span.start >= span.start - RELATED_SECONDS


def _span_of(episode: Sequence[Anomaly]) -> Span:
    heaviest = max(anomaly.severity for anomaly in episode)
    main = [anomaly.span for anomaly in episode if anomaly.severity >= heaviest / 2]
    return Span(min(span.start for span in main), max(span.end for span in main))


def group_into_incidents(candidates: list[Candidate], inputs: Inputs) -> list[list[Candidate]]:
    """Group candidates into incidents, best candidate first. The one asked about comes first."""
    graph, scope, may_call = inputs.graph, inputs.scope, inputs.components.may_call
    groups: list[list[Candidate]] = []
    for candidate in candidates:
        near = [group for group in groups if not _are_separate(group[0], candidate, graph, scope)]
        name = candidate.service
        near = [g for g in near if may_call(g[0].service, name) and may_call(name, g[0].service)]
        hurt = [group for group in groups if candidate.service in group[0].affects]
        felt = any(anomaly.signal in _IMPACT_SIGNALS for anomaly in candidate.strongest(0.5))
        strong = candidate.harm >= INCIDENT and candidate.score >= INCIDENT / 2
        if not groups or (strong and felt and not near and not hurt):
            groups.append([candidate])
        else:
            (hurt or near or groups)[0].append(candidate)

    def bears_on_the_question(group: list[Candidate]) -> bool:
        hurt = {*group[0].affects, *(member.service for member in group if member.harm >= INCIDENT)}
        return not hurt.isdisjoint(scope.services)

    return sorted(groups, key=lambda group: not bears_on_the_question(group)) or [[]]


def _are_separate(lead: Candidate, other: Candidate, graph: CallGraph, scope: Scope) -> bool:
    """Return whether two candidates belong to separate incidents."""
    if lead.fault and other.fault:
        # Each is a root already, so a fault that the question does not lead to is another matter.
        asked_about = {name for s in scope.services for name in (s, *graph.below(s))}
        if len({asked_about.isdisjoint({c.service, *c.affects}) for c in (lead, other)}) > 1:
            return True
    seconds = abs(lead.onset - other.onset) if lead.is_dated and other.is_dated else 0
    pairs = [(a, b) for a in lead.anomalies for b in other.anomalies]
    if lead.service not in graph or other.service not in graph:
        # Only time can separate them, and a slow climb may have been felt much later.
        sudden = not any(a.fact.growth or b.fact.growth for a, b in pairs)
        spread = any(abs(a.span.start - b.span.start) <= BLUR_SECONDS for a, b in pairs)
        return sudden and seconds > 2 * RELATED_SECONDS and not spread
    below_lead, below_other = graph.below(lead.service), graph.below(other.service)
    if other.service in below_lead or lead.service in below_other:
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
        return False  # both could explain the same victim
    # Two that fail alike in the same minute may share something that the graph does not show.
    alike = lead.anomalies[0].signal is other.anomalies[0].signal or bool(below_lead & below_other)
    return seconds > BLUR_SECONDS or not alike


def _main_kinds(candidate: Candidate) -> set[Kind]:
    return {kind for anomaly in candidate.strongest(0.5) if (kind := kind_shown_by(anomaly.fact))}
