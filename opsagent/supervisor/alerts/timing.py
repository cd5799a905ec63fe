"""Which of the alerts handed in a run is about, and the window that they ask for."""

from collections.abc import Iterator, Sequence

from opsagent.domain.evidence import Alert, Gap
from opsagent.domain.scope import Scope
from opsagent.timeparse.grammar import AskedTime
from opsagent.util.units import DAY, HOUR, MINUTE, Span, duration, listed

# Trouble precedes its alert by the rule's `for` and its rate window, often 15 and 5 minutes.
_BEFORE, _AFTER = 30 * MINUTE, 30 * MINUTE
# A window grows to show the end of an alert, or the present, only while its steps stay fine.
_MAX_FOLLOWED_LENGTH, _SETTLING = 2 * HOUR, 5 * MINUTE
_ONE_WAVE = HOUR
_USUAL_DELAY = 2 * MINUTE
_CLOCK_SLACK = MINUTE


def leading(alerts: Sequence[Alert]) -> list[Alert]:
    """A group is sent again when an alert joins it, so the newest that fire are the news."""
    real = [one for one in alerts if not one.is_heartbeat] or alerts
    current = [one for one in real if one.ended is None] or real
    newest = max((one.started for one in current), default=0)
    wave = (one for one in current if one.started >= newest - _ONE_WAVE)
    return sorted(wave, key=lambda one: one.started)


def time_of(leads: Sequence[Alert], now: float) -> AskedTime:
    first, last = min(leads[0].started, now), leads[-1].started
    end, over = last + _AFTER, max(one.ended or now for one in leads)
    if over - first <= _MAX_FOLLOWED_LENGTH:
        end = max(end, over + _SETTLING)
    return AskedTime(Span(first - _BEFORE, min(end, now)), first - _USUAL_DELAY)


def remarks(
    alerts: Sequence[Alert], leads: Sequence[Alert], scope: Scope, now: float
) -> Iterator[Gap]:
    """Where the alerts chose the window."""
    first = leads[0]
    if (ahead := first.started - now) > _CLOCK_SLACK:
        yield Gap(
            text=f"The alert {first.name} starts {length(ahead)} from now, so the window ends "
            "now. Check the clocks of its sender and of this machine.",
            warning=True,
        )
    if first.ended is None and scope.end < now - _SETTLING:
        yield Gap(
            text=f"The window is where {first.name} began, {length(now - first.started)} ago. "
            "For the present, add --since 1h."
        )
    older = (one for one in alerts if one.ended is None and one.started < first.started)
    if names := sorted({one.name for one in older if not one.is_heartbeat}):
        yield Gap(text=f"Older alerts were not looked into: {listed(names)}.")


def length(seconds: float) -> str:
    return f"{seconds // DAY:,.0f} days" if seconds >= 2 * DAY else duration(seconds)
