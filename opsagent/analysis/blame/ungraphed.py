"""Picks the origin among services that broke together, where nothing says who calls whom."""

from collections.abc import Sequence
from dataclasses import replace

from opsagent.analysis.blame.lineup import (
    NOTABLE,
    RUNNER_UP,
    Lineup,
    Ruling,
    broke_together,
    causes_of,
    explains,
    kinds_of,
    symptoms_of,
)
from opsagent.analysis.clues import BLUR_SECONDS, Clue
from opsagent.analysis.graph import CallGraph
from opsagent.analysis.ranking import Standing
from opsagent.analysis.standings import onset_of
from opsagent.domain.diagnosis import Confidence, Rule
from opsagent.domain.signals import SYMPTOMS, Signal

# A rise is the steepest where it is this many times the next one: more than noise could make it.
_STEEPER = 1.25


def pick_origin(lineup: Lineup, known: CallGraph) -> None:
    group = [one for one in lineup.unexplained() if symptoms_of(one)]
    ungraphed = len(group) > 1 and not any(one.service in known for one in group)
    if ungraphed and group[0].service not in lineup.rulings and (picked := _origin(group)):
        rule, origin, clue = picked
        others = [one for one in group if one is not origin]
        best = group[0].score
        harm = max(origin.harm, group[0].gravity)  # the verdict stays as it was
        lineup.standings[origin.service] = replace(origin, score=best, harm=harm)
        for one in others:
            lineup.standings[one.service] = replace(one, score=min(one.score, RUNNER_UP * best))
        if rule is not Rule.CAUSE_OVER_SYMPTOM:
            lineup.rulings.setdefault(origin.service, Ruling(Confidence.MEDIUM))
        facts = [clue.fact, *(symptoms_of(one)[0].fact for one in others)]
        lineup.note(rule, origin.service, (one.service for one in others), facts)
    else:
        _note_coincidence(lineup)


def _origin(group: list[Standing]) -> tuple[Rule, Standing, Clue] | None:
    with_cause = [one for one in group if causes_of(one)]
    with_cause = [one for one in with_cause if not _was_busy_waiting(one, group)]
    if len(with_cause) == 1 and _not_last(with_cause[0], group):
        return Rule.CAUSE_OVER_SYMPTOM, with_cause[0], causes_of(with_cause[0])[0]
    if with_cause:
        return None
    first, second = sorted(group, key=onset_of)[:2]
    blur = max(BLUR_SECONDS, *(clue.fact.blur for clue in first.clues))
    if onset_of(second) - onset_of(first) > blur and _could_spread(first, group):
        return Rule.EARLIEST, first, symptoms_of(first)[0]
    for signal in (Signal.LATENCY, Signal.ERRORS):
        rises = [next((c for c in symptoms_of(s) if c.fact.signal is signal), None) for s in group]
        found = [clue for clue in rises if clue]
        if len(found) == len(group) and (steepest := _contained(found)):
            return Rule.STEEPEST, group[found.index(steepest)], steepest
    return None


def _was_busy_waiting(standing: Standing, group: list[Standing]) -> bool:
    """Requests that pile up cost some CPU, memory and connections too."""
    felt = symptoms_of(standing)[0]
    steeper = (
        clue
        for one in group
        for clue in symptoms_of(one)
        if clue.fact.signal is felt.fact.signal and _steepness(clue) >= _STEEPER * _steepness(felt)
    )
    slight = causes_of(standing)[0].weight < felt.weight
    # Had it waited for the other, much of that rise would be in its own.
    return slight and any(
        explains(clue, felt) and _rise(felt) >= NOTABLE * _rise(clue) for clue in steeper
    )


def _not_last(standing: Standing, group: list[Standing]) -> bool:
    return onset_of(standing) <= onset_of(group[0]) + BLUR_SECONDS


def _could_spread(origin: Standing, group: list[Standing]) -> bool:
    return origin is group[0] or any(
        explains(mine, theirs)
        for mine in origin.clues
        for theirs in group[0].clues
        if mine.fact.signal in SYMPTOMS
    )


def _contained(rises: Sequence[Clue]) -> Clue | None:
    """Callers add their own time to a callee's, and spread its failures over more requests."""
    if len({clue.fact.unit for clue in rises}) > 1 or not all(c.fact.during for c in rises):
        return None
    steepest, *others = sorted(rises, key=_steepness, reverse=True)
    clear = _steepness(steepest) >= _STEEPER * _steepness(others[0])
    return steepest if clear and all(explains(steepest, one) for one in others) else None


def _rise(clue: Clue) -> float:
    return (clue.fact.during or 0.0) - (clue.fact.before or 0.0)


def _steepness(clue: Clue) -> float:
    before, during = clue.fact.before or 0.0, clue.fact.during or 0.0
    # Error rates start from about nothing, so that their ratio is noise.
    return during - before if clue.fact.signal is Signal.ERRORS or not before else during / before


def _note_coincidence(lineup: Lineup) -> None:
    together = broke_together(lineup)
    if not together or together[0].service != lineup.ranked()[0].service:
        return
    first, below = together[0], lineup.graph.below
    alike = [
        one
        for one in together[1:]
        if one.service not in below(first.service) and first.service not in below(one.service)
        if one.score >= first.score / 2
        if kinds_of(one) == kinds_of(first)
    ]
    if alike:
        facts = [symptoms_of(one)[0].fact for one in (first, *alike)]
        lineup.note(Rule.COINCIDENCE, first.service, (one.service for one in alike), facts)
