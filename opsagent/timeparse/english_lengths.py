"""Token rules for lengths of time in English: "2 hours ago", "for 20 minutes", "an hour after"."""

from opsagent.timeparse.tokens import (
    ENGLISH_DURATION,
    ENGLISH_UNCOUNTED,
    FUTURE,
    RELATIVE,
    UNIT,
    VAGUE,
    Ago,
    Connective,
    Lasting,
    Match,
    Offset,
    TokenRules,
    Trust,
    Value,
    ago,
    english_seconds,
)

RULES = TokenRules()

_LENGTH = rf"\b(?=\w)({ENGLISH_DURATION})"
_ROUGHLY = r"(?:(?:about|around|like|almost|nearly|over|more than|less than) |~)?"
_SEVERAL = r"(?:(?:a )?(?:few|couple(?: of)?)|several|some|many)"
_BEFORE_NOW = r"(?:before|prior to|earlier than) (?:right )?now"
_ANY_LENGTH = rf"({ENGLISH_DURATION}|{ENGLISH_UNCOUNTED})"
# Seconds are left out, as in "500s after 14:00", and so is a reading: "a lag of 5m after 14:00".
_DISTANCE = rf"(?<!\b(?:of|to|by|is) )(?<!took |take |akes )(?!\d+ ?s){_LENGTH}"
_LONG_UNIT = r"(?:weekend|week|month|quarter|year)"


@RULES.reads(rf"{_ROUGHLY}{_LENGTH}(?: or so)? ?(?:ago|back|{_BEFORE_NOW})\b", needs="ago back now")
def _ago(match: Match) -> list[Value]:
    return [ago(english_seconds(match[1]), match[1])]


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


@RULES.reads(r"\b(?:last|past) (?:few|couple(?: of)?|several) min(?:ute)?s\b", needs="min")
def _last_minutes(match: Match) -> list[Value]:
    """Unlike "the last few hours", one short window holds whatever this may mean."""
    return [Lasting(english_seconds("15 minutes"), until_now=True)]


@RULES.reads(
    rf"\b(?:for|lasting|lasted) {_ROUGHLY}{_LENGTH}\b(?! ?(?:ago|back|at a time|each|every))",
    needs="for lasting lasted",
)
@RULES.reads(
    rf"{_DISTANCE}(?= (?:starting|beginning|now|already)\b)", needs="starting beginning now already"
)
def _lasting(match: Match) -> list[Value]:
    return [Lasting(english_seconds(match[1]), until_now=False)]


_AFTER = "after|following|past|into|post"
_BEFORE = "before(?! yesterday)|prior to|leading up to"
_SPELLS = "outage|blip|spike|dip|gap|downtime|incident"
_ANY_RELATION = "after follow past into post before prior leading from either around"


@RULES.reads(
    rf"(?:\b(?:(?:the|within|first) (?:first )?)(?P<whole>{ENGLISH_DURATION}|hour)"
    rf"|{_ROUGHLY}{_DISTANCE})"
    rf" (?:(?P<after>{_AFTER})|(?P<before>{_BEFORE})|(?P<from>from)|either side of"
    r"|(?(whole)(?:(?P<of>of)|around)|(?!)))\b(?P<that> (?:that|it|this)\b(?! \w+ at\b))?",
    needs=f"{_ANY_RELATION} within first",
)
def _offset(match: Match) -> list[Value]:
    seconds, back = english_seconds(match["whole"] or match[2]), bool(match["that"])
    if match["before"]:
        return [Offset(-seconds, 0 if match["whole"] else -seconds, back)]
    if match["after"]:
        return [Offset(0 if match["whole"] else seconds, seconds, back)]
    return [Offset(0 if match["from"] or match["of"] else -seconds, seconds, back)]


@RULES.reads(
    rf"{_ROUGHLY}{_DISTANCE}(?: or so)? (later|afterwards?|earlier)\b", needs="later after earlier"
)
def _later(match: Match) -> list[Value]:
    seconds = english_seconds(match[1]) * (-1 if match[2] == "earlier" else 1)
    return [Offset(seconds, seconds, looks_back=True)]


@RULES.reads(rf"\b(?:next|following) {_ANY_LENGTH}\b", needs="next following")
@RULES.reads(
    rf"{_DISTANCE}[ -](?:long\b|(?=(?:{_SPELLS}|of (?:{_SPELLS}|errors|timeouts|slowness))\b))",
    needs=f"long errors timeouts slowness {_SPELLS.replace('|', ' ')}",
)
@RULES.reads(rf"(?:\bduration:? |(?<=[\dm]) ?\+ ?){_DISTANCE}", needs="duration +")
def _following(match: Match) -> list[Value]:
    return [Offset(0, english_seconds(match[1]), looks_back=True)]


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
    rf"\b(?:last|past|this) {_LONG_UNIT}\b|\b(?:the|on|at|all|since) weekend\b"
    r"|\b(?:over|during|since|before) the (?:holidays?|break|week)\b|\ball week\b"
    r"|\b(?:last|previous|(?<=the )night) shift\b|\b(?:hours|days) later\b",
    VAGUE,
    needs="week month quarter year holiday break shift later",
)
RULES.means(rf"\b(?:\w{{1,12}} )?(?:{UNIT}|months?|years?) {_BEFORE_NOW}\b", VAGUE, needs="now")
# Reject "the last hour and a bit", instead of reading it as "the last hour".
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
RULES.words(
    "breakfast|dinner|dinnertime|dawn|dusk|sunrise|sunset|eod|end of day|close of business"
    "|standup|stand-up|handover|shift change",
    VAGUE,
    trust=Trust.CUED,
)
RULES.means(
    rf"\bnext (?:\d{{1,9}} ?)?(?:{_LONG_UNIT}|{UNIT})\b|\b\w{{1,9}} ?{UNIT} from now\b",
    FUTURE,
    needs="next now",
)
