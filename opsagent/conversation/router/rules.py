"""Routes by the words alone."""

import re
from dataclasses import dataclass

from opsagent.conversation.roles.investigator.reading import leans_on_a_report
from opsagent.conversation.router.compound import split
from opsagent.conversation.router.cues import RoleScore, folded, named, weigh
from opsagent.conversation.turn import RouteStep
from opsagent.domain.answer import Role
from opsagent.supervisor.scope import is_operational
from opsagent.timeparse.parse import without_times

# Besides its time, a fragment has room for a name or two; a reply to a question, for a short list.
_FRAGMENT_WORDS, _REPLY_WORDS = 2, 6
_COURTESIES = frozenset({"greeting", "thanks"})
_BEYOND_DOUBT = _COURTESIES | {"person", "abilities"}
_EVIDENCE = re.compile(r"(?:show(?: me)? ?|看一?下?|显示)?e\d{1,3}[ ?.。]*")
_SHORT_MESSAGE_WORDS = 8


@dataclass(frozen=True, slots=True)
class PreviousTurn:
    """What the router knows of the conversation so far."""

    role: Role | None = None  # the one that a follow-up goes to
    asked_back: bool = False
    unhappy: bool = False  # the last message was a complaint about an answer
    has_service: bool = False  # a default one, or one that was talked about


@dataclass(frozen=True, slots=True)
class RuleRoute:
    legs: list[RouteStep]
    certain: bool = False  # no model could do better
    unhappy: bool = False


def is_vague(question: str) -> bool:
    return bool(named("vague").search(folded(without_times(question))))


def is_unhappy(question: str) -> bool:
    return bool(named("unhappy").search(folded(question)))


def is_fragment(question: str) -> bool:
    return _length(question) <= _FRAGMENT_WORDS


def by_rules(question: str, before: PreviousTurn) -> RuleRoute:
    if is_unhappy(question):
        return _after_complaint(question, before)
    if is_vague(question):
        role = Role.INVESTIGATOR if before.has_service else Role.RECEPTION
        return RuleRoute([RouteStep(role, question)])
    if before.role is Role.INVESTIGATOR and leans_on_a_report(question):
        return RuleRoute([RouteStep(Role.INVESTIGATOR, question)], certain=True)
    reading, legs = weigh(question), split(question)
    if len(legs) > 1:
        return RuleRoute(legs)
    if before.role and _follows_up(question, reading, before):
        return RuleRoute(
            [RouteStep(before.role, question, follows_up=True)], certain=before.asked_back
        )
    if not legs:
        cued = reading.heard - _COURTESIES
        legs = [RouteStep(reading.role if cued else _uncued(question), question)]
    return RuleRoute(legs, _is_certain(question, reading) and legs[0].role is reading.role)


def _after_complaint(question: str, before: PreviousTurn) -> RuleRoute:
    rest = named("unhappy").sub(" ", folded(question))
    roles = [leg.role for leg in split(rest)]
    if not roles and "measure" in weigh(rest).heard:
        roles = [Role.QUERY]
    legs = [RouteStep(role, question) for role in roles]
    if len(roles) > 1 and [leg.role for leg in split(question)] == roles:
        legs = split(question)
    if before.unhappy and Role.HUMAN not in roles:
        legs.append(RouteStep(Role.HUMAN, question))
    certain = before.unhappy or roles == [Role.HUMAN]
    return RuleRoute(legs or [RouteStep(Role.RECEPTION, question)], certain, unhappy=True)


def _length(question: str) -> int:
    """In words, without times and fillers. Two Chinese characters make about one."""
    words = named("filler").sub(" ", folded(without_times(question)))
    return len(re.findall(r"[a-z0-9][a-z0-9_/-]*|[^\W\x00-\x7f]{1,2}", words))


def _follows_up(question: str, reading: RoleScore, before: PreviousTurn) -> bool:
    words = folded(question)
    if named("more").search(words):
        return True
    elliptical = bool(named("elliptical").search(words))
    if reading.asks:
        return elliptical and reading.role is before.role
    if before.asked_back and not reading.heard & _COURTESIES:
        # "checkout is slow" answers reception's question too, but is complete without it.
        whole = before.role is Role.RECEPTION and reading.role is not Role.RECEPTION
        whole = whole and reading.heard != {"glance"}
        return not whole and _length(question) <= _REPLY_WORDS
    if elliptical:
        names_a_number = "measure" in reading.heard and before.role is not Role.QUERY
        only_polite = bool(reading.heard & _COURTESIES) and not re.search("[?呢]", words)
        return not (names_a_number or only_polite) and _length(question) <= _REPLY_WORDS
    return not reading.heard and is_fragment(question)


def _uncued(question: str) -> Role:
    """A sentence about operations is worth a look. A bare name is not yet a question."""
    words = named("courtesy").sub(" ", folded(question))
    if not is_fragment(words) and is_operational(words, "xservice" in words):
        return Role.INVESTIGATOR
    return Role.RECEPTION


def _is_certain(question: str, reading: RoleScore) -> bool:
    if _EVIDENCE.fullmatch(folded(question)):
        return True
    most = _SHORT_MESSAGE_WORDS if reading.asks else _FRAGMENT_WORDS
    return bool(reading.heard) and reading.heard <= _BEYOND_DOUBT and _length(question) <= most
