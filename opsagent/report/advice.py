"""The actions of a report, from `causes.toml`."""

import re
from collections.abc import Iterator, Mapping

from opsagent.analysis.thresholds import TRAFFIC_STOPPED
from opsagent.diagnosis.causes import is_oom_kill, kind_shown_by
from opsagent.diagnosis.severity import fell_to, is_failure
from opsagent.diagnosis.triggers import trigger_of
from opsagent.diagnosis.verdict import firing_alerts, unread
from opsagent.domain.causes import Variant
from opsagent.domain.diagnosis import Kind, Rule, Suspect, Verdict
from opsagent.domain.evidence import Evidence
from opsagent.domain.report import Action, DiagnosedFindings, Urgency
from opsagent.domain.signals import LOCALISED, LOG_SIGNALS, SYMPTOMS, Signal, Subtype
from opsagent.report.inferences import (
    after_trigger,
    changes_are_known,
    found,
    undo,
    unless_recovered,
)
from opsagent.util.text import one_line
from opsagent.util.units import Unit, listed, quantity

_MAX_NAME_LENGTH, _MAX_MESSAGE_LENGTH, _MAX_CLAUSE_LENGTH = 80, 100, 200
_LABELS = {"instance": "pod", "mountpoint": "volume", "consumergroup": "group"}
_LOG_PLACEHOLDERS = dict(item for kind in Kind for item in kind.cause.placeholders.items())

_CHOICES, _WORD = re.compile(r"\[([^][]*)]"), re.compile(r"\{(\w+)}")
_Words = Iterator[tuple[str, str]]


def _placeholders(case: DiagnosedFindings, suspect: Suspect) -> dict[str, str]:
    """Where two sources give a word, a measurement is trusted over a log line."""
    facts = case.cited(suspect)
    words = dict(_from_logs(facts[::-1], suspect.kind))
    words |= {_LABELS.get(label, label): value for label, value in suspect.labels.items()}
    words |= dict(_limits(case, suspect)) | dict(_figures(case, suspect, facts))
    if trigger := trigger_of(suspect, case.evidence):
        words |= {"change": trigger.change.name, "previous": trigger.change.previous or ""}
    if facts[0].subtype is Subtype.CONSUMER_LAG and "topic" in facts[0].labels:
        words["group"] = suspect.service  # a group goes by the name of a service
    words |= dict(_neighbours(case, suspect))
    shown = {
        word: text if word == "message" else one_line(text, _MAX_NAME_LENGTH)
        for word, text in words.items()
        if text
    }
    onset = case.scope.clock(suspect.onset) if suspect.onset else "the onset"
    shown |= {word: one_line(text, _MAX_CLAUSE_LENGTH) for word, text in _clauses(case, suspect)}
    return shown | {"service": suspect.service, "onset": onset}


def _from_logs(facts: list[Evidence], kind: Kind) -> _Words:
    finders = {**_LOG_PLACEHOLDERS, **kind.cause.placeholders}
    for fact in facts:
        if fact.signal is Signal.EXCEPTIONS:
            yield "exception", fact.measure
        if not (pattern := fact.pattern) or (
            pattern.level in ("info", "debug") and not is_failure(pattern)
        ):
            continue
        yield "message", f'"{one_line(pattern.cause or pattern.template, _MAX_MESSAGE_LENGTH)}"'
        if pattern.exception:
            yield "exception", pattern.exception
        text = f"{pattern.cause}\n{pattern.example}"
        for word, regexes in finders.items():
            if match := next(filter(None, (re.search(one, text, re.I) for one in regexes)), None):
                yield word, match[1]


def _limits(case: DiagnosedFindings, suspect: Suspect) -> _Words:
    limits = [fact for fact in case.facts(suspect.service, Signal.OTHER) if not fact.model_written]
    for fact in sorted(limits, key=lambda one: one.during or 0):  # the fullest volume comes last
        same = all(suspect.labels.get(key, value) == value for key, value in fact.labels.items())
        if same and fact.during:
            yield (fact.subtype or "limit").replace("-", "_"), quantity(fact.during, fact.unit)
            yield "volume", fact.labels.get("mountpoint") or suspect.labels.get("mountpoint", "")


def _figures(case: DiagnosedFindings, suspect: Suspect, facts: list[Evidence]) -> _Words:
    for fact in facts:
        if fact.subtype is Subtype.THROTTLING and fact.unit is Unit.RATIO and fact.during:
            yield "throttled", quantity(fact.during, fact.unit)
    first = facts[0]
    if first.growth:
        yield "rate", quantity(first.growth.per_hour, first.unit)
        yield "full_at", case.scope.clock(first.growth.full_at) if first.growth.full_at else ""
    measured = not (first.pattern or is_oom_kill(first))
    if measured and first.during is not None:
        yield "measure", first.measure
        if suspect.kind is not Kind.DISK or first.unit in (Unit.RATIO, Unit.BYTES):
            yield "peak", quantity(first.during, first.unit)
        yield "usual", "" if first.before is None else quantity(first.before, first.unit)


def _neighbours(case: DiagnosedFindings, suspect: Suspect) -> _Words:
    if suspect != case.culprit:
        return
    for surge in found(case, Rule.SURGE):
        yield "entry", listed(list(surge.others))
    pools = (fact for name in suspect.affects for fact in case.facts(name, Signal.CONNECTION_POOL))
    pooling = sorted({fact.service for fact in pools if fact.abnormal})
    # What several services keep pools for, and calls nothing itself, is a store.
    if len(pooling) > 1 and not case.callees:
        yield "pooling", listed(pooling, 2)


def _clauses(case: DiagnosedFindings, suspect: Suspect) -> _Words:
    """Whole statements, where they say more than the kind does of where to look."""
    facts = case.cited(suspect)
    for fact in facts:
        if fact.subtype is Subtype.REPEATED_CALLS:
            yield "repeated_calls", fact.statement
            break
    if lost := next((fact for fact in facts if fact.signal in LOCALISED), None):
        yield lost.signal.replace("-", "_"), lost.statement
    if unanswered := sign_of_not_answering(case, suspect):
        yield "unanswered", unanswered.statement
    lines = [fact.pattern for fact in facts if fact.pattern and not is_failure(fact.pattern)]
    if len(lines) == len(facts):
        yield "lone_warning", f'"{one_line(lines[0].template, _MAX_MESSAGE_LENGTH)}"'


def sign_of_not_answering(case: DiagnosedFindings, suspect: Suspect) -> Evidence | None:
    """None where it logs errors of its own, and so is running."""
    facts = [fact for fact in case.cited(suspect) if fact.service == suspect.service]
    if any(fact.signal in LOG_SIGNALS for fact in facts):
        return None
    signs = (
        fact
        for fact in facts
        if fact.subtype is Subtype.UNANSWERED_CALLS
        or (fact.signal is Signal.TRAFFIC and fell_to(fact, TRAFFIC_STOPPED))
    )
    return next(signs, None)


def advice_for(case: DiagnosedFindings, suspect: Suspect) -> dict[str, str]:
    """Under `happened`, and under each urgency."""
    cause, words = suspect.kind.cause, _placeholders(case, suspect)
    texts = dict(cause.texts)
    if changes_are_known(case, suspect):
        texts |= cause.releases_known
    facts = case.cited(suspect)
    deciding = [facts[0], *(fact for fact in facts if kind_shown_by(fact) is suspect.kind)]
    for variant in cause.variants:
        known = all(_knows(words, _CHOICES.sub("", text)) for text in variant.texts.values())
        if known and _meets_a_condition(variant, deciding):
            texts |= variant.texts
            break
    return {key: filled(text, words) for key, text in texts.items()}


def _meets_a_condition(variant: Variant, facts: list[Evidence]) -> bool:
    if not (variant.signal or variant.subtype or variant.growing or variant.logged):
        return True
    lines = [f"{fact.pattern.template} {fact.pattern.cause}" for fact in facts if fact.pattern]
    return any(
        fact.signal == variant.signal
        or fact.subtype == variant.subtype
        or (variant.growing and fact.growth)
        for fact in facts
    ) or any(variant.logged and re.search(variant.logged, line, re.I) for line in lines)


def filled(template: str, words: Mapping[str, str]) -> str:
    """The words go in last and all at once, so that brackets and braces in them stay text."""

    def choice(match: re.Match[str]) -> str:
        return next((one for one in match[1].split("|") if _knows(words, one)), "")

    return _WORD.sub(lambda match: words[match[1]], _CHOICES.sub(choice, template))


def _knows(words: Mapping[str, str], text: str) -> bool:
    return all(word in words for word in _WORD.findall(text))


def actions(case: DiagnosedFindings) -> tuple[Action, ...]:
    found = (*_for_the_question(case), *_for_the_other_incident(case))
    return tuple(sorted(found, key=lambda action: list(Urgency).index(action.urgency)))


def _for_the_question(case: DiagnosedFindings) -> tuple[Action, ...]:
    if case.diagnosis.verdict is Verdict.INCONCLUSIVE:
        texts = list(_to_settle_it(case))
    elif case.culprit:
        texts = _remedies(case, case.culprit)
        if trigger := trigger_of(case.culprit, case.evidence):
            then = zip(texts, (Urgency.NEXT, Urgency.NEXT, Urgency.LATER), strict=False)
            first = undo(case, case.culprit, trigger)
            return (first, *(Action(text=text, urgency=when) for text, when in then))
    else:
        return tuple(_if_still_worried(case))
    return tuple(
        Action(text=text, urgency=when) for text, when in zip(texts, Urgency, strict=False)
    )


def _remedies(case: DiagnosedFindings, culprit: Suspect) -> list[str]:
    advice = advice_for(case, culprit)
    now, *rest = (advice[when] for when in Urgency)
    if not culprit.trigger:
        now = unless_recovered(case, culprit, now)
    if not culprit.onset:
        rest[0] = "Ask again with a longer window, such as --since 14d, to find when it began."
    return [now, *rest]


def _for_the_other_incident(case: DiagnosedFindings) -> Iterator[Action]:
    for other in case.diagnosis.elsewhere[:1] if case.culprit else ():
        text = (
            f"For the separate trouble in {other.service}: {advice_for(case, other)[Urgency.NOW]}"
        )
        yield Action(text=text, urgency=Urgency.NEXT, evidence=other.evidence[:1])


def _to_settle_it(case: DiagnosedFindings) -> Iterator[str]:
    if case.degraded:
        yield "Mend the faults listed under Not seen, then ask again."
    if lead := case.culprit:
        yield (
            f"Ask again with --service {lead.service} and a later or longer window: "
            "a real fault lasts or spreads."
        )
        if after := after_trigger(case, lead):
            yield f"It began {after}: be ready to undo that."
        elif not changes_are_known(case, lead):
            yield f"Check whether {lead.service} was released or reconfigured around that time."
    elif not case.has_data and not case.all_failed:
        yield "Check the window and its zone (--at, --tz), the tenant, and the sources' retention."
    elif unread(case.gaps, case.scope):
        yield "Check by hand what is listed under Not seen, or make it readable, and ask again."
    elif firing := firing_alerts(case.alerts, case.scope):
        # For an alert that was handed in, the advice opens with this already.
        others = [one.alert.name for one in firing if not one.leads][:1]
        yield from (f"Run the query of {name}: it watches something else." for name in others)
    elif not case.degraded:
        whom = listed(list(case.scope.services)) or "your services"
        yield f"Give a source with the latency, errors or logs of {whom}, or a longer window."
    if case.has_data and not any(fact.signal in SYMPTOMS for fact in case.evidence):
        yield "Add request metrics (--prometheus): they show whether callers were affected."


def _if_still_worried(case: DiagnosedFindings) -> Iterator[Action]:
    for suspect in case.diagnosis.elsewhere[:1]:
        text = f"Look into the trouble elsewhere: ask again with --service {suspect.service}."
        yield Action(text=text, urgency=Urgency.NOW)
    text = "If you did see a problem, check the window and its zone, or widen it."
    yield Action(text=text, urgency=Urgency.LATER)
