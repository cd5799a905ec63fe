"""Picks the time that a question asks about, from all that it mentions."""

import re
from itertools import pairwise
from zoneinfo import ZoneInfo

from opsagent.supervisor.when.flags import TimeFlags, flagged_time
from opsagent.supervisor.when.grammar import SEVERAL_TIMES, parse
from opsagent.supervisor.when.phrases import Phrase, find_phrases
from opsagent.supervisor.when.refusal import BadTimeError, quote, refusing
from opsagent.supervisor.when.text import Folded
from opsagent.supervisor.when.tokens import Connective, Keyword, Lasting, Value, Zone
from opsagent.supervisor.when.wallclock import WallClock
from opsagent.supervisor.when.windows import AskedTime, window_of, with_whole_days
from opsagent.util.units import MINUTE

_FIX = (
    "Reword it, or give the time with --at, --since or --start/--end, "
    'as in --at "yesterday 22:00" or --since 2h.'
)
_MAX_QUOTED = 3
# "Slow for 2 hours" reaches to now; "hangs for 30s" and "the job ran for 2 hours" do not.
_MIN_TROUBLE_SECONDS = 5 * MINUTE
_NOT_ONGOING = r"\b(?:was|were|did|ran|runs?|waits?|hangs?|takes?|took|cached?|valid|lasted)\b"
_WELL = r"\b(?:fine|ok|okay|healthy|normal|good|worked|working)\b|正常|还好|没问题|好好的"
_WELL_UNTIL = rf"(?<!not )(?<!n't )(?:{_WELL})(?: up)?,? ?$"
_SINCE_EVENT = r"\bsince (?:the|that|this|our|my|we|they|i|a)(?: [\w.'-]+){1,3} $"
# Words that part a day from a clock time later in the question.
_NEW_CLAUSE = rf"\b(?:but|and|caus\w+|because|after|before|then)\b|但|导致|然后|{_WELL}"


def asked_time(question: str, flags: TimeFlags, now: float, zone: ZoneInfo) -> AskedTime | None:
    """The window that the flags give, or else the question. None where neither gives a time."""
    clock = WallClock(now, zone)
    if flags != TimeFlags():
        return flagged_time(flags, clock)
    folded = Folded(question)
    phrases = [phrase for phrase in find_phrases(folded) if Connective.THAN not in phrase.values]
    times = list({phrase.values: phrase for phrase in phrases if _is_time(phrase)}.values())
    lengths = [phrase for phrase in phrases if _is_length(phrase)]
    if not times:
        times = [phrase for phrase in lengths if _is_ongoing(phrase, folded)]
    if not times:
        return None
    quoted = (quote(question[folded.origin(p.start, p.end)]) for p in times[:_MAX_QUOTED])
    with refusing(f"the time {' and '.join(quoted)}", _FIX):
        values = _joined(times, folded)
        _check_contrast(times, phrases, folded)
        if len(times) == 1:
            values = _in_its_sentence(values, times[0], folded)
        for phrase in phrases:
            if phrase not in times:
                values += [value for value in phrase.values if _qualifies(value, values)]
        return window_of(with_whole_days(parse(values)), clock)


def without_times(question: str) -> str:
    """The question with spaces in place of its time phrases."""
    folded = Folded(question)
    characters = list(question)
    for phrase in find_phrases(folded):
        place = folded.origin(phrase.start, phrase.end)
        characters[place] = " " * (place.stop - place.start)
    return "".join(characters)


def _is_loose_length(value: Value) -> bool:
    return isinstance(value, Lasting) and not value.until_now


def _is_length(phrase: Phrase) -> bool:
    return any(map(_is_loose_length, phrase.values))


def _is_time(phrase: Phrase) -> bool:
    return any(
        not (
            isinstance(value, Connective | Zone) or value is Keyword.NOW or _is_loose_length(value)
        )
        for value in phrase.values
    )


def _is_ongoing(phrase: Phrase, folded: Folded) -> bool:
    seconds = max(value.seconds for value in phrase.values if isinstance(value, Lasting))
    sentence = folded.before(phrase.end)
    return seconds >= _MIN_TROUBLE_SECONDS and not re.search(_NOT_ONGOING, sentence)


def _qualifies(value: Value, values: list[Value]) -> bool:
    """A zone or a length may stand apart from its time: "at 22:00 it was down for 2 hours"."""
    if isinstance(value, Zone):
        return not any(isinstance(other, Zone) for other in values)
    return _is_loose_length(value) and not any(isinstance(other, Lasting) for other in values)


def _joined(times: list[Phrase], folded: Folded) -> list[Value]:
    """One time may be told in pieces: "yesterday checkout was slow at 2pm"."""
    if len(times) > _MAX_QUOTED:
        raise BadTimeError(SEVERAL_TIMES)
    times = sorted(times, key=lambda phrase: phrase.start)
    values = _without_stray_join(times[0].values)
    for previous, phrase in pairwise(times):
        if phrase.values[0] in (Connective.UNTIL, Connective.TO):
            values += phrase.values
        elif re.search(_NEW_CLAUSE, folded.text[previous.end : phrase.start], re.ASCII):
            raise BadTimeError(SEVERAL_TIMES)
        else:
            values += _without_stray_join(phrase.values)
    return values


def _without_stray_join(values: tuple[Value, ...]) -> list[Value]:
    return list(values[1:] if values[0] in (Connective.TO, Connective.DASH) else values)


def _check_contrast(times: list[Phrase], phrases: list[Phrase], folded: Folded) -> None:
    """Refuses "fine yesterday, slow now", which does not ask about yesterday."""
    first = times[0]
    now = next((p for p in phrases if Keyword.NOW in p.values and p.start >= first.start), None)
    if now is None or {
        Connective.UNTIL,
        Connective.TO,
        Connective.SINCE,
        Connective.BEFOREHAND,
    } & set(first.values):
        return
    told_well = re.search(_WELL_UNTIL, folded.before(first.start)) or re.match(
        rf"(?: ?(?:it |all |everything )?was |还是?|都|一切)?(?:{_WELL})", folded.after(first.end)
    )
    if told_well:
        raise BadTimeError("that is when things were well, not when they went wrong")


def _in_its_sentence(values: list[Value], phrase: Phrase, folded: Folded) -> list[Value]:
    """Both "fine until 14:00" and "since the deploy at 14:00" mean since 14:00."""
    before = folded.before(phrase.start)
    asks_if_well = re.match(r"(?:was|were|is|are)\b(?! (?:all )?(?:fine|ok|working))", before)
    if values[0] is Connective.UNTIL and re.search(_WELL_UNTIL, before) and not asks_if_well:
        return [Connective.SINCE, *values[1:]]
    if Connective.BEFOREHAND in values and re.match(
        rf"[都还是一切]*(?:{_WELL})", folded.after(phrase.end)
    ):
        return [Connective.SINCE, *values]
    return [Connective.SINCE, *values] if re.search(_SINCE_EVENT, before) else values
