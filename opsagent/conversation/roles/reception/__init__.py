"""Greets, says what there is, asks what a vague request lacks, and keeps the defaults."""

import re
from dataclasses import replace

from opsagent.analysis.service_names import ServiceNames
from opsagent.conversation.focus import CurrentSubject
from opsagent.conversation.roles.reception import defaults, lobby
from opsagent.conversation.roles.reception.lobby import Pending, said
from opsagent.conversation.router.carrying import time_words
from opsagent.conversation.router.compound import clauses_of
from opsagent.conversation.router.cues import heard_by
from opsagent.conversation.router.rules import is_fragment, is_unhappy, is_vague
from opsagent.conversation.turn import Handoff, RoleReply, Turn
from opsagent.domain.answer import Outcome, Role
from opsagent.errors import UsageError
from opsagent.util.text import one_line
from opsagent.util.units import listed

_ALL = re.compile(
    r"\b(?:all|every\w*|any|whole|no idea|not sure|dunno|(?:don['’]?t|do not) know)\b"
    r"|所有|全部|都|整个|不知道|不确定|不清楚",
    re.IGNORECASE | re.ASCII,
)
_MAX_HANDED_CHARACTERS = 500


def play(turn: Turn) -> RoleReply:
    heard = heard_by(Role.RECEPTION, turn.question)
    pending = (turn.leg.follows_up and turn.memory.noted(Pending)) or Pending()
    if "defaults" in heard or pending.setting:
        return defaults.keep(turn, pending.setting)
    if pending.request:
        return _completed(turn, pending.request)
    if is_unhappy(turn.question):
        return _worded(turn, said(turn, lobby.WAYS_ON))
    if listing := _listing(turn, heard):
        return listing
    if is_vague(turn.question):
        return _clarified(turn)
    if "abilities" in heard:
        return _worded(turn, said(turn, lobby.ABILITIES))
    if heard and "elsewhere" not in heard and is_fragment(turn.question):
        return _worded(turn, said(turn, lobby.WELCOME if "thanks" in heard else lobby.GREETING))
    if "elsewhere" not in heard and (
        services := _names(turn).named_in(turn.question, plurals=False)
    ):
        return _about(turn, services)
    courtesy = lobby.WELCOME if heard == {"thanks"} else lobby.GREETING
    text = courtesy if heard and "elsewhere" not in heard else lobby.OUTSIDE
    return _worded(turn, said(turn, text), may_hand_off=True)


def _listing(turn: Turn, heard: set[str]) -> RoleReply | None:
    each = [heard_by(Role.RECEPTION, clause) for clause in clauses_of(turn.question)]
    # A clause that is not reception's may narrow the rest to a service or a time.
    asked = heard.union(*each) if all(each) else heard
    lists = [tell(turn) for name, tell in lobby.LISTINGS.items() if name in asked]
    if "firing" in asked:
        if not (found := turn.bench.firing(turn.context)):
            # With no Alertmanager, a report still names the alerts that Prometheus knows of.
            handed = _handed(turn, turn.question)
            return (
                replace(said(turn, "\n".join(lists)), handoff=handed.handoff) if lists else handed
            )
        lists.append(lobby.alerts(found))
    return said(turn, "\n".join(lists)) if lists else None


def _names(turn: Turn) -> ServiceNames:
    try:
        return lobby.known_names(turn)
    except UsageError:  # with no source there is still someone to greet
        return ServiceNames((), {})


def _worded(turn: Turn, reply: RoleReply, *, may_hand_off: bool = False) -> RoleReply:
    if not turn.voice:
        return reply
    from opsagent.conversation.roles.reception.modelled import worded

    return worded(turn, turn.voice, reply, may_hand_off)


def _handed(turn: Turn, question: str) -> RoleReply:
    handoff = Handoff(to=Role.INVESTIGATOR, question=one_line(question, _MAX_HANDED_CHARACTERS))
    return replace(said(turn, "", Outcome.HANDED_OFF), handoff=handoff)


def _clarified(turn: Turn) -> RoleReply:
    if services := turn.focus.subject.services or turn.focus.defaults.services:
        return _handed(turn, f"{', '.join(services)}: {turn.question}")
    known = _names(turn).known
    text = "Which service, or all of them?" + (f" I know {listed(known, 8)}." if known else "")
    return _worded(turn, said(turn, text, Outcome.ASKED_BACK, Pending(request=turn.question)))


def _completed(turn: Turn, request: str) -> RoleReply:
    names = lobby.known_names(turn)
    when = None if time_words(request) else time_words(turn.question)
    request = f"{request} {when}" if when else request
    if services := names.named_in(turn.question):
        return _handed(turn, f"{', '.join(services)}: {request}")
    if _ALL.search(turn.question):
        return _handed(turn, f"all services: {request}")
    text = "" if when else f"{lobby.no_such_service(turn.question, names)} "
    text += "Which service, or all of them?"
    return said(turn, text, Outcome.ASKED_BACK, Pending(request=request))


def _about(turn: Turn, services: list[str]) -> RoleReply:
    if not is_fragment(turn.question):
        return _handed(turn, turn.question)
    text = (
        f"What would you like to know about {listed(services)}: "
        "whether it is healthy, a number such as its p99, or a runbook?"
    )
    reply = said(turn, text, Outcome.ASKED_BACK)
    return _worded(turn, replace(reply, subject=CurrentSubject(services=tuple(services))))
