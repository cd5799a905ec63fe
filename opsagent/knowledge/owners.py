"""Tells a runbook for any service from one for some other service or thing."""

from collections.abc import Collection
from pathlib import PurePosixPath

from opsagent.knowledge.words import SERVICE_NAME, TermKind, ideas_in, phrase, with_names_apart

_SYMPTOMS = {"latency", "error rate"}


def is_anothers(file: str, heading: str, own: Collection[str], known: Collection[str]) -> bool:
    """A plain name may be a word too, so it must be all of a heading, file name or folder name."""
    place = f"{file} {heading}"
    if any(f" {' '.join(phrase(name))} " in f" {' '.join(phrase(place))} " for name in own):
        return False
    path = PurePosixPath(file)
    titles = set(map(phrase, [*path.parent.parts, path.stem, *heading.split(" > ")]))
    return bool(SERVICE_NAME.search(place)) or not titles.isdisjoint(map(phrase, known))


def is_narrower(heading: str, topics: set[str]) -> bool:
    """Anything can be slow, so "Slow queries" is no runbook for whatever else is."""
    named = {
        idea.name for idea in ideas_in(with_names_apart(heading)) if idea.sort is TermKind.THING
    }
    return bool(topics) and topics <= _SYMPTOMS and not named <= _SYMPTOMS
