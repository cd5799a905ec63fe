"""Says whom to call, with a brief to paste. It uses no model and sends nothing anywhere."""

from opsagent.conversation.state import MAX_EXCHANGES, CurrentSubject, RoleReply, Turn
from opsagent.domain.answer import Part, Role
from opsagent.domain.scope import Scope
from opsagent.util.text import one_line, printable

# The brief has to fit one chat message.
_QUESTION_CHARACTERS, _ANSWER_CHARACTERS = 200, 300
_NO_CONTACT = (
    "No escalation contact is set. To name one, set `escalation` in config.toml, or "
    'OPSAGENT_ESCALATION, to a text such as "Page the SRE on call in #ops".'
)


def play(turn: Turn) -> RoleReply:
    # Unmasked: the user wrote it to be shown, and it may well be an e-mail address.
    contact = printable(turn.bench.settings.escalation or "").strip()
    lines = [
        f"Contact: {contact}" if contact else _NO_CONTACT,
        "Nobody has been notified. Here is a brief to paste:",
        "",
        *_scope(turn),
        *_story(turn),
    ]
    return RoleReply(Part(role=Role.HUMAN, question=turn.question, text="\n".join(lines)))


def _scope(turn: Turn) -> list[str]:
    defaults, subject = turn.focus.defaults, turn.focus.subject
    zone = turn.bench.clock(defaults)[1].key
    facts = {
        "Context": turn.bench.settings.context,
        "Service": ", ".join(subject.services or defaults.services),
        "Time": _window(subject, zone) or defaults.window,
        "Time zone": zone,
        "Suspected trouble": subject.kind and subject.kind.replace("_", " "),
        "Incident": subject.incident,
    }
    return [f"{name}: {one_line(value)}" for name, value in facts.items() if value]


def _window(subject: CurrentSubject, zone: str) -> str | None:
    start, end = subject.start, subject.end
    if start is None or end is None:
        return None
    return Scope(start=start, end=end, timezone=zone, baseline_start=start).describe()


def _story(turn: Turn) -> list[str]:
    exchanges = turn.memory.exchanges
    # An earlier brief would only repeat the rest.
    told = [one for one in exchanges if not one.answer.startswith(("Contact: ", _NO_CONTACT))]
    lines = ["Asked most recently:" if len(exchanges) == MAX_EXCHANGES else "Asked so far:"]
    for one in told:
        lines.append(f"- Q: {one_line(one.question, _QUESTION_CHARACTERS)}")
        lines.append(f"  A: {one_line(one.answer, _ANSWER_CHARACTERS)}")
    return [
        *(lines if told else []),
        f"Last message: {one_line(turn.question, _ANSWER_CHARACTERS)}",
    ]
