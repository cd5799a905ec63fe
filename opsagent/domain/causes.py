"""Reads causes.toml, which defines the kinds of cause and describes each of the keys below."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any, Literal

KIND_NAME = r"^[a-z][a-z0-9-]{0,39}$"
_TEXT_KEYS = ("happened", "now", "next", "later")


@dataclass(frozen=True, slots=True)
class Variant:
    """Texts that replace a kind's usual ones, and the conditions for using them."""

    texts: Mapping[str, str]
    signal: str = ""
    subtype: str = ""
    growing: bool = False
    logged: str = ""


@dataclass(frozen=True, slots=True)
class CalleeFailure:
    """How a kind shows when a caller's error lines blame a callee."""

    logs: str | bool = False
    signals: Sequence[str] = ("errors",)
    happened: str = ""
    now: str = "Check that {service} is up and can be reached from {callers}."


@dataclass(frozen=True, slots=True)
class Cause:
    """One kind's entry in causes.toml."""

    texts: Mapping[str, str]  # happened, now, next and later
    words: str
    callee: CalleeFailure
    variants: Sequence[Variant]
    signals: Sequence[str] = ()
    subtypes: Sequence[str] = ()
    logs: str = ""
    unless: str = ""
    any_level: str = ""
    symptom: bool = False
    internal: bool = False
    backpressure: bool = False
    surge: Literal["any", "doubled"] | None = None
    causes_restarts: bool = False
    ignores_scaling: bool = False
    loose_words: str = ""
    runbook_topics: Sequence[str] = ()
    releases_known: Mapping[str, str] = field(default_factory=dict)
    ruled_out: str = ""
    placeholders: Mapping[str, Sequence[str]] = field(default_factory=dict)


def parse_causes(text: str) -> dict[str, Cause]:
    """Return the entries by name: causes first and then symptoms, each in the file's order."""
    causes = {}
    for name, table in tomllib.loads(text).items():
        try:
            causes[name] = _parse_entry(name, table)
        except (TypeError, ValueError) as error:
            raise ValueError(f"causes.toml: the entry [{name}] is invalid: {error}") from None
    return dict(sorted(causes.items(), key=lambda entry: entry[1].symptom))


def _parse_entry(name: str, table: dict[str, Any]) -> Cause:
    if missing := [key for key in _TEXT_KEYS if key not in table]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    if table.get("surge") not in (None, "any", "doubled"):
        raise ValueError('surge must be "any" or "doubled"')
    table.setdefault("words", rf"\b{name.replace('-', '.')}")
    table["callee"] = CalleeFailure(**table.get("callee", {}))
    table["variants"] = [Variant(_pop_texts(row), **row) for row in table.get("variants", ())]
    return Cause(_pop_texts(table), **table)


def _pop_texts(table: dict[str, Any]) -> dict[str, str]:
    return {key: table.pop(key) for key in _TEXT_KEYS if key in table}


@cache
def component_advice() -> Mapping[str, Mapping[str, Mapping[str, str]]]:
    """Return the texts of advice.toml, by role or product, and then by kind or subtype."""
    return tomllib.loads(files(__package__).joinpath("advice.toml").read_text("utf-8"))


CAUSE_ENTRIES = parse_causes(files(__package__).joinpath("causes.toml").read_text("utf-8"))
