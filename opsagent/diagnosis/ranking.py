"""The services that may be to blame, each with its score and the rules that changed it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from opsagent.analysis import thresholds
from opsagent.analysis.thresholds import BLUR_SECONDS, NOTABLE_SHARE, RELATED_SECONDS
from opsagent.diagnosis.causes import kind_shown_by
from opsagent.diagnosis.inputs import Inputs
from opsagent.diagnosis.severity import Anomaly
from opsagent.domain.diagnosis import Adjustment, Confidence, Deduction, Kind, Rule
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import LOG_SIGNALS, SYMPTOMS, Signal, Subtype


@dataclass(eq=False)
class Candidate:
    """A service that may be the origin, with its anomalies and its score."""

    service: str
    anomalies: list[Anomaly]  # one episode, most severe first; its callers' if it has none
    severity: float  # before any rule
    harm: float  # to the service, or to the victims that it is blamed for
    score: float
    adjustments: list[Adjustment] = field(default_factory=list)
    affects: tuple[str, ...] = ()
    # Rules set these when they know more than the anomalies show.
    max_confidence: Confidence = Confidence.HIGH
    kind: Kind | None = None
    cited: tuple[Evidence, ...] = ()

    def rescore(self, score: float, rule: Rule, facts: Iterable[Evidence]) -> None:
        """Set the score, and record the rule and the factor that changed it."""
        if not self.score:
            self.severity = self.score = score  # it has no score but the one that it inherits
        elif (factor := round(score / self.score, 3)) != 1:
            adjustment = Adjustment(rule=rule.value, factor=factor, evidence=fact_ids(facts))
            self.adjustments.append(adjustment)
            self.score = score

    def cap_confidence(self, confidence: Confidence) -> None:
        self.max_confidence = min(self.max_confidence, confidence, key=list(Confidence).index)

    def strongest(self, share: float) -> list[Anomaly]:
        """Return the anomalies with at least this share of the highest severity."""
        least = share * self.anomalies[0].severity
        return [anomaly for anomaly in self.anomalies if anomaly.severity >= least]

    @property
    def is_dated(self) -> bool:
        facts = [self.fault] if self.fault else [a.fact for a in self.strongest(0.5)]
        return all(fact.onset for fact in facts)

    @property
    def onset(self) -> float:
        if (fault := self.fault) and fault.onset:
            return fault.onset
        strong = self.strongest(0.5)
        first = min(anomaly.span.start for anomaly in strong)
        # A total of error lines runs on from an earlier fault, whose lines were different ones.
        exact = min(
            (a.span.start for a in strong if a.signal is not Signal.LOG_ERRORS), default=first
        )
        has_lines = any(anomaly.fact.pattern for anomaly in self.anomalies)
        return exact if has_lines and exact - first > 2 * BLUR_SECONDS else first

    @property
    def is_seen_only_by_callers(self) -> bool:
        return self.anomalies[0].service != self.service

    @property
    def causes(self) -> list[Anomaly]:
        return [anomaly for anomaly in self.strongest(NOTABLE_SHARE) if kind_shown_by(anomaly.fact)]

    @property
    def kinds(self) -> set[Kind]:
        return {kind for anomaly in self.causes if (kind := kind_shown_by(anomaly.fact))}

    @property
    def has_own_cause(self) -> bool:
        return bool(self.fault) or any(kind.cause.internal for kind in self.kinds)

    @property
    def fault(self) -> Evidence | None:
        """The worst fault in its own state, unless that is only a doubt."""
        firm = (a for a in self.anomalies if a.fact.fault and not a.doubt)
        return next((a.fact for a in firm if a.service == self.service), None)

    @property
    def symptoms(self) -> list[Anomaly]:
        """The notable symptoms, most severe first. Error lines are used if no metric shows any."""
        notable = self.strongest(NOTABLE_SHARE)
        measured = [anomaly for anomaly in notable if anomaly.signal in SYMPTOMS]
        return measured or [anomaly for anomaly in notable if anomaly.signal in LOG_SIGNALS]

    @property
    def hangs(self) -> bool:
        return any(anomaly.fact.subtype is Subtype.SCRAPES_TIME_OUT for anomaly in self.anomalies)

    @property
    def shows_trouble(self) -> bool:
        """Whether it shows more than a change in its traffic or in an unknown figure."""
        return bool(self.symptoms or self.causes or self.hangs or self.fault)

    def began_with(self, other: "Candidate", within: float = BLUR_SECONDS) -> bool:
        return self.is_dated and other.is_dated and abs(self.onset - other.onset) <= within

    def came_before(self, victim: "Candidate") -> bool:
        return self.is_dated and -BLUR_SECONDS <= victim.onset - self.onset <= RELATED_SECONDS


class Ranking:
    """The candidates of one episode, and the reasoning that the rules recorded."""

    def __init__(self, candidates: Iterable[Candidate], inputs: Inputs) -> None:
        self.inputs, self.graph = inputs, inputs.graph
        self.candidates = {candidate.service: candidate for candidate in candidates}
        self.deductions: list[Deduction] = []

    def ranked(self) -> list[Candidate]:
        return sorted(self.candidates.values(), key=lambda c: (-c.score, c.service))

    def origin_of(self, service: str) -> Candidate | None:
        """Return the best candidate that explains this service's trouble."""
        return next((origin for origin in self.ranked() if service in origin.affects), None)

    def unexplained(self) -> list[Candidate]:
        """Return the best candidate, and notable ones that broke near then and are not victims."""
        if not (ranked := self.ranked()):
            return []
        victims = {name for candidate in ranked for name in candidate.affects}
        return ranked[:1] + [
            candidate
            for candidate in ranked[1:]
            if candidate.service not in victims
            and candidate.score >= NOTABLE_SHARE * ranked[0].score
            if candidate.began_with(ranked[0], RELATED_SECONDS)
        ]

    def broke_together(self, excluding: Iterable[str] = ()) -> list[Candidate]:
        """Return the unexplained candidates whose symptoms began with those of the worst one."""
        hurt = [victim for victim in self.unexplained() if victim.service not in excluding]
        hurt = [victim for victim in hurt if victim.symptoms and not victim.is_seen_only_by_callers]
        return [victim for victim in hurt if victim.began_with(hurt[0])]

    def blame(
        self,
        service: str,
        victims: Sequence[Candidate],
        rule: Rule,
        facts: Sequence[Evidence],
        seen_as: Sequence[Anomaly] = (),
        victim_share: float = thresholds.VICTIM_FACTOR,
    ) -> Candidate:
        """Rank `service` above its victims, giving it the highest score among them.

        `seen_as` holds the victims' anomalies, for a service that shows none itself. A victim keeps
        at most `victim_share` of the new score.
        """
        origin = self.candidates.setdefault(service, Candidate(service, [], 0.0, 0.0, 0.0))
        if not origin.score:
            inherited = Adjustment(rule=rule.value, factor=1, evidence=fact_ids(facts))
            origin.adjustments.append(inherited)
        origin.rescore(max(candidate.score for candidate in (origin, *victims)), rule, facts)
        origin.harm = max(candidate.harm for candidate in (origin, *victims))
        if seen_as and not origin.fault:
            origin.anomalies = sorted(seen_as, key=lambda anomaly: -anomaly.severity)
        names = {
            name for member in (origin, *victims) for name in (member.service, *member.affects)
        }
        origin.affects = tuple(sorted(names - {service}))
        for candidate in filter(None, map(self.candidates.get, origin.affects)):
            if candidate in victims or not candidate.has_own_cause:
                candidate.rescore(min(candidate.score, victim_share * origin.score), rule, facts)
        return origin

    def note(
        self, rule: Rule, service: str, others: Iterable[str], facts: Iterable[Evidence]
    ) -> None:
        """Record a step of reasoning, which the report shows as an inference."""
        names = tuple(sorted({*others}))
        self.deductions.append(
            Deduction(rule=rule, service=service, others=names, evidence=fact_ids(facts))
        )


def fact_ids(facts: Iterable[Evidence]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(fact.id for fact in facts))
