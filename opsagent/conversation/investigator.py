"""The investigator role: runs an investigation, or answers a question about the last one."""

import re
from dataclasses import dataclass, replace
from zoneinfo import ZoneInfo

from opsagent.analysis.service_names import ServiceNames
from opsagent.conversation.last_report import (
    DURING_INCIDENT,
    PAST,
    PRESENT,
    InvestigatorMemory,
    LastReport,
    Topic,
    names_a_time,
    normalise_question,
    topic_of,
)
from opsagent.conversation.report_qa import (
    answer_by_rules,
    answer_with_model,
    cite_facts,
    with_citation,
)
from opsagent.conversation.state import (
    MAX_HANDOFF_LENGTH,
    Defaults,
    Handoff,
    RoleReply,
    Turn,
    WindowChoice,
    describe_window,
)
from opsagent.domain.answer import Citation, Outcome, Part, Role
from opsagent.domain.diagnosis import Verdict
from opsagent.domain.report import Report
from opsagent.errors import NoSourceError, UsageError
from opsagent.render import shared
from opsagent.timeparse.grammar import AskedTime
from opsagent.timeparse.parse import TimeFlags, asked_time, resolve_follow_up_time, without_times
from opsagent.util.text import one_line
from opsagent.util.units import MINUTE, Span, listed

_NO_REPORT = (
    "There is no report in this conversation yet. "
    'Ask me to investigate first, as in "why is checkout slow?".'
)

_OPEN_TOPICS = (Topic.OTHER, Topic.PROPOSED_CAUSE)  # a model may word these

_IT = re.compile(
    r"\b(?:it|its|that|this|they|them|the (?:spike|jump|drop|rise|dip))\b|^\W*(?:why|how come)\W*$"
    r"|它|这|那|^为(?:什么|啥)呢?\W*$",
    re.ASCII,
)
_THEN = re.compile(
    r"(?<!^)\bthen\b|\b(?:that|the same|the) time\b|当时|那时|那会|那段时间|同一时间", re.A
)
_ASKS_STATUS = re.compile(r"(?:(?:and|but|so) )?(?:is|are|has|have)\b|.*(?:恢复|好)了[吗没么]")
# Openings that the time parser would read as part of the time that follows.
_WHAT_ABOUT = re.compile(r"\b(?:what|how) about\b|^那么?(?![天时晚会])", re.IGNORECASE)
_WORD = re.compile(r"[A-Za-z0-9]+|[^\W\x00-\x7f]")
_MAX_NAME_WORDS = 12


@dataclass(frozen=True, slots=True)
class FullQuestion:
    """A question completed with the service and time that earlier turns imply."""

    question: str
    defaults: Defaults
    when: AskedTime | None = None


def respond(turn: Turn) -> RoleReply:
    memory = turn.memory.read_note(InvestigatorMemory) or InvestigatorMemory()
    if not (topic := topic_of(turn, last := memory.case)):
        return _investigate(turn, memory)
    part = Part(role=Role.INVESTIGATOR, question=turn.question)
    if not last:
        update = {"outcome": Outcome.ASKED_BACK, "text": _NO_REPORT}
        return RoleReply(part.model_copy(update=update))
    reply = RoleReply(answer_by_rules(topic, part, last.report, last.names(turn)))
    if topic in _OPEN_TOPICS and turn.role_model:
        reply = answer_with_model(turn, turn.role_model, last, topic, reply)
    return replace(reply, subject=last.subject, note=InvestigatorMemory(case=last))


def _investigate(turn: Turn, memory: InvestigatorMemory) -> RoleReply:
    full = _complete_question(turn, memory)
    now, _ = turn.backend.clock(full.defaults)
    part = Part(role=Role.INVESTIGATOR, question=turn.question)
    try:
        report = turn.backend.investigate(full.question, full.defaults, turn.context, full.when)
    except NoSourceError:
        raise  # asking the user to reword would not help
    except UsageError as error:
        update = {"outcome": Outcome.ASKED_BACK, "text": one_line(turn.context.error_text(error))}
        return RoleReply(
            part.model_copy(update=update),
            note=InvestigatorMemory(case=memory.case, unclear=full.question),
        )
    if report.verdict is Verdict.OUT_OF_SCOPE:
        turn.context.gaps += report.gaps
        part = part.model_copy(update={"outcome": Outcome.HANDED_OFF})
        question = one_line(turn.question, MAX_HANDOFF_LENGTH)
        return RoleReply(part, Handoff(to=Role.RECEPTION, question=question))
    _note_if_incident_left_out(turn, full, report)
    rolling = _is_rolling(full, report, now)
    return replace(
        _report_reply(report, rolling),
        settle=lambda: _report_reply(turn.backend.save_report(report), rolling),
    )


def _note_if_incident_left_out(turn: Turn, full: FullQuestion, report: Report) -> None:
    """Keep a quiet present from being read as an all-clear for the incident under discussion."""
    trouble, scope = turn.focus.trouble, report.scope
    period = trouble.period if trouble.kind else None
    if period and not (
        report.suspects or period.overlaps(scope.window) or names_a_time(full.question)
    ):
        turn.context.note_gap(
            f"This window leaves out the incident of {describe_window(period, scope.zone)}. "
            'To ask about that, add "during the incident".'
        )


def _is_rolling(full: FullQuestion, report: Report, now: float) -> bool:
    """Tell whether the window moves with the clock: "the last hour" does, "last night" not."""
    if full.when or report.scope.end < now - MINUTE:
        return False
    try:
        first, later = (
            asked_time(full.question, TimeFlags(), moment, report.scope.zone)
            for moment in (now, now + 1)
        )
    except UsageError:  # the flags gave the time
        return True
    return not (first and later) or first.window.start != later.window.start


def _report_reply(report: Report, rolling: bool) -> RoleReply:
    lines = [report.summary, f"Window: {report.scope.describe()}."]
    lines += [
        f"{action.urgency.capitalize()}: {with_citation(action)}" for action in report.actions
    ]
    lines += [f"Not seen: {gap.text}" for gap in report.gaps if gap.degrades]
    lines += [gap.text for gap in report.gaps if gap.warning and not gap.degrades]
    lines += [shared.SIMULATED] * report.simulated
    lines += [f"Saved as {report.id}."] if report.id else []
    runbooks = (
        Citation(
            kind="runbook",
            text=f"{section.file}: {section.heading}",
            file=section.file,
            heading=section.heading,
        )
        for section in report.runbooks
    )
    similar = (Citation(kind="incident", text=past.id, id=past.id) for past in report.similar)
    part = Part(
        role=Role.INVESTIGATOR,
        question=report.question,
        text="\n".join(lines),
        citations=(*cite_facts(shared.key_evidence(report)), *runbooks, *similar),
        report=report,
    )
    last = LastReport(report=report, rolling=rolling)
    return RoleReply(part, note=InvestigatorMemory(case=last), subject=last.subject)


def _complete_question(turn: Turn, memory: InvestigatorMemory) -> FullQuestion:
    if turn.step.follows_up and memory.unclear:
        return _apply_follow_up(turn, memory.unclear, None)
    if turn.step.follows_up and memory.case:
        return _apply_follow_up(turn, memory.case.report.question, memory.case)
    return _resolve_references(turn, memory)


def _resolve_references(turn: Turn, memory: InvestigatorMemory) -> FullQuestion:
    """Fill in what "it" and "then" refer to, as in "why was it so high then?"."""
    text, subject, defaults = (
        normalise_question(turn.question),
        turn.focus.subject,
        turn.focus.defaults,
    )
    it, then = turn.step.waits or _IT.search(without_times(text)), _THEN.search(text)
    if (it or then) and subject.services:
        defaults = defaults.model_copy(update={"services": subject.services})
    means_then = then or (it and not _ASKS_STATUS.match(text))
    has_a_time = PRESENT.search(text) or without_times(text) != text
    if turn.step.window is WindowChoice.PRESENT and not has_a_time:
        return FullQuestion(turn.question, defaults)
    # A past tense with no time of its own is about the last report's window.
    if (
        memory.case
        and not has_a_time
        and (
            turn.step.window
            or DURING_INCIDENT.search(text)
            or (PAST.search(text) and not means_then)
        )
    ):
        return FullQuestion(turn.question, defaults, memory.case.asked_time)
    start, end = subject.start, subject.end
    if means_then and memory.case and not has_a_time and memory.case.covers(subject):
        return FullQuestion(turn.question, defaults, memory.case.asked_time)
    if means_then and not has_a_time and start and end and start < end:
        return FullQuestion(turn.question, defaults, AskedTime(Span(start, end), None))
    if means_then and start and end:
        dated = resolve_follow_up_time(
            turn.question, Span(start, end), *turn.backend.clock(defaults)
        )
        return FullQuestion(dated, defaults)
    return FullQuestion(turn.question, defaults)


def _apply_follow_up(turn: Turn, question: str, last: LastReport | None) -> FullQuestion:
    """Apply a follow-up such as "and the payment service?" to the earlier question."""
    added = _WHAT_ABOUT.sub("", turn.question)
    if last:
        added = resolve_follow_up_time(
            added, last.report.scope.window, *turn.backend.clock(turn.focus.defaults)
        )
    defaults, words = turn.focus.defaults, without_times(added)
    # Discard this lookup's gaps, as it sees only part of the question.
    known = turn.backend.locate(added, defaults, replace(turn.context, gaps=[])).names
    names = known.including(last.names(turn).known if last else ())
    services, time = names.named_in(words), _removed_text(added, words)
    present = (
        PRESENT.search(normalise_question(turn.question))
        or turn.step.window is WindowChoice.PRESENT
    )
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
        question = _with_time(question, time or "now")
        if not _keeps_the_time(question, time or "now", *turn.backend.clock(defaults)):
            question = _with_services(f"what happened {time or 'now'}?", services, names)
        return FullQuestion(question, defaults)
    if not last or last.rolling:
        return FullQuestion(question, defaults)
    return FullQuestion(question, defaults, last.asked_time)


def _keeps_the_time(question: str, time: str, now: float, zone: ZoneInfo) -> bool:
    """Tell whether the new time is still the one asked about. After "it was fine", it is not."""
    try:
        whole, alone = (asked_time(text, TimeFlags(), now, zone) for text in (question, time))
    except UsageError:  # it is reported when the question is investigated
        return True
    return alone is None or whole == alone


def _removed_text(question: str, rest: str) -> str:
    """Return the words that `without_times` removed from the question."""
    taken = (char if char != other else " " for char, other in zip(question, rest, strict=True))
    return " ".join("".join(taken).split())


def _with_time(question: str, time: str) -> str:
    rest = without_times(question)
    index = next((n for n, char in enumerate(question) if char != rest[n]), None)
    if index is None:
        rest = _THEN.sub("", rest)
        index = len(rest.rstrip("?？.。!！ "))
    whole = " ".join(f"{rest[:index]} {time} {_THEN.sub('', rest[index:])}".split())
    return re.sub(r" (?=[?？.。!！]+$)", "", whole)


def _with_services(question: str, services: list[str], names: ServiceNames) -> str:
    """Put the new service names where the first old one was, and remove the other old ones."""
    new, spans = listed(services, len(services)), _name_spans(question, names)
    if not spans:
        return f"{new}: {question}" if services else question
    for start, end in reversed(spans[1:]):
        question = re.sub(r"(?:,| and| or|和|与|、)\s*$", "", question[:start]) + question[end:]
    return question[: spans[0][0]] + new + question[spans[0][1] :]


def _name_spans(question: str, names: ServiceNames) -> list[tuple[int, int]]:
    words, spans = list(_WORD.finditer(without_times(question))), [(0, 0)]
    for index, first in enumerate(words):
        ends = (word.end() for word in words[index : index + _MAX_NAME_WORDS][::-1])
        if first.start() >= spans[-1][1] and (
            end := next((e for e in ends if names.resolve(question[first.start() : e])), None)
        ):
            spans.append((first.start(), end))
    return spans[1:]
