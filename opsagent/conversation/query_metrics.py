"""Measures what the user names directly: a metric by its stored name, or PromQL or LogQL."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches

from opsagent.conversation.query_parse import QueryRequest, QueryWords
from opsagent.conversation.query_window import QueryScope
from opsagent.conversation.raw_query_parse import RawQuery
from opsagent.conversation.state import ResolvedScope
from opsagent.domain.answer import Aggregation, Figure, Measurement, Quantity, ShownLine
from opsagent.domain.events import Context
from opsagent.domain.signals import Series
from opsagent.errors import UsageError
from opsagent.sources.in_memory import curve_of
from opsagent.sources.metric_names import is_counter, outcome_of, words_in
from opsagent.util.text import one_line
from opsagent.util.units import HOUR, MINUTE, Span, Unit, counted, listed

_IDENTIFIER = re.compile(
    r"(?<![\w./:-])[A-Za-z][A-Za-z\d]*(?:[_:.][A-Za-z\d]+)+(?![\w-])", re.ASCII
)
_MAX_METRICS, _MAX_SERVICES, _MAX_LINE_LENGTH = 3, 10, 300
# A histogram's parts mean little alone, so words never pick one.
_HISTOGRAM_PARTS = ("_bucket", "_sum", "_created")


def find_metrics(text: str, has_literal: bool, scope: QueryScope, context: Context) -> QueryWords:
    """Read the question. A metric is found by its exact name, or by words that are left over."""
    names, source = scope.resolved.names, scope.resolved.sources.metrics
    words = QueryWords(text).read(names, has_literal)
    spelt = [name for name in _IDENTIFIER.findall(text) if not names.resolve(name)]
    if not source or has_literal or not (spelt or words.unread or words.counted):
        return words
    stored = source.metric_names(scope.window, context)
    by_spelling = {name.lower(): name for name in sorted(stored)} | {name: name for name in stored}
    exact = {
        name: found
        for name in spelt
        if (found := by_spelling.get(name) or by_spelling.get(name.lower()))
        or (found := by_spelling.get(f"{name.lower()}_total"))
    }
    if exact:
        rest = _IDENTIFIER.sub(lambda match: " " if match[0] in exact else match[0], text)
        words = QueryWords(rest).read(names)
        words.metrics = list(dict.fromkeys(exact.values()))[:_MAX_METRICS]
        # "How many errors_total" asks for that metric, and for nothing besides.
        words.quantities = words.quantities if re.search(r"\band\b|和|,", rest) else []
    elif unknown := [name for name in spelt if "_" in name and _is_unread(name, words)]:
        nearest = listed(get_close_matches(unknown[0], stored, 3, 0.5))
        raise UsageError(
            f'No metric or service called "{one_line(unknown[0], 80)}" has data in that window.',
            f"The nearest metrics: {nearest}." if nearest else "",
        )
    elif fitting := _by_words(text, words, stored):
        words.metrics, words.quantities, words.unread = fitting, [], []
    return words


def _is_unread(name: str, words: QueryWords) -> bool:
    """Tell whether a name is unknown. Part of `my_cpu_limit` is understood, but not the whole."""
    return name.count("_") > 1 or any(word in name.lower() for word in words.unread)


def _by_words(text: str, words: QueryWords, stored: Collection[str]) -> list[str]:
    """Return the few metrics whose names have all the words that were not understood."""
    failures = words.quantities == [Quantity.ERRORS] and bool(words.counted)
    wanted = _stems([*words.unread, *[words.counted] * failures])
    if not wanted or not all(word.isascii() for word in words.unread):
        return []
    said, fitting = _stems(re.findall(r"[A-Za-z\d]+", text)), {}
    for name in stored:
        own = words_in(name)
        is_of_failures = any(outcome_of(word) is False for word in own)
        if name.endswith(_HISTOGRAM_PARTS) or not wanted <= _stems(own):
            continue
        if is_of_failures if failures else not words.quantities or _has_signal(name, words):
            fitting[name] = (-len(said & _stems(own)), is_of_failures != failures)
    best = [name for name in sorted(fitting) if fitting[name] == min(fitting.values())]
    return best if len(best) <= _MAX_METRICS else []


def _has_signal(name: str, words: QueryWords) -> bool:
    own = QueryWords(" ".join(words_in(name))).read().quantities
    return bool({*own} & {*words.quantities})


def _stems(words: Iterable[str]) -> set[str]:
    return {
        re.sub(r"(?<=...)(?:ed|ing|s)$", "", w).rstrip("e")
        for word in words
        for w in words_in(word)
    }


def measure_named(
    name: str, request: QueryRequest, resolved: ResolvedScope, context: Context
) -> tuple[Measurement, list[str]]:
    """Return the metric's figures, and remarks on them."""
    assert resolved.sources.metrics
    found = [
        s for s in resolved.sources.metrics.named([name], request.window, context) if len(s.times)
    ]
    remarks = []
    chosen = [series for series in found if series.service in request.services]
    if request.services and not chosen:
        remarks.append(f"There is no data on {name} for {listed(list(request.services))}.")
    elif not found:
        remarks.append(f"There is no data on {name} for any service in that window.")
    chosen = sorted(chosen or found, key=lambda series: -series.values[-1])
    if len(chosen) > _MAX_SERVICES and not request.top:
        remarks.append(f"These are the highest {_MAX_SERVICES} of {len(chosen)} services.")
        del chosen[_MAX_SERVICES:]
    figures = [
        figure for series in chosen for figure in _named_figures(name, series, request, len(chosen))
    ]
    return Measurement(start=request.start, end=request.end, figures=tuple(figures)), remarks


def _named_figures(name: str, series: Series, request: QueryRequest, services: int) -> list[Figure]:
    values, samples = series.values, counted(len(series.values), "sample")
    figure = _figure(series, request.window)
    period = _seconds_per_value(name, series, request.counting)
    if period and series.step and not (request.over or request.is_moment):
        total = values.mean() * min(request.window.seconds, len(values) * series.step) / period
        update = {
            "measure": f"{'increase' if is_counter(name) else 'total'} of {name}",
            "value": float(total),
            "unit": Unit.COUNT,
            "definition": f"an estimate: the rate in {samples}, added up over the time they cover",
        }
        return [figure.model_copy(update=update)]
    # A source may have converted it, as from a share of successes to an error rate.
    title = series.measure if name in series.measure else f"{series.measure} (from {name})"
    readings = {
        Aggregation.PEAK: ("peak", values.max(), f"the highest of {samples}"),
        Aggregation.LOWEST: ("lowest", values.min(), f"the lowest of {samples}"),
        Aggregation.WHOLE: ("average", values.mean(), f"the plain average of {samples}"),
        Aggregation.LATEST: ("latest", values[-1], "the window's last sample"),
    }
    overs = [Aggregation.PEAK, Aggregation.WHOLE, Aggregation.LATEST]
    if request.over or request.is_moment or values.min() == values.max():
        overs = [request.over or Aggregation.LATEST]
    elif services > 1:
        overs = [Aggregation.WHOLE]
    return [
        figure.model_copy(
            update={"measure": f"{word} {title}", "value": float(value), "definition": definition}
        )
        for word, value, definition in (readings[over] for over in overs)
    ]


def _seconds_per_value(name: str, series: Series, counting: bool) -> float | None:
    """Return the period of a rate that should be added up: a counter's, or one that is counted."""
    if series.unit in (Unit.PER_SECOND, Unit.BYTES_PER_SECOND):
        return 1 if counting or is_counter(name) or series.measure.startswith("rate of ") else None
    per = re.search(r"per_?(sec|min|hour)", name.lower())
    return {"sec": 1, "min": MINUTE, "hour": HOUR}[per[1]] if per and counting else None


def run_raw(raw: RawQuery, scope: QueryScope, context: Context) -> tuple[Measurement, list[str]]:
    """Run the user's query, and return its result and the sentences that describe it."""
    window, servers = scope.window, scope.resolved.sources.servers
    if not servers:
        raise raw.language.no_server()
    result = servers.run(raw.language, raw.text, window, context)
    lines = tuple(
        ShownLine(time=line.time, service=line.service, text=one_line(line.text, _MAX_LINE_LENGTH))
        for line in result.lines or ()
    )
    figures = tuple(_figure(series, window) for series in result.series)
    sentences = [
        _describe(series, figure, scope)
        for series, figure in zip(result.series, figures, strict=True)
    ]
    if figures:
        sentences.append("Definition: each series' last value in the window.")
    elif not lines:
        sentences.append(
            f"The query gave no {'value' if result.lines is None else 'line'} in that window. "
            "A misspelt name or label gives none either."
        )
    measurement = Measurement(start=window.start, end=window.end, figures=figures, lines=lines)
    return measurement, [*sentences, *result.remarks]


def _describe(series: Series, figure: Figure, scope: QueryScope) -> str:
    low, high = (
        figure.model_copy(update={"value": float(value)}).amount
        for value in (series.values.min(), series.values.max())
    )
    notes = [f"from {low} to {high} in the window"] * (low != high)
    if series.times[-1] < scope.window.end - 1:
        notes.append(f"last seen at {scope.resolved.scope.clock(series.times[-1])}")
    return f"{series.service}: {figure.amount}" + f" ({'; '.join(notes)})" * bool(notes)


def _figure(series: Series, window: Span) -> Figure:
    return Figure(
        service=series.service,
        measure=series.measure,
        value=float(series.values[-1]),
        unit=series.unit,
        definition="the last value in the window",
        query=series.query,
        at=float(series.times[-1]) if series.measure == "value" else None,
        curve=curve_of(series.times, series.values, window, series.step),
    )
