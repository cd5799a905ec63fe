"""Has a model word the summary. Any part that fails the fact check keeps the rules' text."""

from dataclasses import replace

from pydantic import BaseModel, Field

from opsagent.agents.skills import Skills, load_prompt
from opsagent.agents.tool_loop import Briefing, Sentence, lines_that_fit, question_header
from opsagent.analysis.service_names import ServiceNames
from opsagent.diagnosis import factcheck
from opsagent.diagnosis.triggers import trigger_of
from opsagent.domain.diagnosis import Kind, Verdict
from opsagent.domain.events import Context
from opsagent.domain.evidence import ChangeKind, Gap, Statement
from opsagent.domain.report import Action, DiagnosedFindings, Summary, Urgency
from opsagent.errors import ModelError
from opsagent.llm.chat import ChatRequest, estimated_tokens, user_message
from opsagent.llm.session import Session
from opsagent.report.inferences import after_trigger, alert_caveats, changes_are_known
from opsagent.util.units import listed

ROLE = "summary"
_MAX_FACTS = 20


class _ModelSummary(BaseModel):
    conclusion: Sentence
    agreement: list[Sentence] = Field(default=[], json_schema_extra={"maxItems": 2})
    actions: list[Sentence] = Field(default=[], json_schema_extra={"maxItems": 3})
    second_opinion: Sentence | None = None


def summarise_with_model(
    case: DiagnosedFindings,
    by_rules: Summary,
    session: Session,
    skills: Skills,
    names: ServiceNames,
    context: Context,
) -> Summary:
    """Return `by_rules` with those of the model's sentences that pass the fact check."""
    names = names.including([fact.service for fact in case.evidence if not fact.model_written])
    names = names.including([suspect.service for suspect in case.diagnosis.suspects])
    briefing = Briefing(ROLE, case.scope, names, context)
    try:
        question = _chat_request(case, by_rules, briefing, skills, session.max_prompt_tokens)
        answer = session.answer(question, _ModelSummary, context, last=True)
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
    before, after = alert_caveats(case)
    advises = conclusion and case.diagnosis.verdict is not Verdict.HEALTHY and not before
    actions = _actions(answer, case, by_rules, briefing) if advises else by_rules.actions
    if conclusion:
        conclusion = _with_failures(_with_trigger(conclusion, case), case)
        conclusion = conclusion.model_copy(update={"text": f"{before}{conclusion.text}{after}"})
    return replace(
        by_rules,
        models_conclusion=conclusion,
        second_opinion=opinions[0] if opinions else None,
        inferences=(*by_rules.inferences, *agreement),
        actions=actions,
    )


def _chat_request(
    case: DiagnosedFindings, by_rules: Summary, briefing: Briefing, skills: Skills, room: int
) -> ChatRequest:
    facts = [fact for fact in case.evidence if not fact.model_written]
    about = [case.question, case.diagnosis.verdict, *(f.statement for f in facts if f.abnormal)]
    prompt = briefing.prompt(load_prompt(ROLE), skills, " ".join(about), room // 8)
    lines = [question_header(case.question, case.scope), f"Verdict: {case.diagnosis.verdict}"]
    lines += [
        f"Suspect {rank}: {suspect.service}, {suspect.kind}, {suspect.confidence} confidence"
        for rank, suspect in enumerate(case.diagnosis.suspects[:3], 1)
    ]
    if case.culprit and (after := after_trigger(case, case.culprit)):
        lines.append(f"Trigger: it began {after}")
    lines += [
        f"Elsewhere: {suspect.service}, {suspect.kind}" for suspect in case.diagnosis.elsewhere[:2]
    ]
    lines += [f"Failed branch: {task.agent} ({task.status})" for task in case.failed_tasks]
    lines.append("Evidence:")
    tokens = room - estimated_tokens(prompt.text, lines)
    cited = {
        id_ for statement in (*case.notes, *by_rules.ruled_out[:2]) for id_ in statement.evidence
    }
    facts.sort(key=lambda fact: not (fact.abnormal or fact.id in cited))
    lines += briefing.digest(facts[: max(_MAX_FACTS, room // 200)], tokens * 2 // 3)
    if findings := lines_that_fit(
        briefing.quoted([*by_rules.inferences, *case.notes]), tokens // 4
    ):
        lines += ["Findings:", *findings]
    return ChatRequest(prompt, [user_message("\n".join(lines))])


def _blames_another(sentence: Statement, case: DiagnosedFindings, names: ServiceNames) -> bool:
    return bool(factcheck.blamed_services(sentence.text, names) - _at_fault(case))


def _at_fault(case: DiagnosedFindings) -> set[str]:
    trigger = trigger_of(case.culprit, case.evidence)
    return {blamed.service for blamed in (case.culprit, trigger and trigger.fact) if blamed}


def _dissents(conclusion: Statement, case: DiagnosedFindings, names: ServiceNames) -> bool:
    is_incident = case.diagnosis.verdict is Verdict.INCIDENT
    denies_it = is_incident and factcheck.opens_with_health(conclusion.text)
    return denies_it or _blames_another(conclusion, case, names)


def _gives_the_diagnosis(
    conclusion: Statement, case: DiagnosedFindings, names: ServiceNames
) -> bool:
    """Return whether a conclusion states the verdict, the first suspect, its kind and no other."""
    text, culprit = conclusion.text, case.culprit
    if case.diagnosis.verdict is Verdict.HEALTHY:
        return factcheck.says_all_is_well(text)
    if not culprit or case.diagnosis.verdict is Verdict.INCONCLUSIVE:
        return factcheck.is_hedged(text)
    named = names.named_in(text, plurals=False)
    supporting = [fact for fact in case.cited(culprit) if fact.id in conclusion.evidence]
    trigger = trigger_of(culprit, case.evidence)
    cited = [trigger.fact] if trigger and trigger.fact.id in conclusion.evidence else []
    reasons = [culprit.kind, Kind.CHANGE] if cited else [culprit.kind]
    causes = factcheck.asserted_causes(text)
    return (
        bool(supporting)
        and named[:1] == [culprit.service]
        and set(named) <= {*_at_fault(case), *culprit.affects, *case.scope.services}
        and factcheck.mentions(text, culprit.kind)
        and not factcheck.gives_another_reason(text, *reasons)
        and all(any(factcheck.shows(f, kind) for f in [*supporting, *cited]) for kind in causes)
    )


def _with_trigger(conclusion: Statement, case: DiagnosedFindings) -> Statement:
    trigger = trigger_of(case.culprit, case.evidence)
    if not (case.culprit and trigger):
        return conclusion
    label = trigger.change.version or trigger.change.commit or ""
    # A commit always gets "if that was deployed", as no check could find that in the model's text.
    named = label in conclusion.text and trigger.change.kind is not ChangeKind.COMMIT
    if named and trigger.fact.id in conclusion.evidence:
        return conclusion
    text = f"{conclusion.text.rstrip('.。')} ({after_trigger(case, case.culprit)})."
    ids = tuple(dict.fromkeys([*conclusion.evidence, trigger.fact.id]))
    return conclusion.model_copy(update={"text": text, "evidence": ids})


def _with_failures(conclusion: Statement, case: DiagnosedFindings) -> Statement:
    unmentioned = [task.agent for task in case.failed_tasks if task.agent not in conclusion.text]
    text = f"{conclusion.text.rstrip('.。')} ({listed(unmentioned)} gave no result)."
    return conclusion.model_copy(update={"text": text}) if unmentioned else conclusion


def _actions(
    answer: _ModelSummary, case: DiagnosedFindings, by_rules: Summary, briefing: Briefing
) -> tuple[Action, ...]:
    """Merge in the model's actions. If changes are known, only the rules may advise a rollback."""
    culprit, is_incident = case.culprit, case.diagnosis.verdict is Verdict.INCIDENT
    fixed = int(bool(is_incident and culprit and culprit.trigger))
    settled = fixed or (culprit and changes_are_known(case, culprit))
    actions = dict(enumerate(by_rules.actions))
    for place, (sentence, urgency) in enumerate(zip(answer.actions, Urgency, strict=False), fixed):
        if settled and factcheck.speaks_of_undoing(sentence.text):
            if not fixed:
                briefing.drop(sentence.text, "no change is to blame")
        elif checked := briefing.checked(sentence, advice=True):
            when = actions[place].urgency if fixed and place in actions else urgency
            actions[place] = Action(**checked.model_dump(), urgency=when)
    return tuple(actions[place] for place in sorted(actions))
