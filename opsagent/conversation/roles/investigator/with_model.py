"""A model answers a free question about the report. What fails its check is left out."""

from collections.abc import Iterable
from dataclasses import dataclass

from pydantic import BaseModel, Field

from opsagent.agents.tool_loop import Briefing, Sentence
from opsagent.conversation.roles.investigator.case import LastReport, citing
from opsagent.conversation.roles.investigator.finding import facts_about
from opsagent.conversation.roles.investigator.reading import ids_in
from opsagent.conversation.roles.investigator.recalling import provenance
from opsagent.conversation.turn import ModelHandoff, RoleReply, Turn
from opsagent.conversation.voice import RoleModel, RoleTool
from opsagent.diagnosis.factcheck import blamed_services
from opsagent.domain.answer import Outcome, Role
from opsagent.domain.diagnosis import Verdict
from opsagent.domain.evidence import Evidence, Statement
from opsagent.domain.report import Report
from opsagent.errors import ToolRefusedError
from opsagent.llm.chat import estimated_tokens
from opsagent.render import shared
from opsagent.util.units import counted

_MAX_SENTENCES, _MAX_FOUND = 4, 8


class _ReportReply(ModelHandoff):
    answer: list[Sentence] = Field(json_schema_extra={"maxItems": _MAX_SENTENCES})


class _EvidenceSearch(BaseModel):
    words: str = Field(description="A service, a signal, or both")


class _EvidenceIds(BaseModel):
    ids: str = Field(description="Such as: E3, E7")


def explained(turn: Turn, voice: RoleModel, case: LastReport, by_rules: RoleReply) -> RoleReply:
    report = case.report
    examples = [fact.pattern.example for fact in report.evidence if fact.pattern]
    briefing = Briefing(
        Role.INVESTIGATOR.value, report.scope, case.names(turn), turn.context, private=examples
    )
    reader = _ReportTools(report, briefing)
    opening = reader.opening(turn.question, voice.room)
    if not (said := voice.consult(turn.question, opening, _ReportReply, reader.tools())):
        return by_rules
    sentences = said.answer[:_MAX_SENTENCES]
    kept = [one for one in map(briefing.checked, sentences) if one and reader.agrees(one)]
    if dropped := len(sentences) - len(kept):
        turn.context.note_gap(
            f"Left out {counted(dropped, 'sentence')} of the model's as unsupported."
        )
    if not kept:
        part = by_rules.part
        if said.handoff and part.outcome is Outcome.NOT_COVERED:
            part = part.model_copy(update={"outcome": Outcome.HANDED_OFF, "text": ""})
        return RoleReply(part, said.handoff)
    cited = {id_ for one in kept for id_ in one.evidence}
    text = " ".join(f"{one.text} [{shared.citation(one.evidence)}]" for one in kept)
    worded = {
        "text": f"{text}\n{provenance(report)}",
        "outcome": Outcome.ANSWERED,
        "by_model": True,
        "citations": citing(fact for fact in report.evidence if fact.id in cited),
    }
    return RoleReply(by_rules.part.model_copy(update=worded), said.handoff)


@dataclass(frozen=True)
class _ReportTools:
    """Shows the evidence under the report's own ids, which the person has seen."""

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
        lines += [f"Suspect: {shared.describe(one)}" for one in report.suspects[:3]]
        lines.append("Evidence:")
        found = facts_about(question, report, self.briefing.names)[:_MAX_FOUND]
        for fact in {fact.id: fact for fact in (*found, *shared.chain(report))}.values():
            if estimated_tokens([*lines, _line(fact)]) > tokens:
                break
            lines += self._shown([fact])
        return "\n".join(lines)

    def agrees(self, sentence: Statement) -> bool:
        """The diagnosis is code's, so a sentence may not blame another service."""
        report = self.report
        leads = report.suspects[:1] if report.verdict is Verdict.INCIDENT else report.suspects
        triggers = {one.trigger for one in leads}
        at_fault = {one.who for one in (*leads, *report.elsewhere)}
        at_fault |= {fact.who for fact in report.evidence if fact.id in triggers}
        if others := blamed_services(sentence.text, self.briefing.names) - at_fault:
            self.briefing.drop(sentence.text, f"the report does not blame {min(others)}")
        return not others

    def _shown(self, facts: Iterable[Evidence]) -> list[str]:
        some = {fact.id: fact for fact in facts}
        self.briefing.shown |= some
        return [_line(fact) for fact in some.values()]

    def _search(self, asked: _EvidenceSearch) -> list[str]:
        return self._shown(facts_about(asked.words, self.report, self.briefing.names)[:_MAX_FOUND])

    def _read(self, asked: _EvidenceIds) -> list[str]:
        report, ids = self.report, set(ids_in(asked.ids))
        if not (lines := self._shown(fact for fact in report.evidence if fact.id in ids)):
            raise ToolRefusedError("The report has no such evidence.", "Try search_report.")
        for title, some in (("Inferred", report.inferences), ("Ruled out", report.ruled_out)):
            lines += [f"{title}: {one.text}" for one in some if ids.intersection(one.evidence)]
        return lines


def _line(fact: Evidence) -> str:
    return f"{fact.id} {fact.who} {'ABNORMAL' if fact.abnormal else 'normal'}: {fact.statement}"
