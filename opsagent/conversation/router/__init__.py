"""Picks the first role for a question, or several for a compound one. It asks no server."""

from pydantic import BaseModel

from opsagent.conversation.router.rules import PreviousTurn, by_rules
from opsagent.conversation.turn import RouteStep, Turn
from opsagent.domain.answer import Role
from opsagent.domain.model import Model

_FOLLOWED = (Role.KNOWLEDGE, Role.QUERY, Role.INVESTIGATOR)


class Mood(Model):
    unhappy: bool = False


def route(turn: Turn) -> tuple[list[RouteStep], BaseModel | None]:
    """The legs, at least one, and the note for the router's own memory."""
    ruling = by_rules(turn.question, _before(turn))
    legs = ruling.legs
    if turn.voice and not ruling.certain:
        from opsagent.conversation.router.modelled import by_model

        legs = by_model(turn.question, turn.voice, legs)
    return legs, Mood(unhappy=ruling.unhappy)


def _before(turn: Turn) -> PreviousTurn:
    """Each answer in its memory is the roles that ran, with "?" after one that asked back."""
    routes = [exchange.answer.split() for exchange in turn.memory.exchanges]
    asking = [name[:-1] for names in routes[-1:] for name in names if name.endswith("?")]
    # A "thanks" in between does not end a line of questions.
    working = [name.rstrip("?") for names in routes for name in names]
    last = asking or [name for name in working if name in _FOLLOWED]
    return PreviousTurn(
        role=Role(last[-1]) if last and last[-1] in tuple(Role) else None,
        asked_back=bool(asking),
        unhappy=(turn.memory.noted(Mood) or Mood()).unhappy,
        has_service=bool(turn.focus.defaults.services or turn.focus.subject.services),
    )
