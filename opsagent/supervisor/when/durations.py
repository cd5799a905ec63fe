"""Numbers and lengths of time, in digits and in words."""

import re

from opsagent.supervisor.when.tokens import Ago
from opsagent.util.units import DAY, HOUR, MINUTE

WEEK = 7 * DAY

_ONES = "one|two|three|four|five|six|seven|eight|nine"
HOUR_WORDS = f"{_ONES}|ten|eleven|twelve"
_TEENS = "thirteen|fourteen|fifteen|sixteen|seventeen|eighteen|nineteen"
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
_NUMBER_WORDS = {
    **{word: value for value, word in enumerate(f"{HOUR_WORDS}|{_TEENS}".split("|"), start=1)},
    **{word: 10 * value for value, word in enumerate(_TENS.split("|"), start=2)},
    "a": 1,
    "an": 1,
}
_UNITS = {"s": 1, "m": MINUTE, "h": HOUR, "d": DAY, "w": WEEK}

UNIT = r"(?:sec(?:ond)?s?|min(?:ute)?s?|h(?:ou)?rs?|days?|w(?:ee)?ks?)"
_FRACTION = r"(?:[ -](?:and|&)[ -]a[ -](?:half|quarter)| 1/2| ?½)"
_AMOUNT = (
    rf"(?:\d{{1,30}}(?:\.\d{{1,9}})?{_FRACTION}?[ -]?(?:{UNIT}|[smhdw])"
    rf"|(?:(?:{_TENS})(?:[ -](?:{_ONES}))?|{_TEENS}|{HOUR_WORDS}|an?){_FRACTION}? {UNIT}"
    r"|(?:a )?(?:half|1/2|quarter(?: of)?)(?: an?)?[ -](?:hour|day|minute))(?![a-z])"
)
ENGLISH = rf"(?:(?:,? and |,? )?{_AMOUNT}){{1,4}}{_FRACTION}?"
# After "the last", one of a unit needs no number: "hour and a half", "hour and 10 minutes".
ENGLISH_UNCOUNTED = rf"(?:hour|hr|minute|min|day)(?: (?:and )?{_AMOUNT}|{_FRACTION})?"

_DIGITS = {digit: value for value, digit in enumerate("零一二三四五六七八九")} | {"两": 2, "〇": 0}
NUMERAL = "[零〇一二两三四五六七八九十百]"
_CHINESE_UNITS = {
    "秒": 1,
    "分": MINUTE,
    "刻": 15 * MINUTE,
    "小时": HOUR,
    "钟头": HOUR,
    "天": DAY,
    "日": DAY,
    "周": WEEK,
    "星期": WEEK,
    "礼拜": WEEK,
    "min": MINUTE,
    **_UNITS,
}
_CHINESE_AMOUNT = (
    rf"(\d{{1,30}}(?:\.\d{{1,9}})?|{NUMERAL}{{1,5}}|半)个?(半)?个?"
    rf"({'|'.join(_CHINESE_UNITS)})(?![a-z])钟?(半)?"
)
CHINESE = rf"(?:{_CHINESE_AMOUNT}零?){{1,4}}"


def english_number(words: str) -> float:
    if words[0].isdigit():
        return float(words)
    return sum(_NUMBER_WORDS[word] for word in re.split("[ -]", words))


def english_seconds(words: str) -> float:
    """The length of a match of `ENGLISH` or `ENGLISH_UNCOUNTED`, or of a `UNIT` alone."""
    total, count, unit = 0.0, 0.0, 0
    spelled = words.replace("-", " ").replace("1/2", "half").replace("½", " half")
    spelled = re.sub(r"(?:\ba )?half(?: an?\b)?", "0.5", spelled)
    spelled = re.sub(r"(?:\ba )?quarter(?: of)?(?: an?\b)?", "0.25", spelled)
    counted = False
    for piece in re.findall(r"[\d.]+|[a-z]+", spelled):
        if piece[0].isdigit() or piece in _NUMBER_WORDS:
            count, counted = count + english_number(piece), True
        elif piece != "and":
            unit = _UNITS[piece[0]]
            total += unit * (count if counted else 1)
            count, counted = 0, False
    return total + count * unit  # what is left over is the half of "an hour and a half"


def chinese_number(numeral: str) -> float:
    if numeral[0].isdigit():
        return float(numeral)
    total = pending = 0
    for char in numeral:
        if char in _DIGITS:
            pending = 10 * pending + _DIGITS[char]
        else:
            total, pending = total + (pending or 1) * (10 if char == "十" else 100), 0
    return total + pending


def chinese_seconds(words: str) -> float:
    total = 0.0
    for number, half_before, unit, half_after in re.findall(_CHINESE_AMOUNT, words):
        count = 0.5 if number == "半" else chinese_number(number)
        total += (count + (0.5 if half_before or half_after else 0)) * _CHINESE_UNITS[unit]
    return total


def ago(seconds: float, words: str) -> Ago:
    in_days = seconds % DAY == 0 and re.search(r"day|\d ?[dw]|week|wk|天|日|周|星期|礼拜", words)
    return Ago(seconds, int(seconds // DAY) if in_days else None)
