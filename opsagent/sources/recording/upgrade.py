"""Converts the answers of older recordings to the current format as they are read."""

from opsagent.domain.logs import LineKind
from opsagent.sources.metric_names import quantile_in, subtype_in
from opsagent.sources.recording.format import StoredAnswer, StoredSeries


def from_version_1(answers: list[StoredAnswer]) -> list[StoredAnswer]:
    """Its series have only their names, and its sweep read the lines of the kind `trouble`."""
    typed = [one.model_copy(update={"series": tuple(map(_typed, one.series))}) for one in answers]
    return typed + [_as_failures(one) for one in typed if one.ask.filter.kind is LineKind.TROUBLE]


def _typed(series: StoredSeries) -> StoredSeries:
    subtype, quantile = subtype_in(series.measure, series.signal), quantile_in(series.measure)
    return series.model_copy(update={"subtype": subtype, "quantile": quantile})


def _as_failures(answer: StoredAnswer) -> StoredAnswer:
    wider = answer.ask.filter.model_copy(update={"kind": LineKind.FAILURE})
    return answer.model_copy(update={"ask": answer.ask.model_copy(update={"filter": wider})})
