"""The kinds of cause: which evidence points at each, and what to say about it."""

import re
import tomllib
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib.resources import files

from opsagent.domain.diagnosis import Kind
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import CAUSES, Signal


@dataclass(frozen=True, slots=True)
class Cause:
    happened: str
    actions: list[str]
    logs: str = ""
    unless: str = ""
    variants: list[dict[str, str]] = field(default_factory=list)


@cache
def _causes() -> dict[Kind, Cause]:
    tables = tomllib.loads(files(__package__).joinpath("causes.toml").read_text("utf-8"))
    return {Kind(name): Cause(**table) for name, table in tables.items()}


def cause_of(kind: Kind) -> Cause:
    return _causes().get(kind) or _causes()[Kind.UNKNOWN]


@lru_cache(maxsize=1024)
def kind_in_log(template: str, exception_line: str) -> Kind | None:
    """The root exception is nearer the cause than the message that wraps it."""
    whole = f"{template} {exception_line}"
    for text in (exception_line, template):
        for kind, cause in _causes().items():
            named = cause.logs and re.search(cause.logs, text, re.IGNORECASE)
            if named and not (cause.unless and re.search(cause.unless, whole, re.IGNORECASE)):
                return kind
    return None


def reports_failed_request(template: str) -> bool:
    """Access logs are often written at info level, whatever the status."""
    return bool(re.search(r'(?i)(status|code)\w*"?[=: ]+"?5\d\d\b', template))


def is_oom_kill(fact: Evidence) -> bool:
    kills = fact.signal in (Signal.MEMORY, Signal.CRASH)
    return kills and bool(re.search(r"(?i)(?<![a-z])oom", fact.measure))


def kind_shown_by(fact: Evidence) -> Kind | None:
    """None for a symptom, which any cause could produce."""
    if fact.pattern:
        # An info line that mentions a pool or a certificate is usually just describing it.
        calm = fact.pattern.level in ("info", "debug")
        return None if calm else kind_in_log(fact.pattern.template, fact.pattern.cause)
    if is_oom_kill(fact):
        return Kind.MEMORY
    return Kind(fact.signal.value) if fact.signal in CAUSES | {Signal.NETWORK} else None
