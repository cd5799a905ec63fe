"""A sentence stands only if all that can be checked in it is in the evidence that it cites."""

import re
from collections.abc import Iterator

from opsagent.analysis.claims import figures
from opsagent.analysis.claims.blame import asserted_causes, shows
from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope

_MOST_CHARACTERS = 400
# A planted log line must not get a link or a command in front of a tired engineer.
_ACTIVE = re.compile(
    r"://|www\.|\$\(|[|`]|\b(curl|wget|sudo|ssh|rm -|drop table|kubectl delete)|[\w-]\.[a-z]{2,}/"
)
_QUOTED = re.compile(r'["“「]([^"“”「」]{12,})["”」]')


def fault_in(
    text: str, cited: list[Evidence], scope: Scope, names: ServiceNames, *, advice: bool = False
) -> str | None:
    """Why the sentence cannot stand, or None. `advice` may speak of causes that were not seen."""
    if not cited:
        return "it cites no evidence"
    if not 0 < len(text) <= _MOST_CHARACTERS or not re.search(r"\w{2}", text):
        return "it is empty or too long"
    return next(_faults(text, cited, scope, names, advice), None)


def _faults(
    text: str, cited: list[Evidence], scope: Scope, names: ServiceNames, advice: bool
) -> Iterator[str]:
    said = " ".join(f"{f.service} {f.statement} {' '.join(f.labels.values())}" for f in cited)
    known, lowered = figures.plain(said), figures.plain(text)
    if _ACTIVE.search(lowered):
        yield "it holds a link or a command"
    # What is quoted must be the evidence's own words, and needs no further check.
    for quote in _QUOTED.findall(lowered):
        if not all(part.strip(" .,") in known for part in re.split(r"…|\.\.\.", quote)):
            yield f"the evidence does not say {quote!r}"
    allowed = {fact.service for fact in cited} | set(names.named_in(said, plurals=False))
    for service in [*names.named_in(text, plurals=False), *names.unknown_in(text)]:
        if service not in allowed:
            yield f"the evidence is not about {service}"
    for service in sorted(allowed, key=len, reverse=True):
        lowered = lowered.replace(figures.plain(service), " ")
    yield from _wrong_figures(lowered, known, cited, scope)
    for kind in () if advice else asserted_causes(_QUOTED.sub(" ", lowered)):
        if not any(shows(fact, kind) for fact in cited):
            yield f"the evidence does not show {kind} as a cause"


def _wrong_figures(text: str, known: str, cited: list[Evidence], scope: Scope) -> Iterator[str]:
    for word in figures.identifiers(text):
        if word not in known and word != "5xx":
            yield f"the evidence does not mention {word}"
    moments = figures.moments(cited, scope)
    minutes = {60 * moment.hour + moment.minute for moment in moments}
    for written, meanings in figures.clock_times(text):
        if not meanings & minutes:
            yield f"the evidence has nothing at {written}"
    for written, day in figures.dates(text):
        if day not in {(moment.month, moment.day) for moment in moments}:
            yield f"the evidence has nothing on {written}"
    measured = [figure for fact in cited for figure in figures.borne_out(fact)]
    for figure in figures.figures(text):
        if not any(map(figure.matches, measured)):
            yield f"{figure.text} is not in the evidence"
