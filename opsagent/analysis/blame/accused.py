"""Follows callers' error lines to the service that they name, with or without telemetry."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from opsagent.analysis.blame.edges import Mention
from opsagent.analysis.blame.lineup import (
    NOTABLE,
    RUNNER_UP,
    Lineup,
    Ruling,
    causes_of,
    has_own_cause,
    symptoms_of,
)
from opsagent.analysis.clues import BLUR_SECONDS, Clue
from opsagent.analysis.ranking import Standing
from opsagent.analysis.standings import RELATED_SECONDS, onset_of
from opsagent.analysis.triggers import Triggers
from opsagent.domain.diagnosis import Confidence, Kind, Rule
from opsagent.domain.signals import Signal

# The callee's metrics that would show such a failure, where that is not just its error rate.
_WOULD_SHOW = {
    Kind.LATENCY: (Signal.LATENCY,),
    Kind.CRASH: (Signal.ERRORS, Signal.LATENCY, Signal.TRAFFIC),
    Kind.CERTIFICATE: (),
}


class _Charge(NamedTuple):
    caller: Standing
    line: Clue
    failure: Kind


def follow_accusations(lineup: Lineup, said: Sequence[Mention], triggers: Triggers) -> None:
    charges: defaultdict[str, list[_Charge]] = defaultdict(list)
    for fact, callee, failure in said:
        caller = lineup.standings.get(fact.service)
        line = next((c for c in caller.clues if c.fact is fact), None) if caller else None
        # A name that does not resolve says nothing of the host behind it.
        if not (caller and line and failure) or failure is Kind.DNS:
            continue
        if _tells_it(line, caller) and not has_own_cause(caller):  # a starved caller times out
            charges[callee].append(_Charge(caller, line, failure))
    # From the front end down, so that each hands on the blame that it was given.
    for callee in sorted(charges, key=lambda name: (-len(lineup.graph.below(name)), name)):
        own = [
            one for one in charges[callee] if one.caller.service not in lineup.graph.below(callee)
        ]
        if len({one.caller.service for one in own}) == 1:
            own = [one for one in own if not _may_be_its_own_fault(one, callee, lineup, triggers)]
        if own:
            _judge(lineup, callee, own)


def _tells_it(line: Clue, caller: Standing) -> bool:
    """A rare complaint about a side call does not explain a flood of other errors."""
    rates = [clue.fact.during or 0 for clue in caller.clues if clue.fact.pattern]
    loud = (line.fact.during or 0) >= NOTABLE * max(rates)
    weighty = line.weight >= NOTABLE**2 * caller.clues[0].weight
    return loud and weighty and abs(line.span.start - onset_of(caller)) <= RELATED_SECONDS


def _may_be_its_own_fault(charge: _Charge, callee: str, lineup: Lineup, triggers: Triggers) -> bool:
    """A trust store may be stale, and a bad release may call the wrong port."""
    caller = charge.caller
    if charge.failure is Kind.CERTIFICATE:
        return True
    if callee in lineup.standings:
        return False
    other_causes = [clue for clue in causes_of(caller) if clue is not charge.line]
    if any(clue.span.start < charge.line.span.start - BLUR_SECONDS for clue in other_causes):
        return True
    return triggers.just_released(caller.service, onset_of(caller))


def _judge(lineup: Lineup, callee: str, charges: list[_Charge]) -> None:
    callers = list({one.caller.service: one.caller for one in charges}.values())
    names, lines = [one.service for one in callers], [one.line for one in charges]
    facts = tuple(line.fact for line in lines)
    failure = max(charges, key=lambda one: one.line.weight).failure
    own = lineup.standings.get(callee)
    troubled = own and any(clue.coincides(line) for clue in own.clues for line in lines)
    if own and troubled and failure is not Kind.CERTIFICATE:
        # Its own trouble must be of a size with theirs, or be of a kind that fails calls.
        worst = max(one.harm for one in callers)
        if (symptoms_of(own) or causes_of(own)) and own.harm >= NOTABLE**2 * worst:
            origin = lineup.origin_of(callee) or own
            if origin.service not in names:
                lineup.blame(origin.service, callers)
                lineup.note(Rule.NAMED_AND_TROUBLED, callee, names, [*facts, own.clues[0].fact])
        return
    if not _is_cleared(lineup, callee, failure):
        lineup.blame(callee, callers, lines)
        at_most = Confidence.HIGH if len(callers) > 1 else Confidence.MEDIUM
        lineup.rulings[callee] = Ruling(at_most, failure, facts)
    elif len(callers) > 1:
        # It serves what reaches it, so the way to it is in doubt, and so are they.
        lineup.blame(callee, callers, lines, left=RUNNER_UP)
        lineup.rulings[callee] = Ruling(Confidence.MEDIUM, Kind.NETWORK, facts)
    else:
        return
    lineup.note(Rule.NAMED_BY_CALLERS, callee, names, facts)


def _is_cleared(lineup: Lineup, callee: str, failure: Kind) -> bool:
    signals = _WOULD_SHOW.get(failure, (Signal.ERRORS,))
    return any(fact.signal in signals for fact in lineup.facts(callee))
