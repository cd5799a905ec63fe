"""Where metrics are missing: a service that fell silent, one too new to judge, a dead source."""

from collections.abc import Iterator, Mapping

from opsagent.agents.facts import is_overdue
from opsagent.analysis.change import DOUBTFUL, FULL_BASELINE
from opsagent.domain.evidence import Evidence, Gap
from opsagent.domain.scope import Scope
from opsagent.domain.series import Series
from opsagent.domain.signals import Signal
from opsagent.domain.units import Unit


def latest(own: list[Series]) -> Series:
    return max(own, key=lambda series: (series.times[-1], len(series.times)))


def silence(own: list[Series], newest: float, scope: Scope) -> Evidence | None:
    """A service that reported without a break, and then not at all while others went on."""
    series = latest(own)
    count, last = len(series.times), float(series.times[-1])
    unbroken = count >= FULL_BASELINE and last - series.times[0] < count * series.step
    if not (unbroken and is_overdue(series, newest)):
        return None
    return Evidence(
        service=series.service,
        signal=Signal.CRASH,
        measure="metrics",
        statement=f"metrics stopped after {scope.clock(last)}, while other services' went on",
        before=None,
        during=None,
        unit=Unit.UNKNOWN,
        abnormal=True,
        strength=DOUBTFUL,  # it may just have been retired
        onset=last + series.step,
        query=series.query,
    )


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
