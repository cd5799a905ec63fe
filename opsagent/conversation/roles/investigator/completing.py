"""Makes a whole question of "and the payment service?" or "why was it so high then?"."""

import re
from dataclasses import dataclass, replace

from opsagent.analysis.service_names import ServiceNames
from opsagent.conversation.focus import Defaults
from opsagent.conversation.roles.investigator.case import InvestigatorMemory, LastReport
from opsagent.conversation.roles.investigator.reading import PRESENT, folded
from opsagent.conversation.turn import Turn
from opsagent.errors import UsageError
from opsagent.timeparse.grammar import AskedTime
from opsagent.timeparse.parse import with_its_day, without_times
from opsagent.util.units import Span, listed

_IT = re.compile(
    r"\b(?:it|its|that|this|they|them|the (?:spike|jump|drop|rise|dip))\b|^\W*(?:why|how come)\W*$"
    r"|它|这|那|^为(?:什么|啥)呢?\W*$",
    re.ASCII,
)
_THEN = re.compile(
    r"(?<!^)\bthen\b|\b(?:that|the same|the) time\b|当时|那时|那会|那段时间|同一时间", re.A
)
_HOW_IT_IS = re.compile(r"(?:is|are)\b")
# Openings that would be read as a part of the time after them.
_WHAT_ABOUT = re.compile(r"\b(?:what|how) about\b|^那么?(?![天时晚会])", re.IGNORECASE)
_WORD = re.compile(r"[A-Za-z0-9]+|[^\W\x00-\x7f]")
_MAX_NAME_WORDS = 12


@dataclass(frozen=True, slots=True)
class FullQuestion:
    question: str
    defaults: Defaults
    when: AskedTime | None = None


def completed(turn: Turn, notes: InvestigatorMemory) -> FullQuestion:
    if turn.leg.follows_up and notes.unclear:
        return _following(turn, notes.unclear, None)
    if turn.leg.follows_up and notes.case:
        return _following(turn, notes.case.report.question, notes.case)
    return _referring(turn)


def _referring(turn: Turn) -> FullQuestion:
    text, subject, defaults = folded(turn.question), turn.focus.subject, turn.focus.defaults
    it, then = turn.leg.waits or _IT.search(without_times(text)), _THEN.search(text)
    if (it or then) and subject.services:
        defaults = defaults.model_copy(update={"services": subject.services})
    means_then = then or (it and not _HOW_IT_IS.match(text))
    has_a_time = PRESENT.search(text) or without_times(text) != text
    start, end = subject.start, subject.end
    if means_then and not has_a_time and start and end and start < end:
        return FullQuestion(turn.question, defaults, AskedTime(Span(start, end), None))
    if means_then and start and end:
        dated = with_its_day(turn.question, Span(start, end), *turn.bench.clock(defaults))
        return FullQuestion(dated, defaults)
    return FullQuestion(turn.question, defaults)


def _following(turn: Turn, question: str, last: LastReport | None) -> FullQuestion:
    added = _WHAT_ABOUT.sub("", turn.question)
    if last:
        added = with_its_day(
            added, last.report.scope.window, *turn.bench.clock(turn.focus.defaults)
        )
    defaults, words = turn.focus.defaults, without_times(added)
    # Its gaps would be those of half a question.
    known = turn.bench.locate(added, defaults, replace(turn.context, gaps=[])).names
    names = known.including(last.names(turn).known if last else ())
    services, time = names.named_in(words), _blanked(added, words)
    present = PRESENT.search(folded(turn.question))
    if (unknown := names.unknown_in(words)) or not (services or time or present):
        nearest = listed(names.nearest(unknown[0] if unknown else words))
        raise UsageError(
            f"No service is called {unknown[0]}." if unknown else "Which service or time is that?",
            f"The nearest names: {nearest}." if nearest else "",
        )
    if services:
        question = _with_services(question, services, names)
    elif last:
        defaults = defaults.model_copy(update={"services": last.report.scope.services})
    if time or present:
        return FullQuestion(_with_time(question, time or "now"), defaults)
    if not last or last.rolling:
        return FullQuestion(question, defaults)
    return FullQuestion(
        question, defaults, AskedTime(last.report.scope.window, last.report.scope.focus)
    )


def _blanked(question: str, rest: str) -> str:
    """What `without_times` took out."""
    taken = (one if one != other else " " for one, other in zip(question, rest, strict=True))
    return " ".join("".join(taken).split())


def _with_time(question: str, time: str) -> str:
    rest = without_times(question)
    place = next((n for n, one in enumerate(question) if one != rest[n]), None)
    if place is None:
        rest = _THEN.sub("", rest)
        place = len(rest.rstrip("?？.。!！ "))
    whole = " ".join(f"{rest[:place]} {time} {_THEN.sub('', rest[place:])}".split())
    return re.sub(r" (?=[?？.。!！]+$)", "", whole)


def _with_services(question: str, services: list[str], names: ServiceNames) -> str:
    """The new names stand where the first old one did."""
    new, spans = listed(services, len(services)), _names_in(question, names)
    if not spans:
        return f"{new}: {question}"
    for start, end in reversed(spans[1:]):
        question = re.sub(r"(?:,| and| or|和|与|、)\s*$", "", question[:start]) + question[end:]
    return question[: spans[0][0]] + new + question[spans[0][1] :]


def _names_in(question: str, names: ServiceNames) -> list[tuple[int, int]]:
    words, spans = list(_WORD.finditer(without_times(question))), [(0, 0)]
    for place, first in enumerate(words):
        ends = (word.end() for word in words[place : place + _MAX_NAME_WORDS][::-1])
        if first.start() >= spans[-1][1] and (
            end := next((e for e in ends if names.resolve(question[first.start() : e])), None)
        ):
            spans.append((first.start(), end))
    return spans[1:]
