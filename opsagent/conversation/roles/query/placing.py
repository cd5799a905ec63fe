"""Keeps "checkout in staging" from getting the number of the checkout somewhere else."""

from collections.abc import Sequence

from opsagent.conversation.roles.query.words import QueryWords, marked, says
from opsagent.conversation.workbench import ResolvedScope

_MIN_STEM_LENGTH = 4  # "prod" is "production"


def take_places(words: QueryWords, text: str, at: ResolvedScope, context: str | None) -> None:
    """Moves the words that name a place from those not understood to `words.places`."""
    labels = {
        value.lower() for one in at.sources.places().values() for value in one.labels.values()
    }
    parts = (part for word in words.unread for part in word.split("/"))
    named = [*(part for part in parts if part in labels), *marked("place", text)]
    if words.services or words.top:  # or else "errors in billing" may name a service
        named += marked("inside", text)
    places = [
        place
        for place in dict.fromkeys(named)
        if any(_holds(word, place) for word in words.unread) and not says("place_kind", place)
    ]
    if places:
        words.unread = [
            word
            for word in words.unread
            if not (says("place_kind", word) or any(_holds(word, place) for place in places))
        ]
    # All that a context reads is in it.
    words.places = [place for place in places if not _is(place, context or "")]


def located(services: Sequence[str], places: Sequence[str], at: ResolvedScope) -> list[str]:
    """These services or their namesakes, as far as they are in the places. None means all."""
    known = at.sources.places()
    names = {known[one].name for one in services if one in known}
    return [
        key
        for key, one in sorted(known.items())
        if (one.name in names or not services)
        and all(any(_is(place, label) for label in one.labels.values()) for place in places)
    ]


def _holds(word: str, place: str) -> bool:
    return place in (word.split("/") if place.isascii() else word)


def _is(place: str, label: str) -> bool:
    short, long = sorted((place, label.lower()), key=len)
    return short == long or (
        len(short) >= _MIN_STEM_LENGTH and long.startswith(short) and long.isalpha()
    )
