"""Where metrics are missing: a service that fell silent, one too new to judge, a dead source."""

from collections.abc import Iterator, Mapping

from opsagent.agents.facts import is_overdue, stopped_fact
from opsagent.agents.metrics.readings import is_request_rate
from opsagent.analysis.change import FULL_BASELINE
from opsagent.domain.evidence import Evidence, Gap
from opsagent.domain.scope import Scope
from opsagent.domain.series import Series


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
    if not (unbroken and lasting and is_overdue(series, newest)):
        return None
    what = "metrics" if is_overdue(latest(own), newest) else "request metrics"
    return stopped_fact(series.service, what, last, series.step, series.query, scope)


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
