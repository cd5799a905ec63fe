"""Matches a text against the cues and the named patterns of cues.toml."""

import re
import tomllib
import unicodedata
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from opsagent.domain.answer import Role
from opsagent.supervisor.topic import is_complaint
from opsagent.timeparse.links import find_links, without_links
from opsagent.util.text import one_line

# "history-service" is a name, and says nothing about what is asked.
_SERVICE_NAME = re.compile(r"(?<![\w-])[a-z][\w-]{0,80}[-_](?:service|svc|api)(?![\w-])", re.ASCII)
_QUOTED = re.compile(r'"[^"]{1,200}"|“[^”]{1,200}”|`[^`]{1,200}`')
# Shorter words are often one letter from another word, so only swapped letters count as a typo.
_MIN_MISSPELT_LENGTH = 5
_OPERATIONAL_CUES = ("measure", "thing", "logs", "symptom", "documents")


@dataclass(frozen=True, slots=True)
class _Cue:
    role: Role
    name: str
    kind: str  # topic, request or frame
    weight: float
    pattern: re.Pattern[str]


@dataclass(frozen=True, slots=True)
class RoleScore:
    """The role that a text scores highest for. With no cue at all, that is reception."""

    role: Role
    cues: frozenset[str]  # the names of that role's cues that matched
    asks: bool  # the text makes a request, and does not only name a topic


def score_roles(text: str) -> RoleScore:
    words = normalise(text)
    matched = [
        cue
        for cue in _cues()
        if cue.pattern.search(words) or (cue.name == "symptom" and is_complaint(words))
    ]
    if any(cue.name in _OPERATIONAL_CUES for cue in matched):  # "hotel latency" is not off topic
        matched = [cue for cue in matched if cue.name != "elsewhere"]
    best, best_score = RoleScore(Role.RECEPTION, frozenset(), False), 0.0
    for role in Role:
        cues = [cue for cue in matched if cue.role is role]
        topic = max((cue.weight for cue in cues if cue.kind == "topic"), default=0)
        asked = sum(c.weight for c in cues if c.kind == "request" or (c.kind == "frame" and topic))
        if topic + asked > best_score:
            best, best_score = (
                RoleScore(role, frozenset(c.name for c in cues), bool(asked)),
                topic + asked,
            )
    return best


def matched_cues(role: Role, text: str) -> set[str]:
    """Return the names of the role's cues in the text, whichever role scores highest."""
    words = normalise(text)
    return {cue.name for cue in _cues() if cue.role is role and cue.pattern.search(words)}


@cache
def named_pattern(name: str) -> re.Pattern[str]:
    """Return a pattern from the `named` tables of cues.toml."""
    return _compile_table(_cue_tables()["named"][name])


def normalise(text: str) -> str:
    """Normalise case, spacing and typos to the form that the patterns are written for."""
    text = without_links(text, find_links(text))  # a dashboard's title is not what is asked
    text = unicodedata.normalize("NFKC", one_line(text)).lower()
    text = _SERVICE_NAME.sub("xservice", re.sub("['’]", "", text))
    if re.search(r"\w", unquoted := _QUOTED.sub("", text)) and unquoted != text:
        text = _QUOTED.sub("x", text)  # a quoted log line is not the asker's own words
    text = " ".join(re.sub(r"[a-z][a-z0-9]*", _correct_typo, text).split())
    return re.sub(r" (?=[^\x00-\x7f])|(?<=[^\x00-\x7f]) ", "", text).strip(" ,")


def _correct_typo(match: re.Match[str]) -> str:
    word, tables = match[0], _cue_tables()
    spelt: list[str] = tables["spelt"].split()
    if word in tables["short"] or word in spelt or word in tables["real"].split():
        return str(tables["short"].get(word, word))
    return next((meant for meant in spelt if _is_typo(word, meant)), word)


def _is_typo(word: str, meant: str) -> bool:
    if abs(len(word) - len(meant)) > 1 or word[0] != meant[0]:
        return False
    index = next((n for n, (a, b) in enumerate(zip(word, meant, strict=False)) if a != b), None)
    if index is None:  # one is a prefix of the other, which is more often an ending than a typo
        return len(meant) > len(word) > _MIN_MISSPELT_LENGTH
    got, wanted = word[index:], meant[index:]
    if got[1::-1] + got[2:] == wanted:
        return True
    one_letter = got[1:] in (wanted, wanted[1:]) or got == wanted[1:]
    return one_letter and len(meant) >= _MIN_MISSPELT_LENGTH


@cache
def _cue_tables() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("cues.toml").read_text("utf-8"))


@cache
def _cues() -> list[_Cue]:
    return [
        _Cue(Role(table["role"]), table["name"], kind, table[kind], _compile_table(table))
        for table in _cue_tables()["cue"]
        for kind in ("topic", "request", "frame")
        if kind in table
    ]


def _compile_table(table: dict[str, Any]) -> re.Pattern[str]:
    return re.compile(
        rf"(?<![a-z0-9_]){_alternatives(table['en'])}(?![a-z0-9_])|{_alternatives(table['zh'])}"
    )


def _alternatives(text: str) -> str:
    joined = "|".join(re.split(r" \| |\n", text.strip()))
    return re.sub(
        r"\{([a-z_]+)\}",
        lambda name: _alternatives(_cue_tables()["lists"][name[1]]),
        f"(?:{joined})",
    )
