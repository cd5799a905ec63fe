"""One quantity, as each sampled trace showed it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opsagent_traces.trace import Trace

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Positions = NDArray[np.intp]

# A detail that is seen less often has no usual level of its own.
_COMMON = 10


class TraceReading(NamedTuple):
    trace: Trace
    value: float
    part: str  # what a statement would name: an operation or an edge
    detail: str = ""  # what else may give it a level of its own


@dataclass(frozen=True, slots=True, eq=False)
class Readings:
    """In order of time. Only readings of one stratum are ever compared with each other."""

    rows: list[TraceReading]
    times: Floats
    values: Floats
    strata: Positions

    @classmethod
    def of(cls, readings: Iterable[TraceReading]) -> "Readings":
        """A trace counts once in a stratum, as its repeated calls share their luck."""
        readings = list(readings)
        seen = Counter((one.part, one.detail) for one in readings)
        numbers: dict[tuple[str, str], int] = {}
        repeats: defaultdict[tuple[float, str, int], list[TraceReading]] = defaultdict(list)
        for one in readings:
            stratum = (one.part, one.detail if seen[one.part, one.detail] >= _COMMON else "")
            number = numbers.setdefault(stratum, len(numbers))
            repeats[one.trace.time, one.trace.id, number].append(one)
        keys = sorted(repeats)
        rows = [_middle(repeats[key]) for key in keys]
        return cls(
            rows,
            np.array([key[0] for key in keys], dtype=float),
            np.array([row.value for row in rows], dtype=float),
            np.array([key[2] for key in keys], dtype=np.intp),
        )

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def parts(self) -> list[str]:
        """The commonest first."""
        return [part for part, _ in Counter(row.part for row in self.rows).most_common()]

    def only(self, parts: Collection[str]) -> "Readings":
        kept = [n for n, row in enumerate(self.rows) if row.part in parts]
        rows = [self.rows[n] for n in kept]
        return Readings(rows, self.times[kept], self.values[kept], self.strata[kept])

    def by_stratum(self) -> Iterator[Positions]:
        for number in sorted(set(self.strata.tolist())):
            yield np.flatnonzero(self.strata == number)

    def position(self, moment: float) -> int:
        return int(np.searchsorted(self.times, moment))


def _middle(repeats: list[TraceReading]) -> TraceReading:
    if len(repeats) == 1:
        return repeats[0]
    return sorted(repeats, key=lambda one: one.value)[len(repeats) // 2]


def quantile(values: Floats, share: float = 0.5) -> float:
    # Many times quicker than numpy's on arrays this small.
    ordered, place = np.sort(values), share * (len(values) - 1)
    low, high = ordered[int(place)], ordered[min(int(place) + 1, len(values) - 1)]
    return float(low + (high - low) * (place % 1))
