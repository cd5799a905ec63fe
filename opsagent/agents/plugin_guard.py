"""Checks, masks and renames all that a plugin returns."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, TypeVar

from pydantic import ValidationError

from opsagent.agents.base import Agent, Assignment, Lead, Tool, ToolResult
from opsagent.analysis.service_names import ServiceNames
from opsagent.analysis.thresholds import BLUR_SECONDS
from opsagent.domain.events import Context
from opsagent.domain.evidence import Call, Evidence, Finding
from opsagent.domain.scope import Place, Scope
from opsagent.domain.signals import MAX_VALUE, Signal
from opsagent.errors import OpsagentError, SourceError, UsageError
from opsagent.llm.session import complaints
from opsagent.sources.masked import with_text
from opsagent.sources.metric_names import subtype_in
from opsagent.sources.protocols import Feed, Record, Sources, Wanted
from opsagent.util.concurrency import Deadline, ends_in_time, start
from opsagent.util.text import one_line
from opsagent.util.units import DAY, Span, duration

_MAX_FACTS, _MAX_GAPS, _MAX_CURVE_POINTS = 20_000, 50, 1000
_MAX_TEXT_LENGTH = 4000
# Further from the window than this, a time is in the wrong unit.
_FARTHEST_SECONDS = 400 * DAY

Result = TypeVar("Result")


class PluginError(OpsagentError):
    """A plugin failed, hung or gave nonsense."""


def call_with_timeout(what: str, work: Callable[[], Result], seconds: float) -> Result:
    """`what` is a verb. A `UsageError` is the user's to mend, and passes."""
    future, deadline = start(work, "plugin"), Deadline(seconds)
    if not ends_in_time(future, deadline):
        raise PluginError(f"It did not {what} within {duration(seconds)}.")
    if (error := future.exception()) is None:
        return future.result()
    if isinstance(error, UsageError | PluginError):
        raise error
    if isinstance(error, SourceError):
        raise PluginError(error.problem, error.fix) from error
    raise PluginError(f"It failed to {what}: {type(error).__name__}: {error}") from error


def with_context(
    what: str, work: Callable[[Context], Result], seconds: float, mask: Callable[[str], str]
) -> Result:
    """For work that asks a source, outside any task."""
    context = Context("plugin", Deadline(seconds), mask=mask)
    try:
        return call_with_timeout(what, partial(work, context), seconds)
    finally:
        context.deadline.cancel()


class RenamedFeed(Feed[Record]):
    """Lets a plugin ask its feed for a service by the run's name."""

    def __init__(self, feed: Feed[Record], sources: Sources) -> None:
        self.name, self.extent, self._feed, self._sources = feed.name, feed.extent, feed, sources
        self._own: ServiceNames | None = None

    def services(self, span: Span, context: Context) -> set[str]:
        return self._feed.services(span, context)

    def read(self, wanted: Wanted, context: Context) -> Sequence[Record]:
        if wanted.services:
            own = self._own = self._own or ServiceNames(self.services(wanted.span, context), {})
            places = self._sources.places()
            names = (
                found
                for name in wanted.services
                for found in own.resolve(places.get(name, Place(name)).name) or [name]
            )
            wanted = replace(wanted, services=tuple(dict.fromkeys(names)))
        return self._feed.read(wanted, context)


@dataclass(frozen=True)
class NameMapper:
    names: ServiceNames
    places: Mapping[str, Place]
    asked: Collection[str]
    used: Collection[str]  # every name that the plugin gave

    def run_name(self, name: str, labels: Mapping[str, str]) -> str:
        """The name itself where it is a service of its own, or could be either of two."""
        found = [one for one in self.names.resolve(name) if one == name or one not in self.used]
        if name in found:
            return name
        if len(found) > 1 and (namespace := labels.get("namespace")):
            found = [one for one in found if self._namespace(one) == namespace]
        if len(found) > 1:
            found = [one for one in found if one in self.asked]
        return found[0] if len(found) == 1 else name

    def _namespace(self, service: str) -> str | None:
        return self.places[service].labels.get("namespace") if service in self.places else None


class GuardedAgent:
    def __init__(self, agent: Agent, sources: Sources, mask: Callable[[str], str]) -> None:
        self._agent, self._sources = agent, sources
        self._shown = lru_cache(None)(lambda text: one_line(mask(text), _MAX_TEXT_LENGTH))
        self.id, self.description = agent.id, one_line(mask(agent.description), 300)
        self.lists_changes = bool(agent.lists_changes)

    def sweep(self, assignment: Assignment) -> Finding:
        found = self._sound(self._agent.sweep(assignment), assignment.scope)
        return self._renamed(found, assignment.names, assignment.scope)

    def instructions(self) -> str:
        return str(self._agent.instructions() or "")

    def tools(self, lead: Lead) -> list[Tool]:
        tools = self._agent.tools(lead)
        return [replace(tool, run=partial(self._run, tool, lead)) for tool in tools]

    def _run(self, tool: Tool, lead: Lead, arguments: Any) -> ToolResult:
        if not isinstance(result := tool.run(arguments), ToolResult):
            raise PluginError(f"Its tool {tool.name} gave no ToolResult.")
        found = self._sound(Finding.model_construct(evidence=tuple(result.evidence)), lead.scope)
        remarks = [self._shown(str(remark)) for remark in result.remarks]
        return ToolResult(self._renamed(found, lead.names, lead.scope).evidence, remarks)

    def _sound(self, found: object, scope: Scope) -> Finding:
        if not isinstance(found, Finding):
            raise PluginError(f"Its sweep gave {type(found).__name__}, not a Finding.")
        if len(found.evidence) > _MAX_FACTS:
            raise PluginError(f"It gave over {_MAX_FACTS:,} pieces of evidence.")
        # A note cites ids, which a sweep cannot know; and a copied model was never validated.
        fields = found.model_dump(exclude={"notes", "alerts"}, warnings=False)
        try:
            found = Finding.model_validate(with_text(fields, self._shown))
        except ValidationError as error:
            raise PluginError(f"Its finding is not valid: {complaints(error)}.") from None
        for fact in found.evidence:
            if fault := _fault_in(fact, scope):
                raise PluginError(f"Its evidence {one_line(fact.statement, 60)!r} {fault}.")
        has_data = found.has_data and bool(found.evidence)
        return found.model_copy(update={"gaps": found.gaps[:_MAX_GAPS], "has_data": has_data})

    def _renamed(self, found: Finding, names: ServiceNames, scope: Scope) -> Finding:
        used = {fact.service for fact in found.evidence}.union(*found.calls)
        speller = NameMapper(names, self._sources.places(), scope.services, used)
        homes = {fact.service: fact.labels for fact in found.evidence if "namespace" in fact.labels}
        renamed = {name: speller.run_name(name, homes.get(name, {})) for name in used}

        def placed(fact: Evidence) -> Evidence:
            own = "namespace" in fact.labels
            name = speller.run_name(fact.service, fact.labels) if own else renamed[fact.service]
            subtype = fact.subtype or subtype_in(fact.measure, fact.signal)
            return fact.model_copy(update={"service": name, "full_name": None, "subtype": subtype})

        calls = tuple(Call(renamed[caller], renamed[callee]) for caller, callee in found.calls)
        gaps = tuple(
            gap.model_copy(
                update={"services": tuple(speller.run_name(n, {}) for n in gap.services)}
            )
            for gap in found.gaps
        )
        evidence = tuple(map(placed, found.evidence))
        return found.model_copy(update={"evidence": evidence, "calls": calls, "gaps": gaps})


def _fault_in(fact: Evidence, scope: Scope) -> str | None:
    curve, pattern = fact.curve, fact.pattern
    times: Sequence[float | None] = (
        *(fact.onset, fact.ended),
        *((curve.start, curve.end) if curve else ()),
        *((pattern.first_seen,) if pattern else ()),
    )
    figures = (fact.before, fact.during, fact.strength, *(curve.values if curve else ()))
    if not (fact.service and fact.statement and fact.query):
        return "needs a service, a statement and a query"
    if any(abs(time - scope.start) > _FARTHEST_SECONDS for time in times if time is not None):
        return "has a time far from the window; times are Unix seconds"
    if fact.onset and fact.ended and fact.ended < fact.onset:
        return "ends before its onset"
    troubles = fact.abnormal and fact.signal is not Signal.CHANGE
    if troubles and (fact.onset or scope.start) > (fact.ended or scope.end) + BLUR_SECONDS:
        return "is abnormal only outside the window"
    if fact.strength < 0 or any(abs(figure or 0) > MAX_VALUE for figure in figures):
        return "has a negative strength, or an impossible figure"
    if curve and not 0 < len(curve.values) <= _MAX_CURVE_POINTS:
        return f"needs a curve of 1 to {_MAX_CURVE_POINTS:,} values, or none"
    return None
