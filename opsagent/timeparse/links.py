"""Reads a dashboard's time range: Grafana's `from=` and `to=`, alone or in a pasted link."""

import calendar
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from typing import NamedTuple
from urllib.parse import unquote

from opsagent.timeparse.english import parse_epoch
from opsagent.timeparse.tokens import BadTimeError, quote
from opsagent.timeparse.zones import mentioned_zone
from opsagent.util.units import HOUR, MINUTE, Span

# A word of printable ASCII. JSON and a typed "from = now-6h" have spaces inside one setting.
_WORD = r"""(?:\b(?:from|to) = |"(?:from|to)": |=\d{4}-\d\d-\d\d (?=\d\d:)|[!-~])+"""
_SETTING = (
    r"(?i)(?<![\w.-])(from|to|start|end|timezone)(?:_ts)?"
    r"""(?: ?= ?|["']?: ?(?=["'])|:(?=now))["']?((?:[\w:./+-]| (?=\d\d:))*[\w/+-])"""
)
_OLD_EXPLORE = r'=\["(now[^"]{0,30}|\d{13})","([^"]{1,30})"'
_CENTRE, _WIDTH = r"[?&;]time=(\d{13})\b", r"[?&;]time\.window=(\d{1,12})\b"
_GRAPH_RANGE, _GRAPH_END = r"\bg0\.range_input=((?:\d+[smhdwy])+)", r"\bg0\.end_input=([^&#>|)]+)"
_LOOKS_LIKE_A_TIME = r"(?i)now(?![a-z])|[12]\d{9}|\d{4}-\d\d?-\d|\d{8}t"
# In "GET /api/orders?from=2024-01-01 is slow", the range belongs to the request that is slow.
_REQUEST = r"\W?/|[^?]*/(?:api|v\d)/"
_DASHBOARD = r"(?i)grafana|kibana|datadog|jaeger|dashboard|explore|/d(?:-solo)?/|orgid=|[=:\"]now\b"
_STEP = r"([+-])(\d{0,6})([smhdwMy])|/([smhdwMy])"
_ELAPSED = {"s": 1, "m": MINUTE, "h": HOUR}
_FIELDS = {"microsecond": 0, "second": 0, "minute": 0, "hour": 0, "day": 1, "month": 1}
_FIELDS_BELOW = {"s": 1, "m": 2, "h": 3, "d": 4, "w": 4, "M": 5, "y": 6}


class Link(NamedTuple):
    """A word of the question that gives one or both ends of a range."""

    place: slice
    settings: tuple[tuple[str, str], ...]


def find_links(question: str) -> list[Link]:
    """Return the words that hold the range, or none if they give no time."""
    if not re.search(r'=|%3[Dd]|":|:now', question):
        return []
    links = list(_links(question))
    ends = (value for link in links for key, value in link.settings if key != "timezone")
    return links if any(re.match(_LOOKS_LIKE_A_TIME, value) for value in ends) else []


def without_links(question: str, links: list[Link], *, keep_names: bool = False) -> str:
    """Return the question with spaces in place of its links.

    A dashboard's variables, such as `var-service=cart`, may name a service, and can be kept.
    """
    characters = list(question)
    for link in links:
        word = question[link.place]
        blank = [" "] * len(word)
        for name in re.finditer(r"\bvar-[\w-]+=([\w.-]+)", word) if keep_names else ():
            blank[name.start(1) : name.end(1)] = name[1]
        characters[link.place] = blank
    return "".join(characters)


def describe_range(links: list[Link]) -> str:
    """Quote the range for a message. The rest of a link is long, and may hold a secret."""
    settings = (pair for link in links for pair in link.settings)
    return quote(" ".join(f"{key}={value}" for key, value in settings))


def linked_range(links: list[Link], now: float, zone: tzinfo) -> Span:
    """Return the range that the links give. It may reach into the future."""
    settings: dict[str, str] = {}
    for key, value in (pair for link in links for pair in link.settings):
        if settings.setdefault(key, value) != value:
            raise BadTimeError("that is more than one range")
    if "from" not in settings:
        raise BadTimeError("the range has no from=")
    if settings.get("timezone", "browser") not in ("browser", "default"):
        zone = mentioned_zone(settings["timezone"], zone, now)
    start = _instant(settings["from"], now, zone, round_up=False)
    end = _instant(settings.get("to", "now"), now, zone, round_up=True)
    return Span(start, end)


def _links(question: str) -> Iterator[Link]:
    for word in re.finditer(_WORD, question):
        text = unquote(unquote(word[0]))  # a link inside a login link is encoded twice
        if re.match(_REQUEST, text) and not re.search(_DASHBOARD, text):
            continue
        settings = [(key.lower(), value) for key, value in re.findall(_SETTING, text)]
        if explore := re.search(_OLD_EXPLORE, text):
            settings += [("from", explore[1]), ("to", explore[2])]
        if (centre := re.search(_CENTRE, text)) and (width := re.search(_WIDTH, text)):
            middle, half = int(centre[1]), int(width[1]) // 2  # Grafana prefers these to from=
            settings = [("from", str(middle - half)), ("to", str(middle + half))]
        settings += _graph_range(text)
        # Jaeger's links say start= and end=, but so do many log lines.
        renamed = {"start": "from", "end": "to"} if "://" in text else {}
        settings = [(renamed.get(key, key), value) for key, value in settings]
        if settings := [pair for pair in settings if pair[0] not in ("start", "end")]:
            yield Link(slice(*word.span()), tuple(settings))


def _graph_range(text: str) -> list[tuple[str, str]]:
    """Return the range of a link to Prometheus's own graph, which gives a length and an end."""
    if not (length := re.search(_GRAPH_RANGE, text)):
        return []
    steps = re.sub(r"\d+", r"-\g<0>", length[1])
    if not (end := re.search(_GRAPH_END, text)):
        return [("from", f"now{steps}")]
    try:
        moment = datetime.fromisoformat(end[1].replace("+", " ")).replace(tzinfo=UTC)
        return [("from", _date_math(steps, moment, False).isoformat()), ("to", moment.isoformat())]
    except (ValueError, OverflowError):
        return [("from", f"now{steps}"), ("to", end[1])]  # refused when it is read


def _instant(value: str, now: float, zone: tzinfo, *, round_up: bool) -> float:
    try:
        if re.fullmatch(rf"(?i:now)(?:{_STEP}){{0,6}}", value):
            return _date_math(value, datetime.fromtimestamp(now, zone), round_up).timestamp()
        if re.fullmatch(r"\d{10}(?:\d{3}){0,3}", value):
            return parse_epoch(value).seconds
        if not re.match(r"\d{4}-|\d{8}(?:[Tt]|$)", value):
            raise ValueError(value)
        moment = datetime.fromisoformat(value.upper())
        return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
    except (ValueError, OverflowError):
        raise BadTimeError(
            f"{quote(value)} is not a time such as now-6h, now-1d/d, an ISO time "
            "or epoch milliseconds"
        ) from None


def _date_math(value: str, moment: datetime, round_up: bool) -> datetime:
    """Apply steps such as `-1d` and `/d`. A range's end is rounded up, and its start down."""
    for sign, count, unit, whole in re.findall(_STEP, value):
        if unit:
            moment = _add(moment, int(sign + (count or "1")), unit)
            continue
        fields = dict(list(_FIELDS.items())[: _FIELDS_BELOW[whole]])
        moment = moment.replace(tzinfo=moment.tzinfo, **fields)
        if whole == "w":
            moment -= timedelta(moment.weekday())  # the link does not say when weeks start
        if round_up:
            moment = _add(moment, 1, whole)
    return moment


def _add(moment: datetime, count: int, unit: str) -> datetime:
    """Add elapsed time for hours and less, and calendar time for days and more."""
    if unit in _ELAPSED:
        later = moment.astimezone(UTC) + timedelta(seconds=count * _ELAPSED[unit])
        return later.astimezone(moment.tzinfo)
    if unit in "dw":
        return moment + timedelta(count * (7 if unit == "w" else 1))
    year, month = divmod(
        moment.year * 12 + moment.month - 1 + count * (12 if unit == "y" else 1), 12
    )
    day = min(moment.day, calendar.monthrange(year, month + 1)[1])
    return moment.replace(year, month + 1, day)
