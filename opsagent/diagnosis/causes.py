"""The kinds of cause: which evidence points at each, and what to say about it."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

from opsagent.domain.diagnosis import Kind
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import CAUSES, Signal, Subtype


@dataclass(frozen=True, slots=True)
class Variant:
    texts: dict[str, str]
    signal: str = ""
    subtype: str = ""
    growing: bool = False
    logged: str = ""

    @classmethod
    def of(cls, table: dict[str, Any]) -> "Variant":
        texts: dict[str, str] = {
            key: table.pop(key) for key in ("happened", "now", "next", "later") if key in table
        }
        return cls(texts, **table)

    def fits(self, facts: Sequence[Evidence]) -> bool:
        if not (self.signal or self.subtype or self.growing or self.logged):
            return True
        lines = [f"{fact.pattern.template} {fact.pattern.cause}" for fact in facts if fact.pattern]
        return any(
            fact.signal == self.signal
            or fact.subtype == self.subtype
            or (self.growing and fact.growth)
            for fact in facts
        ) or any(self.logged and re.search(self.logged, line, re.IGNORECASE) for line in lines)


@dataclass(frozen=True, slots=True)
class Cause:
    happened: str
    actions: list[str]
    logs: str = ""
    unless: str = ""
    variants: list[Variant] = field(default_factory=list)


@cache
def _causes() -> dict[Kind, Cause]:
    tables = tomllib.loads(files(__package__).joinpath("causes.toml").read_text("utf-8"))
    for table in tables.values():
        table["variants"] = list(map(Variant.of, table.get("variants", ())))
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


def is_oom_kill(fact: Evidence) -> bool:
    return fact.subtype is Subtype.OOM_KILLS


def kind_shown_by(fact: Evidence) -> Kind | None:
    """None for a symptom, which any cause could produce."""
    if fact.pattern:
        # An info line that mentions a pool or a certificate is usually just describing it.
        calm = fact.pattern.level in ("info", "debug") and not fact.pattern.speaks_of_failure
        return None if calm else kind_in_log(fact.pattern.template, fact.pattern.cause)
    if is_oom_kill(fact):
        return Kind.MEMORY
    return Kind(fact.signal.value) if fact.signal in CAUSES | {Signal.NETWORK} else None
