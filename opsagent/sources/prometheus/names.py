"""Lists a server's metric names, or the most useful of them if it has too many."""

import heapq
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from opsagent.domain.evidence import Gap
from opsagent.errors import AnswerTooLargeError, QueryRefusedError
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.prometheus.api import PrometheusApi
from opsagent.sources.prometheus.catalogue import Family
from opsagent.sources.prometheus.promql import metrics_in, named_selector, without_unit
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span

# A large cluster has some thousands. Far more means that names are made from ids or paths.
_MAX_NAMES, _NAMES_KEPT = 50_000, 5_000
_PREFIX_LENGTH = 4
_NAMES_PER_LOOKUP = 50  # label values can be requested only by GET
_ALWAYS_READ = ("up", "ALERTS", "scrape_duration_seconds")
_FIX = "Drop the metrics whose names hold ids, or add the ones that matter to the catalogue."


class MetricNames(NamedTuple):
    names: set[str]
    gap: Gap | None = None  # if these are not all that the server has


def list_metrics(api: PrometheusApi, span: Span, families: Mapping[str, Family]) -> MetricNames:
    """Return all names. Of too many, return the catalogue's and as many others as is quick."""
    try:
        names = api.metric_names(span)
    except (QueryRefusedError, AnswerTooLargeError) as error:
        if not (names := _looked_up(api, span, catalogued_names(families))):
            raise
        text = f"Only the catalogue's metrics were read, as no list of all came. {error.problem}"
        return MetricNames(names, Gap(text=f"{text} {_FIX}", partial=True))
    if len(names) <= _MAX_NAMES:
        return MetricNames(names)
    # Generated names begin alike, so those with a rare beginning are the hand-written ones.
    prefixes = Counter(name[:_PREFIX_LENGTH] for name in names)
    rarest = heapq.nsmallest(_NAMES_KEPT, ((prefixes[n[:_PREFIX_LENGTH]], n) for n in names))
    kept = {name for _, name in rarest} | (names & catalogued_names(families))
    [(commonest, count)] = prefixes.most_common(1)
    text = (
        f"{api.name} has {len(names):,} metric names, of which {count:,} begin with "
        f"{commonest!r}. Only {len(kept):,} were considered, the catalogue's among them. {_FIX}"
    )
    return MetricNames(kept, Gap(text=text, partial=True))


def catalogued_names(families: Mapping[str, Family]) -> set[str]:
    """Return every name under which a server may store the metrics of these families."""
    names = set(_ALWAYS_READ)
    for family in families.values():
        parts = ("", "_bucket", "_count", "_sum")
        own = {base + part for base in (*family.duration, *family.finer) for part in parts}
        own |= {*family.requests, *family.failures, *filter(None, [family.found_by])}
        own |= {info.metric for info in (family.name_in, family.address_in) if info}
        queries = [query for rule in family.signals.values() for query in rule.queries]
        queries += family.further_queries
        own |= {metric for query in queries for metric in metrics_in(query)}
        names |= own | set(map(without_unit, own if family.opentelemetry else ()))
    return names


def _looked_up(api: PrometheusApi, span: Span, names: Collection[str]) -> set[str]:
    selectors = [named_selector(name) for name in sorted(names)]
    starts = range(0, len(selectors), _NAMES_PER_LOOKUP)
    batches = [selectors[start : start + _NAMES_PER_LOOKUP] for start in starts]
    answers = side_by_side(lambda batch: api.metric_names(span, batch), batches, PARALLEL_QUERIES)
    return set().union(*answers)
