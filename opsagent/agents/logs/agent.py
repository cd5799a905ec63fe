"""log-agent, which sweeps a small source whole and a large one in parts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from opsagent.agents.base import Agent, Assignment, Host, Lead, Tool
from opsagent.agents.curves import stretched_to
from opsagent.agents.digging import Trouble, if_exact
from opsagent.agents.logs.counts import (
    narrow_to_budget,
    silences,
)
from opsagent.agents.logs.sampling import Timeline, counting_grid
from opsagent.agents.logs.screening import (
    Selection,
    access_logs_to_parse,
    around_trouble,
    first_selection,
    second_selection,
    still_to_search,
)
from opsagent.agents.logs.sweep import LogSweep, reaches_window
from opsagent.agents.skills import load_prompt
from opsagent.agents.so_far import unread_gap
from opsagent.diagnosis.graph import CallGraph
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence, Finding, Gap
from opsagent.domain.logs import LineCounts, LineFilter
from opsagent.domain.scope import Scope
from opsagent.domain.signals import LOG_SIGNALS, Signal, Subtype
from opsagent.sources.protocols import LogSource
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import counted

_ALL = LineFilter()
_MAX_NEARBY_SERVICES = 6


class _Swept(NamedTuple):
    selection: Selection
    sweep: LogSweep | None
    facts: list[Evidence]
    gaps: list[Gap]


class LogAgent(Agent):
    id = "log-agent"
    description = "Count each service's error lines, and find log patterns that are new or surging."

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._source = host.logs

    def unavailable(self) -> str | None:
        return None if self._source else "No logs were given (--loki or --from)."

    def sweep(self, assignment: Assignment) -> Finding:
        assert self._source
        scope, context = assignment.scope, assignment.context
        skipped = tuple(filter(None, [narrow_to_budget(self._source, assignment)]))
        if self.host.metrics and self._source.is_large(scope.with_baseline, context):
            results = _screened(self._source, assignment)
        elif sweep := LogSweep.open(self._source, scope, context):
            lines = [*sweep.evidence(), *sweep.silences()]
            # Parsing very many lines is worth it only where there are no metrics.
            parsed = sweep.shortlist if self.host.metrics else None
            results = [*_timed_once(lines, sweep.request_facts(assignment, parsed))]
        else:
            results = None
        if results is None:
            gap = Gap(text=f"{self._source.name} has no log lines in the window.")
            return Finding(has_data=False, gaps=skipped or (gap,))
        return Finding(
            evidence=tuple(item for item in results if isinstance(item, Evidence)),
            gaps=(*skipped, *(item for item in results if isinstance(item, Gap))),
        )

    def details(self, lead: Lead) -> list[Evidence]:
        assert self._source
        return _details(self._source, lead)

    def instructions(self) -> str:
        return load_prompt(self.id)

    def tools(self, lead: Lead) -> list[Tool]:
        from opsagent.agents.logs.tools import LogTools

        return LogTools(self._source, lead).all()


def _screened(source: LogSource, assignment: Assignment) -> list[Evidence | Gap] | None:
    """Sweep the parts of a large source that matter. Return None if the window has no lines."""
    scope, context = assignment.scope, assignment.context
    grid, step = counting_grid(scope.with_baseline, is_large=True)
    [everything] = source.count(grid, step, [_ALL], context)
    if not reaches_window(everything, step, scope):
        return None
    everyone = set(everything.by_service)
    # A gate's own logs are needed whatever the metrics show, so it does not wait for them.
    known = (None if scope.confined else assignment.preview_of("metric-agent")) or Finding()
    first = first_selection(source, everyone, known, assignment)
    parts = [_sweep(first, everything, around_trouble(known, assignment), assignment)]
    assignment.offer_preview(Finding(evidence=tuple(parts[0].facts)))
    metrics = assignment.wait_for("metric-agent") or Finding()
    again = still_to_search(everyone, parts[0].facts, metrics, assignment)
    again -= set() if first.excludes else first.within(everyone)
    if again:
        second = second_selection(source, everyone, again, metrics, assignment)
        parts.append(_sweep(second, everything, scope, assignment))
    lines = [fact for fact in parts[0].facts if fact.service not in again]
    lines += [fact for part in parts[1:] for fact in part.facts]
    requests = []
    for part, opened, _, _ in parts:
        if opened and not (part is first and part.excludes):
            names = opened.counts[_ALL].by_service if opened.shortlist is None else opened.shortlist
            parsed = access_logs_to_parse(names, metrics, assignment)
            requests += opened.request_facts(assignment, parsed)
    # The gaps of a screen, like its facts, give way to those of a search of everything.
    gaps = [gap for part in (parts[1:] if again == everyone else parts) for gap in part.gaps]
    gaps += _unread_gaps(first, everyone, again, scope)
    timeline = Timeline.covering(everything, LineCounts({}), grid, step, scope.window)
    return [*_timed_once(lines, requests), *silences(source, everything, timeline, scope), *gaps]


def _sweep(part: Selection, everything: LineCounts, scope: Scope, task: Assignment) -> _Swept:
    """Sweep a selection in `scope`, which may be a part of the task's."""
    context, is_whole = replace(task.context, gaps=[]), scope is task.scope
    sweep = LogSweep.open(part, scope, context, part.share_of(everything) if is_whole else None)
    facts = list(sweep.evidence()) if sweep else []
    goes_on = any(fact.abnormal and not (fact.ended or fact.tentative) for fact in facts)
    if goes_on and scope.end < task.scope.end:
        # The lines outlast the metrics' trouble, so the part has neither their end nor their total.
        return _sweep(part, everything, task.scope, task)
    if not is_whole:
        first, last = scope.clock(scope.baseline_start), scope.clock(scope.end)
        text = f"The logs of the services in trouble were read only from {first} to {last}."
        context.note_gap(text, signal=Signal.LOG_PATTERN)
        facts = [
            fact.model_copy(update={"curve": fact.curve and stretched_to(fact.curve, task.scope)})
            for fact in facts
        ]
    return _Swept(part, sweep, facts, context.gaps)


def _unread_gaps(
    first: Selection, everyone: set[str], again: set[str], scope: Scope
) -> Iterator[Gap]:
    selected = first.within(everyone)
    screened = selected if first.excludes else set()
    for names, how, signal in (
        (everyone - selected - again, "were not read", Signal.LOG_ERRORS),
        (screened - again, "were searched only for warnings and errors", Signal.LOG_PATTERN),
    ):
        if names:
            text = f"The logs are large, so those of {counted(len(names), 'service')} {how}."
            yield unread_gap(text, names, signal, scope)


def _timed_once(lines: list[Evidence], requests: list[Evidence]) -> list[Evidence]:
    """Join the facts. A latency from all access logs replaces one from a sample of lines."""
    timed = {fact.service for fact in requests if fact.signal is Signal.LATENCY}
    kept = [f for f in lines if not (f.subtype is Subtype.LOGGED_DURATION and f.service in timed)]
    return kept + requests


def _details(source: LogSource, lead: Lead) -> list[Evidence]:
    """Run the breakdown and the search for rare lines on the first suspects."""
    from opsagent.agents.logs.breakdown import LogBreakdown
    from opsagent.agents.logs.rare_lines import RareLines

    first = lead.suspects[0]

    def break_down(trouble: Trouble, context: Context) -> list[Evidence]:
        return LogBreakdown(source, trouble, context).facts()

    def find_rare_lines(context: Context) -> list[Evidence]:
        services = _services_near(first.service, lead)
        search = RareLines(source, services, first.onset or 0, lead.scope, context)
        return search.facts(lead.swept, restarted=bool(first.trigger))

    logging = {fact.service for fact in lead.swept if fact.signal in LOG_SIGNALS}
    steps: list[tuple[str, Callable[[Context], Sequence[Evidence]]]] = [
        ("break logs down", partial(break_down, Trouble.of(lead, suspect.service)))
        for suspect in lead.suspects
        if suspect.service in logging
    ]
    steps.append(("look for rare lines", find_rare_lines))
    found = side_by_side(lambda step: if_exact(*step, lead.context), steps, len(steps))
    return [fact for facts in found for fact in facts]


def _services_near(service: str, lead: Lead) -> tuple[str, ...]:
    """Return a service and those that it calls. If no call is known, a few services are all."""
    callees = sorted(CallGraph(lead.calls).callees(service))
    few = not lead.calls and len(lead.names.known) <= _MAX_NEARBY_SERVICES
    return tuple(dict.fromkeys([service, *(lead.names.known if few else callees)]))[
        :_MAX_NEARBY_SERVICES
    ]
