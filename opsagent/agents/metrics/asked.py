"""Measures any metric by its name, and the figure that the question asks about."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opsagent.agents.base import Assignment, attempt
from opsagent.agents.digging import Trouble, if_exact
from opsagent.agents.evidence import is_overdue, mark_recurring, shift_fact, undated_fact
from opsagent.agents.metrics.breakdown import breakdown_facts
from opsagent.analysis import thresholds
from opsagent.analysis.asked_figure import AskedFigure, asked_figure, metrics_named_in
from opsagent.analysis.changepoint import Shift, find_shifts, steady_levels
from opsagent.analysis.trend import Recurrence, happened_before
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence, Gap
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Series, Signal, Subtype, median
from opsagent.sources.protocols import MetricSource
from opsagent.util.units import Span, listed

_MAX_SERVICES = 8
# A change by this share is marked, if it is also well outside the figure's own noise.
_MARKED_CHANGE = 0.15
# A figure's log is stretched by this power, so that such a change counts as abnormal.
_SENSITIVITY = 2.5
_MIN_STRENGTH = 12  # someone asked about the figure, so a marked change in it is an incident
_MIN_PART_SHARE = 0.05


def asked_figure_results(source: MetricSource, assignment: Assignment) -> list[Evidence | Gap]:
    """Measure the metrics that the question names, by their names or by their words."""
    scope, names_in_run = assignment.scope, assignment.names
    figure = asked_figure(assignment.question, lambda word: bool(names_in_run.resolve(word)))
    if not (figure or "_" in assignment.question):
        return []

    def measure(context: Context) -> list[Evidence | Gap]:
        stored = source.metric_names(scope.with_baseline, context)
        spelt = metrics_named_in(assignment.question, stored)
        names = spelt or (figure.metrics_among(stored) if figure else [])
        reader = NamedMetrics(source, scope, context, figure.direction if figure else 0)
        results = [fact for name in names for fact in reader.facts(name, scope.services)]
        found = [_as_asked(fact) for fact in results]
        return [*found, *(_word_gaps(figure, names, results) if figure and not spelt else ())]

    return attempt("measure the figure in the question", measure, assignment.context) or []


def _as_asked(fact: Evidence) -> Evidence:
    if fact.subtype is Subtype.BREAKDOWN:
        return fact
    strength = max(fact.strength, _MIN_STRENGTH) if fact.moved else fact.strength
    return fact.model_copy(update={"subtype": Subtype.ASKED_FIGURE, "strength": strength})


def _word_gaps(figure: AskedFigure, names: list[str], facts: list[Evidence]) -> Iterator[Gap]:
    """Yield a gap if a steady total was measured, where the question is about a part of it."""
    missing = figure.missing_from(" ".join(names))
    if missing and facts and not any(fact.moved for fact in facts):
        text = f"All of {listed(names)} was measured, and not only what is {listed(missing)}."
        yield Gap(text=text, blind=True)


@dataclass(frozen=True)
class NamedMetrics:
    """Judges a metric of unknown meaning against its baseline, and against the day before."""

    source: MetricSource
    scope: Scope
    context: Context
    direction: int = 0  # only a change in this direction counts; 0 is either

    def facts(self, name: str, services: Sequence[str] = ()) -> list[Evidence]:
        """Return a fact for each service with the metric, and one for a label that holds a change.

        If any of `services` has the metric, the others are left out.
        """
        found = self._read(name, self.scope.with_baseline)
        found = [series for series in found if series.service in services] or found
        shifts = {series: shift for series in found if (shift := self._shift(series))}
        chosen = sorted(shifts, key=lambda series: -shifts[series].strength)[:_MAX_SERVICES]
        if not chosen:
            return []
        span = self.scope.with_baseline.shifted(self.scope.day_earlier)
        read = partial(self._read, name, span)
        earlier = attempt("compare with the day before", read, replace(self.context, optional=True))
        yesterday = {series.service: series for series in earlier or ()}
        facts = [self._fact(s, shifts[s], yesterday.get(s.service)) for s in chosen]
        return [*facts, *self._parts(name, facts[0], chosen[0])]

    def _read(self, name: str, span: Span, context: Context | None = None) -> list[Series]:
        found = self.source.named([name], span, context or self.context)
        return [replace(series, signal=Signal.OTHER, subtype=None) for series in found]

    def _shift(self, series: Series) -> Shift | None:
        """Return the marked change in the wanted direction, or else the steady levels."""
        scale, window = float(np.abs(series.values).mean()) or 1.0, self.scope.window
        if not (series.times >= window.start).any():
            return None
        stretched = replace(series, values=(np.maximum(series.values, 0) / scale) ** _SENSITIVITY)
        changes = [
            replace(shift, before=before, during=during)
            for shift in find_shifts(stretched, window, 0.01**_SENSITIVITY)
            if shift.abnormal and shift.span
            for before, during in [np.array([shift.before, shift.during]) ** (1 / _SENSITIVITY)]
            for before, during in [(float(before * scale), float(during * scale))]
            if self._is_marked(before, during)
        ]
        latest = max(changes, key=lambda shift: (not shift.ended, shift.strength), default=None)
        return latest or steady_levels(series, window, scale / 100)

    def _is_marked(self, before: float, during: float) -> bool:
        is_large = abs(during - before) > _MARKED_CHANGE * abs(before)
        return is_large and (during - before) * self.direction >= 0

    def _fact(self, series: Series, shift: Shift, yesterday: Series | None) -> Evidence:
        fact, offset = shift_fact(series, shift, self.scope), self.scope.day_earlier
        if shift.span:
            floor = (max(shift.before, shift.during) or 1.0) / 100
            daily = yesterday is not None and happened_before(shift, yesterday, offset, floor)
            # Such figures follow the time of day, so one earlier day is enough.
            return mark_recurring(
                fact, Recurrence(2, "a day earlier", daily=True) if daily else None
            )
        doubt = replace(shift, strength=thresholds.DOUBTFUL, span=self.scope.window, tentative=True)
        if is_overdue(series, self.scope.end):
            text = f"{fact.statement}, and has no samples after that"
            return undated_fact(series, doubt, self.scope).model_copy(update={"statement": text})
        then = yesterday.values[yesterday.times >= self.scope.start + offset] if yesterday else None
        if then is not None and len(then) and self._is_marked(median(then), shift.during):
            # It may have changed before the baseline, or the two days may simply differ.
            return undated_fact(series, replace(doubt, before=median(then)), self.scope)
        return fact

    def _parts(self, name: str, fact: Evidence, total: Series) -> Sequence[Evidence]:
        """Break a change down. If the total is steady, look for a part that changed."""
        end = fact.ended or self.scope.end
        trouble = Trouble.between(fact.service, Signal.OTHER, fact.onset or self.scope.start, end)

        def measure(context: Context) -> list[Evidence]:
            if fact.onset:
                parts = self.source.parts(fact.service, name, trouble.span, context)
                return breakdown_facts([replace(s, signal=Signal.OTHER) for s in parts], trouble)
            parts = self.source.parts(fact.service, name, self.scope.with_baseline, context)
            return self._changed_part(parts, total)

        return if_exact(f"break {name} down", measure, self.context) if not fact.routine else ()

    def _changed_part(self, parts: list[Series], total: Series) -> list[Evidence]:
        """Return the part that changed most. Replicas come and go, so they do not count."""
        changed = []
        for part in parts:
            [(label, value)] = part.labels.items()
            is_replica = any(word in label for word in ("pod", "instance", "host", "version"))
            if not is_replica and part.values.max() >= _MIN_PART_SHARE * median(total.values):
                measure = f"{total.measure} with {label}={value}"
                series = replace(part, signal=Signal.OTHER, subtype=None, measure=measure)
                if (shift := self._shift(series)) and shift.span:
                    changed.append(shift_fact(series, shift, self.scope))
        return sorted(changed, key=lambda fact: -fact.strength)[:1]
