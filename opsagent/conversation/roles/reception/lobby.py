"""What reception says, and the lists that it may look up."""

from typing import Literal

from opsagent.analysis.service_names import ServiceNames
from opsagent.conversation.turn import RoleReply, Turn
from opsagent.domain.answer import Outcome, Part, Role
from opsagent.domain.evidence import Firing, ListedAlert
from opsagent.domain.model import Model
from opsagent.util.text import one_line
from opsagent.util.units import counted, duration, listed

Setting = Literal["service", "window", "zone"]

ABILITIES = """I can:
- find a cause: "why is SERVICE slow?", then "why do you think so?"
- measure: "what was SERVICE's p99 yesterday?", "show its error logs"
- look in your runbooks and past incidents: "has this happened before?"
- say what is connected, which services exist and which alerts fire
- keep a default service, window or zone: "use SERVICE from now on"
- write a brief for a person: "get me a human"
To send a report to Slack or Jira, run `opsagent publish ID`."""
GREETING = "Hello. Ask me why something broke, for a number, or for a runbook or past incident."
WELCOME = "All right. Ask again whenever you need to."
OUTSIDE = f"That is not something I can help with. {ABILITIES}"
WAYS_ON = (
    "Sorry that did not help. You can name the service and the time, ask for a number or the "
    'logs, ask "what did you rule out?", or say "get me a human" for a contact and a brief.'
)
_MAX_SERVICES, _MAX_ALERTS = 60, 20


class Pending(Model):
    """What reception's last question was for."""

    request: str | None = None
    setting: Setting | None = None


def said(
    turn: Turn, text: str, outcome: Outcome = Outcome.ANSWERED, pending: Pending | None = None
) -> RoleReply:
    part = Part(role=Role.RECEPTION, question=turn.question, outcome=outcome, text=text)
    return RoleReply(part, note=pending or Pending())


def known_names(turn: Turn) -> ServiceNames:
    return turn.bench.locate("", turn.focus.defaults, turn.context).names


def no_such_service(words: str, known: ServiceNames) -> str:
    nearest = known.nearest(words)
    hint = f"The nearest: {listed(nearest)}." if nearest else "No source lists any service."
    return f'No service is called "{one_line(words, 60)}". {hint}'


def connections(turn: Turn) -> str:
    if connected := turn.bench.connected():
        return f"Connected: {', '.join(map(one_line, connected))}."
    return "Nothing is connected. Give --prometheus, --loki or --from, or try --demo."


def services(turn: Turn) -> str:
    at = turn.bench.locate("", turn.focus.defaults, turn.context)
    if not (known := [one_line(name) for name in at.names.known]):
        at.check_sources(turn.context)
        return "No source lists any service. `opsagent doctor` says why."
    rest = " `opsagent services` lists them all." if len(known) > _MAX_SERVICES else ""
    return f"I know {counted(len(known), 'service')}: {listed(known, _MAX_SERVICES)}.{rest}"


def alerts(found: Firing) -> str:
    if not found.alerts:
        return f"{found.if_empty} {found.remark}".strip()
    lines = [f"Alertmanager lists {counted(len(found.alerts), 'alert')}:"]
    lines += [_alert(one, found.at) for one in found.alerts[:_MAX_ALERTS]]
    more = "`opsagent alerts` lists them all. " * (len(found.alerts) > _MAX_ALERTS)
    how = f"{more}To investigate one: `opsagent alerts NAME`."
    return "\n".join(filter(None, [*lines, how, found.remark]))


def _alert(one: ListedAlert, now: float) -> str:
    where = f" on {one.subject}" if one.subject else ""
    state = f"{one.state}, began {duration(max(0, now - one.alert.started))} ago"
    summary = f": {one.alert.summary}" if one.alert.summary else ""
    return one_line(f"- {one.alert.name}{where} ({state}){summary}", 200)


LISTINGS = {"connected": connections, "services": services}
