"""Builds the query templates of a family, for the metrics and labels that one server has."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from opsagent.domain.signals import Signal
from opsagent.sources.matchers import REJECTED, quoted, rejection_pattern
from opsagent.sources.metric_names import Meaning, quantile_in, subtype_in
from opsagent.sources.prometheus.catalogue import (
    NO_FAILURES_YET,
    STATUS_LABELS,
    Family,
    FamilyQueries,
    Probe,
    Requests,
    measure_of,
)
from opsagent.sources.prometheus.promql import Dialect, metrics_in
from opsagent.util.units import Unit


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


def family_queries(name: str, family: Family, dialect: Dialect) -> Iterator[FamilyQueries]:
    """Yield a family's queries: none if the server lacks it, two if it has both histogram kinds."""
    probes = list(_signal_probes(family, dialect))
    for presence, requests in _request_forms(family, dialect):
        yield FamilyQueries(
            name, family, (*_request_probes(family, requests), *probes), presence, requests
        )
        probes = []
    if probes:
        query = probes[0].query
        start = query.index(f"{metrics_in(query)[0]}{{")
        yield FamilyQueries(name, family, tuple(probes), query[start : query.index("}", start) + 1])


def _signal_probes(family: Family, dialect: Dialect) -> Iterator[Probe]:
    for name, rule in family.signals.items():
        labelled = dialect.labels.issuperset(rule.needs)
        if rule.enabled and labelled and all(map(dialect.has, metrics_in(rule.query))):
            measure = rule.measure or name.replace("-", " ")
            subtype = rule.subtype or subtype_in(measure, rule.signal)
            quantile = quantile_in(measure)
            meaning = Meaning(rule.signal, measure, rule.unit, subtype=subtype, quantile=quantile)
            yield Probe(meaning, rule.query, name, keep=rule.keep, above=rule.above)


def _request_forms(family: Family, dialect: Dialect) -> Iterator[tuple[str, Requests]]:
    """Yield the presence selector and templates for classic, then for native histograms."""
    counter = next(filter(dialect.has, family.requests), None)
    if family.requests and not counter:
        return
    classic = next((d for d in family.duration if dialect.has(f"{d}_count")), None)
    classic = classic or next((d for d in family.duration if dialect.has(f"{d}_bucket")), None)
    native = next(filter(dialect.has, family.duration), None)
    if count := counter or (classic and f"{classic}_count"):
        timing = _classic_timing(classic, family, dialect) if classic else _Timing()
        timing = _native_timing(native, family) if native and not any(timing) else timing
        failing = next(filter(dialect.has, family.failures), None) if family.failures else count
        failed = _failure_matchers(family, dialect) if failing else []
        rates = " or ".join(rate(failing or "", matcher) for matcher in failed)
        # A counter of failures does not exist until the first one.
        failures = total(rates) if rates else NO_FAILURES_YET if family.failures else None
        requests = Requests(total(rate(count)), failures, *timing)
        if not family.failures:
            requests = _with_outcomes(requests, partial(rate, count), family, dialect)
        if failed and not family.failures and family.is_scraped_from_the_service:
            requests = replace(requests, first_failures=_first_failures(count, failed))
        yield f"{count}{{$where}}", requests
    if native and not counter:
        outcomes = [
            _native_part("count", native, matcher) for matcher in _failure_matchers(family, dialect)
        ]
        counted = total(_native_part("count", native, ""))
        failures = total(" or ".join(outcomes)) if outcomes else None
        # A summary's quantiles go by the same bare name.
        presence = f'{native}{{$where,quantile=""}}'
        requests = Requests(counted, failures, *_native_timing(native, family))
        yield (
            presence,
            _with_outcomes(requests, partial(_native_part, "count", native), family, dialect),
        )


def _with_outcomes(
    requests: Requests, rate_of: Callable[[str], str], family: Family, dialect: Dialect
) -> Requests:
    """Add templates for rejected requests, and for those whose status is not understood."""
    failed = _failure_matchers(family, dialect)
    # A label such as error_type is absent from a success, so it leaves nothing unclear.
    labels = tuple(
        dict.fromkeys(_label_of(matcher) for matcher in failed if not re.match(r"\w+ ?!", matcher))
    )
    if not labels:
        return requests
    understood = quoted(f"(?i){family.succeeded}|{REJECTED}")

    def any_rejection(label: str) -> str:
        return quoted(f"(?i){rejection_pattern(f'{label} {family.protocol}')}")

    unclear = rate_of(",".join(f"{label}!~{understood}" for label in labels))
    rejected = " or ".join(rate_of(f"{label}=~{any_rejection(label)}") for label in labels)
    return replace(
        requests,
        rejected=total(rejected) if not family.succeeded.startswith(".+") else None,
        unclear=total(f"{unclear} unless ({' or '.join(map(rate_of, failed))})"),
        status_labels=labels,
    )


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


def _failure_matchers(family: Family, dialect: Dialect) -> list[str]:
    if family.failed is None:
        return [f'{label}=~"5.."' for label in STATUS_LABELS if label in dialect.labels]
    # The first stays even if its label is unseen, as error_type is until the first error.
    others = (matcher for matcher in family.failed[1:] if _label_of(matcher) in dialect.labels)
    return [*family.failed[:1], *others]


def _label_of(matcher: str) -> str:
    return matcher.partition("=")[0].partition("!")[0].strip()


def _in_seconds(expression: str, duration: str, family: Family) -> str:
    milliseconds = duration.endswith(("_milliseconds", "_ms")) or (
        family.unit == "ms" and not duration.endswith("_seconds")
    )
    return f"{expression} / 1000" if milliseconds else expression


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
