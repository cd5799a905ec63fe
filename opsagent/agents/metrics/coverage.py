"""Where metrics are missing: a service that fell silent, one too new to judge, a dead source."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from opsagent.agents.facts import is_overdue, stopped_fact
from opsagent.agents.metrics.readings import is_request_rate
from opsagent.analysis.thresholds import FULL_BASELINE
from opsagent.domain.evidence import Evidence, Gap
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Series, Signal, Subtype
from opsagent.util.units import MINUTE

_MANY_SERVICES = 16


def latest(own: list[Series]) -> Series:
    return max(own, key=lambda series: (series.times[-1], len(series.times)))


def silence(own: list[Series], newest: float, scope: Scope) -> Evidence | None:
    """A service that reported without a break, and then not at all while others went on."""
    # Its container may go on reporting when the process in it no longer does.
    serving = list(filter(is_request_rate, own))
    series = latest(serving or own)
    count, first, last = len(series.times), float(series.times[0]), float(series.times[-1])
    unbroken = count >= FULL_BASELINE and last - first < count * series.step
    # What came and went without serving requests was a batch job.
    lasting = serving or first <= scope.baseline_start + FULL_BASELINE * series.step / 2
    # It is too early to be sure after a minute, but a gate must not pass.
    asked = series.service in scope.services
    if not (unbroken and lasting and is_overdue(series, newest, MINUTE if asked else 3 * MINUTE)):
        return None
    what = "metrics" if is_overdue(latest(own), newest, MINUTE) else "request metrics"
    sure = bool(serving and series.values[-FULL_BASELINE:].any()) and is_overdue(series, newest)
    return stopped_fact(
        replace(series, subtype=Subtype.METRICS_STOPPED), what, last, scope, sure=sure
    )


def unread_tails(
    overview: Sequence[Series], evidence: Sequence[Evidence], scope: Scope
) -> list[Gap]:
    """Among many services, a p99 is read only where there is a reason, or before an all-clear."""
    latencies = [one for one in overview if one.signal is Signal.LATENCY]
    only_mean = {one.service for one in latencies} - {
        one.service for one in latencies if one.quantile
    }
    only_mean -= {one.service for one in evidence if one.abnormal} | {*scope.services}
    if scope.confined or len(only_mean) < _MANY_SERVICES:
        return []
    text = (
        f"Only the mean latency of about {len(only_mean)} other services was read, "
        "so a slow tail in one of them can be missed."
    )
    return [Gap(text=text, blind=True, services=tuple(sorted(only_mean)))]


def coverage_gaps(
    source: str, by_service: Mapping[str, list[Series]], scope: Scope
) -> Iterator[Gap]:
    newest = latest([series for own in by_service.values() for series in own])
    if is_overdue(newest, scope.end):
        last = scope.clock(float(newest.times[-1]))
        yield Gap(text=f"{source} has no metrics of any service after {last}.", blind=True)
    if scope.baseline_start < scope.start:
        for service in (name for name in scope.services if name in by_service):
            first = min(float(series.times[0]) for series in by_service[service])
            if first > scope.start:
                begin = scope.clock(first)
                yield Gap(text=f"{service} has no baseline: its metrics begin at {begin}.")
