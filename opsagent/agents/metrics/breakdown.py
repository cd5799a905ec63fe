"""Finds the value of a metric's label, such as a tenant or a version, that holds the harm."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opsagent.agents.digging import Trouble, breakdown_fact
from opsagent.analysis import thresholds
from opsagent.analysis.breakdown import (
    Concentration,
    Shares,
    best_concentrations,
    concentration,
    may_hold_harm,
)
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import SYMPTOMS, Series, Signal
from opsagent.util.units import Span, Unit, quantity

_MIN_CHANGE = 0.15  # of the total, for an amount such as traffic; less may be noise
_HARM_NAMES = {Signal.ERRORS: "added failures", Signal.REJECTIONS: "added rejections"}


@dataclass(frozen=True, slots=True)
class Level:
    """A part's mean value in a span, and its requests a second, which are 1 if not known."""

    value: float
    weight: float

    @property
    def amount(self) -> float:
        return self.value * self.weight


@dataclass(frozen=True, slots=True)
class Part:
    """The requests with one value of a label, before and during the trouble."""

    series: Series
    before: Level
    during: Level


def parts_by_label(all_series: Sequence[Series], trouble: Trouble) -> dict[str, dict[str, Part]]:
    """Return each label's parts, by value. A part counts as zero where it has no samples."""
    if not all_series:
        return {}
    times = np.unique(np.concatenate([series.times for series in all_series]))

    def level(series: Series, span: Span) -> Level:
        inside = (series.times >= span.start) & (series.times <= span.end)
        samples = int(((times >= span.start) & (times <= span.end)).sum()) or 1
        if not _is_per_request(series):
            return Level(float(series.values[inside].sum()) / samples, 1.0)
        weights = np.ones(len(inside)) if series.requests is None else series.requests
        if not (total := float(weights[inside].sum())):
            return Level(0.0, 0.0)
        return Level(float(series.values[inside] @ weights[inside]) / total, total / samples)

    parts: defaultdict[str, dict[str, Part]] = defaultdict(dict)
    for series in all_series:
        levels = (level(series, span) for span in (trouble.before, trouble.during))
        [(label, value)] = series.labels.items()
        parts[label][value] = Part(series, *levels)
    return dict(parts)


def breakdown_facts(all_series: Sequence[Series], trouble: Trouble) -> list[Evidence]:
    """Return a fact for each of the few labels whose values hold the harm."""
    by_label = parts_by_label(all_series, trouble)
    found = (
        _concentration(label, parts, trouble)
        for label, parts in by_label.items()
        if may_hold_harm(label)
    )
    return [_fact(one, by_label[one.field], trouble) for one in best_concentrations(found)]


def _is_per_request(series: Series) -> bool:
    """Return whether the values are shares or times, which are averaged and not added."""
    return series.signal in SYMPTOMS and series.unit not in (Unit.PER_SECOND, Unit.COUNT)


def _together(parts: Iterable[Part]) -> tuple[float, float]:
    """Return the level of several parts as one, before and during the trouble."""
    parts = list(parts)

    def joined(levels: list[Level]) -> float:
        total = sum(level.amount for level in levels)
        weight = sum(level.weight for level in levels)
        return total / weight if weight and _is_per_request(parts[0].series) else total

    return joined([part.before for part in parts]), joined([part.during for part in parts])


def _concentration(label: str, parts: Mapping[str, Part], trouble: Trouble) -> Concentration | None:
    usual, now = _together(parts.values())
    series = next(iter(parts.values())).series
    if not _is_per_request(series):
        if abs(now - usual) < _MIN_CHANGE * usual:
            return None
        sign = math.copysign(1, now - usual)
        # A value that brings a rise may be new, so it needs a trace of a share before.
        amounts = {
            value: Shares(sign * (p.during.value - p.before.value), p.before.value or 1e-9 * usual)
            for value, p in parts.items()
        }
        return concentration(label, amounts)
    is_share = series.signal is not Signal.LATENCY and series.unit is Unit.RATIO
    shares = {}
    for value, part in parts.items():
        # A canary has no past of its own, so it is compared with the whole service's.
        added = part.during.value - (part.before.value if part.before.weight else usual)
        spared = part.during.weight * (1 - part.during.value if is_share else 1)
        shares[value] = Shares(added * part.during.weight, part.before.weight, spared)
    harm = sum(max(0, each.harm) for each in shares.values())
    is_counted = is_share and series.requests is not None
    found = concentration(label, shares, harm * trouble.during.seconds if is_counted else math.inf)
    if not found:
        return None
    held, others = _held_and_others(found, parts)
    if is_share:
        return found if held[1] - max(held[0], others[1]) >= thresholds.ERROR_RATE / 2 else None
    # A route that was always the slow one holds most of any slowdown, so the others must be calm.
    slowed = held[1] >= thresholds.SAME_LEVEL * (held[0] or usual)
    return found if slowed and others[1] < thresholds.SAME_LEVEL * (others[0] or usual) else None


def _held_and_others(
    found: Concentration, parts: Mapping[str, Part]
) -> tuple[tuple[float, float], tuple[float, float]]:
    held = _together(parts[value] for value in found.values)
    return held, _together(part for value, part in parts.items() if value not in found.values)


def _fact(found: Concentration, parts: Mapping[str, Part], trouble: Trouble) -> Evidence:
    chosen = [parts[value] for value in found.values]
    series = chosen[0].series
    (was, now), (others_were, others_now) = (
        [quantity(level, series.unit) for level in pair] for pair in _held_and_others(found, parts)
    )
    is_new = _is_per_request(series) and not any(part.before.weight for part in chosen)
    change = f"is {now}" if is_new else f"went from {was} to {now}"
    others = f"is {others_now}" if is_new else f"from {others_were} to {others_now}"
    figures = f"{series.measure} {change} there, and {others} elsewhere"
    harm = _HARM_NAMES.get(series.signal, f"change in {series.measure}")
    query = " or ".join(dict.fromkeys(part.series.query for part in chosen))
    return breakdown_fact(trouble, found, harm, figures, query)
