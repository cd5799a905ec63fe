"""Puts the diagnosis's steps of reasoning into words, with the advice that follows from them."""

from collections.abc import Iterator

from opsagent.domain.diagnosis import Deduction, Kind, Rule, Suspect
from opsagent.domain.evidence import Statement
from opsagent.domain.report import Action, DiagnosedFindings, Urgency
from opsagent.domain.signals import Subtype
from opsagent.supervisor.synthesis.recovery import unless_recovered
from opsagent.util.units import listed

_NO_GRAPH = "With no call graph, {service} comes before {others}"
_WORDS = {
    Rule.INFERRED_CALL: "{others} seems to call {service}, as its telemetry names it.",
    Rule.NAMED_BY_CALLERS: "The errors of {others} name {service} as the target of failed calls.",
    Rule.NAMED_AND_TROUBLED: "The errors of {others} name {service}, which was in trouble too.",
    Rule.UNSEEN_CALLEE: "{service} is a guess: it is called by {others}, and nothing would show "
    "such trouble in it.",
    Rule.SHARED_CALLEE: "{others} broke together and all call {service}, so that is likely their "
    "common cause.",
    Rule.SHARED_NODE: "{service} serves no requests, and was saturated just as {others} broke: "
    "it is likely a node or a store that they share.",
    Rule.POOLS_FILL_TOGETHER: "The pools of {others} filled just as that of a caller of "
    "{service} did, so they "
    "likely use it too.",
    Rule.CAUSE_OVER_SYMPTOM: f"{_NO_GRAPH}: it alone shows a cause, and not just symptoms.",
    Rule.EARLIEST: f"{_NO_GRAPH}: its trouble began first.",
    Rule.SURGE: "The extra traffic came in at {others} and reached {service} no later than the "
    "trouble: a surge, not retries.",
    Rule.RETRY_STORM: "A retry storm: {others} multiplied the traffic of {service} once it was in "
    "trouble, so the load is an effect and not the cause.",
}
# These say why their victims suffered, which is not always by a known call.
_OF_VICTIMS = (
    Rule.POOLS_FILL_TOGETHER,
    Rule.SHARED_CALLEE,
    Rule.NAMED_BY_CALLERS,
    Rule.NAMED_AND_TROUBLED,
)
_PLACED = "{others} all had pods on {service}, which was saturated just as they broke."
_SEEN_FROM_OUTSIDE = {
    Kind.CRASH: "{service} stopped taking connections",
    Kind.CERTIFICATE: "the TLS certificate of {service} was rejected",
    Kind.DNS: "the name of {service} stopped resolving",
    Kind.NETWORK: "{service} could not be reached",
}


def deduced(case: DiagnosedFindings) -> Iterator[Statement]:
    for one in case.diagnosis.deductions:
        text = (_PLACED if _is_placed(case, one) else _WORDS[one.rule]).format(
            service=one.service, others=_others(one)
        )
        if any(s.service == one.service and not s.measured for s in case.diagnosis.suspects):
            text += f" Nothing of {one.service} itself was measured."
        yield Statement(text=text, evidence=one.evidence)


def _is_placed(case: DiagnosedFindings, deduction: Deduction) -> bool:
    """Whether each of its victims was seen to run on the node."""
    cited = (fact for fact in case.evidence if fact.id in deduction.evidence)
    placed = {fact.service for fact in cited if fact.subtype is Subtype.PLACEMENT}
    return deduction.rule is Rule.SHARED_NODE and placed >= {*deduction.others}


def _others(deduction: Deduction) -> str:
    return listed(list(deduction.others)) or "its clients"


def found(case: DiagnosedFindings, *rules: Rule) -> list[Deduction]:
    return [one for one in case.diagnosis.deductions if one.rule in rules]


def victims_left_to_tell(case: DiagnosedFindings, culprit: Suspect) -> list[str]:
    if found(case, Rule.SHARED_NODE):
        return []
    told = {name for one in found(case, *_OF_VICTIMS) for name in one.others}
    return [name for name in culprit.affects if name not in told]


def witnesses(case: DiagnosedFindings, suspect: Suspect) -> list[str]:
    """The callers on whose word alone it is a suspect. None where it shows trouble itself."""
    services = [fact.service for fact in case.cited(suspect)]
    return [] if services[0] == suspect.service else sorted({*services} - {suspect.service})


def seen_from_outside(case: DiagnosedFindings, suspect: Suspect) -> str | None:
    text = _SEEN_FROM_OUTSIDE.get(suspect.kind) if witnesses(case, suspect) else None
    return text and text.format(service=suspect.service)


def hearsay_clause(case: DiagnosedFindings, suspect: Suspect) -> str:
    callers = listed(witnesses(case, suspect))
    unmeasured = "" if suspect.measured else " (nothing of it was measured)"
    return f"{unmeasured}, as seen from {callers}" if callers else ""


def storm_clause(case: DiagnosedFindings) -> str:
    storms = found(case, Rule.RETRY_STORM)
    return f"; a retry storm from {_others(storms[0])} added to it" if storms else ""


def with_deduced_advice(case: DiagnosedFindings, usual: tuple[Action, ...]) -> tuple[Action, ...]:
    if not (culprit := case.culprit):
        return usual
    name, advice = culprit.service, list(usual)
    if (callers := listed(witnesses(case, culprit))) and not culprit.trigger:
        check = f"Check that {name} is up and can be reached from {callers}."
        if culprit.kind is Kind.CERTIFICATE:
            check = f"Check the dates and chain of the certificate that {name} serves; renew it."
        texts = [
            unless_recovered(case, culprit, check),
            f"Read the logs and recent changes of {name}, or ask whoever runs it.",
            f"Monitor {name}, and give the calls from {callers} a timeout and a fallback.",
        ]
        advice = [Action(text=t, urgency=when) for t, when in zip(texts, Urgency, strict=True)]
    for one in found(case, Rule.SHARED_NODE):
        text = f"Stop what is loading {name}, or cordon it and move {_others(one)} off it."
        if not _is_placed(case, one):
            text = f"Check that {name} is the node of the services that broke. If so: {text}"
        advice = [Action(text=text, urgency=Urgency.NOW, evidence=one.evidence), *advice[1:]]
    for one in found(case, Rule.RETRY_STORM):
        text = (
            f"Cut the retries from {_others(one)} to {one.service}: use exponential back-off with "
            "jitter, and a retry budget."
        )
        advice.append(Action(text=text, urgency=Urgency.NOW, evidence=one.evidence))
    return tuple(sorted(advice, key=lambda action: list(Urgency).index(action.urgency)))
