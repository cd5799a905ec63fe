"""Conversations on the demo shop, with the route chosen by the test."""

from opsagent.app.conversation import start_conversation
from opsagent.app.options import RunOptions
from opsagent.app.runtime import Runtime
from opsagent.conversation import conversation
from opsagent.conversation.state import RouteStep
from opsagent.domain.answer import Role

NOW = "2026-03-11T09:00"


def talk(name=None, chat=False, **choices):
    runtime = Runtime(RunOptions(**{"demo": True, "now": NOW, **choices}))
    return start_conversation(runtime, name, print, chat=chat)


def route_to(monkeypatch, *legs):
    monkeypatch.setattr(conversation, "route", lambda turn: (list(legs), None))


def route_all_to_the_investigator(monkeypatch):
    def route(turn):
        follows_up = turn.question.startswith(("and ", "what about ", "那"))
        return [RouteStep(Role.INVESTIGATOR, turn.question, follows_up)], None

    monkeypatch.setattr(conversation, "route", route)
