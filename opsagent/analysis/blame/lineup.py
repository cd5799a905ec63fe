"""The ranked services, as the rules of blame rearrange them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from opsagent.analysis.causes import kind_shown_by
from opsagent.analysis.clues import BLUR_SECONDS, Clue
from opsagent.analysis.echoes import explained
from opsagent.analysis.graph import CallGraph
from opsagent.analysis.ranking import Standing
from opsagent.analysis.standings import RELATED_SECONDS, is_dated, onset_of
from opsagent.domain.diagnosis import Confidence, Deduction, Kind, Rule
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import LOG_SIGNALS, SYMPTOMS, Signal

# What is left of the score of a victim, as of any echo.
_VICTIM = 0.15
# What the others keep of the origin's score where the reasoning gives a lead, but no clear one.
RUNNER_UP = 0.75
# A clue, or a service, takes part in the story from this share of the heaviest.
NOTABLE = 0.25
# Waiting on another service fills a pool or a queue and times calls out, but does none of these.
_HOME_MADE = (Kind.CPU, Kind.MEMORY, Kind.DISK, Kind.CRASH)


@dataclass(frozen=True, slots=True)
class Ruling:
    """What a rule knows of a suspect that its own clues do not show."""

    at_most: Confidence = Confidence.HIGH
    kind: Kind | None = None
    facts: tuple[Evidence, ...] = ()


class Lineup:
    def __init__(
        self, standings: Iterable[Standing], evidence: Sequence[Evidence], graph: CallGraph
    ) -> None:
        self.graph = graph
        self.standings = {one.service: one for one in standings}
        self.rulings: dict[str, Ruling] = {}
        self.deductions: list[Deduction] = []
        self._facts: defaultdict[str, list[Evidence]] = defaultdict(list)
        for fact in evidence:
            self._facts[fact.service].append(fact)

    def ranked(self) -> list[Standing]:
        return sorted(self.standings.values(), key=lambda one: (-one.score, one.service))

    def facts(self, service: str, *signals: Signal) -> list[Evidence]:
        """All of them, where no signal is given."""
        own = self._facts.get(service, ())
        return [fact for fact in own if fact.signal in signals or not signals]

    def origin_of(self, service: str) -> Standing | None:
        """The best suspect that explains this service's trouble."""
        return next((one for one in self.ranked() if service in one.affects), None)

    def unexplained(self) -> list[Standing]:
        """The best suspect, and the notable ones that broke about then for no known reason."""
        if not (ranked := self.ranked()):
            return []
        victims = {name for one in ranked for name in one.affects}
        return ranked[:1] + [
            one
            for one in ranked[1:]
            if one.service not in victims and one.score >= NOTABLE * ranked[0].score
            if began_together(one, ranked[0], RELATED_SECONDS)
        ]

    def blame(
        self,
        origin: str,
        victims: Sequence[Standing],
        clues: Sequence[Clue] = (),
        left: float = _VICTIM,
    ) -> None:
        """The origin takes its victims' place. `clues` are theirs, for one that has none.

        It gets the best of their scores and no more, so that no inference makes an incident.
        """
        own = self.standings.get(origin) or Standing(origin, 0.0, 0.0, [], ())
        names = {name for one in (own, *victims) for name in (one.service, *one.affects)}
        hurt = [self.standings[name] for name in names - {origin} if name in self.standings]
        direct = [self.standings[one.service] for one in victims]
        self.standings[origin] = replace(
            own,
            score=max(one.score for one in (own, *direct)),
            harm=max([own.harm, *(one.gravity for one in direct)]),
            clues=sorted(clues, key=lambda clue: -clue.weight) or own.clues,
            affects=tuple(sorted(names - {origin})),
        )
        for one in hurt:
            if one in direct or not has_own_cause(one):
                score = min(one.score, left * self.standings[origin].score)
                self.standings[one.service] = replace(one, score=score)

    def note(
        self, rule: Rule, service: str, others: Iterable[str], facts: Iterable[Evidence]
    ) -> None:
        self.deductions.append(deduction(rule, service, others, facts))


def deduction(
    rule: Rule, service: str, others: Iterable[str], facts: Iterable[Evidence]
) -> Deduction:
    ids = tuple(dict.fromkeys(fact.id for fact in facts))
    return Deduction(rule=rule, service=service, others=tuple(sorted({*others})), evidence=ids)


def began_together(one: Standing, other: Standing, within: float = BLUR_SECONDS) -> bool:
    return is_dated(one) and is_dated(other) and abs(onset_of(one) - onset_of(other)) <= within


def explains(callee: Clue, caller: Clue) -> bool:
    return explained(caller, callee) >= 0.5


def led(cause: Standing, victim: Standing) -> bool:
    lead = onset_of(victim) - onset_of(cause)
    return is_dated(cause) and -BLUR_SECONDS <= lead <= RELATED_SECONDS


def broke_together(lineup: Lineup, but: Collection[str] = ()) -> list[Standing]:
    """Those with symptoms that began with the worst one's, and that nothing explains."""
    hurt = [one for one in lineup.unexplained() if symptoms_of(one) and one.service not in but]
    hurt = [one for one in hurt if not is_hearsay(one)]
    return [one for one in hurt if began_together(one, hurt[0])]


def is_hearsay(standing: Standing) -> bool:
    return standing.clues[0].fact.service != standing.service


def notable(standing: Standing) -> list[Clue]:
    return [clue for clue in standing.clues if clue.weight >= NOTABLE * standing.clues[0].weight]


def causes_of(standing: Standing) -> list[Clue]:
    return [clue for clue in notable(standing) if kind_shown_by(clue.fact)]


def kinds_of(standing: Standing) -> set[Kind]:
    return {kind for clue in notable(standing) if (kind := kind_shown_by(clue.fact))}


def has_own_cause(standing: Standing) -> bool:
    return not kinds_of(standing).isdisjoint(_HOME_MADE)


def symptoms_of(standing: Standing) -> list[Clue]:
    """Heaviest first. Error lines stand in where no metric shows it."""
    clues = notable(standing)
    measured = [clue for clue in clues if clue.fact.signal in SYMPTOMS]
    return measured or [clue for clue in clues if clue.fact.signal in LOG_SIGNALS]
