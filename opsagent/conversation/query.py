"""The query role: measures what was asked for, and gives it with its query."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from pydantic import BaseModel, Field

from opsagent.agents.briefing import lines_that_fit
from opsagent.conversation.query_logs import count_lines
from opsagent.conversation.query_parse import (
    MAX_ROWS,
    QueryRequest,
    QueryWords,
    build_request,
    find_mark,
    request_to_continue,
    resolve_scope,
    services_in_places,
    split_literals,
    take_places,
    with_implied_day,
    with_recent_length,
)
from opsagent.conversation.state import (
    MAX_HANDOFF_LENGTH,
    CurrentSubject,
    Handoff,
    ModelHandoff,
    ResolvedScope,
    RoleReply,
    RoleTool,
    Turn,
)
from opsagent.domain.answer import (
    LOG_QUANTITIES,
    Aggregation,
    Citation,
    Figure,
    FigureRequest,
    Measurement,
    Outcome,
    Part,
    Quantity,
    Role,
)
from opsagent.domain.events import Context
from opsagent.domain.signals import Series
from opsagent.errors import QueryRefusedError, ToolRefusedError
from opsagent.sources.in_memory import curve_of
from opsagent.timeparse.parse import without_times
from opsagent.util.text import one_line
from opsagent.util.units import Span, Unit, counted, listed

_DEFAULT_TABLE_ROWS = 10

# A chart's first and last cells may be empty without any data being lost.
_MIN_FULL_COVERAGE = 0.9

_MAX_SERIES = 10

_WHICH_NUMBER = (
    "Which number do you want? I can measure latency (p50, p99, mean), error rate, requests, "
    "traffic, CPU, memory, pool use, disk use, lag and restarts, and count or show log lines. "
    "Put text to look for in quotes."
)


def respond(turn: Turn) -> RoleReply:
    text, contains = split_literals(turn.question)
    for pattern, role in (("why", Role.INVESTIGATOR), ("definition", Role.KNOWLEDGE)):
        if find_mark(pattern, text):
            return _hand_off(turn, Handoff(to=role, question=turn.question[:MAX_HANDOFF_LENGTH]))
    text = with_recent_length(text)
    last = request_to_continue(turn, text)
    text = with_implied_day(turn, text, last)
    resolved = resolve_scope(turn, text, last)
    words = QueryWords(without_times(text)).read(resolved.names, bool(contains))
    take_places(words, text, resolved, turn.backend.settings.context)
    return _QueryTurn(turn, resolved, text, words, contains, last).reply()


def _hand_off(turn: Turn, handoff: Handoff) -> RoleReply:
    return RoleReply(
        Part(role=Role.QUERY, question=turn.question, outcome=Outcome.HANDED_OFF), handoff
    )


class ModelRequest(ModelHandoff):
    """The model's reading of a question: a request, or PromQL. It never gives a number."""

    quantities: list[Quantity] = Field(default_factory=list)
    percentile: float | None = Field(default=None, ge=1, le=99.99)
    over: Aggregation = Aggregation.WHOLE
    services: list[str] = Field(default_factory=list)
    top: int | None = Field(default=None, ge=1, le=MAX_ROWS)
    promql: str | None = None


class _MetricNameSearch(BaseModel):
    contains: str = Field(default="", max_length=100)


class _PromqlTrial(BaseModel):
    promql: str


@dataclass
class _QueryTurn:
    """Answers one question: measures it, asks back, or hands it to another role."""

    turn: Turn
    resolved: ResolvedScope
    text: str
    words: QueryWords
    contains: tuple[str, ...]
    last: QueryRequest | None
    remarks: list[str] = field(default_factory=list)
    by_model: bool = False

    @property
    def request(self) -> QueryRequest:
        return build_request(
            self.turn, self.text, self.words, self.contains, self.resolved, self.last
        )

    def reply(self) -> RoleReply:
        words, names = self.words, self.resolved.names
        if not names.known:
            self.resolved.check_sources(self.turn.context)
            return self._answer([], ["No service has data in that window."])
        unknown = names.unknown_in(without_times(self.text))
        if unknown and not words.services:
            return self._no_such_service(unknown[0])
        if reply := self._reject_place_or_time():
            return reply
        is_unclear = words.narrower or not self.request.wanted or self._may_name_another()
        if is_unclear and self.turn.role_model and (reply := self._ask_model()):
            return reply
        if words.narrower:
            return self._text_reply(
                Outcome.NOT_COVERED,
                f'I measure whole services, and cannot apply "{one_line(words.narrower, 60)}". '
                "Ask without it; with Prometheus, a model can write such a query.",
            )
        if not self.request.wanted:
            return self._text_reply(Outcome.ASKED_BACK, _WHICH_NUMBER, is_open=bool(words.services))
        if self._may_name_another():
            return self._no_such_service(" ".join(words.unread))
        if words.unread:
            unread = listed([f'"{one_line(word, 40)}"' for word in words.unread])
            self.remarks.append(f"Left out, as no service or signal that I know: {unread}.")
        if find_mark("comparing", self.text):
            self.remarks.append('This is one window. For the other, ask "what about" and its time.')
        results = _QueryResults(self.request, self.resolved, self.turn.context).gather()
        return self._answer(results.measurements, results.remarks)

    def _may_name_another(self) -> bool:
        """Tell whether an unknown word may name a service. If so, do not assume the last one."""
        return bool(self.words.unread and not (self.words.services or self.words.top))

    def _ask_model(self) -> RoleReply | None:
        model = _QueryModel(self.turn, self.resolved, self.request.window)
        if not (parsed := model.read_request(self.request.services)):
            return None
        if parsed.handoff and parsed.handoff.to is not Role.QUERY and not self.request.wanted:
            return _hand_off(self.turn, parsed.handoff)
        if parsed.promql and (measurement := model.measure(parsed.promql)):
            self.by_model = True
            if measurement.figures:
                return self._answer([measurement], [])
            return self._answer([], ["The model's query gave no data in that window."])
        return self._apply_model_request(parsed)

    def _apply_model_request(self, parsed: ModelRequest) -> RoleReply | None:
        """Use the model's reading. It may translate a name, but not replace an unknown one."""
        words, names = self.words, self.resolved.names
        unread = " ".join(words.unread)
        for name in (name for name in parsed.services if not names.resolve(name)):
            if name and name.lower() in unread:
                return self._no_such_service(name)
        services = [match for name in parsed.services for match in names.resolve(name)]
        translated = services if not (words.services or unread.isascii()) else []
        adds_signal = bool(parsed.quantities and not words.quantities)
        if adds_signal:
            words.quantities, words.overs = parsed.quantities, [parsed.over]
            words.statistics = [f"p{parsed.percentile:g}"] if parsed.percentile else []
            words.top = words.top or parsed.top
        if adds_signal or translated:
            words.services, words.unread, self.by_model = words.services or translated, [], True
            what = listed([wanted.name for wanted in self.request.wanted]) or "a number"
            service_names = listed(list(self.request.services)) or "all services"
            self.remarks.append(f"The model read the question as: {what} of {service_names}.")
        return None

    def _reject_place_or_time(self) -> RoleReply | None:
        """Decline an unknown place or time, as a number from another one would mislead."""
        request = self.request
        if request.places and not services_in_places(
            request.services, request.places, self.resolved
        ):
            place = one_line(" ".join(request.places), 60)
            return self._text_reply(
                Outcome.NOT_COVERED,
                f'No label puts {listed(list(request.services)) or "any service"} in "{place}". '
                "Ask again without the place, or choose it with --context, --namespace or --label.",
            )
        if (event := find_mark("event", self.text)) and without_times(self.text) == self.text:
            text = f'When is "{event[0]}"? Give the time, as in "from 21:00 to 22:00".'
            return self._text_reply(Outcome.ASKED_BACK, text, is_open=True)
        return None

    def _no_such_service(self, name: str) -> RoleReply:
        text = f'No service called "{one_line(name, 60)}" has data in that window.'
        text += f" The nearest: {listed(self.resolved.names.nearest(name))}. Which do you mean?"
        return self._text_reply(Outcome.ASKED_BACK, text, is_open=True)

    def _text_reply(self, outcome: Outcome, text: str, *, is_open: bool = False) -> RoleReply:
        part = Part(role=Role.QUERY, question=self.turn.question, outcome=outcome, text=text)
        return RoleReply(part, note=self.request.model_copy(update={"is_open": is_open}))

    def _answer(self, measurements: Sequence[Measurement], remarks: list[str]) -> RoleReply:
        request = self.request
        part = Part(
            role=Role.QUERY,
            question=self.turn.question,
            outcome=Outcome.ANSWERED if measurements else Outcome.NOT_COVERED,
            text=_answer_text(measurements, remarks + self.remarks, request.window, self.resolved),
            by_model=self.by_model,
            citations=_citations(measurements),
            measurements=tuple(measurements),
        )
        leader = [item.figures[0].service for item in measurements if item.ranked and request.top][
            :1
        ]
        services, subject = tuple(leader) or request.services, self.turn.focus.subject
        # Asking about the service under investigation keeps the subject's kind and incident.
        about = subject if services and set(services) <= set(subject.services) else CurrentSubject()
        changes = {"services": services, "start": request.start, "end": request.end}
        return RoleReply(part, note=request, subject=about.model_copy(update=changes))


@dataclass
class _QueryResults:
    request: QueryRequest
    resolved: ResolvedScope
    context: Context
    measurements: list[Measurement] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def gather(self) -> "_QueryResults":
        request = self.request
        for wanted in request.wanted:
            if not (measured := self._measure(wanted)):
                continue
            self._note_missing(wanted, measured.figures)
            is_table = request.top or not (request.services or wanted.quantity in LOG_QUANTITIES)
            if measured.figures:
                self._add(
                    self._ranked(measured) if is_table and len(measured.figures) > 1 else measured
                )
        return self

    def _measure(self, wanted: FigureRequest) -> Measurement | None:
        request, sources = self.request, self.resolved.sources
        is_of_logs = wanted.quantity in LOG_QUANTITIES
        if sources.figures and not is_of_logs:
            figures = sources.figures.figures(
                wanted, request.services, request.window, self.context
            )
            return Measurement(start=request.start, end=request.end, figures=tuple(figures))
        if sources.logs and is_of_logs:
            return count_lines(wanted.quantity, request, self.resolved, self.context)
        if sources.logs and wanted.quantity is Quantity.ERRORS:
            return count_lines(Quantity.ERROR_LINES, request, self.resolved, self.context)
        kind, flag = ("logs", "--loki") if is_of_logs else ("metrics", "--prometheus")
        self.remarks.append(
            f"There are no {kind} to read {wanted.name} from. Give {flag} or --from."
        )
        return None

    def _add(self, new: Measurement) -> None:
        """Add a measurement. Figures that are not ranked share one chart."""
        last = self.measurements[-1] if self.measurements else None
        if last and not (last.ranked or new.ranked):
            joined = {"figures": last.figures + new.figures, "lines": last.lines + new.lines}
            self.measurements[-1] = last.model_copy(update=joined)
        else:
            self.measurements.append(new)

    def _ranked(self, measured: Measurement) -> Measurement:
        [(unit, _)] = Counter(figure.unit for figure in measured.figures).most_common(1)
        if others := sorted(
            {figure.service for figure in measured.figures if figure.unit is not unit}
        ):
            self.remarks.append(f"Not ranked, as measured in another unit: {listed(others)}.")
        sign = 1 if self.request.ascending else -1
        rows = [figure for figure in measured.figures if figure.unit is unit]
        rows.sort(key=lambda figure: (sign * figure.value, figure.service))
        limit = self.request.top or _DEFAULT_TABLE_ROWS
        if len(rows) > limit and self.request.top in (None, MAX_ROWS):
            self.remarks.append(
                f"These are {limit} of {len(rows)}. Name a service to get its number."
            )
        return measured.model_copy(update={"figures": tuple(rows[:limit]), "ranked": True})

    def _note_missing(self, wanted: FigureRequest, figures: tuple[Figure, ...]) -> None:
        request, source = self.request, self.resolved.sources.figures
        missing = [name for name in request.services if name not in {f.service for f in figures}]
        if not missing and figures:
            return
        what = "log lines" if wanted.quantity in LOG_QUANTITIES else f"data on {wanted.name}"
        services = listed(missing) if missing else "any service"
        remark = (
            f"There {'are' if wanted.quantity in LOG_QUANTITIES else 'is'} no {what} for {services}"
        )
        remark += " in that window."
        if wanted.statistic and source:
            other = source.figures(
                FigureRequest(quantity=wanted.quantity), missing, request.window, self.context
            )
            if measures := sorted({figure.measure for figure in other}):
                remark += f" The source has {listed(measures)}."
        self.remarks.append(remark)


@dataclass(frozen=True)
class _QueryModel:
    """Asks the model to read a question that the rules could not, and runs its PromQL."""

    turn: Turn
    resolved: ResolvedScope
    window: Span

    def read_request(self, services: tuple[str, ...]) -> ModelRequest | None:
        if not (role_model := self.turn.role_model):
            return None
        known = lines_that_fit(self.resolved.names.known, role_model.max_prompt_tokens // 2)
        text = f"Services: {', '.join(known)}\nIf none is named: {', '.join(services) or 'all'}"
        text += f"\nThe window is {self.window.seconds:.0f}s long."
        tools = [
            RoleTool(
                "find_metric_names",
                "Metric names with this part.",
                _MetricNameSearch,
                self._metric_names,
            ),
            RoleTool(
                "try_promql", "The series that a query gives.", _PromqlTrial, self._try_promql
            ),
        ]
        return role_model.consult(
            self.turn.question, text, ModelRequest, tools * bool(self.resolved.sources.promql)
        )

    def measure(self, promql: str) -> Measurement | None:
        """Run the model's query. If it is refused, note a gap and return None."""
        try:
            series = self._evaluate(promql)
        except (ToolRefusedError, QueryRefusedError) as refusal:
            self.turn.context.note_gap(f"The model's query was not run: {refusal.problem}")
            return None
        figures = sorted(map(self._figure, series), key=lambda figure: -figure.value)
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
        if not self.resolved.sources.promql:
            raise ToolRefusedError("These sources take no PromQL.")
        return self.resolved.sources.promql.evaluate(promql, self.window, self.turn.context)

    def _metric_names(self, arguments: _MetricNameSearch) -> list[str]:
        assert self.resolved.sources.metrics
        names = self.resolved.sources.metrics.metric_names(self.window, self.turn.context)
        return sorted(name for name in names if arguments.contains.lower() in name.lower())

    def _try_promql(self, arguments: _PromqlTrial) -> list[str]:
        result = self._evaluate(arguments.promql)
        shown = (one_line(str(dict(series.labels)), 200) for series in result[:_MAX_SERIES])
        return [counted(len(result), "series", "series"), *shown]


def _answer_text(
    measurements: Sequence[Measurement], remarks: list[str], window: Span, resolved: ResolvedScope
) -> str:
    """Write the answer. Every number in it comes from code, and none from a model."""
    lines = [line for item in measurements for line in _sentences(item, resolved)]
    simulated = " Simulated data." * resolved.sources.simulated
    return "\n".join([*lines, *remarks, f"Window: {resolved.scope.describe(window)}.{simulated}"])


def _citations(measurements: Sequence[Measurement]) -> tuple[Citation, ...]:
    by_query: dict[str, list[Figure]] = {}
    for figure in (figure for item in measurements for figure in item.figures if figure.query):
        by_query.setdefault(figure.query, []).append(figure)
    return tuple(
        Citation(
            kind="query",
            text=f"{first.measure} {'by service' if others else 'of ' + first.service}",
            query=query,
        )
        for query, (first, *others) in by_query.items()
    )


def _sentences(measurement: Measurement, resolved: ResolvedScope) -> Iterator[str]:
    figures = measurement.figures
    if measurement.ranked:
        alike = len({figure.measure for figure in figures}) == 1
        rows = (f"{f.service} {f.amount}" + f" ({f.measure})" * (not alike) for f in figures)
        yield f"By {figures[0].measure}: {', '.join(rows)}."
    else:
        for figure in figures:
            yield f"{figure.service}, {figure.measure}: {figure.amount}{_coverage_note(figure)}."
    by_definition: dict[str, dict[str, None]] = {}
    for figure in figures:
        by_definition.setdefault(figure.definition, {})[figure.measure] = None
    for definition, measures in by_definition.items():
        yield f"{', '.join(measures) if len(by_definition) > 1 else 'Definition'}: {definition}."
    if measurement.lines:
        yield f"The last {len(measurement.lines)}:"
    for line in measurement.lines:
        moment = datetime.fromtimestamp(line.time, resolved.scope.zone)
        yield f"  {moment:%d %b %H:%M:%S} {line.service}: {line.text}"


def _coverage_note(figure: Figure) -> str:
    cells = figure.curve.values if figure.curve else ()
    share = sum(value is not None for value in cells) / len(cells) if cells else 1
    return (
        f" (it has data for about {share:.0%} of the window)" if share < _MIN_FULL_COVERAGE else ""
    )
