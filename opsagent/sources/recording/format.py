"""The stored form, as docs/recordings.md describes it.

Users keep these files for ever. To rename or remove a field, or the name of a signal, unit or
kind of line, raise `VERSION` and have `upgrade` convert the older form as it reads. The same
goes for a default, since a field that has its default is left out of an answer.
"""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from opsagent.domain.diagnosis import Tolerances
from opsagent.domain.logs import LineKind
from opsagent.domain.signals import MAX_VALUE, Signal, Subtype
from opsagent.util.units import Unit

FORMAT = "opsagent-recording"
VERSION = 2

_YEAR_9000 = 2.2e11


def _in_order(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[1] < ends[0]:
        raise ValueError("it ends before it starts")
    return ends


Time = Annotated[float, Field(ge=-1e10, le=_YEAR_9000)]
Ends = Annotated[tuple[Time, Time], AfterValidator(_in_order)]
_Value = Annotated[float, Field(ge=-(MAX_VALUE**2), le=MAX_VALUE**2)]
Positive = Annotated[int, Field(gt=0, lt=2**53)]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class StoredGap(Stored):
    text: str
    partial: bool = False
    blind: bool = False


class StoredPlace(Stored):
    name: str
    labels: dict[str, str]


class StoredAlert(Stored):
    name: str
    labels: dict[str, str] = {}
    summary: str = ""
    started: Time
    ended: Time | None = None
    query: str | None = None


class Manifest(Stored):
    format: str
    version: int
    written_by: str
    question: str
    now: Time
    timezone: str
    time_flags: dict[str, str]
    window: Ends
    baseline_start: Time
    focus: Time | None
    services: tuple[str, ...]
    confined: bool
    namespaces: tuple[str, ...]
    labels: tuple[str, ...]
    aliases: dict[str, str]
    calls: tuple[tuple[str, str], ...]
    places: dict[str, StoredPlace] | None
    metrics: str | None
    logs: str | None
    promql: bool
    simulated: bool
    extent: Ends | None
    notes: tuple[StoredGap, ...]
    degraded_by: tuple[str, ...]
    answers: int
    feeds: dict[str, tuple[str, ...]] = {}  # their names, by agent
    alerts: tuple[StoredAlert, ...] = ()  # those that were handed in
    service_labels: tuple[str, ...] = ()
    thresholds: Tolerances = Tolerances()

    @model_validator(mode="after")
    def _baseline_comes_first(self) -> Self:
        if self.baseline_start > self.window[0]:
            raise ValueError("baseline_start is after the window's start")
        return self


class SeriesName(Stored):
    service: str
    signal: Signal
    measure: str
    labels: dict[str, str]

    @property
    def identity(self) -> tuple[object, ...]:
        return (self.service, self.signal, self.measure, *sorted(self.labels.items()))


class StoredSeries(SeriesName):
    unit: Unit
    query: str
    smear: Positive
    above: float
    times: list[Time] = Field(min_length=1)
    values: list[_Value]
    subtype: Subtype | None = None
    quantile: Annotated[float, Field(ge=0, le=1)] | None = None
    requests: list[_Value] | None = None

    @model_validator(mode="after")
    def _samples_line_up(self) -> Self:
        lengths = {len(self.times), len(self.values), len(self.requests or self.times)}
        if len(lengths) > 1 or any(a > b for a, b in pairwise(self.times)):
            raise ValueError("its times must ascend, with one value each")
        return self


class StoredFilter(Stored):
    kind: LineKind
    services: tuple[str, ...]
    contains: tuple[str, ...]


class StoredRequest(Stored):
    """A request. Each kind sets only the fields that it needs."""

    source: str  # metrics, logs, or an agent and its feed's position: trace-agent/0
    what: Literal[
        "services", "overview", "outliers", "remainder", "metric-names", "promql", "alerts",
        "skipped", "count", "lines", "count-query", "records",
    ]  # fmt: skip
    span: tuple[Time, Time] = (0, 0)
    window: tuple[Time, Time] = (0, 0)
    like: tuple[SeriesName, ...] | None = None
    promql: str = ""
    filter: StoredFilter = StoredFilter(kind=LineKind.ALL, services=(), contains=())
    step: Positive = 1
    limit: Positive = 1
    services: tuple[str, ...] = ()
    sample: int | None = None
    options: tuple[tuple[str, str], ...] = ()


class StoredFailure(Stored):
    kind: Literal["source", "refused", "timeout", "other"]
    text: str  # of a timeout: whom it was waiting for
    seconds: float = Field(default=0, ge=0, le=1e9)  # the limit that a timeout ran into


class StoredAnswer(Stored):
    ask: StoredRequest
    gaps: tuple[StoredGap, ...] = ()
    failure: StoredFailure | None = None
    names: tuple[str, ...] = ()
    series: tuple[StoredSeries, ...] = ()
    counts: dict[str, list[tuple[Time, Annotated[int, Field(ge=0, lt=2**53)]]]] = {}
    lines: tuple[tuple[Time, str, str, str], ...] = ()
    query: str = ""
    records: tuple[dict[str, Any], ...] = ()
    alerts: tuple[StoredAlert, ...] = ()

    @property
    def whole(self) -> bool:
        return not (self.failure or any(gap.partial for gap in self.gaps))
