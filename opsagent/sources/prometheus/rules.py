"""Finds the rule behind an alert, and evaluates it for that alert on the configured server."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert
from opsagent.domain.signals import Floats
from opsagent.errors import OutOfTimeError, QueryRefusedError, SourceError
from opsagent.http.client import PARALLEL_QUERIES, HttpClient
from opsagent.sources.alerts import runbook_url_in
from opsagent.sources.prometheus.api import Grid, PrometheusApi, Row, grid_for
from opsagent.sources.prometheus.expressions import Comparison, Expression, UnusableRuleError
from opsagent.sources.prometheus.promql import named_selector
from opsagent.sources.protocols import RuleReading, Samples
from opsagent.util.concurrency import side_by_side
from opsagent.util.text import MASK
from opsagent.util.units import Span, Unit

_POINTS = (480, 120, 24)  # a costly rule is read in coarser steps
_FINEST_STEP = 1
_MAX_TRIES = 3  # among rules of one name, and among the sides of an `or`
# Listing must leave time for `generatorURL`, and each rule time to return the others.
_LISTING_SHARE, _READING_SHARE = 0.4, 0.9

_COMPARE: dict[str, Callable[[Any, Any], Any]] = {
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
}
_LABEL_TEMPLATE = re.compile(r"\{\{-? *(?:\$labels|\.Labels)\.(\w+) *-?\}\}")
# The annotations of most rules say how to print the value.
_UNITS = {"humanizePercentage": Unit.RATIO, "humanizeDuration": Unit.SECONDS}
_VALUE_TEMPLATE = re.compile(rf"(?:\$value|\.Value) *\| *({'|'.join(_UNITS)})")


class _Rule(NamedTuple):
    name: str
    expression: str
    labels: Mapping[str, str]  # these replace the labels of the series
    annotations: Mapping[str, str]

    def could_send(self, alert: Alert) -> bool:
        fixed = ((name, value) for name, value in self.labels.items() if "{{" not in value)
        labels = _intact_labels(alert)
        return self.name == alert.name and all(labels.get(n, value) == value for n, value in fixed)

    def runbook_url(self, alert: Alert) -> str | None:
        template = runbook_url_in(self.annotations) or ""
        url = _LABEL_TEMPLATE.sub(lambda match: alert.labels.get(match[1], ""), template)
        return url if url and "{{" not in url else None

    @property
    def unit(self) -> Unit:
        match = _VALUE_TEMPLATE.search(" ".join(self.annotations.values()))
        return _UNITS[match[1]] if match else Unit.UNKNOWN


@dataclass(frozen=True)
class RuleReader:
    """Evaluates alerts' rules. Only numbers come back, so no rule can reveal part of a label."""

    server: HttpClient
    span: Span
    window: Span

    def read(self, alerts: Sequence[Alert], context: Context) -> list[RuleReading]:
        listed = self._listed(sorted({alert.name for alert in alerts}), context)

        def attempt(alert: Alert) -> RuleReading:
            rules = [rule for rule in listed if rule.could_send(alert)]
            rules.sort(key=lambda rule: rule.expression != alert.expression)
            if not rules and alert.expression:
                rules = [_Rule(alert.name, alert.expression, {}, {})]
            readings = []
            for rule in rules[:_MAX_TRIES]:
                reading = self._reading_or_problem(rule, alert, api)
                readings.append(replace(reading, runbook_url=rule.runbook_url(alert)))
                if reading.held_in(self.window):
                    break
            return best_reading(readings, self.window)

        with context.sooner(_READING_SHARE) as limited:
            api = PrometheusApi(self.server, limited, stops_server=True)
            return list(side_by_side(attempt, alerts, PARALLEL_QUERIES))

    def _listed(self, names: Sequence[str], context: Context) -> list[_Rule]:
        try:
            with context.sooner(_LISTING_SHARE) as limited:
                entries = PrometheusApi(self.server, limited).alerting_rules(names)
            with self.server.errors.reading():
                return [
                    _Rule(e["name"], str(e["query"]), _texts(e, "labels"), _texts(e, "annotations"))
                    for e in entries
                ]
        except (SourceError, OutOfTimeError):  # many servers leave their rules to another program
            context.deadline.check()
            return []

    def _reading_or_problem(self, rule: _Rule, alert: Alert, api: PrometheusApi) -> RuleReading:
        try:
            return self._reading(rule, alert, api)
        except UnusableRuleError as error:
            problem = str(error)
        except RecursionError:
            problem = "is too long"
        except OutOfTimeError:
            problem = "took too long"
        except QueryRefusedError:  # its message may quote labels that the rule has cut up
            problem = "was refused by the server"
        except SourceError:
            problem = "got no answer that could be read"
        return RuleReading(problem=problem)

    def _reading(self, rule: _Rule, alert: Alert, api: PrometheusApi) -> RuleReading:
        expression = Expression(rule.expression)
        grid = self._grid(expression)
        if not expression.metrics:
            raise UnusableRuleError("reads no metric")
        # An alert also has its rule's labels and its sender's, which no series has.
        stored = api.label_names(self.span, list(map(named_selector, sorted(expression.metrics))))
        own = {n: value for n, value in _intact_labels(alert).items() if n not in rule.labels}
        labels = {name: value for name, value in own.items() if name in stored}

        def rows(query: str, like: Mapping[str, str]) -> Iterator[Row]:
            found = api.query_range(query, grid.span, grid.step, halvings=0)
            return (row for row in found if _agree(row.labels, like))

        whole = expression.narrowed(labels)
        held = max(rows(whole, own), key=self._steps_in_window, default=None)
        times = held.times if held else np.empty(0)
        like = {**own, **held.labels} if held else own
        base = RuleReading(held=times, step=grid.step, labels=expression.fixed_labels)
        readings = []
        for comparison in islice(expression.comparisons(labels), _MAX_TRIES):
            if not (row := next(rows(comparison.value, like), None)):
                continue
            limits = _limits(comparison, row, lambda query: rows(query, like))
            values = Samples(row.times, row.values)
            reading = replace(base, query=comparison.value, values=values, unit=rule.unit)
            readings.append(replace(reading, comparison=comparison.operator, limits=limits))
            if not held or _explains(readings[-1], self.window):
                return readings[-1]
        if readings:
            return readings[0]
        if not held:
            raise UnusableRuleError("gives no value for the alert's labels on this server")
        # A rule such as `absent(…)` has no value, but only times at which it held.
        steps = np.arange(grid.span.start, grid.span.end + 1, grid.step)
        return replace(
            base, query=whole, values=Samples(steps, np.isin(steps, times).astype(float))
        )

    def _grid(self, expression: Expression) -> Grid:
        for points in _POINTS:
            grid = grid_for(self.span, _FINEST_STEP, points)
            if expression.is_affordable(grid.span.seconds, grid.step):
                return grid
        raise UnusableRuleError("would read too many samples")

    def _steps_in_window(self, row: Row) -> int:
        return int((row.times >= self.window.start).sum())


def best_reading(readings: Sequence[RuleReading], window: Span) -> RuleReading:
    """Choose among rules of one name, or among tenants: the one that held, or that has values."""

    def worth(reading: RuleReading) -> tuple[bool, ...]:
        return reading.held_in(window), bool(reading.values), bool(reading.problem)

    return max(readings, key=worth, default=RuleReading())


def _limits(
    comparison: Comparison, row: Row, rows: Callable[[str], Iterator[Row]]
) -> Samples | None:
    if not isinstance(comparison.limit, str):
        return Samples(row.times[:1], np.array([comparison.limit]))
    limit = next(rows(comparison.limit), None)
    return Samples(limit.times, limit.values) if limit else None


def _explains(reading: RuleReading, window: Span) -> bool:
    """Return whether a comparison was true at some time in the window at which the rule held."""
    if not (reading.values and reading.limits and reading.comparison):
        return False
    times: Floats = reading.held[reading.held >= window.start]
    sides = (np.interp(times, *samples) for samples in (reading.values, reading.limits))
    return bool(_COMPARE[reading.comparison](*sides).any())


def _intact_labels(alert: Alert) -> dict[str, str]:
    """Return the labels that were neither masked nor cut, and so can match a series."""
    cut = (MASK, "…")
    return {n: value for n, value in alert.labels.items() if not any(m in value for m in cut)}


def _agree(labels: Mapping[str, str], others: Mapping[str, str]) -> bool:
    shared = (labels.keys() & others.keys()) - {"__name__"}
    return all(labels[name] == others[name] for name in shared)


def _texts(entry: Mapping[str, Any], key: str) -> dict[str, str]:
    return {str(name): str(value) for name, value in (entry.get(key) or {}).items()}
