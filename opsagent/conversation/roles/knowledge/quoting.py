"""The answer without a model: the material's own words."""

from collections.abc import Sequence
from datetime import datetime

from opsagent.conversation.roles.knowledge.looking import SearchResults
from opsagent.conversation.roles.knowledge.wish import SearchRequest
from opsagent.conversation.turn import Turn
from opsagent.domain.answer import Citation
from opsagent.domain.report import PastIncident, RunbookSection
from opsagent.util.text import one_line

NO_RUNBOOKS = (
    "No runbooks are connected, so the material does not cover that. To add some, give a folder "
    "of Markdown or text with --runbooks DIR, or set OPSAGENT_RUNBOOKS."
)
_LISTING = "`opsagent history list` shows what is stored."


def text(wish: SearchRequest, found: SearchResults, turn: Turn) -> str:
    blocks, about = [], one_line(found.words.replace(",", ""), 80)
    if found.sections:
        best, *others = found.sections
        blocks += [f"From {best.place}:", best.text]
        blocks += ["\n".join(f"See also {one.place}." for one in others)]
    elif wish.runbooks:
        uncovered = f'The runbooks do not cover that: no section is about "{about}".'
        blocks.append(uncovered if turn.bench.has_runbooks() else NO_RUNBOOKS)
        if found.nearest:
            blocks.append('For "{}" alone, there is {}.'.format(*found.nearest))
    held = {one.id for one in found.incidents}
    if found.unread:
        blocks.append("The history could not be read.")
    elif missing := [id_ for id_ in wish.ids if id_ not in held]:
        blocks.append(
            f"The history does not cover that: it has no {', '.join(missing)}. {_LISTING}"
        )
    elif wish.history and not held - {*wish.ids}:
        other = "other " * bool(turn.focus.subject.incident or wish.ids)
        like = f' like "{about}"' * bool(about)
        blocks.append(f"The history does not cover that: it has no {other}incident{like}.")
    elif held and not wish.ids:
        blocks.append(f'Past incidents like "{about}":' if about else "The latest incidents:")
    blocks += [described(one, turn) for one in found.incidents]
    return "\n\n".join(filter(None, blocks))


def described(incident: PastIncident, turn: Turn) -> str:
    when = datetime.fromtimestamp(incident.time, turn.bench.clock(turn.focus.defaults)[1])
    lines = [f"{incident.id}, {when:%Y-%m-%d %H:%M %Z}: {one_line(incident.summary, 400)}"]
    lines += [f"  Logs: {one_line(template, 200)}" for template in incident.logs[:1]]
    if incident.cause:
        lines.append(f"  Cause: {incident.cause}")
    record = f"No fix is recorded. To add it: opsagent history resolve {incident.id} --fix …"
    return "\n".join([*lines, f"  Fix: {incident.fix}" if incident.fix else f"  {record}"])


def citations_of(
    sections: Sequence[RunbookSection], incidents: Sequence[PastIncident]
) -> tuple[Citation, ...]:
    return (
        *(Citation(kind="runbook", text=s.place, file=s.file, heading=s.heading) for s in sections),
        *(Citation(kind="incident", text=one.id, id=one.id) for one in incidents),
    )
