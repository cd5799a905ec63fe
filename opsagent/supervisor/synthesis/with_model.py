"""Lets a model word the summary. Each part that fails its check leaves the rule-made one."""

from dataclasses import replace

from pydantic import BaseModel, Field

from opsagent.agents.briefing import Briefing, Sentence, fitted, opening
from opsagent.agents.prompts import prompt_text
from opsagent.agents.skills import Skills
from opsagent.analysis.claims.blame import (
    DENIES,
    HEDGES,
    asserted_causes,
    opens_with_a_denial,
    shows,
)
from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.casefile import Casefile, Summary
from opsagent.domain.context import Context
from opsagent.domain.diagnosis import Verdict
from opsagent.domain.errors import ModelError
from opsagent.domain.evidence import Gap, Statement
from opsagent.domain.report import Action, Urgency
from opsagent.domain.units import listed
from opsagent.llm.chat import Question, estimated_tokens, user
from opsagent.llm.session import Session

ROLE = "summary"
_MOST_FACTS = 20


class _Answer(BaseModel):
    conclusion: Sentence
    agreement: list[Sentence] = Field(default=[], json_schema_extra={"maxItems": 2})
    actions: list[Sentence] = Field(default=[], json_schema_extra={"maxItems": 3})
    second_opinion: Sentence | None = None


def sum_up_with_model(
    case: Casefile,
    by_rules: Summary,
    session: Session,
    skills: Skills,
    names: ServiceNames,
    context: Context,
) -> Summary:
    names = names.including([fact.service for fact in case.evidence if not fact.model_written])
    briefing = Briefing(ROLE, case.scope, names, context)
    try:
        question = _question(case, by_rules, briefing, skills, session.room)
        answer = session.answer(question, _Answer, context, last=True)
    except ModelError as error:
        return replace(by_rules, gaps=(Gap.of_model(ROLE, error),))
    conclusion = briefing.checked(answer.conclusion)
    second_opinion = briefing.checked(answer.second_opinion) if answer.second_opinion else None
    if conclusion and not _agrees(conclusion, case, names):
        if second_opinion:
            briefing.drop(conclusion.text, "it does not give the diagnosis")
        conclusion, second_opinion = None, second_opinion or conclusion
    agreement = tuple(filter(None, map(briefing.checked, answer.agreement[:2])))
    # Advice that follows from another diagnosis would mislead beside this one.
    actions = _actions(answer, by_rules, briefing) if conclusion else by_rules.actions
    return replace(
        by_rules,
        models_conclusion=_with_failures(conclusion, case) if conclusion else None,
        second_opinion=second_opinion,
        inferences=(*by_rules.inferences, *agreement),
        actions=actions,
    )


def _question(
    case: Casefile, by_rules: Summary, briefing: Briefing, skills: Skills, room: int
) -> Question:
    facts = [fact for fact in case.evidence if not fact.model_written]
    about = [case.question, case.diagnosis.verdict, *(f.statement for f in facts if f.abnormal)]
    prompt = briefing.prompt(prompt_text(ROLE), skills, " ".join(about), room // 8)
    lines = [opening(case.question, case.scope), f"Verdict: {case.diagnosis.verdict}"]
    lines += [
        f"Suspect {rank}: {one.service}, {one.kind}, {one.confidence} confidence"
        for rank, one in enumerate(case.diagnosis.suspects[:3], 1)
    ]
    lines += [f"Elsewhere: {one.service}, {one.kind}" for one in case.diagnosis.elsewhere[:2]]
    lines += [f"Failed branch: {task.agent} ({task.status})" for task in case.failed_tasks]
    lines.append("Evidence:")
    tokens = room - estimated_tokens(prompt.text, lines)
    cited = {id_ for one in (*case.notes, *by_rules.ruled_out[:2]) for id_ in one.evidence}
    facts.sort(key=lambda fact: not (fact.abnormal or fact.id in cited))
    lines += briefing.digest(facts[: max(_MOST_FACTS, room // 200)], tokens * 2 // 3)
    if findings := fitted(briefing.quoted(case.notes), tokens // 4):
        lines += ["Findings:", *findings]
    return Question(prompt, [user("\n".join(lines))])


def _agrees(conclusion: Statement, case: Casefile, names: ServiceNames) -> bool:
    """Whether it gives the code's verdict, and blames nothing but the first suspect's cause."""
    text, culprit = conclusion.text.lower(), case.culprit
    if case.diagnosis.verdict is Verdict.HEALTHY:
        return bool(DENIES.search(text)) and not any(asserted_causes(text))
    if not culprit or case.diagnosis.verdict is Verdict.INCONCLUSIVE:
        return bool(HEDGES.search(text))
    named = names.named_in(conclusion.text, plurals=False)
    own = [fact for fact in case.cited(culprit) if fact.id in conclusion.evidence]
    return (
        named[:1] == [culprit.service]
        and set(named) <= {culprit.service, *culprit.affects, *case.scope.services}
        and all(any(shows(fact, kind) for fact in own) for kind in asserted_causes(text))
        and bool(own)
        and not opens_with_a_denial(text)
    )


def _with_failures(conclusion: Statement, case: Casefile) -> Statement:
    unsaid = [task.agent for task in case.failed_tasks if task.agent not in conclusion.text]
    text = f"{conclusion.text.rstrip('.。')} ({listed(unsaid)} gave no result)."
    return conclusion.model_copy(update={"text": text}) if unsaid else conclusion


def _actions(answer: _Answer, by_rules: Summary, briefing: Briefing) -> tuple[Action, ...]:
    actions = {action.urgency: action for action in by_rules.actions}
    for sentence, urgency in zip(answer.actions, Urgency, strict=False):
        if checked := briefing.checked(sentence, advice=True):
            actions[urgency] = Action(**checked.model_dump(), urgency=urgency)
    return tuple(actions[urgency] for urgency in Urgency if urgency in actions)
