"""Reads a short episode again in finer steps, only so that its charts show its shape."""

from dataclasses import replace

from opsagent.agents.curves import with_detail
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import BACKGROUND, Series
from opsagent.errors import OpsagentError
from opsagent.sources.protocols import MetricSource
from opsagent.util.units import Span

_ENOUGH_SAMPLES = 8  # in the episode
_MAX_SERIES = 12  # as many as the page charts first
_MAX_SECONDS, _TIME_SHARE = 2.0, 0.2


def with_close_ups(
    source: MetricSource, facts: dict[Series, Evidence], context: Context
) -> dict[Series, Evidence]:
    """Give the strongest short episode's facts a finer detail. A failure costs only that."""
    ranked = sorted(facts, key=lambda s: (s.signal in BACKGROUND, -facts[s].strength))
    spans = {s: span for s in ranked if (span := _close_up(s, facts[s]))}
    if not spans:
        return facts
    first = next(iter(spans.values()))
    wanted = [series for series, span in spans.items() if span.overlaps(first)][:_MAX_SERIES]
    whole = Span(min(spans[s].start for s in wanted), max(spans[s].end for s in wanted))
    share = min(_TIME_SHARE, _MAX_SECONDS / max(context.deadline.remaining, 1))
    try:
        with replace(context, gaps=[], optional=True).sooner(share) as limited:
            finer = {series.identity: series for series in source.overview(whole, limited, wanted)}
    except OpsagentError:
        return facts
    better = {}
    for series in wanted:
        if (fine := finer.get(series.identity)) and (curve := facts[series].curve):
            curve = with_detail(curve, fine, spans[series])
            better[series] = facts[series].model_copy(update={"curve": curve})
    return facts | better


def _close_up(series: Series, fact: Evidence) -> Span | None:
    if not (fact.abnormal and fact.onset and (curve := fact.curve)):
        return None
    episode = Span(fact.onset, fact.ended or curve.end)
    is_coarse = episode.seconds < _ENOUGH_SAMPLES * series.step
    return episode.close_up(Span(curve.start, curve.end)) if is_coarse else None
