"""Tells incidents apart that have nothing to do with each other."""

from opsagent.analysis.causes import kind_shown_by
from opsagent.analysis.clues import BLUR_SECONDS
from opsagent.analysis.graph import CallGraph
from opsagent.analysis.ranking import Standing
from opsagent.analysis.standings import RELATED_SECONDS, is_dated, main_clues, onset_of
from opsagent.domain.diagnosis import Kind
from opsagent.domain.scope import Scope
from opsagent.domain.signals import LOG_SIGNALS, SYMPTOMS, Signal

# Where nothing shows who calls whom, only time can part them, and trouble can take long to spread.
_FAR_APART_SECONDS = 2 * RELATED_SECONDS
_FELT = SYMPTOMS | LOG_SIGNALS | {Signal.CRASH, Signal.QUEUE_LAG, Signal.DISK}


def incidents(
    standings: list[Standing], graph: CallGraph, scope: Scope, strong: float
) -> list[list[Standing]]:
    """Each led by its best suspect. The first is the one that bears on the question."""
    groups: list[list[Standing]] = []
    for one in standings:
        near = [group for group in groups if not _apart(group[0], one, graph, scope)]
        hurt = [group for group in groups if one.service in group[0].affects]
        stands_alone = one.score >= strong and any(c.fact.signal in _FELT for c in main_clues(one))
        if not groups or (stands_alone and not near and not hurt):
            groups.append([one])
        else:
            (hurt or near or groups)[0].append(one)

    def bears_on_the_question(group: list[Standing]) -> bool:
        hurt = {*group[0].affects, *(one.service for one in group if one.harm >= strong)}
        return not hurt.isdisjoint(scope.services)

    return sorted(groups, key=lambda group: not bears_on_the_question(group)) or [[]]


def _apart(lead: Standing, other: Standing, graph: CallGraph, scope: Scope) -> bool:
    dated = is_dated(lead) and is_dated(other)
    seconds = abs(onset_of(lead) - onset_of(other)) if dated else 0
    if lead.service not in graph or other.service not in graph:
        # What built up slowly may have been felt only much later.
        sudden = not any(clue.fact.growth for one in (lead, other) for clue in one.clues)
        return sudden and seconds > _FAR_APART_SECONDS and not _spread(lead, other)
    mine, theirs = graph.below(lead.service), graph.below(other.service)
    if other.service in mine or lead.service in theirs:
        return not any(a.coincides(b) for a in lead.clues for b in other.clues)
    causes, other_causes = _causes(lead), _causes(other)
    if causes and other_causes and not causes & other_causes and seconds > BLUR_SECONDS:
        return True
    # Where neither is seen to hurt the service asked about, either may be the answer.
    hurt = {lead.service, other.service, *lead.affects, *other.affects}
    asked = [name for name in lead.affects if name in scope.services]
    if hurt.isdisjoint(scope.services):
        asked = [name for name in scope.services if lead.service in graph.below(name)]
    if set(lead.affects) & set(other.affects) or any(
        other.service in graph.below(n) for n in asked
    ):
        return False  # rivals for the blame of one victim
    # Two that fail alike in the same minute may share something that the graph does not show.
    alike = lead.clues[0].fact.signal is other.clues[0].fact.signal or bool(mine & theirs)
    return seconds > BLUR_SECONDS or not alike


def _causes(one: Standing) -> set[Kind]:
    return {kind for clue in main_clues(one) if (kind := kind_shown_by(clue.fact))}


def _spread(lead: Standing, other: Standing) -> bool:
    """Whether anything in the one began with anything in the other."""
    return any(
        abs(mine.span.start - theirs.span.start) <= BLUR_SECONDS
        for mine in lead.clues
        for theirs in other.clues
    )
