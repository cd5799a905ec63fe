"""Checks a model's sentence against the evidence that it cites."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, tzinfo

from opsagent.analysis.service_names import ServiceNames
from opsagent.diagnosis.causes import kind_shown_by
from opsagent.domain.diagnosis import Kind
from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope
from opsagent.util.units import Unit

_UNDOING = re.compile(
    r"\broll(s|ed|ing)?\b.{0,60}\bback\b|rollback|\brevert|\bdowngrad|\bundo|\bredeploy|回滚|回退"
)
_BECAUSE = r"because|due to|caused by|owing to|result of|因为|由于"
_CLAUSE = re.compile(
    rf"[;；。，]|[.:]\s|,? (?:but|while|whereas|although|so) |, and |(?={_BECAUSE})"
)
_GIVES_A_REASON = re.compile(_BECAUSE)
_POINTS_A_FINGER = re.compile(rf"{_BECAUSE}|root cause|culprit|blame|at fault|根因|根本原因")
# Naming a resource is not blaming it.
_AMISS = re.compile(
    rf"{_POINTS_A_FINGER.pattern}|caus|after|high|heav|ris(e|ing)|rose|spik|surg|increas|excess"
    r"|saturat|exhaust|ran out|full|fill|leak|overload|pressure|crash|expir|fail|problem|issue"
    r"|导致|升|高|增|满|耗尽|泄漏|故障|崩溃"
)
_TROUBLE = re.compile(
    r"\bdown\b|outage|broke|incident|unhealthy|\bnot\b|n't|fail|slow|故障|宕|慢|不"
)
_NONE_OF = re.compile(r"\b(no|nothing|neither|without)\b|没有|[未无]")
_WELL = re.compile(
    r"\b(healthy|normal(ly)?|fine|innocent|nothing|no (sign|incident))\b|正常|健康|未发现"
)
_DENIES = re.compile(
    rf"{_NONE_OF.pattern}|{_WELL.pattern}|n't|不是|并非|排除|平稳|稳定|不变|持平"
    r"|\b(not|nor|never|stable|steady|flat|unchanged|rul(es|ed|ing) out|rather than|unlikely)\b"
)
_HEDGES = re.compile(
    r"\b(may|might|could(?! not)|possibl[ey]|perhaps|unclear|inconclusive|cannot tell|not enough"
    r"|insufficient)\b|可能|或许|证据不足|无法(判断|确定)|不确定"
)

_FACTOR = "factor"
# Spellings, longest first; what they measure; and the factor to its base unit.
_UNITS = (
    (r"(?:/|per |a |each )min(?:ute)?|[次条个行]?/分钟?", Unit.PER_SECOND, 1 / 60),
    (r"(?:/|per |a |each )s(?:ec(?:ond)?)?|[rq]ps|[次条个]?/秒", Unit.PER_SECOND, 1),
    (r"ms|milliseconds?|毫秒", Unit.SECONDS, 0.001),
    (r"seconds?|secs?|s|秒钟?", Unit.SECONDS, 1),
    (r"minutes?|mins?|分钟", Unit.SECONDS, 60),
    (r"hours?|hrs?|h|个?小时", Unit.SECONDS, 3600),
    (r"%|percent(?:age points?)?", Unit.RATIO, 0.01),
    (r"×|x|-?fold|倍", _FACTOR, 1),
    (r"cores?|核", Unit.CORES, 1),
    *((f"{prefix}ib", Unit.BYTES, 1024**n) for n, prefix in enumerate("kmgt", 1)),
    *((f"{prefix}b", Unit.BYTES, 1000**n) for n, prefix in enumerate("kmgt", 1)),
    (r"bytes|b", Unit.BYTES, 1),
    (r"k|thousand|千", None, 1e3),
    (r"万", None, 1e4),
    (r"million", None, 1e6),
)
_COUNTED_THINGS = r"(?:(?:times|lines|errors|requests|req|timeouts|exceptions|messages) ?)?"
_UNIT = "|".join(f"({spelling})" for spelling, _, _ in _UNITS)
_DIGITS = r"\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d*\.?\d+"
_FIGURE = re.compile(
    rf"(?<![a-z0-9_.])(?P<rate>每[分秒]钟?\D{{0,6}})?(?P<number>{_DIGITS})"
    rf"(?: ?{_COUNTED_THINGS}(?:{_UNIT})(?![a-z]))?"
)
_CLOCK = re.compile(
    r"(?<![\d:.])(\d{1,2})(?::(\d\d)(?::\d\d)?(?: ?([ap])\.?m\b)?| ?([ap])m\b"
    r"| ?[点时] ?(?:(\d{1,2}) ?分)?)"
)
_DATE = re.compile(r"(\d{4})-(\d\d)-(\d\d)t?|(?:\d{4} ?年 ?)?(\d{1,2}) ?月 ?(\d{1,2}) ?[日号]")
_IDENTIFIER = re.compile(r"(?<![a-z0-9_])(?:[a-z_][a-z_-]*\d[a-z0-9_]*|[1-5]xx)")
_SMALL = [
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
    "thirteen",
    "fourteen",
    "fifteen",
    "sixteen",
    "seventeen",
    "eighteen",
    "nineteen",
]
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_IN_WORDS = {
    **{word: str(value) for value, word in enumerate(_SMALL, 1)},
    **{word: str(10 * value) for value, word in enumerate(_TENS, 2)},
    "doubled": "2x",
    "twice": "2x",
    "tripled": "3x",
    "quadrupled": "4x",
    "halved": "2x",
    "dozens": "40",
    "hundred": "100",
    "hundreds": "300",
    "thousands": "3000",
    "millions": "3000000",
}
# "One" is mostly no figure, and nor is a count of the report's own parts.
_NUMBER_WORD = re.compile(
    rf"\b(?!one\b)({'|'.join(_IN_WORDS)})(?:-({'|'.join(_SMALL[:9])}))?(?=\b|fold)"
    r"(?! (?:sources|signals|agents|workers|findings|actions|steps))"
)
_CHINESE_NUMBER = re.compile(
    r"(?!一[个次点条])[一二两三四五六七八九十百千]+(?=[倍秒毫分次条点万名]|个(?!来源|信号))"
)
_CHINESE_PERCENT = re.compile(r"百分之([一二三四五六七八九十百\d.]+)")
_RANGE = re.compile(
    rf"(\d)(?= ?(?:to|and|–|-|→|到|[升降增]?至) ?(?:{_DIGITS})( ?(?:{_UNIT})(?![a-z])))"
)
# Ratios of rounded figures are this far off; and no rounding excuses more than the second.
_MIN_SLACK, _MAX_SLACK = 0.03, 0.15

_MAX_CHARACTERS = 400
# A planted log line must not get a link or a command in front of a tired engineer.
_COMMAND = re.compile(
    r"://|\$\(|\||&&|(?<!\w)--?[a-z]|\b(curl|wget|sudo|ssh|bash|rm|kubectl|helm|docker|systemctl"
    r"|psql|\w+-cli|flush(all|db)|drop (table|database)|truncate|delete from)\b",
    re.ASCII,
)
_HOST = re.compile(r"[a-z0-9-]{2}(?:\.[a-z]{2,}+)++(?<!exception)(?<!error)")
# The window's own ends are times too, but nothing happened at them.
_OF_THE_WINDOW = re.compile(r"window|baseline|still|through|窗口|基线|仍")
_ROUGHLY = re.compile(r"around|about|左右|前后")
_VERSION = re.compile(r"(?<![a-z0-9_.])v?(\d+(?:\.\d+){2,})")
_QUOTED = re.compile(r'["“「]([^"“”「」]{12,})["”」]')


def _assertions(text: str) -> Iterator[str]:
    """The clauses that neither deny what they say nor offer it as a guess."""
    clauses = _CLAUSE.split(text.lower())
    return (clause for clause in clauses if not (_DENIES.search(clause) or _HEDGES.search(clause)))


def asserted_causes(text: str) -> Iterator[Kind]:
    for clause in filter(_AMISS.search, _assertions(text)):
        causes = (kind for kind in Kind if not kind.cause.symptom)
        yield from (kind for kind in causes if _matches(kind.cause.words, clause))


def blamed_services(text: str, names: ServiceNames) -> set[str]:
    accusing = filter(_POINTS_A_FINGER.search, _assertions(text))
    return {name for clause in accusing for name in names.named_in(clause, plurals=False)[:1]}


def mentions(text: str, kind: Kind) -> bool:
    return _matches(kind.cause.loose_words or kind.cause.words, text)


def _matches(regex: str, text: str) -> bool:
    return bool(re.search(regex, text, re.IGNORECASE))


def speaks_of_undoing(text: str) -> bool:
    return bool(_UNDOING.search(text.lower()))


def gives_another_reason(text: str, *kinds: Kind) -> bool:
    """Whether a "because" leads to anything but these kinds of cause."""
    reasons = filter(_GIVES_A_REASON.match, _CLAUSE.split(text.lower()))
    return any(not any(mentions(reason, kind) for kind in kinds) for reason in reasons)


def opens_with_health(text: str) -> bool:
    return bool(_WELL.search(re.split(r",\s", _CLAUSE.split(text.lower())[0])[0]))


def says_all_is_well(text: str) -> bool:
    clauses = _CLAUSE.split(text.lower())
    troubled = any(_TROUBLE.search(clause) and not _NONE_OF.search(clause) for clause in clauses)
    return bool(_WELL.search(text.lower())) and not troubled and not any(asserted_causes(text))


def is_hedged(text: str) -> bool:
    return bool(_HEDGES.search(text.lower()))


def shows(fact: Evidence, kind: Kind) -> bool:
    if fact.change:  # abnormal only as a trigger; its description is anyone's words
        return fact.abnormal and kind is Kind.CHANGE
    if kind is Kind.CHANGE:
        return fact.moved and _matches(kind.cause.words, fact.statement)
    return fact.moved and (kind_shown_by(fact) is kind or mentions(fact.statement, kind))


@dataclass(frozen=True, slots=True)
class QuotedNumber:
    text: str
    value: float  # in the base unit
    measures: str | None  # None for a bare number
    slack: float = 0.0

    def matches(self, fact: "QuotedNumber") -> bool:
        alike = self.measures == fact.measures
        return alike and abs(self.value - fact.value) <= self.slack + 1e-9 * abs(self.value)


def plain(text: str) -> str:
    """In lower case, with spelt-out numbers as digits."""
    text = unicodedata.normalize("NFKC", text).lower()
    text = _CHINESE_PERCENT.sub(lambda found: f"{_from_chinese(found[1])}%", text)
    return _CHINESE_NUMBER.sub(
        lambda found: _from_chinese(found[0]), _NUMBER_WORD.sub(_from_english, text)
    )


def _from_english(found: re.Match[str]) -> str:
    first = _IN_WORDS[found[1]]
    return first[:-1] + _IN_WORDS[found[2]] if found[2] else first


def identifiers(text: str) -> list[str]:
    """Words with digits in them, such as p99. They name things and are no figures."""
    return _IDENTIFIER.findall(text)


def clock_times(text: str) -> Iterator[tuple[str, set[int]]]:
    """Each with the minutes of the day that it may mean."""
    for found in _CLOCK.finditer(_DATE.sub(" ", text)):
        hour, minute, half = int(found[1]), int(found[2] or found[5] or 0), found[3] or found[4]
        if half:
            hours = {hour % 12 + 12 * (half == "p")}
        else:
            hours = {hour, hour + 12} if re.search("[点时]", found[0]) else {hour}
        yield found[0], {60 * one + minute for one in hours}


def dates(text: str) -> Iterator[tuple[str, tuple[int, int]]]:
    for found in _DATE.finditer(text):
        yield found[0], (int(found[2] or found[4]), int(found[3] or found[5]))


def figures(text: str) -> Iterator[QuotedNumber]:
    text = _IDENTIFIER.sub(" ", _CLOCK.sub(" ", _DATE.sub(" ", text)))
    text = _RANGE.sub(r"\1\2", text)  # "from 0.2 to 1.8 s" has one unit for both
    for found in _FIGURE.finditer(text):
        digits = found["number"].replace(",", "")
        spelt = (unit for unit, group in zip(_UNITS, found.groups()[2:], strict=True) if group)
        _, measures, factor = next(spelt, ("", None, 1))
        if found["rate"]:
            measures, factor = Unit.PER_SECOND, 1 / 60 if "分" in found["rate"] else 1
        whole, _, decimals = digits.partition(".")
        last_digit = 10.0 ** (-len(decimals) or min(len(whole) - len(whole.rstrip("0")), 20))
        value = float(digits)
        slack = max(_MIN_SLACK * value, min(last_digit / 2, _MAX_SLACK * value))
        yield QuotedNumber(found[0].strip(), value * factor, measures, slack * factor)


def _from_chinese(numeral: str) -> str:
    if re.search(r"[\d.]", numeral):
        return numeral
    total = digit = 0
    for character in numeral.replace("两", "二"):
        if character in "十百千":
            total, digit = total + (digit or 1) * 10 ** ("十百千".index(character) + 1), 0
        else:
            digit = "一二三四五六七八九".index(character) + 1
    return str(total + digit)


def borne_out(fact: Evidence) -> Iterator[QuotedNumber]:
    """What its statement says, and what follows from its levels and times."""
    for said in figures(plain(fact.statement)):
        yield said
        if said.measures == Unit.PER_SECOND:  # "180 timeouts in each minute"
            yield from figures(re.sub(r"[^\d.,].*", "", said.text))
    measures, factor = {
        Unit.PER_MINUTE: (Unit.PER_SECOND, 1 / 60),
        Unit.BYTES_PER_SECOND: (Unit.BYTES, 1),
        Unit.COUNT: (None, 1),
        Unit.UNKNOWN: (None, 1),
    }.get(fact.unit, (fact.unit, 1))
    levels = [level for level in (fact.before, fact.during) if level is not None]
    for level in [*levels, max(levels, default=0) - min(levels, default=0)]:
        yield QuotedNumber("", level * factor, measures)
    with suppress(ZeroDivisionError, ValueError):
        low, high = sorted(levels)
        for ratio in (high / low, high / low - 1):
            yield QuotedNumber("", ratio, _FACTOR)
        yield QuotedNumber("", high / low, None)  # "8.6 times"
        yield QuotedNumber("", (high - low) / (fact.before or 0), Unit.RATIO)
    if fact.onset and fact.ended:
        yield QuotedNumber("", fact.ended - fact.onset, Unit.SECONDS)


def since_changes(cited: list[Evidence]) -> Iterator[QuotedNumber]:
    """How long after a change each other fact began: exactly, and by the clock's minutes."""
    for changed in (fact.onset for fact in cited if fact.change and fact.onset):
        for began in (fact.onset for fact in cited if fact.onset and not fact.change):
            yield QuotedNumber("", began - changed, Unit.SECONDS)
            yield QuotedNumber("", 60 * (began // 60 - changed // 60), Unit.SECONDS)


def moments_in(cited: list[Evidence], also: list[float], zone: tzinfo) -> list[datetime]:
    instants: list[float | None] = [*also]
    for fact in cited:
        instants += [fact.onset, fact.ended, fact.pattern.first_seen if fact.pattern else None]
    # Half a minute on, for a time that was rounded and not cut.
    return [datetime.fromtimestamp(t + on, zone) for t in instants if t for on in (0, 30)]


def fault_in(
    text: str, cited: list[Evidence], scope: Scope, names: ServiceNames, *, advice: bool = False
) -> str | None:
    """Why the sentence cannot stand, or None. `advice` may speak of causes that were not seen."""
    if not cited:
        return "it cites no evidence"
    if len(text) > _MAX_CHARACTERS:
        return "it is too long"
    return next(_faults(text, cited, scope, names, advice), None)


def _faults(
    text: str, cited: list[Evidence], scope: Scope, names: ServiceNames, advice: bool
) -> Iterator[str]:
    said = " ".join(f"{f.service} {f.statement} {' '.join(f.labels.values())}" for f in cited)
    services = {fact.service for fact in cited} | set(names.named_in(said, plurals=False))
    yield from _wrong_services(text, services, cited, names)
    known, lowered = plain(said), plain(text)
    for quote in _QUOTED.findall(lowered):
        if not all(part.strip(" .,") in known for part in re.split(r"…|\.\.\.", quote)):
            yield f"the evidence does not say {quote!r}"
    for service in sorted(services, key=len, reverse=True):
        lowered = lowered.replace(plain(service), "_")
    if not re.search(r"[^\W_]{2}", lowered):
        yield "it is empty, or only a name"
    # Even one that the evidence holds, since a log line may have put it there.
    if _COMMAND.search(lowered) or _HOST.search(lowered):
        yield "it holds a link or a command"
    own_words = _without_versions(_QUOTED.sub(" ", lowered), cited)
    yield from _wrong_figures(own_words, known, cited, scope)
    for kind in () if advice else asserted_causes(own_words):
        if not any(shows(fact, kind) for fact in cited):
            yield f"the evidence does not show {kind} as a cause"


def _wrong_services(
    text: str, allowed: set[str], cited: list[Evidence], names: ServiceNames
) -> Iterator[str]:
    for service in [*names.named_in(text, plurals=False), *names.unknown_in(text)]:
        if service not in allowed:
            yield f"the evidence is not about {service}"
    against = [fact for fact in cited if fact.abnormal]
    for service in blamed_services(text, names):
        if not any(service == fact.service or service in fact.statement for fact in against):
            yield f"nothing abnormal is cited against {service}"


def _without_versions(text: str, cited: list[Evidence]) -> str:
    """Those of the cited changes. They are names, so they must be exact, and are no figures."""
    changes = (fact.change for fact in cited if fact.change)
    labels = {one for c in changes for one in (c.version, c.previous, c.commit) if one}
    for label in sorted(labels, key=len, reverse=True):
        if not label.isdigit() and any(map(str.isdigit, label)):
            bare = re.escape(plain(label).removeprefix("v"))
            text = re.sub(rf"(?<![a-z0-9.])v?{bare}(?![a-z0-9]|\.\d)", "_", text)
    return text


def _wrong_figures(text: str, known: str, cited: list[Evidence], scope: Scope) -> Iterator[str]:
    for version in set(_VERSION.findall(text)) - set(_VERSION.findall(known)):
        yield f"the evidence does not mention {version}"
    for word in identifiers(text):
        if word not in known and word != "5xx":
            yield f"the evidence does not mention {word}"
    bounds = [scope.start, scope.end, scope.baseline_start] if _OF_THE_WINDOW.search(text) else []
    asked = [scope.focus] if scope.focus and _ROUGHLY.search(text) else []
    moments = moments_in(cited, [*bounds, *asked], scope.zone)
    days = moments_in(cited, [scope.start, scope.end], scope.zone)
    minutes = {60 * moment.hour + moment.minute for moment in moments}
    for written, meanings in clock_times(text):
        if not meanings & minutes:
            yield f"the evidence has nothing at {written}"
    for written, day in dates(text):
        if day not in {(moment.month, moment.day) for moment in days}:
            yield f"the evidence has nothing on {written}"
    measured = [figure for fact in cited for figure in borne_out(fact)]
    measured += since_changes(cited)
    for figure in figures(text):
        if not any(map(figure.matches, measured)):
            yield f"{figure.text} is not in the evidence"
