"""Finds the value of a log field, such as a tenant or a route, that holds a service's harm.

Samples of lines suggest the values, and the source then counts the lines that have them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from opsagent.agents.digging import Trouble, breakdown_fact, sampled_breakdown, shares_of
from opsagent.analysis import thresholds
from opsagent.analysis.breakdown import (
    Concentration,
    Shares,
    best_concentrations,
    concentration,
    likeliest_values,
    may_hold_harm,
)
from opsagent.analysis.logs.access import learn_access_layout
from opsagent.analysis.logs.fields import Field, duration_in, fields_in
from opsagent.analysis.logs.levels import is_kind
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence
from opsagent.domain.logs import LineCounts, LineFilter, LineKind, LineRequest, LogLine
from opsagent.domain.signals import Signal
from opsagent.sources.protocols import LogSource
from opsagent.util.units import MINUTE, Span

_SLICES, _LINES_PER_SLICE = 2, 120
_MIN_HARMED_LINES, _MIN_FALL = 5, 0.15
_MIN_SHARE_WITH_FIELD = 0.3  # of the harmed lines; fewer could not speak for the rest
_MIN_SAMPLED_SHARE, _MIN_SAMPLED_MERIT = 0.5, 0.1  # lenient, as the counts decide
_LINES_TO_LEARN = 60
_OTHERS = "\0"  # stands for all other values
_HARM_NAMES = {
    LineKind.ERROR: "new error lines",
    LineKind.FAILURE: "new failure lines",
    LineKind.ALL: "lines that stopped",
}


class _Line(NamedTuple):
    text: str
    fields: dict[str, Field]
    weight: float  # the lines a second that it stands for


_Lines = Sequence[_Line]


@dataclass(frozen=True)
class LogBreakdown:
    source: LogSource
    trouble: Trouble
    context: Context

    def facts(self) -> list[Evidence]:
        """Return a fact for each of the few fields whose values hold the harm."""
        before, during = self._samples(LineKind.ALL)
        if not any(map(may_hold_harm, {name for line in before for name in line.fields})):
            return []
        if self.trouble.signal is Signal.TRAFFIC:
            return self._counted(LineKind.ALL, _shares([*before, *_negated(during)], before, []))
        if self.trouble.signal is not Signal.ERRORS:
            return self._sampled(before, during)
        for kind in (LineKind.ERROR, LineKind.FAILURE):
            usual, failed = self._samples(kind)
            if len(failed) >= _MIN_HARMED_LINES and _rate(failed) > 1.5 * _rate(usual):
                spared = [line for line in during if not is_kind(line.text, kind)]
                fine = [line for line in before if not is_kind(line.text, kind)]
                return self._counted(kind, _shares([*failed, *_negated(usual)], fine, spared))
        return []

    def _samples(self, kind: LineKind) -> tuple[_Lines, _Lines]:
        """Read lines from before and during the trouble. A source returns a span's earliest."""
        wanted, requests = LineFilter(kind, (self.trouble.service,)), []
        for span in (self.trouble.before, self.trouble.during):
            edges = np.linspace(span.start, span.end, _SLICES + 1).tolist()
            pieces = (Span(*ends) for ends in pairwise(edges))
            requests += [LineRequest(piece, wanted, _LINES_PER_SLICE, True) for piece in pieces]
        batches = self.source.read(requests, self.context)
        weighted = list(map(_weighted, requests, batches))
        before, during = weighted[:_SLICES], weighted[_SLICES:]
        return [x for part in before for x in part], [x for part in during for x in part]

    def _sampled(self, before: _Lines, during: _Lines) -> list[Evidence]:
        """Break slow or rejected requests down in the sample, since no filter selects them."""
        is_slow = self.trouble.signal is Signal.LATENCY
        is_harmed = (_slowness_test if is_slow else _rejection_test)(before, during)
        samples = (
            [
                ({name: f.value for name, f in line.fields.items()}, is_harmed(line))
                for line in lines
            ]
            for lines in (before, during)
        )
        query = self.source.count_query(LineFilter(services=(self.trouble.service,)), MINUTE)
        harm = f"{'slow' if is_slow else 'rejected'} requests"
        return sampled_breakdown(self.trouble, next(samples), next(samples), harm, query)

    def _counted(self, kind: LineKind, sampled: "_Sampled") -> list[Evidence]:
        likely = best_concentrations(
            found
            for name, shares in sampled.shares.items()
            if (found := likeliest_values(name, shares))
            if found.harm_share >= _MIN_SAMPLED_SHARE and found.merit >= _MIN_SAMPLED_MERIT
        )
        queries: dict[Concentration, str] = {}
        for candidate in likely:
            filters = sampled.filters(candidate, LineFilter(kind, (self.trouble.service,)))
            if found := self._recount(candidate.field, filters):
                each = (self.source.count_query(filters[v], self._step) for v in found.values)
                queries[found] = " or ".join(each)
        harm = _HARM_NAMES[kind]
        return [
            breakdown_fact(
                self.trouble, found, harm, shares_of(found, harm, "lines"), queries[found]
            )
            for found in best_concentrations(queries)
        ]

    @property
    def _step(self) -> int:
        return MINUTE if self.trouble.during.seconds >= 10 * MINUTE else 15

    def _recount(self, name: str, filters: dict[str, LineFilter]) -> Concentration | None:
        """Count the harmed lines and all lines, of each likely value and of the whole field."""
        step, span = self._step, self.trouble.span
        grid = Span(span.start // step * step, math.ceil(span.end / step) * step)
        everything = {value: replace(each, kind=LineKind.ALL) for value, each in filters.items()}
        wanted = list(dict.fromkeys([*filters.values(), *everything.values()]))
        counts = dict(zip(wanted, self.source.count(grid, step, wanted, self.context), strict=True))
        logged = counts[everything[_OTHERS]].by_service.get(self.trouble.service, {})
        before = self.trouble.before.within(Span(min(logged, default=span.start), span.end))
        spans = (before, self.trouble.during)

        def rates(value: str) -> np.ndarray:
            pair = (counts[filters[value]], counts[everything[value]])
            return np.array([self._rate(each, part) for each in pair for part in spans])

        by_value = {value: rates(value) for value in filters}
        by_value[_OTHERS] = 2 * by_value[_OTHERS] - sum(by_value.values())
        is_fall = filters[_OTHERS].kind is LineKind.ALL
        shares = {
            value: Shares(usual - now, usual) if is_fall else Shares(now - usual, was, lines - now)
            for value, (usual, now, was, lines) in by_value.items()
        }
        harm = sum(each.harm for each in shares.values())
        if is_fall and harm < _MIN_FALL * sum(each.before for each in shares.values()):
            return None
        found = concentration(name, shares, harm * self.trouble.during.seconds)
        return found if found and _OTHERS not in found.values else None

    def _rate(self, counts: LineCounts, span: Span) -> float:
        step, steps = self._step, counts.by_service.get(self.trouble.service, {})
        starts = range(int(span.start // step * step), math.ceil(span.end), step)
        return sum(steps.get(start, 0) for start in starts) / (max(1, len(starts)) * step)


@dataclass(frozen=True)
class _Sampled:
    """Each field's shares by value in a sample, and how the lines spell each value."""

    shares: dict[str, dict[str, Shares]]
    spellings: dict[tuple[str, str], list[Field]]

    def filters(self, found: Concentration, harmed: LineFilter) -> dict[str, LineFilter]:
        """Return a filter for each value, and under `_OTHERS` one for any value of the field."""
        filters = {}
        for value in found.values:
            seen = self.spellings[found.field, value]
            text = Counter(field.text for field in seen).most_common(1)[0][0]
            field, endings = next(f for f in seen if f.text == text), {f.after for f in seen}
            if text:
                text += field.after if len(endings) == 1 else ""
                filters[value] = replace(harmed, contains=(text,))
            else:
                filters[value] = replace(harmed, labels=((found.field, value),))
            filters[_OTHERS] = replace(harmed, contains=tuple(filter(None, [field.name_text])))
        return filters


def _shares(harm: _Lines, before: _Lines, spared: _Lines) -> _Sampled:
    """Add up the lines' weights for each value of each field. Usual failures weigh negatively."""
    amounts: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(
        lambda: defaultdict(lambda: [0.0, 0.0, 0.0])
    )
    spellings = defaultdict(list)
    for column, lines in enumerate((harm, before, spared)):
        for line in lines:
            for name, field in line.fields.items():
                amounts[name][field.value][column] += line.weight
                spellings[name, field.value].append(field)
    harmed = [line for line in harm if line.weight > 0]
    seen = Counter(name for line in harmed for name in line.fields)
    shares = {
        name: {value: Shares(*each) for value, each in by_value.items()}
        for name, by_value in amounts.items()
        if may_hold_harm(name) and seen[name] >= _MIN_SHARE_WITH_FIELD * len(harmed)
    }
    return _Sampled(shares, spellings)


def _weighted(request: LineRequest, lines: list[LogLine]) -> list[_Line]:
    end = lines[-1].time if len(lines) == request.limit else request.span.end
    weight = 1 / (_SLICES * max(end - request.span.start, 0.01))
    return [_Line(line.text, fields_in(line), weight) for line in lines]


def _negated(lines: _Lines) -> list[_Line]:
    return [line._replace(weight=-line.weight) for line in lines]


def _rate(lines: _Lines) -> float:
    return sum(line.weight for line in lines)


def _slowness_test(before: _Lines, during: _Lines) -> Callable[[_Line], bool]:
    layout = learn_access_layout([line.text for line in before[:_LINES_TO_LEARN]])

    def seconds(line: _Line) -> float:
        stated = duration_in(line.fields)
        if stated is None and layout and layout.duration:
            stated = float(layout.durations([line.text])[0])
        return stated or 0.0

    usual = [took for took in map(seconds, before) if took > 0]
    slow = thresholds.SAME_LEVEL * float(np.quantile(usual, 0.95)) if usual else math.inf
    return lambda line: seconds(line) > slow


def _rejection_test(before: _Lines, during: _Lines) -> Callable[[_Line], bool]:
    layout = learn_access_layout([line.text for line in during[:_LINES_TO_LEARN]])
    return lambda line: bool(layout and layout.statuses([line.text])[0] == 4)
