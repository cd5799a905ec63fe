"""How a suspect's trouble ran: whether it built up slowly, and whether it is over."""

from opsagent.analysis.causes import is_oom_kill, kind_shown_by
from opsagent.analysis.ranking import Standing
from opsagent.analysis.standings import main_clues
from opsagent.domain.diagnosis import Kind
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import SYMPTOMS, Signal

# These may stay up after the harm is over: a heap keeps its size, and a backlog is worked off.
_LINGERING = (Signal.MEMORY, Signal.CPU)


def behind_a_crash(
    kind: Kind, deciding: list[Evidence], own: list[Evidence]
) -> tuple[Kind, list[Evidence]]:
    """A process that ran out of memory did not just crash. A slow climb goes first."""
    memory = [fact for fact in own if kind_shown_by(fact) is Kind.MEMORY]
    ran_out = [fact for fact in memory if fact.growth or fact.pattern or is_oom_kill(fact)]
    if kind is Kind.CRASH and ran_out:
        kind, deciding = Kind.MEMORY, [*ran_out, *deciding]
    climbs = [fact for fact in own if fact.growth and kind_shown_by(fact) is kind]
    return kind, [*climbs, *deciding]


def growth_began(deciding: list[Evidence]) -> float | None:
    return deciding[0].onset if deciding[0].growth else None


def end_of(standing: Standing) -> float | None:
    """It is over when callers no longer feel it, unless something as grave goes on."""
    main = main_clues(standing)
    felt = [clue for clue in standing.clues if clue.fact.signal in SYMPTOMS]
    felt = [clue for clue in felt if clue.weight >= felt[0].weight / 2]
    going_on = [clue for clue in main if not clue.fact.ended]
    if felt and all(clue.fact.ended for clue in felt) and (felt[0] in main or not going_on):
        lesser = (
            not clue.fact.growth
            and (clue.fact.signal in _LINGERING or clue.weight < felt[0].weight)
            for clue in going_on
        )
        return max(clue.span.end for clue in felt) if all(lesser) else None
    return None if going_on else max(clue.span.end for clue in main)
