"""Puts a shift into the words and figures of evidence."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from opsagent.plugin import Curve, Evidence, Scope, Signal, Subtype, Unit, quantity
from opsagent_traces.readings import Readings, TraceReading, quantile
from opsagent_traces.shifts import MEDIAN, Comparison, TraceShift, late_rise, usual_stretch

_CURVE_POINTS, _EXAMPLES = 48, 3


class Measured(NamedTuple):
    service: str
    signal: Signal
    measure: str
    unit: Unit = Unit.SECONDS
    subtype: Subtype | None = None


@dataclass(frozen=True, slots=True)
class Facts:
    scope: Scope
    source: str  # the feeds' names
    namespaces: Mapping[str, str]

    def moved(
        self, subject: Measured, shift: TraceShift, where: str = "", verb: str = ""
    ) -> Evidence:
        if shift.quantile != MEDIAN:
            subject = subject._replace(measure=f"p{shift.quantile * 100:.0f} {subject.measure}")
        before, during = (quantity(level, subject.unit) for level in (shift.before, shift.during))
        text = f"{verb or f'rose from {before} to {during}'} at {self.scope.clock(shift.onset)}"
        if shift.ended:
            text += f", until {self.scope.clock(shift.ended)}"
        update = {"abnormal": True, "onset": shift.onset, "ended": shift.ended}
        fact = self._fact(subject, shift, f"{text}, {where}" if where else text)
        return fact.model_copy(update=update)

    def doubted(self, subject: Measured, readings: Readings) -> list[Evidence]:
        """For readings in which no shift was proven."""
        if not (shift := late_rise(readings, self.scope.window)):
            return []
        few = f"in the last {len(readings) - shift.stretch.start} sampled, too few to be sure"
        return [self.moved(subject, shift, few).model_copy(update={"tentative": True})]

    def steady(self, subject: Measured, readings: Readings) -> list[Evidence]:
        """Nothing where the readings are too few to show a change, or to rule one out."""
        if doubts := self.doubted(subject, readings):
            # Every caller shares these two. The doubt is raised where the trouble begins.
            return [] if subject.signal in (Signal.LATENCY, Signal.ERRORS) else doubts
        if not (stretch := usual_stretch(readings, self.scope.window)):
            return []
        if subject.unit is Unit.RATIO:
            shares = (float(part.mean()) for part in np.split(readings.values, [stretch.start]))
            shift = TraceShift(readings, stretch, next(shares), next(shares))
        elif (compared := Comparison(readings, stretch)) and compared.rise() < math.log(2):
            shift = compared.shift()
        else:
            return []
        before, during = (quantity(level, subject.unit) for level in (shift.before, shift.during))
        text = f"stayed at {during}" if before == during else f"stayed near {during} (was {before})"
        if subject.unit is Unit.RATIO and shift.during > shift.before:
            text = f"was {during} of {stretch.stop - stretch.start} sampled requests (was {before})"
        return [self._fact(subject, shift, text)]

    def _fact(self, subject: Measured, shift: TraceShift, text: str) -> Evidence:
        namespace, examples = self.namespaces.get(subject.service), _examples(shift)
        query = f"{self.source}: service={json.dumps(subject.service, ensure_ascii=False)}"
        if (found_by := examples[0].trace.query) and found_by != self.source:
            query += f", such as {found_by}"
        return Evidence(
            service=subject.service,
            labels={"namespace": namespace} if namespace else {},
            signal=subject.signal,
            subtype=subject.subtype,
            measure=subject.measure,
            statement=f"{subject.measure} {text}",
            before=_rounded(shift.before),
            during=_rounded(shift.during),
            unit=subject.unit,
            abnormal=False,
            strength=round(shift.strength, 1),
            query=query,
            curve=self._curve(shift, subject.unit),
            trace_ids=tuple(dict.fromkeys(one.trace.id for one in examples if shift.strength)),
        )

    def _curve(self, shift: TraceShift, unit: Unit) -> Curve:
        start, end, readings = self.scope.baseline_start, self.scope.end, shift.readings
        cuts = np.searchsorted(readings.times, np.linspace(start, end, _CURVE_POINTS + 1)[1:-1])
        levels, ends = readings.values.tolist(), [0, *cuts.tolist(), len(readings)]
        values: list[float | None] = []
        for first, stop in pairwise(ends):
            if not (part := sorted(levels[first:stop])):
                values.append(None)
            elif unit is Unit.SECONDS:
                values.append(_rounded(part[int(len(part) * shift.quantile)]))
            else:
                values.append(_rounded(sum(part) / len(part)))
        return Curve(start=start, end=end, values=tuple(values))


def _examples(shift: TraceShift) -> list[TraceReading]:
    """Typical of the new level, as the slowest trace is often slow for reasons of its own."""
    start, stop = shift.stretch
    values = shift.readings.values[start:stop]
    if shift.during <= shift.before:
        typical = quantile(values)
    else:
        typical = quantile(values[values >= min(shift.during, values.max())], 0)
    nearest = np.argsort(np.abs(values - typical), kind="stable")[:_EXAMPLES]
    return [shift.readings.rows[start + n] for n in nearest]


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
