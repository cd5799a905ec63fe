"""The query role: measures what was asked for, and gives it with its query."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise

from pydantic import BaseModel, Field

from opsagent.agents.tool_loop import fitted
from opsagent.conversation.query_parse import (
    MAX_ROWS,
    QueryRequest,
    QueryWords,
    dated,
    followed,
    locate,
    located,
    request_of,
    says,
    split_literals,
    take_places,
    with_recent_length,
)
from opsagent.conversation.state import (
    CurrentSubject,
    Handoff,
    ModelHandoff,
    ResolvedScope,
    RoleReply,
    RoleTool,
    Turn,
)
from opsagent.domain.answer import (
    CHART_CELLS,
    OF_LOGS,
    Citation,
    Figure,
    FigureRequest,
    Measurement,
    Outcome,
    Over,
    Part,
    Quantity,
    Role,
    ShownLine,
)
from opsagent.domain.events import Context
from opsagent.domain.evidence import Curve
from opsagent.domain.logs import LineFilter, LineKind, LineRequest
from opsagent.domain.signals import Series
from opsagent.errors import QueryRefusedError, SourceError, ToolRefusedError
from opsagent.sources.in_memory import curve_of
from opsagent.sources.protocols import LogSource
from opsagent.timeparse.parse import without_times
from opsagent.util.text import one_line
from opsagent.util.units import Span, Unit, counted, listed, round_step

ALL_SERVICES = "all services"
_KINDS = {
    Quantity.LINES: (LineKind.ALL, "lines of any level"),
    Quantity.ERROR_LINES: (LineKind.ERROR, "lines whose own level is error or worse, or a 5xx"),
    Quantity.TROUBLE_LINES: (LineKind.TROUBLE, "warnings, errors and lines naming an exception"),
}
_FEW_LINES, _MAX_LINES = 500, 5000  # to fetch, for the last ones among them
_MAX_LINE_LENGTH = 300

_ROWS_UNASKED = 10

# A chart's first and last cells may be empty without any data being lost.
_WHOLE_SHARE = 0.9

_MAX_SERIES = 10

_WHICH = (
    "Which number do you want? I can measure latency (p50, p99, mean), error rate, requests, "
    "traffic, CPU, memory, pool use, disk use, lag and restarts, and count or show log lines. "
    "Put text to look for in quotes."
)


def count_lines(
    quantity: Quantity, request: QueryRequest, at: ResolvedScope, context: Context
) -> Measurement:
    """With no service named and no ranking, the one figure is the total."""
    logs, window = at.sources.logs, request.window
    assert logs
    kind, definition = _KINDS[quantity]
    # With every service listed, a loud source counts them and does not estimate.
    services = _affordable(logs, request, request.services or tuple(at.names.known), context)
    wanted = LineFilter(kind, services, request.contains)
    steps = _counts(logs, wanted, window, context)
    texts = " and ".join(f'"{one_line(text, 80)}"' for text in request.contains)

    def figure(name: str, own: tuple[str, ...], counts: Counter[int]) -> Figure:
        query = logs.count_query(LineFilter(kind, own, request.contains), int(window.seconds))
        is_logql = query.startswith("sum by")
        return Figure(
            service=name,
            measure=f"{quantity} with {texts}" if texts else str(quantity),
            value=counts.total(),
            unit=Unit.COUNT,
            definition=f"a count of {definition}" + ", with that exact text and case" * bool(texts),
            query=f"sum({query})" if is_logql and not request.top else query,
            at=window.end if is_logql else None,
            curve=_curve(counts, window),
        )

    if request.services:
        # None of a kind is zero only for a service that logged at all.
        logging = [
            one for one in services if one in steps or _logged(logs, (one,), window, context)
        ]
        figures = [figure(one, (one,), steps.get(one, Counter())) for one in logging]
    elif request.top and steps:
        figures = [figure(name, services, counts) for name, counts in steps.items()]
    elif steps or _logged(logs, services, window, context):
        name = ALL_SERVICES if len(services) == len(at.names.known) else listed(list(services))
        figures = [figure(name, services, sum(steps.values(), Counter()))]
    else:
        figures = []
    lines = _last_lines(logs, wanted, request, steps, context) if request.shown and steps else ()
    return Measurement(start=window.start, end=window.end, figures=tuple(figures), lines=lines)


def _affordable(
    logs: LogSource, request: QueryRequest, services: tuple[str, ...], context: Context
) -> tuple[str, ...]:
    skipped = set(logs.fit_budget(request.window, request.services, context))
    if left_out := [one for one in services if one in skipped]:
        problem = f"The logs of {listed(left_out)} do not fit the scan budget."
        fix = "Raise OPSAGENT_LOKI_SCAN_BUDGET, or ask about a shorter window."
        if len(left_out) == len(services):
            raise SourceError(problem, fix)
        context.note_gap(f"{problem} {fix}", partial=True)
    return tuple(one for one in services if one not in skipped)


def _step(window: Span) -> int:
    return round_step(window.seconds / CHART_CELLS)


def _counts(
    logs: LogSource, wanted: LineFilter, window: Span, context: Context
) -> dict[str, Counter[int]]:
    """A source counts whole steps, so the ragged ends of the window get finer ones."""
    start, end, step = int(window.start), int(window.end), _step(window)
    cuts = {start, end, -(-start // step) * step, end // step * step}
    found: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for first, last in pairwise(sorted(cut for cut in cuts if start <= cut <= end)):
        [counts] = logs.count(Span(first, last), math.gcd(first, last, step), [wanted], context)
        for service, steps in counts.by_service.items():
            found[service].update(steps)
    return {service: steps for service, steps in found.items() if steps.total()}


def _curve(counts: Counter[int], window: Span) -> Curve:
    step = _step(window)
    first = int(window.start) // step
    cells = [0.0] * (math.ceil(window.end / step) - first)
    for time, lines in counts.items():
        cells[min(len(cells) - 1, max(0, time // step - first))] += lines
    return Curve(start=first * step, end=(first + len(cells)) * step, values=tuple(cells))


def _logged(logs: LogSource, services: tuple[str, ...], window: Span, context: Context) -> bool:
    return any(logs.read([LineRequest(window, LineFilter(services=services), 1)], context))


def _last_lines(
    logs: LogSource,
    wanted: LineFilter,
    request: QueryRequest,
    steps: dict[str, Counter[int]],
    context: Context,
) -> tuple[ShownLine, ...]:
    """A source gives the earliest lines, so the counts say where the last ones begin."""
    most, span, later = min(request.shown or 0, MAX_ROWS), request.window, 0
    while True:
        counts = sum(steps.values(), Counter[int]())
        times = sorted(counts)
        while len(times) > 1 and later + counts[times[-1]] < most:
            later += counts[times.pop()]
        if not times:
            break
        narrower = Span(times[-1], min(span.end, times[-1] + _step(span)))
        is_finest, span = narrower.seconds <= 1 or narrower == span, narrower
        if is_finest or counts[times[-1]] <= _FEW_LINES:
            break
        steps = _counts(logs, wanted, span, context)
    [lines] = logs.read([LineRequest(Span(span.start, request.end), wanted, _MAX_LINES)], context)
    if len(lines) == _MAX_LINES:
        context.note_gap(f"Over {_MAX_LINES:,} lines share one second; later ones were not read.")
    return tuple(
        ShownLine(time=line.time, service=line.service, text=one_line(line.text, _MAX_LINE_LENGTH))
        for line in lines[-most:]
    )


@dataclass
class QueryResults:
    request: QueryRequest
    at: ResolvedScope
    context: Context
    measurements: list[Measurement] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def gather(self) -> "QueryResults":
        request = self.request
        for wanted in request.wanted:
            if not (found := self._measure(wanted)):
                continue
            self._note_missing(wanted, found.figures)
            is_table = request.top or not (request.services or wanted.quantity in OF_LOGS)
            if found.figures:
                self._keep(self._ranked(found) if is_table and len(found.figures) > 1 else found)
        return self

    def _measure(self, wanted: FigureRequest) -> Measurement | None:
        request, sources = self.request, self.at.sources
        is_of_logs = wanted.quantity in OF_LOGS
        if sources.figures and not is_of_logs:
            figures = sources.figures.figures(
                wanted, request.services, request.window, self.context
            )
            return Measurement(start=request.start, end=request.end, figures=tuple(figures))
        if sources.logs and is_of_logs:
            return count_lines(wanted.quantity, request, self.at, self.context)
        if sources.logs and wanted.quantity is Quantity.ERRORS:
            return count_lines(Quantity.ERROR_LINES, request, self.at, self.context)
        kind, flag = ("logs", "--loki") if is_of_logs else ("metrics", "--prometheus")
        self.remarks.append(
            f"There are no {kind} to read {wanted.name} from. Give {flag} or --from."
        )
        return None

    def _keep(self, found: Measurement) -> None:
        """Figures that are not ranked share one chart."""
        last = self.measurements[-1] if self.measurements else None
        if last and not (last.ranked or found.ranked):
            joined = {"figures": last.figures + found.figures, "lines": last.lines + found.lines}
            self.measurements[-1] = last.model_copy(update=joined)
        else:
            self.measurements.append(found)

    def _ranked(self, found: Measurement) -> Measurement:
        [(unit, _)] = Counter(figure.unit for figure in found.figures).most_common(1)
        if others := sorted({one.service for one in found.figures if one.unit is not unit}):
            self.remarks.append(f"Not ranked, as measured in another unit: {listed(others)}.")
        sign = 1 if self.request.ascending else -1
        rows = [figure for figure in found.figures if figure.unit is unit]
        rows.sort(key=lambda figure: (sign * figure.value, figure.service))
        most = self.request.top or _ROWS_UNASKED
        if len(rows) > most and self.request.top in (None, MAX_ROWS):
            self.remarks.append(f"These are {most} of {len(rows)}. Name a service for its own.")
        return found.model_copy(update={"figures": tuple(rows[:most]), "ranked": True})

    def _note_missing(self, wanted: FigureRequest, figures: tuple[Figure, ...]) -> None:
        request, source = self.request, self.at.sources.figures
        missing = [one for one in request.services if one not in {f.service for f in figures}]
        if not missing and figures:
            return
        what = "log lines" if wanted.quantity in OF_LOGS else f"data on {wanted.name}"
        whose = listed(missing) if missing else "any service"
        remark = f"There {'are' if wanted.quantity in OF_LOGS else 'is'} no {what} for {whose}"
        remark += " in that window."
        if wanted.statistic and source:
            other = source.figures(
                FigureRequest(quantity=wanted.quantity), missing, request.window, self.context
            )
            if measures := sorted({figure.measure for figure in other}):
                remark += f" The source has {listed(measures)}."
        self.remarks.append(remark)


def told(
    measurements: Sequence[Measurement], remarks: list[str], window: Span, at: ResolvedScope
) -> str:
    lines = [line for one in measurements for line in _sentences(one, at)]
    simulated = " Simulated data." * at.sources.simulated
    return "\n".join([*lines, *remarks, f"Window: {at.scope.describe(window)}.{simulated}"])


def citations(measurements: Sequence[Measurement]) -> tuple[Citation, ...]:
    by_query: dict[str, list[Figure]] = {}
    for figure in (figure for one in measurements for figure in one.figures if figure.query):
        by_query.setdefault(figure.query, []).append(figure)
    return tuple(
        Citation(
            kind="query",
            text=f"{own[0].measure} {'by service' if own[1:] else 'of ' + own[0].service}",
            query=query,
        )
        for query, own in by_query.items()
    )


def _sentences(measurement: Measurement, at: ResolvedScope) -> Iterator[str]:
    figures = measurement.figures
    if measurement.ranked:
        alike = len({figure.measure for figure in figures}) == 1
        rows = (f"{f.service} {f.amount}" + f" ({f.measure})" * (not alike) for f in figures)
        yield f"By {figures[0].measure}: {', '.join(rows)}."
    else:
        for one in figures:
            yield f"{one.service}, {one.measure}: {one.amount}{_coverage(one)}."
    by_definition: dict[str, dict[str, None]] = {}
    for figure in figures:
        by_definition.setdefault(figure.definition, {})[figure.measure] = None
    for definition, measures in by_definition.items():
        yield f"{', '.join(measures) if len(by_definition) > 1 else 'Definition'}: {definition}."
    if measurement.lines:
        yield f"The last {len(measurement.lines)}:"
    for line in measurement.lines:
        moment = datetime.fromtimestamp(line.time, at.scope.zone)
        yield f"  {moment:%d %b %H:%M:%S} {line.service}: {line.text}"


def _coverage(figure: Figure) -> str:
    cells = figure.curve.values if figure.curve else ()
    share = sum(value is not None for value in cells) / len(cells) if cells else 1
    return f" (it has data for about {share:.0%} of the window)" if share < _WHOLE_SHARE else ""


class ModelRequest(ModelHandoff):
    quantities: list[Quantity] = Field(default_factory=list)
    percentile: float | None = Field(default=None, ge=1, le=99.99)
    over: Over = Over.WHOLE
    services: list[str] = Field(default_factory=list)
    top: int | None = Field(default=None, ge=1, le=MAX_ROWS)
    promql: str | None = None


class NamePart(BaseModel):
    contains: str = Field(default="", max_length=100)


class PromqlTrial(BaseModel):
    promql: str


@dataclass(frozen=True)
class QueryModel:
    turn: Turn
    at: ResolvedScope
    window: Span

    def fill(self, services: tuple[str, ...]) -> ModelRequest | None:
        if not (voice := self.turn.voice):
            return None
        known = fitted(self.at.names.known, voice.room // 2)
        text = f"Services: {', '.join(known)}\nIf none is named: {', '.join(services) or 'all'}"
        text += f"\nThe window is {self.window.seconds:.0f}s long."
        tools = [
            RoleTool("find_metric_names", "Metric names with this part.", NamePart, self._names),
            RoleTool("try_promql", "The series that a query gives.", PromqlTrial, self._try),
        ]
        return voice.consult(
            self.turn.question, text, ModelRequest, tools * bool(self.at.sources.promql)
        )

    def measure(self, promql: str) -> Measurement | None:
        """None, and a gap, where the query is refused."""
        try:
            found = self._evaluate(promql)
        except (ToolRefusedError, QueryRefusedError) as refusal:
            self.turn.context.note_gap(f"The model's query was not run: {refusal.problem}")
            return None
        figures = sorted(map(self._figure, found), key=lambda figure: -figure.value)
        if len(figures) > _MAX_SERIES:
            self.turn.context.note_gap(f"Showing {_MAX_SERIES} of {len(figures)} series.")
        return Measurement(
            start=self.window.start,
            end=self.window.end,
            figures=tuple(figures[:_MAX_SERIES]),
            model_written=True,
        )

    def _figure(self, series: Series) -> Figure:
        labels = one_line(", ".join(f"{k}={v}" for k, v in series.labels.items()), 120)
        return Figure(
            service=series.service,
            measure=f"value of {{{labels}}}" if labels else "value",
            value=float(series.values[-1]),
            unit=Unit.UNKNOWN,
            definition="the last value in the window of a model-written query, run as written "
            "and with no --label; check that it is what you asked",
            query=series.query,
            at=float(series.times[-1]),
            curve=curve_of(series.times, series.values, self.window, series.step),
        )

    def _evaluate(self, promql: str) -> list[Series]:
        if not self.at.sources.promql:
            raise ToolRefusedError("These sources take no PromQL.")
        return self.at.sources.promql.evaluate(promql, self.window, self.turn.context)

    def _names(self, asked: NamePart) -> list[str]:
        assert self.at.sources.metrics
        names = self.at.sources.metrics.metric_names(self.window, self.turn.context)
        return sorted(name for name in names if asked.contains.lower() in name.lower())

    def _try(self, asked: PromqlTrial) -> list[str]:
        found = self._evaluate(asked.promql)
        shown = (one_line(str(dict(series.labels)), 200) for series in found[:_MAX_SERIES])
        return [counted(len(found), "series", "series"), *shown]


def play(turn: Turn) -> RoleReply:
    text, contains = split_literals(turn.question)
    for mark, role in (("why", Role.INVESTIGATOR), ("definition", Role.KNOWLEDGE)):
        if says(mark, text):
            return _handed(turn, Handoff(to=role, question=turn.question[:500]))
    text = with_recent_length(text)
    last = followed(turn, text)
    text = dated(turn, text, last)
    at = locate(turn, text, last)
    words = QueryWords(without_times(text)).read(at.names, bool(contains))
    take_places(words, text, at, turn.bench.settings.context)
    return _QueryTurn(turn, at, text, words, contains, last).reply()


def _handed(turn: Turn, handoff: Handoff) -> RoleReply:
    return RoleReply(
        Part(role=Role.QUERY, question=turn.question, outcome=Outcome.HANDED_OFF), handoff
    )


@dataclass
class _QueryTurn:
    turn: Turn
    at: ResolvedScope
    text: str
    words: QueryWords
    contains: tuple[str, ...]
    last: QueryRequest | None
    remarks: list[str] = field(default_factory=list)
    by_model: bool = False

    @property
    def request(self) -> QueryRequest:
        return request_of(self.turn, self.text, self.words, self.contains, self.at, self.last)

    def reply(self) -> RoleReply:
        words, names = self.words, self.at.names
        if not names.known:
            self.at.check_sources(self.turn.context)
            return self._tell([], ["No service has data in that window."])
        strangers = names.unknown_in(without_times(self.text))
        if strangers and not words.services:
            return self._no_such_service(strangers[0])
        if reply := self._where_or_when():
            return reply
        is_unclear = words.narrower or not self.request.wanted or self._may_name_another()
        if is_unclear and self.turn.voice and (reply := self._consult()):
            return reply
        if words.narrower:
            return self._say(
                Outcome.NOT_COVERED,
                f'I measure whole services, and cannot apply "{one_line(words.narrower, 60)}". '
                "Ask without it; with Prometheus, a model can write such a query.",
            )
        if not self.request.wanted:
            return self._say(Outcome.ASKED_BACK, _WHICH, is_open=bool(words.services))
        if self._may_name_another():
            return self._no_such_service(" ".join(words.unread))
        if words.unread:
            unread = listed([f'"{one_line(word, 40)}"' for word in words.unread])
            self.remarks.append(f"Left out, as no service or signal that I know: {unread}.")
        if says("comparing", self.text):
            self.remarks.append('This is one window. For the other, ask "what about" and its time.')
        found = QueryResults(self.request, self.at, self.turn.context).gather()
        return self._tell(found.measurements, found.remarks)

    def _may_name_another(self) -> bool:
        """Then the service that was last talked about must not answer for it."""
        return bool(self.words.unread and not (self.words.services or self.words.top))

    def _consult(self) -> RoleReply | None:

        helper = QueryModel(self.turn, self.at, self.request.window)
        if not (filled := helper.fill(self.request.services)):
            return None
        if filled.handoff and filled.handoff.to is not Role.QUERY and not self.request.wanted:
            return _handed(self.turn, filled.handoff)
        if filled.promql and (measurement := helper.measure(filled.promql)):
            self.by_model = True
            if measurement.figures:
                return self._tell([measurement], [])
            return self._tell([], ["The model's query gave no data in that window."])
        return self._adopt(filled)

    def _adopt(self, filled: "ModelRequest") -> RoleReply | None:
        """A model may translate a name, but not put a service in the place of an unknown one."""
        words, names = self.words, self.at.names
        unread = " ".join(words.unread)
        for name in (one for one in filled.services if not names.resolve(one)):
            if name and name.lower() in unread:
                return self._no_such_service(name)
        services = [found for name in filled.services for found in names.resolve(name)]
        translated = services if not (words.services or unread.isascii()) else []
        adds_signal = bool(filled.quantities and not words.quantities)
        if adds_signal:
            words.quantities, words.overs = filled.quantities, [filled.over]
            words.statistics = [f"p{filled.percentile:g}"] if filled.percentile else []
            words.top = words.top or filled.top
        if adds_signal or translated:
            words.services, words.unread, self.by_model = words.services or translated, [], True
            what = listed([one.name for one in self.request.wanted]) or "a number"
            whose = listed(list(self.request.services)) or "all services"
            self.remarks.append(f"The model read the question as: {what} of {whose}.")
        return None

    def _where_or_when(self) -> RoleReply | None:
        """The number of another place or time would be taken for the one that was asked for."""
        request = self.request
        if request.places and not located(request.services, request.places, self.at):
            place = one_line(" ".join(request.places), 60)
            return self._say(
                Outcome.NOT_COVERED,
                f'No label puts {listed(list(request.services)) or "any service"} in "{place}". '
                "Ask again without the place, or choose it with --context, --namespace or --label.",
            )
        if (event := says("event", self.text)) and without_times(self.text) == self.text:
            text = f'When is "{event[0]}"? Give the time, as in "from 21:00 to 22:00".'
            return self._say(Outcome.ASKED_BACK, text, is_open=True)
        return None

    def _no_such_service(self, name: str) -> RoleReply:
        text = f'No service called "{one_line(name, 60)}" has data in that window.'
        text += f" The nearest: {listed(self.at.names.nearest(name))}. Which do you mean?"
        return self._say(Outcome.ASKED_BACK, text, is_open=True)

    def _say(self, outcome: Outcome, text: str, *, is_open: bool = False) -> RoleReply:
        part = Part(role=Role.QUERY, question=self.turn.question, outcome=outcome, text=text)
        return RoleReply(part, note=self.request.model_copy(update={"is_open": is_open}))

    def _tell(self, measurements: Sequence[Measurement], remarks: list[str]) -> RoleReply:
        request = self.request
        part = Part(
            role=Role.QUERY,
            question=self.turn.question,
            outcome=Outcome.ANSWERED if measurements else Outcome.NOT_COVERED,
            text=told(measurements, remarks + self.remarks, request.window, self.at),
            by_model=self.by_model,
            citations=citations(measurements),
            measurements=tuple(measurements),
        )
        leader = [one.figures[0].service for one in measurements if one.ranked and request.top][:1]
        services, subject = tuple(leader) or request.services, self.turn.focus.subject
        # A number about the service under investigation does not change what "this" is.
        about = subject if services and set(services) <= set(subject.services) else CurrentSubject()
        changes = {"services": services, "start": request.start, "end": request.end}
        return RoleReply(part, note=request, subject=about.model_copy(update=changes))
