"""Carries the service and the time of one part of a question into the parts that lack them."""

import re
from dataclasses import replace

from opsagent.conversation.router.cues import is_plain_word
from opsagent.conversation.turn import RouteStep
from opsagent.domain.answer import Role
from opsagent.timeparse.parse import without_times

_NAME = r"(?<![\w-])([a-z][\w/-]{1,80})(?![\w-])"
# Where a service's name stands, the surest first. No server is asked which names exist.
_PLACES = [
    re.compile(pattern, re.IGNORECASE | re.ASCII)
    for pattern in (
        r"(?<![\w-])([a-z][\w-]{0,80}[-_](?:service|svc|api))(?![\w-])",
        rf"{_NAME}(?:['’]s\b| service\b| ?(?=[\u4e00-\u9fff]))",
        r"((?:(?![么啥何下看查的是和把我个些说析问在天晚])[\u4e00-\u9fff]){2,4}服务)",
        rf"\b(?:is|was|are|were|did|does|why|of|for|in|on|with|from|investigate|check|show)"
        rf" (?=(?:the )?{_NAME})",
        rf"^{_NAME}",
    )
]
_IT = re.compile(r"\bit\b(?!['’])|它", re.IGNORECASE | re.ASCII)
_ITS = re.compile(r"\bits\b", re.IGNORECASE | re.ASCII)
_EVERY = re.compile(r"\b(?:services|which|everything|all|top)\b|哪个|哪些|所有|各", re.IGNORECASE)
_PRESENT = re.compile(r"\b(?:now|current\w*)\b|现在|当前|目前", re.IGNORECASE)
_MEASURING = (Role.QUERY, Role.INVESTIGATOR)


def service_words(text: str, *, surely: bool = False) -> str | None:
    words = without_times(text)
    found = (m[1] for place in _PLACES[: 3 if surely else None] for m in place.finditer(words))
    return next((name for name in found if not is_plain_word(name)), None)


def time_words(text: str) -> str | None:
    rest = without_times(text)
    places = [n for n, (was, left) in enumerate(zip(text, rest, strict=True)) if was != left]
    if not places or rest[places[0] : places[-1]].strip():
        return None  # none, or one in pieces
    return text[places[0] : places[-1] + 1]


def completed(legs: list[RouteStep]) -> list[RouteStep]:
    """A leg that waits for an investigation keeps its "it", which then means what was found."""
    # What follows "runbook for" is a kind of trouble more often than a service.
    services = [service_words(leg.question, surely=leg.role not in _MEASURING) for leg in legs]
    service = next(filter(None, services), None)
    when = next(filter(None, (time_words(x.question) for x in legs if x.role in _MEASURING)), None)
    done = []
    for leg, own in zip(legs, services, strict=True):
        text = leg.question
        if service and not (own or leg.waits) and leg.role in (*_MEASURING, Role.KNOWLEDGE):
            text = _about(text, service, leg.role)
        if when and leg.role in _MEASURING and not _has_time(text):
            text = _with(text, when)
        done.append(replace(leg, question=text))
    return done


def _has_time(text: str) -> bool:
    return without_times(text) != text or bool(_PRESENT.search(text))


def _about(text: str, service: str, role: Role) -> str:
    named = _ITS.sub(lambda _: f"{service}'s", _IT.sub(lambda _: service, text, 1), 1)
    if named != text or role is Role.KNOWLEDGE or _EVERY.search(text):
        return named
    return _with(text, f"for {service}") if text.isascii() else f"{service} {text}"


def _with(text: str, words: str) -> str:
    bare = text.rstrip("?？.。!！ ")
    return f"{bare} {words}{text[len(bare) :]}"
