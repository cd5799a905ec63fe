"""Round values and round times, to label a chart with."""

import math
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from opsagent.util.units import DAY, HOUR, MINUTE, Span, Unit

_MAX_VALUE_STEPS, _MAX_TIME_STEPS = 4, 5  # what fits a phone
_SMALLEST = 1e-12  # anything less is drawn as zero
_TIME_STEPS = (
    *(1, 5, 15, 30),
    *(minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * HOUR for hours in (1, 2, 3, 6, 12)),
)
_BYTES = [(1024.0**power, f" {p}B") for power, p in enumerate(("", "Ki", "Mi", "Gi", "Ti"))]
_THOUSANDS = [(1.0, ""), (1e3, "k"), (1e6, "M"), (1e9, "G")]
_SCALES = {
    Unit.SECONDS: [(1e-6, " µs"), (1e-3, " ms"), (1.0, " s")],
    Unit.RATIO: [(0.01, "%")],
    Unit.CORES: [(1.0, " cores")],
    Unit.BYTES: _BYTES,
    Unit.BYTES_PER_SECOND: [(size, f"{name}/s") for size, name in _BYTES],
    Unit.PER_SECOND: [(size, f"{name}/s") for size, name in _THOUSANDS],
    Unit.PER_MINUTE: [(size, f"{name}/min") for size, name in _THOUSANDS],
}


def value_ticks(values: list[float], unit: Unit) -> list[tuple[float, str]]:
    """Two or more, ascending and in one unit. They enclose the values and zero."""
    low, high = min(0.0, *values), max(0.0, *values)
    if high - low < _SMALLEST:
        low, high = 0.0, 0.01 if unit is Unit.RATIO else 1.0
    scales = _SCALES.get(unit, _THOUSANDS)
    size, name = max((one for one in scales if one[0] <= max(high, -low)), default=scales[0])
    least = (high - low) / size / _MAX_VALUE_STEPS
    power = 10.0 ** math.floor(math.log10(least))
    factors = (1, 2, 2.5, 5, 10) if power >= 10 else (1, 2, 5, 10)
    step = next(factor * power for factor in factors if factor * power >= least * (1 - 1e-9))
    if unit is Unit.COUNT and size == 1 and high >= 1:
        step = max(step, 1)
    # Rounded, or a float's last digit would add a step.
    first, last = (round(end / size / step, 6) for end in (low, high))
    return [
        (n * step * size, f"{n * step:,g}{name}" if n else "0")
        for n in range(math.floor(first), math.ceil(last) + 1)
    ]


def time_ticks(span: Span, zone: ZoneInfo) -> list[tuple[float, str]]:
    """On round times of the zone's own clock. Midnight is shown as its date."""
    least = span.seconds / _MAX_TIME_STEPS
    step = next((one for one in _TIME_STEPS if one >= least), DAY * math.ceil(least / DAY))
    first = datetime.fromtimestamp(span.start, zone)
    midnight = first.replace(hour=0, minute=0, second=0, microsecond=0, fold=0)
    if step <= HOUR:  # counted in real time, which goes on evenly through a clock change
        start = span.start + (midnight - first).total_seconds() % step
        instants = [round(start) + n * step for n in range(_MAX_TIME_STEPS + 1)]
    else:
        count = int((span.seconds + DAY) // step) + 2
        instants = [
            round((midnight + timedelta(seconds=n * step)).timestamp()) for n in range(count)
        ]
    return [
        (instant, _label(datetime.fromtimestamp(instant, zone), step))
        for instant in instants
        if span.start <= instant <= span.end
    ]


def _label(moment: datetime, step: int) -> str:
    if step < MINUTE:
        return f"{moment:%H:%M:%S}"
    if step >= DAY or not (moment.hour or moment.minute):
        return f"{moment.day} {moment:%b}"
    return f"{moment:%H:%M}"
