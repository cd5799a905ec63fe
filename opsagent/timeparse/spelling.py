"""Corrects misspelt time words, such as "last nigth" and "2 huors ago".

A word is corrected only if it is one slip from a time word, is no word itself, and then becomes
part of a time. So "nigth" is corrected after "last", but not in "the nigth job".
"""

import re
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import NamedTuple

from opsagent.timeparse.scanner import Phrase, find_phrases
from opsagent.timeparse.tokens import Folded

# Where two fit, the first is taken.
_TIME_WORDS = """
    yesterday today tonight tomorrow overnight midnight morning afternoon evening night noon midday
    monday tuesday wednesday thursday friday saturday sunday weekend lunchtime lastnight
    january february march april august september october november december
    last past previous this ago since until between before after around from earlier later
    hours hour hrs minutes minute mins seconds days weeks week months half couple several
    three four five seven eight eleven twelve fifteen twenty thirty forty oclock
"""
# Words, and names in common use, that the rules below would take for a slip.
_REAL_WORDS = """
    abound ado age agog aground aio algo alter apo apter arch argo aster augusta clock corning coupe
    coupled couplet dabs dads dags dais dams daos day deceiver drays drys eighth eighty even evenly
    eventing fife file fine fire fiver flour for foray form fort forte forth forts foul fro frog fur
    hal hale hall halo halt has hds hers hes hhs his hls hms hos lager lamer laser lash lass lat
    late latex lather latter laxer layer least lest list liter lost lust mach mains mans marc marci
    marco marcy marsh match mcknight midway mils min mind minds mine mines ming mini minis mink
    minks minsk minus minuses minuted minutest mips miss moaning mons month mooning moths mourning
    mouths neon non nonmember nook noun oversight oversights overweight pact pant part pas pass
    pasta paste pasty pat pats pest post precious previews previously psst pst round second seen
    sever severn sinch sine singe steven sturdy sundae sundry sven svn thais thee there thin thins
    thirsty threw thus tis toddy tree untie weak wee weed weeds weep weeps
"""
# Slips in sound, which are more than a letter away.
_BY_SOUND = {
    "nite": "night",
    "overnite": "overnight",
    "midnite": "midnight",
    "2day": "today",
    "2nite": "tonight",
    "wensday": "wednesday",
    "arvo": "afternoon",
    "b4": "before",
    "mn": "min",
}
# A pinyin keyboard's slips are characters that sound the same.
_CHINESE_SLIPS = {
    "昨天": r"(?<![工操制合动写协运炒])[作做左坐]天(?![气数猫])|昨[填田添夭]",
    "昨晚": r"(?<![工操制合动写协运炒])[作做左坐]晚|昨[完玩万碗挽]",
    "今天": r"(?<![资基现黄奖佣])[金进]天(?![气数猫])|今[填田添夭]",
    "凌晨": r"[零灵临玲]晨|凌[辰成城程]",
    "上午": r"上[五无武](?=\d{1,2}[点:])",
    "下午": r"下[五无武](?=\d{1,2}[点:])|夏午",
    "分钟": r"(?<=[\d十五])分[种中终](?![心间])",
    "小时": r"(?<=[\d半个两])(?:小[事是师]|消失)(?=[前内后])|(?<=[\d半])小[事是师]",
}
# Not a part of a name, a path or an address, and not the name in "the mondy service".
_WORD = (
    r"(?:(?<![\w./@=:-])(?:2(?=day\b|nite))?|(?<= \d)|(?<= \d\d))[A-Za-z]{1,12}4?"
    r"(?![\w/@=-]|[.:]\w| (?:service|svc|api|pod|db)s?\b)"
)
# Words, or too short to judge alone, that can only be slips beside these neighbours.
_SLIPS_IN_CONTEXT = {
    "last night": r"\b(?:l[oi]st night\b|last [bm]ight(?= ?[,.?!]|$| at \d))",
    "ago": r"(?:(?<=hours )|(?<=minutes )|(?<=mins )|(?<=hour ))(?:go|ao|ag|age)(?= ?[,.?!]|$)",
    "past": r"\b(?:ast|lat|pst|pats?|pas)(?= (?:\d+ ?)?(?:hour|hr|min))",
}
_RUN_TOGETHER = (
    r"(?i)(?<![\w./@=:-])(?:(at|since|around|yesterday|today|last|this)"
    r"(\d\d?(?::\d\d|[ap]m)|night|morning|afternoon|evening|hour)"
    r"|(\d{1,3}[a-z]{1,7}|hours|hrs|mins|minutes)(ago))(?![\w/-])"
)
_MIN_LENGTH_FOR_SHUFFLE = 5
_MIN_LENGTH_FOR_TWO_SLIPS = 8
_MIN_LENGTH_FOR_FIRST_LETTER = 7


class Correction(NamedTuple):
    start: int
    end: int
    meant: str


def read_phrases(
    question: str, names: Collection[str] = ()
) -> tuple[Folded, list[Phrase], list[Correction]]:
    """Return the corrected text, its time phrases and the corrections. `names` stay as they are."""
    corrections: list[Correction] = []
    for fix in sorted(_guesses(question), key=lambda fix: (fix.start, -fix.end)):
        overlaps = corrections and fix.start < corrections[-1].end
        if not overlaps and question[fix.start : fix.end] not in names:
            corrections.append(fix)
    folded = Folded(question, corrections)
    phrases = find_phrases(folded)
    places = [folded.origin(phrase.start, phrase.end) for phrase in phrases]
    in_times = {at for place in places for at in range(place.start, place.stop)}
    kept = [fix for fix in corrections if fix.start in in_times]
    if kept != corrections:
        folded = Folded(question, kept)
        phrases = find_phrases(folded)
    return folded, phrases, kept


def _guesses(question: str) -> Iterator[Correction]:
    time_words = _TIME_WORDS.split()
    known = {*time_words, *_REAL_WORDS.split()}
    for match in re.finditer(_RUN_TOGETHER, question, re.ASCII):
        if match[0].lower() not in known:
            yield Correction(*match.span(), " ".join(filter(None, match.groups())))
    words = list(re.finditer(_WORD, question, re.ASCII))
    for first, second in pairwise(words):
        if question[first.end() : second.start()] == " " and (
            meant := _respaced(first[0].lower(), second[0].lower(), time_words)
        ):
            yield Correction(first.start(), second.end(), meant)
    for match in words:
        word = match[0].lower()
        is_camel_case = match[0] not in (word, word.upper(), word.capitalize())
        if is_camel_case or word in known:
            continue
        slips = (meant for meant in time_words if _is_slip(word, meant))
        if meant := _BY_SOUND.get(word) or next(slips, None):
            yield Correction(*match.span(), meant)
    for meant, pattern in _SLIPS_IN_CONTEXT.items():
        matches = re.finditer(pattern, question, re.ASCII | re.IGNORECASE)
        yield from (Correction(*match.span(), meant) for match in matches)
    for meant, pattern in _CHINESE_SLIPS.items() if not question.isascii() else ():
        yield from (Correction(*match.span(), meant) for match in re.finditer(pattern, question))


def _respaced(first: str, second: str, time_words: list[str]) -> str | None:
    """Return the time words that a misplaced space broke up: "yester day", "las tnight"."""
    joined = first + second
    if {first, second} <= {*time_words} or first in ("to", "over"):  # "day to day"
        return None
    for at in (len(joined), len(first) - 1, len(first) + 1):
        if all(word in time_words for word in (joined[:at], joined[at:]) if word):
            return f"{joined[:at]} {joined[at:]}".strip()
    return None


def _is_slip(word: str, meant: str) -> bool:
    """Whether `word` is `meant` with a wrong, extra or missing letter, shuffled, or less vowels."""
    if len(word) < 3 or not word.isalpha() or word == f"{meant}s":
        return False
    if word[0] != meant[0]:  # "light" is not "night", but "esterday" has no rival
        swapped = word[1::-1] + word[2:] == meant
        dropped = word == meant[1:] and len(meant) >= _MIN_LENGTH_FOR_SHUFFLE
        return (
            swapped
            or dropped
            or (len(meant) >= _MIN_LENGTH_FOR_FIRST_LETTER and _within(word, meant, 1))
        )
    letters = iter(meant)
    if _consonants(word) == _consonants(meant) and all(letter in letters for letter in word):
        return True
    if len(word) >= _MIN_LENGTH_FOR_SHUFFLE and sorted(word) == sorted(meant):
        return True
    long = min(len(word) + 1, len(meant)) >= _MIN_LENGTH_FOR_TWO_SLIPS
    return _within(word, meant, 2 if long else 1)


def _consonants(word: str) -> str:
    return "".join(letter for letter in word if letter not in "aeiou")


def _within(word: str, meant: str, slips: int) -> bool:
    """Whether at most `slips` edits turn one word into the other. A swap is one edit."""
    if abs(len(word) - len(meant)) > slips:
        return False
    while word and meant and word[0] == meant[0]:
        word, meant = word[1:], meant[1:]
    if not (word and meant and slips):
        return max(len(word), len(meant)) <= slips
    edits = [(word[1:], meant[1:]), (word[1:], meant), (word, meant[1:])]
    if word[1::-1] == meant[:2]:
        edits.append((word[2:], meant[2:]))
    return any(_within(*rest, slips - 1) for rest in edits)
