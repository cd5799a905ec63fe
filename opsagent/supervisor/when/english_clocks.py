"""Rules for times of day in English."""

from opsagent.supervisor.when.digits import DIGIT
from opsagent.supervisor.when.durations import HOUR_WORDS, english_number
from opsagent.supervisor.when.rules import Match, TokenRules
from opsagent.supervisor.when.tokens import (
    MIDNIGHT,
    Clock,
    Half,
    Trust,
    Value,
    written_clock,
)

RULES = TokenRules()

_HOUR = rf"(?P<hour>\d\d?|{HOUR_WORDS})"
_SPOKEN_MINUTE = r"(?P<minute>ten|fifteen|(?:twenty|thirty|forty|fifty)(?:[ -]five)?)"
_HALF = r"(?P<half>[ap])(?:m(?:\b|(?=ish))|\.m\b\.?)"
_HALVES = {"a": Half.AM, "p": Half.PM, None: Half.UNSAID}
_ANY_HOUR_WORD = HOUR_WORDS.replace("|", " ")

RULES.means(r"\b(?:12 ?)?(?:noon|midday)\b", Clock(12, half=Half.PM), needs="noon midday")
RULES.means(r"\b(?:12 ?)?midnight\b", MIDNIGHT, needs="midnight")


@RULES.reads(
    rf"\b{_HOUR}(?:(?:[:.]|(?<=at \d) |(?<=at \d\d) )?(?P<minute>\d\d)"
    rf"(?::(?P<second>\d\d(?:\.\d{{1,9}})?))?)? ?{_HALF}",
    needs="am pm .m",
)
@RULES.reads(r"\b(?P<hour>\d\d?)(?::(?P<minute>\d\d))?(?P<half>[ap])\b", Trust.CUED, needs=DIGIT)
@RULES.reads(rf"\b{_HOUR} ?o'? ?clock(?: {_HALF})?\b", needs="clock")
@RULES.reads(rf"\b{_HOUR}[ -]{_SPOKEN_MINUTE} ?{_HALF}", needs="ten fif twenty thirty forty")
@RULES.reads(rf"\b{_HOUR}[ -]{_SPOKEN_MINUTE}\b", Trust.NUMBER, needs="ten fif twenty thirty forty")
@RULES.reads(rf"\b(?P<hour>{HOUR_WORDS})\b(?! of\b| point\b)", Trust.NUMBER, needs=_ANY_HOUR_WORD)
def _twelve_hour_clock(match: Match) -> list[Value]:
    found = match.groupdict()
    hour, minute = int(english_number(found["hour"])), english_number(found.get("minute") or "0")
    half = _HALVES[found.get("half")]
    if half is Half.UNSAID:
        return [written_clock(str(hour), int(minute), unpadded=half)]
    return [Clock(hour, int(minute), float(found.get("second") or 0), half)]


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
