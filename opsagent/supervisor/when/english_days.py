"""Rules for days, their parts and dates in English."""

from opsagent.supervisor.when.rules import Match, TokenRules
from opsagent.supervisor.when.tokens import (
    FUTURE,
    VAGUE,
    Clock,
    Connective,
    Date,
    DayPart,
    DaysBack,
    Keyword,
    Trust,
    Value,
    Weekday,
    Zone,
)

RULES = TokenRules()

RULES.words("today|todays", DaysBack(0))
RULES.words("yesterday|yesterdays|yday|y'day|yest|yesturday|yesteday|yesterady", DaysBack(1))
RULES.words("day before yesterday", DaysBack(2))
RULES.words("tomorrow|tmrw", FUTURE)
RULES.words("tonight|tonite|this night", DaysBack(0), DayPart.NIGHT)
RULES.words(
    "last night|last nights|last nite|lastnight|last-night|overnight|over night|all night",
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

_PARTS = "morning afternoon evening night"
_PART = rf"(?:mid-?(?!night))?({_PARTS.replace(' ', '|')})\b"


@RULES.reads(rf"\bthis {_PART}", needs=_PARTS)
def _part_of_today(match: Match) -> list[Value]:
    return [DaysBack(0), DayPart[match[1].upper()]]


@RULES.reads(rf"\b(?:in the|during the|through the|at|all|every) {_PART}", needs=_PARTS)
@RULES.reads(rf"(?<=since ){_PART}", needs=_PARTS)
@RULES.reads(rf"\b{_PART}", Trust.BESIDE, needs=_PARTS)
def _part(match: Match) -> list[Value]:
    return [DayPart[match[1].upper()]]


_WEEKDAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
_WEEKDAY = r"(?:mon|tues|wednes|thurs|fri|satur|sun)day"
_SHORT_WEEKDAY = r"mon|tues?|weds?|thu(?:rs?)?|fri|sat|sun"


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


_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_ANY_MONTH = " ".join(_MONTHS)
_MONTH = (
    r"(?P<month>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>(?:19|20)\d\d)"


def _date(match: Match, day: str = "day") -> Date:
    year = int(match["year"]) if match["year"] else None
    return Date(year, _MONTHS.index(match["month"][:3]) + 1, int(match[day]))


@RULES.reads(
    rf"\b{_MONTH}\.?[ -]?(?:the )?{_DAY}(?:(?: ?- ?| to )(?P<last>\d\d?)(?:st|nd|rd|th)?)?"
    rf"(?:,? {_YEAR})?\b(?!:\d| ?[ap]m\b| ?%)",
    needs=_ANY_MONTH,
)
# In "replica 2 may be slow" and "pod 3 Dec 24", the number is no day.
@RULES.reads(
    rf"\b{_DAY}(?:(?: ?- ?| to )(?P<last>\d\d?)(?:st|nd|rd|th)?)?(?: of |[ /-]?)"
    r"(?!may (?!at\b|around|between|from|to\b|and\b|until)[a-z])"
    rf"{_MONTH}(?:,?[ /-]{_YEAR})?\b(?! \d\d?(?:st|nd|rd|th)?\b(?!:| ?[ap]m))",
    needs=_ANY_MONTH,
)
def _month_and_day(match: Match) -> list[Value]:
    return [_date(match), Connective.TO, _date(match, "last")] if match["last"] else [_date(match)]


# As `date` prints it.
@RULES.reads(
    rf"\b{_MONTH} {_DAY} (\d\d):(\d\d):(\d\d)(?: (?P<zone>[a-z]{{3,4}}|[+-]\d{{2,4}}))? {_YEAR}\b",
    needs=_ANY_MONTH,
)
def _unix_date(match: Match) -> list[Value]:
    clock = Clock(int(match[3]), int(match[4]), int(match[5]))
    return [_date(match), clock, *([Zone(match["zone"])] if match["zone"] else [])]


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
