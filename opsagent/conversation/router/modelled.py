"""Routes by one small model call, and checks what comes back."""

import re
from typing import TYPE_CHECKING

from pydantic import BaseModel

from opsagent.conversation.router.carrying import service_words
from opsagent.conversation.router.compound import one_for_each_role
from opsagent.conversation.router.cues import is_plain_word
from opsagent.conversation.turn import RouteStep
from opsagent.domain.answer import Role
from opsagent.domain.evidence import Gap
from opsagent.errors import OutOfTimeError
from opsagent.timeparse.parse import without_times

if TYPE_CHECKING:
    from opsagent.conversation.voice import RoleModel


class RoutedPart(BaseModel):
    role: str
    question: str = ""
    follows_up: bool = False
    waits: bool = False


class Routed(BaseModel):
    parts: list[RoutedPart]


def by_model(question: str, voice: "RoleModel", ruled: list[RouteStep]) -> list[RouteStep]:
    """`ruled` stands where the call fails, or where the parts are not the user's words."""
    try:
        routed = voice.consult(question, "", Routed)
    except OutOfTimeError:
        voice.context.gaps.append(Gap(text="The model gave no route in time; the rules chose it."))
        return ruled
    if not routed or not routed.parts:
        return ruled
    legs = one_for_each_role([_leg(part, bool(voice.memory.exchanges)) for part in routed.parts])
    if len(legs) == 1:
        return [RouteStep(legs[0].role, question, legs[0].follows_up)]
    return legs if _keeps_the_words(question, legs) else ruled


def _leg(part: RoutedPart, has_history: bool) -> RouteStep:
    name = part.role.strip().lower()
    role = Role(name) if name in tuple(Role) else Role.RECEPTION
    return RouteStep(role, part.question.strip(), part.follows_up and has_history, part.waits)


def _pieces(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9][a-z0-9_-]*|[^\W\x00-\x7f]", text.casefold()))


def _times(text: str) -> set[str]:
    return _pieces(
        "".join(a if a != b else " " for a, b in zip(text, without_times(text), strict=True))
    )


def _keeps_the_words(question: str, legs: list[RouteStep]) -> bool:
    """No name or time is new, and none is lost."""
    own, said = _pieces(question), set[str]().union(*(_pieces(leg.question) for leg in legs))
    for leg in legs:
        # Reception changes defaults on what it takes for the user's own words.
        altered = leg.role is Role.RECEPTION and leg.question.casefold() not in question.casefold()
        if altered or not leg.question or not _times(leg.question) <= own:
            return False
    needed = _times(question) | _pieces(service_words(question) or "")
    return needed <= said and all(word == "s" or is_plain_word(word) for word in said - own)
