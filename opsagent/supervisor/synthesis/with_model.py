"""Lets a model word the summary. Each part that fails its check leaves the rule-made one."""

from dataclasses import replace

from pydantic import BaseModel, Field

from opsagent.agents.briefing import Briefing, Sentence, fitted, opening
from opsagent.agents.prompts import prompt_text
from opsagent.agents.skills import Skills
from opsagent.analysis.claims import blame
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
    dissent = [briefing.checked(answer.second_opinion)] if answer.second_opinion else []
    if conclusion and _dissents(conclusion, case, names):
        conclusion, dissent = None, [*dissent, conclusion]
    elif conclusion and not _gives_the_diagnosis(conclusion, case, names):
        briefing.drop(conclusion.text, "it does not give the diagnosis")
        conclusion = None
    agreement: list[Statement] = []
    for sentence in filter(None, map(briefing.checked, answer.agreement[:2])):
        if _blames_another(sentence, case, names):
            dissent.append(sentence)
        else:
            agreement.append(sentence)
    opinions = list(filter(None, dissent))
    for extra in opinions[1:]:
        briefing.drop(extra.text, "there is a second opinion already")
    # Advice that follows from another diagnosis would mislead, and a healthy system needs none.
    advises = conclusion and case.diagnosis.verdict is not Verdict.HEALTHY
    actions = _actions(answer, by_rules, briefing) if advises else by_rules.actions
    return replace(
        by_rules,
        models_conclusion=_with_failures(conclusion, case) if conclusion else None,
        second_opinion=opinions[0] if opinions else None,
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
    if findings := fitted(briefing.quoted([*by_rules.inferences, *case.notes]), tokens // 4):
        lines += ["Findings:", *findings]
    return Question(prompt, [user("\n".join(lines))])


def _blames_another(sentence: Statement, case: Casefile, names: ServiceNames) -> bool:
    culprit = {case.culprit.service} if case.culprit else set()
    return bool(blame.blamed_services(sentence.text, names) - culprit)


def _dissents(conclusion: Statement, case: Casefile, names: ServiceNames) -> bool:
    is_incident = case.diagnosis.verdict is Verdict.INCIDENT
    denies_it = is_incident and blame.opens_with_health(conclusion.text)
    return denies_it or _blames_another(conclusion, case, names)


def _gives_the_diagnosis(conclusion: Statement, case: Casefile, names: ServiceNames) -> bool:
    """The code's verdict; for an incident, the first suspect and its kind, and no other cause."""
    text, culprit = conclusion.text, case.culprit
    if case.diagnosis.verdict is Verdict.HEALTHY:
        return blame.says_all_is_well(text)
    if not culprit or case.diagnosis.verdict is Verdict.INCONCLUSIVE:
        return blame.is_hedged(text)
    named = names.named_in(text, plurals=False)
    own = [fact for fact in case.cited(culprit) if fact.id in conclusion.evidence]
    return (
        bool(own)
        and named[:1] == [culprit.service]
        and set(named) <= {culprit.service, *culprit.affects, *case.scope.services}
        and blame.mentions(text, culprit.kind)
        and not blame.gives_another_reason(text, culprit.kind)
        and all(any(blame.shows(f, kind) for f in own) for kind in blame.asserted_causes(text))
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
