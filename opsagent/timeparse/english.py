"""Token rules for times in English, and for times in digits, which any language may use."""

from opsagent.timeparse.tokens import (
    ENGLISH_DURATION,
    FUTURE,
    HOUR_WORDS,
    MIDNIGHT,
    NO_SUCH_CLOCK,
    VAGUE,
    Ago,
    Clock,
    Connective,
    Date,
    DayPart,
    DaysBack,
    Epoch,
    Half,
    Keyword,
    Match,
    TokenRules,
    Trust,
    Unreadable,
    Value,
    Weekday,
    Zone,
    english_number,
    english_seconds,
    written_clock,
)
from opsagent.timeparse.zones import ABBREVIATIONS, ALSO_WORDS, PLACES

RULES = TokenRules()

_ANY_DIGIT = "0 1 2 3 4 5 6 7 8 9"
_NUMERIC_DATE = r"\b(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)"
_SECOND = r"(?P<second>\d\d(?:[.,]\d{1,9})?)"
_OFFSET = r"[+-]\d\d(?::?\d\d)?"
_AMBIGUOUS_DATE = Unreadable("day and month could be either way round, so write it as 2024-12-24")

_HOUR = rf"(?P<hour>\d\d?|{HOUR_WORDS})"
_SPOKEN_MINUTE = r"(?P<minute>ten|fifteen|(?:twenty|thirty|forty|fifty)(?:[ -]five)?)"
_HALF = r"(?P<half>[ap])(?:m(?:\b|(?=ish))|\.m\b\.?)"
_HALVES = {"a": Half.AM, "p": Half.PM, None: Half.UNSAID}
_ANY_HOUR_WORD = HOUR_WORDS.replace("|", " ")

_PARTS = "morning afternoon evening night"
_PART = rf"(?:mid-?(?!night))?({_PARTS.replace(' ', '|')})\b"
_WEEKDAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
_WEEKDAY = r"(?:mon|tues|wednes|thurs|fri|satur|sun)day"
_SHORT_WEEKDAY = r"mon|tues?|weds?|thu(?:rs?)?|fri|sat|sun"
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_ANY_MONTH = " ".join(_MONTHS)
_MONTH = (
    r"(?P<month>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>(?:19|20)\d\d)"

# Connectives

RULES.words(
    "at|around|about|approx|approximately|roughly|near|circa|by|as of|at like|close to"
    "|just before|just after|right before|right after|shortly before|shortly after",
    Connective.AT,
)
RULES.words("on|during", Connective.ON)
RULES.words("in|the|of|over|for|early|earlier|late|all|sometime", Connective.FILLER)
RULES.words("since|after|starting|beginning|later than", Connective.SINCE)
RULES.words("from", Connective.FROM)
RULES.words("between|btw|btwn|b/w", Connective.BETWEEN)
RULES.words(
    "until|till|til|up to|up until|before|prior to|earlier than"
    "|and ended|and recovered|and stopped|and resolved",
    Connective.UNTIL,
)
RULES.words("than|compared to|compared with|vs|versus|same as|unlike|relative to", Connective.THAN)
RULES.words("to|through|thru", Connective.TO)
RULES.means(r"\band\b|&", Connective.AND, needs="and &")
RULES.words("onwards|onward", Connective.ONWARDS)
RULES.means(r"(?:-|(?<![a-z])|(?<=[ap]m))ish\b|\bor so\b", Connective.OR_SO, needs="ish so")
RULES.words("now|right now|just now|currently|at the moment|atm|rn|so far", Keyword.NOW)

# Dates, times of day, epochs and zones in digits


def _numeric_date(match: Match) -> Date:
    return Date(int(match["year"]), int(match["month"]), int(match["day"]))


def _seconds(match: Match) -> float:
    return float((match["second"] or "0").replace(",", "."))


@RULES.reads(
    rf"{_NUMERIC_DATE}[t_](?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::{_SECOND})?)?(?P<zone>z|{_OFFSET})?\b",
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


@RULES.reads(rf"(?!\d{{4}}\.){_NUMERIC_DATE}\b", needs="- /")
@RULES.reads(rf"{_NUMERIC_DATE}\b", Trust.CUED, needs=".")  # with dots, it may be a version
def _iso_date(match: Match) -> list[Value]:
    return [_numeric_date(match)]


RULES.means(
    r"\b\d{4}-\d\d?-\d\d?t[\w:.+-]{0,30}\w", Unreadable("it is not a valid ISO time"), needs="-"
)
RULES.means(
    r"\b\d\d?([/.-])\d\d?\1(?:19|20)\d\d\b|\b\d\d?/\d\d?/\d\d\b", _AMBIGUOUS_DATE, needs="/ . -"
)
# "3/5 pods", "0/1 ready" and "24/7" are not dates.
RULES.means(
    r"\b(?!24/7)(?:0?[1-9]|[12]\d|3[01])/(?:0?[1-9]|[12]\d|3[01])\b"
    r"(?! ?(?:of\b|ready|up\b|down|healthy|fail|running|(?!was|is|has)[a-z]+s\b|[个的台]))",
    _AMBIGUOUS_DATE,
    needs="/",
)
RULES.means(r"\b\d\d[-.]\d\d\.?(?= (?:at )?\d\d?:\d\d)", _AMBIGUOUS_DATE, needs=":")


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


# Without a cue such as "at", these are ratios and ports: "50:50", "80:8080".
RULES.means(
    r"\b\d[\dol]{0,2}(?:[:;]{1,2}[\dol]{1,4}){1,2}(?:[ap]m)?\b|\b\d\d?(?:[ap]mm|pn|om)\b",
    NO_SUCH_CLOCK,
    trust=Trust.CUED,
    needs=": ; mm pn om",
)


@RULES.reads(r"\b(\d\d?)h(\d\d)\b", Trust.CUED, needs="h0 h1 h2 h3 h4 h5")
@RULES.reads(r"(?<=\bat )(\d\d?)h()\b", needs="at")
@RULES.reads(r"(?<=\bat )([01]?\d|2[0-3]) ([0-5][05])\b(?! ?\w)", needs="at")
@RULES.reads(r"\b([01]\d|2[0-3])([0-5]\d)(?=z\b| ?utc\b| ?gmt\b)", needs="z utc gmt")
@RULES.reads(r"\b([01]\d|2[0-3])([0-5]\d) ?(?:hrs|hours|h)\b", Trust.CUED, needs="h")
@RULES.reads(r"\b([01]\d|2[0-3]|\d(?=\.))\.?([0-5]\d)\b", Trust.NUMBER, needs=_ANY_DIGIT)
def _clock_without_colon(match: Match) -> list[Value]:
    return [written_clock(match[1], int(match[2] or 0), unpadded=Half.LIKELY)]


@RULES.reads(r"\b\d\d?(?:\b|(?=ish))", Trust.NUMBER, needs=_ANY_DIGIT)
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
    return [parse_epoch(match[1])]


def parse_epoch(number: str) -> Epoch:
    """Parse epoch seconds, or milli-, micro- or nanoseconds, going by the number of digits."""
    thousands = (len(number.partition(".")[0]) - 8) // 3
    return Epoch(float(number) / 1000**thousands)


# To Grafana, "1M" is a month. Only `links` has the calendar for that, and for other rounding.
@RULES.reads(r"\bnow(?:-\d{1,9}[My]\b|(?:-\w{1,9})?/(?!d\b)[a-zM]\b)", needs="now", cased=True)
def _grafana_calendar(_: Match) -> list[Value]:
    return [Unreadable("that form is read only after from= and to=")]


@RULES.reads(r"\bnow(?:-(\d{1,9})d)?/d\b", needs="now")
def _grafana_day(match: Match) -> list[Value]:
    return [DaysBack(int(match[1] or 0))]


@RULES.reads(rf"\bnow ?- ?({ENGLISH_DURATION})\b", needs="now")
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

# Times of day in words

RULES.means(r"\b(?:12 ?)?(?:noon|midday)\b", Clock(12, half=Half.PM), needs="noon midday")
RULES.means(r"\b(?:12 ?)?midnight\b", MIDNIGHT, needs="midnight")


@RULES.reads(
    rf"\b{_HOUR}(?:(?:[:.]|(?<=at \d) |(?<=at \d\d) )?(?P<minute>\d\d)"
    rf"(?::(?P<second>\d\d(?:\.\d{{1,9}})?))?)? ?{_HALF}",
    needs="am pm .m",
)
@RULES.reads(
    r"\b(?P<hour>\d\d?)(?::(?P<minute>\d\d))?(?P<half>[ap])\b", Trust.CUED, needs=_ANY_DIGIT
)
@RULES.reads(rf"\b{_HOUR} ?o'? ?clock(?: {_HALF})?\b", needs="clock")
@RULES.reads(rf"\b{_HOUR}[ -]{_SPOKEN_MINUTE} ?{_HALF}", needs="ten fif twenty thirty forty")
@RULES.reads(rf"\b{_HOUR}[ -]{_SPOKEN_MINUTE}\b", Trust.NUMBER, needs="ten fif twenty thirty forty")
@RULES.reads(rf"\b(?P<hour>{HOUR_WORDS})\b(?! of\b| point\b)", Trust.NUMBER, needs=_ANY_HOUR_WORD)
def _twelve_hour_clock(match: Match) -> list[Value]:
    groups = match.groupdict()
    hour, minute = int(english_number(groups["hour"])), english_number(groups.get("minute") or "0")
    half = _HALVES[groups.get("half")]
    if half is Half.UNSAID:
        return [written_clock(str(hour), int(minute), unpadded=half)]
    return [Clock(hour, int(minute), float(groups.get("second") or 0), half)]


@RULES.reads(
    r"\b(?:(?:a )?(?P<minutes>half|quarter|five|ten|twenty|(?<=at )\d\d?) past"
    r"|(?:a )?(?P<early>quarter|(?<=at )(?:five|ten|twenty)) to)"
    rf" (?:{_HOUR}(?: ?{_HALF}|\b(?![:.]\d))|(?P<named>noon|midnight))",
    needs="past quarter five ten twenty",
)
def _minutes_from_hour(match: Match) -> list[Value]:
    words = match["minutes"] or match["early"]
    minutes = {"half": 30, "quarter": 15}.get(words) or int(english_number(words))
    hour = int(english_number(match["hour"] or "12"))
    half = {"noon": Half.PM, "midnight": Half.AM}.get(match["named"]) or _HALVES[match["half"]]
    if match["early"]:
        if hour == 12:
            half = {Half.AM: Half.PM, Half.PM: Half.AM}.get(half, half)
        hour, minutes = (hour - 1) or 12, 60 - minutes
    return [Clock(hour, minutes, 0, Half.EXACT if hour > 12 else half)]


# Days, parts of days, and dates in words

RULES.words("today|todays", DaysBack(0))
RULES.words("yesterday|yesterdays|yday|y'day|yest", DaysBack(1))
RULES.words("day before yesterday", DaysBack(2))
RULES.words("tomorrow|tmrw", FUTURE)
RULES.words("tonight|tonite|this night", DaysBack(0), DayPart.NIGHT)
RULES.words(
    "last night|last nights|lastnight|last-night|overnight|over night|all night",
    DaysBack(1),
    DayPart.NIGHT,
)
RULES.words("night before last", DaysBack(2), DayPart.NIGHT)
RULES.words("last evening", DaysBack(1), DayPart.EVENING)
RULES.words("all day", DayPart.WHOLE_DAY)
RULES.words("this time|same time", Keyword.SAME_TIME, trust=Trust.BESIDE)
RULES.words("lunch|lunchtime|lunch time", DayPart.MIDDAY, trust=Trust.CUED)
RULES.words("early hours|small hours", DayPart.SMALL_HOURS)
RULES.means(r"\bthis (?:am\b|a\.m\.)", DaysBack(0), DayPart.MORNING, needs="this")
RULES.means(r"(?<=day )am\b(?! i\b)", DayPart.MORNING, trust=Trust.BESIDE, needs="day")
RULES.means(r"(?<=day )pm\b", DayPart.AFTERNOON, trust=Trust.BESIDE, needs="day")


@RULES.reads(rf"\bthis {_PART}", needs=_PARTS)
def _part_of_today(match: Match) -> list[Value]:
    return [DaysBack(0), DayPart[match[1].upper()]]


@RULES.reads(rf"\b(?:in the|during the|through the|at|all|every) {_PART}", needs=_PARTS)
@RULES.reads(rf"(?<=since ){_PART}", needs=_PARTS)
@RULES.reads(rf"\b{_PART}", Trust.BESIDE, needs=_PARTS)
def _part(match: Match) -> list[Value]:
    return [DayPart[match[1].upper()]]


@RULES.reads(rf"\b(last|past|this|next) ({_WEEKDAY}|{_SHORT_WEEKDAY})\b", needs=" ".join(_WEEKDAYS))
@RULES.reads(rf"\b()({_WEEKDAY})\b", needs="day")
@RULES.reads(
    rf"\b()({_SHORT_WEEKDAY})(?= {_PART}|(?: to | ?- ?)(?:{_SHORT_WEEKDAY})\b)",
    needs=" ".join(_WEEKDAYS),
)
@RULES.reads(rf"\b()({_SHORT_WEEKDAY})\b", Trust.CUED, needs=" ".join(_WEEKDAYS))
def _weekday(match: Match) -> list[Value]:
    if match[1] == "next":
        return [FUTURE]
    return [Weekday(_WEEKDAYS.index(match[2][:3]), before_today=match[1] in ("last", "past"))]


def _named_date(match: Match, day: str = "day") -> Date:
    year = int(match["year"]) if match["year"] else None
    return Date(year, _MONTHS.index(match["month"][:3]) + 1, int(match[day]))


@RULES.reads(
    rf"\b{_MONTH}\.?[ -]?(?:the )?{_DAY}(?:(?: ?- ?| to )(?P<last>\d\d?)(?:st|nd|rd|th)?)?"
    rf"(?:,? {_YEAR})?\b(?!:\d| ?[ap]m\b| ?%)",
    needs=_ANY_MONTH,
)
# In "replica 2 may be slow" and "pod 3 Dec 24", the first number is not a day.
@RULES.reads(
    rf"\b{_DAY}(?:(?: ?- ?| to )(?P<last>\d\d?)(?:st|nd|rd|th)?)?(?: of |[ /-]?)"
    r"(?!may (?!at\b|around|between|from|to\b|and\b|until)[a-z])"
    rf"{_MONTH}(?:,?[ /-]{_YEAR})?\b(?! \d\d?(?:st|nd|rd|th)?\b(?!:| ?[ap]m))",
    needs=_ANY_MONTH,
)
def _month_and_day(match: Match) -> list[Value]:
    first = _named_date(match)
    return [first, Connective.TO, _named_date(match, "last")] if match["last"] else [first]


# The format that the `date` command prints.
@RULES.reads(
    rf"\b{_MONTH} {_DAY} (\d\d):(\d\d):(\d\d)(?: (?P<zone>[a-z]{{3,4}}|[+-]\d{{2,4}}))? {_YEAR}\b",
    needs=_ANY_MONTH,
)
def _unix_date(match: Match) -> list[Value]:
    clock = Clock(int(match[3]), int(match[4]), int(match[5]))
    return [_named_date(match), clock, *([Zone(match["zone"])] if match["zone"] else [])]


@RULES.reads(
    r"\b(?:(?<=on )|(?<=since )|(?<=from )|(?<=to )|(?<=and )|(?<=day ))"
    r"the (\d\d?)(?:st|nd|rd|th)\b"
    r"(?! (?!at\b|around|between|from|to\b|and\b|until|in the|wh[ya])[a-z])",
    needs="the",
)
@RULES.reads(
    r"\b(\d\d?)(?:st|nd|rd|th)(?= (?:at |around )?\d|[?.!]?$)", Trust.CUED, needs="st nd rd th"
)
def _day_of_month(match: Match) -> list[Value]:
    return [Date(None, None, int(match[1]))]


RULES.means(
    rf"\b(?:in|since|during|last|early|late|mid)[ -]{_MONTH}\b(?!\.? ?(?:the )?\d\d?(?!\d))"
    r"|\b(?:in|since) 20[012]\d(?=[?.!]?$)",
    VAGUE,
    needs=f"{_ANY_MONTH} 20",
)
