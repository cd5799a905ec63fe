"""The sweep of metric-agent: one overview, checked against earlier days and fixed limits."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from opsagent.agents.base import Agent, Assignment, Host, Lead, Tool, attempt
from opsagent.agents.digging import Trouble, if_exact
from opsagent.agents.evidence import (
    is_overdue,
    mark_recurring,
    rules_out_healthy,
    shift_fact,
    undated_fact,
)
from opsagent.agents.metrics.alerts import with_alerts
from opsagent.agents.metrics.asked import asked_figure_results
from opsagent.agents.metrics.breakdown import breakdown_facts
from opsagent.agents.metrics.close_ups import with_close_ups
from opsagent.agents.metrics.coverage import (
    collector_gaps,
    coverage_gaps,
    dropped_calls,
    latest_series,
    stopped_metrics,
    sudden_changes,
    tail_latency_gaps,
    unclear_statuses,
    unread_request_gaps,
)
from opsagent.agents.metrics.drilldown import placement_facts, with_details, with_finer_onsets
from opsagent.agents.metrics.lookback import Lookback, recurrences, with_growth, with_old_onsets
from opsagent.agents.metrics.readings import (
    Reading,
    prepare_series,
    read_service,
    read_since,
    traffic_of,
)
from opsagent.agents.metrics.screening import (
    reported_throughout,
    services_near_gate,
    services_to_examine,
)
from opsagent.agents.skills import load_prompt
from opsagent.agents.so_far import TroubleSoFar, unread_gap
from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import shift_against
from opsagent.analysis.limits import find_limit_breach, weigh_by_requests
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence, Finding, Gap
from opsagent.domain.signals import SYMPTOMS, Series, Signal, Subtype
from opsagent.errors import SourceError
from opsagent.sources.protocols import MetricSource
from opsagent.util.units import Unit, counted, listed

_HEALTH_SIGNALS = (*SYMPTOMS, Signal.CONNECTION_POOL, Signal.DISK, Signal.CRASH, Signal.LOCKS)
_EVICTING_SECONDS = 120
_MANY_SERVICES = 40  # above this, requests are screened before resources are read


class MetricAgent(Agent):
    id = "metric-agent"
    description = (
        "Compare each service's traffic, errors, latency and saturation with its baseline."
    )

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._source = host.metrics
        self._unread = frozenset[str]()  # the services that the sweep of a gate left out

    def unavailable(self) -> str | None:
        return None if self._source else "No metrics were given (--prometheus or --from)."

    def sweep(self, assignment: Assignment) -> Finding:
        assert self._source
        scope, context = assignment.scope, assignment.context
        involved = (call for call in assignment.calls if not {*call}.isdisjoint(scope.services))
        self._unread = frozenset()
        context.asked_about = tuple(scope.services)
        context.neighbours = tuple(sorted({name for call in involved for name in call}))
        span, is_large = scope.with_baseline, len(assignment.names.known) > _MANY_SERVICES
        if not is_large:
            overview = self._source.overview(span, context)
            finding = self._measure(overview, frozenset(), assignment)
        elif near := self._measure_near(assignment):
            overview, finding = near
        else:
            overview, deferred = self._source.screen(span, context)
            finding = self._measure(overview, deferred, assignment)
        alerts = self.host.alerts
        oldest = min((float(series.times[0]) for series in overview), default=scope.end)
        finding = with_alerts(finding, alerts, assignment, oldest) if alerts else finding
        # If the server withheld its data, the report must not say that there is none.
        if not finding.has_data and (refusals := [gap for gap in context.gaps if gap.partial]):
            raise SourceError(refusals[0].text)
        return finding

    def _measure_near(self, assignment: Assignment) -> tuple[list[Series], Finding] | None:
        """Judge a gate from the services near it alone. Return None if the others could matter."""
        assert self._source
        if not assignment.scope.confined:
            return None
        near = services_near_gate(assignment)
        span, context = assignment.scope.with_baseline, assignment.context
        overview, deferred = self._source.screen(span, context, sorted(near))
        if not reported_throughout(overview, assignment.scope):
            return None
        finding = self._measure(overview, deferred & near, assignment)
        if not (unread := deferred - near):
            return overview, finding
        found = TroubleSoFar(finding.evidence, assignment)
        # A gate can fail on its logs alone, and then the cause may be in another's metrics.
        if found.spares_the_gate and (logs := assignment.preview_of("log-agent")):
            found = TroubleSoFar([*finding.evidence, *logs.evidence], assignment)
        if not found.is_contained_in(near, unread):
            return None
        self._unread = unread
        text = f"The fleet is large, so the metrics of {counted(len(unread), 'other service')} "
        gaps = [unread_gap(f"{text}were not read.", unread, Signal.TRAFFIC, assignment.scope)]
        return overview, finding.model_copy(update={"gaps": (*finding.gaps, *gaps)})

    def _measure(
        self, overview: list[Series], deferred: frozenset[str], assignment: Assignment
    ) -> Finding:
        assert self._source
        scope, context = assignment.scope, assignment.context
        sweep = MetricSweep(self._source, assignment, overview)
        groups = sweep.by_service
        last_seen = {name: float(latest_series(group).times[-1]) for name, group in groups.items()}
        if (newest := max(last_seen.values(), default=0)) < scope.start:
            if any(gap.partial for gap in context.gaps):  # they say why none came
                return Finding(has_data=False)
            gap = Gap(text=f"{self._source.name} has no metrics of any service in the window.")
            return Finding(has_data=False, gaps=(gap,))
        evidence, unread = sweep.screened_evidence(deferred, close_ups=bool(self.host.promql))
        evidence += list(dropped_calls(evidence, assignment.calls))
        evidence += filter(None, (stopped_metrics(g, newest, scope) for g in groups.values()))
        evidence += list(placement_facts(self.host.promql, evidence, context))
        unclear = [series for series in overview if series.subtype is Subtype.UNKNOWN_STATUS]
        results = [*evidence, *unclear_statuses(unclear, sweep.by_service, scope)]
        if any(rules_out_healthy(fact, assignment) for fact in evidence):
            results += tail_latency_gaps(overview, evidence, scope)
        else:
            results += sweep.last_checks(evidence)
        if unread:
            text = f"The fleet is large, so of {counted(len(unread), 'service')} that served "
            text += "normally or only suffered from others, the CPU, memory, pools, replicas and "
            text += "endpoints were not read."
            results.append(unread_gap(text, unread, Signal.CPU, scope))
        results += asked_figure_results(self._source, assignment)
        results += coverage_gaps(self._source.name, sweep.by_service, scope)
        present = {name for name, last in last_seen.items() if last >= scope.start}
        if unjudged := sorted(present - {fact.service for fact in evidence}):
            services = f"{counted(len(unjudged), 'service')}: {listed(unjudged)}"
            results.append(Gap(text=f"Too few samples to judge {services}."))
        return Finding(
            evidence=tuple(item for item in results if isinstance(item, Evidence)),
            gaps=tuple(item for item in results if isinstance(item, Gap)),
        )

    def details(self, lead: Lead) -> list[Evidence]:
        def break_down(trouble: Trouble, context: Context) -> list[Evidence]:
            assert self._source
            parts = self._source.parts(trouble.service, trouble.signal, trouble.span, context)
            return breakdown_facts(parts, trouble)

        abnormal = {(fact.service, fact.signal) for fact in lead.swept if fact.abnormal}
        troubles = (Trouble.of(lead, suspect.service) for suspect in lead.suspects)
        return [
            fact
            for trouble in troubles
            if (trouble.service, trouble.signal) in abnormal
            for fact in if_exact("break metrics down", partial(break_down, trouble), lead.context)
        ]

    def instructions(self) -> str:
        return load_prompt(self.id)

    def tools(self, lead: Lead) -> list[Tool]:
        from opsagent.agents.metrics.tools import MetricTools

        return MetricTools(self.host, lead, self._unread).all()


class MetricSweep:
    """Turns the overview of all services into facts, with further queries where needed."""

    def __init__(
        self, source: MetricSource, assignment: Assignment, overview: list[Series]
    ) -> None:
        self._source, self._assignment = source, assignment
        self._scope, self._context = assignment.scope, assignment.context
        self._lookback = Lookback(source, self._scope, self._context)
        self.by_service: dict[str, list[Series]] = {}
        self._readings: dict[str, list[Reading]] = {}
        self._add(overview)
        self._oldest = min((float(series.times[0]) for series in self._measured), default=0)

    def screened_evidence(
        self, deferred: frozenset[str], close_ups: bool
    ) -> tuple[list[Evidence], frozenset[str]]:
        """Return the facts, and those of the `deferred` services that could be left unread.

        They matter if their requests changed. All of them do before a `healthy` verdict, and while
        the cause of an incident could be in any of them.
        """
        if not deferred:
            return self.evidence(close_ups), deferred
        scope = self._scope
        # Traffic alone is no sign of strain: over a long window it changes in every service.
        moved = [r for r in self._read() if r.shift.span and r.series.signal is not Signal.TRAFFIC]
        strengths = {
            series.service: shift.strength for series, shift in sorted(moved, key=_strength)
        }
        wanted = services_to_examine(strengths, self._gone_silent(), self._assignment)
        if not (scope.confined or any(series.signal in _HEALTH_SIGNALS for series, _ in moved)):
            wanted = set(deferred)
        unread = deferred - wanted
        self._read_resources(deferred - unread)
        self._offer_preview()
        evidence = self.evidence(close_ups)
        found = TroubleSoFar(evidence, self._assignment)
        if not (scope.confined or found.is_incident) or found.may_come_from_anywhere:
            more = unread
        elif found.causes or found.spares_the_gate:
            more = frozenset()
        else:  # what looked like a victim may have a cause of its own
            more = unread.intersection(strengths)
        self._read_resources(more)
        return self.evidence(close_ups) if more else evidence, unread - more

    def _offer_preview(self) -> None:
        """Let log-agent start early if a cause shows. The finding may still excuse the trouble."""
        shifted = (reading for reading in self._read() if reading.shift.span)
        facts = tuple(shift_fact(series, shift, self._scope) for series, shift in shifted)
        if (found := TroubleSoFar(facts, self._assignment)).is_incident and found.causes:
            self._assignment.offer_preview(Finding(evidence=facts))

    def _read_resources(self, services: frozenset[str]) -> None:
        if services:
            span = self._scope.with_baseline
            self._add(self._source.resources(span, sorted(services), self._context))

    def _gone_silent(self) -> set[str]:
        newest = float(latest_series(self._measured).times[-1])
        groups = self.by_service.items()
        return {name for name, group in groups if is_overdue(latest_series(group), newest)}

    def _add(self, more: list[Series]) -> None:
        known = (series for series in more if series.subtype is not Subtype.UNKNOWN_STATUS)
        for name, group in _by_service(known).items():
            if prepared := prepare_series(group, self._assignment.tolerances.of(name)):
                self.by_service.setdefault(name, []).extend(prepared)
                self._readings.pop(name, None)
        self._measured = [series for group in self.by_service.values() for series in group]

    def _read(self) -> list[Reading]:
        for name in self.by_service.keys() - self._readings.keys():
            self._readings[name] = read_since(self._oldest, self.by_service[name], self._scope)
        return [reading for name in self.by_service for reading in self._readings[name]]

    def evidence(self, close_ups: bool = False) -> list[Evidence]:
        source, scope, context = self._source, self._scope, self._context
        readings = self._read()
        readings = with_details(source, readings, self._assignment)
        readings = self._downgrade_cpu_bursts(with_finer_onsets(source, readings, scope, context))
        yesterday = self._day_earlier(readings)
        facts = with_growth(self._facts(readings, yesterday), self._measured, self._lookback)
        facts = with_old_onsets(facts, self._lookback, bool(yesterday))
        facts = {series: self._as_eviction(series, fact) for series, fact in facts.items()}
        return list((with_close_ups(source, facts, context) if close_ups else facts).values())

    def last_checks(self, evidence: list[Evidence]) -> Iterator[Evidence | Gap]:
        """Read what is too costly for every run, but is needed before a `healthy` verdict."""
        scope, services = self._scope, self._scope.services if self._scope.confined else ()
        span, source = scope.with_baseline, self._source
        read_remainder = partial(source.remainder, span, services)
        remainder = attempt("run the last checks", read_remainder, self._context)
        unknown = [series for series in remainder or () if series.signal is Signal.OTHER]
        readings: list[Reading] = []
        symptoms = (series for series in remainder or () if series.signal in SYMPTOMS)
        for name, group in _by_service(symptoms).items():
            known = self.by_service.get(name, [])
            related = [s for s in known if s.signal in (Signal.TRAFFIC, Signal.LATENCY)]
            moved = {fact.signal for fact in evidence if fact.service == name and fact.moved}
            group = prepare_series([*group, *related], self._assignment.tolerances.of(name))
            shifted = (reading for reading in read_service(group, scope) if reading.shift.span)
            readings += (r for r in shifted if r.series.signal in SYMPTOMS - moved)
        if readings:
            yield from self._facts(readings, self._day_earlier(readings)).values()
        yield from sudden_changes(unknown, self._measured, evidence, scope)
        yield from unread_request_gaps(unknown, evidence)
        yield from collector_gaps(unknown, scope)

    def _as_eviction(self, series: Series, fact: Evidence) -> Evidence:
        """Count a cache's full memory as evictions if it made room that way, as it is meant to."""
        if (fact.signal, fact.unit, fact.subtype) != (Signal.MEMORY, Unit.RATIO, None):
            return fact
        full = series.times[series.values >= thresholds.NEARLY_FULL]
        group = self.by_service.get(series.service, ())
        for evictions in (other for other in group if other.subtype is Subtype.EVICTIONS):
            # With a volatile-* policy it may have run out of keys to evict, so the end decides.
            if (
                len(full)
                and evictions.values[evictions.times >= full[-1] - _EVICTING_SECONDS].any()
            ):
                return fact.model_copy(update={"subtype": Subtype.EVICTIONS})
        return fact

    def _downgrade_cpu_bursts(self, readings: list[Reading]) -> list[Reading]:
        """Mark CPU bursts as tentative in uninvolved services, such as batch jobs."""
        serving = {series.service for series, _ in readings if series.signal in SYMPTOMS}
        called = (name for call in self._assignment.calls for name in call)
        involved = {*serving, *self._scope.services, *called}
        return [
            Reading(series, replace(shift, tentative=True))
            if serving
            and shift.span
            and series.unit is Unit.CORES
            and series.service not in involved
            else Reading(series, shift)
            for series, shift in readings
        ]

    def _day_earlier(self, readings: list[Reading]) -> dict[object, Series]:
        """Fetch the same span of the day before for the series that need it, by identity."""
        wanted = [
            series
            for series, shift in readings
            if shift.span or series.signal in _HEALTH_SIGNALS
            if shift.span
            or series.signal is not Signal.REJECTIONS
            or shift.during >= thresholds.HIGH_ERROR_RATE
        ]
        span, source = self._scope.with_baseline.shifted(self._scope.day_earlier), self._source
        action = "compare with the day before"
        earlier = attempt(action, lambda ctx: source.overview(span, ctx, wanted), self._context)
        return {series.identity: series for series in earlier or ()}

    def _facts(
        self, readings: list[Reading], yesterday: dict[object, Series]
    ) -> dict[Series, Evidence]:
        repeated, facts = recurrences(readings, yesterday, self._lookback), {}
        for series, shift in readings:
            unmoved = not shift.span and series.signal in _HEALTH_SIGNALS
            unmoved = unmoved and series.subtype is not Subtype.ROLLBACKS  # any level may be normal
            bad = self._bad_all_along(series, yesterday.get(series.identity)) if unmoved else None
            facts[series] = bad or mark_recurring(
                shift_fact(series, shift, self._scope), repeated.get(series)
            )
        return facts

    def _bad_all_along(self, series: Series, earlier: Series | None) -> Evidence | None:
        """Return a fact if a steady level is itself bad, as when the baseline was bad too."""
        scope, group = self._scope, self.by_service.get(series.service, [series])
        traffic = traffic_of(group)
        in_window = series.at(series.times >= scope.start)
        worse = shift_against(earlier, in_window) if earlier else None
        if worse and worse.during >= series.above:
            worse = weigh_by_requests(worse, series, traffic)
            if worse.abnormal:
                return undated_fact(series, worse, scope)
        first_seen = min(float(s.times[0]) for s in group if s.signal in SYMPTOMS or s is series)
        new = (
            not earlier
            and self._oldest + thresholds.RELATED_SECONDS
            < first_seen
            > scope.start - series.step * thresholds.MIN_BASELINE_SAMPLES
        )
        asked = series.service in scope.services and not earlier
        if not (high := find_limit_breach(series, scope.window, new=new, asked=asked)):
            return None
        yesterday = scope.window.shifted(scope.day_earlier)
        usual = earlier and find_limit_breach(
            replace(earlier, tolerance=series.tolerance), yesterday
        )
        if usual and series.signal is Signal.REJECTIONS:
            return None
        if series.service not in scope.services and not new:
            # Most systems have a part that always fails. Do not blame it for every question.
            if usual:
                return None
            high = replace(high, strength=min(high.strength, thresholds.DOUBTFUL), tentative=True)
        if not (high := weigh_by_requests(high, series, traffic)).abnormal:
            return None
        if not new:
            return undated_fact(series, high, scope, "too high to be normal")
        reason = f"from its first requests at {scope.clock(first_seen)}"
        return undated_fact(series, high, scope, reason).model_copy(update={"onset": first_seen})


def _strength(reading: Reading) -> float:
    return reading.shift.strength


def _by_service(all_series: Iterable[Series]) -> dict[str, list[Series]]:
    groups = defaultdict(list)
    for series in all_series:
        groups[series.service].append(series)
    return groups
