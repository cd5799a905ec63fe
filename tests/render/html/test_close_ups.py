"""A short incident after a long baseline: its samples, and its share of the chart."""

import numpy as np
import pytest

from opsagent.agents.curves import curve_of
from opsagent.agents.metrics.close_ups import with_close_ups
from opsagent.domain.events import Context
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Series, Signal
from opsagent.errors import SourceError
from opsagent.render.charts import build_chart
from opsagent.render.html import as_html
from opsagent.util.concurrency import Deadline
from opsagent.util.units import DAY, HOUR, Span, Unit
from tests.render.html.reports import fact, report_of
from tests.support.telemetry import ONSET

EPISODE = Span(ONSET, ONSET + 100)


def scope_of(before, after):
    start, end = ONSET - before, ONSET + after
    return Scope(baseline_start=start, start=ONSET - 60, end=end, timezone="UTC")


def series_of(span, step):
    times = np.arange(span.start, span.end, float(step))
    values = np.where((times >= EPISODE.start) & (times < EPISODE.end), 4.0, 1.0)
    return Series("api", Signal.LATENCY, "p99 latency", Unit.SECONDS, times, values, "up")


@pytest.mark.parametrize(("before", "after"), [(HOUR, 100), (HOUR, HOUR), (DAY, 300)])
def test_a_short_incident_is_wide_and_keeps_its_height(before, after):
    scope = scope_of(before, after)
    curve = curve_of(series_of(scope.with_baseline, 5), scope, EPISODE)

    chart = build_chart(fact(curve=curve, ended=EPISODE.end), scope, None, False)

    assert (len(curve.values), max(curve.detail.values)) == (48, 4)
    assert len(curve.detail.values) <= 60
    assert chart.trouble[1] - chart.trouble[0] >= 15
    assert len(chart.squeezed) == len(chart.breaks) >= 1
    assert chart.times
    points = [pair.split(",") for pair in chart.drawing.line[1:].split()]
    assert [float(x) for x, _ in points] == sorted(float(x) for x, _ in points)
    high = [float(x) for x, y in points if y == "0"]
    assert (high[0], high[-1]) == pytest.approx(chart.trouble, abs=4)


def test_a_long_incident_keeps_an_even_axis_and_needs_no_detail():
    scope = scope_of(HOUR, HOUR)
    curve = curve_of(series_of(scope.with_baseline, 15), scope, Span(ONSET, scope.end))

    assert (curve.detail, build_chart(fact(curve=curve), scope, None, True).breaks) == (None, ())


def test_the_charts_of_one_incident_line_up():
    scope = scope_of(HOUR, 100)
    curve = curve_of(series_of(scope.with_baseline, 15), scope, EPISODE)

    early, late = (
        build_chart(fact(curve=curve, onset=onset), scope, None, True, EPISODE)
        for onset in (ONSET, ONSET + 40)
    )

    assert early.times == late.times


@pytest.mark.parametrize(("fails", "samples"), [(False, 10), (True, 2)])
def test_coarse_samples_are_read_again_if_the_server_answers(fails, samples):
    class Source:
        def overview(self, span, context, like):
            if fails:
                raise SourceError("Down.")
            return [series_of(span, 10)]

    scope, context = scope_of(HOUR, 100), Context("metrics", Deadline(60))
    coarse = series_of(scope.with_baseline, 60)
    facts = {coarse: fact(curve=curve_of(coarse, scope, EPISODE))}

    [better] = with_close_ups(Source(), facts, context).values()

    assert (better.curve.detail.values.count(4), context.gaps) == (samples, [])


def test_a_breakdown_is_listed_and_gets_no_empty_chart():
    statement = "only region eu-1 is affected"
    breakdown = fact(id="E2", signal="other", subtype="breakdown", statement=statement, curve=None)

    page = as_html(report_of(fact(), breakdown))

    assert (page.count("<figure"), statement in page) == (1, True)
