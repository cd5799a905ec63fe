"""Puts figures into sentences. Every number in an answer is written here, by code."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from opsagent.conversation.workbench import ResolvedScope
from opsagent.domain.answer import Citation, Figure, Measurement
from opsagent.util.units import Span

# A chart's first and last cells may be empty without any data being lost.
_WHOLE_SHARE = 0.9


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
