"""Reads `cues.toml`, and weighs a text by it."""

import re
import tomllib
import unicodedata
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from opsagent.domain.answer import Role
from opsagent.util.text import one_line

# "history-service" is a name, and says nothing about what is asked.
_SERVICE_NAME = re.compile(r"(?<![\w-])[a-z][\w-]{0,80}[-_](?:service|svc|api)(?![\w-])", re.ASCII)
_QUOTED = re.compile(r'"[^"]{1,200}"|“[^”]{1,200}”|`[^`]{1,200}`')
# Most shorter words are one letter away from another real word; only a swap is a slip in them.
_MIN_MISSPELT_LENGTH = 5
_OF_THE_TRADE = ("measure", "thing", "logs", "symptom", "documents")


@dataclass(frozen=True, slots=True)
class Cue:
    role: Role
    name: str
    kind: str  # topic, request or frame
    weight: float
    pattern: re.Pattern[str]


@dataclass(frozen=True, slots=True)
class RoleScore:
    """The role that a text weighs most for. With no cue at all, that is reception."""

    role: Role
    heard: frozenset[str]  # the names of that role's cues
    asks: bool  # it holds a request, and not only a topic


@cache
def _tables() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("cues.toml").read_text("utf-8"))


def _either(text: str) -> str:
    joined = "|".join(re.split(r" \| |\n", text.strip()))
    return re.sub(
        r"\{([a-z_]+)\}", lambda name: _either(_tables()["lists"][name[1]]), f"(?:{joined})"
    )


def _compiled(table: dict[str, Any]) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z0-9_]){_either(table['en'])}(?![a-z0-9_])|{_either(table['zh'])}")


@cache
def named(name: str) -> re.Pattern[str]:
    return _compiled(_tables()["named"][name])


@cache
def _cues() -> list[Cue]:
    return [
        Cue(Role(table["role"]), table["name"], kind, table[kind], _compiled(table))
        for table in _tables()["cue"]
        for kind in ("topic", "request", "frame")
        if kind in table
    ]


def _is_slip(word: str, meant: str) -> bool:
    if abs(len(word) - len(meant)) > 1 or word[0] != meant[0]:
        return False
    at = next((n for n, (a, b) in enumerate(zip(word, meant, strict=False)) if a != b), None)
    if at is None:  # one goes on where the other ends: more likely an ending than a slip
        return len(meant) > len(word) > _MIN_MISSPELT_LENGTH
    got, wanted = word[at:], meant[at:]
    if got[1::-1] + got[2:] == wanted:
        return True
    one_letter = got[1:] in (wanted, wanted[1:]) or got == wanted[1:]
    return one_letter and len(meant) >= _MIN_MISSPELT_LENGTH


def _respelt(match: re.Match[str]) -> str:
    word, tables = match[0], _tables()
    spelt: list[str] = tables["spelt"].split()
    if word in tables["short"] or word in spelt or word in tables["real"].split():
        return str(tables["short"].get(word, word))
    return next((meant for meant in spelt if _is_slip(word, meant)), word)


def folded(text: str) -> str:
    """The one spelling that the patterns are written for."""
    text = unicodedata.normalize("NFKC", one_line(text)).lower()
    text = _SERVICE_NAME.sub("xservice", re.sub("['’]", "", text))
    if re.search(r"\w", unquoted := _QUOTED.sub("", text)) and unquoted != text:
        text = _QUOTED.sub("x", text)  # a quoted log line is not the asker's own words
    text = " ".join(re.sub(r"[a-z][a-z0-9]*", _respelt, text).split())
    return re.sub(r" (?=[^\x00-\x7f])|(?<=[^\x00-\x7f]) ", "", text).strip(" ,")


def heard_by(role: Role, text: str) -> set[str]:
    """The names of the role's cues that the text holds, whichever role it weighs most for."""
    words = folded(text)
    return {cue.name for cue in _cues() if cue.role is role and cue.pattern.search(words)}


def weigh(text: str) -> RoleScore:
    words = folded(text)
    heard = [cue for cue in _cues() if cue.pattern.search(words)]
    if any(cue.name in _OF_THE_TRADE for cue in heard):  # there may well be a hotel service
        heard = [cue for cue in heard if cue.name != "elsewhere"]
    best, most = RoleScore(Role.RECEPTION, frozenset(), False), 0.0
    for role in Role:
        own = [cue for cue in heard if cue.role is role]
        topic = max((cue.weight for cue in own if cue.kind == "topic"), default=0)
        asked = sum(c.weight for c in own if c.kind == "request" or (c.kind == "frame" and topic))
        if topic + asked > most:
            best, most = RoleScore(role, frozenset(c.name for c in own), bool(asked)), topic + asked
    return best


def is_plain_word(word: str) -> bool:
    """One of the trade or of the language, and so not taken for a service's name."""
    words = folded(word)
    return not words or bool(named("plain").fullmatch(words) or weigh(word).heard)
