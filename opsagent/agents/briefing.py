"""What one role's model is shown of the evidence, and the check of its sentences against that."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel

from opsagent.agents.evidence import has_peak, is_far_from
from opsagent.agents.skills import Skills, build_prompt
from opsagent.analysis.service_names import ServiceNames
from opsagent.diagnosis.factcheck import find_problem
from opsagent.domain.diagnosis import Suspect
from opsagent.domain.events import Context, Dropped, SentenceDropped, SkillsGiven
from opsagent.domain.evidence import Evidence, Statement
from opsagent.domain.report import DiagnosedFindings
from opsagent.domain.scope import Scope
from opsagent.domain.signals import DETAILS, Subtype
from opsagent.llm.chat import Prompt, estimated_tokens
from opsagent.util.text import one_line
from opsagent.util.units import counted, listed

_MAX_QUESTION_LENGTH = 400
_MAX_SUSPECTS = 3
_MAX_CALLEES = 12
_SUSPICIOUS_FACTOR = _MIN_SUSPICIOUS_EVENTS = 10

_FACT_ID = r"(?<![A-Za-z0-9_-])E\d{1,3}(?![A-Za-z0-9_-])"
_CITATION = re.compile(rf"\s*[\[(（]\s*{_FACT_ID}(?:\s*[,，、;–]\s*{_FACT_ID})*\s*[\])）]")


class Sentence(BaseModel):
    """A sentence as the model wrote it, not yet checked."""

    text: str
    evidence: list[str] = []


def question_header(question: str, scope: Scope) -> str:
    """Return the first lines of a request to the model: the question and the window."""
    return f"Question: {one_line(question, _MAX_QUESTION_LENGTH)}\nWindow: {scope.describe()}"


def suspect_lines(suspects: Sequence[Suspect], scope: Scope) -> list[str]:
    """Describe the first suspects to a model."""
    return [
        f"Suspect {rank}: {suspect.service}, {suspect.kind}, {suspect.confidence} confidence"
        + (f", from {scope.clock(suspect.onset)}" if suspect.onset else "")
        + (f", called by way of {' > '.join(suspect.path[:-1])}" if suspect.path else "")
        for rank, suspect in enumerate(suspects[:_MAX_SUSPECTS], 1)
    ]


def call_lines(case: DiagnosedFindings, tokens: int) -> list[str]:
    """Say whom each service in trouble calls, so that a model can tell a victim from its cause."""
    abnormal = (fact.service for fact in case.evidence if fact.abnormal)
    troubled = dict.fromkeys([*(s.service for s in case.suspects), *case.scope.services, *abnormal])
    lines = (
        f"{service} calls: {listed(callees, _MAX_CALLEES)}"
        for service in troubled
        if (callees := sorted({call.callee for call in case.calls if call.caller == service}))
    )
    return lines_that_fit(lines, tokens)


def lines_that_fit(lines: Iterable[str], tokens: int) -> list[str]:
    """Return the first lines that together fit in `tokens`."""
    kept = []
    for line in lines:
        if (tokens := tokens - estimated_tokens([line])) < 0:
            break
        kept.append(line)
    return kept


def state_of(fact: Evidence) -> str:
    """Return the word that tells a model how code judged a fact. `normal` must be true."""
    if fact.change:
        return "change"
    if fact.abnormal:
        return "ABNORMAL"
    if fact.routine:
        return "excused"
    if fact.subtype is Subtype.LOOKED_UP:
        return "found"
    before, during = fact.before or 0, fact.during or 0
    is_enough = not fact.counts or fact.counts.count >= _MIN_SUSPICIOUS_EVENTS
    if is_enough and 0 < _SUSPICIOUS_FACTOR * before <= during:
        return "SUSPICIOUS"
    return "unclear" if is_far_from(before, during) or has_peak(fact) else "normal"


def is_notable(fact: Evidence) -> bool:
    """Return whether a fact is worth showing to a model, whichever service it is about."""
    return state_of(fact) != "normal" or fact.subtype in DETAILS


@dataclass
class Briefing:
    """The facts shown to one role, under ids of its own so that it can cite no others."""

    role: str
    scope: Scope
    names: ServiceNames
    context: Context
    shown: dict[str, Evidence] = field(default_factory=dict)
    private: list[str] = field(default_factory=list)  # log lines that it must not repeat
    question: str = ""

    def prompt(self, text: str, skills: Skills, topic: str, tokens: int) -> Prompt:
        """Return the role's prompt, with the skills that match `topic` and fit in `tokens`."""
        chosen = skills.choose(self.role, topic, tokens)
        if chosen:
            self.context.emit(SkillsGiven(self.role, tuple(skill.name for skill in chosen)))
        return build_prompt(self.role, text, [skill.text for skill in chosen])

    def digest(self, facts: Sequence[Evidence], tokens: int) -> list[str]:
        """Return a line for each fact that fits, and one that counts the rest."""
        lines = []
        for fact in facts:
            alias = self.alias(fact) or f"E{len(self.shown) + 1}"
            line = f"{alias} {fact.service} {state_of(fact)}: {fact.statement}{_cut_out(fact)}"
            if (tokens := tokens - estimated_tokens([line])) < 0:
                break
            self.shown[alias] = fact
            lines.append(line)
        if rest := facts[len(lines) :]:
            abnormal = sum(fact.abnormal for fact in rest)
            lines.append(f"({counted(len(rest), 'more fact')} not shown, {abnormal} abnormal)")
        return lines

    def alias(self, fact: Evidence) -> str | None:
        return next((alias for alias, known in self.shown.items() if known.id == fact.id), None)

    def quoted(self, statements: Iterable[Statement]) -> list[str]:
        """Format other roles' statements, but only those whose evidence has all been shown."""
        aliases = {fact.id: alias for alias, fact in self.shown.items()}
        return [
            f"{s.by or 'code'}: {s.text} [{', '.join(aliases[id_] for id_ in s.evidence)}]"
            for s in statements
            if aliases.keys() >= set(s.evidence)
        ]

    def checked(self, sentence: Sentence, kind: Dropped = "sentence") -> Statement | None:
        """Return the sentence as a statement if its evidence supports it, or else drop it."""
        raw = one_line(sentence.text)
        aliases = re.findall(_FACT_ID, " ".join([*sentence.evidence, raw]))
        # Remove ids from the text, because the report numbers its evidence differently.
        text = re.sub(_FACT_ID, "the evidence", _CITATION.sub("", raw)).replace("`", "")
        cited = [self.shown[alias] for alias in dict.fromkeys(aliases) if alias in self.shown]
        if unknown := [alias for alias in aliases if alias not in self.shown]:
            fault: str | None = f"there is no evidence {unknown[0]}"
        elif any(line in text and not _in_evidence(line, cited) for line in self.private):
            fault = "it repeats a raw log line"
        else:
            advice = kind == "action"
            fault = find_problem(
                text, cited, self.scope, self.names, advice=advice, question=self.question
            )
        if fault:
            self.drop(raw, fault, kind)
            return None
        return Statement(text=text, evidence=tuple(fact.id for fact in cited), by=self.role)

    def drop(self, text: str, reason: str, kind: Dropped = "sentence") -> None:
        self.context.emit(SentenceDropped(self.role, one_line(text, 600), reason, kind))


def _cut_out(fact: Evidence) -> str:
    """Return an example of a pattern that is too long to be quoted whole in its statement."""
    is_cut = fact.pattern and "…" in fact.statement and fact.pattern.message not in fact.statement
    return f'; one of them: "{fact.pattern.message}"' if fact.pattern and is_cut else ""


def _in_evidence(line: str, cited: Sequence[Evidence]) -> bool:
    return any(line in fact.statement for fact in cited)
