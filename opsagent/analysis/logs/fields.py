"""Finds the named values in a log line, such as its tenant, in JSON, logfmt or plain words."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from opsagent.analysis.logs.access import route_of
from opsagent.domain.logs import LogLine, labels_in
from opsagent.util.text import MASK

_MAX_CHARACTERS_READ = 2000
_NAME, _VALUE = r"[A-Za-z_][\w.-]{0,39}+", r"""[^\s"'\\,;|()\[\]{}]{1,80}+"""
# In a sentence, only these words are known to come before a name.
_NOUNS = "tenant|customer|account|org|merchant|client|region|zone|country|shard|version|plan"
_PAIR = re.compile(
    rf"""
      (?P<json>\\?"(?P<json_name>{_NAME})\\?"\ ?:\ ?)
        (?:\\?"(?P<text>[^"\\]{{1,80}}+)\\?" | (?P<number>[\w.-]{{1,40}}+)(?=[,}} ]))
    | (?<![\w.?&/-])(?P<logfmt>(?P<logfmt_name>{_NAME})=)["']?(?P<plain>{_VALUE})
    | \b(?P<prose>(?P<noun>(?i:{_NOUNS})):?\ )['\[]?(?P<word>{_VALUE})
    """,
    re.VERBOSE,
)
_DURATION_NAME = re.compile(r"(?i)duration|latency|elapsed|took|(?:response|request)_?time")
_DURATION = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?(ns|[uµ]s|ms|s)?")
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3}


class Field(NamedTuple):
    """A value, and the text that selects lines with it. A stream's label has no such text."""

    value: str
    text: str = ""
    name_text: str = ""  # selects the lines that have any value of the field
    after: str = ""  # the next character, which tells eu-1 from eu-10


def fields_in(line: LogLine) -> dict[str, Field]:
    """Return a line's fields by name, with the labels of its stream and a request's route."""
    text, fields = line.text[:_MAX_CHARACTERS_READ], dict[str, Field]()
    for match in _pairs(text):
        name = match["json_name"] or match["logfmt_name"] or match["noun"].lower()
        value = match["text"] or match["number"] or match["plain"] or match["word"].rstrip(".:")
        opening = match["json"] or match["logfmt"] or match["prose"]
        whole = match[0].rstrip(".:") if match["word"] else match[0]
        end = match.start() + len(whole)
        fields.setdefault(name, Field(value, whole, opening, text[end : end + 1]))
    if (route := route_of(text)) and (start := text.find(route)) >= 0 and "path" not in fields:
        end = start + len(route)
        fields.setdefault("route", Field(route, route, "", text[end : end + 1]))
    fields |= {name: Field(value) for name, value in labels_in(line.stream).items()}
    return {name: field for name, field in fields.items() if MASK[:-1] not in field.value}


def _pairs(text: str) -> Iterator[re.Match[str]]:
    """Yield the pairs, and those in the text of a JSON value such as the message."""
    for match in _PAIR.finditer(text):
        yield match
        if " " in (match["text"] or ""):
            yield from _PAIR.finditer(text, *match.span("text"))


def duration_in(fields: dict[str, Field]) -> float | None:
    """Return the duration that a line's fields state. With no unit, it is the bare number."""
    for name, field in fields.items():
        if _DURATION_NAME.search(name) and (match := _DURATION.fullmatch(field.value)):
            return float(match[1]) * _SECONDS.get(match[2] or "", 1)
    return None
