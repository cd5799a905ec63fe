"""Finds the replicas and endpoints in a file that went bad, which a service's total can hide."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opsagent.analysis.changepoint import Shift, find_shifts, scaled
from opsagent.analysis.counts import EventCounts, find_excesses
from opsagent.analysis.thresholds import ERROR_RATE, HIGH_ERROR_RATE
from opsagent.domain.signals import SYMPTOMS, Series, median
from opsagent.util.units import Span

_MAX_OUTLIERS = 4
_MAX_EXAMINED = 200  # a rough score picks these, as finding a shift takes far longer
_SUSTAINED_SAMPLES = 3
_MIN_FAILURES = 30
_REPLICA_LABELS = frozenset(("pod", "instance", "version"))


def bad_parts(parts: Sequence[Series], totals: Sequence[Series], window: Span) -> list[Series]:
    """Return the few parts that rose most. Each has one label, and the measure of its total."""
    total_of = {(total.service, total.measure, total.query): total for total in totals}
    peers = Counter(map(_peer_group, parts))
    filled = [_with_baseline(part, total_of.get(_peer_group(part)[:3])) for part in parts]
    risen = defaultdict(list)
    for part in sorted(filled, key=lambda part: -_rough_rise(part, window))[:_MAX_EXAMINED]:
        if strength := _strength(part, window):
            risen[_peer_group(part)].append((strength, part))
    found = []
    for group, members in risen.items():
        strongest = max(strength for strength, _ in members)
        alike = [member for member in members if member[0] >= strongest / 2]
        total = total_of.get(group[:3])
        # If many rose and the total shows it, naming a few of them would mislead.
        widespread = len(alike) > min(_MAX_OUTLIERS, peers[group] / 2)
        if not (widespread and total and _strength(total, window) >= strongest / 2):
            found += alike
    found.sort(key=lambda member: (member[1].signal not in SYMPTOMS, -member[0]))
    return [
        replace(part, measure=f"{part.measure} of {_name(part)}")
        for _, part in found[:_MAX_OUTLIERS]
    ]


def _peer_group(part: Series) -> tuple[str, str, str, str]:
    return part.service, part.measure, part.query, next(iter(part.labels))


def _name(part: Series) -> str:
    [(label, value)] = part.labels.items()
    return value if label in ("pod", "instance", "endpoint") else f"{label} {value}"


def _with_baseline(part: Series, total: Series | None) -> Series:
    """A new replica has no baseline, so use the service's values until it starts."""
    if not (total and part.signal in SYMPTOMS and _REPLICA_LABELS.intersection(part.labels)):
        return part
    earlier = total.at(total.times < part.times[0])
    if not len(earlier.times) or (part.requests is None) != (total.requests is None):
        return part
    requests = part.requests
    if requests is not None and earlier.requests is not None:
        requests = np.concatenate([earlier.requests, requests])
    times = np.concatenate([earlier.times, part.times])
    values = np.concatenate([earlier.values, part.values])
    return replace(part, times=times, values=values, requests=requests)


def _rough_rise(part: Series, window: Span) -> float:
    levels = scaled(part)
    inside = levels[np.searchsorted(part.times, window.start) :]
    if len(inside) < _SUSTAINED_SAMPLES:
        return 0.0
    sustained = np.minimum(np.minimum(inside[:-2], inside[1:-1]), inside[2:])
    return float(sustained.max()) - median(levels[: len(levels) // 4 + 1])


def _strength(series: Series, window: Span) -> float:
    if series.requests is not None and (events := EventCounts.of(series)):
        shifts = list(filter(_is_beyond_chance, find_excesses(events, window)))
    else:
        shifts = find_shifts(series, window)
    return max((shift.strength for shift in shifts if shift.abnormal), default=0.0)


def _is_beyond_chance(shift: Shift) -> bool:
    """Among many parts, one will always have a few more failures than usual."""
    has_many = bool(shift.counts and shift.counts.count >= _MIN_FAILURES)
    return shift.during - shift.before >= (ERROR_RATE if has_many else HIGH_ERROR_RATE)
