"""The services that may be to blame, each with its score and the rules that changed it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from opsagent.analysis import thresholds
from opsagent.analysis.thresholds import BLUR_SECONDS, NOTABLE, RELATED_SECONDS
from opsagent.diagnosis.causes import kind_shown_by
from opsagent.diagnosis.inputs import Inputs
from opsagent.diagnosis.severity import Anomaly
from opsagent.domain.diagnosis import Adjustment, Confidence, Deduction, Kind, Rule
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import LOG_SIGNALS, SYMPTOMS


@dataclass(eq=False)
class Candidate:
    service: str
    anomalies: list[Anomaly]  # one episode, heaviest first; its callers', if it shows nothing
    severity: float  # before any rule
    harm: float  # to it, or to the services that it stands for
    score: float
    adjustments: list[Adjustment] = field(default_factory=list)
    affects: tuple[str, ...] = ()
    # What a rule knows that its own anomalies do not show.
    max_confidence: Confidence = Confidence.HIGH
    kind: Kind | None = None
    cited: tuple[Evidence, ...] = ()

    def rescore(self, score: float, rule: Rule, facts: Iterable[Evidence]) -> None:
        if not self.score:
            self.severity = self.score = score  # it has only what it takes over
        elif (factor := round(score / self.score, 3)) != 1:
            self.adjustments.append(Adjustment(rule=rule.value, factor=factor, evidence=ids(facts)))
            self.score = score

    def limit(self, confidence: Confidence) -> None:
        self.max_confidence = min(self.max_confidence, confidence, key=list(Confidence).index)

    def weighing(self, share: float) -> list[Anomaly]:
        """Its anomalies from this share of the heaviest."""
        return [one for one in self.anomalies if one.severity >= share * self.anomalies[0].severity]

    @property
    def is_dated(self) -> bool:
        return all(one.fact.onset for one in self.weighing(0.5))

    @property
    def onset(self) -> float:
        return min(one.span.start for one in self.weighing(0.5))

    @property
    def is_seen_only_by_callers(self) -> bool:
        return self.anomalies[0].service != self.service

    @property
    def causes(self) -> list[Anomaly]:
        return [one for one in self.weighing(NOTABLE) if kind_shown_by(one.fact)]

    @property
    def kinds(self) -> set[Kind]:
        return {kind for one in self.weighing(NOTABLE) if (kind := kind_shown_by(one.fact))}

    @property
    def has_own_cause(self) -> bool:
        return any(kind.cause.internal for kind in self.kinds)

    @property
    def symptoms(self) -> list[Anomaly]:
        """Heaviest first. Error lines stand in where no metric shows it."""
        notable = self.weighing(NOTABLE)
        measured = [one for one in notable if one.signal in SYMPTOMS]
        return measured or [one for one in notable if one.signal in LOG_SIGNALS]

    def began_with(self, other: "Candidate", within: float = BLUR_SECONDS) -> bool:
        return self.is_dated and other.is_dated and abs(self.onset - other.onset) <= within

    def came_before(self, victim: "Candidate") -> bool:
        return self.is_dated and -BLUR_SECONDS <= victim.onset - self.onset <= RELATED_SECONDS


class Ranking:
    def __init__(self, candidates: Iterable[Candidate], inputs: Inputs) -> None:
        self.inputs, self.graph = inputs, inputs.graph
        self.candidates = {one.service: one for one in candidates}
        self.deductions: list[Deduction] = []

    def ranked(self) -> list[Candidate]:
        return sorted(self.candidates.values(), key=lambda one: (-one.score, one.service))

    def origin_of(self, service: str) -> Candidate | None:
        """The best candidate that explains this service's trouble."""
        return next((one for one in self.ranked() if service in one.affects), None)

    def unexplained(self) -> list[Candidate]:
        """The best candidate, and the notable ones that broke about then for no known reason."""
        if not (ranked := self.ranked()):
            return []
        victims = {name for one in ranked for name in one.affects}
        return ranked[:1] + [
            one
            for one in ranked[1:]
            if one.service not in victims and one.score >= NOTABLE * ranked[0].score
            if one.began_with(ranked[0], RELATED_SECONDS)
        ]

    def broke_together(self, but: Iterable[str] = ()) -> list[Candidate]:
        """Those with symptoms that began with the worst one's, and that nothing explains."""
        hurt = [one for one in self.unexplained() if one.symptoms and one.service not in but]
        hurt = [one for one in hurt if not one.is_seen_only_by_callers]
        return [one for one in hurt if one.began_with(hurt[0])]

    def blame(
        self,
        service: str,
        victims: Sequence[Candidate],
        rule: Rule,
        facts: Sequence[Evidence],
        seen_as: Sequence[Anomaly] = (),
        left: float = thresholds.VICTIM_FACTOR,
    ) -> Candidate:
        """Ranks `service` above its victims, with the best of their scores and no more.

        `seen_as` are their anomalies, for a service that shows none of its own.
        """
        origin = self.candidates.setdefault(service, Candidate(service, [], 0.0, 0.0, 0.0))
        if not origin.score:
            origin.adjustments.append(Adjustment(rule=rule.value, factor=1, evidence=ids(facts)))
        origin.rescore(max(one.score for one in (origin, *victims)), rule, facts)
        origin.harm = max(one.harm for one in (origin, *victims))
        origin.anomalies = sorted(seen_as, key=lambda one: -one.severity) or origin.anomalies
        names = {name for one in (origin, *victims) for name in (one.service, *one.affects)}
        origin.affects = tuple(sorted(names - {service}))
        for one in (self.candidates[name] for name in origin.affects if name in self.candidates):
            if one in victims or not one.has_own_cause:
                one.rescore(min(one.score, left * origin.score), rule, facts)
        return origin

    def note(
        self, rule: Rule, service: str, others: Iterable[str], facts: Iterable[Evidence]
    ) -> None:
        """Records a step of reasoning, which the report shows as an inference."""
        names = tuple(sorted({*others}))
        self.deductions.append(
            Deduction(rule=rule, service=service, others=names, evidence=ids(facts))
        )


def ids(facts: Iterable[Evidence]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(fact.id for fact in facts))
