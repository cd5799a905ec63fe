"""Self-contained HTML pages: a report with its charts, and the list of stored reports."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache, cached_property
from itertools import groupby, permutations, product
from typing import TYPE_CHECKING, NamedTuple
from zoneinfo import ZoneInfo

from opsagent.domain.diagnosis import Suspect, Verdict
from opsagent.domain.evidence import Curve, Evidence
from opsagent.domain.plan import TaskRecord
from opsagent.domain.report import DryRun, Moment, PastIncident, Report
from opsagent.domain.scope import Scope
from opsagent.domain.signals import SYMPTOMS
from opsagent.render import shared
from opsagent.store.incidents import HistoryEntry
from opsagent.util.text import printable
from opsagent.util.units import DAY, HOUR, MINUTE, Span, Unit, counted, duration, quantity
from opsagent.version import __version__

if TYPE_CHECKING:
    from jinja2 import Environment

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

HEIGHT = 100
_NARROWEST, _LETTER = 220, 6.2  # pixels, of the plot and of a label's character
_MIN_GUTTER = 56

_LEADING_CHARTS = 12  # the rest come after the reasoning
_CALM_CHARTS = 6
_FACTS_A_STOP = 3

# What the pages need, and no more.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "base-uri 'none'; form-action 'none'"
)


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


class Tick(NamedTuple):
    at: float
    label: str


class Mark(NamedTuple):
    kind: str
    x: float
    label: str
    leftwards: bool  # of its line
    lane: int  # counted upwards; labels that would touch are in different lanes


class Drawing(NamedTuple):
    line: str
    dots: str  # samples with no neighbour


@dataclass(frozen=True, slots=True)
class Chart:
    drawing: Drawing
    values: list[Tick]
    times: list[Tick]
    zone: str
    marks: list[Mark]
    baseline_ends: float  # 0 where none of it is in sight
    baseline_level: float | None
    trouble: tuple[float, float] | None  # from the onset to the recovery, or to the end
    height: int = HEIGHT

    @property
    def gutter(self) -> int:
        return max(_MIN_GUTTER, round(max(len(one.label) for one in self.values) * _LETTER) + 6)


def chart_of(fact: Evidence, scope: Scope, trigger: Evidence | None, goes_on: bool) -> Chart | None:
    """None where it has no sample. While the trouble `goes_on`, a lull is not called a recovery."""
    if not (curve := fact.curve) or not (known := _known(curve)):
        return None
    span = Span(curve.start, max(curve.end, curve.start + 1))
    ticks = value_ticks(known if fact.before is None else [*known, fact.before], fact.unit)
    low, high = ticks[0][0], ticks[-1][0]

    def across(instant: float) -> float:
        return round(min(max((instant - span.start) / span.seconds, 0), 1) * 100, 2)

    change = trigger.change if trigger else None
    moments = [
        ("onset", "onset", fact.onset),
        ("change", change.kind.value if change else "", trigger.onset if trigger else None),
        ("lull", "until", fact.ended) if goes_on else ("recovery", "recovered", fact.ended),
    ]
    marks = [
        (kind, across(instant), f"{'← ' * (instant < span.start)}{name} {scope.clock(instant)}")
        for kind, name, instant in moments
        if instant is not None and instant <= span.end
    ]
    turns = [across(instant) for instant in (fact.onset, fact.ended) if instant]
    return Chart(
        drawing=_drawn(curve, low, high, [one for one in turns if 0 < one < 100]),
        values=[Tick(_down(value, low, high), label) for value, label in ticks],
        times=[Tick(across(instant), label) for instant, label in time_ticks(span, scope.zone)],
        zone=f"{datetime.fromtimestamp(span.end, scope.zone):%Z}",
        marks=_laid_out(marks),
        baseline_ends=across(min(scope.start, fact.onset or scope.start)),
        baseline_level=None if fact.before is None else _down(fact.before, low, high),
        trouble=(across(fact.onset), across(fact.ended or span.end)) if fact.onset else None,
    )


def spark_of(fact: Evidence) -> Drawing | None:
    """From zero, with headroom, so that a steady series looks steady."""
    if not fact.curve or not (known := _known(fact.curve)):
        return None
    low, high = min(0.0, *known), max(0.0, *known, 2 * min(known))
    return _drawn(fact.curve, low, high if high > low else 1.0)


def _known(curve: Curve) -> list[float]:
    return [value for value in curve.values if value is not None]


def _down(value: float, low: float, high: float) -> float:
    return round((high - value) / (high - low) * HEIGHT, 1)


def _drawn(curve: Curve, low: float, high: float, turns: Sequence[float] = ()) -> Drawing:
    line = dots = ""
    for run in _unbroken(curve, turns):
        points = " ".join(f"{x:g},{_down(value, low, high):g}" for x, value in run)
        if len(run) == 1:
            dots += f"M{points}h0"
        else:
            line += f"M{points}"
    return Drawing(line, dots)


def _unbroken(curve: Curve, turns: Sequence[float]) -> Iterator[list[tuple[float, float]]]:
    """A value stands for a stretch of time, and is drawn at its middle.

    A stretch with the onset or the recovery in it mixes two levels. The earlier one is held up to
    that turn, or the line would leave it too soon, and even before the release that caused it.
    """
    width = 100 / len(curve.values)
    for is_gap, run in groupby(enumerate(curve.values), key=lambda sample: sample[1] is None):
        points: list[tuple[float, float]] = []
        for index, value in run:
            start, end = round(index * width, 2), round((index + 1) * width, 2)
            if inside := [turn for turn in turns if start <= turn < end]:
                start = inside[0]
                points += [(start, points[-1][1])] if points else []
            points.append((round((start + end) / 2, 1), value or 0.0))
        if not is_gap:
            yield points


def _laid_out(moments: list[tuple[str, float, str]]) -> list[Mark]:
    """Tries every way to set the few labels, for one that is inside the chart, clear and low."""
    choices = [
        [Mark(*moment, side, lane) for lane in range(len(moments)) for side in (False, True)]
        for moment in moments
    ]

    def faults(marks: tuple[Mark, ...]) -> tuple[float, ...]:
        clashes = sum(_covers(one, other) for one, other in permutations(marks, 2))
        outside = sum(max(0, -left, right - 100) for left, right in map(_reach, marks))
        return outside, clashes, sum(mark.lane for mark in marks)

    return list(min(product(*choices), key=faults))


def _reach(mark: Mark) -> tuple[float, float]:
    width = (len(mark.label) + 1) * _LETTER / _NARROWEST * 100
    return (mark.x - width, mark.x) if mark.leftwards else (mark.x, mark.x + width)


def _covers(one: Mark, other: Mark) -> bool:
    """Whether its label lies on the other's label, or on the line that rises to it."""
    left, right = _reach(one)
    start, end = _reach(other) if one.lane == other.lane else (other.x, other.x)
    return one.lane <= other.lane and left < end and start < right


class EvidenceChart(NamedTuple):
    fact: Evidence
    chart: Chart | None


class PathNode(NamedTuple):
    """A service on the path."""

    name: str
    facts: list[Evidence]


class Bar(NamedTuple):
    """A task's place in the run, in percent."""

    task: TaskRecord
    left: float
    width: float


@dataclass(frozen=True)
class Page:
    report: Report

    @cached_property
    def facts(self) -> dict[str, Evidence]:
        return {fact.id: fact for fact in self.report.evidence}

    @cached_property
    def links(self) -> dict[str, str]:
        return shared.links(self.report)

    @property
    def first(self) -> Suspect | None:
        return next(iter(self.report.suspects), None)

    @property
    def title(self) -> str:
        report = self.report
        if self.first and report.verdict is Verdict.INCIDENT:
            return f"{self.first.who}: {self.first.kind.replace('-', ' ')}"
        if report.verdict is Verdict.OUT_OF_SCOPE:
            return "Not investigated"
        if not report.has_data:
            return "No data to judge from"
        return "No incident found" if report.verdict is Verdict.HEALTHY else "No clear cause"

    @property
    def lasted(self) -> str:
        """Up to the recovery, or else to the end of the window."""
        if not (self.first and self.first.onset):
            return ""
        return duration(max(0.0, (self.first.ended or self.report.scope.end) - self.first.onset))

    @cached_property
    def figures(self) -> list[EvidenceChart]:
        """Every abnormal signal, most telling first. Where all is well, a few that say so."""
        report, chain = self.report, shared.chain(self.report)
        felt_first = sorted(report.evidence, key=lambda fact: fact.signal not in SYMPTOMS)
        ordered = {fact.id: fact for fact in (*chain, *felt_first)}.values()
        facts = [fact for fact in ordered if fact.abnormal and not fact.change]
        if report.verdict is Verdict.HEALTHY or not facts:
            facts = [fact for fact in chain if fact.curve and not fact.abnormal][
                :_CALM_CHARTS
            ] + facts
        return list(map(self._figure, facts))

    @property
    def leading_figures(self) -> list[EvidenceChart]:
        return self.figures[:_LEADING_CHARTS]

    @property
    def further_figures(self) -> list[EvidenceChart]:
        return self.figures[_LEADING_CHARTS:]

    @cached_property
    def charted(self) -> set[str]:
        return {figure.fact.id for figure in self.figures if figure.chart}

    @property
    def path(self) -> list[PathNode]:
        """Callers show what they felt, and the suspect what gave it away."""
        stops = []
        for name in self.first.path if self.first else ():
            facts = [fact for fact, _ in self.figures if fact.who == name and fact.abnormal]
            is_suspect = self.first and name == self.first.who
            facts.sort(key=lambda f: (bool(f.pattern), not is_suspect and f.signal not in SYMPTOMS))
            stops.append(
                PathNode(name, [fact for fact in facts if self.shift(fact)][:_FACTS_A_STOP])
            )
        return stops

    @cached_property
    def queries(self) -> dict[str, list[Evidence]]:
        """Each once, with the evidence that it gave."""
        gave = defaultdict(list)
        for fact in self.report.evidence:
            gave[fact.query].append(fact)
        return dict(gave)

    @property
    def bars(self) -> list[Bar]:
        timed = [(task, task.offset_seconds or 0.0) for task in self.report.tasks]
        percent = (max(start + task.seconds for task, start in timed) or 1) / 100
        return [
            Bar(task, round(start / percent, 1), round(task.seconds / percent, 1))
            for task, start in timed
        ]

    def citation(self, ids: Sequence[str]) -> list[tuple[str, Evidence | None]]:
        """The pieces of 'E1, E4–E7', each with the evidence that it names."""
        pieces = re.split(r"(E\d+)", shared.citation(ids))
        return [(piece, self.facts.get(piece)) for piece in pieces if piece]

    def tone(self, moment: Moment) -> str:
        if moment.alert:
            return "alert"
        if not (facts := [self.facts[id_] for id_ in moment.evidence if id_ in self.facts]):
            return "plain"
        if any(fact.change for fact in facts):
            return "change"
        suspects = (*self.report.suspects, *self.report.elsewhere)
        if any(one.ended == moment.time and facts[0].id in one.evidence for one in suspects):
            return "recovery"
        return "onset" if moment.time < self.report.scope.end else "plain"

    @staticmethod
    def shift(fact: Evidence) -> str:
        levels = (level for level in (fact.before, fact.during) if level is not None)
        return " → ".join(dict.fromkeys(quantity(level, fact.unit) for level in levels))

    @staticmethod
    def spark(fact: Evidence) -> Drawing | None:
        return spark_of(fact)

    def _figure(self, fact: Evidence) -> EvidenceChart:
        behind = [
            one
            for one in (*self.report.suspects, *self.report.elsewhere)
            if fact.id in one.evidence or fact.who in (one.who, *one.affects)
        ]
        trigger = next((self.facts.get(one.trigger) for one in behind if one.trigger), None)
        goes_on = bool(behind) and not behind[0].ended
        return EvidenceChart(fact, chart_of(fact, self.report.scope, trigger, goes_on))


def as_html(document: Report | DryRun, outcome: PastIncident | None = None) -> str:
    if isinstance(document, DryRun):
        return _filled("plan.html", run=document, scope=document.scope)
    page, resolution = Page(document), shared.resolution(outcome)
    return _filled(
        "report.html", report=document, scope=document.scope, page=page, resolution=resolution
    )


def index_html(
    entries: Sequence[HistoryEntry], zone: ZoneInfo, waiting: int, older: str | None
) -> str:
    """Each entry links to `reports/ID.html` and `reports/ID.json`, relative to the page.

    `waiting` alerts have no report yet, and `older` is the address of the next page.
    """
    rows = [(one, datetime.fromtimestamp(one.began, zone)) for one in entries]
    return _filled("index.html", rows=rows, zone=zone.key, waiting=waiting, older=older)


def _filled(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("opsagent.render"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.globals.update(
        policy=CONTENT_SECURITY_POLICY, version=__version__, shared=shared, counted=counted
    )
    return environment


def _shown(value: object) -> object:
    """Escaping leaves in the characters that reorder or hide text."""
    is_text = isinstance(value, str) and not hasattr(value, "__html__")
    return printable(str(value)) if is_text else value
