"""Reads the alerts that fired, and turns the rules of the most relevant ones into facts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opsagent.agents.base import Assignment
from opsagent.agents.curves import curve_of, rounded
from opsagent.analysis import thresholds
from opsagent.domain.evidence import Alert, Evidence, Finding, PlacedAlert, Threshold
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Floats, Series, Signal, median
from opsagent.errors import OpsagentError, OutOfTimeError
from opsagent.sources.alerts import contiguous_runs, subject_of
from opsagent.sources.protocols import AlertSource, RuleReading, Samples
from opsagent.util.units import Span, Unit, quantity

# Alerts are read last, and must not cost the sweep its result, so they get little time.
_MAX_LISTING_SECONDS, _MAX_RULE_SECONDS, _TIME_SHARE = 5.0, 10.0, 0.5
_MAX_RULES, _MAX_FOUND_RULES, _MAX_OF_ONE_NAME = 6, 3, 2

_URGENT = ("critical", "page", "error", "high", "p1")
_INFORMATIONAL = ("info", "informational", "information", "notice", "debug")
_SIDES = {
    **dict.fromkeys((">", ">="), "above"),
    **dict.fromkeys(("<", "<="), "below"),
    "==": "at",
    "!=": "off",
}
# A value that drifts over its threshold, as a certificate's age does, stays within these.
_DRIFT_SHARE, _DRIFT_RANGES = 0.1, 3


def with_alerts(
    finding: Finding, source: AlertSource, assignment: Assignment, oldest: float
) -> Finding:
    """Add the alerts that fired, and a fact for each rule that could be evaluated.

    `oldest` is the time of the source's first sample in the baseline or the window.
    """
    finding = _with_fired(finding, source, assignment)
    chosen = _most_relevant(assignment.place_alerts(finding.alerts), finding, assignment.scope)
    if not chosen:
        return finding
    scope, context = assignment.scope, replace(assignment.context, gaps=[], optional=True)
    share = min(_TIME_SHARE, _MAX_RULE_SECONDS / max(context.deadline.remaining, 1))
    try:
        with context.sooner(share) as limited:
            alerts = [placed.alert for placed in chosen]
            readings = source.rules(alerts, scope.with_baseline, scope.window, limited)
    except OpsagentError as error:
        reason = "it took too long." if isinstance(error, OutOfTimeError) else str(error)
        context.note_gap(f"Could not evaluate the alerts' rules: {reason}")
        readings = []
    facts = []
    runbooks: dict[str, str | None] = {}
    for placed, reading in zip(chosen, readings, strict=False):
        runbooks[placed.alert.name] = runbooks.get(placed.alert.name) or reading.runbook_url
        if reading.values:
            service = _service_of(placed, reading, assignment)
            facts.append(_RuleFact(placed, reading, reading.values, scope).build(service, oldest))
        elif reading.problem:
            context.note_gap(f"Did not evaluate {placed.alert.name}: its rule {reading.problem}.")
    return finding.model_copy(
        update={
            "evidence": (*finding.evidence, *{(f.service, f.query): f for f in facts}.values()),
            "alerts": tuple(_with_runbook(a, runbooks.get(a.name)) for a in finding.alerts),
            "gaps": (*finding.gaps, *context.gaps),
            "has_data": finding.has_data or bool(facts),
        }
    )


def _with_fired(finding: Finding, source: AlertSource, assignment: Assignment) -> Finding:
    scope, context = assignment.scope, replace(assignment.context, gaps=[])
    share = min(_TIME_SHARE, _MAX_LISTING_SECONDS / max(context.deadline.remaining, 1))
    alerts = []
    try:
        with context.sooner(share) as limited:
            alerts = source.fired(scope.with_baseline, scope.window, limited)
    except OpsagentError as error:
        reason = "it took too long." if isinstance(error, OutOfTimeError) else str(error)
        context.note_gap(f"Could not read which alerts fired: {reason}", blind=True)
    # The metrics are complete, so this is not partial. But an unread alert may be firing.
    unread = {"partial": False, "blind": True}
    gaps = [gap.model_copy(update=unread) if gap.partial else gap for gap in context.gaps]
    return finding.model_copy(update={"alerts": tuple(alerts), "gaps": (*finding.gaps, *gaps)})


def _most_relevant(
    alerts: Sequence[PlacedAlert], finding: Finding, scope: Scope
) -> list[PlacedAlert]:
    """Choose the alerts that the run is about, and a few that began near the question."""
    troubled = {fact.service for fact in finding.evidence if fact.abnormal}

    def is_wanted(placed: PlacedAlert) -> bool:
        alert, asked = placed.alert, not {*placed.services}.isdisjoint(scope.services)
        if alert.is_heartbeat or placed.leads:
            return not alert.is_heartbeat
        new = alert.started > scope.baseline_start and not _is_informational(alert)
        return new and (asked or not scope.confined or not troubled.isdisjoint(placed.services))

    def rank(placed: PlacedAlert) -> tuple[object, ...]:
        return (
            not placed.leads,
            _is_informational(placed.alert),
            {*placed.services}.isdisjoint(scope.services),
            placed.alert.ended is not None,
            placed.alert.labels.get("severity", "").lower() not in _URGENT,
            not placed.services,
            abs(placed.alert.started - (scope.moment or scope.start)),
        )

    chosen: list[PlacedAlert] = []
    for placed in sorted(filter(is_wanted, alerts), key=rank):
        alike = [other for other in chosen if other.alert.name == placed.alert.name]
        is_new = all(other.services != placed.services for other in alike)
        has_room = placed.leads or sum(not other.leads for other in chosen) < _MAX_FOUND_RULES
        if is_new and has_room and len(alike) < _MAX_OF_ONE_NAME and len(chosen) < _MAX_RULES:
            chosen.append(placed)
    return chosen


def _is_informational(alert: Alert) -> bool:
    return alert.labels.get("severity", "").lower() in _INFORMATIONAL


def _with_runbook(alert: Alert, url: str | None) -> Alert:
    return alert.model_copy(update={"runbook_url": url}) if url else alert


def _service_of(placed: PlacedAlert, reading: RuleReading, assignment: Assignment) -> str:
    """Name the fact's service from the alert, or else from what its rule selects."""
    alert, services = placed.alert, placed.services
    labels = {**reading.labels, **alert.labels}
    if not (services or subject_of(alert.labels)):
        fuller = alert.model_copy(update={"labels": labels, "name": ""})
        services = assignment.place_alerts([fuller])[-1].services
    asked = [name for name in services if name in assignment.scope.services]
    return next(iter([*asked, *services]), "") or subject_of(labels) or alert.name


class _RuleFact(NamedTuple):
    """Judges one rule's values by when the rule held."""

    placed: PlacedAlert
    reading: RuleReading
    samples: Samples
    scope: Scope

    def build(self, service: str, oldest: float) -> Evidence:
        reading, scope, (times, values) = self.reading, self.scope, self.samples
        measure = f"value of {self.placed.alert.name}"
        series = Series(service, Signal.ALERT, measure, reading.unit, times, values, reading.query)
        episodes = list(self._episodes())
        episode = self._episode_of_alert(episodes)
        crossed = episode if episode and not self._is_standing(episode, oldest) else None
        earlier, stretch = self._usual_values(crossed), crossed or scope.window
        before = _level(earlier)
        during = _level(values[(times >= stretch.start) & (times <= stretch.end)])
        threshold, ended = self._threshold(series, stretch.start), self._recovery(crossed)
        if crossed:
            text = self._describe_crossing(before, during, threshold, crossed.start, ended)
            habitual = episodes[0].start < min(crossed.start, scope.start)
            excuse = self._excuse(habitual, _only_drifted(earlier, during))
        else:
            text, excuse = self._describe_level(during, threshold, standing=bool(episode)), ""
        return Evidence(
            service=service,
            signal=Signal.ALERT,
            measure=measure,
            statement=", ".join(filter(None, [f"{measure} {text}", excuse])),
            before=before,
            during=during,
            unit=reading.unit,
            abnormal=bool(crossed and not excuse),
            routine=bool(excuse),
            strength=thresholds.DOUBTFUL if crossed else 0.0,
            onset=crossed.start if crossed else None,
            ended=ended,
            query=reading.query,
            curve=curve_of(series, scope, crossed and Span(crossed.start, ended or scope.end)),
            threshold=threshold,
        )

    def _is_standing(self, episode: Span, oldest: float) -> bool:
        """Return whether the rule has held since the baseline, or the server's data, began."""
        step, from_birth = self.reading.step, self.samples.times[0] >= episode.start
        young = bool(from_birth) and episode.start <= oldest + step
        return young or episode.start <= self.scope.baseline_start + step

    def _usual_values(self, crossed: Span | None) -> Floats:
        """Return the baseline's values, or with none, all from before the crossing."""
        times, values = self.samples
        onset = crossed.start if crossed else self.scope.start
        baseline = values[times < min(onset, self.scope.start)]
        return baseline if len(baseline) else values[times < onset]

    def _recovery(self, crossed: Span | None) -> float | None:
        """Return when the rule stopped holding. That the data ends is not enough."""
        step = self.reading.step
        if not crossed or crossed.end + 2 * step > self.scope.end:
            return None
        seen = self.samples.times[-1] > crossed.end or self.placed.alert.ended
        return crossed.end + step if seen else None

    def _episodes(self) -> Iterator[Span]:
        """Yield the stretches in which the rule held. A short lull does not end one."""
        held = self.reading.held
        for run in contiguous_runs(held, max(self.reading.step, thresholds.LULL_SECONDS / 1.5)):
            yield Span(float(held[run][0]), float(held[run][-1]))

    def _episode_of_alert(self, episodes: list[Span]) -> Span | None:
        """Return the episode in the window that set the alert off, or else the nearest."""
        started = self.placed.alert.started
        inside = [episode for episode in episodes if episode.end >= self.scope.start]
        return min(inside, key=lambda e: max(e.start - started, started - e.end), default=None)

    def _excuse(self, habitual: bool, drifted: bool) -> str:
        """Return why a crossing is no incident. Someone was paged for an alert that was given."""
        if _is_informational(self.placed.alert):
            return "but the alert is only informational"
        if self.placed.leads:
            return ""
        if self.placed.alert.started < self.scope.start:
            return "which is before the window"
        return "as it did in the baseline" if habitual else "with no marked change" * drifted

    def _threshold(self, series: Series, moment: float) -> Threshold:
        name, limits = self.placed.alert.name, self.reading.limits
        if not limits:
            return Threshold(alert=name, comparison=self.reading.comparison)
        moving = replace(series, times=limits.times, values=limits.values)
        return Threshold(
            alert=name,
            comparison=self.reading.comparison,
            value=float(f"{np.interp(moment, *limits):.6g}"),
            curve=curve_of(moving, self.scope) if np.ptp(limits.values) else None,
        )

    def _describe_crossing(
        self,
        before: float | None,
        during: float | None,
        threshold: Threshold,
        onset: float,
        ended: float | None,
    ) -> str:
        when = f"at {self.scope.clock(onset)}"
        until = f", until {self.scope.clock(ended)}" if ended else ""
        if not threshold.comparison or during is None:
            return f"began to meet its rule {when}{until}"
        old, new, limit = _distinct([before, during, threshold.value], self.reading.unit)
        if before is None or before == during:
            text = f"was {new} from {self.scope.clock(onset)}"
        else:
            text = f"{'rose' if during > before else 'fell'} from {old} to {new} {when}"
        return f"{text}, {_SIDES[threshold.comparison]} {_describe_limit(limit)}{until}"

    def _describe_level(self, during: float | None, threshold: Threshold, *, standing: bool) -> str:
        if during is None:
            return "has no samples in the window"
        if not threshold.comparison:
            return "met its rule all along" if standing else "did not meet its rule in the window"
        level, limit = _distinct([during, threshold.value], self.reading.unit)
        if standing:
            side = _SIDES[threshold.comparison]
            return f"was near {level}, {side} {_describe_limit(limit)} all along"
        rule = f" ({threshold.comparison} {limit})" if limit else ""
        return f"was near {level}, and did not meet its rule{rule} in the window"


def _level(values: Floats) -> float | None:
    return rounded(median(values)) if len(values) else None


def _only_drifted(earlier: Floats, during: float | None) -> bool:
    if during is None or not len(earlier):
        return False
    change, usual = abs(during - median(earlier)), abs(median(earlier))
    return bool(0 < change < min(_DRIFT_SHARE * usual, _DRIFT_RANGES * np.ptp(earlier)))


def _describe_limit(limit: str) -> str:
    return f"its threshold of {limit}" if limit else "its threshold"


def _distinct(levels: Sequence[float | None], unit: Unit) -> list[str]:
    """Format levels, with more digits if the usual two would make different ones look equal."""
    texts = ["" if level is None else quantity(level, unit) for level in levels]
    if len(set(texts)) == len(set(levels)):
        return texts
    scale, suffix = {Unit.RATIO: (100, "%"), Unit.SECONDS: (1, " s")}.get(unit, (1, ""))
    return ["" if level is None else f"{level * scale:,.6g}{suffix}" for level in levels]
