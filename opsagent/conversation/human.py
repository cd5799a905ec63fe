"""The human role: says whom to call, and writes a brief. It uses no model and sends nothing."""

from zoneinfo import ZoneInfo

from opsagent.conversation.state import (
    MAX_EXCHANGES,
    CurrentSubject,
    RoleReply,
    Turn,
    describe_window,
)
from opsagent.domain.answer import Part, Role
from opsagent.util.text import one_line, printable
from opsagent.util.units import Span

# The brief has to fit in one chat message.
_MAX_QUESTION_LENGTH, _MAX_ANSWER_LENGTH = 200, 300
_NO_CONTACT = (
    "No escalation contact is set. To name one, set `escalation` in config.toml, or "
    'OPSAGENT_ESCALATION, to a text such as "Page the SRE on call in #ops".'
)


def respond(turn: Turn) -> RoleReply:
    # Unmasked: the user wrote it to be shown, and it may well be an e-mail address.
    contact = printable(turn.backend.settings.escalation or "").strip()
    lines = [
        f"Contact: {contact}" if contact else _NO_CONTACT,
        "Nobody has been notified. Here is a brief to paste:",
        "",
        *_scope_lines(turn),
        *_history_lines(turn),
    ]
    return RoleReply(Part(role=Role.HUMAN, question=turn.question, text="\n".join(lines)))


def _scope_lines(turn: Turn) -> list[str]:
    defaults, subject = turn.focus.defaults, turn.focus.subject
    zone = turn.backend.clock(defaults)[1].key
    rows = {
        "Context": turn.backend.settings.context,
        "Service": ", ".join(subject.services or defaults.services),
        "Time": _describe_window(subject, zone) or defaults.window,
        "Time zone": zone,
        "Suspected trouble": subject.kind and subject.kind.replace("_", " "),
        "Incident": subject.incident,
    }
    return [f"{name}: {one_line(value)}" for name, value in rows.items() if value]


def _describe_window(subject: CurrentSubject, zone: str) -> str | None:
    start, end = subject.start, subject.end
    if start is None or end is None:
        return None
    return describe_window(Span(start, end), ZoneInfo(zone))


def _history_lines(turn: Turn) -> list[str]:
    exchanges = turn.memory.exchanges
    # Leave out earlier briefs, which only repeat the other turns.
    relevant = [
        past for past in exchanges if not past.answer.startswith(("Contact: ", _NO_CONTACT))
    ]
    lines = ["Asked most recently:" if len(exchanges) == MAX_EXCHANGES else "Asked so far:"]
    for past in relevant:
        lines.append(f"- Q: {one_line(past.question, _MAX_QUESTION_LENGTH)}")
        lines.append(f"  A: {one_line(past.answer, _MAX_ANSWER_LENGTH)}")
    return [
        *(lines if relevant else []),
        f"Last message: {one_line(turn.question, _MAX_ANSWER_LENGTH)}",
    ]
