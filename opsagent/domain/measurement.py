"""What the query role measured."""

from opsagent.domain.evidence import Curve
from opsagent.domain.model import Model
from opsagent.util.units import Instant, Unit, quantity

CHART_CELLS = 48


class Figure(Model):
    """One number, and all that it takes to get it again."""

    service: str
    measure: str  # "p99 latency"
    value: float
    unit: Unit
    definition: str
    query: str
    at: Instant | None = None  # when to evaluate the query, where a server can
    curve: Curve | None = None

    @property
    def amount(self) -> str:
        """Three digits, one more than in a report: here the number is the answer."""
        value, unit = self.value, self.unit
        if unit is Unit.SECONDS:
            return f"{_digits(value * 1000)} ms" if value < 0.9995 else f"{_digits(value)} s"
        if unit is Unit.RATIO:
            return f"{_digits(value * 100)}%"
        if unit in (Unit.BYTES, Unit.BYTES_PER_SECOND):
            power = min(4, max(0, int(abs(value)).bit_length() - 1) // 10)
            size = f"{_digits(value / 1024**power)} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
            return size if unit is Unit.BYTES else f"{size}/s"
        return _digits(value) + quantity(0, unit).removeprefix("0")


def _digits(value: float) -> str:
    return f"{value:,.0f}" if 99.95 <= abs(value) < 1e15 else f"{value:.3g}"


class ShownLine(Model):
    time: Instant
    service: str
    text: str


class Measurement(Model):
    start: Instant
    end: Instant
    figures: tuple[Figure, ...]
    ranked: bool = False  # the figures are the rows of a top-N table
    lines: tuple[ShownLine, ...] = ()  # oldest first
    model_written: bool = False  # the query is, never the figures
