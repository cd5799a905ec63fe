"""What a model is shown of the evidence, and the check on what it says about it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel

from opsagent.agents.prompts import prompt_for
from opsagent.agents.skills import Skills
from opsagent.analysis.service_names import ServiceNames
from opsagent.diagnosis.factcheck import fault_in
from opsagent.domain.events import Context, SentenceDropped, SkillsGiven
from opsagent.domain.evidence import Evidence, Statement
from opsagent.domain.scope import Scope
from opsagent.llm.chat import Prompt, estimated_tokens
from opsagent.util.text import one_line

_ID = r"(?<![A-Za-z0-9_-])E\d{1,3}(?![A-Za-z0-9_-])"
_CITATION = re.compile(rf"\s*[\[(（]\s*{_ID}(?:\s*[,，、;–]\s*{_ID})*\s*[\])）]")
_QUESTION_CHARACTERS = 400


class Sentence(BaseModel):
    """As a model writes it: unchecked."""

    text: str
    evidence: list[str] = []


def opening(question: str, scope: Scope) -> str:
    return f"Question: {one_line(question, _QUESTION_CHARACTERS)}\nWindow: {scope.describe()}"


def fitted(lines: Iterable[str], tokens: int) -> list[str]:
    """The first lines, as many as fit."""
    kept = []
    for line in lines:
        if (tokens := tokens - estimated_tokens([line])) < 0:
            break
        kept.append(line)
    return kept


@dataclass
class Briefing:
    """One role's view. Its ids are its own, so it can cite only what it was shown."""

    role: str
    scope: Scope
    names: ServiceNames
    context: Context
    shown: dict[str, Evidence] = field(default_factory=dict)
    private: list[str] = field(default_factory=list)  # raw lines that it must not pass on

    def prompt(self, text: str, skills: Skills, about: str, tokens: int) -> Prompt:
        chosen = skills.choose(self.role, about, tokens)
        if chosen:
            self.context.emit(SkillsGiven(self.role, tuple(skill.name for skill in chosen)))
        return prompt_for(self.role, text, [skill.text for skill in chosen])

    def digest(self, facts: Iterable[Evidence], tokens: int) -> list[str]:
        """A line a fact, with templates and counts but no example line and no sample."""
        lines = []
        for fact in facts:
            alias = self.alias(fact) or f"E{len(self.shown) + 1}"
            state = "ABNORMAL" if fact.abnormal else "normal"
            line = f"{alias} {fact.service} {state}: {fact.statement}"
            if (tokens := tokens - estimated_tokens([line])) < 0:
                break
            self.shown[alias] = fact
            lines.append(line)
        return lines

    def alias(self, fact: Evidence) -> str | None:
        return next((alias for alias, known in self.shown.items() if known.id == fact.id), None)

    def quoted(self, statements: Iterable[Statement]) -> list[str]:
        """Another role's sentences, where all that they cite has been shown here."""
        aliases = {fact.id: alias for alias, fact in self.shown.items()}
        return [
            f"{one.by or 'code'}: {one.text} [{', '.join(aliases[id_] for id_ in one.evidence)}]"
            for one in statements
            if aliases.keys() >= set(one.evidence)
        ]

    def checked(self, sentence: Sentence, *, advice: bool = False) -> Statement | None:
        """None, and counted, where the evidence that it cites does not bear it out."""
        raw = one_line(self.context.mask(sentence.text))
        aliases = re.findall(_ID, " ".join([*sentence.evidence, raw]))
        # Ids that are part of the sentence would mean nothing under the report's numbering.
        text = re.sub(_ID, "the evidence", _CITATION.sub("", raw)).replace("`", "")
        cited = [self.shown[alias] for alias in dict.fromkeys(aliases) if alias in self.shown]
        if unknown := [alias for alias in aliases if alias not in self.shown]:
            fault: str | None = f"there is no evidence {unknown[0]}"
        elif any(line in text and not _in_evidence(line, cited) for line in self.private):
            fault = "it repeats a raw log line"
        else:
            fault = fault_in(text, cited, self.scope, self.names, advice=advice)
        if fault:
            self.drop(raw, fault)
            return None
        return Statement(text=text, evidence=tuple(fact.id for fact in cited), by=self.role)

    def drop(self, text: str, reason: str) -> None:
        self.context.emit(SentenceDropped(self.role, one_line(text, 600), reason))


def _in_evidence(line: str, cited: Sequence[Evidence]) -> bool:
    return any(line in fact.statement for fact in cited)
