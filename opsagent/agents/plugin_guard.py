"""Calls a plugin's code with a time limit, and checks, masks and renames what it returns."""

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
from opsagent.llm.chat import describe_invalid
from opsagent.masking import map_strings
from opsagent.sources.metric_names import subtype_in
from opsagent.sources.protocols import Feed, Record, Sources, Wanted
from opsagent.util.concurrency import Deadline, start_thread, wait_until_done
from opsagent.util.text import one_line
from opsagent.util.units import DAY, Span, duration

_MAX_FACTS, _MAX_GAPS, _MAX_CURVE_POINTS = 20_000, 50, 1000
_MAX_TEXT_LENGTH = 4000
# A time further from the window than this must be in the wrong unit.
_MAX_SECONDS_FROM_WINDOW = 400 * DAY

Result = TypeVar("Result")


class PluginError(OpsagentError):
    """A plugin failed, hung or returned something invalid."""


def call_with_timeout(action: str, work: Callable[[], Result], seconds: float) -> Result:
    """Run a plugin's code, and turn any failure or timeout into a `PluginError`.

    `action` is a verb for the message. A `UsageError` passes through, as the user must fix it.
    """
    future, deadline = start_thread(work, "plugin"), Deadline(seconds)
    if not wait_until_done(future, deadline):
        raise PluginError(f"It did not {action} within {duration(seconds)}.")
    if (error := future.exception()) is None:
        return future.result()
    if isinstance(error, UsageError | PluginError):
        raise error
    if isinstance(error, SourceError):
        raise PluginError(error.problem, error.fix) from error
    raise PluginError(f"It failed to {action}: {type(error).__name__}: {error}") from error


def call_with_context(
    action: str, work: Callable[[Context], Result], seconds: float, mask: Callable[[str], str]
) -> Result:
    """Like `call_with_timeout`, for work that queries a source outside any task."""
    context = Context("plugin", Deadline(seconds), mask=mask)
    try:
        return call_with_timeout(action, partial(work, context), seconds)
    finally:
        context.deadline.cancel()


class RenamedFeed(Feed[Record]):
    """A feed that translates the run's service names into its own before each read."""

    def __init__(self, feed: Feed[Record], sources: Sources) -> None:
        self.name, self.extent, self._feed, self._sources = feed.name, feed.extent, feed, sources
        self._feed_names: ServiceNames | None = None

    def services(self, span: Span, context: Context) -> set[str]:
        return self._feed.services(span, context)

    def read(self, wanted: Wanted, context: Context) -> Sequence[Record]:
        if wanted.services:
            known = self._feed_names or ServiceNames(self.services(wanted.span, context), {})
            self._feed_names = known
            places = self._sources.places()
            names = (
                match
                for name in wanted.services
                for match in known.resolve(places.get(name, Place(name)).name) or [name]
            )
            wanted = replace(wanted, services=tuple(dict.fromkeys(names)))
        return self._feed.read(wanted, context)


@dataclass(frozen=True)
class _NameMapper:
    """Maps a plugin's service names to the run's, such as checkout-svc to shop/checkout."""

    names: ServiceNames
    places: Mapping[str, Place]
    asked: Collection[str]  # the services in the question
    used: Collection[str]  # every name that the plugin gave

    def run_name(self, name: str, labels: Mapping[str, str]) -> str:
        """Return the run's name for `name`, or `name` if it is a separate service or ambiguous."""
        matches = [m for m in self.names.resolve(name) if m == name or m not in self.used]
        if name in matches:
            return name
        if len(matches) > 1 and (namespace := labels.get("namespace")):
            matches = [match for match in matches if self._namespace(match) == namespace]
        if len(matches) > 1:
            matches = [match for match in matches if match in self.asked]
        return matches[0] if len(matches) == 1 else name

    def _namespace(self, service: str) -> str | None:
        return self.places[service].labels.get("namespace") if service in self.places else None


class GuardedAgent:
    """Wraps a third-party agent, so that only valid and masked findings reach the run."""

    def __init__(self, agent: Agent, sources: Sources, mask: Callable[[str], str]) -> None:
        self._agent, self._sources = agent, sources
        self._clean_text = lru_cache(None)(lambda text: one_line(mask(text), _MAX_TEXT_LENGTH))
        self.id, self.description = agent.id, one_line(mask(agent.description), 300)
        self.lists_changes = bool(agent.lists_changes)

    def sweep(self, assignment: Assignment) -> Finding:
        finding = self._validated(self._agent.sweep(assignment), assignment.scope)
        return self._with_run_names(finding, assignment.names, assignment.scope)

    def details(self, lead: Lead) -> Sequence[Evidence]:
        return self._checked(self._agent.details(lead), lead)

    def instructions(self) -> str:
        return str(self._agent.instructions() or "")

    def tools(self, lead: Lead) -> list[Tool]:
        tools = self._agent.tools(lead)
        return [replace(tool, run=partial(self._run_tool, tool, lead)) for tool in tools]

    def _run_tool(self, tool: Tool, lead: Lead, arguments: Any) -> ToolResult:
        if not isinstance(result := tool.run(arguments), ToolResult):
            raise PluginError(f"Its tool {tool.name} did not return a ToolResult.")
        remarks = [self._clean_text(str(remark)) for remark in result.remarks]
        return ToolResult(self._checked(result.evidence, lead), remarks)

    def _checked(self, evidence: Sequence[Evidence], lead: Lead) -> Sequence[Evidence]:
        finding = self._validated(Finding.model_construct(evidence=tuple(evidence)), lead.scope)
        return self._with_run_names(finding, lead.names, lead.scope).evidence

    def _validated(self, finding: object, scope: Scope) -> Finding:
        if not isinstance(finding, Finding):
            raise PluginError(f"Its sweep gave {type(finding).__name__}, not a Finding.")
        if len(finding.evidence) > _MAX_FACTS:
            raise PluginError(f"It gave over {_MAX_FACTS:,} pieces of evidence.")
        # Drop notes, as they cite ids that a sweep cannot know. Validate the rest again, because
        # `model_copy` and `model_construct` skip validation.
        fields = finding.model_dump(exclude={"notes", "alerts"}, warnings=False)
        try:
            finding = Finding.model_validate(map_strings(fields, self._clean_text))
        except ValidationError as error:
            raise PluginError(f"Its finding is not valid: {describe_invalid(error)}.") from None
        for fact in finding.evidence:
            if problem := _validation_problem(fact, scope):
                raise PluginError(f"Its evidence {one_line(fact.statement, 60)!r} {problem}.")
        has_data = finding.has_data and bool(finding.evidence)
        return finding.model_copy(update={"gaps": finding.gaps[:_MAX_GAPS], "has_data": has_data})

    def _with_run_names(self, finding: Finding, names: ServiceNames, scope: Scope) -> Finding:
        used = {fact.service for fact in finding.evidence}.union(*finding.calls)
        mapper = _NameMapper(names, self._sources.places(), scope.services, used)
        labels = {f.service: f.labels for f in finding.evidence if "namespace" in f.labels}
        renamed = {name: mapper.run_name(name, labels.get(name, {})) for name in used}

        def rename(fact: Evidence) -> Evidence:
            has_namespace = "namespace" in fact.labels
            name = fact.service
            name = mapper.run_name(name, fact.labels) if has_namespace else renamed[name]
            subtype = fact.subtype or subtype_in(fact.measure, fact.signal)
            changes: dict[str, object] = {"service": name, "full_name": None, "subtype": subtype}
            if fault := fact.fault:
                explains = tuple(mapper.run_name(other, fact.labels) for other in fault.explains)
                changes["fault"] = fault.model_copy(update={"explains": explains})
            return fact.model_copy(update=changes)

        calls = tuple(Call(renamed[caller], renamed[callee]) for caller, callee in finding.calls)
        gaps = tuple(
            gap.model_copy(
                update={"services": tuple(mapper.run_name(name, {}) for name in gap.services)}
            )
            for gap in finding.gaps
        )
        evidence = tuple(map(rename, finding.evidence))
        return finding.model_copy(update={"evidence": evidence, "calls": calls, "gaps": gaps})


def _validation_problem(fact: Evidence, scope: Scope) -> str | None:
    """Return what is wrong with a plugin's fact, or None if it is valid."""
    pattern, curves = fact.pattern, [fact.curve, fact.threshold and fact.threshold.curve]
    drawn = [part for curve in curves if curve for part in (curve, curve.detail) if part]
    times: Sequence[float | None] = (
        *(fact.onset, fact.ended),
        *(time for curve in drawn for time in (curve.start, curve.end)),
        *((pattern.first_seen,) if pattern else ()),
    )
    figures = (fact.before, fact.during, fact.strength, *(v for c in drawn for v in c.values))
    if not (fact.service and fact.statement and fact.query):
        return "needs a service, a statement and a query"
    if any(
        abs(time - scope.start) > _MAX_SECONDS_FROM_WINDOW for time in times if time is not None
    ):
        return "has a time far from the window; times are Unix seconds"
    if fact.onset and fact.ended and fact.ended < fact.onset:
        return "ends before its onset"
    is_trouble = fact.abnormal and fact.signal is not Signal.CHANGE
    if is_trouble and (fact.onset or scope.start) > (fact.ended or scope.end) + BLUR_SECONDS:
        return "is abnormal only outside the window"
    if fact.strength < 0 or any(abs(figure or 0) > MAX_VALUE for figure in figures):
        return "has a negative strength, or an impossible figure"
    if not all(0 < len(curve.values) <= _MAX_CURVE_POINTS for curve in drawn):
        return f"needs a curve of 1 to {_MAX_CURVE_POINTS:,} values, or none"
    return None
