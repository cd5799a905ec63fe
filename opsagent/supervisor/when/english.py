"""Rules for the linking words of English, and for its lengths of time."""

from opsagent.supervisor.when import durations
from opsagent.supervisor.when.durations import UNIT, english_seconds
from opsagent.supervisor.when.rules import Match, TokenRules
from opsagent.supervisor.when.tokens import (
    FUTURE,
    RELATIVE,
    VAGUE,
    Ago,
    Connective,
    Keyword,
    Lasting,
    Trust,
    Value,
)

RULES = TokenRules()

# Links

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
RULES.words("now|right now|just now|currently|at the moment|atm|so far", Keyword.NOW)

# Lengths of time

_LENGTH = rf"\b(?=\w)({durations.ENGLISH})"
_ROUGHLY = r"(?:(?:about|around|like|almost|nearly|over|more than|less than) |~)?"
_SEVERAL = r"(?:(?:a )?(?:few|couple(?: of)?)|several|some|many)"
_BEFORE_NOW = r"(?:before|prior to|earlier than) (?:right )?now"
_ANY_LENGTH = rf"({durations.ENGLISH}|{durations.ENGLISH_UNCOUNTED})"
_LONG_UNIT = r"(?:weekend|week|month|quarter|year)"


@RULES.reads(rf"{_ROUGHLY}{_LENGTH}(?: or so)? ?(?:ago|back|{_BEFORE_NOW})\b", needs="ago back now")
def _ago(match: Match) -> list[Value]:
    return [durations.ago(english_seconds(match[1]), match[1])]


@RULES.reads(
    rf"\b(\d{{1,4}})(?: ?- ?| to | and | or )(\d{{1,4}}) ?({UNIT}|[mhd]) ago\b", needs="ago"
)
def _ago_range(match: Match) -> list[Value]:
    unit = english_seconds(match[3])
    return [Ago(int(match[1]) * unit), Connective.TO, Ago(int(match[2]) * unit)]


# "The last 500s" are errors, and "a last minute change" is an idiom.
@RULES.reads(
    r"\b(?:last|past|previous|prev|recent)(?! [45][0-2]\ds\b)(?! minute (?:change|fix|deploy|conf))"
    rf"(?: ~?|(?=\d))(?:\d{{1,4}}(?:-| to | or ))?{_ANY_LENGTH}\b",
    needs="last past prev recent",
)
@RULES.reads(rf"\b(?:the|for) {_ANY_LENGTH} {_BEFORE_NOW}\b", needs="now")
@RULES.reads(r"\b(?:the last|past) (week)\b", needs="week")
@RULES.reads(rf"\bsince {_LENGTH}\b(?! ?(?:ago|back))(?<![45][0-2]\ds)", needs="since")
def _recent(match: Match) -> list[Value]:
    return [Lasting(english_seconds(match[1]), until_now=True)]


@RULES.reads(rf"\b(?:for|lasting|lasted) {_ROUGHLY}{_LENGTH}\b(?! ?(?:ago|back))", needs="for last")
def _lasting(match: Match) -> list[Value]:
    return [Lasting(english_seconds(match[1]), until_now=False)]


RULES.means(
    rf"\b(?:\d{{1,4}} ?(?:[mh]|{UNIT})|[a-z]{{1,12}} {UNIT})"
    r" (?:before(?! yesterday)|after|past|prior to|from|either side of)\b",
    RELATIVE,
    trust=Trust.BESIDE,
    needs="before after past prior from either",
)
RULES.means(
    rf"\b(?:{_SEVERAL} |an? |\d{{1,30}} ?)?(?:\w{{1,12}} )?ago\b"
    rf"|\b(?:{_SEVERAL} {UNIT}|a while) back\b",
    VAGUE,
    needs="ago few couple several some many while",
)
RULES.means(
    rf"\b(?:last|past) (?:{_SEVERAL} (?:{UNIT}|nights|months)|hours|days|weeks"
    r"|\w{1,9} (?:months?|years?|nights)|\d{1,4}(?= ?[?.!]?$))\b"
    rf"|\bfor (?:{_SEVERAL} )?(?:hours|days|weeks)\b",
    VAGUE,
    needs="last past hours days weeks",
)
RULES.means(
    rf"\b(?:last|past|this) {_LONG_UNIT}\b|\b(?:the|on|at|all) weekend\b",
    VAGUE,
    needs="week month quarter year",
)
RULES.means(rf"\b(?:\w{{1,12}} )?(?:{UNIT}|months?|years?) {_BEFORE_NOW}\b", VAGUE, needs="now")
# A remainder that has no sure size must not be dropped.
RULES.means(
    rf"\b(?:last|past) (?:{_ANY_LENGTH}|week|\w{{1,9}}) (?:and|&) "
    r"(?:half|1/2|a bit|a third|three quarters)\b(?! (?:of|the)\b)"
    r"|\b(?:last|past) week (?:and|&) a half\b",
    VAGUE,
    needs="half 1/2 bit third quarters",
)
RULES.means(r"\b(?:last|past|an?) (?:minute|hour|day) or two(?: ago)?\b", VAGUE, needs="two")
RULES.words(
    "the other day|the other night|black friday|cyber monday|christmas|xmas|thanksgiving"
    "|new year's eve|new years eve|this hour|top of the hour",
    VAGUE,
)
RULES.words("breakfast|dinner|dinnertime|dawn|dusk|sunrise|sunset|eod", VAGUE, trust=Trust.CUED)
RULES.means(
    rf"\bnext (?:\d{{1,9}} ?)?(?:{_LONG_UNIT}|{UNIT})\b|\b\w{{1,9}} ?{UNIT} from now\b",
    FUTURE,
    needs="next now",
)
