"""What a file's name and a column's legend say about a series."""

import re

from opsagent.sources.files.inputs import Input
from opsagent.sources.files.metrics.store import SeriesKey, series_key
from opsagent.sources.files.owners import Owner, bare_name, normal, plain_name, read_labels
from opsagent.sources.metric_names import meaning_of

_GRAFANA_END = re.compile(r"-data(?:-as-[a-z]+)?(?:-\d.*)?$", re.IGNORECASE)
_SELECTOR = re.compile(r"([A-Za-z_:][\w:]*)?(\{.*\})")
_STATISTIC = re.compile(r"(?i)(?:^|[ :(-]* \(?)(p\d{2,3}|avg|mean)\)?(?:$| [ :-]*)")
_STATUS = re.compile(r"[1-5](?:\d\d|xx)")
_NO_LEGEND = re.compile(r"(?i)value(?: #?\w+)?|[a-z]-series|.*\w\(.*\).*")


def title_of(source: Input) -> str:
    return normal(_GRAFANA_END.sub("", bare_name(source.stem))) or source.short_name


def legend_key(legend: str, title: str) -> SeriesKey:
    if selector := _SELECTOR.fullmatch(legend):
        named = {"__name__": selector[1]} if selector[1] else {}
        return series_key(read_labels(selector[2]) | named, title)
    if _STATUS.fullmatch(legend):
        return series_key({"status": legend}, title)
    if not meaning_of(title) and meaning_of(legend):
        # A table of one service, with a metric in each column.
        return SeriesKey(Owner(plain_name(title), guessed=True), legend)
    if statistic := _STATISTIC.search(legend):
        title, legend = f"{statistic[1].lower()} {title}", _STATISTIC.sub(" ", legend).strip()
    name = "" if _NO_LEGEND.fullmatch(legend) else plain_name(legend)
    return SeriesKey(Owner(name), title, None, (("legend", normal(legend)),), titled=True)
