"""Has a model propose causes and word the summary. What fails a check keeps the rules' text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from pydantic import BaseModel, Field

from opsagent.agents.briefing import (
    Briefing,
    Sentence,
    call_lines,
    is_notable,
    lines_that_fit,
    question_header,
    suspect_lines,
)
from opsagent.agents.skills import Skills, load_prompt
from opsagent.analysis.service_names import ServiceNames
from opsagent.diagnosis import factcheck
from opsagent.diagnosis.triggers import trigger_of
from opsagent.domain.diagnosis import Hypothesis, Kind, Standing, Verdict
from opsagent.domain.events import Context
from opsagent.domain.evidence import ChangeKind, Evidence, Gap, Statement
from opsagent.domain.report import Action, DiagnosedFindings, Summary, Urgency
from opsagent.errors import ModelError
from opsagent.llm.chat import ChatRequest, estimated_tokens, user_message
from opsagent.llm.session import Session
from opsagent.report.details import detail_sentences, rare_line_of
from opsagent.report.inferences import after_trigger, alert_caveats, changes_are_known
from opsagent.report.translation import Translator, texts_of
from opsagent.util.units import listed

ROLE = "summary"
_MAX_HYPOTHESES = _MAX_AGREEMENT = 2

# Weighs hypotheses, and returns the new findings with the rules' summary of them.
Rerank = Callable[[Sequence[Hypothesis]], tuple[DiagnosedFindings, Summary]]
Say = Callable[[str], str]  # puts a text of the rules into the language of the report


class _Claim(BaseModel):
    service: str
    kind: str
    trigger: str | None = None
    evidence: list[str] = []
    settle: str = ""


class _Answer(BaseModel):
    hypotheses: list[_Claim] = Field(default=[], json_schema_extra={"maxItems": _MAX_HYPOTHESES})
    conclusion: Sentence
    agreement: list[Sentence] = Field(default=[], json_schema_extra={"maxItems": _MAX_AGREEMENT})
    actions: list[Sentence] = Field(default=[], json_schema_extra={"maxItems": len(Urgency)})
    second_opinion: Sentence | None = None


@dataclass(frozen=True)
class ModelSummary:
    session: Session
    skills: Skills
    names: ServiceNames
    context: Context
    translator: Translator

    def sum_up(
        self, case: DiagnosedFindings, by_rules: Summary, rerank: Rerank
    ) -> tuple[DiagnosedFindings, Summary]:
        """Weigh the model's hypotheses, and then check its sentences against the result."""
        translator = self.translator
        # The rules' text is known already, so it is translated while the summary is written.
        with translator.working_on([*_additions(case), *texts_of(case, by_rules)]):
            try:
                answered = self.session.fitting(lambda: self._ask(case, by_rules))
            except ModelError as error:
                answered, by_rules = None, replace(by_rules, gaps=(Gap.of_model(ROLE, error),))
        if not answered:
            return case, translator.added_to(case, by_rules)
        (briefing, answer), first = answered, case.culprit
        if hypotheses := list(_well_formed(answer.hypotheses, case, briefing)):
            case, by_rules = rerank(hypotheses)
            by_id = {fact.id: fact for fact in case.evidence}  # another change may be blamed now
            briefing.shown = {alias: by_id[fact.id] for alias, fact in briefing.shown.items()}
        if case.culprit != first:
            translator.learn([*_additions(case), *texts_of(case, by_rules)])
        summary = _worded(answer, case, by_rules, briefing, translator.say)
        summary = replace(summary, hypotheses=tuple(_not_refuted(case, briefing)))
        return case, translator.added_to(case, summary)

    def _ask(self, case: DiagnosedFindings, by_rules: Summary) -> tuple[Briefing, _Answer]:
        names = self.names.including([f.service for f in case.evidence if not f.model_written])
        names = names.including([suspect.service for suspect in case.diagnosis.suspects])
        briefing = Briefing(ROLE, case.scope, names, self.context, question=case.question)
        room = self.session.max_prompt_tokens
        request = _chat_request(case, by_rules, briefing, self.skills, room)
        return briefing, self.session.answer(request, _Answer, self.context, last=True)


def _chat_request(
    case: DiagnosedFindings, by_rules: Summary, briefing: Briefing, skills: Skills, room: int
) -> ChatRequest:
    facts = [fact for fact in case.evidence if not fact.model_written]
    about = [case.question, case.diagnosis.verdict, *(f.statement for f in facts if f.abnormal)]
    prompt = briefing.prompt(load_prompt(ROLE), skills, " ".join(about), room // 8)
    lines = [question_header(case.question, case.scope), f"Verdict: {case.diagnosis.verdict}"]
    lines += suspect_lines(case.suspects, case.scope)
    lines += call_lines(case, room // 16)
    if case.culprit and (after := after_trigger(case, case.culprit)):
        lines.append(f"Trigger: it began {after}")
    lines += [
        f"Elsewhere: {suspect.service}, {suspect.kind}" for suspect in case.diagnosis.elsewhere[:2]
    ]
    lines += [f"Failed branch: {task.agent} ({task.status})" for task in case.failed_tasks]
    lines += [f"Kinds: {' '.join(Kind)}", "Evidence:"]
    tokens = room - estimated_tokens(prompt.text, lines)
    cited = {
        id_ for statement in (*case.notes, *by_rules.ruled_out[:2]) for id_ in statement.evidence
    }
    leading = {id_ for first in case.suspects[:1] for id_ in (*first.evidence, first.trigger)}

    def interest(fact: Evidence) -> tuple[bool, ...]:
        telling = fact.abnormal or fact.id in cited  # many look-ups must not crowd these out
        return fact.id in leading, telling, is_notable(fact), bool(fact.tool)

    facts.sort(key=interest, reverse=True)
    lines += briefing.digest(facts, tokens * 2 // 3)
    if findings := lines_that_fit(
        briefing.quoted([*by_rules.inferences, *case.notes]), tokens // 4
    ):
        lines += ["Findings:", *findings]
    return ChatRequest(prompt, [user_message("\n".join(lines))])


def _well_formed(
    claims: Sequence[_Claim], case: DiagnosedFindings, briefing: Briefing
) -> Iterator[Hypothesis]:
    """Yield the claims that name a known service and kind, and cite only what was shown."""
    kinds = {kind.value: kind for kind in (*Kind, *(suspect.kind for suspect in case.suspects))}
    seen = set()
    for place, claim in enumerate(claims):
        services, kind = briefing.names.resolve(claim.service), kinds.get(claim.kind.lower())
        aliases = [*claim.evidence, *filter(None, [claim.trigger])]
        if place >= _MAX_HYPOTHESES or (claim.service, kind) in seen:
            fault = "it is one too many"
        elif len(services) != 1 or not kind:
            fault = "there is no such service or kind"
        elif not briefing.shown.keys() >= set(aliases):
            fault = "it cites evidence that was not shown"
        else:
            seen.add((claim.service, kind))
            yield Hypothesis(
                service=services[0],
                kind=kind,
                trigger=briefing.shown[claim.trigger].id if claim.trigger else None,
                evidence=tuple(dict.fromkeys(briefing.shown[alias].id for alias in aliases)),
                settle=claim.settle,
            )
            continue
        briefing.drop(f"{claim.service}, {claim.kind}", fault, "hypothesis")


def _not_refuted(case: DiagnosedFindings, briefing: Briefing) -> Iterator[Hypothesis]:
    """Yield the hypotheses to show. What would settle one is advice, and is checked as such."""
    aliases = {fact.id: alias for alias, fact in briefing.shown.items()}
    for hypothesis in case.diagnosis.hypotheses:
        if hypothesis.standing is Standing.REFUTED:
            text = f"{hypothesis.service}, {hypothesis.kind}"
            briefing.drop(text, hypothesis.reason, "hypothesis")
            continue
        cited = [aliases[id_] for id_ in hypothesis.evidence]
        advice = Sentence(text=hypothesis.settle, evidence=cited)
        settle = briefing.checked(advice, "action") if advice.text else None
        yield hypothesis.model_copy(update={"settle": settle.text if settle else ""})


def _worded(
    answer: _Answer, case: DiagnosedFindings, by_rules: Summary, briefing: Briefing, say: Say
) -> Summary:
    """Return `by_rules` with those of the model's sentences that pass the fact check."""
    names = briefing.names
    conclusion = briefing.checked(answer.conclusion)
    dissent = [briefing.checked(answer.second_opinion)] if answer.second_opinion else []
    if conclusion and _dissents(conclusion, case, names):
        conclusion, dissent = None, [*dissent, conclusion]
    elif conclusion and not _gives_the_diagnosis(conclusion, case, names):
        briefing.drop(conclusion.text, "it does not give the diagnosis")
        conclusion = None
    agreement: list[Statement] = []
    for sentence in filter(None, map(briefing.checked, answer.agreement)):
        if _blames_another(sentence, case, names):
            dissent.append(sentence)
        elif len(agreement) < _MAX_AGREEMENT:
            agreement.append(sentence)
        else:
            briefing.drop(sentence.text, "it is one too many")
    opinions = list(filter(None, dissent))
    for extra in opinions[1:]:
        briefing.drop(extra.text, "there is a second opinion already")
    conclusion = conclusion and _completed(conclusion, case, say)
    return replace(
        by_rules,
        models_conclusion=conclusion,
        second_opinion=opinions[0] if opinions else None,
        inferences=(*by_rules.inferences, *agreement),
        actions=_actions(answer.actions, case, by_rules, briefing),
    )


def _blames_another(sentence: Statement, case: DiagnosedFindings, names: ServiceNames) -> bool:
    return bool(factcheck.blamed_services(sentence.text, names) - _at_fault(case))


def _at_fault(case: DiagnosedFindings) -> set[str]:
    trigger = trigger_of(case.culprit, case.evidence)
    return {blamed.service for blamed in (case.culprit, trigger and trigger.fact) if blamed}


def _involved(case: DiagnosedFindings) -> set[str]:
    victims = case.culprit.affects if case.culprit else ()
    logged = [line.service] if (line := rare_line_of(case)) else []
    return {*_at_fault(case), *victims, *logged, *case.scope.services}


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
    cited = [f for f in case.evidence if f.id == culprit.trigger and f.id in conclusion.evidence]
    if cited and not trigger:  # a log line, which a sentence may call anything
        return bool(supporting) and named[:1] == [culprit.service] and set(named) <= _involved(case)
    reasons = [culprit.kind, Kind.CHANGE] if cited else [culprit.kind]
    causes = factcheck.asserted_causes(text)
    return (
        bool(supporting)
        and named[:1] == [culprit.service]
        and set(named) <= _involved(case)
        and (culprit.kind is Kind.UNKNOWN or factcheck.mentions(text, culprit.kind))
        and not factcheck.gives_another_reason(text, *reasons)
        and all(any(factcheck.shows(f, kind) for f in [*supporting, *cited]) for kind in causes)
    )


def _completed(conclusion: Statement, case: DiagnosedFindings, say: Say) -> Statement:
    """Add what a conclusion must say and the model left out: a trigger, a failure or a detail."""
    text, ids = conclusion.text, list(conclusion.evidence)
    if case.culprit and (trigger := trigger_of(case.culprit, case.evidence)):
        label = trigger.change.version or trigger.change.commit or ""
        # A commit always gets "if that was deployed", as no check could find that in the text.
        named = label in text and trigger.change.kind is not ChangeKind.COMMIT
        if not (named and trigger.fact.id in ids):
            text = _with_aside(text, say(after_trigger(case, case.culprit)))
            ids.append(trigger.fact.id)
    if any(task.agent not in text for task in case.failed_tasks):
        text = _with_aside(text, say(_failures(case)))
    for detail in detail_sentences(text, case):
        if detail.evidence[0] not in ids:
            text += f" {say(detail.text)}"
            ids += detail.evidence
    before, after = (caveat and say(caveat.strip()) for caveat in alert_caveats(case))
    text = " ".join(filter(None, [before, text, after]))
    return conclusion.model_copy(update={"text": text, "evidence": tuple(dict.fromkeys(ids))})


def _additions(case: DiagnosedFindings) -> list[str]:
    """Return all that `_completed` may add."""
    texts = [after_trigger(case, case.culprit) if case.culprit else "", _failures(case)]
    texts += [*(detail.text for detail in detail_sentences("", case)), *alert_caveats(case)]
    return [text.strip() for text in texts if text]


def _failures(case: DiagnosedFindings) -> str:
    failed = listed([task.agent for task in case.failed_tasks])
    return f"{failed} gave no result" if failed else ""


def _with_aside(text: str, aside: str) -> str:
    return f"{text[:-1]}（{aside}）。" if text.endswith("。") else f"{text.rstrip('.')} ({aside})."


def _actions(
    proposed: Sequence[Sentence], case: DiagnosedFindings, by_rules: Summary, briefing: Briefing
) -> tuple[Action, ...]:
    """Check each of the model's actions. One that passes takes the place of the rules' own."""
    culprit, is_incident = case.culprit, case.diagnosis.verdict is Verdict.INCIDENT
    fixed = int(bool(is_incident and culprit and culprit.trigger))  # undoing it stays first
    actions = dict(enumerate(by_rules.actions))
    for place, (sentence, urgency) in enumerate(zip(proposed, Urgency, strict=False), fixed):
        if not (checked := briefing.checked(sentence, "action")):
            continue
        if objection := _objection(checked, urgency, case, briefing.names):
            briefing.drop(checked.text, objection, "action")
        else:
            when = actions[place].urgency if fixed and place in actions else urgency
            actions[place] = Action(**checked.model_dump(), urgency=when)
    for extra in proposed[len(Urgency) :]:
        briefing.drop(extra.text, "it is one too many", "action")
    return tuple(actions[place] for place in sorted(actions))


def _objection(
    action: Statement, urgency: Urgency, case: DiagnosedFindings, names: ServiceNames
) -> str:
    """Return why an action that its evidence supports would mislead in this report, or ""."""
    if case.verdict is Verdict.HEALTHY or alert_caveats(case)[0]:
        return "nothing that was asked about needs a remedy"
    if not (culprit := case.culprit):
        return ""
    is_settled = culprit.trigger or changes_are_known(case, culprit)
    if is_settled and factcheck.speaks_of_undoing(action.text):
        return "code says which change to undo, if any"
    # The most urgent action must not send an engineer to a victim.
    services = _at_fault(case)
    if urgency is not Urgency.NOW:  # a later one may check a rival
        rivals = {
            h.service for h in case.diagnosis.hypotheses if h.standing is not Standing.REFUTED
        }
        services = _involved(case) | rivals | {*case.callees, *(s.service for s in case.suspects)}
    if names.named_in(action.text, plurals=False)[:1] == [culprit.service]:
        return ""  # its evidence may be what its callers saw
    cited = [fact for fact in case.evidence if fact.id in action.evidence]
    if rare_line_of(case) in cited:  # the rules' own advice is to undo that, in whichever service
        return ""
    if not any(fact.service in services or fact.id in culprit.evidence for fact in cited):
        return "it follows from another diagnosis"
    return ""
