"""Adds the services that plugins' feeds know to a listing."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from opsagent.agents.plugin_guard import with_context
from opsagent.analysis.service_names import ServiceNames
from opsagent.doctor.shown import shown_check
from opsagent.domain.checks import Check, ListedService, Listing, Subject
from opsagent.errors import OpsagentError
from opsagent.sources.masked import masked
from opsagent.sources.protocols import Sources


def with_fed_services(
    listing: Listing, sources: Sources, mask: Callable[[str], str], timeout: float
) -> Listing:
    """The agent's id stands among their signals."""
    services, problems = {one.name: one for one in listing.services}, []
    plain = {key: place.name for key, place in sources.places().items()}
    known = ServiceNames(services, {}, plain)
    for agent, feeds in masked(sources, mask).feeds.items():
        for feed in feeds:
            ask = partial(feed.services, listing.scope.window)
            try:
                names = with_context(f"list the services of {feed.name}", ask, timeout, mask)
            except OpsagentError as error:
                problems.append(shown_check(Check.of_error(Subject.AGENTS, error), mask))
                continue
            for name in (found for one in names for found in known.resolve(one) or [one]):
                old = services.get(name, ListedService(name, ()))
                services[name] = replace(old, signals=tuple(dict.fromkeys([*old.signals, agent])))
    return replace(
        listing,
        services=tuple(services[name] for name in sorted(services)),
        problems=(*listing.problems, *problems),
        degraded=listing.degraded or bool(problems),
    )
