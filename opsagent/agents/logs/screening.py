"""Decides whose lines to search in full, where a search of all would strain the server.

Looking for every failure word in every line takes Loki ten times as long as leaving out the info
and debug lines first. So the metrics show whose lines must be searched, and how closely. Unless
they show an incident, that is everybody's, in full.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from opsagent.agents.base import Assignment
from opsagent.agents.so_far import TroubleSoFar
from opsagent.diagnosis.graph import CallGraph
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence, Finding
from opsagent.domain.logs import LineCounts, LineFilter, LineKind, LineRequest, LogLine
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Series, Signal
from opsagent.sources.protocols import LogSource
from opsagent.util.units import HOUR, Span

_BELOW_WARNING = ("INFO", "=info", ':"info', "DEBUG", "=debug", ':"debug')
_MAX_CALLEES, _MAX_TROUBLED, _MAX_SCREENED = 6, 3, 12
# A cause is often logged before the metrics move, and a long window dates them coarsely.
_MARGIN_SECONDS = HOUR
_MIN_NARROWING = 2


@dataclass(frozen=True)
class Selection:
    """A part of a source's logs, as a source of its own."""

    source: LogSource
    names: tuple[str, ...] = ()  # empty means all services
    excludes: tuple[str, ...] = ()  # applies to searches for a kind of line

    @property
    def name(self) -> str:
        return self.source.name

    def services(self, span: Span, context: Context) -> set[str]:
        return set(self.names) or self.source.services(span, context)

    def fit_budget(self, span: Span, wanted: Sequence[str], context: Context) -> list[str]:
        return self.source.fit_budget(span, wanted, context)

    def is_large(self, span: Span, context: Context) -> bool:
        return self.source.is_large(span, context)

    def count(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[LineCounts]:
        return self.source.count(span, step, list(map(self._narrowed, filters)), context)

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        narrowed = [replace(each, filter=self._narrowed(each.filter)) for each in requests]
        return self.source.read(narrowed, context)

    def requests(
        self, span: Span, step: int, services: Sequence[str], context: Context
    ) -> list[Series]:
        return self.source.requests(span, step, services or self.names, context)

    def count_query(self, line_filter: LineFilter, step: int) -> str:
        return self.source.count_query(self._narrowed(line_filter), step)

    def share_of(self, counts: LineCounts) -> LineCounts:
        steps = counts.by_service
        return LineCounts({n: steps[n] for n in self.names if n in steps}) if self.names else counts

    def within(self, everyone: set[str]) -> set[str]:
        return {*self.names} or everyone

    def _narrowed(self, wanted: LineFilter) -> LineFilter:
        is_search = wanted.kind is not LineKind.ALL and not wanted.contains
        excludes = (*self.excludes, *wanted.excludes) if is_search else wanted.excludes
        return replace(wanted, services=wanted.services or self.names, excludes=excludes)


class _PartOfScope(Scope):
    """A part of a long window, which writes times as the whole does."""

    whole: Scope

    def clock(self, instant: float) -> str:
        return self.whole.clock(instant)


def around_trouble(metrics: Finding, task: Assignment) -> Scope:
    """Narrow a long window to an incident whose cause and times the metrics show."""
    scope, measured = task.scope, TroubleSoFar(metrics.evidence, task)
    if not (measured.causes and (trouble := measured.span)):
        return scope
    start = max(scope.start, trouble.start - _MARGIN_SECONDS)
    end = min(scope.end, trouble.end + _MARGIN_SECONDS)
    part = {"baseline_start": max(scope.baseline_start, start - HOUR), "start": start, "end": end}
    if not 0 < end - part["baseline_start"] < scope.with_baseline.seconds / _MIN_NARROWING:
        return scope
    return _PartOfScope.model_validate({**dict(scope), **part, "whole": scope})


def first_selection(
    source: LogSource, everyone: set[str], metrics: Finding, task: Assignment
) -> Selection:
    """Select the lines that are needed whatever the logs will show."""
    asked, graph = task.scope.services, CallGraph(task.calls)
    measured = TroubleSoFar(metrics.evidence, task)
    if task.scope.confined:
        callees = sorted({callee for name in asked for callee in graph.callees(name)})
        return Selection(source, tuple(dict.fromkeys([*asked, *callees[:_MAX_CALLEES]])))
    if not measured.is_incident:
        return Selection(source)
    causes = {*measured.causes}
    # A direct caller may have overloaded a cause. Those further up only suffer from it.
    troubled = [
        name
        for name in measured.troubled
        if graph.callees(name) & causes or not graph.below(name) & causes
    ]
    near = causes.union(troubled[:_MAX_SCREENED], *map(graph.callees, causes))
    names = everyone & near if causes else ()
    return Selection(source, tuple(sorted(names)), _BELOW_WARNING)


def second_selection(
    source: LogSource,
    everyone: set[str],
    names: set[str],
    metrics: Finding,
    task: Assignment,
) -> Selection:
    """Select these services' lines, without info and debug if a named service shows the cause."""
    if names == everyone:
        return Selection(source)
    shows_cause = not {*task.scope.services}.isdisjoint(TroubleSoFar(metrics.evidence, task).causes)
    is_explained = task.scope.confined and shows_cause and names <= _measured_in(metrics)
    return Selection(source, tuple(sorted(names)), _BELOW_WARNING if is_explained else ())


def still_to_search(
    everyone: set[str], logs: Sequence[Evidence], metrics: Finding, task: Assignment
) -> set[str]:
    """Return the services to search in full, given what the logs and the metrics show so far."""
    scope, found = task.scope, TroubleSoFar([*metrics.evidence, *logs], task)
    if found.spares_the_gate:
        return set()  # other services matter only as the cause of trouble in the named ones
    measured = TroubleSoFar(metrics.evidence, task)
    if found.may_come_from_anywhere if scope.confined else not measured.is_incident:
        return everyone
    troubled, graph = measured.troubled, CallGraph(task.calls)
    if scope.confined and found.causes:  # the callers of a gate show only the effect
        troubled = [name for name in troubled if graph.below(name).isdisjoint(scope.services)]
    # The worst-hit services are often victims, so without a cause no troubled one is passed over.
    suspects = [name for name in dict.fromkeys([*found.causes, *troubled]) if name in everyone]
    wanted = {*suspects[:_MAX_TROUBLED]} if found.causes else {*suspects, *found.callees}
    wanted -= {*TroubleSoFar(logs, task).troubled}
    return everyone & {*wanted, *scope.services} | (everyone - _measured_in(metrics))


def access_logs_to_parse(
    searched: Iterable[str], metrics: Finding, task: Assignment
) -> tuple[str, ...]:
    """Return the services without request metrics, and before `healthy`, all that decide it.

    A proxy's access log can show slow or failed requests that never reach the service's metrics.
    """
    scope, skipped = task.scope, _measured_in(metrics)
    if not TroubleSoFar(metrics.evidence, task).is_incident:
        skipped = skipped - {*scope.services} if scope.confined else set()
    return tuple(sorted({*searched} - skipped))


def _measured_in(metrics: Finding) -> set[str]:
    """Return the services whose metrics show failed and slow requests, even if left unread."""
    failed = {fact.service for fact in metrics.evidence if fact.signal is Signal.ERRORS}
    timed = {fact.service for fact in metrics.evidence if fact.signal is Signal.LATENCY}
    unread = {name for gap in metrics.gaps if gap.signal is Signal.TRAFFIC for name in gap.services}
    return failed & timed | unread
