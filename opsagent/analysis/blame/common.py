"""A callee as the one cause of the services that broke together, or as a guess for one."""

from collections.abc import Sequence
from dataclasses import replace

from opsagent.analysis.blame.lineup import (
    Lineup,
    Ruling,
    began_together,
    broke_together,
    causes_of,
    kinds_of,
    led,
    symptoms_of,
)
from opsagent.analysis.clues import Clue
from opsagent.analysis.graph import CallGraph
from opsagent.analysis.ranking import Standing
from opsagent.domain.diagnosis import Confidence, Kind, Rule
from opsagent.domain.signals import SYMPTOMS, Signal

_WOULD_SHOW = {Signal.LATENCY: (Signal.LATENCY, Signal.OWN_TIME), Signal.ERRORS: (Signal.ERRORS,)}
# A guess stands this far below the service whose trouble it may explain.
_GUESS = 0.5
# With more unseen callees than this, naming one says nothing.
_MOST_GUESSES = 2


def blame_shared_callee(lineup: Lineup) -> bool:
    victims = [one for one in broke_together(lineup) if not _lies_within(one)]
    callees = sorted({name for one in victims for name in lineup.graph.callees(one.service)})
    shared = {
        name: callers
        for name in callees
        if len(callers := _hurt_callers(lineup, name, victims)) > 1 and victims[0] in callers
        if _showed_a_cause(lineup, name, callers) or _is_unseen(lineup, name, callers)
    }
    if not shared:
        return False
    merit = {n: (_showed_a_cause(lineup, n, them), len(them)) for n, them in shared.items()}
    best, *rivals = [name for name in shared if merit[name] == max(merit.values())]
    callers, seen = shared[best], merit[best][0]
    felt = [symptoms_of(one)[0] for one in callers]
    lineup.blame(best, callers, () if seen else felt)
    if not seen:
        at_most = Confidence.LOW if rivals else Confidence.MEDIUM
        lineup.rulings[best] = Ruling(at_most, _felt_as(felt[0]))
    facts = [clue.fact for clue in (lineup.standings[best].clues[0], *felt)]
    lineup.note(Rule.SHARED_CALLEE, best, (one.service for one in callers), facts)
    for name in (name for name in rivals[: _MOST_GUESSES - 1] if name not in lineup.standings):
        _guess(lineup, name, lineup.standings[best].score, felt)
    return True


def gather_the_alike(lineup: Lineup) -> None:
    """Only some of a store's clients may be seen to call it, though all their pools fill."""
    if not (unexplained := lineup.unexplained()):
        return
    top, *others = unexplained
    callers = lineup.graph.callers(top.service) & {*top.affects} & lineup.standings.keys()
    for caller in (lineup.standings[name] for name in sorted(callers)):
        alike = [
            one
            for one in others
            if kinds_of(one) == kinds_of(caller) == {Kind.CONNECTION_POOL}
            if began_together(one, caller)
        ]
        if alike:
            lineup.blame(top.service, alike)
            ruling = lineup.rulings.get(top.service, Ruling())
            at_most = min(ruling.at_most, Confidence.MEDIUM, key=list(Confidence).index)
            lineup.rulings[top.service] = replace(ruling, at_most=at_most)
            facts = (causes_of(one)[0].fact for one in (caller, *alike))
            lineup.note(Rule.ALIKE, top.service, (one.service for one in alike), facts)
            return


def _lies_within(standing: Standing) -> bool:
    """Waiting for a callee fills a pool or a queue. It explains no other cause."""
    own_time = any(clue.fact.signal is Signal.OWN_TIME for clue in standing.clues)
    return own_time or not kinds_of(standing) <= {Kind.CONNECTION_POOL, Kind.QUEUE_LAG}


def _hurt_callers(lineup: Lineup, callee: str, victims: list[Standing]) -> list[Standing]:
    """None where as many of its callers were fine."""
    callers = lineup.graph.callers(callee)
    hurt = [one for one in victims if one.service in callers]
    calm = [n for n in callers if n not in lineup.standings and lineup.facts(n, *SYMPTOMS)]
    return hurt if len(hurt) > len(calm) else []


def _showed_a_cause(lineup: Lineup, name: str, victims: Sequence[Standing]) -> bool:
    own = lineup.standings.get(name)
    if not (own and causes_of(own) and led(own, victims[0])):
        return False
    # Where it is seen to answer as usual, its load hurt nobody.
    return bool(symptoms_of(own)) or _is_unseen(lineup, name, victims)


def _is_unseen(lineup: Lineup, name: str, victims: Sequence[Standing]) -> bool:
    """Whether nothing would show it, if it had the trouble that they have."""
    felt = symptoms_of(victims[0])[0].fact.signal
    if any(not (fact.before or fact.during) for fact in lineup.facts(name, Signal.TRAFFIC)):
        return True  # with no request completed, an error rate of zero says nothing
    return not lineup.facts(name, *_WOULD_SHOW.get(felt, (Signal.ERRORS, Signal.LOG_ERRORS)))


def _felt_as(clue: Clue) -> Kind:
    return Kind.LATENCY if clue.fact.signal is Signal.LATENCY else Kind.ERRORS


def guess_unseen_callees(lineup: Lineup, known: CallGraph) -> None:
    """Where all else that the best suspect calls is fine, what cannot be seen is worth a look."""
    for top in lineup.ranked()[:1]:
        felt = symptoms_of(top)
        if top.service in lineup.rulings or not felt or _lies_within(top) or causes_of(top):
            return
        callees = sorted(known.callees(top.service))
        unseen = [name for name in callees if _is_unseen(lineup, name, [top])]
        if len(unseen) > _MOST_GUESSES:  # bytes still flow where no request completes
            unseen = [name for name in unseen if any(f.rose for f in lineup.facts(name))]
        hurt = [lineup.standings[name] for name in callees if name in lineup.standings]
        if len(unseen) > _MOST_GUESSES or any(one.harm >= _GUESS * top.harm for one in hurt):
            return
        # Trouble that was measured, and that nothing explains, comes before any guess.
        least = min(one.score for one in lineup.ranked()[:3] if one.service not in top.affects)
        for name in (name for name in unseen if name not in lineup.standings):
            _guess(lineup, name, least, felt[:1])


def _guess(lineup: Lineup, name: str, rival_score: float, felt: list[Clue]) -> None:
    lineup.standings[name] = Standing(name, _GUESS * rival_score, 0.0, felt, ())
    lineup.rulings[name] = Ruling(Confidence.LOW, _felt_as(felt[0]))
    facts = [clue.fact for clue in felt]
    lineup.note(Rule.UNSEEN_CALLEE, name, (fact.service for fact in facts), facts)
