"""Checks a model's sentence against the evidence that it cites.

A sentence is kept only if every name, number, time and cause in it is in that evidence. Weak
models tend to blame load or a bystander, whatever the evidence shows.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import combinations

from opsagent.analysis.service_names import ServiceNames
from opsagent.diagnosis.causes import kind_shown_by
from opsagent.diagnosis.figures import FACTOR, clock_times, dates, figures, identifiers, normalise
from opsagent.domain.diagnosis import Kind
from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Signal
from opsagent.util.units import Unit

_UNDOING = re.compile(
    r"\broll(s|ed|ing)?\b.{0,60}\bback\b|rollback|\brevert|\bdowngrad|\bundo|\bredeploy|回滚|回退"
)
_BECAUSE = r"because|due to|caused by|owing to|result of|因为|由于"
_CLAUSE = re.compile(
    rf"[;；。，]|(?<=[^ -~]),|[.:]\s|,? (?:but|while|whereas|although|so) |, and |(?={_BECAUSE})"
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

_MAX_CHARACTERS = 400
# A planted log line must not get a link or a command in front of a tired engineer.
_COMMAND = re.compile(
    r"://|\$\(|\||&&|(?<!\w)--?[a-z]|\b(curl|wget|sudo|ssh|bash|rm|kubectl|helm|docker|systemctl"
    r"|psql|\w+-cli|flush(all|db)|drop (table|database)|truncate|delete from)\b",
    re.ASCII,
)
_LINK = re.compile(
    r"[a-z]\.[a-z]{2,}+/|(\b(visit|open|see|browse|download|go to|(log|sign) ?in)\b|打开|登录|下载"
    r"|请访问)[^,;。]{0,40}?[a-z0-9]\.[a-z]{2}"
)
_DOTTED = r"[a-z0-9_-]{2,}+(?>(?:\.[a-z][a-z0-9_-]++)+)"  # a host, a file or a metric
_RATE_IN_NAME = re.compile(r"_per_(sec|min|hour)")  # as in orders_per_minute
_NAME = re.compile(
    rf"(?<![a-z0-9_])(?:{_DOTTED}|[a-z0-9]++(?>(?:_[a-z0-9]++)+)|[a-z]+(?:exception|error)\b"
    r"|v?\d++(?>(?:\.\d++){2,}))",
    re.ASCII,
)
_MENTIONS_WINDOW = re.compile(r"window|baseline|still|through|between|窗口|基线|仍|期间")
_QUOTED = re.compile(r'["“「]([^"“”「」]{12,})["”」]')
_PEOPLE = re.compile(r"(?i)\b(end[- ]user|user[- ](facing|visible|impact|request|experience))")
# "500s" are responses, unless something took that long.
_STATUSES = re.compile(r"(?<!to )(?<!took )(?<!reached )(?<!hit )(?<![\w.,])([45]\d\d)'?s\b", re.A)
# A count of the things that the sentence itself is about is no measurement.
_OWN_COUNT = re.compile(
    r"(?<![\w.,:])(?<![\d.] )([2-9])(?: (?:[a-z_'-]+ ){0,2}?| ?[个条种类项处次]\D{0,5}?)"
    r"(?:(services|callers|callees|dependencies|(?:up|down)streams|服务)"
    r"|problems|issues|incidents|faults|symptoms|causes|things|facts|signs"
    r"|signals|sources|agents|findings|actions|steps|changes|patterns|templates|kinds|types"
    r"|measures|measurements|metrics|alerts|messages|reasons|explanations"
    r"|问题|故障|现象|症状|原因|信号|来源|证据|指标|步骤|变更|模式|发布|告警|日志|异常)"
    r"|(?<=the |ese |ose )([2-9])(?= (?:are|were|agree|began|started|match|coincide|rose)\b)",
    re.ASCII,
)

_Value = tuple[float, str | None]  # in the base unit, and what it measures


def find_problem(
    text: str,
    cited: list[Evidence],
    scope: Scope,
    names: ServiceNames,
    *,
    advice: bool = False,
    question: str = "",
) -> str | None:
    """Return why a sentence fails the check, or None.

    Advice may name causes and settings that were not seen. The question's times may be repeated,
    but not its figures, which nothing has measured.
    """
    if not cited:
        return "it cites no evidence"
    if len(text) > _MAX_CHARACTERS:
        return "it is too long"
    return next(_problems(text, cited, scope, names, advice, normalise(question)), None)


def _problems(
    text: str, cited: list[Evidence], scope: Scope, names: ServiceNames, advice: bool, question: str
) -> Iterator[str]:
    cited_text = " ".join(map(_words_of, cited))
    services = {fact.service for fact in cited} | set(names.named_in(cited_text, plurals=False))
    services.update(names.unknown_in(cited_text))  # one that is called, but not monitored
    yield from _wrong_services(_PEOPLE.sub(" ", text), services, cited, names)
    known, rest = normalise(cited_text), normalise(text)
    for quote in _QUOTED.findall(rest):
        if not all(part.strip(" .,") in known for part in re.split(r"…|\.\.\.|<\*>", quote)):
            yield f"the evidence does not say {quote!r}"
    # From here on, what has passed is replaced by "_", so that no later check misreads it.
    for service in sorted(services, key=len, reverse=True):
        rest = re.sub(rf"{_whole(normalise(service))}(?!\.[a-z])", "_", rest)
    if not re.search(r"[^\W_]{2}", rest):
        yield "it is empty, or only a name"
    # Reject these even if the evidence has them, since a log line may have planted them.
    if _COMMAND.search(rest) or _LINK.search(rest):
        yield "it holds a link or a command"
    rest = _without_versions(_QUOTED.sub(" ", rest), cited)
    yield from _wrong_names(rest, cited, known, advice)
    rest = _without_statuses(_NAME.sub("_", rest), f"{known} {question}", cited)
    yield from _wrong_times(rest, cited, scope, question)
    yield from _wrong_figures(_without_own_counts(rest, cited, services), cited, scope)
    for kind in () if advice else asserted_causes(rest):
        if not any(shows(fact, kind) for fact in cited):
            yield f"the evidence does not show {kind} as a cause"


def _words_of(fact: Evidence) -> str:
    cause = f"{fact.pattern.cause} {fact.pattern.message}" if fact.pattern else ""
    labels = (f"{name} {value}" for name, value in fact.labels.items())
    return " ".join([fact.service, fact.statement, cause, *labels])


def _whole(name: str) -> str:
    """Return a regex for a name that is no part of a longer one. A version may start with "v"."""
    spelling = re.sub(r"^v?(?=\d)", "v?", re.escape(name))
    return rf"(?<![a-z0-9]){spelling}(?![a-z0-9]|\.\d)"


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
            text = re.sub(_whole(normalise(label)), "_", text)
    return text


def _wrong_names(text: str, cited: list[Evidence], known: str, advice: bool) -> Iterator[str]:
    """Check hosts, metrics, exceptions, versions and words such as p99."""
    queries = " ".join(fact.query.lower() for fact in cited if not fact.model_written)
    # Anyone may get a host into a log line, so advice takes one only from a line about an error.
    trusted = (f for f in cited if not f.pattern or f.pattern.exception or f.pattern.address)
    for_advice = normalise(" ".join(map(_words_of, trusted)))
    for name in [*_NAME.findall(text), *identifiers(_NAME.sub(" ", text))]:
        is_dotted, is_metric = bool(re.fullmatch(_DOTTED, name)), "_" in name.strip("_")
        where = for_advice if advice and is_dotted else known
        where += f" {queries}" if is_metric else " 5xx"
        is_setting = advice and is_metric and not is_dotted
        if not (is_setting or re.search(_whole(name), where)):
            yield f"the evidence does not mention {name}"


def _without_statuses(text: str, known: str, cited: list[Evidence]) -> str:
    """Blank out plurals of the status codes that are known. Any failed requests may be "500s"."""
    known += " 500" if any(fact.signal is Signal.ERRORS for fact in cited) else ""
    return _STATUSES.sub(lambda s: "_" if re.search(rf"\b{s[1]}s?\b", known, re.A) else s[0], text)


def _without_own_counts(text: str, cited: list[Evidence], services: set[str]) -> str:
    def blank(count: re.Match[str]) -> str:
        most = len(services) if count[2] else max(len(cited), 2)
        return count[0][1:] if int(count[1] or count[3]) <= most else count[0]

    return _OWN_COUNT.sub(blank, re.sub(r"\btop[ -]\d\d?\b", "top", text))


def _wrong_times(text: str, cited: list[Evidence], scope: Scope, question: str) -> Iterator[str]:
    instants = [scope.focus, *(instant for fact in cited for instant in _instants_of(fact))]
    # The window's start or end is not when anything happened, so the sentence must speak of it.
    bounds = [scope.start, scope.end, scope.baseline_start]
    # Also half a minute later, in case the model rounded the time up.
    moments = [
        datetime.fromtimestamp(instant + shift, scope.zone)
        for instant in [*instants, *(bounds if _MENTIONS_WINDOW.search(text) else ())]
        if instant
        for shift in (0, 30)
    ]
    stated = " ".join([question, *(normalise(fact.statement) for fact in cited)])
    minutes = {60 * moment.hour + moment.minute for moment in moments}
    minutes.update(*(meanings for _, meanings in clock_times(stated)))
    for written, meanings in clock_times(text):
        if not meanings & minutes:
            yield f"the evidence has nothing at {written}"
    moments += [datetime.fromtimestamp(bound, scope.zone) for bound in (scope.start, scope.end)]
    days = {(moment.month, moment.day) for moment in moments} | {day for _, day in dates(stated)}
    yield from (f"the evidence has nothing on {on}" for on, day in dates(text) if day not in days)


def _wrong_figures(text: str, cited: list[Evidence], scope: Scope) -> Iterator[str]:
    # An interval may start at the time that was asked about only if the sentence names a time.
    asked = scope.focus if any(clock_times(text)) else None
    measured = [
        *_intervals(cited, asked, scope.end),
        *(v for fact in cited for v in _values_of(fact)),
    ]
    if changes := sum(bool(fact.change) for fact in cited):
        measured.append((changes, None))  # "three restarts"
    for figure in figures(text):
        if not any(figure.fits(*value) for value in measured):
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


# The numbers and times that the evidence supports


def _values_of(fact: Evidence) -> Iterator[_Value]:
    """Yield the figures in a fact's statement, and those that follow from its levels."""
    for figure in figures(_NAME.sub(" ", normalise(fact.statement))):
        yield figure.value, figure.measures[-1]
        if Unit.PER_SECOND in figure.measures:  # "180 timeouts in each minute"
            bare = figures(re.sub(r"[^\d.,].*", "", figure.text))
            yield from ((number.value, None) for number in bare)
    measures, factor = {
        Unit.PER_MINUTE: (Unit.PER_SECOND, 1 / 60),
        Unit.BYTES_PER_SECOND: (Unit.BYTES, 1),
        Unit.COUNT: (None, 1),
        Unit.UNKNOWN: (None, 1),
    }.get(fact.unit, (fact.unit, 1))
    levels = [level for level in (fact.before, fact.during) if level is not None]
    for level in [*levels, max(levels, default=0) - min(levels, default=0)]:
        yield level * factor, measures
        if fact.unit is Unit.UNKNOWN and (per := _RATE_IN_NAME.search(fact.statement)):
            yield level / {"sec": 1, "min": 60, "hour": 3600}[per[1]], Unit.PER_SECOND
    with suppress(ZeroDivisionError, ValueError):
        low, high = sorted(levels)
        yield from ((high / low, FACTOR), (high / low - 1, FACTOR))
        yield (high - low) / (fact.before or 0), Unit.RATIO


def _instants_of(fact: Evidence) -> list[float]:
    first_seen = fact.pattern.first_seen if fact.pattern else None
    return [instant for instant in (fact.onset, fact.ended, first_seen) if instant]


def _intervals(cited: list[Evidence], asked: float | None, now: float) -> Iterator[_Value]:
    """Yield the time between any two known moments, and how long what has not ended went on."""
    instants = {asked, *(instant for fact in cited for instant in _instants_of(fact))}
    spans = [*combinations(sorted(filter(None, instants)), 2)]
    spans += [(f.onset, now) for f in cited if f.onset and not (f.ended or f.change)]
    for start, end in spans:
        yield 60 * (end // 60 - start // 60), Unit.SECONDS  # as read from the clock
        if end - start >= 30:  # anything less would pass for a latency
            yield end - start, Unit.SECONDS
