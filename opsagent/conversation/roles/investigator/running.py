"""Runs an investigation, on a question that may lean on what was said before."""

from dataclasses import replace

from opsagent.conversation.roles.investigator.case import (
    InvestigatorMemory,
    LastReport,
    backed,
    citing,
)
from opsagent.conversation.roles.investigator.completing import FullQuestion, completed
from opsagent.conversation.turn import Handoff, RoleReply, Turn
from opsagent.domain.answer import Citation, Outcome, Part, Role
from opsagent.domain.diagnosis import Verdict
from opsagent.domain.report import Report
from opsagent.errors import NoSourceError, UsageError
from opsagent.render import shared
from opsagent.timeparse.parse import TimeFlags, asked_time
from opsagent.util.text import one_line
from opsagent.util.units import MINUTE

_MAX_HANDED_ON = 500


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
