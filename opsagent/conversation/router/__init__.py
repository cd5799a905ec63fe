"""Picks the first role for a question, or several for a compound one."""

from pydantic import BaseModel

from opsagent.conversation.turn import Leg, Turn


def route(turn: Turn) -> tuple[list[Leg], BaseModel | None]:
    """The legs, at least one, and the note for the router's own memory."""
    for role in type(turn.leg.role):  # TEMPORARY: "query: …" goes to that role
        if turn.question.startswith(f"{role}: "):
            return [Leg(role, turn.question.partition(": ")[2])], None
    return [turn.leg], None
