"""The query role: measures what was asked for, and gives it with its query."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from opsagent.conversation.query_logs import count_lines
from opsagent.conversation.query_metrics import find_metrics, measure_named, run_raw
from opsagent.conversation.query_model import ModelRequest, QueryModel
from opsagent.conversation.query_parse import (
    MAX_ROWS,
    QueryRequest,
    QueryWords,
    build_request,
    find_mark,
    request_to_continue,
    services_in_places,
    split_literals,
    take_places,
    with_recent_length,
)
from opsagent.conversation.query_versions import describe_versions
from opsagent.conversation.query_window import QueryScope, find_query_scope
from opsagent.conversation.raw_query_parse import RawQuery, raw_query_in
from opsagent.conversation.state import (
    MAX_HANDOFF_LENGTH,
    CurrentSubject,
    Handoff,
    ResolvedScope,
    RoleReply,
    Turn,
)
from opsagent.domain.answer import (
    GAUGES,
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
from opsagent.errors import UsageError
from opsagent.timeparse.parse import without_times
from opsagent.util.text import one_line
from opsagent.util.units import listed

_DEFAULT_TABLE_ROWS = 10
_SERVER_ERROR = re.compile(r"(?:http |status )?\b5\d\ds?\b(?: errors| responses)?", re.I | re.ASCII)

# A chart's first and last cells may be empty without any data being lost.
_MIN_FULL_COVERAGE = 0.9


_UNSEEN_FIRST_VALUE = (
    "A zero does not rule out a short burst: Prometheus leaves out what a new counter "
    "already held at its first scrape."
)
_WHICH_NUMBER = (
    "Which number do you want? I can measure latency (p50, p99, mean), error rate, requests, "
    "traffic, CPU, memory, pool use, disk use, lag and restarts, and count or show log lines. "
    "Put text to look for in quotes. You can also give a metric's name, PromQL or LogQL."
)


def respond(turn: Turn) -> RoleReply:
    if raw := raw_query_in(turn.question):
        return _raw_reply(turn, raw)
    text, contains = split_literals(turn.question)
    for pattern, role in (("why", Role.INVESTIGATOR), ("definition", Role.KNOWLEDGE)):
        if find_mark(pattern, text):
            return _hand_off(turn, Handoff(to=role, question=turn.question[:MAX_HANDOFF_LENGTH]))
    text = with_recent_length(text)
    last = request_to_continue(turn, text)
    text, scope = find_query_scope(turn, text, last)
    words = find_metrics(without_times(text), bool(contains), scope, turn.context)
    take_places(words, text, scope.resolved, turn.backend.settings.context)
    if last and last.raw and not (words.quantities or words.metrics or words.versions):
        if not (words.services or words.unread):  # "and yesterday?"
            return _raw_answer(turn, last.raw, scope)
        last = last.model_copy(update={"raw": None})
    return _QueryTurn(turn, scope, text, words, contains, last).reply()


def _raw_reply(turn: Turn, raw: RawQuery) -> RoleReply:
    return _raw_answer(turn, raw, find_query_scope(turn, raw.time_words, None)[1])


def _raw_answer(turn: Turn, raw: RawQuery, scope: QueryScope) -> RoleReply:
    part = Part(role=Role.QUERY, question=turn.question)
    try:
        measurement, lines = run_raw(raw, scope, turn.context)
    except UsageError as error:
        update = {"outcome": Outcome.ASKED_BACK, "text": one_line(turn.context.error_text(error))}
        return RoleReply(part.model_copy(update=update))
    found = bool(measurement.figures or measurement.lines)
    part = Part(
        role=Role.QUERY,
        question=turn.question,
        outcome=Outcome.ANSWERED if found else Outcome.NOT_COVERED,
        text="\n".join([*lines, *_line_rows(measurement, scope.resolved), scope.describe()]),
        citations=(Citation(kind="query", text=raw.language, query=raw.text),),
        measurements=(measurement,) * found,
    )
    start, end = scope.window.start, scope.window.end
    note = QueryRequest(start=start, end=end, is_now=scope.is_now, raw=raw)
    return RoleReply(part, note=note, subject=_subject_of(turn, turn.focus.subject.services, note))


def _subject_of(turn: Turn, services: tuple[str, ...], request: QueryRequest) -> CurrentSubject:
    """Asking about the service under investigation keeps the subject's kind and incident."""
    old = turn.focus.subject
    same = old if services and set(services) <= set(old.services) else CurrentSubject()
    return CurrentSubject(
        services=services,
        start=request.start,
        end=request.end,
        kind=same.kind,
        incident=same.incident,
    )


def _hand_off(turn: Turn, handoff: Handoff) -> RoleReply:
    return RoleReply(
        Part(role=Role.QUERY, question=turn.question, outcome=Outcome.HANDED_OFF), handoff
    )


@dataclass
class _QueryTurn:
    """Answers one question: measures it, asks back, or hands it to another role."""

    turn: Turn
    scope: QueryScope
    text: str
    words: QueryWords
    contains: tuple[str, ...]
    last: QueryRequest | None
    remarks: list[str] = field(default_factory=list)
    by_model: bool = False

    @property
    def request(self) -> QueryRequest:
        scope = self.scope
        request = build_request(
            self.turn, self.words, self.contains, self.resolved, self.last, scope.window
        )
        return request.model_copy(
            update={
                "is_now": scope.is_now,
                "is_moment": scope.is_moment,
                "of_incident": bool(scope.remark),
            }
        )

    @property
    def resolved(self) -> ResolvedScope:
        return self.scope.resolved

    def reply(self) -> RoleReply:
        words, names = self.words, self.resolved.names
        if not names.known:
            self.resolved.check_sources(self.turn.context)
            return self._answer([], ["No service has data in that window."])
        unknown = names.unknown_in(without_times(self.text))
        if unknown and not words.services:
            return self._no_such_service(unknown[0])
        if reply := self._failures_of_a_value() or self._reject_place_or_time():
            return reply
        if self.request.versions and not (self.request.wanted or self._may_name_another()):
            return self._versions()
        is_unclear = words.narrower or self.request.is_empty or self._may_name_another()
        if is_unclear and self.turn.role_model and (reply := self._ask_model()):
            return reply
        if words.narrower:
            return self._all_server_errors() or self._text_reply(
                Outcome.NOT_COVERED,
                f'I measure whole services, and cannot apply "{one_line(words.narrower, 60)}". '
                "Ask without it; with Prometheus, a model can write such a query.",
            )
        if self.request.is_empty:
            return self._text_reply(Outcome.ASKED_BACK, _WHICH_NUMBER, is_open=bool(words.services))
        if self._may_name_another():
            return self._no_such_service(" ".join(words.unread))
        self._remark_on_words()
        results = _QueryResults(self.request, self.resolved, self.turn.context).gather()
        figures = [figure for item in results.measurements for figure in item.figures]
        if self.scope.remark and any(f.value == 0 and "increase(" in f.query for f in figures):
            self.remarks.append(_UNSEEN_FIRST_VALUE)
        return self._answer(results.measurements, results.remarks)

    def _all_server_errors(self) -> RoleReply | None:
        """Answer "how many 500s?" with all failed requests, which is the most that it can be."""
        status = self.words.narrower
        if not (_SERVER_ERROR.fullmatch(status) and find_mark("counting", self.text)):
            return None
        text = _SERVER_ERROR.sub("errors", self.text)
        words = find_metrics(
            without_times(text), bool(self.contains), self.scope, self.turn.context
        )
        take_places(words, text, self.resolved, self.turn.backend.settings.context)
        remark = f"This counts all failures, so the {status.removesuffix('s')}s may be fewer."
        return replace(self, text=text, words=words, remarks=[remark]).reply()

    def _failures_of_a_value(self) -> RoleReply | None:
        """Answer "how many failed for acme?" if acme is no service, but its error lines have it."""
        words, request, resolved = self.words, self.request, self.resolved
        values = [word for word in (*words.unread, *words.places) if not find_mark("field", word)]
        is_a_count = words.quantities == [Quantity.ERRORS] and request.services
        if not (is_a_count and len(values) == 1 and resolved.sources.logs) or words.narrower:
            return None
        if words.places and services_in_places(request.services, words.places, resolved):
            return None
        typed = re.search(
            rf"(?:\b(?:for|from|in|of|on) (?:\w+ )?)({re.escape(values[0])})", self.text, re.I
        )
        if not typed:
            return None
        context, value = self.turn.context, one_line(typed[1], 60)
        having = request.model_copy(update={"contains": (value,)})
        lines = count_lines(Quantity.ERROR_LINES, having, resolved, context)
        if not any(figure.value for figure in lines.figures):
            return None
        whole = _QueryResults(request, resolved, context).gather()
        every = count_lines(Quantity.ERROR_LINES, request, resolved, context)
        part, total = (sum(figure.value for figure in m.figures) for m in (lines, every))
        remark = (
            f'No service is called "{value}", but {part:,.0f} of {total:,.0f} error lines have '
            "that text. Any other figure is for the whole service."
        )
        return self._answer([lines, *whole.measurements], [remark])

    def _remark_on_words(self) -> None:
        """Say which parts of the question the numbers do not answer."""
        words = self.words
        if words.unread:
            unread = listed([f'"{one_line(word, 40)}"' for word in words.unread])
            self.remarks.append(f"Left out, as no service or signal that I know: {unread}.")
        if words.counted and not words.metrics:
            counted = one_line(words.counted, 40)
            self.remarks.append(
                f'This counts requests, as no metric of failed "{counted}" was found.'
            )
        if find_mark("comparing", self.text):
            self.remarks.append('This is one window. For the other, ask "what about" and its time.')

    def _versions(self) -> RoleReply:
        request = self.request
        found = describe_versions(request.services, self.scope, self.turn.context)
        part = Part(
            role=Role.QUERY,
            question=self.turn.question,
            outcome=Outcome.ANSWERED if found.citations else Outcome.NOT_COVERED,
            text="\n".join([*found.lines, self.scope.describe()]),
            citations=found.citations,
        )
        return RoleReply(
            part, note=request, subject=_subject_of(self.turn, request.services, request)
        )

    def _may_name_another(self) -> bool:
        """Tell whether an unknown word may name a service. If so, do not assume the last one."""
        words = self.words
        return bool(words.unread and not (words.services or words.top or self._says_it()))

    def _says_it(self) -> bool:
        return bool(self.turn.focus.subject.services and find_mark("it", self.text))

    def _ask_model(self) -> RoleReply | None:
        model = QueryModel(self.turn, self.resolved, self.request.window)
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
            text=_answer_text(measurements, remarks + self.remarks, self.scope),
            by_model=self.by_model,
            citations=_citations(measurements),
            measurements=tuple(measurements),
        )
        leader = [item.figures[0].service for item in measurements if item.ranked and request.top][
            :1
        ]
        subject = _subject_of(self.turn, tuple(leader) or request.services, request)
        return RoleReply(part, note=request, subject=subject)


@dataclass
class _QueryResults:
    request: QueryRequest
    resolved: ResolvedScope
    context: Context
    measurements: list[Measurement] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def gather(self) -> "_QueryResults":
        request = self.request
        for name in request.metrics:
            named, remarks = measure_named(name, request, self.resolved, self.context)
            self.remarks += remarks
            if named.figures:
                self._add(self._ranked(named) if request.top else named)
        for wanted in _as_measured(request):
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
        elif missing and source and wanted.quantity in GAUGES:
            # A disk or a queue is often measured on a host or a broker, and not on its user.
            other = source.figures(wanted, (), request.window, self.context)
            if others := sorted(other, key=lambda figure: -figure.value):
                rows = listed([f"{figure.service} {figure.amount}" for figure in others])
                remark += f" Others have it, as {others[0].measure}: {rows}."
            else:
                remark += " No other service has it either."
        if not any(earlier.startswith(remark.partition(" window.")[0]) for earlier in self.remarks):
            self.remarks.append(remark)


def _as_measured(request: QueryRequest) -> list[FigureRequest]:
    """At a moment, a gauge has one reading. Its average over the minutes before is not that."""
    at_moment = (
        wanted.model_copy(update={"over": Aggregation.LATEST})
        if request.is_moment and wanted.quantity in GAUGES and wanted.over is Aggregation.WHOLE
        else wanted
        for wanted in request.wanted
    )
    return list(dict.fromkeys(at_moment))


def _answer_text(measurements: Sequence[Measurement], remarks: list[str], scope: QueryScope) -> str:
    """Write the answer. Every number in it comes from code, and none from a model."""
    lines = [line for item in measurements for line in _sentences(item, scope.resolved)]
    return "\n".join([*lines, *remarks, scope.describe()])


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
    yield from _line_rows(measurement, resolved)


def _line_rows(measurement: Measurement, resolved: ResolvedScope) -> Iterator[str]:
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
