"""Puts what exactly broke into the report: whom it affects, and what was logged just before."""

import re
from collections.abc import Iterator, Sequence

from opsagent.domain.diagnosis import Verdict
from opsagent.domain.evidence import Evidence
from opsagent.domain.report import Action, DiagnosedFindings, Moment, Urgency
from opsagent.domain.signals import Subtype
from opsagent.util.text import one_line

_VERSION = re.compile("(?i)version|release|revision|build|track|canary")
_REPLICA = re.compile("(?i)pod|host|instance|node|zone")
_MAX_VALUE_LENGTH = 80


def breakdown_of(case: DiagnosedFindings) -> Evidence | None:
    """Return the most telling breakdown of the first suspect's harm."""
    facts = _found(case, Subtype.BREAKDOWN)
    own = (fact for fact in facts if case.culprit and fact.service == case.culprit.service)
    # A pod only runs a version, and says less.
    return max(own, key=lambda f: (not _REPLICA.search(_field(f)), f.strength), default=None)


def rare_line_of(case: DiagnosedFindings) -> Evidence | None:
    """Return the line before the first suspect's onset that is most likely its trigger."""
    return next(iter(_found(case, Subtype.RARE_LINE)), None)


def with_detail_sentences(text: str, case: DiagnosedFindings) -> str:
    """Add the breakdown and the rare line to a conclusion."""
    sentences = [text]
    if held := breakdown_of(case):
        sentences.append(f"{held.statement[0].upper()}{held.statement[1:]}.")
    if (line := rare_line_of(case)) and line.pattern and line.pattern.message not in text:
        when = "Just before" if line.pattern.first_seen < (case.onset or 0) else "As it began"
        sentences.append(f'{when}, {line.service} logged a rare line: "{line.pattern.message}".')
    return " ".join(sentences)


def with_detail_actions(actions: Sequence[Action], case: DiagnosedFindings) -> tuple[Action, ...]:
    """Add the actions that the details call for. One may replace the advice for a bare symptom."""
    culprit = case.culprit
    if not culprit or not (added := list(_actions(case))):
        return tuple(actions)
    is_open = culprit.kind.cause.symptom and not culprit.trigger
    if is_open and case.verdict is Verdict.INCIDENT and not culprit.ended:
        added[0] = added[0].model_copy(update={"urgency": Urgency.NOW})
        actions = [action for action in actions if action.urgency is not Urgency.NOW]
    ordered = [*(a for a in actions if a.urgency is Urgency.NOW), *added]
    return (*ordered, *(action for action in actions if action.urgency is not Urgency.NOW))


def detail_moments(case: DiagnosedFindings) -> Iterator[Moment]:
    if (line := rare_line_of(case)) and line.pattern:
        text = f"{line.service}: a rare log line"
        yield Moment(time=line.pattern.first_seen, text=text, evidence=(line.id,))


def _actions(case: DiagnosedFindings) -> Iterator[Action]:
    if (line := rare_line_of(case)) and line.pattern:
        when = case.scope.clock(line.pattern.first_seen)
        text = f"Find what made {line.service} log the rare line at {when}; undo it if you can."
        yield Action(text=text, urgency=Urgency.NEXT, evidence=(line.id,))
    if held := breakdown_of(case):
        whom = one_line(f"{_field(held)} {_value(held)}", _MAX_VALUE_LENGTH)
        if _VERSION.search(_field(held)) or _REPLICA.search(_field(held)):
            text = f"Move the traffic of {held.service} away from {whom}: the others are well."
        else:
            text = f"Find what differs for {whom}, such as its data, settings or dependencies."
        yield Action(text=text, urgency=Urgency.NEXT, evidence=(held.id,))


def _found(case: DiagnosedFindings, subtype: Subtype) -> list[Evidence]:
    """Return the details that code found unasked. Those of a model's tools may be about others."""
    facts = (fact for fact in case.evidence if fact.subtype is subtype and fact.abnormal)
    return [fact for fact in facts if not fact.tool] if case.culprit else []


def _field(fact: Evidence) -> str:
    return next(iter(fact.labels), "")


def _value(fact: Evidence) -> str:
    return fact.labels.get(_field(fact), "")
