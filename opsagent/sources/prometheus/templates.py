"""Builds the query templates of a family, for the metrics and labels that one server has."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from opsagent.domain.signals import Signal
from opsagent.sources.metric_names import Meaning, quantile_in, seconds_per_unit, subtype_in
from opsagent.sources.prometheus import statuses
from opsagent.sources.prometheus.catalogue import (
    NO_FAILURES_YET,
    Family,
    FamilyQueries,
    Probe,
    Requests,
    measure_of,
)
from opsagent.sources.prometheus.promql import Dialect, metrics_in, without_unit, without_units
from opsagent.util.units import Unit

StatusLabels = Mapping[str, Sequence[str]]  # by the name that a metric is stored under


class _Timing(NamedTuple):
    seconds: str | None = None
    timed: str | None = None
    p99: str | None = None


def any_slot(signal: Signal) -> str:
    """Return the slot of a probe that is needed only if no request family gives the signal."""
    return f"any {signal}"


def rate(metric: str, *matchers: str) -> str:
    return f"rate({_selector(metric, *matchers)}[$range])"


def _selector(metric: str, *matchers: str) -> str:
    return f"{metric}{{{','.join(filter(None, ['$where', *matchers]))}}}"


def total(expression: str, by: str = "$by") -> str:
    return f"sum by ({by}) ({expression})"


def family_queries(
    name: str, family: Family, dialect: Dialect, status_labels: StatusLabels | None = None
) -> Iterator[FamilyQueries]:
    """Yield a family's queries, once for each form in which the server has its metrics."""
    found = set()
    for spelling in (family, _unitless(family)) if family.opentelemetry else (family,):
        for queries in _queries(name, spelling, dialect, status_labels or {}):
            if (metric := dialect.stored_as(metrics_in(queries.presence)[0])) not in found:
                found.add(metric)
                yield queries


def _unitless(family: Family) -> Family:
    """Return the family as it is stored by a server that adds no suffixes, such as Mimir."""
    signals = {
        key: rule.model_copy(
            update={
                "query": without_units(rule.query),
                "otherwise": tuple(map(without_units, rule.otherwise)),
            }
        )
        for key, rule in family.signals.items()
    }
    limits = (
        rule.model_copy(update={"query": without_units(rule.query)}) for rule in family.limits
    )
    # The first histogram decides the unit, so only those that share it can be read.
    units = [seconds_per_unit(name) for name in family.duration]
    durations = [name for name in family.duration if seconds_per_unit(name) == units[0]]
    return family.model_copy(
        update={
            "requests": tuple(map(without_unit, family.requests)),
            "duration": tuple(map(without_unit, durations)),
            "unit": "ms" if units[:1] == [0.001] else family.unit,
            "signals": signals,
            "limits": tuple(limits),
        }
    )


def _queries(
    name: str, family: Family, dialect: Dialect, status_labels: StatusLabels
) -> Iterator[FamilyQueries]:
    if family.found_by and not dialect.has(family.found_by):
        return
    probes = list(_signal_probes(family, dialect))
    forms = list(_RequestForms(family, dialect, status_labels))
    for finer in family.finer if forms else ():
        if p99 := _classic_timing(finer, family, dialect).p99:
            latency = tuple(_request_probes(family, Requests("", p99=p99)))
            yield FamilyQueries(name, family, latency, _selector(f"{finer}_count"))
    for presence, requests in forms:
        yield FamilyQueries(
            name, family, (*_request_probes(family, requests), *probes), presence, requests
        )
        probes = []
    if probes:
        query = f"{family.found_by}{{$where}}" if family.found_by else probes[0].query
        start = query.index(f"{metrics_in(query)[0]}{{")
        yield FamilyQueries(name, family, tuple(probes), query[start : query.index("}", start) + 1])


def _signal_probes(family: Family, dialect: Dialect) -> Iterator[Probe]:
    for name, rule in family.signals.items():
        if not (rule.enabled and dialect.labels.issuperset(rule.needs)):
            continue
        measure = rule.measure or name.replace("-", " ")
        subtype = rule.subtype or subtype_in(measure, rule.signal)
        quantile = quantile_in(measure)
        meaning = Meaning(rule.signal, measure, rule.unit, subtype=subtype, quantile=quantile)
        for query in rule.queries:
            if all(map(dialect.has, metrics_in(query))):
                yield Probe(meaning, query, name, keep=rule.keep, above=rule.above)


@dataclass(frozen=True)
class _RequestForms:
    """The presence selector and the templates for each form of a family's requests.

    Services that share a server may spell a histogram differently, or keep a native one.
    """

    family: Family
    dialect: Dialect
    status_labels: StatusLabels

    def __iter__(self) -> Iterator[tuple[str, Requests]]:
        family, dialect = self.family, self.dialect
        classic = self._stored(family.duration, "_count") or self._stored(
            family.duration, "_bucket"
        )
        native = self._stored(family.duration, "")
        if family.requests:
            timings = [_classic_timing(duration, family, dialect) for duration in classic]
            timings = list(filter(any, timings)) or [_native_timing(d, family) for d in native]
            for counter in self._stored(family.requests, "")[:1]:
                yield from (self._classic(counter, timing) for timing in timings or [_Timing()])
            return
        for duration in classic:
            yield self._classic(f"{duration}_count", _classic_timing(duration, family, dialect))
        yield from map(self._native, native)

    def _stored(self, names: Sequence[str], part: str) -> list[str]:
        """Return the names that the server has, leaving out those that stand for an earlier one."""
        found: dict[str, str] = {}
        for name in (name for name in names if self.dialect.has(name + part)):
            found.setdefault(self.dialect.stored_as(name + part), name)
        return list(found.values())

    def _classic(self, count: str, timing: _Timing) -> tuple[str, Requests]:
        family = self.family
        requests = Requests(total(rate(count)), NO_FAILURES_YET, *timing)
        if not family.failures:
            requests = self._with_outcomes(requests, count, partial(rate, count))
            if family.is_scraped_from_the_service and (failed := self._failed(count)):
                requests = replace(requests, first_failures=_first_failures(count, failed))
        # A counter of failures does not exist until the first one.
        elif failing := next(filter(self.dialect.has, family.failures), None):
            failures = _any_of(partial(rate, failing), self._failed(failing))
            requests = replace(requests, failures=failures or NO_FAILURES_YET)
        return _selector(count), requests

    def _native(self, duration: str) -> tuple[str, Requests]:
        rate_of = partial(_native_part, "count", duration)
        requests = Requests(total(rate_of("")), None, *_native_timing(duration, self.family))
        # A summary's quantiles go by the same bare name.
        return _selector(duration, 'quantile=""'), self._with_outcomes(requests, duration, rate_of)

    def _with_outcomes(
        self, requests: Requests, metric: str, rate_of: Callable[[str], str]
    ) -> Requests:
        """Add templates for failed and rejected requests, and for those that are not understood."""
        family, failed = self.family, self._failed(metric)
        requests = replace(requests, failures=_any_of(rate_of, failed))
        if not (labels := statuses.required_by(failed)):
            return requests
        rejected = list(statuses.rejected(labels, self._subject(metric), self.dialect.labels))
        unclear = rate_of(statuses.not_understood(labels, family.succeeded))
        return replace(
            requests,
            rejected=None if family.succeeded.startswith(".+") else _any_of(rate_of, rejected),
            unclear=total(f"{unclear} unless ({' or '.join(map(rate_of, failed))})"),
            status_labels=labels,
            unlabelled=total(rate_of(",".join(f'{label}=""' for label in labels))),
        )

    def _failed(self, metric: str) -> list[str]:
        known, given = self.dialect.labels, self.family.failed
        if given is not None:
            # The first stays even if its label is unseen, as error_type is until the first error.
            return [*given[:1], *(matcher for matcher in given[1:] if _label_of(matcher) in known)]
        labels = list(self.status_labels.get(self.dialect.stored_as(metric), ()))
        if not set(labels) - {statuses.ERROR_TYPE}:
            # The statuses may be there, in words that are not understood.
            labels += [label for label in statuses.USUAL_LABELS if label in known] or ["status"]
        return list(statuses.failed(labels, self._subject(metric), known))

    def _subject(self, metric: str) -> str:
        family = self.family
        return f"{metric} {family.protocol or ('http' if family.seen else '')}"


def _any_of(rate_of: Callable[[str], str], matchers: Sequence[str]) -> str | None:
    return total(" or ".join(map(rate_of, matchers))) if matchers else None


def _first_failures(count: str, failed: Sequence[str]) -> str:
    """Build a template for the failures in a new counter's first sample, on an older target."""

    def samples(matcher: str, window: str) -> str:
        return f"count_over_time({_selector(count, matcher)}[{window}])"

    firsts = " or ".join(
        f"(min_over_time({_selector(count, matcher)}[$range]) "
        f"and ({samples(matcher, '$range')} == {samples(matcher, '$long')}))"
        for matcher in failed
    )
    older = f"({samples('', '$long')} > {samples('', '$range')})"
    return f"{total(f'({firsts}) and on (job, instance) {older}')} / $seconds"


def _label_of(matcher: str) -> str:
    return matcher.partition("=")[0].partition("!")[0].strip()


def _in_seconds(expression: str, duration: str, family: Family) -> str:
    seconds = seconds_per_unit(duration) or (0.001 if family.unit == "ms" else 1)
    return expression if seconds == 1 else f"{expression} / {round(1 / seconds)}"


def _classic_timing(duration: str, family: Family, dialect: Dialect) -> _Timing:
    timing = {}
    if dialect.has(f"{duration}_bucket"):
        buckets = total(rate(f"{duration}_bucket", family.timed), "le, $by")
        timing["p99"] = _in_seconds(f"histogram_quantile(0.99, {buckets})", duration, family)
    if dialect.has(f"{duration}_sum") and dialect.has(f"{duration}_count"):
        seconds = total(rate(f"{duration}_sum", family.timed))
        timing["seconds"] = _in_seconds(seconds, duration, family)
        timing["timed"] = total(rate(f"{duration}_count", family.timed))
    return _Timing(**timing)


def _native_timing(duration: str, family: Family) -> _Timing:
    rates = rate(duration, family.timed).replace("$range", "$native")
    return _Timing(
        seconds=_in_seconds(total(_native_part("sum", duration, family.timed)), duration, family),
        timed=total(_native_part("count", duration, family.timed)),
        p99=_in_seconds(f"histogram_quantile(0.99, {total(rates)})", duration, family),
    )


def _native_part(part: str, duration: str, matcher: str) -> str:
    return f"histogram_{part}({rate(duration, matcher)})"


def _request_probes(family: Family, requests: Requests) -> Iterator[Probe]:
    """Yield the probes for traffic, errors, rejections and latency.

    A proxy's traffic and latency are used only if the service reports none. Its errors are always
    used, because it sees the failures of a service that is too broken to count them.
    """
    rejections = requests.share_of(requests.rejected)
    forms = (
        (Signal.TRAFFIC, measure_of(family, "traffic"), Unit.PER_SECOND, requests.count),
        (Signal.ERRORS, measure_of(family, "error rate"), Unit.RATIO, requests.error_ratio),
        (Signal.REJECTIONS, measure_of(family, "rejection rate"), Unit.RATIO, rejections),
        (Signal.LATENCY, measure_of(family, "latency", "p99"), Unit.SECONDS, requests.p99),
        (Signal.LATENCY, measure_of(family, "latency", "mean"), Unit.SECONDS, requests.mean),
    )
    quotients = {
        query: (top, bottom)
        for query, top, bottom in (
            (requests.error_ratio, requests.failures, requests.count),
            (rejections, requests.rejected, requests.count),
            (requests.mean, requests.seconds, requests.timed),
        )
        if top and bottom
    }
    for signal, measure, unit, query in forms:
        stands_in = family.seen and signal is not Signal.ERRORS
        slot = any_slot(signal) if stands_in else f"{signal} {family.protocol}{family.seen}"
        if query:
            meaning = Meaning(
                signal, measure, unit, quantile=0.99 if query == requests.p99 else None
            )
            yield Probe(meaning, query, slot, any_slot(signal), quotient=quotients.get(query))
