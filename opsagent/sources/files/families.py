"""The series of one metric of one service, and the statuses that tell them apart."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, lru_cache

import numpy as np

from opsagent.domain.signals import Floats, Signal
from opsagent.sources.files.numbers import BOOLEANS
from opsagent.sources.files.resampling import Grid, Samples, rate, rate_steps, ratio, step_of
from opsagent.sources.files.services import first_of
from opsagent.sources.in_memory import Column
from opsagent.sources.matchers import SUCCEEDED, is_outcome_label
from opsagent.sources.metric_names import Meaning, meaning_of, outcome_of, words_in
from opsagent.util.units import Unit

Labels = tuple[tuple[str, str], ...]

STATUS_LABELS = (
    *("status", "code", "status_code", "http_status", "http_status_code"),
    *("http_response_status_code", "response_code"),
)
HTTP_STATUS = "[1-5](?:\\d\\d|xx)"
FAILED = (
    "5(?:\\d\\d|xx)|(?:server_|status_code_)?errors?|fail(?:ed|ures?)?|time[d_ ]*outs?"
    "|unavailable|internal|deadline_?exceeded|data_?loss"
)
TOTAL = "|total|all"

_GENERIC_NAMES = {
    "hikaricp_connections_active": "pool_active",
    "hikaricp_active_connections": "pool_active",
    "hikaricp_connections_pending": "pool_pending_threads",
    "hikaricp_pending_threads": "pool_pending_threads",
    "hikaricp_connections_timeout_total": "pool_timeouts",
    "hikaricp_connection_timeout_total": "pool_timeouts",
    "process_cpu_usage": "cpu_ratio",
}
# Beside a status, these words add nothing to a name: `http_5xx_count` counts what `2xx` does.
_COUNT_WORDS = frozenset(
    {"http", "status", "code", "count", "total", "num", "all"}
    | {"request", "requests", "response", "responses", "calls"}
)
_SHARE_WORDS = frozenset(
    {"rate", "ratio", "percent", "percentage", "pct", "fraction", "availability", "uptime"}
)
# Successes that never come near the total are not a part of it.
_MIN_BEST_SUCCESS_SHARE, _MAX_SUCCESS_SHARE = 0.8, 1.01


class Origin(Enum):
    """Where a metric's name comes from, which decides how a counter is recognised."""

    EXPORTER = auto()  # the name is reliable
    TITLE = auto()  # the series has no name, so the file's title stands in
    TABLE = auto()  # a cell or a header; such values are usually rates or gauges already


@dataclass(eq=False)
class Family:
    """The series of one metric of one service."""

    service: str
    name: str
    unit: Unit | None  # set if the values were written with one
    origin: Origin
    series: dict[Labels, Samples]
    cumulative: bool = False

    @cached_property
    def meaning(self) -> Meaning | None:
        return meaning_with_unit(self.name, self.unit)

    @cached_property
    def grid(self) -> Grid:
        all_times = [times for times, _ in self.series.values()]
        return Grid.of(all_times, sparse=len(self.by_status) > 1)

    @cached_property
    def highest(self) -> float:
        return max(float(values.max()) for _, values in self.series.values())

    @cached_property
    def has_only_integers(self) -> bool:
        return not any((values % 1).any() for _, values in self.series.values())

    @cached_property
    def label_names(self) -> list[str]:
        return sorted({name for labels in self.series for name, _ in labels})

    @cached_property
    def status_labels(self) -> list[str]:
        """The labels that hold the outcome. One with an unusual name must show a known outcome."""
        if usual := [label for label in STATUS_LABELS if label in self.label_names]:
            return usual
        for label in filter(is_outcome_label, self.label_names):
            statuses = (_status(label, value) for value in self.group_by([label]))
            if any(re.fullmatch(f"{SUCCEEDED}|{FAILED}", status, re.I) for status in statuses):
                return [label]
        return []

    @cached_property
    def by_status(self) -> dict[str, list[Labels]]:
        groups: defaultdict[str, list[Labels]] = defaultdict(list)
        for value, members in self.group_by(self.status_labels).items():
            groups[_status("".join(self.status_labels), value)] += members
        return groups

    def with_status(self, pattern: str) -> list[Labels]:
        matching = (status for status in self.by_status if re.fullmatch(pattern, status, re.I))
        return [labels for status in matching for labels in self.by_status[status]]

    def group_by(self, names: Sequence[str]) -> dict[str, list[Labels]]:
        groups = defaultdict(list)
        for labels in self.series:
            groups[first_of(dict(labels), names)].append(labels)
        return groups

    def only(self, members: Iterable[Labels]) -> "Family":
        """Return some of the series. What was learned from all of them still holds."""
        part = replace(self, series={labels: self.series[labels] for labels in members})
        for learned in ("highest", "has_only_integers", "status_labels"):
            setattr(part, learned, getattr(self, learned))
        return part

    def values(
        self, members: Iterable[Labels] | None = None, operation: np.ufunc = np.add
    ) -> Floats:
        """Aggregate the series, or these members, on the grid. A counter gives its rate."""
        return self.grid.combine(self._levels(members), operation)

    def values_at(self, other: "Family") -> Floats:
        """Return the sum of the series on another family's grid."""
        times = other.grid.times
        if np.array_equal(times, self.grid.times):
            return self.values()
        return Grid(times, exact=False).combine(self._levels(None))

    def column(
        self, meaning: Meaning | None, values: Floats, requests: Floats | None = None
    ) -> Column:
        known, times = np.isfinite(values), self.grid.times
        smear = rate_steps(step_of(times)) if self.cumulative else 1
        column = Column(self.service, self.name, times[known], values[known], meaning, smear)
        column = column._replace(is_rate=self.cumulative)
        return column if requests is None else column._replace(requests=requests[known])

    def _levels(self, members: Iterable[Labels] | None) -> Iterator[Samples]:
        for labels in self.series if members is None else members:
            yield rate(*self.series[labels]) if self.cumulative else self.series[labels]


@lru_cache(maxsize=4096)
def meaning_with_unit(name: str, unit: Unit | None) -> Meaning | None:
    """Return the metric's meaning. A unit beside the values overrides one in the name."""
    meaning = meaning_of(name := _GENERIC_NAMES.get(name, name))
    if unit is Unit.RATIO and (share := meaning_of(f"{name} ratio")) and share.good:
        meaning = meaning if meaning and meaning.good else share
    if not (meaning and unit):
        return meaning
    if unit is Unit.COUNT and not meaning.good:  # it does not say in how long
        return meaning
    return replace(meaning, unit=unit, factor=1.0)


def _status(label: str, value: str) -> str:
    """Spell out what a label such as success="false" or error="1" says."""
    good = next((o for word in words_in(label) if (o := outcome_of(word)) is not None), None)
    flag = {"1": 1.0, "0": 0.0, **BOOLEANS}.get(value.lower())
    if good is None or flag is None or label.endswith("code"):
        return value
    return "success" if good == bool(flag) else "error"


def with_statuses_joined(families: Sequence[Family]) -> list[Family]:
    """Join metrics that count the same requests by outcome, such as `http_2xx` and `http_5xx`."""
    groups: defaultdict[object, dict[str, Family]] = defaultdict(dict)
    for family in families:
        if named := _status_in_name(family):
            groups[named[1], family.unit].setdefault(named[0], family)
    result = list(families)
    for group in filter(_covers_all_requests, groups.values()):
        series = {
            (*labels, ("status", status)): samples
            for status, family in group.items()
            for labels, samples in family.series.items()
        }
        first = group.get("total") or next(iter(group.values()))
        name = " ".join(["requests", *(_status_in_name(first) or ("", ()))[1]])
        name = first.name if "total" in group and first.meaning else name
        result = [family for family in result if family not in group.values()]
        result.append(Family(first.service, name, first.unit, first.origin, series))
    return result


def _status_in_name(family: Family) -> tuple[str, tuple[str, ...]] | None:
    """Return the status in the name of a count of requests, and the name's other words."""
    words = words_in(family.name)
    if family.status_labels or family.unit not in (None, Unit.PER_SECOND, Unit.COUNT):
        return None
    if _SHARE_WORDS.intersection(words) and family.unit is not Unit.PER_SECOND:
        return None
    codes = [word for word in words if re.fullmatch(HTTP_STATUS, word)]
    outcomes = [word for word in words if word not in codes and outcome_of(word) is not None]
    rest = tuple(word for word in words if word not in (*codes, *outcomes, *_COUNT_WORDS, "rate"))
    meaning, other = meaning_of(" ".join(["requests", *rest])), meaning_of(" ".join(rest))
    if any(m and m.signal is not Signal.TRAFFIC for m in (meaning, other)) or not meaning:
        return None
    if codes or outcomes:
        return codes[0] if codes else "success" if outcome_of(outcomes[0]) else "error", rest
    return ("total", rest) if _COUNT_WORDS.intersection(words) or other else None


def _covers_all_requests(group: Mapping[str, Family]) -> bool:
    """Return whether the group has successes, and either failures or the total."""
    good = [family for status, family in group.items() if re.fullmatch(SUCCEEDED, status)]
    if not (good and (total := group.get("total"))):
        return bool(good) and any(re.fullmatch(FAILED, status) for status in group)
    # `success` may be a percentage instead.
    successes = np.nansum([family.values_at(total) for family in good], axis=0)
    best = np.nan_to_num(ratio(successes, total.values())).max()
    return bool(_MIN_BEST_SUCCESS_SHARE <= best <= _MAX_SUCCESS_SHARE)
