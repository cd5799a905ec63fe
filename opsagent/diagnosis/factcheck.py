"""Checks a model's sentence against the evidence that it cites.

A sentence is kept only if every service, number, time and cause in it is in that evidence. Weak
models tend to blame load or a bystander, whatever the evidence shows.
"""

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
_BLAMES = re.compile(rf"{_BECAUSE}|root cause|culprit|blame|at fault|根因|根本原因")
# A clause blames a resource only if it also says that something was wrong.
_SAYS_ABNORMAL = re.compile(
    rf"{_BLAMES.pattern}|caus|after|high|heav|ris(e|ing)|rose|spik|surg|increas|excess"
    r"|saturat|exhaust|ran out|full|fill|leak|overload|pressure|crash|expir|fail|problem|issue"
    r"|导致|升|高|增|满|耗尽|泄漏|故障|崩溃"
)
_TROUBLE = re.compile(
    r"\bdown\b|outage|broke|incident|unhealthy|\bnot\b|n't|fail|slow|故障|宕|慢|不"
)
_NONE_OF = re.compile(r"\b(no|nothing|neither|without)\b|没有|[未无]")
_SAYS_HEALTHY = re.compile(
    r"\b(healthy|normal(ly)?|fine|innocent|nothing|no (sign|incident))\b|正常|健康|未发现"
)
_DENIES = re.compile(
    rf"{_NONE_OF.pattern}|{_SAYS_HEALTHY.pattern}|n't|不是|并非|排除|平稳|稳定|不变|持平"
    r"|\b(not|nor|never|stable|steady|flat|unchanged|rul(es|ed|ing) out|rather than|unlikely)\b"
)
_HEDGES = re.compile(
    r"\b(may|might|could(?! not)|possibl[ey]|perhaps|unclear|inconclusive|cannot tell|not enough"
    r"|insufficient)\b|可能|或许|证据不足|无法(判断|确定)|不确定"
)

_FACTOR = "factor"
# Each row has a unit's spellings (longest first), what it measures, and its size in the base unit.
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
_ONE_TO_NINETEEN = [
    "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven",
    "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen",
]  # fmt: skip
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_DIGITS_FOR_WORD = {
    **{word: str(value) for value, word in enumerate(_ONE_TO_NINETEEN, 1)},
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
# "One" is rarely a figure, and neither is a count of the report's own parts.
_NUMBER_WORD = re.compile(
    rf"\b(?!one\b)({'|'.join(_DIGITS_FOR_WORD)})(?:-({'|'.join(_ONE_TO_NINETEEN[:9])}))?(?=\b|fold)"
    r"(?! (?:sources|signals|agents|workers|findings|actions|steps))"
)
_CHINESE_NUMBER = re.compile(
    r"(?!一[个次点条])[一二两三四五六七八九十百千]+(?=[倍秒毫分次条点万名]|个(?!来源|信号))"
)
_CHINESE_PERCENT = re.compile(r"百分之([一二三四五六七八九十百\d.]+)")
_RANGE = re.compile(
    rf"(\d)(?= ?(?:to|and|–|-|→|到|[升降增]?至) ?(?:{_DIGITS})( ?(?:{_UNIT})(?![a-z])))"
)
# The relative error allowed in a figure. Even ratios of rounded figures are off by the minimum.
_MIN_SLACK, _MAX_SLACK = 0.03, 0.15

_MAX_CHARACTERS = 400
# A planted log line must not get a link or a command in front of a tired engineer.
_COMMAND = re.compile(
    r"://|\$\(|\||&&|(?<!\w)--?[a-z]|\b(curl|wget|sudo|ssh|bash|rm|kubectl|helm|docker|systemctl"
    r"|psql|\w+-cli|flush(all|db)|drop (table|database)|truncate|delete from)\b",
    re.ASCII,
)
_HOST = re.compile(r"[a-z0-9-]{2}(?>(?:\.[a-z]{2,}+)+)(?<!exception)(?<!error)")
# A sentence may quote the window's start or end only if it speaks of the window.
_MENTIONS_WINDOW = re.compile(r"window|baseline|still|through|窗口|基线|仍")
_ROUGHLY = re.compile(r"around|about|左右|前后")
_VERSION = re.compile(r"(?<![a-z0-9_.])v?(\d+(?:\.\d+){2,})")
_QUOTED = re.compile(r'["“「]([^"“”「」]{12,})["”」]')


def find_problem(
    text: str, cited: list[Evidence], scope: Scope, names: ServiceNames, *, advice: bool = False
) -> str | None:
    """Return why a sentence fails the check, or None. Advice may name causes that were not seen."""
    if not cited:
        return "it cites no evidence"
    if len(text) > _MAX_CHARACTERS:
        return "it is too long"
    return next(_problems(text, cited, scope, names, advice), None)


def _problems(
    text: str, cited: list[Evidence], scope: Scope, names: ServiceNames, advice: bool
) -> Iterator[str]:
    cited_text = " ".join(f"{f.service} {f.statement} {' '.join(f.labels.values())}" for f in cited)
    services = {fact.service for fact in cited} | set(names.named_in(cited_text, plurals=False))
    yield from _wrong_services(text, services, cited, names)
    known, lowered = _normalise(cited_text), _normalise(text)
    for quote in _QUOTED.findall(lowered):
        if not all(part.strip(" .,") in known for part in re.split(r"…|\.\.\.", quote)):
            yield f"the evidence does not say {quote!r}"
    for service in sorted(services, key=len, reverse=True):
        lowered = lowered.replace(_normalise(service), "_")
    if not re.search(r"[^\W_]{2}", lowered):
        yield "it is empty, or only a name"
    # Reject these even if the evidence has them, since a log line may have planted them.
    if _COMMAND.search(lowered) or _HOST.search(lowered):
        yield "it holds a link or a command"
    unquoted = _without_versions(_QUOTED.sub(" ", lowered), cited)
    yield from _wrong_figures(unquoted, known, cited, scope)
    for kind in () if advice else asserted_causes(unquoted):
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
    """Blank out the cited changes' versions. They must match exactly, and are not figures."""
    changes = (fact.change for fact in cited if fact.change)
    labels = {name for c in changes for name in (c.version, c.previous, c.commit) if name}
    for label in sorted(labels, key=len, reverse=True):
        if not label.isdigit() and any(map(str.isdigit, label)):
            bare = re.escape(_normalise(label).removeprefix("v"))
            text = re.sub(rf"(?<![a-z0-9.])v?{bare}(?![a-z0-9]|\.\d)", "_", text)
    return text


def _wrong_figures(text: str, known: str, cited: list[Evidence], scope: Scope) -> Iterator[str]:
    for version in set(_VERSION.findall(text)) - set(_VERSION.findall(known)):
        yield f"the evidence does not mention {version}"
    for word in _identifiers(text):
        if word not in known and word != "5xx":
            yield f"the evidence does not mention {word}"
    bounds = [scope.start, scope.end, scope.baseline_start] if _MENTIONS_WINDOW.search(text) else []
    asked = [scope.focus] if scope.focus and _ROUGHLY.search(text) else []
    moments = _moments_in(cited, [*bounds, *asked], scope.zone)
    days = _moments_in(cited, [scope.start, scope.end], scope.zone)
    minutes = {60 * moment.hour + moment.minute for moment in moments}
    for written, meanings in _clock_times(text):
        if not meanings & minutes:
            yield f"the evidence has nothing at {written}"
    for written, day in _dates(text):
        if day not in {(moment.month, moment.day) for moment in days}:
            yield f"the evidence has nothing on {written}"
    measured = [figure for fact in cited for figure in _figures_supported_by(fact)]
    measured += _delays_after_changes(cited)
    for figure in _figures_in(text):
        if not any(map(figure.matches, measured)):
            yield f"{figure.text} is not in the evidence"


# What a sentence blames


def _assertions(text: str) -> Iterator[str]:
    """Yield the clauses that are neither denials nor guesses."""
    clauses = _CLAUSE.split(text.lower())
    return (clause for clause in clauses if not (_DENIES.search(clause) or _HEDGES.search(clause)))


def asserted_causes(text: str) -> Iterator[Kind]:
    """Yield the kinds of cause that a text blames."""
    for clause in filter(_SAYS_ABNORMAL.search, _assertions(text)):
        causes = (kind for kind in Kind if not kind.cause.symptom)
        yield from (kind for kind in causes if _matches(kind.cause.words, clause))


def blamed_services(text: str, names: ServiceNames) -> set[str]:
    """Return the services that a text names as the cause."""
    accusing = filter(_BLAMES.search, _assertions(text))
    return {name for clause in accusing for name in names.named_in(clause, plurals=False)[:1]}


def mentions(text: str, kind: Kind) -> bool:
    return _matches(kind.cause.loose_words or kind.cause.words, text)


def _matches(regex: str, text: str) -> bool:
    return bool(re.search(regex, text, re.IGNORECASE))


def speaks_of_undoing(text: str) -> bool:
    return bool(_UNDOING.search(text.lower()))


def gives_another_reason(text: str, *kinds: Kind) -> bool:
    """Return whether a "because" clause names none of these kinds."""
    reasons = filter(_GIVES_A_REASON.match, _CLAUSE.split(text.lower()))
    return any(not any(mentions(reason, kind) for kind in kinds) for reason in reasons)


def opens_with_health(text: str) -> bool:
    return bool(_SAYS_HEALTHY.search(re.split(r",\s", _CLAUSE.split(text.lower())[0])[0]))


def says_all_is_well(text: str) -> bool:
    clauses = _CLAUSE.split(text.lower())
    troubled = any(_TROUBLE.search(clause) and not _NONE_OF.search(clause) for clause in clauses)
    return (
        bool(_SAYS_HEALTHY.search(text.lower())) and not troubled and not any(asserted_causes(text))
    )


def is_hedged(text: str) -> bool:
    return bool(_HEDGES.search(text.lower()))


def shows(fact: Evidence, kind: Kind) -> bool:
    """Return whether a fact supports a claim that this kind is the cause."""
    if fact.change:  # it is abnormal only as a trigger, and its description is untrusted
        return fact.abnormal and kind is Kind.CHANGE
    if kind is Kind.CHANGE:
        return fact.moved and _matches(kind.cause.words, fact.statement)
    return fact.moved and (kind_shown_by(fact) is kind or mentions(fact.statement, kind))


# The numbers and times in a sentence


@dataclass(frozen=True, slots=True)
class _QuotedNumber:
    text: str
    value: float  # in the base unit
    measures: str | None  # None for a bare number
    slack: float = 0.0

    def matches(self, other: "_QuotedNumber") -> bool:
        alike = self.measures == other.measures
        return alike and abs(self.value - other.value) <= self.slack + 1e-9 * abs(self.value)


def _normalise(text: str) -> str:
    """Return the text in lower case, with spelt-out numbers as digits."""
    text = unicodedata.normalize("NFKC", text).lower()
    text = _CHINESE_PERCENT.sub(lambda match: f"{_from_chinese(match[1])}%", text)
    return _CHINESE_NUMBER.sub(
        lambda match: _from_chinese(match[0]), _NUMBER_WORD.sub(_from_english, text)
    )


def _from_english(match: re.Match[str]) -> str:
    first = _DIGITS_FOR_WORD[match[1]]
    return first[:-1] + _DIGITS_FOR_WORD[match[2]] if match[2] else first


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


def _identifiers(text: str) -> list[str]:
    """Return the words that contain digits, such as p99. They are names, not figures."""
    return _IDENTIFIER.findall(text)


def _clock_times(text: str) -> Iterator[tuple[str, set[int]]]:
    """Yield each time of day in a text, with the minutes since midnight that it may mean."""
    for match in _CLOCK.finditer(_DATE.sub(" ", text)):
        hour, minute, half = int(match[1]), int(match[2] or match[5] or 0), match[3] or match[4]
        if half:
            hours = {hour % 12 + 12 * (half == "p")}
        else:
            hours = {hour, hour + 12} if re.search("[点时]", match[0]) else {hour}
        yield match[0], {60 * meant + minute for meant in hours}


def _dates(text: str) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield each date in a text, with its month and day."""
    for match in _DATE.finditer(text):
        yield match[0], (int(match[2] or match[4]), int(match[3] or match[5]))


def _figures_in(text: str) -> Iterator[_QuotedNumber]:
    """Yield each number in a text, in its base unit and with a margin for rounding."""
    text = _IDENTIFIER.sub(" ", _CLOCK.sub(" ", _DATE.sub(" ", text)))
    text = _RANGE.sub(r"\1\2", text)  # "from 0.2 to 1.8 s" has one unit for both
    for match in _FIGURE.finditer(text):
        digits = match["number"].replace(",", "")
        spelt = (unit for unit, group in zip(_UNITS, match.groups()[2:], strict=True) if group)
        _, measures, factor = next(spelt, ("", None, 1))
        if match["rate"]:
            measures, factor = Unit.PER_SECOND, 1 / 60 if "分" in match["rate"] else 1
        whole, _, decimals = digits.partition(".")
        last_digit = 10.0 ** (-len(decimals) or min(len(whole) - len(whole.rstrip("0")), 20))
        value = float(digits)
        slack = max(_MIN_SLACK * value, min(last_digit / 2, _MAX_SLACK * value))
        yield _QuotedNumber(match[0].strip(), value * factor, measures, slack * factor)


def _figures_supported_by(fact: Evidence) -> Iterator[_QuotedNumber]:
    """Yield the figures in a fact's statement, and those that follow from its levels and times."""
    for figure in _figures_in(_normalise(fact.statement)):
        yield figure
        if figure.measures == Unit.PER_SECOND:  # "180 timeouts in each minute"
            yield from _figures_in(re.sub(r"[^\d.,].*", "", figure.text))
    measures, factor = {
        Unit.PER_MINUTE: (Unit.PER_SECOND, 1 / 60),
        Unit.BYTES_PER_SECOND: (Unit.BYTES, 1),
        Unit.COUNT: (None, 1),
        Unit.UNKNOWN: (None, 1),
    }.get(fact.unit, (fact.unit, 1))
    levels = [level for level in (fact.before, fact.during) if level is not None]
    for level in [*levels, max(levels, default=0) - min(levels, default=0)]:
        yield _QuotedNumber("", level * factor, measures)
    with suppress(ZeroDivisionError, ValueError):
        low, high = sorted(levels)
        for ratio in (high / low, high / low - 1):
            yield _QuotedNumber("", ratio, _FACTOR)
        yield _QuotedNumber("", high / low, None)  # "8.6 times"
        yield _QuotedNumber("", (high - low) / (fact.before or 0), Unit.RATIO)
    if fact.onset and fact.ended:
        yield _QuotedNumber("", fact.ended - fact.onset, Unit.SECONDS)


def _delays_after_changes(cited: list[Evidence]) -> Iterator[_QuotedNumber]:
    """Yield the time from each change to each other fact's onset, exact and in clock minutes."""
    for changed in (fact.onset for fact in cited if fact.change and fact.onset):
        for began in (fact.onset for fact in cited if fact.onset and not fact.change):
            yield _QuotedNumber("", began - changed, Unit.SECONDS)
            yield _QuotedNumber("", 60 * (began // 60 - changed // 60), Unit.SECONDS)


def _moments_in(cited: list[Evidence], also: list[float], zone: tzinfo) -> list[datetime]:
    """Return the times that the cited facts give, and those in `also`."""
    instants: list[float | None] = [*also]
    for fact in cited:
        instants += [fact.onset, fact.ended, fact.pattern.first_seen if fact.pattern else None]
    # Also half a minute later, in case the model rounded the time up.
    return [datetime.fromtimestamp(t + shift, zone) for t in instants if t for shift in (0, 30)]
