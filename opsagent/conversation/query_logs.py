"""Counts log lines for the query role, and fetches the last ones."""

import math
from collections import Counter, defaultdict
from itertools import pairwise

from opsagent.conversation.query_parse import MAX_ROWS, QueryRequest
from opsagent.conversation.state import ResolvedScope
from opsagent.domain.answer import CHART_CELLS, Figure, Measurement, Quantity, ShownLine
from opsagent.domain.events import Context
from opsagent.domain.evidence import Curve
from opsagent.domain.logs import LineFilter, LineKind, LineRequest
from opsagent.errors import SourceError
from opsagent.sources.protocols import LogSource
from opsagent.util.text import one_line
from opsagent.util.units import Span, Unit, listed, round_step

_ALL_SERVICES = "all services"
_LINE_KINDS = {
    Quantity.LINES: (LineKind.ALL, "lines of any level"),
    Quantity.ERROR_LINES: (LineKind.ERROR, "lines whose own level is error or worse, or a 5xx"),
    Quantity.TROUBLE_LINES: (LineKind.TROUBLE, "warnings, errors and lines naming an exception"),
}
_FEW_LINES, _MAX_FETCHED_LINES = 500, 5000  # fetched in order to find the last ones
_MAX_LINE_LENGTH = 300


def count_lines(
    quantity: Quantity, request: QueryRequest, resolved: ResolvedScope, context: Context
) -> Measurement:
    """Count log lines. With no service named and no ranking, the one figure is the total."""
    logs, window = resolved.sources.logs, request.window
    assert logs
    kind, definition = _LINE_KINDS[quantity]
    # Naming every service makes a high-volume source count exactly instead of estimating.
    services = _within_budget(
        logs, request, request.services or tuple(resolved.names.known), context
    )
    wanted = LineFilter(kind, services, request.contains)
    steps = _count_by_step(logs, wanted, window, context)
    texts = " and ".join(f'"{one_line(text, 80)}"' for text in request.contains)

    def figure(name: str, names: tuple[str, ...], counts: Counter[int]) -> Figure:
        query = logs.count_query(LineFilter(kind, names, request.contains), int(window.seconds))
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
        # A count of zero is reported only for a service that logged something.
        active = [
            name for name in services if name in steps or _has_lines(logs, (name,), window, context)
        ]
        figures = [figure(name, (name,), steps.get(name, Counter())) for name in active]
    elif request.top and steps:
        figures = [figure(name, services, counts) for name, counts in steps.items()]
    elif steps or _has_lines(logs, services, window, context):
        name = (
            _ALL_SERVICES if len(services) == len(resolved.names.known) else listed(list(services))
        )
        figures = [figure(name, services, sum(steps.values(), Counter()))]
    else:
        figures = []
    lines = _last_lines(logs, wanted, request, steps, context) if request.shown and steps else ()
    return Measurement(start=window.start, end=window.end, figures=tuple(figures), lines=lines)


def _within_budget(
    logs: LogSource, request: QueryRequest, services: tuple[str, ...], context: Context
) -> tuple[str, ...]:
    """Return the services whose logs fit the scan budget. Raises if none does."""
    skipped = set(logs.fit_budget(request.window, request.services, context))
    if left_out := [name for name in services if name in skipped]:
        problem = f"The logs of {listed(left_out)} do not fit the scan budget."
        fix = "Raise OPSAGENT_LOKI_SCAN_BUDGET, or ask about a shorter window."
        if len(left_out) == len(services):
            raise SourceError(problem, fix)
        context.note_gap(f"{problem} {fix}", partial=True)
    return tuple(name for name in services if name not in skipped)


def _chart_step(window: Span) -> int:
    return round_step(window.seconds / CHART_CELLS)


def _count_by_step(
    logs: LogSource, wanted: LineFilter, window: Span, context: Context
) -> dict[str, Counter[int]]:
    """Count lines per service and step. The partial steps at each end use a finer step."""
    start, end, step = int(window.start), int(window.end), _chart_step(window)
    cuts = {start, end, -(-start // step) * step, end // step * step}
    totals: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for first, last in pairwise(sorted(cut for cut in cuts if start <= cut <= end)):
        [counts] = logs.count(Span(first, last), math.gcd(first, last, step), [wanted], context)
        for service, steps in counts.by_service.items():
            totals[service].update(steps)
    return {service: steps for service, steps in totals.items() if steps.total()}


def _curve(counts: Counter[int], window: Span) -> Curve:
    step = _chart_step(window)
    first = int(window.start) // step
    cells = [0.0] * (math.ceil(window.end / step) - first)
    for time, lines in counts.items():
        cells[min(len(cells) - 1, max(0, time // step - first))] += lines
    return Curve(start=first * step, end=(first + len(cells)) * step, values=tuple(cells))


def _has_lines(logs: LogSource, services: tuple[str, ...], window: Span, context: Context) -> bool:
    return any(logs.read([LineRequest(window, LineFilter(services=services), 1)], context))


def _last_lines(
    logs: LogSource,
    wanted: LineFilter,
    request: QueryRequest,
    steps: dict[str, Counter[int]],
    context: Context,
) -> tuple[ShownLine, ...]:
    """Fetch the last lines. Sources return the earliest first, so counts locate the start."""
    limit, span, later = min(request.shown or 0, MAX_ROWS), request.window, 0
    while True:
        counts = sum(steps.values(), Counter[int]())
        times = sorted(counts)
        while len(times) > 1 and later + counts[times[-1]] < limit:
            later += counts[times.pop()]
        if not times:
            break
        narrower = Span(times[-1], min(span.end, times[-1] + _chart_step(span)))
        is_finest, span = narrower.seconds <= 1 or narrower == span, narrower
        if is_finest or counts[times[-1]] <= _FEW_LINES:
            break
        steps = _count_by_step(logs, wanted, span, context)
    [lines] = logs.read(
        [LineRequest(Span(span.start, request.end), wanted, _MAX_FETCHED_LINES)], context
    )
    if len(lines) == _MAX_FETCHED_LINES:
        context.note_gap(
            f"Over {_MAX_FETCHED_LINES:,} lines share one second; later ones were not read."
        )
    return tuple(
        ShownLine(time=line.time, service=line.service, text=one_line(line.text, _MAX_LINE_LENGTH))
        for line in lines[-limit:]
    )
