"""Finds the kind of cause that a fact points at, from the entries of domain/causes.toml."""

import re
from functools import lru_cache

from opsagent.domain.diagnosis import Kind
from opsagent.domain.evidence import Evidence, LogPattern
from opsagent.domain.products import product_called_in
from opsagent.domain.signals import Signal, Subtype

_KIND_BY_SIGNAL = {Signal(name): kind for kind in Kind for name in kind.cause.signals}
_KIND_BY_SUBTYPE = {Subtype(name): kind for kind in Kind for name in kind.cause.subtypes}
# A panic often quotes the error that caused it, so `crash` is tried last.
_LOGGED_KINDS = sorted((kind for kind in Kind if kind.cause.logs), key=lambda k: k is Kind.CRASH)


def kind_shown_by(fact: Evidence) -> Kind | None:
    """Return the cause that a fact points at, or None if it shows only a symptom."""
    if line := fact.pattern:
        # An info line that mentions a pool or a certificate is usually just describing it.
        harmless = line.level in ("info", "debug") and not line.speaks_of_failure
        harmless = harmless and not kind_in_notice(line.template)
        kind = kind_in_log(line.template, line.cause)
        if kind and (harmless or _is_passed_on(line, kind)):
            return None
    else:
        kind = _kind_of_measurement(fact)
    return kind if kind and not kind.cause.symptom else None


def _is_passed_on(line: LogPattern, kind: Kind) -> bool:
    """Return whether a driver reports its datastore's lack of memory or disk, and not its own."""
    text, of_callee = line.text, kind.cause.callee.logs
    if not (kind.cause.internal and isinstance(of_callee, str) and product_called_in(text)):
        return False
    return bool(re.search(of_callee, text, re.I))


def symptom_shown_by(fact: Evidence) -> Kind:
    """Return the kind to report for a fact when no cause was found."""
    kind = _kind_of_measurement(fact)
    return kind if kind and kind.cause.symptom else Kind.ERRORS


@lru_cache(maxsize=1024)
def kind_in_log(template: str, exception_line: str) -> Kind | None:
    """Return the kind that a log line names. Its root exception outranks the wrapping message."""
    whole = f"{template} {exception_line}"
    for text in (exception_line, template):
        for kind in _LOGGED_KINDS:
            logs, unless = kind.cause.logs, kind.cause.unless
            if re.search(logs, text, re.I) and not (unless and re.search(unless, whole, re.I)):
                return kind
    return kind_in_notice(template)


def kind_in_notice(template: str) -> Kind | None:
    """Return the kind that a line shows even at the info level, as a datastore's shutdown does."""
    kinds = (kind for kind in Kind if kind.cause.any_level)
    return next((kind for kind in kinds if re.search(kind.cause.any_level, template, re.I)), None)


def is_oom_kill(fact: Evidence) -> bool:
    return fact.subtype is Subtype.OOM_KILLS


def _kind_of_measurement(fact: Evidence) -> Kind | None:
    if fact.fault:
        return Kind.named(fact.fault.kind)
    by_subtype = _KIND_BY_SUBTYPE.get(fact.subtype) if fact.subtype else None
    return by_subtype or _KIND_BY_SIGNAL.get(fact.signal)
