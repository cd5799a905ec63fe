"""Says which version a service ran, from its metrics' labels and from the record of releases."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from opsagent.conversation.query_window import QueryScope
from opsagent.domain.answer import Citation
from opsagent.domain.events import Context
from opsagent.domain.evidence import ChangeKind
from opsagent.domain.signals import Signal
from opsagent.errors import SourceError
from opsagent.sources.protocols import RunningVersion, Wanted
from opsagent.util.text import one_line
from opsagent.util.units import DAY, HOUR, Span, listed

# How far back a release is looked for. A server pays for each day, where a file does not.
_SERVER_LOOKBACK, _FILE_LOOKBACK = 7 * DAY, 365 * DAY
_MAX_SERVICES, _MAX_LATER_RELEASES, _MAX_VERSION_LENGTH = 20, 3, 60


class _Release(BaseModel):
    """The fields of a plugin's record that describe a release."""

    kind: Literal[ChangeKind.RELEASE]
    time: float
    service: str
    version: str
    previous: str | None = None
    namespace: str = ""
    query: str = ""


class Versions(NamedTuple):
    lines: list[str]
    citations: tuple[Citation, ...]  # empty if no version is known


def describe_versions(services: Sequence[str], scope: QueryScope, context: Context) -> Versions:
    """Give each service's version at the window's end, and what became of it since."""
    resolved, end = scope.resolved, scope.window.end
    then = _labelled(services, scope, end, context)
    now = _labelled(services, scope, resolved.now, context) if resolved.now - end > 60 else then
    lookback = _FILE_LOOKBACK if not resolved.sources.servers else _SERVER_LOOKBACK
    if services and all(name in then for name in services):
        lookback = HOUR  # only to date the version
    releases = _releases(scope, Span(scope.window.start - lookback, resolved.now), context)
    wanted = list(services) or resolved.names.known
    known = [name for name in wanted if name in then or name in now or name in releases]
    lines = [
        " ".join(_sentences(name, then[name], now[name], releases[name], scope))
        for name in known[:_MAX_SERVICES]
    ]
    if len(known) > _MAX_SERVICES:
        lines.append(
            f"These are {_MAX_SERVICES} of {len(known)}. Name a service to get its version."
        )
    if unknown := [name for name in wanted if name not in known]:
        lines.append(
            f"The version of {listed(unknown)} is not known: no metric states it, and no release "
            "was found."
        )
    queries = [one.query for name in known for one in then[name] + now[name]]
    queries += [release.query for name in known for release in releases[name]]
    citations = (Citation(kind="query", text="versions", query=q) for q in dict.fromkeys(queries))
    return Versions(lines, tuple(citations))


def _sentences(
    service: str,
    then: list[RunningVersion],
    now: list[RunningVersion],
    releases: list[_Release],
    scope: QueryScope,
) -> Iterator[str]:
    clock, window = scope.resolved.scope.clock, scope.window
    # A fix comes at an incident's end, so the version that ran in it is the one at its start.
    moment = window.start + min(window.seconds / 2, 120) if scope.remark else window.end
    earlier = [release for release in releases if release.time <= moment]
    later = releases[len(earlier) :]
    stated, current = (listed(sorted({_short(v.version) for v in found})) for found in (then, now))
    if earlier and (later or not then or earlier[-1].version in stated):
        last = earlier[-1]
        was = f" (was {_short(last.previous)})" if last.previous else ""
        yield f"{service}: {_short(last.version)}, released at {clock(last.time)}{was}."
    elif later and later[0].previous:
        yield f"{service}: {_short(later[0].previous)}."
    elif then:
        yield f"{service}: {stated}, by its metrics."
    else:
        yield f"{service}: not known for that window."
    if later:
        newest = later[-_MAX_LATER_RELEASES:]
        yield f"Since then: {', '.join(f'{_short(r.version)} at {clock(r.time)}' for r in newest)}."
    if now and (later or current != stated or len({one.version for one in now}) > 1):
        yield f"Its metrics now say {current}."
    elif now and window.end < scope.resolved.now - 60:
        yield "Its metrics say the same now."
    elif not (now or later):
        yield "No later release is recorded."


def _labelled(
    services: Sequence[str], scope: QueryScope, at: float, context: Context
) -> dict[str, list[RunningVersion]]:
    found, sources = defaultdict(list), scope.resolved.sources
    if sources.servers:
        for version in sources.servers.versions(at, context):
            found[version.service].append(version)
    elif sources.metrics and sources.extent:  # a file may split its requests by version
        for service in services:
            parts = sources.metrics.parts(service, Signal.TRAFFIC, Span(at - 300, at), context)
            versions = [
                RunningVersion(service, part.labels["version"], part.query)
                for part in parts
                if "version" in part.labels and part.values.any()
            ]
            found |= {service: versions} if versions else {}
    return found


def _releases(scope: QueryScope, span: Span, context: Context) -> dict[str, list[_Release]]:
    """Return each service's releases, oldest first, without those that a second source repeats."""
    releases = []
    for feed in scope.resolved.change_feeds:
        try:
            records = feed.read(Wanted(span), context)
        except SourceError as error:
            context.note_gap(f"Could not read the releases: {error}", partial=True)
            continue
        for record in records:
            with suppress(ValidationError):  # it is some other change
                releases.append(_Release.model_validate(record, from_attributes=True))
    found: dict[str, list[_Release]] = defaultdict(list)
    places = scope.resolved.sources.places()
    for release in sorted(releases, key=lambda release: release.time):
        for name in scope.resolved.names.resolve(release.service):
            namespace = places[name].labels.get("namespace") if name in places else None
            is_elsewhere = release.namespace and namespace and release.namespace != namespace
            if not (is_elsewhere or (name in found and found[name][-1].version == release.version)):
                found[name].append(release)
    return found


def _short(version: str) -> str:
    return one_line(version, _MAX_VERSION_LENGTH)
