"""The sweep of metric-agent: what changed in each service's metrics."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from opsagent.agents.base import Agent, Assignment, Host, Lead, Tool, attempt
from opsagent.agents.evidence import recurring, shift_fact, undated_fact
from opsagent.agents.metrics.coverage import (
    coverage_gaps,
    dropped_calls,
    latest,
    silence,
    sudden_changes,
    unclear_statuses,
    unread_requests,
    unread_tails,
)
from opsagent.agents.metrics.drilldown import placements, sharpened, with_details
from opsagent.agents.metrics.lookback import Lookback, recurrences, with_growth, with_old_onsets
from opsagent.agents.metrics.readings import Reading, prepared, read, read_since, traffic_of
from opsagent.agents.skills import prompt_text
from opsagent.analysis import thresholds
from opsagent.analysis.changepoint import shift_from
from opsagent.analysis.limits import past_a_limit, weighed_by_requests
from opsagent.domain.diagnosis import Tolerance
from opsagent.domain.evidence import Evidence, Finding, Gap
from opsagent.domain.signals import SYMPTOMS, Series, Signal, Subtype
from opsagent.errors import OpsagentError, OutOfTimeError
from opsagent.sources.protocols import AlertSource, MetricSource
from opsagent.util.units import Unit, counted, listed

# The sweep is done by now, and should not wait long for what can only withhold an all-clear.
_MAX_SECONDS, _SHARE_OF_TIME_LEFT = 5.0, 0.5

_HEALTH = (*SYMPTOMS, Signal.CONNECTION_POOL, Signal.DISK, Signal.CRASH)
# No excuse fits a symptom that goes on and is this strong and this sure.
_CERTAIN_STRENGTH, _CERTAIN_SIGNIFICANCE = 12, 30


def with_fired_alerts(found: Finding, source: AlertSource, assignment: Assignment) -> Finding:
    scope, context = assignment.scope, replace(assignment.context, gaps=[])
    share = min(_SHARE_OF_TIME_LEFT, _MAX_SECONDS / max(context.deadline.remaining, 1))
    alerts = []
    try:
        with context.sooner(share) as hurried:
            alerts = source.fired(scope.with_baseline, scope.window, hurried)
    except OpsagentError as error:
        why = "it took too long." if isinstance(error, OutOfTimeError) else str(error)
        context.note_gap(f"Could not read which alerts fired: {why}", blind=True)
    # What was measured is whole, but an alert that was not read may be firing.
    unread = {"partial": False, "blind": True}
    gaps = [gap.model_copy(update=unread) if gap.partial else gap for gap in context.gaps]
    return found.model_copy(update={"alerts": tuple(alerts), "gaps": (*found.gaps, *gaps)})


class MetricAgent(Agent):
    id = "metric-agent"
    description = (
        "Compare each service's traffic, errors, latency and saturation with its baseline."
    )

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._source = host.metrics

    def unavailable(self) -> str | None:
        return None if self._source else "No metrics were given (--prometheus or --from)."

    def sweep(self, assignment: Assignment) -> Finding:
        found = self._measure(assignment)
        return with_fired_alerts(found, self.host.alerts, assignment) if self.host.alerts else found

    def _measure(self, assignment: Assignment) -> Finding:
        assert self._source
        scope, context = assignment.scope, assignment.context
        overview = self._source.overview(scope.with_baseline, context)
        sweep = _MetricSweep(self._source, assignment, overview)
        last_seen = {name: float(latest(own).times[-1]) for name, own in sweep.by_service.items()}
        if (newest := max(last_seen.values(), default=0)) < scope.start:
            gap = Gap(text=f"{self._source.name} has no metrics of any service in the window.")
            return Finding(has_data=False, gaps=(gap,))
        evidence = sweep.evidence()
        evidence += list(dropped_calls(evidence, assignment.calls))
        evidence += filter(None, (silence(own, newest, scope) for own in sweep.by_service.values()))
        evidence += list(placements(self.host.promql, evidence, context))
        unclear = [series for series in overview if series.subtype is Subtype.UNKNOWN_STATUS]
        found = [*evidence, *unclear_statuses(unclear, sweep.by_service, scope)]
        if any(_is_certain(one, assignment) for one in evidence):
            found += unread_tails(overview, evidence, scope)
        else:
            found += sweep.last_checks(evidence)
        found += coverage_gaps(self._source.name, sweep.by_service, scope)
        present = {name for name, last in last_seen.items() if last >= scope.start}
        if unjudged := sorted(present - {one.service for one in evidence}):
            whom = f"{counted(len(unjudged), 'service')}: {listed(unjudged)}"
            found.append(Gap(text=f"Too few samples to judge {whom}."))
        return Finding(
            evidence=tuple(one for one in found if isinstance(one, Evidence)),
            gaps=tuple(one for one in found if isinstance(one, Gap)),
        )

    def instructions(self) -> str:
        return prompt_text(self.id)

    def tools(self, lead: Lead) -> list[Tool]:
        from opsagent.agents.metrics.tools import MetricTools

        return MetricTools(self.host, lead).all()


class _MetricSweep:
    def __init__(
        self, source: MetricSource, assignment: Assignment, overview: list[Series]
    ) -> None:
        self._source, self._assignment = source, assignment
        self._scope, self._context = assignment.scope, assignment.context
        self._history = Lookback(source, self._scope, self._context)
        known = (series for series in overview if series.subtype is not Subtype.UNKNOWN_STATUS)
        grouped = _by_service(known).items()
        groups = ((name, prepared(own, assignment.tolerances.of(name))) for name, own in grouped)
        self.by_service = {name: own for name, own in groups if own}
        self._measured = [series for own in self.by_service.values() for series in own]
        self._oldest = min((float(series.times[0]) for series in self._measured), default=0)

    def evidence(self) -> list[Evidence]:
        source, scope, context = self._source, self._scope, self._context
        groups = self.by_service.values()
        readings = [one for own in groups for one in read_since(self._oldest, own, scope)]
        readings = with_details(source, readings, self._assignment)
        readings = self._without_harmless_load(sharpened(source, readings, scope, context))
        yesterday = self._day_earlier(readings)
        facts = with_growth(self._facts(readings, yesterday), self._measured, self._history)
        return list(with_old_onsets(facts, self._history, bool(yesterday)).values())

    def last_checks(self, evidence: list[Evidence]) -> Iterator[Evidence | Gap]:
        """What costs too much to read on every run, but must be read before an all-clear."""
        scope, services = self._scope, self._scope.services if self._scope.confined else ()
        span, source = scope.with_baseline, self._source
        found = attempt(
            "run the last checks", lambda c: source.remainder(span, services, c), self._context
        )
        strangers = [series for series in found or () if series.signal is Signal.OTHER]
        readings: list[Reading] = []
        for name, own in _by_service(s for s in found or () if s.signal in SYMPTOMS).items():
            known = self.by_service.get(name, [])
            beside = [s for s in known if s.signal in (Signal.TRAFFIC, Signal.LATENCY)]
            moved = {one.signal for one in evidence if one.service == name and one.moved}
            own = prepared([*own, *beside], self._assignment.tolerances.of(name))
            readings += (
                one
                for one in read(own, scope)
                if one.shift.span and one.series.signal in SYMPTOMS - moved
            )
        if readings:
            yield from self._facts(readings, self._day_earlier(readings)).values()
        yield from sudden_changes(strangers, self._measured, evidence, scope)
        yield from unread_requests(strangers, evidence)

    def _without_harmless_load(self, readings: list[Reading]) -> list[Reading]:
        """Batch jobs and the monitoring itself burn CPU in bursts. Alone, that is only a doubt."""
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
        like = [
            series
            for series, shift in readings
            if shift.span or series.signal in _HEALTH
            if shift.span
            or series.signal is not Signal.REJECTIONS
            or shift.during >= thresholds.MANY_FAIL
        ]
        span, source = self._scope.with_baseline.shifted(self._scope.day_earlier), self._source
        found = attempt(
            "compare with the day before", lambda c: source.overview(span, c, like), self._context
        )
        return {series.identity: series for series in found or ()}

    def _facts(
        self, readings: list[Reading], yesterday: dict[object, Series]
    ) -> dict[Series, Evidence]:
        repeated, facts = recurrences(readings, yesterday, self._history), {}
        for series, shift in readings:
            unmoved = not shift.span and series.signal in _HEALTH
            bad = self._bad_all_along(series, yesterday.get(series.identity)) if unmoved else None
            facts[series] = bad or recurring(
                shift_fact(series, shift, self._scope), repeated.get(series)
            )
        return facts

    def _bad_all_along(self, series: Series, twin: Series | None) -> Evidence | None:
        """An unchanged level may still be bad, where the baseline was bad too or is missing."""
        scope, own = self._scope, self.by_service.get(series.service, [series])
        traffic = traffic_of(own)
        worse = shift_from(twin, series.at(series.times >= scope.start)) if twin else None
        if worse and worse.during >= series.above:
            worse = weighed_by_requests(worse, series, traffic)
            if worse.abnormal:
                return undated_fact(series, worse, scope)
        serving = min(float(one.times[0]) for one in own if one.signal in SYMPTOMS or one is series)
        new = (
            not twin
            and self._oldest + thresholds.RELATED_SECONDS
            < serving
            > scope.start - series.step * thresholds.MIN_BASELINE
        )
        asked = series.service in scope.services and not twin
        if not (high := past_a_limit(series, scope.window, new=new, asked=asked)):
            return None
        yesterday = scope.window.shifted(scope.day_earlier)
        usual = twin and past_a_limit(replace(twin, tolerance=series.tolerance), yesterday)
        if usual and series.signal is Signal.REJECTIONS:
            return None
        if series.service not in scope.services and not new:
            # Most systems have a corner that always fails. It must not answer every question.
            if usual:
                return None
            high = replace(high, strength=min(high.strength, thresholds.DOUBTFUL), tentative=True)
        if not (high := weighed_by_requests(high, series, traffic)).abnormal:
            return None
        if not new:
            return undated_fact(series, high, scope, "too high to be normal")
        why = f"from its first requests at {scope.clock(serving)}"
        return undated_fact(series, high, scope, why).model_copy(update={"onset": serving})


def _by_service(series: Iterable[Series]) -> dict[str, list[Series]]:
    found = defaultdict(list)
    for one in series:
        found[one.service].append(one)
    return found


def _is_certain(found: Evidence, assignment: Assignment) -> bool:
    """Whether this alone rules `healthy` out."""
    scope = assignment.scope
    decides = found.service in scope.services or not scope.confined
    felt = found.signal in (Signal.LATENCY, Signal.ERRORS, Signal.CRASH) and not found.ended
    sure = found.significance is None or found.significance >= _CERTAIN_SIGNIFICANCE
    firm = found.abnormal and not found.tentative and found.strength >= _CERTAIN_STRENGTH and sure
    return decides and felt and firm and assignment.tolerances.of(found.service) == Tolerance()
