"""Answers from the last report by rules. Nothing here asks a server."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from opsagent.analysis.service_names import ServiceNames
from opsagent.conversation.roles.investigator.case import backed, citing
from opsagent.conversation.roles.investigator.finding import facts_about
from opsagent.conversation.roles.investigator.reading import Topic, ids_in
from opsagent.domain.answer import Outcome, Part
from opsagent.domain.diagnosis import Confidence
from opsagent.domain.evidence import Evidence, Statement
from opsagent.domain.report import Report
from opsagent.domain.signals import Signal
from opsagent.render import shared
from opsagent.util.text import one_line
from opsagent.util.units import listed, quantity

_MAX_FACTS, _CHART_WIDTH = 6, 40
_CONFIDENCE = {
    Confidence.HIGH: "its own signals are strong, its start is dated, and no rival comes close",
    Confidence.MEDIUM: "it leads, but its signals, its dating or its lead fall short of clear",
    Confidence.LOW: "its signals are weak, or another suspect fits about as well",
}


def recalled(topic: Topic, part: Part, report: Report, names: ServiceNames) -> Part:
    recall = _ReportAnswers(report, part.question, names)
    lines = list(recall.lines(topic))
    return part.model_copy(
        update={
            "text": "\n".join([*lines, provenance(report)]),
            "outcome": Outcome.ANSWERED if recall.covered else Outcome.NOT_COVERED,
            "citations": citing(fact for fact in report.evidence if fact.id in recall.cited),
        }
    )


def provenance(report: Report) -> str:
    """A named conversation may be taken up days later."""
    return f"From {report.id or 'the report'} on {report.scope.describe()}."


@dataclass
class _ReportAnswers:
    report: Report
    question: str
    names: ServiceNames
    cited: set[str] = field(default_factory=set)
    covered: bool = True

    def lines(self, topic: Topic) -> Iterable[str]:
        report = self.report
        return {
            Topic.EVIDENCE: self._evidence,
            Topic.REASONS: self._reasons,
            Topic.RULED_OUT: self._ruled_out,
            Topic.CERTAINTY: self._certainty,
            Topic.CHANGES: self._changes,
            Topic.TIMELINE: self._timeline,
            Topic.ACTIONS: self._actions,
            Topic.IMPACT: lambda: self._list("The impact:", report.impact, "It shows no impact."),
            Topic.GAPS: lambda: self._gaps("It notes nothing that it could not see."),
            Topic.SUMMARY: lambda: [report.summary],
            Topic.OTHER: self._other,
        }[topic]()

    def _list(self, title: str, statements: Sequence[Statement], otherwise: str = "") -> list[str]:
        self.cited.update(id_ for one in statements for id_ in one.evidence)
        if not statements:
            return [otherwise] if otherwise else []
        return [title, *(f"- {backed(one)}" for one in statements)]

    def _facts(self, title: str, facts: Sequence[Evidence], otherwise: str = "") -> list[str]:
        said = [Statement.citing(f"{fact.who}: {fact.statement}", [fact]) for fact in facts]
        return self._list(title, said, otherwise)

    def _gaps(self, otherwise: str = "") -> list[str]:
        return self._list(
            "Not seen:", [Statement(text=g.text) for g in self.report.gaps], otherwise
        )

    def _rivals(self) -> list[str]:
        rivals = shared.rivals(self.report)
        said = [Statement(text=shared.describe(one), evidence=one.evidence) for one in rivals]
        return self._list("Still possible:", said)

    def _reasons(self) -> Iterator[str]:
        report = self.report
        chain = shared.chain(report)
        trigger = [fact for fact in chain[_MAX_FACTS:] if fact.change]
        yield report.summary
        yield from self._facts("Measured:", [*chain[:_MAX_FACTS], *trigger])
        yield from self._list("Inferred:", shared.reasoning(report))
        yield from self._rivals() if chain else self._gaps()

    def _ruled_out(self) -> Iterator[str]:
        yield from self._list("Ruled out:", self.report.ruled_out, "Nothing was ruled out.")
        yield from self._rivals()

    def _certainty(self) -> Iterator[str]:
        report = self.report
        if report.suspects:
            first = report.suspects[0]
            self.cited.update(first.evidence)
            yield (
                f"Confidence in {first.who} ({first.kind}) is {first.confidence}: "
                f"{_CONFIDENCE[first.confidence]}. [{shared.citation(first.evidence)}]"
            )
            if not first.measured:
                yield f"{first.who} has no telemetry, so this rests on what its callers saw."
        else:
            yield f"The verdict is {report.verdict}, with no suspect. {report.summary}"
        yield from self._rivals()
        yield from self._list("A second opinion:", shared.second_opinion(report))
        yield from self._gaps()

    def _actions(self) -> list[str]:
        actions = [
            one.model_copy(update={"text": f"{one.urgency.capitalize()}: {one.text}"})
            for one in self.report.actions
        ]
        return self._list("What to do:", actions, f"It advises nothing. {self.report.summary}")

    def _timeline(self) -> list[str]:
        clock = self.report.scope.clock
        moments = [
            one.model_copy(update={"text": f"{clock(one.time)} {one.text}"})
            for one in self.report.timeline
        ]
        return self._list("The timeline:", moments, f"It has no timeline. {self.report.summary}")

    def _changes(self) -> list[str]:
        report, services = self.report, self.names.named_in(self.question, plurals=False)
        facts = [fact for fact in report.evidence if fact.signal is Signal.CHANGE]
        if not (facts := [fact for fact in facts if not services or fact.who in services]):
            self.covered = False
            whose = f" of {listed(services)}" if services else ""
            return [f"The report has no record of changes{whose}, so there may have been some."]
        made = sorted((fact for fact in facts if fact.change), key=lambda fact: fact.onset or 0)
        triggers = {suspect.trigger for suspect in report.suspects}
        said = [
            Statement.citing(f"{f.who}: {f.statement}" + " (the trigger)" * (f.id in triggers), [f])
            for f in made
        ]
        ids = {fact.id for fact in made}
        cleared = [one for one in report.ruled_out if ids.intersection(one.evidence)]
        lines = self._list("Changes:", said) or self._facts("No change was seen:", facts)
        return lines + self._list("Ruled out:", cleared)

    def _other(self) -> list[str]:
        facts = facts_about(self.question, self.report, self.names)[:_MAX_FACTS]
        self.covered = bool(facts)
        lines = self._facts("On that, the report has:", facts, "The report does not cover that.")
        return [*lines, f"Its conclusion: {self.report.summary}"]

    def _evidence(self) -> Iterator[str]:
        known, wanted = {fact.id: fact for fact in self.report.evidence}, ids_in(self.question)
        for fact in (known[id_] for id_ in wanted if id_ in known):
            self.cited.add(fact.id)
            yield from [*self._in_full(fact), ""]
        if missing := [id_ for id_ in wanted if id_ not in known]:
            self.covered = bool(self.cited)
            has = shared.citation(list(known)) or "no evidence"
            yield f"There is no {listed(missing)}: the report has {has}."

    def _in_full(self, fact: Evidence) -> Iterator[str]:
        clock = self.report.scope.clock
        yield f"{fact.id} {fact.who}: {fact.statement}"
        figures = [
            f"{quantity(value, fact.unit)} {when}"
            for when, value in (("before", fact.before), ("during", fact.during))
            if value is not None and not fact.change
        ]
        figures += ["estimated from a sample"] * fact.estimated
        chart = shared.sparkline(fact.curve, _CHART_WIDTH)
        rows = {
            "Figures": ", ".join([*figures, shared.state(fact)]),
            "Labels": ", ".join(f"{key} {value}" for key, value in fact.labels.items()),
            "Chart": chart
            and fact.curve
            and f"{clock(fact.curve.start)} {chart} {clock(fact.curve.end)}",
            "Example": fact.pattern and one_line(fact.pattern.example),
            "Traces": " ".join(fact.trace_ids),
            "Query": re.sub(r"\s*\n\s*", " ", fact.query),
            "Note": fact.model_written and "A model wrote this query.",
        }
        yield from (f"    {name:<8}{value}" for name, value in rows.items() if value)
