"""Finds the level of a log line, and whether its text describes a failure.

`RULES` selects lines both here and on a log server, so its patterns use only what RE2 and Python
share: no lookaround, no whitespace class (they disagree on it), and `$` only where a newline would
do as well. Each is anchored and reads an entry's first line, so none is slow on a long one.

Keep them small and free of counted repeats, which Go unrolls. Above 500 instructions, as counted by
`regexp/syntax`, Go switches to a far slower matcher. The `TROUBLE` pattern uses all 500.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple

from opsagent.domain.logs import LineFilter, LineKind, LogLine, labels_in

_CHINESE_FAILURE_WORDS = ("失败", "错误", "异常", "超时", "拒绝")
# "No errors", "failed 0" and a path such as /error do not describe a failure.
_HARMLESS = re.compile(
    r"(?i)\b(?:no|0|zero|without(?: any)?) (?:\w+ )?(?:err|fail|exception)\w*|(?<![\w:/])/[\w/.-]+"
    r"|\b(?:errors?|fail(?:ed|ures?))(?: rate| count)?:? 0(?:\.0+)?%?(?![\w.])"
)
_MAX_MESSAGE_LENGTH = 2000

# In a plain line, the level comes before any quoted text or JSON, apart from Docker's wrapper.
_HEADER = r'(?:\{"log":")?[^"{\n]*?'
# `\dm` ends a colour code; `] channel.` is Monolog's.
_WORD_START = r"(?:^|[ \t\[|<]|\d[m:]|\] \w+\.)"
_TIMESTAMP = r"(?:[-\d:.,/+TZ ]|\x1b\[[\d;]*m)*"
_FIELD = r'(?:^|[ ".@])(?i:(?:log_?)?(?:l(?:eve|v)l|severity|@l)_?(?:name|text)?)(?:="?|" ?: ?")'
_CRASH = "fatal error: |Exception in th"
# A 5xx in the common, combined or Envoy access log. The header has no room for a level.
FAILED_REQUEST = (
    r"(?:(?:[\w.:-]+\d )?[-a-z\d.:]+ - [^ \n]+ )?\[\d[^ \]\n]*(?: [-+\d:]+)?\] "
    r'"[^"\n]*" 5\d\d\b'
)
_FAILED_IN_GIN = r"\[GIN[^|\n]*\|[^ \n]* 5"  # the status is its second column, perhaps in colour
_UNSTATED_ERROR = f"{_CRASH}|{FAILED_REQUEST}|{_FAILED_IN_GIN}"
_FRAME = r"\t|    | +at "
# The line of a stack trace that names the exception.
_EXCEPTION = (
    r"Caused by: |Traceback|[\w.$]*"
    r"(?:E(?:xception|rror)|\.\w*error|e(?:xception|rror)s\.\w+)(?:\$\w+)?(?:[:\r\n]| \[|$)"
)
_ERROR_HINTS = (
    *("ERR", "err", "Err", "FATAL", "fatal", "Fatal", "FTL", "CRIT", "crit", "Crit"),
    *("PANIC", "anic"),
    *("EMERG", "emerg", "Emerg", "ALERT", "alert", "Alert", "SEVERE", "evere", "fail", "Exception"),
    *("E0", "E1", "F0", "F1", 'l":5', 'l":6', 'l": 5', 'l": 6', '" 5', "| 5", "m 5"),
)
_TROUBLE_HINTS = (
    *_ERROR_HINTS,
    *("WARN", "arn", "WRN", "W0", "W1", 'l":4', 'l": 4', "Caused by", "Traceback", "exceptions."),
)
# Python backtracks and Go does not, so the search for a milder level stops this far into a line.
_MAX_BACKTRACK_LENGTH = 2048
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)
_UNSTATED_GROUP, _TRACE_GROUP = 1, 2

# Every `FAILURE` line contains one of these. They are a coarse filter of plain strings, because
# a pattern that is not anchored takes Loki twenty times as long.
_FAILURE_HINTS = (
    # Levels, as words and as numbers
    *("ERR", "rror", " err ", " err:", "err=", '"err"', "[err", "=err", "<err", "|err", "\terr"),
    *("WARN", "warn", "Warn", "WRN", "FATAL", "fatal", "Fatal", "FTL", "CRIT", "crit", "Crit"),
    *("PANIC", "panic", "Panic", "EMERG", "emerg", "Emerg", "ALERT", "alert", "Alert"),
    *("SEVERE", "evere"),
    *(f'evel":{space}{digit}' for space in ("", " ") for digit in "456"),
    *(f"{letter}{digit}" for letter in "EFW" for digit in "01"),  # klog's, before the month
    # Exceptions
    *("xception", "EXCEPTION", "Caused by", "Traceback"),
    # Words
    *("fail", "Fail", "FAIL", "efused", "REFUSED", "enied", "DENIED", "ejected", "imed out"),
    *("imeout", "TIMEOUT", "TIMEDOUT", "eadline", "DEADLINE", "vailable", "UNAVAILABLE"),
    *("nreachable", "nable to", "annot", "ould not", "ouldn't", "an't", "eset by", "roken pipe"),
    *("o route", "o such host", "ut of memory", "o space", "oo many", "xhausted", "eadlock"),
    *("borted", "crash", "Crash", "illed", "egfault", "orrupt", "nauthorized", "orbidden"),
    *("ECONN", "EPIPE", "UNREACH", "xpired", "x509", "xceeded", "ost conn", "onnection lost"),
    *("iving up", "ave up", "nvalid", "eclined", '"success":false', "success=false", "=Internal"),
    *("ENOSPC", "ENOTFOUND", "isk full", "isk is full"),
    *_CHINESE_FAILURE_WORDS,
    # Statuses
    *('" 5', "s=50", "e=50", 's":50', 'e":50', 's": 50', 'e": 50', 's":"50', 'e":"50'),
    *(" 500 ", " 502 ", " 503 ", " 504 "),
)

_FAILURE_TEXT = re.compile(
    r"""
    (?i:(?<![a-z])(?:
        refused | denied | rejected | timed\ out | deadline.?exceeded | unavailable | unreachable
      | not?\ (?:[a-z]+\ )?available | unable\ to | cannot | could\ ?n.t | can't | reset\ by
      | broken\ pipe | no\ route | no\ such\ host | out\ of\ memory | no\ space | too\ many
      | exhausted | deadlock | aborted | crash | killed | segfault | corrupt | unauthorized
      | forbidden | (?:certificate|cert|license|licence)\ (?:has\ |is\ )?expired | x509: | invalid\b
      | (?:timeout|limit|quota)\ (?:\w+\ ){0,2}exceeded | lost\ conn | connection\ lost | declined
      | (?:giving|gave)\ up | success"?[=:]\ ?false | code=(?:internal|unknown|dataloss)
        # Not where it names a count or a setting, as in errors=0, "error":null or timeout=30.
      | (?:err(?:ors?)?|fail(?:s|ed|ing|ures?)?|exceptions?|fatal|panic(?:ked)?)\b
        (?!(?:=|":\ ?|:\ (?=0\b(?![.\w])(?:$|[,;)]|\ \w+:)))(?:0\b|<?nil|null|none|false|""|\ |$))
      | (?<!with\ )(?<!with\ a\ )timeout\b
        (?!=|":|:?\ (?:is|set\ to)\ \d|:?\ \d[\w.]*(?:\ m?s|\ seconds)?(?:[.)]?$|[,;]?\ \w+[:=]))
    ))
    | [a-z](?:Error|Exception)\b | REFUSED | TIMEDOUT | \bE(?:CONN[A-Z]+|PIPE|NOSPC|NOTFOUND)\b
      # A status, unless a unit or a plural shows it to be an amount.
    | (?:^|[\ =:"])(?<!\d:)(?<!id=)5(?:0[0234]|(?<="\ 5)\d\d)
      (?:$|[",}]|\ (?![a-z]+s\b|[kKM]?B\b|of\b))
    """
    f"| {' | '.join(_CHINESE_FAILURE_WORDS)}",
    re.VERBOSE | re.ASCII,
)


class Level(IntEnum):
    UNKNOWN = 0
    DEBUG = 1
    INFO = 2
    WARNING = 3
    ERROR = 4  # also fatal, critical and panic


@dataclass(frozen=True)
class KindRule:
    """Selects the lines that contain a hint, match `pattern`, and match nothing in `unless`."""

    hints: tuple[str, ...]
    pattern: str
    unless: tuple[str, ...]


class Marker(NamedTuple):
    """A line's level, and where in the line it is stated."""

    level: Level
    start: int = 0
    end: int = 0
    is_field: bool = False  # it is a JSON or logfmt field


class _Spelling(NamedTuple):
    """The ways in which loggers write one level, as pieces of a regular expression."""

    words: str  # in capitals anywhere in the header, or in any case in brackets or a field
    capitals: str  # in capitals only
    labels: str  # in lower case before a colon, with at most a timestamp in front
    klog: str
    pino: str

    def plus(self, other: "_Spelling") -> "_Spelling":
        return _Spelling(
            f"{self.words}|{other.words}",
            f"{self.capitals}|{other.capitals}",
            f"{self.labels}|{other.labels}",
            self.klog + other.klog,
            self.pino + other.pino,
        )


_ERROR = _Spelling(
    words="ERR(?:OR)?|FATAL|CRIT(?:ICAL)?|D?PANIC|EMERG\\w*|ALERT|SEVERE",
    capitals="ERRO|FTL",
    labels="error|fail|crit|fatal|panic",
    klog="EF",
    pino="56",
)
_WARNING = _Spelling("WARN(?:ING)?", "WRN", "warn(?:ing)?", klog="W", pino="4")
_BELOW_WARNING = _Spelling(
    words="INFO(?:RMATION)?|DEBUG|TRACE|NOTICE|NOTE",
    capitals="INF|DBG|DEBU|TRC|LOG",
    labels="info|debug|dbug|trce",
    klog="I",
    pino="123",
)


def _plain_pattern(spelling: _Spelling, header: str = _HEADER) -> str:
    """Build the pattern for a level in a plain line. Each alternative captures only the marker."""
    return (
        rf"([{spelling.klog}])\d{{4}} \d|{_TIMESTAMP}({spelling.labels})[:\x1b]"
        rf"|{header}(?:{_WORD_START}({spelling.words}|{spelling.capitals})\b"
        rf"|[\[\t<|:]((?i:{spelling.words})) *[\]\t>|])"
    )


def _field_pattern(spelling: _Spelling) -> str:
    return rf'(?:{_FIELD}((?i:{spelling.words}))|"level": ?([{spelling.pino}])0)\b'


def _level_pattern(spelling: _Spelling) -> str:
    """Build the pattern for any line, without captures: each costs Go two instructions."""
    pattern = f"{_plain_pattern(spelling)}|.*{_field_pattern(spelling)}"
    return re.sub(r"(?<!\\)\((?!\?)", "(?:", pattern)


def _overruled_by(spelling: _Spelling) -> tuple[str, str]:
    """Build patterns for a line in which this milder level comes before a more severe one.

    They make the first level win without lookaround. Both kinds use the same loose pattern for the
    more severe level, so that every `ERROR` line is also a `TROUBLE` line.
    """
    header_without_error = r'(?:\{"log":")?(?:[^"{\nR]|R[^"{\nR])*?R?'
    severe = (
        r"ERR|FATAL|FTL|CRIT|PANIC|EMERG|ALERT|SEVERE|WA?RN"
        r'|[\[\t<|=":](?i:err|fat|cri|d?pan|eme|ale|sev|war)|l": ?[456]0'
    )
    plain, field = _plain_pattern(spelling, header_without_error), _field_pattern(spelling)
    # No other level may come before the field, as happens when an error quotes an info line.
    no_level = r"(?:[^vVR]|R[^R]|[vV][^eElL]|[vV][eE][^lLrR]|[vV][eE][rR][^iI])*?"
    return f"^(?:{plain}).*(?:{severe})", f"^{no_level}{field}.*(?:{severe})"


RULES: Mapping[LineKind, KindRule] = {
    LineKind.ERROR: KindRule(
        hints=_ERROR_HINTS,
        pattern=f"^(?:{_UNSTATED_ERROR}|{_level_pattern(_ERROR)})",
        unless=(f"^(?:{_FRAME}|{_EXCEPTION})", *_overruled_by(_BELOW_WARNING.plus(_WARNING))),
    ),
    LineKind.TROUBLE: KindRule(
        hints=_TROUBLE_HINTS,
        pattern=f"^(?:{_UNSTATED_ERROR}|{_EXCEPTION}|{_level_pattern(_ERROR.plus(_WARNING))})",
        unless=(f"^(?:{_FRAME})", *_overruled_by(_BELOW_WARNING)),
    ),
    LineKind.FAILURE: KindRule(hints=_FAILURE_HINTS, pattern="", unless=(f"^(?:{_FRAME})",)),
}


_ANY_LEVEL = _ERROR.plus(_WARNING).plus(_BELOW_WARNING)
_PLAIN_MARKER = re.compile(
    f"({_UNSTATED_ERROR})|({_FRAME}|{_EXCEPTION})|{_plain_pattern(_ANY_LEVEL)}", re.ASCII
)
_FIELD_MARKER = re.compile(_field_pattern(_ANY_LEVEL), re.ASCII)
_UNMARKED = Marker(Level.UNKNOWN)
# Levels by the first two characters of their marker. Any other marker is an error.
_LEVELS = {
    **dict.fromkeys(("de", "db", "tr", "1", "2"), Level.DEBUG),
    **dict.fromkeys(("in", "no", "lo", "i", "3"), Level.INFO),
    **dict.fromkeys(("wa", "wr", "w", "4"), Level.WARNING),
}


def is_kind(text: str, kind: LineKind) -> bool:
    """Return whether a server that is sent `RULES[kind]` would return this line."""
    if kind is LineKind.ALL:
        return True
    for hint in RULES[kind].hints:
        if hint in text:
            break
    else:
        return False
    if kind is LineKind.FAILURE:
        return not _compiled(kind)[1].match(text)
    # A digit's value matters only in a quoted level or a status. Other lines are matched with
    # their digits zeroed, so that an error repeated thousands of times hits the cache.
    if '"' not in text and not text.startswith("[GIN") and len(text) <= _MAX_BACKTRACK_LENGTH:
        return _matches_cached(text.translate(_DIGITS_TO_ZERO), kind)
    return _matches_rule(text, kind)


def find_marker(text: str) -> Marker:
    """Find the first level that a line states. A crash or a 5xx is an error; a trace has none."""
    plain = _PLAIN_MARKER.match(text)
    if plain and plain.lastindex == _UNSTATED_GROUP:
        return Marker(Level.ERROR)
    if plain and plain.lastindex == _TRACE_GROUP:
        return _UNMARKED
    before = text[: plain.end()] if plain else text.partition("\n")[0]
    if _may_hold_a_field(before) and (field := _FIELD_MARKER.search(before)):
        return _marker(field, is_field=True)
    return _marker(plain, is_field=False) if plain else _UNMARKED


def speaks_of_failure(message: str) -> bool:
    """Return whether a message describes a failure, by its words or by an HTTP status."""
    return bool(_FAILURE_TEXT.search(_HARMLESS.sub("", message[:_MAX_MESSAGE_LENGTH])))


def matches_filter(line: LogLine, line_filter: LineFilter) -> bool:
    """Return whether a line matches the filter, as a log server would decide it."""
    if line_filter.services and line.service not in line_filter.services:
        return False
    for text in line_filter.contains:
        if text not in line.text:
            return False
    if any(text in line.text for text in line_filter.excludes):
        return False
    if line_filter.labels and not labels_in(line.stream).items() >= {*line_filter.labels}:
        return False
    return line_filter.kind is LineKind.ALL or is_kind(line.text, line_filter.kind)


def _may_hold_a_field(text: str) -> bool:
    lowered = text.lower()
    return "level" in lowered or "lvl" in lowered or "severity" in lowered or "@l" in lowered


def _marker(match: re.Match[str], *, is_field: bool) -> Marker:
    group = match.lastindex or 0
    level = _LEVELS.get(match[group][:2].lower(), Level.ERROR)
    return Marker(level, match.start(group), match.end(group), is_field)


@cache
def _compiled(kind: LineKind) -> tuple[re.Pattern[str], ...]:
    rule = RULES[kind]
    return tuple(re.compile(source, re.ASCII) for source in (rule.pattern, *rule.unless))


def _matches_rule(text: str, kind: LineKind) -> bool:
    pattern, in_trace, milder_word, milder_field = _compiled(kind)
    head = text[:_MAX_BACKTRACK_LENGTH]
    return bool(pattern.match(text)) and not (
        in_trace.match(text)
        or milder_word.match(head)
        or (_may_hold_a_field(head) and milder_field.match(head))
    )


_matches_cached = lru_cache(maxsize=1024)(_matches_rule)
