"""A sentence stands only if all that can be checked in it is in the evidence that it cites."""

import re
from collections.abc import Iterator

from opsagent.analysis.service_names import ServiceNames
from opsagent.diagnosis.claims import figures
from opsagent.diagnosis.claims.blame import asserted_causes, blamed_services, shows
from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope

_MAX_CHARACTERS = 400
# A planted log line must not get a link or a command in front of a tired engineer.
_COMMAND = re.compile(
    r"://|\$\(|\||&&|(?<!\w)--?[a-z]|\b(curl|wget|sudo|ssh|bash|rm|kubectl|helm|docker|systemctl"
    r"|psql|\w+-cli|flush(all|db)|drop (table|database)|truncate|delete from)\b",
    re.ASCII,
)
_HOST = re.compile(r"[a-z0-9-]{2}(?:\.[a-z]{2,}+)++(?<!exception)(?<!error)")
# The window's own ends are times too, but nothing happened at them.
_OF_THE_WINDOW = re.compile(r"window|baseline|still|through|窗口|基线|仍")
_ROUGHLY = re.compile(r"around|about|左右|前后")
_VERSION = re.compile(r"(?<![a-z0-9_.])v?(\d+(?:\.\d+){2,})")
_QUOTED = re.compile(r'["“「]([^"“”「」]{12,})["”」]')


def fault_in(
    text: str, cited: list[Evidence], scope: Scope, names: ServiceNames, *, advice: bool = False
) -> str | None:
    """Why the sentence cannot stand, or None. `advice` may speak of causes that were not seen."""
    if not cited:
        return "it cites no evidence"
    if len(text) > _MAX_CHARACTERS:
        return "it is too long"
    return next(_faults(text, cited, scope, names, advice), None)


def _faults(
    text: str, cited: list[Evidence], scope: Scope, names: ServiceNames, advice: bool
) -> Iterator[str]:
    said = " ".join(f"{f.service} {f.statement} {' '.join(f.labels.values())}" for f in cited)
    services = {fact.service for fact in cited} | set(names.named_in(said, plurals=False))
    yield from _wrong_services(text, services, cited, names)
    known, lowered = figures.plain(said), figures.plain(text)
    for quote in _QUOTED.findall(lowered):
        if not all(part.strip(" .,") in known for part in re.split(r"…|\.\.\.", quote)):
            yield f"the evidence does not say {quote!r}"
    for service in sorted(services, key=len, reverse=True):
        lowered = lowered.replace(figures.plain(service), "_")
    if not re.search(r"[^\W_]{2}", lowered):
        yield "it is empty, or only a name"
    # Even one that the evidence holds, since a log line may have put it there.
    if _COMMAND.search(lowered) or _HOST.search(lowered):
        yield "it holds a link or a command"
    own_words = _without_versions(_QUOTED.sub(" ", lowered), cited)
    yield from _wrong_figures(own_words, known, cited, scope)
    for kind in () if advice else asserted_causes(own_words):
        if not any(shows(fact, kind) for fact in cited):
            yield f"the evidence does not show {kind} as a cause"


def _wrong_services(
    text: str, allowed: set[str], cited: list[Evidence], names: ServiceNames
) -> Iterator[str]:
    for service in [*names.named_in(text, plurals=False), *names.unknown_in(text)]:
        if service not in allowed:
            yield f"the evidence is not about {service}"
    against = [fact for fact in cited if fact.abnormal]
    for service in blamed_services(text, names):
        if not any(service == fact.service or service in fact.statement for fact in against):
            yield f"nothing abnormal is cited against {service}"


def _without_versions(text: str, cited: list[Evidence]) -> str:
    """Those of the cited changes. They are names, so they must be exact, and are no figures."""
    changes = (fact.change for fact in cited if fact.change)
    labels = {one for c in changes for one in (c.version, c.previous, c.commit) if one}
    for label in sorted(labels, key=len, reverse=True):
        if not label.isdigit() and any(map(str.isdigit, label)):
            bare = re.escape(figures.plain(label).removeprefix("v"))
            text = re.sub(rf"(?<![a-z0-9.])v?{bare}(?![a-z0-9]|\.\d)", "_", text)
    return text


def _wrong_figures(text: str, known: str, cited: list[Evidence], scope: Scope) -> Iterator[str]:
    for version in set(_VERSION.findall(text)) - set(_VERSION.findall(known)):
        yield f"the evidence does not mention {version}"
    for word in figures.identifiers(text):
        if word not in known and word != "5xx":
            yield f"the evidence does not mention {word}"
    bounds = [scope.start, scope.end, scope.baseline_start] if _OF_THE_WINDOW.search(text) else []
    asked = [scope.focus] if scope.focus and _ROUGHLY.search(text) else []
    moments = figures.moments_in(cited, [*bounds, *asked], scope.zone)
    days = figures.moments_in(cited, [scope.start, scope.end], scope.zone)
    minutes = {60 * moment.hour + moment.minute for moment in moments}
    for written, meanings in figures.clock_times(text):
        if not meanings & minutes:
            yield f"the evidence has nothing at {written}"
    for written, day in figures.dates(text):
        if day not in {(moment.month, moment.day) for moment in days}:
            yield f"the evidence has nothing on {written}"
    measured = [figure for fact in cited for figure in figures.borne_out(fact)]
    measured += figures.since_changes(cited)
    for figure in figures.figures(text):
        if not any(map(figure.matches, measured)):
            yield f"{figure.text} is not in the evidence"
