"""Rules for what is written alike in every language: ISO dates, clocks, epochs and zones."""

from opsagent.supervisor.when.durations import english_seconds
from opsagent.supervisor.when.rules import Match, TokenRules
from opsagent.supervisor.when.tokens import (
    NO_SUCH_CLOCK,
    Ago,
    Clock,
    Connective,
    Date,
    Epoch,
    Half,
    Trust,
    Unreadable,
    Value,
    Zone,
    written_clock,
)
from opsagent.supervisor.when.zones import ABBREVIATIONS, ALSO_WORDS, PLACES

RULES = TokenRules()

DIGIT = "0 1 2 3 4 5 6 7 8 9"
_DATE = r"\b(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)"
_SECOND = r"(?P<second>\d\d(?:[.,]\d{1,9})?)"
_OFFSET = r"[+-]\d\d(?::?\d\d)?"
_UNCLEAR_ORDER = Unreadable("day and month could be either way round, so write it as 2024-12-24")


def _numeric_date(match: Match) -> Date:
    return Date(int(match["year"]), int(match["month"]), int(match["day"]))


def _seconds(match: Match) -> float:
    return float((match["second"] or "0").replace(",", "."))


@RULES.reads(
    rf"{_DATE}[t_](?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::{_SECOND})?)?(?P<zone>z|{_OFFSET})?\b",
    needs="- /",
)
@RULES.reads(
    r"\b(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)t(?P<hour>\d\d)(?P<minute>\d\d)"
    rf"{_SECOND}?(?P<zone>z|{_OFFSET})?\b",
    needs="t0 t1 t2",
)
def _iso_time(match: Match) -> list[Value]:
    clock = Clock(int(match["hour"]), int(match["minute"] or 0), _seconds(match))
    return [_numeric_date(match), clock, *([Zone(match["zone"])] if match["zone"] else [])]


@RULES.reads(rf"(?!\d{{4}}\.){_DATE}\b", needs="- /")
@RULES.reads(rf"{_DATE}\b", Trust.CUED, needs=".")  # with dots, it may be a version
def _iso_date(match: Match) -> list[Value]:
    return [_numeric_date(match)]


RULES.means(
    r"\b\d{4}-\d\d?-\d\d?t[\w:.+-]{0,30}\w", Unreadable("it is not a valid ISO time"), needs="-"
)
RULES.means(
    r"\b\d\d?([/.-])\d\d?\1(?:19|20)\d\d\b|\b\d\d?/\d\d?/\d\d\b", _UNCLEAR_ORDER, needs="/ . -"
)
# "3/5 pods", "0/1 ready" and "24/7" are no dates.
RULES.means(
    r"\b(?!24/7)(?:0?[1-9]|[12]\d|3[01])/(?:0?[1-9]|[12]\d|3[01])\b"
    r"(?! ?(?:of\b|ready|up\b|down|healthy|fail|running|(?!was|is|has)[a-z]+s\b|[个的台]))",
    _UNCLEAR_ORDER,
    needs="/",
)
RULES.means(r"\b\d\d[-.]\d\d\.?(?= (?:at )?\d\d?:\d\d)", _UNCLEAR_ORDER, needs=":")


@RULES.reads(
    r"\b(?<!took )(?<!lasted )(?<!\b\w\w:)(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)"
    rf"(?::{_SECOND})?(?: ?(?:hrs|h|uhr))?(?P<zone>z|\+\d\d?(?::?\d\d)?"
    # After a minus, "22:00-05:00" is a range; "22:00 -05:00" and "22:00:00-05:00" have offsets.
    r"| ?-0\d[03]0| -(?:0\d|1[0-2]):[03]0|(?(second)-(?:0\d|1[0-2])(?::[03]0)?(?!:)|(?!)))?"
    r"(?:\b|(?=ish))(?!:\w| ?(?:ratio|split))",
    needs=":",
)
def _clock(match: Match) -> list[Value]:
    half = Half.EITHER if len(match["hour"]) == 1 else Half.LIKELY
    clock = written_clock(match["hour"], int(match["minute"]), _seconds(match), unpadded=half)
    return [clock, *([Zone(match["zone"].strip())] if match["zone"] else [])]


# Uncued, these are ratios and ports: "50:50", "80:8080".
RULES.means(r"\b\d{1,3}[:;]\d{1,3}(?::\d{1,3})?\b", NO_SUCH_CLOCK, trust=Trust.CUED, needs=": ;")


@RULES.reads(r"\b(\d\d?)h(\d\d)\b", Trust.CUED, needs="h0 h1 h2 h3 h4 h5")
@RULES.reads(r"(?<=\bat )(\d\d?)h()\b", needs="at")
@RULES.reads(r"(?<=\bat )([01]?\d|2[0-3]) ([0-5][05])\b(?! ?\w)", needs="at")
@RULES.reads(r"\b([01]\d|2[0-3])([0-5]\d)(?=z\b| ?utc\b| ?gmt\b)", needs="z utc gmt")
@RULES.reads(r"\b([01]\d|2[0-3])([0-5]\d) ?(?:hrs|hours|h)\b", Trust.CUED, needs="h")
@RULES.reads(r"\b([01]\d|2[0-3]|\d(?=\.))\.?([0-5]\d)\b", Trust.NUMBER, needs=DIGIT)
def _clock_without_colon(match: Match) -> list[Value]:
    return [written_clock(match[1], int(match[2] or 0), unpadded=Half.LIKELY)]


@RULES.reads(r"\b\d\d?(?:\b|(?=ish))", Trust.NUMBER, needs=DIGIT)
def _bare_hour(match: Match) -> list[Value]:
    return [written_clock(match[0], unpadded=Half.UNSAID)]


@RULES.reads(
    r"\b(?:epoch|unix(?: time)?|timestamp|time|ts)[ =:]{1,3}(\d{10}(?:\d{3}){0,3}(?:\.\d{1,9})?)\b",
    needs="epoch unix time ts",
)
@RULES.reads(r"(?:时间戳:?|^(?=1[5-9]))(\d{10}(?:\d{3}){0,3}(?:\.\d{1,9})?)\b", needs="1")
@RULES.reads(
    r"\b([12]\d{9}(?:\d{3}){0,3}(?:\.\d{1,9})?)\b(?! ?(?:bytes|rows|req|rec|mess|ops))",
    Trust.CUED,
    needs="1 2",
)
def _epoch(match: Match) -> list[Value]:
    return [epoch(match[1])]


def epoch(number: str) -> Epoch:
    """Seconds, or milli-, micro- or nanoseconds, told apart by the number of digits."""
    thousands = (len(number.partition(".")[0]) - 8) // 3
    return Epoch(float(number) / 1000**thousands)


@RULES.reads(r"\bnow ?- ?((?:\d{1,30}[smhdw]){1,4})\b", needs="now")
def _grafana_time(match: Match) -> list[Value]:
    return [Ago(english_seconds(match[1]))]


@RULES.reads(
    r"(?<![a-z])(?:utc|gmt)"
    # In "09:00 UTC - 10:00" and "09:00 UTC-10:00 UTC", the minus is a dash.
    r"(?:(?: ?\+ ?| ?-| - (?=\d\b(?!:)))\d\d?(?::?\d\d|\.\d)?(?![\d:]| ?(?:[ap]m|utc|gmt)))?\b",
    needs="utc gmt",
)
@RULES.reads(
    r"\b(?:Africa|America|Antarctica|Asia|Atlantic|Australia|Europe|Indian|Pacific|Etc|US)"
    r"/[A-Z][\w+-]{1,30}(?:/\w{1,30})?",
    needs="/",
    cased=True,
)
@RULES.reads(
    r"\b(?:africa|america|asia|atlantic|australia|europe|pacific|us)/\w{1,30}(?:/\w{1,30})?",
    Trust.BESIDE,
    needs="/",
)
@RULES.reads(r"(?<![\w+])\+(?:\d\d:\d\d|[01]\d[034][05])\b", Trust.BESIDE, needs="+")
@RULES.reads(r"(?:(?<=[ap]m )|(?<=[ap]m))-0\d:?[03]0\b", Trust.BESIDE, needs="m-0 -0")
@RULES.reads(r"(?:(?<=\d)|(?<=\d ))z\b|\bzulu\b", Trust.BESIDE, needs="z")
@RULES.reads(
    rf"(?<![a-z])(?:{'|'.join(sorted(ABBREVIATIONS - ALSO_WORDS))})\b",
    Trust.BESIDE,
    needs=" ".join(ABBREVIATIONS - ALSO_WORDS),
)
@RULES.reads(
    rf"\b(?:{'|'.join(sorted(ALSO_WORDS)).upper()})\b",
    Trust.BESIDE,
    needs=" ".join(ALSO_WORDS),
    cased=True,
)
@RULES.reads(r"\b(?:eastern|pacific)\b", Trust.BESIDE, needs="eastern pacific")
def _zone(match: Match) -> list[Value]:
    return [Zone(match[0])]


@RULES.reads(rf"\b({'|'.join(PLACES)})(?: standard| daylight)? time\b", needs="time")
@RULES.reads(
    r"\b(?!Response)([A-Z][a-z]{2,20}(?: [A-Z][a-z]{2,20})?|server|their) time\b",
    Trust.BESIDE,
    needs="time",
    cased=True,
)
def _place(match: Match) -> list[Value]:
    return [Zone(match[1])]


RULES.means(r"--?|->|~|\.\.|→", Connective.DASH, needs="- ~ .. →")
RULES.means(r"(?<=[\dz])/(?=\d{4}-)", Connective.TO, needs="/")
RULES.means("@", Connective.AT, needs="@")
