"""The investigator role: runs an investigation on a question."""

import re
from dataclasses import dataclass, replace

from opsagent.analysis.service_names import ServiceNames
from opsagent.conversation.report_qa import (
    PRESENT,
    InvestigatorMemory,
    LastReport,
    Topic,
    backed,
    citing,
    folded,
    topic_of,
)
from opsagent.conversation.state import Defaults, Handoff, RoleReply, Turn
from opsagent.domain.answer import Citation, Outcome, Part, Role
from opsagent.domain.diagnosis import Verdict
from opsagent.domain.report import Report
from opsagent.errors import NoSourceError, UsageError
from opsagent.render import shared
from opsagent.timeparse.grammar import AskedTime
from opsagent.timeparse.parse import TimeFlags, asked_time, with_its_day, without_times
from opsagent.util.text import one_line
from opsagent.util.units import MINUTE, Span, listed

_NO_REPORT = (
    "There is no report in this conversation yet. "
    'Ask me to investigate first, as in "why is checkout slow?".'
)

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

_MAX_HANDED_ON = 500


def play(turn: Turn) -> RoleReply:
    notes = turn.memory.noted(InvestigatorMemory) or InvestigatorMemory()
    if not (topic := topic_of(turn, case := notes.case)):
        return investigate(turn, notes)
    part = Part(role=Role.INVESTIGATOR, question=turn.question)
    if not case:
        return RoleReply(
            part.model_copy(update={"outcome": Outcome.ASKED_BACK, "text": _NO_REPORT})
        )
    from opsagent.conversation.report_qa import recalled

    reply = RoleReply(recalled(topic, part, case.report, case.names(turn)))
    if topic is Topic.OTHER and turn.voice:
        from opsagent.conversation.report_qa import explained

        reply = explained(turn, turn.voice, case, reply)
    return replace(reply, subject=case.subject, note=InvestigatorMemory(case=case))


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


def investigate(turn: Turn, notes: InvestigatorMemory) -> RoleReply:
    inquiry = completed(turn, notes)
    now, _ = turn.bench.clock(inquiry.defaults)
    part = Part(role=Role.INVESTIGATOR, question=turn.question)
    try:
        report = turn.bench.investigate(
            inquiry.question, inquiry.defaults, turn.context, inquiry.when
        )
    except NoSourceError:
        raise  # no answer to a question back would help
    except UsageError as error:
        back = {"outcome": Outcome.ASKED_BACK, "text": one_line(turn.context.mask(str(error)))}
        return RoleReply(
            part.model_copy(update=back),
            note=InvestigatorMemory(case=notes.case, unclear=inquiry.question),
        )
    if report.verdict is Verdict.OUT_OF_SCOPE:
        turn.context.gaps += report.gaps
        part = part.model_copy(update={"outcome": Outcome.HANDED_OFF})
        question = one_line(turn.question, _MAX_HANDED_ON)
        return RoleReply(part, Handoff(to=Role.RECEPTION, question=question))
    rolling = _rolls(inquiry, report, now)
    return replace(
        _reply(report, rolling), settle=lambda: _reply(turn.bench.filed(report), rolling)
    )


def _rolls(inquiry: FullQuestion, report: Report, now: float) -> bool:
    """True of "now" and "the last hour"; not of "last night", even while that night lasts."""
    if inquiry.when or report.scope.end < now - MINUTE:
        return False
    try:
        first, later = (
            asked_time(inquiry.question, TimeFlags(), moment, report.scope.zone)
            for moment in (now, now + 1)
        )
    except UsageError:  # the flags gave the time
        return True
    return not (first and later) or first.window.start != later.window.start


def _reply(report: Report, rolling: bool) -> RoleReply:
    lines = [report.summary, f"Window: {report.scope.describe()}."]
    lines += [f"{action.urgency.capitalize()}: {backed(action)}" for action in report.actions]
    lines += [f"Not seen: {gap.text}" for gap in report.gaps if gap.degrades]
    lines += [shared.SIMULATED] * report.simulated
    lines += [f"Saved as {report.id}."] if report.id else []
    runbooks = (
        Citation(
            kind="runbook", text=f"{one.file}: {one.heading}", file=one.file, heading=one.heading
        )
        for one in report.runbooks
    )
    similar = (Citation(kind="incident", text=one.id, id=one.id) for one in report.similar)
    part = Part(
        role=Role.INVESTIGATOR,
        question=report.question,
        text="\n".join(lines),
        citations=(*citing(shared.chain(report)), *runbooks, *similar),
        report=report,
    )
    case = LastReport(report=report, rolling=rolling)
    return RoleReply(part, note=InvestigatorMemory(case=case), subject=case.subject)
