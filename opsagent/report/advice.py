"""Writes a report's actions: the advice from causes.toml, or how to settle an open verdict."""

import re
from collections.abc import Iterator, Mapping

from opsagent.analysis.logs.access import route_of
from opsagent.analysis.thresholds import TRAFFIC_STOPPED
from opsagent.diagnosis.causes import is_oom_kill, kind_in_log, kind_shown_by
from opsagent.diagnosis.severity import fell_to, is_failure, is_strain
from opsagent.diagnosis.triggers import trigger_of
from opsagent.diagnosis.verdict import blind_gaps, firing_alerts
from opsagent.domain.causes import Variant, component_advice
from opsagent.domain.diagnosis import Kind, Rule, Suspect, Verdict
from opsagent.domain.evidence import Evidence
from opsagent.domain.products import Role, product_called_in
from opsagent.domain.report import Action, DiagnosedFindings, Urgency
from opsagent.domain.signals import LOCALISED, LOG_SIGNALS, SYMPTOMS, Signal, Subtype
from opsagent.report.inferences import (
    after_trigger,
    changes_are_known,
    deductions_by,
    undo_action,
    unless_recovered,
)
from opsagent.util.text import excerpt, one_line
from opsagent.util.units import Unit, listed, quantity

_MAX_NAME_LENGTH, _MAX_MESSAGE_LENGTH, _MAX_CLAUSE_LENGTH = 80, 100, 200
_MAX_LENGTHS = {"statement": _MAX_CLAUSE_LENGTH, "url": _MAX_CLAUSE_LENGTH}
_PLACEHOLDER_FOR_LABEL = {
    "instance": "pod",
    "mountpoint": "volume",
    "persistentvolumeclaim": "volume",
    "consumergroup": "group",
    "route": "endpoint",
}
_HOLDER_LABELS = {
    "usename": "user",
    "mysql_user": "user",
    "application_name": "application",
    "datname": "database",
}
_LOG_PLACEHOLDERS = dict(item for kind in Kind for item in kind.cause.placeholders.items())

_GAVE_UP = re.compile(r"(?i)\b(?:aborted|exiting)\b")  # the line before it usually says why
_CHOICES, _PLACEHOLDER = re.compile(r"\[([^][]*)]"), re.compile(r"\{(\w+)}")
_Placeholders = Iterator[tuple[str, str]]


def actions(case: DiagnosedFindings) -> tuple[Action, ...]:
    """Return the report's actions, the most urgent first."""
    unsorted = (*_main_actions(case), *_other_incident_actions(case))
    return tuple(sorted(unsorted, key=lambda action: list(Urgency).index(action.urgency)))


def advice_for(case: DiagnosedFindings, suspect: Suspect) -> dict[str, str]:
    """Return the suspect's texts under the keys `happened`, `now`, `next` and `later`."""
    if fault := case.cited(suspect)[0].fault:
        return fault.model_dump(include={"happened", *Urgency})
    cause, values = suspect.kind.cause, _placeholders(case, suspect)
    texts = dict(cause.texts)
    if changes_are_known(case, suspect):
        texts |= cause.releases_known
    facts = case.cited(suspect)
    deciding = [facts[0], *(fact for fact in facts if kind_shown_by(fact) is suspect.kind)]
    logged_subtype = ""
    for variant in cause.variants:
        known = all(_can_fill(values, _CHOICES.sub("", text)) for text in variant.texts.values())
        if known and _meets_a_condition(variant, deciding):
            texts |= variant.texts
            logged_subtype = variant.subtype if variant.logged else ""
            break
    texts |= _for_component(suspect, deciding, logged_subtype)
    return {key: _fill_template(text, values) for key, text in texts.items()}


def _for_component(suspect: Suspect, deciding: list[Evidence], logged: str) -> dict[str, str]:
    """Return the texts for the suspect's role and product, each more specific one winning."""
    own = [fact for fact in deciding if fact.service == suspect.service]
    if suspect.kind is not Kind.LATENCY:  # statements that wait for a lock are slow too
        own = [fact for fact in own if fact.subtype is not Subtype.SLOW_STATEMENTS]
    # A subtype speaks for the cause only if every deciding measurement has it.
    measured = {fact.subtype for fact in own if not fact.pattern}
    subtype = own[0].subtype if own and len(measured) <= 1 else None
    texts: dict[str, str] = {}
    for cause in (suspect.kind, subtype or logged):
        for component in (suspect.role, suspect.product):
            texts |= component_advice().get(component or "", {}).get(cause or "", {})
    return texts


def telling_line(case: DiagnosedFindings, suspect: Suspect) -> Evidence | None:
    """Return the log pattern that best explains a suspect, rather than the most frequent one."""

    def merit(fact: Evidence) -> tuple[bool, ...]:
        assert fact.pattern
        return (
            kind_in_log(fact.pattern.template, fact.pattern.cause) is suspect.kind,
            fact.service == suspect.service,
            bool(fact.pattern.frame),
            bool(fact.pattern.exception or fact.pattern.address or is_strain(fact)),
            not _GAVE_UP.search(fact.pattern.template),
        )

    # A datastore's clients often say more about it than it does.
    clients = suspect.affects if suspect.role is Role.DATASTORE else ()
    of_clients = (
        fact
        for name in clients
        for fact in case.facts(name, Signal.LOG_PATTERN)
        if fact.abnormal and (line := fact.pattern)
        if (product := product_called_in(line.text))
        if product.name == suspect.product
    )
    lines = [
        fact
        for fact in (*case.cited(suspect), *of_clients)
        if (line := fact.pattern) and (is_failure(line) or kind_shown_by(fact) or is_strain(fact))
        if line.exception or not route_of(line.message) or line.address  # a request says no more
    ]
    return max(lines, key=merit, default=None)


def sign_of_not_answering(case: DiagnosedFindings, suspect: Suspect) -> Evidence | None:
    """Return a fact showing that the suspect stopped answering. None if it still logs errors."""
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


def _main_actions(case: DiagnosedFindings) -> tuple[Action, ...]:
    if case.diagnosis.verdict is Verdict.INCONCLUSIVE:
        texts = list(_next_checks(case))
    elif case.culprit:
        texts = _remedies(case, case.culprit)
        if trigger := trigger_of(case.culprit, case.evidence):
            then = zip(texts, (Urgency.NEXT, Urgency.NEXT, Urgency.LATER), strict=False)
            first = undo_action(case, case.culprit, trigger)
            return (first, *(Action(text=text, urgency=when) for text, when in then))
    else:
        return tuple(_actions_when_healthy(case))
    return tuple(
        Action(text=text, urgency=when) for text, when in zip(texts, Urgency, strict=False)
    )


def _remedies(case: DiagnosedFindings, culprit: Suspect) -> list[str]:
    advice = advice_for(case, culprit)
    now, *rest = (advice[when] for when in Urgency)
    if not culprit.trigger:
        now = unless_recovered(case, culprit, now)
    if not (culprit.onset or case.cited(culprit)[0].fault):
        rest[0] = "Ask again with a longer window, such as --since 14d, to find when it began."
    return [now, *rest]


def _other_incident_actions(case: DiagnosedFindings) -> Iterator[Action]:
    for other in case.diagnosis.elsewhere[:1] if case.culprit else ():
        text = (
            f"For the separate trouble in {other.service}: {advice_for(case, other)[Urgency.NOW]}"
        )
        yield Action(text=text, urgency=Urgency.NEXT, evidence=other.evidence[:1])


def _next_checks(case: DiagnosedFindings) -> Iterator[str]:
    if case.degraded:
        yield "Fix the problems listed under Not seen, then ask again."
    if case.culprit:
        yield from _checks_of_lead(case, case.culprit)
    elif not case.has_data and not case.all_failed:
        yield "Check the window and its zone (--at, --tz), the tenant, and the sources' retention."
    elif blind_gaps(case.gaps, case.scope):
        yield "Check by hand what is listed under Not seen, or make it readable, and ask again."
    elif firing := firing_alerts(case.alerts, case.scope):
        # For an alert that was handed in, the advice opens with this already.
        others = [placed.alert.name for placed in firing if not placed.leads][:1]
        yield from (f"Run the query of {name}: it watches something else." for name in others)
    elif not case.degraded:
        whom = listed(list(case.scope.services)) or "your services"
        yield f"Give a source with the latency, errors or logs of {whom}, or a longer window."
    if case.has_data and not any(fact.signal in SYMPTOMS for fact in case.evidence):
        yield "Add request metrics (--prometheus): they show whether callers were affected."


def _checks_of_lead(case: DiagnosedFindings, lead: Suspect) -> Iterator[str]:
    if fault := case.cited(lead)[0].fault:
        yield from (fault.now, fault.next)
        return
    yield (
        f"Ask again with --service {lead.service} and a later or longer window: "
        "a real fault lasts or spreads."
    )
    if after := after_trigger(case, lead):
        yield f"It began {after}: be ready to undo that."
    elif lead.role is Role.DATASTORE:
        yield advice_for(case, lead)[Urgency.NEXT]
    elif not changes_are_known(case, lead):
        yield f"Check whether {lead.service} was released or reconfigured around that time."


def _actions_when_healthy(case: DiagnosedFindings) -> Iterator[Action]:
    for suspect in case.diagnosis.elsewhere[:1]:
        text = f"Look into the trouble elsewhere: ask again with --service {suspect.service}."
        yield Action(text=text, urgency=Urgency.NOW)
    text = "If you did see a problem, check the window and its zone, or widen it."
    yield Action(text=text, urgency=Urgency.LATER)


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


def _fill_template(template: str, values: Mapping[str, str]) -> str:
    """Fill in a template. Values go in last and in one pass, so brackets in them stay text."""

    def choice(match: re.Match[str]) -> str:
        return next((text for text in match[1].split("|") if _can_fill(values, text)), "")

    return _PLACEHOLDER.sub(lambda match: values[match[1]], _CHOICES.sub(choice, template))


def _can_fill(values: Mapping[str, str], text: str) -> bool:
    return all(name in values for name in _PLACEHOLDER.findall(text))


def _placeholders(case: DiagnosedFindings, suspect: Suspect) -> dict[str, str]:
    """Return the value of each placeholder that the evidence gives. Metrics outrank log lines."""
    facts = case.cited(suspect)
    best = filter(None, [telling_line(case, suspect)])
    values = dict(_from_logs([*facts[::-1], *best], suspect.kind))
    values |= {
        _PLACEHOLDER_FOR_LABEL.get(label, label): value for label, value in suspect.labels.items()
    }
    values |= dict(_limits(case, suspect)) | dict(_figures(case, suspect, facts))
    if trigger := trigger_of(suspect, case.evidence):
        values |= {
            "change": re.sub("^a ", "the ", trigger.change.name),
            "previous": trigger.change.previous or "",
        }
    if facts[0].subtype is Subtype.CONSUMER_LAG and "topic" in facts[0].labels:
        values["group"] = suspect.service  # a consumer group is reported as a service
    values |= dict(_neighbours(case, suspect))
    shown = {
        name: text if name == "message" else excerpt(text, _MAX_LENGTHS.get(name, _MAX_NAME_LENGTH))
        for name, text in values.items()
        if text
    }
    onset = case.scope.clock(suspect.onset) if suspect.onset else "the onset"
    shown |= {name: one_line(text, _MAX_CLAUSE_LENGTH) for name, text in _clauses(case, suspect)}
    return shown | {"service": suspect.service, "onset": onset}


def _from_logs(facts: list[Evidence], kind: Kind) -> _Placeholders:
    finders = {**_LOG_PLACEHOLDERS, **kind.cause.placeholders}
    for fact in facts:
        if fact.signal is Signal.EXCEPTIONS:
            yield "exception", fact.measure
        if not (pattern := fact.pattern):
            continue
        telling = is_failure(pattern) or kind_shown_by(fact) or is_strain(fact)
        if pattern.level in ("info", "debug") and not telling:
            continue
        yield "message", f'"{excerpt(pattern.cause or pattern.template, _MAX_MESSAGE_LENGTH)}"'
        specifics = {
            "exception": pattern.exception,
            "address": pattern.address,
            "frame": pattern.frame,
        }
        yield from ((name, value) for name, value in specifics.items() if value)
        text = f"{pattern.cause}\n{pattern.example}\n{pattern.detail}"
        for name, regexes in finders.items():
            if match := next(
                filter(None, (re.search(regex, text, re.I) for regex in regexes)), None
            ):
                yield name, match[1]


def _limits(case: DiagnosedFindings, suspect: Suspect) -> _Placeholders:
    limits = [fact for fact in case.facts(suspect.service, Signal.OTHER) if not fact.model_written]
    for fact in sorted(limits, key=lambda fact: fact.during or 0):  # the fullest volume comes last
        same = all(suspect.labels.get(key, value) == value for key, value in fact.labels.items())
        if fact.subtype is Subtype.CONNECTION_HOLDER:
            yield "held", quantity(fact.during or 0, fact.unit)
            yield "holder", _holder(fact.labels)
        elif same and fact.during:
            yield (fact.subtype or "limit").replace("-", "_"), quantity(fact.during, fact.unit)
            yield "volume", fact.labels.get("mountpoint") or suspect.labels.get("mountpoint", "")


def _holder(labels: Mapping[str, str]) -> str:
    """Describe the sessions with these labels, as in 'idle sessions of the user reporting'."""
    owners = [f"{noun} {labels[key]}" for key, noun in _HOLDER_LABELS.items() if labels.get(key)]
    return (
        f"{labels.get('state', '')} sessions of the {' and '.join(owners[:2]) or 'server'}".strip()
    )


def _figures(case: DiagnosedFindings, suspect: Suspect, facts: list[Evidence]) -> _Placeholders:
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


def _neighbours(case: DiagnosedFindings, suspect: Suspect) -> _Placeholders:
    if suspect != case.culprit:
        return
    for surge in deductions_by(case, Rule.SURGE):
        yield "entry", listed(list(surge.others))
    pools = (fact for name in suspect.affects for fact in case.facts(name, Signal.CONNECTION_POOL))
    pooling = sorted({fact.service for fact in pools if fact.abnormal})
    # A service that calls nothing, and that several others keep pools for, is a data store.
    if len(pooling) > 1 and not case.callees:
        yield "pooling", listed(pooling, 2)


def _clauses(case: DiagnosedFindings, suspect: Suspect) -> _Placeholders:
    """Yield placeholders that hold whole statements, which say where to look."""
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
