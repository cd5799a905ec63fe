"""The names and figures in a suspect's evidence that advice can repeat."""

import re
import tomllib
from collections.abc import Iterator
from functools import cache
from importlib.resources import files

from opsagent.analysis.thresholds import TRAFFIC_STOPPED
from opsagent.diagnosis.causes import is_oom_kill
from opsagent.diagnosis.severity import fell_to, is_failure
from opsagent.diagnosis.triggers import trigger_of
from opsagent.domain.diagnosis import Kind, Rule, Suspect
from opsagent.domain.evidence import Evidence
from opsagent.domain.report import DiagnosedFindings
from opsagent.domain.signals import LOCALISED, LOG_SIGNALS, Signal, Subtype
from opsagent.supervisor.synthesis.deductions import found
from opsagent.util.text import one_line
from opsagent.util.units import Unit, listed, quantity

_MAX_NAME_LENGTH, _MAX_MESSAGE_LENGTH, _MAX_CLAUSE_LENGTH = 80, 100, 200
_LABELS = {"instance": "pod", "mountpoint": "volume", "consumergroup": "group"}
_Words = Iterator[tuple[str, str]]


def particulars(case: DiagnosedFindings, suspect: Suspect) -> dict[str, str]:
    """Where two sources give a word, a measurement is trusted over a log line."""
    facts = case.cited(suspect)
    words = dict(_from_logs(facts[::-1]))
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


@cache
def _finders() -> dict[str, list[str]]:
    return tomllib.loads(files(__package__).joinpath("particulars.toml").read_text("utf-8"))


def _from_logs(facts: list[Evidence]) -> _Words:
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
        for word, regexes in _finders().items():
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
