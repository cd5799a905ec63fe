"""Learns where a stream's access log states each request's status and duration.

Nothing here knows a web server by name. The status is a field that is named like one, or else the
column that holds statuses, counted from the HTTP method. The patterns of a layout use only what RE2
and Python share, so that a log server can count with them.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from typing import NamedTuple

# The names of the patterns' groups. On Loki they become labels, so no stream should have them.
STATUS, DURATION, UNIT = "access_status", "access_duration", "access_unit"
# Health checks and scrapes always succeed, and would dilute the users' failures.
PROBE = r"/(?:health(?:z|check)?|readyz?|readiness|livez|liveness|actuator|metrics)\b|kube-probe"
_PROBE_HINTS = ("/health", "/read", "/live", "/actuator", "/metrics", "kube-probe")

_METHOD = "(?:GET|POST|PUT|PATCH|DELETE|HEAD|OPTIONS)"
_GAP = r"[ \t|;]+"
_COLUMN = r'(?:"[^"]*"|\{[^}]*\}|[^ \t|;"{][^ \t|;]*)'
_COLOUR = r"(?:\x1b\[[\d;]*m)*"
_LABEL = r"(?:[A-Z_]+/|[(\[\"]|\x1b\[[\d;]*m ?)?"  # as in TCP_MISS/200, (200) or a colour
_CLASS = rf"(?P<{STATUS}>[1-5])\d\d"  # only the first digit, so that a server has few series
_MAX_COLUMNS_AWAY = 10
_KNOWN_STATUSES = frozenset({*(str(status.value) for status in HTTPStatus), "444", "499"})

_METHOD_AT = re.compile(rf'"?(?:\b|(?<=\dm)){_METHOD}\b')  # `\dm` ends a colour code
_COLUMNS = re.compile(_COLUMN)
_STATUS_COLUMN = re.compile(rf"{_LABEL}(\d\d\d)[)\]\",]?{_COLOUR}")
_STATUS_FIELD = re.compile(
    r"""(?:\\?"|(?<![^ (\t]))(?i:
        (?:(?:http|res|resp|response|sc|downstream|edgeresponse|elb)[._-]?){0,2}
        (?:status[._-]?(?:code)?|code)
    )(?:\\?"\ ?:\ ?|=|:\ ?)(?:\\?")?(?=(\d\d\d)\b)""",
    re.VERBOSE | re.ASCII,
)
# Some frameworks name the request in one line, and its outcome in a later one.
_OUTCOME = rf"\b(?:Completed|Sent|[Rr]esponded(?: with)?) {_CLASS} (?:[A-Za-z ]* )?in \d"
_ABOUT_HTTP = re.compile(
    rf'\b{_METHOD}\b|(?i:path|ur[il]|route|endpoint)\\?"? ?[=:]|\bhttp\.|"res\\?": ?\{{'
)
# A service logs the calls that it makes with a whole URL, and no protocol after it.
_OUTGOING = re.compile(rf"\b{_METHOD} https?://\S++(?<!\")(?! HTTP/)")
# So do some servers and proxies, but after the protocol or the cache's result.
_SERVED = re.compile(rf"(?:HTTP/[\d.]++|[A-Z]/\d\d\d \d++) {_METHOD} ")

_NUMBER = r"\d+(?:\.\d+)?"
_WITH_UNIT = rf"(?P<{DURATION}>(?:\d+m)?{_NUMBER}) ?(?P<{UNIT}>[mµμun]?s)(?:ec(?:ond)?s?)?\b"
_PLAIN = rf"(?P<{DURATION}>{_NUMBER}(?:e-\d+)?)"
_DURATION_FIELD = re.compile(
    r"""(?:\\?"|(?<![^ (\t]))(?P<name>(?i:
        (?:(?:http|event|req|request|res|resp|response|total|origin|upstream|processing)[._-]?){0,2}
        (?:rt|duration|dur|latency|elapsed|took|time(?:[._-]?taken)?|service)
        (?:[._-]?(?P<suffix>[mun]?s|secs?|seconds|(?:milli|micro|nano)(?:s|seconds)))?
    ))(?:\\?"\ ?:\ ?|=|:\ ?)(?:\\?")?
    (?=(?P<value>\d{1,13}(?:\.\d+)?(?:e-\d+)?)(?P<unit>\ ?[mµμun]?s\b)?(?:[^\w:./-]|$))""",
    re.VERBOSE,
)
_SECONDS_IN = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ns": 1e-9}
_SUFFIXES = {"sec": "s", "mil": "ms", "mic": "us", "nan": "ns"}
# Fields whose unit is fixed by the software that writes them.
_KNOWN_FIELDS = {
    **dict.fromkeys(("rt", "request_time", "reqtime", "upstream_response_time"), 1.0),
    "responseTime": 1e-3,
    "event.duration": 1e-9,
}
_MILLISECOND_COLUMNS = (
    rf"\d/\+?(?P<{DURATION}>\d+) \d\d\d ",  # the last of a proxy's timers, as in 0/0/1/12/13 200
    rf'" \d\d\d [A-Z,-]+ (?:[^ ]+ [^ ]+ "[^"]*" )?\d+ \d+ (?P<{DURATION}>\d+) ',  # after the sizes
    rf"(?:^| )(?P<{DURATION}>\d+) [^ ]+ [A-Z_]+/\d\d\d ",  # before a cache's client and result
    rf'"latencies": ?\{{[^{{}}]*"request": ?(?P<{DURATION}>\d+)',  # among a gateway's timers
)
_SECONDS_COLUMN = r"\d{1,4}\.\d\d\d"  # proxies write seconds with three decimals
_BEFORE_TIMER = r'[ \t|;]["\[(]?'
_MAX_SECONDS_COLUMNS = 3
_MAX_DURATION = 1e12  # a larger number is the time of day

_TARGET = re.compile(rf'(?:\b|(?<=\dm))({_METHOD})[ \t|"]++(?:https?://[^/ ]*+)?(/[^\s?"|\\]*+)')
_PATH_FIELD = re.compile(
    r'(?i:path|ur[il]|route|stem)\\?"? ?[=:] ?\\?"?(?:\w+://[^/]*+)?(/[^\s?"\\]*)'
)
_UPSTREAM = re.compile(
    r"(?i:\bupstream(?:[._]?(?:addr|host)\w*)?|\bua|\bbackend|serviceaddr)"
    r'"? ?[=:] ?"?(\w[\w.:/-]++)'
    r"| ([\w.-]++/[\w.<>-]++) -?\d++/"
)
_ADDRESS = re.compile(r"\b\d{1,3}(?:\.\d{1,3}){3}:\d++")

_MIN_LINES, _MIN_SHARE = 3, 0.05
_MIN_SHARE_OF_REQUESTS = 0.4  # a request may also be logged when it starts
_MAX_LINE_LENGTH = 4000


class DurationLayout(NamedTuple):
    pattern: str
    seconds: float | None  # in one unit of the number; None if the line does not say

    @property
    def states_unit(self) -> bool:
        """Whether each line has a unit of its own."""
        return UNIT in self.pattern


@dataclass(frozen=True)
class AccessLayout:
    """The patterns that find a request's status and duration in one stream's lines."""

    status: str
    duration: DurationLayout | None

    def statuses(self, lines: Sequence[str]) -> list[int]:
        """Return the first digit of each line's status, or 0 if it is no user's request."""
        matches = map(_compiled(self.status).search, lines)
        digits = [int(match[STATUS]) if match else 0 for match in matches]
        joined, is_probe = "\n".join(lines), _compiled(PROBE).search
        if not any(hint in joined for hint in _PROBE_HINTS):
            return digits
        pairs = zip(lines, digits, strict=True)
        return [0 if digit and is_probe(line) else digit for line, digit in pairs]

    def durations(self, lines: Sequence[str]) -> list[float]:
        """Return each line's duration, in seconds if the unit is known, or NaN if it has none."""
        if not (layout := self.duration):
            return [math.nan] * len(lines)
        matches = map(_compiled(layout.pattern).search, lines)
        if layout.states_unit:
            return [_seconds(*match.groups()) if match else math.nan for match in matches]
        factor = layout.seconds or 1.0
        return [float(match[DURATION]) * factor if match else math.nan for match in matches]


def learn_access_layout(sample: Sequence[str]) -> AccessLayout | None:
    """Return the layout of the requests among these lines, or None if they have none."""
    lines = [line[:_MAX_LINE_LENGTH].partition("\n")[0] for line in sample]
    lines = [line for line in lines if not _OUTGOING.search(line) or _SERVED.search(line)]
    votes = Counter(pattern for line in lines for pattern in dict.fromkeys(_status_patterns(line)))
    if not votes:
        return None
    [(status, count)] = votes.most_common(1)  # a tie goes to the first, which is the likeliest
    with_method = sum(bool(_METHOD_AT.search(line)) for line in lines)
    if count < max(_MIN_LINES, _MIN_SHARE * len(sample), _MIN_SHARE_OF_REQUESTS * with_method):
        return None
    requests = list(filter(_compiled(status).search, lines))
    return AccessLayout(status, _learn_duration(requests)) if requests else None


def route_of(line: str) -> str:
    """Return the method and path of a request, without its query, or ""."""
    if target := _TARGET.search(line):
        return f"{target[1]} {target[2]}"
    path, method = _PATH_FIELD.search(line), _METHOD_AT.search(line)
    return f"{method[0].strip(chr(34)) if method else ''} {path[1]}".strip() if path else ""


def status_before_request(line: str) -> str:
    """Return the 4xx or 5xx status that a load balancer wrote before the request's line, or ""."""
    if " HTTP/" not in line or not (method := _METHOD_AT.search(line)) or method[0][0] != '"':
        return ""
    before = _COLUMNS.findall(line[: method.start()])[::-1]
    statuses = [before[away] for away in _status_columns(before)]
    return statuses[-1] if statuses and statuses[-1][0] in "45" else ""


def upstream_of(line: str) -> str:
    """Return the backend that a proxy passed a request to, or ""."""
    if named := _UPSTREAM.search(line):
        return named[1] or named[2]
    method = _METHOD_AT.search(line)
    at = method.start() if method else len(line)
    # The first address before the request is the client's.
    addresses = _ADDRESS.findall(line, 0, at)[1:] or _ADDRESS.findall(line, at)
    return str(addresses[0]) if addresses and not line.startswith(("{", "level=")) else ""


def _status_patterns(line: str) -> Iterator[str]:
    """Yield a pattern for each place in the line that may hold a status, likeliest first."""
    if _ABOUT_HTTP.search(line):
        for field in _STATUS_FIELD.finditer(line):
            if field[1] in _KNOWN_STATUSES:
                yield rf"{_literal(field[0])}{_CLASS}\b"
    if (method := _METHOD_AT.search(line)) and "/" in line and not line.startswith("{"):
        after = line[method.end() :].split('"', 1) if method[0][0] == '"' else []
        # Some servers colour only the requests that fail.
        anchor = rf'"{_COLOUR}{_METHOD} [^"]*"' if len(after) == 2 else _METHOD
        rest = after[1] if len(after) == 2 else line[method.end() :]
        for away in _status_columns(_COLUMNS.findall(rest)):
            yield rf"{anchor}{_columns(away)}{_GAP}{_LABEL}{_CLASS}\b"
        # A proxy states its own status before the backend's.
        before = _COLUMNS.findall(line[: method.start()])[::-1]
        for away in reversed(_status_columns(before)):
            between = rf'{_columns(away)}{_GAP}"?{_METHOD}\b'
            yield rf"(?:^|[ \t|;]){_LABEL}{_CLASS}[)\]\",]?{between}"
    if _compiled(_OUTCOME).search(line):
        yield _OUTCOME


def _columns(count: int) -> str:
    return f"(?:{_GAP}{_COLUMN}){{{count}}}" if count else ""


def _status_columns(columns: Sequence[str]) -> list[int]:
    matches = enumerate(map(_STATUS_COLUMN.fullmatch, columns[:_MAX_COLUMNS_AWAY]))
    return [away for away, match in matches if match and match[1] in _KNOWN_STATUSES]


def _learn_duration(requests: Sequence[str]) -> DurationLayout | None:
    def total(layout: DurationLayout) -> float:
        return sum(filter(math.isfinite, AccessLayout("", layout).durations(requests)))

    def fits(layout: DurationLayout) -> bool:
        found = sum(bool(_compiled(layout.pattern).search(line)) for line in requests)
        return found > len(requests) / 2

    named = dict.fromkeys(layout for line in requests for layout in _duration_fields(line))
    known = [
        *sorted(named, key=lambda d: ("upstream" in d.pattern, d.seconds is None)),
        *(DurationLayout(pattern, 1e-3) for pattern in _MILLISECOND_COLUMNS),
        DurationLayout(rf"[ (|\t]{_WITH_UNIT}", 1.0),
    ]
    if layout := next(filter(fits, known), None):
        return layout
    # Of a proxy's several timers, the longest is the whole request or the backend's part.
    skipped, column = (
        rf"(?:.*?{_BEFORE_TIMER}{_SECONDS_COLUMN}\b)",
        f"(?P<{DURATION}>{_SECONDS_COLUMN})",
    )
    starts = ["", *(f"^{skipped}{{{n}}}.*?" for n in range(1, _MAX_SECONDS_COLUMNS))]
    timers = [
        DurationLayout(rf'{start}{_BEFORE_TIMER}{column}(?:[ \t|;"\])]|$)', 1.0) for start in starts
    ]
    # The first two numbers after the request are its status and its size.
    last_number = DurationLayout(rf'" (?:\d\d\d [\d-]+ )?(?P<{DURATION}>\d+)$', None)
    # This is the quickest to search for, and some servers write more decimals there.
    last = DurationLayout(rf" (?P<{DURATION}>{_SECONDS_COLUMN}\d*)$", 1.0)
    return max(
        filter(fits, [last, *timers]), key=total, default=last_number if fits(last_number) else None
    )


def _duration_fields(line: str) -> Iterator[DurationLayout]:
    for field in _DURATION_FIELD.finditer(line):
        name, suffix = field["name"], (field["suffix"] or "").lower()
        if field["unit"]:
            yield DurationLayout(_literal(field[0]) + _WITH_UNIT, 1.0)
        elif name.lower() not in ("time", "service") and float(field["value"]) < _MAX_DURATION:
            unit = _SUFFIXES.get(suffix[:3], suffix)
            seconds = _SECONDS_IN.get(unit) or _KNOWN_FIELDS.get(name)
            yield DurationLayout(_literal(field[0]) + _PLAIN, seconds)


def _literal(key: str) -> str:
    escaped = re.escape(key).replace(r"\ ", " ")
    return escaped if key[0] in '"\\' else rf"(?:^|[ (\t]){escaped}"


def _seconds(number: str, unit: str) -> float:
    minutes, _, rest = number.rpartition("m")  # Go writes 1m2.5s
    return float(rest) * _SECONDS_IN[unit] + (60 * int(minutes) if minutes else 0)


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)
