"""Finds the runbook section that bears an alert's name."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from opsagent.domain.report import RunbookSection
from opsagent.runbooks.index import Index
from opsagent.runbooks.search import is_for_other_service
from opsagent.runbooks.terms import camel_case_words, phrase

_FILLER = {"alert", "alerts", "runbook", "playbook"}
_MAX_CANDIDATES = 500


def section_named(
    index: Index, name: str, services: Collection[str], known: Collection[str]
) -> RunbookSection | None:
    """Return the section with the alert's name in its heading, its file's name or front matter.

    `services` are those of the alert. A section for another of the `known` ones is left out.
    """
    spellings = {phrase(name), phrase(camel_case_words(name))}
    # A name of one word, such as Down, is also an ordinary word.
    is_distinctive = len(phrase(camel_case_words(name))) > 1
    labelled = index.matching([phrase(name)], "above") if is_distinctive else set()
    found = sorted(index.matching(spellings, "heading", "above"))[:_MAX_CANDIDATES]
    entries = {id_: index.entry(id_) for id_ in found}

    def bears_name(title: str) -> bool:
        as_written = re.search(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", title, re.I)
        return _letters(title) == _letters(name) or bool(is_distinctive and as_written)

    def fit(id_: int) -> tuple[bool, ...]:
        file, heading = entries[id_].file, entries[id_].heading
        in_heading = bears_name(heading.rpartition(" > ")[2])
        in_file = bears_name(PurePosixPath(file).stem)
        place = f" {' '.join(phrase(f'{file} {heading}'))} "
        for_service = any(f" {' '.join(phrase(service))} " in place for service in services)
        elsewhere = bool(services) and is_for_other_service(file, heading, services, known)
        usable = (in_heading or in_file or id_ in labelled) and not elsewhere
        return usable, for_service, in_heading, in_file

    best = max(sorted(entries, key=entries.__getitem__), key=fit, default=None)
    return index.section(best) if best is not None and fit(best)[0] else None


def _letters(title: str) -> str:
    """Reduce a title so that `High latency alert` equals `HighLatency`."""
    words = re.findall(r"[^\W_]+", camel_case_words(title).casefold())
    return "".join(word for word in words if word not in _FILLER) or title
