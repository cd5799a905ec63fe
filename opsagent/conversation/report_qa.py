"""Answers questions about the last report, by rules or with a model. No source is queried."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel, Field

from opsagent.agents.briefing import Briefing, Sentence, state_of
from opsagent.analysis.service_names import ServiceNames
from opsagent.conversation.last_report import LastReport, Topic, ids_in, signals_in
from opsagent.conversation.proposed_cause import details_of, judge, names_a_component
from opsagent.conversation.state import ModelHandoff, RoleModel, RoleReply, RoleTool, Turn
from opsagent.diagnosis.factcheck import blamed_services
from opsagent.domain.answer import Citation, Outcome, Part, Role
from opsagent.domain.diagnosis import Confidence, Verdict
from opsagent.domain.evidence import Evidence, Statement
from opsagent.domain.report import Action, Report, Urgency
from opsagent.domain.signals import Signal, Subtype
from opsagent.errors import ToolRefusedError
from opsagent.llm.chat import estimated_tokens
from opsagent.render import shared
from opsagent.util.text import one_line
from opsagent.util.units import MINUTE, counted, listed, quantity

_KEYWORD = re.compile(
    r"\b(?!wh|were|with|from|have|could|might|about|service|stayed|near|until|much"
    r"|th(?:at|is|e))[a-z]{4,}"
)

_MAX_FACTS, _CHART_WIDTH = 6, 40
_CONFIDENCE_REASONS = {
    Confidence.HIGH: "its own signals are strong, its start is dated, and no rival comes close",
    Confidence.MEDIUM: "it leads, but its signals, its dating or its lead fall short of clear",
    Confidence.LOW: "its signals are weak, or another suspect fits about as well",
}

_MAX_SENTENCES, _MAX_SEARCH_RESULTS = 4, 8


def answer_by_rules(topic: Topic, part: Part, report: Report, names: ServiceNames) -> Part:
    answers = _ReportAnswers(report, part.question, names)
    lines = list(answers.lines(topic))
    return part.model_copy(
        update={
            "text": "\n".join([*lines, _provenance(report)]),
            "outcome": Outcome.ANSWERED if answers.covered else Outcome.NOT_COVERED,
            "citations": cite_facts(fact for fact in report.evidence if fact.id in answers.cited),
        }
    )


def answer_with_model(
    turn: Turn, role_model: RoleModel, last: LastReport, topic: Topic, by_rules: RoleReply
) -> RoleReply:
    """Let the model answer a free question. Sentences that fail the fact check are dropped."""
    report = last.report
    examples = [fact.pattern.example for fact in report.evidence if fact.pattern]
    briefing = Briefing(
        Role.INVESTIGATOR.value,
        report.scope,
        last.names(turn),
        turn.context,
        private=examples,
        question=turn.question,
    )
    tools = _ReportTools(report, briefing)
    opening = tools.opening(turn.question, role_model.max_prompt_tokens)
    if not (reply := role_model.consult(turn.question, opening, _ReportReply, tools.tools())):
        return by_rules
    sentences = reply.answer[:_MAX_SENTENCES]
    kept = [
        sentence
        for sentence in map(briefing.checked, sentences)
        if sentence and tools.blames_only_suspects(sentence)
    ]
    if dropped := len(sentences) - len(kept):
        turn.context.note_gap(
            f"Left out {counted(dropped, 'sentence')} of the model's as unsupported."
        )
    if not kept:
        part = by_rules.part
        if reply.handoff and part.outcome is Outcome.NOT_COVERED:
            part = part.model_copy(update={"outcome": Outcome.HANDED_OFF, "text": ""})
        return RoleReply(part, reply.handoff)
    cited = {id_ for sentence in kept for id_ in sentence.evidence}
    text = " ".join(f"{sentence.text} [{shared.citation(sentence.evidence)}]" for sentence in kept)
    if topic is Topic.PROPOSED_CAUSE:  # yes or no is for code to say
        judged = judge(turn.question, report, briefing.names)
        text = "\n".join([*(judgement.text for judgement in judged), text])
    update = {
        "text": f"{text}\n{_provenance(report)}",
        "outcome": Outcome.ANSWERED,
        "by_model": True,
        "citations": cite_facts(fact for fact in report.evidence if fact.id in cited),
    }
    return RoleReply(by_rules.part.model_copy(update=update), reply.handoff)


def cite_facts(facts: Iterable[Evidence]) -> tuple[Citation, ...]:
    return tuple(
        Citation(kind="evidence", text=f"{f.id} {f.who}: {f.statement}", id=f.id, query=f.query)
        for f in facts
    )


def with_citation(statement: Statement) -> str:
    return statement.text + (
        f" [{shared.statement_citation(statement)}]" if statement.evidence else ""
    )


@dataclass
class _ReportAnswers:
    """Writes the answer for each topic, and records which facts it cited."""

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
            Topic.LOGGED_BEFORE: self._logged_before,
            Topic.TIMELINE: self._timeline,
            Topic.ACTIONS: self._actions,
            Topic.PREVENTION: self._prevention,
            Topic.PROPOSED_CAUSE: self._proposed_cause,
            Topic.IMPACT: self._impact,
            Topic.GAPS: lambda: self._gaps("It notes nothing that it could not see."),
            Topic.SUMMARY: lambda: [report.summary],
            Topic.OTHER: self._other,
        }[topic]()

    def _list(self, title: str, statements: Sequence[Statement], otherwise: str = "") -> list[str]:
        self.cited.update(id_ for item in statements for id_ in item.evidence)
        if not statements:
            return [otherwise] if otherwise else []
        return [title, *(f"- {with_citation(item)}" for item in statements)]

    def _facts(self, title: str, facts: Sequence[Evidence], otherwise: str = "") -> list[str]:
        statements = [Statement.citing(f"{fact.who}: {fact.statement}", [fact]) for fact in facts]
        return self._list(title, statements, otherwise)

    def _gaps(self, otherwise: str = "") -> list[str]:
        return self._list(
            "Not seen:", [Statement(text=g.text) for g in self.report.gaps], otherwise
        )

    def _rivals(self) -> list[str]:
        rivals = shared.other_suspects(self.report)
        statements = [
            Statement(text=shared.describe_suspect(rival), evidence=rival.evidence)
            for rival in rivals
        ]
        return self._list("Still possible:", statements)

    def _reasons(self) -> Iterator[str]:
        report = self.report
        chain = shared.key_evidence(report)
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
                f"{_CONFIDENCE_REASONS[first.confidence]}. [{shared.citation(first.evidence)}]"
            )
            if not first.measured:
                yield f"{first.who} has no telemetry, so this rests on what its callers saw."
        else:
            yield f"The verdict is {report.verdict}, with no suspect. {report.summary}"
        yield from self._rivals()
        yield from self._list("A second opinion:", shared.second_opinion(report))
        yield from self._gaps()

    def _actions(self) -> list[str]:
        actions = list(map(_with_urgency, self.report.actions))
        return self._list("What to do:", actions, f"It advises nothing. {self.report.summary}")

    def _prevention(self) -> Iterator[str]:
        report = self.report
        if not report.suspects:
            self.covered = False
            yield f"The report found no cause, so it cannot say what to prevent. {report.summary}"
            return
        yield f"What happened: {report.summary}"
        if report.verdict is not Verdict.INCIDENT:
            yield "That cause is not confirmed, so neither is this advice."
        lasting = [action for action in report.actions if action.urgency is Urgency.LATER]
        yield from self._list("To keep it from happening again:", lasting)
        others = [_with_urgency(action) for action in report.actions if action not in lasting]
        yield from self._list("To remove the cause:", others)
        fixes = [Statement(text=f"{past.id}: {past.fix}") for past in report.similar if past.fix]
        yield from self._list("What fixed similar incidents:", fixes)

    def _proposed_cause(self) -> Iterator[str]:
        judged = judge(self.question, self.report, self.names)
        self.covered = any(judgement.facts for judgement in judged)
        for judgement in judged:
            yield from self._facts(judgement.text, judgement.facts[:_MAX_FACTS], judgement.text)
        yield f"The report's conclusion: {self.report.summary}"

    def _impact(self) -> Iterator[str]:
        report = self.report
        yield from self._list("The impact:", report.impact, "It shows no impact.")
        spread = "It names no tenant, region, route or version that holds the harm."
        held = details_of(report, Subtype.BREAKDOWN)
        yield from self._facts("Who has the harm:", held, spread if report.impact else "")

    def _timeline(self) -> list[str]:
        clock = self.report.scope.clock
        moments = [
            moment.model_copy(update={"text": f"{clock(moment.time)} {moment.text}"})
            for moment in self.report.timeline
        ]
        return self._list("The timeline:", moments, f"It has no timeline. {self.report.summary}")

    def _changes(self) -> list[str]:
        report, services = self.report, self.names.named_in(self.question, plurals=False)
        facts = [fact for fact in report.evidence if fact.signal is Signal.CHANGE]
        rare = [
            f for f in details_of(report, Subtype.RARE_LINE) if not services or f.who in services
        ]
        logged = self._facts("Rare lines, which may mark a change:", rare)
        if not (facts := [fact for fact in facts if not services or fact.who in services]):
            self.covered = bool(logged)
            suffix = f" of {listed(services)}" if services else ""
            text = f"The report has no record of changes{suffix}, so there may have been some."
            return [*logged, text]
        changes = sorted((fact for fact in facts if fact.change), key=lambda fact: fact.onset or 0)
        triggers = {suspect.trigger for suspect in report.suspects}
        statements = [
            Statement.citing(f"{f.who}: {f.statement}" + " (the trigger)" * (f.id in triggers), [f])
            for f in changes
        ]
        ids = {fact.id for fact in changes}
        cleared = [item for item in report.ruled_out if ids.intersection(item.evidence)]
        lines = self._list("Changes:", statements) or self._facts("No change was seen:", facts)
        return lines + logged + self._list("Ruled out:", cleared)

    def _logged_before(self) -> list[str]:
        report, clock = self.report, self.report.scope.clock
        if rare := details_of(report, Subtype.RARE_LINE):
            return self._facts("Just before, and not otherwise, this was logged:", rare)
        self.covered = False
        if not (report.suspects and (onset := report.suspects[0].onset)):
            return ["The report dates no trouble, so it cannot say what came before."]
        between = f"from {clock(onset - 5 * MINUTE)} to {clock(onset)}"
        return [
            f"The report has no rare line from before {clock(onset)}. For the ordinary ones, ask: "
            f"show the last 20 log lines of {report.suspects[0].who} {between}"
        ]

    def _other(self) -> Iterable[str]:
        if names_a_component(self.question):  # its clients' facts must not pass for its own
            return self._proposed_cause()
        facts = _facts_about(self.question, self.report, self.names)[:_MAX_FACTS]
        self.covered = bool(facts)
        lines = self._facts("On that, the report has:", facts, "The report does not cover that.")
        hint = [] if facts else ['To look at the present instead, add "now".']
        return [*lines, f"Its conclusion: {self.report.summary}", *hint]

    def _evidence(self) -> Iterator[str]:
        known, wanted = {fact.id: fact for fact in self.report.evidence}, ids_in(self.question)
        for fact in (known[id_] for id_ in wanted if id_ in known):
            self.cited.add(fact.id)
            yield from [*self._details(fact), ""]
        if missing := [id_ for id_ in wanted if id_ not in known]:
            self.covered = bool(self.cited)
            has = shared.citation(list(known)) or "no evidence"
            yield f"There is no {listed(missing)}: the report has {has}."

    def _details(self, fact: Evidence) -> Iterator[str]:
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


class _ReportReply(ModelHandoff):
    answer: list[Sentence] = Field(json_schema_extra={"maxItems": _MAX_SENTENCES})


class _EvidenceSearch(BaseModel):
    words: str = Field(description="A service, a signal, or both")


class _EvidenceIds(BaseModel):
    ids: str = Field(description="Such as: E3, E7")


@dataclass(frozen=True)
class _ReportTools:
    """The model's tools for reading the report. Facts keep the ids that the user has seen."""

    report: Report
    briefing: Briefing

    def tools(self) -> list[RoleTool]:
        return [
            RoleTool(
                "search_report", "Finds evidence in the report.", _EvidenceSearch, self._search
            ),
            RoleTool(
                "read_evidence",
                "Gives evidence, and what follows from it.",
                _EvidenceIds,
                self._read,
            ),
        ]

    def opening(self, question: str, tokens: int) -> str:
        report = self.report
        lines = [f"Window: {report.scope.describe()}", f"Verdict: {report.verdict}"]
        lines += [f"Suspect: {shared.describe_suspect(suspect)}" for suspect in report.suspects[:3]]
        lines.append("Evidence:")
        relevant = _facts_about(question, report, self.briefing.names)[:_MAX_SEARCH_RESULTS]
        for fact in {fact.id: fact for fact in (*relevant, *shared.key_evidence(report))}.values():
            if estimated_tokens([*lines, _fact_line(fact)]) > tokens:
                break
            lines += self._shown([fact])
        return "\n".join(lines)

    def blames_only_suspects(self, sentence: Statement) -> bool:
        """Check that the sentence blames no service other than those that the diagnosis does."""
        report = self.report
        leads = report.suspects[:1] if report.verdict is Verdict.INCIDENT else report.suspects
        triggers = {suspect.trigger for suspect in leads}
        at_fault = {suspect.who for suspect in (*leads, *report.elsewhere)}
        at_fault |= {fact.who for fact in report.evidence if fact.id in triggers}
        if others := blamed_services(sentence.text, self.briefing.names) - at_fault:
            self.briefing.drop(sentence.text, f"the report does not blame {min(others)}")
        return not others

    def _shown(self, facts: Iterable[Evidence]) -> list[str]:
        by_id = {fact.id: fact for fact in facts}
        self.briefing.shown |= by_id
        return [_fact_line(fact) for fact in by_id.values()]

    def _search(self, arguments: _EvidenceSearch) -> list[str]:
        return self._shown(
            _facts_about(arguments.words, self.report, self.briefing.names)[:_MAX_SEARCH_RESULTS]
        )

    def _read(self, arguments: _EvidenceIds) -> list[str]:
        report, ids = self.report, set(ids_in(arguments.ids))
        if not (lines := self._shown(fact for fact in report.evidence if fact.id in ids)):
            raise ToolRefusedError("The report has no such evidence.", "Try search_report.")
        for title, statements in (("Inferred", report.inferences), ("Ruled out", report.ruled_out)):
            lines += [
                f"{title}: {item.text}" for item in statements if ids.intersection(item.evidence)
            ]
        return lines


def _facts_about(words: str, report: Report, names: ServiceNames) -> list[Evidence]:
    """Return the facts that the words match, with the first suspect's and abnormal ones first."""
    services, signals = names.named_in(words, plurals=False), signals_in(words)
    facts = [fact for fact in report.evidence if not services or fact.who in services]
    if signals:
        facts = [fact for fact in facts if fact.signal in signals]
    else:
        matching = [f for f in facts if _keywords(words) & _keywords(f"{f.signal} {f.statement}")]
        facts = matching or (facts if services else [])
    first = [suspect.who for suspect in report.suspects[:1]] or report.scope.services
    return sorted(facts, key=lambda fact: (fact.who not in first, not fact.abnormal))


def _with_urgency(action: Action) -> Action:
    return action.model_copy(update={"text": f"{action.urgency.capitalize()}: {action.text}"})


def _keywords(text: str) -> set[str]:
    return set(_KEYWORD.findall(text.lower()))


def _provenance(report: Report) -> str:
    """Say which report an answer is from, as a conversation may be resumed days later."""
    return f"From {report.id or 'the report'} on {report.scope.describe()}."


def _fact_line(fact: Evidence) -> str:
    return f"{fact.id} {fact.who} {state_of(fact)}: {fact.statement}"
