"""Checks a model's hypothesis against the evidence, and ranks one that passes.

A hypothesis changes who is blamed and for what. It never changes the verdict.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from opsagent.analysis import thresholds
from opsagent.analysis.thresholds import BLUR_SECONDS, RELATED_SECONDS, TRIGGER_SECONDS
from opsagent.diagnosis.factcheck import shows
from opsagent.diagnosis.inputs import Inputs
from opsagent.diagnosis.label import MAX_SUSPECTS
from opsagent.diagnosis.ranking import fact_ids
from opsagent.diagnosis.triggers import Triggers
from opsagent.domain.diagnosis import (
    Adjustment,
    Confidence,
    Diagnosis,
    Hypothesis,
    Kind,
    Rule,
    Standing,
    Suspect,
    Verdict,
)
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import DETAILS, SYMPTOMS, Signal, Subtype

_BY_MODEL = "model"


def with_hypotheses(
    diagnosis: Diagnosis, hypotheses: Sequence[Hypothesis], inputs: Inputs
) -> Diagnosis:
    """Give each hypothesis its standing, and rank those that pass. Only one can take the lead."""
    by_rules = diagnosis
    for hypothesis in hypotheses:
        trial = _Trial(hypothesis, by_rules, inputs)
        if reason := trial.refutation():
            standing = Standing.REFUTED
        elif trial.repeats_the_rules:
            continue
        elif reason := trial.doubt():
            standing = Standing.UNPROVEN
        elif trial.outweighs_the_rules and not diagnosis.suspects[0].by:
            standing, diagnosis = Standing.LEADS, trial.leading(diagnosis)
            reason = f"rules alone blamed {trial.first.service} ({trial.first.kind})"
        else:
            standing, diagnosis = Standing.RANKED, trial.following(diagnosis)
            reason = "more speaks for the first suspect"
        weighed = hypothesis.model_copy(update={"standing": standing, "reason": reason})
        diagnosis = diagnosis.model_copy(update={"hypotheses": (*diagnosis.hypotheses, weighed)})
    return diagnosis


@dataclass(frozen=True)
class _Trial:
    """One hypothesis, against the diagnosis that rules made."""

    claim: Hypothesis
    diagnosis: Diagnosis
    inputs: Inputs

    def refutation(self) -> str:
        """Return what in the evidence speaks against the hypothesis, or ""."""
        service, kind = self.claim.service, self.claim.kind
        if not self._moved:
            return f"nothing that it cites of {service} moved"
        if not self._in_time:
            return "what it cites came after the harm, or was over by then"
        if (trigger := self._named_trigger) and not self._could_set_off(trigger):
            return "its trigger is another service's, or came after the harm"
        gauges = self.inputs.facts(service, *map(Signal, kind.cause.signals))
        if kind.cause.signals and gauges and not (self._shows_kind or any(f.moved for f in gauges)):
            return f"{service} was measured for {kind}, and that stayed normal"
        if not self.diagnosis.suspects or self._is_first:
            return ""
        if self._is_unconnected:
            return f"no calls lead between {service} and the trouble"
        if self._may_be_victim and self.first.confidence is not Confidence.LOW:
            return f"{service} calls {self.first.service}, whose trouble explains its own"
        return ""

    def doubt(self) -> str:
        """Return what keeps a plausible hypothesis from being ranked, or ""."""
        if not self.diagnosis.suspects:
            return "no harm was measured"
        if self._may_be_victim:
            return f"it calls {self.first.service}, whose trouble may explain its own"
        if not self._firm and all(f.subtype is Subtype.RARE_LINE for f in self._in_time):
            return "only its timing speaks for that trigger"
        if not self._firm:
            return "its evidence is slight, excused or undated"
        if not self._shows_kind:
            return "its evidence does not show that cause"
        if self._named_trigger and self._named_trigger != self._trigger:
            return "only its timing speaks for that trigger"
        if self._is_first and not (self.first.kind.cause.symptom or self._kind is self.first.kind):
            return "the evidence shows another cause too"
        return ""

    @property
    def repeats_the_rules(self) -> bool:
        """Whether it has the first suspect's service, kind and trigger, and no detail to add."""
        if not (self._is_first and self._kind is self.first.kind):
            return False
        found = any(fact.tool and fact.subtype is Subtype.BREAKDOWN for fact in self._firm)
        return not found and (not self._named_trigger or self.claim.trigger == self.first.trigger)

    @property
    def outweighs_the_rules(self) -> bool:
        """Whether it has as many points as the first suspect.

        Each gets one for showing a cause. The hypothesis gets one for lying behind the first
        suspect, and that gets up to two for its confidence. So a cause in which rules are highly
        confident is never displaced. What began after a suspect displaces only a doubtful one.
        """
        first = self.first
        if self._is_first:
            return True
        if self._began_later and first.confidence is not Confidence.LOW:
            return False
        if (self._is_caller or self._began_later) and not self._points:
            return False  # its symptom may only be a consequence
        has_cause = bool(first.trigger or not first.kind.cause.symptom)
        return self._points >= has_cause + list(Confidence).index(first.confidence)

    @property
    def _began_later(self) -> bool:
        onset, rival = self._onset, self.first.onset
        return bool(onset and rival and onset > rival + BLUR_SECONDS)

    @property
    def _points(self) -> int:
        is_behind = self._is_callee and not self._began_later
        passes_it_on = is_behind and not self.first.kind.cause.internal
        return bool(self._trigger or not self.claim.kind.cause.symptom) + passes_it_on

    def leading(self, diagnosis: Diagnosis) -> Diagnosis:
        """Return the diagnosis with the hypothesis as its first suspect."""
        first, suspect = self.first, self._suspect()
        if self._is_first:
            same = suspect.kind is first.kind or first.confidence is Confidence.LOW
            confidence = first.confidence if same else Confidence.MEDIUM
        else:
            is_incident = diagnosis.verdict is Verdict.INCIDENT
            confidence = Confidence.MEDIUM if is_incident and self._points else Confidence.LOW
            suspect = self._in_place_of_first(suspect)
        suspect = suspect.model_copy(update={"confidence": confidence})
        rest = [
            other.model_copy(update={"confidence": Confidence.LOW})
            for other in diagnosis.suspects
            if other.service != suspect.service
        ]
        blamed = suspect.model_dump(include={"service", "onset", "ended", "affects", "evidence"})
        episodes = (
            episode.model_copy(update=blamed | {"kind": suspect.kind})
            if (episode.service, episode.onset) == (first.service, first.onset)
            else episode
            for episode in diagnosis.episodes
        )
        return diagnosis.model_copy(
            update={
                "suspects": (suspect, *rest)[:MAX_SUSPECTS],
                "elsewhere": tuple(s for s in diagnosis.elsewhere if s.service != suspect.service),
                # They are the reasoning about the first suspect of the rules.
                "deductions": diagnosis.deductions if self._is_first else (),
                "episodes": tuple(episodes),
            }
        )

    def following(self, diagnosis: Diagnosis) -> Diagnosis:
        """Return the diagnosis with the service among the suspects, if rules had left it out."""
        if any(s.service == self.claim.service for s in diagnosis.suspects + diagnosis.elsewhere):
            return diagnosis
        suspects = (*diagnosis.suspects[: MAX_SUSPECTS - 1], self._suspect())
        return diagnosis.model_copy(update={"suspects": suspects})

    @property
    def first(self) -> Suspect:
        return self.diagnosis.suspects[0]

    @property
    def _known(self) -> Suspect | None:
        """What rules made of the service, if they suspect it too."""
        ranked = (*self.diagnosis.suspects, *self.diagnosis.elsewhere)
        return next((s for s in ranked if s.service == self.claim.service and s.measured), None)

    @property
    def _kind(self) -> Kind:
        """The kind to report. A symptom or a change says less than a cause that rules found."""
        kind, known = self.claim.kind, self._known
        is_vague = kind.cause.symptom or kind is Kind.CHANGE
        return known.kind if known and is_vague and not known.kind.cause.symptom else kind

    def _suspect(self) -> Suspect:
        service, components = self.claim.service, self.inputs.components
        product, ends = components.product(service), [fact.ended or 0 for fact in self._firm]
        known = self._known or Suspect(
            service=service,
            role=components.role(service),
            product=product.name if product else None,
            kind=self.claim.kind,
            confidence=Confidence.LOW,
            ended=max(ends) if all(ends) else None,
            evidence=(),
        )
        # The report takes its figures from the first facts, so details come last.
        facts = sorted(self._firm, key=lambda fact: not self._shows(fact))
        measured = [fact.id for fact in facts if fact.subtype not in DETAILS]
        details = [f.id for f in facts if f.subtype in DETAILS and f != self._trigger]
        return known.model_copy(
            update={
                "kind": self._kind,
                "trigger": self._trigger.id if self._trigger else None,
                "confidence": Confidence.LOW,
                "onset": self._onset,
                "evidence": tuple(dict.fromkeys([*measured, *known.evidence, *details])),
                "by": _BY_MODEL,
            }
        )

    def _in_place_of_first(self, suspect: Suspect) -> Suspect:
        """Give the suspect the victims of the one that it displaces, and a score just above it."""
        first, graph, service = self.first, self.inputs.graph, suspect.service
        hurt = {first.service, *first.affects}
        victims = {*suspect.affects, *(name for name in hurt if service in graph.below(name))}
        path = graph.path_to(service, dict.fromkeys(victims, 1.0), self.inputs.scope.services)
        update: dict[str, object] = {"affects": tuple(sorted(victims)), "path": path}
        if first.score:
            score = round(1.01 * first.score, 3)
            factor = round(score / (suspect.score or score), 3)
            step = Adjustment(
                rule=Rule.HYPOTHESIS.value, factor=factor, evidence=fact_ids(self._firm)
            )
            update |= {
                "severity": suspect.severity or score,
                "score": score,
                "adjustments": (*suspect.adjustments, step),
            }
        return suspect.model_copy(update=update)

    # The evidence

    @cached_property
    def _cited(self) -> list[Evidence]:
        by_id = {fact.id: fact for fact in self.inputs.evidence}
        ids = dict.fromkeys([*self.claim.evidence, *filter(None, [self.claim.trigger])])
        return [by_id[id_] for id_ in ids if id_ in by_id]

    @cached_property
    def _moved(self) -> list[Evidence]:
        """The service's own facts that moved. Of look-ups, only a new line is a movement."""
        own = [fact for fact in self._cited if fact.service == self.claim.service]
        moved = [fact for fact in own if fact.moved and fact.signal is not Signal.CHANGE]
        new = [f for f in own if f.subtype is Subtype.LOOKED_UP and f.pattern and f.pattern.new]
        return [*(fact for fact in moved if fact.subtype is not Subtype.LOOKED_UP), *new]

    @cached_property
    def _harm(self) -> float | None:
        """When the service asked about, or else a victim, was hurt in the first suspect's episode.

        The first suspect may be wrong, so its own onset dates only a cause of its own trouble.
        """
        if self._is_first or not (onset := self.diagnosis.onset):
            return self.diagnosis.onset
        first, inputs = self.first, self.inputs
        earliest, latest = onset - RELATED_SECONDS, (first.ended or inputs.scope.end) + BLUR_SECONDS
        for services in (inputs.scope.services, first.affects):
            if onsets := [
                fact.onset
                for service in services
                for fact in inputs.facts(service, *SYMPTOMS, Signal.LOG_ERRORS)
                if fact.abnormal and not (fact.model_written or fact.subtype in DETAILS)
                if fact.onset and earliest <= fact.onset <= latest
                if (fact.ended or onset) >= onset
            ]:
                return min(onsets)
        return onset

    @cached_property
    def _in_time(self) -> list[Evidence]:
        if not (harm := self._harm):
            return self._moved
        return [
            fact
            for fact in self._moved
            if (fact.onset or harm) <= harm + BLUR_SECONDS
            if fact.subtype is Subtype.RARE_LINE or (fact.ended or harm) >= harm - RELATED_SECONDS
        ]

    @cached_property
    def _firm(self) -> list[Evidence]:
        """The facts that a rank can rest on."""
        harm = self._harm
        firm = [
            fact
            for fact in self._in_time
            if fact.abnormal and not (fact.tentative or fact.model_written)
            if harm and fact.onset and (fact.growth or fact.onset >= harm - TRIGGER_SECONDS)
            if fact.subtype in DETAILS or fact.fault or fact.strength >= thresholds.DOUBTFUL
        ]
        # Some service is always reloading something, so a line alone cannot move the blame.
        only_lines = all(fact.subtype is Subtype.RARE_LINE for fact in firm)
        return [] if only_lines and not self._is_first else firm

    @property
    def _onset(self) -> float | None:
        if self._is_first:
            return self.first.onset
        troubles = (fact for fact in self._firm if fact.subtype is not Subtype.RARE_LINE)
        return min((fact.onset for fact in troubles if fact.onset), default=None)

    @property
    def _shows_kind(self) -> bool:
        if self.claim.kind is Kind.CHANGE:
            return bool(self._trigger)
        return self.claim.kind.cause.symptom or any(map(self._shows, self._firm))

    def _shows(self, fact: Evidence) -> bool:
        if self.claim.kind is Kind.TRAFFIC:  # the word is in the statement of a fall too
            return fact.signal is Signal.TRAFFIC and fact.rose
        # A label's value may well be "cpu", and a line about a flag may speak of anything.
        return fact.subtype not in DETAILS and shows(fact, self.claim.kind)

    # The trigger

    @cached_property
    def _named_trigger(self) -> Evidence | None:
        """The change or line that the model named. Any other fact is only more evidence."""
        named = (fact for fact in self._cited if fact.id == self.claim.trigger)
        lines = (Subtype.RARE_LINE, Subtype.LOOKED_UP)
        return next((fact for fact in named if fact.change or fact.subtype in lines), None)

    def _could_set_off(self, trigger: Evidence) -> bool:
        service, harm = self.claim.service, self._harm
        near = trigger.service == service or trigger.service in self.inputs.graph.below(service)
        return near and not (harm and trigger.onset and trigger.onset > harm + BLUR_SECONDS)

    @cached_property
    def _trigger(self) -> Evidence | None:
        """The change that rules would blame, or else the rare line that the model named."""
        if not (self.diagnosis.suspects and (onset := self._onset)):
            return None
        measured = [fact for fact in self.inputs.evidence if not fact.model_written]
        triggers = Triggers(replace(self.inputs, evidence=measured))
        if change := triggers.of(self.claim.service, onset, self.claim.kind):
            return change.fact
        line = self._named_trigger
        is_rare = line and line.subtype is Subtype.RARE_LINE and line.abnormal
        return line if is_rare and line and (line.onset or 0) >= onset - TRIGGER_SECONDS else None

    # The calls

    @property
    def _is_first(self) -> bool:
        return any(first.service == self.claim.service for first in self.diagnosis.suspects[:1])

    @property
    def _is_callee(self) -> bool:
        return self.claim.service in self.inputs.graph.below(self.first.service)

    @property
    def _is_caller(self) -> bool:
        service, first = self.claim.service, self.first
        calls_it = service in first.affects or first.service in self.inputs.graph.below(service)
        return calls_it and not self._is_callee

    @property
    def _may_be_victim(self) -> bool:
        """Waiting for a slow callee also fills pools and queues."""
        cause = self.claim.kind.cause
        return not self._is_first and self._is_caller and (cause.symptom or cause.backpressure)

    @property
    def _is_unconnected(self) -> bool:
        """Whether the calls rule the service out. Where they are unknown, they allow anything."""
        service, graph, first = self.claim.service, self.inputs.graph, self.first
        hurt = {first.service, *first.affects, *self.inputs.scope.services}
        if service in hurt or self._is_caller or any(service in graph.below(h) for h in hurt):
            return False
        if any(
            asked not in graph for asked in self.inputs.scope.services if asked != first.service
        ):
            return False  # it may call this service as well as the first suspect
        known = service in graph and first.service in graph
        return known or not self.inputs.components.may_call(first.service, service)
